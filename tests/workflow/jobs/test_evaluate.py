"""`sparkfeat evaluate`, on both engines."""

import json

import pandas as pd
import pytest
from sklearn import metrics

import sparkfeat as sf
from sparkfeat.torch import Predictor, save_run
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from tests.metrics.given import Given, group_metrics, seeded_rows
from tests.workflow.jobs.test_events import ENGINES, ORDERS, USERS, VISITS, engine, run, write_job, write_tables

__all__ = ["engine"]


def given(fitted):
    return Given()


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_the_test_split_is_joined_and_labelled_by_its_outcome(tmp_path, capsys, engine):
    write_tables(tmp_path)
    job = write_job(tmp_path, engine=engine, evaluate={"by": "user"})
    run(job, "fit", "prepare", "train", "evaluate")
    rows = load_config(job).events.join(pd.DataFrame(VISITS), {"orders": ORDERS, "next_orders": ORDERS, "users": USERS})
    predictor = Predictor.load(tmp_path / "run")

    def assert_figures_of(hours):
        part = rows[rows["hour"].isin(hours)]
        found = json.loads((tmp_path / "run" / "evaluation.json").read_text())
        assert found["all"]["rows"] == len(hours)
        expected = metrics.log_loss((part["soon"] > 0).astype(int), predictor.predict(part))
        assert found["all"]["log_loss"] == pytest.approx(expected, rel=1e-5)
        assert [(own["by"], own["auc"] is None) for own in found["slices"]] == [
            ({"user": 1}, False),
            ({"user": 2}, True),
        ]

    assert_figures_of(range(72, 79))
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[:2]] == [["user", "rows"], ["all", "7"]]
    assert "<svg" in (tmp_path / "run" / "evaluation.html").read_text()
    assert main(["evaluate", job, "--data", str(tmp_path / "visits")]) == 0
    assert_figures_of(range(79))

    assert main(["evaluate", write_job(tmp_path, engine=engine, timing={"delay": "1h"})]) == 1
    assert "trained with other events" in capsys.readouterr().err


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_flags_choose_the_run_its_network_and_the_groups(job, tmp_path, capsys, engine):
    rows = seeded_rows(0)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    fitted = sf.fit([sf.Numeric("output", scale="none"), sf.Label("label", task="binary")], rows)
    save_run(tmp_path / "other", Given(), fitted)
    job.document |= {"engine": engine, "evaluate": {"group": "shop", "k": 7}}
    flags = ["--run", tmp_path / "other", "--data", tmp_path / "rows.csv", "--network", f"{__name__}:given"]
    assert main(["evaluate", job.write(), *map(str, flags), "--group", "user", "--k", "2", "--by", "shop"]) == 0
    found = json.loads((tmp_path / "other" / "evaluation.json").read_text())
    assert found["all"]["ndcg"] == pytest.approx(group_metrics(rows.assign(prediction=rows["output"]), 2)["ndcg"])
    assert [own["by"]["shop"] for own in found["slices"]] == ["a", "b", "c", None]
    assert "(null)" in capsys.readouterr().out


def test_the_training_rows_are_not_evaluated_by_default(job, capsys):
    del job.document["data"]["test"], job.document["data"]["validation"]
    assert main(["evaluate", job.write()]) == 1
    assert "has no test or validation data" in capsys.readouterr().err
