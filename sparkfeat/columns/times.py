"""Reads dates, timestamps, ISO 8601 text and epoch numbers as the time on a wall clock.

The machine's own zone plays no part.
"""

import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import by_member
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError

DAY = 86_400

_EPOCH = datetime.datetime(1970, 1, 1)
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799  # The years 1 to 9999.
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
HAS_OFFSET = r"\d[T ]\d.*(Z|[+-]\d\d(:?\d\d)?)$"


def require_time_type(column: str, name: str) -> None:
    if family(name) not in ("time", "null") and name != "string":
        raise SparkfeatError(
            f"Column {column!r} must hold one date, timestamp or ISO 8601 text a row, but holds {name}. "
            "For a count since 1970, give unit='s' or 'ms'. Otherwise convert it first."
        )


def require_epoch_type(column: str, name: str) -> None:
    if family(name) not in ("number", "null"):
        raise SparkfeatError(
            f"Column {column!r} has a unit, so it must hold numbers, but holds {name}. "
            "Cast it to a number, or for dates and ISO 8601 text leave unit out."
        )


def read_epoch_clock(values: pa.Array, column: str, zone: ZoneInfo, unit: str) -> pa.Array:
    """Like `read_wall_clock`, for numbers that count `unit` from 1970-01-01 00:00 UTC."""
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.int64())
    if pa.types.is_union(values.type):
        return by_member(values, lambda member: read_epoch_clock(member, column, zone, unit))
    require_epoch_type(column, type_name(values.type))
    numbers = read_numbers(values, column)
    missing = np.isnan(numbers)
    numbers = np.where(missing, 0, numbers)
    _require_epoch_range(numbers, column, unit, type_name(values.type))
    if pa.types.is_signed_integer(values.type):  # A double would round nanoseconds.
        numbers = values.cast(pa.int64()).fill_null(0).to_numpy()
    seconds = (numbers // PER_SECOND[unit]).astype(np.int64)
    return pa.array(_shifted(seconds, np.ones(len(values), bool), zone, column), mask=missing)


def _require_epoch_range(numbers: np.ndarray, column: str, unit: str, type_: str) -> None:
    seconds = numbers / PER_SECOND[unit]
    outside = numbers[(seconds < FIRST_SECOND) | (seconds >= LAST_SECOND + 1)]
    if len(outside):
        raise SparkfeatError(
            f"Column {column!r} holds {outside[0]:.0f}, which with unit={unit!r} is outside the years 1 to 9999. "
            "Check the unit."
        )
    if type_ == "float32" and (np.abs(seconds) > 2**24).any():
        raise SparkfeatError(
            f"Column {column!r} holds {np.abs(numbers).max():.0f} as float32, which has lost the seconds. "
            'Store it as integers or doubles, and pass dtype="float64" to make_spark_converter.'
        )


def read_wall_clock(values: pa.Array, column: str, zone: ZoneInfo, zoneless_is_utc: bool) -> pa.Array:
    """Seconds from 1970-01-01 00:00 on the clocks of `zone`, as int64 with nulls. A date is never shifted."""
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.int64())
    if pa.types.is_union(values.type):
        return by_member(values, lambda member: read_wall_clock(member, column, zone, zoneless_is_utc))
    require_time_type(column, type_name(values.type))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if family(type_name(values.type)) == "text":
        encoded = values.dictionary_encode()
        seconds, zoned = _parse(encoded.dictionary, column)
        dates = pc.less_equal(pc.binary_length(encoded.dictionary), 10).to_numpy(zero_copy_only=False)
        instants = zoned | (zoneless_is_utc & ~dates)
        return pa.array(_shifted(seconds, instants, zone, column)).take(encoded.indices)
    is_instant = pa.types.is_timestamp(values.type) and (values.type.tz is not None or zoneless_is_utc)
    seconds = _shifted(_seconds(values), np.full(len(values), is_instant), zone, column)
    return pa.array(seconds, mask=values.is_null().to_numpy(zero_copy_only=False))


