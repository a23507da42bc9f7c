"""Reads a table of any format, with the types that the features need."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkfeat.columns.types import family
from sparkfeat.errors import require_columns, some_text
from sparkfeat.features.base import Feature, check_features, input_columns
from sparkfeat.features.needs import text_types
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.formats import find_format, format_name
from sparkfeat.io.listing import TableFormatError
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.spark.io.marks import with_reading
from sparkfeat.spark.io.sql_step import query, warn_of_sums_on_text
from sparkfeat.spark.io.text import TextReader
from sparkfeat.spark.io.typed import read_typed, spark_files
from sparkfeat.spark.schema import quoted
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
    """Every row and column of a file, a folder, a glob pattern or a catalog table. The label may be absent.

    CSV and JSON are read once now, so that a bad row is refused before any other work. A fit on the result stores how
    they were read.

    Args:
        features: The declarations. Or fitted features, so that text is read as it was for the fit.
        format: "parquet", "csv", "json", "tfrecord", "table", or any other that Spark has. By default the files tell.
        sql: A query over what was read, which it calls `input`.
        options: For CSV and JSON: sep, quote, escape, encoding, columns, trim, decimal, day_first, date_format,
            null_values, types and bad_rows. For any other format, the options of Spark's reader.
    """
    given, features = features, _declared(features)
    check_features(features)
    required, name = input_columns(feature for feature in features if not feature.is_label), format_name(format)
    sql = None if sql is None else some_text("sql", sql)
    reading = None
    if name == "table" or (name is None and _is_table(spark, path)):
        df = spark.read.options(**options).table(str(path))
    elif name == "jdbc":
        df = spark.read.format(name).options(url=str(path), **options).load()
    else:
        root = locate(path)
        name = name or _format_of(root)
        if name in ("csv", "json"):
            df, reading = _read_text(spark, root, name, given, sql or "", options)
        else:
            df = read_typed(spark, root, name, given, options)
    if sql is not None:
        df = query(spark, df, sql)
    require_columns(required, df.columns, str(path) if sql is None else f"the result of the SQL step on {path}")
    if isinstance(given, FittedFeatures):
        df = _spelled_as_fitted(df, given)
    return with_reading(df, input_columns(features), reading) if reading else df


def _read_text(
    spark: SparkSession,
    root: Location,
    format_: str,
    features: Sequence[Feature] | FittedFeatures,
    sql: str,
    options: Mapping[str, Any],
) -> tuple[DataFrame, StoredReading]:
    declared, is_fitted = _declared(features), isinstance(features, FittedFeatures)
    fit = StoredReading.of(features.reading) if isinstance(features, FittedFeatures) else None
    given_types = TextOptions.of(options).types
    options = {name: value for name, value in options.items() if value is not None}
    if types := (_types_of_fit(fit, declared, sql) if fit else {}) | dict(given_types):
        options["types"] = types
    text_options = TextOptions.of((fit.value_options() if fit else {}) | options)

    reader = TextReader(spark, root, declared, text_options, sql, fit, is_fitted)
    df, settled = getattr(reader, format_)(spark_files(spark, root))
    require_columns(given_types, df.columns, str(root))
    typed = (column for column, type_ in reader.types.items() if type_ != "text")
    warn_of_sums_on_text(df, sql, {*types, *typed})

    options.pop("bad_rows", None)
    return df, StoredReading(format_, (fit.options if fit else {}) | options, settled)


def _types_of_fit(fit: StoredReading, features: Sequence[Feature], sql: str) -> dict[str, str]:
    """A column that was left as text for a query to clean has the features' type again where there is no query."""
    needs = text_types(features, TextOptions())
    return {name: type_ for name, type_ in fit.text_options.types.items() if sql or needs.get(name, "text") == "text"}


def _declared(features: Sequence[Feature] | FittedFeatures) -> Sequence[Feature]:
    return features.features if isinstance(features, FittedFeatures) else features


def _spelled_as_fitted(df: DataFrame, fitted: FittedFeatures) -> DataFrame:
    """pandas writes 5 as `5.0` beside a null, and a folder may be `month=05`. As text, neither would have 5's id."""
    texts, changes = {one.name for one in df.schema if one.dataType == StringType()}, {}
    for name in texts & fitted.source_types.keys():
        if (found := family(fitted.source_types[name])) == "number":
            changes[name] = F.regexp_replace(quoted(name), r"^(?:\+|(-))?0*(\d+)(?:\.0*)?$", "$1$2")
        elif found == "bool":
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
            keys = fit.vocabulary.keys.take(places[is_absent]).to_pylist()
            pairs += zip(respelled.keys.filter(is_absent).to_pylist(), keys, strict=True)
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
