"""Moments and quantiles of numbers, at each position of a feature's arrays.

A feature asks with `SummariseNumbers`, and gets a `Distribution` for each position. On the way, each position has a
`Summary`: exact `Moments`, and a `Histogram` from which the quantiles are read. If one bucket is too crowded for a
quantile to be accurate, a further pass looks only inside it (`SummariseWithin`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.base import Accumulator, Statistic
from sparkfeat.statistics.exact_sums import Moments
from sparkfeat.statistics.measured import GRID, Distribution

_ROUNDING = 1e-6  # Relative. It covers a cast to float32, and a logarithm on another machine.
_SAMPLE_STEP = 16  # One value in so many gives a first guess at the shift.
_RANK_STEPS = 1000  # `Histogram.ranks` gives the thousandths.
_TAIL_STEPS = 200  # Extra ranks in each tail, spaced geometrically from the outermost value to the first thousandth.
_TAIL_VALUES = 10  # A tail needs those only if a thousandth holds more values than this.

_COARSE_BUCKETS = 1_024  # Where a feature asks for no quantile.
_FINE_BUCKETS = 16_384
_RANK_ERROR = 0.002  # A quantile that a feature asks for is off by at most this share of the values.

_SCHEMA = pa.schema(
    {
        "member": pa.int32(),
        "width": pa.int32(),
        "position": pa.int32(),
        "observed": pa.int64(),
        "count": pa.int64(),
        "total": pa.string(),  # The exact sums have thousands of bits, so they travel in hexadecimal.
        "squares": pa.string(),
        "shift": pa.int32(),
        "lows": pa.list_(pa.float64()),
        "highs": pa.list_(pa.float64()),
        "counts": pa.list_(pa.int64()),
        "bin_counts": pa.list_(pa.int64()),
    }
)

_Ranges = tuple[np.ndarray, np.ndarray]  # The lows and highs of closed ranges, ascending.


@dataclass(frozen=True)
class SummariseNumbers(Statistic):
    """A request for the moments and quantiles of the finite values that a kind observes.

    The kind's `observe` gives float64 [n, width]. Its `fit` gets one of `statistics.distributions` for each column.

    Args:
        quantiles: The shares, from 0 to 1, at which the kind needs quantiles. Each is off by at most 0.2% in rank.
        ranks: Also give each distribution `ranks`: ascending values, and the shares at which each starts and ends.

    Example:
        >>> from sparkfeat.extend import SummariseNumbers
        >>> SummariseNumbers([0.25, 0.75])
        SummariseNumbers(quantiles=(0.25, 0.75), ranks=False)
    """

    quantiles: tuple[float, ...] = ()
    ranks: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantiles", tuple(self.quantiles))

    @property
    def buckets(self) -> int:
        """The most buckets in a histogram."""
        return _FINE_BUCKETS if self.quantiles else _COARSE_BUCKETS

    def accumulator(self, members: int) -> "NumberSummaries":
        return NumberSummaries(self, members)

    def summarise(self, position: int, values: np.ndarray) -> "Summary":
        return Summary.of(values, self.buckets)


class _OfOneFeature(SummariseNumbers):
    """No other feature shares it."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class SummariseWithin(_OfOneFeature):
    """Summarises only the values in some ranges of each position, and so gets finer buckets there."""

    ranges: Mapping[int, _Ranges] = field(default_factory=dict)

    def summarise(self, position: int, values: np.ndarray) -> "Summary":
        if position not in self.ranges:
            return super().summarise(position, values[:0])
        lows, highs = self.ranges[position]
        nearest = np.searchsorted(lows, values, "right") - 1
        is_inside = (nearest >= 0) & (values <= highs[nearest])
        return super().summarise(position, values[is_inside])


@dataclass(frozen=True, eq=False)
class CountInBins(_OfOneFeature):
    """Also counts the values in bins. For each position, `edges` has the upper ends of all bins but the last."""

    edges: tuple[np.ndarray, ...] = ()

    def summarise(self, position: int, values: np.ndarray) -> "Summary":
        summary = super().summarise(position, values)
        if position >= len(self.edges):
            return summary
        edges = self.edges[position]
        bins = np.searchsorted(edges, values[np.isfinite(values)])
        return replace(summary, bin_counts=np.bincount(bins, minlength=len(edges) + 1))


@dataclass(frozen=True, eq=False)
class Histogram:
    """Buckets in ascending order, each with its least value, its greatest value and its count.

    Two floats share a bucket when their bits agree but for the last `shift`, and `shift` is the least that leaves no
    more than a given number of buckets in use. With decimal digits for bits, the values 101, 102, 117 and 250 give:

        4 buckets, shift 0:  101         102  117  250
        3 buckets, shift 1:  101 to 102       117  250
        2 buckets, shift 2:  101 to 117            250

    More values can only raise the shift, and that only joins whole buckets. So any split of the data merges to the same
    histogram, which sketches such as Greenwald-Khanna or t-digest do not. With few distinct values, it is exact.
    """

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

        # A value's rank is interpolated between the ends of its bucket, unless the bucket holds that value alone.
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


