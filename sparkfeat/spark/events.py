"""The stages that give each row something of the events that were known before it: `History` and `RollingAggregator`.

They only hold Params and name columns. The work is in `sparkfeat.spark.event_stream` and `sparkfeat.events.kernels`.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.ml import Transformer
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.types import PER_SECOND, family, stem
from sparkfeat.errors import SparkfeatError, one_of, some_text, whole_number
from sparkfeat.events.durations import microseconds
from sparkfeat.events.kernels import FUNCTIONS, NEED_NUMBERS, Latest, Rolling
from sparkfeat.spark.event_stream import Columns, Timing, require_one_unit, with_kernel
from sparkfeat.spark.persistence import Stored, accessors, param

_MAX_LENGTH = 1_000_000

_window_length = partial(microseconds, least=1)


def _list_of(what: str, check: Callable[[str, Any], Any] = some_text) -> Callable[[Any], list[str]]:
    """Returns the converter for a Param that holds distinct texts, each of which passes `check`."""

    def convert(value: Any) -> list[str]:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not texts:
            raise SparkfeatError(f"{what} must be a list that is not empty, but is {value!r}.")
        for text in texts:
            check(f"Each of {what}", text)
        return list(dict.fromkeys(texts))

    return convert


def _optional(what: str, check: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Returns the converter for a Param that holds None, or a value that passes `check`."""

    def convert(value: Any) -> Any:
        if value is not None:
            check(what, value, *arguments)
        return value

    return convert


class _PointInTime(Transformer, Stored):
    """The Params that say which events a row sees. A subclass names its inputs, and adds its columns.

    The jobs chain several stages, and so call the two halves of `lookup` apart.
    """

    keyCols = param("keyCols", "the columns whose values a row and its events share", _list_of("keyCols"))
    timeCol = param("timeCol", "the time of each row and event", lambda name: some_text("timeCol", name))
    knownAtCol = param("knownAtCol", "when each event became known", _optional("knownAtCol", some_text))
    delay = param("delay", "how long before its time a row stops looking", _optional("delay", microseconds))
    timeUnit = param("timeUnit", "what times that are numbers count", _optional("timeUnit", one_of, PER_SECOND))
    getKeyCols, setKeyCols = accessors("keyCols")
    getTimeCol, setTimeCol = accessors("timeCol")
    getKnownAtCol, setKnownAtCol = accessors("knownAtCol")
    getDelay, setDelay = accessors("delay")
    getTimeUnit, setTimeUnit = accessors("timeUnit")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(knownAtCol=None, delay=None, timeUnit=None)

    def lookup(self, rows: DataFrame, events: DataFrame) -> DataFrame:
        """Adds the columns of `transform` to rows that are not the events, such as those to score.

        Args:
            rows: They need the keys and the time. They do not see each other.
            events: They need every column that the stage names.

        Returns:
            Every row with every column, in no fixed order. A row gets the values that it would get among the events.

        Example:
            >>> from sparkfeat.spark import History
            >>> events = spark.sql("SELECT 'ann' AS user, DATE '2024-07-01' AS day, 'tea' AS item")
            >>> today = spark.sql("SELECT 'ann' AS user, DATE '2024-07-02' AS day")
            >>> History(["user"], "day", "item", "bought", maxLength=5).lookup(today, events).first().bought
            ['tea']
        """
        found = self._lookup_unchecked(rows, events)  # It comes first, since it refuses wrong types with no job.
        self._check_units(rows, events)
        return found

    def _transform(self, dataset: DataFrame) -> DataFrame:
        table = Columns(dataset, self._event_columns)
        found = self._add(table, table)
        require_one_unit(table, table, self._timing())
        return found

    @property
    def _row_columns(self) -> list[str]:
        return [*self._require("keyCols"), self._require("timeCol")]

    @property
    def _event_columns(self) -> list[str]:
        return [*self._row_columns, *filter(None, [self.getKnownAtCol()]), *self._inputs()]

    def _lookup_unchecked(self, rows: DataFrame, events: DataFrame) -> DataFrame:
        return self._add(Columns(rows, self._row_columns), Columns(events, self._event_columns))

    def _check_units(self, rows: DataFrame, events: DataFrame) -> None:
        require_one_unit(Columns(rows, self._row_columns), Columns(events, self._event_columns), self._timing())

    def _timing(self) -> Timing:
        delay = microseconds("delay", self.getDelay() or "0s")
        return Timing(self.getKeyCols(), self.getTimeCol(), self.getKnownAtCol(), delay, self.getTimeUnit())

    @abstractmethod
    def _inputs(self) -> list[str]: ...

    @abstractmethod
    def _add(self, rows: Columns, events: Columns) -> DataFrame: ...


