import pytest

import sparkfeat as sf
from sparkfeat.inference.events import sampling
from sparkfeat.spark import EventJoiner, infer_events
from tests.inference.events.databases import ORDERS, USERS, shop
from tests.inference.events.test_leaks import PAYMENTS, payments


def check_the_proposal_of_a_sample(spark, tmp_path, monkeypatch):
    for name, limit in {"MAX_ROWS": 2000, "MAX_EVENTS": 5000, "_MIN_KEYS": 100}.items():
        monkeypatch.setattr(sampling, name, limit)
    given = shop(users=400, rows=4000)
    given["rows"]["tags"] = [["a"]] * 4000
    given["rows"].to_parquet(tmp_path / "rows.parquet", coerce_timestamps="us")
    given["tables"][ORDERS].to_parquet(tmp_path / "orders.parquet", coerce_timestamps="us")
    given["tables"][USERS].to_csv(tmp_path / "users.csv", index=False)
    spark.read.parquet(str(tmp_path / "orders.parquet")).createOrReplaceTempView("inferred_orders")
    rows = spark.read.parquet(str(tmp_path / "rows.parquet")).repartition(2)
    tables = {ORDERS: "inferred_orders", USERS: tmp_path / "users.csv"}

    events = infer_events(**given | {"rows": rows, "tables": tables})
    assert repr(events) == repr(sf.infer_events(**given))
    assert "users_seats" in events.columns
    assert EventJoiner(events, tables).getEvents() == events


def test_a_sample_gives_the_proposal_of_one_machine(spark, tmp_path, monkeypatch):
    check_the_proposal_of_a_sample(spark, tmp_path, monkeypatch)


def test_it_refuses_a_label_of_unknown_timing_and_data_of_the_other_engine(spark):
    df = spark.createDataFrame(payments()[:10])
    options = {"time": "at", "label": "fraud", "keys": ["terminal"]}
    with pytest.raises(sf.SparkfeatError, match="Give its EventTable a known_at"):
        infer_events(df, {PAYMENTS: df}, **options)
    with pytest.raises(sf.SparkfeatError, match="The table 'payments' must be a Spark DataFrame"):
        infer_events(df, {PAYMENTS: payments()}, **options)
    with pytest.raises(sf.SparkfeatError, match=r"Use sparkfeat\.spark\.infer_events"):
        sf.infer_events(df, {PAYMENTS: df}, **options)
