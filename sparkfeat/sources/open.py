"""Tells what kind of table a caller gave."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import is_polars
from sparkfeat.errors import SparkfeatError
from sparkfeat.sources.delta import DeltaTable
from sparkfeat.sources.files import ParquetFiles, RecordFiles, TextFiles
from sparkfeat.sources.formats import find_format, format_name
from sparkfeat.sources.memory import ArrowDataset, ArrowTable, LazyFrame, MemoryTable, Table
from sparkfeat.sources.needs import Features, declared, refuse_text_options, text_partitions
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.storage.delta_versions import require_delta, with_chosen_version
from sparkfeat.storage.paths import Location, locate
from sparkfeat.storage.remote import RemotePath

_FORMATS = ("parquet", "delta", "csv", "json", "tfrecord")


def open_table(
    data: Any, features: Features, columns: Sequence[str] | None, options: Mapping[str, Any], keeps_text: bool = True
) -> Table:
    """`columns` are those that will be read, or None for all.

    Args:
        keeps_text: Whether a Parquet partition such as `code=007` stays text, as in `read_input`. Otherwise it has
            the type that Spark gives it, as in `fit_parquet`.
    """
    if isinstance(data, str | os.PathLike | RemotePath):
        return _open_files(locate(data), features, columns, options, keeps_text)
    if options:
        raise SparkfeatError(f"The option {min(options)!r} is for files, but the data is no path. Leave it out.")
    if hasattr(data, "mapInArrow"):
        raise SparkfeatError("The data is a Spark DataFrame. Use sparkfeat.spark.FeatureEncoder and its model for it.")
    if is_polars(data, "LazyFrame"):
        return LazyFrame(data, columns or ())
    if isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())):
        return ArrowDataset(data)
    if isinstance(data, pa.RecordBatchReader):  # It can be read only once, and a fit may need a second pass.
        data = data.read_all()
    return ArrowTable(data) if isinstance(data, pa.Table) else MemoryTable(data, columns or ())


def local_format(root: Location, options: Mapping[str, Any]) -> str:
    """Refuses what only Spark can read."""
    format_ = format_name(options.get("format")) or find_format(root)
    if format_ not in _FORMATS:
        raise SparkfeatError(
            f"{root} is read as {format_}, but without Spark sparkfeat reads Parquet, Delta, CSV, JSON and TFRecord. "
            "Use Spark, or convert it to Parquet."
        )
    if options.get("sql") is not None:
        raise SparkfeatError(f"The sql step for {root} needs Spark. Use Spark, or filter the table beforehand.")
    return format_


def _open_files(
    root: Location, features: Features, columns: Sequence[str] | None, options: Mapping[str, Any], keeps_text: bool
) -> Table:
    root, options = with_chosen_version(root, options)
    format_ = local_format(root, options)
    options = {name: value for name, value in options.items() if name not in ("format", "sql") and value is not None}
    if format_ in ("csv", "json"):
        return TextFiles(root, format_, features, columns, options)
    if format_ == "tfrecord" and options.keys() <= {"columns"}:
        return RecordFiles(root, declared(features), options.get("columns", columns))
    refuse_text_options(options, root, format_)
    if options:
        raise SparkfeatError(f"The option {min(options)!r} is for Spark's reader, which {root} is not read with.")
    table = DeltaTable(require_delta(root), columns) if format_ == "delta" else ParquetTable(root, columns)
    return ParquetFiles(table, text_partitions(root, table.partitioned_files, features) if keeps_text else ())


# Random rows of a table, for work that does not need them all.


def sample_rows(table: Table, columns: Sequence[str], most: int, seed: int) -> list[pa.RecordBatch]:
    """At most `most` rows, in the table's order. It reads the table twice, and holds only those rows."""
    total = sum(batch.num_rows for part in table.parts(columns, 1) for batch in part)
    chosen = np.sort(np.random.default_rng(seed).choice(total, min(most, total), replace=False))
    batches = []
    start = 0
    for part in table.parts(columns, 1):
        for batch in part:
            first, last = np.searchsorted(chosen, [start, start + batch.num_rows])
            if last > first:
                batches.append(batch.take(pa.array(chosen[first:last] - start)))
            start += batch.num_rows
    return batches