class History(_PointInTime):
    """A Spark Transformer that adds each row's latest earlier values for its key, as a list for a `Sequence`.

    A row sees an event if `knownAt < time - delay`, and never one of its own time. The list goes by `knownAt`, oldest
    first, and ties go by value. Null values are left out. A row with no such events, or with a null key or time, gets
    an empty list. Every row and column is kept, in no fixed order.

    Args:
        keyCols: A row sees only the events that have its values in these columns.
        timeCol: It holds timestamps or dates, or with `timeUnit` numbers. Beside rows with finer times, an event's date
            stands for the end of its day.
        inputCol: The values to list. Structs keep several columns together.
        outputCol: The name of the new column.
        maxLength: The most values in a list.
        delay: A row sees only what was known this long before its time, such as "2h". By default there is none.
        knownAtCol: When each event became known. By default that is its own time. An event with a null never counts.
        timeUnit: For times that are numbers, what they count from 1970 or from zero: "s", "ms", "us" or "ns".
            Integers need none if there is no `delay`.

    Example:
        >>> from sparkfeat.spark import History
        >>> events = spark.sql("SELECT 'ann' AS user, * FROM VALUES (1, 'tea'), (2, 'jam'), (3, 'oil') AS t(at, item)")
        >>> rows = History(["user"], "at", "item", "bought", maxLength=2).transform(events)
        >>> [row.bought for row in rows.orderBy("at").collect()]
        [[], ['tea'], ['tea', 'jam']]
    """

    __module__ = "sparkfeat.spark"

    inputCol = param("inputCol", "the values to list", lambda name: some_text("inputCol", name))
    outputCol = param("outputCol", "the column of lists", lambda name: some_text("outputCol", name))
    maxLength = param("maxLength", "the most values in a list", lambda n: whole_number("maxLength", n, 1, _MAX_LENGTH))
    getInputCol, setInputCol = accessors("inputCol")
    getOutputCol, setOutputCol = accessors("outputCol")
    getMaxLength, setMaxLength = accessors("maxLength")

    def __init__(
        self,
        keyCols: Sequence[str] | None = None,
        timeCol: str | None = None,
        inputCol: str | None = None,
        outputCol: str | None = None,
        maxLength: int | None = None,
        delay: str | None = None,
        knownAtCol: str | None = None,
        timeUnit: str | None = None,
    ) -> None:
        super().__init__()
        self._start(keyCols=keyCols, timeCol=timeCol, delay=delay, knownAtCol=knownAtCol, timeUnit=timeUnit)
        self._start(inputCol=inputCol, outputCol=outputCol, maxLength=maxLength)

    @property
    def _output_columns(self) -> list[str]:
        return [self._require("outputCol")]

    def _inputs(self) -> list[str]:
        return [self._require("inputCol")]

    def _add(self, rows: Columns, events: Columns) -> DataFrame:
        name, timing = self.getInputCol(), self._timing()
        if "map<" in events.types[name]:
            raise SparkfeatError(f"Column {name!r} holds {events.types[name]}, which has no order. Select from it.")
        if timing.unit is None and not timing.delay and stem(rows.types[timing.time]) == "int":
            timing = replace(timing, unit="us")  # Only their order matters.
        output = T.StructField(self._require("outputCol"), T.ArrayType(events.spark_type(name)))
        kernel = Latest(self._require("maxLength"))
        return with_kernel(rows, events, timing, [events.value(name)], kernel, [output], sorts_by_value=True)


