"""`write_events` fills a store with what `EventFeatures.join` sees, however often Spark repeats its work."""

import pytest

import sparkfeat as sf
from sparkfeat.spark import write_events
from tests.events import worlds
from tests.helpers import write_parquet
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


@pytest.mark.slow
def test_a_backfill_equals_the_join(spark, store_location, tmp_path):
    store = sf.EventStore(worlds.declaration(delay="20m"), store_location)
    tables = worlds.as_arrow(worlds.random_tables(0, size=150))
    for table in store.events.tables:
        write_parquet(tmp_path / table.name / "part.parquet", tables[table.name])
        write_events(store, table, tmp_path / table.name)
    assert_same(store, tables["rows"], tables)


@pytest.mark.slow
def test_a_replayed_micro_batch_counts_once_and_an_equal_event_in_the_next_one_again(source, store_location):
    store = sf.EventStore(COUNTS, store_location)
    store.add("clicks", [])
    source.append([1, 1, 2])
    source.append([2, 3])
    source.catch_up(store)
    assert count(store) == 5
    source.forget_commit(1)
    source.append([3])
    source.catch_up(sf.EventStore(COUNTS, store_location))
    assert count(store) == 6
