"""A fit knows an Outcome by its mark, though it is given no declaration."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from pyspark.ml import Pipeline
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import (
    EventJoiner,
    FeatureEncoder,
    FeatureScaler,
    RollingAggregator,
    VocabularyIndexer,
    infer_features,
    read_input,
)

pytestmark = pytest.mark.filterwarnings("ignore:Column 'at' is left out")

ORDERS = sf.EventTable("orders", time="at")
PAST = sf.Window(ORDERS, by="user", functions=["count"], windows=["30s"], name="past")
SOON = sf.Outcome(ORDERS, by="user", horizon="20s", name="soon")
LATER = sf.Outcome(ORDERS, by="user", horizon="60s", name="later")
RANDOM = np.random.default_rng(0)
ROWS = pa.table({"user": RANDOM.integers(0, 9, 200), "at": np.arange(200), "price": RANDOM.random(200)})
FORMS = {"arrow": lambda table: table, "pandas": pa.Table.to_pandas, "polars": pl.from_arrow}
LEAKY = [sf.Numeric("past_count_30s"), sf.Numeric("soon")]
SOUND = [sf.Numeric("past_count_30s"), sf.Label("soon", task="regression"), sf.Weight("later")]
LEFT_OUT = "it is an Outcome, and so sees the future"
PANDAS_WRITES_ATTRS = tuple(map(int, pd.__version__.split(".")[:2])) >= (2, 1)


def events_of(*entries):
    return sf.EventFeatures(entries, time="at", time_unit="s")


def joined(form, *entries):
    return events_of(*entries or (PAST, SOON, LATER)).join(FORMS[form](ROWS[:130]), {"orders": ROWS})


def refusal(column="soon"):
    return pytest.raises(sf.SparkfeatError, match=f"'{column}', which is an Outcome .* one with a new name")


@pytest.mark.parametrize(
    ("form", "change"),
    [
        ("arrow", lambda table: table.filter(pc.field("at") > 5).sort_by("user")[3:].drop(["price"])),
        ("arrow", lambda table: table.to_batches()[0]),
        ("arrow", lambda table: table.to_reader()),
        ("arrow", ds.dataset),
        ("pandas", lambda df: df[df["at"] > 5].dropna().sample(frac=0.9, random_state=0).iloc[3:].assign(one=1)),
        ("pandas", lambda df: pd.concat([df[:50], df[80:]])[["past_count_30s", "soon", "later"]]),
        ("polars", lambda df: df.filter(pl.col("at") > 5).sort("user")[3:].drop("price").with_columns(one=1)),
        ("polars", lambda df: df.lazy().select("past_count_30s", "soon", "later")),
    ],
)
def test_a_fit_refuses_an_outcome_as_an_input(form, change):
    with refusal():
        sf.fit(LEAKY, change(joined(form)))
    assert list(sf.fit(SOUND, change(joined(form))).layout.targets) == ["soon"]


def test_a_target_encoding_learns_only_from_an_outcome_that_is_a_label():
    sf.fit([sf.TargetEncoded("user", target="soon"), sf.Numeric("price"), *SOUND], joined("pandas"))
    with refusal("later"):
        sf.fit([sf.TargetEncoded("user", target="later"), *SOUND], joined("pandas"))


@pytest.mark.parametrize("form", FORMS)
def test_inference_leaves_out_each_outcome_but_the_label(form):
    inferred = sf.infer_features(joined(form), label="soon")
    assert (inferred.left_out["later"], inferred[-1].column) == (LEFT_OUT, "soon")
    assert "past_count_30s" in inferred.reasons
    sf.fit(inferred, joined(form))


@pytest.mark.parametrize("form", FORMS)
def test_a_second_join_keeps_the_marks_of_the_first(form):
    wide = sf.Window(ORDERS, by="user", functions=["count"], windows=list(range(1, 9)))
    twice = events_of(wide, LATER).join(joined(form, SOON), {"orders": ROWS})
    for column in ("soon", "later"):
        with refusal(column):
            sf.fit([sf.Numeric(column)], twice)


def test_marks_are_stored_in_parquet_and_delta(tmp_path):
    pq.write_table(joined("arrow"), tmp_path / "arrow.parquet")
    write_deltalake(tmp_path / "delta", joined("arrow"))
    tables = [tmp_path / "arrow.parquet", tmp_path / "delta", pq.read_table(tmp_path / "arrow.parquet")]
    if PANDAS_WRITES_ATTRS:
        joined("pandas").to_parquet(path := tmp_path / "pandas.parquet")
        tables += [path, pd.read_parquet(path), pq.read_table(path)]
    again = sf.Window(ORDERS, by="user", functions=["count"], windows=[3])
    for table in tables:
        for data in (table, events_of(again).join(table, {"orders": ROWS})):
            with refusal():
                sf.fit(LEAKY, data)
        with refusal():
            sf.fit(LEAKY, table, null_values=["-"])
        assert sf.infer_features(table).left_out["soon"] == LEFT_OUT
    with refusal("SOON"):
        sf.fit([sf.Numeric("SOON")], tmp_path / "arrow.parquet")


def test_other_values_have_no_mark():
    table, frame = joined("arrow"), joined("pandas")
    sf.fit(LEAKY, table.set_column(table.column_names.index("soon"), "soon", table["price"]))
    sf.fit([sf.Numeric("other")], frame.assign(other=frame["price"]))
    with refusal("renamed"):
        sf.fit([sf.Numeric("renamed")], table.select(["soon"]).rename_columns(["renamed"]))


@pytest.mark.parametrize("form", FORMS)
def test_a_later_join_may_give_the_name_to_a_column_of_the_past(form):
    ahead = joined(form, sf.Outcome(ORDERS, by="user", horizon="20s", name="past_count_30s"))
    rows = ahead.select(ROWS.column_names) if form != "pandas" else ahead[ROWS.column_names]
    assert sf.fit(LEAKY[:1], events_of(PAST).join(rows, {"orders": ROWS})).numeric_names == ["past_count_30s"]


def test_a_join_marks_neither_its_rows_nor_an_unrelated_frame():
    rows = ROWS.to_pandas()
    events_of(SOON).join(rows, {"orders": ROWS})
    assert rows.attrs == {}
    joined("polars", SOON)
    sf.fit([sf.Numeric("soon")], pl.DataFrame({"soon": [1, 2], "flight": [3, 4]}))


@pytest.fixture
def df(spark, tmp_path):
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    return spark.read.parquet(str(tmp_path / "rows.parquet"))


@pytest.mark.slow
def test_spark_refuses_an_outcome_as_an_input(df):
    joiner = EventJoiner(events_of(PAST, SOON, LATER), {"orders": df})
    rows = joiner.transform(df).where("at < 130").drop("price").withColumn("one", F.lit(1)).limit(500)
    scaler, indexer = (stage(inputCols=["soon"], outputCols=["out"]) for stage in (FeatureScaler, VocabularyIndexer))
    for stage in (FeatureEncoder(LEAKY), scaler, indexer):
        with refusal():
            stage.fit(rows)
    with refusal("renamed"):
        FeatureEncoder([sf.Numeric("renamed")]).fit(rows.withColumnRenamed("soon", "renamed"))
    # The same mark, on rows that need no join at each pass.
    same = df.select(F.col("at").alias("soon", metadata=rows.schema["soon"].metadata), "price")
    assert infer_features(same).left_out == {"soon": LEFT_OUT}
    FeatureEncoder([sf.Numeric("price"), SOUND[1]]).fit(same)
    FeatureEncoder([sf.Numeric("soon")]).fit(same.withColumn("soon", F.col("price") * 2))


@pytest.mark.slow
def test_a_mark_passes_through_the_stages_of_a_pipeline(df):
    def joiner(*entries):
        return EventJoiner(events_of(*entries), {"orders": df})

    by_price = sf.Window(ORDERS, by="at", functions=["count"], windows=[3])
    rolling = RollingAggregator(["user"], "day", inputCols=["price"], functions=["sum"], windows=["9s"])
    scaler = FeatureScaler(inputCols=["price"], outputCols=["scaled"])
    stages = [joiner(SOON), joiner(PAST, by_price), joiner(LATER), rolling, scaler, FeatureEncoder(LEAKY)]
    with refusal():
        Pipeline(stages=stages).fit(df.withColumn("day", F.timestamp_seconds("at")))


@pytest.mark.slow
def test_marks_cross_between_the_engines_in_files(spark, df, tmp_path):
    EventJoiner(events_of(PAST, SOON), {"orders": df}).transform(df).write.parquet(str(tmp_path / "spark"))
    pq.write_table(joined("arrow"), tmp_path / "arrow.parquet")
    write_deltalake(tmp_path / "delta", joined("arrow"))
    files = [tmp_path / "spark", tmp_path / "arrow.parquet"]
    if PANDAS_WRITES_ATTRS:
        joined("pandas").to_parquet(tmp_path / "pandas.parquet")
        files.append(tmp_path / "pandas.parquet")
    encoder = FeatureEncoder(LEAKY)
    for path in files:
        with refusal():
            encoder.fit_parquet(spark, path)
    for path in [*files, tmp_path / "delta"]:
        with refusal():
            encoder.fit(read_input(spark, path, sql="SELECT * FROM input WHERE at > 5"))
    with refusal():
        encoder.fit(spark.read.parquet(str(tmp_path / "spark")))
    for data in (tmp_path / "spark", pq.read_table(tmp_path / "spark")):
        with refusal():
            sf.fit(LEAKY, data)


@pytest.mark.parametrize("form", FORMS)
def test_a_later_join_reads_an_outcome_only_once_it_is_known(form):
    def mean_of_outcomes(table):
        return events_of(sf.Window(table, by="user", column="soon", functions=["mean"], windows=["all"]))

    with pytest.raises(sf.SparkfeatError, match="reads 'soon' of the table 'orders', which is an Outcome.*known_at"):
        mean_of_outcomes(ORDERS).join(ROWS, {"orders": joined(form)})
    keyed = sf.Window(ORDERS, by={"soon": "user"}, functions=["count"], windows=["all"])
    with pytest.raises(sf.SparkfeatError, match="reads 'soon', which is an Outcome"):
        events_of(keyed).join(joined(form), {"orders": ROWS})

    settled = joined("arrow").append_column("settled", pc.add(ROWS["at"][:130], 20))
    known = mean_of_outcomes(sf.EventTable("orders", time="at", known_at="settled")).join(ROWS, {"orders": settled})
    assert known["soon_by_user_mean_all"][:21].null_count == 21
