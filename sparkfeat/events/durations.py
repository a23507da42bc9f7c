"""Units of time: durations as people write them, such as `10m`, and the unit of times that are plain numbers.

A date between 1990 and 2050 is about 1e9 in seconds, 1e12 in milliseconds, 1e15 in microseconds and 1e18 in
nanoseconds. These four ranges are far apart, so a number in one of them suggests its unit.

That alone proves nothing: 1.7e9 is a day in 2023 in seconds, and also day 20 of a clock that counts milliseconds from
zero. But such a clock passes through the numbers between the ranges, and dates do not. So `require_unit` takes numbers
for dates only where next to none of them lie outside the four ranges.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import DAY, LAST_SECOND
from sparkfeat.columns.types import PER_SECOND
from sparkfeat.errors import SparkfeatError

SECOND = 10**6

_UNITS = {"us": 1, "ms": 1000, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": 86_400 * SECOND}
_UNITS["w"] = 7 * _UNITS["d"]
_LONGEST = 3_650_000 * _UNITS["d"]

# As pandas and people write units. "M" is left out, because to pandas it is a month.
_OTHER_SPELLINGS = {"S": "s", "sec": "s", "second": "s", "min": "m", "minute": "m", "H": "h", "hour": "h"}
_OTHER_SPELLINGS |= {"D": "d", "day": "d", "W": "w", "week": "w"}


_LARGEST_ORDINAL = 2**62

# The years 1 to 9999 in any zone. A time in them can be moved by any duration with no overflow.
SANE_SECONDS = (-62_135_596_800 - DAY, LAST_SECOND + 1 + DAY)
DATE_SECONDS = (631_152_000, 2_524_608_000)  # From 1990 up to 2050.

_DATES_PER_STRAY = 100  # One stray number among this many dates does not make them a clock from zero.
_DATES_BESIDE_ZERO = 10  # Beside this many dates, 0 or -1 stands for a missing time, and not for the clock's start.


def microseconds(what: str, text: Any, least: int = 0) -> int:
    """A day is always 24 hours. `what` names the duration in an error."""
    parts = re.fullmatch(rf"([0-9]{{1,20}})({'|'.join(_UNITS)})", text) if isinstance(text, str) else None
    if parts is None:
        hint = f" Write {meant!r}." if (meant := _likely_meant(text)) else ""
        raise SparkfeatError(
            f"{what} must be a whole number and one of the units {', '.join(_UNITS)}, as in '10m', "
            f"but is {text!r}.{hint}"
        )
    length = int(parts[1]) * _UNITS[parts[2]]
    if not least <= length <= _LONGEST:
        raise SparkfeatError(f"{what} must be {'above 0 and ' * least}at most 10,000 years, but is {text!r}.")
    return length


def _likely_meant(given: Any) -> str | None:
    """The text for a `timedelta`, or for a duration in another spelling, such as "7D" or "7 days"."""
    if isinstance(given, datetime.timedelta) and given >= datetime.timedelta(0):
        length = given // datetime.timedelta(microseconds=1)
        unit = next(unit for unit in ["d", "h", "m", "s", "ms", "us"] if length % _UNITS[unit] == 0)
        return f"{length // _UNITS[unit]}{unit}"
    parts = re.fullmatch(r" *([0-9]{1,20}) *([A-Za-z]+) *", given) if isinstance(given, str) else None
    if parts is None:
        return None
    number, word = parts.groups()
    unit = _OTHER_SPELLINGS.get(word.removesuffix("s"), word)
    return f"{number}{unit}" if unit in _UNITS else None


def far_time_error(label: str) -> str:
    return (
        f"Column {label} holds a time outside the years 1 to 9999, as when milliseconds are taken for seconds. "
        "Convert it with the right unit. For a time that never comes, give null or 9999-12-31."
    )


@dataclass(frozen=True)
class Magnitudes:
    """How large the numbers in one column of times are."""

    label: str  # The column, as an error names it.
    dates: Mapping[str, int]  # By unit, how many numbers are dates in it. Units with none are left out.
    examples: Mapping[str, float]  # By unit, one such number.
    others: int  # How many positive numbers are dates in no unit.
    has_zero: bool  # Or a negative number.
    largest: float

    @classmethod
    def of(cls, label: str, values: pa.Array) -> "Magnitudes":
        numbers = read_numbers(values.drop_null(), label)
        first, last = map(float, DATE_SECONDS)
        by_unit = {
            unit: numbers[(first * per <= numbers) & (numbers <= last * per)] for unit, per in PER_SECOND.items()
        }
        dates = {unit: len(found) for unit, found in by_unit.items() if len(found)}
        examples = {unit: by_unit[unit].min() for unit in dates}
        others = int((numbers > 0).sum()) - sum(dates.values())
        return cls(label, dates, examples, others, bool((numbers <= 0).any()), np.abs(numbers).max(initial=0))

    @property
    def counts_from_zero(self) -> bool:
        dates = sum(self.dates.values())
        return self.others * _DATES_PER_STRAY > dates or (self.has_zero and dates < _DATES_BESIDE_ZERO)


def require_unit(columns: Sequence[Magnitudes], unit: str | None, option: str) -> None:
    """Refuses times that are not in `unit`, which `option` gave. With no unit, they need only agree."""
    for column in columns:
        if unit is None and column.largest >= _LARGEST_ORDINAL:
            raise SparkfeatError(
                f"Column {column.label} holds {column.largest:.0f}, but a time with no unit must be below 2^62 in "
                "size. Subtract the smallest from all the times."
            )
        if unit is not None and column.largest >= (LAST_SECOND + 1) * PER_SECOND[unit]:
            likely = [name for name in column.dates if PER_SECOND[name] > PER_SECOND[unit]]
            hint = f", which looks like {likely[0]!r}" if likely else ""
            raise SparkfeatError(
                f"Column {column.label} holds {column.largest:.0f}, which with {option}={unit!r} is past the year "
                f"9999. Give the unit that all the times have{hint}."
            )
    if any(column.counts_from_zero for column in columns):
        return
    found = {found_unit: column for column in columns for found_unit in column.dates}
    shown = [
        f"column {column.label} holds {column.examples[name]:.0f}, which is a date in {name!r}"
        for name, column in found.items()
    ]
    if len(found) > 1:
        raise SparkfeatError(f"The times are in different units: {', and '.join(shown)}. Convert them to one.")
    if found and unit is not None and unit not in found:
        raise SparkfeatError(
            f"{option} is {unit!r}, but {shown[0]}. Give {option}={min(found)!r}. "
            "If the times count from a start of their own, subtract the smallest from all of them."
        )
