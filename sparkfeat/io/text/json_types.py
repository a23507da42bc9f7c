"""The Arrow type of JSON values, as Spark would infer it, and the values in that type. A bare NaN has no type."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_LONG_INTEGER = pa.decimal128(38, 0)
_NUMBERS = [pa.int64(), _LONG_INTEGER, pa.float64()]  # Each holds the ones before it.


def type_of(values: Sequence[Any]) -> pa.DataType:
    present = [value for value in values if value is not None and value == value]
    classes = set(map(type, present))
    if not classes:
        return pa.null()
    if classes == {bool}:
        return pa.bool_()
    if classes == {int}:
        size = max(max(present), ~min(present))
        return pa.int64() if size < 2**63 else _LONG_INTEGER if size < 10**38 else pa.float64()
    if classes <= {int, float}:
        return pa.float64()
    if classes == {list}:
        return pa.list_(type_of(list(itertools.chain.from_iterable(present))))
    if classes == {dict}:
        return pa.struct(fields_of(present))
    return pa.string()


def fields_of(objects: Sequence[dict[str, Any]]) -> dict[str, pa.DataType]:
    names = sorted(set(itertools.chain.from_iterable(objects)))
    return {name: type_of([fields.get(name) for fields in objects]) for name in names}


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Text holds whatever nothing else can."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first in _NUMBERS and second in _NUMBERS:
        return max(first, second, key=_NUMBERS.index)
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(common_type(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        return pa.struct(common_fields([*first, *second]))
    return pa.string()


def common_fields(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for field in fields:
        types[field.name] = common_type(types.get(field.name, pa.null()), field.type)
    return dict(sorted(types.items()))


def without_nulls(type_: pa.DataType, stand_in: pa.DataType) -> pa.DataType:
    """The type with `stand_in` wherever no value showed one."""
    if pa.types.is_list(type_):
        return pa.list_(without_nulls(type_.value_type, stand_in))
    if pa.types.is_struct(type_) and type_.num_fields:
        return pa.struct({field.name: without_nulls(field.type, stand_in) for field in type_})
    if pa.types.is_struct(type_):
        return pa.string()
    return stand_in if pa.types.is_null(type_) else type_


def to_array(values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    if pa.types.is_float64(type_):
        return pa.array([value if value is None else _as_float(value) for value in values], type_)
    values = [value if value == value else None for value in values]
    if pa.types.is_string(type_):
        return pa.array([value if value is None or type(value) is str else _as_text(value) for value in values], type_)
    if not pa.types.is_nested(type_):
        return pa.array(values, type_)
    is_null = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(type_):
        objects = [value or {} for value in values]
        children = [to_array([fields.get(field.name) for fields in objects], field.type) for field in type_]
        return pa.StructArray.from_arrays(children, fields=list(type_), mask=is_null)
    lists = [value or [] for value in values]
    offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
    elements = to_array(list(itertools.chain.from_iterable(lists)), type_.value_type)
    return pa.ListArray.from_arrays(offsets, elements, mask=is_null)


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
