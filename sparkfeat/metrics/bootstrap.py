"""The difference of two runs' metrics with its confidence interval, by a paired bootstrap of a slice's blocks.

A resample draws as many blocks as the slice has, with replacement. Its sums are those of the blocks, each times how
often it was drawn, so all resamples are one product of matrices. Both runs get the same draws. Each resample then goes
through `columns_of` as if it were a slice.

AUC and average precision are resampled from a histogram of the scores. Only their spread is taken from there: the
figures themselves, and so the middle of an interval, are the exact ones.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from sparkfeat.metrics.blocks import FURTHER_KEYS, BlockTally
from sparkfeat.metrics.figures import columns_of, figures_of, metrics_of
from sparkfeat.metrics.keys import OVERALL
from sparkfeat.metrics.ranking import curve_sums, gains_at
from sparkfeat.metrics.scored import RETRIEVAL
from sparkfeat.metrics.sums import Sums, ratio, run_starts

CONFIDENCE = 0.95
RESAMPLES = 1000

_SCORE_BINS = 256
_MOST_UNDEFINED = 0.01  # The share of resamples that may lack a metric, as when they drew no positive.
_SKILL_ERRORS = 2.5  # A run must beat chance by so many standard errors.
_ROUNDING = 1e-9

_Tables = Mapping[str, Sums]


def compare_slices(new: BlockTally, earlier: BlockTally) -> Iterator[dict[str, Any]]:
    """JSON values for each slice of two tallies that have been through their steps."""
    tallies = (new, earlier)
    blocks = [tally.pop_blocks() for tally in tallies]
    exact = [figures_of(tally) for tally in tallies]
    for index, id_ in enumerate(exact[0].slices):
        tables = [_of_slice(own, id_) for own in blocks]
        count = len(tables[0]["totals"]["block"]) if tables[0] else 0
        draws = _draws(count)
        resampled = [_resampled(own, draws) for own in tables if own]
        columns = [columns_of(own, tally) for own, tally in zip(resampled, tallies, strict=False)]
        metrics = {}
        for name in metrics_of(new):
            value, earlier_value = (figures.columns[name][index] for figures in exact)
            low, high, error = _spread(columns[0][name] - columns[1][name], count) if columns else [math.nan] * 3
            difference = value - earlier_value
            metrics[name] = [value, earlier_value, difference, difference + low, difference + high, error]
        found = {"slice": id_, "rows": int(exact[0].columns["rows"][index]), "blocks": count, "metrics": metrics}
        if id_ == OVERALL and columns:
            found["skill"] = [_skill(*own, count) for own in zip(resampled, columns, tallies, strict=True)]
        yield found


def t_quantile(probability: float, samples: int) -> float:
    """Of Student's t for a mean of so many samples, by the Cornish-Fisher expansion."""
    z, freedom = NormalDist().inv_cdf(probability), samples - 1
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _of_slice(tables: _Tables, id_: int) -> dict[str, Sums]:
    own = {}
    for name, table in tables.items():
        start, stop = (np.searchsorted(table["slice"], id_, side) for side in ("left", "right"))
        if start < stop:
            own[name] = {column: values[start:stop] for column, values in table.items()}
    return own


def _draws(blocks: int) -> np.ndarray:
    """How often each block is drawn, [1 + RESAMPLES, blocks]. The first row is the data as it is."""
    picks = np.random.RandomState(0).randint(blocks, size=(RESAMPLES, blocks))  # Its stream is the same in any NumPy.
    cells = picks + blocks * np.arange(RESAMPLES)[:, None]
    return np.vstack([np.ones(blocks), np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape)])


def _resampled(tables: _Tables, draws: np.ndarray) -> dict[str, Sums]:
    """The tables of one slice as `columns_of` takes them, with a slice for each row of `draws`."""
    blocks = tables["totals"]["block"]
    resampled = {}
    for name, table in tables.items():
        if name == "scores":
            resampled["curves"] = _resampled_curves(table, blocks, draws)
        else:
            resampled[name] = _resampled_table(table, next(iter(FURTHER_KEYS[name]), None), blocks, draws)
    return resampled


def _resampled_table(table: Sums, key: str | None, blocks: np.ndarray, draws: np.ndarray) -> Sums:
    """`key` is the one that the table has beside the slice and the block, if any."""
    distinct, positions = np.unique(table[key] if key else np.zeros_like(table["block"]), return_inverse=True)
    cells = np.searchsorted(blocks, table["block"]) * len(distinct) + positions
    resampled = {"slice": np.repeat(np.arange(len(draws)), len(distinct))}
    for name, values in table.items():
        if name == key:
            resampled[name] = np.tile(distinct, len(draws))
        elif name not in ("slice", "block"):
            by_block = np.bincount(cells, values, len(blocks) * len(distinct)).reshape(len(blocks), -1)
            resampled[name] = (draws @ by_block).ravel()
    return resampled


