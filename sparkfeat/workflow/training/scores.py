"""Scores of predictions, whatever framework made them."""

import numpy as np


def area_under_curve(scores: np.ndarray, y: np.ndarray) -> float | None:
    """The chance that a positive row scores above a negative one, where a tie counts as half.

    Returns None unless there are rows of both classes.
    """
    negatives = np.sort(scores[y == 0])
    positives = np.sort(scores[y == 1])
    if not len(negatives) or not len(positives):
        return None
    below = np.searchsorted(negatives, positives, "left")
    at_or_below = np.searchsorted(negatives, positives, "right")
    return float((below + at_or_below).mean() / (2 * len(negatives)))
