"""Small gradient-boosted trees on binned columns. They only judge columns, and are never stored."""

from dataclasses import dataclass

import numpy as np

BINS = 48  # Bin 0 holds the nulls.

_RATE = 0.15
_ROWS_OF_PRIOR = 20  # A leaf's value is shrunk as if it had so many more rows, which want no change.
_MIN_CHI_SQUARE = 6  # A split must gain this much, in units of what chance gives one threshold.
_MAX_STEP = 4.0  # In logits.


@dataclass(frozen=True)
class Target:
    """What is predicted: one standardised number with squared loss, or each of some classes with logistic loss."""

    values: np.ndarray  # [outputs, rows]
    has_classes: bool

    def start(self, rows: slice) -> np.ndarray:
        """For every row, the constant scores that suit `rows` best."""
        means = self.values[:, rows].mean(axis=1, keepdims=True)
        if self.has_classes:
            means = means.clip(1e-4, 1 - 1e-4)
            means = np.log(means / (1 - means))
        return np.repeat(means, self.values.shape[1], axis=1)

    def losses(self, scores: np.ndarray, rows: slice) -> np.ndarray:
        """`scores` are those of `rows` alone."""
        values = self.values[:, rows]
        return (np.logaddexp(0, scores) - values * scores if self.has_classes else (scores - values) ** 2).sum(axis=0)

    def slopes(self, scores: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The residuals, which are the negative gradients, and the hessians."""
        if not self.has_classes:
            return self.values[:, rows] - scores, np.ones_like(scores)
        chances = 1 / (1 + np.exp(-scores.clip(-30, 30)))
        return self.values[:, rows] - chances, chances * (1 - chances)


@dataclass(frozen=True)
class Tree:
    """A full binary tree. Node n of a level has the children 2n and 2n + 1. One that is not split sends all left."""

    columns: list[np.ndarray]  # For each level, the column that each node tests.
    thresholds: list[np.ndarray]
    leaves: np.ndarray  # [outputs, leaves]

    @property
    def used(self) -> set[int]:
        levels = zip(self.columns, self.thresholds, strict=True)
        return {int(column) for columns, thresholds in levels for column in columns[thresholds < BINS]}

    def nodes(self, bins: np.ndarray, depth: int | None = None) -> np.ndarray:
        """Where each row is after `depth` levels. `bins` is [columns, rows]."""
        nodes = np.zeros(bins.shape[1], np.intp)
        for columns, thresholds in zip(self.columns[:depth], self.thresholds[:depth], strict=True):
            nodes = _descend(bins, nodes, columns, thresholds)
        return nodes

    def predict(self, bins: np.ndarray) -> np.ndarray:
        return self.leaves.take(self.nodes(bins), axis=1)


def grow(
    bins: np.ndarray, allowed: np.ndarray, residuals: np.ndarray, hessians: np.ndarray, output: int, depth: int
) -> Tree:
    """One step of boosting. `bins` has only the columns `allowed`. The splits suit one output, and the leaves all."""
    nodes = np.zeros(bins.shape[1], np.intp)
    columns, thresholds = [], []
    for level in range(depth):
        gains, cuts = best_splits(bins, nodes, 2**level, residuals[output], hessians[output])
        best, every = gains.argmax(axis=0), np.arange(2**level)
        thresholds.append(np.where(gains[best, every] >= _MIN_CHI_SQUARE, cuts[best, every], BINS).astype(np.uint8))
        columns.append(allowed[best])
        nodes = _descend(bins, nodes, best, thresholds[-1])
    leaves = [
        np.bincount(nodes, own, 2**depth) / (np.bincount(nodes, weights, 2**depth) + _prior(weights))
        for own, weights in zip(residuals, hessians, strict=True)
    ]
    return Tree(columns, thresholds, _RATE * np.clip(leaves, -_MAX_STEP, _MAX_STEP))


def best_splits(
    bins: np.ndarray, nodes: np.ndarray, node_count: int, residuals: np.ndarray, hessians: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each column and node, the gain of the best split and its threshold, as [columns, nodes].

    A group of rows with the residuals G and hessians H can lower the loss by G² / H. The gain is that of the two sides
    less that of the node. It is divided by the residuals' spread, so that for a useless split it is about 1.
    """
    sums = np.empty((2, len(bins), node_count * BINS))
    offsets = nodes * BINS
    for number, column in enumerate(bins):
        cells = offsets + column
        sums[0, number] = np.bincount(cells, residuals, node_count * BINS)
        sums[1, number] = np.bincount(cells, hessians, node_count * BINS)
    left, left_weight = sums.reshape(2, len(bins), node_count, BINS).cumsum(axis=3)
    total, weight, prior = left[..., -1:], left_weight[..., -1:], _prior(hessians)
    gains = left**2 / (left_weight + prior) + (total - left) ** 2 / (weight - left_weight + prior)
    gains -= total**2 / (weight + prior)
    spread = (residuals @ residuals + 1e-12) / (hessians.sum() + 1e-12)
    return gains.max(axis=2) / spread, gains.argmax(axis=2)


def _prior(hessians: np.ndarray) -> float:
    return _ROWS_OF_PRIOR * float(hessians.mean()) + 1e-9


def _descend(bins: np.ndarray, nodes: np.ndarray, columns: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    rows = bins.shape[1]
    values = bins.reshape(-1).take((columns * rows).take(nodes) + np.arange(rows))
    return 2 * nodes + (values > thresholds.take(nodes))
