"""Jobs with `train.network`."""

import json
import sys

import pandas as pd
import pytest

from sparkfeat.torch import Predictor
from sparkfeat.workflow.cli import main
from tests.workflow.jobs.test_events import ENGINES, engine, run

__all__ = ["engine", "own_module"]

CODE = """
from torch import nn
from sparkfeat.torch import FeatureEmbedding

class Net(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.embed = FeatureEmbedding(fitted)
        self.head = nn.Linear(self.embed.output_dim, 1)

    def forward(self, batch):
        return self.head(self.embed(batch))
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """It is in the working folder, from which Spark's workers do not import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_net.py").write_text(CODE)
    yield tmp_path / "own_net.py"
    for name in ("own_net", "own_layers"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_a_network_of_ones_own_is_trained_evaluated_and_used(job, engine, own_module):
    job.document["engine"] = engine
    del job.document["train"]["hidden"]
    run(job.fitted().write(network="own_net:Net"), "train", "evaluate", "predict")
    predictor = Predictor.load(job.output, sys.modules["own_net"].Net)
    scored = pd.read_parquet(job.output / "predictions")
    assert scored["prediction"].tolist() == pytest.approx(predictor.predict(scored), abs=1e-6)
    assert json.loads((job.output / "evaluation.json").read_text())["all"]["auc"] > 0.9


@pytest.mark.slow
def test_a_module_that_the_executors_lack_is_named(spark, job, own_module, capsys):
    own_module.with_name("own_layers.py").write_text(CODE)
    own_module.write_text("from own_layers import Net\n\ndef build(fitted):\n    return Net(fitted)\n")
    job.document["train"] = {"epochs": 1, "network": "own_net:build"}
    run(job.fitted().write(), "train")
    assert main(["predict", job.write()]) == 1
    assert "No module named 'own_layers'. The executors need it too" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"network": "own_net:Net", "hidden": [4]}, "train.hidden is for the default network"),
        ({"network": "own_net"}, "train.network must be a module and a name"),
        ({"network": "own_net:Nett"}, "own_net:Nett cannot be imported"),
    ],
)
def test_a_wrong_network_is_refused(job, own_module, capsys, train, message):
    job.document["train"] = train
    assert main(["train", job.fitted().write()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_tasks_of_processes_import_it_from_the_drivers_folder(spark, job, own_module):
    job.document["train"] = {"epochs": 1, "network": "own_net:Net"}
    assert main(["train", job.fitted().write(), "--processes", "1"]) == 0
    assert Predictor.load(job.output, sys.modules["own_net"].Net).predict(job.data).shape == (203,)
