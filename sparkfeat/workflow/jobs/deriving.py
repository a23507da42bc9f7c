"""Reads a table of a configuration on Spark: its rows of one period, with the columns that its stages add."""

import datetime
import uuid
from collections.abc import Sequence
from dataclasses import asdict

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkfeat.columns.arrays import name_list
from sparkfeat.columns.fields import holds
from sparkfeat.columns.times import HAS_OFFSET
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.rolling import FUNCTIONS, NEED_NUMBERS
from sparkfeat.features.base import input_columns
from sparkfeat.features.needs import list_columns
from sparkfeat.fitting.inputs import Features, declared
from sparkfeat.spark import History, RollingAggregator
from sparkfeat.spark.execution.event_columns import Columns
from sparkfeat.spark.io.inputs import read_table
from sparkfeat.spark.schema import column_types, fields_of, numbered, quoted
from sparkfeat.workflow.config_schema import HistoryStage, RollingStage, Stage
from sparkfeat.workflow.config_time import as_moment
from sparkfeat.workflow.tables import Period, Table

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def read_derived(spark: SparkSession, table: Table, features: Features) -> DataFrame:
    stages = list(map(_built, table.stages))
    added = [name for stage in stages for name in stage.getOutputCols()]
    inputs = input_columns(feature for feature in declared(features) if feature.is_input)
    stored = [name for name in inputs if not any(name == other or holds(other, name) for other in added)]
    types = {stage.timeCol: _time_type(stage) for stage in table.stages}
    if period := table.period:
        types[period.column] = "time" if isinstance(period.start or period.stop, str) else "number"
    required = [*stored, *types, *(name for stage in stages for name in stage.row_columns)]

    rows = read_table(spark, table.name, features, table.options, required, types)
    if period:
        rows = _within(rows, period)
    return _with_stages(spark, rows, table, features) if stages else rows


def _with_stages(spark: SparkSession, rows: DataFrame, table: Table, features: Features) -> DataFrame:
    assert table.events is not None
    stages = list(map(_built, table.stages))
    required = [name for stage in stages for name in stage.event_columns]
    types = _event_types(table.stages, features)
    # The fit stored how it read the rows. That need not suit the events, which are read as the fit read them.
    events = read_table(spark, table.events.name, declared(features), table.events.options, required, types)
    for stage in stages:
        time, known_at = (f"time_{uuid.uuid4().hex}" for _ in range(2))
        own_rows, own_events = rows, events
        if "string" in {column_types(df, [stage.getTimeCol()])[stage.getTimeCol()] for df in (rows, events)}:
            own_rows, own_events = (df.withColumn(time, _as_time(df, stage.getTimeCol())) for df in (rows, events))
            stage.setTimeCol(time)
        if stage.getKnownAtCol() and "string" in column_types(events, [stage.getKnownAtCol()]).values():
            own_events = own_events.withColumn(known_at, _as_time(events, stage.getKnownAtCol()))
            stage.setKnownAtCol(known_at)
        rows = stage.lookup(own_rows, own_events).drop(time)
    return rows


def _built(stage: Stage) -> History | RollingAggregator:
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
            FUNCTIONS[name] in NEED_NUMBERS for name in name_list(stage.functions)
        ):
            types |= dict.fromkeys(name_list(stage.inputCols), "number")
    return types


def _within(df: DataFrame, period: Period) -> DataFrame:
    """The rows of the period. A row with no time would be in none, so it fails the job."""
    alias = f"time_{uuid.uuid4().hex}"
    timed = df.withColumn(alias, _as_time(df, period.column))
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


def _as_time(df: DataFrame, name: str) -> Column:
    """The column, as timestamps if it is ISO 8601 text. Text with no zone is UTC, whatever the session's zone is."""
    path, _ = fields_of(df).get(name, ((name,), None))
    values = quoted(*path)
    if column_types(df, [name])[name] != "string":
        return values
    ending = F.when(values.rlike(HAS_OFFSET), "").when(F.length(values) <= 10, "T00:00:00Z").otherwise("Z")
    with_seconds = F.regexp_replace(F.concat(values, ending), r"([T ]\d\d:\d\d)(?=[Z+-])", "$1:00")
    times = F.try_to_timestamp(with_seconds)
    message = F.concat(F.lit(f"Column {name!r} holds '"), values, F.lit("', which is no ISO 8601 time. Mend it."))
    return F.when(values.isNotNull() & times.isNull(), F.raise_error(message)).otherwise(times)
