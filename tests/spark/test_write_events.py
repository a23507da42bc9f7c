"""`write_events` fills a store with what `EventFeatures.join` sees, however often Spark repeats its work."""

import datetime
import os
import shutil
import socket

import pyarrow as pa
import pytest
from pyspark.errors import StreamingQueryException

import sparkfeat as sf
from sparkfeat.spark import write_events
from tests.events import worlds
from tests.helpers import ROOT, write_parquet
from tests.redis_server import RedisServer
from tests.store.test_replay import assert_same

CLICKS = sf.EventTable("clicks", time="at")
COUNTS = sf.EventFeatures(
    [
        sf.Window(CLICKS, by="user", functions=["count"], windows=["all"], name="user"),
        sf.Window(CLICKS, by="item", functions=["count"], windows=["all"], name="item"),
    ],
    time="at",
    time_unit="s",
)
SCHEMA = "user string, item long, at long"
NOW = {"availableNow": True}


def count(store, user="ann"):
    return store.join({"user": user, "item": 1, "at": 10**6})["user_count_all"][0].as_py()


class Source:
    """A folder of files that a stream reads, one in each micro-batch."""

    def __init__(self, spark, folder):
        self.spark, self.folder, self.checkpoint = spark, folder / "source", folder / "checkpoint"
        self.folder.mkdir()

    def append(self, times, user="ann"):
        columns = {"user": [user] * len(times), "item": [1] * len(times), "at": times}
        write_parquet(self.folder / f"{len(list(self.folder.iterdir()))}.parquet", columns)

    def batch(self):
        return self.spark.read.schema(SCHEMA).parquet(str(self.folder))

    def stream(self):
        return self.spark.readStream.schema(SCHEMA).option("maxFilesPerTrigger", 1).parquet(str(self.folder))

    def catch_up(self, store):
        write_events(store, "clicks", self.stream(), checkpoint=self.checkpoint, trigger=NOW).awaitTermination()

    def forget_commit(self, number):
        """As if the driver had died after it wrote that micro-batch."""
        for path in (self.checkpoint / "commits").iterdir():
            if path.name in (str(number), f".{number}.crc"):
                path.unlink()


@pytest.fixture
def source(spark, tmp_path):
    return Source(spark, tmp_path)


@pytest.fixture
def store(tmp_path):
    return sf.EventStore(COUNTS, tmp_path / "events.db")


def clicks(spark, *rows):
    return spark.sql(f"SELECT * FROM VALUES {', '.join(map(repr, rows))} AS t(user, item, at)")


def with_hook(store, hook):
    """Makes each task call `hook` after it has written."""
    client = store._client

    class Hooked(type(client)):
        def __reduce__(self):
            return Hooked, *super().__reduce__()[1:]

        def update(self, change, creates):
            state = super().update(change, creates)
            if os.getpid() != driver:
                hook()
            return state

    driver, client.__class__ = os.getpid(), Hooked
    return store


@pytest.mark.slow
def test_a_backfill_equals_the_join(spark, redis_server, tmp_path):
    store = sf.EventStore(worlds.declaration(delay="20m"), f"{redis_server.url}#backfill")
    tables = worlds.as_arrow(worlds.random_tables(0, size=150))
    for table in store.events.tables:
        write_parquet(tmp_path / table.name / "part.parquet", tables[table.name])
        write_events(store, table, tmp_path / table.name)
    assert_same(store, tables["rows"], tables)


@pytest.mark.slow
def test_a_replayed_micro_batch_counts_once_and_an_equal_event_in_the_next_one_again(source, store_location):
    store = sf.EventStore(COUNTS, store_location)
    source.append([1, 1, 2])
    source.append([2, 3])
    source.catch_up(store)
    assert count(store) == 5
    source.forget_commit(1)
    source.append([3])
    source.catch_up(sf.EventStore(COUNTS, store_location))
    assert count(store) == 6


@pytest.mark.slow
def test_a_retried_task_and_a_second_backfill_count_nothing_twice(spark, store_location, tmp_path):
    armed = tmp_path / "armed"
    armed.touch()

    def fail_once():
        try:
            armed.unlink()
        except FileNotFoundError:
            return
        os._exit(1)

    store = with_hook(sf.EventStore(COUNTS, store_location), fail_once)
    # More equal events than one Arrow batch holds, and two that differ only in the other feed's key.
    df = spark.range(12_000).selectExpr("'ann' AS user", "1 AS item", "5 AS at")
    df = df.union(clicks(spark, ("ann", 2, 5), ("bob", 1, 5)))
    write_events(store, "clicks", df)
    assert not armed.exists()
    again = df.union(clicks(spark, ("ann", 1, 6))).selectExpr("at", "CAST(item AS long)", "user").repartition(3)
    write_events(store, "clicks", again)
    found = store.join({"user": ["ann", "bob"], "item": [1, 2], "at": [9, 9]})
    assert found["user_count_all"].to_pylist() == [12_002, 1]
    assert found["item_count_all"].to_pylist() == [12_002, 1]


