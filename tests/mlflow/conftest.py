import os
import sys

import mlflow
import pytest


@pytest.fixture(autouse=True)
def _no_store_outlives_a_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))  # Loading a model puts its code first.
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/default.db")
    mlflow.set_registry_uri(None)
    yield
    mlflow.tracking.fluent._active_experiment_id = None
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
