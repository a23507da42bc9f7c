import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from deltalake import write_deltalake
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, TabularMLP, load_run
from sparkfeat.workflow import Scorer, train
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.training import loop
from sparkfeat.workflow.training.loop import WeightAverage
from tests.helpers import run_python, torchrun

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

QUICK = {"epochs": 2, "batch_size": 100, "progress": False}


def sales(seed, rows=600):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"shop": random.choice(list("abcd"), rows), "price": random.normal(size=rows)})
    return table.assign(bought=(table["shop"] == "a") + table["price"].abs() + random.normal(size=rows) / 4 > 1)


TRAIN, VALIDATION = sales(0), sales(1, 200)
FITTED = sf.fit(sf.infer_features(TRAIN, label="bought"), TRAIN)


def own_network(fitted, width=16):
    embed = FeatureEmbedding(fitted, sparse=True)
    return nn.Sequential(embed, nn.Linear(embed.output_dim, width), nn.ReLU(), nn.Linear(width, 1))


def test_the_defaults_learn_stop_early_and_save_the_best_epoch(capsys):
    state = torch.random.get_rng_state()
    predictor = train(FITTED, TRAIN, VALIDATION, output="run", test=(test := sales(2)))
    metrics, chances = predictor.metrics, predictor.predict(test)
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(test["bought"], chances))
    assert metrics["test_auc"] > 0.93
    assert metrics["validation_loss"] == pytest.approx(log_loss(VALIDATION["bought"], predictor.predict(VALIDATION)))
    assert metrics["validation_loss"] == min(entry["validation_loss"] for entry in metrics["history"])
    assert metrics["best_epoch"] < len(metrics["history"]) < 100
    assert torch.equal(state, torch.random.get_rng_state())

    with open("run/metrics.json") as file:
        assert json.load(file) == metrics
    assert type(load_run("run")[0]) is TabularEnsemble
    np.testing.assert_array_equal(Predictor.load("run").predict(test), chances)
    assert "Epoch 2: train loss" in capsys.readouterr().err
    pictures = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", predictor._repr_html_(), re.S)]
    assert [len(picture.findall("circle")) for picture in pictures] == [n * len(metrics["history"]) for n in (2, 1)]


@pytest.mark.slow
def test_tables_and_files_train_the_same_network(tmp_path):
    expected = train(FITTED, TRAIN, VALIDATION, output="run", **QUICK).predict(TRAIN)
    for suffix, write in {"parquet": pd.DataFrame.to_parquet, "csv": pd.DataFrame.to_csv}.items():
        write(TRAIN, f"train.{suffix}", index=False)
        write(VALIDATION, f"validation.{suffix}", index=False)
        for epochs in (1, 2):
            options = QUICK | {"output": suffix, "epochs": epochs}
            predictor = train(FITTED, f"train.{suffix}", tmp_path / f"validation.{suffix}", **options)
        np.testing.assert_allclose(predictor.predict(TRAIN), expected, atol=1e-5)


def test_reading_options_apply_to_each_split_that_is_a_path(tmp_path):
    (tmp_path / "rows.dat").write_text(TRAIN.to_csv(sep="#", index=False) + "a#1.5#True#one too many\n")
    arguments = {"train": "rows.dat", "validation": VALIDATION, "test": "rows.dat", "output": "run", **QUICK}
    with pytest.raises(sf.SparkfeatError, match="^In the train data: .*bad_rows"):
        train(FITTED, **arguments, format="csv", sep="#")
    with pytest.warns(sf.SparkfeatWarning):
        metrics = train(FITTED, **arguments, format="csv", sep="#", bad_rows="skip").metrics
    assert [metrics[f"{split}_rows"] for split in ("train", "validation", "test")] == [600, 200, 600]


