"""The job steps' work on Spark, and the tables that only Spark can give: those with stages or a split by time.

`read_derived` reads such a table. It keeps the rows of one period, and then lets each stage add its columns from the
events.
"""

import datetime
import uuid
from collections.abc import Sequence

from msgspec.structs import asdict
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import NullType

from sparkfeat.columns.arrays import holds, name_list
from sparkfeat.columns.times import HAS_OFFSET
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.entries import NEED_NUMBERS, ROLLING_FUNCTIONS
from sparkfeat.features.base import input_columns
from sparkfeat.features.specs import list_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.plan import Engine
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.files import Features, ParquetSource, declared
from sparkfeat.spark import History, RollingAggregator
from sparkfeat.spark.dataset import write_encoded
from sparkfeat.spark.engine import DataFrameEngine, ParquetEngine
from sparkfeat.spark.event_columns import Columns
from sparkfeat.spark.read import read_table
from sparkfeat.spark.schema import column_types, fields_of, numbered, quoted
from sparkfeat.spark.tasks import collect_reports, numbered_tasks, numbers_in
from sparkfeat.storage.digests import file_digest, json_digest
from sparkfeat.storage.files import size_of
from sparkfeat.storage.paths import Location, spark_pattern, spark_url
from sparkfeat.workflow.config import as_moment
from sparkfeat.workflow.config_schema import HistoryStage, RollingStage, Stage
from sparkfeat.workflow.jobs.backend import Backend, Model, probability_column
from sparkfeat.workflow.tables import Period, Table

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MIDNIGHT, _END_OF_DAY = "T00:00:00Z", "T23:59:59.999999Z"
_IN_UTC = r"(Z|[+-]00(:?00)?)$"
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
            return DataFrameEngine(read_derived(self._spark, table, features))
        stored = open_parquet_or_delta(table.path, columns)
        return ParquetEngine(self._spark, ParquetSource(stored, features, keeps_text=True))

    def write_dataset(self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool, origin: str) -> None:
        data = table.path if table.plain_format else read_derived(self._spark, table, fitted)
        write_encoded(
            fitted, data, target, keep=(), overwrite=True, origin=origin, shuffle=shuffle, snapshot=table.snapshot
        )

    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        from sparkfeat.workflow.scorer import Scorer

        scorer = Scorer(model.run, probabilityCol=probability_column(model.fitted), network=model.network)
        scored = scorer.transform(read_derived(self._spark, table, model.fitted))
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

    def file_digests(self, files: Sequence[Location]) -> list[str]:
        """On the executors, if there is much to read."""
        size = sum(map(size_of, files))
        if size < _DRIVER_BYTES:
            return super().file_digests(files)
        tasks = numbered_tasks(self._spark, len(files), size)
        return collect_reports(tasks, lambda batches: (file_digest(files[number]) for number in numbers_in(batches)))


def read_derived(spark: SparkSession, table: Table, features: Features) -> DataFrame:
    """The table's rows of its period, with the columns that its stages add."""
    stages = list(map(_spark_stage, table.stages))
    added = [name for stage in stages for name in stage._plan.columns]
    inputs = input_columns(feature for feature in declared(features) if feature._is_input)
    stored = [name for name in inputs if not any(name == other or holds(other, name) for other in added)]
    types = {stage.timeCol: _time_type(stage) for stage in table.stages}
    if period := table.period:
        types[period.column] = "time" if isinstance(period.start or period.stop, str) else "number"
    required = [*stored, *types, *(name for stage in stages for name in stage._plan.row_needs())]

    rows = read_table(spark, table.name, features, table.options, required, types)
    if period:
        rows = _within(rows, period)
    return _with_stages(spark, rows, table, features) if stages else rows


def _with_stages(spark: SparkSession, rows: DataFrame, table: Table, features: Features) -> DataFrame:
    assert table.events is not None
    stages = list(map(_spark_stage, table.stages))
    required = [name for stage in stages for name in stage._plan.table_needs(*stage._plan.tables)]
    types = _event_types(table.stages, features)
    # The fit stored how it read the rows. That need not suit the events, which are read as the fit read them.
    events = read_table(spark, table.events.name, declared(features), table.events.options, required, types)
    derived = rows
    checked = set()
    for stage in stages:
        time, known_at = stage.getTimeCol(), stage.getKnownAtCol() or stage.getTimeCol()
        if "string" in [_type(rows, time), _type(events, time), _type(events, known_at)]:
            derived = _lookup_by_text(stage, derived, events, _has_only_dates(rows, time))
            continue
        derived = stage._join(derived, events).result()
        timing = (time, known_at, stage.getTimeUnit())
        if timing not in checked:
            stage._join(rows, events).check_values()  # On the derived rows, it would run the earlier stages again.
            checked.add(timing)
    return derived


