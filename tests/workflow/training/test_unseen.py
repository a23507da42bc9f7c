"""What no training row had has no effect on a prediction, or gives the base rate."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, load_run, save_run
from sparkfeat.workflow import train
from sparkfeat.workflow.cli import main

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

LABEL = sf.Label("sold", task="binary")
QUICK = {"output": "run", "progress": False}


def linear(fitted):
    embed = FeatureEmbedding(fitted, sparse=True)
    return nn.Sequential(embed, nn.Linear(embed.output_dim, 1))


class ByHand(nn.Module):
    """It reads the batch itself, with no `FeatureEmbedding`."""

    def __init__(self, fitted):
        super().__init__()
        self.table = nn.Embedding(max(fitted.cardinalities.values()), 8)
        self.sequences = [padder.key for padder in fitted.layout.sequences]
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        total = 0
        for key in ["x_cat", "x_num", *self.sequences]:
            if key in batch:
                values = torch.as_tensor(batch[key]).flatten(1)
                total = total + (values[..., None] if values.is_floating_point() else self.table(values)).sum(1)
        return self.head(total)


NETWORKS = pytest.mark.parametrize("network", [None, linear, ByHand], ids=["default", "linear", "by hand"])

PRICES = np.random.default_rng(0).normal(size=120)
STILL = {
    "price": PRICES,
    "sold": PRICES > 0,
    "fee": [5.0] * 120,
    "tip": pd.array([None] * 120, "Float64"),
    "size": [[price, 2.0] for price in PRICES],
    "at": ["2024-01-01T09:00"] * 120,
    "country": ["NL"] * 120,
    "pulse": [[7.0]] * 120,
}
CHANGES = {
    "fee": np.linspace(0, 500, 120),
    "tip": np.linspace(0, 500, 120),
    "size": [[price, 300.0] for price in PRICES],
    "at": ["2024-07-06T21:30"] * 120,
    "country": ["BE", None] * 60,
    "pulse": [[90.0]] * 120,
}


def fit_still():
    features = [
        sf.Numeric("price"),
        sf.Numeric("fee", scale="none", missing_flag=True),
        sf.Numeric("tip", missing_flag=True),
        sf.Numeric("size"),
        sf.Timestamp("at", parts=["month", "time_of_day"]),
        sf.Bucketized("fee", bins=[10, 100], name="fee_bin"),
        sf.Categorical("country"),
        sf.Sequence(sf.Numeric("pulse"), max_length=2),
        LABEL,
    ]
    with pytest.warns(sf.SparkfeatWarning, match="'tip'"):
        return sf.fit(features, STILL)


@NETWORKS
@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")  # The monitor tells of the changes.
def test_a_column_that_was_constant_has_no_effect(network):
    trained = train(fit_still(), STILL, STILL, network=network, epochs=2, **QUICK)
    expected = trained.predict(STILL)
    assert expected.std() > 0.001
    for predictor in (trained, Predictor.load("run", network)):
        np.testing.assert_array_equal(predictor.predict(STILL | CHANGES), expected)
        np.testing.assert_array_equal(predictor.predict(STILL | {"fee": [None] * 120}), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
@pytest.mark.parametrize("network", [None, ByHand])
def test_an_exported_graph_keeps_the_guard(network):
    predictor = train(fit_still(), STILL, STILL, network=network, epochs=1, **QUICK)
    predictor.export_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    batch = predictor.fitted._inputs.encode(STILL | CHANGES)
    (exported,) = session.run(None, {one.name: batch[one.name] for one in session.get_inputs()})
    np.testing.assert_allclose(exported, predictor.predict(STILL), atol=1e-5)


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_a_sequence_that_was_always_empty_has_no_effect():
    rows = {"price": PRICES, "sold": PRICES > 0, "pulse": [[]] * 120}
    fitted = sf.fit([sf.Numeric("price"), sf.Sequence(sf.Numeric("pulse")), LABEL], rows | {"pulse": [[1.0]] * 120})
    predictor = train(fitted, rows, rows, epochs=1, **QUICK)
    np.testing.assert_array_equal(predictor.predict(rows | {"pulse": [[9.0, 80.0]] * 120}), predictor.predict(rows))


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_a_column_counts_again_once_training_has_seen_it_vary():
    fitted = fit_still()
    train(fitted, STILL, STILL, epochs=1, **QUICK)
    varied = STILL | {"fee": CHANGES["fee"]}

    by_train, _ = load_run("run")
    train(fitted, varied, varied, network=by_train, epochs=1, **QUICK | {"output": "varied"})
    train(fitted, STILL, STILL, network=by_train, epochs=1, **QUICK | {"output": "still"})
    by_hand, _ = load_run("run")
    by_hand.train()(fitted.encode(varied))
    save_run("by-hand", by_hand, fitted)
    for predictor in map(Predictor.load, ["still", "by-hand"]):
        assert np.abs(predictor.predict(varied) - predictor.predict(STILL)).max() > 0.01
        np.testing.assert_array_equal(predictor.predict(STILL | {"tip": CHANGES["tip"]}), predictor.predict(STILL))


def shops(rows, seed):
    """One shop in five sells to 80%, and the others to 4%. So the base rate is 0.19, and no shop is near it."""
    random = np.random.default_rng(seed)
    numbers = random.integers(10, size=rows)
    sold = random.random(rows) < np.where(numbers % 5, 0.04, 0.8)
    return pd.DataFrame({"shop": numbers, "country": "NL", "seen": [[number] * 3 for number in numbers], "sold": sold})


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
@pytest.mark.parametrize(
    ("network", "feature", "unseen"),
    [
        (None, sf.Categorical("shop", oov_buckets=3), [77, 78, 79, None]),
        (linear, sf.Categorical("shop"), [77, None]),
        (ByHand, sf.Categorical("shop", oov_buckets=3), [77, 78, 79, None]),
        (linear, sf.Categorical("shop", values=list(range(12))), [10, 11]),
        (linear, sf.Bucketized("shop", bins=list(range(1, 12))), [10, 50, None]),
        (linear, sf.Cross(["shop", "country"], buckets=9_999), [77, 78]),
        (ByHand, sf.Cross(["shop", "country"], buckets=9_999), [77, 78]),
        (linear, sf.Sequence(sf.Categorical("seen")), [77, None]),
    ],
)
def test_an_id_that_no_row_had_gives_the_base_rate(network, feature, unseen):
    rows = shops(4_000, seed=0)
    options = {"epochs": 6, "learning_rate": 0.05, "learning_rate_decay": 0.6, "averaging": 0.9}
    predictor = train(sf.fit([feature, LABEL], rows), rows, shops(500, seed=1), network=network, **options, **QUICK)
    chances = predictor.predict([{"shop": shop, "country": "NL", "seen": [shop] * 3} for shop in [0, 1, *unseen]])
    assert chances == pytest.approx([0.8, 0.04, *[0.19] * len(unseen)], abs=0.08)
    assert np.ptp(chances[2:]) < 1e-6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_a_job_with_no_options_predicts_the_base_rate_for_an_unknown_id(job):
    shops(2_000, seed=0).to_parquet("shops.parquet")
    features = [{"kind": "categorical", "column": "shop"}, {"kind": "label", "column": "sold", "task": "binary"}]
    job.document |= {"data": {"train": "shops.parquet"}, "features": features, "engine": "local", "train": {}}
    assert [main([step, job.write()]) for step in ("fit", "train")] == [0, 0]
    assert Predictor.load(job.output).predict({"shop": [77, None]}) == pytest.approx([0.19, 0.19], abs=0.08)


def test_ids_of_the_fit_that_training_leaves_out_are_unknown_to_a_new_module():
    rows = shops(300, seed=0)
    fitted = sf.fit([sf.Categorical("shop"), LABEL], rows)
    network = linear(fitted)
    chances = train(fitted, rows[rows["shop"] < 8], rows, network=network, epochs=2, **QUICK).predict(rows)
    assert np.ptp(chances[rows["shop"] >= 8]) == 0


def test_a_warm_start_has_the_shape_and_the_guard_of_the_earlier_run(job, tmp_path):
    def write_rows(shops):
        pd.DataFrame(job.data).assign(c=shops, n=3.0).to_parquet("rows.parquet")

    write_rows(job.data["c"])
    job.document |= {"data": {"train": "rows.parquet"}, "engine": "local"}
    assert [main([step, job.write(epochs=1, members=1, numeric=None)]) for step in ("fit", "train")] == [0, 0]
    write_rows("k0")
    job.document |= {"warm_start": str(job.output), "output": str(tmp_path / "later"), "train": {}, "keep_for": 1}
    assert [main([step, job.write(epochs=1)]) for step in ("fit", "train")] == [0, 0]
    first, other_number, other_shop = Predictor.load("later").predict({"c": ["k1", "k1", "k2"], "n": [3, 4, 3]})
    assert first == pytest.approx(other_number, abs=1e-7)
    assert first != pytest.approx(other_shop, abs=1e-4)


@pytest.mark.parametrize("how", ["load_vectors", "by hand"])
def test_given_vectors_that_no_row_used_stay(how):
    rows = shops(200, seed=0)
    fitted = sf.fit([sf.Categorical("shop", values=list(range(11))), LABEL], rows)
    network = linear(fitted)
    vector = torch.full((1, 4), 0.01 if how == "load_vectors" else 0.5)
    if how == "load_vectors":
        network[0].load_vectors("shop", [10], vector)
    else:
        network[0].table("shop").data[-1] = vector
    train(fitted, rows, rows, network=network, epochs=2, **QUICK)
    assert torch.equal(network[0].table("shop")[-1:], vector)


def test_a_table_that_is_tied_to_the_output_keeps_what_it_learns_there():
    class NextItem(nn.Module):
        def __init__(self, fitted):
            super().__init__()
            self.embed = FeatureEmbedding(fitted, dim=4)

        def forward(self, batch):
            return self.embed(batch) @ self.embed.table("last").T

    rows = {"last": ["a", "b"] * 100, "next": ["c", "d"] * 100}
    features = [sf.Categorical("last", vocabulary="items"), sf.Label("next", task="multiclass", vocabulary="items")]
    predictor = train(sf.fit(features, rows), rows, rows, network=NextItem, epochs=8, learning_rate=0.05, **QUICK)
    assert predictor.predict({"last": ["a", "b"]}).tolist() == ["c", "d"]