@dataclass(frozen=True, eq=False)
class Summary:
    """The moments and the histogram of one column of numbers."""

    observed: int  # All the values, missing ones included. The other fields cover the finite ones.
    moments: Moments
    histogram: Histogram
    bin_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # In the bins of an earlier fit.

    @classmethod
    def of(cls, values: np.ndarray, buckets: int) -> "Summary":
        ascending = values[np.isfinite(values)].astype(np.float64, copy=False)
        ascending += 0.0  # It turns -0.0 into 0.0.
        ascending.sort()
        return cls(len(values), Moments.of(ascending), Histogram.of(ascending, buckets))

    def merged(self, other: "Summary", buckets: int) -> "Summary":
        return Summary(
            self.observed + other.observed,
            self.moments + other.moments,
            self.histogram.merged(other.histogram, buckets),
            self.bin_counts + other.bin_counts,
        )

    def distribution(self, shares: tuple[float, ...], with_ranks: bool) -> Distribution:
        quantiles = self.histogram.quantiles(shares)
        edges, at_or_below = self.histogram.deciles()
        return Distribution(
            count=self.moments.count,
            mean=self.moments.mean,
            deviation=self.moments.deviation,
            grid=_as_tuple(self.histogram.quantiles(GRID)),
            edges=_as_tuple(edges),
            at_or_below=_as_tuple(at_or_below),
            quantiles=_as_tuple(quantiles),
            next_values=_as_tuple(self.histogram.next_values(quantiles)),
            ranks=tuple(map(_as_tuple, self.histogram.ranks())) if with_ranks else (),
        )

    def to_row(self) -> dict[str, Any]:
        return {
            "observed": self.observed,
            "count": self.moments.count,
            "total": hex(self.moments.total),
            "squares": hex(self.moments.squares),
            "shift": self.histogram.shift,
            "lows": self.histogram.lows,
            "highs": self.histogram.highs,
            "counts": self.histogram.counts,
            "bin_counts": self.bin_counts,
        }

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Summary":
        moments = Moments(row["count"], int(row["total"], 16), int(row["squares"], 16))
        histogram = Histogram(row["shift"], row["lows"], row["highs"], row["counts"])
        return cls(row["observed"], moments, histogram, row["bin_counts"])


class NumberSummaries(Accumulator):
    """Its Arrow form has a row for each member, width of array and position."""

    def __init__(self, statistic: SummariseNumbers, members: int) -> None:
        self._statistic = statistic
        # For each member, by width and position. A batch of nulls has the width 0.
        self._summaries: list[dict[tuple[int, int], Summary]] = [{} for _ in range(members)]

    def update(self, member: int, values: np.ndarray) -> None:
        rows, width = values.shape
        columns = values.T if width else [np.full(rows, np.nan)]
        for position, column in enumerate(columns):
            self._add(member, width, position, self._statistic.summarise(position, column))

    def to_arrow(self) -> pa.Table:
        rows = []
        for member, summaries in enumerate(self._summaries):
            for (width, position), summary in summaries.items():
                rows.append({"member": member, "width": width, "position": position} | summary.to_row())
        return pa.Table.from_pylist(rows, _SCHEMA)

    def merge(self, other: pa.Table) -> None:
        for values in zip(*map(_column_values, other.columns), strict=True):
            row = dict(zip(_SCHEMA.names, values, strict=True))
            self._add(row["member"], row["width"], row["position"], Summary.from_row(row))

    def fields(self, member: int) -> dict[str, Any]:
        statistic = self._statistic
        distributions = [summary.distribution(statistic.quantiles, statistic.ranks) for summary in self.of(member)]
        return {"observed": self.observed(member), "distributions": tuple(distributions)}

    def observed(self, member: int) -> int:
        return sum(summary.observed for (_, position), summary in self._summaries[member].items() if position == 0)

    def widths(self, member: int) -> set[int]:
        """The lengths that a member's arrays had. The methods below need there to be one at most."""
        return {width for width, _ in self._summaries[member] if width}

    def of(self, member: int) -> list[Summary]:
        """The summary of each position."""
        width = max(self.widths(member), default=0)
        return [self._summaries[member][width, position] for position in range(width)]

    def further_pass(self, member: int) -> SummariseWithin | None:
        """What to gather in a further pass, if a requested quantile could be off by more than `_RANK_ERROR`."""
        if not self._statistic.quantiles:
            return None
        ranges = {}
        for position, summary in enumerate(self.of(member)):
            crowded = summary.histogram.crowded(_RANK_ERROR)
            if crowded.any():
                ranges[position] = (summary.histogram.lows[crowded], summary.histogram.highs[crowded])
        return SummariseWithin(self._statistic.quantiles, ranges=ranges) if ranges else None

    def refine(self, member: int, finer_summaries: list[Summary]) -> bool:
        """Takes the result of `further_pass`. Returns False if it did not find the values that the first pass did."""
        summaries = self.of(member)
        if len(finer_summaries) != len(summaries):
            return False
        for position, (summary, finer) in enumerate(zip(summaries, finer_summaries, strict=True)):
            crowded = summary.histogram.crowded(_RANK_ERROR)
            if finer.moments.count != summary.histogram.counts[crowded].sum():
                return False
            histogram = summary.histogram.refined(crowded, finer.histogram)
            self._summaries[member][len(summaries), position] = replace(summary, histogram=histogram)
        return True

    def _add(self, member: int, width: int, position: int, summary: Summary) -> None:
        summaries = self._summaries[member]
        if earlier := summaries.get((width, position)):
            summary = earlier.merged(summary, self._statistic.buckets)
        summaries[width, position] = summary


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


def _as_tuple(values: np.ndarray) -> tuple[Any, ...]:
    return tuple(values.tolist())


def _column_values(column: pa.ChunkedArray) -> list[Any]:
    """A list comes as a NumPy array."""
    if pa.types.is_list(column.type):
        return [cell.values.to_numpy() for cell in column]
    return list(column.to_pylist())
