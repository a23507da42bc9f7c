"""Logs a training run and its comparison to MLflow, and registers its model.

The run's own folder is the record, so a store that fails only gives a warning. A failure to register is an error.
"""

import contextlib
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking import fluent
from msgspec.structs import asdict

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.fitted.runs import model_digest
from sparkfeat.metrics.comparison import Comparison
from sparkfeat.mlflow import log_model
from sparkfeat.storage.files import read_if_there, write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Retriever
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import Tracking, Training
from sparkfeat.workflow.jobs.network import network_for
from sparkfeat.workflow.training.checkpoint import MLFLOW_RUN_ID
from sparkfeat.workflow.training.splits import Split

# With MLflow's own limits, a store that is down would hold the training up for minutes. The model's upload keeps those.
_SHORT_LIMITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
_MODEL_TAG = "sparkfeat.model"  # The digest of the model that was logged.
_URI_TAG = "sparkfeat.model_uri"
_VERSION_TAG = "sparkfeat.registered"
_GATE_TAG = "sparkfeat.gate"
_LOGGED_PARTS = ("against", "difference", "low", "high")


def log_comparison(config: Config, run: Location, comparison: Comparison) -> None:
    """Logs what the gate has written into `run`: to the MLflow run of its training, or else to a new one."""
    assert config.mlflow is not None
    Tracker(replace(config, output=run), config.mlflow).log_comparison(comparison)


def register_model(config: Config) -> str | None:
    """Registers the model in `config.output` as `mlflow.registered_model_name`, if set, and returns its version.

    The train job registers at once. To register only a model that has passed, train with a configuration whose
    `mlflow.registered_model_name` is None, run the gate, and then call this with the configuration as it was written.
    A model that has a version already gets no second one, and one that the gate has refused is an error.
    """
    if not (config.mlflow and config.mlflow.registered_model_name):
        return None
    digest = model_digest(config.output)
    compared = json.loads(read_if_there(config.output / "comparison.json") or "{}")
    if compared.get("run_digest") == digest and compared["is_worse"]:
        raise SparkfeatError(f"The model in {config.output} has not passed the gate. {compared['verdict']}")
    tracker = Tracker(config, config.mlflow)
    try:
        return tracker.publish(digest)
    except Exception as error:  # Each kind of store has errors of its own.
        raise SparkfeatError(
            f"Cannot register the model in {config.output}: {_cause(error)}. Mend that, and run this again."
        ) from error


