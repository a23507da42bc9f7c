"""Durations count as seconds, and a time of day has the parts that need no date."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparkfeat as sf
from tests.onnx.feeding import graph_encoder

SECONDS = [90, -1.5, None, 3 * 86_400]
WAITS = [None if seconds is None else datetime.timedelta(seconds=seconds) for seconds in SECONDS]
DURATIONS = {
    "python": WAITS,
    "mixed classes": [pd.Timedelta(WAITS[0]), WAITS[1], pd.NaT, WAITS[3]],
    "pandas": pd.Series(WAITS, dtype="timedelta64[ns]"),
    "polars": pl.Series(WAITS),
    **{unit: pa.array(WAITS, pa.duration(unit)) for unit in ("ms", "us", "ns")},
}
WAIT = [sf.Numeric("wait", scale="none", fill=0), sf.Bucketized("wait", bins=[0, 90], name="band")]

TIMES = [datetime.time(6), datetime.time(18, 30), None, datetime.time(0, 5)]
TIMES_OF_DAY = {
    "python": TIMES,
    "pandas": pd.Series([*TIMES[:2], np.nan, TIMES[3]]),
    "polars": pl.Series(TIMES),
    "time32": pa.array(TIMES, pa.time32("s")),
    "time64": pa.array(TIMES, pa.time64("ns")),
    "minutes": ["06:00", "18:30", None, "00:05"],
    "seconds": ["06:00:00", "18:30:00.000", None, "0:05:00"],
    "halves of the day": ["6:00 AM", "6:30pm", None, "12:05 am"],
}
OPENS = sf.Timestamp("opens", parts=["hour", "minute", "time_of_day"])


def assert_waits(batch):
    assert batch["x_num"][:, 0].tolist() == [90, -1.5, 0, 259_200]
    assert batch["x_cat"][:, 0].tolist() == [4, 2, 1, 4]


def assert_times(batch):
    assert batch["x_cat"].tolist() == [[2 + 6, 2], [2 + 18, 2 + 30], [1, 1], [2, 2 + 5]]
    np.testing.assert_allclose(batch["x_num"][[0, 2]], [[1, 0], [0, 0]], atol=1e-6)


def row_by_row(fitted, column, values):
    batches = [fitted.encode([{column: value}]) for value in values]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


@pytest.mark.parametrize("form", DURATIONS)
def test_a_duration_counts_as_its_seconds(form):
    rows = {"wait": DURATIONS[form]}
    fitted = sf.fit(WAIT, rows)
    assert_waits(fitted.encode(rows))
    assert_waits(row_by_row(fitted, "wait", WAITS))
    assert sf.infer_features(rows) == [sf.Numeric("wait", scale="quantile", missing_flag=True)]


@pytest.mark.parametrize("feature", [*WAIT, sf.Label("wait", task="regression")])
@pytest.mark.parametrize("rows", [1, 2])
def test_durations_and_plain_numbers_do_not_stand_for_each_other(feature, rows):
    for fitted_on, served in [(WAITS, SECONDS), (SECONDS, WAITS)]:
        with pytest.raises(sf.SparkfeatError, match=r"'wait' was fitted as .* A plain number has no unit"):
            sf.fit([feature], {"wait": fitted_on[:2]}).encode({"wait": served[:rows]})


def test_numpy_durations_in_days_count_as_their_seconds():
    rows = {"wait": np.array([2, "NaT"], "timedelta64[D]")}
    assert sf.fit(WAIT, rows).encode(rows)["x_num"].tolist() == [[172_800], [0]]


def test_a_duration_is_a_label_in_seconds():
    rows = {"shop": ["a", "b"], "wait": WAITS[:2]}
    fitted = sf.fit(sf.infer_features(rows, label="wait"), rows)
    np.testing.assert_allclose(fitted.decode_label(fitted.encode(rows)["y"]), [90, -1.5], atol=1e-4)


@pytest.mark.parametrize("form", TIMES_OF_DAY)
def test_a_time_of_day_has_the_parts_of_the_clock(form):
    rows = {"opens": TIMES_OF_DAY[form]}
    fitted = sf.fit([OPENS], rows)
    assert_times(fitted.encode(rows))
    assert_times(row_by_row(fitted, "opens", TIMES))
    assert sf.infer_features(rows) == [sf.Timestamp("opens", parts=["hour", "time_of_day"])]
    with pytest.raises(sf.SparkfeatError, match=r"'opens' holds .* with no date"):
        sf.fit([sf.Timestamp("opens", parts=["hour", "weekday"])], rows)


def test_times_of_day_in_a_csv_file_are_inferred_and_fitted(tmp_path):
    (tmp_path / "a.csv").write_text("opens,shop\n06:00,a\n18:30,b\n,a\n0:05,b\n")
    assert sf.infer_features(tmp_path / "a.csv")[0] == sf.Timestamp("opens", parts=["hour", "time_of_day"])
    assert_times(sf.fit([OPENS], tmp_path / "a.csv").encode(pd.read_csv(tmp_path / "a.csv")))


@pytest.mark.parametrize("texts", [["08:15", "25:30"], ["08:15", "13:00 pm"], ["16:9", "4:3"]])
def test_text_that_is_not_all_times_of_day_stays_categories(texts):
    assert sf.infer_features({"ratio": texts}) == [sf.Categorical("ratio")]


def test_lists_of_durations_and_of_times_of_day_are_sequences():
    rows = {"waits": [WAITS[:2], WAITS[3:]], "stops": [TIMES[:1], TIMES[1:]]}
    batch = sf.fit(sf.infer_features(rows), rows).encode(rows)
    assert batch["waits_length"].tolist() == [2, 1]
    np.testing.assert_allclose(batch["stops"][0, 0], [1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        (WAIT[0], [WAITS[0], 5], "'wait' holds 5. Give only durations"),
        (OPENS, [datetime.time(6, tzinfo=datetime.UTC)], "only times of day with no zone"),
        (OPENS, ["06:00", "24:30"], "'opens' holds '24:30'"),
        (sf.Categorical("wait"), WAITS, "holds duration. Declare it Numeric or Bucketized"),
        (sf.Categorical("opens"), TIMES, "holds time_of_day. Declare it a Timestamp"),
    ],
)
def test_what_cannot_be_read_is_refused(feature, values, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.fit([feature], {feature.column: values})


@pytest.mark.parametrize("values", [TIMES, ["06:00"]])
def test_a_time_of_day_is_refused_where_the_fitted_times_had_a_zone(values):
    with pytest.raises(sf.SparkfeatError, match="fitted on times with a zone"):
        sf.fit([OPENS], {"opens": ["2024-07-01T16:00:00Z"]}).encode({"opens": values})


def test_a_raw_graph_takes_seconds_and_times_of_day_as_text():
    assert_waits(graph_encoder(sf.fit(WAIT, {"wait": WAITS}))({"wait": SECONDS}))
    assert_times(graph_encoder(sf.fit([OPENS], {"opens": TIMES}))({"opens": TIMES_OF_DAY["seconds"]}))


@pytest.mark.slow
def test_an_interval_in_spark_has_the_values_of_a_duration(spark, tmp_path):
    from sparkfeat.spark import FeatureEncoder, infer_features, read_input
    from sparkfeat.torch import Loader

    rows = list(zip(WAITS, TIMES_OF_DAY["minutes"], strict=True))
    df = spark.createDataFrame(rows, "wait interval day to second, opens string").coalesce(1)
    local = {"wait": WAITS, "opens": TIMES}
    features = infer_features(df)
    model = FeatureEncoder(features=features).fit(df)
    expected = sf.fit(features, local)

    assert features == sf.infer_features(local)
    assert model.fitted.fingerprint == expected.fingerprint
    encoded = model.transform(df).select(f"{model.getOutputCol()}.x_num").collect()
    assert [row.x_num for row in encoded] == expected.encode(local)["x_num"].tolist()

    df.write.parquet(str(tmp_path / "rows"))
    for fitted in (
        sf.fit(sf.infer_features(tmp_path / "rows"), tmp_path / "rows"),
        FeatureEncoder(features=features).fit_parquet(spark, tmp_path / "rows").fitted,
        FeatureEncoder(features=features).fit(read_input(spark, tmp_path / "rows", features)).fitted,
    ):
        assert fitted.fingerprint == expected.fingerprint
    [batch] = Loader(tmp_path / "rows", expected, batch_size=4)
    assert batch["x_num"].tolist() == expected.encode(local)["x_num"].tolist()
