"""Tells whether a DataFrame is surely nothing but some Parquet files, which the executors can read without the JVM."""

import os
from collections.abc import Sequence
from pathlib import Path

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import types as T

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
    types = {field.name: field.dataType for field in df.schema}
    if is_connect(df) or any(types.get(name) not in _PLAIN_TYPES for name in columns):
        return None
    try:
        files = _local_files(df)
        if not files or not _is_bare_read(df, files):
            return None
    except (PySparkException, OSError):
        return None
    table = ParquetTable(files[0].parent, columns, files)
    has_one_schema = len(table.distinct_files) == 1 and not any(file.stored_names for file in table.files)
    if not has_one_schema or not set(columns) <= set(table.columns):
        return None
    return table if table.spark_types(columns, ()) == column_types(df, columns) else None


def _local_files(df: DataFrame) -> list[Path]:
    """None, unless they lie side by side and are worth the trouble. A cached DataFrame may outlive its files."""
    urls = df.inputFiles()
    if not all(url.startswith("file:///") for url in urls) or df.storageLevel.useMemory or df.storageLevel.useDisk:
        return []
    files = sorted(map(local_path, urls))
    is_flat = len({file.parent for file in files}) == 1
    return files if is_flat and sum(file.stat().st_size for file in files) >= MIN_BYTES else []


def _is_bare_read(df: DataFrame, files: list[Path]) -> bool:
    """Spark compares the plans, in which the spelling of the path counts."""
    folder = files[0].parent
    spellings = []
    for path in [folder, *files] if len(files) == 1 else [folder]:
        spellings += [str(path), f"file://{path}", os.path.relpath(path)]
    reader = df.sparkSession.read.schema(df.schema)
    return any(df.sameSemantics(reader.parquet(spelling)) for spelling in [*spellings, f"{folder}/"])
