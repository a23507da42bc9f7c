"""`EventJoiner`, against brute force and against `EventFeatures.join`."""

import contextlib
import random
import re

import pyspark
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import EventJoiner, FeatureEncoder
from tests.events import brute_force, worlds

SQL_TYPES = {"int64": "long", "string": "string", "double": "double"}
TIMES = {
    "timestamp": "timestamp_seconds({})",
    "ntz": "TIMESTAMP_NTZ '1970-01-01' + make_dt_interval(0, 0, int({0} DIV 60), {0} % 60)",
    "s": "{}",
}
ORDERS = sf.EventTable("orders", time="at")
BY_USER = sf.Window(ORDERS, "user", column="price", functions=["sum"], windows=["1h"], name="spent")
BY_ITEM = sf.Window(ORDERS, "item", functions=["count"], windows=["1h"], name="sold")
TWO_PASSES = sf.EventFeatures([BY_USER, BY_ITEM], time="at")


def as_spark(spark, tables, clock="timestamp"):
    frames = {}
    for name, records in tables.items():
        columns = worlds.COLUMNS[name]
        schema = ", ".join(f"`{column}` {SQL_TYPES[str(worlds.TYPES[column])]}" for column in columns)
        selected = [f"{TIMES[clock].format(c)} AS {c}" if c in worlds.TIME_COLUMNS else f"`{c}`" for c in columns]
        frames[name] = spark.createDataFrame(records, schema).selectExpr(*selected)
    return frames


def joined(events, rows, tables):
    result = EventJoiner(events, tables).transform(rows).select("number", *events.columns)
    return sorted((row.asDict() for row in result.collect()), key=lambda row: row["number"])


def check_a_world(spark, seed, clock, is_wide, size=60):
    events = worlds.declaration(delay=[None, "20m"][seed % 2], time_unit="s" if clock == "s" else None)
    tables = worlds.random_tables(seed, size)
    frames = as_spark(spark, tables, clock)
    found = joined(events, frames["rows"].withColumn("note", F.lit("text")) if is_wide else frames["rows"], frames)
    worlds.assert_close(found, brute_force.join(events, tables["rows"], tables), events.columns)
    assert_same_bits(found, events, tables)


def assert_same_bits(found, events, tables):
    data = worlds.as_arrow(tables)
    local = sf.EventFeatures(events.entries, time="at", delay=events.delay).join(data["rows"], data)
    assert list(map(repr, found)) == list(map(repr, local.select(["number", *events.columns]).to_pylist()))


@contextlib.contextmanager
def settings(spark, values):
    before = {name: spark.conf.get(f"spark.sql.{name}") for name in values}
    try:
        for name, value in values.items():
            spark.conf.set(f"spark.sql.{name}", value)
        yield
    finally:
        for name, value in before.items():
            spark.conf.set(f"spark.sql.{name}", value)


def orders(spark, count=4):
    """A minute apart, at the prices 1, 2, 3 and so on."""
    columns = ["'ann' AS user", "id % 2 AS item", "timestamp_seconds(id * 60) AS at", "id + 1 AS price"]
    return spark.range(count, numPartitions=1).selectExpr(*columns)


def exchanges(df):
    """The input columns of each shuffle, with their types."""
    plan = df._jdf.queryExecution().executedPlan().initialPlan()
    waiting, found = [plan], []
    while waiting:
        node = waiting.pop()
        if "Exchange" in node.nodeName():
            found.append(node.schema().catalogString())
        waiting += [node.children().apply(index) for index in range(node.children().size())]
    return found


def test_rows_get_their_features_from_two_passes(spark):
    rows = orders(spark).selectExpr("price AS number", "user", "item", "at", "'text' AS note")
    found = joined(TWO_PASSES, rows, {"orders": orders(spark)})
    assert [(row["spent_sum_1h"], row["sold_count_1h"]) for row in found] == [(None, 0), (1, 0), (3, 1), (6, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "clock", "is_wide", "zone", "partitions", "batch", "size"),
    [
        (0, "timestamp", False, "America/New_York", 1, 1, 60),
        (1, "ntz", True, "America/New_York", 3, 7, 90),
        (2, "s", True, "Asia/Kolkata", 2, 10_000, 3),
    ],
)
def test_it_equals_brute_force_and_the_local_join(spark, seed, clock, is_wide, zone, partitions, batch, size):
    values = {"session.timeZone": zone, "shuffle.partitions": partitions, "execution.arrow.maxRecordsPerBatch": batch}
    with settings(spark, values | {"adaptive.coalescePartitions.enabled": False}):
        check_a_world(spark, seed, clock, is_wide, size)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["user"], ["user", "item"]])
