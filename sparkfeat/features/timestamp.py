from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Ids, Numbers, Output
from sparkfeat.columns.calendar import ALL_TIMES, CALENDAR, CYCLES, Calendar, part_cells
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import (
    PER_SECOND,
    read_epoch_clock,
    read_wall_clock,
    require_epoch_type,
    require_time_type,
)
from sparkfeat.errors import SparkfeatError, one_of, some_text, suggest, warn
from sparkfeat.features.base import ColumnFeature, Encoded, Feature, Fit
from sparkfeat.features.recipes import ReadClock
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.cells import CountCells, counted
from sparkfeat.statistics.extremes import FindExtremes
from sparkfeat.statistics.model import GRID, Statistics
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID as FIRST_ID
from sparkfeat.vocabulary import NULL_ID

_WAVE_GRID = tuple(-np.cos(np.pi * GRID))
_RECENT_SECONDS = (5e8, 2.5e9)  # From 1985 to 2049.


@dataclass(frozen=True)
class Timestamp(ColumnFeature):
    """A date, a timestamp, ISO text or an epoch number, as ids NAME_PART and numbers NAME_PART_sin and NAME_PART_cos.

    A time with no zone is read as it stands. But if the fit saw a Spark `timestamp`, such a time is UTC, because
    that is how pyarrow reads the INT96 that Spark writes.

    Args:
        column: It holds dates, timestamps with or without a zone, or ISO 8601 text. With `unit`, it holds numbers.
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
    _zoneless_is_utc = False  # For `measure`. In a first fit, the column has a zone if its type says so.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate("parts", _parts_option)
        self.validate("timezone", _zone_option)
        if self.unit is not None:
            self.validate("unit", one_of, PER_SECOND)

    def check(self, *types: str) -> None:
        require_type = require_time_type if self.unit is None else require_epoch_type
        require_type(self.column, *types)

    def compared(self, fit: Fit) -> Feature:
        return _ZonelessIsUtc(**vars(self)) if fit.parameters["zoneless_is_utc"] else self

    def needs(self) -> list[Statistic]:
        return [CountCells()] if self.unit is None else [CountCells(), FindExtremes()]

    def measure(self, *values: pa.Array) -> list[Any]:
        clock = self._wall_clock(values[0], ZoneInfo(self.timezone), self._zoneless_is_utc)
        seconds = clock.drop_null().to_numpy()
        cells = {part: counted(part_cells(part, seconds)) for part in self.parts}
        cells[ALL_TIMES] = (np.zeros(1, int), np.array([len(clock)]))
        return [cells] if self.unit is None else [cells, read_numbers(values[0], self.column)]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if self.unit is not None and statistics.extremes is not None:
            _warn_of_too_fine_a_unit(self.column, self.unit, max(map(abs, statistics.extremes)))
        return {"zoneless_is_utc": statistics.types[0] == "timestamp"}

    def outputs(self, fit: Fit) -> list[Output]:
        return [_output(f"{self.name}_{part}", part) for part in self.parts]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        clock = self._wall_clock(values[0], ZoneInfo(self.timezone), fit.parameters["zoneless_is_utc"])
        if self.unit is not None and clock.null_count < len(clock):
            _warn_of_too_fine_a_unit(self.column, self.unit, np.nanmax(np.abs(read_numbers(values[0], self.column))))
        seconds = clock.fill_null(0).to_numpy()
        missing = clock.is_null().to_numpy(zero_copy_only=False)
        return [_encode(part, seconds, missing) for part in self.parts]

    def recipe(self, fit: Fit) -> ReadClock:
        return ReadClock(self.column, tuple(self.parts), self.timezone, self.unit, fit.parameters["zoneless_is_utc"])

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        least = CALENDAR[output.removeprefix(f"{self.name}_")][0]
        return np.where(encoded < FIRST_ID, np.array(None), encoded - FIRST_ID + least)

    def _wall_clock(self, values: pa.Array, zone: ZoneInfo, zoneless_is_utc: bool) -> pa.Array:
        if self.unit is None:
            return read_wall_clock(values, self.column, zone, zoneless_is_utc)
        return read_epoch_clock(values, self.column, zone, self.unit)


class _ZonelessIsUtc(Timestamp):
    _zoneless_is_utc = True


def _warn_of_too_fine_a_unit(column: str, unit: str, greatest: float) -> None:
    """Seconds that are read as milliseconds all fall in January 1970."""
    earliest, latest = _RECENT_SECONDS
    for other, per_second in PER_SECOND.items():
        if per_second < PER_SECOND[unit] and earliest <= greatest / per_second <= latest:
            warn(
                f"Column {column!r} has unit={unit!r}, with which all its times are in January 1970. "
                f"Its numbers look like those of unit={other!r}."
            )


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


def _parts_option(what: str, value: Any) -> tuple[str, ...]:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not parts:
        raise SparkfeatError(f"{what} must be a list such as ['hour', 'weekday'], but is {value!r}.")
    return tuple(dict.fromkeys(one_of(what, part, [*CALENDAR, *CYCLES]) for part in parts))


def _zone_option(what: str, value: Any) -> str:
    some_text(what, value)
    try:
        if value != "localtime":  # On some systems it opens the machine's own zone.
            return ZoneInfo(value).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    hint = suggest(value, sorted(available_timezones() - {"localtime"}))
    raise SparkfeatError(f"{what} must be a zone such as 'Europe/Paris', but is {value!r}. {hint}")
