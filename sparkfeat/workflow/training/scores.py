"""Scores of predictions, whatever framework made them."""

import numpy as np

from sparkfeat.batch.outputs import Target


def label_score(target: Target, predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[str, float | None]:
    """The name and the value of the score for a label's task. `predicted` has logits, classes or scaled values."""
    if target.task == "binary":
        return "auc", area_under_curve(predicted, y, weights)
    if target.task == "multilabel":
        by_class = [area_under_curve(scores, flags, weights) for scores, flags in zip(predicted.T, y.T, strict=True)]
        known = [area for area in by_class if area is not None]
        return "auc", float(np.mean(known)) if known else None
    if target.task == "multiclass":
        return "accuracy", float(np.average(predicted == y, weights=weights))
    predicted, y = (values.astype(np.float64) * target.spread + target.centre for values in (predicted, y))
    return "rmse", float(np.sqrt(np.average((predicted - y) ** 2, weights=weights)))


def area_under_curve(scores: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """The chance that a positive row scores above a negative one, where a tie counts as half.

    Rows are drawn by their weights. Returns None unless there are rows of both classes.
    """
    weights = np.ones(len(y)) if weights is None else weights.astype(np.float64)
    _, ranks = np.unique(scores, return_inverse=True)
    negatives = np.bincount(ranks, weights * (y == 0))
    positives = np.bincount(ranks, weights * (y == 1))
    if not negatives.any() or not positives.any():
        return None
    below = np.cumsum(negatives) - negatives / 2
    return float(positives @ below / positives.sum() / negatives.sum())
