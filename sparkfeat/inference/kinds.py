"""Chooses a column's kind from its type, its name and its sampled values.

Most types decide by themselves. Whole numbers are the hard case, since they may be amounts, codes, times since 1970 or
row numbers. An English name such as `user_id` decides first. Otherwise the values do: 41 and 42 are about equally
common as ages, and go with about the same label, but as the ids of shops they are unrelated.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import MAX_WIDTH, read_numbers
from sparkfeat.columns.sequences import read_steps
from sparkfeat.columns.times import DAY, read_wall_clock, seconds_of_day
from sparkfeat.columns.types import PER_SECOND, element, family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Categorical, Numeric, Sequence, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.sample import Sample
from sparkfeat.inference.values import (
    ENOUGH_ROWS,
    FEW_VALUES,
    are_many_amounts,
    as_tokens,
    is_whole,
    names_a_code,
    names_a_key,
    names_a_time,
    names_an_amount,
    stray_word_note,
    unparsed,
    without_nulls,
)

_NAMED_TIMES = (1e8, 4.2e9)  # In seconds: from 1973 to 2103.
_UNNAMED_TIMES = (8e8, 2.1e9)  # From 1995 to 2036.
_LONG_CODE = 10_000
_MIN_DENSITY = 0.2  # Codes that were given out in turn fill more of their range than this.
_RANGES = 16

_MANY_VALUES = 1_000  # Beyond this, a vocabulary leaves its rare values out.
_MAX_STEPS = 512
_ROWS_IN_A_DAY = 20  # With as many, a day can learn an embedding of its own.
_ISO_DATE = r"^\d{4}-\d\d-\d\d"


@dataclass(frozen=True)
class Choice:
    feature: Feature | None  # None leaves the column out.
    reason: str
    is_worth_a_warning: bool = False


_ROW_ID = Choice(None, "each row has its own value, as a row id has", is_worth_a_warning=True)


def choose(column: str, sample: Sample, label: SampledLabel | None) -> Choice:
    values = sample.columns[column]
    type_ = type_name(values.type)
    if family(element(type_)) is None:
        return Choice(None, unreadable(type_))
    if null_mask(values).all():
        return Choice(None, "it has only nulls")
    if type_ == "vector":
        return Choice(Numeric(column), "a Vector")
    if element(type_) != type_:
        return _for_lists(column, values)

    present = without_nulls(values)
    if len(pc.unique(present)) == 1 and len(present) == len(values):
        return Choice(None, "it has one value")
    if type_ == "duration":
        return _for_amounts(column, sample, read_numbers(values, column), ", as seconds")
    if _are_times_of_day(column, present):
        return Choice(Timestamp(column, parts=["hour", "time_of_day"]), "times of day")
    if (seconds := _as_times(column, present)) is not None:
        return _for_times(column, sample, seconds)
    if column in sample.categories and is_whole(column, present):
        return _for_categories(column, present, ", a pandas category")
    if family(type_) == "number":
        return _for_numbers(column, sample, label)
    return _for_texts(column, present) if type_ == "string" else _for_categories(column, present, "")


def unreadable(type_: str) -> str:
    return f"no kind reads {type_}; select single values from it"


def _for_texts(column: str, present: pa.Array) -> Choice:
    fault = None if names_a_key(column) else unparsed(present)
    if fault:
        feature = None if _never_repeats(present) else _categorical(column, len(pc.unique(present)))
        return Choice(feature, fault, is_worth_a_warning=True)
    if not names_a_key(column) and are_many_amounts(present):
        reason = f"it holds amounts as text, such as {present[0].as_py()!r:.42}; make them numbers of one unit"
        return Choice(None, reason, is_worth_a_warning=True)
    if tokens := as_tokens(column, present):
        return Choice(*tokens)
    note = stray_word_note(present)
    if note and _never_repeats(present):
        return Choice(None, f"text that never repeats{note}", is_worth_a_warning=True)
    return _for_categories(column, present, note)


def _for_categories(column: str, present: pa.Array, note: str) -> Choice:
    if _never_repeats(present):
        return _ROW_ID
    distinct = len(pc.unique(present))
    return Choice(_categorical(column, distinct), f"{type_name(present.type)}, {distinct:,} distinct{note}")


def _categorical(column: str, distinct: int) -> Categorical:
    return Categorical(column, min_count=5, max_size=1_000_000) if distinct > _MANY_VALUES else Categorical(column)


def _never_repeats(present: pa.Array) -> bool:
    return len(pc.unique(present)) == len(present) >= ENOUGH_ROWS


def _for_lists(column: str, lists: pa.Array) -> Choice:
    elements, lengths = read_steps(lists, column, None)
    lengths = lengths[~null_mask(lists)]
    if null_mask(elements).all():
        return Choice(None, "its lists hold no value")

    type_ = type_name(lists.type)
    element_type = element(type_)
    is_amount = family(element_type) in ("number", "duration") and stem(element_type) not in ("int", "uint")
    is_flat = type_ == f"list<{element_type}>"
    longest = int(lengths.max())
    if is_amount and is_flat and lengths.min() == longest and longest <= MAX_WIDTH:
        return Choice(Numeric(column), f"arrays of {longest:,} numbers")

    step: Feature
    if element_type == "time_of_day":
        step = Timestamp(column, parts=["time_of_day"])
    else:
        step = Numeric(column) if is_amount else _categorical(column, len(pc.unique(elements)))
    reason = f"{type_}, up to {longest:,} long; longer lists than max_length lose their start"
    return Choice(Sequence(step, max_length=min(longest, _MAX_STEPS)), reason)


def _as_times(column: str, present: pa.Array) -> np.ndarray | None:
    """The values as seconds since 1970, or None if they are not times."""
    type_ = type_name(present.type)
    is_iso_text = type_ == "string" and pc.all(pc.match_substring_regex(present, _ISO_DATE)).as_py()
    if family(type_) != "time" and not is_iso_text:
        return None
    try:
        return read_wall_clock(present, column, ZoneInfo("UTC")).to_numpy()
    except SparkfeatError:
        return None  # Such values can still be categories.


def _are_times_of_day(column: str, present: pa.Array) -> bool:
    type_ = type_name(present.type)
    if type_ != "string" or names_a_key(column):
        return type_ == "time_of_day"
    if seconds_of_day(present[0].as_py()) is None:
        return False
    return all(seconds_of_day(text) is not None for text in pc.unique(present).to_pylist())


def _for_times(column: str, sample: Sample, seconds: np.ndarray, unit: str | None = None) -> Choice:
    has_clock = len(np.unique(seconds % DAY)) > 1
    days = np.ptp(seconds) / DAY
    parts = ["year"] if days > 366 else []
    parts += ["month", "weekday"]
    if days > 90 and sample.rows >= _ROWS_IN_A_DAY * min(days, 366):
        parts.append("day_of_year")
    if has_clock:
        parts += ["hour", "time_of_day"]
    feature = Timestamp(column, parts=parts, unit=unit)
    reason = ("times" if has_clock else "dates") + (f", as {unit} since 1970" if unit else "")
    return Choice(feature, f"{reason}; set timezone to the zone whose clocks matter" if has_clock else reason)


def _for_numbers(column: str, sample: Sample, label: SampledLabel | None) -> Choice:
    values = sample.columns[column]
    present = without_nulls(values)
    numbers = read_numbers(values, column)
    finite = numbers[np.isfinite(numbers)]
    if len(finite) == len(present) and (unit := _epoch_unit(column, finite)):
        return _for_times(column, sample, finite / PER_SECOND[unit], unit)
    if not is_whole(column, present):
        return _for_amounts(column, sample, numbers, "")

    verdict = _judge_by_name(column)
    is_integer = pa.types.is_integer(values.type)
    if is_integer and _never_repeats(present) and _are_row_numbers(column, finite, sample.rows):
        return _ROW_ID
    if verdict is None and _look_like_dates(finite):
        note = f", dates such as {finite[0]:.0f}; parse them to learn from months and weekdays"
        return _for_amounts(column, sample, numbers, note)
    # pandas makes floats of integers that have nulls. Other floats, and those of unread rows, may hold fractions.
    was_integer = len(present) < len(values) == sample.rows
    if verdict is None and (is_integer or was_integer):
        verdict = _judge_by_values(numbers, label)
    note = f", {verdict.evidence}" if verdict else ""
    if verdict and verdict.is_code:
        return _for_categories(column, present, note)
    return _for_amounts(column, sample, numbers, note)


def _for_amounts(column: str, sample: Sample, numbers: np.ndarray, note: str) -> Choice:
    finite = numbers[np.isfinite(numbers)]
    feature = Numeric(column, scale="quantile")  # No outlier or long tail can then swamp the other values.
    notes = [type_name(sample.columns[column].type) + note]
    if len(finite) < len(numbers):
        notes.append(f"{len(numbers) - len(finite):,} of {len(numbers):,} missing")
        feature = replace(feature, missing_flag=f"{column}_missing" not in sample.columns)
    return Choice(feature, ", ".join(notes))


class _Verdict(NamedTuple):
    """Whether whole numbers are codes or amounts, and why."""

    is_code: bool
    evidence: str


def _epoch_unit(column: str, numbers: np.ndarray) -> str | None:
    """The unit, if these finite numbers look like times that count from 1970."""
    is_named = names_a_time(column)
    if names_a_key(column) or (not is_named and (names_a_code(column) or names_an_amount(column))):
        return None
    earliest, latest = _NAMED_TIMES if is_named else _UNNAMED_TIMES
    for unit, per_second in PER_SECOND.items():
        if earliest <= numbers.min() / per_second and numbers.max() / per_second <= latest:
            return unit
    return None


def _are_row_numbers(column: str, numbers: np.ndarray, table_rows: int) -> bool:
    """For integers that never repeat: whether they lie too close together for that to be chance, or rise row by row."""
    span = numbers.max() - numbers.min() + 1
    expected_repeats = len(numbers) ** 2 / (2 * span)
    if expected_repeats > 10:
        return True
    return not names_an_amount(column) and bool((np.diff(numbers) > 0).mean() > 0.9 or span <= 2 * table_rows)


def _look_like_dates(numbers: np.ndarray) -> bool:
    """Such as 20240315."""
    years, months, days = numbers // 10_000, numbers // 100 % 100, numbers % 100
    return bool(((years >= 1900) & (years < 2100) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _judge_by_name(column: str) -> _Verdict | None:
    if names_a_code(column):
        return _Verdict(True, "named as a code")
    return _Verdict(False, "named as an amount") if names_an_amount(column) else None


def _judge_by_values(numbers: np.ndarray, label: SampledLabel | None) -> _Verdict:
    """`numbers` has each sampled row's integer, or NaN. An amount's neighbours behave alike, and a code's do not."""
    present = numbers[~np.isnan(numbers)]
    values, counts = np.unique(present, return_counts=True)
    if 2 * len(values) > len(present):
        return _Verdict(False, "they seldom repeat")
    if values[0] < -1:
        return _Verdict(False, "some are negative")
    if len(values) > 2 and np.mean(present[present != 0] % 5 == 0) > 0.6:
        return _Verdict(False, "most are round")
    if values[0] >= _LONG_CODE and len(values) < _MIN_DENSITY * (values[-1] - values[0]):
        return _Verdict(5 * len(values) <= len(present), "long and far apart")
    if len(values) <= FEW_VALUES:
        return _Verdict(False, "spread as counts are") if _has_one_peak(counts) else _Verdict(True, "few")
    if len(values) < _MIN_DENSITY * (values[-1] - values[0]):
        return _Verdict(False, "far apart")
    if label and (verdict := _judge_by_label(numbers, values, label)):
        return verdict
    if _is_ragged(counts):
        return _Verdict(True, "neighbours differ widely in frequency, as ids do")
    return _Verdict(False, "make it a category if they are ids")


