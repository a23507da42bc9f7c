"""Chooses a label's task, and finds the columns that leak the label by how much of its variance each explains."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_array, null_mask
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.sequences import read_steps
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Label, Numeric, Sequence, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.features.label import has_a_rare_class
from sparkfeat.inference.trial import Trial
from sparkfeat.inference.values import (
    ENOUGH_ROWS,
    FEW_VALUES,
    is_whole,
    names_a_key,
    names_an_amount,
    names_classes,
    not_a_number,
    unparsed,
    value_codes,
    without_nulls,
)
from sparkfeat.statistics.keys import order_by_value
from sparkfeat.statistics.simple import declared_order

MAX_CLASSES = 1_000

_FEW_CLASSES = 10
_ROWS_TO_MEASURE = 200
_FOLDS = 5
_ENOUGH_HELD_OUT = 20_000  # Rows. Of a larger sample, only some folds are tried.

# Shares of the label's variance. A copy with one class in twenty wrong has 0.81.
_MOST_OF_CLASSES, _ALL_OF_CLASSES = 0.8, 0.97
_MOST_OF_RANKS, _ALL_OF_RANKS = 0.96, 0.997
_ROWS_OF_A_COPY = 16
_MOST_RANGES = 1_000
_ROWS_IN_A_RANGE = 8


def choose_label(column: str, parts: Iterable[pa.Array]) -> tuple[Label, str]:
    """The label, and the reason. It reads the column until the task is certain: a sample can miss a rare class."""
    classes: set[Any] = set()
    has_nulls = False
    is_number = False
    are_whole = True
    order: list[Any] = []
    for values in parts:
        require_single_values(column, type_name(values.type))
        if type_name(values.type) == "duration":
            return Label(column, task="regression"), "a duration, as seconds"
        values = composed(values)
        if len(declared_order(values, column)) > len(order):
            order = values.dictionary.to_pylist()
        present = without_nulls(values)
        if pa.types.is_dictionary(present.type):
            present = present.dictionary_decode()
        classes.update(pc.unique(present).to_pylist())
        has_nulls |= len(present) < len(values)
        is_number |= family(type_name(values.type)) == "number"
        if len(present):
            are_whole &= is_whole(column, present)
        if len(classes) > MAX_CLASSES:
            break

    _refuse_unread_amounts(column, classes)
    is_too_many = len(classes) > MAX_CLASSES
    count = f"over {MAX_CLASSES:,}" if is_too_many else f"{len(classes):,}"
    if len(classes) < 2 or (is_too_many and not is_number):
        noun = "value" if len(classes) == 1 else "values"
        raise SparkfeatError(
            f"Label {column!r} must hold numbers or 2 to {MAX_CLASSES:,} classes, but has {count} distinct "
            f"{noun}. Choose another column."
        )
    if len(classes) == 2:
        task = "binary"
    elif not is_number or (are_whole and _are_classes(column, classes)):
        task = "multiclass"
    else:
        task = "regression"
    advice = "; it has nulls, so filter those rows out before the fit" if has_nulls else ""
    if task == "regression":
        return Label(column, task=task), f"{count} distinct{advice}"
    ascending = _ascending(column, classes)
    ordered = [value for value in order if value in classes] if classes <= set(order) else ascending
    label = Label(column, task=task, classes=None if ordered == ascending else ordered)
    positive = f", the positive class is {ordered[1]!r:.80}" if task == "binary" else ""
    return label, f"{count} distinct{positive}{advice}"


def _ascending(column: str, classes: set[Any]) -> list[Any]:
    """As a `Label` numbers them."""
    values = list(classes)
    keys, codes = read_keys(as_array(values, column), column)
    return [values[index] for index in order_by_value(keys.take(codes).to_pylist())]


def _refuse_unread_amounts(column: str, classes: set[Any]) -> None:
    """Prices or dates that came as text would make a class each."""
    if len(classes) <= _FEW_CLASSES or not all(isinstance(value, str) for value in classes):
        return
    texts = pa.array(sorted(classes))
    is_code = names_classes(column) or names_a_key(column)
    fault = unparsed(texts) if len(classes) > FEW_VALUES else None
    if cell := not_a_number(texts, may_be_codes=is_code or len(classes) <= FEW_VALUES):
        fault = (
            f"it holds numbers, but also {cell!r:.80}; write every cell as a plain number, and drop rows that have none"
        )
    if fault:
        raise SparkfeatError(
            f"Label {column!r} would be taken as classes, but {fault}. "
            f"If its values are classes, leave label out, and add Label({column!r}, task='multiclass') yourself."
        )


def _are_classes(column: str, numbers: set[Any]) -> bool:
    """Classes are named as such, or are a handful, or are numbered in turn from 0 or 1."""
    if names_classes(column):
        return len(numbers) <= MAX_CLASSES
    if names_an_amount(column) or len(numbers) > FEW_VALUES:
        return False
    are_in_turn = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(numbers)
    return are_in_turn or len(numbers) <= _FEW_CLASSES


def require_single_values(column: str, type_: str) -> None:
    if family(type_) is None:
        raise SparkfeatError(f"Label {column!r} must hold one value a row, but holds {type_}. Choose another.")
    if type_ == "time_of_day":
        raise SparkfeatError(f"Label {column!r} holds times of day. Convert them to numbers, or to text for classes.")


class SampledLabel:
    """The label of each sampled row: its class, or for regression its rank, which no outlier can sway.

    Attributes:
        rows: The indices of the sampled rows that have a label.
        can_tell: Whether those are enough to measure anything by.
        is_rare: Whether they show that one of two classes is rare.
    """

    def __init__(self, label: Label, values: pa.Array) -> None:
        self.column = label.column
        self.has_classes = label.task != "regression"
        self.rows = np.flatnonzero(~null_mask(values))
        known = without_nulls(values)
        if self.has_classes:
            self._y = value_codes(known)
        else:
            numbers = read_numbers(known, label.column)
            self._y = np.searchsorted(np.sort(numbers), numbers)
        self.class_count = len(np.unique(self._y))
        self.can_tell = len(self.rows) >= _ROWS_TO_MEASURE and self.class_count > 1
        self.is_rare = self.can_tell and label.task == "binary" and has_a_rare_class(np.bincount(self._y).tolist())

    @cached_property
    def blank_trial(self) -> Trial:
        """One to measure each column alone in. Nothing may be added to it."""
        return self.trial()

    def trial(self, groups: np.ndarray | None = None) -> Trial:
        """A model of the labelled `rows` that knows nothing yet. The rows of a group are held out together."""
        groups = np.arange(len(self._y)) if groups is None else groups
        folds = np.random.RandomState(0).permutation(groups.max() + 1)[groups] % _FOLDS
        needed = min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / len(folds)))
        is_held_out = folds == np.unique(folds)[:needed, None]
        if not self.has_classes:
            return Trial(self._y[:, None], False, is_held_out)
        commonest = np.argsort(-np.bincount(self._y), kind="stable")[: 1 if self.class_count == 2 else _FEW_CLASSES]
        return Trial(self._y[:, None] == commonest, True, is_held_out)

    def fewest_in_a_class(self, groups: np.ndarray) -> int:
        """How many groups the labelled `rows` fall into: those of the class that has the fewest, or all of them."""
        classes = self._y if self.has_classes else np.zeros_like(groups)
        return int(np.bincount(np.unique(groups * self.class_count + classes) % self.class_count).min())

    def explained(self, groups: np.ndarray) -> float:
        """The share of the label's variance that lies between the groups, less what chance would put there.

        `groups` has a whole number for each sampled row. With too few rows to tell, the share is 0.
        """
        distinct, groups = np.unique(groups[self.rows], return_inverse=True)
        spare_rows = len(groups) - len(distinct)
        if spare_rows < max(ENOUGH_ROWS / 2, len(groups) / 2):
            return 0.0
        within = self._sum_of_squares(groups) / spare_rows
        total = self._sum_of_squares(np.zeros_like(groups)) / (len(groups) - 1)
        return 1 - within / total if total > 0 else 0.0

    def _sum_of_squares(self, groups: np.ndarray) -> float:
        """Around each group's mean. Classes count as one-hot vectors."""
        sizes = np.bincount(groups)
        if not self.has_classes:
            means = np.bincount(groups, self._y) / sizes
            return float(np.square(self._y - means[groups]).sum())
        class_count = self._y.max() + 1
        pairs, counts = np.unique(groups * class_count + self._y, return_counts=True)
        return float(len(groups) - (counts**2 / sizes[pairs // class_count]).sum())


class Suspicion(NamedTuple):
    share: float  # Of the label's variance, which the column explains by itself.
    is_leak: bool


def suspect(feature: Feature, values: pa.Array, label: SampledLabel) -> Suspicion | None:
    """Whether a column gives the label away, or nearly so. None if it does not explain suspiciously much.

    A strong input and a leak can explain equally much. So a column counts as a leak where it explains all but
    everything, or where it explains most and has the form of a copy: one value for each class, or a value in only some
    classes' rows.
    """
    groupings = copies = [null_mask(values)]
    type_family = family(type_name(values.type))
    if isinstance(feature, Sequence):
        lengths = read_steps(values, feature.columns[0], None)[1]
        copies = [*copies, lengths == 0]
        groupings = [*copies, lengths]
    elif type_family is not None:
        codes = value_codes(values)
        is_commonest = codes == np.bincount(codes + 1).argmax() - 1
        has_a_value_for_each_class = codes.max() < label.class_count
        copies = [*copies, is_commonest, *([codes] if has_a_value_for_each_class else [])]
        is_amount = type_family in ("number", "duration") and isinstance(feature, Numeric | Timestamp)
        groupings = [*copies, _ranges(read_numbers(values, feature.columns[0])) if is_amount else codes]

    most, everything = (_MOST_OF_CLASSES, _ALL_OF_CLASSES) if label.has_classes else (_MOST_OF_RANKS, _ALL_OF_RANKS)
    share = max(map(label.explained, groupings))
    if share < most:
        return None
    return Suspicion(share, is_leak=share >= everything or max(map(label.explained, copies)) >= most)


def is_copy(values: pa.Array, labels: pa.Array) -> bool:
    """Whether the two are equal, in enough rows to rule out chance. That takes fewer than `suspect` needs."""
    return len(values) >= _ROWS_OF_A_COPY and values.equals(labels)


def _ranges(numbers: np.ndarray) -> np.ndarray:
    """Cuts the numbers into ranges of equally many. Nulls are a range, and so is a value that fills one by itself."""
    ascending = np.sort(numbers)
    size = max(_ROWS_IN_A_RANGE, len(numbers) // _MOST_RANGES)
    first, last = np.searchsorted(ascending, numbers), np.searchsorted(ascending, numbers, "right") - 1
    return first // size + last // size
