"""The five lines on 1,000 rows of each real table, beside the one column that predicts its test rows best."""

import statistics

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

from benchmarks.accuracy import SEEDS, Splits, error, for_trees, run_sparkfeat
from benchmarks.real_tables import HELD_BACK, TUNED_ON, RealTable

ROWS = 1_000


def single_errors(table: RealTable, splits: Splits) -> dict[str, float]:
    """A category predicts its smoothed mean, and a number the better of a line and a monotone curve."""
    (known, test), texts = for_trees(table, [pd.concat(splits[:2]), splits[2]])
    y = pd.concat(splits[:2])[table.label]
    classes = sorted(y.unique()) if table.error == "1 - AUC" else None
    y = (y == classes[1]).astype(float) if classes else y.astype(float)

    def error_of(values: np.ndarray) -> float:
        values = values.ravel()
        return error(table, splits[2], pd.DataFrame({classes[0]: -values, classes[1]: values}) if classes else values)

    errors = {}
    for name in known:
        if name in texts:
            means = TargetEncoder(target_type="continuous", smooth=5).fit(known[[name]].map(str), y)
            errors[name] = error_of(means.transform(test[[name]].map(str)))
            continue
        models = [LinearRegression(), IsotonicRegression(increasing="auto", out_of_bounds="clip")]
        fitted = [make_pipeline(SimpleImputer(), model).fit(known[[name]].astype(float), y) for model in models]
        errors[name] = min(error_of(model.predict(test[[name]].astype(float))) for model in fitted)
    return errors


def main() -> None:
    for name, table in (TUNED_ON | HELD_BACK).items():
        if table.error == "log loss":
            continue
        splits = table.splits(ROWS)
        ours = statistics.mean(error(table, splits[2], run_sparkfeat(table, splits, seed)) for seed in SEEDS)
        column, single = min(single_errors(table, splits).items(), key=lambda pair: pair[1])
        print(
            f"{name}, {table.error}: sparkfeat {ours:.4g}, {column!r} alone {single:.4g}, {ours / single:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
