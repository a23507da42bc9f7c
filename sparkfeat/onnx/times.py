"""The `ReadClock` recipe in a graph: from ISO 8601 text or epoch numbers to the parts of a time.

ONNX has no dates. A time becomes int64 seconds since 1970, and the calendar and the time zone become tables to search.
The Gregorian calendar repeats every 400 years, so tables for one such cycle serve all years.
"""

import bisect
import datetime
import functools
import math
from zoneinfo import ZoneInfo

import numpy as np

from sparkfeat.columns.times import (
    CALENDAR,
    CYCLES,
    DAY,
    FIRST_SECOND,
    LAST_SECOND,
    NO_ZONE,
    RECENT_SECONDS,
    Calendar,
    coarser_units,
    has_date_part,
)
from sparkfeat.columns.types import PER_SECOND
from sparkfeat.features.recipes import ReadClock
from sparkfeat.onnx.builder import DOUBLE, FLOAT, INT64, Value
from sparkfeat.onnx.inputs import Column, matches, piece, whole_number
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID, NULL_ID

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_SECOND = datetime.timedelta(seconds=1)
_CYCLE_MONTHS = 4800  # Each rule for daylight saving repeats with the calendar.
_CYCLE_SECONDS = 146_097 * DAY
_MONTH_STARTS = Calendar().first_second(np.arange(_CYCLE_MONTHS), "M")
# No zone changed before the first, and from the second on all follow a rule.
_FIRST_CHANGE, _ONLY_RULES = Calendar().first_second(np.array([1800, 2100]) - 1970, "Y").tolist()

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_ISO = rf"{_DATE}([T ]{_HOUR}(:[0-5]\d(:[0-5]\d(\.\d+)?)?)?(Z|[+-]{_HOUR}(:?[0-5]\d)?)?)?"


def read_clock(recipe: ReadClock, column: Column) -> list[Value]:
    """For each part, int64 [n] or float32 [n, 2]."""
    calendar, is_null = _GraphCalendar(), column.is_null
    if recipe.unit is None:
        seconds, is_instant = _parsed(column, calendar, recipe.refused_hint, has_date_part(recipe.parts))
        seconds += is_instant.where(_offsets(seconds, recipe.timezone), 0)
    else:
        seconds = _counted(column, recipe.unit)
        if recipe.refused_hint is not None:
            _refuse_coarser_units(column, recipe.unit)
        seconds += _offsets(seconds, recipe.timezone)
    seconds = seconds.clip(FIRST_SECOND, LAST_SECOND)
    outputs = []
    for part in recipe.parts:
        if part in CALENDAR:
            outputs.append(is_null.where(NULL_ID, CALENDAR[part][2](calendar, seconds) + FIRST_UNKNOWN_ID))
            continue
        angles = CYCLES[part](calendar, seconds).column() * (2 * math.pi)
        waves = (angles + [0, math.pi / 2]).apply("Sin")  # noqa: RUF005  Older runtimes have no cosine of float64.
        outputs.append(is_null.column().where(0, waves).cast(FLOAT))
    return outputs


def utc_seconds(column: Column) -> Value:
    """Whole seconds from ISO 8601 text, as `read_wall_clock` gives them for UTC."""
    return _parsed(column, _GraphCalendar(), refused_hint=None, needs_date=False)[0]


def _refuse_coarser_units(column: Column, unit: str) -> None:
    for other, per_second in coarser_units(unit).items():
        seconds = column.numbers / per_second
        is_recent = (seconds >= RECENT_SECONDS[0]) & (seconds <= RECENT_SECONDS[1])
        seconds.graph.refuse(is_recent, f"Column {column.name!r} looks like a time in {other}. Give it in {unit}")


def _counted(column: Column, unit: str) -> Value:
    """Whole seconds from epoch numbers."""
    numbers = column.is_null.where(0, column.values if column.values.type == INT64 else column.numbers)
    seconds = numbers / PER_SECOND[unit]
    is_outside = (seconds < FIRST_SECOND) | (seconds >= LAST_SECOND + 1)
    numbers.graph.refuse(is_outside, f"Column {column.name!r} is outside the years 1 to 9999. Give it in {unit}")
    whole = numbers.apply("Floor") if numbers.type == DOUBLE else numbers
    return is_outside.where(0, whole).cast(INT64) // PER_SECOND[unit]


