"""The jobs on the local engine."""

import json
import re

import pandas as pd
import pytest

import sparkfeat as sf
from sparkfeat.torch import Predictor
from sparkfeat.workflow.cli import main
from tests.helpers import run_python


@pytest.mark.slow
def test_a_newcomer_with_no_spark_trains_on_a_csv_file(job, tmp_path):
    pd.DataFrame(job.data).to_csv(file := tmp_path / "rows.csv", index=False)
    code = """
        import os
        from sparkfeat.workflow.cli import main
        os.chdir(sys.argv[1])
        assert main(["init", "rows.csv", "--label", "l", "--engine", "local", "--output", "job.yaml"]) == 0
        for step in ("fit", "train", "predict", "report"):
            assert main([step, "job.yaml"]) == 0, step
    """
    run_python(code, tmp_path, without=["pyspark", "petastorm"])
    (folder,) = tmp_path.glob("**/predictions")
    scored = pd.read_parquet(folder)
    expected = Predictor.load(folder.parent).predict(pd.read_csv(file))
    assert scored["prediction"].tolist() == pytest.approx(expected, abs=1e-6)
    assert json.loads((folder.parent / "report.json").read_text())["drifted"] == []


def test_both_engines_fit_prepare_and_predict_alike(spark, make_job):
    job = make_job(task="multiclass")
    config = job.write(epochs=1)
    results = []
    for engine in ("local", "spark"):
        for step in ("fit", "prepare", "train", "predict"):
            restart = ["--restart"] if step == "train" else []
            assert main([step, config, "--engine", engine, *restart]) == 0
        fingerprint = sf.FittedFeatures.load(job.output / "features").fingerprint
        scored = pd.read_parquet(job.output / "predictions").sort_values("n")
        results.append(
            (fingerprint, list(scored.columns), scored.drop(columns="probability")[["c", "n", "l"]].values.tolist())
        )
        assert scored["prediction"].tolist() == Predictor.load(job.output).predict(scored).tolist()
    assert results[0] == results[1]


def test_a_query_is_refused_with_the_way_out(job, capsys):
    job.document |= {"engine": "local", "input": {"sql": "SELECT * FROM input"}}
    assert main(["fit", job.write()]) == 1
    assert re.search("sql step .* needs Spark", capsys.readouterr().err)