@pytest.mark.slow
def test_text_times_nested_values_and_the_sessions_zone_make_no_difference(spark, tmp_path):
    columns = ["price", "tags", "sizes", "seen"]
    recent = sf.Recent(CLICKS, by="who.name", columns=columns, max_length=9, name="last")
    store = sf.EventStore(sf.EventFeatures([recent], time="at"), tmp_path / "events.db")
    df = spark.sql(
        "SELECT struct('ann' AS name) who, at, price, tags, map('s', 1) sizes, timestamp_seconds(7) seen FROM VALUES "
        "('2024-07-01T09:00+02:00', double('NaN'), array(null, 1)), ('2024-07-01T08:00Z', 2D, array(1, null)) "
        "AS t(at, price, tags)"
    )
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        write_events(store, "clicks", df)
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    write_events(store, "clicks", df)
    [found] = store.join([{"who": {"name": "ann"}, "at": "2024-07-01T09:00Z"}]).to_pylist()
    assert (found["last_price"], found["last_age"]) == ([None, 2.0], [7200, 3600])
    assert (found["last_tags"], found["last_sizes"]) == ([[None, 1], [1, None]], [[("s", 1)]] * 2)
    assert found["last_seen"] == [datetime.datetime.fromtimestamp(7, datetime.UTC)] * 2


@pytest.mark.slow
def test_the_keys_of_a_csv_file_take_the_type_of_the_rows(spark, store, tmp_path):
    (tmp_path / "clicks.csv").write_text("user;item;at\n7;1;5\n7;1;5\n8;1;5\n")
    write_events(store, "clicks", tmp_path / "clicks.csv")
    assert [count(store, user) for user in ("7", 7, "007")] == [2, 2, 0]


@pytest.mark.slow
def test_bad_data_is_refused_on_the_driver_and_the_table_is_not_given(spark, tmp_path):
    events = sf.EventFeatures([sf.AsOf(CLICKS, by="user", columns=["item"])], time="at")
    store = sf.EventStore(events, tmp_path / "events.db")
    with pytest.raises(sf.SparkfeatError, match="^The table 'clicks' has two versions with user='ann', at=5"):
        write_events(store, "clicks", clicks(spark, ("ann", 1, 5), ("ann", 2, 5), ("bob", 1, 5)))
    assert store.freshness() == {"clicks": None}


