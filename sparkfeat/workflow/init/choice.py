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

_FEW_VALUES = 32  # Whole numbers with no more distinct values are codes, and not amounts.
_MANY_VALUES = 1_000  # Beyond this, a vocabulary leaves its rare values out.
_MOST_CLASSES = 1_000
_MOST_STEPS = 512
_ENOUGH_ROWS = 50  # With fewer, distinct values show no key.
_TEXT_BYTES = 60
_SKEW = 3
_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|key|code|zip|sku)s?$)|[a-z](Id|ID|Key|Code)s?$")
_DIGITS = r"^[-+]?[\d., ]*\d$"
_ISO_DATE = r"^\d{4}-\d\d-\d\d"

Spec = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    spec: Spec | None  # None leaves the column out.
    reason: str


def choose(column: str, values: pa.Array, others: Collection[str]) -> Choice:
    """`others` are the table's columns, whose names no output may take."""
    name = type_name(values.type)
    if family(element(name)) is None:
        return Choice(None, f"no kind reads {name}; select single values from it")
    if null_mask(values).all():
        return Choice(None, "it has only nulls")
    if name == "vector":
        return Choice({"kind": "numeric", "column": column}, "a Vector")
    if element(name) != name:
        return _for_lists(column, values)
    present = values.filter(pa.array(~null_mask(values)))
    distinct = len(pc.unique(present))
    if distinct == 1 and len(present) == len(values):
        return Choice(None, "it has one value")
    if (seconds := _as_times(column, present)) is not None:
        return _for_times(column, seconds, others)
    is_id = _is_whole(column, present) and bool(_ID_NAME.search(column))
    if _ENOUGH_ROWS <= len(present) == distinct and (family(name) == "text" or is_id or _counts_rows(present)):
        return Choice(None, "each row has its own value, as a key has")
    if family(name) == "text" and pc.mean(pc.binary_length(present)).as_py() > _TEXT_BYTES and distinct > _FEW_VALUES:
        return Choice(None, "it is free text; embed it, or split it into a list of words")
    if family(name) != "number" or is_id or (distinct <= _FEW_VALUES and _is_code(present, distinct)):
        return Choice(_categorical(column, distinct), f"{name}, {distinct:,} distinct{_stray_word(present)}")
    return _for_numbers(column, values, others)


def choose_label(column: str, parts: Iterable[pa.Array]) -> Choice:
    """It reads on until it knows the task, because a sample can miss a rare class."""
    seen: set[Any] = set()
    missing, is_number, whole = 0, False, True
    for values in parts:
        name = type_name(values.type)
        if family(name) is None:
            raise SparkfeatError(f"Label {column!r} must hold one value a row, but holds {name}. Choose another.")
        missing += int(null_mask(values).sum())
        present = values.filter(pa.array(~null_mask(values)))
        seen.update(pc.unique(present).to_pylist())
        is_number |= family(name) == "number"
        whole &= not len(present) or _is_whole(column, present)
        if len(seen) > _MOST_CLASSES:
            break
    count = f"over {_MOST_CLASSES:,}" if len(seen) > _MOST_CLASSES else f"{len(seen):,}"
    if len(seen) < 2 or (len(seen) > _MOST_CLASSES and not is_number):
        raise SparkfeatError(
            f"Label {column!r} must hold numbers or 2 to {_MOST_CLASSES:,} classes, but has {count} distinct "
            f"value{'s' * (len(seen) != 1)}. Choose another column."
        )
    is_amount = is_number and not (whole and len(seen) <= _FEW_VALUES)
    task = "binary" if len(seen) == 2 else "regression" if is_amount else "multiclass"
    nulls = "; it has nulls, so filter those rows out before the fit" if missing else ""
    return Choice({"kind": "label", "column": column, "task": task}, f"{count} distinct{nulls}")


def _categorical(column: str, distinct: int) -> Spec:
    cut = {"min_count": 5, "max_size": 1_000_000} if distinct > _MANY_VALUES else {}
    return {"kind": "categorical", "column": column, **cut}


