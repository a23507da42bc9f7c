import datetime

import pytest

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
