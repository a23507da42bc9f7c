"""Parquet that Spark's reader and Arrow's would read differently."""

import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

import sparkfeat as sf
from sparkfeat.petastorm import make_batch_reader, make_transform_spec
from sparkfeat.spark import FeatureEncoder, read_input
from sparkfeat.torch import Loader, TabularMLP, save_run
from tests.helpers import assert_same_batch, fit, joined, write_parquet

EARLY_DAYS = [datetime.date(1000, 3, 1), datetime.date(1, 1, 1), datetime.date(1582, 10, 4), datetime.date(2024, 1, 1)]


def by_petastorm(root, fitted):
    with make_batch_reader(root.as_uri(), transform_spec=make_transform_spec(fitted), workers_count=1) as reader:
        return joined(reader)


@pytest.fixture
def legacy_calendar(spark):
    keys = [f"spark.sql.parquet.{kind}RebaseModeInWrite" for kind in ("datetime", "int96")]
    for key in keys:
        spark.conf.set(key, "LEGACY")
    yield
    for key in keys:
        spark.conf.unset(key)


def test_files_whose_schemas_drift_are_one_table(spark, tmp_path):
    noon = datetime.datetime(2024, 1, 1, 12)
    first = {"id": pa.array([1], pa.int32()), "Fee": pa.array([0.7], pa.float32()), "void": [None], "odd": [1]}
    second = {"id": [2**40], "fee": [1.5], "void": [None], "odd": ["x"], "new": [True]}
    write_parquet(tmp_path / "a.parquet", first | {"at": pa.array([noon], pa.timestamp("ns"))})
    write_parquet(tmp_path / "b.parquet", second | {"at": pa.array([noon], pa.timestamp("ms"))})
    features = [sf.Categorical("id"), sf.Numeric("fee"), sf.Timestamp("at", parts=["hour"])]
    df = read_input(spark, tmp_path, features)
    assert [row.asDict() for row in df.orderBy("id").collect()] == [
        {"id": 1, "fee": 0.7, "void": None, "odd": "1", "at": noon, "new": None},
        {"id": 2**40, "fee": 1.5, "void": None, "odd": "x", "at": noon, "new": True},
    ]
    encoder = FeatureEncoder(features)
    assert encoder.fit(df).fitted.fingerprint == encoder.fit_parquet(spark, tmp_path).fitted.fingerprint


def test_vectors_and_nested_columns_pass_through_drifting_files(spark, tmp_path):
    for number, type_ in enumerate(["int", "long"]):
        df = spark.createDataFrame([(number, Vectors.sparse(2, {1: 3.0}))], ["id", "v"]).coalesce(1)
        df = df.selectExpr(f"cast(id as {type_}) id", "v", "map('k', array(1.5)) m", "named_struct('a', 1) s")
        df.write.mode("append").parquet(str(tmp_path))
    row = read_input(spark, tmp_path, [sf.Numeric("v")]).first()
    assert (row.v, row.m, row.s.a) == (Vectors.sparse(2, {1: 3.0}), {"k": [Decimal("1.5")]}, 1)


def test_a_feature_s_column_of_text_and_of_numbers_is_refused(spark, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"id": [1]})
    write_parquet(tmp_path / "b.parquet", {"id": ["x"]})
    with pytest.raises(sf.SparkfeatError, match="'id' has the types 'int64', 'string' in different files"):
        read_input(spark, tmp_path, [sf.Categorical("id")])


@pytest.mark.slow
def test_partitions_that_pandas_escaped_have_one_value_on_every_route(spark, tmp_path):
    pd.DataFrame({"city": ["München"], "n": [1]}).to_parquet(tmp_path, partition_cols=["city"])
    encoder = FeatureEncoder([sf.Categorical("city")])
    by_spark, df = spark.read.parquet(str(tmp_path)), read_input(spark, tmp_path, [sf.Categorical("city")])
    assert df.first().city == "München"
    for model in (encoder.fit(by_spark), encoder.fit_parquet(spark, tmp_path)):
        assert [model.transform(one).first().encoded.x_cat for one in (by_spark, df)] == [[3], [3]]
        assert joined(Loader(tmp_path, model.fitted))["x_cat"].tolist() == [[3]]
        assert by_petastorm(tmp_path, model.fitted)["x_cat"].tolist() == [[3]]


