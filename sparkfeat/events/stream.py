"""Walks through rows and events that are sorted by key and time, a chunk at a time.

A row sees the events of its key that became visible before its time. `annotate` puts the events of a chunk on a
`Timeline`, where those that a row sees are one span, and a `Kernel` computes the row's new columns from that span.
Between two chunks it keeps only the events that the kernel may need for a later row of the last key. So a key may have
more events than fit in memory.

The two kernels come last: aggregates over rolling windows (`Rolling`), and histories (`Latest`).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.events.durations import SECOND
from sparkfeat.statistics.exact_sums import DIGIT_BITS, digits

_NO_GROUP = -1  # Of a row with a null key or time. It comes before every event, and so sees none.

_CHUNK_ROWS = 1 << 16
_CHUNK_BYTES = 64 << 20
_BATCH_VALUES = 1 << 20  # Of the results, in one batch that goes out.
# The function that each name stands for.
FUNCTIONS = {name: name for name in ("count", "sum", "mean", "min", "max", "time_since_last")}
FUNCTIONS |= {"minimum": "min", "maximum": "max"}
NEED_NUMBERS = ("sum", "mean", "min", "max")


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


def _row_chunks(rows: int, values_per_row: int) -> Iterator[slice]:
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


@dataclass(frozen=True)
class Rolling(Kernel):
    """Aggregates over each row's windows, with no work for each event in a window.

    Its columns go by input, then by function, then by window. Every input is a double.
    """

    functions: Sequence[str]
    windows: Sequence[int]
    delay: int

    def results(self, events: Timeline, groups: np.ndarray, times: np.ndarray) -> Iterator[list[pa.Array]]:
        stops = events.before(groups, times)
        starts = [events.before(groups, times - window) for window in self.windows]
        columns = []
        for values in events.values:
            series = _Series(values.to_numpy(zero_copy_only=False), events.times - self.delay)
            windows = [_Windows(series, series.before[first], series.before[stops], times) for first in starts]
            columns += [window.aggregate(function) for function in self.functions for window in windows]
        for rows in _row_chunks(len(times), len(columns)):
            yield [column[rows] for column in columns]

    def needed(self, events: Timeline, group: np.ndarray, time: np.ndarray) -> np.ndarray:
        [first] = events.before(group, time - max(self.windows))
        return np.arange(first, len(events.times))


class _Series:
    """The events at which one input is finite."""

    def __init__(self, values: np.ndarray, known_at: np.ndarray) -> None:
        is_finite = np.isfinite(values)
        self.values = values[is_finite]
        self.known_at = known_at[is_finite]
        self.before = np.append(0, np.cumsum(is_finite))  # For each event of the timeline, how many of these precede.

    @cached_property
    def running_sums(self) -> list[tuple[int, np.ndarray]]:
        """For each power of `digits`, the running sum of the digits there. A window's sum is a difference of two.

        With running sums of doubles, one huge value would spoil every later window.
        """
        return [(power, np.append(0, np.cumsum(digit))) for power, digit in digits(self.values)]


class _Windows:
    """One window for each row, as a span of a series."""

    def __init__(self, series: _Series, starts: np.ndarray, stops: np.ndarray, times: np.ndarray) -> None:
        self._series, self._starts, self._stops, self._times = series, starts, stops, times
        self._counts = stops - starts

    def aggregate(self, function: str) -> pa.Array:
        if function == "count":
            return pa.array(self._counts)
        if not len(self._series.values):
            return pa.nulls(len(self._counts), pa.float64())
        if function == "sum":
            values = self._sums
        elif function == "mean":
            values = self._sums / np.maximum(self._counts, 1)
        elif function == "time_since_last":
            values = (self._times - self._series.known_at[self._stops - 1]) / SECOND
        else:
            values = self._extremes(np.minimum if function == "min" else np.maximum)
        return pa.array(values, mask=self._counts == 0)

    @cached_property
    def _sums(self) -> np.ndarray:
        sums = np.zeros(len(self._counts))
        for power, running in self._series.running_sums:
            sums += np.ldexp((running[self._stops] - running[self._starts]).astype(np.float64), DIGIT_BITS * power)
        return sums

    def _extremes(self, better: np.ufunc) -> np.ndarray:
        """Two overlapping runs of 2^level values cover a window: for 6 values, the first 4 and the last 4.

        The extremes of each level's runs come from those of the level below.
        """
        levels = np.frexp(self._counts)[1] - 1
        extremes = np.zeros(len(levels))
        runs = self._series.values
        for level in range(levels.max() + 1):
            length = 1 << level
            rows = np.flatnonzero(levels == level)
            extremes[rows] = better(runs[self._starts[rows]], runs[self._stops[rows] - length])
            runs = better(runs[:-length], runs[length:])
        return extremes


@dataclass(frozen=True)
class Latest(Kernel):
    """Lists each row's latest earlier values that are not null, oldest first."""

    max_length: int

    def results(self, events: Timeline, groups: np.ndarray, times: np.ndarray) -> Iterator[list[pa.Array]]:
        (values,) = events.values
        is_present = values.is_valid().to_numpy(zero_copy_only=False)
        present = np.flatnonzero(is_present)
        starts, stops = self._spans(events, is_present, groups, times)
        for rows in _row_chunks(len(times), int((stops - starts).max()) + 1):
            lengths = stops[rows] - starts[rows]
            offsets = np.append(0, np.cumsum(lengths))
            indices = np.repeat(starts[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
            yield [pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values.take(present[indices]))]

    def needed(self, events: Timeline, group: np.ndarray, time: np.ndarray) -> np.ndarray:
        is_present = events.values[0].is_valid().to_numpy(zero_copy_only=False)
        [start], _ = self._spans(events, is_present, group, time)
        return np.flatnonzero(is_present)[start:]

    def _spans(
        self, events: Timeline, is_present: np.ndarray, groups: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where each row's history starts and stops, among the events whose value is not null."""
        present_before = np.append(0, np.cumsum(is_present))
        stops = present_before[events.before(groups, times)]
        return np.maximum(present_before[events.group_starts(groups)], stops - self.max_length), stops
