"""Writes the results of a training run: `metrics.json` and `curve.png`."""

import importlib.util
import io
import json
import logging
from typing import Any

from sparkfeat.io.files import write_whole
from sparkfeat.io.paths import Location

logger = logging.getLogger("sparkfeat")

_COLOURS = {"train": "C0", "validation": "C1"}


def write_json(path: Location, figures: dict[str, Any]) -> None:
    write_whole(path, json.dumps(figures, indent=2).encode() + b"\n")


def write_results(output: Location, metrics: dict[str, Any]) -> None:
    write_json(output / "metrics.json", metrics)
    if importlib.util.find_spec("matplotlib"):
        write_whole(output / "curve.png", _draw_curve(metrics["history"], metrics["best_epoch"]))
    else:
        logger.info("matplotlib is not installed, so no training curve is drawn")


def show_scores(scores: dict[str, Any]) -> str:
    """The scores as one line for the log. Counts are left out."""
    texts = [f"{name} {value:.4f}" for name, value in scores.items() if isinstance(value, float)]
    return ", ".join(texts).replace("_", " ")


def _draw_curve(history: list[dict[str, Any]], best_epoch: int) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    scores = ["loss"]
    for key, value in history[-1].items():
        score = key.removeprefix("validation_")
        if value and score.startswith(("auc", "accuracy", "rmse")):
            scores.append(score)

    figure = Figure(figsize=(5 * len(scores), 3.6), layout="constrained")
    for position, score in enumerate(scores, 1):
        axes = figure.add_subplot(1, len(scores), position, xlabel="epoch", ylabel=score.replace("$", r"\$"))
        for split in _COLOURS:
            key = f"{split}_{score}"
            entries = [entry for entry in history if entry.get(key) is not None]
            if entries:
                epochs = [entry["epoch"] for entry in entries]
                values = [entry[key] for entry in entries]
                axes.plot(epochs, values, ".-", color=_COLOURS[split], label=split)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="kept")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
