"""Dates that Spark stored in the Julian calendar, as Spark 2 did and its LEGACY rebase mode does."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import is_list
from sparkfeat.errors import SparkfeatError

_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15, in days from 1970.
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_FIRST_SAFE_TIME = np.datetime64("1900-01-01")  # Before it, the two calendars' zones differ too.


def legacy_kinds(metadata: Mapping[bytes, bytes] | None) -> frozenset[str]:
    """From a footer's keys, which of "int96" and "others" have the legacy calendar."""
    keys = metadata or {}
    version = tuple(keys.get(b"org.apache.spark.version", b"9").split(b".")[:2])
    is_legacy = {
        "others": version[0] in (b"1", b"2") or b"org.apache.spark.legacyDateTime" in keys,
        "int96": version[0] in (b"1", b"2") or version == (b"3", b"0") or b"org.apache.spark.legacyINT96" in keys,
    }
    return frozenset(kind for kind, holds in is_legacy.items() if holds)


def rebased(values: pa.Array, column: str, legacy: frozenset[str], is_int96: bool) -> pa.Array:
    """Dates as Spark reads them. An early time depends on the zone of its writer, so it is refused."""
    if pa.types.is_date32(values.type):
        return _from_julian(values) if "others" in legacy else values
    flat = values
    while is_list(flat.type):
        flat = flat.flatten()
    is_date = pa.types.is_date32(flat.type)
    if (is_date or pa.types.is_timestamp(flat.type)) and ("int96" if is_int96 and not is_date else "others") in legacy:
        times = flat.drop_null().to_numpy(zero_copy_only=False)
        if (times < (np.datetime64(_FIRST_GREGORIAN_DAY, "D") if is_date else _FIRST_SAFE_TIME)).any():
            raise SparkfeatError(
                f"Column {column!r} holds {times.min()} in Spark's legacy calendar, which only Spark reads exactly. "
                "Give the DataFrame in place of the path, or write the file again with the rebase mode CORRECTED."
            )
    return values


def _from_julian(dates: pa.Array) -> pa.Array:
    """The same year, month and day in the Gregorian calendar."""
    days = dates.cast(pa.int32()).fill_null(0).to_numpy().astype(np.int64)
    if not (is_early := days < _FIRST_GREGORIAN_DAY).any():
        return dates
    # Years are counted from March, so that a leap day is the last of its year.
    elapsed = days - _JULIAN_MARCH_OF_YEAR_0
    year = (4 * elapsed + 3) // 1461
    first_of_march = ((year - 1970) * 12 + 2).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    gregorian = np.where(is_early, first_of_march + elapsed - 1461 * year // 4, days)
    return pc.if_else(dates.is_valid(), pa.array(gregorian.astype(np.int32)).cast(pa.date32()), None)
