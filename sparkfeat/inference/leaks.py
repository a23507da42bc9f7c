"""Finds a column that all but gives the label away."""

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.features import Numeric, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.values import value_codes

# The share of the variance beyond which a column is suspect. A copy with one class in twenty wrong has 0.81.
_OF_CLASSES = 0.8
_OF_RANKS = 0.96
_MOST_RANGES = 1_000
_ROWS_IN_A_RANGE = 8


def leaked_share(feature: Feature, values: pa.Array, label: SampledLabel) -> float | None:
    """The share of the label's variance that the column explains by itself, if that is suspiciously much."""
    groupings = [null_mask(values)]
    type_family = family(type_name(values.type))
    if type_family == "number" and isinstance(feature, Numeric | Timestamp):
        groupings.append(_ranges(read_numbers(values, feature.column)))
    elif type_family is not None:
        groupings.append(value_codes(values))
    share = max(map(label.explained, groupings))
    return share if share >= (_OF_CLASSES if label.has_classes else _OF_RANKS) else None


def _ranges(numbers: np.ndarray) -> np.ndarray:
    """Cuts the numbers into ranges of equally many. Nulls are a range, and so is a value that fills one by itself."""
    ascending = np.sort(numbers)
    size = max(_ROWS_IN_A_RANGE, len(numbers) // _MOST_RANGES)
    first, last = np.searchsorted(ascending, numbers), np.searchsorted(ascending, numbers, "right") - 1
    return first // size + last // size
