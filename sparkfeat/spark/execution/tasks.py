"""Work that Spark hands out and that the executors do on files by themselves."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession

from sparkfeat.errors import SparkfeatError, StoreError

_TASK_BYTES = 64 << 20
_MOST_TASKS = 10_000


def numbered_tasks(spark: SparkSession, count: int, size: int) -> DataFrame:
    """The numbers of `count` pieces of work, which have `size` bytes in all."""
    partitions = min(count, 1 + size // _TASK_BYTES, _MOST_TASKS)
    return spark.range(count, numPartitions=max(1, partitions))


def numbers_in(batches: Iterable[pa.RecordBatch]) -> Iterator[int]:
    return (number for batch in batches for number in batch.column(0).to_pylist())


def collect(df: DataFrame) -> list[Row]:
    """If a store still fails in the last attempt of a task, that is the error, without Spark's trace around it."""
    try:
        return df.collect()
    except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
        if found := re.search(rf"{StoreError.__name__}: (.+)", str(error)):
            raise StoreError(found[1]) from error
        raise


def collect_reports(df: DataFrame, work: Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]) -> list[Any]:
    """The JSON values that `work` gives for each partition, in order, and from one attempt of each task."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            reports = [{"report": report} for report in work(batches)]
        except StoreError:
            raise
        except SparkfeatError as error:  # Raised, it would be retried and wrapped in a Java trace.
            reports = [{"error": str(error)}]
        yield pa.record_batch([pa.array(map(json.dumps, reports), pa.string())], names=["report"])

    results = [json.loads(row.report) for row in collect(df.mapInArrow(run, "report string"))]
    for result in results:
        if "error" in result:
            raise SparkfeatError(result["error"])
    return [result["report"] for result in results]
