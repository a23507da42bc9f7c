"""Logs a training run to MLflow. The run's own folder is the record, so a store that fails only gives a warning."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking import fluent
from msgspec.structs import asdict

from sparkfeat.errors import warn
from sparkfeat.mlflow import log_model
from sparkfeat.storage.files import read_if_there, write_whole
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import Tracking, Training
from sparkfeat.workflow.training.checkpoint import MLFLOW_RUN_ID
from sparkfeat.workflow.training.splits import Split

# With MLflow's own limits, a store that is down would hold the training up for minutes. The model's upload keeps those.
_SHORT_LIMITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
_MODEL_TAG = "sparkfeat.model"


class Tracker:
    """Each call sends whatever MLflow still lacks, so a resumed or repeated job completes the same run there."""

    def __init__(self, config: Config, options: Tracking) -> None:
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
        again = (
            f"The run is whole in {self._config.output}. To log it, run `sparkfeat train {self._config.path}` again."
        )
        with self._tolerating(again):
            with _short_limits():
                client = self._send(history)
                final = {_final_name(name): value for name, value in metrics.items()}
                client.log_batch(self._run_id, _metrics(final, len(history)))
            if self._options.log_model and client.get_run(self._run_id).data.tags.get(_MODEL_TAG) != model_digest:
                self._log_model()
                client.set_tag(self._run_id, _MODEL_TAG, model_digest)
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
        sent = {metric.step for metric in client.get_metric_history(self._run_id, "train_loss")}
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

    def _log_model(self) -> None:
        """MLflow logs a model only to its process-wide store and run. The caller's are put back afterwards."""
        store, experiment = mlflow.get_tracking_uri(), fluent._active_experiment_id
        mlflow.set_tracking_uri(self._options.tracking_uri or store)
        # `start_run` refuses a run outside the experiment of `set_experiment`, which no public function unsets.
        fluent._active_experiment_id = None
        try:
            with mlflow.start_run(self._run_id, nested=mlflow.active_run() is not None):
                log_model(self._config.output, registered_model_name=self._options.registered_model_name)
        finally:
            fluent._active_experiment_id = experiment
            mlflow.set_tracking_uri(store)

    @contextlib.contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each kind of store has errors of its own.
            self._has_failed = True
            cause = " ".join(str(error).split())[:300].rstrip(".")
            warn(f"Cannot log to MLflow: {cause}. {consequence}")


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
    """A label's name may have characters that a metric's may not."""
    now = round(time.time() * 1000)
    numbers = {name: value for name, value in scores.items() if name != "epoch" and value is not None}
    return [Metric(re.sub(r"[^\w. -]", "_", name), value, now, step) for name, value in numbers.items()]
