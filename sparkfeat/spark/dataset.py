"""Encodes a table on the cluster, into the dataset that `Loader` reads fastest."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkfeat.columns import as_array, rechunk
from sparkfeat.data import kept
from sparkfeat.data.dataset import Part
from sparkfeat.data.opening import open_source
from sparkfeat.data.raw import RawParquet
from sparkfeat.data.writing import DatasetWrite, require_free_names, write_parts
from sparkfeat.errors import SparkfeatError, true_or_false
from sparkfeat.fitted import FittedFeatures
from sparkfeat.layout import Layout, Rows
from sparkfeat.paths import PathLike, local_path
from sparkfeat.spark.engine import renamed
from sparkfeat.spark.persistence import FittedModel
from sparkfeat.spark.schema import column_types, require_dataframe, select_exactly
from sparkfeat.spark.shipping import Shipment

_CHUNK_BYTES = 96 << 20
_TASK_BYTES = 64 << 20
_MOST_TASKS = 10_000

Encoder = Callable[[Iterable[pa.RecordBatch]], Iterator[Rows]]


def write_dataset(
    model: FittedModel | FittedFeatures,
    df_or_parquet_path: DataFrame | PathLike,
    path: PathLike,
    *,
    keep: Iterable[str] = (),
    overwrite: bool = False,
) -> None:
    """Encodes every row, and writes the folder `path`, which the driver and every executor must mount.

    Args:
        model: A fitted stage, or its `fitted`.
        df_or_parquet_path: With a path, the executors read the files themselves, which is much faster.
        keep: Columns to store beside the encoded ones, for `Loader`'s `keep`.
        overwrite: Replace the dataset at `path`. It stays readable until the new one is whole.
    """
    fitted = model.fitted if isinstance(model, FittedModel) else model
    if not isinstance(fitted, FittedFeatures):
        raise SparkfeatError(
            f"model must be a FeatureEncoderModel or FittedFeatures, but is a {type(model).__name__}. "
            "Call fit first; from a PipelineModel, take the stage."
        )
    write = DatasetWrite(local_path(path), true_or_false("overwrite", overwrite))
    keys = fitted.layout.kept_keys(keep)
    require_free_names(fitted.layout, keys)
    if isinstance(df_or_parquet_path, str | os.PathLike):
        source = open_source(df_or_parquet_path, fitted, keys)
        if not isinstance(source, RawParquet):
            raise SparkfeatError(f"{df_or_parquet_path} is encoded already. Give the raw table.")
        chosen, origin = source.fitted, source.digest
        tasks, encoder = _from_files(source)
    else:
        chosen, origin = fitted.for_columns(require_dataframe(df_or_parquet_path).columns), None
        tasks, encoder = _from_dataframe(df_or_parquet_path, chosen, keys)

    with write:
        reports = tasks.mapInArrow(partial(_write, encoder, chosen.layout, write.pending), "report string")
        found = [json.loads(row.report) for row in reports.collect()]
        if errors := [report["error"] for report in found if "error" in report]:
            raise SparkfeatError(errors[0])
        write.commit([Part(**report) for report in found], fitted, chosen is fitted, keys, origin)


def _from_dataframe(df: DataFrame, fitted: FittedFeatures, keys: dict[str, str]) -> tuple[DataFrame, Encoder]:
    columns = list(dict.fromkeys([*fitted.input_columns, *keys]))
    types = column_types(df, columns)
    fitted.check(types)
    for column in keys:
        kept.require_keepable(column, types[column])
    shipment = Shipment(fitted)

    def encode(batches: Iterable[pa.RecordBatch]) -> Iterator[Rows]:
        for chunk in rechunk(renamed(batches, columns), _CHUNK_BYTES):
            rows = shipment.open().encode_rows(chunk)
            for column, key in keys.items():
                values = as_array(chunk[column], column)
                rows[key] = kept.hold(values, column, kept.kept_type(column, [values.type]))
            yield rows

    return select_exactly(df, columns), encode


def _from_files(source: RawParquet) -> tuple[DataFrame, Encoder]:
    spark = SparkSession.getActiveSession()
    if spark is None:
        raise SparkfeatError("write_dataset needs a running SparkSession. Start one first.")
    shipment, bare = Shipment(source.fitted), copy.copy(source)
    del bare.fitted, bare.all_features  # They travel in the shipment, without their counts.

    def encode(batches: Iterable[pa.RecordBatch]) -> Iterator[Rows]:
        bare.fitted = shipment.open()
        for group in (group for batch in batches for group in batch.column(0).to_pylist()):
            yield from (rows for _, rows in bare.read_encoded(group, 0, _CHUNK_BYTES))

    size = sum(extent.rows * extent.row_bytes for extent in source.extents)
    tasks = max(1, min(len(source.extents), 1 + size // _TASK_BYTES, _MOST_TASKS))
    return spark.range(len(source.extents), numPartitions=tasks), encode


def _write(
    encoder: Encoder, layout: Layout, pending: Path, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    try:
        reports = [asdict(part) for part in write_parts(pending, layout, encoder(batches))]
    except SparkfeatError as error:  # Raised, it would be retried and wrapped in a Java trace.
        reports = [{"error": str(error)}]
    yield pa.record_batch([pa.array(map(json.dumps, reports), pa.string())], names=["report"])
