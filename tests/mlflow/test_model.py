"""An MLflow model gives the predictor's numbers, by each of MLflow's routes."""

import datetime
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import requests
import torch
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.columns.arrays import read_columns
from sparkfeat.features.base import KINDS
from sparkfeat.mlflow import save_model
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, TabularMLP, save_run
from tests import baskets
from tests.cases import CASES, DATA
from tests.deployed.processes import run
from tests.helpers import GOLDEN, free_port
from tests.test_text_routes import frames, trained_on_csv

BIG = 2**60
NOON = datetime.datetime(2024, 7, 1, 12, tzinfo=datetime.UTC)
TRAIN = {"user": [BIG, BIG + 1, 7], "shop": ["a", "b", None], "price": [1.0, 2.0, 4.0], "at": [NOON] * 3}
TRAIN |= {"seen": [[1, 2], [], [2]], "sold": [0, 1, 1], "size": ["S", "M", "L"]}
INPUTS = [sf.Categorical("user"), sf.Categorical("shop"), sf.Numeric("price"), sf.Timestamp("at", parts="time_of_day")]
INPUTS += [sf.Sequence(sf.Categorical("seen"), max_length=2)]
SOLD, SIZE = sf.Label("sold", task="binary"), sf.Label("size", task="multiclass")
ROWS = {"user": [BIG + 1, None, BIG], "shop": [None, "new", "a"], "price": [None, 9.0, 1.0], "at": [NOON, None, NOON]}
ROWS |= {"seen": [[2, None, 5], None, []]}
SCHEMA = "user long, shop string, price double, at timestamp, seen array<long>"
OWN_CODE = """
from dataclasses import dataclass
from torch import nn
import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding

@dataclass(frozen=True)
class Halved(sf.Numeric):
    kind = "halved"

    def encode(self, fit, *values):
        return [super().encode(fit, *values)[0] / 2]

def build(fitted):
    embed = FeatureEmbedding(fitted)
    return nn.Sequential(embed, nn.Linear(embed.output_dim, 1))
"""


def saved(features, build=TabularMLP, data=TRAIN, **options):
    """The predictor of a model that is saved in the folder `model`."""
    fitted = sf.fit(features, data)
    torch.manual_seed(0)
    save_run("run", build(fitted), fitted)
    save_model("run", "model", **options)
    return Predictor.load("run", options.get("network"))


def frame(rows):
    return pd.DataFrame(rows | {"user": pd.array(rows["user"], "Int64")})


def ask_server(model, **body):
    """Through the scoring server's own handler of requests."""
    answer = scoring_server.invocations(json.dumps(body), "application/json", model, model.metadata.get_input_schema())
    return json.loads(answer.response)["predictions"]


def test_an_ensemble_is_served_without_its_class():
    predictor = saved([*INPUTS, SOLD], TabularEnsemble)
    served = mlflow.pyfunc.load_model("model").predict(frame(ROWS))
    np.testing.assert_allclose(served, predictor.predict(ROWS))


def test_learnt_pooling_of_lists_in_step(spark):
    def build(fitted):
        return baskets.random_network(fitted, **baskets.POOLINGS["both"])

    expected = saved(baskets.features(), build, baskets.baskets(20)).predict(baskets.REQUESTS)
    model = mlflow.pyfunc.load_model("model")
    np.testing.assert_allclose(model.predict(pd.DataFrame(baskets.REQUESTS)), expected, atol=1e-6)
    np.testing.assert_allclose(ask_server(model, dataframe_records=baskets.REQUESTS), expected, atol=1e-6)
    np.testing.assert_allclose(ask_server(model, dataframe_records=baskets.REQUESTS[1:2]), expected[1:2], atol=1e-6)
    df = spark.createDataFrame(baskets.REQUESTS, baskets.SCHEMA)
    scored = df.select(mlflow.pyfunc.spark_udf(spark, "model")(F.struct(*df.columns))).collect()
    np.testing.assert_allclose([row[0] for row in scored], expected, atol=1e-6)
    with pytest.raises(MlflowException, match=baskets.REFUSAL):
        ask_server(model, dataframe_records=baskets.UNEQUAL)


