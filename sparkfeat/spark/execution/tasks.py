"""Work that Spark hands out and that the executors do on files by themselves."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession

from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.spark.schema import is_connect

_TASK_BYTES = 64 << 20
_LARGE_TASK_BYTES = 256 << 20
_MOST_TASKS = 10_000


def numbered_tasks(spark: SparkSession, count: int, size: int, most: int = _MOST_TASKS) -> DataFrame:
    """The numbers of `count` pieces of work, which have `size` bytes in all."""
    partitions = min(count, 1 + size // _TASK_BYTES, most, _MOST_TASKS)
    return spark.range(count, numPartitions=max(1, partitions))


def fewer_tasks(spark: SparkSession, count: int, size: int) -> DataFrame:
    """`numbered_tasks` for work whose result is the same however it is split.

    To start a task takes Spark's Python about a tenth of a second. So where the cores are known, each gets a few
    large tasks. Spark Connect does not tell them.
    """
    if is_connect(spark):
        return numbered_tasks(spark, count, size)
    cores = spark.sparkContext.defaultParallelism
    rounds = 1 + size // (cores * _LARGE_TASK_BYTES)
    return numbered_tasks(spark, count, size, most=cores * rounds)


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
