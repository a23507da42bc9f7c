"""`stop_on` and `loss`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor
from sparkfeat.torch.state import read_state, write_state
from sparkfeat.workflow import train
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.training.checkpoint import FORMAT
from tests.helpers import ROOT, torchrun
from tests.metrics.given import group_metrics, seeded_rows

SMALL = {"epochs": 4, "patience": 4, "hidden": [8], "members": 3, "batch_size": 100, "progress": False}
ROWS, HELD_OUT = seeded_rows(2, 200), seeded_rows(8, 200)
GRADED, GRADED_HELD_OUT = (seeded_rows(seed, 200, "regression") for seed in (2, 8))


def fit(rows, task="binary", *further):
    return sf.fit([sf.Numeric("output"), sf.Label("label", task=task), *further], rows)


def history(predictor, name):
    return [epoch[name] for epoch in predictor.metrics["history"]]


@pytest.mark.parametrize(
    ("name", "function", "best"),
    [("average_precision", metrics.average_precision_score, np.argmax), ("brier", metrics.brier_score_loss, np.argmin)],
)
def test_the_epoch_with_the_best_metric_is_kept(tmp_path, name, function, best):
    reversed_ = HELD_OUT.assign(output=np.where(HELD_OUT.index < 90, -1, 1) * HELD_OUT["output"])
    predictor = train(fit(ROWS), ROWS, reversed_, test=HELD_OUT, output=tmp_path, stop_on=name, **SMALL)
    values = history(predictor, f"validation_{name}")
    assert len(set(values)) == 4
    assert predictor.metrics["best_epoch"] == best(values) + 1
    for split, rows in {"validation": reversed_, "test": HELD_OUT}.items():
        assert predictor.metrics[f"{split}_{name}"] == pytest.approx(function(rows["label"], predictor.predict(rows)))
    assert {"validation_loss", "validation_auc"} <= predictor.metrics.keys()
    assert name.replace("_", " ") + "</h2>" in predictor._repr_html_()


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_group_metric_needs_its_column_only_in_the_held_out_rows(tmp_path, task):
    rows, held_out = (ROWS, HELD_OUT) if task == "binary" else (GRADED, GRADED_HELD_OUT)
    held_out.assign(user="u" + held_out["user"].astype(str)).to_csv(tmp_path / "held.csv", index=False)
    options = SMALL | {"stop_on": "ndcg", "group": "user", "k": 3, "output": tmp_path / "run"}
    predictor = train(fit(rows, task), rows.drop(columns="user"), tmp_path / "held.csv", **options)
    expected = group_metrics(held_out.assign(prediction=predictor.predict(held_out)), 3)
    assert predictor.metrics["validation_ndcg"] == max(history(predictor, "validation_ndcg"))
    assert predictor.metrics["validation_ndcg"] == pytest.approx(expected["ndcg"])


def test_rows_that_are_held_out_keep_their_groups(tmp_path):
    options = SMALL | {"batch_size": 10, "stop_on": "group_auc", "group": "user"}
    predictor = train(fit(ROWS), ROWS, None, holdout=0.5, output=tmp_path, **options)
    assert 0.5 < predictor.metrics["validation_group_auc"] <= 1


@pytest.mark.parametrize(
    ("validation", "options", "message"),
    [
        (HELD_OUT, {"stop_on": "rmse"}, "which a binary label does not have. Choose from 'loss', 'auc'"),
        (HELD_OUT, {"stop_on": "ndcg"}, "Give their column as group"),
        (HELD_OUT, {"stop_on": "group_auc", "group": "label"}, "needs a group with both classes"),
        (HELD_OUT, {"stop_on": "ndcg", "group": "usr"}, "validation data.*Did you mean 'user'"),
        (None, {"stop_on": "auc"}, "no validation rows"),
        (HELD_OUT, {"loss": nn.L1Loss}, "loss must be a function or a module"),
        (HELD_OUT, {"loss": nn.Bilinear(1, 1, 1)}, "neither trained nor saved"),
        (HELD_OUT, {"loss": lambda outputs: outputs}, "The given loss must take"),
        (HELD_OUT, {"loss": lambda outputs, y: outputs[:, None] - y}, r"gave the shape \[100, 100\]"),
    ],
)
def test_what_cannot_work_is_refused_before_any_checkpoint(tmp_path, validation, options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        train(fit(ROWS), ROWS, validation, output=tmp_path, **options, **SMALL)
    assert not (tmp_path / "checkpoint").exists()


def test_a_checkpoint_from_before_stop_on_resumes_only_on_the_loss(tmp_path):
    arguments = (fit(ROWS), ROWS, HELD_OUT)
    train(*arguments, output=tmp_path, **SMALL | {"epochs": 1})
    path = tmp_path / "checkpoint" / "checkpoint.json"
    state = read_state(path, FORMAT)
    for name in ("stop_on", "group", "k"):
        del state["settings"][f"train.{name}"], state["plan"]["defaults"][name]
    write_state(path, FORMAT, state)
    with pytest.raises(sf.SparkfeatError, match=r"It has train\.stop_on='loss'"):
        train(*arguments, output=tmp_path, stop_on="auc", **SMALL)
    assert len(train(*arguments, output=tmp_path, **SMALL).metrics["history"]) == 4


def flat_loss(outputs, y):
    assert outputs.shape == y.shape
    return functional.binary_cross_entropy_with_logits(outputs, y, reduction="none")


def weighing_loss(outputs, batch):
    return (flat_loss(outputs, batch["y"]) * batch["weight"]).sum() / batch["weight"].sum()


def linear(fitted):
    embed = FeatureEmbedding(fitted)
    return nn.Sequential(embed, nn.Linear(embed.output_dim, 1))


@pytest.mark.parametrize("network", [{"hidden": [8], "members": 3}, {"network": linear}])
def test_the_standard_loss_written_by_hand_trains_the_same_model(tmp_path, network):
    rows = seeded_rows(1, 200)
    options = {"epochs": 2, "batch_size": 100, "progress": False, "restart": True, "output": tmp_path} | network
    arguments = (fit(rows, "binary", sf.Weight("weight")), rows, rows)
    expected = train(*arguments, **options)
    for loss in (flat_loss, weighing_loss, nn.BCEWithLogitsLoss()):
        found = train(*arguments, loss=loss, **options)
        np.testing.assert_allclose(found.predict(rows), expected.predict(rows), atol=1e-4)
        assert found.metrics["validation_loss"] == pytest.approx(expected.metrics["validation_loss"], rel=1e-4)
    with pytest.raises(sf.SparkfeatError, match="so it would ignore that"):
        train(*arguments, loss=functional.binary_cross_entropy_with_logits, **options)


def test_a_given_loss_is_minimised_and_reported_for_several_labels(tmp_path):
    rows = GRADED.assign(twice=2 * GRADED["label"])
    fitted = fit(rows, "regression", sf.Label("twice", task="regression"))

    def loss(outputs, batch):
        return (outputs["label"] - batch["y_label"]).abs().mean() + 0 * outputs["twice"].sum()

    predictor = train(fitted, rows, rows, output=tmp_path, loss=loss, stop_on="mae_label", **SMALL)
    error = metrics.mean_absolute_error(rows["label"], predictor.predict(rows)["label"])
    assert predictor.metrics["validation_mae_label"] == pytest.approx(error, rel=1e-5)
    assert predictor.metrics["validation_loss"] == pytest.approx(error / rows["label"].std(), rel=1e-4)


def test_another_loss_refuses_to_resume(tmp_path):
    def resume(loss, epochs=2):
        return train(fit(ROWS), ROWS, HELD_OUT, output=tmp_path, loss=loss, **SMALL | {"epochs": epochs})

    resume(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), epochs=1)
    with pytest.raises(sf.SparkfeatError, match="The given loss has changed"):
        resume(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)))
    with pytest.raises(sf.SparkfeatError, match="loss= is no longer given"):
        resume(None)
    assert len(resume(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))).metrics["history"]) == 2


def assert_the_job_has_the_group_auc_of_its_model(job):
    rows = pd.DataFrame({"user": job.data["c"], "label": job.data["l"]})
    expected = group_metrics(rows.assign(prediction=Predictor.load(job.output).predict(job.data)), 10)
    found = json.loads((job.output / "metrics.json").read_text())
    assert found["test_group_auc"] == found["validation_group_auc"] == pytest.approx(expected["group_auc"])


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_a_job_prepares_the_groups(job, engine, request, capsys):
    if engine == "spark":
        request.getfixturevalue("spark")
    job.document["engine"] = engine
    assert main(["prepare", job.fitted().write(epochs=1, batch_size=64)]) == 0
    path = job.write(stop_on="group_auc", group="c")
    assert main(["train", path]) == 1
    assert "the key train.group has changed. Run `sparkfeat prepare" in capsys.readouterr().err
    assert [main([step, path]) for step in ("prepare", "train")] == [0, 0]
    assert_the_job_has_the_group_auc_of_its_model(job)


@pytest.mark.slow
def test_groups_may_span_ranks(job):
    torchrun(ROOT / "jobs" / "train.py", job.fitted().write(epochs=2, stop_on="group_auc", group="c"))
    assert_the_job_has_the_group_auc_of_its_model(job)
