"""A shop's sales, day by day, and a configuration that trains on a sliding window of them."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
import yaml

from sparkfeat.torch import Predictor
from sparkfeat.workflow.cli import main
from tests.helpers import write_parquet

ROWS = 300  # On each day.
NEW_ITEMS = pytest.mark.filterwarnings("ignore:Column 'item' is unknown")  # Days after its window, a third of them are.


def day(number):
    return datetime.date(2026, 1, 1) + datetime.timedelta(days=number)


class Shop:
    """Day 4 trains on the days 0 and 1, validates on 2, tests on 3, and predicts 4. Each day one item replaces one."""

    def __init__(self, folder, days=8):
        self.folder, self.current = folder, folder / "runs" / "current"
        self.document = {
            "data": {"train": str(folder / "sales"), "new": str(folder / "sales" / "${day:%Y%m%d}.parquet")},
            "split": {
                "column": "at",
                "train_from": "${day-4d}",
                "validation_from": "${day-2d}",
                "test_from": "${day-1d}",
                "until": "${day}",
            },
            "features": [
                {"kind": "categorical", "column": "item"},
                {"kind": "numeric", "column": "price"},
                {"kind": "label", "column": "bought", "task": "binary"},
            ],
            "train": {
                "epochs": 3,
                "hidden": [8],
                "members": 1,
                "batch_size": 32,
                "learning_rate": 0.03,
                "averaging": 0,
            },
            "output": str(folder / "runs" / "${day}"),
            "daily": {"day": "${day}", "current": str(self.current)},
            "drift": {"ignore": ["item"]},
            "engine": "local",
        }
        self.mend(*range(days))

    def mend(self, *days):
        for number in days:
            write_parquet(self.file(number), self.sales(number))

    def spoil(self, *days):
        for number in days:
            write_parquet(self.file(number), self.sales(number) | {"bought": ~self.sales(number)["bought"]})

    def sales(self, number):
        random = np.random.default_rng(number)
        items, prices = random.integers(number, number + 10, ROWS), random.normal(size=ROWS)
        bought = items % 2 - 2 * prices + random.normal(size=ROWS) > 0.5
        return {"at": [day(number)] * ROWS, "item": [f"i{item}" for item in items], "price": prices, "bought": bought}

    def file(self, number):
        return self.folder / "sales" / f"{day(number):%Y%m%d}.parquet"

    def output(self, number):
        return self.folder / "runs" / str(day(number))

    def write(self, **changes):
        self.document |= changes
        (self.folder / "job.yaml").write_text(yaml.safe_dump(self.document))
        return str(self.folder / "job.yaml")

    def run(self, number, *flags, command="run"):
        return main([command, self.write(), "--set", f"day={day(number)}", *map(str, flags)])

    def served(self):
        """The number of the day whose model is in `current`."""
        model = (self.current / "model" / "model.json").read_bytes()
        documents = {number: self.output(number) / "model" / "model.json" for number in range(10)}
        [number] = [number for number, path in documents.items() if path.exists() and path.read_bytes() == model]
        return number

    def compared_with(self, number):
        text = json.dumps(json.loads((self.output(number) / "comparison.json").read_text()))
        [other] = [other for other in range(10) if other != number and f'"{self.output(other)}"' in text]
        return other

    def assert_predicted_by(self, number, trained):
        scored = pd.read_parquet(self.output(number) / "predictions")
        expected = Predictor.load(self.output(trained)).predict(scored)
        assert (len(scored), scored["prediction"].tolist()) == (ROWS, pytest.approx(expected, abs=1e-5))

    def stamps(self):
        """When each result was written."""
        files = (path for path in (self.folder / "runs").rglob("*") if path.is_file() and path.name != "steps.json")
        return {path.relative_to(self.folder / "runs"): path.stat().st_mtime_ns for path in files}

    def rewritten(self, number, *flags, status=0):
        """Runs a day, and names what it wrote in its output. Anything else is named by its folder."""
        before = self.stamps()
        assert self.run(number, *flags) == status
        changed = [path for path, stamp in self.stamps().items() if before.get(path) != stamp]
        return {path.parts[path.parts[0] == str(day(number))].partition(".")[0] for path in changed}
