"""Brings rows together with the events of their keys, as one sorted stream that Python walks through.

Spark shuffles by key and sorts by key and time, with no join, so the work does not grow with the size of a window.
`sparkfeat.events.stream` does the rest in each partition. `Columns` gives the keys, times and values as expressions.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.keys import require_key_type
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import DATE_SECONDS, SECOND, Magnitudes, require_unit
from sparkfeat.events.stream import Kernel, Stream, annotate
from sparkfeat.spark.schema import column_types, numbered, numbered_paths, quoted
from sparkfeat.spark.tasks import collect
from sparkfeat.spark.transform import require_new_columns


@dataclass(frozen=True)
class Timing:
    """Which events a row sees."""

    keys: Sequence[str]
    time: str
    known_at: str | None
    delay: int
    unit: str | None  # Of times that are numbers.


class Columns:
    """The columns and fields of a DataFrame by their names, as expressions over `numbered(df)`."""

    def __init__(self, df: DataFrame, names: Sequence[str]) -> None:
        self.df = df
        self.types = column_types(df, names)
        self._paths = numbered_paths(df)
        if df.isStreaming:
            raise SparkfeatError("A streaming DataFrame cannot be sorted by time. Give a table, or one of its batches.")

    def spark_type(self, name: str) -> T.DataType:
        """Text loses its collation, so that Spark and Python agree on which values are equal."""
        return T.StringType() if self.types[name] == "string" else self._paths[name][1]

    def value(self, name: str) -> Column:
        """NaN becomes null."""
        column = quoted(*self._paths[name][0])
        if stem(self.types[name]) == "float":
            return F.when(~F.isnan(column), column)
        return column if self.spark_type(name) == self._paths[name][1] else column.cast(self.spark_type(name))

    def position(self, name: str) -> int | None:
        """The position of a column whose `value` is the column as it stands, so that Python needs no copy of it."""
        path, type_ = self._paths[name]
        is_as_it_stands = len(path) == 1 and stem(self.types[name]) != "float" and self.spark_type(name) == type_
        return self.df.columns.index(name) if is_as_it_stands else None

    def clock(self, name: str, unit: str | None) -> str:
        """What kind of time a column holds. Only times of one kind can be compared."""
        type_ = self.types[name]
        if family(type_) == "time":
            return "times with a zone" if type_ == "timestamp" else "times with no zone"
        if unit is not None and family(type_) == "number" and type_ != "float32":
            return "numbers"
        way_out = "For integers or doubles that count from 1970, give timeUnit, such as 's'."
        raise SparkfeatError(
            f"Column {name!r} must hold timestamps or dates, but holds {type_}. "
            + (way_out if family(type_) == "number" else "Convert it first, for example with to_timestamp.")
        )

    def microseconds(self, name: str, unit: str | None) -> Column:
        """From 1970. The session's time zone plays no part."""
        column, type_ = self.value(name), self.types[name]
        if type_ == "timestamp":
            return F.unix_micros(column)
        if family(type_) == "time":
            midnight = F.unix_date(column.cast("date")).cast("long") * (DAY * SECOND)
            if type_ == "date":
                return midnight
            minutes = (F.hour(column) * 60 + F.minute(column)).cast("long")
            return midnight + minutes * (60 * SECOND) + (F.date_part(F.lit("SECOND"), column) * SECOND).cast("long")
        assert unit is not None, "`clock` refuses numbers with no unit."
        return _epoch_microseconds(column, stem(type_) == "int", unit)

    def magnitudes(self, name: str, label: str) -> Magnitudes:
        """Measures a column of times that are numbers, in one Spark job. An error calls the column `label`."""
        number = self.value(name).cast("double")
        first, last = map(float, DATE_SECONDS)
        figures = [
            F.count_if(number > 0).alias("positive"),
            F.count_if(number <= 0).alias("zeros"),
            F.max(F.abs(number)).alias("largest"),
        ]
        for unit, per_second in PER_SECOND.items():
            date = F.when(number.between(first * per_second, last * per_second), number)
            figures += [F.count(date).alias(f"count_{unit}"), F.min(date).alias(f"example_{unit}")]
        [found] = collect(numbered(self.df).agg(*figures))
        dates = {unit: found[f"count_{unit}"] for unit in PER_SECOND if found[f"count_{unit}"]}
        examples = {unit: found[f"example_{unit}"] for unit in dates}
        others = found.positive - sum(dates.values())
        return Magnitudes(label, dates, examples, others, found.zeros > 0, found.largest or 0.0)


