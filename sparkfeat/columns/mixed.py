"""Gives one type to a column whose Python values have several, as a fit must store one."""

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, listed


def of_one_type(values: pa.Array, column: str) -> pa.Array:
    """Numbers become doubles. With text or a long integer among them, every value becomes the text of its key."""
    if pa.types.is_large_list(values.type):
        inner = of_one_type(values.values, column)
        if inner.type == values.type.value_type:
            return values
        return pa.LargeListArray.from_arrays(values.offsets, inner, mask=values.is_null())
    if not pa.types.is_union(values.type):
        return values
    types = sorted({type_name(member.type) for member in values.type} - {"null"})
    families = set(map(family, types))
    if families <= {"number"}:
        numbers = read_numbers(values, column)
        integers = [values.field(n) for n, member in enumerate(values.type) if not pa.types.is_floating(member.type)]
        if not any((np.abs(read_numbers(member, column)) >= 2**53).any() for member in integers):
            return pa.array(numbers, from_pandas=True)
    if families <= {"number", "bool", "text"}:
        keys, codes = read_keys(values, column)
        return keys.cast(pa.large_string()).take(codes)
    raise SparkfeatError(f"Column {column!r} holds values of the types {listed(types)}. Give them all one type.")
