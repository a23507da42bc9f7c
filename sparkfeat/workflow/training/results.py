"""What a training run leaves for people: `metrics.json` and `curve.png`."""

import importlib.util
import io
import json
import logging
from typing import Any

from sparkfeat.io.files import write_whole
from sparkfeat.io.paths import Location

logger = logging.getLogger("sparkfeat")


def write_json(path: Location, figures: dict[str, Any]) -> None:
    write_whole(path, json.dumps(figures, indent=2).encode() + b"\n")


def write_results(output: Location, metrics: dict[str, Any]) -> None:
    write_json(output / "metrics.json", metrics)
    if importlib.util.find_spec("matplotlib"):
        write_whole(output / "curve.png", _draw_curve(metrics["history"], metrics["best_epoch"]))
    else:
        logger.info("matplotlib is not installed, so no training curve is drawn")


def show_scores(scores: dict[str, Any]) -> str:
    shown = {name.replace("_", " "): value for name, value in scores.items() if isinstance(value, float)}
    return ", ".join(f"{name} {value:.4f}" for name, value in shown.items())


def _draw_curve(history: list[dict[str, Any]], best_epoch: int) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {"loss": ["train_loss", "validation_loss"]}
    panels |= {name: [f"validation_{name}"] for name in ("auc", "accuracy", "rmse")}
    panels = {title: keys for title, keys in panels.items() if any(history[-1].get(key) for key in keys)}
    figure = Figure(figsize=(5 * max(len(panels), 1), 3.6), layout="constrained")
    for position, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position, xlabel="epoch", ylabel=title)
        for key in keys:
            if points := [(entry["epoch"], entry[key]) for entry in history if entry.get(key) is not None]:
                split = key.partition("_")[0]
                axes.plot(*zip(*points, strict=True), ".-", color="C0" if split == "train" else "C1", label=split)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="kept")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
