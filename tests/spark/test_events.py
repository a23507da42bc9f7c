"""`History` and `RollingAggregator` on Spark. tests/events holds their arithmetic against brute force at length."""

import random

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import Vectors

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, History, RollingAggregator
from tests.events import brute_force
from tests.helpers import slow_but_first

FUNCTIONS = ["count", "sum", "mean", "min", "max", "time_since_last"]
WINDOWS = ["30m", "1d"]
CHANGES_OF_CLOCKS = [1_710_054_000, 1_730_613_600]  # In New York, in 2024.
TIMES = {
    "timestamp": "timestamp_seconds({})",
    "ntz": "TIMESTAMP_NTZ '1970-01-01' + make_dt_interval(0, 0, int({0} DIV 60), {0} % 60)",
    "ms": "{} * 1000",
    "ns": "{} * 1000000000",
    "s": "double({})",
}


def random_events(seed):
    choose = random.Random(seed)
    events = []
    for number in range(150):
        time = choose.choice(CHANGES_OF_CLOCKS) + 600 * choose.randint(-12, 12) + 86_400 * choose.randint(0, 1)
        event = {"key": choose.choice("aab"), "time": time, "known": time + 600 * choose.randint(-3, 4)}
        event["value"] = choose.choice([float("nan"), *range(-3, 9)]) / 4
        events.append(
            {"number": number} | {name: None if choose.random() < 0.05 else one for name, one in event.items()}
        )
    return events


def as_dataframe(spark, events, kind="timestamp"):
    df = spark.createDataFrame(events, "number long, key string, time long, known long, value double").repartition(3)
    return df.selectExpr(
        "number", "key", "value", *(f"{TIMES[kind].format(name)} AS {name}" for name in ("time", "known"))
    )


