"""`EventJoiner` reads files as `join` does, and refuses the same bad input from `transform`."""

import datetime

import pytest
from pyspark.sql.pandas.types import from_arrow_schema

import sparkfeat as sf
from sparkfeat.spark import EventJoiner, read_input
from tests.events.files import CLEAN_ORDERS, EVENTS, EXPECTED, ORDERS, ROWS, SAVED_ORDERS, USERS, WITH_OFFSETS
from tests.events.refusals import REFUSALS
from tests.helpers import write_parquet


def frame(spark, table):
    return spark.createDataFrame(table.to_pylist(), from_arrow_schema(table.schema, prefer_timestamp_ntz=True))


def added(spark, joiner):
    rows = sorted(joiner.transform(frame(spark, ROWS)).collect(), key=lambda row: row.user)
    return {name: [row[name] for row in rows] for name in EXPECTED}


def counts(rows, table, where=None):
    window = sf.Window(sf.EventTable("t"), "k", functions="count", windows="all", where=where, name="n")
    return dict(EventJoiner(sf.EventFeatures([window]), {"t": table}).transform(rows).collect())


def refused(spark, case):
    joiner, rows = EventJoiner(case.events, {"t": frame(spark, case.table)}), frame(spark, case.rows)
    with pytest.raises(sf.SparkfeatError, match=case.message):
        joiner.transform(rows)


@pytest.mark.parametrize("name", [name for name, case in REFUSALS.items() if not case.reads_values])
def test_wrong_types_are_refused_with_no_job(spark, name):
    tracker = spark.sparkContext.statusTracker()
    before = set(tracker.getJobIdsForGroup())
    refused(spark, REFUSALS[name])
    assert set(tracker.getJobIdsForGroup()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in REFUSALS.items() if case.reads_values])
def test_wrong_values_are_refused_by_transform(spark, name):
    refused(spark, REFUSALS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["german.csv", "api.json"])
def test_files_as_people_save_them_give_the_values_of_a_clean_table(spark, name, tmp_path):
    (tmp_path / name).write_text(SAVED_ORDERS[name], encoding="utf-8")
    assert added(spark, EventJoiner(EVENTS, {"orders": tmp_path / name, "users": frame(spark, USERS)})) == EXPECTED


@pytest.mark.slow
def test_text_with_offsets_is_compared_as_instants(spark):
    events = sf.EventFeatures([sf.Recent(sf.EventTable("t", "at"), "k", columns="k", max_length=9)], "at")
    table = spark.createDataFrame([(1, text) for text in WITH_OFFSETS], "k int, at string")
    joined = EventJoiner(events, {"t": table}).transform(spark.sql("SELECT 1 k, '2024-07-01T06:00-0400' at"))
    assert joined.first().t_age == list(WITH_OFFSETS.values())


@pytest.mark.slow
def test_reading_options_are_asked_for_and_saved(spark, tmp_path):
    orders, users = tmp_path / "orders.csv", tmp_path / "users"
    orders.write_text(CLEAN_ORDERS.replace("2024-07-01", "01/07/2024").replace("2024-07-02", "02/07/2024"))
    write_parquet(users / "part.parquet", USERS)
    tables = {"orders": orders, "users": users}
    with pytest.raises(sf.SparkfeatError, match=r"table 'orders'.*day_first=True.*options=\{'orders'"):
        added(spark, EventJoiner(EVENTS, tables))
    EventJoiner(EVENTS, tables, {"orders": {"day_first": True}}).save(str(tmp_path / "joiner"))
    assert added(spark, EventJoiner.load(str(tmp_path / "joiner"))) == EXPECTED


@pytest.mark.parametrize("name", ["orders", "rows"])
def test_a_dataframe_takes_no_reading_options(spark, name):
    tables = {"orders": frame(spark, ORDERS), "users": frame(spark, USERS)}
    with pytest.raises(sf.SparkfeatError, match="'day_first' is for files"):
        added(spark, EventJoiner(EVENTS, tables, {name: {"day_first": True}}))


@pytest.mark.slow
def test_the_keys_of_a_csv_file_take_the_type_of_the_other_side(spark, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("k,v\n7,1\n7,2\n8,1\n")
    assert counts(spark.createDataFrame([("7",), ("007",)], "k string"), path, where={"v": "1"}) == {"7": 1, "007": 0}
    path.write_text("k\n13/07/2024\n")
    day = datetime.date(2024, 7, 13)
    assert counts(spark.createDataFrame([(day,)], "k date"), path) == {day: 1}


@pytest.mark.slow
def test_a_code_with_zeros_is_refused_beside_integers(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("k\n007\n8\n")
    rows = read_input(spark, tmp_path / "rows.csv", [sf.Categorical("k")])
    with pytest.raises(sf.SparkfeatError, match="'k' of the rows holds the text '007'.*int64"):
        counts(rows, spark.createDataFrame([(7,)], "k long"))


@pytest.mark.slow
def test_the_last_day_may_stand_for_never_and_a_later_time_is_refused(spark):
    events = sf.EventFeatures([sf.Window(sf.EventTable("t", "at"), "k", functions="count", windows="all")], "at")
    rows = spark.sql("SELECT 1 k, timestamp_seconds(1700000000) at")

    def joined(seconds):
        table = spark.sql(f"SELECT 1 k, timestamp_seconds(s) at FROM VALUES (0), ({seconds}) AS t(s)")
        return EventJoiner(events, {"t": table}).transform(rows).first()

    assert joined(253_402_300_799).t_by_k_count_all == 1
    with pytest.raises(Exception, match="'at' holds a time outside the years 1 to 9999"):
        joined(1_700_000_000_000)


@pytest.mark.slow
def test_text_that_is_matched_with_the_rows_time_is_read_as_one(spark):
    events = sf.EventFeatures([sf.AsOf(sf.EventTable("holidays"), "day", columns="title")], "day")
    joiner = EventJoiner(events, {"holidays": spark.sql("SELECT '2024-07-04' AS day, 'Fourth' AS title")})
    rows = spark.sql("SELECT explode(array('2024-07-04', '2024-07-05')) AS day")
    assert dict(joiner.transform(rows).collect()) == {"2024-07-04": "Fourth", "2024-07-05": None}


@pytest.mark.slow
def test_versions_may_have_keys_of_any_type(spark):
    keys = {"a": "int(id)", "b": "tinyint(id)", "c": "float(id)", "d": "id * 1.5", "e": "id = 1", "f": "binary('x')"}
    rows = spark.range(2, numPartitions=1).selectExpr(*(f"{value} AS {name}" for name, value in keys.items()))
    events = sf.EventFeatures([sf.AsOf(sf.EventTable("t"), list(keys), columns="v")])
    joined = EventJoiner(events, {"t": rows.selectExpr("*", "a + 10 AS v")}).transform(rows)
    assert dict(joined.select("a", "t_v").collect()) == {0: 10, 1: 11}
