"""Reads times as seconds on a wall clock, and computes their parts, such as the hour or the weekday.

`read_wall_clock` takes dates, timestamps, times of day and ISO 8601 text, and `read_epoch_clock` takes numbers. Both
give the seconds since 1970-01-01 00:00 on the clocks of a zone, so that each part in `CALENDAR` and `CYCLES` is plain
arithmetic, which an ONNX graph can repeat. The machine's own zone plays no part.

Each value also gives a *hint* of how its column is meant: with or without a zone, or in which unit. A fit counts the
hints, so that it can refuse later values that are meant otherwise, such as seconds in a column of milliseconds.
"""

import datetime
import re
from collections.abc import Callable, Iterable
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, by_member
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import PER_SECOND, family, type_name
from sparkfeat.errors import SparkfeatError, listed

DAY = 86_400

_EPOCH = datetime.datetime(1970, 1, 1)
FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799  # The years 1 to 9999.
HAS_OFFSET = r"\d[T ]\d.*(Z|[+-]\d\d(:?\d\d)?)$"
# Such as `08:15`, `8:15:30.5` and `8:15 PM`.
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d)(?:\.\d+)?)? ?([ap]m)?", re.ASCII | re.IGNORECASE)
_CLOCK_PARTS = ("hour", "minute", "time_of_day")  # The parts that need no date.

# The hints. A fit stores these numbers.
_NO_HINT, NO_ZONE, ZONE, EARLY, COARSER_UNIT = range(5)

RECENT_SECONDS = (5e8, 2.5e9)  # From 1985 to 2049.
_POSSIBLY_RECENT_SECONDS = (2e8, 4.2e9)  # From 1976 to 2103.
_DATE_LENGTH = len("2024-07-01")

# For each cycle: the part in whose cells it is counted and compared.
CELLS_OF_CYCLES = {
    "time_of_day": "hour",
    "time_of_week": "hour_of_week",
    "time_of_month": "day",
    "time_of_year": "week",
}
# The stored names of two histograms.
ALL_TIMES = "all"  # Its one cell counts every time, null or not.
HINTS = "signs"  # It counts the times with each hint.

_FIRST_YEAR, _LAST_YEAR = 1800, 2300  # A year beyond these is counted with the nearer.


def read_wall_clock(values: pa.Array, column: str, zone: ZoneInfo, needs_date: bool = False) -> pa.Array:
    """Seconds from 1970-01-01 00:00 on the clocks of `zone`, as int64 with nulls. Only zoned times are shifted.

    A time of day counts from midnight. With `needs_date`, it is refused.
    """
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.int64())
    if pa.types.is_union(values.type):
        return by_member(values, lambda member: read_wall_clock(member, column, zone, needs_date))
    require_time_type(column, type_name(values.type), needs_date)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if family(type_name(values.type)) == "text":
        encoded = values.dictionary_encode()
        seconds, zoned = _parse(encoded.dictionary, column, needs_date)
        return pa.array(_shifted(seconds, zoned, zone, column)).take(encoded.indices)
    is_instant = pa.types.is_timestamp(values.type) and values.type.tz is not None
    seconds = _shifted(_seconds(values), np.full(len(values), is_instant), zone, column)
    return pa.array(seconds, mask=values.is_null().to_numpy(zero_copy_only=False))