def _seconds(values: pa.Array) -> np.ndarray:
    """Whole seconds from the epoch, with 0 for null."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    return values.cast(pa.int64()).fill_null(0).to_numpy() // PER_SECOND[values.type.unit]


def _parse(texts: pa.Array, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Parses ISO 8601 texts. Returns their seconds from the epoch, and which of them gave an offset from UTC."""
    zoned = pc.match_substring_regex(texts, HAS_OFFSET).to_numpy(zero_copy_only=False)
    seconds = np.empty(len(texts), np.int64)
    try:
        seconds[zoned] = _seconds(texts.filter(pa.array(zoned)).cast(pa.timestamp("us", "UTC")))
        seconds[~zoned] = _seconds(texts.filter(pa.array(~zoned)).cast(pa.timestamp("us")))
    except pa.ArrowInvalid:  # Python is slower, but knows more of the standard's forms, and finds the culprit.
        pairs = [_parse_one(text, column) for text in texts.to_pylist()]
        seconds = np.array([second for second, _ in pairs], np.int64)
        zoned = np.array([has_offset for _, has_offset in pairs], bool)
    return seconds, zoned


def _parse_one(text: str, column: str) -> tuple[int, bool]:
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise SparkfeatError(
            f"Column {column!r} holds {text[:80]!r}, which is not ISO 8601 text such as '2013-01-31T08:15:00Z'. "
            "Parse it in Spark with to_timestamp, or make it null."
        ) from None
    utc_offset = moment.utcoffset() or datetime.timedelta()
    since_epoch = moment.replace(tzinfo=None) - _EPOCH - utc_offset
    return since_epoch // datetime.timedelta(seconds=1), moment.tzinfo is not None


def _shifted(seconds: np.ndarray, instants: np.ndarray, zone: ZoneInfo, column: str) -> np.ndarray:
    """Moves the values that are `instants` from UTC to the clocks of `zone`, and refuses impossible years."""
    if instants.any() and zone.key != "UTC":
        seconds = seconds + np.where(instants, utc_offsets(seconds, zone), 0)
    out_of_range = seconds[(seconds < FIRST_SECOND - DAY) | (seconds > LAST_SECOND + DAY)]
    if len(out_of_range):
        raise SparkfeatError(
            f"Column {column!r} holds {out_of_range[0].astype('datetime64[s]')}, which is outside the years 1 to 9999. "
            "Check whether milliseconds were read as seconds."
        )
    return seconds.clip(FIRST_SECOND, LAST_SECOND)  # Stand-ins such as 9999-12-31 23:59 may be shifted over the edge.


def utc_offsets(seconds: np.ndarray, zone: ZoneInfo) -> np.ndarray:
    """The zone's offset from UTC at each instant, in seconds.

    It asks zoneinfo about each distinct day, because Arrow's own conversion knows no daylight saving after 2037.
    """

    def offset(second: int) -> int:
        second = min(max(second, FIRST_SECOND + DAY), LAST_SECOND - DAY)
        utc = _EPOCH + datetime.timedelta(seconds=second)
        local = zone.fromutc(utc.replace(tzinfo=zone)).replace(tzinfo=None)
        return int((local - utc).total_seconds())

    def transition(day: int) -> tuple[int, int, int]:
        """The day's first offset, the second at which it changes, and its last offset."""
        low, high = day * DAY, (day + 1) * DAY
        before, after = offset(low), offset(high)
        while before != after and high - low > 1:
            middle = (low + high) // 2
            if offset(middle) == before:
                low = middle
            else:
                high = middle
        return before, high, after

    days = pa.array(seconds // DAY).dictionary_encode()
    transitions = np.array([transition(day) for day in days.dictionary.to_pylist()])
    before, change, after = transitions[days.indices.to_numpy()].T
    return np.where(seconds < change, before, after)
