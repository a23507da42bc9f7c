"""Cuts an `add` or a `trim` into transactions. An event goes into all the feeds of its table in the same one."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.events.conditions import matches
from sparkfeat.events.entries import AsOf, EventTable
from sparkfeat.events.local import places_of, require_one_unit
from sparkfeat.events.plan import NO_TIME
from sparkfeat.events.tables import LocalTable
from sparkfeat.events.timeline import Timeline, sort_order, without_nan
from sparkfeat.sources.base import joined
from sparkfeat.storage.digests import table_digest
from sparkfeat.store.client import Client
from sparkfeat.store.databases import Changes, Get
from sparkfeat.store.feeds import COPY, StoredFeed, key_names
from sparkfeat.store.schemas import in_stored_types, read_schema, schema_text
from sparkfeat.store.state import State, TableState
from sparkfeat.store.writing import NewClashError, TooManyBlocksError, add_events, trim_events

_TRANSACTION_EVENTS = 1 << 15
_CHUNK_BYTES = 32 << 20


def add_chunks(client: Client, table: EventTable, batches: Iterable[LocalTable]) -> None:
    """One `add`, which has at least one batch.

    An event with no id is a new one, however like another it is. But an `add` of several transactions may be cut short
    and made again. So there the numbers that tell events apart come from the data, and are the same the next time.
    """
    chunks = in_chunks(batches)
    chunk, number = next(chunks, None), 0
    while chunk is not None:
        following = next(chunks, None)
        if number == 0 and following is None and chunk.length <= _TRANSACTION_EVENTS:
            first = int(np.random.default_rng().integers(2**62))
            with contextlib.suppress(TooManyBlocksError):
                copies = first + np.arange(chunk.length)
                write_chunk(client, table, chunk, copies, ends=True, is_live=True, is_alone=True)
                return
        first = int(table_digest(pa.table(dict(chunk.columns)))[:15], 16) + (number << 32)
        write_chunk(client, table, chunk, first + np.arange(chunk.length), ends=following is None)
        chunk, number = following, number + 1


def in_chunks(batches: Iterable[LocalTable]) -> Iterator[LocalTable]:
    """Joins batches, so that a key which is in many of them is written fewer times."""
    waiting: list[LocalTable] = []
    size = 0

    def chunk() -> LocalTable:
        columns = {name: joined(name, [batch.columns[name] for batch in waiting]) for name in waiting[0].columns}
        return replace(waiting[0], columns=columns)

    for batch in batches:
        waiting.append(batch)
        size += sum(max(values.nbytes, 8 * len(values)) for values in batch.columns.values())
        if size >= _CHUNK_BYTES:
            yield chunk()
            waiting, size = [], 0
    if waiting:
        yield chunk()


def write_chunk(
    client: Client,
    table: EventTable,
    events: LocalTable,
    copies: np.ndarray,
    ends: bool,
    is_live: bool = False,
    is_alone: bool = False,
    rivals: Sequence[int] = (),
    is_trial: bool = False,
) -> list[State]:
    """Adds events, in as many transactions as they need, and returns the state after each.

    Args:
        copies: For each event with no id, an int64 that tells it from its equals, and is the same if it comes again.
        ends: Whether the table then counts as given.
        is_live: Whether they are of a stream or of a small `add`, which cannot vouch for an unfinished first backfill.
        is_alone: Whether they are a whole `add`, which must take one transaction or raise `TooManyBlocksError`.
        rivals: An event with no id is refused if it equals a stored one whose copy has one of these signs.
        is_trial: If so, the events are only checked.
    """
    require_one_unit(client.plan, None, {table: events})
    columns = {name: without_nan(values) for name, values in events.columns.items()}
    if table.id is not None:
        copies = np.where(as_mask(columns[table.id].is_valid()), 0, copies)
    order = np.arange(events.length)
    if events.length > _TRANSACTION_EVENTS:  # A transaction is quickest with few keys, and a short period of each.
        entry = next(entry for entry in client.plan.entries if entry.table == table)
        groups, keys = key_names([(name, columns[name]) for name in entry.by.values()])
        # In the order of their names, the same keys share a transaction each time, and so share SQLite's pages.
        ranks = np.argsort(pc.sort_indices(pa.array(keys, pa.large_binary())).to_numpy())
        groups = np.append(ranks, -1)[groups]
        clock = table.known_at or table.time
        order = sort_order(groups + 1, events.microseconds(clock, client.plan.unit, 0) if clock else order)
    waiting = np.array_split(order, max(1, -(-len(order) // _TRANSACTION_EVENTS)))[::-1]
    states = []
    while waiting:
        indices = waiting.pop()
        part = replace(events, columns={name: values.take(indices) for name, values in columns.items()})
        try:
            is_last = ends and not waiting
            states.append(_write_part(client, table, part, copies[indices], is_last, is_live, rivals, is_trial))
        except TooManyBlocksError:
            if is_alone:
                raise
            waiting += np.array_split(indices, 2)[::-1]
    return states


def _write_part(
    client: Client,
    table: EventTable,
    given: LocalTable,
    copies: np.ndarray,
    ends: bool,
    is_live: bool,
    rivals: Sequence[int],
    is_trial: bool,
) -> State:
    def change(state: State, get: Get) -> tuple[State, Changes]:
        earlier = state.tables.get(table.name, TableState(schema_text(pa.schema([]))))
        columns, schema = in_stored_types(given, read_schema(earlier.schema), table, client.plan)
        events = replace(given, columns=columns)
        later = replace(earlier, schema=schema_text(schema))
        if ends and not (is_live and earlier.is_half_filled):
            later = replace(later, added_at=time.time(), is_half_filled=False)
        elif not is_live and earlier.added_at is None:
            later = replace(later, is_half_filled=True)
        changes: dict[bytes, bytes | None] = {}
        for feed in client.all_feeds_of(table, state.with_table(table.name, later)):
            changes |= _changes_of(feed, events, copies, get, client.plan.unit, rivals)
        if is_trial:
            return state, {}
        clock = table.known_at or table.time
        if clock and events.columns[clock].null_count < events.length:
            latest = int(events.microseconds(clock, client.plan.unit, NO_TIME).max())
            later = replace(later, latest=latest if earlier.latest is None else max(latest, earlier.latest))
        return state.with_table(table.name, later), changes

    return client.update(change, creates=True)


def _changes_of(
    stored: StoredFeed, table: LocalTable, copies: np.ndarray, get: Get, unit: str | None, rivals: Sequence[int]
) -> Changes:
    """Only the events that some row could see are kept."""
    feed = stored.feed
    places, is_kept = places_of(feed, table, unit)
    for name in feed.keys:
        is_kept = is_kept & as_mask(table.columns[name].is_valid())
    if all(entry.where for entry in feed.entries):
        is_kept &= np.logical_or.reduce([matches(entry.where, table.columns) for entry in feed.entries])
    indices = np.flatnonzero(is_kept)
    if not len(indices):
        return {}
    groups, keys = key_names([(name, table.columns[name].take(indices)) for name in feed.keys])
    columns = {name: table.columns[name].take(indices) for name in feed.columns}
    columns[COPY] = pa.array(copies[indices] * (feed.kind is not AsOf))  # Equal versions are one.
    try:
        return add_events(stored, get, keys, Timeline(groups, places[indices], columns), rivals)
    except NewClashError as error:
        event = int(indices[error.event])
        identity = {name: table.columns[name][event].as_py() for name in [*feed.keys, *feed.identity]}
        raise error.clash.explained(identity) from None


def trim_store(client: Client, row: LocalTable) -> None:
    """Trims for the time of this one row. Earlier rows are refused before any event goes."""
    require_one_unit(client.plan, row, {})
    client.require_store()

    def refuse_earlier_rows(state: State, _: Get) -> tuple[State, Changes]:
        [before] = client.times_of(row, state).tolist()
        earlier = NO_TIME if state.trimmed_before is None else state.trimmed_before
        return replace(state, trimmed_before=max(before, earlier)), {}

    state = client.update(refuse_earlier_rows, creates=False)
    for table in client.plan.tables:
        for number, feed in enumerate(client.all_feeds_of(table, state)):
            for names in client.database.names(feed.tail_prefix):
                _trim_keys(client, table, number, [name.removeprefix(feed.tail_prefix) for name in names])
    client.database.shrink()


def _trim_keys(client: Client, table: EventTable, number: int, keys: Sequence[bytes]) -> None:
    def change(state: State, get: Get) -> tuple[State, Changes]:
        assert state.trimmed_before is not None
        return state, trim_events(client.all_feeds_of(table, state)[number], get, keys, state.trimmed_before)

    client.update(change, creates=False)
