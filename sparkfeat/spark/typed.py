"""Reads the formats that store types: Parquet, ORC, Avro, TFRecord and tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StringType, StructField, StructType

from sparkfeat.data.partitions import altered_by_spark, partition_values
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature
from sparkfeat.files import size_of
from sparkfeat.fitted import FittedFeatures
from sparkfeat.listing import TableFormatError, folders_between, is_hidden, match_files
from sparkfeat.paths import Location, locate, spark_pattern, spark_url
from sparkfeat.remote import RemotePath
from sparkfeat.spark.records import as_dataframe, find_catalogs
from sparkfeat.spark.schema import is_connect
from sparkfeat.text.needs import text_types
from sparkfeat.text.options import TextOptions
from sparkfeat.tfrecord.catalog import combine
from sparkfeat.tfrecord.reading import select
from sparkfeat.types import family

_FILE_FORMATS = ("parquet", "orc", "avro")


def read_typed(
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
    files = spark_files(spark, root) if name in _FILE_FORMATS and not isinstance(root, RemotePath) else []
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
    types = text_types(features.features if isinstance(features, FittedFeatures) else features, TextOptions())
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


def spark_files(spark: SparkSession, root: Location) -> list[Location]:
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
