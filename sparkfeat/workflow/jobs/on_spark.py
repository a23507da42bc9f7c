"""The job steps' work, on Spark."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import NullType

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.inputs import Features, text_partitions
from sparkfeat.io.delta.table import open_parquet_or_delta
from sparkfeat.io.digests import file_digest, json_digest
from sparkfeat.io.files import size_of
from sparkfeat.io.paths import Location, spark_pattern, spark_url
from sparkfeat.spark.execution.engine import DataFrameEngine, ParquetEngine
from sparkfeat.spark.execution.tasks import collect_reports, numbered_tasks, numbers_in
from sparkfeat.spark.io.dataset import write_encoded
from sparkfeat.spark.io.inputs import read_table
from sparkfeat.spark.schema import numbered, quoted
from sparkfeat.workflow.jobs.backend import Backend
from sparkfeat.workflow.jobs.deriving import read_derived
from sparkfeat.workflow.jobs.origins import origin_of
from sparkfeat.workflow.jobs.predictions import Model, probability_column
from sparkfeat.workflow.tables import Table

_DRIVER_BYTES = 1 << 30
# By default, JSON has a time in the session's zone, and without its microseconds.
_EXACT_TIMES = {
    "timeZone": "UTC",
    "timestampFormat": "yyyy-MM-dd HH:mm:ss.SSSSSS",
    "timestampNTZFormat": "yyyy-MM-dd HH:mm:ss.SSSSSS",
}


class SparkBackend(Backend):
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    def engine(self, table: Table, features: Features, columns: Sequence[str]) -> Engine:
        if table.plain_format not in ("parquet", "delta"):
            return DataFrameEngine(self._read(table, features))
        stored = open_parquet_or_delta(table.path, columns)
        return ParquetEngine(self._spark, stored, text_partitions(table.path, stored.partitioned_files, features))

    def write_dataset(self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool) -> None:
        origin = origin_of(table, fitted, self)
        data = table.path if table.plain_format else self._read(table, fitted)
        write_encoded(
            fitted, data, target, keep=(), overwrite=True, origin=origin, shuffle=shuffle, snapshot=table.snapshot
        )

    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        from sparkfeat.workflow.scorer import Scorer

        scorer = Scorer(model.run, probabilityCol=probability_column(model.fitted), network=model.network)
        scored = scorer.transform(self._read(table, model.fitted))
        untyped = [field.name for field in scored.schema if field.dataType == NullType()]
        if untyped:  # Spark cannot write such a column.
            scored = scored.withColumns({name: quoted(name).cast("string") for name in untyped})
        scored.write.parquet(spark_url(folder))
        if not folder.exists():
            raise SparkfeatError(
                f"Spark wrote to {folder}, but Python finds nothing there. Give a place that both reach."
            )
        return self._spark.read.parquet(spark_pattern(folder)).count()

    def rows_digest(self, table: Table, fitted: FittedFeatures) -> str:
        """The sum of a hash of each row. It hashes JSON, since Spark's hash of plain values skips a null and a map."""
        df = read_table(self._spark, table.name, fitted.features, table.options, required=())
        hashes = F.xxhash64(F.to_json(F.struct("*"), _EXACT_TIMES)).cast("decimal(38,0)")
        count, total = numbered(df).select(hashes.alias("hash")).agg(F.count("hash"), F.sum("hash")).collect()[0]
        return json_digest([df.schema.simpleString(), count, str(total)])

    def _read(self, table: Table, features: Features) -> DataFrame:
        return read_derived(self._spark, table, features)

    def file_digests(self, files: Sequence[Location]) -> list[str]:
        """On the executors, if there is much to read."""
        size = sum(map(size_of, files))
        if size < _DRIVER_BYTES:
            return super().file_digests(files)
        tasks = numbered_tasks(self._spark, len(files), size)
        return collect_reports(tasks, lambda batches: (file_digest(files[number]) for number in numbers_in(batches)))
