"""The train job logs its run, and does not depend on the store."""

import http.server
import json
import threading
import time
from dataclasses import replace
from pathlib import Path

import mlflow
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from deltalake import write_deltalake

from sparkfeat import SparkfeatError, fit
from sparkfeat.fitted.runs import model_digest
from sparkfeat.torch import Predictor, Retriever
from sparkfeat.workflow import train_retriever
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.gate import gate
from sparkfeat.workflow.training import tracking
from tests.helpers import free_port


@pytest.fixture
def store(tmp_path):
    for _ in range(2):
        write_deltalake("sales", pa.table({"shop": ["a", "b"] * 20, "sold": [0, 1] * 20}), mode="append")
    return f"sqlite:///{tmp_path}/store.db"


def train(*flags, epochs=2, **options):
    config = {"data": dict.fromkeys(["train", "validation", "test"], "sales"), "output": "run", "engine": "local"}
    config["features"] = [
        {"kind": "categorical", "column": "shop"},
        {"kind": "label", "column": "sold", "task": "binary"},
    ]
    config |= {"train": {"epochs": epochs, "hidden": [4]}, "mlflow": {"experiment": "sales", **options}}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    assert (main(["fit", "job.yaml"]), main(["train", "job.yaml", *flags])) == (0, 0)
    return json.loads(Path("run/metrics.json").read_text())


def runs_in(store):
    client = mlflow.MlflowClient(store)
    return client, client.search_runs([client.get_experiment_by_name("sales").experiment_id])


def test_a_run_is_logged_and_a_resumed_one_goes_on_there(store, capsys):
    train(tracking_uri=store, log_model=False)
    metrics = train(epochs=3, tracking_uri=store, registered_model_name="sales")
    train(epochs=3, tracking_uri=store, registered_model_name="sales")
    assert "Cannot log" not in capsys.readouterr().err
    client, [run] = runs_in(store)
    predictor = Predictor.load("run")
    expected = {"train.hidden": "[4]", "data.train.version": "1", "fingerprint": predictor.fitted.fingerprint}
    assert expected.items() <= run.data.params.items()
    assert (run.info.status, run.data.params["train.epochs"], run.data.tags["train.epochs"]) == ("FINISHED", "2", "3")
    logged = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "validation_loss")}
    assert logged == {entry["epoch"]: entry["validation_loss"] for entry in metrics["history"]}
    assert (run.data.metrics["test_loss"], run.data.metrics["best_epoch"]) == (metrics["test_loss"], 3)

    assert len(client.search_model_versions("name = 'sales'")) == 1
    mlflow.set_tracking_uri(store)
    rows = [{"shop": "a"}, {"shop": None}]
    np.testing.assert_array_equal(mlflow.pyfunc.load_model("models:/sales/1").predict(rows), predictor.predict(rows))

    train("--restart", tracking_uri=store, log_model=False)
    assert len(runs_in(store)[1]) == 2


def test_a_server_that_is_down_does_not_lose_the_run(store, capsys):
    metrics = train(tracking_uri=f"http://127.0.0.1:{free_port()}")
    assert capsys.readouterr().err.count("Cannot log to MLflow") == 2
    assert Predictor.load("run").predict([{"shop": "a"}]).shape == (1,)

    assert train(tracking_uri=store, log_model=False) == metrics
    client, [run] = runs_in(store)
    assert len(client.get_metric_history(run.info.run_id, "train_loss")) == 2


@pytest.mark.slow
def test_the_model_is_logged_whatever_experiment_the_caller_has_set(store, capsys):
    mlflow.set_tracking_uri(store)
    other = mlflow.set_experiment("other")
    train()
    assert "Cannot log" not in capsys.readouterr().err
    client, [run] = runs_in(store)
    [model] = client.search_logged_models([run.info.experiment_id])
    assert (model.source_run_id, model.status) == (run.info.run_id, "READY")
    with mlflow.start_run() as next_run:
        assert next_run.info.experiment_id == other.experiment_id


@pytest.mark.slow
def test_an_upload_may_take_longer_than_the_limit_on_other_requests(store, capsys, monkeypatch):
    uploaded = []

    class SlowArtifacts(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("/MLmodel"):
                time.sleep(1.5)
            uploaded.append(self.path.rpartition("/")[2])
            self.send_response(200)
            self.end_headers()

    monkeypatch.setitem(tracking._SHORT_LIMITS, "MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowArtifacts) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        artifacts = f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts"
        experiment = mlflow.MlflowClient(store).create_experiment("sales", artifacts)
        train(tracking_uri=store)
        server.shutdown()
    assert "Cannot log" not in capsys.readouterr().err
    [model] = mlflow.MlflowClient(store).search_logged_models([experiment])
    assert (model.status, uploaded.count("MLmodel")) == ("READY", 1)


def test_the_gate_logs_to_the_run_of_the_training_and_only_a_model_that_passed_is_registered(store):
    train(tracking_uri=store, epochs=30)
    config = load_config("job.yaml")
    config = replace(config, mlflow=msgspec.structs.replace(config.mlflow, registered_model_name="sales"))
    pq.write_table(pa.table({"shop": ["a", "b"], "sold": [0, 1]}), "few.parquet")
    refused = gate(config, config.output, "few.parquet")
    with pytest.raises(SparkfeatError, match="has not passed the gate. Undecided"):
        tracking.register_model(config)
    client, [run] = runs_in(store)
    assert (run.data.tags["sparkfeat.gate"], run.data.tags["sparkfeat.gate.verdict"]) == ("undecided", refused.verdict)
    assert not client.search_model_versions()

    passed = gate(config, config.output)
    assert [tracking.register_model(config) for _ in range(2)] == ["1", "1"]
    client, [run] = runs_in(store)
    expected = {"gate_is_worse": 0, "gate_log_loss_difference": 0, "gate_log_loss": run.data.metrics["test_loss"]}
    assert {name: run.data.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert Path(client.download_artifacts(run.info.run_id, "comparison.html")).read_text() == passed.to_html()
    assert [version.run_id for version in client.search_model_versions()] == [run.info.run_id]
    assert len(client.search_logged_models([run.info.experiment_id])) == 1


def test_a_retriever_is_logged_as_artifacts_and_epoch_0_once(store):
    rows = {"shop": ["a", "b"] * 20, "sold": [0, 1] * 20}
    features = [{"kind": "categorical", "column": name} for name in rows]
    document = {"data": {"train": "sales"}, "output": "run", "features": features}
    document |= {"retrieval": {"query": ["shop"], "item": ["sold"]}, "mlflow": {"experiment": "sales"}}
    Path("job.yaml").write_text(yaml.safe_dump(document))
    config = load_config("job.yaml")
    options = msgspec.structs.replace(config.mlflow, tracking_uri=store)
    with pytest.raises(SparkfeatError, match="retriever is no MLflow model"):
        tracking.Tracker(config, msgspec.structs.replace(options, registered_model_name="sales"))

    towers = {"query": ["shop"], "item": ["sold"], "epochs": 1, "progress": False}
    retriever = train_retriever(fit(config.features, rows), rows, rows, output="run", **towers)
    history = [{"epoch": 0, "validation_ndcg": 0.25}, *retriever.metrics["history"]]
    tracker = tracking.Tracker(config, options)
    tracker.log_epochs(history[:1])
    tracker.finish(history, {"best_epoch": 1}, model_digest(config.output))
    client, [run] = runs_in(store)
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "validation_ndcg")) == [0, 1]
    logged = Retriever.load(client.download_artifacts(run.info.run_id, "run"))
    np.testing.assert_array_equal(logged.item_vectors, retriever.item_vectors)
