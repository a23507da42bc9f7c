"""The metrics that depend on the order of the scores: AUC, average precision and NDCG.

Rows with equal scores are added up first, so that a tie is one step of a curve, whatever the order of its rows.

A curve can be measured in pieces. The scores are cut into ranges, and a range needs only two numbers from the others:
the positive and the negative weight that score above it. Take the scores 0.9 (positive), 0.6 (negative), 0.5 (positive)
and 0.1 (negative), in two ranges of two. The lower range is told that one positive and one negative are above it. So
its positive has the precision 2/3, and its negative is below 2 positives. The sum of such terms is exact.
"""

import numpy as np

from sparkfeat.metrics.sums import Sums, add_up, for_each_row, later_sums, ratio, run_starts, run_sums

_CURVE = ("slice", "class")
_RANGE = (*_CURVE, "range")
_GROUP = ("slice", "group")


def area_under_curve(scores: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """The chance that a positive row scores above a negative one, where a tie counts as half.

    Rows are drawn by their weights. Returns None unless there are rows of both classes.
    """
    weights = np.ones(len(y)) if weights is None else weights
    steps = add_up([{"score": scores, "positive": weights * (y == 1), "negative": weights * (y == 0)}], ["score"])
    pairs = steps["positive"].sum() * steps["negative"].sum()
    if not pairs:
        return None
    return float(_ordered_pairs(steps, later_sums(steps["positive"], np.zeros(1, int))).sum() / pairs)


def _ordered_pairs(steps: Sums, positive_above: np.ndarray) -> np.ndarray:
    """For each score, the weight of the pairs in which a positive beats one of its negatives."""
    return steps["negative"] * (positive_above + steps["positive"] / 2)


def range_of_probabilities(probabilities: np.ndarray, bits: int = 8) -> np.ndarray:
    """The number of each probability's range. It needs no look at the data, so the rows are scored only once.

    The odds less their inverse follow the logit near 0, and its exponential far from 0. So a range holds at most about
    2 ** (23 - bits) of a network's float32 logits, however they crowd. IEEE 754 fixes the result of each step, and each
    keeps the order, so all machines agree.
    """
    with np.errstate(divide="ignore", over="ignore"):
        return range_of_numbers(probabilities / (1 - probabilities) - (1 - probabilities) / probabilities, bits)


def range_of_numbers(numbers: np.ndarray, bits: int) -> np.ndarray:
    """It cuts each doubling of a float64 into 2 ** bits ranges. A greater number never has a lesser range."""
    magnitudes = np.abs(numbers).view(np.int64) >> (52 - bits)
    return np.where(numbers < 0, -magnitudes, magnitudes)


def weights_above(ranges: Sums) -> Sums:
    """For each range, the positive and the negative weight in the higher ones. It needs all the ranges of a curve."""
    starts = run_starts(ranges, _CURVE)
    return ranges | {name: later_sums(ranges[name], starts) for name in ("positive", "negative")}


def curve_sums(scores: Sums, above: Sums) -> Sums:
    """The terms of AUC and average precision for some whole ranges. `above` has a row for each of those."""
    starts = run_starts(scores, _RANGE)
    positive, negative = scores["positive"], scores["negative"]
    positive_above = later_sums(positive, starts) + for_each_row(above["positive"], starts, len(positive))
    negative_above = later_sums(negative, starts) + for_each_row(above["negative"], starts, len(negative))
    found = positive_above + positive
    precision = np.nan_to_num(ratio(found, found + negative_above + negative))  # A resample may leave a score out.
    terms = {
        "positive": positive,
        "negative": negative,
        "ordered_pairs": _ordered_pairs(scores, positive_above),
        "precision": positive * precision,
    }
    return {key: scores[key][starts] for key in _CURVE} | {name: run_sums(terms[name], starts) for name in terms}


def group_sums(members: Sums, k: int) -> Sums:
    """The terms of the group metrics, with a row for each group. It needs all the members of a group."""
    group_keys = {key: members[key] for key in _GROUP}
    label, weight = members["label"], members["weight"]
    gains = {"rows": members["rows"], "gain": members["rows"] * label}
    classes = {"positive": weight * (label > 0), "negative": weight * (label <= 0)}
    by_score = add_up([{**group_keys, "score": members["score"], **gains, **classes}], [*_GROUP, "score"])
    by_label = add_up([{**group_keys, "score": label, **gains}], [*_GROUP, "score"])

    starts = run_starts(by_score, _GROUP)
    rows, positive, negative = (run_sums(by_score[name], starts) for name in ("rows", "positive", "negative"))
    ordered = run_sums(_ordered_pairs(by_score, later_sums(by_score["positive"], starts)), starts)
    auc = ratio(ordered, positive * negative)
    ndcg = ratio(_discounted_gain(by_score, k), _discounted_gain(by_label, k))
    auc_weight = np.where(np.isnan(auc), 0, positive + negative)
    ndcg_weight = np.where(np.isnan(ndcg), 0, (positive + negative) / rows)
    return {
        **{key: by_score[key][starts] for key in _GROUP},
        "groups": np.ones(len(starts)),
        "auc": np.nan_to_num(auc) * auc_weight,
        "auc_weight": auc_weight,
        "ndcg": np.nan_to_num(ndcg) * ndcg_weight,
        "ndcg_weight": ndcg_weight,
    }


def gains_at(ranks: np.ndarray) -> Sums:
    """A retriever's metrics for each row, from the rank of its own item. The first has 1, and a missed one 0."""
    is_found, ranks = ranks > 0, np.maximum(ranks, 1)
    return {"recall": is_found * 1.0, "ndcg": is_found / np.log2(1 + ranks), "mrr": is_found / ranks}


def _discounted_gain(steps: Sums, k: int) -> np.ndarray:
    """Each group's DCG at k. Tied rows have their mean gain at each of their positions, as in scikit-learn."""
    starts = run_starts(steps, _GROUP)
    first = later_sums(steps["rows"], starts).astype(np.int64)
    stop = first + steps["rows"].astype(np.int64)
    depth = min(k, stop.max(initial=0))
    discounts_before = np.append(0, np.cumsum(1 / np.log2(np.arange(depth) + 2)))
    discounts = discounts_before[np.minimum(stop, depth)] - discounts_before[np.minimum(first, depth)]
    return run_sums(steps["gain"] / steps["rows"] * discounts, starts)
