import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import types as T

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder
from sparkfeat.spark.execution import plain_scan
from sparkfeat.spark.execution.plain_scan import scanned_files
from tests.helpers import write_parquet

ROWS = {"a": ["x", "y", "y"], "b": ["z", None, "z"], "n": [1.0, 2.0, 6.0]}
FEATURES = [sf.Categorical("a"), sf.Categorical("b"), sf.Numeric("n")]


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_scan, "MIN_BYTES", 0)
    for name in ("first", "second"):
        write_parquet(tmp_path / "raw" / f"{name}.parquet", ROWS)
    return tmp_path / "raw"


def test_a_bare_read_is_fitted_from_the_files_that_spark_listed(spark, raw):
    df = spark.read.parquet(str(raw))
    write_parquet(raw / "later.parquet", ROWS)
    assert [file.path.name for file in scanned_files(df, list(ROWS)).files] == ["first.parquet", "second.parquet"]
    assert scanned_files(spark.read.parquet((raw / "first.parquet").as_uri()), ["a"])
    twice = {name: values * 2 for name, values in ROWS.items()}
    assert FeatureEncoder(FEATURES).fit(df).fitted.to_files() == sf.fit(FEATURES, twice).to_files()


def test_a_dataframe_that_may_have_other_rows_is_not(spark, raw):
    df = spark.read.parquet(str(raw))
    others = [df.where("n > 1"), df.limit(1), df.sample(0.5), df.union(df), df.toDF("b", "a", "n"), df.distinct()]
    others += [df.selectExpr("b AS a", "a AS b", "n"), df.fillna("z")]
    others += [spark.read.option("ignoreCorruptFiles", "true").parquet(str(raw)), spark.range(1)]
    others += [spark.read.schema(schema).parquet(str(raw)) for schema in ("A string", "missing string", "n float")]
    assert [scanned_files(other, other.columns) for other in others] == [None] * len(others)
    df.cache()
    try:
        assert scanned_files(spark.read.parquet(str(raw)), ["a"]) is None
    finally:
        df.unpersist()


def test_nor_are_files_that_spark_may_read_in_its_own_way(spark, raw):
    write_parquet(raw / "third.parquet", {"a": ["x"]})
    assert scanned_files(spark.read.schema("a string, b string").parquet(str(raw)), ["b"]) is None
    odd = write_parquet(raw.with_name("odd.parquet"), {"day": [datetime.date.min], "u": [b"x"]})
    df = spark.read.schema("day date, u string").parquet(str(odd))
    assert [scanned_files(df, [name]) for name in ("day", "u")] == [None, None]


def test_spark_reads_a_file_that_pyarrow_cannot(spark, raw):
    df = spark.read.parquet(str(raw))
    with (raw / "second.parquet").open("r+b") as file:
        file.write(b"PAR1" + bytes(40))
    spark.conf.set("spark.sql.files.ignoreCorruptFiles", "true")
    try:
        assert FeatureEncoder(FEATURES).fit(df).fitted.to_files() == sf.fit(FEATURES, ROWS).to_files()
    finally:
        spark.conf.unset("spark.sql.files.ignoreCorruptFiles")


def test_columns_that_spark_finds_by_field_id_are_fitted_as_spark_reads_them(spark, raw):
    fields = [pa.field(name, pa.string(), metadata={"PARQUET:field_id": id_}) for name, id_ in [("a", "1"), ("b", "2")]]
    path = raw.with_name("ids.parquet")
    pq.write_table(pa.table({"a": ["x"], "b": ["z"]}, pa.schema(fields)), path)
    swapped = T.StructType().add("a", "string", metadata={"parquet.field.id": 2})
    spark.conf.set("spark.sql.parquet.fieldId.read.enabled", "true")
    try:
        fitted = FeatureEncoder(FEATURES[:1]).fit(spark.read.schema(swapped).parquet(str(path))).fitted
    finally:
        spark.conf.unset("spark.sql.parquet.fieldId.read.enabled")
    assert fitted.decode("a", [3]).tolist() == ["z"]


def test_files_that_spark_lists_as_summaries_add_no_rows(spark, raw):
    for name in ("_metadata", "_common_metadata", "_metadata_old.parquet"):
        write_parquet(raw / name, ROWS)
    df = spark.read.schema("a string").parquet(str(raw))
    assert df.count() == 6
    assert [file.path.name for file in scanned_files(df, ["a"]).files] == ["first.parquet", "second.parquet"]


def test_a_file_that_has_grown_since_the_read_is_left_to_spark(spark, raw):
    df = spark.read.parquet(str(raw))
    pq.write_table(pa.concat_tables([pa.table(ROWS)] * 20), raw / "first.parquet", row_group_size=3)
    assert scanned_files(df, ["a"]) is None
    assert scanned_files(spark.read.parquet(str(raw)), ["a"])
