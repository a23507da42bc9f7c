"""Learning curves, in the coordinates of `templates/training.html`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfeat.fitted.describe import show_numbers

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 350, 10, 170
_TICKS = 4


@dataclass(frozen=True)
class Plot:
    title: str
    curves: dict[str, list[tuple[float, float]]]  # The points of each split.
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    best_x: float


def curve_values(history: list[dict[str, Any]]) -> dict[str, dict[str, dict[int, float]]]:
    """By score and by split, the value after each epoch."""
    values: dict[str, dict[str, dict[int, float]]] = {}
    for entry in history:
        for key, value in entry.items():
            split, _, score = key.partition("_")
            if value is not None and (score == "loss" or score.startswith(("auc", "accuracy", "rmse"))):
                values.setdefault(score, {}).setdefault(split, {})[entry["epoch"]] = value
    return values


def learning_curves(history: list[dict[str, Any]], best_epoch: int) -> list[Plot]:
    return [_plot(score, by_split, len(history), best_epoch) for score, by_split in curve_values(history).items()]


def _plot(score: str, by_split: dict[str, dict[int, float]], epochs: int, best_epoch: int) -> Plot:
    values = [value for curve in by_split.values() for value in curve.values()]
    margin = (max(values) - min(values)) / 20 or 0.01
    low, high = min(values) - margin, max(values) + margin

    def x(epoch: float) -> float:
        return round(float(np.interp(epoch, [0.5, epochs + 0.5], [_LEFT, _RIGHT])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [low, high], [_BOTTOM, _TOP])), 1)

    levels = np.unique(np.linspace(min(values), max(values), _TICKS)).tolist()
    return Plot(
        title=score.replace("_", " "),
        curves={split: [(x(epoch), y(value)) for epoch, value in curve.items()] for split, curve in by_split.items()},
        x_ticks=[(x(epoch), epoch) for epoch in np.unique(np.linspace(1, epochs, 5).round().astype(int))],
        y_ticks=list(zip(map(y, levels), show_numbers(levels), strict=True)),
        best_x=x(best_epoch),
    )
