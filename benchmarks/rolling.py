"""`RollingAggregator` beside Spark's own `rangeBetween` window, and every function on a table with one huge key."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

import sparkfeat as sf
from benchmarks.memory import Workers
from benchmarks.prepared import SPARK
from benchmarks.timing import median_seconds
from sparkfeat.events.entries import FUNCTIONS as ALL_FUNCTIONS
from sparkfeat.spark import EventJoiner, RollingAggregator
from sparkfeat.workflow.jobs.session import spark_session

KEYS = 20
FUNCTIONS = ["count", "sum", "mean", "min", "max"]
LENGTHS = [3, 10, 100, 10_000]  # In seconds. Each key has an event a second.
CHECKED_EVENTS = 40_000
SEGMENT_TREE = "spark.sql.window.segmentTree.enabled"  # Off by default, and only in the newest Spark.
SKEWED_EVENTS = 10_000_000


def stored_events(spark: SparkSession, folder: Path, count: int, key: str, second: str) -> DataFrame:
    """In no order of key or time."""
    columns = ["id", f"{key} AS key", f"timestamp_seconds({second}) AS at", "rand(0) AS price"]
    spark.range(count, numPartitions=4).selectExpr(*columns).sortWithinPartitions(F.hash("id")).write.parquet(
        str(folder)
    )
    return spark.read.parquet(str(folder))


def ours(events: DataFrame, seconds: int) -> DataFrame:
    stage = RollingAggregator(["key"], "at", inputCols=["price"], functions=FUNCTIONS, windows=[f"{seconds}s"])
    return stage.transform(events)


def peer(events: DataFrame, seconds: int) -> DataFrame:
    window = Window.partitionBy("key").orderBy(F.unix_micros("at")).rangeBetween(-seconds * 10**6, -1)
    return events.select("*", *(getattr(F, name)("price").over(window).alias(name) for name in FUNCTIONS))


def check(events: DataFrame) -> None:
    for seconds in LENGTHS:
        found, expected = (side(events, seconds).orderBy("id").toPandas().iloc[:, -5:] for side in (ours, peer))
        np.testing.assert_allclose(found.to_numpy(), expected.to_numpy(), rtol=1e-12)


def drain(df: DataFrame) -> None:
    df.write.format("noop").mode("overwrite").save()


def drain_peer(events: DataFrame, seconds: int, has_tree: bool) -> None:
    events.sparkSession.conf.set(SEGMENT_TREE, has_tree)
    drain(peer(events, seconds))


def time_sides(events: DataFrame, length: int, trees: list[bool], repeats: int) -> None:
    sides = {"sparkfeat": partial(drain, ours(events, length))}
    for has_tree in trees:
        sides["segment tree" if has_tree else "rangeBetween"] = partial(drain_peer, events, length, has_tree)
    figures = [f"{name} {seconds:6.2f} s" for name, seconds in median_seconds(sides, repeats).items()]
    print(f"{events.count():9,} events, {length:6,} a window:", *figures, sep="   ", flush=True)


def beside_the_peer(spark: SparkSession, scratch: Path, count: int, repeats: int) -> None:
    events = stored_events(spark, scratch / "even", count, f"id % {KEYS}", f"id DIV {KEYS}")
    check(events.where(f"id < {CHECKED_EVENTS}"))
    drain(ours(events, LENGTHS[0]))
    for has_tree in (False, True):
        drain_peer(events, LENGTHS[0], has_tree)
    *short_lengths, long_length = LENGTHS
    for length in short_lengths:
        time_sides(events, length, [False, True], repeats)
    time_sides(events, long_length, [True], repeats)  # Without the tree, it would take half an hour.


def with_one_huge_key(spark: SparkSession, scratch: Path) -> None:
    """All the prices differ, which is the worst case for `distinct`. The peak is over all the cases so far."""
    events = stored_events(spark, scratch / "skewed", SKEWED_EVENTS, "if(id % 2 = 0, 0, id % 100000)", "id")
    table = sf.EventTable("events", time="at")
    every_function = partial(sf.Window, table, "key", column="price", functions=ALL_FUNCTIONS, half_life="1d")
    entries = {
        "a duration that holds every event": every_function(windows=[f"{SKEWED_EVENTS}s"]),
        "the window 'all'": every_function(windows=["all"]),
        "windows of an hour": every_function(windows=["1h"]),
        "histories of 20": sf.Recent(table, "key", columns=["price"], max_length=20),
    }
    workers = Workers(daemon=True)
    workers.start()
    for name, entry in entries.items():
        result = EventJoiner(sf.EventFeatures([entry], time="at"), {table: events}).transform(events)
        seconds = median_seconds({name: partial(drain, result)}, 1)[name]
        print(f"One huge key, {name}: {seconds:.0f} s, largest Python worker {workers.peak:,} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, spark_session(SPARK | {"spark.driver.memory": "1g"}) as spark:
        beside_the_peer(spark, Path(folder), options.events, options.repeats)
        with_one_huge_key(spark, Path(folder))


if __name__ == "__main__":
    main()
