"""A run goes on from its own checkpoint only, and replaces only its own model."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from deltalake import DeltaTable, write_deltalake
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, save_run
from sparkfeat.workflow import train
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.training import loop
from tests.helpers import GOLDEN

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"price": RANDOM.normal(size=200), "shop": RANDOM.choice(list("abc"), 200)})
ROWS["sold"] = np.where(ROWS["price"] > 0, "yes", "no")
FITTED = sf.fit([sf.Numeric("price"), sf.Categorical("shop"), sf.Label("sold", task="binary")], ROWS)
QUICK = {"output": "run", "batch_size": 50, "progress": False}


class Network(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.embed = FeatureEmbedding(fitted)
        self.hidden, self.head = nn.Linear(self.embed.output_dim, 8), nn.Linear(8, 1)

    def forward(self, batch):
        return self.head(torch.relu(self.hidden(self.embed(batch))))[:, 0]


def interrupt_after_step(monkeypatch, step):
    save = loop.Run._save

    def save_and_stop(run):
        save(run)
        if run.progress.step == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Run, "_save", save_and_stop)


@pytest.mark.parametrize("split", ["train", "validation"])
def test_renamed_categories_are_other_data(split):
    rows = ROWS.astype({"sold": "category"})
    splits = {"train": rows, "validation": rows}
    train(FITTED, **splits, epochs=1, **QUICK)
    swapped = rows.assign(sold=rows["sold"].cat.rename_categories({"yes": "no", "no": "yes"}))
    with pytest.raises(sf.SparkfeatError, match=f"the {split} data has changed"):
        train(FITTED, **splits | {split: swapped}, epochs=1, **QUICK)


def test_an_edit_to_forward_is_refused_and_leaves_the_module_as_it_was(monkeypatch):
    train(FITTED, ROWS, ROWS, network=Network, epochs=1, **QUICK)
    train(FITTED, ROWS, ROWS, network=Network, epochs=2, **QUICK)
    monkeypatch.setattr(torch, "relu", torch.tanh)
    module = Network(FITTED)
    before = module.head.weight.detach().clone()
    with pytest.raises(sf.SparkfeatError, match="The network's code has changed"):
        train(FITTED, ROWS, ROWS, network=module, epochs=2, **QUICK)
    assert torch.equal(module.head.weight, before)


@pytest.mark.parametrize("later", [None, lambda self, outputs, batch: (outputs - batch["y"]).abs().mean()])
def test_another_loss_is_refused(later, monkeypatch):
    monkeypatch.setattr(Network, "loss", lambda self, outputs, y: (outputs - y).square().mean(), raising=False)
    train(FITTED, ROWS, ROWS, network=Network, epochs=1, **QUICK)
    train(FITTED, ROWS, ROWS, network=Network, epochs=2, **QUICK)
    monkeypatch.setattr(Network, "loss", later)
    with pytest.raises(sf.SparkfeatError, match="loss has changed" if later else "has lost a loss"):
        train(FITTED, ROWS, ROWS, network=Network, epochs=2, **QUICK)


def test_an_option_that_is_left_out_later_is_a_change():
    train(FITTED, ROWS, ROWS, epochs=1, dropout=0.5, **QUICK)
    with pytest.raises(sf.SparkfeatError, match=r"train\.dropout=0\.5, but this run has train\.dropout=0\.1"):
        train(FITTED, ROWS, ROWS, epochs=1, **QUICK)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_model_that_was_saved_there_is_replaced_only_by_a_restart(has_checkpoint, monkeypatch):
    if has_checkpoint:
        train(FITTED, ROWS, ROWS, epochs=1, **QUICK)
    save_run("run", TabularMLP(FITTED, hidden=[2]), FITTED)
    saved = Predictor.load("run").predict(ROWS)
    with pytest.raises(sf.SparkfeatError, match="holds a model that this training did not make.*restart=True"):
        train(FITTED, ROWS, ROWS, epochs=1, **QUICK)
    with monkeypatch.context() as patch:
        interrupt_after_step(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train(FITTED, ROWS, ROWS, epochs=1, checkpoint_steps=1, restart=True, **QUICK)
    np.testing.assert_array_equal(Predictor.load("run").predict(ROWS), saved)
    resumed = train(FITTED, ROWS, ROWS, epochs=1, **QUICK)
    np.testing.assert_array_equal(Predictor.load("run").predict(ROWS), resumed.predict(ROWS))


@pytest.mark.slow
def test_a_compiled_network_knows_its_own_model():
    network = torch.compile(Network(FITTED), backend="eager")
    for epochs in (1, 2):
        assert len(train(FITTED, ROWS, ROWS, network=network, epochs=epochs, **QUICK).metrics["history"]) == epochs


def test_a_job_keeps_a_model_that_it_did_not_make(job, capsys):
    fitted = sf.FittedFeatures.load(job.fitted().output / "features")
    save_run(job.output, TabularMLP(fitted, hidden=[2]), fitted)
    assert main(["train", job.write(epochs=1)]) == 1
    assert "it would be lost. To replace it, add --restart" in capsys.readouterr().err
    assert main(["train", job.write(), "--restart"]) == 0


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_delta_table_keeps_its_version_only_until_the_run_has_ended(split, monkeypatch):
    write_deltalake("table", pa.table(ROWS))
    arguments = {"train": ROWS, "validation": ROWS, split: "table", "checkpoint_steps": 1, **QUICK}
    with monkeypatch.context() as patch:
        interrupt_after_step(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train(FITTED, epochs=1, **arguments)
    write_deltalake("table", pa.table(ROWS)[:100], mode="overwrite")
    with pytest.warns(sf.SparkfeatWarning, match="trained on version 0"):
        assert train(FITTED, epochs=1, **arguments).metrics[f"{split}_rows"] == 200
    with pytest.raises(sf.SparkfeatError, match=f"The {split} data was version 0 of its table, and is now 1"):
        train(FITTED, epochs=2, **arguments)

    assert train(FITTED, epochs=1, restart=True, **arguments).metrics[f"{split}_rows"] == 100
    DeltaTable("table").alter.set_table_properties({"delta.appendOnly": "false"})
    assert len(train(FITTED, epochs=2, **arguments).metrics["history"]) == 2


def test_a_job_that_has_ended_refuses_an_overwritten_delta_table(job, capsys):
    write_deltalake("table", pa.table(job.data))
    job.document["data"] = {"train": "table"}
    assert main(["train", job.fitted().write(epochs=1)]) == 0
    write_deltalake("table", pa.table(job.data)[:150], mode="overwrite")
    assert main(["train", job.write(epochs=2)]) == 1
    assert "The train data was version 0 of its table, and is now 1" in capsys.readouterr().err


def stored_run(folder):
    """Copies it into the working folder, and returns its features and what was expected of it."""
    shutil.copytree(GOLDEN / folder / "checkpoint", ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    with open("expected.json") as file:
        return Predictor.load("run").fitted, json.load(file)


@pytest.mark.parametrize("folder", ["v5", "v6"], ids=["version 2", "version 3"])
def test_a_stored_checkpoint_goes_on_with_the_defaults_that_it_had(folder, capsys):
    fitted, expected = stored_run(folder)
    for epochs in (2, 3):
        predictor = train(fitted, "rows.parquet", "rows.parquet", output="run", epochs=epochs, **expected["options"])
        assert f"Resuming after {epochs - 1} epochs" in capsys.readouterr().err
    losses = [entry["validation_loss"] for entry in predictor.metrics["history"]]
    assert losses == pytest.approx(expected["validation_losses"], abs=1e-5)


def test_a_checkpoint_with_no_probe_knows_its_code_by_its_best_score(monkeypatch):
    fitted, expected = stored_run("v5")
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, values: 5 - values)
    with pytest.raises(sf.SparkfeatError, match="the network's code or the data has changed"):
        train(fitted, "rows.parquet", "rows.parquet", output="run", epochs=2, **expected["options"])
