import os
import sys
import tempfile

import pytest

from tests.examples import MLFLOW_EXAMPLES, run_example
from tests.pages import MLFLOW_PAGE, STORE_PAGE, run_page
from tests.workflow.demos.test_notebooks import run_notebook


@pytest.mark.parametrize("name", MLFLOW_EXAMPLES)
def test_the_example_runs(name, request):
    run_example(name, MLFLOW_EXAMPLES[name], request)


def test_the_guide_runs(spark, folder):
    assert run_page(MLFLOW_PAGE, spark, folder)


def test_the_guide_to_the_event_store_runs(spark, folder, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # It starts `mlflow`.
    assert run_page(STORE_PAGE, spark, folder)


def test_the_notebook_runs(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = run_notebook("delta_to_mlflow.py", spark)
    assert found["chances"][0] > 0.9 > 0.1 > found["chances"][1]
