"""`infer_features`, `fit` and `train` with nothing tuned, beside LightGBM's defaults, on real tables.

Name some tables to run only those: `python -m benchmarks.accuracy Adult California`.
"""

import statistics
import sys
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

import sparkfeat as sf
from benchmarks.real_tables import HELD_BACK, TUNED_ON, RealTable
from sparkfeat.workflow import train

FOLDER = Path("runs/benchmarks/accuracy")
SEEDS = (0, 1, 2)


def score(table: RealTable, rows: pd.DataFrame, predictions: np.ndarray, classes: list) -> float:
    """For a class, `predictions` has a column of probabilities for each of `classes`."""
    y = rows[table.label].to_numpy()
    if table.score == "RMSE":
        return metrics.root_mean_squared_error(y, predictions)
    if table.score == "AUC":
        return metrics.roc_auc_score(y == classes[1], predictions[:, 1])
    return metrics.accuracy_score(y, np.array(classes)[predictions.argmax(axis=1)])


def gain(table: RealTable, ours: float, theirs: float) -> float:
    """By what share `ours` is the better score."""
    return (1 - ours / theirs) if table.score == "RMSE" else (ours / theirs - 1)


def run_sparkfeat(table: RealTable, splits: list[pd.DataFrame], seed: int) -> tuple[float, float]:
    """The test score, and the seconds from the table to a saved run."""
    train_rows, validation_rows, test_rows = splits
    started = time.perf_counter()
    fitted = sf.fit(sf.infer_features(train_rows, label=table.label), train_rows)
    predictor = train(fitted, train_rows, validation_rows, output=FOLDER, seed=seed, restart=True, progress=False)
    seconds = time.perf_counter() - started

    if table.score == "RMSE":
        return score(table, test_rows, predictor.predict(test_rows), []), seconds
    return score(table, test_rows, predictor.probabilities(test_rows), list(predictor.classes)), seconds


def for_trees(table: RealTable, splits: list[pd.DataFrame], codes: list[str], times: list[str]) -> list[pd.DataFrame]:
    """The inputs of each split. Text and the columns in `codes` are categories, and those in `times` are numbers."""
    inputs = [rows.drop(columns=table.label) for rows in splits]
    for name, column in inputs[0].copy().items():
        is_number = pd.api.types.is_numeric_dtype(column)
        for rows in inputs:
            if name in times and not is_number:
                rows[name] = pd.to_datetime(rows[name]).astype("int64")
            elif name in codes or not is_number:
                categories = column.dropna().unique()
                rows[name] = pd.Categorical(rows[name].where(rows[name].isin(categories)), categories)
    return [rows.set_axis(range(rows.shape[1]), axis=1) for rows in inputs]


def run_lightgbm(table: RealTable, splits: list[pd.DataFrame], seed: int) -> tuple[float, float]:
    """It is tried with integer codes as numbers and as categories, and the validation rows choose."""
    features = sf.infer_features(splits[0], label=table.label)
    codes = [feature.column for feature in features if isinstance(feature, sf.Categorical)]
    times = [feature.column for feature in features if isinstance(feature, sf.Timestamp)]
    is_regression = table.score == "RMSE"
    trials = []
    for categories in ([], codes):
        inputs = for_trees(table, splits, categories, times)
        trees = (lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier)(random_state=seed, verbose=-1)
        started = time.perf_counter()
        trees.fit(inputs[0], splits[0][table.label])
        seconds = time.perf_counter() - started
        predict = trees.predict if is_regression else trees.predict_proba
        classes = [] if is_regression else trees.classes_.tolist()
        validation, test = (score(table, splits[part], predict(inputs[part]), classes) for part in (1, 2))
        trials.append((-validation if is_regression else validation, test, seconds))
    _, test, seconds = max(trials, key=lambda trial: trial[0])
    return test, seconds


def summary(runs: list[tuple[float, float]]) -> tuple[float, str]:
    scores, seconds = zip(*runs, strict=True)
    mean = statistics.mean(scores)
    return mean, f"{mean:.5g} ± {statistics.stdev(scores):.2g} in {statistics.median(seconds):.1f} s"


def main() -> None:
    tables = TUNED_ON | HELD_BACK
    for name in sys.argv[1:] or tables:
        table = tables[name]
        splits = table.splits()
        ours, our_text = summary([run_sparkfeat(table, splits, seed) for seed in SEEDS])
        theirs, their_text = summary([run_lightgbm(table, splits, seed) for seed in SEEDS])
        print(
            f"{name}, {sum(map(len, splits)):,} rows, {table.score}: sparkfeat {our_text}, LightGBM {their_text}, "
            f"{gain(table, ours, theirs):+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
