"""A Delta table as a DataFrame: through Spark's own reader, or without one as `Loader` reads it."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.delta.log import read_contents
from sparkfeat.io.delta.table import DeltaTable
from sparkfeat.io.delta.versions import require_delta, with_chosen_version
from sparkfeat.io.parquet.uniform import UniformTable
from sparkfeat.io.paths import Location, spark_url
from sparkfeat.spark.io.parquet import read_on_executors


def read_delta(spark: SparkSession, root: Location, needed: list[str], options: Mapping[str, Any]) -> DataFrame:
    """`needed` are the columns that the features read."""
    df = _read_by_spark(spark, root, options)
    if df is not None:
        return df
    root, others = with_chosen_version(root, options)
    if others:
        raise SparkfeatError(
            f"The option {min(others)!r} is for Spark's reader of Delta, which this Spark lacks. "
            "Add its package, or leave the option out."
        )
    return read_on_executors(spark, UniformTable(DeltaTable(require_delta(root), None, needed), (), needed))


def _read_by_spark(spark: SparkSession, root: Location, options: Mapping[str, Any]) -> DataFrame | None:
    """None if this Spark has no reader of Delta. It takes `@v3` and its own options as they are."""
    ours = {name: value for name, value in options.items() if name in ("version", "timestamp")}
    options = {name: value for name, value in options.items() if name not in ours}
    if ours:  # Spark would take a time with no zone for one in its session's zone.
        choice = require_delta(with_chosen_version(root, ours)[0])
        options["versionAsOf"] = read_contents(choice).snapshot.version if choice.time else choice.version
    try:
        df = spark.read.format("delta").options(**options).load(spark_url(root))
        df.schema  # noqa: B018  Connect fails only here.
    except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
        if "DATA_SOURCE_NOT_FOUND" not in str(error):
            raise
        return None
    return df
