"""The transformer, `attend` and lists in step give the predictor's numbers by every route."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import sparkfeat as sf
from sparkfeat.torch import Predictor, load_run, save_run
from sparkfeat.workflow import Scorer, train
from sparkfeat.workflow.cli import main
from tests.baskets import POOLINGS, REFUSAL, REQUESTS, SCHEMA, UNEQUAL, baskets, features, random_network
from tests.helpers import torchrun, write_parquet
from tests.onnx.feeding import feed, session_of

TRAIN, HELD = baskets(400), baskets(100, seed=1)
FITTED = sf.fit(features(), TRAIN)
QUICK = {"hidden": [16], "members": 1, "batch_size": 50, "learning_rate": 0.01, "device": "cpu"}
# All the rows, one alone, only empty lists, and one empty list alone.
BATCHES = [REQUESTS, REQUESTS[4:], REQUESTS[1::2], REQUESTS[1:2]]


def predictor_of(pooling, max_length=4):
    fitted = sf.fit(features(max_length), TRAIN)
    return Predictor(random_network(fitted, **POOLINGS[pooling]), fitted)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_saved_and_a_grown_network_give_the_same_numbers(pooling, tmp_path):
    network = random_network(FITTED, **POOLINGS[pooling])
    expected = network(FITTED.encode(REQUESTS)).sigmoid().detach().numpy()
    assert len(set(expected)) == len(REQUESTS)
    save_run(tmp_path / "first", network, FITTED)
    predictor = Predictor.load(tmp_path / "first")
    np.testing.assert_allclose(predictor.predict(REQUESTS), expected, atol=1e-6)
    np.testing.assert_allclose([predictor.predict([row])[0] for row in REQUESTS], expected, atol=1e-6)

    updated = sf.update(FITTED, REQUESTS)
    assert updated.cardinalities == {name: size + 1 for name, size in FITTED.cardinalities.items()}
    loaded, _ = load_run(tmp_path / "first")
    save_run(tmp_path / "grown", loaded.grow(updated), updated)
    np.testing.assert_allclose(Predictor.load(tmp_path / "grown").predict(REQUESTS), expected, atol=1e-6)


def test_the_predictor_refuses_unequal_lengths():
    predictor = predictor_of("both")
    for rows in (UNEQUAL, UNEQUAL[1:]):
        with pytest.raises(sf.SparkfeatError, match=f"{REFUSAL} have 9 and 8 steps in row {len(rows) - 1}"):
            predictor.predict(rows)


@pytest.mark.slow
@pytest.mark.parametrize("options", [POOLINGS["transformer"], POOLINGS["both"] | {"sparse": True, "members": 4}])
def test_training_learns_an_order_that_the_mean_cannot_see(options, tmp_path):
    predictor = train(FITTED, TRAIN, HELD, output=tmp_path, epochs=30, patience=30, **QUICK | options)
    chances = predictor.predict(HELD)
    assert np.mean((chances > 0.5) == [row["bought"] for row in HELD]) > 0.95
    np.testing.assert_allclose(Predictor.load(tmp_path).predict(HELD), chances, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_resumed_run_ends_as_an_unbroken_one(pooling, tmp_path, capsys):
    options = QUICK | POOLINGS[pooling]
    whole = train(FITTED, TRAIN, HELD, output=tmp_path / "whole", epochs=3, **options)
    train(FITTED, TRAIN, HELD, output=tmp_path / "parts", epochs=1, **options)
    resumed = train(FITTED, TRAIN, HELD, output=tmp_path / "parts", epochs=3, **options)
    assert "Resuming after 1 epochs" in capsys.readouterr().err
    np.testing.assert_allclose(resumed.predict(REQUESTS), whole.predict(REQUESTS), atol=1e-6)


@pytest.mark.slow
def test_two_ranks_train_together_though_some_batches_have_only_empty_lists(tmp_path):
    empty = [row | {"history": [], "amounts": [], "shops": []} for row in TRAIN[:60]]
    write_parquet(tmp_path / "train.parquet", pa.Table.from_pylist([*TRAIN[:20], *empty]))
    write_parquet(tmp_path / "held.parquet", pa.Table.from_pylist(HELD))
    sf.fit(features(None), TRAIN).save(tmp_path / "features")
    options = QUICK | POOLINGS["both"] | {"output": "run", "epochs": 2, "batch_size": 4}
    (tmp_path / "script.py").write_text(
        "import os, sys, sparkfeat as sf\n"
        "os.chdir(sys.argv[1])\n"
        f"sf.workflow.train(sf.FittedFeatures.load('features'), 'train.parquet', 'held.parquet', **{options})\n"
    )
    torchrun(tmp_path / "script.py", tmp_path)
    chances = Predictor.load(tmp_path / "run").predict(HELD)
    loss = -np.log(np.where([row["bought"] for row in HELD], chances, 1 - chances)).mean()
    history = json.loads((tmp_path / "run" / "metrics.json").read_text())["history"]
    assert min(epoch["validation_loss"] for epoch in history) == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "spark"])
def test_a_job_takes_its_lists_from_recent_events(engine, tmp_path, request):
    if engine == "spark":
        request.getfixturevalue("spark")
    random = np.random.default_rng(0)
    hours = [datetime.datetime(2024, 7, 1) + datetime.timedelta(hours=hour) for hour in range(120)]
    orders = {"user": random.integers(9, size=120), "at": hours, "item": random.integers(5, size=120)}
    orders |= {"amount": random.uniform(1, 9, 120), "liked": random.integers(2, size=120)}
    path = str(write_parquet(tmp_path / "orders" / "a.parquet", orders).parent)
    recent = {"kind": "recent", "table": "orders", "by": "user", "columns": ["item", "amount"], "max_length": 5}
    follower = {"kind": "sequence", "max_length": 5, "in_step_with": "orders_item"}
    items = {"kind": "categorical", "vocabulary": "items"}
    job = {
        "data": {"train": path, "validation": path, "new": path},
        "output": str(tmp_path / "run"),
        "engine": engine,
        "events": {"time": "at", "tables": {"orders": {"path": path, "time": "at"}}, "entries": [recent]},
        "features": [
            items | {"column": "item"},
            {"kind": "sequence", "max_length": 5, "element": items | {"column": "orders_item"}},
            follower | {"element": {"kind": "numeric", "column": "orders_amount"}},
            follower | {"element": {"kind": "numeric", "column": "orders_age", "log": True}},
            {"kind": "label", "column": "liked", "task": "binary"},
        ],
        "train": QUICK | {"epochs": 1, "pooling": "transformer", "attend": {"orders_item": "item"}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert [main([step, str(tmp_path / "job.yaml")]) for step in ("fit", "prepare", "train", "predict")] == [0] * 4

    predictor = Predictor.load(tmp_path / "run")
    rows = predictor.events.join(path, {"orders": path})
    written = pq.read_table(tmp_path / "run" / "predictions").sort_by("at")
    np.testing.assert_allclose(written["prediction"].to_numpy(), predictor.predict(rows), atol=1e-6)
    options = load_run(tmp_path / "run")[0].embedding._options
    assert (options["pooling"], options["attend"]) == ({"orders_item": "transformer"}, {"orders_item": "item"})


@pytest.mark.slow
def test_the_scorer(spark, tmp_path):
    fitted = sf.fit(features(None), TRAIN)
    save_run(tmp_path, random_network(fitted, **POOLINGS["both"]), fitted)
    for rows in BATCHES[::2]:
        scored = Scorer(tmp_path).transform(spark.createDataFrame(rows, SCHEMA)).collect()
        np.testing.assert_allclose(
            [row.prediction for row in scored], Predictor.load(tmp_path).predict(rows), atol=1e-6
        )
    with pytest.raises(Exception, match=f"{REFUSAL} have 9 and 8 steps"):
        Scorer(tmp_path).transform(spark.createDataFrame(UNEQUAL, SCHEMA)).collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "max_length"), [("both", 4), ("both", None), ("transformer", None), ("attend", 4), ("in step", None)]
)
def test_exported_graphs(pooling, max_length, tmp_path):
    predictor = predictor_of(pooling, max_length)
    program = predictor.export().module()
    predictor.export_onnx(tmp_path / "batch.onnx")
    session = session_of(str(tmp_path / "batch.onnx"))
    for rows in BATCHES:
        batch, expected = predictor.fitted.encode(rows), predictor.predict(rows)
        tensors = {key: torch.from_numpy(values) for key, values in batch.items()}
        np.testing.assert_allclose(program(tensors).detach(), expected, atol=1e-5)
        np.testing.assert_allclose(session.run(None, batch)[0], expected, atol=1e-5)
    with pytest.raises(Exception, match="'history' and 'shops' are in step, but differ in length"):
        session.run(None, batch | {"shops_length": batch["shops_length"] + 1})


@pytest.mark.slow
@pytest.mark.parametrize(("pooling", "max_length"), [("both", 4), ("transformer", None)])
def test_the_graph_of_raw_values(pooling, max_length, tmp_path):
    predictor = predictor_of(pooling, max_length)
    predictor.export_onnx(tmp_path / "raw.onnx", raw=True)
    session = session_of(str(tmp_path / "raw.onnx"))
    for rows in BATCHES:
        inputs = feed(session, predictor.fitted, rows)
        np.testing.assert_allclose(session.run(None, inputs)[0], predictor.predict(rows), atol=1e-5)
        inputs["amounts"] = np.pad(inputs["amounts"], [(0, 0), (0, 3)])  # Each column may have its own padding.
        np.testing.assert_allclose(session.run(None, inputs)[0], predictor.predict(rows), atol=1e-5)
    with pytest.raises(Exception, match=REFUSAL):
        session.run(None, feed(session, predictor.fitted, UNEQUAL))