@pytest.fixture
def new_york(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.parametrize(
    ("kind", "known_at", "delay", "looks_up"),
    slow_but_first(
        [
            ("timestamp", None, 0, False),
            ("timestamp", "known", 1200, False),
            ("ntz", "known", 0, True),
            ("ms", None, 1200, False),
            ("ns", None, 1200, True),
            ("s", "known", 600, False),
        ]
    ),
)
def test_the_stages_equal_brute_force_when_the_clocks_change(spark, new_york, kind, known_at, delay, looks_up):
    events = random_events(f"{kind} {delay}")
    df = as_dataframe(spark, events, kind)
    options = {"keyCols": ["key"], "timeCol": "time", "knownAtCol": known_at, "delay": f"{delay}s"}
    options["timeUnit"] = None if kind in ("timestamp", "ntz") else kind
    rolling = RollingAggregator(inputCols=["value"], functions=FUNCTIONS, windows=WINDOWS, **options)
    history = History(inputCol="value", outputCol="latest", maxLength=3, **options)
    rows = random_events("other") if looks_up else events
    if looks_up:
        result = history.lookup(rolling.lookup(as_dataframe(spark, rows, kind).drop("value", "known"), df), df)
    else:
        result = history.transform(rolling.transform(df))

    table = sf.EventTable("events", "time", known_at)
    window = sf.Window(table, "key", column="value", functions=FUNCTIONS, windows=WINDOWS)
    recent = sf.Recent(table, "key", columns=["value"], max_length=len(events))
    same = sf.EventFeatures([window, recent], "time", delay=f"{delay}s")
    found = sorted(result.select("number", "latest", *rolling.getOutputCols()).collect())
    for row, (number, latest, *aggregates) in zip(brute_force.join(same, rows, {"events": events}), found, strict=True):
        assert (number, latest) == (row["number"], [value for value in row["events_value"] if value is not None][-3:])
        assert aggregates == [row[name] for name in same.columns[:-2]]


def test_an_event_that_was_known_early_is_not_seen_at_its_own_time(spark):
    times = [(100, 40), (100, 100), (101, 101)]
    events = [
        {"number": n, "key": "a", "time": time, "known": known, "value": 1.0 + n}
        for n, (time, known) in enumerate(times)
    ]
    rows = History(["key"], "time", "value", "latest", 5, knownAtCol="known").transform(as_dataframe(spark, events))
    assert [row.latest for row in rows.orderBy("number").collect()] == [[], [], [1, 2]]


def test_a_date_beside_finer_times_is_known_at_the_end_of_its_day(spark, new_york):
    days = "VALUES (DATE '2024-01-02', 5), (DATE '2024-01-03', 700) AS t(at, sold)"
    events = spark.sql(f"SELECT 1 AS key, * FROM {days}")
    times = ["2024-01-02 23:59:59.999999", "2024-01-03 00:00", "2024-01-03 09:00", "2024-01-04 00:00"]
    rows = spark.createDataFrame([(1, at) for at in times], "key int, at string")
    rows = rows.selectExpr("key", "CAST(at AS TIMESTAMP_NTZ) AS at")
    rolling = RollingAggregator(["key"], "at", inputCols=["sold"], functions=["sum"], windows=["1d", "7d"])
    history = History(["key"], "at", "sold", "latest", 5)
    found = sorted(history.lookup(rolling.lookup(rows, events), events).collect())
    assert [row[2:] for row in found] == [(None, None, []), (5, 5, [5]), (5, 5, [5]), (700, 705, [5, 700])]
    assert [row[-2:] for row in sorted(rolling.transform(events).collect())] == [(None, None), (5, 5)]

    returns = rows.selectExpr("*", "DATE '2024-01-03' AS returned", "hour(at) AS sold")
    found = sorted(history.setKnownAtCol("returned").transform(returns).collect())
    assert [row.latest for row in found] == [[], [], [], [0, 9, 23]]
    with pytest.raises(
        sf.SparkfeatError, match="'at' of the table 'events' holds dates.*with a zone.*convert_timezone"
    ):
        rolling.lookup(rows.selectExpr("key", "timestamp(at) AS at"), events)


def test_times_in_another_unit_are_refused(spark):
    def at(expression):
        return spark.range(3).selectExpr("1 AS key", f"{expression} AS at")

    seconds, milliseconds = at("1700000000 + id"), at("1700000000000 + id")
    rolling = RollingAggregator(["key"], "at", delay="2h", inputCols=["key"], functions=["count"], windows=["1d"])
    with pytest.raises(sf.SparkfeatError, match="'at' .* holds 17.*timeUnit='us' is past the year 9999.*like 'ns'"):
        rolling.setTimeUnit("us").transform(at("1700000000000000000 + id"))
    with pytest.raises(sf.SparkfeatError, match="timeUnit is 'ms', but column 'at' .* holds 1700000000,.*timeUnit='s'"):
        rolling.setTimeUnit("ms").transform(seconds)
    with pytest.raises(
        sf.SparkfeatError, match="different units.*'at' of the table 'events'.*'s'.*'at' of the rows.*'ms'"
    ):
        History(["key"], "at", "key", "latest", 5).lookup(milliseconds, seconds)
    assert rolling.lookup(seconds, at("id * 845000000")).first().key_count_1d_by_key == 1


@pytest.mark.slow
def test_other_columns_pass_through_and_a_history_of_structs_feeds_sequences_in_a_saved_pipeline(spark, tmp_path):
    rows = [
        (day, {"id": 7, "shop": "a"}, {"item": item, "price": price})
        for day, item, price in [(1, "x", 2), (2, "y", 4), (3, "z", 0)]
    ]
    df = spark.createDataFrame(
        rows, "n int, user struct<id: long, shop: string>, sale struct<item: string, price: int>"
    )
    df = df.selectExpr("*", "date_add(DATE '2024-07-01', n) AS `the.day`", "map('k', n) AS N2", "n AS n2")
    df = df.crossJoin(spark.createDataFrame([(Vectors.dense(1, 2),)], ["vector"]))
    keys = ["user.id", "user.shop"]
    stages = [
        History(keys, "the.day", "sale", "sales", 2, knownAtCol="the.day"),
        RollingAggregator(keys, "the.day", inputCols=["sale.item"], functions=["count"], windows=["1d"]),
        FeatureEncoder(
            [sf.Sequence(sf.Categorical("sales.item")), sf.Sequence(sf.Numeric("sales.price", scale="none"))]
        ),
    ]
    Pipeline(stages=stages).fit(df).save(str(tmp_path / "model"))
    model = PipelineModel.load(str(tmp_path / "model"))
    found = sorted(model.transform(df).collect(), key=lambda row: row.n)
    assert [row[: len(df.columns)] for row in found] == [tuple(row) for row in sorted(df.collect())]
    assert [row["sale.item_count_1d_by_user.id_user.shop"] for row in found] == [0, 1, 1]
    assert (found[2].encoded.sales_item, found[2].encoded.sales_price) == ([3, 4], [2, 4])


def test_no_rows_or_no_events_are_no_fault(spark):
    df = as_dataframe(spark, random_events(0)[:3])
    rolling = RollingAggregator(["key"], "time", inputCols=["value"], functions=["count", "max"], windows=["1h"])
    assert rolling.lookup(df.limit(0), df).count() == 0
    assert [row[-2:] for row in rolling.lookup(df, df.limit(0)).collect()] == [(0, None)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": ["10 minutes"]}, "Each of windows must be a whole number and one of the units"),
        ({"windows": ["1M"]}, "but is '1M'"),
        ({"windows": ["0s"]}, "must be above 0"),
        ({"windows": None}, "needs windows"),
        ({"delay": "-1h"}, "delay must be a whole number"),
        ({"functions": ["median"]}, "Each of functions must be one of"),
        ({"timeCol": "text"}, "'text' of the rows must hold timestamps or dates, but holds the text 'a'"),
        ({"timeCol": "id"}, "give timeUnit"),
        ({"knownAtCol": "clock"}, "holds times with a zone, but column 'clock' .* holds times with no zone"),
        ({"inputCols": ["text"]}, "'text' .* must hold numbers for 'sum'"),
        ({"keyCols": ["list"]}, "'list' of the rows must hold one value a row"),
        ({"keyCols": ["txet"]}, "Did you mean 'text'"),
    ],
)
def test_bad_input_is_refused_before_any_job(spark, options, message):
    columns = ["id", "'a' AS text", "array(1) AS list", "TIMESTAMP_NTZ '2024-07-01' AS clock"]
    df = spark.range(1).selectExpr(*columns, "timestamp(raise_error('A job ran')) AS at")
    good = {"keyCols": ["id"], "timeCol": "at", "inputCols": ["id"], "functions": ["sum"], "windows": ["1h"]}
    with pytest.raises(sf.SparkfeatError, match=message):
        RollingAggregator(**good | options).transform(df)


def test_keys_of_other_types_in_the_rows_and_the_events_are_refused(spark):
    events = spark.sql("SELECT 7 AS user, 1 AS at")
    with pytest.raises(sf.SparkfeatError, match="'user' holds string in the rows, but int32 in the table 'events'"):
        History(["user"], "at", "at", "latest", 1).lookup(events.selectExpr("'7' AS user", "at"), events)