def test_ids_come_as_integers_floats_or_text():
    predictor = saved([*INPUTS, SOLD])
    model, expected = mlflow.pyfunc.load_model("model"), predictor.predict(ROWS)
    assert len(set(expected)) == 3
    as_text = pd.DataFrame(ROWS | {"user": [user and str(user) for user in ROWS["user"]]})
    for data in (frame(ROWS), as_text, as_text.to_dict("records")):
        np.testing.assert_array_equal(model.predict(data), expected)
    for users in ([BIG, 7, 8], [7, None, 8]):
        rows = ROWS | {"user": users}
        np.testing.assert_array_equal(model.predict(pd.DataFrame(rows)), predictor.predict(rows))
    with pytest.raises(MlflowException, match="'at' was fitted on times with a zone, but has text with none"):
        ask_server(model, dataframe_split={"columns": list(ROWS), "data": [[7, "a", 1.0, "2024-07-01T12:00:00", []]]})

    with pytest.raises(MlflowException, match="'user' holds .* as float64.*Store the ids as text"):
        model.predict(pd.DataFrame(ROWS))
    with pytest.raises(MlflowException, match="Column 'price' is not in the data"):
        model.predict(frame(ROWS).drop(columns="price"))


def with_distinct_rows(fitted):
    """So that null and unknown values differ."""
    embed = FeatureEmbedding(fitted)
    for weight in embed.parameters():
        torch.nn.init.normal_(weight)
    return embed


TABLES = {
    "categories": pd.DataFrame({"shop": ["a", None], "user": [7, 8], "price": [1.0, 2.0]}).astype("category"),
    "integers": pd.DataFrame({"shop": [12, 13], "user": [7, BIG], "price": [12, 3]}),
    "all NaN": pd.DataFrame({"shop": [np.nan] * 2, "user": [np.nan] * 2, "price": [None] * 2}),
    "objects": pd.DataFrame({"shop": ["a", 12], "user": [BIG + 1, None], "price": [1.5, 2]}, dtype=object),
    "dict": {"shop": ["a", None], "user": [BIG + 1, None], "price": [12, None]},
    "records": [{"shop": "a", "user": BIG + 1, "price": 12}, {"shop": None, "user": None, "price": 0.5}],
    "Arrow": pa.table({"shop": ["a", None], "user": [BIG + 1, None], "price": [12, None]}),
    "polars": pl.DataFrame({"shop": ["a", None], "user": [BIG + 1, None], "price": [12, None]}),
}


def test_every_table_that_the_predictor_takes_gives_its_numbers():
    predictor = saved(INPUTS[:3], with_distinct_rows, TRAIN | {"shop": ["a", "12", None]})
    model = mlflow.pyfunc.load_model("model")
    for form, table in TABLES.items():
        np.testing.assert_array_equal(model.predict(table), predictor.predict(table).astype(np.float32), form)

    records = TABLES["records"]
    np.testing.assert_array_equal(model.predict(records[0]), model.predict(records[:1]))
    with pytest.raises(MlflowException, match="Row 1 has no field 'price'"):
        model.predict([records[0], {"shop": "a", "user": 7}])
    pd.DataFrame(records).to_parquet("rows.parquet")
    with pytest.raises(MlflowException, match="must be a DataFrame.*but is a str"):
        model.predict("rows.parquet")


def test_a_dict_of_lists_of_text_is_not_one_row():
    predictor = saved([INPUTS[1]], with_distinct_rows)
    rows = {"shop": ["a", "b"]}
    np.testing.assert_allclose(mlflow.pyfunc.load_model("model").predict(rows), predictor.predict(rows))


