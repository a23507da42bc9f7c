"""The group of each row. It is part of the stored format.

A group's key joins the keys of its columns with `|`, in which `\\` and `|` are escaped and a null is `\\N`.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.keys import KEY_TYPE, read_keys
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.columns.types import family, type_name

Result = TypeVar("Result")


def once_per_array(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps a result as long as the array that is the first argument lives, since many features read one column."""
    results: dict[tuple[Any, ...], Result] = {}

    @functools.wraps(function)
    def remembering(values: pa.Array, *arguments: Any) -> Result:
        key = (id(values), *arguments)
        if key not in results:
            results[key] = function(values, *arguments)
            weakref.finalize(values, results.pop, key, None)
        return results[key]

    return remembering


def read_groups(
    arrays: Sequence[pa.Array], columns: Sequence[str], fitted_types: Sequence[str] = ()
) -> tuple[pa.Array, np.ndarray]:
    """As `read_keys`, for one column or several together. No key is null."""
    parts = []
    for array, column, fitted_type in zip(arrays, columns, fitted_types or ["null"] * len(columns), strict=True):
        keys, codes = read_keys(array, column, fitted_type)
        if len(columns) > 1 and may_be_text(array):  # A vocabulary can match other spellings only of a whole key.
            keys = plain_keys(keys)
        for special in "\\|" if len(columns) > 1 else "\\":
            keys = pc.replace_substring(keys, special, f"\\{special}")
        parts.append((keys.fill_null(b"\\N"), codes))
    return functools.reduce(_joined, parts)


def may_be_text(values: pa.Array) -> bool:
    return family(type_name(values.type)) in ("text", None)


def _joined(first: tuple[pa.Array, np.ndarray], second: tuple[pa.Array, np.ndarray]) -> tuple[pa.Array, np.ndarray]:
    (first_keys, first_codes), (second_keys, second_codes) = first, second
    pairs = pa.array(first_codes.astype(np.int64) * len(second_keys) + second_codes).dictionary_encode()
    in_first, in_second = np.divmod(pairs.dictionary.to_numpy(), len(second_keys))
    keys = pc.binary_join_element_wise(
        first_keys.take(in_first), second_keys.take(in_second), pa.scalar(b"|", KEY_TYPE)
    )
    return keys, pairs.indices.to_numpy()
