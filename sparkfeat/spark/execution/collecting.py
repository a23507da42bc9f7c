"""Brings a few rows of a DataFrame to the driver as Arrow, for which Spark 3.5 has no public way."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkfeat.spark.execution.packing import packed
from sparkfeat.spark.execution.tasks import collect


def sampled(df: DataFrame, rows: int, wanted: float, seed: int) -> DataFrame:
    """About `wanted` of its `rows`, at random."""
    return df if wanted >= rows else df.sample(fraction=wanted / rows, seed=seed)


def collect_batches(df: DataFrame, names: list[str]) -> list[pa.RecordBatch]:
    """The columns and fields with these names, as the tasks of a fit would see them."""
    tasks, read = packed(df, names)

    def serialise(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in read(batches):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write_batch(batch)
            yield pa.record_batch([pa.array([sink.getvalue().to_pybytes()])], names=["content"])

    messages = collect(tasks.mapInArrow(serialise, "content binary"))
    return [pa.ipc.open_stream(bytes(message.content)).read_next_batch() for message in messages]
