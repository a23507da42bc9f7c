"""The bins in which two samples are compared, and the population stability index over them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.types import element
from sparkfeat.features.base import Fit
from sparkfeat.fitted.describe import show_numbers, show_value
from sparkfeat.statistics.histogram import just_above, just_below
from sparkfeat.statistics.model import Distribution

OWN_BINS = 20  # This many of the commonest values get a bin each.

ROWS_IN_A_GROUP = 100  # Counted in the smaller sample. Chance then adds at most 0.02 to the index.
_MAX_GROUPS = 10_000
_MIN_MEAN_LENGTH = 1e-3  # Replaces a mean length of zero, which has no logarithm.
FEW = 30  # A value that was seen fewer times may be among the commonest by chance.


@dataclass(frozen=True)
class Bin:
    """How many fitted and new values fall into a bin. A bin that pools many values has a count for each group."""

    label: str
    fitted: np.ndarray
    new: np.ndarray
    expected: np.ndarray  # What `fitted` would be in a fresh sample of the same size.
    is_value: bool = False  # Whether the label is a value from the data, and not our description.

    @classmethod
    def of(cls, label: str, fitted: int, new: int, is_value: bool = False) -> "Bin":
        return cls(label, np.array([fitted]), np.array([new]), np.array([fitted]), is_value)


def stability_index(bins: Iterable[Bin]) -> float:
    """Sums (p - q) ln(p / q) over the bins, where p is the fitted share and q the new one.

    A bin that is empty on one side counts as half a value there, or as the other side's share if that is less.
    """
    bins = list(bins)
    before = np.concatenate([bin_.expected for bin_ in bins])
    after = np.concatenate([bin_.new for bin_ in bins])
    if not before.any() or not after.any():
        return 0.0
    used = (before > 0) | (after > 0)
    p = before[used] / before.sum()
    q = after[used] / after.sum()
    p = np.where(p > 0, p, np.minimum(q, 0.5 / before.sum()))
    q = np.where(q > 0, q, np.minimum(p, 0.5 / after.sum()))
    return float(((p - q) * np.log(p / q)).sum())


def number_edges(distribution: Distribution) -> np.ndarray:
    """The fitted deciles, between an edge just below the least value and one just above the greatest."""
    least, greatest = np.array(distribution.grid)[[0, -1]]
    return np.array([just_below(least), *distribution.edges, just_above(greatest)])


def number_bins(distribution: Distribution, new: list[int]) -> list[Bin]:
    """The bins that `number_edges` cuts. `new` has the count of new values in each."""
    if not distribution.count:
        return [Bin.of("any number", 0, sum(new))]
    # The bins below and above the fitted range hold no fitted value.
    cumulative = [0, 0, *distribution.at_or_below, distribution.count, distribution.count]
    fitted = np.diff(cumulative).tolist()
    labels = _range_labels(distribution)
    return [Bin.of(label, before, after) for label, before, after in zip(labels, fitted, new, strict=True)]


def _range_labels(distribution: Distribution) -> list[str]:
    # A very common value has an edge just below it and one just above. Both are shown as the value itself.
    grid = np.array(distribution.grid)
    value_beside = dict(zip(just_below(grid), grid, strict=True))
    value_beside.update(zip(just_above(grid), grid, strict=True))
    edges = [value_beside.get(edge, edge) for edge in distribution.edges]
    ends = show_numbers([grid[0], *edges, grid[-1]])
    ranges = [low if low == high else f"{low} to {high}" for low, high in itertools.pairwise(ends)]
    return [f"below {ends[0]}", *ranges, f"above {ends[-1]}"]


def length_index(fitted: float, new: float) -> float:
    """The stability index of lists' lengths. A fit keeps only their mean, so they are assumed to be geometric."""
    p = max(fitted, _MIN_MEAN_LENGTH)
    q = max(new, _MIN_MEAN_LENGTH)
    return float((p - q) * np.log(p * (1 + q) / (q * (1 + p))))


