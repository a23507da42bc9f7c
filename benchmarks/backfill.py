"""How fast events go into an `EventStore`, beside plain inserts, and how much memory a backfill takes."""

import argparse
import itertools
import multiprocessing
import sqlite3
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import redis

import sparkfeat as sf
from benchmarks.memory import Workers, peak_mib
from benchmarks.timing import median_seconds
from tests.redis_server import RedisServer

START, PERIOD = 1_700_000_000, 90 * 86_400  # In seconds.
ITEMS = 1_000
SINGLE_EVENTS = 300
FILE_EVENTS = 1_000_000
BACKFILL_USERS = 100_000
ORDERS = sf.EventTable("orders", time="at", id="order")
SHAPES = {  # The users for each event, whether the times are shuffled, and the keys that are looked up by.
    "10 events a key": (0.1, False, ["user"]),
    "1 event a key": (1, False, ["user"]),
    "10,000 events a key": (0.0001, False, ["user"]),
    "one key": (0, False, ["user"]),
    "one key, shuffled": (0, True, ["user"]),
    "two kinds of key": (0.1, False, ["user", "item"]),
}


def declaration(keys: list[str]) -> sf.EventFeatures:
    options = {"column": "amount", "functions": ["count", "sum", "max"], "windows": ["1d", "all"]}
    return sf.EventFeatures([sf.Window(ORDERS, key, **options, name=key) for key in keys], time="at", time_unit="s")


def orders(count: int, users: int, is_shuffled: bool = False, period: int = 0) -> pa.Table:
    random = np.random.default_rng(period)
    times = START + period * PERIOD + random.integers(0, PERIOD, count)
    return pa.table(
        {
            "order": period * FILE_EVENTS + np.arange(count),
            "user": random.permutation(count) % max(1, users),
            "item": random.integers(0, ITEMS, count),
            "at": times if is_shuffled else np.sort(times),
            "amount": random.random(count),
        }
    )


def plain_sqlite(path: Path, keys: list[str]) -> Callable[[list[tuple]], None]:
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("CREATE TABLE orders (id INTEGER, user INTEGER, item INTEGER, at INTEGER, amount REAL)")
    for key in keys:
        connection.execute(f"CREATE UNIQUE INDEX by_{key} ON orders ({key}, at, id)")

    def insert(rows: list[tuple]) -> None:
        with connection:
            connection.executemany("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, ?)", rows)

    return insert


def plain_redis(url: str, prefix: str, keys: list[str]) -> Callable[[list[tuple]], None]:
    client = redis.Redis.from_url(url)

    def insert(rows: list[tuple]) -> None:
        for start in range(0, len(rows), 10_000):
            pipeline = client.pipeline(transaction=False)
            for order, user, item, at, amount in rows[start : start + 10_000]:
                for key, value in zip(keys, (user, item), strict=False):
                    pipeline.zadd(f"{prefix}:{key}:{value}", {f"{order}:{amount}": at})
            pipeline.execute()

    return insert


def as_tuples(events: pa.Table) -> list[tuple]:
    return list(zip(*events.to_pydict().values(), strict=True))


def stored_count(store: sf.EventStore, user: int) -> int:
    return store.join({"user": user, "item": 0, "at": 2 * START})["user_count_all"][0].as_py()


def print_rates(label: str, count: int, seconds: dict[str, float]) -> None:
    print(f"{label:20}", *(f"{name} {count / taken:9,.0f}/s" for name, taken in seconds.items()), sep="   ", flush=True)


def tables(scratch: Path, url: str, count: int, repeats: int) -> None:
    """Each pass fills an empty store. The peers get their rows as tuples already."""
    numbers = itertools.count()

    def add(kind: str, keys: list[str], events: pa.Table) -> None:
        location = f"{url}#{next(numbers)}" if kind == "redis" else scratch / f"{next(numbers)}.db"
        store = sf.EventStore(declaration(keys), location)
        store.add("orders", events)
        assert stored_count(store, 0) == np.count_nonzero(events["user"].to_numpy() == 0)

    for label, (users, is_shuffled, keys) in SHAPES.items():
        events = orders(count, round(users * count), is_shuffled)
        rows = as_tuples(events)
        sides = {
            "SQLite": partial(add, "sqlite", keys, events),
            "executemany": lambda keys=keys, rows=rows: plain_sqlite(scratch / f"{next(numbers)}.db", keys)(rows),
            "Redis": partial(add, "redis", keys, events),
            "ZADD": lambda keys=keys, rows=rows: plain_redis(url, str(next(numbers)), keys)(rows),
        }
        print_rates(label, count, median_seconds(sides, repeats))
        redis.Redis.from_url(url).flushall()


