"""An MLflow model answers keys and a time from the store that the environment names."""

import json
import logging
import traceback
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from mlflow.exceptions import MlflowException
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.mlflow import log_model, save_model
from sparkfeat.torch import Predictor
from tests.mlflow.test_model import ask_server
from tests.redis_server import RedisServer
from tests.torch.shop import Shop

PASSWORD = "correct-horse-battery"


def served(shop, location, monkeypatch):
    shop.store(location)
    save_model(shop.saved("run"), "model")
    monkeypatch.setenv("SPARKFEAT_STORE", str(location))
    return mlflow.pyfunc.load_model("model")


def offline(shop):
    return Predictor(shop.network, shop.fitted).predict(shop.joined)


def as_json(rows):
    return [row | {"at": row["at"].isoformat()} for row in rows.drop(["bought"]).to_pylist()]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_each_form_of_a_request_gives_the_offline_numbers(zone, store_location, monkeypatch):
    shop = Shop(zone)
    model, expected, records = served(shop, store_location, monkeypatch), offline(shop), as_json(shop.rows)
    assert sorted(model.metadata.get_input_schema().input_names()) == ["at", "item", "page", "user"]
    split = {"columns": list(records[0]), "data": [list(record.values()) for record in records]}
    text_ids = [record | {"user": str(record["user"])} for record in records]
    for found in [
        model.predict(shop.rows),
        model.predict(shop.rows.to_pandas()),
        ask_server(model, dataframe_records=records),
        ask_server(model, dataframe_records=text_ids),
        ask_server(model, dataframe_split=split),
        ask_server(model, inputs=records),
        ask_server(model, instances=records),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(ask_server(model, inputs=records[0]), expected[:1], atol=1e-6)
    assert len(model.get_raw_model().rank({"user": 7, "at": records[0]["at"], "page": "home"}, {"item": ["a"]})) == 1


def test_the_example_is_a_request_and_what_cannot_be_matched_is_refused(monkeypatch):
    shop = Shop("UTC")
    model, [record] = served(shop, Path("events.db").absolute(), monkeypatch), as_json(shop.rows[:1])
    assert len(ask_server(model, **json.loads(Path("model/serving_input_example.json").read_text()))) == 1
    for records, message in [
        ([record, record | {"user": None}], "'user'.*float64"),  # pandas has rounded the id.
        ([record | {"at": "2024-03-05T10:00"}], "times with no zone"),
        ([record | {"now_price": 1.0}], "'now_price', which this predictor looks up"),
    ]:
        with pytest.raises(MlflowException, match=message):
            ask_server(model, dataframe_records=records)
    np.testing.assert_allclose(model.predict(shop.joined), offline(shop), atol=1e-6)


def test_with_no_store_only_joined_rows_are_answered(spark, monkeypatch):
    shop = Shop("UTC")
    monkeypatch.delenv("SPARKFEAT_STORE", raising=False)
    save_model(shop.saved("run"), "model", input_example=pd.DataFrame(as_json(shop.rows[:2])))
    model = mlflow.pyfunc.load_model("model")
    with pytest.raises(MlflowException, match="'now_price' is not in the data.*set SPARKFEAT_STORE"):
        model.predict(shop.rows)
    with pytest.raises(sf.SparkfeatError, match="'user' is not in input_example"):
        save_model("run", "other", input_example=shop.rows.drop(["user"]).to_pandas())

    pq.write_table(shop.joined, "joined.parquet")
    joined = spark.read.parquet(str(Path("joined.parquet").absolute()))
    scored = joined.select(mlflow.pyfunc.spark_udf(spark, "model")(F.struct(*joined.columns)))
    np.testing.assert_allclose([row[0] for row in scored.collect()], offline(shop), atol=1e-6)


def test_spark_udf_gives_the_time_its_zone_back(spark, monkeypatch):
    shop = Shop("UTC")
    served(shop, Path("events.db").absolute(), monkeypatch)
    monkeypatch.setitem(spark.sparkContext.environment, "SPARKFEAT_STORE", str(Path("events.db").absolute()))
    pq.write_table(shop.rows, "rows.parquet")
    rows = spark.read.parquet(str(Path("rows.parquet").absolute()))
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    try:
        found = [row[0] for row in rows.select(mlflow.pyfunc.spark_udf(spark, "model")()).collect()]
    finally:
        spark.conf.set("spark.sql.session.timeZone", zone)
    np.testing.assert_allclose(found, offline(shop), atol=1e-6)


def test_no_password_is_stored_or_logged(tmp_path, tmp_path_factory, monkeypatch, caplog, capfd):
    shop, errors = Shop(), []
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    caplog.set_level(logging.DEBUG)

    def refusal(model):
        with pytest.raises(MlflowException) as caught:
            ask_server(model, dataframe_records=as_json(shop.rows[:1]))
        errors.extend([*traceback.format_exception(caught.value), caught.value.serialize_as_json()])
        return caught.value

    with RedisServer(tmp_path_factory.mktemp("redis"), password=PASSWORD) as server:
        shop.store(server.url)
        monkeypatch.setenv("SPARKFEAT_STORE", server.url)
        save_model(shop.saved("run"), "model")
        uri = log_model("run", registered_model_name="shop").model_uri
        model = mlflow.pyfunc.load_model(uri)
        np.testing.assert_allclose(model.predict(shop.rows), offline(shop), atol=1e-6)
        monkeypatch.setenv("SPARKFEAT_STORE", server.url.replace(PASSWORD, f"{PASSWORD}-not"))
        assert f"127.0.0.1:{server.port}" in refusal(mlflow.pyfunc.load_model(uri)).message
    assert refusal(model).get_http_status_code() == 503

    assert "Failed to validate" not in caplog.text
    assert PASSWORD not in "".join([*errors, caplog.text, *capfd.readouterr(), repr(model.get_raw_model().store)])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files].count("MLmodel") == 2
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]
    assert "\nredis==" in Path("model/requirements.txt").read_text()
