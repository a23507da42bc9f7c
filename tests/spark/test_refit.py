"""A refit on Spark gives what one machine gives."""

import pytest

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoderModel

FEATURES = [
    sf.Categorical("user", max_size=150),
    sf.Categorical("item", vocabulary="items", min_count=2, oov_buckets=3),
    sf.Sequence(sf.Categorical("seen", vocabulary="items", min_count=2, oov_buckets=3), max_length=2),
    sf.Numeric("id"),
    sf.TargetEncoded("item", target="clicked"),
    sf.Label("clicked", task="binary"),
]


def window(spark, start, stop):
    columns = ["id", "hex(id div 3) AS user", "id div 7 AS item", "array(id div 9, 7) AS seen", "id % 2 AS clicked"]
    return spark.range(start, stop, numPartitions=3).selectExpr(*columns)


def as_rows(df):
    return [row.asDict() for row in df.collect()]


@pytest.mark.slow
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_refitted_model_has_the_ids_of_one_machine_also_once_it_is_saved(spark, tmp_path, is_mapped):
    first, later = as_rows(window(spark, 0, 900)), window(spark, 700, 1100)
    held = sf.refit(sf.fit(FEATURES, first), first[300:], keep_for=1)
    model = FeatureEncoderModel.from_fitted(held).setOutputCol("out")
    if is_mapped:
        model.setStorageDir(tmp_path / "vocabularies")
    model.refit(later, keep_for=1).save(str(tmp_path / "model"))
    loaded = FeatureEncoderModel.load(str(tmp_path / "model"))

    expected = sf.refit(held, as_rows(later), keep_for=1)
    assert None in expected.decode("item", range(5, expected.cardinalities["item"])).tolist()
    assert model.fitted is held
    assert (loaded.fitted.fingerprint, bool(loaded.fitted._mapped_files)) == (expected.fingerprint, is_mapped)
    assert loaded.fitted.counts("items").tolist() == expected.counts("items").tolist()
    rows = window(spark, 0, 1100).where("id % 100 = 0")
    encoded = [row.out.x_cat for row in loaded.transform(rows).collect()]
    assert encoded == expected.encode(as_rows(rows))["x_cat"].tolist()
