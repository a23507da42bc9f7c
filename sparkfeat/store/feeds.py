"""`StoredFeed`: how the events of one feed lie in the store, key by key.

A key's latest events are its *tail*. Most keys have nothing else. When a tail outgrows 100 events, or the square root
of the key's events, its older part becomes *blocks* of about that size, which are cut between two times. The key's
*index* has a row for each block, with its period and its `Summary` for each entry:

    events    a b c | d e f | g h i | j k
              block   block   block   tail
    a window      [-------------------)       opens the first block, and takes two summaries and some of the tail

So a request reads about the square root of a key's events, whatever its windows are. An event that comes late goes into
its block, whose summary is made again.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import list_offsets
from sparkfeat.columns.keys import KEY_TYPE, read_keys
from sparkfeat.columns.types import type_name
from sparkfeat.events.entries import AsOf, Entry, EventTable
from sparkfeat.events.exact import Exact
from sparkfeat.events.kernels import Lookup
from sparkfeat.events.plan import Pass, Plan
from sparkfeat.events.summaries import Decayed, Summary, SummarySeries
from sparkfeat.events.timeline import Timeline
from sparkfeat.events.untyped import Untyped, keys_of_text, met
from sparkfeat.events.windows import Aggregates
from sparkfeat.store.records import Records, read_records
from sparkfeat.store.schemas import stored_types

COPY = "\0copy"  # It tells equal events with no id apart. Two with the same number here are one that came twice.

# The columns of an index, besides those of each entry. The time of a row is that of its block's last event.
FIRST, SIZE = "first", "size"

_EXACT_FIELDS = ("total", "squares")
_DECAYED_FIELDS = ("decayed", "weights")


class StoredFeed:
    """The names and the values of a feed's entries in the database.

    Args:
        label: It is in each name, and tells this feed from the store's others.
        step: A pass that has only this feed.
        schema: The types of the table's columns.
    """

    def __init__(self, label: str, step: Pass, schema: pa.Schema) -> None:
        self.label = label
        self.step = step
        self.feed = feed = step.feeds[0]
        self.lookup = Lookup(feed)
        types = stored_types(schema)
        # The keys for which a file's text is read as the table's type.
        self._typed_keys = {
            own: type_
            for own, theirs, type_ in zip(step.keys, feed.keys, step.key_types, strict=True)
            if not met(Untyped("string"), types[theirs]) & {"string", "null"}
        }
        self.tail_prefix, self._index_prefix, self._block_prefix = (f"{part}{label}:".encode() for part in "tib")
        self._event_types = {name: schema.field(name).type for name in feed.columns} | {COPY: pa.int64()}
        self._index_types = {FIRST: pa.int64(), SIZE: pa.int64()}
        for number, kernel in enumerate(self.lookup.kernels):
            own = _summary_types(kernel, self._event_types) if isinstance(kernel, Aggregates) else {}
            self._index_types |= {f"{number}.{name}": type_ for name, type_ in {"wanted": pa.int64(), **own}.items()}

    def row_keys(self, columns: Mapping[str, pa.Array]) -> list[tuple[str, pa.Array]]:
        """What `key_names` takes. The plan has refused text beside other keys, unless its file has no types."""
        keys = {name: columns[name] for name in self.step.keys}
        for name, type_ in self._typed_keys.items():
            if type_name(keys[name].type) == "string":
                keys[name] = keys_of_text(keys[name], type_, f"{name!r} of the rows")
        return list(keys.items())

    def tail_names(self, keys: Sequence[bytes]) -> list[bytes]:
        return [self.tail_prefix + key for key in keys]

    def index_names(self, keys: Sequence[bytes]) -> list[bytes]:
        return [self._index_prefix + key for key in keys]

    def block_names(self, keys: Sequence[bytes], index: Timeline) -> list[bytes]:
        pairs = zip(index.groups.tolist(), index.times.tolist(), strict=True)
        return [self._block_prefix + struct.pack(">q", time) + keys[group] for group, time in pairs]

    def read_events(self, values: Sequence[bytes | None], groups: np.ndarray | None = None) -> Timeline:
        """Tails or blocks, in the order of the timeline. By default each is of the next group."""
        return _read_timeline(values, groups, self._event_types)

    def read_index(self, values: Sequence[bytes | None], groups: np.ndarray | None = None) -> Timeline:
        return _read_timeline(values, groups, self._index_types)

    def event_records(self, events: Timeline) -> Records:
        return Records([pa.array(events.times), *(events.columns[name] for name in self._event_types)])

    def index_records(self, index: Timeline) -> Records:
        return Records([pa.array(index.times), *(index.columns[name] for name in self._index_types)])

    def summarise(self, events: Timeline, starts: np.ndarray, stops: np.ndarray) -> Timeline:
        """The rows of an index, for these spans of the events as blocks."""
        groups, firsts, lasts = events.groups[starts], events.times[starts], events.times[stops - 1]
        columns = {FIRST: pa.array(firsts), SIZE: pa.array(stops - starts)}
        wanted = self.lookup.events_of_entries(events.select(self.feed.columns))
        for number, (kernel, own) in enumerate(zip(self.lookup.kernels, wanted, strict=True)):
            own_starts, own_stops = own.before(groups, firsts), own.before(groups, lasts + 1)
            found = {"wanted": pa.array(own_stops - own_starts)}
            if isinstance(kernel, Aggregates):
                found |= _summary_columns(kernel.series(own).summarise(own_starts, own_stops), kernel)
            columns |= {f"{number}.{name}": values for name, values in found.items()}
        return Timeline(groups, lasts, columns)

    def wanted(self, index: Timeline, number: int) -> np.ndarray:
        """How many events of each block meet the `where` of the entry with this number."""
        return index.columns[f"{number}.wanted"].to_numpy()

    def summaries(self, index: Timeline, number: int, is_closed: np.ndarray) -> SummarySeries:
        """Those of one entry, for the blocks that were not opened. The others count as empty."""
        kernel = self.lookup.kernels[number]
        assert isinstance(kernel, Aggregates)
        counts = is_closed & (index.columns[f"{number}.count"].to_numpy() > 0)
        chosen = np.flatnonzero(counts)
        found: dict[str, Any] = {}
        for name in ["count", "last_time", *kernel.fields]:
            if name in _DECAYED_FIELDS:
                parts = (
                    _read_exact(index.columns[f"{number}.{name}.{part}"], chosen) for part in ("latest", "previous")
                )
                found[name] = Decayed(np.zeros(0), *parts)  # The epochs follow from the last times.
            elif name in _EXACT_FIELDS:
                found[name] = _read_exact(index.columns[f"{number}.{name}"], chosen)
            else:
                values = index.columns[f"{number}.{name}"]
                found[name] = values.take(chosen) if name == "last" else values.to_numpy()[chosen]
        return SummarySeries(counts, Summary(**found), kernel.fields, kernel.half_life)


def stored_feeds(plan: Plan, table: EventTable, schema: pa.Schema, for_dates: bool) -> list[StoredFeed]:
    """The feeds of a table, for rows whose times are dates or for others. It refuses types that do not suit them.

    The entries of one kind and with the same keys share a feed, unless one must wait for a column that another adds.
    """
    types = stored_types(schema)
    for_dates = for_dates and types.get(table.known_at or table.time or "") == "date"
    rounds: dict[str, int] = {}  # For each added column, how many rounds of reading come before it.
    alike: dict[Any, list[Entry]] = {}
    for entry in plan.entries:
        earlier = max(rounds.get(name, -1) for name in entry._row_columns) + 1
        rounds |= {output.name: earlier for output in entry._outputs}
        if entry.table == table:
            alike.setdefault((frozenset(entry.by.items()), isinstance(entry, AsOf), earlier), []).append(entry)
    feeds = []
    for entries in alike.values():
        rows = dict.fromkeys((name for entry in entries for name in entry._row_columns), "null")
        rows[str(plan.time)] = "date" if for_dates else "null"
        [step] = replace(plan, entries=entries).passes(rows, {table: types})
        feeds.append(StoredFeed(f"{plan.entries.index(entries[0])}{'d' * for_dates}", step, schema))
    return feeds


def key_names(columns: Sequence[tuple[str, pa.Array]]) -> tuple[np.ndarray, list[bytes]]:
    """The number of each row's key, or -1 if it has a null, and the bytes by which each key is stored.

    Those do not depend on a column's type: 7 and 7.0 are both `7`. Of several columns, each comes after its length.
    """
    parts = []
    for name, values in columns:
        keys, codes = read_keys(values, name)
        parts.append(keys.take(codes))
    if len(parts) > 1:
        lengths = [pc.binary_length(keys).cast(pa.string()).cast(KEY_TYPE) for keys in parts]
        pieces = [piece for pair in zip(lengths, parts, strict=True) for piece in pair]
        parts = [pc.binary_join_element_wise(*pieces, pa.scalar(b":", KEY_TYPE))]
    encoded = parts[0].dictionary_encode()
    return encoded.indices.fill_null(-1).to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def _read_timeline(
    values: Sequence[bytes | None], groups: np.ndarray | None, types: Mapping[str, pa.DataType]
) -> Timeline:
    counts, (times, *columns) = read_records(values, [pa.int64(), *types.values()])
    groups = np.repeat(np.arange(len(values)) if groups is None else groups, counts)
    return Timeline(groups, times.to_numpy(), dict(zip(types, columns, strict=True)))


def _summary_types(kernel: Aggregates, event_types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
    types = {"count": pa.int64(), "last_time": pa.int64()}
    for name in sorted(kernel.fields):
        if name in _DECAYED_FIELDS:
            types |= {f"{name}.latest": pa.large_binary(), f"{name}.previous": pa.large_binary()}
        elif name in _EXACT_FIELDS:
            types[name] = pa.large_binary()
        else:
            types[name] = event_types[str(kernel.column)] if name == "last" else pa.float64()
    return types


def _summary_columns(summary: Summary, kernel: Aggregates) -> dict[str, pa.Array]:
    columns, length = {}, len(summary.count)
    for name in ["count", "last_time", *kernel.fields]:
        value = getattr(summary, name)
        if isinstance(value, Decayed):
            columns[f"{name}.latest"] = _exact_bytes(value.latest, length)
            columns[f"{name}.previous"] = _exact_bytes(value.previous, length)
        else:
            columns[name] = _exact_bytes(value, length) if isinstance(value, Exact) else pa.array(value)
    return columns


def _exact_bytes(numbers: Exact, length: int) -> pa.LargeBinaryArray:
    """An int64 for each digit that is not 0, whose low byte is its power. The digits are not carried, so that a sum
    rounds as it does in `EventFeatures.join`. They fit, since a block has fewer than 2^25 events."""
    digits = np.array([*numbers.digits.values()], np.int64).reshape(len(numbers.digits), length).T
    packed = (digits << 8 | np.array([*numbers.digits], np.int64) & 0xFF)[digits != 0].astype("<i8")
    offsets = list_offsets(8 * np.count_nonzero(digits, axis=1))
    return pa.Array.from_buffers(pa.large_binary(), length, [None, pa.py_buffer(offsets), pa.py_buffer(packed)])


def _read_exact(values: pa.LargeBinaryArray, chosen: np.ndarray) -> Exact:
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(values) + 1, values.offset * 8) // 8
    if bounds[-1] == bounds[0]:
        return Exact({})
    packed = np.frombuffer(data, "<i8", bounds[-1])[bounds[0] :]
    powers = packed.astype(np.int8).astype(np.int64)
    lowest = int(powers.min())
    digits = np.zeros((int(powers.max()) - lowest + 1, len(values)), np.int64)
    digits[powers - lowest, np.repeat(np.arange(len(values)), np.diff(bounds))] = packed >> 8
    return Exact({lowest + row: digit for row, digit in enumerate(digits.take(chosen, axis=1)) if digit.any()})
