"""Tells whether a DataFrame is surely nothing but some Parquet files, which the executors can read without the JVM."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.io.paths import local_path
from sparkfeat.spark.schema import column_types, is_connect

MIN_BYTES = 16 << 20  # Below this, finding out takes about as long as it saves.

# No setting of the session changes how these are read, as some do for times and decimals.
_PLAIN_TYPES = (
    *(T.StringType(), T.BooleanType(), T.FloatType(), T.DoubleType()),
    *(T.ByteType(), T.ShortType(), T.IntegerType(), T.LongType()),
)


def scanned_files(df: DataFrame, columns: Sequence[str]) -> ParquetTable | None:
    """The table, if `df` is what `spark.read.parquet` gave for one local folder or file, with no option.

    In a store, and on Spark Connect, one path need not mean the same files to Spark and to Python.
    """
    # Metadata can change what a field holds, as `parquet.field.id` makes Spark read the column with that id.
    types = {field.name: field.dataType for field in df.schema if not field.metadata}
    if is_connect(df) or any(types.get(name) not in _PLAIN_TYPES for name in columns):
        return None
    files = _local_files(df)
    if not files or not any(_is_bare_read(df, spelling) for spelling in _spellings(files)):
        return None
    try:
        table = ParquetTable(files[0].parent, columns, files)
    except SparkfeatError:
        return None
    has_one_schema = len(table.distinct_files) == 1 and not any(file.stored_names for file in table.files)
    if not has_one_schema or not set(columns) <= set(table.columns):
        return None
    has_same_types = table.spark_types(columns, ()) == column_types(df, columns)
    return table if has_same_types and _has_all_rows(df, table) else None


def _local_files(df: DataFrame) -> list[Path]:
    """Empty, unless they lie side by side and are worth the trouble. A cached DataFrame may outlive its files."""
    try:
        urls = df.inputFiles()
    except Exception:  # The fit itself will say what is wrong with this DataFrame, if anything is.
        return []
    if not all(url.startswith("file:///") for url in urls) or df.storageLevel.useMemory or df.storageLevel.useDisk:
        return []
    files = sorted(file for file in map(local_path, urls) if not _is_summary(file.name))
    if len({file.parent for file in files}) != 1 or not all(map(os.path.isfile, files)):
        return []
    return files if sum(map(os.path.getsize, files)) >= MIN_BYTES else []


def _is_summary(name: str) -> bool:
    """Spark lists such a file among a DataFrame's, but reads no row from it."""
    return name.startswith(("_metadata", "_common_metadata")) and "=" not in name


def _spellings(files: list[Path]) -> Iterator[str]:
    """The paths that the read may have been given. Spark would list all of a folder, so it must have no subfolder."""
    folder = files[0].parent
    if len(files) == 1:
        yield from (str(files[0]), f"file://{files[0]}", os.path.relpath(files[0]))
    _, subfolders, _ = next(os.walk(folder), (None, None, None))
    if subfolders == []:
        yield from (str(folder), f"file://{folder}", os.path.relpath(folder), f"{folder}/")


def _has_all_rows(df: DataFrame, table: ParquetTable) -> bool:
    """Of a file that has grown since the read, Spark takes only as much as it had then. A count reads only footers."""
    try:
        return df.count() == sum(group.rows for group in table.groups)
    except Exception:  # The fit itself will say what Spark cannot read.
        return False


def _is_bare_read(df: DataFrame, path: str) -> bool:
    """Spark compares the plans, in which the spelling of the path counts."""
    try:
        return df.sameSemantics(df.sparkSession.read.schema(df.schema).parquet(path))
    except Exception:  # To Spark, this spelling leads elsewhere or nowhere. The class depends on its version.
        return False
