"""A warm start goes on from an earlier run's weights, and never ends with worse ones than it began with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, load_run, save_run
from sparkfeat.workflow import train
from sparkfeat.workflow.cli import main
from tests.helpers import GOLDEN, ROOT, torchrun
from tests.workflow.training.test_resuming import interrupt_after_step

pytestmark = [pytest.mark.usefixtures("in_an_empty_folder"), pytest.mark.filterwarnings("ignore:.* is unknown in")]

RANDOM = np.random.default_rng(0)
# The shops come and go, so a later window frees ids and has new values for them.
ROWS = pd.DataFrame({"shop": np.arange(900) // 100 + RANDOM.integers(4, size=900), "price": RANDOM.normal(size=900)})
ROWS["seen"] = [[shop, shop + 1] for shop in ROWS["shop"]]
ROWS["sold"] = (ROWS["price"] + 2 * (ROWS["shop"] % 2) + RANDOM.normal(size=900) > 1).astype(int)
FIRST, SECOND, VALIDATION = ROWS[:500], ROWS[200:700], ROWS[700:]
SPOILED = SECOND.assign(sold=1 - SECOND["sold"])
FEATURES = [
    sf.Categorical("shop", vocabulary="shops"),
    sf.Sequence(sf.Categorical("seen", vocabulary="shops")),
    sf.Numeric("price"),
    sf.Label("sold", task="binary"),
]
FITTED = sf.fit(FEATURES, FIRST)
REFITTED = sf.refit(FITTED, SECOND)
QUICK = {"batch_size": 100, "progress": False}
SMALL = {"hidden": [8], "members": 2, "dim": 3, "pooling": "sum"}
WARM = {"output": "later", "warm_start": "earlier", **QUICK}


class Towers(nn.Module):
    """Two selections that share a table, and an embedding of its own."""

    def __init__(self, fitted):
        super().__init__()
        embed = FeatureEmbedding(fitted, dim=3, numeric="linear")
        self.query, self.item = embed.select(["seen", "price"]), embed.select(["shop"])
        self.wide = FeatureEmbedding(fitted, dim=1)
        self.head = nn.Linear(9 + self.wide.output_dim, 1)

    def forward(self, batch):
        return self.head(torch.tanh(torch.cat([self.query(batch), self.item(batch), self.wide(batch)], 1)))[:, 0]


class OwnTable(nn.Module):
    def __init__(self, fitted, rows=None):
        super().__init__()
        self.table = nn.Embedding(rows or fitted.cardinalities["shop"], 1)

    def forward(self, batch):
        return self.table(batch["x_cat"][:, 0])[:, 0]


def first_run(**options):
    options = options if "network" in options else SMALL | options
    return train(FITTED, FIRST, VALIDATION, output="earlier", learning_rate=0.05, epochs=3, **QUICK, **options)


@pytest.mark.parametrize(
    ("network", "stop_on"), [("default", "auc"), ("class", "loss"), ("module", "loss"), ("ready module", "loss")]
)
def test_spoiled_labels_leave_the_earlier_model(network, stop_on):
    build = {"default": None, "ready module": lambda fitted: TabularMLP(fitted, hidden=[8])}.get(network, Towers)
    expected = (first_run(network=build) if build else first_run()).predict(VALIDATION)
    given = build(REFITTED) if network.endswith("module") else build
    later = train(REFITTED, SPOILED, VALIDATION, network=given, stop_on=stop_on, learning_rate=0.2, **WARM)

    assert later.metrics["best_epoch"] == later.metrics["history"][0]["epoch"] == 0
    assert later.metrics["validation_loss"] == pytest.approx(log_loss(VALIDATION["sold"], expected), rel=1e-5)
    assert Predictor.load("later", build).predict(VALIDATION) == pytest.approx(expected, abs=1e-6)
    assert "Kept epoch 0 of" in Path("later/curves.html").read_text()


def test_it_learns_new_values_from_the_new_rows_and_a_fifth_of_the_old(capsys):
    before = first_run().metrics["validation_loss"]
    metrics = train(REFITTED, SECOND, VALIDATION, **WARM | {"progress": True, "learning_rate": 0.05}).metrics
    assert metrics["best_epoch"] > 0
    assert metrics["validation_loss"] < before - 0.02
    assert metrics["train_rows"] == 200 + 300 // 5
    assert f"Epoch 0, the warm start: validation loss {before:.4f}" in capsys.readouterr().err


def test_rows_stay_new_until_a_kept_epoch_has_trained_on_them():
    first_run()
    spoiled = pd.concat([SECOND[:300], SPOILED[300:]])
    assert train(REFITTED, spoiled, VALIDATION, learning_rate=0.2, **WARM).metrics["best_epoch"] == 0
    third = train(REFITTED, SECOND, VALIDATION, output="third", warm_start="later", epochs=1, **QUICK)
    assert third.metrics["history"][1]["train_rows"] == 200 + 300 // 5


def test_with_no_new_rows_it_trains_on_all():
    first_run()
    assert train(FITTED, FIRST, VALIDATION, epochs=1, **WARM).metrics["history"][1]["train_rows"] == 500


def test_a_column_that_begins_to_vary_does_not_change_the_kept_model():
    constant = FIRST.assign(price=1.0)
    fitted = sf.fit(FEATURES, constant)
    expected = train(fitted, constant, VALIDATION, output="earlier", epochs=3, **SMALL, **QUICK).predict(VALIDATION)
    later = train(sf.refit(fitted, SECOND), SPOILED, VALIDATION, learning_rate=0.2, **WARM)
    assert later.metrics["validation_loss"] == pytest.approx(log_loss(VALIDATION["sold"], expected), rel=1e-5)
    assert Predictor.load("later").predict(VALIDATION) == pytest.approx(expected, abs=1e-6)


def test_rows_that_the_earlier_run_trained_on_are_not_held_out():
    expected = first_run().predict(SECOND[300:])
    metrics = train(REFITTED, SECOND, None, holdout=0.3, epochs=1, **WARM).metrics
    assert (metrics["history"][1]["train_rows"], metrics["validation_rows"]) == (100 + 300 // 5, 100)
    held_out = np.random.default_rng(0).choice(200, 100, replace=False)
    loss = log_loss(SECOND["sold"][300:].iloc[held_out], expected[held_out])
    assert metrics["history"][0]["validation_loss"] == pytest.approx(loss, rel=1e-5)


def test_rows_of_a_random_split_that_the_earlier_run_trained_on_are_not_scored():
    expected = first_run().predict(SECOND[300::4])
    rows = SECOND.drop(SECOND.index[::4])
    start = train(sf.refit(FITTED, rows), rows, SECOND[::4], epochs=1, **WARM).metrics["history"][0]
    assert start["validation_rows"] == 50
    assert start["validation_loss"] == pytest.approx(log_loss(SECOND["sold"][300::4], expected), rel=1e-5)


def test_a_holdout_is_refused_if_the_earlier_rows_are_not_known():
    first_run()
    save_run("earlier", TabularMLP(FITTED), FITTED)
    with pytest.raises(sf.SparkfeatError, match="a holdout of the others would score too well"):
        train(REFITTED, SECOND, None, holdout=0.2, **WARM)
    assert train(REFITTED, SECOND, VALIDATION, epochs=1, **WARM).metrics["history"][1]["train_rows"] == 500


@pytest.mark.parametrize("rows", [SECOND, SPOILED], ids=["better", "worse"])
def test_an_interrupted_run_ends_like_a_whole_one(rows, monkeypatch):
    first_run()
    options = WARM | {"checkpoint_steps": 1, "epochs": 3, "learning_rate": 0.05}
    whole = train(REFITTED, rows, VALIDATION, **options | {"output": "whole"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        interrupt_after_step(patch, 1)
        train(REFITTED, rows, VALIDATION, **options)
    for _ in range(2):  # The second call finds the run finished.
        resumed = train(REFITTED, rows, VALIDATION, **options)
        assert resumed.metrics["best_epoch"] == whole.metrics["best_epoch"]
        assert resumed.predict(VALIDATION) == pytest.approx(whole.predict(VALIDATION), abs=1e-6)


@pytest.mark.parametrize("network", [None, Towers])
def test_a_resumed_run_must_have_the_same_start(network):
    own = {"network": network} if network else {}
    first_run(**own)
    train(REFITTED, SECOND, VALIDATION, epochs=1, **own, **WARM)
    with pytest.raises(sf.SparkfeatError, match="but this run has warm_start=None"):
        train(REFITTED, SECOND, VALIDATION, epochs=1, **own, **WARM | {"warm_start": None})
    first_run(seed=1, restart=True, **own)
    with pytest.raises(sf.SparkfeatError, match=r"It has warm_start='\w+', but this run has warm_start='\w+'"):
        train(REFITTED, SECOND, VALIDATION, epochs=1, **own, **WARM)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output": "./earlier/", "restart": True}, "warm_start is the output too"),
        ({"warm_start": "missing"}, "missing, which holds no model"),
        ({"fitted": sf.fit(FEATURES, SECOND)}, "The fit of 'shop', 'seen', 'price'.* does not descend"),
        ({"fitted": sf.fit(FEATURES[1:], SECOND)}, "It has the feature 'shop', where this run has 'seen'"),
        ({"hidden": [9]}, "needs that run's train.hidden"),
        ({"pooling": "mean"}, "trained with the pooling"),
        ({"network": Towers}, "needs the network that that run was trained with"),
    ],
)
def test_what_cannot_go_on_from_the_run_is_refused(change, message):
    expected = first_run().predict(VALIDATION)
    with pytest.raises(sf.SparkfeatError, match=message):
        train(**{"fitted": REFITTED, "train": SECOND, "validation": VALIDATION} | WARM | change)
    assert Predictor.load("earlier").predict(VALIDATION) == pytest.approx(expected)


@pytest.mark.parametrize("is_module", [False, True])
def test_other_code_is_refused(is_module, monkeypatch):
    first_run(network=Towers)
    with pytest.raises(sf.SparkfeatError, match="It has no default network"):
        train(REFITTED, SECOND, VALIDATION, **WARM)
    monkeypatch.setattr(torch, "tanh", torch.relu)
    with pytest.raises(sf.SparkfeatError, match="computes something else"):
        train(REFITTED, SECOND, VALIDATION, network=Towers(REFITTED) if is_module else Towers, **WARM)


def test_other_event_features_are_refused():
    def events(window):
        entry = sf.Window(
            sf.EventTable("orders", time="at"), by="shop", functions=["count"], windows=[window], name="n"
        )
        return sf.EventFeatures([entry], time="at")

    first_run(events=events("1d"))
    for given, message in [(events("2d"), "other event features"), (None, "but none are given")]:
        with pytest.raises(sf.SparkfeatError, match=message):
            train(REFITTED, SECOND, VALIDATION, events=given, **WARM)
    assert train(REFITTED, SECOND, VALIDATION, events=events("1d"), epochs=1, **WARM).events == events("1d")


def test_a_table_of_the_users_own_never_gives_a_new_value_the_row_of_an_old_one():
    def roomy(fitted):
        return OwnTable(fitted, rows=50)

    expected = first_run(network=roomy).predict(VALIDATION)
    with pytest.raises(sf.SparkfeatError, match="A refit has freed ids of 'shop'"):
        train(REFITTED, SECOND, VALIDATION, network=roomy, **WARM)
    updated = sf.update(FITTED, SECOND[300:])
    start = train(updated, SECOND, VALIDATION, network=roomy, epochs=1, **WARM).metrics["history"][0]
    assert start["validation_loss"] == pytest.approx(log_loss(VALIDATION["sold"], expected), rel=1e-5)

    first_run(network=OwnTable, restart=True)
    with pytest.raises(sf.SparkfeatError, match="Only a FeatureEmbedding or a ready network can grow"):
        train(updated, SECOND, VALIDATION, network=OwnTable, restart=True, **WARM)


def test_frozen_vectors_stay_and_new_values_get_theirs():
    def build(fitted):
        network = Towers(fitted)
        network.wide.load_vectors("shop", list(range(20)), np.arange(20.0)[:, None] / 10, freeze=True)
        return network

    first_run(network=build)
    train(REFITTED, SECOND, None, network=build, epochs=2, table_decay=3, weight_decay=1, **WARM)
    network, fitted = load_run("later", Towers)
    shops = np.unique(SECOND["shop"])
    vectors = network.wide.select("shop")(fitted.select("shop").encode({"shop": shops}))
    assert vectors[:, 0].tolist() == pytest.approx(shops / 10)


@pytest.mark.slow
def test_two_ranks_keep_the_start_of_a_job(job, tmp_path):
    assert main(["train", job.fitted().write()]) == 0
    expected = Predictor.load(job.output).predict(job.data)
    rows = pd.DataFrame(job.data)
    pd.concat([rows, *[rows.assign(n=rows["n"] + shift, l=1 - rows["l"]) for shift in (0.01, 0.02)]]).to_parquet("rows")
    job.document["data"] = {"train": str(tmp_path / "rows"), "validation": job.document["data"]["train"]}
    job.document |= {"warm_start": str(job.output), "output": str(tmp_path / "later"), "engine": "local"}
    assert main(["fit", job.write()]) == 0
    log = torchrun(ROOT / "jobs" / "train.py", job.write())
    assert log.count("Kept epoch 0") == log.count("Leaving out 163 of the training rows") == 1
    assert Predictor.load("later").predict(job.data) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_checkpoint_of_a_warm_start_resumes_as_it_began(version):
    shutil.copytree(GOLDEN / "v9" / f"warm-{version}", ".", dirs_exist_ok=True)
    rows, (_, fitted) = pd.read_parquet("rows.parquet"), load_run("run")
    found = train(fitted, rows[150:450], rows[450:], output="run", warm_start="earlier", epochs=3, progress=False)
    expected = json.loads(Path("expected.json").read_text())["history"]
    assert found.metrics["history"] == [pytest.approx(entry, abs=1e-4) for entry in expected]