def test_rows_that_are_their_own_events_equal_brute_force(spark, keys):
    clicks, functions = sf.EventTable("clicks", time="at"), ["count", "std", "last", "ratio", "distinct"]
    entries = [
        sf.Window(clicks, "user", column="amount", functions=functions, windows=["1h", 3], name="own"),
        sf.Recent(clicks, keys, columns=["item", "amount"], max_length=3),
    ]
    events, rows = sf.EventFeatures(entries, time="at"), worlds.random_tables(len(keys))["rows"]
    df = as_spark(spark, {"rows": rows})["rows"]
    with settings(spark, {"execution.arrow.maxRecordsPerBatch": 5}):
        found = joined(events, df, {"clicks": df})
    worlds.assert_close(found, brute_force.join(events, rows, {"clicks": rows}), events.columns)
    assert_same_bits(found, events, {"rows": rows, "clicks": rows})


@pytest.mark.slow
def test_what_became_known_after_a_cut_changes_no_feature_before_it(spark):
    entries = [entry for entry in worlds.declaration().entries if not isinstance(entry, sf.Outcome)]
    events, cut = sf.EventFeatures(entries, time="at"), worlds.CHANGE_OF_CLOCKS
    tables, others = worlds.random_tables(3), worlds.random_tables(4)
    # A version of the cut's own time is known at the cut.
    firsts = {"orders": ("paid", cut), "clicks": ("at", cut), "prices": ("since", cut + 1)}
    changed = dict(tables)
    for name, (clock, first) in firsts.items():
        changed[name] = [event for event in tables[name] if (event[clock] or 0) < first]
        changed[name] += [event for event in others[name] if (event[clock] or 0) >= first]
    frames = as_spark(spark, changed)
    found = joined(events, frames["rows"], frames)

    data = worlds.as_arrow(tables)
    before = events.join(data["rows"], data).select(["number", *events.columns]).to_pylist()
    is_early = [(row["at"] or 0) <= cut for row in tables["rows"]]
    is_same = [old == new for old, new in zip(before, found, strict=True)]
    assert all(same for same, early in zip(is_same, is_early, strict=True) if early)
    assert any(is_early)
    assert not all(is_same)


@pytest.mark.slow
def test_a_saved_pipeline_gives_new_rows_their_current_histories(spark, tmp_path):
    path = str(tmp_path / "orders")
    orders(spark, 2).write.parquet(path)
    spark.sql("SELECT 1L AS item, 'acme' AS brand").write.option("path", str(tmp_path / "items")).saveAsTable("items")
    entries = [
        sf.Recent(ORDERS, "user", columns=["price"], max_length=3, name="last"),
        sf.AsOf(sf.EventTable("items"), "item", columns=["brand"]),
    ]
    joiner = EventJoiner(sf.EventFeatures(entries, time="at"), {ORDERS: tmp_path / "orders", "items": "default.items"})
    encoder = FeatureEncoder([sf.Sequence(sf.Numeric("last_price", scale="none"))])
    try:
        Pipeline(stages=[joiner, encoder]).fit(orders(spark)).save(str(tmp_path / "model"))
        orders(spark, 5).write.mode("overwrite").parquet(path)
        model = PipelineModel.load(str(tmp_path / "model"))
        [row] = model.transform(spark.sql("SELECT 'ann' AS user, 1 AS item, timestamp_seconds(999) AS at")).collect()
    finally:
        spark.sql("DROP TABLE items")
    assert model.stages[0].getEvents() == joiner.getEvents()
    assert (row.last_price, row.encoded.last_price, row.items_brand) == ([3, 4, 5], [3, 4, 5], "acme")


