"""Chooses a label's task, and measures how much of the label one column explains."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features import Label
from sparkfeat.inference import names
from sparkfeat.inference.texts import unparsed
from sparkfeat.inference.values import ENOUGH_ROWS, FEW_VALUES, is_whole, value_codes, without_nulls

MAX_CLASSES = 1_000

_A_HANDFUL = 10


def choose_label(column: str, parts: Iterable[pa.Array]) -> tuple[Label, str]:
    """The label, and the reason. It reads the column until the task is certain: a sample can miss a rare class."""
    classes: set[Any] = set()
    has_nulls = False
    is_number = False
    are_whole = True
    for values in parts:
        require_single_values(column, type_name(values.type))
        present = without_nulls(values)
        classes.update(pc.unique(present).to_pylist())
        has_nulls |= len(present) < len(values)
        is_number |= family(type_name(values.type)) == "number"
        if len(present):
            are_whole &= is_whole(column, present)
        if len(classes) > MAX_CLASSES:
            break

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
    are_many_texts = len(classes) > FEW_VALUES and all(isinstance(value, str) for value in classes)
    if are_many_texts and (fault := unparsed(pa.array(sorted(classes)))):
        warn(f"Label {column!r} is taken as {count} classes: {fault}.")
    return Label(column, task=task), f"{count} distinct{advice}"


def _are_classes(column: str, numbers: set[Any]) -> bool:
    """Classes are named as such, or are a handful, or are numbered in turn from 0 or 1."""
    if names.names_classes(column):
        return len(numbers) <= MAX_CLASSES
    if names.names_an_amount(column) or len(numbers) > FEW_VALUES:
        return False
    are_in_turn = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(numbers)
    return are_in_turn or len(numbers) <= _A_HANDFUL


def require_single_values(column: str, type_: str) -> None:
    if family(type_) is None:
        raise SparkfeatError(f"Label {column!r} must hold one value a row, but holds {type_}. Choose another.")


class SampledLabel:
    """The label of each sampled row: its class, or for regression its rank, which no outlier can sway."""

    def __init__(self, label: Label, values: pa.Array) -> None:
        self.column = label.column
        self.has_classes = label.task != "regression"
        self._is_known = ~null_mask(values)
        known = without_nulls(values)
        if self.has_classes:
            self._y = value_codes(known)
        else:
            numbers = read_numbers(known, label.column)
            self._y = np.searchsorted(np.sort(numbers), numbers)

    def explained(self, groups: np.ndarray) -> float:
        """The share of the label's variance that lies between the groups, less what chance would put there.

        `groups` has a whole number for each sampled row. With too few rows to tell, the share is 0.
        """
        distinct, groups = np.unique(groups[self._is_known], return_inverse=True)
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
