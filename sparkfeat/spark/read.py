"""`read_input`: a table of any format as a DataFrame, with the types that the features need.

Spark's own reader is used where it gives the values that the other routes give. For the rest, and always for CSV and
JSON, `readers` runs sparkfeat's readers on the executors. The checks here refuse a folder of which Spark would lose
some files or partitions.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkfeat.columns.parsing import TextOptions
from sparkfeat.columns.types import family
from sparkfeat.errors import NoTableError, SparkfeatError, require_columns, some_text
from sparkfeat.features.base import Feature, fit_columns, input_columns
from sparkfeat.features.specs import check_features, text_types
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.sources.files import (
    Features,
    declared,
    open_text,
    open_wanted_text,
    refuse_text_options,
    text_partitions,
)
from sparkfeat.sources.open import find_format, format_name
from sparkfeat.sources.parquet import ParquetTable, UniformTable
from sparkfeat.sources.text.table import TextTable
from sparkfeat.sources.text.values import ANY_WHOLE_NUMBER
from sparkfeat.spark.readers import SparkFetcher, read_delta, read_on_executors, spark_reads_alike
from sparkfeat.spark.schema import is_connect, quoted, readable_names, with_outcomes, with_reading
from sparkfeat.spark.sql import query, refuse_numbers_as_text
from sparkfeat.spark.tfrecord import read_records
from sparkfeat.storage.files import size_of
from sparkfeat.storage.listing import (
    Listing,
    TableFormatError,
    folders_between,
    is_hidden,
    list_table,
    partition_values,
)
from sparkfeat.storage.paths import Location, PathLike, locate, spark_pattern, spark_url
from sparkfeat.storage.remote import RemotePath
from sparkfeat.vocabulary.memory import ABSENT

_FILE_FORMATS = ("parquet", "orc", "avro")
# The last two matter only for files of other writers than Spark, which have the Gregorian calendar.
_PARQUET_OPTIONS = {"mergeSchema": "true", "datetimeRebaseMode": "CORRECTED", "int96RebaseMode": "CORRECTED"}
_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`)){0,2}")
_MOST_GARBLED_KEYS = 1000  # Each is a branch in Spark's plan.


def read_input(
    spark: SparkSession,
    path: PathLike,
    features: Sequence[Feature] | FittedFeatures | None = None,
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
        features: The declarations. Or fitted features, so that text is read as it was for the fit. With none, a CSV
            column is integers, doubles or times if all its values plainly are. Codes such as `007` stay text.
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
        >>> read_input(spark, "sales.csv").first()
        Row(Code='007', Price=1234.5)
    """
    if features is None or features in ([], ()):
        features = ()
    elif not isinstance(features, FittedFeatures):
        check_features(features)
    required = input_columns(feature for feature in declared(features) if feature._is_input)
    return read_table(spark, path, features, {"format": format, "sql": sql, **options}, required)


def read_table(
    spark: SparkSession,
    path: PathLike,
    features: Features,
    options: Mapping[str, Any],
    required: Sequence[str],
    further_types: Mapping[str, str] | None = None,
    wanted: Mapping[str, str] | None = None,
) -> DataFrame:
    """`read_input`, for a table that needs only the `required` columns.

    In CSV and JSON, others get `further_types`. With no features, `wanted` may type them, as in `open_wanted_text`.
    """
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
            df, reading = _read_text(spark, root, format_, features, sql or "", options, required, wanted)
        else:
            df = _read_typed(spark, root, format_, features, options)
    if sql is not None:
        df = query(spark, df, sql)

    where = str(path) if sql is None else f"the result of the SQL step on {path}"
    require_columns(required, readable_names(df), where)
    if isinstance(features, FittedFeatures):
        df = _spelled_as_fitted(df, features)
    return with_reading(df, fit_columns(declared(features)) or df.columns, reading) if reading else df


def _is_table(spark: SparkSession, path: PathLike) -> bool:
    is_name = isinstance(path, str) and bool(_TABLE_NAME.fullmatch(path)) and not os.path.exists(path)
    return is_name and spark.catalog.tableExists(str(path))


def _format_of(root: Location) -> str:
    """Spark may have a reader for a table that `find_format` refuses, such as Iceberg."""
    try:
        return find_format(root)
    except TableFormatError as error:
        if error.folder != root:
            raise
        return {"Structured Streaming": "stream"}.get(error.name, error.name.lower())


