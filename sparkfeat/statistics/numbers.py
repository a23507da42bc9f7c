"""Moments and quantiles of numbers, at each position of a feature's arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.accumulator import Accumulator, Statistic
from sparkfeat.statistics.summary import SUMMARY_TYPES, Summary

RANK_ERROR = 0.002  # A quantile that a feature asks for is off by at most this share of the values.

Ranges = tuple[np.ndarray, np.ndarray]  # The lows and highs of closed ranges, ascending.

_COARSE_BUCKETS = 1_024
_FINE_BUCKETS = 16_384
_SCHEMA = pa.schema({"member": pa.int32(), "width": pa.int32(), "position": pa.int32()} | SUMMARY_TYPES)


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

    def summarise(self, position: int, values: np.ndarray) -> Summary:
        return Summary.of(values, self.buckets)


class _OfOneFeature(SummariseNumbers):
    """No other feature shares it."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class SummariseWithin(_OfOneFeature):
    """A closer look at the values in some ranges of each position."""

    ranges: Mapping[int, Ranges] = field(default_factory=dict)

    def summarise(self, position: int, values: np.ndarray) -> Summary:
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

    def summarise(self, position: int, values: np.ndarray) -> Summary:
        summary = super().summarise(position, values)
        if position >= len(self.edges):
            return summary
        edges = self.edges[position]
        bins = np.searchsorted(edges, values[np.isfinite(values)])
        return replace(summary, bin_counts=np.bincount(bins, minlength=len(edges) + 1))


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
        for cells in zip(*map(_cells, other.columns), strict=True):
            row = dict(zip(_SCHEMA.names, cells, strict=True))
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

    def closer_look(self, member: int) -> SummariseWithin | None:
        """What to gather in a further pass, if a requested quantile could be off by more than RANK_ERROR."""
        if not self._statistic.quantiles:
            return None
        ranges = {}
        for position, summary in enumerate(self.of(member)):
            crowded = summary.histogram.crowded(RANK_ERROR)
            if crowded.any():
                ranges[position] = (summary.histogram.lows[crowded], summary.histogram.highs[crowded])
        return SummariseWithin(self._statistic.quantiles, ranges=ranges) if ranges else None

    def refine(self, member: int, closer: list[Summary]) -> bool:
        """Takes the result of `closer_look`. Returns False if it did not find the values that the first pass did."""
        summaries = self.of(member)
        if len(closer) != len(summaries):
            return False
        for position, (summary, finer) in enumerate(zip(summaries, closer, strict=True)):
            crowded = summary.histogram.crowded(RANK_ERROR)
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


def _cells(column: pa.ChunkedArray) -> list[Any]:
    """A list comes as a NumPy array."""
    if pa.types.is_list(column.type):
        return [cell.values.to_numpy() for cell in column]
    return list(column.to_pylist())
