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
    """Tells from a footer's metadata which times use the legacy calendar: "int96", "others", both or neither."""
    keys = metadata or {}
    version = tuple(keys.get(b"org.apache.spark.version", b"9").split(b".")[:2])
    is_before_spark_3 = version[0] in (b"1", b"2")
    kinds = set()
    if is_before_spark_3 or b"org.apache.spark.legacyDateTime" in keys:
        kinds.add("others")
    if is_before_spark_3 or version == (b"3", b"0") or b"org.apache.spark.legacyINT96" in keys:
        kinds.add("int96")
    return frozenset(kinds)


def rebased(values: pa.Array, column: str, legacy: frozenset[str], is_int96: bool) -> pa.Array:
    """Converts legacy dates as Spark does. It refuses early dates in lists, and early times, which need a zone."""
    if pa.types.is_date32(values.type):
        return _from_julian(values) if "others" in legacy else values
    flat = values
    while is_list(flat.type):
        flat = flat.flatten()
    is_date = pa.types.is_date32(flat.type)
    kind = "int96" if is_int96 and not is_date else "others"
    if (is_date or pa.types.is_timestamp(flat.type)) and kind in legacy:
        times = flat.drop_null().to_numpy(zero_copy_only=False)
        first_safe = np.datetime64(_FIRST_GREGORIAN_DAY, "D") if is_date else _FIRST_SAFE_TIME
        if (times < first_safe).any():
            raise SparkfeatError(
                f"Column {column!r} holds {times.min()} in Spark's legacy calendar, which only Spark reads exactly. "
                "Give the DataFrame in place of the path, or write the file again with the rebase mode CORRECTED."
            )
    return values


def _from_julian(dates: pa.Array) -> pa.Array:
    """The same year, month and day in the Gregorian calendar."""
    days = dates.cast(pa.int32()).fill_null(0).to_numpy().astype(np.int64)
    is_early = days < _FIRST_GREGORIAN_DAY
    if not is_early.any():
        return dates
    # Years are counted from March, so that a leap day is the last of its year.
    elapsed = days - _JULIAN_MARCH_OF_YEAR_0
    year = (4 * elapsed + 3) // 1461
    march = ((year - 1970) * 12 + 2).astype("datetime64[M]")
    first_of_march = march.astype("datetime64[D]").astype(np.int64)
    day_of_year = elapsed - 1461 * year // 4
    gregorian = np.where(is_early, first_of_march + day_of_year, days)
    return pc.if_else(dates.is_valid(), pa.array(gregorian.astype(np.int32)).cast(pa.date32()), None)
