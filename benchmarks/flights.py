"""The flights two hours ahead: `sparkfeat demo-ahead` beside LightGBM on the same encoded features."""

import json
import time
from pathlib import Path

import lightgbm
import numpy as np
from sklearn.metrics import roc_auc_score

from sparkfeat import FittedFeatures
from sparkfeat.torch import Loader
from sparkfeat.workflow.demos.flights import demo, flights_config
from sparkfeat.workflow.training.job import train

FOLDER = Path("runs/benchmarks/flights-ahead").absolute()
SEEDS = (0, 1, 2)
TREES = {"objective": "binary", "metric": "auc", "learning_rate": 0.03, "feature_fraction": 0.4, "verbose": -1}
# The choice among these is made on the validation days, as the network's settings were.
CHOICES = [{"num_leaves": leaves, "min_data_in_leaf": rows} for leaves, rows in [(15, 200), (31, 200), (127, 500)]]


def read(split: str) -> tuple[np.ndarray, np.ndarray]:
    (batch,) = Loader(FOLDER / "prepared" / split, batch_size=1_000_000)
    return np.hstack([batch["x_cat"], batch["x_num"]]), batch["y"].numpy()


def lightgbm_aucs(categories: int, choice: dict[str, int]) -> tuple[float, float]:
    """On the validation days and on the test days."""
    training, validation, test = map(read, ["train", "validation", "test"])
    rows = lightgbm.Dataset(*training, categorical_feature=list(range(categories)))
    stopping = [lightgbm.early_stopping(100, verbose=False)]
    trees = lightgbm.train(TREES | choice, rows, 3000, [rows.create_valid(*validation)], callbacks=stopping)
    return roc_auc_score(validation[1], trees.predict(validation[0])), roc_auc_score(test[1], trees.predict(test[0]))


def main() -> None:
    started = time.perf_counter()
    demo(FOLDER, "sparkfeat", is_ahead=True)
    print(f"The whole demo: {time.perf_counter() - started:.0f} s")
    for seed in SEEDS:
        train(flights_config(FOLDER, is_ahead=True, seed=seed), restart=True)
        metrics = json.loads((FOLDER / "metrics.json").read_text())
        print(f"TabularMLP, seed {seed}: validation {metrics['validation_auc']:.4f}, test {metrics['test_auc']:.4f}")

    categories = len(FittedFeatures.load(FOLDER / "features").categorical_names)
    validation, test = max(lightgbm_aucs(categories, choice) for choice in CHOICES)
    print(f"LightGBM, the best on the validation days: validation {validation:.4f}, test {test:.4f}")


if __name__ == "__main__":
    main()
