"""`Timestamp`: the parts of a time, as ids or as the sine and cosine of a cycle. `columns.times` reads the times."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import (
    ALL_TIMES,
    CALENDAR,
    COARSER_UNIT,
    CYCLES,
    EARLY,
    HINTS,
    NO_ZONE,
    ZONE,
    Calendar,
    has_date_part,
    other_unit,
    other_zone,
    part_cells,
    read_epoch_clock,
    read_wall_clock,
    require_epoch_type,
    require_time_type,
    unit_hints,
    zone_hints,
)
from sparkfeat.columns.types import PER_SECOND
from sparkfeat.errors import SparkfeatError, one_of, some_text, suggest
from sparkfeat.features.base import ColumnFeature, Encoded, Feature, Fit, choices_option
from sparkfeat.features.outputs import Ids, Numbers, Output
from sparkfeat.features.recipes import ReadClock
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.measured import GRID, Statistics
from sparkfeat.statistics.simple import CountCells, FindExtremes, counted
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID as FIRST_ID
from sparkfeat.vocabulary.memory import NULL_ID

_WAVE_GRID = tuple(-np.cos(np.pi * GRID))
_SUSPECTS_PER_EARLY_TIME = 100  # One stray small number does not show that a column counts from zero.


@dataclass(frozen=True)
class Timestamp(ColumnFeature):
    """A date, a timestamp, ISO text or an epoch number, as ids NAME_PART and numbers NAME_PART_sin and NAME_PART_cos.

    A time with no zone is read as it stands. If the fitted times had a zone, later ones must have one too, and the
    reverse. Numbers that look like today's times in a coarser unit are refused, unless the column counts from zero.

    Args:
        column: It holds dates, timestamps with or without a zone, or ISO 8601 text. With `unit`, it holds numbers.
            For "hour", "minute" and "time_of_day" it may hold times of day, also as text such as `08:15`.
        parts: As ids: "year", "quarter", "month", "week" (ISO), "day_of_year", "day", "weekday" (Monday is 0),
            "hour", "minute". As sine and cosine: "time_of_day", "time_of_week", "time_of_month", "time_of_year".
        timezone: The zone whose clocks give the parts, such as "America/New_York".
        unit: For numbers that count from 1970-01-01 UTC, what they count: "s", "ms", "us" or "ns".
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"at": ["2024-07-01T16:00:00Z"]}
        >>> fitted = sf.fit([sf.Timestamp("at", parts=["hour", "time_of_day"], timezone="America/New_York")], rows)
        >>> fitted.categorical_names, fitted.numeric_names
        (['at_hour'], ['at_time_of_day_sin', 'at_time_of_day_cos'])
        >>> fitted.decode("at_hour", fitted.encode(rows)["x_cat"]).tolist()
        [[12]]
    """

    _: KW_ONLY
    parts: Sequence[str]
    timezone: str = "UTC"
    unit: str | None = None

    kind = "timestamp"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("parts", choices_option, [*CALENDAR, *CYCLES])
        self._validate("timezone", _zone_option)
        if self.unit is not None:
            self._validate("unit", one_of, PER_SECOND)

    @property
    def _fold_readings(self) -> dict[str, str]:
        return {self.column: "time" if self.unit is None else "number"}

    def check(self, *types: str) -> None:
        if self.unit is None:
            require_time_type(self.column, types[0], has_date_part(self.parts))
        else:
            require_epoch_type(self.column, types[0])

    def _for_drift(self, fit: Fit) -> Feature:
        return _ComparedTimestamp(**vars(self), refused_hint=self._refused_hint(fit.statistics))

    def _requests(self) -> list[Statistic]:
        return [CountCells()] if self.unit is None else [CountCells(), FindExtremes()]

    def _measure(self, *values: pa.Array) -> list[Any]:
        clock = self._wall_clock(values[0])
        seconds = clock.drop_null().to_numpy()
        hints = self._hints(values[0])
        cells = {part: counted(part_cells(part, seconds)) for part in self.parts}
        cells[ALL_TIMES] = (np.zeros(1, int), np.array([len(clock)]))
        cells[HINTS] = counted(hints)
        if self.unit is None:
            return [cells]
        return [cells, read_numbers(values[0], self.column)[hints == COARSER_UNIT]]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if self.unit and statistics.extremes and not _has_early_times(_hint_counts(statistics)):
            raise other_unit(self.column, self.unit, statistics.extremes[0])
        return {"zoneless_is_utc": statistics.types[0] == "timestamp"}  # Only the fingerprint reads it.

    def _refit(self, fit: Fit, statistics: Statistics) -> Fit:
        """The hints decide which values are refused, so they stay."""
        cells = {name: own for name, own in (statistics.cells or {}).items() if name != HINTS}
        cells |= {name: own for name, own in (fit.statistics.cells or {}).items() if name == HINTS}
        return replace(fit, statistics=replace(statistics, cells=cells))

    def outputs(self, fit: Fit) -> list[Output]:
        return [_output(f"{self.name}_{part}", part) for part in self.parts]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        clock = self._wall_clock(values[0])
        is_stored_without_hints = HINTS not in (fit.statistics.cells or {})
        self._refuse(self._refused_hint(fit.statistics), values[0], may_show_early_times=is_stored_without_hints)
        seconds = clock.fill_null(0).to_numpy()
        missing = clock.is_null().to_numpy(zero_copy_only=False)
        return [_encode(part, seconds, missing) for part in self.parts]

    def _recipe(self, fit: Fit) -> ReadClock:
        return ReadClock(self.column, tuple(self.parts), self.timezone, self.unit, self._refused_hint(fit.statistics))

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        least = CALENDAR[output.removeprefix(f"{self.name}_")][0]
        return np.where(encoded < FIRST_ID, np.array(None), encoded - FIRST_ID + least)

    def _wall_clock(self, values: pa.Array) -> pa.Array:
        if self.unit is None:
            return read_wall_clock(values, self.column, ZoneInfo(self.timezone), has_date_part(self.parts))
        return read_epoch_clock(values, self.column, ZoneInfo(self.timezone), self.unit)

    def _hints(self, values: pa.Array) -> np.ndarray:
        if self.unit is None:
            return zone_hints(values)
        return unit_hints(read_numbers(values, self.column), self.unit)

    def _refused_hint(self, statistics: Statistics) -> int | None:
        """The hint of a value that cannot be read as the fitted ones were."""
        counts = _hint_counts(statistics)
        if self.unit is not None:
            return None if _has_early_times(counts) else COARSER_UNIT
        if statistics.types[0] == "null":
            return None
        if statistics.types[0] != "string":
            return NO_ZONE if statistics.types[0] == "timestamp" else ZONE
        if not counts or (ZONE in counts and NO_ZONE in counts):
            return None
        return NO_ZONE if ZONE in counts else ZONE

    def _refuse(self, hint: int | None, values: pa.Array, may_show_early_times: bool) -> None:
        """With `may_show_early_times`, the values themselves may show that they count from zero."""
        if hint is None:
            return
        hints = self._hints(values)
        rows = np.flatnonzero(hints == hint)
        if not len(rows):
            return
        if self.unit is None:
            raise other_zone(self.column, hint == NO_ZONE, str(values[int(rows[0])]))
        if not (may_show_early_times and _has_early_times(dict(zip(*counted(hints), strict=True)))):
            raise other_unit(self.column, self.unit, read_numbers(values, self.column)[rows[0]])


@dataclass(frozen=True)
class _ComparedTimestamp(Timestamp):
    """Measures new data, and refuses what `encode` would."""

    refused_hint: int | None = None

    def _measure(self, *values: pa.Array) -> list[Any]:
        measured = super()._measure(*values)
        self._refuse(self.refused_hint, values[0], may_show_early_times=True)
        return measured


def _hint_counts(statistics: Statistics) -> dict[int, int]:
    """How many of the fitted values had each hint. Features that were stored before format 6 do not say."""
    hints, counts = (statistics.cells or {}).get(HINTS, ([], []))
    return dict(zip(hints, counts, strict=True))


def _has_early_times(counts: dict[int, int]) -> bool:
    return counts.get(EARLY, 0) * _SUSPECTS_PER_EARLY_TIME > counts.get(COARSER_UNIT, 0)


def _output(name: str, part: str) -> Output:
    if part in CYCLES:
        return Numbers((f"{name}_sin", f"{name}_cos"), (_WAVE_GRID, _WAVE_GRID))
    cardinality = FIRST_ID + CALENDAR[part][1]
    return Ids(name, name, cardinality, reserved=cardinality)


def _encode(part: str, seconds: np.ndarray, missing: np.ndarray) -> np.ndarray:
    if part in CALENDAR:
        return np.where(missing, NULL_ID, FIRST_ID + CALENDAR[part][2](Calendar(), seconds))
    angles = 2 * np.pi * CYCLES[part](Calendar(), seconds)
    return np.where(missing, 0, [np.sin(angles), np.cos(angles)]).astype(np.float32).T


def _zone_option(what: str, value: Any) -> str:
    some_text(what, value)
    try:
        if value != "localtime":  # On some systems it opens the machine's own zone.
            return ZoneInfo(value).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    hint = suggest(value, sorted(available_timezones() - {"localtime"}))
    raise SparkfeatError(f"{what} must be a zone such as 'Europe/Paris', but is {value!r}. {hint}")
