"""Scores of predictions, whatever framework made them."""

import numpy as np


def area_under_curve(scores: np.ndarray, y: np.ndarray) -> float | None:
    """The chance that a positive row outscores a negative one, a tie counting half. None without both."""
    negatives, positives = np.sort(scores[y == 0]), np.sort(scores[y == 1])
    if not len(negatives) or not len(positives):
        return None
    twice_beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(twice_beaten.mean() / (2 * len(negatives)))
