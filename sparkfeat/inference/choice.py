"""Chooses a column's kind from its type, its name and its values."""

from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import MAX_WIDTH, read_numbers
from sparkfeat.columns.steps import read_steps
from sparkfeat.columns.times import DAY, PER_SECOND, read_wall_clock
from sparkfeat.columns.types import element, family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Categorical, Numeric, Sequence, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.inference import integers, names, texts
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.sample import Sample
from sparkfeat.inference.values import ENOUGH_ROWS, is_whole, without_nulls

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
    if (seconds := _as_times(column, present)) is not None:
        return _for_times(column, sample, seconds)
    if column in sample.categories and is_whole(column, present):
        return _for_categories(column, present, ", a pandas category")
    if family(type_) == "number":
        return _for_numbers(column, sample, label)
    return _for_texts(column, present) if type_ == "string" else _for_categories(column, present, "")


def _for_texts(column: str, present: pa.Array) -> Choice:
    fault = None if names.names_a_key(column) else texts.unparsed(present)
    if fault:
        feature = None if _never_repeats(present) else _categorical(column, len(pc.unique(present)))
        return Choice(feature, fault, is_worth_a_warning=True)
    if tokens := texts.as_tokens(column, present):
        return Choice(*tokens)
    note = texts.stray_word_note(present)
    if note and _never_repeats(present):
        return Choice(None, f"text that never repeats{note}", is_worth_a_warning=True)
    return _for_categories(column, present, note)


def unreadable(type_: str) -> str:
    return f"no kind reads {type_}; select single values from it"


def _for_categories(column: str, present: pa.Array, note: str) -> Choice:
    if _never_repeats(present):
        return _ROW_ID
    distinct = len(pc.unique(present))
    return Choice(_categorical(column, distinct), f"{type_name(present.type)}, {distinct:,} distinct{note}")


def _categorical(column: str, distinct: int) -> Categorical:
    return Categorical(column, min_count=5, max_size=1_000_000) if distinct > _MANY_VALUES else Categorical(column)


def _for_numbers(column: str, sample: Sample, label: SampledLabel | None) -> Choice:
    values = sample.columns[column]
    present = without_nulls(values)
    numbers = read_numbers(values, column)
    finite = numbers[np.isfinite(numbers)]
    if len(finite) == len(present) and (unit := integers.epoch_unit(column, finite)):
        return _for_times(column, sample, finite / PER_SECOND[unit], unit)
    if not is_whole(column, present):
        return _for_amounts(column, sample, numbers, "")

    verdict = integers.judge_by_name(column)
    is_integer = pa.types.is_integer(values.type)
    if is_integer and _never_repeats(present) and integers.numbers_the_rows(column, finite, sample.rows):
        return _ROW_ID
    if verdict is None and integers.spell_dates(finite):
        note = f", dates such as {finite[0]:.0f}; parse them to learn from months and weekdays"
        return _for_amounts(column, sample, numbers, note)
    # pandas makes floats of integers that have nulls. Other floats, and those of unread rows, may hold fractions.
    was_integer = len(present) < len(values) == sample.rows
    if verdict is None and (is_integer or was_integer):
        verdict = integers.judge_by_values(numbers, label)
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


def _for_times(column: str, sample: Sample, seconds: np.ndarray, unit: str | None = None) -> Choice:
    has_clock = len(np.unique(seconds % DAY)) > 1
    days = np.ptp(seconds) / DAY
    parts = ["year"] if days > 366 else []
    parts += ["month", "weekday"]
    if days > 90 and sample.rows >= _ROWS_IN_A_DAY * min(days, 366):
        parts.append("day_of_year")
    if has_clock:
        parts += ["hour", "time_of_day"]
    output_names = tuple(f"{column}_{part}" for part in parts)
    is_taken = any(other.startswith(output_names) for other in sample.columns)
    feature = Timestamp(column, parts=parts, unit=unit, name=f"{column}_part" if is_taken else column)
    reason = ("times" if has_clock else "dates") + (f", as {unit} since 1970" if unit else "")
    return Choice(feature, f"{reason}; set timezone to the zone whose clocks matter" if has_clock else reason)


def _for_lists(column: str, lists: pa.Array) -> Choice:
    elements, lengths = read_steps(lists, column, None)
    lengths = lengths[~null_mask(lists)]
    if null_mask(elements).all():
        return Choice(None, "its lists hold no value")

    type_ = type_name(lists.type)
    element_type = element(type_)
    is_amount = family(element_type) == "number" and stem(element_type) not in ("int", "uint")
    is_flat = type_ == f"list<{element_type}>"
    longest = int(lengths.max())
    if is_amount and is_flat and lengths.min() == longest and longest <= MAX_WIDTH:
        return Choice(Numeric(column), f"arrays of {longest:,} numbers")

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


def _never_repeats(present: pa.Array) -> bool:
    return len(pc.unique(present)) == len(present) >= ENOUGH_ROWS
