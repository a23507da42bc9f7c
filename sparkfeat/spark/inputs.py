"""Reads a table of any format, with the types that the features need."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkfeat.data.partitions import altered_by_spark, partition_values
from sparkfeat.errors import SparkfeatError, require_columns, some_text
from sparkfeat.features.base import Feature, check_features, input_columns, reads
from sparkfeat.files import size_of
from sparkfeat.fitted import FittedFeatures
from sparkfeat.formats import find_format, format_name
from sparkfeat.listing import TableFormatError, folders_between, is_hidden, match_files
from sparkfeat.paths import Location, PathLike, locate, spark_pattern, spark_url
from sparkfeat.remote import RemotePath
from sparkfeat.spark.records import as_dataframe, find_catalogs
from sparkfeat.spark.schema import is_connect, quoted
from sparkfeat.spark.sql_step import query, warn_of_sums_on_text
from sparkfeat.spark.text import TextReader
from sparkfeat.text.options import TextOptions
from sparkfeat.tfrecord.catalog import combine
from sparkfeat.tfrecord.reading import select
from sparkfeat.types import family

_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`)){0,2}")
_FILE_FORMATS = ("parquet", "orc", "avro")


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

    CSV and JSON are read once now, so that a bad row is refused before any other work.

    Args:
        features: The declarations. Or fitted features, so that text is spelled as the numbers and booleans of the fit.
        format: "parquet", "csv", "json", "tfrecord", "table", or any other that Spark has. By default the files tell.
        sql: A query over what was read, which it calls `input`.
        options: For CSV and JSON: sep, quote, escape, encoding, columns, trim, decimal, day_first, date_format,
            null_values, types and bad_rows. For any other format, the options of Spark's reader.
    """
    given, features = features, _declared(features)
    check_features(features)
    required, name = input_columns(feature for feature in features if not feature.is_label), format_name(format)
    if name == "table" or (name is None and _is_table(spark, path)):
        df = spark.read.options(**options).table(str(path))
    elif name == "jdbc":
        df = spark.read.format(name).options(url=str(path), **options).load()
    else:
        root = locate(path)
        name = name or _format_of(root)
        if name in ("csv", "json"):
            text = TextOptions.of(options)
            reader = TextReader(spark, root, _text_types(features, text), () if sql else required, text)
            df = getattr(reader, name)(_files(spark, root))
            require_columns(text.types, df.columns, str(path))
            typed = (column for column, type_ in reader.types.items() if type_ != "text")
            warn_of_sums_on_text(df, str(sql), {*text.types, *typed})
        else:
            df = _read_typed(spark, root, name, features, options)
    if sql is not None:
        df = query(spark, df, some_text("sql", sql))
    require_columns(required, df.columns, str(path) if sql is None else f"the result of the SQL step on {path}")
    return _spelled_as_fitted(df, given) if isinstance(given, FittedFeatures) else df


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
    return df.withColumns(changes) if changes else df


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


def _read_typed(
    spark: SparkSession, root: Location, name: str, features: Sequence[Feature], options: Mapping[str, Any]
) -> DataFrame:
    if name == "tfrecord":
        for option in options.keys() - {"columns"}:
            raise SparkfeatError(f"TFRecord takes the option columns and no other, but got {option!r}. Leave it out.")
        catalog = combine(find_catalogs(spark, root, options.get("columns")))
        return as_dataframe(spark, catalog, select(catalog.schema(features), options.get("columns"), root))
    if unused := sorted(options.keys() & vars(TextOptions()).keys() - {"encoding"}):
        raise SparkfeatError(
            f"The option {unused[0]!r} is for CSV and JSON, but {root} is read as {name}. Leave it out."
        )
    reader = spark.read.format("parquet" if name == "stream" else name)
    if name in ("parquet", "orc"):
        reader = reader.option("mergeSchema", "true")
    reader = reader.options(**options)
    files = _files(spark, root) if name in _FILE_FORMATS and not isinstance(root, RemotePath) else []
    if name == "parquet" and isinstance(root, RemotePath):
        _refuse_table_format_if_seen(root)
    # Given a folder, Spark enters only the subfolders that are partitions.
    is_nested = any("=" not in folder for file in files for folder in folders_between(root, file))
    if is_nested and partition_values(folders_between(root, files[0])):
        reader = reader.option("basePath", spark_url(root))
    paths = (
        [spark_pattern(one) for one in (files if is_nested or not root.exists() else [root])]
        if files
        else spark_url(root)
    )
    try:
        df = reader.load(paths)
    except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
        if "DATA_SOURCE_NOT_FOUND" not in str(error):
            raise
        raise SparkfeatError(
            f"{root} is read as {name}, but this Spark has no reader for that. Add its package, or set format=."
        ) from None
    if name not in (*_FILE_FORMATS, "stream"):
        return df
    files = files or [locate(url if url.startswith("file:") else unquote(url)) for url in df.inputFiles()]
    texts = text_partitions(root, files, features)
    fields = [StructField(one.name, StringType()) if one.name in texts else one for one in df.schema]
    return reader.schema(StructType(fields)).load(paths) if fields != df.schema.fields else df


def text_partitions(
    root: Location, files: Sequence[Location], features: Sequence[Feature] | FittedFeatures
) -> list[str]:
    """The partition columns to keep as text: those that would lose something, and that no feature needs as numbers."""
    types = _text_types(_declared(features), TextOptions())
    if isinstance(features, FittedFeatures):
        types |= {name: "number" for name, type_ in features.source_types.items() if family(type_) == "number"}
    altered = altered_by_spark(partition_values(folders_between(root, file)) for file in files)
    return [name for name in altered if types.get(name) != "number"]


def _refuse_table_format_if_seen(root: RemotePath) -> None:
    try:
        match_files(root)
    except TableFormatError:
        raise
    except SparkfeatError:  # Python may lack the keys that Spark has.
        pass


def _files(spark: SparkSession, root: Location) -> list[Location]:
    """As Python lists them. A Spark that runs elsewhere, or has its own endpoint, must see the same."""
    files = match_files(root)
    if is_hidden(files[0].name):
        raise SparkfeatError(f"Spark passes over {files[0]}, because of how its name starts. Rename it.")
    by_keys = {tuple(partition_values(folders_between(root, file))): file for file in files}
    if len(by_keys) > 1:
        first, second, *_ = by_keys.values()
        raise SparkfeatError(f"{first} and {second} are not partitioned alike, so Spark would lose one. Move it away.")
    if isinstance(root, RemotePath) or is_connect(spark):
        paths = [spark_pattern(one) for one in ([root] if root.exists() else files)]
        try:
            listing = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(paths)
            sizes = [row.length for row in listing.select("length").collect()]
        except Exception as error:
            raise SparkfeatError(
                f"Python finds {root}, but Spark does not ({str(error).splitlines()[0][:300]}). "
                "Give a place that both reach."
            ) from None
        if Counter(filter(None, sizes)) != Counter(filter(None, map(size_of, files))):
            raise SparkfeatError(f"Python and Spark find different files at {root}. Give a place that both reach.")
    return files


def _text_types(features: Sequence[Feature], options: TextOptions) -> dict[str, str]:
    """A column stays text unless some feature cannot read it as that."""
    types = dict.fromkeys(input_columns(features), "text")
    for feature in features:
        for column in feature.columns:
            takes = {type_ for type_ in ("string", "float64", "date") if reads(feature, column, type_)}
            if takes == {"float64"}:
                types[column] = "number"
            elif takes == {"string", "date"} and types[column] == "text":
                types[column] = "time"
    return types | dict(options.types)
