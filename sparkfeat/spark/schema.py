"""Translates a DataFrame's names, types and column metadata to those of the core, and back. Nothing starts a job."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.arrays import Path, nested_fields, roots_of
from sparkfeat.columns.marks import MARK
from sparkfeat.columns.types import VECTOR_FIELDS
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.fitted.layout import Layout
from sparkfeat.fitted.reading import StoredReading

_NAMES = {
    "byte": "int8",
    "short": "int16",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "boolean": "bool",
    "string": "string",
    "char": "string",
    "varchar": "string",
    "daytimeinterval": "duration",
    "time": "time_of_day",
    "void": "null",
}
_BATCH_TYPES: dict[type[np.generic], T.DataType] = {np.int64: T.LongType(), np.float32: T.FloatType()}

_READING_KEY = "sparkfeat.reading"
_BY_COLUMN = ("columns", "types")  # The options that grow with the table.
_SHARED_BYTES = 256 << 10  # Of all the copies of the part that belongs to no column.


def require_dataframe(df: Any) -> DataFrame:
    if not hasattr(df, "mapInArrow"):
        raise SparkfeatError(
            f"The data must be a Spark DataFrame, but is a {type(df).__module__}.{type(df).__name__}. "
            "Make one with spark.createDataFrame or spark.read."
        )
    return df


def is_connect(session_or_df: object) -> bool:
    """Returns whether a session or a DataFrame belongs to Spark Connect."""
    return type(session_or_df).__module__.startswith("pyspark.sql.connect")


def fields_of(df: DataFrame) -> dict[str, tuple[Path, T.DataType]]:
    """Returns the path and the type of each field of a struct, by its dotted name."""
    return nested_fields(((field.name, field.dataType) for field in df.schema), _children)


def readable_names(df: DataFrame) -> list[str]:
    """Returns the names of the columns, and then those of their fields."""
    return [*require_dataframe(df).columns, *fields_of(df)]


def column_types(df: DataFrame, names: Sequence[str]) -> dict[str, str]:
    """Returns the type name of each named column or field. It starts no Spark job."""
    require_columns(names, readable_names(df))
    types = {field.name: field.dataType for field in _with_fields(df)}
    return {name: spark_type_name(types[name]) for name in names}


def _with_fields(df: DataFrame) -> list[T.StructField]:
    return [*df.schema, *(T.StructField(name, type_) for name, (_, type_) in fields_of(df).items())]


def _children(type_: T.DataType) -> list[tuple[str, T.DataType]]:
    if isinstance(type_, T.ArrayType) and isinstance(type_.elementType, T.StructType):
        return [(name, T.ArrayType(child)) for name, child in _children(type_.elementType)]
    return [(field.name, field.dataType) for field in type_] if isinstance(type_, T.StructType) else []


def quoted(*path: str) -> Column:
    """Returns the column of exactly this name, even if it has dots or backticks. Further names lead to a field."""
    return F.col(sql_name(*path))


def sql_name(*path: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in path)


def exact_json(value: Column) -> Column:
    """Returns a nested value as JSON. By default, a time would be in the session's zone, and lack its microseconds."""
    pattern = "yyyy-MM-dd HH:mm:ss.SSSSSS"
    return F.to_json(value, {"timeZone": "UTC", "timestampFormat": pattern, "timestampNTZFormat": pattern})


def numbered(df: DataFrame) -> DataFrame:
    """Renames the columns to p0, p1 and so on, because Spark takes `a` and `A` for one name."""
    return df.toDF(*(f"p{position}" for position in range(len(df.columns))))


def numbered_paths(df: DataFrame) -> dict[str, tuple[Path, T.DataType]]:
    """Returns the path in `numbered(df)` and the type of each column and field of `df`, by its name there."""
    paths: dict[str, tuple[Path, T.DataType]] = {}
    for position, field in enumerate(df.schema):
        paths[field.name] = ((f"p{position}",), field.dataType)
    for name, ((root, *inside), type_) in fields_of(df).items():
        paths[name] = ((*paths[root][0], *inside), type_)
    return paths


def batch_type(layout: Layout) -> T.StructType:
    """Returns the type of one encoded row: a struct with a field for each batch key."""
    fields = []
    for field in layout.fields:
        type_ = _BATCH_TYPES[field.dtype]
        for _ in field.shape:
            type_ = T.ArrayType(type_)
        fields.append(T.StructField(field.key, type_))
    return T.StructType(fields)


def spark_type_name(type_: T.DataType) -> str:
    """Returns the core's name for a Spark type, such as `int64` or `list<string>`."""
    if isinstance(type_, T.UserDefinedType):
        return spark_type_name(type_.sqlType())
    if isinstance(type_, T.ArrayType):
        return f"list<{spark_type_name(type_.elementType)}>"
    if isinstance(type_, T.StructType) and type_.names == VECTOR_FIELDS:
        return "vector"
    return _NAMES.get(type_.typeName(), type_.simpleString())


def marked_outcomes(df: DataFrame) -> set[str]:
    """Returns the columns that a join has marked as Outcomes."""
    return {field.name for field in df.schema if MARK in field.metadata}


def with_outcomes(df: DataFrame, outcomes: Collection[str]) -> DataFrame:
    """Marks these columns as Outcomes, in their metadata."""
    if not outcomes:
        return df
    selected = []
    for position, field in enumerate(df.schema):
        mark = {MARK: True} if field.name in outcomes else {}
        selected.append(F.col(f"p{position}").alias(field.name, metadata=field.metadata | mark))
    return numbered(df).select(*selected)


def with_reading(df: DataFrame, columns: Collection[str], reading: StoredReading) -> DataFrame:
    """Notes how text was read in the metadata of `columns`, where a later fit finds it with `reading_of`.

    Each column gets its own part of the reading, and the part that belongs to none of them. In a wide table that second
    part can be large, so only the first columns get all of it.
    """
    roots = set(roots_of(columns, df.columns))
    of_others = {name: found for name, found in reading.columns.items() if name not in roots}
    small_options = {name: value for name, value in reading.options.items() if name not in _BY_COLUMN}
    copies_left = max(1, _SHARED_BYTES // len(json.dumps([reading.options, of_others])))
    selected = []
    for position, field in enumerate(df.schema):
        metadata = dict(field.metadata)
        if field.name in roots:
            own = {field.name: reading.columns[field.name]} if field.name in reading.columns else {}
            options, by_column = (reading.options, of_others | own) if copies_left > 0 else (small_options, own)
            thousands = {field.name: reading.thousands[field.name]} if field.name in reading.thousands else {}
            metadata[_READING_KEY] = json.dumps(StoredReading(reading.format, options, by_column, thousands).to_json())
            copies_left -= 1
        selected.append(F.col(f"p{position}").alias(field.name, metadata=metadata))
    return numbered(df).select(*selected)


def reading_of(df: DataFrame, columns: Collection[str]) -> dict[str, Any]:
    """For `FittedFeatures.reading`. It is empty if none of the columns came from text."""
    wanted = set(roots_of(columns, df.columns))
    metadata = [field.metadata for field in df.schema if field.name in wanted]
    notes = [json.loads(own[_READING_KEY]) for own in metadata if _READING_KEY in own]
    if not notes:
        return {}
    options: dict[str, Any] = {}
    by_column: dict[str, Any] = {}
    thousands: dict[str, Any] = {}
    for note in notes:
        thousands |= note.get("thousands", {})
        options |= note["options"]
        by_column |= note["columns"]
    return StoredReading(notes[0]["format"], options, by_column, thousands).to_json()
