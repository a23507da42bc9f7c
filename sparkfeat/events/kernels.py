"""The kernels that `annotate` runs: aggregates over rolling windows (`Rolling`), and histories (`Latest`)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkfeat.events.durations import SECOND
from sparkfeat.events.stream import Kernel, Timeline, row_chunks
from sparkfeat.statistics.exact_sums import DIGIT_BITS, digits

# The function that each name stands for.
FUNCTIONS = {name: name for name in ("count", "sum", "mean", "min", "max", "time_since_last")}
NEED_NUMBERS = ("sum", "mean", "min", "max")

FUNCTIONS |= {"minimum": "min", "maximum": "max"}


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
        for rows in row_chunks(len(times), len(columns)):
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
        for rows in row_chunks(len(times), int((stops - starts).max()) + 1):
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
