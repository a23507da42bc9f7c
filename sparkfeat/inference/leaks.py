"""Finds a column that gives the label away, or nearly so.

A strong input and a leak can explain equally much. So a column counts as a leak where it explains all but everything,
or where it explains most and has the form of a copy: one value for each class, or a value in only some classes' rows.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.features import Numeric, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.values import value_codes

# Shares of the label's variance. A copy with one class in twenty wrong has 0.81.
_MOST_OF_CLASSES, _ALL_OF_CLASSES = 0.8, 0.97
_MOST_OF_RANKS, _ALL_OF_RANKS = 0.96, 0.997
_ROWS_OF_A_COPY = 16
_MOST_RANGES = 1_000
_ROWS_IN_A_RANGE = 8


class Suspicion(NamedTuple):
    share: float  # Of the label's variance, which the column explains by itself.
    is_leak: bool


def suspect(feature: Feature, values: pa.Array, label: SampledLabel) -> Suspicion | None:
    """None if the column does not explain suspiciously much."""
    groupings = copies = [null_mask(values)]
    type_family = family(type_name(values.type))
    if type_family is not None:
        codes = value_codes(values)
        is_commonest = codes == np.bincount(codes + 1).argmax() - 1
        has_a_value_for_each_class = codes.max() < label.class_count
        copies = [*copies, is_commonest, *([codes] if has_a_value_for_each_class else [])]
        is_amount = type_family == "number" and isinstance(feature, Numeric | Timestamp)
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