def _judge_by_label(numbers: np.ndarray, values: np.ndarray, label: SampledLabel) -> _Verdict | None:
    """None if the label does not depend on the numbers."""
    ranks = np.searchsorted(values, numbers)
    by_value = label.explained(ranks)
    chance = np.sqrt(2 * len(values)) / len(numbers)  # The standard error of that share.
    if by_value < 5 * chance:
        return None
    by_range = label.explained(ranks * _RANGES // len(values))
    if by_range > by_value / 2:
        return _Verdict(False, "the label follows their order")
    return _Verdict(True, "the label depends on them, but not on their order")


def _has_one_peak(counts: np.ndarray) -> bool:
    """Whether the frequencies rise to one peak, and fall to a tail, give or take a little."""
    least_variation = 2 * counts.max() - counts[0] - counts[-1]
    has_tail = 5 * counts[-1] <= counts.max()
    return bool(len(counts) > 2 and has_tail and np.abs(np.diff(counts)).sum() <= 1.25 * least_variation)


def _is_ragged(counts: np.ndarray) -> bool:
    """Whether neighbours differ by more than chance, and nearly as much as any two values do."""
    chi_square = np.mean(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
    logs = np.log(counts)
    return bool(chi_square > 2 and np.mean(np.diff(logs) ** 2) > logs.var())
