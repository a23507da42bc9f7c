"""The metrics of each task, and how each comes from the sums of a `Tally`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparkfeat.features.outputs import Target
from sparkfeat.metrics.keys import OVERALL
from sparkfeat.metrics.ranking import gains_at
from sparkfeat.metrics.scored import RETRIEVAL, Scored
from sparkfeat.metrics.sums import Sums, ratio, run_starts, run_sums, take
from sparkfeat.metrics.tally import Tally

METRICS = {
    "binary": ("auc", "average_precision", "log_loss", "calibration_error", "brier", "group_auc", "ndcg"),
    "regression": ("rmse", "mae", "r2", "ndcg"),
    "multiclass": ("accuracy", "top_k_accuracy", "macro_f1", "log_loss", "calibration_error"),
    "multilabel": ("auc", "average_precision", "macro_f1", "micro_f1", "log_loss", "calibration_error"),
    RETRIEVAL: ("recall", "ndcg", "mrr"),
}
GROUP_METRICS = ("group_auc", "ndcg")
ERRORS = ("log_loss", "calibration_error", "brier", "rmse", "mae")  # Of these, less is better.
COUNTS = ("rows", "groups")

_PLOT_POINTS = 15
_LEAST_VARIANCE = 1e-13  # As a share of the mean square. Less is what rounding leaves of a constant label.


@dataclass
class Figures:
    """What was measured of one label, in some slices. All of it is JSON values."""

    slices: list[int]
    columns: dict[str, list[float]]
    calibration: list[list[float]]  # Of the overall slice: the mean score and label in bins of about one weight.
    ungrouped_rows: int


def measure(target: Target, scored: Scored, k: int) -> dict[str, float]:
    """The metrics of all these rows together."""
    tally = Tally(target, k, scored.group is not None)
    tally.count(scored)
    figures = finish(tally)
    return {name: values[figures.slices.index(OVERALL)] for name, values in figures.columns.items()}


def metrics_of(tally: Tally) -> list[str]:
    task = tally.target.task
    return [name for name in METRICS[task] if tally.has_groups or task == RETRIEVAL or name not in GROUP_METRICS]


def finish(tally: Tally) -> Figures:
    """For a tally that has counted all the rows."""
    for step in tally.steps:
        step(tally)
    return figures_of(tally)


def figures_of(tally: Tally) -> Figures:
    """For a tally that has been through its steps, and has all the sums of its slices."""
    tables = tally.pop_all()
    if not tables:
        return Figures([], {}, [], 0)
    totals = tables["totals"]
    columns = {name: values.tolist() for name, values in columns_of(tables, tally).items()}
    ungrouped = int(totals["ungrouped_rows"][totals["slice"] == OVERALL].sum()) if tally.has_groups else 0
    calibration = _calibration(tables["plot"]) if "plot" in tables else []
    return Figures(totals["slice"].tolist(), columns, calibration, ungrouped)


def columns_of(tables: Mapping[str, Sums], tally: Tally) -> Sums:
    """Each figure of each slice in `tables`, which are such as this tally ends with."""
    totals, task = tables["totals"], tally.target.task
    slices = totals["slice"]
    means = {name: ratio(values, totals["weight"]) for name, values in totals.items()}

    def by_slice(table: Sums, values: np.ndarray) -> np.ndarray:
        starts, sums = run_starts(table, ["slice"]), np.zeros(len(slices))
        sums[np.searchsorted(slices, table["slice"][starts])] = run_sums(values, starts)
        return sums

    def macro_mean(table: Sums, values: np.ndarray) -> np.ndarray:
        return ratio(by_slice(table, np.nan_to_num(values)), by_slice(table, ~np.isnan(values)))

    found = _errors(means) if task == "regression" else {}
    if "log_loss" in means:
        found["log_loss"] = means["log_loss"]
    if ranks := tables.get("ranks"):
        for name, gains in gains_at(ranks["rank"]).items():
            found[name] = ratio(by_slice(ranks, gains * ranks["weight"]), totals["weight"])
    if task == "multiclass":
        found |= {"accuracy": means["is_right"], "top_k_accuracy": means["is_in_top_k"]}
    if task == "binary":
        found["brier"] = means["squared_error"]
    if bins := tables.get("bins"):
        found["calibration_error"] = ratio(by_slice(bins, np.abs(bins["excess"])), by_slice(bins, bins["weight"]))
    if classes := tables.get("classes"):
        found["macro_f1"] = macro_mean(classes, ratio(classes["right"], classes["weight"]))
        found["micro_f1"] = ratio(by_slice(classes, classes["right"]), by_slice(classes, classes["weight"]))
    if curves := tables.get("curves"):
        auc = ratio(curves["ordered_pairs"], curves["positive"] * curves["negative"])
        precision = np.where(np.isnan(auc), np.nan, ratio(curves["precision"], curves["positive"]))
        found |= {"auc": macro_mean(curves, auc), "average_precision": macro_mean(curves, precision)}
    if groups := tables.get("groups"):
        found["group_auc"] = ratio(by_slice(groups, groups["auc"]), by_slice(groups, groups["auc_weight"]))
        found["ndcg"] = ratio(by_slice(groups, groups["ndcg"]), by_slice(groups, groups["ndcg_weight"]))
        if task == "regression":
            found["ndcg"][totals["is_negative"] > 0] = np.nan

    columns = {"rows": totals["rows"]}
    for name in metrics_of(tally):
        columns[name] = found.get(name, np.full(len(slices), np.nan))
    if tally.has_groups:
        columns["groups"] = by_slice(groups, groups["groups"]) if groups else np.zeros(len(slices))
    if "label" in means:
        columns["positive_rate" if task == "binary" else "mean_label"] = means["label"]
        columns["mean_prediction"] = means["score"]
    return columns


def _errors(means: Sums) -> Sums:
    variance = means["squared_deviation"] - means["deviation"] ** 2
    variance[variance <= _LEAST_VARIANCE * means["squared_deviation"]] = 0
    r2 = 1 - ratio(means["squared_error"], variance)
    return {"rmse": np.sqrt(means["squared_error"]), "mae": means["absolute_error"], "r2": r2}


def _calibration(bins: Sums) -> list[list[float]]:
    """Joins neighbouring bins to points of about one weight, so that a rare label has as many as a common one."""
    bins = take(bins, bins["weight"] > 0)
    middles = np.cumsum(bins["weight"]) - bins["weight"] / 2
    points = np.floor(_PLOT_POINTS * middles / (bins["weight"].sum() or 1))
    starts = run_starts({"point": points}, ["point"])
    weight, score, label = (run_sums(bins[name], starts) for name in ("weight", "score", "label"))
    return np.stack([score / weight, label / weight], axis=1).tolist()
