"""The stage that gives each row the latest earlier values of its key."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.columns.types import stem
from sparkfeat.errors import SparkfeatError, some_text, whole_number
from sparkfeat.events.history import Latest
from sparkfeat.spark.execution.event_columns import Columns
from sparkfeat.spark.execution.events import with_summary
from sparkfeat.spark.stages.params import getter, param, setter
from sparkfeat.spark.stages.point_in_time import PointInTime

_MAX_LENGTH = 1_000_000


class History(PointInTime):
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
    getInputCol = getter("inputCol")
    setInputCol = setter("inputCol")
    getOutputCol = getter("outputCol")
    setOutputCol = setter("outputCol")
    getMaxLength = getter("maxLength")
    setMaxLength = setter("maxLength")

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

    def getOutputCols(self) -> list[str]:
        # As `RollingAggregator` has it, for the jobs.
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
        summary = Latest(self._require("maxLength"))
        return with_summary(rows, events, timing, [events.value(name)], summary, [output], sorts_by_value=True)