def test_options_about_values_apply_to_a_split_in_memory():
    rows = TRAIN.astype({"price": str})
    rows.loc[0, "price"] = "missing"
    with pytest.raises(sf.SparkfeatError, match="'price' must hold numbers"):
        train(FITTED, rows, VALIDATION, output="refused", **QUICK)
    assert train(FITTED, rows, VALIDATION, output="run", null_values=["missing"], **QUICK).metrics["train_rows"] == 600


def test_version_chooses_the_rows_of_a_delta_table():
    for rows in (TRAIN, VALIDATION):
        write_deltalake("sales", pa.table(rows), mode="append")
    assert train(FITTED, "sales", None, output="run", version=0, **QUICK).metrics["train_rows"] == 600
    with pytest.raises(sf.SparkfeatError, match="was version 0 of its table, and is now 1"):
        train(FITTED, "sales", None, output="run", **QUICK)


@pytest.mark.parametrize("stream", [ds.dataset, pa.Table.to_reader], ids=["dataset", "reader"])
def test_a_stream_trains_the_same_network_as_its_table(stream):
    expected = train(FITTED, TRAIN, VALIDATION, output="table", **QUICK).predict(TRAIN)
    predictor = train(FITTED, stream(pa.table(TRAIN)), VALIDATION, output="stream", **QUICK)
    np.testing.assert_allclose(predictor.predict(TRAIN), expected, atol=1e-5)


@pytest.mark.slow
def test_dataframes_train_and_resume_and_the_run_scores_on_spark(spark, tmp_path):
    df, validation = spark.createDataFrame(TRAIN), spark.createDataFrame(VALIDATION)
    model = FeatureEncoder(FITTED.features).fit(df)
    first = train(model, df, validation, output=tmp_path / "run", **QUICK)
    predictor = train(model, df, validation, output=tmp_path / "run", **QUICK | {"epochs": 8})
    assert predictor.metrics["history"][:2] == first.metrics["history"]
    assert predictor.metrics["train_rows"] == len(TRAIN)
    scored = Scorer(tmp_path / "run").transform(validation).toPandas()
    np.testing.assert_allclose(scored["prediction"], predictor.predict(scored), atol=1e-6)
    pd.testing.assert_frame_equal(predictor.importance(validation), predictor.importance(VALIDATION))


def test_the_job_trains_what_train_does(tmp_path):
    TRAIN.to_parquet("train.parquet")
    VALIDATION.to_parquet("validation.parquet")
    assert main(["init", "train.parquet", "--label", "bought", "--engine", "local", "--output", "job.yaml"]) == 0
    text = (tmp_path / "job.yaml").read_text().replace("# validation: PATH", "validation: validation.parquet")
    (tmp_path / "job.yaml").write_text(text.replace("epochs: 100", "epochs: 2"))
    assert [main(["fit", "job.yaml"]), main(["train", "job.yaml"])] == [0, 0]
    predictor = train(FITTED, "train.parquet", "validation.parquet", output="run", epochs=2, progress=False)
    np.testing.assert_array_equal(Predictor.load("runs/train-model").predict(TRAIN), predictor.predict(TRAIN))