def test_wrong_arguments_and_types_are_refused_with_no_job(spark, store, source, tmp_path):
    df, tracker = clicks(spark, ("ann", 1, 5)), spark.sparkContext.statusTracker()
    before, folder = set(tracker.getJobIdsForGroup()), {"checkpoint": source.checkpoint}
    other = sf.EventFeatures(COUNTS.entries[:1], time="at", time_unit="s")
    store.add("clicks", [])
    for arguments, options, message in [
        (("events.db", "clicks", df), {}, "must be an EventStore, but is a str"),
        ((store, "click", df), {}, "Did you mean 'clicks'"),
        ((store, "clicks", pa.table({"at": [1]})), {}, "must be a Spark DataFrame"),
        ((store, "clicks", df.drop("item")), {}, "'item' is not in the table 'clicks'"),
        ((store, "clicks", df.selectExpr("array(user) user", "item", "at")), {}, "one value a row"),
        ((sf.EventStore(other, tmp_path / "events.db"), "clicks", df), {}, "another declaration"),
        ((store, "clicks", df), folder, "this one is a batch"),
        ((store, "clicks", source.stream()), {}, "needs checkpoint="),
        ((store, "clicks", source.stream().drop("at")), folder, "'at' is not in the table"),
        ((store, "clicks", source.stream()), folder | {"trigger": "1s"}, "trigger must be such as"),
        ((store, "clicks", source.stream()), folder | {"trigger": {"continuous": "1s"}}, "must be one of"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            write_events(*arguments, **options)
    assert set(tracker.getJobIdsForGroup()) <= before


@pytest.mark.slow
def test_an_executor_on_another_machine_does_not_share_a_sqlite_file(spark, store, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")  # Only for the driver.
    with pytest.raises(sf.SparkfeatError, match="SQLite file on elsewhere, but Spark runs on .*redis://"):
        write_events(store, "clicks", clicks(spark, ("ann", 1, 5)))


@pytest.mark.slow
def test_an_executor_that_finds_no_store_makes_none(spark, tmp_path):
    folder = tmp_path / "store"

    def hide_the_store(batches):
        shutil.rmtree(folder, ignore_errors=True)
        yield from batches

    df = clicks(spark, ("ann", 1, 5))
    with pytest.raises(sf.SparkfeatError, match="is not the same for an executor"):
        write_events(sf.EventStore(COUNTS, folder / "events.db"), "clicks", df.mapInArrow(hide_the_store, df.schema))
    assert not folder.exists()


@pytest.mark.slow
def test_a_stream_and_a_backfill_with_no_id_must_not_overlap(spark, store, source):
    source.append([1, 2])
    write_events(store, "clicks", source.batch())
    with pytest.raises(StreamingQueryException, match="has the event with user='ann', at=1 .* already.*an id"):
        source.catch_up(store)
    source.append([0, 3])  # A late event is no overlap.
    later = source.stream().where("at NOT IN (1, 2)")
    write_events(store, "clicks", later, checkpoint=source.checkpoint, trigger=NOW).awaitTermination()
    with pytest.raises(sf.SparkfeatError, match="has the event with user='ann', at=0"):
        write_events(store, "clicks", source.batch())
    shutil.rmtree(source.checkpoint)
    with pytest.raises(StreamingQueryException, match="has the event with user='ann', at=0"):
        write_events(store, "clicks", later, checkpoint=source.checkpoint, trigger=NOW).awaitTermination()
    assert count(store) == 4


@pytest.mark.slow
def test_with_an_id_they_may_overlap(source, tmp_path):
    window = sf.Window(sf.EventTable("clicks", "at", id="item"), "user", functions="count", windows="all", name="user")
    store = sf.EventStore(sf.EventFeatures([window], time="at"), tmp_path / "events.db")
    source.append([1, 2])
    source.catch_up(store)
    write_events(store, "clicks", source.batch())
    assert count(store) == 2

    store.clear()
    store.add("clicks", [])
    with pytest.raises(sf.SparkfeatError, match="has been emptied since.*new checkpoint"):
        source.catch_up(store)
    (source.checkpoint / "sparkfeat.json").unlink()
    source.append([3])
    with pytest.raises(StreamingQueryException, match="it is another query's"):
        source.catch_up(store)


def test_a_stored_checkpoint_refuses_another_store(store, source):
    shutil.copytree(ROOT / "tests" / "golden" / "v8" / "stream", source.checkpoint)
    with pytest.raises(sf.SparkfeatError, match="is not the one that the checkpoint .* has filled"):
        source.catch_up(store)
    assert not store._client.database.path.exists()


@pytest.mark.slow
def test_an_outage_of_redis_fails_the_query_and_a_restart_loses_nothing(source, tmp_path, capfd):
    with RedisServer(tmp_path, password="s3cret") as server:
        store = sf.EventStore(COUNTS, server.url)
        store.add("clicks", [])
        source.append([1, 1])
        query = write_events(store, "clicks", source.stream(), checkpoint=source.checkpoint)
        query.processAllAvailable()
        query.explain(extended=True)
        server.client.save()
        server.kill()
        source.append([1, 2])
        with pytest.raises(StreamingQueryException, match="is unreachable") as failure:
            query.awaitTermination()

        server.start()
        source.catch_up(sf.EventStore(COUNTS, server.url))
        assert count(sf.EventStore(COUNTS, server.url)) == 4

        server.kill()
        server.start()  # From the snapshot, which lacks the second micro-batch.
        with pytest.raises(sf.SparkfeatError, match="has lost writes"):
            source.catch_up(sf.EventStore(COUNTS, server.url))
    files = [path.read_bytes() for path in source.checkpoint.rglob("*") if path.is_file()]
    assert "s3cret" not in repr([files, str(failure.value), query.recentProgress, capfd.readouterr()])


@pytest.mark.slow
def test_a_stream_does_not_vouch_for_a_backfill_that_was_cut_short(spark, source, tmp_path):
    store = sf.EventStore(COUNTS, tmp_path / "events.db")
    failing = clicks(spark, ("ann", 1, 5)).selectExpr("user", "item", "if(at = 5, raise_error('Lost'), at) AS at")
    with pytest.raises(Exception, match="Lost"):
        write_events(store, "clicks", failing)
    source.append([1, 2])
    source.catch_up(store)
    with pytest.raises(sf.SparkfeatError, match="first backfill has not ended"):
        count(store)
