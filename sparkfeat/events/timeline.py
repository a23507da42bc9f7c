"""Finds the events that a row may see: those of its key that became visible before its time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

NO_GROUP = -1  # Of a row with a null key or time. It comes before every event, and so sees none.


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

    def take(self, places: np.ndarray) -> "Timeline":
        """A copy of some events, which must be of one group, as group 0."""
        values = [column.take(places) for column in self.values]
        return Timeline(np.zeros(len(places), np.int64), self.times[places], values)

    def then(self, later: "Timeline") -> "Timeline":
        values = [pa.concat_arrays(pair) for pair in zip(self.values, later.values, strict=True)]
        return Timeline(np.append(self.groups, later.groups), np.append(self.times, later.times), values)

    @cached_property
    def _order(self) -> np.ndarray:
        return _sortable(self.groups, self.times)


def _sortable(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The pairs as complex numbers, which NumPy orders by their real parts first. Each part is exact in a double."""
    # The imaginary part has a time's low 44 bits. Its high 20 go below the group, with a further bit for their sign.
    pairs = np.empty(len(times), np.complex128)
    pairs.real = (groups << 21) + (times >> 44)
    pairs.imag = times & ((1 << 44) - 1)
    return pairs
