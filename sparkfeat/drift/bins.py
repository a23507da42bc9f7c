"""The bins in which two samples are compared, and the population stability index over them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.types import element
from sparkfeat.features.base import Fit
from sparkfeat.fitted.describe import show_numbers, show_value
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.histogram import just_above, just_below
from sparkfeat.statistics.model import Distribution

_OWN_BINS = 20  # So many of the commonest values have a bin each.

_ROWS_IN_A_GROUP = 100  # Of the smaller sample. Chance then adds 0.02 at most to the index.
_MOST_GROUPS = 10_000
_SHORTEST = 1e-3  # The mean length that stands for none.
_FEW = 30  # A value that was seen fewer times may be among the commonest by chance.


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
    if not before.any() or not after.any():
        return 0.0
    used = (before > 0) | (after > 0)
    p, q = before[used] / before.sum(), after[used] / after.sum()
    p = np.where(p > 0, p, np.minimum(q, 0.5 / before.sum()))
    q = np.where(q > 0, q, np.minimum(p, 0.5 / after.sum()))
    return float(((p - q) * np.log(p / q)).sum())


def number_edges(distribution: Distribution) -> np.ndarray:
    """The fitted deciles, between an edge just below the least value and one just above the greatest."""
    least, greatest = np.array(distribution.grid)[[0, -1]]
    return np.array([just_below(least), *distribution.edges, just_above(greatest)])


def number_bins(distribution: Distribution, new: list[int]) -> list[Bin]:
    if not distribution.count:
        return [Bin.of("any number", 0, sum(new))]
    grid = np.array(distribution.grid)
    hemmed = dict(zip([*just_below(grid), *just_above(grid)], [*grid, *grid], strict=True))
    ends = show_numbers([grid[0], *(hemmed.get(edge, edge) for edge in distribution.edges), grid[-1]])
    inner = (low if low == high else f"{low} to {high}" for low, high in itertools.pairwise(ends))
    labels = [f"below {ends[0]}", *inner, f"above {ends[-1]}"]
    fitted = np.diff([0, 0, *distribution.at_or_below, distribution.count, distribution.count]).tolist()
    return [Bin.of(*one) for one in zip(labels, fitted, new, strict=True)]


def length_index(fitted: float, new: float) -> float:
    """The same sum over the lengths of lists. A fit keeps only their mean, so they are taken to be geometric."""
    p, q = max(fitted, _SHORTEST), max(new, _SHORTEST)
    return float((p - q) * np.log(p * (1 + q) / (q * (1 + p))))


@dataclass(frozen=True)
class NewCounts:
    """What the new data has of one feature's keys."""

    total: int  # The values that are not null.
    known: np.ndarray  # For each key of the vocabulary.
    unknown: np.ndarray  # For each of the commonest other keys.


def key_bins(fit: Fit, pooled: np.ndarray, new: NewCounts, is_updated: bool) -> list[Bin]:
    """A bin for each of the commonest values, one for the other known values, and one for the unknown.

    `pooled` is the fit's count of each key, over all the features that share the vocabulary.
    """
    counts, vocabulary, request = fit.statistics.counts, fit.vocabulary, fit.feature.request()
    assert counts is not None
    assert isinstance(request, CountKeys)
    own = np.argsort(-counts, kind="stable")[:_OWN_BINS]
    if vocabulary.distinct > _OWN_BINS:
        own = own[counts[own] >= _FEW + request.min_count]
    values = vocabulary.values(own, element(fit.statistics.types[0]))
    bins = [Bin.of(show_value(v), counts[at], new.known[at], True) for v, at in zip(values, own, strict=True)]
    rest = np.ones(len(counts), bool)
    rest[own] = False

    # A fresh sample has values that this one missed by chance. By Good and Turing, they take as many rows as the
    # values that only just got in. Up to so many unknown values are no drift, as long as each of them is rare.
    scale = max(new.total, 1) / max(fit.statistics.counted, 1)
    least = int(pooled.min()) + 1 if len(pooled) and len(pooled) == request.max_size else request.min_count
    borderline = np.where(pooled <= least, counts, 0)[rest]
    floods = new.unknown[new.unknown > _FEW + (least + 5 * least**0.5 + 10) * scale] if len(pooled) else np.zeros(0)
    cut, unknown = fit.statistics.counted - int(counts.sum()), new.total - int(new.known.sum())
    cut_floods = min(cut, least * len(floods))
    excess = (unknown - floods.sum()) / scale - (cut - cut_floods)
    allowed = float(np.clip(excess, 0, borderline.sum()))
    expected = counts[rest] - borderline * (allowed / max(borderline.sum(), 1))
    if is_updated and excess < 0:  # Values that were cut at first may have got in since.
        allowed = excess

    # Groups by rank would differ in any fresh sample, since the rank was won partly by chance. A hash is not.
    rows = expected.sum() * min(scale, 1)
    groups = murmur3(vocabulary.keys)[rest] % int(np.clip(rows // _ROWS_IN_A_GROUP, 1, _MOST_GROUPS))
    before, after, fresh = (np.bincount(groups, one, minlength=1) for one in (counts[rest], new.known[rest], expected))
    bins.append(Bin(f"{int(rest.sum()):,} {'other ' * bool(len(own))}known", before, after, fresh))
    before, after = np.array([cut - cut_floods, cut_floods]), np.array([unknown - floods.sum(), floods.sum()])
    return [*bins, Bin("unknown" if len(vocabulary) else "any value", before, after, before + np.array([allowed, 0]))]
