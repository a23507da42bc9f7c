"""Plain facts about the sampled values of a column."""

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name

FEW_VALUES = 32
ENOUGH_ROWS = 50  # In fewer rows, chance can make a column look like anything.


def without_nulls(values: pa.Array) -> pa.Array:
    return values.filter(pa.array(~null_mask(values)))


def is_whole(column: str, present: pa.Array) -> bool:
    if family(type_name(present.type)) != "number":
        return False
    numbers = read_numbers(present, column)
    return bool((np.isfinite(numbers) & (numbers == np.floor(numbers))).all())


def value_codes(values: pa.Array) -> np.ndarray:
    """A whole number for each row, the same for equal values. A null has -1."""
    return values.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)
