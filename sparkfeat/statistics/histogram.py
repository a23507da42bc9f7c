"""Quantiles from a histogram whose buckets depend on the set of values alone.

Two floats share a bucket when their bits agree but for the last `shift`, and `shift` is the least that leaves
no more than a given number of buckets in use. So any split of the data merges to the same histogram, which
sketches such as Greenwald-Khanna or t-digest do not. With few distinct values, it is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_ROUNDING = 1e-6  # Relative. It covers a cast to float32, and a logarithm on another machine.
_SAMPLE_STEP = 16
_RANK_STEPS = 1000
_TAIL_STEPS = 200  # Extra ranks in each tail, spaced geometrically from the outermost value to the first thousandth.
_TAIL_VALUES = 10  # A tail needs those only if a thousandth holds more values than this.


@dataclass(frozen=True, eq=False)
class Histogram:
    """Buckets in ascending order, each with its least value, its greatest value and its count."""

    shift: int
    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, ascending: np.ndarray, buckets: int) -> "Histogram":
        """Puts sorted values into at most `buckets` buckets. They must be finite, with no negative zero."""
        if len(ascending) <= _SAMPLE_STEP * buckets:
            return cls(0, ascending, ascending, np.ones(len(ascending), np.int64))._coarsened(buckets)
        # A sample needs no greater shift than all the values do, and merging at that shift leaves few to look at.
        shift = cls.of(ascending[::_SAMPLE_STEP], buckets).shift
        leading_bits = ascending.view(np.uint64) >> np.uint64(shift)
        ends = np.flatnonzero(np.append(leading_bits[1:] != leading_bits[:-1], True)) + 1
        starts = np.append(0, ends[:-1])
        return cls(shift, ascending[starts], ascending[ends - 1], ends - starts)._coarsened(buckets)

    def merged(self, other: "Histogram", buckets: int) -> "Histogram":
        return self._joined(other)._coarsened(buckets)

    def crowded(self, share: float) -> np.ndarray:
        """Which buckets hold more than `share` of the values, and more than one distinct value."""
        return (self.lows < self.highs) & (self.counts > share * self.counts.sum())

    def refined(self, replaced: np.ndarray, finer: "Histogram") -> "Histogram":
        """Puts `finer`, a histogram of the values in the `replaced` buckets, in their place."""
        stays = ~replaced
        rest = Histogram(self.shift, self.lows[stays], self.highs[stays], self.counts[stays])
        return rest._joined(finer)

    def quantiles(self, shares: Sequence[float] | np.ndarray) -> np.ndarray:
        """Like `np.quantile`, assuming that the values inside a bucket are evenly spaced."""
        ranks = np.asarray(shares, np.float64) * max(self.counts.sum() - 1, 0)
        if not len(self.counts):
            return ranks
        return _between(self._ranked(np.floor(ranks)), self._ranked(np.ceil(ranks)), ranks % 1)

    def ranks(self) -> tuple[np.ndarray, ...]:
        """Outlines the distribution: ascending values, and the ranks (0 to 1) of their first and last occurrences.

        The values are the thousandths, and what those would hide: the neighbours of each heavy tie, and the far tails.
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
        bound_ranks = np.column_stack([firsts, lasts]).ravel()
        interpolated = np.interp(ascending / 2, bounds, bound_ranks)
        bucket = np.searchsorted(self.lows, ascending, "right") - 1
        on_tie = is_tie[bucket] & (self.lows[bucket] == ascending)
        lowest = np.where(on_tie, firsts[bucket], interpolated).clip(0, total - 1)
        highest = np.where(on_tie, lasts[bucket], interpolated).clip(0, total - 1)
        return ascending, lowest / (total - 1), highest / (total - 1)

    def next_values(self, values: np.ndarray) -> np.ndarray:
        """Rounds each value up to an end of a bucket. The minimum is skipped, unless there is no other end."""
        ends = np.unique(np.concatenate([self.lows, self.highs]))
        if not len(ends):
            return values
        positions = np.searchsorted(ends, values).clip(min=1).clip(max=len(ends) - 1)
        return ends[positions]

    def deciles(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns edges that cut the values into about ten equal parts, and the exact count up to each edge.

        An edge lies midway between two buckets. A value that fills a tenth by itself gets an edge close on each side
        instead, though not so close that rounding could move the value across it.
        """
        ends = np.cumsum(self.counts)
        total = self.counts.sum()
        highs, lows = self.highs[:-1], self.lows[1:]  # The two sides of each gap between buckets.
        middles = _between(highs, lows, np.array(0.5))
        middles = np.where(middles < lows, middles, highs)

        is_heavy = (self.counts * 10 >= total) & (self.counts > 1)
        after_heavy, before_heavy = is_heavy[:-1], is_heavy[1:]
        above_heavy = np.minimum(just_above(highs), middles)[after_heavy]
        below_heavy = np.maximum(just_below(lows), middles)[before_heavy]

        decile_gaps = np.searchsorted(ends, np.arange(1, 10) * total / 10)
        is_decile = np.isin(np.arange(len(lows)), decile_gaps)
        midway = middles[is_decile & ~after_heavy & ~before_heavy]
        edges = np.unique(np.concatenate([above_heavy, below_heavy, midway]))
        return edges, ends[np.searchsorted(self.lows, edges, "right") - 1]

    def _ranked(self, ranks: np.ndarray) -> np.ndarray:
        """The value at each rank, counting from 0."""
        ends = np.cumsum(self.counts)
        bucket = np.searchsorted(ends, ranks, "right")
        steps = ranks - (ends[bucket] - self.counts[bucket])
        return _between(self.lows[bucket], self.highs[bucket], steps / np.maximum(self.counts[bucket] - 1, 1))

    def _joined(self, other: "Histogram") -> "Histogram":
        """The buckets of both histograms in order, none of them merged."""
        lows = np.concatenate([self.lows, other.lows])
        order = np.argsort(lows, kind="stable")
        highs = np.concatenate([self.highs, other.highs])
        counts = np.concatenate([self.counts, other.counts])
        return Histogram(max(self.shift, other.shift), lows[order], highs[order], counts[order])

    def _coarsened(self, buckets: int) -> "Histogram":
        """Raises `shift` until at most `buckets` buckets are in use, and merges those that then coincide."""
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
        highs = np.maximum.reduceat(self.highs, starts)
        counts = np.add.reduceat(self.counts, starts)
        return Histogram(shift, self.lows[starts], highs, counts)


def just_above(values: np.ndarray) -> np.ndarray:
    """Each value, raised by more than rounding error could raise it."""
    with np.errstate(over="ignore"):
        return values + np.abs(values) * _ROUNDING


def just_below(values: np.ndarray) -> np.ndarray:
    """Each value, lowered by more than rounding error could lower it."""
    with np.errstate(over="ignore"):
        return np.nextafter(values - np.abs(values) * _ROUNDING, -np.inf)


def _between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    # Weighted, because `high - low` can overflow. Clipped, so that rounding never leaves the two.
    return np.clip(low * (1 - share) + high * share, low, high)