def test_text_is_read_as_the_fit_read_its_file():
    Path("sales.csv").write_text('day, price\n25/03/2024,"$1,234.50"\n01/03/2024,$2.00\n')
    saved([sf.Timestamp("day", parts="month"), sf.Numeric("price", scale="none")], with_distinct_rows, "sales.csv")
    model = mlflow.pyfunc.load_model("model")
    expected = model.predict({"day": [datetime.date(2024, 3, 25), datetime.date(2024, 3, 1)], "price": [1234.5, 2.0]})
    assert expected[:, -1].tolist() == [1234.5, 2.0]
    np.testing.assert_array_equal(model.predict(pd.read_csv("sales.csv")), expected)

    for form in ("dataframe_records", "inputs"):
        served = ask_server(model, **{form: [{"day": "01/03/2024", "price": "$2.00"}]})
        np.testing.assert_allclose(served, expected[1:], rtol=1e-6)


def test_a_null_that_pandas_made_of_a_value_is_that_value_but_that_of_a_request_is_not():
    Path("sales.csv").write_text("region,sold\nNA,1\nEU,0\n")
    predictor = saved([sf.Categorical("region")], with_distinct_rows, "sales.csv")
    model = mlflow.pyfunc.load_model("model")
    np.testing.assert_array_equal(model.predict(pd.read_csv("sales.csv")), predictor.predict("sales.csv"))
    rows = [{"region": None}, {"region": "EU"}]
    np.testing.assert_allclose(ask_server(model, dataframe_records=rows), predictor.predict(rows), rtol=1e-6)


def test_the_signature_of_another_model_is_still_enforced():
    saved([INPUTS[1]], FeatureEmbedding)
    mlflow.pyfunc.load_model("model")
    Path("echo.py").write_text("def _load_pyfunc(path):\n    return type('Echo', (), {'predict': staticmethod(len)})")
    signature = mlflow.models.infer_signature(pd.DataFrame({"price": [1.5]}))
    mlflow.pyfunc.save_model("other", "echo", code_paths=["echo.py"], signature=signature, pip_requirements=[])
    with pytest.raises(MlflowException, match="Failed to enforce schema"):
        mlflow.pyfunc.load_model("other").predict(pd.DataFrame({"price": ["a"]}))


def test_nulls_in_every_kind_of_column():
    data = TRAIN | {"shop": ["a", "007", None]}

    def build(fitted):
        network = TabularMLP(fitted)
        torch.nn.init.normal_(network.embedding.table("shop"))  # So that null and unknown differ.
        return network

    predictor = saved([*INPUTS, SOLD], build, data)
    model = mlflow.pyfunc.load_model("model")
    rows = ROWS | {"shop": [None, "new", "007"]}
    expected = predictor.predict(rows)
    np.testing.assert_array_equal(model.predict(pa.table(rows).to_pandas(types_mapper=pd.ArrowDtype)), expected)
    for dtype in (object, "string", "string[pyarrow]", pd.ArrowDtype(pa.large_string()), "category"):
        np.testing.assert_array_equal(model.predict(frame(rows).astype({"shop": dtype})), expected)


def test_a_float32_on_the_edge_of_a_bin_stays_there():
    predictor = saved([sf.Bucketized("price", bins=[0.7, 1.1])], FeatureEmbedding, {"price": [0.1, 0.7, 1.3]})
    rows = pd.DataFrame({"price": [0.7, 0.69999, 1.1, None]}, index=[5, 5, 1, 0])
    expected = predictor.predict(rows).astype(np.float32)
    model = mlflow.pyfunc.load_model("model")
    for dtype in ("float64", "float32", "Float32"):
        np.testing.assert_array_equal(model.predict(rows.astype(dtype)), expected)
    widened = [{"price": float(np.float32(price))} for price in (0.7, 0.69999, 1.1)]  # As spark_udf sends them.
    np.testing.assert_allclose(ask_server(model, dataframe_records=widened), expected[:3], rtol=1e-6)


