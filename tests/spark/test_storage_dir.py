"""Vocabularies that the executors write."""

import pickle
import shutil

import numpy as np
import pytest
import yaml
from pyspark.ml import Pipeline, PipelineModel

import sparkfeat as sf
from sparkfeat.fitting import external_sort
from sparkfeat.spark import FeatureEncoder, FeatureEncoderModel, write_dataset
from sparkfeat.torch import Loader, Predictor, TabularMLP, save_run
from sparkfeat.workflow import Scorer
from sparkfeat.workflow.cli import main
from tests.helpers import assert_same_batch, in_order_of, joined, write_parquet

FEATURES = [
    sf.Categorical("user"),
    sf.Categorical("item", vocabulary="items", min_count=2, oov_buckets=3),
    sf.Sequence(sf.Categorical("seen", vocabulary="items", min_count=2, oov_buckets=3), max_length=2),
    sf.Label("clicked", task="binary"),
]


def events(spark, start, stop):
    columns = ["id", "hex(xxhash64(id % 2500)) AS user", "id * id % 1009 AS item", "array(id, 7) AS seen"]
    return spark.range(start, stop, numPartitions=2).selectExpr(*columns, "id % 2 AS clicked")


def as_columns(df):
    rows = df.orderBy("id").collect()
    return {name: [row[name] for row in rows] for name in df.columns}


def check_the_life_of_a_model(spark, folder, monkeypatch):
    monkeypatch.setattr(external_sort, "RANGE_BYTES", 10_000)
    first, later = events(spark, 0, 2000), events(spark, 1000, 4000)
    rows = as_columns(later)
    model = FeatureEncoder(FEATURES, storageDir=folder / "storage").fit(first)
    held = sf.fit(FEATURES, as_columns(first))
    assert (model.fitted.fingerprint, len(model.fitted._mapped_files)) == (held.fingerprint, 2)
    model, held = model.update(later), sf.update(held, rows)
    assert model.fitted.fingerprint == held.fingerprint
    assert model.fitted.counts("items").tolist() == held.counts("items").tolist()

    write_dataset(model, later, folder / "dataset", keep=["id"])
    save_run(folder / "run", TabularMLP(held), model.fitted)
    model.save(str(folder / "a model"))
    shutil.rmtree(folder / "storage")
    with pytest.raises(sf.SparkfeatError, match="Cannot read the vocabulary .*storage/vocabulary-"):
        model.transform(later)

    expected = held.encode(rows)
    loader = Loader(folder / "dataset", keep=["id"])
    assert_same_batch(in_order_of(joined(loader), "id"), expected)
    stored = loader.fitted
    assert_same_batch(stored.encode(rows), expected)
    write_dataset(stored, later, folder / "dataset", overwrite=True)  # It deletes the files that `stored` came from.
    assert_same_batch(pickle.loads(pickle.dumps(stored)).encode(rows), expected)
    FeatureEncoderModel.load(str(folder / "a model")).write().overwrite().save(str(folder / "a model"))
    encoded = FeatureEncoderModel.load(str(folder / "a model")).transform(later).select("id", "encoded.x_cat")
    assert as_columns(encoded)["x_cat"] == expected["x_cat"].tolist()
    scored = as_columns(Scorer(folder / "run").transform(later))["prediction"]
    np.testing.assert_allclose(scored, Predictor.load(folder / "run").predict(rows), atol=1e-6)


@pytest.mark.slow
def test_the_life_of_a_model(spark, tmp_path, monkeypatch):
    check_the_life_of_a_model(spark, tmp_path, monkeypatch)


@pytest.mark.slow
def test_a_pipeline_keeps_the_folder_and_saves_over_itself(spark, folder):
    df = spark.sql("SELECT 'a' AS c")
    Pipeline(stages=[FeatureEncoder([sf.Categorical("c")], storageDir="storage")]).save("unfitted")
    Pipeline.load("unfitted").fit(df).save("fitted")
    shutil.rmtree(folder / "storage")
    PipelineModel.load("fitted").write().overwrite().save("fitted")
    [model] = PipelineModel.load("fitted").stages
    assert (model.getStorageDir(), model.transform(df).first().encoded.x_cat) == (str(folder / "storage"), [3])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["spark", "local"])
def test_the_jobs_take_a_storage_dir(spark, tmp_path, engine):
    write_parquet(tmp_path / "raw" / "part.parquet", {"c": list("abb")})
    job = {"data": {"train": str(tmp_path / "raw")}, "features": [{"kind": "categorical", "column": "c"}]}
    job |= {"output": str(tmp_path / "run"), "storage_dir": str(tmp_path / "storage"), "engine": engine}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert main(["fit", str(tmp_path / "job.yaml")]) == 0
    assert len(list((tmp_path / "storage").iterdir())) == 1
    shutil.rmtree(tmp_path / "storage")
    assert main(["prepare", str(tmp_path / "job.yaml")]) == 0
    assert joined(Loader(tmp_path / "run" / "prepared" / "train"))["x_cat"].tolist() == [[4], [3], [3]]


@pytest.mark.slow
def test_a_bad_value_is_one_message_and_leaves_nothing(spark, tmp_path):
    with pytest.raises(sf.SparkfeatError, match="holds 0.5, which is not a whole number"):
        FeatureEncoder([sf.Categorical("c")], storageDir=tmp_path).fit(spark.sql("SELECT 0.5D AS c"))
    assert list(tmp_path.iterdir()) == []
