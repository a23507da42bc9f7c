"""A predictor whose outputs are columns of the rows, and what scikit-learn makes of such rows."""

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import Predictor


class Given(nn.Module):
    def forward(self, batch):
        return batch["x_num"]


def predictor_of(rows, task, outputs=("output",)):
    weights = [sf.Weight("weight")] if "weight" in rows else []
    features = [*(sf.Numeric(name, scale="none") for name in outputs), sf.Label("label", task=task), *weights]
    return Predictor(Given(), sf.fit(features, rows))


def seeded_rows(seed, count=400, task="binary"):
    """Seeds differ in how many scores tie, and in whether rows have weights."""
    random = np.random.default_rng(seed)
    output = random.normal(0, 2, count).round([0, 1, 6][seed % 3])
    signal = output + random.normal(0, 3, count)
    rows = pd.DataFrame({"output": output, "label": (signal > 1).astype(int)})
    if task == "regression":
        rows["label"] = signal.round().clip(0, 4) * 0.7
    rows["user"] = random.integers(count // 10, size=count)
    rows["shop"] = random.choice(np.array(["a", "b", "c", None]), count, p=[0.6, 0.2, 0.1, 0.1])
    if seed % 2:
        rows["weight"] = random.choice([0, 0.1, 1, 7.3], count)
    return rows


def weights_of(rows):
    return rows["weight"] if "weight" in rows else pd.Series(1.0, rows.index)


def slices_of(rows, by):
    yield "all", rows
    for value, part in rows.groupby(by, dropna=False):
        yield None if pd.isna(value) else value, part


def calibration_error(y, p, weights):
    bins = np.clip(np.ceil(np.asarray(p) * 10) - 1, 0, 9)
    error = sum(abs((weights * (p - y))[bins == number].sum()) for number in range(10)) / weights.sum()
    if np.ptp(np.asarray(weights)) == 0:
        observed, predicted = calibration_curve(y, p, n_bins=10)
        counts = np.unique(bins, return_counts=True)[1]
        np.testing.assert_allclose(error, np.average(abs(observed - predicted), weights=counts))
    return error


def group_metrics(rows, k):
    """`rows` have a column `prediction`."""
    aucs, ndcgs = [], []
    for _, group in rows[weights_of(rows) > 0].groupby("user"):
        y, p, weights = group["label"], group["prediction"], weights_of(group)
        if set(y) == {0, 1}:
            aucs.append((metrics.roc_auc_score(y, p, sample_weight=weights), weights.sum()))
        if y.any():
            ndcgs.append((metrics.ndcg_score([y], [p], k=k) if len(y) > 1 else 1.0, weights.mean()))
    means = [np.average(np.array(own)[:, 0], weights=np.array(own)[:, 1]) if own else np.nan for own in (aucs, ndcgs)]
    return dict(zip(["group_auc", "ndcg"], means, strict=True))


def assert_figures(table, name, expected):
    found = table.iloc[list(table.index).index(name)]
    np.testing.assert_allclose(found[list(expected)].astype(float), list(expected.values()), rtol=1e-7, atol=1e-12)