def _parsed(column: Column, calendar: Calendar, refused_hint: int | None, needs_date: bool) -> tuple[Value, Value]:
    """Whole seconds from ISO 8601 text, and which of them are instants in UTC."""
    given = column.present("1970-01-01")
    if not needs_date:
        given = matches(given, r"\d:[\d:.]+").where("0" + given, given)
        given = matches(given, r"\d\d:[\d:.]+").where("1970-01-01T" + given, given)
    is_valid = matches(given, _ISO)
    text = is_valid.where(given, "1970-01-01")
    date = piece(piece(text, " ", 0), "T", 0)
    year, month, day = (whole_number(piece(date, "-", number)) for number in range(3))
    months = (year - 1970) * 12 + month - 1
    midnight = calendar.first_second(months, "M") + (day - 1) * DAY
    is_valid &= (midnight < calendar.first_second(months + 1, "M")) & (year > 0)
    given.graph.refuse(~is_valid, f"Column {column.name!r} must hold ISO 8601 text such as 2013-01-31T08:15:00Z")

    time = piece(text, " ", 1) + piece(text, "T", 1)
    without_z = piece(time, "Z", 0)
    clock = piece(piece(piece(without_z, "+", 0), "-", 0), ".", 0)
    hour, minute, second = (whole_number(piece(clock, ":", number)) for number in range(3))
    offset = _offset_seconds(piece(without_z, "+", 1)) - _offset_seconds(piece(without_z, "-", 1))
    is_instant = matches(time, ".*[Z+-].*")
    if refused_hint == NO_ZONE:
        is_zoneless = ~is_instant & ~time.equals("")
        given.graph.refuse(is_zoneless, f"Column {column.name!r} was fitted with a zone. Give one, as in 08:15:00Z")
    elif refused_hint is not None:
        given.graph.refuse(is_instant, f"Column {column.name!r} was fitted with no zone. Give its times with none")
    return midnight + hour * 3600 + minute * 60 + second - offset, is_instant


def _offset_seconds(text: Value) -> Value:
    """From `HH`, `HH:MM`, `HHMM` or nothing."""
    digits = piece(text, ":", 0) + piece(text, ":", 1)
    number = whole_number(matches(digits, r"\d\d").where(digits + "00", digits))
    return number // 100 * 3600 + number % 100 * 60


def _offsets(seconds: Value, zone: str) -> Value | int:
    if zone == "UTC":
        return 0
    changes, offsets = _changes_of(zone)
    in_table = (seconds < _ONLY_RULES).where(seconds, (seconds - _ONLY_RULES) % _CYCLE_SECONDS + _ONLY_RULES)
    return in_table.count_up_to(changes).look_up(offsets)


@functools.cache
def _changes_of(name: str) -> tuple[np.ndarray, np.ndarray]:
    """When the zone's offset changes, up to the end of one cycle of its rule, and the offset before and after each.

    zoneinfo does not list the changes. So this finds the days that have one, and bisects each to the second.
    """
    zone = ZoneInfo(name)

    def offset_at(second: int) -> datetime.timedelta:
        return (_EPOCH + second * _SECOND).astimezone(zone).utcoffset()  # type: ignore[return-value]

    changes, offsets = [], [offset_at(_FIRST_CHANGE)]
    for midnight in range(_FIRST_CHANGE + DAY, _ONLY_RULES + _CYCLE_SECONDS + DAY, DAY):
        if (offset := offset_at(midnight)) != offsets[-1]:
            day = range(midnight - DAY, midnight + 1)
            changes.append(day[bisect.bisect(day, False, key=lambda second: offset_at(second) != offsets[-1])])
            offsets.append(offset)
    return np.array(changes, np.int64), np.array([offset // _SECOND for offset in offsets])


class _GraphCalendar(Calendar):
    """The calendar's arithmetic on the values of a graph."""

    def __init__(self) -> None:
        self._months: dict[Value, Value] = {}

    def count(self, seconds: Value, unit: str) -> Value:
        if seconds not in self._months:
            within_cycle = (seconds % _CYCLE_SECONDS).count_up_to(_MONTH_STARTS) - 1
            self._months[seconds] = seconds // _CYCLE_SECONDS * _CYCLE_MONTHS + within_cycle
        return self._months[seconds] if unit == "M" else self._months[seconds] // 12

    def first_second(self, count: Value, unit: str) -> Value:
        months = count if unit == "M" else count * 12
        return months // _CYCLE_MONTHS * _CYCLE_SECONDS + (months % _CYCLE_MONTHS).look_up(_MONTH_STARTS)