def _epoch_microseconds(numbers: Column, is_whole: bool, unit: str) -> Column:
    per_second = PER_SECOND[unit]
    if is_whole and unit == "us":
        return numbers.cast("long")
    if is_whole and unit == "ns":
        return F.call_function("div", numbers - F.pmod(numbers, F.lit(1000)), F.lit(1000))
    if is_whole:
        return numbers.cast("long") * (SECOND // per_second)
    return F.round(numbers * (SECOND / per_second)).cast("long")


def with_kernel(
    rows: Columns,
    events: Columns,
    timing: Timing,
    values: Sequence[Column],
    kernel: Kernel,
    outputs: Sequence[T.StructField],
    sorts_by_value: bool = False,
) -> DataFrame:
    """Adds `outputs` to the rows. `values` are the kernel's inputs, over the events' columns. It starts no job."""
    require_new_columns(rows.df, [output.name for output in outputs])
    _require_comparable(rows, events, timing)
    passed = numbered(rows.df).schema
    if rows is events and timing.known_at is None:
        together, stream = _rows_as_events(rows, timing, values)
    else:
        together, stream = _rows_and_events(rows, events, timing, values)

    names = together.columns
    keys = [names[position] for position in stream.keys]
    ties = [names[position] for position in stream.values] if sorts_by_value else []
    ordered = together.repartition(*keys).sortWithinPartitions(*keys, names[stream.time], *ties)
    added = [T.StructField(f"added{number}", output.dataType) for number, output in enumerate(outputs)]
    schema = T.StructType([*passed, *added])

    def walk(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch(columns, names=schema.names) for columns in annotate(batches, stream, kernel))

    return ordered.mapInArrow(walk, schema).toDF(*rows.df.columns, *(output.name for output in outputs))


def _rows_as_events(table: Columns, timing: Timing, values: Sequence[Column]) -> tuple[DataFrame, Stream]:
    """An event is known at its own time, so one sorted copy of the table serves as both."""
    width = len(table.df.columns)
    extra = [table.microseconds(timing.time, timing.unit), *values]
    keys = []
    for name in timing.keys:
        position = table.position(name)
        if position is None:
            position = width + len(extra)
            extra.append(table.value(name))
        keys.append(position)
    together = numbered(table.df).select("*", *_aliased(extra))
    inputs = range(width + 1, width + 1 + len(values))
    return together, Stream(passed=width, keys=keys, time=width, values=inputs, is_row=None, lag=timing.delay)


def _rows_and_events(
    rows: Columns, events: Columns, timing: Timing, values: Sequence[Column]
) -> tuple[DataFrame, Stream]:
    """A row stands at its time, and an event at the time from which it is visible."""
    happened = events.microseconds(timing.time, timing.unit)
    known = events.microseconds(timing.known_at or timing.time, timing.unit)
    if events.types[timing.known_at or timing.time] == "date" and rows.types[timing.time] != "date":
        known += DAY * SECOND - 1  # The day's last microsecond, so that a row at midnight sees the day before.
    # An event that was known early must still not be seen by its own row, or by another of that time.
    visible = F.greatest(known + timing.delay, happened)

    of_rows = [F.lit(True), rows.microseconds(timing.time, timing.unit), *map(rows.value, timing.keys)]
    of_events = [F.lit(False), visible, *map(events.value, timing.keys), *values]
    event_side = numbered(events.df).where(known.isNotNull()).select(*_aliased(of_events))
    together = numbered(rows.df).select("*", *_aliased(of_rows)).unionByName(event_side, allowMissingColumns=True)

    width = len(rows.df.columns)
    first_value = width + len(of_rows)
    keys, inputs = range(width + 2, first_value), range(first_value, first_value + len(values))
    return together, Stream(passed=width, keys=keys, time=width + 1, values=inputs, is_row=width, lag=0)


def _aliased(columns: Sequence[Column]) -> list[Column]:
    return [column.alias(f"c{number}") for number, column in enumerate(columns)]


def _require_comparable(rows: Columns, events: Columns, timing: Timing) -> None:
    for name in timing.keys:
        types = [rows.types[name], events.types[name]]
        for type_ in types:
            require_key_type(name, type_)
        if len({stem(type_) for type_ in types} - {"null"}) > 1:
            raise SparkfeatError(
                f"Key column {name!r} holds {types[0]} in the rows, but {types[1]} in the events. Cast one."
            )
    clock = rows.clock(timing.time, timing.unit)
    for name in filter(None, [timing.time, timing.known_at]):
        if events.types[name] == "date" and rows.types[timing.time] == "timestamp":
            raise SparkfeatError(
                f"Column {name!r} holds dates, but column {timing.time!r} of the rows holds times with a zone, so it "
                f"is unknown when each day ends. Give {timing.time!r} on the clocks of the dates' own zone, as with "
                f"convert_timezone('Europe/Paris', CAST({timing.time} AS TIMESTAMP_NTZ))."
            )
        if events.clock(name, timing.unit) != clock:
            raise SparkfeatError(
                f"Column {timing.time!r} of the rows holds {clock}, but column {name!r} of the events holds "
                f"{events.clock(name, timing.unit)}. Cast one to the type of the other."
            )


def require_one_unit(rows: Columns, events: Columns, timing: Timing) -> None:
    """Refuses times that are numbers in another unit than `timing` says. For such times it runs Spark jobs."""
    names = list(dict.fromkeys([timing.time, timing.known_at or timing.time]))
    if rows is events:
        columns = [(events, name, repr(name)) for name in names]
    else:
        columns = [(events, name, f"{name!r} of the events") for name in names]
        columns.append((rows, timing.time, f"{timing.time!r} of the rows"))
    are_numbers = all(family(table.types[name]) == "number" for table, name, _ in columns)
    if are_numbers and (timing.unit is not None or len(columns) > 1):
        require_unit([table.magnitudes(name, label) for table, name, label in columns], timing.unit)
