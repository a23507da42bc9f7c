"""Measures what a candidate feature tells of the label, beyond those that are already chosen.

The model is additive, and small enough to try hundreds of candidates in a second. A candidate is a *grouping*: a whole
number for each row, such as a category, a pair of categories or the range that an amount is in. Each group gets an
*effect*, which is added to its rows' logits or predicted values. The effect is one Newton step on the group's fitted
rows, shrunk towards zero by empirical Bayes: the less the groups differ beyond chance, and the fewer rows a group has,
the more it shrinks. So noise gets no effect at all, and nothing needs tuning.

A candidate's *gain* is how much its effects lower the loss of the held-out rows.
"""

from typing import NamedTuple

import numpy as np

_LARGEST_STEP = 3.0  # Of a logit. A Newton step overshoots in a group that holds most of a rare class.
_TAIL_ROWS = 30  # The fewest rows in a range at the end of an amount.


class Gain(NamedTuple):
    """Both are shares of the loss of a constant prediction."""

    size: float
    error: float  # Its standard error.

    def is_clear(self, errors: float, least: float = 0.0) -> bool:
        """Whether it is more than so many standard errors, and more than `least`."""
        return self.size > max(errors * self.error, least)


class Trial:
    """An additive model of a label, once for each fold.

    Args:
        y: [rows, outputs]. For classes, each output is 1 where the row has that class, and otherwise 0.
        is_held_out: bool [folds, rows]. Each fold's model is fitted on its other rows. No row is in two folds.
    """

    def __init__(self, y: np.ndarray, has_classes: bool, is_held_out: np.ndarray) -> None:
        self._folds = [_Fold(y, has_classes, mask) for mask in is_held_out]
        self._constant_loss = max(float(self._losses().mean()), 1e-12)

    @property
    def loss(self) -> float:
        """Of the held-out rows, as a share of a constant prediction's."""
        return float(self._losses().mean()) / self._constant_loss

    def gain(self, groups: np.ndarray) -> Gain:
        """`groups` has a whole number for each row, from 0 up to no more than the number of rows."""
        falls = np.concatenate([fold.falls(groups) for fold in self._folds]) / self._constant_loss
        return Gain(float(falls.mean()), float(falls.std() / np.sqrt(len(falls))))

    def add(self, groups: np.ndarray, share: float = 1.0) -> None:
        """Adds a share of the groups' effects. To add them again takes up what is left."""
        for fold in self._folds:
            fold.add(groups, share)

    def _losses(self) -> np.ndarray:
        return np.concatenate([fold.losses for fold in self._folds])


class _Fold:
    """One model. Its arrays are [outputs, rows], so that each output is contiguous."""

    def __init__(self, y: np.ndarray, has_classes: bool, is_held_out: np.ndarray) -> None:
        self._has_classes = has_classes
        self._fitted, self._held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        self._y = np.ascontiguousarray(y.T, np.float64)
        self._held_out_y = self._y[:, self._held_out]
        start = (self._y[:, self._fitted].sum(axis=1, keepdims=True) + 0.5 * has_classes) / (len(self._fitted) + 1)
        self._margins = np.repeat(np.log(start / (1 - start)) if has_classes else start, len(y), axis=1)
        self._update()

    def falls(self, groups: np.ndarray) -> np.ndarray:
        """How much the groups' effects would lower each held-out row's loss."""
        effects = self._effects(groups)
        return self.losses - self._losses_at(self._held_out_margins + effects[:, groups[self._held_out]])

    def add(self, groups: np.ndarray, share: float) -> None:
        self._margins += share * self._effects(groups)[:, groups]
        self._update()

    def _update(self) -> None:
        margins, y = self._margins[:, self._fitted], self._y[:, self._fitted]
        if self._has_classes:
            chances = 1 / (1 + np.exp(-margins))
            self._residuals, self._weights = y - chances, chances * (1 - chances)
        else:
            variances = np.square(y - margins).mean(axis=1, keepdims=True) + 1e-12
            self._residuals, self._weights = (y - margins) / variances, np.ones_like(y) / variances
        self._held_out_margins = self._margins[:, self._held_out]
        self.losses = self._losses_at(self._held_out_margins)

    def _losses_at(self, margins: np.ndarray) -> np.ndarray:
        if self._has_classes:
            return (np.log1p(np.exp(margins)) - self._held_out_y * margins).sum(axis=0)
        return np.square(self._held_out_y - margins).sum(axis=0)

    def _effects(self, groups: np.ndarray) -> np.ndarray:
        """[outputs, groups]. If a group has no effect, the variance of its summed residuals is its summed weight."""
        own, count = groups[self._fitted], int(groups.max()) + 1
        sums = np.array([np.bincount(own, residuals, count) for residuals in self._residuals])
        weights = np.array([np.bincount(own, weights, count) for weights in self._weights])
        by_chance = np.array([np.bincount(own, residuals**2, count) for residuals in self._residuals])
        # The variance of the true effects, from how much the residuals within a group agree. One row cannot tell.
        squared_weights = np.array([np.bincount(own, weights**2, count) for weights in self._weights])
        evenness = 1 / (1 + weights) ** 2  # Without it, the largest group alone would decide.
        agreement = (evenness * (sums**2 - by_chance)).sum(axis=1, keepdims=True)
        pairs = (evenness * (weights**2 - squared_weights)).sum(axis=1, keepdims=True)
        variance = np.maximum(agreement, 0) / (pairs + 1e-9)
        effects = variance * sums / (variance * weights + 1)
        return effects.clip(-_LARGEST_STEP, _LARGEST_STEP) if self._has_classes else effects


def ranges_of(numbers: np.ndarray, count: int = 16) -> np.ndarray:
    """A grouping of amounts: `count` ranges of equally many rows, ever smaller ones at both ends, and 0 for NaN."""
    ascending = np.sort(numbers[~np.isnan(numbers)])
    rows = len(ascending)
    if not rows:
        return np.zeros(len(numbers), np.intp)
    tails = [size for size in rows // (count * 4 ** np.arange(1, 8)) if size >= _TAIL_ROWS]
    positions = [*(rows * np.arange(1, count) // count), *tails, *(rows - size for size in tails)]
    edges = np.unique(ascending[positions])
    # A value at an edge is a range of its own if it is common, as 0 often is.
    is_common = np.searchsorted(ascending, edges, "right") - np.searchsorted(ascending, edges) > rows / count
    groups = 1 + np.searchsorted(edges, numbers, "right") + np.searchsorted(edges[is_common], numbers)
    return np.where(np.isnan(numbers), 0, groups)
