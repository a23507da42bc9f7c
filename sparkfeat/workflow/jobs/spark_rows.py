"""A table with event features, stages or a split by time, on Spark."""

import operator
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from msgspec.structs import asdict
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkfeat.columns.arrays import name_list
from sparkfeat.columns.times import HAS_OFFSET
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.entries import NEED_NUMBERS, ROLLING_FUNCTIONS
from sparkfeat.features.base import input_columns
from sparkfeat.features.specs import list_columns
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.sources.files import Features, declared
from sparkfeat.sources.open import find_format, format_name
from sparkfeat.spark import History, RollingAggregator
from sparkfeat.spark.event_columns import Columns
from sparkfeat.spark.event_joiner import open_events
from sparkfeat.spark.event_passes import SparkJoin
from sparkfeat.spark.read import read_table
from sparkfeat.spark.schema import column_types, fields_of, numbered, quoted, reading_of, with_reading
from sparkfeat.spark.tasks import collect
from sparkfeat.storage.listing import TableFormatError
from sparkfeat.workflow.config_schema import HistoryStage, RollingStage, Stage
from sparkfeat.workflow.jobs.periods import DATE_LENGTH, no_time, null_time, position, report_left_out, require_kind
from sparkfeat.workflow.tables import Join, Period, Table, parsed_types, without_added

_MIDNIGHT, _END_OF_DAY = "T00:00:00Z", "T23:59:59.999999Z"
_IN_UTC = r"(Z|[+-]00(:?00)?)$"


def read_derived(spark: SparkSession, table: Table, features: Features) -> DataFrame:
    """The rows of the table's period whose label is known in time, with the columns that its events add."""
    rows = _read_stored(spark, table, features)
    if not table.looked_up:
        return cut(rows, table)
    # Rows of other periods need no join. The labels can be looked at only after it.
    return cut(_joined(spark, cut(rows, replace(table, join=None)), table, features), table.uncut)


def read_uncut(spark: SparkSession, table: Table, features: Features) -> DataFrame:
    """All the rows, with the columns that the events add."""
    return _joined(spark, _read_stored(spark, table, features), table, features)


def cut(df: DataFrame, table: Table) -> DataFrame:
    """Keeps the rows of the table's period whose label is known in time."""
    if not (table.period or (table.join and table.join.labels)):
        return df
    marked, in_period, is_known = _marked(df, table)
    return marked.where(in_period & is_known).select(numbered(df).columns).toDF(*df.columns)


def count_known(df: DataFrame, table: Table) -> None:
    """Logs how many rows of the period `cut` leaves out. It takes a pass, so `df` should be cached."""
    if table.limits or (table.join and table.join.labels):
        marked, in_period, is_known = _marked(df, table)
        report_left_out(table, *collect(marked.where(in_period).agg(F.count("*"), F.count_if(is_known)))[0])


def _marked(df: DataFrame, table: Table) -> tuple[DataFrame, Column, Column]:
    """`numbered(df)` with further columns, whether a row is in the period, and whether its label is known in time."""
    marked, in_period, known = df, F.lit(True), [F.lit(True)]
    if period := table.period:
        marked, time = _with_position(marked, period, period.column, _MIDNIGHT)
        time = F.when(time.isNull(), F.raise_error(null_time(period.column))).otherwise(time)
        if period.start is not None:
            in_period &= time >= position(period.start)
        if period.stop is not None:
            in_period &= time < position(period.stop)
        for limit in table.limits:
            marked, time = _with_position(marked, period, limit.column, _END_OF_DAY if limit.is_known_at else _MIDNIGHT)
            known.append(time.isNotNull() if limit.before is None else time < position(limit.before))
    for outcome in table.join.labels if table.join else ():
        known.append(Columns(df, [outcome.name]).value(outcome.name).isNotNull())
    return numbered(marked), in_period, reduce(operator.and_, known)


def _with_position(df: DataFrame, period: Period, name: str, time_of_day: str) -> tuple[DataFrame, Column]:
    """Adds a column, and returns an expression over `numbered` of the result to compare with the period's bounds."""
    if _type(df, name) == "null":
        return df, F.lit(None).cast("long")
    require_kind(period, name, _type(df, name))
    alias = f"time_{uuid.uuid4().hex}"
    timed = df.withColumn(alias, _as_time(df, name, time_of_day))
    columns = Columns(timed, [alias])
    return timed, columns.microseconds(alias, None) if period.kind == "time" else columns.value(alias)


def _read_stored(spark: SparkSession, table: Table, features: Features) -> DataFrame:
    plans = [table.join.plan] if table.join else [_spark_stage(stage)._plan for stage in table.stages]
    inputs = input_columns(feature for feature in declared(features) if feature._is_input)
    stored = without_added(inputs, [name for plan in plans for name in plan.columns])
    types = {stage.timeCol: _time_type(stage) for stage in table.stages}
    types |= parsed_types(table.needs)
    required = [*stored, *types, *(name for plan in plans for name in plan.row_needs())]
    rows = read_table(spark, table.name, features, table.options, required, types)
    keys = [name for name, need in table.needs.items() if need == "key" and not reading_of(rows, [name])]
    if keys and (format_ := _text_format(table)):  # The join learns from this note that their file had no types.
        rows = with_reading(rows, keys, StoredReading(format_, {}, {}))
    return rows


def _joined(spark: SparkSession, rows: DataFrame, table: Table, features: Features) -> DataFrame:
    if table.join:
        return with_events(spark, rows, table.join, features)
    return _with_stages(spark, rows, table, features)


def with_events(spark: SparkSession, rows: DataFrame, join: Join, features: Features) -> DataFrame:
    plan = join.plan
    tables = {}
    for table in plan.tables:
        data = join.tables[table.name]
        options = data.with_types(join.text_types(table, declared(features))) if _text_format(data) else data.options
        tables[table] = open_events(spark, data.name, table, plan.table_needs(table), options)
    spark_join = SparkJoin(plan, rows, tables)
    spark_join.check_values()
    joined = spark_join.result()

    labels = {name: (quoted(name) > 0).cast("long") for name in join.binary}
    for name, count in join.counts_of_sums.items():
        labels[name] = F.when(quoted(count.name).isNotNull(), F.coalesce(quoted(name), F.lit(0.0)))
    return joined.withColumns(labels).drop(*(one.name for one in join.counts_of_sums.values())) if labels else joined


def _text_format(table: Table) -> str | None:
    """It is "csv" or "json" for such files with no query, which may make its columns itself."""
    if "sql" in table.options or not table.has_files:
        return None
    try:
        format_ = format_name(table.options.get("format")) or find_format(table.path)
    except TableFormatError:  # Spark may have a reader for it.
        return None
    return format_ if format_ in ("csv", "json") else None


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

    In a job, text with no zone is UTC and a column may mix forms, while the stage itself refuses both.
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


def _type(df: DataFrame, name: str) -> str:
    return column_types(df, [name])[name]


def _values(df: DataFrame, name: str) -> Column:
    path, _ = fields_of(df).get(name, ((name,), None))
    return quoted(*path)


def _is_date(text: Column) -> Column:
    return F.length(text) <= DATE_LENGTH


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
    start, _, end = no_time(name, "\0").rpartition("\0")
    message = F.concat(F.lit(start), values, F.lit(end))
    return F.when(values.isNotNull() & times.isNull(), F.raise_error(message)).otherwise(times)
