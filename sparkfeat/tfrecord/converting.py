"""Turns the lists that records store into the columns of a schema, and refuses to lose anything."""

import bisect
import reprlib
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.types import is_list
from sparkfeat.errors import SparkfeatError
from sparkfeat.tfrecord.decoding import Key
from sparkfeat.tfrecord.frames import Place
from sparkfeat.tfrecord.shapes import STEPS_PREFIX, columns_of, kind_of

_UNFIT = (ValueError, TypeError, pa.ArrowException)


def to_batch(place: Place, rows: int, features: dict[Key, pa.ListArray], schema: pa.Schema) -> pa.RecordBatch:
    column_of = columns_of(schema)
    found: dict[str | None, dict[bool, pa.ListArray]] = {}
    for key, lists in features.items():
        if lists.null_count < rows:
            found.setdefault(column_of(key), {})[key.has_steps] = lists
    columns = [_column(place, rows, found.get(field.name, {}), field) for field in schema]
    return pa.record_batch(columns, schema=schema) if columns else pa.record_batch([pa.nulls(rows)], ["_"]).select([])


def _column(place: Place, rows: int, stored: dict[bool, pa.ListArray], field: pa.Field) -> pa.Array:
    """`stored` has the lists of this name, by whether they are a feature list."""

    def refuse(row: int | np.integer, problem: str) -> SparkfeatError:
        return place.error(int(row), f"feature {field.name!r} {problem}")

    def convert(lists: pa.ListArray, has_steps: bool) -> pa.Array:
        return _reshaped(lists, has_steps, *_unnest(field.type)).cast(field.type)

    forms = []
    for has_steps, lists in stored.items():
        try:
            forms.append(convert(lists, has_steps))
        except _UNFIT:
            row = _first_failure(partial(convert, has_steps=has_steps), lists)
            shown = _shown(lists[row : row + 1].flatten())
            raise refuse(row, f"holds {shown}, which is no {field.type}. Give it another type in schema=.") from None
    column = forms[0] if forms else pa.nulls(rows, field.type)
    if len(forms) > 1:
        first, second = (~null_mask(lists) for lists in stored.values())
        if (both := first & second).any():
            way_out = f"Give a schema that has {STEPS_PREFIX + field.name!r} too."
            raise refuse(both.argmax(), f"is both a context feature and a feature list. {way_out}")
        column = pa.concat_arrays(forms).take(np.arange(rows) + rows * second)
    if column.null_count and not field.nullable:
        raise refuse(np.argmax(column.is_null()), "is absent, but the schema allows no null. Make its field nullable.")
    return column


def _reshaped(lists: pa.ListArray, has_steps: bool, element: pa.DataType, depth: int) -> pa.Array:
    """It raises one of _UNFIT if something would be lost."""
    if has_steps and depth == 2:
        return _with_values(lists, _reshaped(lists.flatten(), False, element, 1))
    if has_steps:
        steps = lists.flatten()
        if steps.null_count:
            raise ValueError
        lists = _with_values(lists, steps.flatten(), _offsets(steps)[_offsets(lists)])
    values = _converted(lists.flatten(), element)
    if depth == 2:  # A value a step.
        values = pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)
    if depth:
        return _with_values(lists, values)
    offsets = _offsets(lists)
    sizes = np.diff(offsets)
    if sizes.max(initial=0) > 1:
        raise ValueError
    return values if len(values) == len(lists) else values.take(pa.array(offsets[:-1], mask=sizes == 0))


def _converted(values: pa.Array, type_: pa.DataType) -> pa.Array:
    if not len(values):
        return pa.nulls(0, type_)
    if pa.types.is_dictionary(type_):
        return _converted(values, type_.value_type).dictionary_encode()
    kinds = (kind_of(values.type), kind_of(type_))
    if (kinds[0] != kinds[1] and kinds != ("int64", "float")) or pa.types.is_float16(type_):
        raise TypeError
    if pa.types.is_boolean(type_) and (values.to_numpy() >> 1).any():
        raise ValueError
    if pa.types.is_timestamp(type_):
        values = values.cast(pa.timestamp("us", type_.tz))
    elif pa.types.is_date(type_):
        values = values.cast(pa.int32()).cast(pa.date32())
    return values.cast(type_)


def _offsets(lists: pa.ListArray) -> np.ndarray:
    """Into `lists.flatten()`. A null list of ours has no values."""
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset)
    return offsets - offsets[0] if offsets[0] else offsets


def _with_values(lists: pa.ListArray, values: pa.Array, offsets: np.ndarray | None = None) -> pa.ListArray:
    offsets = _offsets(lists) if offsets is None else offsets
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null() if lists.null_count else None)


def _first_failure(convert: Callable[[pa.Array], pa.Array], lists: pa.Array) -> int:
    def fails(last: int) -> bool:
        try:
            convert(lists[: last + 1])
        except _UNFIT:
            return True
        return False

    return bisect.bisect(range(len(lists) - 1), False, key=fails)


def _shown(values: pa.Array) -> str:
    return reprlib.repr(
        [one.values[:7].to_pylist() if one.is_valid and is_list(one.type) else one.as_py() for one in values[:7]]
    )


def _unnest(type_: pa.DataType) -> tuple[pa.DataType, int]:
    depth = 0
    while is_list(type_):
        type_, depth = type_.value_type, depth + 1
    return type_, depth
