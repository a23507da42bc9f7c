"""The keys, times and values of a table of events, as Spark expressions."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.times import DAY, PER_SECOND
from sparkfeat.columns.types import family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SECOND
from sparkfeat.events.units import DATE_SECONDS, Sizes
from sparkfeat.spark.execution.tasks import collect
from sparkfeat.spark.schema import column_types, numbered, numbered_paths, quoted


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
        """The place of a column whose `value` is the column as it stands, so that Python needs no copy of it."""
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

    def sizes(self, name: str, label: str) -> Sizes:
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
        return Sizes(label, dates, examples, others, found.zeros > 0, found.largest or 0.0)


def _epoch_microseconds(numbers: Column, is_whole: bool, unit: str) -> Column:
    per_second = PER_SECOND[unit]
    if is_whole and unit == "us":
        return numbers.cast("long")
    if is_whole and unit == "ns":
        return F.call_function("div", numbers - F.pmod(numbers, F.lit(1000)), F.lit(1000))
    if is_whole:
        return numbers.cast("long") * (SECOND // per_second)
    return F.round(numbers * (SECOND / per_second)).cast("long")