def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch):
    options = QUICK | {"checkpoint_steps": 4, "table_decay": 1}
    expected = train(FITTED, TRAIN, VALIDATION, output="whole", **options)
    step = loop.Run._step

    def interrupted(run, batch):
        if (run.progress.epoch, run.progress.step) == (1, 5):
            raise KeyboardInterrupt
        step(run, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(loop.Run, "_step", interrupted)
        train(FITTED, TRAIN, VALIDATION, output="run", **options)
    resumed = train(FITTED, TRAIN, VALIDATION, output="run", **options)
    np.testing.assert_array_equal(resumed.predict(TRAIN), expected.predict(TRAIN))


@pytest.mark.parametrize(
    "change",
    [{"train": sales(3)}, {"validation": sales(3, 200)}, {"seed": 1}, {"network": own_network}],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_call_is_not_answered_with_the_old_run(change):
    arguments = {"train": TRAIN, "validation": VALIDATION, "output": "run", **QUICK, "epochs": 1}
    first = train(FITTED, **arguments)
    with pytest.raises(sf.SparkfeatError, match="Cannot resume from .* pass restart=True"):
        train(FITTED, **arguments | change)
    assert train(FITTED, **arguments | change, restart=True).metrics != first.metrics


def test_a_network_of_ones_own_learns_in_place_and_loads_again():
    network = own_network(FITTED)
    predictor = train(FITTED, TRAIN, VALIDATION, output="run", network=network, **QUICK | {"epochs": 25})
    assert predictor.metrics["validation_auc"] > 0.85
    for same in (Predictor(network, FITTED), Predictor.load("run", own_network)):
        np.testing.assert_array_equal(same.predict(TRAIN), predictor.predict(TRAIN))
    with pytest.raises(sf.SparkfeatError, match="It has network='Sequential-"):
        train(FITTED, TRAIN, VALIDATION, output="run", network=own_network(FITTED, 8), **QUICK)


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        return self.value.expand(len(batch["x_num"]), 1)


@pytest.mark.parametrize(
    "loss",
    [
        lambda self, outputs, batch: (outputs[:, 0] - batch["y"]).abs().mean(),
        lambda self, outputs, y: nn.functional.l1_loss(outputs[:, 0], y),
        lambda self, batch: (self(batch)[:, 0] - batch["y"]).abs().mean(),
        nn.L1Loss(),
    ],
    ids=["outputs and batch", "outputs and y", "batch", "module"],
)
def test_a_networks_own_loss_is_minimised_and_chooses_the_epoch(loss):
    """The absolute error is least at the median, 1, and the squared error at the mean, 3.5."""
    rows = {"n": np.arange(100.0), "price": [1.0, 1.0, 1.0, 11.0] * 25}
    fitted = sf.fit([sf.Numeric("n"), sf.Label("price", task="regression")], rows)
    network = type("WithLoss", (Constant,), {"loss": loss})()
    predictor = train(fitted, rows, rows, output="run", network=network, epochs=12, batch_size=10, progress=False)
    predicted = predictor.predict(rows)
    assert predicted[0] == pytest.approx(1, abs=0.2)
    absolute_error = np.abs(predicted - rows["price"]).mean() / np.std(rows["price"], ddof=1)
    assert predictor.metrics["validation_loss"] == pytest.approx(absolute_error, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda self, a, b, c: a, r"must take \(outputs, batch\)"), (lambda self, a, b: a, "a tensor of one number")],
)
def test_a_loss_that_cannot_be_used_is_refused(loss, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        train(FITTED, TRAIN, VALIDATION, output="run", network=type("WithLoss", (Constant,), {"loss": loss})())


def test_table_decay_shrinks_a_row_that_no_batch_uses():
    fitted = sf.update(FITTED, {"shop": ["unused"]})
    network = TabularMLP(fitted)
    before = network.embedding.table("shop")[-1].detach().clone()
    train(fitted, TRAIN, None, output="run", network=network, table_decay=0.5, averaging=0, id_masking=0, **QUICK)
    torch.testing.assert_close(network.embedding.table("shop")[-1], before * np.exp(-1))


def test_tables_that_are_made_sparse_by_hand_decay_less():
    fitted = sf.update(FITTED, {"shop": ["unused"]})
    options = {"epochs": 1, "batch_size": 30_000, "members": 1, "hidden": [], "averaging": 0, "progress": False}
    many = pd.concat([TRAIN] * 50)  # At the default batch size, they would fill over 80 steps.
    unused_rows = []
    for decay in ({}, {"table_decay": 0}):
        train(fitted, many, None, output="run", restart=True, sparse=True, id_masking=0, **options | decay)
        unused_rows.append(load_run("run")[0].embedding.table("shop")[-1])
    torch.testing.assert_close(unused_rows[0], unused_rows[1] * np.exp(-1))


def test_the_average_follows_the_weights_and_gives_them_back():
    weight = torch.zeros(1)
    average = WeightAverage([weight], decay=0.15)
    for value in (10, 20):
        weight.fill_(value)
        average.update()
    with average.applied():
        assert weight.item() == pytest.approx(0.15 * (0.9 * 10) + 0.85 * 20)
    assert weight.item() == 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fitted": FITTED.select(["shop"])}, "no label to predict. Give infer_features a label="),
        ({"train": TRAIN.drop(columns="bought")}, "Label column 'bought' is not in the train data"),
        ({"validation": VALIDATION.drop(columns="bought")}, "Label column 'bought' is not in the validation data"),
        ({"train": TRAIN[TRAIN["bought"]]}, "'bought' has a single class in the train data: True"),
        ({"validation": VALIDATION[~VALIDATION["bought"]]}, "single class in the validation data: False"),
        ({"validation": VALIDATION.assign(bought=[None] + [True] * 199)}, "^In the validation data: .*'bought'.*null"),
        ({"validation": VALIDATION[:0]}, "The validation data has no rows"),
        ({"validation": []}, "The validation data has no rows"),
        ({"validation": None}, "no validation data to stop by"),
        ({"validation": np.eye(2)}, "The data must be an Arrow table"),
        ({"holdout": 0.1}, "holdout is for a run with no validation data"),
        ({"epoch": 3}, "There is no option 'epoch'. Did you mean 'epochs'"),
        ({"badrows": "skip"}, "There is no option 'badrows'. Did you mean 'bad_rows'"),
        ({"sep": ";"}, "'sep' is for files, but no split is the path of a raw table"),
        ({"hidden": [0]}, "must be a whole number of at least 1, but is 0"),
        ({"network": own_network, "hidden": [8]}, "hidden is an option of the default network"),
        ({"network": nn.Sequential(FeatureEmbedding(FITTED))}, r"must give a tensor of the shape \[rows\]"),
        ({"network": nn.Sequential(FeatureEmbedding(FITTED), nn.LazyLinear(1))}, "lazy layers. Call it on one batch"),
        ({"network": nn.Sequential(own_network(FITTED), nn.BatchNorm1d(1)), "batch_size": 599}, "has one row"),
        ({"output": __file__}, "output must be a folder"),
        ({"network": lambda fitted: 5}, "network must be an nn.Module"),
    ],
)
def test_bad_input_is_refused_before_any_training(tmp_path, change, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        train(**{"fitted": FITTED, "train": TRAIN, "validation": VALIDATION, "output": "run"} | change)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_five_lines_need_no_spark_and_no_further_import(tmp_path):
    code = """
        import sparkfeat
        rows = {"price": [1.5, 2.5, 8.5, 9.5] * 5, "bought": [1, 1, 0, 0] * 5}
        fitted = sparkfeat.fit(sparkfeat.infer_features(rows, label="bought"), rows)
        predictor = sparkfeat.workflow.train(fitted, rows, rows, output=sys.argv[1])
        print(predictor.predict(rows)[:4].round().tolist(), list(predictor.importance(rows).index))
    """
    assert run_python(code, tmp_path / "run", without=["pyspark"]) == "[1.0, 1.0, 0.0, 0.0] ['price']"


@pytest.mark.slow
def test_ranks_train_together_on_a_csv_file(tmp_path):
    TRAIN.to_csv(tmp_path / "rows.csv", index=False)
    FITTED.save(tmp_path / "features")
    (tmp_path / "script.py").write_text(
        "import os, sys, sparkfeat as sf\n"
        "os.chdir(sys.argv[1])\n"
        "sf.workflow.train(sf.FittedFeatures.load('features'), 'rows.csv', 'rows.csv', output='run', epochs=1)\n"
    )
    torchrun(tmp_path / "script.py", str(tmp_path))
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["train_rows"], metrics["validation_rows"]) == (600, 600)
