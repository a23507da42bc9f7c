"""`History` and `RollingAggregator`: stages that give each row something of the earlier rows of one table.

They only hold Params and name columns. Each is run as the entries of `EventFeatures` are.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.ml import Transformer
from pyspark.sql import DataFrame

from sparkfeat.columns.types import PER_SECOND
from sparkfeat.errors import SparkfeatError, one_of, some_text, whole_number
from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import MAX_LENGTH, ROLLING_FUNCTIONS, Entry, EventTable, Output, Recent, Window
from sparkfeat.events.plan import Plan
from sparkfeat.spark.event_passes import SparkJoin
from sparkfeat.spark.persistence import Stored, accessors, param
from sparkfeat.spark.schema import require_dataframe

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


class _LatestValues(Recent):
    """One list, called `name`, that leaves nulls out."""

    _skips_nulls = True

    @property
    def _measures_time(self) -> bool:
        return False

    @property
    def _outputs(self) -> list[Output]:
        return [Output(self.name, None, self.columns[0], is_list=True)]


@dataclass(frozen=True, repr=False, kw_only=True)
class _NamedWindow(Window):
    """Its columns are called `names`. A function may come twice, under two spellings."""

    names: Sequence[str]

    def _check(self) -> None:
        """The stage's Params have been checked."""

    @property
    def _outputs(self) -> list[Output]:
        return [output._replace(name=name) for output, name in zip(super()._outputs, self.names, strict=True)]


class _PointInTime(Transformer, Stored):
    """The Params that say which events a row sees. A subclass gives the entries."""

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
        join = self._join(require_dataframe(rows), require_dataframe(events))
        join.check_values()
        return join.result()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self.lookup(dataset, dataset)

    def _join(self, rows: DataFrame, events: DataFrame) -> SparkJoin:
        plan = self._plan
        return SparkJoin(plan, rows, dict.fromkeys(plan.tables, events))

    @property
    def _plan(self) -> Plan:
        table = EventTable("events", self._require("timeCol"), self.getKnownAtCol())
        delay = microseconds("delay", self.getDelay() or "0s")
        return Plan(self._entries(table), table.time, delay, self.getTimeUnit(), "timeUnit")

    @abstractmethod
    def _entries(self, table: EventTable) -> list[Entry]: ...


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
    maxLength = param("maxLength", "the most values in a list", lambda n: whole_number("maxLength", n, 1, MAX_LENGTH))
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

    def _entries(self, table: EventTable) -> list[Entry]:
        keys, column, length, name = map(self._require, ["keyCols", "inputCol", "maxLength", "outputCol"])
        return [_LatestValues(table, keys, columns=[column], max_length=length, name=name)]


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
    functions = param("functions", "such as 'mean'", _list_of("functions", partial(one_of, choices=ROLLING_FUNCTIONS)))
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
        return [name for column in self._require("inputCols") for name in self._names(column)]

    def _names(self, column: str) -> list[str]:
        keys = "_".join(self._require("keyCols"))
        pairs = itertools.product(self._require("functions"), self._require("windows"))
        return [f"{column}_{function}_{window}_by_{keys}" for function, window in pairs]

    def _entries(self, table: EventTable) -> list[Entry]:
        keys, windows = self._require("keyCols"), self._require("windows")
        functions = [ROLLING_FUNCTIONS[name] for name in self._require("functions")]
        return [
            _NamedWindow(table, keys, column=column, functions=functions, windows=windows, names=self._names(column))
            for column in self._require("inputCols")
        ]
