"""Answers a request from the store.

It reads the tails and the indexes of the rows' keys, opens the blocks that a window cuts, and runs the kernels of
`EventFeatures.join` on those events. The other blocks add their summaries.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import list_offsets
from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.events.kernels import Column, Latest, to_arrow, wanted_by
from sparkfeat.events.local import require_one_unit
from sparkfeat.events.plan import NO_TIME
from sparkfeat.events.summaries import count_distinct, repeats
from sparkfeat.events.tables import LocalRows
from sparkfeat.events.timeline import Timeline, sort_order, without_nan
from sparkfeat.events.windows import Aggregates, by_function
from sparkfeat.store.client import Client
from sparkfeat.store.databases import Database
from sparkfeat.store.feeds import FIRST, StoredFeed, key_names
from sparkfeat.store.state import STATE, State


def added_columns(client: Client, rows: LocalRows) -> dict[str, pa.Array]:
    """The columns of all the entries, in their order and in that of the rows."""
    client.plan.require_new_names(rows.names)
    require_one_unit(client.plan, rows, {})
    seen, snapshot = client.writes_seen(), Snapshot(client.database)
    deadline = time.monotonic() + client.timeout
    attempts = 0
    while True:
        try:
            with client.reading():
                return _read(client, rows, snapshot, seen)
        except _ChangedError:
            attempts += 1
            if attempts > 3 and time.monotonic() > deadline:  # One attempt at many rows may outlast the timeout.
                message = f"{client.where} kept changing while these rows were looked up. Give fewer at a time."
                raise StoreError(message) from None


def _read(client: Client, rows: LocalRows, snapshot: "Snapshot", seen: Mapping[str, int]) -> dict[str, pa.Array]:
    plan = client.plan
    state = client.filled_state(snapshot.state(), seen)
    times = client.times_of(rows, state)
    _require_untrimmed(client, state, rows, times)
    for_dates = rows.types.get(str(plan.time)) == "date"
    waiting = [feed for table in plan.tables for feed in client.feeds_of(table, state, for_dates)]
    columns = dict(rows.columns)
    while waiting:  # A feed that reads a column which another adds waits for the next round.
        ready = [feed for feed in waiting if {*feed.step.keys, *feed.step.own_columns} <= columns.keys()]
        waiting = [feed for feed in waiting if feed not in ready]
        requests = [_Request(feed, columns, times) for feed in ready]
        snapshot.get([name for request in requests for name in request.names])
        _require_same_layout(client, state, snapshot, seen)
        snapshot.get([name for request in requests for name in request.blocks_to_read(snapshot)])
        _require_same_layout(client, state, snapshot, seen)
        for request in requests:
            columns |= request.columns(snapshot)
    return {name: columns[name] for name in plan.columns}


def _require_untrimmed(client: Client, state: State, rows: LocalRows, times: np.ndarray) -> None:
    if state.trimmed_before is None:
        return
    is_early = (times < state.trimmed_before) & (times != NO_TIME)
    if is_early.any():
        clock = str(client.plan.time)
        first = client.as_time(state.trimmed_before, rows.types[clock])
        raise SparkfeatError(
            f"A row has {clock}={rows.columns[clock][int(is_early.argmax())]}, but the event store "
            f"{client.database.name} was trimmed for rows from {first} on. For earlier ones, join the tables."
        )


def _require_same_layout(client: Client, state: State, snapshot: "Snapshot", seen: Mapping[str, int]) -> None:
    """The snapshot may be of a later moment than the state with which the request began."""
    if client.filled_state(snapshot.state(), seen).layout != state.layout:
        raise _ChangedError


class _ChangedError(Exception):
    """A writer has changed what the request had read. It starts again, with the snapshot that it has now."""


class Snapshot:
    """Reads entries in several steps, as they all were at one moment.

    Each step reads the store's state too. If that is another, everything so far is read again in one step. Usually the
    writer has changed other keys, and the request goes on.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._entries: dict[bytes, bytes | None] = {}

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        missing = [name for name in names if name not in self._entries]
        if missing:
            found = self._read([STATE, *missing])
            if self._entries.get(STATE, found[STATE]) != found[STATE]:
                earlier, self._entries = self._entries, self._read([*self._entries, *missing])
                del earlier[STATE]
                if not earlier.items() <= self._entries.items():
                    raise _ChangedError
            else:
                self._entries |= found
        return [self._entries[name] for name in names]

    def state(self) -> bytes | None:
        return self.get([STATE])[0]

    def _read(self, names: Sequence[bytes]) -> dict[bytes, bytes | None]:
        return dict(zip(names, self._database.get(names), strict=True))


