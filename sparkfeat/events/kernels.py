"""`Lookup`: computes the columns of a feed's entries, from its events and the rows, as two timelines.

It is all that the engines share, and knows nothing of them. It leaves out repeated events and those that an entry's
`where` does not want, puts ties in order, and runs each entry's kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_mask, list_offsets
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.events.conditions import matches
from sparkfeat.events.durations import SECOND, microseconds
from sparkfeat.events.entries import AsOf, Entry, EventTable, Outcome, Recent, Window
from sparkfeat.events.plan import NO_TIME, Feed
from sparkfeat.events.timeline import Timeline
from sparkfeat.events.windows import Aggregates


@dataclass(frozen=True)
class Lists:
    """A span of `values` for each row. It becomes Arrow only in slices, because the lists may be long."""

    values: pa.Array
    starts: np.ndarray
    stops: np.ndarray
    now: np.ndarray | None = None  # With each row's time, the values are times, and the lists hold their ages.

    def __getitem__(self, rows: slice | np.ndarray) -> "Lists":
        return Lists(self.values, self.starts[rows], self.stops[rows], None if self.now is None else self.now[rows])

    def to_arrow(self) -> pa.LargeListArray:
        lengths = self.stops - self.starts
        offsets = list_offsets(lengths)
        values = self.values.take(np.repeat(self.starts - offsets[:-1], lengths) + np.arange(offsets[-1]))
        if self.now is not None:
            values = pa.array((np.repeat(self.now, lengths) - values.to_numpy()) / SECOND)
        return pa.LargeListArray.from_arrays(offsets, values)


Column: TypeAlias = np.ndarray | pa.Array | Lists  # In NumPy, NaN stands for null.


def to_arrow(column: Column) -> pa.Array:
    if isinstance(column, Lists):
        return column.to_arrow()
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        # Several times quicker than pyarrow's own way with NaN.
        bitmap = pa.py_buffer(np.packbits(column == column, bitorder="little"))
        return pa.Array.from_buffers(pa.float64(), len(column), [bitmap, pa.py_buffer(np.ascontiguousarray(column))])
    return pa.array(column) if isinstance(column, np.ndarray) else column


class ClashError(SparkfeatError):
    """Two events that nothing orders. The engine adds their key and time, which only it can spell."""

    def __init__(self, message: str, event: int) -> None:
        super().__init__(message, event)
        self.message, self.event = message, event

    def explained(self, event: dict[str, Any]) -> SparkfeatError:
        """`event` has the values that find the events in the table."""
        return SparkfeatError(self.message.replace("\0", ", ".join(f"{n}={v!r:.80}" for n, v in event.items())))


class Kernel(Protocol):
    def compute(self, events: Timeline, rows: Timeline) -> Sequence[Column]:
        """The entry's columns, in the order of its outputs."""


class Follower(Kernel, Protocol):
    """A kernel for one key, whose chunks come in order. It keeps what later rows may need."""

    @property
    def held(self) -> int: ...


