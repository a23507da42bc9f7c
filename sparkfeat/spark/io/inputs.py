"""Reads a table of any format, with the types that the features need."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkfeat.columns.types import family
from sparkfeat.errors import require_columns, some_text
from sparkfeat.features.base import Feature, fit_columns, input_columns
from sparkfeat.features.combining import check_features
from sparkfeat.features.needs import text_types
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.inputs import Features, declared, open_text
from sparkfeat.io.formats import find_format, format_name
from sparkfeat.io.listing import TableFormatError
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.spellings import ANY_WHOLE_NUMBER
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.spark.io.sql_step import query, refuse_numbers_as_text
from sparkfeat.spark.io.text import SparkFetcher
from sparkfeat.spark.io.typed import read_typed, spark_files
from sparkfeat.spark.marks import with_reading
from sparkfeat.spark.schema import quoted, readable_names
from sparkfeat.vocabulary import ABSENT

_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`)){0,2}")
_MOST_GARBLED_KEYS = 1000  # Each is a branch in Spark's plan.


def read_input(
    spark: SparkSession,
    path: PathLike,
    features: Sequence[Feature] | FittedFeatures,
    *,
    format: str | None = None,
    sql: str | None = None,
    **options: Any,
) -> DataFrame:
    """Reads every row and column of a table, with the types that the features need. Labels may be absent.

    CSV and JSON are read once now, so that a bad row is refused before any other work. A fit on the result stores how
    they were read.

    Args:
        spark: The session.
        path: A file, a folder, a glob pattern, the name of a catalog table, or a JDBC URL.
        features: The declarations. Or fitted features, so that text is read as it was for the fit.
        format: "parquet", "delta", "csv", "json", "tfrecord", "table", or any other that Spark has. By default the
            files tell.
        sql: A query over what was read, which it calls `input`.
        options: For CSV and JSON: sep, quote, escape, encoding, columns, trim, decimal, day_first, date_format,
            null_values, types and bad_rows. For Delta, `version` or `timestamp`. For it and any other format, the
            options of Spark's reader.

    Example:
        >>> from pathlib import Path
        >>> import sparkfeat as sf
        >>> from sparkfeat.spark import read_input
        >>> _ = Path("sales.csv").write_text("Code;Price\\n007;1.234,5\\n")
        >>> read_input(spark, "sales.csv", [sf.Categorical("code"), sf.Numeric("price")]).first()
        Row(code='007', price=1234.5)
    """
    if not isinstance(features, FittedFeatures):
        check_features(features)
    required = input_columns(feature for feature in declared(features) if feature.is_input)
    return read_table(spark, path, features, {"format": format, "sql": sql, **options}, required)


def read_table(
    spark: SparkSession,
    path: PathLike,
    features: Features,
    options: Mapping[str, Any],
    required: Sequence[str],
    further_types: Mapping[str, str] | None = None,
) -> DataFrame:
    """`read_input`, for a table that needs only the `required` columns. In CSV and JSON, others get `further_types`."""
    declarations = declared(features)
    options = dict(options)
    format_, sql = format_name(options.pop("format", None)), options.pop("sql", None)
    sql = None if sql is None else some_text("sql", sql)
    reading = None
    if format_ == "table" or (format_ is None and _is_table(spark, path)):
        df = spark.read.options(**options).table(str(path))
    elif format_ == "jdbc":
        df = spark.read.format(format_).options(url=str(path), **options).load()
    else:
        root = locate(path)
        format_ = format_ or _format_of(root)
        if format_ in ("csv", "json"):
            if further_types and sql is None:  # A query may make those columns itself.
                options["types"] = {**further_types, **TextOptions.of(options).types}
            df, reading = _read_text(spark, root, format_, features, sql or "", options, required)
        else:
            df = read_typed(spark, root, format_, features, options)
    if sql is not None:
        df = query(spark, df, sql)

    where = str(path) if sql is None else f"the result of the SQL step on {path}"
    require_columns(required, readable_names(df), where)
    if isinstance(features, FittedFeatures):
        df = _spelled_as_fitted(df, features)
    return with_reading(df, fit_columns(declarations), reading) if reading else df


def _read_text(
    spark: SparkSession,
    root: Location,
    format_: str,
    features: Features,
    sql: str,
    options: Mapping[str, Any],
    required: Sequence[str],
) -> tuple[DataFrame, StoredReading]:
    TextOptions.of(options)  # A wrong option is refused before any Spark job.
    files = spark_files(spark, root)
    fetcher = SparkFetcher(spark, files)
    table, reading = open_text(root, files, format_, features, options, fetcher, sql, required)
    df = fetcher.dataframe(table.conversion)
    if sql:
        typed = [column for column, type_ in text_types(declared(features)).items() if type_ != "text"]
        refuse_numbers_as_text(spark, df, sql, {*typed, *reading.text_options.types})
    return df, reading


def _spelled_as_fitted(df: DataFrame, fitted: FittedFeatures) -> DataFrame:
    """pandas writes 5 as `5.0` beside a null, and a folder may be `month=05`. As text, neither would have 5's id."""
    texts = {field.name for field in df.schema if field.dataType == StringType()}
    changes = {}
    for name in texts & fitted.source_types.keys():
        fitted_as = family(fitted.source_types[name])
        if fitted_as == "number":
            changes[name] = F.regexp_replace(quoted(name), ANY_WHOLE_NUMBER, "$1$2")
        elif fitted_as == "bool":
            changes[name] = F.lower(quoted(name))
        elif garbled := _garbled_keys(fitted, name):
            changes[name] = F.coalesce(*(F.when(quoted(name) == plain, key) for plain, key in garbled), quoted(name))
    return df.withColumns(changes) if changes else df


def _garbled_keys(fitted: FittedFeatures, column: str) -> list[tuple[str, str]]:
    """Exact features may know the folder `city=M%C3%BCnchen` only as Spark reads it: ("München", "MÃ¼nchen")."""
    pairs: list[tuple[bytes, bytes]] = []
    for fit in fitted.fits:
        if fit.is_exact and fit.statistics.vocabulary and fit.feature.columns == (column,):
            respelled, places = fit.vocabulary.respellings(is_typed=False)
            is_absent = fit.look_up(respelled.keys, "string")[0] == ABSENT
            keys = fit.vocabulary.take(places[:][is_absent]).to_pylist()
            pairs += zip(respelled.keys.filter(pa.array(is_absent)).to_pylist(), keys, strict=True)
    return [(plain.decode(), key.decode()) for plain, key in pairs if not plain.isascii()][:_MOST_GARBLED_KEYS]


def _is_table(spark: SparkSession, path: PathLike) -> bool:
    is_name = isinstance(path, str) and bool(_TABLE_NAME.fullmatch(path)) and not os.path.exists(path)
    return is_name and spark.catalog.tableExists(str(path))


def _format_of(root: Location) -> str:
    try:
        return find_format(root)
    except TableFormatError as error:
        if error.folder != root:
            raise
        return {"Structured Streaming": "stream"}.get(error.name, error.name.lower())
