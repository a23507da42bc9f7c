"""What type of column a feature makes."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import TIMES, arrow_type, stem, type_name
from sparkfeat.columns.types import element as element_name
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.tfrecord.decoding import Key

# If records have a context feature and a feature list of one name, the feature list's column has this before it.
STEPS_PREFIX = "feature_lists."
CONTEXT_ONLY = {b"tfrecord": b"context"}  # On the other column's field, for when it is selected alone.

_KIND_OF_STEM = {
    **dict.fromkeys(["int", "uint", "bool", "date", "timestamp", "timestamp_ntz"], "int64"),
    **dict.fromkeys(["string", "binary"], "bytes"),
    "float": "float",
    "null": "null",
}
_WIDEST = {"int64": "int64", "float": "float32", "bytes": "binary", "null": "null"}


@dataclass(frozen=True)
class Shape:
    """What some records hold under one key."""

    element: str  # The name of a value's type.
    depth: int  # The lists around a value: 0 for a scalar.
    has_gaps: bool  # Whether a record lacks it.
    has_several: bool  # Whether a record has more than one value, or step.

    @classmethod
    def of(cls, key: Key, lists: pa.ListArray) -> "Shape":
        """The shape of a feature's decoded lists."""
        extremes = pc.min_max(pc.list_value_length(lists)).as_py()
        shortest, longest = extremes["min"], extremes["max"]  # None if every list is null.
        if key.has_steps:
            values = lists.flatten().flatten()
            depth = 2
        else:
            values = lists.flatten()
            is_scalar = shortest is None or shortest == longest == 1
            depth = 0 if is_scalar else 1
        is_text = values.type == pa.binary() and _is_utf8(values)
        element = "string" if is_text else type_name(values.type)
        return cls(element, depth, has_gaps=bool(lists.null_count), has_several=(longest or 0) > 1)

    @classmethod
    def named(cls, column: str, type_: str) -> "Shape":
        """The shape of a column of this type, before any row is seen. It refuses a type that TFRecord cannot hold."""
        depth = type_.count("list<")
        if "vector" in type_:
            depth += 1
        if stem(element_name(type_)) not in _KIND_OF_STEM or depth > 2:
            raise SparkfeatError(
                f"Column {column!r} holds {type_}, which TFRecord cannot. It takes text, bytes, integers, floats, "
                "booleans, dates and timestamps, in at most two levels of lists. Cast or flatten the column."
            )
        return cls(element_name(type_), depth, has_gaps=False, has_several=False)

    @property
    def kind(self) -> str:
        """The kind of Feature that stores it: "int64", "float", "bytes" or "null"."""
        return _KIND_OF_STEM[stem(self.element)]

    @property
    def label(self) -> str:
        """What an error message calls its values."""
        return self.element if self.element in TIMES else self.kind

    def type(self, depth: int | None = None) -> pa.DataType:
        return _nested(arrow_type(self.element), self.depth if depth is None else depth)

    def merged(self, other: "Shape") -> "Shape | None":
        """The shape that covers both, or None if their kinds or their units of time differ."""
        elements = {self.element, other.element} - {"null"}
        kinds = {self.kind, other.kind} - {"null"}
        if len(kinds) > 1 or len(elements & TIMES.keys()) > 1:
            return None
        element = _WIDEST[kinds.pop()] if len(elements) > 1 else min(elements, default="null")
        has_gaps = self.has_gaps or other.has_gaps
        has_several = self.has_several or other.has_several
        return Shape(element, max(self.depth, other.depth), has_gaps, has_several)


def kind_of(type_: pa.DataType) -> str | None:
    """The kind of Feature that holds values of this type."""
    return _KIND_OF_STEM.get(stem(type_name(type_)))


def _nested(element: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(_nested(element, depth - 1)) if depth else element


def columns_of(schema: pa.Schema) -> Callable[[Key], str | None]:
    """Returns a function that gives the schema's column for a feature, or None if it has none."""
    names = set(schema.names)
    apart = names | {STEPS_PREFIX + field.name for field in schema if field.metadata == CONTEXT_ONLY}

    def column(key: Key) -> str | None:
        prefixed = STEPS_PREFIX + key.name
        name = prefixed if key.has_steps and prefixed in apart else key.name
        return name if name in names else None

    return column


def check_schema(schema: pa.Schema) -> pa.Schema:
    """Returns `schema`, if it is an Arrow schema with distinct names and types that TFRecord can hold."""
    if not isinstance(schema, pa.Schema):
        raise SparkfeatError(f"schema must be a pyarrow.Schema, but is {schema!r}. Make one with pyarrow.schema.")
    require_columns(schema.names, schema.names, "the schema")
    for field in schema:
        Shape.named(field.name, type_name(field.type))
    return schema


def _is_utf8(values: pa.BinaryArray) -> bool:
    try:
        values.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True