def _lookup_by_text(
    stage: History | RollingAggregator, rows: DataFrame, events: DataFrame, rows_have_dates: bool
) -> DataFrame:
    """The stage's `lookup`, where some of the times are text. Those and any dates become timestamps.

    An event with a date is known only at the end of that day, unless the rows have nothing but dates too.
    """
    time, known_at = stage.getTimeCol(), stage.getKnownAtCol() or stage.getTimeCol()
    known = _as_time(events, known_at, _MIDNIGHT if rows_have_dates else _END_OF_DAY)
    if not rows_have_dates and _has_offsets(rows, time) and _has_some_date(events, known_at):
        raise SparkfeatError(
            f"Column {known_at!r} of the events holds dates, but column {time!r} of the rows has offsets from UTC, so "
            "it is unknown when each day ends. Take the offsets off with sql, or give the events times."
        )
    new_time, new_known_at = (f"time_{uuid.uuid4().hex}" for _ in range(2))
    rows = rows.withColumn(new_time, _as_time(rows, time, _MIDNIGHT))
    events = events.withColumns({new_time: _as_time(events, time, _MIDNIGHT), new_known_at: known})
    return stage.setTimeCol(new_time).setKnownAtCol(new_known_at).lookup(rows, events).drop(new_time)


def _has_only_dates(df: DataFrame, name: str) -> bool:
    if _type(df, name) == "string":
        return df.where(~_is_date(_values(df, name))).isEmpty()
    return _type(df, name) == "date"


def _has_some_date(df: DataFrame, name: str) -> bool:
    if _type(df, name) == "string":
        return not df.where(_is_date(_values(df, name))).isEmpty()
    return _type(df, name) == "date"


def _has_offsets(df: DataFrame, name: str) -> bool:
    values = _values(df, name)
    return _type(df, name) == "string" and not df.where(values.rlike(HAS_OFFSET) & ~values.rlike(_IN_UTC)).isEmpty()


def _spark_stage(stage: Stage) -> History | RollingAggregator:
    arguments = {name: value for name, value in asdict(stage).items() if name != "kind"}
    return History(**arguments) if isinstance(stage, HistoryStage) else RollingAggregator(**arguments)


def _time_type(stage: Stage) -> str:
    return "number" if stage.timeUnit else "time"


def _event_types(stages: Sequence[Stage], features: Features) -> dict[str, str]:
    """For the columns of events in CSV that must not stay text."""
    _, lists_of_numbers, _ = list_columns(declared(features))
    types: dict[str, str] = {}
    for stage in stages:
        types |= dict.fromkeys(filter(None, [stage.timeCol, stage.knownAtCol]), _time_type(stage))
        if isinstance(stage, HistoryStage) and stage.outputCol in lists_of_numbers:
            types[stage.inputCol] = "number"
        if isinstance(stage, RollingStage) and any(
            ROLLING_FUNCTIONS[name] in NEED_NUMBERS for name in name_list(stage.functions)
        ):
            types |= dict.fromkeys(name_list(stage.inputCols), "number")
    return types


def _within(df: DataFrame, period: Period) -> DataFrame:
    """The rows of the period. A row with no time would be in none, so it fails the job."""
    alias = f"time_{uuid.uuid4().hex}"
    timed = df.withColumn(alias, _as_time(df, period.column, _MIDNIGHT))
    columns = Columns(timed, [alias])
    has_times = isinstance(period.start or period.stop, str)
    if family(columns.types[alias]) != ("time" if has_times else "number"):
        raise SparkfeatError(
            f"split has {'times' if has_times else 'numbers'} as its bounds, but column {period.column!r} holds "
            f"{columns.types[alias]}. Give bounds like the column's values."
        )
    time = columns.microseconds(alias, None) if has_times else columns.value(alias)
    message = f"Column {period.column!r} has a null, so its row is in no split. Fill it, or filter it out with sql."
    time = F.when(time.isNull(), F.raise_error(message)).otherwise(time)
    conditions = F.lit(True)
    if period.start is not None:
        conditions &= time >= _bound(period.start)
    if period.stop is not None:
        conditions &= time < _bound(period.stop)
    return numbered(timed).where(conditions).toDF(*timed.columns).drop(alias)


def _bound(bound: str | float) -> float:
    return (as_moment(bound) - _EPOCH) // datetime.timedelta(microseconds=1) if isinstance(bound, str) else bound


def _type(df: DataFrame, name: str) -> str:
    return column_types(df, [name])[name]


def _values(df: DataFrame, name: str) -> Column:
    path, _ = fields_of(df).get(name, ((name,), None))
    return quoted(*path)


def _is_date(text: Column) -> Column:
    return F.length(text) <= len("2024-07-01")


def _as_time(df: DataFrame, name: str, time_of_day: str) -> Column:
    """The column, as timestamps if it holds ISO 8601 text or dates. A date is given `time_of_day`.

    A time with no zone is UTC, whatever the session's zone is.
    """
    values = _values(df, name)
    if _type(df, name) not in ("string", "date"):
        return values
    values = values.cast("string")
    ending = F.when(values.rlike(HAS_OFFSET), "").when(_is_date(values), time_of_day).otherwise("Z")
    with_seconds = F.regexp_replace(F.concat(values, ending), r"([T ]\d\d:\d\d)(?=[Z+-])", "$1:00")
    times = F.try_to_timestamp(with_seconds)
    message = F.concat(F.lit(f"Column {name!r} holds '"), values, F.lit("', which is no ISO 8601 time. Mend it."))
    return F.when(values.isNotNull() & times.isNull(), F.raise_error(message)).otherwise(times)