class _Request:
    """The rows of a request, as one feed looks them up."""

    def __init__(self, feed: StoredFeed, columns: Mapping[str, pa.Array], times: np.ndarray) -> None:
        self._feed = feed
        groups, self._keys = key_names(feed.row_keys(columns))
        groups[groups < 0] = len(self._keys)  # A group with no events.
        self._order = sort_order(groups, times)
        own = {name: without_nan(columns[name]) for name in feed.step.own_columns}
        self._rows = Timeline(groups, times, own).take(self._order)
        self.names = [*feed.tail_names(self._keys), *feed.index_names(self._keys)]  # What it reads first.

    def blocks_to_read(self, snapshot: Snapshot) -> list[bytes]:
        feed, values = self._feed, snapshot.get(self.names)
        self._tails, indexes = values[: len(self._keys)], values[len(self._keys) :]
        self._events = feed.read_events(self._tails)
        self._index = feed.read_index(indexes) if any(indexes) else None
        self._blocks: list[bytes] = []
        if self._index is not None:
            self._is_opened = _blocks_to_open(feed, self._index, self._events, self._rows)
            opened = self._index.select([]).where(self._is_opened)
            self._blocks, self._block_groups = feed.block_names(self._keys, opened), opened.groups
        return self._blocks

    def columns(self, snapshot: Snapshot) -> dict[str, pa.Array]:
        """Of all the feed's entries, in the order of the rows."""
        feed, events, kernels = self._feed, self._events, None
        if self._blocks:
            values = [*snapshot.get(self._blocks), *self._tails]
            if None in values[: len(self._blocks)]:
                raise ValueError("a block is missing")
            groups = np.append(self._block_groups, np.arange(len(self._keys)))
            order = np.argsort(groups, kind="stable")
            events = feed.read_events([values[number] for number in order], groups[order])
        if self._index is not None:
            kernels = [
                kernel if isinstance(kernel, Latest) else _WithBlocks(feed, number, self._index, ~self._is_opened)
                for number, kernel in enumerate(feed.lookup.kernels)
            ]
        found = feed.lookup.compute(events.select(feed.feed.columns), self._rows, kernels)
        places = np.argsort(self._order)
        names = [output.name for entry in feed.feed.entries for output in entry._outputs]
        return {name: _in_order(column, places) for name, column in zip(names, found, strict=True)}


def _in_order(column: Column, places: np.ndarray) -> pa.Array:
    return column.take(places) if isinstance(column, pa.Array) else to_arrow(column[places])


def _blocks_to_open(feed: StoredFeed, index: Timeline, tails: Timeline, rows: Timeline) -> np.ndarray:
    """Those that a row's time or the start of a window cuts, and those of which an entry needs more than a summary."""
    firsts, groups = np.append(index.columns[FIRST].to_numpy(), 0), np.append(index.groups, -1)

    def around(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many blocks lie wholly before each time, and how many at least in part."""
        whole = index.before(rows.groups, times)
        return whole, whole + ((groups[whole] == rows.groups) & (firsts[whole] < times))

    key_starts = index.group_starts(rows.groups)
    whole, stops = around(rows.times)
    is_opened = np.zeros(len(index), bool)
    for number, kernel in enumerate(feed.lookup.kernels):
        wanted = feed.wanted(index, number)
        needs_events = isinstance(kernel, Latest) or "distinct" in kernel.functions
        spans = [(whole, stops)]
        for window in [kernel.max_length] if isinstance(kernel, Latest) else kernel.windows:
            if isinstance(window, int):
                # It is not yet known how many events of a block that the row's time cuts lie before it.
                own = wanted_by(feed.feed.entries[number], tails)
                rest = window - (own.before(rows.groups, rows.times) - own.group_starts(rows.groups))
                counts = list_offsets(wanted)
                start = np.maximum(np.searchsorted(counts, counts[whole] - rest, side="right") - 1, key_starts)
                stop = np.minimum(np.searchsorted(counts, counts[stops] - rest), stops)
            elif window == "all":
                start = stop = key_starts
            else:
                assert isinstance(kernel, Aggregates)
                start, stop = around(rows.times - kernel.durations[window])
            spans.append((start, stops if needs_events else stop))
        is_opened |= _covered(len(index), spans) & (wanted > 0)
    return is_opened


def _covered(length: int, spans: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Which indices are in any of the spans."""
    starts, stops = (np.concatenate(bounds) for bounds in zip(*spans, strict=True))
    changes = np.bincount(np.minimum(starts, stops), minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return np.cumsum(changes[:length]) > 0


@dataclass(frozen=True)
class _WithBlocks:
    """The kernel of a `Window`, where each closed block lies wholly inside a window or wholly outside it."""

    feed: StoredFeed
    number: int
    index: Timeline
    is_closed: np.ndarray

    def compute(self, events: Timeline, rows: Timeline) -> Sequence[Column]:
        kernel, index = self.feed.lookup.kernels[self.number], self.index
        assert isinstance(kernel, Aggregates)
        series, blocks = kernel.series(events), self.feed.summaries(index, self.number, self.is_closed)
        pairs = repeats(series.values) if "distinct" in kernel.functions else None
        stops, block_stops = events.before(rows.groups, rows.times), index.before(rows.groups, rows.times)
        by_window = []
        for window in kernel.windows:
            if isinstance(window, int):
                starts, block_starts = self._starts_of_latest(window, events, rows, stops, block_stops)
            else:
                starts, block_starts = (
                    kernel.starts(window, events, rows, stops),
                    kernel.starts(window, index, rows, stops),
                )
            summary = blocks.summarise(block_starts, block_stops).merge(series.summarise(starts, stops))
            distinct = count_distinct(pairs, series.indices(starts), series.indices(stops)) if pairs else None
            by_window.append(kernel.results(summary, distinct, rows))
        return by_function(by_window)

    def _starts_of_latest(
        self, count: int, events: Timeline, rows: Timeline, stops: np.ndarray, block_stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """It numbers the opened events and those of the closed blocks together, in the order of their times."""
        index = self.index
        in_blocks = list_offsets(self.feed.wanted(index, self.number) * self.is_closed)
        of_events = np.arange(len(events)) + in_blocks[index.before(events.groups, events.times)]
        of_blocks = in_blocks[:-1] + events.before(index.groups, index.times + 1)
        first = stops + in_blocks[block_stops] - count
        starts = np.maximum(np.searchsorted(of_events, first), events.group_starts(rows.groups))
        return starts, np.searchsorted(of_blocks, first).clip(index.group_starts(rows.groups), block_stops)
