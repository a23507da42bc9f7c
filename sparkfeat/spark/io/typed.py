"""Reads the formats that store types: Parquet, ORC, Avro, TFRecord, and those of Spark's other sources."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql.types import StringType, StructField, StructType

from sparkfeat.errors import NoTableError, SparkfeatError
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.fitting.inputs import Features, declared, refuse_text_options, text_partitions
from sparkfeat.io.files import size_of
from sparkfeat.io.listing import Listing, folders_between, is_hidden, list_table
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.io.parquet.uniform import UniformTable
from sparkfeat.io.partitions import partition_values
from sparkfeat.io.paths import Location, locate, spark_pattern, spark_url
from sparkfeat.io.remote import RemotePath
from sparkfeat.spark.io.delta import read_delta
from sparkfeat.spark.io.parquet import read_on_executors, spark_reads_alike
from sparkfeat.spark.io.records import as_dataframe, find_catalogs
from sparkfeat.spark.schema import is_connect
from sparkfeat.tfrecord.catalog import combine
from sparkfeat.tfrecord.reading import select

_FILE_FORMATS = ("parquet", "orc", "avro")
# The last two matter only for files of other writers than Spark, which have the Gregorian calendar.
_PARQUET_OPTIONS = {"mergeSchema": "true", "datetimeRebaseMode": "CORRECTED", "int96RebaseMode": "CORRECTED"}


def read_typed(
    spark: SparkSession, root: Location, name: str, features: Features, options: Mapping[str, Any]
) -> DataFrame:
    if name == "tfrecord":
        return _read_records(spark, root, declared(features), options)
    refuse_text_options(options, root, name)
    if name == "delta":
        return read_delta(spark, root, fit_columns(declared(features)), options)
    listing = _listing(root) if name in _FILE_FORMATS else None
    # With options of Spark's reader, that reader decides what the files hold.
    if listing and name == "parquet" and not options:
        needed = fit_columns(declared(features))
        table = ParquetTable(root, None, listing.files, needed)
        if not spark_reads_alike(table, needed):
            texts = text_partitions(root, listing.files, features)
            return read_on_executors(spark, UniformTable(table, texts, needed))
    defaults = {"parquet": _PARQUET_OPTIONS, "orc": {"mergeSchema": "true"}}.get(name, {})
    reader = spark.read.format("parquet" if name == "stream" else name).options(**defaults).options(**options)
    return _read_by_spark(spark, reader, root, name, listing, features)


def spark_files(spark: SparkSession, root: Location) -> list[Location]:
    """As Python lists them. A Spark that runs elsewhere, or has its own endpoint, must see the same."""
    listing = list_table(root)
    _require_one_partitioning(root, listing.files)
    _require_seen_by_spark(spark, root, listing)
    return listing.files


def _read_records(
    spark: SparkSession, root: Location, features: Sequence[Feature], options: Mapping[str, Any]
) -> DataFrame:
    for option in options.keys() - {"columns"}:
        raise SparkfeatError(f"TFRecord takes the option columns and no other, but got {option!r}. Leave it out.")
    catalog = combine(find_catalogs(spark, root, options.get("columns")))
    return as_dataframe(spark, catalog, select(catalog.schema(features), options.get("columns"), root))


def _listing(root: Location) -> Listing | None:
    """None for a store in which Python finds nothing. It may lack the keys that Spark has."""
    try:
        listing = list_table(root)
    except SparkfeatError as error:
        if isinstance(root, RemotePath) and not isinstance(error, NoTableError):
            return None
        raise
    _require_one_partitioning(root, listing.files)
    return listing


def _read_by_spark(
    spark: SparkSession, reader: DataFrameReader, root: Location, name: str, listing: Listing | None, features: Features
) -> DataFrame:
    paths: str | list[str] = spark_url(root)
    if listing:
        _require_seen_by_spark(spark, root, listing)
        paths = _paths(root, listing)
        if not listing.is_all_there_is and partition_values(folders_between(root, listing.files[0])):
            _require_partitions_alone(root, listing.files)
            reader = reader.option("basePath", spark_url(root))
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
    files = listing.files if listing else list(map(_located, df.inputFiles()))
    texts = text_partitions(root, files, features)
    fields = [StructField(field.name, StringType()) if field.name in texts else field for field in df.schema]
    return reader.schema(StructType(fields)).load(paths) if fields != df.schema.fields else df


def _located(url: str) -> Location:
    return locate(url if url.startswith("file:") else unquote(url))


def _paths(root: Location, listing: Listing) -> list[str]:
    """Spark lists one folder much sooner than it looks at many files."""
    return [spark_pattern(root)] if listing.is_all_there_is else list(map(spark_pattern, listing.files))


def _require_one_partitioning(root: Location, files: Iterable[Location]) -> None:
    by_keys = {tuple(partition_values(folders_between(root, file))): file for file in files}
    if len(by_keys) > 1:
        first, second, *_ = by_keys.values()
        raise SparkfeatError(f"{first} and {second} are not partitioned alike, so Spark would lose one. Move it away.")


def _require_partitions_alone(root: Location, files: Iterable[Location]) -> None:
    """Spark takes the partitions of a file from the last run of such folders, and reads the others as null."""
    for file in files:
        is_partition = ["=" in name for name in folders_between(root, file)]
        runs = sum(key for key, _ in itertools.groupby(is_partition))
        if runs > 1:
            raise SparkfeatError(f"{file} has a plain folder between its partitions, so Spark would lose one. Move it.")


def _require_seen_by_spark(spark: SparkSession, root: Location, listing: Listing) -> None:
    files = listing.files
    if is_hidden(files[0].name):
        raise SparkfeatError(f"Spark passes over {files[0]}, because of how its name starts or ends. Rename it.")
    if isinstance(root, RemotePath) or is_connect(spark):
        try:
            found = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(_paths(root, listing))
            sizes = [row.length for row in found.select("length").collect()]
        except Exception as error:
            raise SparkfeatError(
                f"Python finds {root}, but Spark does not ({str(error).splitlines()[0][:300]}). "
                "Give a place that both reach."
            ) from None
        if Counter(filter(None, sizes)) != Counter(filter(None, map(size_of, files))):
            raise SparkfeatError(f"Python and Spark find different files at {root}. Give a place that both reach.")
