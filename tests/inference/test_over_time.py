"""Inference on rows over time: the columns of event features, histories, and what the future will not repeat."""

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from sparkfeat.spark import EventJoiner, infer_features
from tests.inference.test_measuring import encodings, shop_rows

N = 1_500
ORDERS = sf.EventTable("orders", time="at")
EVENTS = sf.EventFeatures(
    [
        sf.Window(ORDERS, by="user_id", functions=["count"], windows=[3, "7d"], name="user_id"),
        sf.Window(ORDERS, by={"item": "sku"}, column="user_id", functions=["distinct"], windows=[4], name="shop"),
        sf.Window(ORDERS, by="user_id", column="sku", functions=["last"], windows=["all"], name="before"),
        sf.Recent(ORDERS, by="user_id", columns=["sku", "quantity"], max_length=5, name="last"),
        sf.Outcome(ORDERS, by="user_id", horizon="1d", name="soon"),
    ],
    time="at",
)


def orders(days=60):
    random = np.random.default_rng(0)
    at = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(days * 86_400, size=N), "s")
    columns = {"user_id": 60, "sku": 40, "quantity": 4, "y": 2}
    return pd.DataFrame({"at": at} | {name: random.integers(count, size=N) for name, count in columns.items()})


def rows_of(table):
    return table.rename(columns={"sku": "item"}).drop(columns="quantity")


def by_name(features):
    return {feature.name: feature for feature in features}


def test_the_declaration_says_what_its_columns_hold():
    joined = EVENTS.join(rows_of(orders()), {"orders": orders()})
    joined.attrs.clear()
    features = sf.infer_features(joined, label="y", events=EVENTS)
    found = by_name(features)
    assert {found[name].kind for name in ("user_id_count_3", "user_id_count_7d", "shop_distinct_4")} == {"numeric"}
    assert found["item"] == sf.Categorical("item", vocabulary="item")
    assert found["before_last_all"] == sf.Categorical("before_last_all", vocabulary="item")
    assert found["last_sku"] == sf.Sequence(sf.Categorical("last_sku", vocabulary="item"), max_length=5)
    for name in ("last_quantity", "last_age"):
        assert found[name] == sf.Sequence(sf.Numeric(name, scale="quantile"), max_length=5, in_step_with="last_sku")
    assert features.left_out == {"soon": "it is an Outcome, and so sees the future"}
    assert eval(repr(features)) == features
    EVENTS.check(sf.fit(features, joined))


@pytest.mark.slow
def test_spark_knows_the_same(spark):
    df = spark.createDataFrame(orders())
    joined = EventJoiner(EVENTS, {"orders": df}).transform(spark.createDataFrame(rows_of(orders())))
    expected = sf.infer_features(EVENTS.join(rows_of(orders()), {"orders": orders()}), label="y", events=EVENTS)
    assert infer_features(joined, label="y", events=EVENTS) == expected


def test_a_column_that_was_looked_up_by_the_label_is_left_out():
    events = sf.EventFeatures([sf.Window(ORDERS, by="y", functions=["count"], windows=["7d"], name="n")], time="at")
    features = sf.infer_features(events.join(orders(), {"orders": orders()}), label="y", events=events)
    assert "gives the row's own label away" in features.left_out["n_count_7d"]


@pytest.mark.parametrize(
    ("days", "parts"),
    [
        (3, ["hour", "time_of_day"]),
        (200, ["weekday", "hour", "time_of_day"]),
        (500, ["month", "weekday", "hour", "time_of_day"]),
    ],
)
def test_a_split_by_time_gets_only_the_parts_that_come_round_again(days, parts):
    rows = orders(days)
    born = pd.Timestamp("1950-01-01") + pd.to_timedelta(rows["user_id"] * 300, "D")
    rows = rows.assign(due=rows["at"] + pd.Timedelta("2h"), born=born, day=(rows["at"] - rows["at"].min()).dt.days)
    features = sf.infer_features(rows, label="y", time="at")
    assert list(by_name(features)["at"].parts) == list(by_name(features)["due"].parts) == parts
    assert "year" in by_name(features)["born"].parts
    assert features.left_out == {"day": "it only rises with the time, so later rows will not repeat it"}


