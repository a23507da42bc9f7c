"""The loader under real trainers, on two ranks where that matters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning
import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.torch import Loader
from tests.helpers import GOLDEN, ROOT, fit, free_port, torchrun, write_parquet
from tests.pages import TRAINERS_PAGE, run_page
from tests.trainers.under_lightning import Model, new_loader, new_trainer

ROWS = 37
HERE = Path(__file__).parent


@pytest.fixture
def data(tmp_path):
    table = {"row": list(range(ROWS)), "l": [row % 2 for row in range(ROWS)]}
    fit([sf.Categorical("row"), sf.Label("l", task="binary")], table).save(tmp_path / "features")
    write_parquet(tmp_path / "raw" / "a.parquet", table, row_group_size=10)
    return tmp_path


def steps(folder, stage, rank=0):
    """The epoch and the rows of each."""
    return list(map(json.loads, (folder / f"{stage}-{rank}.jsonl").read_text().splitlines()))


def assert_whole_epochs(folder, stage, is_shuffled=True):
    by_rank = [steps(folder, stage, rank) for rank in range(2)]
    assert [epoch for epoch, _ in by_rank[0]] == [epoch for epoch, _ in by_rank[1]] == sorted([0, 1, 2] * 5)
    orders = [[row for own in by_rank for epoch, rows in own if epoch == number for row in rows] for number in range(3)]
    assert all(sorted(order) == list(range(ROWS)) for order in orders)
    assert len(set(map(tuple, orders))) == (3 if is_shuffled else 1)


def run_lightning(*arguments):
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, HERE / "under_lightning.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning_trains_on_every_row_once(data, strategy):
    run_lightning(data, strategy)
    assert_whole_epochs(data / "unbroken", "train")
    assert_whole_epochs(data / "unbroken", "validation", is_shuffled=False)
    if strategy == "ddp":
        run_lightning(data, strategy, data / "unbroken" / "step=7.ckpt")
        for rank in range(2):
            assert steps(data / "resumed", "train", rank) == steps(data / "unbroken", "train", rank)[7:]
        assert_resumes_on_one_rank(data)


def assert_resumes_on_one_rank(data):
    def train(name):
        (notes := data / name).mkdir()
        model = Model(sf.FittedFeatures.load(data / "features"), notes)
        checkpoint = data / "unbroken" / f"{name}.ckpt"
        new_trainer(notes).fit(model, new_loader(data, shuffle=True), new_loader(data), ckpt_path=checkpoint)
        return sorted(row for _, rows in steps(notes, "train") for row in rows)

    assert train("epoch=0") == sorted([*range(ROWS)] * 2)
    with pytest.raises(sf.SparkfeatError, match="within an epoch on 2 ranks, and there are now 1"):
        train("step=5")
    before = [row for rank in range(2) for _, rows in steps(data / "unbroken", "train", rank)[:7] for row in rows]
    assert sorted(before + train("step=7")) == sorted([*range(ROWS)] * 3)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:You're resuming")
def test_resuming_on_more_ranks_is_refused_where_lightning_would_cut_the_epoch_short(data):
    model = Model(sf.FittedFeatures.load(data / "features"), data)
    new_trainer(data, max_epochs=1).fit(model, new_loader(data))
    with pytest.raises(sf.SparkfeatError, match="within an epoch on 1 ranks, and there are now 2"):
        new_trainer(data).fit(model, new_loader(data, rank=0, world_size=2), ckpt_path=data / "step=3.ckpt")


class Reloading(lightning.LightningDataModule):
    def __init__(self, folder, validates):
        super().__init__()
        self.folder = folder
        if validates:
            self.val_dataloader = lambda: new_loader(folder)

    def train_dataloader(self):
        return new_loader(self.folder, shuffle=True)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:You're resuming")
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"reload_dataloaders_every_n_epochs": 1}, {"max_epochs": -1, "max_steps": 30}], ids=str
)
def test_lightning_resumes_from_any_step_as_if_there_was_no_break(data, options, validates):
    def train(name, checkpoint=None):
        (notes := data / name).mkdir()
        trainer = new_trainer(notes, limit_val_batches=int(validates), **options)
        model = Model(sf.FittedFeatures.load(data / "features"), notes)
        trainer.fit(model, Reloading(data, validates), ckpt_path=checkpoint)
        return steps(notes, "train")

    unbroken, alone = train("unbroken"), new_loader(data, shuffle=True)
    assert unbroken == [[epoch, batch["row"].tolist()] for epoch in range(3) for batch in alone]
    for name, done in {"step=3": 3, "step=10": 10, "epoch=0": 10, "step=11": 11, "step=20": 20, "epoch=1": 20}.items():
        checkpoint = data / "unbroken" / f"{name}.ckpt"
        if "max_steps" not in options or name.startswith("step"):
            assert train(name, checkpoint) == unbroken[done:], name
        elif validates:  # Lightning then counts an epoch too many, so the orders are those of later epochs.
            rows = [row for _, batch in train(name, checkpoint) for row in batch]
            assert sorted(rows) == sorted(row for _, batch in unbroken[done:] for row in batch)
        else:
            with pytest.raises(sf.SparkfeatError, match="Lightning left epoch . after one step"):
                train(name, checkpoint)


def test_a_checkpoint_with_fitted_among_its_hyperparameters_loads_with_weights_only(data):
    fitted = sf.FittedFeatures.load(data / "features")
    trainer = new_trainer(data, max_epochs=1, logger=lightning.pytorch.loggers.CSVLogger(data), log_every_n_steps=5)
    trainer.fit(Model(fitted, data), new_loader(data), new_loader(data))
    loaded = Model.load_from_checkpoint(data / "step=10.ckpt", weights_only=True, notes=data)
    assert loaded.hparams.fitted.fingerprint == fitted.fingerprint


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:You're resuming")
def test_a_stored_checkpoint_resumes_with_weights_only(tmp_path):
    """It is from the second of three epochs. `expected` has its network's outputs, and the steps that followed."""
    folder = GOLDEN / "v6" / "lightning"
    checkpoint, expected = folder / "step-7.ckpt", json.loads((folder / "expected.json").read_text())
    model = Model.load_from_checkpoint(checkpoint, weights_only=True, notes=tmp_path)
    fitted = model.hparams.fitted
    assert fitted.fingerprint == expected["fingerprint"]
    logits = model.network.eval()(fitted.encode(pq.read_table(folder / "rows.parquet")))
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)

    loader = Loader(folder / "rows.parquet", fitted, batch_size=4, shuffle=True, seed=3, keep=["row"])
    new_trainer(tmp_path).fit(Model(fitted, tmp_path), loader, ckpt_path=checkpoint, weights_only=True)
    assert steps(tmp_path, "train") == expected["remaining_steps"]


def test_lightning_predicts_every_row_in_order(data):
    model = Model(sf.FittedFeatures.load(data / "features"), data)
    model.predict_step = lambda batch: batch["row"].tolist()
    batches = new_trainer(data).predict(model, new_loader(data))
    assert [row for rows in batches for row in rows] == list(range(ROWS))


def test_accelerate_and_workers_train_on_every_row_once(data):
    torchrun(HERE / "under_accelerate.py", data)
    assert_whole_epochs(data, "train")
    for rank in range(2):
        assert steps(data, "workers", rank) == steps(data, "spawned", rank) == steps(data, "train", rank)
        assert steps(data, "resumed", rank) == steps(data, "train", rank)[-3:]
        assert "Iterate over the Loader itself" in (data / f"refusal-{rank}").read_text()


def test_the_guide_runs(spark, folder):
    assert run_page(TRAINERS_PAGE, spark, folder)
