"""Columns that pass through to the batch as they are. They stay in Arrow until a batch is cut."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import family, stem, type_name
from sparkfeat.errors import SparkfeatError


def require_keepable(column: str, name: str) -> None:
    if family(name) is None:
        raise SparkfeatError(
            f"Column {column!r} holds {name}, but a kept column must hold one value a row (text, a number, a "
            "boolean or a date). Declare it as a feature, or select one value from it."
        )


def kept_type(column: str, types: list[pa.DataType]) -> pa.DataType:
    """One type for a column that may have several across files."""
    plain = {type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in types}
    names = {type_name(type_) for type_ in plain} - {"null"}
    for name in names:
        require_keepable(column, name)
    if names in ({"string"}, {"binary"}):
        return pa.type_for_alias(f"large_{names.pop()}")
    if len(set(map(stem, names))) <= 1:
        try:
            schemas = [pa.schema({"kept": type_}) for type_ in plain]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            pass
    raise SparkfeatError(f"Kept column {column!r} has the types {sorted(names)} in different files. Give it one.")


def hold(values: pa.Array, column: str, type_: pa.DataType) -> pa.Array:
    """Text stays in a dictionary, so that it takes about the room that it has in the file."""
    if values.null_count and (pa.types.is_integer(type_) or pa.types.is_boolean(type_)):
        raise SparkfeatError(
            f"Kept column {column!r} has nulls, which a tensor of {type_} cannot hold. "
            "Fill them, or store the column as text."
        )
    if pa.types.is_dictionary(values.type) and values.null_count < len(values):
        if family(type_name(type_)) == "text":
            return values.cast(pa.dictionary(pa.int32(), type_))
        values = values.dictionary_decode()
    values = pa.nulls(len(values), type_) if values.null_count == len(values) else values.cast(type_)
    return values.dictionary_encode() if family(type_name(type_)) == "text" else values


def to_numpy(values: pa.Array) -> np.ndarray:
    """Rows with the same text share one object."""
    if pa.types.is_dictionary(values.type):
        used = pc.dictionary_encode(values.indices, null_encoding="encode")
        return to_numpy(values.dictionary.take(used.dictionary))[used.indices.to_numpy()]
    return values.to_numpy(zero_copy_only=False, writable=True)
