import numpy as np
import pytest
import yaml

from sparkfeat.features.specs import from_spec
from tests.helpers import fit, write_parquet


class Job:
    """A configuration and its data, in a folder."""

    def __init__(self, folder, task="binary", rows=203):
        self.path, self.output = folder / "job.yaml", folder / "run"
        random = np.random.default_rng(0)
        keys, numbers = random.integers(0, 6, rows), random.normal(size=rows)
        labels = {"binary": (keys % 2 + numbers > 0.5) * 1, "multiclass": keys % 3, "regression": 100 * numbers}
        self.data = {"c": [f"k{key}" for key in keys], "n": numbers, "l": labels[task]}
        raw = str(write_parquet(folder / "raw [1]" / "a.parquet", self.data, row_group_size=50).parent)
        self.document = {
            "data": {"train": raw, "validation": raw, "test": raw},
            "output": str(self.output),
            "features": [
                {"kind": "categorical", "column": "c"},
                {"kind": "numeric", "column": "n"},
                {"kind": "label", "column": "l", "task": task},
            ],
            "train": {"epochs": 4, "batch_size": 16, "hidden": [16], "learning_rate": 0.03, "device": "cpu"},
        }

    def write(self, **train):
        self.document["train"] |= train
        self.path.write_text(yaml.safe_dump(self.document))
        return str(self.path)

    def fitted(self):
        fit(list(map(from_spec, self.document["features"])), self.data).save(self.output / "features")
        return self


@pytest.fixture
def make_job(tmp_path):
    return lambda name="job", **options: Job(tmp_path / name, **options)


@pytest.fixture
def job(make_job):
    return make_job()


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
