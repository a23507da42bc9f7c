"""Reads JSON, and mends what Spark would lose or mistype: a second object on a line, empty lists, and NaN."""

import json
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, reads
from sparkfeat.features.needs import key_columns
from sparkfeat.io.paths import Location, spark_pattern
from sparkfeat.spark.execution.tasks import collect_reports
from sparkfeat.spark.io.text_rows import MALFORMED, as_rows, lines_of, with_malformed
from sparkfeat.spark.schema import quoted

_TEXT, _DOUBLE = T.StringType(), T.DoubleType()
# What the JSON text of a value may show. Spark itself writes NaN and infinity in quotes.
_SIGNS = {
    "value": r"\S",
    "no number": r'[{]|true|false|"(?<!NaN")(?<!Infinity")(?!(NaN|[+-]?Infinity)")',
    "fraction": r"[.eEI]",
    "long digits": r"\d{19}",
}


def refuse_lost_objects(spark: SparkSession, files: Sequence[Location], is_array: bool) -> None:
    """Spark reads the first value of a line, or of a file of arrays, and says nothing of the others."""
    lines = lines_of(spark, list(map(spark_pattern, files)))
    if not is_array:
        collect_reports(lines.where(F.col("value").rlike(r"\}\s*,?\s*\{")), _refuse_run_on_lines)
        return
    starts = lines.where(F.col("value").rlike(r"^\uFEFF?[\[{]"))
    arrays = starts.groupBy("file").agg(F.count_if(~F.col("value").startswith("{")).alias("n"))
    if odd := arrays.where("n != 1").head():
        raise SparkfeatError(f"{odd.file} must hold one JSON array, or else every file one object a line.")


def json_rows(
    reader: DataFrameReader, paths: list[str], fields: Mapping[str, T.StructField], features: Sequence[Feature]
) -> DataFrame:
    """The rows for `Cells`. `fields` are as Spark inferred them, each under the name that the features use."""
    sequences, number_lists, arrays = _list_columns(features)
    keys = set(key_columns(features))
    # Spark takes a column with no value for text, and integers with a NaN among them for doubles.
    doubtful = {
        name: field
        for name, field in fields.items()
        if (name in sequences and field.dataType == _TEXT)
        or (name in number_lists and field.dataType != _TEXT and _element(field.dataType) == _TEXT)
        or (name in keys and _element(field.dataType) == _DOUBLE)
    }
    signs = _signs_in(reader, paths, doubtful)
    to_read, columns = [], []
    for name, field in fields.items():
        type_, column = field.dataType, quoted(field.name)
        if name in doubtful and type_ == _TEXT:
            if "value" not in signs[name]:
                type_ = T.ArrayType(_DOUBLE if name in number_lists else _TEXT)
        elif name in doubtful and _element(type_) == _TEXT:
            if "no number" not in signs[name]:
                type_ = _with_element(type_, _DOUBLE)
        elif name in doubtful and "fraction" not in signs[name]:
            type_ = _with_element(type_, _TEXT)  # A double would round a long id.
            column = _integers(column, type_, "decimal(38,0)" if "long digits" in signs[name] else "long")
        if name in arrays and isinstance(type_, T.ArrayType):
            column = F.when(F.size(column) > 0, column)  # An array has one length, so an empty one is missing.
        to_read.append(T.StructField(field.name, type_))
        columns.append(column)
    return as_rows(reader.schema(with_malformed(to_read)).json(paths), columns, quoted(MALFORMED))


def _list_columns(features: Sequence[Feature]) -> tuple[set[str], set[str], set[str]]:
    """The columns that must hold lists, those whose lists must hold numbers, and those that may hold arrays."""
    sequences, number_lists, arrays = set(), set(), set()
    for feature in features:
        for column in feature.columns:
            if not reads(feature, column, "list<float64>"):
                continue
            if not reads(feature, column, "list<string>"):
                number_lists.add(column)
            if reads(feature, column, "float64"):
                arrays.add(column)
            else:
                sequences.add(column)
    return sequences, number_lists, arrays


def _signs_in(reader: DataFrameReader, paths: list[str], fields: Mapping[str, T.StructField]) -> dict[str, set[str]]:
    """Asked for text, Spark gives a value of any type as JSON."""
    if not fields:
        return {}
    texts = reader.schema(T.StructType([T.StructField(field.name, _TEXT) for field in fields.values()])).json(paths)
    pairs = [(name, sign) for name in fields for sign in _SIGNS]
    (found,) = texts.agg(*(F.max(quoted(fields[name].name).rlike(_SIGNS[sign])) for name, sign in pairs)).collect()
    signs: dict[str, set[str]] = {name: set() for name in fields}
    for (name, sign), is_shown in zip(pairs, found, strict=True):
        if is_shown:
            signs[name].add(sign)
    return signs


def _element(type_: T.DataType) -> T.DataType:
    return _element(type_.elementType) if isinstance(type_, T.ArrayType) else type_


def _with_element(type_: T.DataType, element: T.DataType) -> T.DataType:
    return T.ArrayType(_with_element(type_.elementType, element)) if isinstance(type_, T.ArrayType) else element


def _integers(texts: Column, type_: T.DataType, integer_type: str) -> Column:
    """NaN becomes null."""
    if isinstance(type_, T.ArrayType):
        return F.transform(texts, lambda inner: _integers(inner, type_.elementType, integer_type))
    return F.when(texts.rlike(r"^-?\d{1,38}$"), texts).cast(integer_type)


def _refuse_run_on_lines(batches: Iterable[pa.RecordBatch]) -> list[None]:
    for line in (row for batch in batches for row in batch.to_pylist()):
        try:
            json.loads(line["value"])
        except ValueError as error:
            if "Extra data" in str(error):
                raise SparkfeatError(
                    f"{line['file']} has several objects on one line: {line['value'][:200]!r}. Give each its own line."
                ) from None
    return []
