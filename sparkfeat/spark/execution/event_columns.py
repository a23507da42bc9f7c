"""The keys, times and values of a table of events, as Spark expressions."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.times import DAY, PER_SECOND
from sparkfeat.columns.types import family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SECOND
from sparkfeat.spark.schema import column_types, numbered_paths, quoted

_LAST_SECOND = 253_402_300_800  # The end of the year 9999.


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
        return _epoch_microseconds(column, name, stem(type_) == "int", unit)


def _epoch_microseconds(numbers: Column, name: str, is_whole: bool, unit: str) -> Column:
    per_second = PER_SECOND[unit]
    if is_whole and unit == "us":
        return numbers.cast("long")
    if is_whole and unit == "ns":
        return F.call_function("div", numbers - F.pmod(numbers, F.lit(1000)), F.lit(1000))
    scaled = numbers.cast("long") * (SECOND // per_second) if is_whole else F.round(numbers * (SECOND / per_second))
    message = f"Column {name!r} has a number that, with timeUnit={unit!r}, is past the year 9999. Check the unit."
    is_too_large = F.abs(numbers.cast("double")) >= float(_LAST_SECOND * per_second)
    return F.when(is_too_large, F.raise_error(message)).otherwise(scaled.cast("long"))
