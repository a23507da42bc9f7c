"""The index of a column of ids, in which new ids and a change of the active ones are no drift.

`fitted/turnover.py` says how many new ids are ordinary. Within that, only a few ids keep a bin of their own: those with
a large share of the fit, and those that have taken over since, as a placeholder does. All others are one bin, known or
not. Beyond that, each function here gives None, and the column is compared as any category is.
"""

import math
from dataclasses import dataclass

import numpy as np

from sparkfeat.drift.bins import Bin, NewCounts, StoredCells, aligned, hash_sample
from sparkfeat.features.base import Fit
from sparkfeat.fitted.turnover import are_respelled, holds_ids, most_new

_SURELY_IDS = 1000  # Fewer values may be a closed set, such as airports, unless new ones turn up or few are active.
_SOME_NEW = 0.01  # As a share of the rows.
_FEW_ACTIVE = 0.25  # As a share of the ids that a fresh sample would have.
_STANDARD_ERRORS = 2
_FEW_IDS = 20  # Fewer may all be new by chance, and one of them may have any share.
_MOST_RESPELLED = 0.02
_LARGE_SHARE = 0.1


@dataclass(frozen=True)
class _Turnover:
    """What one column shows of its ids."""

    fitted: np.ndarray  # The counts of its known ids, or of a sample of them.
    size_ratio: float  # The new values for each fitted one.
    fitted_ids: float
    new_ids: float  # How many distinct ones the new data has, or its sample.
    cut: float  # These three are shares of unknown values: in the fit, in a fresh sample like it, and in the new data.
    by_chance: float
    unknown: float
    has_new: bool

    def is_ordinary(self, fit: Fit) -> bool:
        counts = self.fitted[self.fitted > 0]
        if not (len(counts) and holds_ids(fit, self.fitted_ids)):
            return False
        in_a_fresh_sample = (1 - np.exp(-self.size_ratio * counts)).sum()
        are_ids = self.fitted_ids >= _SURELY_IDS or self.new_ids < max(_FEW_ACTIVE * in_a_fresh_sample, _FEW_IDS)
        if not (self.has_new or (are_ids and len(fit.feature._watched_columns) == 1)):
            return False
        limit = most_new(self.by_chance, self.cut, counts.max(), counts.mean())
        error = math.sqrt(limit * (1 - limit) / max(self.new_ids, 1))  # The rows of one id are one sample.
        return self.unknown <= limit + _STANDARD_ERRORS * error and (self.unknown < 1 or self.new_ids < _FEW_IDS)


def bins_of_ids(fit: Fit, new: NewCounts, unknown_texts: list[str], by_chance: float) -> list[Bin] | None:
    """`unknown_texts` are those of `new.unknown`, and `by_chance` is the unknown share of a fresh sample."""
    counts, total = np.asarray(fit.statistics.counts), fit.statistics.counted
    if not (total and new.total):
        return None
    listed = new.unknown[new.unknown > 0]
    unknown = new.total - int(new.known.sum())
    unlisted_ids = (unknown - listed.sum()) / listed.min() if len(listed) else 0
    new_ids = float(np.count_nonzero(new.known) + len(listed) + unlisted_ids)
    fitted_ids = max(len(fit._vocabulary), fit._vocabulary.distinct)
    cut, share = 1 - counts.sum() / total, unknown / new.total
    turnover = _Turnover(
        counts, new.total / total, fitted_ids, new_ids, cut, by_chance, share, share >= cut + _SOME_NEW
    )
    if not turnover.is_ordinary(fit):
        return None
    respelled = new.unknown[are_respelled(fit, unknown_texts)].sum() / max(listed.sum(), 1)
    if respelled * turnover.unknown > _MOST_RESPELLED:
        return None
    before, after = np.append(counts, np.zeros_like(listed)), np.append(new.known, listed)
    return _pooled(before, after, total, new.total, new_ids)


def bins_of_hashed_ids(
    fit: Fit, groups: list[StoredCells], least: list[StoredCells], by_chance: float, unseen: float
) -> list[Bin] | None:
    """`groups` and `least` are the histograms of the fit and of the new data, and the shares are `unseen_shares`."""
    _, before, after = aligned(*groups)
    if not (before.any() and after.any()):
        return None
    sampled, sampled_new, share = hash_sample(*least)
    fitted_ids, new_ids = (np.count_nonzero(counts) / share for counts in (sampled, sampled_new))
    # `unseen` allows no sampled value to count for much, so it stays far below 1 even if all are new.
    unknown = max(unseen, sampled_new[sampled == 0].sum() / max(sampled_new.sum(), 1))
    has_new = unseen >= by_chance + _SOME_NEW
    size_ratio = after.sum() / before.sum()
    turnover = _Turnover(
        sampled, size_ratio, fitted_ids, float(np.count_nonzero(sampled_new)), 0, by_chance, unknown, has_new
    )
    if not turnover.is_ordinary(fit):
        return None
    return _pooled(before, after, before.sum(), after.sum(), new_ids)


def _pooled(before: np.ndarray, after: np.ndarray, fitted_total: int, new_total: int, new_ids: float) -> list[Bin]:
    """An id has taken over if it has far more rows than any had in the fit, or among many ids, a far greater share."""
    most_rows = 2 * before.max() * max(new_total / fitted_total, 1)
    greatest_share = max(10 * before.max() / fitted_total, _FEW_IDS / max(new_ids, 1))
    has_taken_over = (after > min(most_rows, greatest_share * new_total)) & (after >= _LARGE_SHARE / 2 * new_total)
    own = np.flatnonzero(has_taken_over | (before >= _LARGE_SHARE * fitted_total))
    others = Bin.of("other ids", fitted_total - before[own].sum(), new_total - after[own].sum())
    return [Bin("some ids", before[own], after[own], before[own]), others]
