"""The bins of times and of hashed values, from the histograms of `CountCells`."""

import numpy as np

from sparkfeat.columns.calendar import CELLS_OF_CYCLES
from sparkfeat.drift.bins import FEW, OWN_BINS, ROWS_IN_A_GROUP, Bin
from sparkfeat.statistics.cells import MAX_CELLS

Histogram = list[list[int]]  # Ascending cells, and the count of each.

EMPTY: Histogram = [[], []]

_FEWEST_RANGES, _MOST_RANGES = 12, 31
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_STANDARD_ERRORS = 6
_FEWEST_ROWS = 5  # Counted in the smaller sample. With fewer, a standard error says little.
_MOST_OF_ONE_VALUE = 0.005  # The share of the rows that one sampled value may stand for.


def time_bins(part: str, fitted: Histogram, new: Histogram) -> list[Bin]:
    """A bin for each value of the part, or for neighbouring values where there are many values or few rows."""
    cells, before, after = _aligned(fitted, new)
    count = np.clip(min(before.sum(), after.sum()) // ROWS_IN_A_GROUP, _FEWEST_RANGES, _MOST_RANGES)
    bins = []
    for places in np.array_split(np.arange(len(cells)), min(count, len(cells))) if len(cells) else ():
        first, last = (_cell_name(part, cell) for cell in cells[places[[0, -1]]])
        label = first if first == last else f"{first} to {last}"
        bins.append(Bin.of(label, before[places].sum(), after[places].sum()))
    return bins or [Bin.of("any value", 0, 0)]


def hash_bins(fitted: Histogram, new: Histogram) -> list[Bin]:
    """A bin for each of the fullest groups of hashes, and for each that has changed much. The rest are one bin."""
    cells, before, after = _aligned(fitted, new)
    smaller = min(before.sum(), after.sum())
    pooled_shares = (before + after) / max(before.sum() + after.sum(), 1)
    fullest = np.argsort(-pooled_shares, kind="stable")[:OWN_BINS]
    if len(cells) > OWN_BINS:
        shares = np.maximum(before / max(before.sum(), 1), after / max(after.sum(), 1))
        fullest = np.union1d(fullest[shares[fullest] * smaller >= FEW], _most_changed(before, after))
    bins = [Bin.of(f"hash group {cells[place]}", before[place], after[place]) for place in fullest]

    in_tail = np.ones(len(cells), bool)
    in_tail[fullest] = False
    groups = cells[in_tail] % max(1, int(pooled_shares[in_tail].sum() * smaller) // ROWS_IN_A_GROUP)
    tail_before, tail_after = (np.bincount(groups, counts[in_tail], minlength=1) for counts in (before, after))
    return [*bins, Bin(f"{in_tail.sum()} other hash groups", tail_before, tail_after, tail_before)]


def unseen_shares(fitted: Histogram, new: Histogram, fitted_total: int, new_total: int) -> tuple[float, float]:
    """Estimates the share of rows whose value the fit never saw: in a fresh sample like the fit's, and in the new data.

    The histograms have the least hashes of each side, so below their common limit both have the same sample of values.
    """
    limit = min(cells[-1] + 1 if len(cells) == MAX_CELLS else 2**32 for cells, _ in (fitted, new))
    cells, before, after = _aligned(fitted, new)
    before, after = before[cells < limit], after[cells < limit]
    sampled_share = limit / 2**32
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


def _most_changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The places of groups whose share differs far more than chance allows."""
    fitted_total, new_total = max(before.sum(), 1), max(after.sum(), 1)
    pooled = (before + after) / (fitted_total + new_total)
    errors = np.abs(after / new_total - before / fitted_total) / np.sqrt(pooled * (1 / fitted_total + 1 / new_total))
    rows = np.maximum(before / fitted_total, after / new_total) * min(fitted_total, new_total)
    return np.flatnonzero((errors > _STANDARD_ERRORS) & (rows >= _FEWEST_ROWS))


def _aligned(fitted: Histogram, new: Histogram) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