def test_partitions_that_spark_takes_for_doubles_stay_text(spark, tmp_path):
    for window in ("7d", "30d"):
        write_parquet(tmp_path / f"w={window}" / "a.parquet", {"n": [1]})
    features = [sf.Categorical("w")]
    fitted = FeatureEncoder(features).fit(read_input(spark, tmp_path, features)).fitted
    for batch in (joined(Loader(tmp_path, fitted)), by_petastorm(tmp_path, fitted)):
        assert sorted(fitted.decode("w", batch["x_cat"][:, 0])) == ["30d", "7d"]


def test_dates_in_the_legacy_calendar_are_those_that_were_written(spark, legacy_calendar, tmp_path):
    days = ", ".join(f"date'{day}'" for day in EARLY_DAYS)
    spark.sql(f"SELECT explode(array({days})) day").coalesce(1).write.parquet(str(tmp_path / "t"))
    fitted = fit([sf.Categorical("day")], {"day": EARLY_DAYS})
    for batch in (joined(Loader(tmp_path / "t", fitted)), by_petastorm(tmp_path / "t", fitted)):
        assert fitted.decode("day", batch["x_cat"][:, 0]).tolist() == EARLY_DAYS


def test_an_early_time_in_the_legacy_calendar_is_refused(spark, legacy_calendar, tmp_path):
    spark.sql("SELECT timestamp'1800-01-01 12:00:00' at").write.parquet(str(tmp_path / "t"))
    with pytest.raises(sf.SparkfeatError, match="'at' holds 1.*legacy calendar.*Give the DataFrame"):
        FeatureEncoder([sf.Timestamp("at", parts=["hour"])]).fit_parquet(spark, tmp_path / "t")


@pytest.mark.parametrize(
    ("first", "second", "feature", "expected"),
    [
        (pa.array(["a"]), pa.array([], pa.int64()), sf.Categorical("c"), ["a"]),
        (pa.array(["a"]), pa.array([None], pa.float64()), sf.Categorical("c"), ["a", None]),
        (pa.array([0.5]), pa.array([Decimal("1.15")]), sf.Numeric("c"), [0.5, 1.15]),
        (pa.array([[0.5]]), pa.array([[0.7]], pa.list_(pa.float32())), sf.Numeric("c"), [[0.5], [0.7]]),
    ],
    ids=["no rows", "only nulls", "decimals", "lists"],
)
def test_a_file_of_another_type_gives_the_same_values_on_each_route(spark, first, second, feature, expected, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"c": first})
    write_parquet(tmp_path / "b.parquet", {"c": second})
    assert [row.c for row in read_input(spark, tmp_path, [feature]).collect()] == expected
    fitted = sf.fit([feature], tmp_path)
    assert fitted.fingerprint == sf.fit([feature], {"c": expected}).fingerprint
    assert_same_batch(joined(Loader(tmp_path, fitted)), fitted.encode({"c": expected}))


def test_an_empty_partition_value_is_the_empty_text(spark, tmp_path):
    for name in ("", "x"):
        write_parquet(tmp_path / f"part={name}" / "a.parquet", {"n": [1]})
    assert sorted(row.part for row in read_input(spark, tmp_path, [sf.Categorical("part")]).collect()) == ["", "x"]


def test_a_run_that_was_saved_inside_the_table_is_no_part_of_it(spark, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"c": ["a", "b"], "l": [0, 1]})
    fitted = sf.fit([sf.Categorical("c"), sf.Label("l", task="binary")], tmp_path)
    save_run(tmp_path / "run", TabularMLP(fitted), fitted)
    assert read_input(spark, tmp_path, fitted).count() == len(joined(Loader(tmp_path, fitted))["y"]) == 2
