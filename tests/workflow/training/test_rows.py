"""Which rows a run trains on, and in which order."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.sources.open import open_source
from sparkfeat.torch import Loader, Predictor
from sparkfeat.workflow import train
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.jobs.backend import encode_table
from sparkfeat.workflow.training import loop
from sparkfeat.workflow.training.splits import Split, copy_rows
from tests.helpers import joined

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

FEATURES = [sf.Numeric("n", scale="none"), sf.Label("l", task="binary")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory


@settings(max_examples=10, deadline=None, derandomize=True)
@given(rows=st.integers(2, 300), group_rows=st.integers(1, 100), percent=st.integers(1, 99))
def test_each_row_is_trained_on_or_held_out_and_stays_whole(folders, rows, group_rows, percent):
    folder = folders.mktemp("rows")
    table = pa.table({"n": range(rows), "s": [[n] * (1 + n % 2) for n in range(rows)], "l": np.arange(rows) % 2})
    pq.write_table(table, folder / "a.parquet", row_group_size=group_rows)
    fitted = sf.fit([*FEATURES, sf.Sequence(sf.Numeric("s", scale="none"), max_length=2)], table)
    paths = copy_rows(Split.of(folder / "a.parquet", fitted), percent / 100, folder / "copy")
    batches = [joined(Loader(paths[name])) for name in ("train", "validation")]
    assert sorted(n for batch in batches for n in batch["x_num"][:, 0].tolist()) == list(range(rows))
    assert len(batches[1]["y"]) == min(-(-rows * percent // 100), rows - 1)
    for batch in batches:
        assert batch["s"][:, 0].tolist() == batch["x_num"][:, 0].tolist()
        assert batch["y"].tolist() == (batch["x_num"][:, 0] % 2).tolist()


@pytest.mark.parametrize("loader", ["sparkfeat", "petastorm"])
def test_a_job_with_no_validation_data_holds_rows_out_and_resumes(make_job, loader):
    job = make_job(rows=200).fitted()
    del job.document["data"]["validation"]
    assert [main(["train", job.write(epochs=epochs, loader=loader)]) for epochs in (1, 2)] == [0, 0]
    history = json.loads((job.output / "metrics.json").read_text())["history"]
    assert [(entry["train_rows"], entry["validation_rows"]) for entry in history] == [(160, 40)] * 2
    assert main(["train", job.write(holdout=0), "--restart"]) == 0
    assert json.loads((job.output / "metrics.json").read_text())["train_rows"] == 200


def test_a_job_with_no_options_trains_what_train_does(make_job):
    job = make_job(rows=100).fitted()
    raw = job.document["data"]["train"]
    job.document |= {"data": {"train": raw}, "train": {}}
    assert main(["train", job.write(epochs=3)]) == 0
    by_job = Predictor.load(job.output)
    by_train = train(by_job.fitted, raw, None, output="run", holdout=0.2, epochs=3, progress=False)
    np.testing.assert_array_equal(by_job.predict(job.data), by_train.predict(job.data))


@pytest.mark.parametrize(
    ("is_sorted", "group_rows", "is_copied"), [(True, 60_000, True), (True, 4_000, True), (False, 4_000, False)]
)
@pytest.mark.filterwarnings("error::sparkfeat.SparkfeatWarning")
def test_every_batch_of_a_large_file_has_the_labels_of_the_whole(
    is_sorted, group_rows, is_copied, monkeypatch, tmp_path
):
    numbers = np.arange(60_000) if is_sorted else np.random.default_rng(0).permutation(60_000)
    table = pa.table({"n": numbers / 60_000, "l": numbers >= 45_000})
    pq.write_table(table, "large.parquet", row_group_size=group_rows)
    shares, step = [], loop.Run._step
    monkeypatch.setattr(loop.Run, "_step", lambda run, batch: [shares.append(batch["y"].mean()), step(run, batch)])
    options = {"epochs": 1, "batch_size": 2_000, "memory_mb": 1, "members": 1, "hidden": [], "progress": False}
    train(sf.fit(FEATURES, table), "large.parquet", None, output="run", **options)
    assert shares == pytest.approx([0.25] * 30, abs=0.04)
    assert (tmp_path / "run" / "shuffled").exists() == is_copied


@pytest.mark.parametrize("query", [pyarrow.dataset.dataset, pl.scan_parquet])
def test_the_rows_of_a_query_are_prepared_in_their_order_so_that_a_run_can_resume(tmp_path, query):
    rows = 100_000
    table = pa.table({"n": range(rows), "l": np.arange(rows) % 2})
    pq.write_table(table, "a.parquet", row_group_size=500)
    fitted = sf.fit(FEATURES, table)
    for name in ("first", "second"):
        encode_table(open_source(query("a.parquet"), fitted, ["n", "l"], {}), fitted, tmp_path / name, False, None)
    loader = Loader(tmp_path / "first")
    assert joined(loader)["x_num"][:, 0].tolist() == list(range(rows))
    Loader(tmp_path / "second").load_state_dict(loader.state_dict())


def test_a_fit_with_another_date_order_gets_neither_the_checkpoint_nor_the_copied_rows():
    rows = {"day": ["01/02/2024"] * 20, "l": [0, 1] * 10}
    features = [sf.Timestamp("day", parts=["month"]), sf.Label("l", task="binary")]
    wrong, right = (sf.fit(features, rows, day_first=day_first) for day_first in (False, True))
    options = {"output": "run", "holdout": 0.2, "epochs": 1, "members": 1, "hidden": [2], "progress": False}
    train(wrong, rows, None, **options)
    with pytest.raises(sf.SparkfeatError, match="other reading options"):
        train(right, rows, None, **options)
    train(right, rows, None, restart=True, **options)
    assert set(right.decode("day_month", joined(Loader("run/shuffled/train"))["x_cat"][:, 0])) == {2}


def test_a_reading_option_is_refused_where_every_split_is_encoded(tmp_path):
    rows = {"n": [1, -999], "l": [0, 1]}
    fitted = sf.fit(FEATURES, rows)
    encode_table(open_source(rows, fitted, ["n", "l"], {}), fitted, tmp_path / "encoded", False, None)
    with pytest.raises(sf.SparkfeatError, match="'null_values' is for raw tables"):
        train(fitted, tmp_path / "encoded", None, output="run", epochs=1, null_values=["-999"])
