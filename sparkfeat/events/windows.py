"""The kernel of `Window` and `Outcome`, and what it remembers of a key that is too long for one chunk."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import Window
from sparkfeat.events.summaries import LastSeen, Series, Summary, count_distinct, fields_of, repeats
from sparkfeat.events.timeline import Timeline

Results = list[np.ndarray | pa.Array]  # By function, and then by window.


class Aggregates:
    """Computes the columns of a `Window`, for chunks that hold whole keys.

    Args:
        lag: From when an event became known to its time on the timeline.
    """

    def __init__(self, entry: Window, lag: int) -> None:
        self.functions = entry.functions
        self.column = entry.column
        self.windows = entry.windows
        self.durations = {text: microseconds("A window", text) for text in self.windows if _is_duration(text)}
        self.fields = fields_of(entry.functions)
        self.half_life = microseconds("half_life", entry.half_life) if entry.half_life else None
        self._lag = lag

    @property
    def depends_on_order(self) -> bool:
        """Whether it matters in which order the events of one time come."""
        return "last" in self.functions or any(isinstance(window, int) for window in self.windows)

    def compute(self, events: Timeline, rows: Timeline) -> Results:
        series = self.series(events)
        pairs = repeats(series.values) if "distinct" in self.functions else None
        stops = events.before(rows.groups, rows.times)
        by_window = []
        for window in self.windows:
            starts = self.starts(window, events, rows, stops)
            distinct = count_distinct(pairs, series.indices(starts), series.indices(stops)) if pairs else None
            by_window.append(self.results(series.summarise(starts, stops), distinct, rows))
        return by_function(by_window)

    def follow(self) -> "LongKey":
        return LongKey(self)

    def series(self, events: Timeline) -> Series:
        values = events.columns[self.column] if self.column else None
        return Series(events.times - self._lag, values, self.fields, self.half_life)

    def starts(self, window: str | int, events: Timeline, rows: Timeline, stops: np.ndarray) -> np.ndarray:
        if window in self.durations:
            return events.before(rows.groups, rows.times - self.durations[window])
        firsts = events.group_starts(rows.groups)
        return np.maximum(firsts, stops - window) if isinstance(window, int) else firsts

    def results(self, summary: Summary, distinct: np.ndarray | None, rows: Timeline) -> Results:
        """Of each function, for one window."""
        own = rows.columns.get(self.column or "")
        return [
            distinct if function == "distinct" else summary.result(function, rows.times, own, self.half_life)
            for function in self.functions
        ]


@dataclass(frozen=True)
class _Block:
    """The events of an earlier chunk."""

    first: int  # The number of its first event, among all those of the key.
    events: Timeline
    summary: Summary  # Of all of them.

    @property
    def stop(self) -> int:
        return self.first + len(self.events)


class LongKey:
    """Computes the same columns for one key, a chunk at a time. A row must be later than all earlier chunks' events.

    A window is then the end of one block, some whole blocks, and a span of the chunk, and their summaries merge. Only
    the blocks in which a window may still start keep their events. So the window "all" keeps none.
    """

    def __init__(self, aggregates: Aggregates) -> None:
        self._aggregates = aggregates
        self._blocks: list[_Block] = []
        self._count = 0  # Of the events so far.
        self._all: Summary | None = None
        self._seen: LastSeen | None = None

    @property
    def held(self) -> int:
        """How many events it holds."""
        return sum(len(block.events) for block in self._blocks) + (len(self._seen.values) if self._seen else 0)

    def compute(self, events: Timeline, rows: Timeline) -> Results:
        aggregates = self._aggregates
        series = aggregates.series(events)
        stops = events.before(rows.groups, rows.times)
        firsts = {window: self._firsts(window, events, rows, stops) for window in aggregates.windows}
        distinct = self._distinct(series, firsts, stops) if "distinct" in aggregates.functions else {}
        by_window = []
        for window, first in firsts.items():
            summary = series.summarise(np.maximum(first - self._count, 0), stops)
            earlier = self._all if window == "all" else self._earlier(first)
            by_window.append(
                aggregates.results(earlier.merge(summary) if earlier else summary, distinct.get(window), rows)
            )
        self._remember(events, series, now=max([*events.times[-1:], *rows.times[-1:]], default=None))
        return by_function(by_window)

    def _firsts(self, window: str | int, events: Timeline, rows: Timeline, stops: np.ndarray) -> np.ndarray:
        """The number of the first event in each row's window."""
        if isinstance(window, int):
            return np.maximum(self._count + stops - window, 0)
        if window == "all" or not len(rows):
            return np.zeros(len(rows), np.int64)
        since = rows.times - self._aggregates.durations[window]
        firsts = events.before(rows.groups, since) + (self._blocks[0].first if self._blocks else self._count)
        for block in self._blocks:
            if block.events.times[-1] < since[0]:
                firsts += len(block.events)
            elif block.events.times[0] < since[-1]:
                firsts += np.searchsorted(block.events.times, since)
        return firsts

    def _earlier(self, firsts: np.ndarray) -> Summary | None:
        """The summary of the part of each window that lies in the blocks."""
        pieces = []
        for block in reversed(self._blocks) if len(firsts) else ():
            if firsts[-1] <= block.first:
                pieces.append(block.summary)
            elif firsts[0] < block.stop:
                starts = firsts.clip(block.first, block.stop) - block.first
                stops = np.full(len(firsts), len(block.events))
                pieces.append(self._aggregates.series(block.events).summarise(starts, stops))
        # The whole blocks come first, and merge as single summaries.
        return reduce(lambda later, earlier: earlier.merge(later), pieces) if pieces else None

    def _distinct(
        self, series: Series, firsts: dict[str | int, np.ndarray], stops: np.ndarray
    ) -> dict[str | int, np.ndarray]:
        """An earlier value that the chunk does not repeat counts if its last event is in the window."""
        values, numbers = series.values, self._count + series.places()
        assert values is not None
        seen = self._seen or LastSeen(values[:0])
        is_repeated = seen.among(values)
        repeated, others = seen.where(is_repeated), seen.numbers[~is_repeated]
        pairs = repeats(pa.concat_arrays([repeated.values, values]))
        together = np.concatenate([repeated.numbers, numbers])
        stops = np.searchsorted(together, self._count + stops)
        counts = {}
        for window, first in firsts.items():
            among_others = len(others) - np.searchsorted(others, first)
            counts[window] = count_distinct(pairs, np.searchsorted(together, first), stops) + among_others
        self._seen = seen.merge(LastSeen.of(values, numbers))
        return counts

    def _remember(self, events: Timeline, series: Series, now: int | None) -> None:
        aggregates = self._aggregates
        if len(events):
            whole = series.summarise(np.array([0]), np.array([len(events)]))
            self._blocks.append(_Block(self._count, Timeline.of_one_key(events.times, events.columns), whole))
            self._all = self._all.merge(whole) if self._all else whole
            self._count += len(events)
        if now is None:
            return
        most_events = max((window for window in aggregates.windows if isinstance(window, int)), default=0)
        longest = max(aggregates.durations.values(), default=-1)
        self._blocks = [
            block
            for block in self._blocks
            if block.stop > self._count - most_events or block.events.times[-1] >= now - longest
        ]
        if self._seen and "all" not in aggregates.windows:
            oldest = self._blocks[0].first if self._blocks else self._count
            self._seen = self._seen.where(self._seen.numbers >= oldest)


def _is_duration(window: str | int) -> bool:
    return isinstance(window, str) and window != "all"


def by_function(by_window: list[Results]) -> Results:
    return [column for of_function in zip(*by_window, strict=True) for column in of_function]
