"""The stage that aggregates each row's earlier events over windows of time."""

import itertools
from collections.abc import Sequence
from functools import partial

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError, one_of
from sparkfeat.events.durations import microseconds
from sparkfeat.events.rolling import FUNCTIONS, NEED_NUMBERS, Rolling
from sparkfeat.spark.execution.event_columns import Columns
from sparkfeat.spark.execution.events import with_summary
from sparkfeat.spark.stages.params import getter, param, setter
from sparkfeat.spark.stages.point_in_time import PointInTime, list_of

_window_length = partial(microseconds, least=1)


class RollingAggregator(PointInTime):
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

    inputCols = param("inputCols", "the columns to aggregate", list_of("inputCols"))
    functions = param("functions", "such as 'mean'", list_of("functions", partial(one_of, choices=FUNCTIONS)))
    windows = param("windows", "such as '10m'", list_of("windows", _window_length))
    getInputCols = getter("inputCols")
    setInputCols = setter("inputCols")
    getFunctions = getter("functions")
    setFunctions = setter("functions")
    getWindows = getter("windows")
    setWindows = setter("windows")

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
        return with_summary(rows, events, timing, values, Rolling(functions, windows, timing.delay), outputs)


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
