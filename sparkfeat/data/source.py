"""What the loader needs from stored rows, whatever their format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa

from sparkfeat.columns import as_array
from sparkfeat.data.kept import hold
from sparkfeat.data.plan import Extent
from sparkfeat.errors import SparkfeatError, StoreError, listed
from sparkfeat.files import reason
from sparkfeat.fitted import FittedFeatures
from sparkfeat.layout import Rows
from sparkfeat.paths import Location

READ_ERRORS = (OSError, pa.ArrowException, UnicodeError)


class Source(ABC):
    all_features: FittedFeatures
    fitted: FittedFeatures  # Without the label, if the rows have none.
    kept: dict[str, str]  # The batch key of each kept column.
    extents: list[Extent]  # One for each row group.
    digest: str  # It changes when the files do, but not when their folder moves.

    @abstractmethod
    def file(self, group: int) -> Location: ...

    @abstractmethod
    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        """The stored rows of one group, about `chunk_bytes` at a time."""

    @abstractmethod
    def encode(self, stored: pa.RecordBatch) -> Rows: ...

    def read_encoded(self, group: int, start: int, chunk_bytes: int) -> Generator[tuple[int, Rows], None, None]:
        """The group's rows from `start` on, each part with its length. Any error names the file."""
        passed = 0
        file, columns = self.file(group), [*self.fitted.input_columns, *self.kept]
        with naming(file, columns):
            for stored in self.read(group, chunk_bytes):
                skipped = max(0, start - passed)
                passed += stored.num_rows
                if skipped < stored.num_rows:
                    encoded = stored.num_rows - skipped, self.encode(stored.slice(skipped))
                    del stored  # The caller may not come back for a whole window.
                    yield encoded
        require_all_rows(file, columns, passed, self.extents[group].rows)


class RawSource(Source):
    """Rows that are encoded as they are read."""

    kept_types: dict[str, pa.DataType]

    def encode(self, stored: pa.RecordBatch) -> Rows:
        rows = self.fitted.encode_rows(stored)
        for column, key in self.kept.items():
            rows[key] = hold(as_array(stored.column(column), column), column, self.kept_types[column])
        return rows


@contextlib.contextmanager
def naming(file: Location, columns: Iterable[str]) -> Iterator[None]:
    """Makes every error name the file."""
    try:
        yield
    except SparkfeatError as error:
        if isinstance(error, StoreError) or str(error).startswith(str(file)):
            raise
        raise SparkfeatError(f"{file}: {error}") from None
    except READ_ERRORS as error:
        raise unreadable(file, error, columns) from None


def require_all_rows(file: Location, columns: Iterable[str], found: int, stored: int) -> None:
    if found != stored:
        raise unreadable(file, f"a row group gave {found:,} of its {stored:,} rows", columns)


def unreadable(file: Location, cause: object, columns: Iterable[str] = ()) -> SparkfeatError:
    names = list(columns)
    what = f"column{'s' * (len(names) > 1)} {listed(names)} from {file}" if names else f"{file} as Parquet"
    return SparkfeatError(f"Cannot read {what}: {reason(cause)}. Restore the file, or write the data again.")
