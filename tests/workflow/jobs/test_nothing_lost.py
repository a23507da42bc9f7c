"""The jobs train on the rows that are there now, and remove no file but their own."""

import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.steps import _replace_predictions
from tests.helpers import GOLDEN, write_parquet


def write_predictions(df, folder):
    return _replace_predictions(folder, lambda draft: df.write.parquet(str(draft)) or df.count())


@pytest.mark.parametrize(("first", "message"), [("prepare", "out of date"), ("train", "Cannot resume.*content")])
def test_earlier_work_is_reused_only_for_the_same_content(spark, job, capsys, first, message):
    def rewrite(labels):
        write_parquet(file, {**job.data, "l": labels}, compression="none", use_dictionary=False)
        os.utime(file, (0, 1e9))
        return file.stat().st_size, pq.read_metadata(file).to_dict()

    file = Path(job.document["data"]["train"], "a.parquet")
    before = rewrite(job.data["l"])
    assert main([first, job.fitted().write(epochs=1)]) == 0
    assert rewrite(1 - job.data["l"]) == before
    assert main(["train", job.write()]) == 1
    assert re.search(message, capsys.readouterr().err)
    rewrite(job.data["l"])
    assert main(["train", job.write()]) == 0


def test_an_output_inside_the_input_is_refused(job):
    job.document["output"] = str(Path(job.document["data"]["train"], "run"))
    with pytest.raises(sf.SparkfeatError, match=r"output .* is inside data"):
        load_config(job.write())


@pytest.mark.parametrize("earlier", ["none", "stored"])
def test_predictions_replace_only_predictions(spark, earlier, tmp_path):
    folder = tmp_path / "predictions"
    if earlier == "stored":
        shutil.copytree(GOLDEN / "v3" / "predictions", folder)
    notes = write_parquet(folder / "_mine" / "a.parquet", {"n": [1]}).parent.with_name("_notes.txt")
    notes.write_text("mine")
    for count in (3, 2):
        assert write_predictions(spark.range(count).toDF("prediction"), folder) == count
    assert pq.read_table(folder).to_pydict() == {"prediction": [0, 1]}
    assert (notes.read_text(), len(pq.read_table(folder / "_mine"))) == ("mine", 1)


def test_another_table_in_the_place_of_predictions_is_refused(spark, tmp_path):
    spark.range(5).write.parquet(str(folder := tmp_path / "predictions"))
    with pytest.raises(sf.SparkfeatError, match="which _predictions.json does not list"):
        write_predictions(spark.range(2).toDF("prediction"), folder)
    assert len(pq.read_table(folder)) == 5
