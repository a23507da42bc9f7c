"""`Columns`: the keys, times and values of rows or events, as Spark expressions that Python reads as Spark does."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import DATE_SECONDS, SANE_SECONDS, SECOND, Magnitudes, far_time_error
from sparkfeat.events.plan import inexact_key_error
from sparkfeat.events.text_times import PATTERNS, no_time_error, type_of_texts
from sparkfeat.events.untyped import Untyped, is_untyped, key_pattern, no_key_error
from sparkfeat.spark.schema import column_types, numbered, numbered_paths, quoted, reading_of, sql_name
from sparkfeat.spark.tasks import collect

_SQL_TYPES = {"int64": "long", "float64": "double", "bool": "boolean"}  # The other types of keys have Spark's names.


class Columns:
    """Some columns and fields of a DataFrame by their names, as expressions over `numbered`."""

    def __init__(self, df: DataFrame, names: Sequence[str]) -> None:
        self.df = df
        self.types = column_types(df, names)
        for name, type_ in self.types.items():
            if is_untyped(reading_of(df, [name]).get("format"), type_):
                self.types[name] = Untyped(type_)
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
        if self.types[name] == "string" and type_ != "string":
            keys = self._keys_of_text(name, type_)
            error = F.raise_error(str(no_key_error(label, "...", type_)))
            return F.when(keys.isNotNull(), keys).when(column.isNotNull(), error)
        if stem(self.types[name]) == "float":
            error = F.raise_error(inexact_key_error(label, self.types[name]))
            column = F.when(self._is_inexact(name), error).otherwise(column + 0)  # -0.0 becomes 0.0.
        return column.cast(_SQL_TYPES.get(type_, _explicit(type_)))

    def require_key(self, name: str, type_: str, label: str) -> None:
        """Refuses text that is no key of this type, and floats that have lost digits. For those it runs a Spark job."""
        column = self.value(name)
        if self.types[name] == "string" and type_ != "string":
            is_unread = self._keys_of_text(name, type_).isNull()
            if (text := collect(self.numbered.agg(F.min(F.when(is_unread, column))))[0][0]) is not None:
                raise no_key_error(label, text, type_)
        elif stem(self.types[name]) == "float" and not self.numbered.where(self._is_inexact(name)).isEmpty():
            raise SparkfeatError(inexact_key_error(label, self.types[name]))

    def _is_inexact(self, name: str) -> Column:
        return F.abs(self.value(name)) >= 2.0 ** (24 if self.types[name] == "float32" else 53)

    def _keys_of_text(self, name: str, type_: str) -> Column:
        """Null for a text that is not plainly of this type."""
        keys = F.when(self.value(name).rlike(key_pattern(type_)), self._try_cast(name, type_))
        return keys + 0 if type_ == "float64" else keys

    def _try_cast(self, name: str, type_: str) -> Column:
        text = sql_name(*self._paths[name][0])
        if type_ == "date":
            text = f"regexp_replace({text}, '^([0-9]{{4}})([0-9]{{2}})([0-9]{{2}})$', '$1-$2-$3')"
        elif type_ in PATTERNS:  # Spark takes an offset only after the seconds, and no decimal comma.
            text = f"regexp_replace(replace({text}, ',', '.'), '^(.{{16}}) ?([Z+-])', '$1:00$2')"
        return F.expr(f"try_cast({text} AS {_SQL_TYPES.get(type_, _explicit(type_))})")

    def parse_times(self, name: str, label: str) -> None:
        """Gives a column of ISO 8601 text the type that its values show, which takes one Spark job."""
        if self.types[name] != "string":
            return
        text = self.value(name)
        times = {type_: self._try_cast(name, type_) for type_ in PATTERNS}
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
        if family(type_) == "time" and name not in self._parsed:
            column = F.when(_is_far(column, type_), F.raise_error(far_time_error(repr(name)))).otherwise(column)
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


def _is_far(times: Column, type_: str) -> Column:
    """Whether each is outside the years 1 to 9999."""
    first, last = SANE_SECONDS
    if type_ == "timestamp":
        return ~F.unix_micros(times).between(first * SECOND, last * SECOND - 1)
    return ~F.unix_date(times.cast("date")).between(first // DAY, last // DAY - 1)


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
