import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.feature import StandardScaler, StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.fitting import plan
from sparkfeat.spark import FeatureEncoder, FeatureEncoderModel
from tests.helpers import fit


def count_jobs(spark, work):
    context, group = spark.sparkContext, f"group-{id(work)}-{np.random.default_rng().integers(10**9)}"
    context.setJobGroup(group, "")
    try:
        work()
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    return len(context.statusTracker().getJobIdsForGroup(group))


def test_ids_and_numbers_equal_those_of_spark_ml(spark):
    df = spark.range(500).selectExpr("concat('k', id * id % 37) c", "id % 11 i", "exp(sin(id) * 4) n", "id")
    df = VectorAssembler(inputCols=["n", "id"], outputCol="v").transform(df)
    df = StringIndexer(inputCols=["c", "i"], outputCols=["ci", "ii"]).fit(df).transform(df)
    df = StandardScaler(inputCol="v", outputCol="scaled", withMean=True).fit(df).transform(df)
    rows = FeatureEncoder([sf.Categorical("c"), sf.Categorical("i"), sf.Numeric("v")]).fit(df).transform(df).collect()
    assert [row.encoded.x_cat for row in rows] == [[row.ci + 3, row.ii + 3] for row in rows]
    np.testing.assert_allclose([r.encoded.x_num for r in rows], [r.scaled.toArray() for r in rows], rtol=2e-7)


def test_the_fit_does_not_depend_on_partitioning(spark):
    features = [sf.Categorical("c", max_size=3, oov_buckets=2), sf.Numeric("n", scale="robust")]
    df = spark.range(10).selectExpr("id % 5 c", "id / 7 n")
    one, seven = (FeatureEncoder(features).fit(df.repartition(n)).fitted for n in (1, 7))
    assert one._to_files() == seven._to_files()
    assert one.decode("c", [4, 5, 6]).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_neither_jobs_nor_passes_grow_with_the_columns(spark):
    seen = spark.sparkContext.accumulator(0)

    def count_rows(batches):
        for batch in batches:
            seen.add(batch.num_rows)
            yield batch

    def jobs(columns):
        df = spark.range(20).mapInArrow(count_rows, "id long").selectExpr(*(f"id + {n} c{n}" for n in range(columns)))
        features = [(sf.Numeric if n % 2 else sf.Categorical)(f"c{n}") for n in range(columns)]
        return count_jobs(spark, lambda: FeatureEncoder(features).fit(df))

    assert jobs(2) == jobs(200) <= 3
    assert seen.value == 2 * 20


def test_the_cut_happens_before_the_driver(spark, monkeypatch):
    received, unpack = [], plan.unpack
    monkeypatch.setattr(plan, "unpack", lambda packets: [received.append(t[1]) or t for t in unpack(packets)])
    fitted = FeatureEncoder([sf.Categorical("id", max_size=1000)]).fit(spark.range(200_000)).fitted
    assert fitted.cardinalities == {"id": 1003}
    assert 1000 <= sum(map(len, received)) < 1020


@pytest.mark.parametrize(
    ("feature", "message"),
    [(sf.Categorical("tail_num"), "'tail_num'.*Did you mean 'tailnum'"), (sf.Numeric("tailnum"), "'tailnum'.*string")],
)
def test_a_wrong_column_is_refused_before_any_job(spark, feature, message):
    def attempt():
        with pytest.raises(sf.SparkfeatError, match=message):
            FeatureEncoder([feature]).fit(spark.range(3).selectExpr("string(id) tailnum"))

    assert count_jobs(spark, attempt) == 0


@pytest.mark.parametrize(
    ("feature", "rows", "message"),
    [(sf.Categorical("c"), 3, "'c'.*0.25"), (sf.Numeric("c"), 0, "no rows")],
)
def test_bad_data_gives_our_own_error(spark, feature, rows, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        FeatureEncoder([feature]).fit(spark.range(rows).selectExpr("double(0.25) c"))


@pytest.mark.parametrize("twin", ["other", "BIG"])  # Names that differ by case alone take the route of Spark 3.5.
def test_transform_keeps_every_row_and_column(spark, twin):
    rows = [(2**53, "x", Vectors.dense(1, 2), {"k": [1]}), (2**53 + 1, None, Vectors.sparse(2, {}), None)]
    df = spark.createDataFrame([*rows, (None, "z", None, {})], ["big", twin, "v", "m"])
    model = FeatureEncoder([sf.Categorical("big"), sf.Numeric("v", scale="none")], outputCol="out").fit(df)
    result = model.transform(df)
    assert result.columns == [*df.columns, "out"]
    assert [row[:-1] for row in result.collect()] == [tuple(row) for row in df.collect()]
    assert [tuple(row.out) for row in result.collect()] == [([3], [1, 2]), ([4], [0, 0]), ([1], [0.5, 1])]


def test_y_is_left_out_without_the_label_column(spark):
    fitted = fit([sf.Categorical("id"), sf.Label("l", task="binary")], {"id": [0, 1], "l": [0, 1]})
    rows = FeatureEncoderModel.from_fitted(fitted).transform(spark.range(3)).collect()
    assert [row.encoded.asDict() for row in rows] == [{"x_cat": [3]}, {"x_cat": [4]}, {"x_cat": [2]}]


def test_an_output_column_is_never_overwritten(spark):
    model = FeatureEncoderModel.from_fitted(fit([sf.Numeric("id")], {"id": [1]}))
    with pytest.raises(sf.SparkfeatError, match="'encoded' is there already"):
        model.transform(spark.range(1).withColumn("encoded", F.lit(1)))


def test_a_table_that_is_no_dataframe_is_refused():
    with pytest.raises(sf.SparkfeatError, match="must be a Spark DataFrame"):
        FeatureEncoder([sf.Numeric("n")]).fit(pa.table({"n": [1]}))


def test_a_stored_table_with_vectors_or_collated_text_is_transformed(spark, tmp_path):
    df = spark.createDataFrame([("a", Vectors.dense(1, 2))], ["c", "v"])
    others = ["v", "array(v)", *(["c COLLATE UTF8_LCASE"] if hasattr(F, "collate") else [])]
    model = FeatureEncoderModel.from_fitted(fit([sf.Categorical("c")], {"c": ["a"]}))
    for number, other in enumerate(others):
        df.selectExpr("c", f"{other} AS other").write.parquet(path := str(tmp_path / str(number)))
        stored = spark.read.parquet(path)
        assert model.transform(stored).collect() == [("a", stored.first().other, ([3],))]
