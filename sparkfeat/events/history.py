"""Each row's latest earlier values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.events.stream import Summary, stretches
from sparkfeat.events.timeline import Timeline


@dataclass(frozen=True)
class Latest(Summary):
    max_length: int

    def results(self, events: Timeline, groups: np.ndarray, times: np.ndarray) -> Iterator[list[pa.Array]]:
        (values,) = events.values
        is_present = values.is_valid().to_numpy(zero_copy_only=False)
        present = np.flatnonzero(is_present)
        starts, stops = self._spans(events, is_present, groups, times)
        for rows in stretches(len(times), int((stops - starts).max()) + 1):
            lengths = stops[rows] - starts[rows]
            offsets = np.append(0, np.cumsum(lengths))
            places = np.repeat(starts[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
            yield [pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values.take(present[places]))]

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
