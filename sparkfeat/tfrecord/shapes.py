"""What type of column a feature makes, and how the stored lists become that column."""

import bisect
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.tfrecord.decoding import Key
from sparkfeat.tfrecord.frames import Place
from sparkfeat.types import element as element_name
from sparkfeat.types import is_list, stem, type_name

# If a name is both a context feature and a feature list, the feature list's column has this before it.
STEPS_PREFIX = "feature_lists."

_KIND_OF_STEM = {
    **dict.fromkeys(["int", "uint", "bool", "date", "timestamp", "timestamp_ntz"], "int64"),
    **dict.fromkeys(["string", "binary"], "bytes"),
    "float": "float",
    "null": "null",
}
_WIDEST = {"int64": "int64", "float": "float32", "bytes": "binary", "null": "null"}
_UNFIT = (ValueError, TypeError, pa.ArrowException)
_TIMES = {"date": pa.date32(), "timestamp": pa.timestamp("us", "UTC"), "timestamp_ntz": pa.timestamp("us")}


@dataclass(frozen=True)
class Shape:
    """What some records hold under one key."""

    element: str  # The name of a value's type.
    depth: int  # The lists around a value: 0 for a scalar.
    has_gaps: bool  # Whether a record lacks it.
    has_several: bool  # Whether a record has more than one value, or step.

    @classmethod
    def of(cls, key: Key, lists: pa.ListArray) -> "Shape":
        least, most = (one.as_py() for one in pc.min_max(pc.list_value_length(lists)).values())
        values = lists.flatten().flatten() if key.has_steps else lists.flatten()
        is_text = values.type == pa.binary() and _is_utf8(values)
        depth = 2 if key.has_steps else int(least is not None and not least == most == 1)
        return cls("string" if is_text else type_name(values.type), depth, bool(lists.null_count), (most or 0) > 1)

    @classmethod
    def named(cls, column: str, type_: str) -> "Shape":
        """That of a column of this type, before any row is seen."""
        depth = type_.count("list<") + ("vector" in type_)
        if stem(element_name(type_)) not in _KIND_OF_STEM or depth > 2:
            raise SparkfeatError(
                f"Column {column!r} holds {type_}, which TFRecord cannot. It takes text, bytes, integers, floats, "
                "booleans, dates and timestamps, in at most two levels of lists. Cast or flatten the column."
            )
        return cls(element_name(type_), depth, False, False)

    @property
    def kind(self) -> str:
        return _KIND_OF_STEM[stem(self.element)]

    def type(self, depth: int | None = None) -> pa.DataType:
        element = _TIMES.get(self.element) or pa.type_for_alias(self.element)
        return _nested(element, self.depth if depth is None else depth)

    def merged(self, other: "Shape") -> "Shape | None":
        """None if their kinds differ."""
        elements, kinds = {self.element, other.element} - {"null"}, {self.kind, other.kind} - {"null"}
        if len(kinds) > 1:
            return None
        element = _WIDEST[kinds.pop()] if len(elements) > 1 else min(elements, default="null")
        gaps, several = self.has_gaps or other.has_gaps, self.has_several or other.has_several
        return Shape(element, max(self.depth, other.depth), gaps, several)


def kind_of(type_: pa.DataType) -> str | None:
    """The kind of Feature that holds values of this type."""
    return _KIND_OF_STEM.get(stem(type_name(type_)))


def _nested(element: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(_nested(element, depth - 1)) if depth else element


def _unnest(type_: pa.DataType) -> tuple[pa.DataType, int]:
    depth = 0
    while is_list(type_):
        type_, depth = type_.value_type, depth + 1
    return type_, depth


def column_names(keys: Collection[Key]) -> dict[str, Key]:
    context = {key.name for key in keys if not key.has_steps}
    return {(STEPS_PREFIX if key.has_steps and key.name in context else "") + key.name: key for key in keys}


def column_of(key: Key, names: Collection[str]) -> str:
    return STEPS_PREFIX + key.name if key.has_steps and STEPS_PREFIX + key.name in names else key.name


def check_schema(schema: pa.Schema) -> pa.Schema:
    if not isinstance(schema, pa.Schema):
        raise SparkfeatError(f"schema must be a pyarrow.Schema, but is {schema!r}. Make one with pyarrow.schema.")
    require_columns(schema.names, schema.names, "the schema")
    for field in schema:
        Shape.named(field.name, type_name(field.type))
    return schema


def to_batch(place: Place, rows: int, features: dict[Key, pa.ListArray], schema: pa.Schema) -> pa.RecordBatch:
    names = set(schema.names)
    found: dict[str, dict[bool, pa.ListArray]] = {}
    for key, lists in features.items():
        if lists.null_count < rows:
            found.setdefault(column_of(key, names), {})[key.has_steps] = lists
    columns = [_column(place, rows, found.get(field.name, {}), field) for field in schema]
    return pa.record_batch(columns, schema=schema) if columns else pa.record_batch([pa.nulls(rows)], ["_"]).select([])


def _column(place: Place, rows: int, stored: dict[bool, pa.ListArray], field: pa.Field) -> pa.Array:
    """`stored` has the lists of this name, by whether they are a feature list."""

    def refuse(row: int | np.integer, problem: str) -> SparkfeatError:
        return place.error(int(row), f"feature {field.name!r} {problem}")

    if len(stored) > 1:
        raise refuse(
            0, f"is both a context feature and a feature list. Add {STEPS_PREFIX + field.name!r} to the schema."
        )

    def convert(lists: pa.ListArray) -> pa.Array:
        return _reshaped(lists, True in stored, *_unnest(field.type)).cast(field.type)

    if not stored:
        column = pa.nulls(rows, field.type)
    else:
        (lists,) = stored.values()
        try:
            column = convert(lists)
        except _UNFIT:
            row = bisect.bisect(range(len(lists) - 1), False, key=lambda last: _fails(convert, lists[: last + 1]))
            shown = _shown(lists[row : row + 1].flatten())
            raise refuse(row, f"holds {shown}, which is no {field.type}. Give it another type in schema=.") from None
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


def _is_utf8(values: pa.BinaryArray) -> bool:
    try:
        values.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def _fails(convert: Callable[[pa.Array], pa.Array], lists: pa.Array) -> bool:
    try:
        convert(lists)
    except _UNFIT:
        return True
    return False


def _shown(values: pa.Array) -> str:
    return reprlib.repr(
        [one.values[:7].to_pylist() if one.is_valid and is_list(one.type) else one.as_py() for one in values[:7]]
    )
