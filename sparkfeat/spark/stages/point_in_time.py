"""The base of the stages that give each row something of the events that were known before it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from pyspark.ml import Transformer
from pyspark.sql import DataFrame

from sparkfeat.columns.times import PER_SECOND
from sparkfeat.errors import SparkfeatError, one_of, some_text
from sparkfeat.events.durations import microseconds
from sparkfeat.spark.execution.event_columns import Columns
from sparkfeat.spark.execution.events import Timing, require_one_unit
from sparkfeat.spark.stages.params import getter, param, setter
from sparkfeat.spark.stages.persistence import Stored


def list_of(what: str, check: Callable[[str, Any], Any] = some_text) -> Callable[[Any], list[str]]:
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
    def convert(value: Any) -> Any:
        if value is not None:
            check(what, value, *arguments)
        return value

    return convert


class PointInTime(Transformer, Stored):
    keyCols = param("keyCols", "the columns whose values a row and its events share", list_of("keyCols"))
    timeCol = param("timeCol", "the time of each row and event", lambda name: some_text("timeCol", name))
    knownAtCol = param("knownAtCol", "when each event became known", _optional("knownAtCol", some_text))
    delay = param("delay", "how long before its time a row stops looking", _optional("delay", microseconds))
    timeUnit = param("timeUnit", "what times that are numbers count", _optional("timeUnit", one_of, PER_SECOND))
    getKeyCols = getter("keyCols")
    setKeyCols = setter("keyCols")
    getTimeCol = getter("timeCol")
    setTimeCol = setter("timeCol")
    getKnownAtCol = getter("knownAtCol")
    setKnownAtCol = setter("knownAtCol")
    getDelay = getter("delay")
    setDelay = setter("delay")
    getTimeUnit = getter("timeUnit")
    setTimeUnit = setter("timeUnit")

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
        found = self.lookup_unchecked(rows, events)  # It comes first, since it refuses wrong types with no job.
        self.check_units(rows, events)
        return found

    def _transform(self, dataset: DataFrame) -> DataFrame:
        table = Columns(dataset, self.event_columns)
        found = self._add(table, table)
        require_one_unit(table, table, self._timing())
        return found

    # What follows serves the jobs too, and is not part of the public interface.

    @property
    def row_columns(self) -> list[str]:
        return [*self._require("keyCols"), self._require("timeCol")]

    @property
    def event_columns(self) -> list[str]:
        return [*self.row_columns, *filter(None, [self.getKnownAtCol()]), *self._inputs()]

    def lookup_unchecked(self, rows: DataFrame, events: DataFrame) -> DataFrame:
        return self._add(Columns(rows, self.row_columns), Columns(events, self.event_columns))

    def check_units(self, rows: DataFrame, events: DataFrame) -> None:
        require_one_unit(Columns(rows, self.row_columns), Columns(events, self.event_columns), self._timing())

    def _timing(self) -> Timing:
        delay = microseconds("delay", self.getDelay() or "0s")
        return Timing(self.getKeyCols(), self.getTimeCol(), self.getKnownAtCol(), delay, self.getTimeUnit())

    @abstractmethod
    def _inputs(self) -> list[str]: ...

    @abstractmethod
    def _add(self, rows: Columns, events: Columns) -> DataFrame: ...
