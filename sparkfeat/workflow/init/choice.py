"""Chooses a column's kind from its type and its values."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import MAX_WIDTH, read_numbers
from sparkfeat.columns.steps import read_steps
from sparkfeat.columns.times import DAY, read_wall_clock
from sparkfeat.columns.types import element, family, stem, type_name
from sparkfeat.errors import SparkfeatError

_FEW_VALUES = 32  # Whole numbers with at most this many distinct values are codes, and not amounts.
_MANY_VALUES = 1_000  # Beyond this, a vocabulary leaves its rare values out.
_MAX_CLASSES = 1_000
_MAX_STEPS = 512
_ENOUGH_ROWS = 50  # In fewer rows, all values can differ without being keys.
_TEXT_BYTES = 60  # Text that is longer on average is free text.
_MAX_SKEW = 3  # Numbers that are more skewed are scaled by quantile.
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|key|code|zip|sku)s?$)|[a-z](Id|ID|Key|Code)s?$")
_DIGITS = r"^[-+]?[\d., ]*\d$"
_ISO_DATE = r"^\d{4}-\d\d-\d\d"

Spec = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """A feature as the configuration declares it, and the reason that is written beside it."""

    spec: Spec | None  # None leaves the column out.
    reason: str


def choose(column: str, values: pa.Array, others: Collection[str]) -> Choice:
    """Chooses from a sample of the column. `others` are the table's columns, whose names no output may take."""
    type_ = type_name(values.type)
    if family(element(type_)) is None:
        return Choice(None, f"no kind reads {type_}; select single values from it")
    if null_mask(values).all():
        return Choice(None, "it has only nulls")
    if type_ == "vector":
        return Choice({"kind": "numeric", "column": column}, "a Vector")
    if element(type_) != type_:
        return _for_lists(column, values)
    return _for_single_values(column, values, others)


def choose_label(column: str, parts: Iterable[pa.Array]) -> Choice:
    """Chooses the task. It reads the column until that is certain, because a sample can miss a rare class."""
    classes: set[Any] = set()
    has_nulls = False
    is_number = False
    is_whole = True
    for values in parts:
        type_ = type_name(values.type)
        if family(type_) is None:
            raise SparkfeatError(f"Label {column!r} must hold one value a row, but holds {type_}. Choose another.")
        present = _without_nulls(values)
        classes.update(pc.unique(present).to_pylist())
        has_nulls |= len(present) < len(values)
        is_number |= family(type_) == "number"
        if len(present):
            is_whole &= _is_whole(column, present)
        if len(classes) > _MAX_CLASSES:
            break

    is_too_many = len(classes) > _MAX_CLASSES
    count = f"over {_MAX_CLASSES:,}" if is_too_many else f"{len(classes):,}"
    if len(classes) < 2 or (is_too_many and not is_number):
        noun = "value" if len(classes) == 1 else "values"
        raise SparkfeatError(
            f"Label {column!r} must hold numbers or 2 to {_MAX_CLASSES:,} classes, but has {count} distinct "
            f"{noun}. Choose another column."
        )
    if len(classes) == 2:
        task = "binary"
    elif not is_number or (is_whole and len(classes) <= _FEW_VALUES):
        task = "multiclass"
    else:
        task = "regression"
    advice = "; it has nulls, so filter those rows out before the fit" if has_nulls else ""
    return Choice({"kind": "label", "column": column, "task": task}, f"{count} distinct{advice}")


def _for_single_values(column: str, values: pa.Array, others: Collection[str]) -> Choice:
    present = _without_nulls(values)
    distinct = len(pc.unique(present))
    if distinct == 1 and len(present) == len(values):
        return Choice(None, "it has one value")
    seconds = _as_times(column, present)
    if seconds is not None:
        return _for_times(column, seconds, others)

    type_ = type_name(values.type)
    is_text = family(type_) == "text"
    is_id = _is_whole(column, present) and bool(_ID_NAME.search(column))
    never_repeats = distinct == len(present) and distinct >= _ENOUGH_ROWS
    if never_repeats and (is_text or is_id or _is_row_number(present)):
        return Choice(None, "each row has its own value, as a key has")
    if is_text and distinct > _FEW_VALUES and _mean_bytes(present) > _TEXT_BYTES:
        return Choice(None, "it is free text; embed it, or split it into a list of words")
    if family(type_) != "number" or is_id or _is_code(present, distinct):
        return Choice(_categorical(column, distinct), f"{type_}, {distinct:,} distinct{_stray_word_note(present)}")
    return _for_numbers(column, values, others)


