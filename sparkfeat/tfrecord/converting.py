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

_CONVERSION_ERRORS = (ValueError, TypeError, pa.ArrowException)


def to_batch(place: Place, rows: int, features: dict[Key, pa.ListArray], schema: pa.Schema) -> pa.RecordBatch:
    """Converts the decoded features of `rows` records, the first at `place`, into a batch of the schema."""
    column_of = columns_of(schema)
    by_column: dict[str | None, dict[bool, pa.ListArray]] = {}
    for key, lists in features.items():
        if lists.null_count < rows:
            by_column.setdefault(column_of(key), {})[key.has_steps] = lists
    columns = [_column(place, rows, by_column.get(field.name, {}), field) for field in schema]
    if not columns:  # The batch must still know its number of rows.
        return pa.record_batch([pa.nulls(rows)], ["_"]).select([])
    return pa.record_batch(columns, schema=schema)


def _column(place: Place, rows: int, stored: dict[bool, pa.ListArray], field: pa.Field) -> pa.Array:
    """Builds one column. `stored` maps `has_steps` to the lists that are stored in that way."""

    def refuse(row: int | np.integer, problem: str) -> SparkfeatError:
        return place.error(int(row), f"feature {field.name!r} {problem}")

    def convert(lists: pa.ListArray, has_steps: bool) -> pa.Array:
        return _reshaped(lists, has_steps, *_unnest(field.type)).cast(field.type)

    forms = []
    for has_steps, lists in stored.items():
        try:
            forms.append(convert(lists, has_steps))
        except _CONVERSION_ERRORS:
            row = _first_failure(partial(convert, has_steps=has_steps), lists)
            shown = _shown(lists[row : row + 1].flatten())
            raise refuse(row, f"holds {shown}, which is no {field.type}. Give it another type in schema=.") from None
    column = forms[0] if forms else pa.nulls(rows, field.type)
    if len(forms) > 1:
        in_first, in_second = (~null_mask(lists) for lists in stored.values())
        in_both = in_first & in_second
        if in_both.any():
            advice = f"Give a schema that has {STEPS_PREFIX + field.name!r} too."
            raise refuse(in_both.argmax(), f"is both a context feature and a feature list. {advice}")
        column = pa.concat_arrays(forms).take(np.arange(rows) + rows * in_second)
    if column.null_count and not field.nullable:
        raise refuse(np.argmax(column.is_null()), "is absent, but the schema allows no null. Make its field nullable.")
    return column


def _reshaped(lists: pa.ListArray, has_steps: bool, element: pa.DataType, depth: int) -> pa.Array:
    """Converts lists to `depth` levels of lists of `element`. Raises one of _CONVERSION_ERRORS on any loss."""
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
    if len(values) == len(lists):
        return values
    return values.take(pa.array(offsets[:-1], mask=sizes == 0))


def _converted(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """Casts stored values to a type of the same kind, or integers to floats. It raises on any loss."""
    if not len(values):
        return pa.nulls(0, type_)
    if pa.types.is_dictionary(type_):
        return _converted(values, type_.value_type).dictionary_encode()
    stored, wanted = kind_of(values.type), kind_of(type_)
    is_castable = stored == wanted or (stored == "int64" and wanted == "float")
    if not is_castable or pa.types.is_float16(type_):
        raise TypeError
    if pa.types.is_boolean(type_) and (values.to_numpy() >> 1).any():  # Neither 0 nor 1.
        raise ValueError
    if pa.types.is_timestamp(type_):
        values = values.cast(pa.timestamp("us", type_.tz))
    elif pa.types.is_date(type_):
        values = values.cast(pa.int32()).cast(pa.date32())
    return values.cast(type_)


def _offsets(lists: pa.ListArray) -> np.ndarray:
    """The offsets of the lists in `lists.flatten()`. This relies on our null lists having no values."""
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset)
    return offsets - offsets[0] if offsets[0] else offsets


def _with_values(lists: pa.ListArray, values: pa.Array, offsets: np.ndarray | None = None) -> pa.ListArray:
    """Lists with the nulls of `lists`, and their offsets unless others are given, around new values."""
    offsets = _offsets(lists) if offsets is None else offsets
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null() if lists.null_count else None)


def _first_failure(convert: Callable[[pa.Array], pa.Array], lists: pa.Array) -> int:
    """Finds by bisection the first row that `convert` fails on."""

    def fails(last: int) -> bool:
        try:
            convert(lists[: last + 1])
        except _CONVERSION_ERRORS:
            return True
        return False

    return bisect.bisect(range(len(lists) - 1), False, key=fails)


def _shown(values: pa.Array) -> str:
    """The first few values, for an error message."""
    shown = []
    for value in values[:7]:
        is_step = value.is_valid and is_list(value.type)
        shown.append(value.values[:7].to_pylist() if is_step else value.as_py())
    return reprlib.repr(shown)


def _unnest(type_: pa.DataType) -> tuple[pa.DataType, int]:
    """The type inside any lists, and the number of lists around it."""
    depth = 0
    while is_list(type_):
        type_, depth = type_.value_type, depth + 1
    return type_, depth