def single_events(scratch: Path, url: str, repeats: int) -> None:
    """One transaction each, into stores that have 100 events of each key."""
    earlier, keys = orders(100_000, 1_000), ["user"]
    later = orders(SINGLE_EVENTS * repeats, 1_000, period=1)
    stores = [sf.EventStore(declaration(keys), location) for location in (scratch / "single.db", f"{url}#single")]
    peers = [plain_sqlite(scratch / "plain.db", keys), plain_redis(url, "single", keys)]
    sides = {}
    for names, store, peer in zip([("SQLite", "executemany"), ("Redis", "ZADD")], stores, peers, strict=True):
        store.add("orders", earlier)
        peer(as_tuples(earlier))
        calls = [map(partial(store.add, "orders"), later.to_pylist()), map(peer, ([row] for row in as_tuples(later)))]
        sides |= {name: partial(itertools.islice, own, SINGLE_EVENTS) for name, own in zip(names, calls, strict=True)}
    print_rates("single events", SINGLE_EVENTS, median_seconds(sides, repeats))


def backfill(way: str, folder: Path, location: str, count: int) -> None:
    """It runs in a process of its own, whose peak is then the backfill's."""
    store = sf.EventStore(declaration(["user"]), location)
    if way == "add":
        started = time.perf_counter()
        store.add("orders", folder)
        seconds, peak = time.perf_counter() - started, peak_mib()
    else:
        from benchmarks.prepared import SPARK
        from sparkfeat.spark import write_events
        from sparkfeat.workflow.jobs.session import spark_session

        with spark_session(SPARK | {"spark.driver.memory": "1g"}) as spark:
            df = spark.read.parquet(str(folder))
            write_events(sf.EventStore(store.events, f"{location}-warm"), "orders", df.limit(100))
            workers = Workers(daemon=True)
            workers.start()
            started = time.perf_counter()
            write_events(store, "orders", df)
            seconds, peak = time.perf_counter() - started, workers.peak
    assert stored_count(store, 0) == count // BACKFILL_USERS
    kind = "Redis" if "://" in location else "SQLite"
    print(f"{way:12} {kind:6} {count:10,} events   {seconds:6.1f} s   peak {peak:4} MiB", flush=True)


def backfills(scratch: Path, url: str, millions: list[int], ways: list[str]) -> None:
    """Each file has a million events, of the next period and in no order."""
    folder = scratch / "orders"
    folder.mkdir()
    for period in range(max(millions)):
        events = orders(FILE_EVENTS, BACKFILL_USERS, is_shuffled=True, period=period)
        pq.write_table(events, folder / f"{period:03}.parquet")
        if period + 1 not in millions:
            continue
        for way, location in itertools.product(ways, [str(scratch / "backfill.db"), f"{url}#backfill"]):
            arguments = (way, folder, location, (period + 1) * FILE_EVENTS)
            process = multiprocessing.get_context("spawn").Process(target=backfill, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0
            redis.Redis.from_url(url).flushall()
            for path in scratch.glob("backfill.db*"):
                path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["rates", "add", "write_events"])
    parser.add_argument("--events", type=int, default=100_000, help="in each table of the rates")
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10], help="of events, in the backfills")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, RedisServer(Path(scratch)) as server:
        url = server.url
        if "rates" in arguments.parts:
            single_events(Path(scratch), url, arguments.repeats)
            tables(Path(scratch), url, arguments.events, arguments.repeats)
        if ways := [way for way in arguments.parts if way != "rates"]:
            backfills(Path(scratch), url, arguments.millions, ways)


if __name__ == "__main__":
    main()
