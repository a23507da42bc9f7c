"""Whole-number sums for each group of rows, and the moments that follow from them exactly.

A sum has a *part*, which says what was added up:

- `c` and a class's key: the rows of that class. For numbers, `c1` counts the finite ones and `c0` the others.
- `s` and a place: the numbers' digits at that place. `q` and a place: those of their squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkfeat.columns.digits import DIGIT_BITS
from sparkfeat.statistics.top_keys import order_by_value

CLASS, SUM, SQUARES = b"c", b"s", b"q"
MISSING, FINITE = CLASS + b"0", CLASS + b"1"

_BLOCK_GROUPS = 1 << 16  # Groups whose sums are Python integers at one time.


class GroupMoments(NamedTuple):
    """Each is [groups, folds + 1]: of the rows outside each fold, and then of all. With no rows, all three are 0."""

    rows: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray  # The sum of the squared differences from the mean.


@dataclass(frozen=True, eq=False)
class GroupSums:
    """A row for each group and part. The groups are those of a vocabulary, and then one of all the rows."""

    groups: np.ndarray  # Ascending.
    parts: np.ndarray  # Places in `part_names`.
    part_names: Sequence[bytes]
    sums: np.ndarray  # int64 [rows, folds]
    extremes: np.ndarray | None  # [rows, 2]: the least and the greatest number, in the rows of FINITE.

    @property
    def group_count(self) -> int:
        return int(self.groups[-1]) + 1

    @property
    def classes(self) -> list[bytes]:
        """In ascending order, as a `Label` has them."""
        keys = [name.removeprefix(CLASS) for name in self.part_names if name.startswith(CLASS)]
        return [keys[place] for place in order_by_value(keys)]

    def rows_by_fold(self, parts: Sequence[bytes]) -> np.ndarray:
        """The sum of these parts, as [groups, folds]."""
        totals = np.zeros((self.group_count, self.sums.shape[1]), np.int64)
        for rows in map(self._rows_of, parts):
            totals[self.groups[rows]] += self.sums[rows]
        return totals

    def class_moments(self, key: bytes) -> GroupMoments:
        """Of a number that is 1 in the rows of this class, and 0 in the others."""
        count = _outside_each_fold(self.rows_by_fold([CLASS + other for other in self.classes]))
        own = _outside_each_fold(self.rows_by_fold([CLASS + key]))
        mean = own / np.maximum(count, 1)
        return GroupMoments(count, mean, (count - own) * mean)

    def number_moments(self) -> GroupMoments:
        """Each figure is rounded once, so the rows of one fold leave no trace in the figures outside it."""
        count = _outside_each_fold(self.rows_by_fold([FINITE]))
        mean, scatter = np.zeros(count.shape), np.zeros(count.shape)
        lowest = min((int(name[1:]) for name in self.part_names if name.startswith(SUM)), default=0)
        for start in range(0, len(count), _BLOCK_GROUPS):
            block = slice(start, min(start + _BLOCK_GROUPS, len(count)))
            divisors = np.maximum(count[block], 1).astype(object)
            sums = _outside_each_fold(self._integers(SUM, lowest, block))
            squares = _outside_each_fold(self._integers(SQUARES, 2 * lowest, block))
            mean[block] = sums / divisors
            scatter[block] = (divisors * squares - sums * sums) / divisors
        return GroupMoments(count, np.ldexp(mean, DIGIT_BITS * lowest), np.ldexp(scatter, 2 * DIGIT_BITS * lowest))

    def group_extremes(self) -> np.ndarray:
        """[groups, 2], with NaN for a group that has no finite number."""
        assert self.extremes is not None
        extremes = np.full((self.group_count, 2), np.nan)
        rows = self._rows_of(FINITE)
        extremes[self.groups[rows]] = self.extremes[rows]
        return extremes

    def _rows_of(self, part: bytes) -> np.ndarray:
        return (
            np.flatnonzero(self.parts == self.part_names.index(part)) if part in self.part_names else np.zeros(0, int)
        )

    def _integers(self, prefix: bytes, lowest: int, block: slice) -> np.ndarray:
        """Puts digits together as Python integers [groups, folds], in units of the place `lowest`."""
        first, last = np.searchsorted(self.groups, [block.start, block.stop])
        totals = np.zeros((block.stop - block.start, self.sums.shape[1]), object)
        for number, name in enumerate(self.part_names):
            if name.startswith(prefix):
                rows = first + np.flatnonzero(self.parts[first:last] == number)
                shift = DIGIT_BITS * (int(name[1:]) - lowest)
                totals[self.groups[rows] - block.start] += self.sums[rows].astype(object) << shift
        return totals


def _outside_each_fold(by_fold: np.ndarray) -> np.ndarray:
    whole = by_fold.sum(axis=1, keepdims=True)
    return np.hstack([whole - by_fold, whole])