def test_a_split_by_time_gets_no_statistic_of_later_rows():
    rows = shop_rows()
    rows["at"] = pd.date_range("2024-01-01", periods=len(rows), freq="h")
    assert encodings(sf.infer_features(rows, label="y"))
    assert not encodings(sf.infer_features(rows, label="y", time="at"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "att"}, "Column 'att' is not in the data. Did you mean 'at'"),
        ({"time": "town"}, "time is 'town', which holds string such as 'Troy'"),
        ({"events": EVENTS}, "The rows lack 'user_id_count_3', .* Give the rows that events.join"),
        ({"events": [ORDERS]}, "events must be the EventFeatures"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.infer_features(orders().assign(town="Troy"), label="y", **options)


@pytest.mark.parametrize(
    ("history", "convert", "vocabulary"),
    [
        ("history", lambda item: f"sku{item}", "item_id"),
        ("seen_items", int, "item_id"),
        ("tags", lambda item: f"t{item}", None),
    ],
)
def test_a_history_shares_the_vocabulary_of_its_item_column(history, convert, vocabulary):
    random = np.random.default_rng(1)
    items = random.integers(50, size=300)
    rows = {
        "user_id": random.integers(50, size=300),
        "item_id": items if convert is int else [f"sku{item}" for item in items],
        history: [list(map(convert, random.integers(50, size=row % 5))) for row in range(300)],
    }
    user, item, seen = features = sf.infer_features(rows)
    assert (user.vocabulary, item.vocabulary, seen.element.vocabulary) == (None, vocabulary, vocabulary)
    assert len({ids.table for ids in sf.fit(features, rows).layout.embedded}) == (2 if vocabulary else 3)


def test_columns_that_only_tell_when_a_row_was_are_left_out():
    random = np.random.default_rng(2)
    at = pd.Series(pd.date_range("2022-01-01", periods=9_000, freq="60min"))
    by_date = random.normal(size=800)[(at - at[0]).dt.days]
    rows = pd.DataFrame(
        {
            "at": at,
            "quarter": at.dt.to_period("Q").astype(str),
            "year": at.dt.year.astype("category"),
            "order_no": np.arange(9_000) // 3 + random.integers(5, size=9_000),
            "minute": at.dt.hour * 60,
            "shift": at.dt.day_of_week.astype(str),
            "date_in_month": at.dt.day,
            "y": by_date + random.normal(size=9_000),
        }
    )
    assert set(sf.infer_features(rows, label="y", time="at").left_out) == {
        "quarter",
        "year",
        "order_no",
        "date_in_month",
    }
    paydays = rows.assign(y=rows["y"] + 3 * at.dt.day.isin([1, 15]))
    assert "date_in_month" not in sf.infer_features(paydays, label="y", time="at").left_out


def test_the_time_of_a_late_label_and_a_key_whose_labels_are_in_a_window_are_left_out():
    rows = orders().assign(card_id=np.arange(N) % 1_200)
    rows["confirmed"] = rows["at"] + pd.Timedelta("7D")
    verdicts = sf.EventTable("verdicts", time="at", known_at="confirmed")
    windows = [
        sf.Window(verdicts, by=key, column="y", functions=["mean"], windows=["all"]) for key in ("card_id", "sku")
    ]
    events = sf.EventFeatures(windows, time="at")
    left_out = sf.infer_features(events.join(rows, {verdicts: rows}), label="y", events=events).left_out
    assert "became known, which is after its time" in left_out["confirmed"]
    assert "go stale. To embed it too, add sf.Categorical('card_id'" in left_out["card_id"]
    assert "sku" not in left_out