@dataclass(frozen=True)
class NewCounts:
    """How often the new data has each key of one feature."""

    total: int  # The values that are not null.
    known: np.ndarray  # For each key of the vocabulary.
    unknown: np.ndarray  # For each of the commonest other keys.


def key_bins(fit: Fit, pooled: np.ndarray, new: NewCounts, is_updated: bool) -> list[Bin]:
    """A bin for each of the commonest values, one for the other known values, and one for the unknown.

    `pooled` is the fit's count of each key, over all the features that share the vocabulary.
    """
    counts = np.asarray(fit.statistics.counts)
    request = fit.counting
    assert request is not None

    commonest = np.argsort(-counts, kind="stable")[:OWN_BINS]
    if fit.vocabulary.distinct > OWN_BINS:
        commonest = commonest[counts[commonest] >= FEW + request.min_count]
    values = fit.vocabulary.values(commonest, element(fit.statistics.types[0]))
    bins = [
        Bin.of(show_value(value), counts[index], new.known[index], is_value=True)
        for value, index in zip(values, commonest, strict=True)
    ]
    in_tail = np.ones(len(counts), bool)
    in_tail[commonest] = False

    size_ratio = max(new.total, 1) / max(fit.statistics.counted, 1)
    is_full = len(pooled) > 0 and len(pooled) == request.max_size
    entry_count = int(pooled.min()) + 1 if is_full else request.min_count  # What a value needed to get in.
    fitted_unknown, new_unknown = _unknown_counts(fit, new, entry_count, size_ratio)

    # A fresh sample has values that the fit missed by chance. By the Good-Turing estimate, they fill as many rows as
    # the values that only just entered the vocabulary. Up to that many rare unknown values are not drift, so their
    # rows move from the tail's expected counts to those of the unknown bin.
    borderline = np.where(pooled <= entry_count, counts, 0)[in_tail]
    excess = new_unknown[0] / size_ratio - fitted_unknown[0]
    by_chance = float(np.clip(excess, 0, borderline.sum()))
    expected_tail = counts[in_tail] - borderline * (by_chance / max(borderline.sum(), 1))
    if is_updated and excess < 0:  # Values that the first fit left out may have entered since.
        by_chance = excess
    expected_unknown = fitted_unknown + np.array([by_chance, 0])

    # The tail is grouped by hash. Groups by rank would differ in any fresh sample, because rank is partly chance.
    tail_rows = expected_tail.sum() * min(size_ratio, 1)
    group_count = int(np.clip(tail_rows // ROWS_IN_A_GROUP, 1, _MAX_GROUPS))
    groups = murmur3(fit.vocabulary.keys)[in_tail] % group_count
    known = "other known" if len(commonest) else "known"
    tail_bin = Bin(
        f"{int(in_tail.sum()):,} {known}",
        fitted=np.bincount(groups, counts[in_tail], minlength=1),
        new=np.bincount(groups, new.known[in_tail], minlength=1),
        expected=np.bincount(groups, expected_tail, minlength=1),
    )
    unknown_label = "unknown" if len(fit.vocabulary) else "any value"
    return [*bins, tail_bin, Bin(unknown_label, fitted_unknown, new_unknown, expected_unknown)]


def _unknown_counts(fit: Fit, new: NewCounts, entry_count: int, size_ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Counts the unknown values of the fitted data and of the new, each as [rare, frequent].

    A frequent value is too common in the new data for the fit to have missed it by chance.
    """
    chance_limit = FEW + (entry_count + 5 * entry_count**0.5 + 10) * size_ratio
    frequent = new.unknown[new.unknown > chance_limit] if len(fit.vocabulary) else np.zeros(0)

    fitted_total = fit.statistics.counted - fit.statistics.count_summary.total
    fitted_frequent = min(fitted_total, entry_count * len(frequent))  # Any more, and they would have got in.
    new_total = new.total - int(new.known.sum())
    return (
        np.array([fitted_total - fitted_frequent, fitted_frequent]),
        np.array([new_total - frequent.sum(), frequent.sum()]),
    )
