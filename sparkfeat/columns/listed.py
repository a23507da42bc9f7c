"""Reads a list of distinct values that a caller gave, such as a vocabulary."""

from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_array, null_mask
from sparkfeat.columns.keys import key_value, read_keys
from sparkfeat.columns.mixed import of_one_type
from sparkfeat.errors import SparkfeatError


def read_listed(what: str, values: Any, column: str) -> pa.Array:
    """The values in Arrow. They must be in a fixed order, and none may be null. `what` names them in an error."""
    if isinstance(values, str | bytes | dict | set | frozenset) or not hasattr(values, "__len__"):
        raise SparkfeatError(f"{what} must be a list, but is a {type(values).__name__}: {values!r:.80}.")
    array = of_one_type(as_array(values, column), column)
    is_null = null_mask(array)
    if is_null.any():
        raise SparkfeatError(f"{what} has a null at position {is_null.argmax()}. Null has its own id: leave it out.")
    return array


def distinct_keys(what: str, values: pa.Array, column: str, fitted_type: str = "null") -> pa.Array:
    """The key of each value. A key that comes twice is refused."""
    keys, codes = read_keys(values, column, fitted_type)
    keys = keys.take(codes)
    repeat = first_repeat(keys.dictionary_encode().indices.to_numpy())
    if repeat is not None:
        value = key_value(keys[repeat].as_py(), "string")
        raise SparkfeatError(f"{what} has {value!r:.80} more than once. Give each value once.")
    return keys


def plain_values(what: str, values: pa.Array, keys: pa.Array) -> tuple[Any, ...]:
    """Whole numbers and booleans stay as they are. Any other value becomes the text of its key, which JSON can hold."""
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        return tuple(values.to_pylist())
    try:
        return tuple(keys.cast(pa.large_string()).to_pylist())
    except pa.ArrowInvalid:
        raise SparkfeatError(f"{what} has bytes that are no text. Give the column and the values as hex.") from None


def first_repeat(numbers: np.ndarray) -> int | None:
    """The first position whose number came before."""
    is_repeat = np.ones(len(numbers), bool)
    is_repeat[np.unique(numbers, return_index=True)[1]] = False
    return int(is_repeat.argmax()) if is_repeat.any() else None