def _seconds(values: pa.Array) -> np.ndarray:
    """Whole seconds from the epoch, with 0 for null."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    elif pa.types.is_time32(values.type):  # It has no cast to int64.
        values = values.cast(pa.time64("us"))
    return values.cast(pa.int64()).fill_null(0).to_numpy() // PER_SECOND[values.type.unit]


def _parse(texts: pa.Array, column: str, needs_date: bool) -> tuple[np.ndarray, np.ndarray]:
    """Parses ISO 8601 texts. Returns their seconds from the epoch, and which of them gave an offset from UTC."""
    if not needs_date and seconds_of_day(texts[0].as_py()) is not None:
        # With a date before it, Arrow can parse the usual form of a time of day.
        texts = pc.replace_substring_regex(texts, r"^(([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?)$", r"1970-01-01T\1")
    zoned = pc.match_substring_regex(texts, HAS_OFFSET).to_numpy(zero_copy_only=False)
    seconds = np.empty(len(texts), np.int64)
    try:
        seconds[zoned] = _seconds(texts.filter(pa.array(zoned)).cast(pa.timestamp("us", "UTC")))
        seconds[~zoned] = _seconds(texts.filter(pa.array(~zoned)).cast(pa.timestamp("us")))
    except pa.ArrowInvalid:  # Python is slower, but knows more of the standard's forms, and finds the culprit.
        pairs = [_parse_one(text, column, needs_date) for text in texts.to_pylist()]
        seconds = np.array([second for second, _ in pairs], np.int64)
        zoned = np.array([has_offset for _, has_offset in pairs], bool)
    return seconds, zoned


def _parse_one(text: str, column: str, needs_date: bool) -> tuple[int, bool]:
    if (seconds := seconds_of_day(text)) is not None:
        if needs_date:
            raise _no_date(column, repr(text))
        return seconds, False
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


def seconds_of_day(text: str) -> int | None:
    """The whole seconds since midnight, or None if the text is no time of day."""
    found = _TIME_OF_DAY.fullmatch(text)
    if found is None:
        return None
    hour, minute, second = (int(digits or 0) for digits in found.group(1, 2, 3))
    if half := found[4]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    return hour * 3600 + minute * 60 + second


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


def require_time_type(column: str, name: str, needs_date: bool = False) -> None:
    if name == "time_of_day" and needs_date:
        raise _no_date(column, "times of day")
    if family(name) not in ("time", "time_of_day", "null") and name != "string":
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


def _no_date(column: str, found: str) -> SparkfeatError:
    return SparkfeatError(
        f"Column {column!r} holds {found}, with no date. Give dates too, or ask only for {listed(_CLOCK_PARTS)}."
    )


def zone_hints(values: pa.Array) -> np.ndarray:
    """For each time, ZONE or NO_ZONE. A date and a null have NO_HINT."""
    if pa.types.is_union(values.type):
        return by_member(values, lambda member: pa.array(zone_hints(member))).to_numpy()
    name = type_name(values.type)
    if name == "string":
        encoded = values.dictionary_encode()
        has_clock = as_mask(pc.greater(pc.binary_length(encoded.dictionary), _DATE_LENGTH))
        has_clock = has_clock | as_mask(pc.match_substring(encoded.dictionary, ":"))
        has_zone = as_mask(pc.match_substring_regex(encoded.dictionary, HAS_OFFSET))
        hints = np.select([has_zone, has_clock], [ZONE, NO_ZONE], _NO_HINT)
        return pa.array(hints).take(encoded.indices).fill_null(_NO_HINT).to_numpy()
    hint = {"timestamp": ZONE, "timestamp_ntz": NO_ZONE, "time_of_day": NO_ZONE}.get(name, _NO_HINT)
    return np.where(as_mask(values.is_valid()), hint, _NO_HINT)


def other_zone(column: str, was_fitted_with_zone: bool, example: str = "") -> SparkfeatError:
    """The error for times that have a zone where the fitted ones had none, or the reverse."""
    such_as = f", such as {example!r:.80}" if example else ""
    if was_fitted_with_zone:
        return SparkfeatError(
            f"Column {column!r} was fitted on times with a zone, but now holds times with none{such_as}. "
            "Say which zone they are in, as with tz_localize. Spark's toPandas gives times in the session's zone, "
            "collect in the machine's, and pandas reads Spark's Parquet files in UTC."
        )
    return SparkfeatError(
        f"Column {column!r} was fitted on times with no zone, but now holds times with one{such_as}. "
        "Give them as they stand on the clocks of the fitted rows, as with tz_convert(ZONE).dt.tz_localize(None), or "
        "in Spark with a cast to timestamp_ntz. Or else fit on times with a zone."
    )


def unit_hints(numbers: np.ndarray, unit: str) -> np.ndarray:
    """For each epoch number, what it tells about the unit.

    Today's seconds, read as milliseconds, fall in January 1970: those are COARSER_UNIT. But so do times that count from
    zero, and a few dates of birth. Such columns have other times before 1985 too, which are EARLY. The numbers -1, 0
    and 1 tell nothing, since they often stand for a missing time.
    """
    is_early = (np.abs(numbers) > 1) & (np.abs(numbers) < RECENT_SECONDS[0] * PER_SECOND[unit])
    hints = np.where(is_early, EARLY, _NO_HINT)
    for per_second in coarser_units(unit).values():
        hints[_are_within(numbers / per_second, _POSSIBLY_RECENT_SECONDS)] = _NO_HINT
        hints[_are_within(numbers / per_second, RECENT_SECONDS)] = COARSER_UNIT
    return hints


def coarser_units(unit: str) -> dict[str, int]:
    return {other: per_second for other, per_second in PER_SECOND.items() if per_second < PER_SECOND[unit]}


def _are_within(numbers: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return (numbers >= bounds[0]) & (numbers <= bounds[1])


def other_unit(column: str, unit: str, number: float) -> SparkfeatError:
    """The error for a number whose hint is COARSER_UNIT."""
    likely = min(coarser_units(unit), key=lambda other: abs(np.log(number / PER_SECOND[other] / RECENT_SECONDS[0])))
    return SparkfeatError(
        f"Column {column!r} holds {number:.0f}, which with unit={unit!r} is in January 1970. It looks like a time in "
        f"unit={likely!r}. Give every row in one unit, and fit with that. For times that do count from zero, fit on "
        "rows that include the first day."
    )


class Calendar:
    """Works on NumPy arrays. For anything else that has arithmetic, override `count` and `first_second`."""

    def count(self, seconds: Any, unit: str) -> Any:
        """Whole months ("M") or years ("Y") since 1970."""
        return seconds.astype("datetime64[s]").astype(f"datetime64[{unit}]").astype(np.int64)

    def first_second(self, count: Any, unit: str) -> Any:
        """When the month or the year with this count began."""
        return count.astype(f"datetime64[{unit}]").astype("datetime64[s]").astype(np.int64)

    def start(self, seconds: Any, unit: str, later: int = 0) -> Any:
        return self.first_second(self.count(seconds, unit) + later, unit)

    def days_into(self, seconds: Any, unit: str) -> Any:
        return (seconds - self.start(seconds, unit)) // DAY

    def weekday(self, seconds: Any) -> Any:
        return (seconds // DAY + 3) % 7  # 1970 began on a Thursday.

    def week(self, seconds: Any) -> Any:
        thursday = seconds + (3 - self.weekday(seconds)) * DAY  # An ISO week belongs to the year of its Thursday.
        return self.days_into(thursday, "Y") // 7

    def share(self, seconds: Any, unit: str) -> Any:
        start = self.start(seconds, unit)
        return (seconds - start) / (self.start(seconds, unit, 1) - start)


_Formula = Callable[[Calendar, Any], Any]


# For each part: its least value, how many values it has, and the formula of its index among them.
CALENDAR: dict[str, tuple[int, int, _Formula]] = {
    "year": (1, 9999, lambda calendar, seconds: calendar.count(seconds, "Y") + 1969),
    "quarter": (1, 4, lambda calendar, seconds: calendar.count(seconds, "M") % 12 // 3),
    "month": (1, 12, lambda calendar, seconds: calendar.count(seconds, "M") % 12),
    "week": (1, 53, lambda calendar, seconds: calendar.week(seconds)),
    "day_of_year": (1, 366, lambda calendar, seconds: calendar.days_into(seconds, "Y")),
    "day": (1, 31, lambda calendar, seconds: calendar.days_into(seconds, "M")),
    "weekday": (0, 7, lambda calendar, seconds: calendar.weekday(seconds)),
    "hour": (0, 24, lambda _, seconds: seconds % DAY // 3600),
    "minute": (0, 60, lambda _, seconds: seconds % 3600 // 60),
}


# For each part: the share of its cycle that has passed.
CYCLES: dict[str, _Formula] = {
    "time_of_day": lambda _, seconds: seconds % DAY / DAY,
    "time_of_week": lambda calendar, seconds: (calendar.weekday(seconds) + seconds % DAY / DAY) / 7,
    "time_of_month": lambda calendar, seconds: calendar.share(seconds, "M"),
    "time_of_year": lambda calendar, seconds: calendar.share(seconds, "Y"),
}


def has_date_part(parts: Iterable[str]) -> bool:
    return any(part not in _CLOCK_PARTS for part in parts)


def part_cells(part: str, seconds: np.ndarray) -> np.ndarray:
    """The value of a part for each time, as a whole number. A cycle has that of the part that it is counted in."""
    part = CELLS_OF_CYCLES.get(part, part)
    if part == "hour_of_week":
        return 24 * part_cells("weekday", seconds) + part_cells("hour", seconds)
    least, _, formula = CALENDAR[part]
    values = least + formula(Calendar(), seconds)
    return values.clip(_FIRST_YEAR, _LAST_YEAR) if part == "year" else values
