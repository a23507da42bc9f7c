"""The whole life of a model, on the real flights."""

import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from sparkfeat.spark import FeatureEncoder
from sparkfeat.torch import Loader, Predictor, TabularMLP, save_run
from sparkfeat.workflow import Scorer
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from tests.helpers import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(spark, tmp_path_factory):
    output = tmp_path_factory.mktemp("flights")
    assert main(["demo", "--output", str(output)]) == 0
    return output


@pytest.fixture(scope="module")
def flights(spark, demo):
    return spark.read.parquet(str(demo / "data" / "train"))


@pytest.fixture(scope="module")
def encoder(demo):
    return FeatureEncoder(load_config(demo / "flights.yaml").features)


def train(network, batches):
    optimiser = torch.optim.Adam(network.train().parameters(), 0.01)
    for batch in batches:
        optimiser.zero_grad()
        network.loss(network(batch), torch.as_tensor(batch["y"])).backward()
        optimiser.step()
    return network.eval()


def test_the_demo_learns_to_predict_delays(spark, demo):
    metrics = json.loads((demo / "metrics.json").read_text())
    assert (metrics["flights"], metrics["cancelled_flights"]) == (336_776, 8_255)
    assert sum(metrics[f"{split}_rows"] for split in ("train", "validation", "test")) == 336_776 - 8_255
    assert metrics["test_auc"] >= 0.73
    assert {"features", "checkpoint", "model", "curves.html"} <= {path.name for path in demo.iterdir()}
    for split in ("train", "validation", "test"):
        days = spark.read.parquet(str(demo / "data" / split)).select("day").distinct().collect()
        assert {row.day % 5 == 0 for row in days} == {split == "test"}


def test_the_second_half_of_the_year_extends_a_model_of_the_first(spark, flights, encoder, tmp_path):
    for name, condition in {"first": "month <= 6", "second": "month > 6"}.items():
        flights.where(condition).write.parquet(str(tmp_path / name))
    model = encoder.fit(spark.read.parquet(str(tmp_path / "first")))
    before, after = model.fitted, model.update(spark.read.parquet(str(tmp_path / "second"))).fitted
    torch.manual_seed(0)
    network = TabularMLP(before, hidden=[32], id_dropout=0.1)
    train(network, Loader(tmp_path / "first", before, shuffle=True))
    grown = network.grow(after)

    rows, known = pq.read_table(tmp_path / "second"), before.cardinalities["tailnum"]
    rows = rows.set_column(1, "time_hour", rows["time_hour"].cast(pa.timestamp("ns", "UTC")))
    old, new = before.encode(rows), after.encode(rows)
    assert after.cardinalities["tailnum"] > known + 200
    assert torch.equal(grown(new), network(old))

    newcomers = {key: values[new["x_cat"][:, 0] >= known] for key, values in new.items()}
    assert len(grown.embedding.table("tailnum")[known:].unique(dim=0)) == 1
    first_loss = grown.loss(grown(newcomers), torch.as_tensor(newcomers["y"]))
    grown.requires_grad_(False).embedding.tables.requires_grad_(True)
    train(grown, Loader(tmp_path / "second", after, shuffle=True))
    assert len(grown.embedding.table("tailnum")[known:].unique(dim=0)) == after.cardinalities["tailnum"] - known
    as_unknown = {**newcomers, "x_cat": old["x_cat"][new["x_cat"][:, 0] >= known]}
    losses = [grown.loss(grown(batch), torch.as_tensor(batch["y"])) for batch in (newcomers, as_unknown)]
    assert losses[0] < min(losses[1], first_loss)


def test_one_raw_row_has_one_prediction_everywhere(spark, flights, encoder, demo, tmp_path):
    fitted = Predictor.load(demo).fitted
    network = train(TabularMLP(fitted), Loader(demo / "prepared" / "validation"))
    save_run(tmp_path, network, fitted)
    one = flights.where("tailnum = 'N14228' AND month = 1 AND day = 1")
    (row,) = map(json.loads, one.toJSON().collect())
    row = dict.fromkeys(one.columns) | row
    batch = fitted.encode([{name: value for name, value in row.items() if name != "delayed"}])

    code = """
        import json
        from sparkfeat.torch import Predictor
        print(Predictor.load(sys.argv[1]).predict([json.loads(sys.argv[2])])[0])
    """
    served = float(run_python(code, tmp_path, json.dumps(row), without=["pyspark", "py4j"]))
    Predictor.load(tmp_path).export_onnx(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, batch)[0]
    scored = Scorer(tmp_path).transform(one).first().prediction
    np.testing.assert_allclose([served, exported, scored], network(batch).sigmoid().item(), rtol=0, atol=1e-6)


def test_the_weather_drifts_from_winter_to_summer(flights, encoder):
    report = encoder.fit(flights.where("month IN (12, 1, 2)")).compare(flights.where("month IN (6, 7, 8)"))
    assert {"temp", "dewp", "pressure"} <= set(report.drifted)
    assert not {"carrier", "origin", "dest", "distance", "departure_minute"} & set(report.drifted)


def test_nothing_drifts_between_random_halves(flights, encoder):
    first, second = flights.randomSplit([1.0, 1.0], seed=0)
    assert encoder.fit(first).compare(second.drop("delayed")).drifted == []
