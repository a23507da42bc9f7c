"""`EventStore`: its public methods."""

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import is_pandas, is_polars
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, finite_number, suggest
from sparkfeat.events.entries import EventTable
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.tables import open_rows, table_batches
from sparkfeat.storage.paths import PathLike
from sparkfeat.store.client import Client
from sparkfeat.store.reading import added_columns
from sparkfeat.store.schemas import read_schema
from sparkfeat.store.state import STATE
from sparkfeat.store.transactions import add_chunks, trim_store


class Freshness(NamedTuple):
    latest_event: Any  # When it became known, in the type of the table's times.
    last_added: datetime.datetime


class EventStore:
    """Keeps the events that some `EventFeatures` need, so that a request brings only keys and a time.

    Threads and processes may share a store. Readers never wait, and see each event whole or not at all. Writers take
    turns. Nothing is read or written until a method is called.

    Args:
        events: The declaration. A store serves only the one that it was filled for, whatever their outcomes.
        location: The path of a SQLite file on a local disk, which the first `add` makes. Or, with the `redis` extra, a
            URL such as "redis://:password@host:6379/0". Several stores share a Redis if their URLs end in `#NAME`.
        timeout: The seconds after which a store that does not answer is an error.

    Attributes:
        events: That declaration.

    Example:
        >>> import sparkfeat as sf
        >>> orders = sf.EventTable("orders", time="ordered", id="order")
        >>> spent = sf.Window(orders, by="user", column="price", functions=["sum"], windows=["7d"], name="spent")
        >>> store = sf.EventStore(sf.EventFeatures([spent], time="at"), "events.db")
        >>> store.add("orders", {"order": 1, "user": "ann", "ordered": "2024-07-01T09:00Z", "price": 4.0})
        >>> store.join([{"user": "ann", "at": "2024-07-03T12:00Z"}])["spent_sum_7d"].to_pylist()
        [4.0]
    """

    def __init__(self, events: EventFeatures, location: PathLike, *, timeout: float = 3.0) -> None:
        if not isinstance(events, EventFeatures):
            raise SparkfeatError(f"events must be an EventFeatures, but is a {type(events).__name__}.")
        if finite_number("timeout", timeout) <= 0:
            raise SparkfeatError(f"timeout must be above 0 seconds, but is {timeout!r}.")
        self.events = events
        self._client = Client(events, location, timeout)
        self._plan = self._client.plan

    def __repr__(self) -> str:
        return f"<EventStore at {self._client.database.name}>"

    def add(self, name: str | EventTable, data: Any, **options: Any) -> None:
        """Adds events to one table. They may come late, out of order, or again with the same `id` and time.

        Requests are refused until each table has had one `add` that ended, if only of no rows. Many events are written
        in several transactions. If that is cut short, add the same data again: no event then counts twice.

        Args:
            name: The table, or its name.
            data: One event as a dict, or anything that `sparkfeat.fit` takes. Files are streamed.
            options: The reading options of `sparkfeat.fit`.

        Example:
            >>> import sparkfeat as sf
            >>> brand = sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])
            >>> store = sf.EventStore(sf.EventFeatures([brand]), "events.db")
            >>> store.add("items", {"item": ["tea", "jam"], "brand": ["a", "b"]})
            >>> store.add("items", {"item": "oil", "brand": "c"})
            >>> store.join({"item": ["oil", "tea"]})["items_brand"].to_pylist()
            ['c', 'a']
        """
        table = self._table(name)
        if table is not None:
            data = [] if _is_blank_frame(data) else _as_table(data)
            add_chunks(self._client, table, table_batches(data, table, self._plan, options))

    def join(self, rows: Any, **options: Any) -> Any:
        """Adds the features to some rows. It gives what `EventFeatures.join` gives, less the outcomes.

        Args:
            rows: One row as a dict, or anything that `sparkfeat.fit` takes. They need the time and the keys.
            options: The reading options of `sparkfeat.fit`.

        Returns:
            As `EventFeatures.join`.

        Raises:
            SparkfeatError: If the store is unreachable, lacks a table, was filled for another declaration, has lost
                writes, or has been trimmed past a row's time.

        Example:
            >>> import pandas as pd
            >>> import sparkfeat as sf
            >>> brand = sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])
            >>> store = sf.EventStore(sf.EventFeatures([brand]), "events.db")
            >>> store.add("items", {"item": "tea", "brand": "a"})
            >>> store.join(pd.DataFrame({"item": ["tea"]}))
              item items_brand
            0  tea           a
        """
        opened = open_rows(_as_table(rows), self._plan, options)
        return opened.with_columns(added_columns(self._client, opened), ())

    def trim(self, before: Any) -> None:
        """Drops the events that no row from this time on can need. Requests for earlier times are then refused.

        What a window of the latest events, a `Recent` or an `AsOf` needs stays, however old it is. So does every event
        under a window "all".

        Args:
            before: A time, of the kind that the rows have.

        Example:
            >>> import sparkfeat as sf
            >>> orders = sf.Window(sf.EventTable("orders", time="day"), by="user", functions=["count"], windows=["7d"])
            >>> store = sf.EventStore(sf.EventFeatures([orders], time="day"), "events.db")
            >>> store.add("orders", {"user": ["ann", "ann"], "day": ["2024-01-01", "2024-07-01"]})
            >>> store.trim("2024-07-02")
            >>> store.join({"user": "ann", "day": "2024-07-02"})["orders_by_user_count_7d"].to_pylist()
            [1]
        """
        plan = self._plan
        if plan.time is None:
            raise SparkfeatError("No table has a time, so every row may be needed, and there is nothing to trim.")
        no_time = SparkfeatError(f"before must be a time, of the kind that {plan.time!r} holds, but is {before!r:.80}.")
        try:
            row = open_rows([dict.fromkeys(plan.row_needs()) | {plan.time: before}], plan)
        except SparkfeatError:  # It would speak of rows, and of reading options that `trim` does not take.
            raise no_time from None
        if row.columns[plan.time].null_count:
            raise no_time
        trim_store(self._client, row)

    def freshness(self) -> dict[str, Freshness | None]:
        """Says how fresh each table is.

        Returns:
            By the table's name, a named tuple of `latest_event`, which is when its latest event became known, and
            `last_added`, which is when it was last added to, in UTC. It is None for a table that was never given.

        Example:
            >>> import sparkfeat as sf
            >>> orders = sf.Window(sf.EventTable("orders", time="day"), by="user", functions=["count"], windows=["7d"])
            >>> store = sf.EventStore(sf.EventFeatures([orders], time="day"), "events.db")
            >>> store.freshness()
            {'orders': None}
            >>> store.add("orders", {"user": "ann", "day": "2024-07-01"})
            >>> store.freshness()["orders"].latest_event
            datetime.date(2024, 7, 1)
        """
        client, seen = self._client, self._client.writes_seen()
        state = client.checked_state(client.database.get([STATE])[0], seen)
        fresh: dict[str, Freshness | None] = {}
        for table in self._plan.tables:
            own = state.tables.get(table.name) if state else None
            if own is None or own.added_at is None:
                fresh[table.name] = None
                continue
            clock = table.known_at or table.time
            type_ = type_name(read_schema(own.schema).field(clock).type) if clock else "null"
            latest = None if own.latest is None else client.as_time(own.latest, type_)
            fresh[table.name] = Freshness(latest, datetime.datetime.fromtimestamp(own.added_at, datetime.UTC))
        return fresh

    def clear(self) -> None:
        """Deletes every event, whichever declaration the store was filled for. It can then be filled anew.

        Example:
            >>> import sparkfeat as sf
            >>> brand = sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])
            >>> store = sf.EventStore(sf.EventFeatures([brand]), "events.db")
            >>> store.add("items", {"item": "tea", "brand": "a"})
            >>> store.clear()
            >>> store.freshness()
            {'items': None}
        """
        self._client.clear()

    def _table(self, name: str | EventTable) -> EventTable | None:
        """None for a table that only outcomes read."""
        name = name.name if isinstance(name, EventTable) else name
        known = [table.name for table in self.events.tables]
        if name not in known:
            raise SparkfeatError(f"The declaration has no table {name!r:.80}. {suggest(name, known)}")
        return next((table for table in self._plan.tables if table.name == name), None)


def _as_table(data: Any) -> Any:
    """A dict is one row if any of its values is no list."""
    if not isinstance(data, Mapping):
        return data
    return data if all(map(_is_column, data.values())) else [data]


def _is_blank_frame(data: Any) -> bool:
    """A frame that was made from no records has no columns either."""
    is_frame = is_pandas(data, "DataFrame") or is_polars(data, "DataFrame") or isinstance(data, pa.Table)
    return is_frame and data.shape == (0, 0)


def _is_column(values: Any) -> bool:
    is_series = is_pandas(values, "Series") or is_pandas(values, "Index") or is_polars(values, "Series")
    return is_series or isinstance(values, list | tuple | range | np.ndarray | pa.Array | pa.ChunkedArray)
