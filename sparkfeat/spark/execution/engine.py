"""Runs a `Survey` on Spark: one pass over the input and three jobs, however many columns there are."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, check_features, classes_of, input_columns
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitting import exchange
from sparkfeat.fitting.fit import fit_features
from sparkfeat.fitting.survey import Engine, Survey
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.io.paths import Location
from sparkfeat.spark.execution.packing import Reader, packed
from sparkfeat.spark.execution.shipping import Shipment
from sparkfeat.spark.execution.tasks import collect, numbered_tasks, numbers_in
from sparkfeat.spark.io.marks import reading_of
from sparkfeat.spark.schema import column_types, warn_of_spark_only_text

_PACKETS = "share int, packet binary"
_READ_BYTES = 96 << 20


def fit_dataframe(df: DataFrame, features: Sequence[Feature]) -> FittedFeatures:
    check_features(features)
    columns = input_columns(features)
    fitted = fit_features(features, *engine_for(df, columns))
    fitted.reading = reading_of(df, columns)
    return fitted


def engine_for(df: DataFrame, columns: Sequence[str]) -> tuple[dict[str, str], Engine]:
    """The types of the columns, and what runs a survey over them."""
    types = column_types(df, columns)
    if df.isStreaming:
        raise SparkfeatError("A streaming DataFrame has no end to measure up to. Give a table, or one of its batches.")
    warn_of_spark_only_text(df, columns)
    return types, lambda survey: _run(*packed(df, survey.columns), survey)


def parquet_engine(
    spark: SparkSession, root: Location, columns: Sequence[str], text_partitions: Sequence[str] = ()
) -> tuple[dict[str, str], Engine]:
    """As `engine_for`, but Spark only hands out row groups, and pyarrow reads them on the executors."""
    table = ParquetTable(root, columns)
    table.require(columns)
    types = table.spark_types(columns, text_partitions)

    def run(survey: Survey) -> Iterator[pa.Table]:
        wanted = {name: types[name] for name in survey.columns}

        def read(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return (batch for group in numbers_in(numbers) for batch in table.scan(group, wanted, _READ_BYTES))

        size = sum(sum(group.sizes.values()) for group in table.groups)
        return _run(numbered_tasks(spark, len(table.groups), size), read, survey)

    return types, run


def _run(df: DataFrame, read: Reader, survey: Survey) -> Iterator[pa.Table]:
    kinds = classes_of(survey.features)
    light, whole = Shipment(survey.light(), df, kinds), Shipment(survey, df, kinds)
    spread = df.mapInArrow(lambda batches: exchange.spread(light.open(), read(batches)), _PACKETS)
    shares = spread.repartition("share").sortWithinPartitions("share")
    gathered = shares.mapInArrow(lambda packets: exchange.gather(whole.open(), packets), _PACKETS)
    # The last step is a task too, so that the cut and the size limit both come before the driver.
    finished = gathered.repartition(1).mapInArrow(lambda packets: exchange.finish(light.open(), packets), _PACKETS)
    for row in collect(finished):
        yield exchange.unpack(row.packet)