def _read_text(
    spark: SparkSession,
    root: Location,
    format_: str,
    features: Features,
    sql: str,
    options: Mapping[str, Any],
    required: Sequence[str],
    wanted: Mapping[str, str] | None,
) -> tuple[DataFrame, StoredReading]:
    TextOptions.of(options)  # A wrong option is refused before any Spark job.
    listing = list_table(root)
    _require_one_partitioning(root, listing.files)
    _require_seen_by_spark(spark, root, listing)
    fetcher = SparkFetcher(spark, listing.files)
    if wanted and not sql:
        table, reading, integers = open_wanted_text(root, listing.files, format_, wanted, options, fetcher)
        df = _with_integers(fetcher.dataframe(table.conversion), integers)
    elif format_ == "csv" and not declared(features):
        table, reading = open_text(root, listing.files, format_, features, options, fetcher)
        df, reading = _with_guessed_types(table, fetcher, reading)
    else:
        table, reading = open_text(root, listing.files, format_, features, options, fetcher, sql, required)
        df = fetcher.dataframe(table.conversion)
    if sql:
        typed = [column for column, type_ in text_types(declared(features)).items() if type_ != "text"]
        refuse_numbers_as_text(spark, df, sql, {*typed, *reading.text_options.types})
    return df, reading


def _with_guessed_types(
    table: TextTable, fetcher: SparkFetcher, reading: StoredReading
) -> tuple[DataFrame, StoredReading]:
    """The reading stores which columns were parsed, so that later files give the same values to any feature."""
    guessed = table.guess_types()
    if parsed := {name: type_ for name, type_ in guessed.items() if type_ != "integer"}:
        reading = replace(reading, options=reading.options | {"types": {**parsed, **reading.text_options.types}})
    df = _with_integers(fetcher.dataframe(table.conversion), guessed.keys() - parsed.keys())
    return df, StoredReading.learnt("csv", reading.options, table.settled)


def _with_integers(df: DataFrame, names: set[str]) -> DataFrame:
    return df.select([quoted(name).cast("long").alias(name) if name in names else quoted(name) for name in df.columns])


def _read_typed(
    spark: SparkSession, root: Location, name: str, features: Features, options: Mapping[str, Any]
) -> DataFrame:
    """Reads a format that stores types: Parquet, Delta, ORC, Avro, TFRecord, or another of Spark's sources."""
    if name == "tfrecord":
        for option in options.keys() - {"columns"}:
            raise SparkfeatError(f"TFRecord takes the option columns and no other, but got {option!r}. Leave it out.")
        return read_records(spark, root, declared(features), options.get("columns"))
    refuse_text_options(options, root, name)
    if name == "delta":
        return read_delta(spark, root, fit_columns(declared(features)), options)
    listing = _listing(root) if name in _FILE_FORMATS else None
    outcomes: set[str] = set()  # Spark's reader finds only the marks that Spark wrote.
    # With options of Spark's reader, that reader decides what the files hold.
    if listing and name == "parquet" and not options:
        needed = fit_columns(declared(features))
        table = ParquetTable(root, None, listing.files, needed)
        if not spark_reads_alike(table, needed):
            texts = text_partitions(root, listing.files, features)
            return read_on_executors(spark, UniformTable(table, texts, needed))
        outcomes = table.outcomes()
    defaults = {"parquet": _PARQUET_OPTIONS, "orc": {"mergeSchema": "true"}}.get(name, {})
    reader = spark.read.format("parquet" if name == "stream" else name).options(**defaults).options(**options)
    return with_outcomes(_read_by_spark(spark, reader, root, name, listing, features), outcomes)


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
    """A Spark that runs elsewhere, or has its own endpoint, must find the files that Python listed."""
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


def _spelled_as_fitted(df: DataFrame, fitted: FittedFeatures) -> DataFrame:
    """pandas writes 5 as `5.0` beside a null, and a folder may be `month=05`. As text, neither would have 5's id."""
    texts = {field.name for field in df.schema if field.dataType == StringType()}
    if fitted._reader:  # It needs its text as written: `25.000` may be 25,000.
        texts -= fitted._reader.parsed_types.keys()
    changes = {}
    for name in texts & fitted._source_types.keys():
        fitted_as = family(fitted._source_types[name])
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
            respelled, indices = fit._vocabulary.respellings(is_typed=False)
            is_absent = fit._look_up(respelled.keys, "string")[0] == ABSENT
            keys = fit._vocabulary.take(indices[:][is_absent]).to_pylist()
            pairs += zip(respelled.keys.filter(pa.array(is_absent)).to_pylist(), keys, strict=True)
    return [(plain.decode(), key.decode()) for plain, key in pairs if not plain.isascii()][:_MOST_GARBLED_KEYS]
