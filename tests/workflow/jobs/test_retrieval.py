"""Jobs that train and use a retriever."""

import json

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

from sparkfeat.torch import Retriever
from sparkfeat.workflow.cli import main
from tests.helpers import ROOT, torchrun, write_parquet
from tests.workflow.jobs.test_events import ENGINES, engine, run, times

__all__ = ["engine"]

# Each of six users goes round the items 0 to 9, one an hour. So the next item follows from the last.
SALES = {
    "user": [user for _ in range(60) for user in range(6)],
    "at": times([hour for hour in range(60) for _ in range(6)]),
    "item": [f"i{(user + hour) % 10}" for hour in range(60) for user in range(6)],
}
SALES["kind"] = [f"k{int(item[1:]) % 2}" for item in SALES["item"]]
ITEMS = {"item": [f"i{number}" for number in range(11)], "kind": [f"k{number % 2}" for number in range(11)]}
LAST = {"kind": "recent", "table": "sales", "by": "user", "columns": ["item"], "max_length": 2, "name": "last"}
ITEM = {"kind": "categorical", "column": "item", "vocabulary": "items"}


def write_job(folder, **changes):
    if not (folder / "sales").exists():
        write_parquet(folder / "sales" / "a.parquet", SALES)
        write_parquet(folder / "new" / "a.parquet", {"user": [0, 3], "at": times([60, 60])})
        pd.DataFrame(ITEMS).to_csv(folder / "items.csv", index=False)
    retrieval = {"query": ["last_item"], "item": ["item", "kind"], "catalogue": str(folder / "items.csv")}
    document = {
        "data": {"train": str(folder / "sales"), "new": str(folder / "new")},
        "events": {"time": "at", "tables": {"sales": {"path": str(folder / "sales"), "time": "at"}}, "entries": [LAST]},
        "split": {"column": "at", "validation_from": "2024-07-02T16:00", "test_from": "2024-07-03T02:00"},
        "features": [
            {"kind": "sequence", "element": ITEM | {"column": "last_item"}, "max_length": 2},
            ITEM,
            {"kind": "categorical", "column": "kind"},
        ],
        "retrieval": retrieval | {"k": 10, "exclude": "last_item"},
        "train": {"epochs": 8, "batch_size": 16, "dim": 16, "learning_rate": 0.03, "dropout": 0.0},
        "output": str(folder / "run"),
        "engine": "local",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(document | changes))
    return str(folder / "job.yaml")


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_a_job_recommends_from_the_catalogue_with_the_events_joined(tmp_path, capsys, engine):
    job = write_job(tmp_path, engine=engine)
    run(job, "fit", "prepare", "train", "predict")
    assert sorted(Retriever.load(tmp_path / "run").items) == sorted(ITEMS["item"])
    found = pq.read_table(tmp_path / "run" / "predictions").sort_by("user")["recommendations"].to_pylist()
    assert [items[0] for items in found] == ["i0", "i3"]
    assert [set(ITEMS["item"]) - set(items) for items in found] == [{"i8", "i9"}, {"i1", "i2"}]

    pd.DataFrame(ITEMS)[:-1].to_csv(tmp_path / "items.csv", index=False)
    assert main(["train", job]) == 1
    assert "catalogue is out of date" in capsys.readouterr().err


@pytest.mark.slow
def test_a_retriever_resumes_on_two_ranks(tmp_path):
    run(write_job(tmp_path, train={"epochs": 1}), "fit", "train")
    [first] = json.loads((tmp_path / "run" / "metrics.json").read_text())["history"]
    torchrun(ROOT / "jobs" / "train.py", write_job(tmp_path, train={"epochs": "${n}"}), "--set", "n=2")
    history = json.loads((tmp_path / "run" / "metrics.json").read_text())["history"]
    assert (len(history), history[0]) == (2, first)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"retrieval": {"query": ["last"], "item": ["item"]}}, "retrieval.query: There is no feature 'last'"),
        ({"train": {"hidden": [8]}}, "train.hidden is an option for predicting a label"),
        ({"train": {"network": "a:b"}}, "train.network cannot be used with retrieval"),
        ({"retrieval": None, "train": {"negatives": 8}}, "train.negatives is an option for training a retriever"),
    ],
)
def test_keys_of_the_other_task_are_refused_before_any_work(tmp_path, capsys, changes, message):
    assert main(["fit", write_job(tmp_path, **changes)]) == 1
    assert message in capsys.readouterr().err
