"""What Spark pads, merges or doubles is refused in a fit and in a transform."""

import shutil

import pytest
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, read_input, write_dataset
from sparkfeat.spark.transform import with_encoded
from tests.helpers import fit, write_parquet

FEATURES = [sf.Categorical("c")]


def ids(df, fitted):
    return sorted(row.encoded.x_cat[0] for row in with_encoded(df, fitted, ["c"], "encoded").collect())


def assert_refused(df, known, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        FeatureEncoder(FEATURES).fit(df)
    with pytest.raises(sf.SparkfeatError, match=message):
        ids(df, fit(FEATURES, {"c": known}))


@pytest.mark.slow
def test_padded_text_is_refused_unless_the_fit_knows_it_so(spark):
    spark.sql("CREATE TABLE padded (c CHAR(3)) USING parquet")
    spark.sql("INSERT INTO padded VALUES ('a'), ('USD')")
    df = spark.table("padded")
    assert_refused(df, ["a"], "'c' is a CHAR.*'a  '.*than 'a'.*rtrim")
    assert ids(df.select(F.rtrim("c").alias("c")), fit(FEATURES, {"c": ["USD", "a"]})) == [3, 4]
    assert ids(df.where("c = 'USD'"), fit(FEATURES, {"c": ["USD"]})) == [3]
    assert ids(df, fit(FEATURES, {"c": ["USD", "a  "]})) == [3, 4]
    if hasattr(F, "collate"):  # From Spark 4 on.
        assert_refused(spark.sql("SELECT 'a' COLLATE UTF8_LCASE c"), ["a"], "'c' has the collation UTF8_LCASE.*lower")


@pytest.mark.parametrize("texts", [["7d", "7f"], ["007", "7"]])
def test_folders_that_spark_takes_for_numbers_are_refused(spark, tmp_path, texts):
    for text in texts:
        write_parquet(tmp_path / f"c={text}" / "a.parquet", {"n": [1]})
    assert_refused(
        spark.read.parquet(str(tmp_path)), [7], f"'c' has the folders '{texts[0]}', '{texts[1]}'.*read_input"
    )
    assert ids(read_input(spark, tmp_path, FEATURES), fit(FEATURES, {"c": texts})) == [3, 4]


def test_numbered_folders_pass_but_not_with_a_backup(spark, tmp_path):
    files = [write_parquet(tmp_path / f"c={month}" / "a.parquet", {"n": [1]}) for month in ("01", "10")]
    assert ids(spark.read.parquet(str(tmp_path)), fit(FEATURES, {"c": [1, 10]})) == [3, 4]
    shutil.copy(files[0], f"{files[0]}.bak")
    assert_refused(spark.read.parquet(str(tmp_path)), [1], "a.parquet.bak beside 'a.parquet'")


def test_a_dataset_is_not_written_from_merged_folders(spark, tmp_path):
    write_parquet(tmp_path / "raw" / "c=7d" / "a.parquet", {"n": [1]})
    with pytest.raises(sf.SparkfeatError, match="'c' has the folders '7d'"):
        write_dataset(fit(FEATURES, {"c": [7]}), spark.read.parquet(str(tmp_path / "raw")), tmp_path / "encoded")
