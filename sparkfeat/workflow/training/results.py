"""Writes the results of a training run: `metrics.json` and `curve.png`."""

import importlib.util
import io
import json
import logging
from typing import Any

from sparkfeat.io.files import write_whole
from sparkfeat.io.paths import Location
from sparkfeat.workflow.training.curves import curve_values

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

    curves = curve_values(history)
    figure = Figure(figsize=(5 * len(curves), 3.6), layout="constrained")
    for position, (score, by_split) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), position, xlabel="epoch", ylabel=score.replace("$", r"\$"))
        for split, values in by_split.items():
            axes.plot(list(values), list(values.values()), ".-", color=_COLOURS[split], label=split)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="kept")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