TOWERS = {
    "towers.py": """
from dataclasses import dataclass
from torch import nn
import sparkfeat as sf
import parts.sizes

@dataclass(frozen=True)
class Shifted(sf.Numeric):
    kind = "shifted"

    def encode(self, fit, *values):
        from late import SHIFT
        return [super().encode(fit, *values)[0] + SHIFT]

class Tower(nn.Module):
    def __init__(self, fitted):
        super().__init__()

    def forward(self, batch):
        return batch["x_num"] * parts.sizes.SCALE + NUMBER
""",
    "parts/__init__.py": "",
    "parts/sizes.py": "from .base import BASE\nSCALE = 10 * BASE",
    "parts/base.py": "BASE = NUMBER",
    "late.py": "SHIFT = 100 * NUMBER",
}


def test_each_model_in_a_process_runs_its_own_code(tmp_path):
    def forget():
        KINDS.pop("shifted", None)
        for name in ("towers", "late", "parts", "parts.sizes", "parts.base"):
            sys.modules.pop(name, None)

    try:
        for number in (1, 2, 3):
            forget()
            source = tmp_path / f"source{number}"
            (source / "parts").mkdir(parents=True)
            for name, text in TOWERS.items():
                (source / name).write_text(text.replace("NUMBER", str(number)))
            sys.path.insert(0, str(source))
            towers = importlib.import_module("towers")
            fitted = sf.fit([towers.Shifted("x", scale="none")], {"x": [0.0, 1.0]})
            save_run("run", towers.Tower(fitted), fitted)
            save_model("run", f"model{number}", network=towers.Tower, code_paths=[source / "parts", source / "late.py"])

        models = [mlflow.pyfunc.load_model(f"model{number}") for number in (1, 2)]
        # (5 + 100 n) * 10 n + n
        assert [model.predict([{"x": 5.0}]).item() for model in models] == [1051, 4102]
        assert (sys.modules["towers"], KINDS["shifted"]) == (towers, towers.Shifted)
        forget()
        assert mlflow.pyfunc.load_model("model3").predict([{"x": 5.0}]).item() == 9153
        assert "shifted" not in KINDS

        code = Path("model1/code/parts/base.py")
        code.write_text("BASE = 1.5")
        with pytest.raises(sf.SparkfeatError, match="computes something else"):
            mlflow.pyfunc.load_model("model1")
    finally:
        forget()


@pytest.mark.parametrize(
    "time", [NOON, NOON.replace(tzinfo=None), NOON.date(), "2024-07-01 12:00", "2024-07-01T12:00Z"]
)
def test_the_example_has_a_zone_if_the_fit_had_one(time):
    saved([INPUTS[3]], FeatureEmbedding, {"at": [time]})
    model = mlflow.pyfunc.load_model("model")
    assert len(model.predict(model.input_example)) == 1


def test_what_the_folder_holds():
    fitted = saved([*INPUTS, SOLD]).fitted
    model = mlflow.pyfunc.load_model("model")
    assert model.metadata.get_input_schema().input_names() == list(ROWS)
    assert model.metadata.metadata["sparkfeat.fingerprint"] == fitted.fingerprint
    assert model.predict(model.input_example).shape == (1,)
    assert f"pandas=={pd.__version__}" in Path("model/requirements.txt").read_text().split()
    suffixes = {path.suffix for path in Path("model").rglob("*") if path.is_file()}
    assert suffixes <= {"", ".py", ".html", ".css", ".json", ".txt", ".yaml", ".parquet", ".safetensors"}
    with pytest.raises(sf.SparkfeatError, match="There is something at"):
        save_model("run", "model")


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
@pytest.mark.parametrize("case", CASES)
def test_every_kind(case):
    features = [f for f in CASES[case] if not (f._is_label and isinstance(f, sf.Sequence))]
    predictor = saved(features, TabularMLP if any(f._is_label for f in features) else FeatureEmbedding, DATA)
    model = mlflow.pyfunc.load_model("model")
    columns = read_columns(DATA, predictor.fitted._inputs._input_columns)
    data = pd.DataFrame({name: DATA.get(name) or values.to_pylist() for name, values in columns.items()})
    found, expected = model.predict(data), predictor.predict(DATA)
    assert len(model.predict(model.input_example)) == 1
    if not isinstance(expected, dict):
        found, expected = {"": found}, {"": expected}
    for name, values in expected.items():
        np.testing.assert_array_equal(np.array(list(found[name])), values.astype(np.array(list(found[name])).dtype))


