"""One name and one type for a column that the files of a table store in several ways."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import element, family, is_list, stem, type_name
from sparkfeat.errors import SparkfeatError, listed

_PLAIN = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20, 0),
    "float16": pa.float32(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
}


def respelled_names(names: Sequence[str], table_names: dict[str, str]) -> dict[str, str]:
    """Maps each of a file's names to the table's spelling, where they differ in case. Spark matches them so.

    `table_names` maps lower case to the spellings seen so far, and gains the new ones. Names that differ only by case
    within one file stay as they are.
    """
    counts = Counter(name.lower() for name in names)
    respelled = {}
    for name in names:
        if counts[name.lower()] == 1:
            table_name = table_names.setdefault(name.lower(), name)
            if table_name != name:
                respelled[name] = table_name
    return respelled


def merged_type(column: str, types: Iterable[pa.DataType]) -> pa.DataType:
    """The type that can hold the values of all of `types`, with no dictionaries and times in microseconds."""
    distinct = list(dict.fromkeys(map(plain_type, types)))
    if len(distinct) == 1:
        return distinct[0]
    families = {family(element(type_name(type_))) for type_ in distinct} - {"null"}
    all_exact = all(pa.types.is_integer(type_) or pa.types.is_decimal(type_) for type_ in distinct)
    if all_exact and any(map(pa.types.is_decimal, distinct)):
        places = max(getattr(type_, "scale", 0) for type_ in distinct)
        return pa.decimal128(38, places)
    not_null = [type_ for type_ in distinct if element(type_name(type_)) != "null"]
    if families <= {"number"} or families == {None} or len(not_null) == 1:
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema({column: type_}) for type_ in distinct]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    names = sorted(set(map(type_name, distinct)) - {"null"})
    raise SparkfeatError(f"Column {column!r} has the types {listed(names)} in different files. Give it one.")


def plain_type(type_: pa.DataType) -> pa.DataType:
    """The type as Spark has it: signed integers, 32-bit offsets, no dictionaries and times in microseconds."""
    if pa.types.is_dictionary(type_):
        return plain_type(type_.value_type)
    if isinstance(type_, pa.BaseExtensionType):
        return plain_type(type_.storage_type)
    if is_list(type_):
        return pa.list_(plain_type(type_.value_type))
    if pa.types.is_map(type_):
        return pa.map_(plain_type(type_.key_type), plain_type(type_.item_type))
    if pa.types.is_struct(type_):
        return pa.struct(field.with_type(plain_type(field.type)).remove_metadata() for field in type_)
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz and "UTC")
    if pa.types.is_decimal(type_) and type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    return _PLAIN.get(type_name(type_), type_)


def converted(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """Casts, losing nothing but nanoseconds. A float32 0.7 becomes the double 0.7, which is what was meant."""
    if values.null_count == len(values):
        return pa.nulls(len(values), type_)
    found = element(type_name(values.type))
    if element(type_name(type_)) == "float64" and (found == "float32" or stem(found) == "decimal"):
        values = values.cast(_of_text(type_))
    if pa.types.is_float16(values.type):
        values = pa.array(values.to_numpy(zero_copy_only=False).astype("float32"), from_pandas=True)
    return values.cast(options=pc.CastOptions(type_, allow_time_truncate=True))


def _of_text(type_: pa.DataType) -> pa.DataType:
    return pa.list_(_of_text(type_.value_type)) if is_list(type_) else pa.string()
