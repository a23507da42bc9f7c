"""Struct fields by dotted name. tests/test_contract.py sends them down every route."""

import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from pyspark.sql import Row

import sparkfeat as sf
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.spark import FeatureEncoder, read_input
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, write_parquet

ROWS = [
    {"user": {"id": 2**60 + 1, "home": {"city": "Oslo"}, "notes": "x" * 1000}},
    {"user": {"id": 2**60, "home": None, "notes": ""}},
    {"user": None},
]
TABLE = pa.Table.from_pylist(ROWS)
FEATURES = [sf.Categorical("user.id"), sf.Categorical("user.home.city")]
IDS = [[4, 3], [3, 1], [1, 1]]


@pytest.mark.parametrize(
    "data",
    [ROWS, TABLE, pd.DataFrame(ROWS), pl.from_arrow(TABLE).lazy(), pyarrow.dataset.dataset(TABLE)],
    ids=["rows", "arrow", "pandas", "lazy", "dataset"],
)
def test_a_field_is_null_where_a_struct_above_it_is(data):
    fitted = sf.fit(FEATURES, data)
    assert fitted.encode(TABLE if hasattr(data, "scanner") else data)["x_cat"].tolist() == IDS
    assert [fitted.encode([row])["x_cat"][0].tolist() for row in ROWS] == IDS


def test_a_row_that_spark_collected():
    row = Row(user=Row(id=2**60, home=Row(city="Oslo")))
    assert fit(FEATURES, TABLE).encode([row.asDict()])["x_cat"].tolist() == [[3, 3]]


def test_a_column_with_exactly_that_name_comes_first(spark, tmp_path):
    table = pa.table({"a": [{"b": "field"}], "a.b": ["column"]})
    path, encoder = write_parquet(tmp_path / "a.parquet", table), FeatureEncoder([sf.Categorical("a.b")])
    fits = [sf.fit(encoder.getFeatures(), data) for data in (table, table.to_pylist(), path)]
    fits.append(encoder.fit(spark.read.parquet(str(path))).fitted)
    assert [fitted.decode("a.b", [3])[0] for fitted in fits] == ["column"] * 4


def test_a_misspelled_field_is_refused_with_the_nearest(spark, tmp_path):
    path, features = write_parquet(tmp_path / "a.parquet", TABLE), [sf.Categorical("user.home.town")]
    for data in (ROWS, TABLE, path):
        with pytest.raises(sf.SparkfeatError, match="'user.home.town' is not in .* Did you mean 'user.home"):
            sf.fit(features, data)
    with pytest.raises(sf.SparkfeatError, match="'user.home.town' is not in .* Did you mean 'user.home"):
        FeatureEncoder(features).fit(spark.read.parquet(str(path)))


def test_a_label_in_a_struct_may_be_absent():
    rows = [{"event": {"item": "a", "clicked": flag}} for flag in (0, 1)]
    fitted = sf.fit([sf.Categorical("event.item"), sf.Label("event.clicked", task="binary")], rows)
    assert fitted.encode(rows)["y"].tolist() == [0, 1]
    assert list(fitted.encode([{"event": {"item": "a"}}])) == list(fitted.encode([{"event": None}])) == ["x_cat"]


def test_parquet_gives_a_field_without_reading_the_others_and_can_keep_one(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", TABLE)
    assert ParquetTable(path, ["user.id"]).groups[0].sizes["user.id"] < 1000
    batch = joined(Loader(path, fit(FEATURES, TABLE), keep=["user.home.city"]))
    assert (batch["x_cat"].tolist(), batch["user_home_city"].tolist()) == (IDS, ["Oslo", None, None])


@pytest.mark.slow
def test_json_on_both_engines_also_where_a_later_file_has_only_nulls(spark, tmp_path):
    features = [*FEATURES, sf.Numeric("user.id", name="number")]
    (path := tmp_path / "a.json").write_text("\n".join(map(json.dumps, ROWS)))
    fitted = sf.fit(features, path)
    assert FeatureEncoder(features).fit(read_input(spark, path, features)).fitted._to_files() == fitted._to_files()
    assert fitted.encode(ROWS)["x_cat"].tolist() == IDS
    for blank in (None, {"id": None, "home": None}):
        path.write_text(json.dumps({"user": blank}))
        assert [drift.null_share.new for drift in sf.compare(fitted, path).features] == [1, 1, 1]
