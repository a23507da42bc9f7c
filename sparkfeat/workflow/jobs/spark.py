"""The job steps' work on Spark."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import NullType

from sparkfeat.columns.arrays import holds
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.plan import Engine
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.files import Features, ParquetSource
from sparkfeat.spark.dataset import write_encoded
from sparkfeat.spark.engine import DataFrameEngine, ParquetEngine
from sparkfeat.spark.read import read_table
from sparkfeat.spark.schema import exact_json, is_connect, numbered, quoted
from sparkfeat.spark.tasks import collect_reports, numbered_tasks, numbers_in
from sparkfeat.storage.digests import file_digest, json_digest
from sparkfeat.storage.files import size_of
from sparkfeat.storage.paths import Location, spark_pattern, spark_url
from sparkfeat.workflow.config_schema import Retrieval
from sparkfeat.workflow.jobs.backend import Backend, Model, probability_column
from sparkfeat.workflow.jobs.network import sent_along
from sparkfeat.workflow.jobs.spark_rows import count_known, cut, read_derived, read_uncut
from sparkfeat.workflow.tables import Table

_DRIVER_BYTES = 1 << 30
# Without it, a cached table keeps all the partitions of its shuffle, however small. Each would become a file.
_MERGES_PARTITIONS = "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning"


class SparkBackend(Backend):
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._joined: tuple[Table, DataFrame] | None = None

    def close(self) -> None:
        """The session may go on."""
        if self._joined and not is_connect(self._spark):
            self._joined[1].unpersist()
        self._joined = None

    def _rows(self, table: Table, features: Features) -> DataFrame:
        """Joined rows are cached, so that one join serves a fit's passes, or all the splits of a split by time."""
        if not table.looked_up:
            return read_derived(self._spark, table, features)
        if self._joined is None or self._joined[0] != table.uncut:
            self.close()
            self._joined = table.uncut, _cached(read_uncut(self._spark, table, features))
        count_known(self._joined[1], table)
        return cut(self._joined[1], table)

    def engine(self, table: Table, features: Features, columns: Sequence[str]) -> Engine:
        if table.plain_format not in ("parquet", "delta"):
            return DataFrameEngine(self._rows(table, features))
        stored = open_parquet_or_delta(table.path, columns)
        return ParquetEngine(self._spark, ParquetSource(stored, features, keeps_text=True))

    def rows(self, table: Table, fitted: FittedFeatures, columns: Sequence[str]) -> DataFrame:
        return read_derived(self._spark, table, fitted)

    def write_dataset(
        self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool, origin: str, keep: Sequence[str]
    ) -> None:
        data = table.path if table.plain_format else self._rows(table, fitted)
        write_encoded(
            fitted, data, target, keep=keep, overwrite=True, origin=origin, shuffle=shuffle, snapshot=table.snapshot
        )

    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        from sparkfeat.workflow.scorer import Scorer

        scorer = Scorer(model.run, probabilityCol=probability_column(model.fitted), network=model.network)
        with sent_along(model.network):
            return self._write(scorer.transform(read_derived(self._spark, table, model.fitted)), folder)

    def write_recommendations(self, table: Table, model: Model, retrieval: Retrieval, folder: Location) -> int:
        from sparkfeat.torch.retriever import read_retriever
        from sparkfeat.workflow.recommender import Recommender

        retriever, _ = read_retriever(model.run, is_shared=True)
        queries = read_derived(self._spark, table, retriever._queries._inputs)
        return self._write(Recommender(model.run, retrieval.k, retrieval.exclude).transform(queries), folder)

    def _write(self, scored: DataFrame, folder: Location) -> int:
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
        return _unordered_digest(read_table(self._spark, table.name, fitted.features, table.options, required=()))

    def digest(self, table: Table, features: Features, columns: Sequence[str] | None) -> str:
        df = self._rows(table, features)
        if columns is None:
            return _unordered_digest(df)
        wanted = [name.lower() for name in columns]
        read = [own for own in df.columns if any(own.lower() == name or holds(own.lower(), name) for name in wanted)]
        return _unordered_digest(df.select(*map(quoted, sorted(read))))

    def file_digests(self, files: Sequence[Location]) -> list[str]:
        """On the executors, if there is much to read."""
        size = sum(map(size_of, files))
        if size < _DRIVER_BYTES:
            return super().file_digests(files)
        tasks = numbered_tasks(self._spark, len(files), size)
        return collect_reports(tasks, lambda batches: (file_digest(files[number]) for number in numbers_in(batches)))


def _unordered_digest(df: DataFrame) -> str:
    """The sum of a hash of each row. It hashes JSON, since Spark's hash of plain values skips a null and a map."""
    hashes = F.xxhash64(exact_json(F.struct("*"))).cast("decimal(38,0)")
    count, total = numbered(df).select(hashes.alias("hash")).agg(F.count("hash"), F.sum("hash")).collect()[0]
    return json_digest([df.schema.simpleString(), count, str(total)])


def _cached(df: DataFrame) -> DataFrame:
    """Serverless Spark allows neither the setting nor a cache. So on Connect, the rows are joined for each pass."""
    if is_connect(df):
        return df
    settings = df.sparkSession.conf
    before = settings.get(_MERGES_PARTITIONS)
    settings.set(_MERGES_PARTITIONS, "true")
    try:
        return df.persist()
    finally:
        settings.set(_MERGES_PARTITIONS, str(before))
