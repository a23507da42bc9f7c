"""Walks through rows and events that are sorted by key and time, a chunk at a time.

A row sees the events of its key that became visible before its time. `annotate` puts the events of a chunk on a
`Timeline`, where those that a row sees are one span, and a `Kernel` computes the row's new columns from that span.
Between two chunks it keeps only the events that the kernel may need for a later row of the last key. So a key may have
more events than fit in memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NO_GROUP = -1  # Of a row with a null key or time. It comes before every event, and so sees none.

_CHUNK_ROWS = 1 << 16
_CHUNK_BYTES = 64 << 20
_BATCH_VALUES = 1 << 20  # Of the results, in one batch that goes out.


@dataclass(frozen=True)
class Timeline:
    """Events in the order of their keys and then of their times. The keys are numbered, and called groups."""

    groups: np.ndarray
    times: np.ndarray  # When each became visible: when it was known, plus the delay.
    values: list[pa.Array]  # A column for each input.

    def before(self, groups: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each pair, how many events are of an earlier group, or of that group and an earlier time."""
        return np.searchsorted(self._order, _sortable(groups, times))

    def group_starts(self, groups: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.groups, groups)

    def take(self, indices: np.ndarray) -> "Timeline":
        """A copy of some events, which must be of one group, as group 0."""
        values = [column.take(indices) for column in self.values]
        return Timeline(np.zeros(len(indices), np.int64), self.times[indices], values)

    def then(self, later: "Timeline") -> "Timeline":
        values = [pa.concat_arrays(pair) for pair in zip(self.values, later.values, strict=True)]
        return Timeline(np.append(self.groups, later.groups), np.append(self.times, later.times), values)

    @cached_property
    def _order(self) -> np.ndarray:
        return _sortable(self.groups, self.times)


class Kernel(ABC):
    """Computes new columns for rows, from the events that each of them sees. It knows nothing of Spark."""

    @abstractmethod
    def results(self, events: Timeline, groups: np.ndarray, times: np.ndarray) -> Iterator[list[pa.Array]]:
        """The new columns for rows with these groups and times, for one chunk of the rows after another."""

    @abstractmethod
    def needed(self, events: Timeline, group: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The indices of the events that a row of this group [1] may need, if it has this time [1] or a later one."""


@dataclass(frozen=True)
class Stream:
    """The positions of the stream's columns. The first ones are those that a row passes on."""

    passed: int  # How many those are.
    keys: Sequence[int]
    time: int
    values: Sequence[int]
    is_row: int | None  # The column that tells rows from events. With None, each is both.
    lag: int  # From an event's time in the stream to when it is visible.


def annotate(batches: Iterable[pa.RecordBatch], stream: Stream, kernel: Kernel) -> Iterator[list[pa.Array]]:
    """Yields the columns of batches of rows: those that are passed on, and then the kernel's."""
    batches = iter(batches)
    carried: Timeline | None = None
    last_key: list[pa.Array] = []
    # A chunk is as long as what is carried into it, so that the work on that is spread over as many rows.
    while columns := _next_chunk(batches, max(_CHUNK_ROWS, len(carried.times) if carried else 0)):
        keys = [columns[position] for position in stream.keys]
        # A row or an event with a null key or time takes no part.
        is_complete = np.logical_and.reduce([_is_valid(column) for column in [*keys, columns[stream.time]]])
        complete = np.flatnonzero(is_complete)
        keys = [_take(key, complete) for key in keys]
        groups = np.full(len(is_complete), _NO_GROUP)
        groups[complete] = _number_groups(keys, last_key)
        times = columns[stream.time].fill_null(0).to_numpy()

        if stream.is_row is None:
            rows, event_indices = np.arange(len(times)), complete
        else:
            is_row = columns[stream.is_row].to_numpy(zero_copy_only=False)
            rows, event_indices = np.flatnonzero(is_row), np.flatnonzero(is_complete & ~is_row)
        values = [_take(columns[position], event_indices) for position in stream.values]
        events = Timeline(groups[event_indices], times[event_indices] + stream.lag, values)
        events = carried.then(events) if carried else events

        passed = [_take(column, rows) for column in columns[: stream.passed]]
        start = 0
        for results in kernel.results(events, groups[rows], times[rows]) if len(rows) else ():
            count = len(results[0])
            yield [*(column.slice(start, count) for column in passed), *results]
            start += count

        if len(complete):  # The last key may go on in the next chunk.
            carried = events.take(kernel.needed(events, groups[complete[-1:]], times[complete[-1:]]))
            last_key = [key.take([len(key) - 1]) for key in keys]


def row_chunks(rows: int, values_per_row: int) -> Iterator[slice]:
    """Cuts rows so that the results of each chunk make a batch of a moderate size."""
    step = max(1, _BATCH_VALUES // values_per_row)
    return (slice(start, start + step) for start in range(0, rows, step))


def _sortable(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The pairs as complex numbers, which NumPy orders by their real parts first. Each part is exact in a double."""
    # The imaginary part has a time's low 44 bits. Its high 20 go below the group, with a further bit for their sign.
    pairs = np.empty(len(times), np.complex128)
    pairs.real = (groups << 21) + (times >> 44)
    pairs.imag = times & ((1 << 44) - 1)
    return pairs


def _next_chunk(batches: Iterator[pa.RecordBatch], wanted_rows: int) -> list[pa.Array]:
    """The columns of the next few batches, or none at the end."""
    taken, rows, size = [], 0, 0
    for batch in batches:
        taken.append(batch.columns)
        rows += batch.num_rows
        size += batch.nbytes
        if rows >= wanted_rows or size >= _CHUNK_BYTES:
            break
    return [pa.concat_arrays(pieces) for pieces in zip(*taken, strict=True)]


def _number_groups(keys: list[pa.Array], last_key: list[pa.Array]) -> np.ndarray:
    """Numbers the runs of equal keys. Only a run that goes on from `last_key` is 0."""
    is_new = np.zeros(len(keys[0]), bool)
    is_new[:1] = not all(key[:1].equals(last) for key, last in zip(keys, last_key, strict=False))
    for key in keys:
        is_new[1:] |= pc.not_equal(key[1:], key[:-1]).to_numpy(zero_copy_only=False)
    return np.cumsum(is_new)


def _is_valid(values: pa.Array) -> np.ndarray:
    return values.is_valid().to_numpy(zero_copy_only=False)


def _take(values: pa.Array, indices: np.ndarray) -> pa.Array:
    """`indices` ascend, so as many as there are values are all of them."""
    return values if len(indices) == len(values) else values.take(indices)
