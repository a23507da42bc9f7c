import tempfile

import pytest

from tests.helpers import ROOT


def run_notebook(name, spark):
    text = (ROOT / "jobs" / "notebooks" / name).read_text()
    assert text.startswith("# Databricks notebook source\n")
    namespace = {"__name__": "__main__", "spark": spark}
    for cell in text.split("\n# COMMAND ----------\n"):
        exec(compile(cell, name, "exec"), namespace)
    return namespace


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.slow
def test_the_main_flow(spark):
    found = run_notebook("train.py", spark)
    assert (found["accuracy"] > 0.95, found["chance"] > 0.9, found["report"].drifted) == (True, True, [])


@pytest.mark.slow
def test_distributed_training(spark):
    found = run_notebook("distributed.py", spark)
    assert (found["rows"], found["chance"] > 0.9) == (2 * 20_000, True)
