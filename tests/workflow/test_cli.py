import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sparkfeat as sf
from sparkfeat.workflow.cli import main
from tests.helpers import ROOT, fit, write_parquet
from tests.tfrecord.records import example, write_records


def run(*command, **environment):
    """Outside this process's Spark session."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=clean | environment, check=False)


def test_fit_prepare_and_train_in_turn(spark, job, capsys):
    assert [main([step, job.write()]) for step in ("fit", "prepare", "train")] == [0, 0, 0]
    assert json.loads((job.output / "metrics.json").read_text())["test_auc"] > 0.9

    write_parquet(Path(job.document["data"]["train"], "new.parquet"), job.data)
    assert main(["train", job.write()]) == 1
    assert "out of date" in capsys.readouterr().err


def test_spark_submit_runs_the_same_step(job):
    submit = Path(sys.executable).with_name("spark-submit")
    path = f"{submit.parent}{os.pathsep}{os.environ['PATH']}"
    logging = f"-Dlog4j2.configurationFile={ROOT}/conf/log4j2.properties"
    options = ["--master", "local[1]", "--conf", "spark.ui.enabled=false", "--driver-java-options", logging]
    done = run(submit, *options, ROOT / "jobs" / "fit.py", job.write(), PATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sf.FittedFeatures.load(job.output / "features").cardinalities == {"c": 9}


def test_a_file_that_spark_cannot_read_gives_one_message(job):
    Path(job.document["data"]["train"], "broken.parquet").write_text("This is no Parquet.")
    done = run(sys.executable, "-m", "sparkfeat", "fit", job.write())
    assert done.returncode == 1
    assert "broken.parquet" in done.stderr.splitlines()[-1]
    assert len(done.stderr.splitlines()) <= 3


def test_missing_java_gives_one_message(job, tmp_path):
    done = run(sys.executable, "-m", "sparkfeat", "fit", job.write(), JAVA_HOME=str(tmp_path))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: Spark needs Java")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["fit", "prepare", "train", "inspect"])
def test_a_missing_path_is_named(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "gone")]) == 1
    assert "gone" in capsys.readouterr().err


def test_inspect_prints_statistics_null_shares_and_common_values(tmp_path, capsys):
    data = {"c": ["a", "a", "b\x1b", None], "n": [1, 2, 3, None]}
    fit([sf.Categorical("c"), sf.Numeric("n")], data).save(tmp_path / "features")
    assert main(["inspect", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "c: categorical, string, 25.0% null" in text
    assert r"commonest: 'a' 66.7%, 'b\x1b' 33.3%" in text
    assert "mean 2, deviation 1, min 1, median 2, max 3" in text


def test_the_demo_learns_to_predict_delays(spark, tmp_path):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["flights"], metrics["cancelled_flights"]) == (336_776, 8_255)
    assert sum(metrics[f"{split}_rows"] for split in ("train", "validation", "test")) == 336_776 - 8_255
    assert metrics["test_auc"] >= 0.73
    assert {"features", "checkpoint", "model", "curve.png"} <= {path.name for path in tmp_path.iterdir()}
    for split in ("train", "validation", "test"):
        days = spark.read.parquet(str(tmp_path / "data" / split)).select("day").distinct().collect()
        assert {row.day % 5 == 0 for row in days} == {split == "test"}


def test_the_jobs_take_tfrecord(spark, job, tmp_path, capsys):
    rows = zip(*job.data.values(), strict=True)
    write_records(
        tmp_path / "train-0", [example({"c": [c.encode()], "n": [float(n)], "l": [int(y)]}) for c, n, y in rows]
    )
    job.document["data"] = dict.fromkeys(["train", "test"], pattern := str(tmp_path / "train-*"))
    assert main(["init", pattern, "--label", "l"]) == 0
    assert "{kind: categorical, column: c}" in capsys.readouterr().out
    scores = []
    for steps in (["fit"], ["prepare"]):
        assert main([*steps, job.write()]) == main(["train", job.write(), "--restart"]) == 0
        scores.append(json.loads((job.output / "metrics.json").read_text()))
    assert [(one["test_rows"], one["test_auc"] > 0.9) for one in scores] == [(203, True)] * 2
    assert main(["train", job.write(loader="petastorm"), "--restart"]) == 1
    assert "Petastorm reads only Parquet" in capsys.readouterr().err
