"""`infer_features`, `fit` and `train` with nothing tuned, beside CatBoost's and LightGBM's defaults, on real tables.

Name some tables to run only those: `python -m benchmarks.accuracy Adult California`.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

import sparkfeat as sf
from benchmarks.real_tables import HELD_BACK, TUNED_ON, RealTable
from sparkfeat.workflow import train

FOLDER = Path("runs/benchmarks/accuracy")
SEEDS = (0, 1, 2)
PATIENCE = 50  # Of the trees, in rounds.

Splits = list[pd.DataFrame]
Predictions = np.ndarray | pd.DataFrame  # For classes, a column of probabilities for each.
Contender = Callable[[RealTable, Splits, int], Predictions]


def error(table: RealTable, rows: pd.DataFrame, predictions: Predictions) -> float:
    y = rows[table.label].to_numpy()
    if table.error == "RMSE":
        return metrics.root_mean_squared_error(y, predictions)
    by_class = pd.DataFrame(predictions).sort_index(axis=1)
    if table.error == "log loss":
        return metrics.log_loss(y, by_class.div(by_class.sum(axis=1), axis=0), labels=by_class.columns)
    return 1 - metrics.roc_auc_score(y == by_class.columns[1], by_class.iloc[:, 1])


def with_features(features: list, table: RealTable, splits: Splits, seed: int) -> Predictions:
    train_rows, validation_rows, test_rows = splits
    fitted = sf.fit(features, train_rows)
    predictor = train(fitted, train_rows, validation_rows, output=FOLDER, seed=seed, restart=True, progress=False)
    if table.error == "RMSE":
        return predictor.predict(test_rows)
    return pd.DataFrame(predictor.probabilities(test_rows), columns=list(predictor.classes), dtype=float)


def run_sparkfeat(table: RealTable, splits: Splits, seed: int) -> Predictions:
    return with_features(sf.infer_features(splits[0], label=table.label), table, splits, seed)


def for_trees(table: RealTable, splits: Splits) -> tuple[Splits, list[str]]:
    """The inputs of each split, in which times are numbers, and the names of those that are text or codes."""
    inputs = [rows.drop(columns=table.label) for rows in splits]
    for rows in inputs:
        for name in table.times:
            rows[name] = pd.to_datetime(rows[name]).astype("int64")
    texts = inputs[0].select_dtypes(exclude=["number", "bool"]).columns
    return inputs, [*table.codes, *texts]


def trees_predictions(
    trees: catboost.CatBoost | lightgbm.LGBMModel, table: RealTable, rows: pd.DataFrame
) -> Predictions:
    if table.error == "RMSE":
        return trees.predict(rows)
    return pd.DataFrame(trees.predict_proba(rows), columns=trees.classes_)


def run_catboost(table: RealTable, splits: Splits, seed: int) -> Predictions:
    inputs, texts = for_trees(table, splits)
    inputs = [rows.assign(**{name: rows[name].map(str) for name in texts}) for rows in inputs]
    kind = catboost.CatBoostRegressor if table.error == "RMSE" else catboost.CatBoostClassifier
    trees = kind(random_seed=seed, early_stopping_rounds=PATIENCE, silent=True, allow_writing_files=False)
    trees.fit(
        inputs[0],
        splits[0][table.label],
        cat_features=[name for name in texts if name not in table.prose],
        text_features=list(table.prose) or None,
        eval_set=(inputs[1], splits[1][table.label]),
    )
    return trees_predictions(trees, table, inputs[2])


def run_lightgbm(table: RealTable, splits: Splits, seed: int) -> Predictions:
    inputs, texts = for_trees(table, splits)
    for name in texts:
        categories = inputs[0][name].dropna().unique()
        for rows in inputs:
            rows[name] = pd.Categorical(rows[name].where(rows[name].isin(categories)), categories)
    inputs = [rows.set_axis(range(rows.shape[1]), axis=1) for rows in inputs]
    kind = lightgbm.LGBMRegressor if table.error == "RMSE" else lightgbm.LGBMClassifier
    trees = kind(random_state=seed, verbose=-1).fit(inputs[0], splits[0][table.label])
    return trees_predictions(trees, table, inputs[2])


CONTENDERS: dict[str, Contender] = {"sparkfeat": run_sparkfeat, "CatBoost": run_catboost, "LightGBM": run_lightgbm}


def compare(name: str, table: RealTable) -> pd.Series:
    """Each contender's mean test error, and its median seconds from the table to the predictions."""
    splits = table.splits()
    runs = []
    for seed in SEEDS:
        for contender, run in CONTENDERS.items():
            started = time.perf_counter()
            predictions = run(table, splits, seed)
            seconds = time.perf_counter() - started
            runs.append({"contender": contender, "error": error(table, splits[2], predictions), "seconds": seconds})
    by_contender = pd.DataFrame(runs).groupby("contender", sort=False)
    errors, spreads, times = by_contender["error"].mean(), by_contender["error"].std(), by_contender["seconds"].median()
    texts = [f"{own} {errors[own]:.5g} ± {spreads[own]:.2g} in {times[own]:.1f} s" for own in CONTENDERS]
    print(f"{name}, {sum(map(len, splits)):,} rows, {table.error}: {', '.join(texts)}", flush=True)
    return pd.concat({"error": errors, "time": times})


def main() -> None:
    tables = TUNED_ON | HELD_BACK
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    results = pd.DataFrame({name: compare(name, tables[name]) for name in parser.parse_args().tables}).T
    for title, chosen in {"All the tables": results, "Those held back": results.filter(HELD_BACK, axis=0)}.items():
        for peer in ("CatBoost", "LightGBM") if len(chosen) else ():
            ratios = [chosen[what, "sparkfeat"] / chosen[what, peer] for what in ("error", "time")]
            errors, times = map(statistics.geometric_mean, ratios)
            print(f"{title}: {errors:.3f} times the error of {peer}, in {times:.2f} times its time")


if __name__ == "__main__":
    main()