@pytest.mark.parametrize("labels", [[SOLD], [SIZE], [SOLD, SIZE], []], ids=["binary", "classes", "two", "tower"])
def test_spark_udf(spark, labels):
    predictor = saved([*INPUTS, *labels], TabularMLP if labels else FeatureEmbedding)
    df = spark.createDataFrame(list(zip(*ROWS.values(), strict=True)), SCHEMA).coalesce(1)
    predict = mlflow.pyfunc.spark_udf(spark, os.path.abspath("model"))
    scored = df.withColumn("user", F.col("user").cast("string")).select(predict().alias("prediction"))
    found, expected = [row.prediction for row in scored.collect()], predictor.predict(ROWS)
    if len(labels) == 2:
        assert [row["size"] for row in found] == expected["size"].tolist()
        found, expected = [row.sold for row in found], expected["sold"]
    if labels == [SIZE]:
        assert found == expected.tolist()
    else:
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_probabilities(spark):
    expected = saved([INPUTS[1], SIZE], probabilities=True).probabilities({"shop": ["a"]})
    np.testing.assert_array_equal(mlflow.pyfunc.load_model("model").predict([{"shop": "a"}]), expected)
    predict = mlflow.pyfunc.spark_udf(spark, os.path.abspath("model"))
    assert spark.sql("SELECT 'a' AS shop").select(predict()).first()[0] == pytest.approx(expected[0])


def test_spark_udf_refuses_times_that_lost_another_zone_than_utc(spark):
    saved([INPUTS[3], SOLD])
    predict = mlflow.pyfunc.spark_udf(spark, os.path.abspath("model"))
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        with pytest.raises(Exception, match="'at' comes from Spark without its zone, which is Asia/Tokyo"):
            spark.sql("SELECT current_timestamp() AS at").select(predict()).collect()
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")


def test_spark_udf_goes_by_the_zone_of_the_jvm_where_the_session_sets_none(spark):
    features = [INPUTS[3], sf.Sequence(sf.Timestamp("times", parts="time_of_day"))]
    rows = {"at": [NOON], "times": [[NOON]]}
    expected = saved(features, FeatureEmbedding, rows).predict(rows)
    predict = mlflow.pyfunc.spark_udf(spark, os.path.abspath("model"))
    noon = f"timestamp_seconds({NOON.timestamp():.0f})"
    query = f"SELECT {noon} AS at, array({noon}) AS times"
    zones = spark._jvm.java.util.TimeZone
    default = zones.getDefault()
    spark.conf.unset("spark.sql.session.timeZone")
    try:
        zones.setDefault(zones.getTimeZone("Etc/UTC"))
        assert spark.sql(query).select(predict()).first()[0] == pytest.approx(expected[0], abs=1e-6)
        zones.setDefault(zones.getTimeZone("America/New_York"))
        with pytest.raises(Exception, match="'at' comes from Spark without its zone, which is America/New_York"):
            spark.sql(query).select(predict()).collect()
    finally:
        zones.setDefault(default)
        spark.conf.set("spark.sql.session.timeZone", "UTC")


def test_what_cannot_be_served_is_refused():
    with pytest.raises(sf.SparkfeatError, match="gives a sequence"):
        saved([INPUTS[0], sf.Sequence(sf.Label("seen", task="multiclass"))], FeatureEmbedding, network=FeatureEmbedding)
    with pytest.raises(sf.SparkfeatError, match="holds no pickle.*<lambda>"):
        saved([INPUTS[0]], FeatureEmbedding, network=lambda fitted: FeatureEmbedding(fitted))
    assert not Path("model").exists()