class RollingAggregator(_PointInTime):
    """A Spark Transformer that adds aggregates of each row's earlier events, as `INPUT_FUNCTION_WINDOW_by_KEYS`.

    An event counts if `time - delay - window <= knownAt < time - delay`, and never for a row of its own time. Null,
    NaN and infinite values are left out. An empty window has the count 0 and otherwise nulls, and so has a row with a
    null key or time. Every row and column is kept, in no fixed order.

    Args:
        keyCols: A row sees only the events that have its values in these columns.
        timeCol: It holds timestamps or dates, or with `timeUnit` numbers. Beside rows with finer times, an event's date
            stands for the end of its day.
        knownAtCol: When each event became known. By default that is its own time. An event with a null never counts.
        delay: A row sees only what was known this long before its time, such as "2h". By default there is none.
        inputCols: The columns to aggregate. They hold numbers or booleans, or anything for "count" and
            "time_since_last".
        functions: Any of "count", "sum", "mean", "min", "max" and "time_since_last", which is the seconds from the
            window's latest `knownAt` to the row's time. A count is a long, and the others are doubles.
        windows: Each is a whole number and a unit: "us", "ms", "s", "m", "h", "d" (24 hours) or "w".
        timeUnit: For times that are numbers, what they count from 1970 or from zero: "s", "ms", "us" or "ns".

    Example:
        >>> from sparkfeat.spark import RollingAggregator
        >>> sales = spark.range(4).selectExpr("'a' AS shop", "timestamp_seconds(id * 300) AS at", "id * 10 AS price")
        >>> rolling = RollingAggregator(["shop"], "at", inputCols=["price"], functions=["mean"], windows=["10m"])
        >>> [row.price_mean_10m_by_shop for row in rolling.transform(sales).orderBy("at").collect()]
        [None, 0.0, 5.0, 15.0]
    """

    __module__ = "sparkfeat.spark"

    inputCols = param("inputCols", "the columns to aggregate", _list_of("inputCols"))
    functions = param("functions", "such as 'mean'", _list_of("functions", partial(one_of, choices=FUNCTIONS)))
    windows = param("windows", "such as '10m'", _list_of("windows", _window_length))
    getInputCols, setInputCols = accessors("inputCols")
    getFunctions, setFunctions = accessors("functions")
    getWindows, setWindows = accessors("windows")

    def __init__(
        self,
        keyCols: Sequence[str] | None = None,
        timeCol: str | None = None,
        knownAtCol: str | None = None,
        delay: str | None = None,
        inputCols: Sequence[str] | None = None,
        functions: Sequence[str] | None = None,
        windows: Sequence[str] | None = None,
        timeUnit: str | None = None,
    ) -> None:
        super().__init__()
        self._start(keyCols=keyCols, timeCol=timeCol, knownAtCol=knownAtCol, delay=delay, timeUnit=timeUnit)
        self._start(inputCols=inputCols, functions=functions, windows=windows)

    def getOutputCols(self) -> list[str]:
        """Returns the names of the new columns, by input, then function, then window.

        Example:
            >>> from sparkfeat.spark import RollingAggregator
            >>> rolling = RollingAggregator(["shop", "till"], inputCols=["price"], functions=["sum"], windows=["1h"])
            >>> rolling.getOutputCols()
            ['price_sum_1h_by_shop_till']
        """
        return self._output_columns

    @property
    def _output_columns(self) -> list[str]:
        return [output.name for output in self._outputs()]

    def _inputs(self) -> list[str]:
        return list(self._require("inputCols"))

    def _outputs(self) -> list[T.StructField]:
        keys = "_".join(self._require("keyCols"))
        outputs = []
        for name, function, window in itertools.product(
            self._inputs(), self._require("functions"), self._require("windows")
        ):
            type_ = T.LongType() if function == "count" else T.DoubleType()
            outputs.append(T.StructField(f"{name}_{function}_{window}_by_{keys}", type_))
        return outputs

    def _add(self, rows: Columns, events: Columns) -> DataFrame:
        outputs, timing = self._outputs(), self._timing()
        functions = [FUNCTIONS[name] for name in self.getFunctions()]
        windows = [_window_length("A window", text) for text in self.getWindows()]
        values = [_as_double(events, name, functions) for name in self._inputs()]
        return with_kernel(rows, events, timing, values, Rolling(functions, windows, timing.delay), outputs)


def _as_double(events: Columns, name: str, functions: Sequence[str]) -> Column:
    """For a column that holds no numbers, only whether it is null is left."""
    if family(events.types[name]) in ("number", "bool", "null"):
        return events.value(name).cast("double")
    if numeric := [function for function in functions if function in NEED_NUMBERS]:
        raise SparkfeatError(
            f"Column {name!r} must hold numbers for {numeric[0]!r}, but holds {events.types[name]}. "
            "Cast it, or take only its count and time_since_last."
        )
    return F.when(events.value(name).isNotNull(), 1.0)
