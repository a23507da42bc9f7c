"""The jobs with several labels, weights, given vectors and towers."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, mean_squared_error, roc_auc_score

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, load_run, save_run
from sparkfeat.workflow import Scorer
from sparkfeat.workflow.cli import main
from tests.helpers import write_parquet

TOWER = """
import torch
from sparkfeat.torch import FeatureEmbedding

class Doubled(torch.nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.embed = FeatureEmbedding(fitted, dim=3)

    def forward(self, batch):
        return 2 * self.embed(batch)
"""


def with_columns(job, features, **columns):
    job.data |= columns
    write_parquet(job.path.parent / "raw [1]" / "a.parquet", job.data, row_group_size=50)
    job.document["features"] += features
    job.document["engine"] = "local"
    return job


def metrics_of(job):
    return json.loads((job.output / "metrics.json").read_text())


@pytest.mark.parametrize(("loader", "engine"), [("sparkfeat", "local"), ("petastorm", "spark")])
@pytest.mark.slow
def test_each_label_gets_a_weighted_score_and_a_field_of_the_predictions(spark, job, loader, engine):
    keys = np.array([int(key[1]) for key in job.data["c"]])
    features = [
        {"kind": "label", "column": "more.minutes", "task": "regression", "name": "minutes"},
        {"kind": "label", "column": "next", "task": "multiclass", "vocabulary": "c"},
        {"kind": "label", "column": "tags", "task": "multilabel", "separator": "|"},
        {"kind": "weight", "column": "w"},
    ]
    more = [{"minutes": 10.0 * key} for key in keys]
    tags = [["x", "x|y", "y"][key % 3] for key in keys]
    with_columns(job, features, more=more, next=[f"k{key + 1}" for key in keys], tags=tags, w=keys % 4)
    path = job.write(loader=loader, epochs=6)
    assert [main([step, path, "--engine", engine]) for step in ("fit", "train", "predict")] == [0, 0, 0]

    rows = pd.read_parquet(job.output / "predictions")
    predicted, weighted = pd.DataFrame(list(rows.prediction)), {"sample_weight": rows.w}
    has_tag = np.array([[tag in tags for tag in "xy"] for tags in rows.tags])
    expected = {
        "auc_l": roc_auc_score(rows.l, predicted.l, **weighted),
        "rmse_minutes": mean_squared_error([more["minutes"] for more in rows.more], predicted.minutes, **weighted)
        ** 0.5,
        "accuracy_next": accuracy_score(rows.next, predicted.next, **weighted),
        "auc_tags": roc_auc_score(has_tag, np.stack(predicted.tags), **weighted),
    }
    metrics = metrics_of(job)
    assert {name: metrics[f"test_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert metrics["test_loss"] == pytest.approx(sum(metrics[f"test_loss_{name}"] for name in predicted))
    assert min(expected["auc_l"], expected["accuracy_next"], expected["auc_tags"]) > 0.9


def test_a_few_heavy_rows_count_by_their_weight_however_small_the_batches(job, capsys):
    rare = np.arange(203) % 29 == 0  # 7 rows of weight 84 against 196 of weight 1: three to one.
    with_columns(job, [{"kind": "weight", "column": "w"}], c=["k"] * 203, n=[0] * 203, l=rare * 1, w=1 + 83 * rare)
    validation = write_parquet(job.path.parent / "plain.parquet", {name: job.data[name] for name in "cnl"})
    job.document["data"] = {"train": job.document["data"]["train"], "test": str(validation)}
    path = job.write(batch_size=4, epochs=12, hidden=[], learning_rate=0.05, learning_rate_decay=0.8)
    assert [main([step, path]) for step in ("fit", "train")] == [0, 0]
    assert Predictor.load(job.output).predict({"c": ["k"], "n": [0]})[0] == pytest.approx(0.75, abs=0.05)
    assert "The test data has no column 'w'" in capsys.readouterr().err

    job.document["data"]["train"] = str(validation)
    assert main(["train", job.write(), "--restart"]) == 1
    assert "Weight column 'w' is not in" in capsys.readouterr().err


def test_given_vectors_stay_frozen_through_a_resume_and_a_warm_start_of_some_features(job, capsys):
    vectors = {"word": ["k1", "k9", "other"], "vector": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "unused": [0] * 3}
    source = {"feature": "c", "value_column": "word", "vector_column": "vector", "freeze": True}
    job.document["vectors"] = [source | {"path": str(write_parquet(job.path.parent / "vectors.parquet", vectors))}]
    with_columns(job, [{"kind": "categorical", "column": "d"}], d=["a"] * 203)
    assert [main([step, job.write(dim=2, weight_decay=1, epochs=1)]) for step in ("fit", "train")] == [0, 0]
    assert main(["train", job.write(epochs=2)]) == 0
    assert "1 of the 3 values in" in capsys.readouterr().err

    job.document |= {"warm_start": str(job.output), "output": str(job.output) + "2", "update_only": ["c"]}
    with_columns(job, [], c=["k9", *job.data["c"][1:]], d=["b"] * 203)
    assert [main([step, job.write()]) for step in ("fit", "train")] == [0, 0]
    network, fitted = load_run(job.document["output"])
    assert fitted.cardinalities == {"c": 10, "d": 4}
    assert network.embedding.select("c")(fitted.select("c").encode({"c": ["k1", "k9"]})).tolist() == [[1, 2], [3, 4]]


def test_table_decay_spares_given_vectors_and_those_of_a_warm_start(job):
    vectors = {"word": ["k1"], "vector": [[1.0, 2.0]]}
    path = write_parquet(job.path.parent / "vectors.parquet", vectors)
    job.document["vectors"] = [{"feature": "c", "value_column": "word", "vector_column": "vector", "path": str(path)}]
    assert [main([step, job.write(dim=2, table_decay=9, learning_rate=1e-9)]) for step in ("fit", "train")] == [0, 0]

    del job.document["vectors"]
    job.document |= {"warm_start": str(job.output), "output": str(job.output) + "2"}
    assert [main([step, job.write()]) for step in ("fit", "train")] == [0, 0]
    network, fitted = load_run(job.document["output"])
    vector = network.embedding.select("c")(fitted.select("c").encode({"c": ["k1"]}))[0]
    assert vector.tolist() == pytest.approx([1, 2], abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"update_only": ["c"]}, "there is no warm_start"),
        ({"update_only": ["cc"], "warm_start": "earlier"}, "Did you mean 'c'"),
        ({"vectors": [{"feature": "c"}]}, "vectors[0].path is missing"),
    ],
)
def test_a_bad_key_is_refused_with_its_line(job, keys, message, capsys):
    job.document |= keys
    assert main(["fit", job.write()]) == 1
    error = capsys.readouterr().err
    assert ", line " in error
    assert message in error


@pytest.mark.parametrize("engine", ["local", "spark"])
def test_a_tower_gives_a_catalogue_its_vectors(spark, job, engine, tmp_path):
    fitted = sf.FittedFeatures.load(job.fitted().output / "features")
    tower = torch.nn.Sequential(FeatureEmbedding(fitted, dim=3).select(["c"]), torch.nn.Linear(3, 2))
    save_run(tmp_path / "tower", tower, fitted.select(["c"]))
    catalogue = write_parquet(tmp_path / "catalogue" / "a.parquet", {"c": ["k1", "new", None], "row": [0, 1, 2]})
    assert (
        main(["predict", job.write(), "--run", str(tmp_path / "tower"), "--data", str(catalogue), "--engine", engine])
        == 0
    )
    vectors = np.stack(pd.read_parquet(tmp_path / "tower" / "predictions").sort_values("row").prediction)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(
        vectors, tower(fitted.select(["c"]).encode({"c": ["k1", "new", None]})).detach(), atol=1e-6
    )


def test_the_predict_job_imports_a_network_of_your_own(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "own_tower.py").write_text(TOWER)
    fitted, namespace = sf.FittedFeatures.load(job.fitted().output / "features").select(["c"]), {}
    exec(TOWER, namespace)
    save_run(job.output, tower := namespace["Doubled"](fitted), fitted)
    predict = ["predict", job.write(), "--engine", "local"]
    assert [main(predict), main([*predict, "--network", "own_tower:Tripled"])] == [1, 1]
    assert "as --network" in (errors := capsys.readouterr().err)
    assert "own_tower:Tripled cannot be imported" in errors
    assert main([*predict, "--network", "own_tower:Doubled"]) == 0
    vectors = np.stack(pd.read_parquet(job.output / "predictions").prediction)
    np.testing.assert_array_equal(vectors, tower(fitted.encode(job.data)).detach())


def test_a_scorer_gives_the_probabilities_of_the_labels_that_have_classes(spark, tmp_path):
    rows = {"c": [1, 2], "size": ["S", "M"], "price": [1.0, 2.0]}
    features = [sf.Categorical("c"), sf.Label("size", task="multiclass"), sf.Label("price", task="regression")]
    save_run(tmp_path, TabularMLP(fitted := sf.fit(features, rows)), fitted)
    scored = Scorer(tmp_path, probabilityCol="p").transform(spark.sql("SELECT 1 AS c"))
    assert scored.dtypes[1:] == [
        ("prediction", "struct<size:string,price:double>"),
        ("p", "struct<size:array<double>>"),
    ]
    assert scored.first().p["size"] == pytest.approx(Predictor.load(tmp_path).probabilities({"c": [1]})["size"][0])