def test_a_stored_model_opens():
    expected = json.loads((GOLDEN / "v4" / "mlflow.json").read_text())
    found = mlflow.pyfunc.load_model(str(GOLDEN / "v4" / "mlflow")).predict(expected["rows"])
    assert found == pytest.approx(expected["predictions"], abs=1e-6)


def test_a_model_with_the_earlier_signature_tells_a_null_from_its_text():
    rows = {"shop": ["a", None], "note": ["<NA>", "b"]}  # In `note`, that text is a value.
    predictor = saved([INPUTS[1], sf.Categorical("note")], FeatureEmbedding, rows)
    description = mlflow.models.Model.load("model")
    description.signature.inputs = mlflow.types.Schema([mlflow.types.ColSpec("string", name) for name in rows])
    description.save("model/MLmodel")
    model = mlflow.pyfunc.load_model("model")
    for dtype in (object, pd.ArrowDtype(pa.string())):
        np.testing.assert_array_equal(model.predict(pd.DataFrame(rows, dtype=dtype)), predictor.predict(rows))


def test_a_scoring_server_in_a_fresh_environment(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "own_code.py").write_text(OWN_CODE)
    sys.path.append(str(tmp_path / "own"))
    own = importlib.import_module("own_code")
    try:
        predictor = saved([*INPUTS, own.Halved("price", name="half"), SOLD], own.build, network=own.build)
    finally:
        del KINDS["halved"], sys.modules["own_code"]
    shutil.rmtree("own")
    shutil.rmtree("run")
    run(sys.executable, "-m", "venv", "--without-pip", "environment")
    programs = tmp_path / "environment" / "bin"
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"]
    run(*install, "--requirement", "model/requirements.txt")

    port = free_port()
    command = [programs / "mlflow", "models", "serve", "-m", "model", "--env-manager", "local", "--host", "127.0.0.1"]
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MLFLOW_TRACKING_URI")
    }
    environment |= {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    server = subprocess.Popen([*command, "--port", str(port)], env=environment, start_new_session=True)
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_for(server, f"{url}/ping")
        text = {
            "user": [user and str(user) for user in ROWS["user"]],
            "at": [at and at.isoformat() for at in ROWS["at"]],
        }
        records = [dict(zip(ROWS, values, strict=True)) for values in zip(*(ROWS | text).values(), strict=True)]
        expected = predictor.predict(ROWS)
        for body, wanted in [
            ({"dataframe_records": records}, expected),
            ({"dataframe_records": records[1:2]}, expected[1:2]),
        ]:
            assert requests.post(f"{url}/invocations", json=body).json() == {
                "predictions": pytest.approx(wanted, abs=1e-6)
            }
        example = json.loads(Path("model/serving_input_example.json").read_text())
        assert len(requests.post(f"{url}/invocations", json=example).json()["predictions"]) == 1
        refusal = requests.post(f"{url}/invocations", json={"dataframe_records": [records[0] | {"at": "noon"}]})
        assert (refusal.status_code, "'noon', which is not ISO 8601" in refusal.json()["message"]) == (400, True)
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _wait_for(server, url):
    for _ in range(600):
        assert server.poll() is None
        try:
            return requests.get(url)
        except requests.ConnectionError:
            time.sleep(0.2)
    raise AssertionError("The server did not start.")


def test_text_is_read_as_the_fit_read_its_csv(tmp_path):
    folder = trained_on_csv(tmp_path)
    save_model(folder / "run", tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    expected = Predictor.load(folder / "run").predict(folder / "sales.csv")
    for frame in frames(folder):
        assert model.predict(frame).tolist() == expected.tolist()


def test_a_model_keeps_the_event_features_of_its_run():
    run = GOLDEN / "v8" / "run"
    save_model(run, "model")
    events = Predictor.load(run).events
    assert events.columns == ["orders_count_20s", "soon"]
    assert Predictor.load("model/data/run").events == events
    assert mlflow.pyfunc.load_model("model").get_raw_model().events.to_dict() == events.to_dict()
