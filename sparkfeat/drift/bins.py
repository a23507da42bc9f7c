"""The bins in which two samples are compared, and the population stability index over them.

Numbers go into the fitted deciles (`number_bins`), and keys into the commonest values and a tail (`key_bins`). Times
and hashed values go into the histograms of `CountCells` (`time_bins`, `hash_bins`). Each allows for chance, so that a
fresh sample of the fitted data has an index near 0.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparkfeat.columns.keys import murmur3
from sparkfeat.columns.times import CELLS_OF_CYCLES
from sparkfeat.columns.types import element
from sparkfeat.features.base import Fit
from sparkfeat.fitted.describe import show_numbers, show_value
from sparkfeat.statistics.measured import Distribution
from sparkfeat.statistics.numbers import just_above, just_below
from sparkfeat.statistics.simple import MAX_CELLS

_OWN_BINS = 20  # This many of the commonest values get a bin each.

_ROWS_IN_A_GROUP = 100  # Counted in the smaller sample. Chance then adds at most 0.02 to the index.
_MAX_GROUPS = 10_000
_MIN_MEAN_LENGTH = 1e-3  # Replaces a mean length of zero, which has no logarithm.
_FEW = 30  # A value that was seen fewer times may be among the commonest by chance.

StoredCells = list[list[int]]  # A histogram of `CountCells`: ascending cells, and the count of each.

EMPTY: StoredCells = [[], []]

_FEWEST_RANGES, _MOST_RANGES = 12, 31  # Of the bins of one part of a time.
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_STANDARD_ERRORS = 6  # A group of hashes whose share moves by more gets a bin of its own.
_FEWEST_ROWS = 5  # Counted in the smaller sample. With fewer, a standard error says little.
_MOST_OF_ONE_VALUE = 0.005  # The share of the rows that one sampled value may stand for.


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


def key_bins(fit: Fit, pooled: np.ndarray, new: NewCounts, is_updated: bool, is_history: bool) -> list[Bin]:
    """A bin for each of the commonest values, one for the other known values, and one for the unknown.

    `pooled` is the fit's count of each key, over the features that share the vocabulary, less the histories.
    """
    counts = np.asarray(fit.statistics.counts)
    request = fit._counting
    assert request is not None

    commonest = np.argsort(-counts, kind="stable")[:_OWN_BINS]
    if fit._vocabulary.distinct > _OWN_BINS:
        commonest = commonest[counts[commonest] >= _FEW + request.min_count]
    values = fit._vocabulary.values(commonest, element(fit.statistics.types[0]))
    bins = [
        Bin.of(show_value(value), counts[index], new.known[index], is_value=True)
        for value, index in zip(values, commonest, strict=True)
    ]
    in_tail = np.ones(len(counts), bool)
    in_tail[commonest] = False

    size_ratio = max(new.total, 1) / max(fit.statistics.counted, 1)
    entry_count = _entry_count(fit, pooled)
    fitted_unknown, new_unknown = _unknown_counts(fit, new, entry_count, size_ratio, is_history)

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
    group_count = int(np.clip(tail_rows // _ROWS_IN_A_GROUP, 1, _MAX_GROUPS))
    groups = murmur3(fit._vocabulary.keys)[in_tail] % group_count
    known = "other known" if len(commonest) else "known"
    tail_bin = Bin(
        f"{int(in_tail.sum()):,} {known}",
        fitted=np.bincount(groups, counts[in_tail], minlength=1),
        new=np.bincount(groups, new.known[in_tail], minlength=1),
        expected=np.bincount(groups, expected_tail, minlength=1),
    )
    unknown_label = "unknown" if len(fit._vocabulary) else "any value"
    return [*bins, tail_bin, Bin(unknown_label, fitted_unknown, new_unknown, expected_unknown)]


def unknown_by_chance(fit: Fit, pooled: np.ndarray) -> float:
    """The share of unknown values in a fresh sample of the fitted data, as `key_bins` estimates it."""
    safely_known = np.asarray(fit.statistics.counts)[pooled > _entry_count(fit, pooled)].sum()
    return float(1 - safely_known / max(fit.statistics.counted, 1))


def _entry_count(fit: Fit, pooled: np.ndarray) -> int:
    """What a value needed to get into the vocabulary."""
    request = fit._counting
    assert request is not None
    is_full = len(pooled) > 0 and fit._vocabulary.key_count == request.max_size
    return max(int(pooled.min()) + 1 if is_full else 0, request.min_count)


def _is_closed(fit: Fit) -> bool:
    """Whether even a common value may have found no room: the values are given, or a refit's `keep_for` holds it."""
    request, vocabulary = fit._counting, fit._vocabulary
    assert request is not None
    return request.is_given or (vocabulary.key_count == request.max_size and vocabulary.absences is not None)


