"""`Columns`: the keys, times and values of rows or events, as Spark expressions that Python reads as Spark does."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import DATE_SECONDS, SECOND, Magnitudes
from sparkfeat.events.plan import inexact_key_error
from sparkfeat.events.text_times import PATTERNS, no_time_error, type_of_texts
from sparkfeat.spark.schema import column_types, numbered, numbered_paths, quoted, sql_name
from sparkfeat.spark.tasks import collect

_SQL_TYPES = {"int64": "long", "float64": "double", "bool": "boolean"}  # The other types of keys have Spark's names.


class Columns:
    """Some columns and fields of a DataFrame by their names, as expressions over `numbered`."""

    def __init__(self, df: DataFrame, names: Sequence[str]) -> None:
        self.df = df
        self.types = column_types(df, names)
        self.numbered = numbered(df)
        self._paths = numbered_paths(df)
        self._parsed: dict[str, Column] = {}
        if df.isStreaming:
            raise SparkfeatError("A streaming DataFrame cannot be sorted by time. Give a table, or one of its batches.")

    def spark_type(self, name: str) -> T.DataType:
        """Text loses its collation, so that Spark and Python agree on which values are equal."""
        if name in self._parsed:
            return self.numbered.select(self._parsed[name]).schema[0].dataType
        return T.StringType() if self.types[name] == "string" else self._paths[name][1]

    def value(self, name: str) -> Column:
        """NaN becomes null."""
        if name in self._parsed:
            return self._parsed[name]
        column = quoted(*self._paths[name][0])
        if stem(self.types[name]) == "float":
            return F.when(~F.isnan(column), column)
        return column if self.spark_type(name) == self._paths[name][1] else column.cast(self.spark_type(name))

    def name_as_it_stands(self, name: str, key_type: str | None = None) -> str | None:
        """The name in `numbered` of a column that is its own `value` or `key`, so that Python needs no copy of it."""
        path, type_ = self._paths[name]
        is_plain = len(path) == 1 and stem(self.types[name]) != "float" and self.spark_type(name) == type_
        return path[0] if is_plain and key_type in (None, self.types[name]) else None

    def key(self, name: str, type_: str, label: str) -> Column:
        """The column in the type that the keys of a pass share."""
        column = self.value(name)
        if stem(self.types[name]) == "float":
            is_inexact = F.abs(column) >= 2.0 ** (24 if self.types[name] == "float32" else 53)
            error = F.raise_error(inexact_key_error(label, self.types[name]))
            column = F.when(is_inexact, error).otherwise(column + 0)  # -0.0 becomes 0.0.
        return column.cast(_SQL_TYPES.get(type_, _explicit(type_)))

    def parse_times(self, name: str, label: str) -> None:
        """Gives a column of ISO 8601 text the type that its values show, which takes one Spark job."""
        if self.types[name] != "string":
            return
        text = self.value(name)
        # Spark takes an offset only after the seconds.
        with_seconds = rf"regexp_replace({sql_name(*self._paths[name][0])}, '^(.{{16}})([Z+-])', '$1:00$2')"
        times = {type_: F.expr(f"try_cast({with_seconds} AS {_explicit(type_)})") for type_ in PATTERNS}
        matches = {type_: text.rlike(pattern) & times[type_].isNotNull() for type_, pattern in PATTERNS.items()}
        examples = [F.min(F.when(match, text)) for match in matches.values()]
        other = F.min(F.when(~F.greatest(*matches.values()), text))
        *found, unread = collect(self.numbered.agg(*examples, other))[0]
        type_ = type_of_texts(label, dict(zip(PATTERNS, found, strict=True)), unread)
        self.types[name] = type_
        if type_ == "null":
            self._parsed[name] = F.lit(None)
        else:  # The rows may be others by the time that they are read.
            error = F.raise_error(str(no_time_error(label, "...")))
            self._parsed[name] = F.when(matches[type_], times[type_]).when(text.isNotNull(), error)

    def microseconds(self, name: str, unit: str | None) -> Column:
        """From 1970. The session's time zone plays no part. Integers with no unit stay as they are."""
        column, type_ = self.value(name), self.types[name]
        if type_ == "timestamp":
            return F.unix_micros(column)
        if family(type_) == "time":
            midnight = F.unix_date(column.cast("date")).cast("long") * (DAY * SECOND)
            if type_ == "date":
                return midnight
            minutes = (F.hour(column) * 60 + F.minute(column)).cast("long")
            return midnight + minutes * (60 * SECOND) + (F.date_part(F.lit("SECOND"), column) * SECOND).cast("long")
        return _epoch_microseconds(column, stem(type_) in ("int", "null"), unit or "us")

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
        [found] = collect(self.numbered.agg(*figures))
        dates = {unit: found[f"count_{unit}"] for unit in PER_SECOND if found[f"count_{unit}"]}
        examples = {unit: found[f"example_{unit}"] for unit in dates}
        others = found.positive - sum(dates.values())
        return Magnitudes(label, dates, examples, others, found.zeros > 0, found.largest or 0.0)


def _explicit(type_: str) -> str:
    """A session may take the name `timestamp` for the type with no zone."""
    return "timestamp_ltz" if type_ == "timestamp" else type_


def _epoch_microseconds(numbers: Column, is_whole: bool, unit: str) -> Column:
    per_second = PER_SECOND[unit]
    if is_whole and unit == "us":
        return numbers.cast("long")
    if is_whole and unit == "ns":
        return F.call_function("div", numbers - F.pmod(numbers, F.lit(1000)), F.lit(1000))
    if is_whole:
        return numbers.cast("long") * (SECOND // per_second)
    return F.round(numbers.cast("double") * (SECOND / per_second)).cast("long")
