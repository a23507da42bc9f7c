"""The mergeable summary of one position of one feature's numbers, and its form between Spark tasks."""

import json
from dataclasses import dataclass, replace

import numpy as np

from sparkfeat.statistics.histogram import Histogram
from sparkfeat.statistics.model import GRID, Distribution, SummariseNumbers
from sparkfeat.statistics.moments import Moments

Place = tuple[int, int]  # The feature's index, and the position within its arrays.

_COARSE_BUCKETS = 1_024
_FINE_BUCKETS = 16_384


@dataclass(frozen=True, eq=False)
class Summary:
    place: Place
    buckets: int
    moments: Moments
    histogram: Histogram

    @classmethod
    def of(cls, place: Place, values: np.ndarray, request: SummariseNumbers) -> "Summary":
        ascending = values[np.isfinite(values)].astype(np.float64, copy=False)
        ascending += 0.0  # It turns -0.0 into 0.0.
        ascending.sort()
        buckets = _FINE_BUCKETS if request.quantiles else _COARSE_BUCKETS
        return cls(place, buckets, Moments.of(ascending), Histogram.of(ascending, buckets))

    def merge_into(self, summaries: dict[Place, "Summary"]) -> None:
        merged = self
        if other := summaries.get(self.place):
            histogram = self.histogram.merged(other.histogram, self.buckets)
            merged = replace(self, moments=self.moments + other.moments, histogram=histogram)
        summaries[self.place] = merged

    def distribution(self, request: SummariseNumbers) -> Distribution:
        grid, quantiles = self.histogram.quantiles(GRID), self.histogram.quantiles(request.quantiles)
        edges, at_or_below = self.histogram.deciles()
        return Distribution(
            count=self.moments.count,
            mean=self.moments.mean,
            deviation=self.moments.deviation,
            grid=tuple(grid.tolist()),
            edges=tuple(edges.tolist()),
            at_or_below=tuple(at_or_below.tolist()),
            quantiles=tuple(quantiles.tolist()),
            next_values=tuple(self.histogram.next_values(quantiles).tolist()),
            ranks=tuple(tuple(one.tolist()) for one in self.histogram.ranks()) if request.ranks else (),
        )

    def to_bytes(self) -> bytes:
        moments, histogram = self.moments, self.histogram
        head = [self.place, self.buckets, histogram.shift, moments.count, moments.total, moments.squares]
        arrays = (histogram.lows, histogram.highs, histogram.counts)
        return json.dumps(head).encode() + b"\n" + b"".join(array.tobytes() for array in arrays)

    @classmethod
    def from_bytes(cls, data: bytes, times: int) -> "Summary":
        """The summary of `times` copies of the values that `data` summarises."""
        head, _, body = data.partition(b"\n")
        place, buckets, shift, *sums = json.loads(head)
        lows, highs, counts = np.frombuffer(body, np.float64).reshape(3, -1)
        histogram = Histogram(shift, lows, highs, counts.view(np.int64) * times)
        return cls(tuple(place), buckets, Moments(*sums) * times, histogram)
