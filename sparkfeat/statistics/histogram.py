"""Quantiles from a histogram whose buckets depend on the set of values alone.

Two floats share a bucket when their bits agree but for the last `shift`, and `shift` is the least that leaves
no more than a given number of buckets in use. So any split of the data merges to the same histogram, which
sketches such as Greenwald-Khanna or t-digest do not. With few distinct values, it is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_ROUNDING = 1e-6  # Relative. It covers a cast to float32, and a logarithm on another machine.
_RANK_STEPS = 1000
_TAIL_STEPS = 200  # Spaced by ratio, from the outermost value to the first thousandth.
_TAIL_VALUES = 10  # A thousandth with no more values than this needs none of those.


@dataclass(frozen=True, eq=False)
class Histogram:
    shift: int
    lows: np.ndarray  # The least value in each bucket, ascending.
    highs: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, ascending: np.ndarray, buckets: int) -> "Histogram":
        """`ascending` must be finite, and hold no negative zero."""
        return cls(0, ascending, ascending, np.ones(len(ascending), np.int64))._coarsened(buckets)

    def merged(self, other: "Histogram", buckets: int) -> "Histogram":
        return self._joined(other)._coarsened(buckets)

    def crowded(self, share: float) -> np.ndarray:
        """Which buckets hide the order of more than `share` of the values."""
        return (self.lows < self.highs) & (self.counts > share * self.counts.sum())

    def refined(self, replaced: np.ndarray, finer: "Histogram") -> "Histogram":
        """Puts `finer`, a histogram of the values in the `replaced` buckets, in their place."""
        kept = ~replaced
        return Histogram(self.shift, self.lows[kept], self.highs[kept], self.counts[kept])._joined(finer)

    def quantiles(self, shares: Sequence[float] | np.ndarray) -> np.ndarray:
        """As `np.quantile`, taking the values inside a bucket to be evenly spaced."""
        ranks = np.asarray(shares, np.float64) * max(self.counts.sum() - 1, 0)
        if not len(self.counts):
            return ranks
        return _between(self._ranked(np.floor(ranks)), self._ranked(np.ceil(ranks)), ranks % 1)

    def ranks(self) -> tuple[np.ndarray, ...]:
        """Ascending values, and for each the shares at which its first and its last occurrence rank.

        They are the thousandths, and what those would hide: the neighbours of each heavy tie, and the far tails.
        """
        total = int(self.counts.sum())
        if total < 2:
            return self.lows, np.zeros(total), np.ones(total)
        is_tie = (self.lows == self.highs) & (self.counts > 1)
        is_heavy = is_tie & (self.counts * _RANK_STEPS > total)
        values = [self.quantiles(np.arange(_RANK_STEPS + 1) / _RANK_STEPS)]
        values += [self.lows[1:][is_heavy[:-1]], self.highs[:-1][is_heavy[1:]]]
        if is_heavy.any() or total > _TAIL_VALUES * _RANK_STEPS:
            from_end = np.unique(np.geomspace(1, total / _RANK_STEPS + 1, _TAIL_STEPS).astype(np.int64))
            values += [self._ranked(from_end), self._ranked(total - 1 - from_end)]
        ascending = np.unique(np.concatenate(values))

        lasts = np.cumsum(self.counts) - 1
        firsts = lasts - self.counts + 1
        bounds = np.column_stack([self.lows, self.highs]).ravel() / 2  # Halved, so that no difference overflows.
        between = np.interp(ascending / 2, bounds, np.column_stack([firsts, lasts]).ravel())
        at = np.searchsorted(self.lows, ascending, "right") - 1
        on_tie = is_tie[at] & (self.lows[at] == ascending)
        lowest, highest = (np.where(on_tie, ends[at], between).clip(0, total - 1) for ends in (firsts, lasts))
        return ascending, lowest / (total - 1), highest / (total - 1)

    def next_values(self, values: np.ndarray) -> np.ndarray:
        """For each of `values`, the next end of a bucket that is not the minimum, unless there is no other."""
        ends = np.unique(np.concatenate([self.lows, self.highs]))
        return ends[np.searchsorted(ends, values).clip(min=1).clip(max=len(ends) - 1)] if len(ends) else values

    def deciles(self) -> tuple[np.ndarray, np.ndarray]:
        """Edges that cut the values into about ten equal parts, and exactly how many are at most each edge.

        An edge lies midway between two buckets. A value that fills a tenth alone is hemmed in closely instead, though
        not so closely that rounding could move it out.
        """
        ends, total = np.cumsum(self.counts), self.counts.sum()
        highs, lows = self.highs[:-1], self.lows[1:]  # Of each gap between buckets.
        middles = _between(highs, lows, np.array(0.5))
        middles = np.where(middles < lows, middles, highs)
        is_heavy = (self.counts * 10 >= total) & (self.counts > 1)
        after, before = is_heavy[:-1], is_heavy[1:]
        is_tenth = np.isin(np.arange(len(lows)), np.searchsorted(ends, np.arange(1, 10) * total / 10))
        parts = [np.minimum(just_above(highs), middles)[after], np.maximum(just_below(lows), middles)[before]]
        edges = np.unique(np.concatenate([*parts, middles[is_tenth & ~after & ~before]]))
        return edges, ends[np.searchsorted(self.lows, edges, "right") - 1]

    def _ranked(self, ranks: np.ndarray) -> np.ndarray:
        ends = np.cumsum(self.counts)
        at = np.searchsorted(ends, ranks, "right")
        steps = ranks - (ends[at] - self.counts[at])
        return _between(self.lows[at], self.highs[at], steps / np.maximum(self.counts[at] - 1, 1))

    def _joined(self, other: "Histogram") -> "Histogram":
        lows = np.concatenate([self.lows, other.lows])
        order = np.argsort(lows, kind="stable")
        highs, counts = np.concatenate([self.highs, other.highs]), np.concatenate([self.counts, other.counts])
        return Histogram(max(self.shift, other.shift), lows[order], highs[order], counts[order])

    def _coarsened(self, buckets: int) -> "Histogram":
        if not len(self.lows):
            return self
        bits = self.lows.view(np.uint64)
        # Neighbours stay apart while `shift` is below the highest bit in which they differ.
        differences = bits[1:] ^ bits[:-1]
        apart = differences[differences >> np.uint64(self.shift) != 0]
        shift = self.shift
        if len(apart) >= buckets:
            shift = int(np.partition(apart, -buckets)[-buckets]).bit_length()
        starts = np.flatnonzero(np.append(True, differences >> np.uint64(shift) != 0))
        highs, counts = np.maximum.reduceat(self.highs, starts), np.add.reduceat(self.counts, starts)
        return Histogram(shift, self.lows[starts], highs, counts)


def just_above(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values + np.abs(values) * _ROUNDING


def just_below(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.nextafter(values - np.abs(values) * _ROUNDING, -np.inf)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    # Weighted, because `high - low` can overflow. Clipped, so that rounding never leaves the two.
    return np.clip(low * (1 - share) + high * share, low, high)