def _resampled_curves(scores: Sums, blocks: np.ndarray, draws: np.ndarray) -> Sums:
    """One class at a time. A resample's curve is one range of `curve_sums`, whose scores are the bins."""
    order = np.argsort(scores["class"], kind="stable")
    by_class = []
    for rows in np.split(order, run_starts({"class": scores["class"][order]}, ["class"])[1:]):
        own = {name: scores[name][rows] for name in ("block", "positive", "negative")}
        own["score"] = _score_bins(scores["range"][rows], own["positive"], own["negative"])
        steps = _resampled_table(own, "score", blocks, draws)
        steps["class"] = steps["range"] = np.zeros_like(steps["slice"])
        by_class.append(curve_sums(steps, dict.fromkeys(["positive", "negative"], np.zeros(len(draws)))))
    return {name: np.stack([own[name] for own in by_class], axis=1).ravel() for name in by_class[0]}


def _score_bins(ranges: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Joins neighbouring ranges, so that no bin has much of the positives or of the negatives."""
    _, positions = np.unique(ranges, return_inverse=True)
    shares = np.bincount(positions, positive / (positive.sum() or 1) + negative / (negative.sum() or 1)) / 2
    # The offset keeps a round share off the edges, where the order of a sum would decide its bin.
    return np.floor(_SCORE_BINS * (np.cumsum(shares) - shares / 2) + 1 / math.pi)[positions]


def _spread(values: np.ndarray, blocks: int) -> list[float]:
    """How far the interval reaches below and above the figure, and the standard error. `values` is by row of `_draws`.

    With few blocks the percentiles are too close, so they are moved apart as Student's interval is from the normal one.
    """
    deviations = values[1:] - values[0]
    is_defined = np.isfinite(deviations)
    if blocks < 2 or is_defined.mean() < 1 - _MOST_UNDEFINED:
        return [math.nan] * 3
    deviations = deviations[is_defined] * math.sqrt(blocks / (blocks - 1))
    upper = (1 + CONFIDENCE) / 2
    low, high = np.quantile(deviations, [1 - upper, upper]) * t_quantile(upper, blocks) / NormalDist().inv_cdf(upper)
    return [min(float(low), 0.0), max(float(high), 0.0), float(deviations.std())]


def _skill(tables: _Tables, columns: Sums, tally: BlockTally, blocks: int) -> int | None:
    """1 if the run beats a model that knows only the base rate, -1 if it is worse, and 0 if that is not shown.

    None if the rows cannot tell, as when they have one class.
    """
    signs = []
    for lead in _leads(tables, columns, tally):
        error = _spread(lead, blocks)[2]
        if not math.isnan(error):
            signs.append(int(np.sign(lead[0])) if abs(lead[0]) > _SKILL_ERRORS * error + _ROUNDING else 0)
    return max(signs, default=None)


def _leads(tables: _Tables, columns: Sums, tally: BlockTally) -> list[np.ndarray]:
    """Figures that are at most 0 for predictions that have nothing to do with the labels. One above 0 shows skill."""
    target, totals = tally.target, tables["totals"]
    if target.task in ("binary", "multilabel"):
        return [columns["auc"] - 0.5]
    if target.task == RETRIEVAL:
        by_chance = gains_at(np.arange(min(tally.k, target.classes)) + 1)["ndcg"].sum() / target.classes
        return [columns["ndcg"] - by_chance]
    means = {name: values / totals["weight"] for name, values in totals.items()}
    if target.task == "regression":  # The slope of the predictions over the labels.
        covariance = means["product"] - means["deviation"] * (means["score"] - target.centre)
        variance = means["squared_deviation"] - means["deviation"] ** 2
        return [ratio(covariance, np.where(np.isnan(columns["r2"]), 0, variance))]
    if "classes" not in tables:
        return [columns["top_k_accuracy"] - tally.k / target.classes, columns["accuracy"] - 1 / target.classes]
    weight = totals["weight"][:, None]
    true = tables["classes"]["true"].reshape(len(weight), -1) / weight
    predicted = tables["classes"]["weight"].reshape(len(weight), -1) / weight - true
    entropy = -(true * np.log(np.where(true > 0, true, 1))).sum(axis=1)
    leads = [entropy - columns["log_loss"], columns["accuracy"] - (true * predicted).sum(axis=1)]
    return [np.where((true > 0).sum(axis=1) > 1, lead, np.nan) for lead in leads]
