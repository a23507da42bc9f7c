"""Runs the shuffle of a dataset's parts on the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from sparkfeat.io.paths import Location
from sparkfeat.loader import mixing
from sparkfeat.loader.dataset import Part
from sparkfeat.spark.execution.tasks import collect_reports, numbers_in


def shuffled_parts(spark: SparkSession, pending: Location, parts: Sequence[Part], row_bytes: int) -> list[Part]:
    """Writes the rows of pending parts again, as further pending parts in a random order."""
    piles = mixing.plan_piles(parts, row_bytes)
    buckets = mixing.count_buckets(parts, row_bytes)

    def scatter(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in numbers_in(batches):
            for bucket, content in mixing.scatter(pending, piles[number], buckets):
                yield pa.record_batch([[bucket], [content]], names=["bucket", "content"])

    def gather(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
        packets = (packet for batch in batches for packet in zip(*batch.to_pydict().values(), strict=True))
        return ([bucket, asdict(part)] for bucket, part in mixing.gather(pending, packets))

    packets = spark.range(len(piles), numPartitions=len(piles)).mapInArrow(scatter, "bucket long, content binary")
    by_bucket = packets.repartition(buckets, "bucket").sortWithinPartitions("bucket")
    reports = sorted(collect_reports(by_bucket, gather), key=lambda report: report[0])
    return [Part(**part) for _, part in reports]