def _categorical(column: str, distinct: int) -> Spec:
    limits = {"min_count": 5, "max_size": 1_000_000} if distinct > _MANY_VALUES else {}
    return {"kind": "categorical", "column": column, **limits}


def _stray_word_note(present: pa.Array) -> str:
    """A note for text that is mostly numbers. One cell such as `#DIV/0!` turns a column of amounts into text."""
    if type_name(present.type) != "string":
        return ""
    is_numeral = pc.match_substring_regex(present, _DIGITS)
    words = present.filter(pc.invert(is_numeral))
    if not 0 < len(words) < len(present) / 2:
        return ""
    example = words[0].as_py()[:40]
    return f"; mostly numbers, but it holds {example!r}: for amounts, mend that and use kind: numeric"


def _for_numbers(column: str, values: pa.Array, others: Collection[str]) -> Choice:
    numbers = read_numbers(values, column)
    finite = numbers[np.isfinite(numbers)]
    spec: Spec = {"kind": "numeric", "column": column}
    notes = [type_name(values.type)]
    if len(finite) and _is_skewed(finite):
        spec["scale"] = "quantile"
        notes.append("skewed")
    if len(finite) < len(numbers):
        notes.append(f"{1 - len(finite) / len(numbers):.1%} missing")
        if f"{column}_missing" not in others:
            spec["missing_flag"] = True
    return Choice(spec, ", ".join(notes))


def _for_times(column: str, seconds: np.ndarray, others: Collection[str]) -> Choice:
    has_clock = len(np.unique(seconds % DAY)) > 1
    parts = ["month", "weekday"]
    if has_clock:
        parts += ["hour", "time_of_day"]
    spec: Spec = {"kind": "timestamp", "column": column, "parts": parts}
    output_names = tuple(f"{column}_{part}" for part in parts)
    if any(other.startswith(output_names) for other in others):
        spec["name"] = f"{column}_part"
    if has_clock:
        return Choice({**spec, "timezone": "UTC"}, "times; set the zone whose clocks matter")
    return Choice(spec, "dates")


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
    numeric = {"kind": "numeric", "column": column}
    if is_amount and is_flat and lengths.min() == longest and longest <= MAX_WIDTH:
        return Choice(numeric, f"arrays of {longest:,} numbers")

    element_spec = numeric if is_amount else _categorical(column, len(pc.unique(elements)))
    spec = {"kind": "sequence", "element": element_spec, "max_length": min(longest, _MAX_STEPS)}
    return Choice(spec, f"{type_}, up to {longest:,} long; longer lists than max_length lose their start")


def _as_times(column: str, present: pa.Array) -> np.ndarray | None:
    """The values as seconds since 1970, or None if they are not times."""
    type_ = type_name(present.type)
    is_iso_text = type_ == "string" and pc.all(pc.match_substring_regex(present, _ISO_DATE)).as_py()
    if family(type_) != "time" and not is_iso_text:
        return None
    try:
        return read_wall_clock(present, column, ZoneInfo("UTC"), False).to_numpy()
    except SparkfeatError:
        return None  # Such values can still be categories.


def _without_nulls(values: pa.Array) -> pa.Array:
    return values.filter(pa.array(~null_mask(values)))


def _mean_bytes(texts: pa.Array) -> float:
    return pc.mean(pc.binary_length(texts)).as_py()


def _is_skewed(numbers: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        third_moment = np.mean((numbers - numbers.mean()) ** 3)
        return bool(abs(third_moment) > _MAX_SKEW * numbers.std() ** 3)


def _is_whole(column: str, present: pa.Array) -> bool:
    if family(type_name(present.type)) != "number":
        return False
    numbers = read_numbers(present, column)
    return bool((np.isfinite(numbers) & (numbers == np.floor(numbers))).all())


def _is_code(present: pa.Array, distinct: int) -> bool:
    """Whether these are a few integers that repeat. Floats never count, because unread rows may hold fractions."""
    return pa.types.is_integer(present.type) and distinct <= _FEW_VALUES and 2 * distinct <= len(present)


def _is_row_number(present: pa.Array) -> bool:
    """Whether these are integers that nearly always rise from one row to the next."""
    if not pa.types.is_integer(present.type):
        return False
    rises = np.diff(present.to_numpy()) > 0
    return bool(rises.mean() > 0.9)
