import datetime
import os
from dataclasses import dataclass
from decimal import Decimal

import pytest
import torch
from pyspark.ml import PipelineModel
from pyspark.ml.linalg import Vectors

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, save_run
from sparkfeat.workflow import Scorer
from tests.helpers import fit

DATA = {"c": ["a", "b", "b"], "n": [1.0, 2.0, 4.0]}


def save(folder, task="binary", labels=(0, 1, 1), build=TabularMLP):
    fitted = fit([sf.Categorical("c"), sf.Numeric("n"), sf.Label("l", task=task)], {**DATA, "l": list(labels)})
    save_run(folder, build(fitted), fitted)


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(
        [(2**53 + 1, "a", 1.0, None), (None, None, None, 7)], "`i.d` long, c string, n double, l int"
    )


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("binary", [0, 1, 1]),
        ("regression", [1.5, 2, 9]),
        ("multiclass", ["=1+1", "<script>", ""]),
        ("multiclass", [datetime.date(2024, 1, day) for day in (1, 2, 3)]),
        ("multiclass", [Decimal("1.50"), Decimal(2), Decimal(3)]),
    ],
)
@pytest.mark.slow
def test_every_row_and_column_is_kept_beside_the_predictor_s_result(df, task, labels, tmp_path):
    save(tmp_path, task, labels)
    predictor, rows = Predictor.load(tmp_path), [row.asDict() for row in df.collect()]
    scored = Scorer(tmp_path, probabilityCol=None if task == "regression" else "p").transform(df).collect()
    assert [row[:4] for row in scored] == [tuple(row.values()) for row in rows]
    expected = predictor.predict(rows).tolist()
    assert [row.prediction for row in scored] == (expected if task == "multiclass" else pytest.approx(expected))
    if task != "regression":
        assert [row.p for row in scored] == [pytest.approx(one) for one in predictor.probabilities(rows).tolist()]


def test_your_own_network_loads_once_in_each_worker(spark, tmp_path):
    def build(fitted):
        with (tmp_path / "loads").open("a") as log:
            print(os.getpid(), file=log)
        embed = FeatureEmbedding(fitted)
        return torch.nn.Sequential(embed, torch.nn.Linear(embed.output_dim, 1))

    save(tmp_path, build=build)
    df = spark.createDataFrame([("a", 1.0, Vectors.dense(n)) for n in range(12)], ["c", "n", "v"]).repartition(12)
    rows = Scorer(tmp_path, network=build).transform(df).collect()
    assert sorted(row.v[0] for row in rows) == list(range(12))
    loads = [pid for pid in (tmp_path / "loads").read_text().split() if pid != str(os.getpid())]
    assert 0 < len(loads) == len(set(loads)) < 12


def test_a_kind_that_only_the_driver_knows_reaches_the_workers(spark, tmp_path):
    @dataclass(frozen=True)
    class Tag(sf.Categorical):
        kind = "tag"

    data = {"tags": [["a"], ["b", "a"]], "l": [0, 1]}
    fitted = fit([sf.Sequence(Tag("tags")), sf.Label("l", task="binary")], data)
    save_run(tmp_path, TabularMLP(fitted), fitted)
    scored = Scorer(tmp_path).transform(spark.createDataFrame(zip(data["tags"]), "tags array<string>")).collect()
    assert [row.prediction for row in scored] == pytest.approx(Predictor.load(tmp_path).predict(data))


def test_a_saved_pipeline_scores(df, tmp_path):
    save(tmp_path / "run")
    pipeline = PipelineModel([Scorer(tmp_path / "run", outputCol="chance")])
    pipeline.save(str(tmp_path / "pipeline"))
    assert PipelineModel.load(str(tmp_path / "pipeline")).transform(df).collect() == pipeline.transform(df).collect()


@pytest.mark.slow
def test_a_model_that_is_replaced_before_the_job_runs_is_refused(df, tmp_path):
    save(tmp_path)
    scored = Scorer(tmp_path).transform(df)
    save(tmp_path)
    with pytest.raises(Exception, match="has changed since transform"):
        scored.collect()


def test_mistakes_are_refused_before_any_job(df, tmp_path):
    save(tmp_path, "regression")
    for scorer, data, message in [
        (Scorer(tmp_path), df.drop("n"), "Column 'n' is not in"),
        (Scorer(tmp_path), df.selectExpr("c", "c AS n"), "'n' must hold numbers"),
        (Scorer(tmp_path, outputCol="L"), df, "'L' is there already"),
        (Scorer(tmp_path, probabilityCol="p"), df, "no classes"),
        (Scorer(tmp_path / "gone"), df, "gone/model/model.json"),
        (Scorer(), df, "needs runFolder"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            scorer.transform(data)
