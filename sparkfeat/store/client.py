"""`Client`: one process's view of a store. Its checks keep a store from answering from nothing.

Every read and write goes through the store's `State`. A client remembers how many writes it has seen there, and so
notices a database that has gone back to an earlier snapshot, or has come back empty. It goes on with
a store that was begun anew only if that followed a `clear`.
"""

import contextlib
import datetime
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparkfeat.columns.types import PER_SECOND, family
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import EventTable
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.plan import NO_TIME
from sparkfeat.events.tables import LocalTable
from sparkfeat.storage.files import damaged
from sparkfeat.storage.paths import PathLike
from sparkfeat.store.databases import Changes, Get, Sqlite, open_database
from sparkfeat.store.feeds import StoredFeed, stored_feeds
from sparkfeat.store.schemas import read_schema, require_spelled_keys, stored_types
from sparkfeat.store.state import CLEARED, STATE, State, read_state

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Client:
    """A copy that is sent to another process writes only to the store that this one has written to."""

    def __init__(self, events: EventFeatures, location: PathLike, timeout: float) -> None:
        if events.outcomes == events.columns:
            raise SparkfeatError("The declaration has only outcomes, which no store serves. Use its join.")
        self._served = events._without_outcomes
        self.plan = self._served._plan
        self.declaration = declaration_of(events)
        self.timeout = timeout
        self.database = open_database(location, timeout)
        self.where = f"The event store {self.database.name}"
        self._location = self.database.path if isinstance(self.database, Sqlite) else location
        self._feeds: dict[tuple[str, str, bool], list[StoredFeed]] = {}
        self._checked_types: set[tuple[Any, ...]] = set()
        self._writes_seen: dict[str, int] = {}  # By the store's id.
        self._ids_with_losses: set[str] = set()
        self._written_id: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        known = {"_written_id": self._written_id, "_writes_seen": self.writes_seen()}
        return Client, (self._served, self._location, self.timeout), known

    def writes_seen(self) -> dict[str, int]:
        """Take it before the state is read, since another thread may see a later state meanwhile."""
        return dict(self._writes_seen)

    def checked_state(self, content: bytes | None, seen: Mapping[str, int]) -> State | None:
        """None if there is no store."""
        if content is None:
            return None
        state = read_state(content, self.where)
        if state.declaration != self.declaration:
            how = difference(state.declaration, self.declaration)
            raise SparkfeatError(f"{self.where} was filled for another declaration: {how}. Fill a new store.")
        if state.has_lost_writes or state.writes < seen.get(state.id, 0):
            self._ids_with_losses.add(state.id)
        if state.id in self._ids_with_losses:
            raise self._lost_writes()
        if seen and state.id not in seen and not state.follows_clear:
            raise self._emptied()
        self.note_writes(state.id, state.writes)
        return state

    def filled_state(self, content: bytes | None, seen: Mapping[str, int]) -> State:
        """The state of a store that has been given every table."""
        state = self.checked_state(content, seen)
        if state is None:
            raise self._no_store(seen)
        missing = [table for table in self.plan.tables if not state.is_given(table.name)]
        if missing:
            raise self._never_given(missing, state)
        return state

    def require_store(self) -> None:
        """It only reads, and so makes no file."""
        seen = self.writes_seen()
        if self.database.get([STATE]) == [None]:
            raise self._no_store(seen)

    def update(self, change: Callable[[State, Get], tuple[State, Changes]], creates: bool) -> State:
        """Makes one transaction, and returns the state after it."""
        stored: list[State] = []

        def checked_change(get: Get) -> Changes:
            seen, written_id = self.writes_seen(), self._written_id
            content, cleared = get([STATE, CLEARED])
            found = read_state(content, self.where) if content else None
            if found and (found.writes < seen.get(found.id, 0) or found.id in self._ids_with_losses):
                stored.append(replace(found, has_lost_writes=True))  # Every reader must learn of it.
                return {STATE: stored[-1].next_bytes()}
            if written_id not in (None, found and found.id) or (seen and not found and not cleared):
                raise self._emptied()
            state = self.checked_state(content, seen)
            if state is None and not creates:
                raise self._never_given(self.plan.tables)
            with self.reading():
                state, changes = change(state or State(self.declaration, follows_clear=bool(cleared)), get)
            stored.append(state)
            return {**changes, STATE: state.next_bytes()}

        self.database.update(checked_change)
        state = stored[-1]
        if state.has_lost_writes:
            raise self._lost_writes()
        self._written_id = state.id
        self.note_writes(state.id, state.writes + 1)
        return state

    def clear(self) -> None:
        self.database.clear()
        self.database.update(lambda get: {CLEARED: b"1"})
        self._written_id = None

    def feeds_of(self, table: EventTable, state: State, for_dates: bool) -> list[StoredFeed]:
        key = (table.name, state.tables[table.name].schema, for_dates)
        if key not in self._feeds:
            self._feeds[key] = stored_feeds(self.plan, table, read_schema(key[1]), for_dates)
        return self._feeds[key]

    def all_feeds_of(self, table: EventTable, state: State) -> list[StoredFeed]:
        """Where an event with a date is placed depends on whether the rows have dates too, so it is kept both ways."""
        if table.name not in state.tables:
            return []
        both = [*self.feeds_of(table, state, for_dates=False), *self.feeds_of(table, state, for_dates=True)]
        return list({feed.label: feed for feed in both}.values())

    def times_of(self, rows: LocalTable, state: State) -> np.ndarray:
        """It refuses rows whose types do not suit the stored tables."""
        key = (*rows.types.values(), rows.untyped, *(table.schema for table in state.tables.values()))
        if key not in self._checked_types:
            tables = {table: dict.fromkeys(self.plan.table_needs(table), "null") for table in self.plan.tables}
            given = [table for table in tables if table.name in state.tables]
            schemas = {table: read_schema(state.tables[table.name].schema) for table in given}
            tables |= {table: stored_types(schema) for table, schema in schemas.items()}
            for step in self.plan.passes(rows.types, tables):
                for table, schema in schemas.items():
                    require_spelled_keys(step, table, schema)
            self._checked_types.add(key)
        if self.plan.time is None:
            return np.full(rows.length, NO_TIME)
        return rows.microseconds(self.plan.time, self.plan.unit, NO_TIME)

    def as_time(self, microseconds: int, type_: str) -> Any:
        """The inverse of `LocalTable.microseconds`."""
        if family(type_) == "number":
            whole, rest = divmod(microseconds * PER_SECOND[self.plan.unit or "us"], SECOND)
            return whole + rest / SECOND if rest else whole
        moment = _EPOCH + datetime.timedelta(microseconds=microseconds)
        return {"date": moment.date(), "timestamp": moment}.get(type_, moment.replace(tzinfo=None))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around the decoding of stored values."""
        try:
            yield
        except SparkfeatError:
            raise
        except (ValueError, struct.error) as error:
            raise damaged(self.where, str(error)) from error

    def note_writes(self, store_id: str, writes: int) -> None:
        """From now on, that store has lost writes if it has had fewer."""
        self._writes_seen[store_id] = max(writes, self._writes_seen.get(store_id, 0))

    def _lost_writes(self) -> SparkfeatError:
        return SparkfeatError(
            f"{self.where} has lost writes, as Redis does when it restarts from an older snapshot. Call clear(), and "
            "add every table again. With `appendonly yes` and `appendfsync always`, Redis loses none."
        )

    def _emptied(self) -> SparkfeatError:
        return SparkfeatError(
            f"{self.where} has been emptied since this EventStore used it, so newer events alone would give wrong "
            "features. Call clear(), and add every table again. If that has been done, open the store anew."
        )

    def _no_store(self, seen: Mapping[str, int]) -> SparkfeatError:
        """A store that is gone needs a `clear` before its new fill, or this client would refuse that one too."""
        is_gone = seen and self.database.get([CLEARED]) == [None]
        return self._emptied() if is_gone else self._never_given(self.plan.tables)

    def _never_given(self, tables: Sequence[EventTable], state: State | None = None) -> SparkfeatError:
        begun = [name for name, table in state.tables.items() if table.is_half_filled] if state else []
        if begun:
            return SparkfeatError(
                f"{self.where} has only part of the table {listed(begun)}: its first backfill has not ended. Wait for "
                "it, or make it again if it was cut short. To fill the store in another way, call clear() first."
            )
        return SparkfeatError(
            f"{self.where} has never been given the table {listed(table.name for table in tables)}. Check the "
            f"location, or add that table. If it has no rows yet, call add({tables[0].name!r}, [])."
        )


def declaration_of(events: EventFeatures) -> dict[str, Any]:
    """As a store keeps it. It is the same for all the declarations that one store serves."""
    served = events._without_outcomes
    return served.to_dict() | {"delay": f"{served._plan.delay}us"}


def difference(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    name = next(name for name in [*given, *stored] if stored.get(name) != given.get(name))
    was: Any = stored.get(name)
    now: Any = given.get(name)
    if name == "entries":
        was, now = next(pair for pair in zip([*was, None], [*now, None], strict=False) if pair[0] != pair[1])
    return f"under {name!r} it has {was!r:.300}, where this one has {now!r:.300}"
