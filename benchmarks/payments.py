"""The example of jobs/payments.py beside the Fraud Detection Handbook's baseline, on the handbook's data.

Run `python -m benchmarks.payments FOLDER`. docs/reference/performance.md says where the data is published, and how to
write it as Parquet. The handbook's features and the protocol are computed here with pandas, and not with sparkfeat.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import average_precision_score

from jobs import payments as example

WEEK = pd.Timedelta(days=7)
SEEDS = (0, 1, 2)
TRAIN_FROM = "2018-07-25"
TUNE_FROM = "2018-07-11"  # All the labels of this period's test week are known when the real one starts.
PUBLISHED_SIZES = [(67_240, 598), (58_264, 385)]  # The rows and frauds of the training week and of the test week.


def handbook_features(data: pd.DataFrame) -> pd.DataFrame:
    """The baseline's 15 inputs. `data` is sorted by time. A customer's windows include the payment itself."""

    def rolling(key: str, column: str, days: int) -> pd.DataFrame:
        windows = data.groupby(key)[["at", column]].rolling(f"{days}D", on="at")[column].agg(["count", "sum"])
        return windows.set_axis(data.sort_values(key, kind="stable").index)

    features = pd.DataFrame({"amount": data["amount"]})
    features["weekend"] = data["at"].dt.day_of_week >= 5
    features["night"] = data["at"].dt.hour <= 6
    unconfirmed = rolling("terminal", "fraud", 7)
    for days in (1, 7, 30):
        spent = rolling("customer", "amount", days)
        features[f"customer_count_{days}"] = spent["count"]
        features[f"customer_mean_{days}"] = spent["sum"] / spent["count"]
        confirmed = rolling("terminal", "fraud", 7 + days) - unconfirmed
        features[f"terminal_count_{days}"] = confirmed["count"]
        features[f"terminal_risk_{days}"] = (confirmed["sum"] / confirmed["count"]).fillna(0)
    return features


def split(rows: pd.DataFrame, train_from: pd.Timestamp) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Trains on a week, skips one, and tests on the third.

    A test day leaves out the customers with a fraud, since the first training day, that was confirmed before that day.
    """
    week = (rows["at"] - train_from) // WEEK
    frauds = rows[(week >= 0) & (rows["fraud"] == 1)]
    blocked_at = rows["customer"].map(frauds.groupby("customer")["confirmed"].min())
    is_blocked = blocked_at < rows["at"].dt.floor("D")
    return rows[week == 0], rows[(week == 2) & ~is_blocked]


def by_forest(inputs: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    forest = RandomForestClassifier(random_state=seed, n_jobs=-1).fit(inputs.loc[train.index], train["fraud"])
    return forest.predict_proba(inputs.loc[test.index])[:, 1]


def by_example(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        return example.train_model(train, folder, seed).predict(test)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the payments example beside the handbook's baseline.")
    parser.add_argument("folder", help="Parquet with id, at, customer, terminal, amount, fraud and confirmed")
    parser.add_argument("--tune", action="store_true", help="use the earlier period, on which settings are chosen")
    options = parser.parse_args()

    data = pd.read_parquet(options.folder).sort_values(["at", "id"], ignore_index=True)
    rows = example.EVENTS.join(data, {"payments": data, "verdicts": data})
    train, test = split(rows, pd.Timestamp(TUNE_FROM if options.tune else TRAIN_FROM))
    sizes = [(len(part), int(part["fraud"].sum())) for part in (train, test)]
    print(f"Rows and frauds: {sizes[0]} in training, {sizes[1]} in the test")
    if not options.tune and sizes != PUBLISHED_SIZES:
        raise SystemExit(f"The handbook has {PUBLISHED_SIZES}, so {options.folder} holds other data.")

    own_inputs = rows[["amount", *example.EVENTS.columns]].fillna(0)
    models: dict[str, Callable[..., np.ndarray]] = {
        "The handbook's features, random forest": partial(by_forest, handbook_features(data)),
        "The example's features, random forest": partial(by_forest, own_inputs),
        "The example's features, train": by_example,
    }
    for name, predict in models.items():
        scores = [average_precision_score(test["fraud"], predict(train, test, seed)) for seed in SEEDS]
        each = ", ".join(f"{score:.3f}" for score in scores)
        print(f"{name}: average precision {statistics.mean(scores):.3f} ({each})", flush=True)


if __name__ == "__main__":
    main()
