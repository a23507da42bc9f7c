"""The results of a training: the score of each task, `metrics.json`, and the learning curves. It needs no torch."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfeat.features.outputs import Target
from sparkfeat.fitted.describe import show_numbers
from sparkfeat.markup import document, render
from sparkfeat.metrics.ranking import area_under_curve
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import Location

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 350, 10, 170  # The edges of a plot, in the coordinates of templates/training.html.
_TICKS = 4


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


def write_results(output: Location, metrics: dict[str, Any]) -> None:
    write_json(output / "metrics.json", metrics)
    write_whole(output / "curves.html", document("Training", curves_html(metrics)).encode())


def write_json(path: Location, figures: dict[str, Any]) -> None:
    write_whole(path, json.dumps(figures, indent=2).encode() + b"\n")


def show_scores(scores: dict[str, Any]) -> str:
    """The scores as one line for the log."""
    return ", ".join(f"{name} {_show_score(value)}" for name, value in _named_scores(scores).items())


def curves_html(metrics: dict[str, Any]) -> str:
    """The kept epoch's scores, and a plot of each score by epoch."""
    history, best_epoch = metrics["history"], metrics["best_epoch"]
    first, last = history[0]["epoch"], history[-1]["epoch"]
    plots = [_plot(score, by_split, first, last, best_epoch) for score, by_split in _curve_values(history).items()]
    return render("training.html", best_epoch=best_epoch, epochs=last, scores=_named_scores(metrics), plots=plots)


def _show_score(value: float) -> str:
    """Four decimals, or three digits of a small score, such as a recall among a million items."""
    return f"{value:.4f}" if abs(value) >= 0.01 or not value else f"{value:#.3g}"


def _named_scores(metrics: dict[str, Any]) -> dict[str, float]:
    """Counts are left out, and so is a score that could not be measured."""
    return {name.replace("_", " "): value for name, value in metrics.items() if isinstance(value, float)}


@dataclass(frozen=True)
class _Plot:
    title: str
    curves: dict[str, list[tuple[float, float]]]  # The points of each split.
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    best_x: float


def _curve_values(history: list[dict[str, Any]]) -> dict[str, dict[str, dict[int, float]]]:
    """By score and by split, the value after each epoch."""
    values: dict[str, dict[str, dict[int, float]]] = {}
    for entry in history:
        for key, value in entry.items():
            split, _, score = key.partition("_")
            if value is not None and score not in ("", "rows") and not score.startswith("loss_"):
                values.setdefault(score, {}).setdefault(split, {})[entry["epoch"]] = value
    return values


def _plot(score: str, by_split: dict[str, dict[int, float]], first: int, last: int, best_epoch: int) -> _Plot:
    """Of the epochs from `first` to `last`."""
    values = [value for curve in by_split.values() for value in curve.values()]
    margin = (max(values) - min(values)) / 20 or 0.01
    low, high = min(values) - margin, max(values) + margin

    def x(epoch: float) -> float:
        return round(float(np.interp(epoch, [first - 0.5, last + 0.5], [_LEFT, _RIGHT])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [low, high], [_BOTTOM, _TOP])), 1)

    levels = np.unique(np.linspace(min(values), max(values), _TICKS)).tolist()
    return _Plot(
        title=score.replace("_", " "),
        curves={split: [(x(epoch), y(value)) for epoch, value in curve.items()] for split, curve in by_split.items()},
        x_ticks=[(x(epoch), epoch) for epoch in np.unique(np.linspace(first, last, 5).round().astype(int))],
        y_ticks=list(zip(map(y, levels), show_numbers(levels), strict=True)),
        best_x=x(best_epoch),
    )