@pytest.mark.slow
def test_saving_a_dataframe_table_is_refused_before_anything_is_deleted(spark, tmp_path):
    (tmp_path / "kept").write_text("an earlier model")
    joiner = EventJoiner(TWO_PASSES, {"orders": orders(spark)})
    with pytest.raises(sf.SparkfeatError, match="the table 'orders' is a DataFrame"):
        joiner.write().overwrite().save(str(tmp_path))
    assert (tmp_path / "kept").exists()


@pytest.mark.slow
def test_entries_with_the_same_keys_share_a_shuffle_and_a_wide_column_is_in_only_one(spark):
    clicks = sf.EventTable("clicks", time="at")
    by_user = [BY_USER, sf.Recent(ORDERS, "user", columns=["item"], max_length=2)]
    by_user.append(sf.Window(clicks, "user", functions=["count"], windows=["all"]))
    tables = {"orders": orders(spark), "clicks": orders(spark, 9)}
    narrow = spark.range(9, numPartitions=2).selectExpr("string(id) AS user", "id AS item", "timestamp_seconds(id) at")
    wide = narrow.selectExpr("*", "map(user, item) AS payload")

    def shuffles(entries, rows):
        return exchanges(EventJoiner(sf.EventFeatures(entries, time="at"), tables).transform(rows))

    assert len(shuffles(by_user, wide)) == 1
    assert len(shuffles([by_user[0], BY_ITEM, *by_user[1:]], narrow)) == 2
    assert sum("map<" in columns for columns in shuffles([*by_user, BY_ITEM], wide)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("entries", [[BY_USER], [BY_USER, BY_ITEM]], ids=["carried", "joined back"])
def test_the_rows_columns_come_back_unchanged(spark, entries):
    columns = ["user", "item", "at", "map('k', array(price, NULL)) AS `a.b`", "price AS `x``y`", "-price AS `X``Y`"]
    columns += ["double('nan') AS nan", "-0.0D AS zero", "NULL AS nothing", "named_struct('a b', 1.50) AS nested"]
    columns += ["INTERVAL 3 DAYS AS span", "binary('b') AS bytes", "TIMESTAMP_NTZ '2024-11-03 01:30:00' AS local"]
    if not pyspark.__version__.startswith("3."):
        columns[0] = "collate(if(price = 4, 'ANN', user), 'UTF8_LCASE') AS user"
    rows = orders(spark).selectExpr(*columns).withMetadata("item", {"comment": "kept"})
    rows = rows.crossJoin(spark.createDataFrame([(Vectors.sparse(3, {1: 2.0}),)], ["vector"]))
    result = EventJoiner(sf.EventFeatures(entries, time="at"), {"orders": orders(spark)}).transform(rows)

    def described(df):
        return [(field.name, field.dataType, field.metadata) for field in df.schema][: len(rows.columns)]

    found = result.orderBy("at").collect()
    assert described(result) == described(rows)
    assert [repr(row[: len(rows.columns)]) for row in found] == [repr(tuple(row)) for row in rows.collect()]
    # Keys match by their bytes, whatever their collation.
    assert [row.spent_sum_1h for row in found] == [None, 1, 3, 6 if found[3].user == "ann" else None]


@pytest.mark.slow
def test_rows_that_differ_between_two_reads_get_the_right_values_or_an_error(spark):
    second = F.udf(lambda: random.SystemRandom().randrange(1, 240), "long").asNondeterministic()
    narrow = orders(spark, 30).select("user", "item", F.timestamp_seconds(second()).alias("at"))
    joiner = EventJoiner(TWO_PASSES, {"orders": orders(spark)})
    found = joiner.transform(narrow).selectExpr("unix_seconds(at)", "spent_sum_1h").collect()
    assert len(found) == 30
    assert all(spent == [1, 3, 6, 10][(at - 1) // 60] for at, spent in found)
    with pytest.raises(Exception, match=re.escape("The rows were others when Spark read them again")):
        joiner.transform(narrow.withColumn("note", F.lit("text"))).collect()
