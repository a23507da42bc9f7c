"""The bins in which two samples are compared, and the population stability index over them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparkfeat.describe import show_numbers, show_value
from sparkfeat.features.base import Fit
from sparkfeat.hashing import murmur3
from sparkfeat.statistics.model import CountKeys, Distribution
from sparkfeat.types import element

OWN_BINS = 20  # So many of the commonest values have a bin each.

_ROWS_IN_A_GROUP = 100  # Of the smaller sample. Chance then adds 0.02 at most to the index.
_MOST_GROUPS = 10_000
_ROUNDING = 1e-6  # A number this close to the fitted range, relatively, is inside it.


@dataclass(frozen=True)
class Bin:
    """How many values fell into it. A bin that pools many values has counts for groups of them."""

    label: str
    fitted: np.ndarray
    new: np.ndarray
    expected: np.ndarray  # What `fitted` would be in a fresh sample of the same size.
    is_value: bool = False  # Whether the label is a value from the data, and not our description.

    @classmethod
    def of(cls, label: str, fitted: int, new: int, is_value: bool = False) -> "Bin":
        return cls(label, np.array([fitted]), np.array([new]), np.array([fitted]), is_value)


def stability_index(bins: Iterable[Bin]) -> float:
    """The sum of (p - q) ln(p / q). An empty bin counts as half a value, or as the other share if that is less."""
    before, after = (np.concatenate(counts) for counts in zip(*((one.expected, one.new) for one in bins), strict=True))
    used = (before > 0) | (after > 0)
    p, q = before[used] / before.sum(), after[used] / after.sum()
    p = np.where(p > 0, p, np.minimum(q, 0.5 / before.sum()))
    q = np.where(q > 0, q, np.minimum(p, 0.5 / after.sum()))
    return float(((p - q) * np.log(p / q)).sum())


def number_edges(distribution: Distribution) -> np.ndarray:
    """The fitted deciles, between an edge just below the least value and one just above the greatest."""
    least, greatest = distribution.grid[0], distribution.grid[-1]
    below = np.nextafter(least - abs(least) * _ROUNDING, -np.inf)
    return np.array([below, *distribution.edges, greatest + abs(greatest) * _ROUNDING])


def number_bins(distribution: Distribution, new: list[int]) -> list[Bin]:
    if not distribution.count:
        return [Bin.of("any number", 0, sum(new))]
    ends = show_numbers([distribution.grid[0], *distribution.edges, distribution.grid[-1]])
    inner = (low if low == high else f"{low} to {high}" for low, high in itertools.pairwise(ends))
    labels = [f"below {ends[0]}", *inner, f"above {ends[-1]}"]
    fitted = np.diff([0, 0, *distribution.at_or_below, distribution.count, distribution.count]).tolist()
    return [Bin.of(*one) for one in zip(labels, fitted, new, strict=True)]


def key_bins(fit: Fit, pooled: np.ndarray, known: np.ndarray, counted: int) -> list[Bin]:
    """A bin for each of the commonest values, one for the other known values, and one for the unknown.

    Args:
        pooled: The fit's count of each key, over all the features that share the vocabulary.
        known: The new data's count of each key.
        counted: The new data's values that are not null.
    """
    counts, vocabulary = fit.statistics.counts, fit.vocabulary
    assert counts is not None
    own = np.argsort(-counts, kind="stable")[:OWN_BINS]
    values = vocabulary.values(own, element(fit.statistics.types[0]))
    bins = [Bin.of(show_value(v), counts[at], known[at], True) for v, at in zip(values, own, strict=True)]

    rest = np.ones(len(counts), bool)
    rest[own] = False
    cut, unknown = fit.statistics.counted - int(counts.sum()), counted - int(known.sum())
    # A fresh sample has values that this one missed by chance. By Good and Turing, they take as many rows as the
    # values that only just got in. Up to so many unknown values are therefore no drift.
    borderline = np.where(pooled <= _borderline_count(fit, pooled), counts, 0)[rest]
    allowed = float(np.clip(unknown / max(counted, 1) * fit.statistics.counted - cut, 0, borderline.sum()))
    expected = counts[rest] - borderline * (allowed / max(borderline.sum(), 1))

    # Groups by rank would differ in any fresh sample, since the rank was won partly by chance. A hash is not.
    rows = min(expected.sum(), expected.sum() / max(fit.statistics.counted, 1) * counted)
    groups = murmur3(vocabulary.keys)[rest] % int(np.clip(rows // _ROWS_IN_A_GROUP, 1, _MOST_GROUPS))
    before, after, fresh = (np.bincount(groups, one, minlength=1) for one in (counts[rest], known[rest], expected))
    bins.append(Bin(f"{int(rest.sum()):,} other known", before, after, fresh))
    label = "unknown" if len(vocabulary) else "any value"
    return [*bins, Bin(label, np.array([cut]), np.array([unknown]), np.array([cut + allowed]))]


def _borderline_count(fit: Fit, pooled: np.ndarray) -> int:
    request = fit.feature.request()
    assert isinstance(request, CountKeys)
    is_full = bool(len(pooled)) and len(pooled) == request.max_size
    return int(pooled.min()) + 1 if is_full else request.min_count
