"""Runs a `Survey` on Spark: one pass over the input and three jobs, however many columns there are."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkfeat.columns import rechunk
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, check_features, input_columns
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitting import fit_features
from sparkfeat.spark.schema import column_types, select_exactly
from sparkfeat.spark.shipping import Shipment
from sparkfeat.statistics.survey import Engine, Survey

_PACKET_BYTES = 16 << 20


def fit_dataframe(df: DataFrame, features: Sequence[Feature]) -> FittedFeatures:
    check_features(features)
    return fit_features(features, *engine_for(df, input_columns(features)))


def engine_for(df: DataFrame, columns: Sequence[str]) -> tuple[dict[str, str], Engine]:
    """The types of the columns, and what runs a survey over them."""
    types = column_types(df, columns)
    if df.isStreaming:
        raise SparkfeatError("A streaming DataFrame has no end to measure up to. Give a table, or one of its batches.")
    return types, partial(_run, df)


def renamed(batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Gives back the names that `select_exactly` took off."""
    return (pa.record_batch(batch.columns, names=names) for batch in batches)


def _run(df: DataFrame, survey: Survey) -> Iterator[pa.Table]:
    schema = ", ".join(["slot int", "key binary", *(f"{name} long" for name in survey.count_columns)])
    parts = select_exactly(df, survey.columns).mapInArrow(partial(_scan, survey.light()), schema)
    sums = parts.groupBy("slot", "key").sum(*survey.count_columns).toDF(*survey.schema.names)
    # The last step is a task too, so that the cut and the size limit both come before the driver.
    reduced = sums.mapInArrow(partial(_reduce, Shipment(survey, df)), schema).repartition(1)
    for row in reduced.mapInArrow(partial(_merge, survey.light()), "packet binary").collect():
        yield pa.ipc.open_stream(row.packet).read_all()


def _scan(survey: Survey, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return survey.scan(renamed(batches, survey.columns))


def _reduce(survey: Shipment[Survey], sums: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return survey.open().reduce(sums)


def _merge(survey: Survey, parts: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Packs the result into a few rows. Collected key by key, it would take ten times the memory."""
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    for table in rechunk(survey.merge(parts), _PACKET_BYTES):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.combine_chunks())
        yield pa.record_batch([pa.array([sink.getvalue().to_pybytes()], pa.binary())], names=["packet"])