class Tracker:
    """Each call sends whatever MLflow still lacks, so a resumed or repeated job completes the same run there."""

    def __init__(self, config: Config, options: Tracking) -> None:
        if config.retrieval and options.registered_model_name:
            raise SparkfeatError(
                "A retriever is no MLflow model, so it cannot be registered. Take mlflow.registered_model_name out. "
                "Its model folder is logged as artifacts, which Retriever.load opens."
            )
        self._config = config
        self._options = options
        self._has_failed = False
        self._parameters: dict[str, Any] = {f"data.{split}": table for split, table in config.data.items()}
        self._id_file = config.output / MLFLOW_RUN_ID
        self._run_id = ""

    def describe(self, training: Training, splits: Mapping[str, Split]) -> None:
        """Notes the parameters that are known only once the run is set up. It sends nothing."""
        self._parameters |= {f"train.{name}": value for name, value in asdict(training).items()}
        for name, split in splits.items():
            if split.source.snapshot:
                self._parameters[f"data.{name}.version"] = split.source.snapshot.version
        fitted = splits["train"].fitted
        self._parameters["fingerprint"] = fitted.fingerprint
        if fitted.data_version is not None:
            self._parameters["fit.data_version"] = fitted.data_version

    def log_epochs(self, history: Sequence[Mapping[str, Any]]) -> None:
        """After a failure it does nothing, so that the training waits for the store only once."""
        if not self._has_failed:
            with self._tolerating("Training goes on, and tries again at its end."), _short_limits():
                self._send(history)

    def finish(self, history: Sequence[Mapping[str, Any]], metrics: Mapping[str, Any], model_digest: str) -> None:
        command = f"sparkfeat train {self._config.arguments}"
        again = f"The run is whole in {self._config.output}. To log it, run `{command}` again."
        with self._tolerating(again):
            with _short_limits():
                client = self._send(history)
                final = {_final_name(name): value for name, value in metrics.items()}
                client.log_batch(self._run_id, _metrics(final, len(history)))
            if self._options.log_model:
                self.publish(model_digest)
            client.set_terminated(self._run_id)

    def publish(self, model_digest: str) -> str | None:
        """Logs the model and registers it, as far as that is yet to do. Returns its version, if it is to have one."""
        client = mlflow.MlflowClient(self._options.tracking_uri)
        tags = self._open_run(client).data.tags
        name, uri = self._options.registered_model_name, tags.get(_URI_TAG)
        if tags.get(_MODEL_TAG) != model_digest or (name and not uri):
            uri = self._log_retriever(client) if self._config.retrieval else self._log_model()
            client.log_batch(self._run_id, tags=[RunTag(_URI_TAG, uri), RunTag(_MODEL_TAG, model_digest)])
        version = self._register(client, name, str(uri), tags.get(_VERSION_TAG)) if name else None
        client.set_terminated(self._run_id)
        return version

    def log_comparison(self, comparison: Comparison) -> None:
        folder = self._config.output
        with self._tolerating(f"The comparison is whole in {folder}."), _short_limits():
            client = mlflow.MlflowClient(self._options.tracking_uri)
            self._open_run(client)
            figures = {"gate_is_worse": float(comparison.is_worse), "gate_rows": comparison.overall.rows}
            for name, found in comparison.overall.metrics.items():
                figures[f"gate_{name}"] = found.run
                figures |= {f"gate_{name}_{part}": getattr(found, part) for part in _LOGGED_PARTS}
            tags = {"": comparison.outcome, ".verdict": comparison.verdict, ".against": comparison.sources["against"]}
            finite = {name: value for name, value in figures.items() if math.isfinite(value)}
            client.log_batch(
                self._run_id, _metrics(finite, 0), tags=[RunTag(_GATE_TAG + end, tags[end]) for end in tags]
            )
            client.log_text(self._run_id, comparison.to_json(), "comparison.json")
            client.log_text(self._run_id, comparison.to_html(), "comparison.html")
            client.set_terminated(self._run_id)

    def fail(self) -> None:
        if self._run_id and not self._has_failed:
            with self._tolerating("Its run there stays open."), _short_limits():
                mlflow.MlflowClient(self._options.tracking_uri).set_terminated(self._run_id, "FAILED")

    def _send(self, history: Sequence[Mapping[str, Any]]) -> mlflow.MlflowClient:
        client = mlflow.MlflowClient(self._options.tracking_uri)
        logged = self._open_run(client).data.params
        texts = {name: str(value) for name, value in self._parameters.items()}
        new = [Param(name, text) for name, text in texts.items() if name not in logged]
        # A parameter cannot change, but `train.epochs` may when a run resumes.
        changed = [RunTag(name, text) for name, text in texts.items() if logged.get(name, text) != text]
        client.log_batch(self._run_id, params=new, tags=changed)
        # Epoch 0 is the weights of a warm start, which have no train_loss.
        first_names = [name for entry in history[:1] for name in _numbers(entry)][:1]
        names = {"train_loss", *first_names}
        sent = {metric.step for name in names for metric in client.get_metric_history(self._run_id, name)}
        for entry in history:
            if entry["epoch"] not in sent:
                client.log_batch(self._run_id, _metrics(entry, entry["epoch"]))
        return client

    def _open_run(self, client: mlflow.MlflowClient) -> mlflow.entities.Run:
        """The run of the checkpoint, unless the store or the experiment is now another."""
        name = self._options.experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        stored_id = (read_if_there(self._id_file) or b"").decode().strip()
        earlier = stored_id and client.search_runs([experiment_id], f"attributes.run_id = '{stored_id}'")
        run = earlier[0] if earlier else client.create_run(experiment_id, run_name=self._options.run_name)
        self._run_id = run.info.run_id
        if self._run_id != stored_id:
            write_whole(self._id_file, f"{self._run_id}\n".encode())
        return run

    def _log_model(self) -> str:
        with self._as_current_store(), mlflow.start_run(self._run_id, nested=mlflow.active_run() is not None):
            run = self._config.output
            return str(log_model(run, network=network_for(run, self._config)).model_uri)

    def _log_retriever(self, client: mlflow.MlflowClient) -> str:
        """`Retriever.load` opens a download of the artifacts in `run`."""
        with tempfile.TemporaryDirectory() as folder:
            Retriever.load(self._config.output).save(folder)
            client.log_artifacts(self._run_id, folder, "run")
        return f"runs:/{self._run_id}/run"

    def _register(self, client: mlflow.MlflowClient, name: str, uri: str, noted: str | None) -> str:
        """`noted` is the run's tag of its last registration. Not every registry can search for a run's versions."""
        if noted and json.loads(noted)[:2] == [name, uri]:
            return str(json.loads(noted)[2])
        with self._as_current_store():
            version = str(mlflow.register_model(uri, name).version)
        client.set_tag(self._run_id, _VERSION_TAG, json.dumps([name, uri, version]))
        return version

    @contextlib.contextmanager
    def _as_current_store(self) -> Iterator[None]:
        """MLflow logs a model only to its process-wide store and run. The caller's are put back afterwards."""
        store, experiment = mlflow.get_tracking_uri(), fluent._active_experiment_id
        mlflow.set_tracking_uri(self._options.tracking_uri or store)
        # `start_run` refuses a run outside the experiment of `set_experiment`, which no public function unsets.
        fluent._active_experiment_id = None
        try:
            yield
        finally:
            fluent._active_experiment_id = experiment
            mlflow.set_tracking_uri(store)

    @contextlib.contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each kind of store has errors of its own.
            self._has_failed = True
            warn(f"Cannot log to MLflow: {_cause(error)}. {consequence}")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


@contextlib.contextmanager
def _short_limits() -> Iterator[None]:
    """A limit that the user has set stays as it is."""
    unset = _SHORT_LIMITS.keys() - os.environ.keys()
    os.environ.update({name: _SHORT_LIMITS[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _final_name(name: str) -> str:
    """The epoch that was kept has names of its own, since MLflow shows the last step of a metric."""
    return name if name.startswith(("test_", "best_")) else f"best_{name}"


def _metrics(scores: Mapping[str, Any], step: int) -> list[Metric]:
    now = round(time.time() * 1000)
    return [Metric(name, value, now, step) for name, value in _numbers(scores).items()]


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """A label's name may have characters that a metric's may not."""
    numbers = {name: value for name, value in scores.items() if name != "epoch" and isinstance(value, int | float)}
    return {re.sub(r"[^\w. -]", "_", name): value for name, value in numbers.items()}
