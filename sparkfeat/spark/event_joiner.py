"""`EventJoiner`: the Spark stage of `EventFeatures`."""

from collections.abc import Mapping
from typing import Any, Self

from pyspark.ml import Transformer
from pyspark.ml.util import MLWriter
from pyspark.sql import DataFrame, SparkSession

from sparkfeat.errors import SparkfeatError
from sparkfeat.events.entries import EventTable
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.plan import ROWS, Needs, options_by_name, showing_where_options_go, tables_by_name
from sparkfeat.sources.open import is_path, refuse_options
from sparkfeat.spark.event_passes import SparkJoin
from sparkfeat.spark.persistence import Stored, accessors, param
from sparkfeat.spark.read import read_table
from sparkfeat.spark.schema import require_dataframe, with_outcomes
from sparkfeat.storage.paths import as_text, locate


def _as_dict(events: Any) -> dict[str, Any]:
    """Spark saves a Param as JSON."""
    if isinstance(events, Mapping):
        events = EventFeatures.from_dict(events)
    if not isinstance(events, EventFeatures):
        raise SparkfeatError(f"events must be an EventFeatures, but is {events!r:.80}.")
    return events.to_dict()


def spark_tables(tables: Any) -> dict[str, Any]:
    """The value of a Param `tables`. A path becomes text, where it can."""
    by_name = tables_by_name(tables)
    for name, data in by_name.items():
        if is_path(data) and not isinstance(data, str):
            by_name[name] = as_text(locate(data)) or data
        elif not isinstance(data, str) and not hasattr(data, "mapInArrow"):
            raise SparkfeatError(
                f"The table {name!r} must be a Spark DataFrame, a path or the name of a catalog table, but is a "
                f"{type(data).__module__}.{type(data).__name__}. Make a DataFrame of it with spark.createDataFrame."
            )
    return by_name


def require_saveable(tables: Mapping[str, Any], stage: str) -> None:
    for name, data in tables.items():
        if not isinstance(data, str):
            raise SparkfeatError(
                f"{stage} saves where its tables are, but the table {name!r} is a {type(data).__name__}. "
                "Write it, and give its path or its name in the catalog."
            )


class EventJoiner(Transformer, Stored):
    """A Spark Transformer that adds event features, with the values that `EventFeatures.join` gives.

    It keeps every row and column, in no fixed order. A table that is a path or a name is read anew by each `transform`,
    so a fitted Pipeline gives new rows their current histories. The stage can be saved if all its tables are such.

    Args:
        events: The declaration.
        tables: For each `EventTable` or its name: a DataFrame, a path as in `read_input`, or a catalog table's name.
        options: The options of `read_input` for each table that needs some, as in `{"orders": {"day_first": True}}`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.spark import EventJoiner
        >>> orders = spark.sql("SELECT 'ann' AS user, DATE '2024-07-01' AS ordered, 4.0D AS price")
        >>> table = sf.EventTable("orders", time="ordered")
        >>> spent = sf.Window(table, by="user", column="price", functions=["sum"], windows=["7d"], name="spent")
        >>> joiner = EventJoiner(sf.EventFeatures([spent], time="day"), {"orders": orders})
        >>> joiner.transform(spark.sql("SELECT 'ann' AS user, DATE '2024-07-03' AS day")).first().spent_sum_7d
        4.0
    """

    __module__ = "sparkfeat.spark"

    events = param("events", "the EventFeatures, as JSON values", _as_dict)
    tables = param("tables", "the data of each table, by its name", spark_tables)
    options = param("options", "the reading options of each table, by its name", options_by_name)
    getTables, setTables = accessors("tables")
    getOptions, setOptions = accessors("options")

    def __init__(
        self,
        events: EventFeatures | None = None,
        tables: Mapping[Any, Any] | None = None,
        options: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self._setDefault(options={})
        self._start(events=events, tables=tables, options=options)
        if events is not None and tables is not None:
            self.getEvents()._plan.data_of_tables(tables)
            self.getEvents()._plan.options_of_tables(options)

    def getEvents(self) -> EventFeatures:
        """Returns the declaration.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import EventJoiner
            >>> events = sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])])
            >>> EventJoiner(events, {"items": "shop.items"}).getEvents().columns
            ['items_brand']
        """
        return EventFeatures.from_dict(self._require("events"))

    def setEvents(self, events: EventFeatures) -> Self:
        """Sets the declaration, and returns this stage.

        Args:
            events: The declaration.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import EventJoiner
            >>> events = sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])])
            >>> EventJoiner().setEvents(events).getEvents() == events
            True
        """
        return self._set(events=events)

    def write(self) -> MLWriter:
        require_saveable(self.getTables() if self.isDefined("tables") else {}, "An EventJoiner")
        return super().write()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        plan, spark = self.getEvents()._plan, require_dataframe(dataset).sparkSession
        given = plan.data_of_tables(self._require("tables"))
        options = plan.options_of_tables(self.getOptions())
        if ROWS not in (table.name for table in given):
            refuse_options(options[ROWS], "is for files, but the rows are a DataFrame, as read_input gives")
        tables = {}
        for table, data in given.items():
            with showing_where_options_go(table.name):
                tables[table] = open_events(spark, data, table, plan.table_needs(table), options[table.name])
        join = SparkJoin(plan, dataset, tables)
        join.check_values()
        return with_outcomes(join.result(), plan.outcomes)


def open_events(
    spark: SparkSession, data: Any, table: EventTable, needs: Needs, options: Mapping[str, Any] | None = None
) -> DataFrame:
    """`options` are those of `read_input`, for a path or a name."""
    if not is_path(data):
        refuse_options(options or (), f"is for files, but the table {table.name!r} is a DataFrame")
        return require_dataframe(data)
    try:
        return read_table(spark, data, (), options or {}, (), wanted=needs)
    except SparkfeatError as error:
        error.args = (f"The table {table.name!r}: {error}",)
        raise
