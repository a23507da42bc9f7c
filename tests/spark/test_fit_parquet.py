import datetime

import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.fitting import plan
from sparkfeat.spark import FeatureEncoder, engine
from tests.helpers import fit, write_parquet


def assert_both_routes_agree(spark, features, path):
    encoder = FeatureEncoder(features)
    assert (
        encoder.fit_parquet(spark, path).fitted._to_files()
        == encoder.fit(spark.read.parquet(str(path))).fitted._to_files()
    )


def test_partitions_and_types_are_those_that_spark_sees(spark, tmp_path):
    data = {
        "unsigned": pa.array([1, 200], pa.uint8()),
        "wide": pa.array([1, 2**64 - 1], pa.uint64()),
        "dictionary": pa.array(["a", None]).dictionary_encode(),
        "large": pa.array(["a", "b"], pa.large_string()),
        "clock": pa.array([datetime.datetime(2024, 1, 1), None], pa.timestamp("ms")),
    }
    for month, day, big in [
        ("01", "2024-01-31", 1),
        ("12", "2024-02-01", 2**40),
        ("__HIVE_DEFAULT_PARTITION__", "2024-02-01", 1),
    ]:
        write_parquet(tmp_path / f"m={month}" / f"d={day}" / f"b={big}" / f"t=x{month}" / "f=1.5" / "a.parquet", data)
    write_parquet(tmp_path / "m=03" / "d=2024-03-01" / "b=1" / "t=x" / "f=2" / "empty.parquet", pa.table(data)[:0])
    assert_both_routes_agree(spark, [*map(sf.Categorical, [*data, "m", "d", "b", "t"]), sf.Numeric("f")], tmp_path)


@pytest.mark.parametrize("read_bytes", [1 << 16, 1 << 26])
@pytest.mark.slow
def test_large_and_small_row_groups_and_a_second_pass(spark, read_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "SCAN_BYTES", read_bytes)
    random = np.random.default_rng(0)
    for number, rows in enumerate([40_000, 7, 300]):
        numbers = np.where(
            random.random(rows) < 0.5, 1 + random.random(rows) * 1e-9, 10 ** random.uniform(-300, 300, rows)
        )
        write_parquet(tmp_path / f"{number}.parquet", {"c": random.zipf(1.3, rows).astype(str), "n": numbers})
    assert_both_routes_agree(spark, [sf.Categorical("c", min_count=2), sf.Bucketized("n", bins=4)], tmp_path)


def test_counts_that_are_added_in_several_rounds(monkeypatch):
    monkeypatch.setattr(plan, "_SUM_ROWS", 3)
    keys = np.random.default_rng(0).integers(0, 500, 5000)
    fitted = fit([sf.Categorical("c")], {"c": keys}, partitions=9)
    values = fitted.decode("c", range(3, 503)).astype(int)
    assert fitted.fits[0].statistics.counts.tolist() == np.bincount(keys)[values].tolist()


@pytest.mark.parametrize(
    ("other", "content", "message"),
    [
        ("_delta_log/0.parquet", {"c": ["a"]}, "is a Delta table"),
        ("metadata/v1.metadata.json", {"c": ["a"]}, "Iceberg table"),
        ("b.parquet", {"d": ["a"]}, "'c' is not in .*b.parquet"),
        ("b.parquet", {"c": [1]}, "'c' has the types 'int64', 'string'"),
    ],
)
def test_files_that_are_not_one_table_are_refused(spark, other, content, message, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"c": ["a"]})
    write_parquet(tmp_path / other, content)
    with pytest.raises(sf.SparkfeatError, match=message):
        FeatureEncoder([sf.Categorical("c")]).fit_parquet(spark, tmp_path)


@pytest.mark.slow
def test_a_damaged_file_and_an_empty_table_are_refused(spark, tmp_path):
    encoder, path = FeatureEncoder([sf.Categorical("c")]), write_parquet(tmp_path / "a.parquet", {"c": list("abc")})
    path.write_bytes(b"PAR1" + bytes(30) + path.read_bytes()[34:])
    with pytest.raises(sf.SparkfeatError, match="'c' from .*a.parquet"):
        encoder.fit_parquet(spark, tmp_path)
    with pytest.raises(sf.SparkfeatError, match="no rows"):
        encoder.fit_parquet(spark, write_parquet(path, {"c": pa.array([], pa.string())}))