def _stray_word(present: pa.Array) -> str:
    """One cell such as `#DIV/0!` is enough to make text of a column of amounts."""
    if type_name(present.type) != "string":
        return ""
    words = present.filter(pc.invert(pc.match_substring_regex(present, _DIGITS)))
    if not 0 < 2 * len(words) < len(present):
        return ""
    return f"; mostly numbers, but it holds {words[0].as_py()[:40]!r}: for amounts, mend that and use kind: numeric"


def _for_numbers(column: str, values: pa.Array, others: Collection[str]) -> Choice:
    numbers = read_numbers(values, column)
    finite = numbers[np.isfinite(numbers)]
    spec: Spec = {"kind": "numeric", "column": column}
    notes = [type_name(values.type)]
    with np.errstate(all="ignore"):
        if len(finite) and abs(np.mean((finite - finite.mean()) ** 3)) > _SKEW * finite.std() ** 3:
            spec["scale"] = "quantile"
            notes.append("skewed")
    if len(finite) < len(numbers):
        notes.append(f"{1 - len(finite) / len(numbers):.1%} missing")
        if f"{column}_missing" not in others:
            spec["missing_flag"] = True
    return Choice(spec, ", ".join(notes))


def _for_times(column: str, seconds: np.ndarray, others: Collection[str]) -> Choice:
    has_clock = len(np.unique(seconds % DAY)) > 1
    parts = ["month", "weekday", *(["hour", "time_of_day"] if has_clock else [])]
    spec: Spec = {"kind": "timestamp", "column": column, "parts": parts}
    if any(other.startswith(f"{column}_{part}") for other in others for part in parts):
        spec["name"] = f"{column}_part"
    if has_clock:
        return Choice({**spec, "timezone": "UTC"}, "times; set the zone whose clocks matter")
    return Choice(spec, "dates")


def _for_lists(column: str, lists: pa.Array) -> Choice:
    name = type_name(lists.type)
    flat, lengths = read_steps(lists, column, None)
    lengths = lengths[~null_mask(lists)]
    if null_mask(flat).all():
        return Choice(None, "its lists hold no value")
    is_amount = family(element(name)) == "number" and stem(element(name)) not in ("int", "uint")
    is_flat = name == f"list<{element(name)}>"
    if is_amount and is_flat and lengths.min() == lengths.max() <= MAX_WIDTH:
        return Choice({"kind": "numeric", "column": column}, f"arrays of {lengths[0]:,} numbers")
    inner = {"kind": "numeric", "column": column} if is_amount else _categorical(column, len(pc.unique(flat)))
    longest = int(lengths.max())
    spec = {"kind": "sequence", "element": inner, "max_length": min(longest, _MOST_STEPS)}
    return Choice(spec, f"{name}, up to {longest:,} long; longer lists than max_length lose their start")


def _as_times(column: str, present: pa.Array) -> np.ndarray | None:
    name = type_name(present.type)
    if family(name) == "time" or (name == "string" and pc.all(pc.match_substring_regex(present, _ISO_DATE)).as_py()):
        try:
            return read_wall_clock(present, column, ZoneInfo("UTC"), False).to_numpy()
        except SparkfeatError:
            pass  # Such values can still be categories.
    return None


def _is_whole(column: str, present: pa.Array) -> bool:
    if family(type_name(present.type)) != "number":
        return False
    numbers = read_numbers(present, column)
    return bool((np.isfinite(numbers) & (numbers == np.floor(numbers))).all())


def _is_code(present: pa.Array, distinct: int) -> bool:
    """Values must repeat. Floats are no codes, because the rows that were not read may hold fractions."""
    return pa.types.is_integer(present.type) and 2 * distinct <= len(present)


def _counts_rows(present: pa.Array) -> bool:
    return bool(pa.types.is_integer(present.type) and np.mean(np.diff(present.to_numpy()) > 0) > 0.9)
