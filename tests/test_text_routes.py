"""After the five lines on a CSV file, its text gives the same predictions on every route."""

import csv

import numpy as np
import pandas as pd
import pytest
from petastorm import make_batch_reader

import sparkfeat as sf
from sparkfeat.petastorm import make_transform_spec
from sparkfeat.spark import FeatureEncoder, FeatureEncoderModel, write_dataset
from sparkfeat.torch import Loader, Predictor
from sparkfeat.workflow import Scorer, train
from tests.helpers import assert_same_batch

pytestmark = pytest.mark.slow

ROWS = 200


def trained_on_csv(folder):
    """Writes `sales.csv`, and the `run` that was trained on it."""
    random = np.random.default_rng(0)
    lines = [" shop ; price ;cost;day;sold"]
    for row in range(ROWS):
        price = f"{random.uniform(5, 5000):,.1f}".translate(str.maketrans(",.", ".,"))
        cost = ["", "n/a", f" {random.uniform(1, 90):.2f} €".replace(".", ",")][min(row % 20, 2)]
        day = f"{random.integers(1, 29):02}/{random.integers(1, 13):02}/2024"
        lines.append(f"{random.choice([' a', 'b ', ''])};{price};{cost};{day};{row % 2}")
    path = folder / "sales.csv"
    path.write_text("\n".join(lines), encoding="utf-8")
    features = sf.infer_features(path, label="sold")
    assert [type(feature) for feature in features] == [sf.Categorical, sf.Numeric, sf.Numeric, sf.Timestamp, sf.Label]
    train(sf.fit(features, path), path, path, output=folder / "run", epochs=1)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trained_on_csv(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def predictor(folder):
    return Predictor.load(folder / "run")


def frames(folder):
    options = [{}, {"dtype": str, "keep_default_na": False}]
    return [pd.read_csv(folder / "sales.csv", sep=";", **own) for own in options]


def test_frames_and_requests(folder, predictor):
    expected = predictor.predict(folder / "sales.csv")
    requests = list(csv.DictReader((folder / "sales.csv").read_text("utf-8").splitlines(), delimiter=";"))
    for data in [*frames(folder), requests]:
        assert predictor.predict(data).tolist() == expected.tolist()
        assert predictor.importance(data).equals(predictor.importance(folder / "sales.csv"))
        [batch] = Loader(data, predictor.fitted, batch_size=ROWS, shuffle=False)
        assert batch["x_num"].tolist() == predictor.fitted.encode(folder / "sales.csv")["x_num"].tolist()
    assert [predictor.predict([row]).item() for row in requests[:5]] == pytest.approx(expected[:5], abs=1e-6)


def test_training_on_a_frame(folder, predictor, tmp_path):
    train(predictor.fitted, *frames(folder), output=tmp_path, epochs=1)
    path = folder / "sales.csv"
    assert Predictor.load(tmp_path).predict(path) == pytest.approx(predictor.predict(path), abs=1e-6)


def test_petastorm(folder, predictor, tmp_path):
    frames(folder)[1].rename(columns=str.strip).to_parquet(tmp_path / "a.parquet")
    spec = make_transform_spec(predictor.fitted)
    with make_batch_reader(tmp_path.as_uri(), transform_spec=spec, reader_pool_type="dummy") as reader:
        [batch] = reader
    assert_same_batch(batch._asdict(), predictor.fitted.encode(folder / "sales.csv"))


def test_spark(spark, folder, predictor, tmp_path):
    path, fitted = folder / "sales.csv", predictor.fitted
    df = spark.read.csv(str(path), sep=";", header=True)
    expected = fitted.encode(path)
    encoded = FeatureEncoderModel.from_fitted(fitted).setOutputCol("out").transform(df).select("out.*").collect()
    assert [row.x_num for row in encoded] == expected["x_num"].tolist()
    assert [row.x_cat for row in encoded] == expected["x_cat"].tolist()
    scored = Scorer(folder / "run").transform(df).collect()
    assert [row.prediction for row in scored] == pytest.approx(predictor.predict(path), abs=1e-6)
    write_dataset(fitted, df, tmp_path / "dataset")
    [batch] = Loader(tmp_path / "dataset", batch_size=ROWS, shuffle=False)
    assert sorted(batch["x_num"].tolist()) == sorted(expected["x_num"].tolist())
    for feature in fitted.features[2:4]:
        with pytest.raises(sf.SparkfeatError, match=f"Column '{feature.name}'"):
            FeatureEncoder([feature]).fit(df)
