"""The summary of one column of numbers, and its row in Arrow."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.histogram import Histogram
from sparkfeat.statistics.model import GRID, Distribution
from sparkfeat.statistics.moments import Moments

SUMMARY_TYPES = {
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


@dataclass(frozen=True, eq=False)
class Summary:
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
            grid=_plain(self.histogram.quantiles(GRID)),
            edges=_plain(edges),
            at_or_below=_plain(at_or_below),
            quantiles=_plain(quantiles),
            next_values=_plain(self.histogram.next_values(quantiles)),
            ranks=tuple(map(_plain, self.histogram.ranks())) if with_ranks else (),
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


def _plain(values: np.ndarray) -> tuple[Any, ...]:
    return tuple(values.tolist())
