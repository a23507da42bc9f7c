"""Errors of reading, worded so that each names its file."""

import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparkfeat.errors import SparkfeatError, StoreError, listed
from sparkfeat.io.files import reason
from sparkfeat.io.paths import Location

READ_ERRORS = (OSError, pa.ArrowException, UnicodeError)


@contextlib.contextmanager
def naming(file: Location | str, columns: Iterable[str]) -> Iterator[None]:
    """Makes every error name the file."""
    try:
        yield
    except SparkfeatError as error:
        if isinstance(error, StoreError) or str(error).startswith(str(file)):
            raise
        raise SparkfeatError(f"{file}: {error}") from None
    except READ_ERRORS as error:
        raise unreadable(file, error, columns) from None


def require_all_rows(file: Location | str, columns: Iterable[str], found: int, stored: int) -> None:
    """Refuses a row group that gave another number of rows than its footer says."""
    if found != stored:
        raise unreadable(file, f"a row group gave {found:,} of its {stored:,} rows", columns)


def unreadable(file: Location | str, cause: object, columns: Iterable[str] = ()) -> SparkfeatError:
    names = list(columns)
    if names:
        noun = "columns" if len(names) > 1 else "column"
        what = f"{noun} {listed(names)} from {file}"
    else:
        what = f"{file} as Parquet"
    return SparkfeatError(f"Cannot read {what}: {reason(cause)}. Restore the file, or write the data again.")