class Lookup:
    """Gives the columns of all the entries of a feed, in their order.

    Args:
        end: For outcomes, where the feed places the table's last event. None if it has no event.
    """

    def __init__(self, feed: Feed, end: int | None = None) -> None:
        self.feed = feed
        self._end = end
        self.kernels = [_kernel_of(entry, feed.lag) for entry in feed.entries]

    def follow(self) -> list[Follower]:
        """The state for a key that comes in several chunks."""
        return [kernel.follow() for kernel in self.kernels]

    def compute(self, events: Timeline, rows: Timeline, kernels: Sequence[Kernel] | None = None) -> list[Column]:
        """The timelines hold whole keys, unless the caller has `kernels` that know the keys' other events."""
        columns: list[Column] = []
        for kernel, own in zip(kernels or self.kernels, self.events_of_entries(events), strict=True):
            columns += kernel.compute(own, rows)
        if self.feed.kind is Outcome:
            return [self._until_the_end(column, rows.times) for column in columns]
        return columns

    def events_of_entries(self, events: Timeline) -> Iterator[Timeline]:
        """What each entry's kernel takes: its wanted events, each once and in order, with the columns that it reads."""
        self.require_order(events)
        events = self.without_repeats(events)
        for entry, kernel in zip(self.feed.entries, self.kernels, strict=True):
            own = wanted_by(entry, events)
            if kernel.depends_on_order:
                order = [*filter(None, [self.feed.order]), *entry._value_columns]
                own = own.select(order).ordered_by(order)
            yield own.select(entry._value_columns)

    def require_order(self, events: Timeline) -> None:
        """Refuses two versions of one key and time that differ, if nothing says which is the later."""
        if self.feed.kind is not AsOf:
            return
        order = list(filter(None, [self.feed.order]))
        for entry in self.feed.entries:
            is_wanted = matches(entry.where, events.columns) if entry.where else np.ones(len(events), bool)
            own = events.where(is_wanted)
            if not own.is_tied.any():
                continue
            ties = own.ties([*order, *entry._value_columns])
            is_alike = ties.is_like_previous[0] if order else own.is_tied[ties.places]
            clashes = np.flatnonzero(is_alike & ~ties.is_like_previous[-1])
            if len(clashes):
                column = [*order, *entry._value_columns][ties.is_like_previous[:, clashes[0]].argmin()]
                values = own.columns[column].take(ties.events[clashes[0] - 1 : clashes[0] + 1]).to_pylist()
                raise ClashError(
                    f"The table {entry.table.name!r} has two versions with \0, and nothing orders them: their "
                    f"{column!r} is {listed(values).replace(chr(0), '')}. {_way_to_order(entry.table)}",
                    np.flatnonzero(is_wanted)[ties.events[clashes[0]]],
                )

    def without_repeats(self, events: Timeline) -> Timeline:
        """An event that came twice has the same key, time and id. It must have the same values too."""
        name = self.feed.table.id
        if name is None or self.feed.kind is AsOf or not events.is_tied.any():
            return events
        ties = events.ties([name])
        has_id = as_mask(events.columns[name].is_valid())
        if not (ties.is_like_previous[0] & has_id[ties.events]).any():
            return events
        names = list(dict.fromkeys([name, *events.columns]))
        ties = events.ties(names)
        is_repeat = ties.is_like_previous[0] & has_id[ties.events]
        clashes = np.flatnonzero(is_repeat & ~ties.is_like_previous[-1])
        if len(clashes):
            column = names[ties.is_like_previous[:, clashes[0]].argmin()]
            raise ClashError(
                f"The table {self.feed.table.name!r} has two events with \0, but they differ in {column!r}. "
                "An id must tell events apart: give another, or none.",
                ties.events[clashes[0]],
            )
        is_kept = np.ones(len(events), bool)
        is_kept[ties.events[is_repeat]] = False
        return events.where(is_kept)

    def _until_the_end(self, column: Column, times: np.ndarray) -> pa.Array:
        """An outcome is known only if the table goes on to the end of its horizon."""
        # That is so if an event at the end of the horizon, which is placed just before the row, is not past the last.
        is_known = (times != NO_TIME) & (times - 1 <= (NO_TIME if self._end is None else self._end))
        return to_arrow(column).take(pa.array(np.arange(len(times)), mask=~is_known))


def _way_to_order(table: EventTable) -> str:
    if table.id is not None:
        return f"Drop one, or give them different values of the id {table.id!r}."
    return "Drop one, or give its EventTable an id that orders them."


def wanted_by(entry: Entry, events: Timeline) -> Timeline:
    if entry.where:
        events = events.where(matches(entry.where, events.columns))
    for name in entry._value_columns if entry._skips_nulls else ():
        events = events.where(as_mask(events.columns[name].is_valid()))
    return events


def _kernel_of(entry: Entry, lag: int) -> "Aggregates | Latest":
    if isinstance(entry, Window):
        return Aggregates(entry, lag)
    if isinstance(entry, Outcome):  # Its events are placed a horizon early, so it is a window like any other.
        horizon = f"{microseconds('horizon', entry.horizon)}us"
        window = Window(entry.table, entry.by, column=entry.column, functions=[entry.function], windows=[horizon])
        return Aggregates(window, lag)
    assert isinstance(entry, Recent | AsOf)
    return Latest(entry, lag)


@dataclass(frozen=True)
class Latest:
    """The kernel of `Recent`, and of `AsOf`, which is the latest one event. Its state is the latest events."""

    entry: Recent | AsOf
    lag: int
    depends_on_order = True

    @property
    def max_length(self) -> int:
        return self.entry.max_length if isinstance(self.entry, Recent) else 1

    def compute(self, events: Timeline, rows: Timeline) -> list[Column]:
        stops = events.before(rows.groups, rows.times)
        starts = np.maximum(events.group_starts(rows.groups), stops - self.max_length)
        if isinstance(self.entry, AsOf):
            indices = pa.array(starts, mask=starts == stops)
            return [events.columns[name].take(indices) for name in self.entry.columns]
        known_at = pa.array(events.times - self.lag)
        ages = Lists(known_at, starts, stops, now=rows.times)
        return [
            replace(ages, values=events.columns[output.source], now=None) if output.source else ages
            for output in self.entry._outputs
        ]

    def follow(self) -> "_LatestOfLongKey":
        return _LatestOfLongKey(self)


class _LatestOfLongKey:
    def __init__(self, kernel: Latest) -> None:
        self._kernel = kernel
        self._latest: Timeline | None = None

    @property
    def held(self) -> int:
        return len(self._latest or ())

    def compute(self, events: Timeline, rows: Timeline) -> list[Column]:
        if self._latest is not None:
            events = self._latest.then(events)
        self._latest = events.take(np.arange(max(0, len(events) - self._kernel.max_length), len(events)))
        return self._kernel.compute(events, rows)