def _unknown_counts(
    fit: Fit, new: NewCounts, entry_count: int, size_ratio: float, is_history: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Counts the unknown values of the fitted data and of the new, each as [rare, frequent].

    A frequent value is too common in the new data for the fit to have missed it by chance.
    """
    chance_limit = _FEW + (entry_count + 5 * entry_count**0.5 + 10) * size_ratio
    frequent = new.unknown[new.unknown > chance_limit] if len(fit._vocabulary) else np.zeros(0)

    fitted_total = fit.statistics.counted - fit.statistics.count_summary.total
    # Any more, and they would have got in. But no count in a history lets a value in.
    most = frequent.sum() / size_ratio if is_history or _is_closed(fit) else entry_count * len(frequent)
    fitted_frequent = min(fitted_total, most)
    new_total = new.total - int(new.known.sum())
    return (
        np.array([fitted_total - fitted_frequent, fitted_frequent]),
        np.array([new_total - frequent.sum(), frequent.sum()]),
    )


def time_bins(part: str, fitted: StoredCells, new: StoredCells) -> list[Bin]:
    """A bin for each value of the part, or for neighbouring values where there are many values or few rows."""
    cells, before, after = aligned(fitted, new)
    count = np.clip(min(before.sum(), after.sum()) // _ROWS_IN_A_GROUP, _FEWEST_RANGES, _MOST_RANGES)
    bins = []
    for indices in np.array_split(np.arange(len(cells)), min(count, len(cells))) if len(cells) else ():
        first, last = (_cell_name(part, cell) for cell in cells[indices[[0, -1]]])
        label = first if first == last else f"{first} to {last}"
        bins.append(Bin.of(label, before[indices].sum(), after[indices].sum()))
    return bins or [Bin.of("any value", 0, 0)]


def hash_bins(fitted: StoredCells, new: StoredCells) -> list[Bin]:
    """A bin for each of the fullest groups of hashes, and for each that has changed much. The rest are one bin."""
    cells, before, after = aligned(fitted, new)
    smaller = min(before.sum(), after.sum())
    pooled_shares = (before + after) / max(before.sum() + after.sum(), 1)
    fullest = np.argsort(-pooled_shares, kind="stable")[:_OWN_BINS]
    if len(cells) > _OWN_BINS:
        shares = np.maximum(before / max(before.sum(), 1), after / max(after.sum(), 1))
        fullest = np.union1d(fullest[shares[fullest] * smaller >= _FEW], _most_changed(before, after))
    bins = [Bin.of(f"hash group {cells[index]}", before[index], after[index]) for index in fullest]

    in_tail = np.ones(len(cells), bool)
    in_tail[fullest] = False
    groups = cells[in_tail] % max(1, int(pooled_shares[in_tail].sum() * smaller) // _ROWS_IN_A_GROUP)
    tail_before, tail_after = (np.bincount(groups, counts[in_tail], minlength=1) for counts in (before, after))
    return [*bins, Bin(f"{in_tail.sum()} other hash groups", tail_before, tail_after, tail_before)]


def unseen_shares(fitted: StoredCells, new: StoredCells, fitted_total: int, new_total: int) -> tuple[float, float]:
    """Estimates the share of rows whose value the fit never saw: in a fresh sample like the fit's, and in the new data.

    The histograms have the least hashes of each side, so below their common limit both have the same sample of values.
    """
    before, after, sampled_share = hash_sample(fitted, new)
    sampled_rows = new_total * sampled_share
    if not (fitted_total and new_total):
        return 0.0, 0.0

    # By the Good-Turing estimate, unseen values fill as many rows as those that were seen once.
    singles = np.count_nonzero(before == 1)
    size_ratio = new_total / fitted_total
    expected = singles * size_ratio
    unseen = after[before == 0]
    if sampled_share < 1:  # A common value that happens to be in the sample must not speak for all the others.
        unseen = np.minimum(unseen, max(_MOST_OF_ONE_VALUE * sampled_rows, 2 + 4 * size_ratio))
    deviation = np.sqrt((singles + 1) * size_ratio * (1 + 3 * size_ratio)) if singles or sampled_share < 1 else 0
    excess = unseen.sum() - expected
    if excess <= 3 * deviation:
        excess = 0.0
    by_chance = min(1.0, expected / sampled_rows)
    return by_chance, min(1.0, by_chance + excess / sampled_rows)


def hash_sample(fitted: StoredCells, new: StoredCells) -> tuple[np.ndarray, np.ndarray, float]:
    """Each side's counts of the values below the common limit, and the share of all values that those are."""
    limit = min(cells[-1] + 1 if len(cells) == MAX_CELLS else 2**32 for cells, _ in (fitted, new))
    cells, before, after = aligned(fitted, new)
    return before[cells < limit], after[cells < limit], limit / 2**32


def _most_changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The indices of groups whose share differs far more than chance allows."""
    fitted_total, new_total = max(before.sum(), 1), max(after.sum(), 1)
    pooled = (before + after) / (fitted_total + new_total)
    errors = np.abs(after / new_total - before / fitted_total) / np.sqrt(pooled * (1 / fitted_total + 1 / new_total))
    rows = np.maximum(before / fitted_total, after / new_total) * min(fitted_total, new_total)
    return np.flatnonzero((errors > _STANDARD_ERRORS) & (rows >= _FEWEST_ROWS))


def aligned(fitted: StoredCells, new: StoredCells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells of either histogram, and each one's count in both."""
    cells = np.union1d(fitted[0], new[0]).astype(np.int64)
    counts = np.zeros((2, len(cells)), np.int64)
    for row, (own_cells, own_counts) in zip(counts, (fitted, new), strict=True):
        row[np.searchsorted(cells, own_cells)] = own_counts
    return cells, counts[0], counts[1]


def _cell_name(part: str, cell: int) -> str:
    counted_in = CELLS_OF_CYCLES.get(part, part)
    if counted_in == "hour_of_week":
        return f"{_WEEKDAYS[cell // 24]} {cell % 24}h"
    if counted_in == "weekday":
        return _WEEKDAYS[cell]
    return str(cell) if counted_in == part else f"{counted_in} {cell}"
