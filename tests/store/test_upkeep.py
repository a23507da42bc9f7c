"""`trim`, `freshness`, and the file of the first format."""

import contextlib
import datetime as dt
import shutil
import sqlite3
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.store import databases
from tests.events import worlds
from tests.store.checks import filled, orders, spending

GOLDEN = Path(__file__).parents[1] / "golden" / "v8" / "store.db"
DAY = 86_400


def size_of(location, redis_server):
    if location.startswith("redis"):
        return redis_server.client.memory_usage(f"sparkfeat:{location.partition('#')[2]}", samples=0)
    return sum(file.stat().st_size for file in Path(location).parent.iterdir())


def visits_of(day, users):
    """Each day has new users, and one who is always there."""
    numbers = np.arange(2 * users)
    keys = np.where(numbers % 2, -1, day * users + numbers // 2)
    return pa.table({"user": keys, "at": day * DAY + numbers * DAY // len(numbers), "amount": numbers / 7})


def visits(location):
    table = sf.EventTable("visits", time="at")
    window = sf.Window(table, "user", column="amount", functions=["sum", "distinct"], windows=["2d"])
    return sf.EventStore(sf.EventFeatures([window], time="at", time_unit="s"), location)


def test_trimming_each_day_bounds_the_size(store_location, redis_server):
    store, sizes, days = visits(store_location), [], [visits_of(day, 600) for day in range(16)]
    for day, events in enumerate(days):
        store.add("visits", events)
        store.trim(day * DAY)
        sizes.append(size_of(store_location, redis_server))
    assert sizes[0] * 1.8 < max(sizes[4:]) < sizes[3] * 1.25
    rows = days[-1].drop_columns("amount")
    assert store.join(rows).equals(store.events.join(rows, {"visits": pa.concat_tables(days)}))
    store.trim(99 * DAY)
    assert list(store._client.database.names(b"t")) == list(store._client.database.names(b"b")) == []


@pytest.mark.slow
def test_a_trim_holds_only_a_page_of_keys(store_location, monkeypatch):
    monkeypatch.setattr(databases, "_NAMES_PER_PAGE", 500)
    peaks = []
    for users in [2_000, 16_000]:
        store = visits(store_location)
        store.add("visits", visits_of(0, users))
        tracemalloc.start()
        store.trim(9 * DAY)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_a_trim_is_never_undone_and_every_reader_heeds_it(store_location):
    store = filled(store_location)
    store.trim(500)
    store.trim(100)
    with pytest.raises(sf.SparkfeatError, match=r"A row has at=499, but .* was trimmed for rows from 500 on"):
        sf.EventStore(spending(), store_location).join({"user": ["u0", "u0"], "shop": [0, 0], "at": [600, 499]})
    for before, message in [(None, "before must be a time"), ("soon", "before must be a time.*'soon'")]:
        with pytest.raises(sf.SparkfeatError, match=message):
            store.trim(before)


def test_freshness_has_the_latest_event_and_the_last_add(store_location):
    store = filled(store_location, 28)
    first = store.freshness()["orders"]
    start = dt.datetime.now(dt.UTC)
    store.add("orders", orders(28, 29))  # It is late.
    second = sf.EventStore(spending(), store_location).freshness()["orders"]
    assert first.latest_event == second.latest_event == 999
    assert first.last_added <= start <= second.last_added <= dt.datetime.now(dt.UTC)


def test_freshness_is_of_when_events_became_known(store_location):
    paid = sf.Window(sf.EventTable("orders", time="at", known_at="paid"), "user", functions=["count"], windows=["1d"])
    country = sf.AsOf(sf.EventTable("users"), "user", columns=["country"])
    store = sf.EventStore(sf.EventFeatures([paid, country], time="at", delay="1h"), store_location)
    store.add("orders", [])
    store.add("users", {"user": 1, "country": "fr"})
    assert [table.latest_event for table in store.freshness().values()] == [None, None]
    store.add("orders", {"user": 1, "at": "2024-07-01T09:00+02:00", "paid": "2024-07-02T09:00+02:00"})
    assert store.freshness()["orders"].latest_event == dt.datetime(2024, 7, 2, 7, tzinfo=dt.UTC)


def golden_tables():
    return worlds.as_arrow(worlds.random_tables(seed=8, size=40))


def test_the_golden_file_serves_and_takes_more_events(store_location, tmp_path):
    """It has the first 30 rows of each table, in blocks of a few events, and was trimmed."""
    copy = shutil.copy(GOLDEN, tmp_path / "events.db")
    if store_location.startswith("redis"):
        with contextlib.closing(sqlite3.connect(copy)) as connection:
            entries = dict(connection.execute("SELECT name, value FROM sparkfeat"))
        assert any(name.startswith(b"b") for name in entries)
        databases.open_database(store_location, 3).update(lambda _: entries)
    store, tables = sf.EventStore(worlds.declaration(delay="20m"), store_location), golden_tables()
    is_late = [at is not None and at.timestamp() >= worlds.CHANGE_OF_CLOCKS for at in tables["rows"]["at"].to_pylist()]
    rows = tables["rows"].filter(is_late)

    def assert_serves(tables):
        wanted = store.events.join(rows, tables).select(store.join(rows).column_names).drop_columns("amount")
        assert store.join(rows).drop_columns("amount").equals(wanted)
        for start in range(3):  # Alone, a row takes the summaries of the blocks.
            assert store.join(rows.slice(start, 1)).drop_columns("amount").equals(wanted.slice(start, 1))

    assert_serves({name: table[:30] for name, table in tables.items()})
    for table in store.events.tables:
        store.add(table, tables[table.name][30:])
    assert_serves(tables)
    with pytest.raises(sf.SparkfeatError, match="was trimmed"):
        store.join(tables["rows"])
