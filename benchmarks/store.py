"""Requests to an `EventStore` on SQLite and on Redis: `rank` beside hand-written SQL, and a key with a long window."""

import argparse
import contextlib
import datetime
import itertools
import sqlite3
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import sparkfeat as sf
from sparkfeat.events.entries import DECAYED, FUNCTIONS
from sparkfeat.torch import Predictor, TabularEnsemble, TabularMLP
from tests.redis_server import RedisServer

USERS, ITEMS, DAYS, CANDIDATES = 10_000, 20_000, 60, 200
DAY = 86_400
NOW = 1_725_000_000
LONG_KEY, SHORT_KEY = 1_000_000, 100

ORDERS = sf.EventTable("orders", time="at", id="id")
CLICKS = sf.EventTable("clicks", time="at", id="id")
PRICES = sf.EventTable("prices", time="at")
EVENTS = sf.EventFeatures(
    [
        sf.Window(
            ORDERS, "user", column="amount", functions=["count", "sum", "max"], windows=["7d", "30d"], name="spent"
        ),
        sf.Window(CLICKS, "user", functions=["count"], windows=["1h", "1d", "7d"], name="clicks"),
        sf.Recent(CLICKS, "user", columns=["item"], max_length=20, name="seen"),
        sf.Window(ORDERS, "item", column="amount", functions=["count", "mean"], windows=["1d", "30d"], name="sold"),
        sf.Window(CLICKS, ["user", "item"], functions=["count", "time_since_last"], windows=["30d"], name="pair"),
        sf.AsOf(PRICES, "item", columns=["price", "brand", "category"], name="now"),
    ],
    time="at",
)

# The same features by hand. Each query is answered from a covering index.
INDEXES = ["orders (user, at, amount)", "orders (item, at, amount)", "clicks (user, at, id, item)", "prices (item, at)"]
OF_USER = f"""
    SELECT * FROM (
        SELECT count(*) FILTER (WHERE at >= :now - {7 * DAY}), count(*),
            sum(amount) FILTER (WHERE at >= :now - {7 * DAY}), sum(amount),
            max(amount) FILTER (WHERE at >= :now - {7 * DAY}), max(amount)
        FROM orders WHERE user = :user AND at >= :now - {30 * DAY} AND at < :now
    ), (
        SELECT count(*) FILTER (WHERE at >= :now - 3600), count(*) FILTER (WHERE at >= :now - {DAY}), count(*)
        FROM clicks WHERE user = :user AND at >= :now - {7 * DAY} AND at < :now
    )
"""
SEEN = "SELECT item, :now - at FROM clicks WHERE user = :user AND at < :now ORDER BY at DESC, id DESC LIMIT 20"
OF_ITEMS = f"""
    SELECT count(o.at) FILTER (WHERE o.at >= :now - {DAY}), count(o.at),
        avg(amount) FILTER (WHERE o.at >= :now - {DAY}), avg(amount)
    FROM json_each(:items) AS c LEFT JOIN orders AS o ON o.item = c.value AND o.at >= :now - {30 * DAY} AND o.at < :now
    GROUP BY c.rowid ORDER BY c.rowid
"""
OF_PAIRS = f"""
    SELECT item, count(*), :now - max(at) FROM clicks WHERE user = :user AND at >= :now - {30 * DAY} AND at < :now
    GROUP BY item
"""
VERSIONS = """
    SELECT price, brand, category FROM json_each(:items) AS c LEFT JOIN prices ON prices.rowid = (
        SELECT rowid FROM prices WHERE item = c.value AND at <= :now ORDER BY at DESC LIMIT 1
    ) ORDER BY c.rowid
"""


def popularity() -> np.ndarray:
    weights = 1 / np.arange(10, ITEMS + 10)
    return weights / weights.sum()


def shop(random: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Times are seconds."""

    def events(count: int) -> pd.DataFrame:
        keys = {"user": random.integers(0, USERS, count), "item": random.choice(ITEMS, count, p=popularity())}
        return pd.DataFrame({"id": np.arange(count), **keys, "at": NOW - random.integers(1, DAYS * DAY, count)})

    orders = events(300_000).assign(amount=random.lognormal(3, 1, 300_000).round(2))
    items = np.tile(np.arange(ITEMS), 5)
    prices = pd.DataFrame({"item": items, "at": NOW - np.arange(len(items)) * 60, "price": random.random(len(items))})
    prices = prices.assign(brand=[f"brand {item % 500}" for item in items], category=items % 40)
    return {"orders": orders, "clicks": events(1_000_000), "prices": prices}


def with_timestamps(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(at=pd.to_datetime(table["at"], unit="s"))


def sql_database(path: Path, tables: Mapping[str, pd.DataFrame]) -> sqlite3.Connection:
    connection = sqlite3.connect(path)
    for name, table in tables.items():
        table.to_sql(name, connection, index=False)
    for number, index in enumerate(INDEXES):
        connection.execute(f"CREATE INDEX index{number} ON {index}")
    connection.execute("ANALYZE")
    return connection


def sql_features(connection: sqlite3.Connection, user: int, items: list[int]) -> dict[str, list[Any]]:
    values = {"user": user, "now": NOW, "items": str(items)}
    seen = connection.execute(SEEN, values).fetchall()[::-1]
    of_user = [*connection.execute(OF_USER, values).fetchone(), [row[0] for row in seen], [row[1] for row in seen]]
    pairs = {item: found for item, *found in connection.execute(OF_PAIRS, values)}
    columns = [[value] * len(items) for value in of_user]
    columns += zip(*connection.execute(OF_ITEMS, values), strict=True)
    columns += zip(*(pairs.get(item, (0, None)) for item in items), strict=True)
    columns += zip(*connection.execute(VERSIONS, values), strict=True)
    return {"item": items} | dict(zip(EVENTS.columns, map(list, columns), strict=True))


def fitted_features(rows: pd.DataFrame) -> sf.FittedFeatures:
    features: list[Any] = [sf.Categorical(name) for name in ("item", "now_brand", "now_category")]
    features += [sf.Sequence(sf.Categorical("seen_item")), sf.Sequence(sf.Numeric("seen_age", log=True))]
    declared = {column for feature in features for column in feature.columns}
    features += [sf.Numeric(name) for name in EVENTS.columns if name not in declared]
    return sf.fit([*features, sf.Label("bought", task="binary")], rows.assign(bought=rows.index % 2))


def milliseconds(calls: Mapping[str, Callable[[int], Any]], requests: int) -> dict[str, np.ndarray]:
    """The median and the 99th percentile of each. They take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(requests):
        for name, call in calls.items():
            started = time.perf_counter()
            call(number)
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: np.percentile(found, [50, 99]) for name, found in times.items()}


def ranking(folder: Path, locations: Mapping[str, str], requests: int) -> None:
    random = np.random.default_rng(0)
    in_seconds = shop(random)
    tables = {name: with_timestamps(table) for name, table in in_seconds.items()}
    now = datetime.datetime.fromtimestamp(NOW, datetime.UTC).replace(tzinfo=None)
    users = random.integers(0, USERS, requests).tolist()
    candidates = [pd.DataFrame({"item": random.choice(ITEMS, CANDIDATES, False, popularity())}) for _ in users]
    rows = pd.concat([items.assign(user=user, at=now) for user, items in zip(users, candidates, strict=True)])
    joined = EVENTS.join(rows.reset_index(drop=True), tables)
    ready = [joined[start : start + CANDIDATES] for start in range(0, len(joined), CANDIDATES)]
    fitted = fitted_features(joined)
    connection = sql_database(folder / "by-hand.db", in_seconds)
    stores = {name: sf.EventStore(EVENTS, location) for name, location in locations.items()}
    for store, (name, table) in itertools.product(stores.values(), tables.items()):
        store.add(name, table)

    def compare(network: torch.nn.Module) -> None:
        """It is not trained, since its weights do not change its speed."""
        plain = Predictor(network, fitted)

        def by_hand(number: int) -> pd.DataFrame:
            features = sql_features(connection, users[number], candidates[number]["item"].tolist())
            scored = candidates[number].assign(prediction=plain.predict(features))
            return scored.sort_values("prediction", ascending=False)

        def ranker(store: sf.EventStore) -> Callable[[int], pd.DataFrame]:
            served = Predictor(network, fitted, events=EVENTS, store=store)
            return lambda number: served.rank({"user": users[number], "at": now}, candidates[number])

        rankers = {f"rank on {name}": ranker(store) for name, store in stores.items()} | {"SQL and predict": by_hand}
        for rank, number in itertools.product(rankers.values(), range(3)):
            expected = np.sort(plain.predict(ready[number]))[::-1]
            np.testing.assert_allclose(rank(number)["prediction"], expected, rtol=1e-5)
        found = milliseconds({"predict": lambda number: plain.predict(ready[number])} | rankers, requests)
        for name, (median, slowest) in found.items():
            ratio = median / found["predict"][0]
            print(f"{type(network).__name__:16}{name:16} median {median:5.1f} ms, p99 {slowest:5.1f} ms, {ratio:.1f}x")

    compare(TabularEnsemble(fitted))
    compare(TabularMLP(fitted))


def long_window(locations: Mapping[str, str], function: str, requests: int) -> None:
    """Each request is a second later, and the window of 30 days starts among the long key's events."""
    random = np.random.default_rng(0)
    sizes = {"long": LONG_KEY * 32 // 30, "short": SHORT_KEY}
    keys = np.repeat(list(sizes), list(sizes.values()))
    ages = random.integers(0, np.where(keys == "long", 32, 29) * DAY * 10**6)
    times = pd.to_datetime(NOW * 10**6 - ages, unit="us")
    table = pd.DataFrame({"id": np.arange(len(keys)), "user": keys, "at": times})
    table["amount"] = random.lognormal(3, 1, len(keys)).round(2)
    half_life = "3d" if function in DECAYED else None
    window = sf.Window(ORDERS, "user", column="amount", functions=[function], windows=["30d"], half_life=half_life)
    events = sf.EventFeatures([window], time="at")

    def request(key: str, number: int) -> list[dict[str, Any]]:
        return [
            {"user": key, "at": datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=NOW + number), "amount": 9}
        ]

    figures = []
    for name, location in locations.items():
        store = sf.EventStore(events, location)
        store.clear()
        store.add("orders", table)
        both = [*request("long", 0), *request("short", 0)]
        assert store.join(both).equals(events.join(both, {"orders": table}))
        calls = {key: lambda number, key=key, store=store: store.join(request(key, number)) for key in sizes}
        found = milliseconds(calls, 5 if function == "distinct" else requests)
        shown = [f"{key} {median:.2f} ({slowest:.2f})" for key, (median, slowest) in found.items()]
        figures.append(f"{name}: {', '.join(shown)}, {found['long'][0] / found['short'][0]:.1f}x")
    print(f"{function:16}", *figures, sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--only", choices=["rank", "long-key"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sf.SparkfeatWarning)  # Of drift, since each request has one user's values.
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        locations = {"SQLite": str(folder / "events.db"), "Redis": stack.enter_context(RedisServer(folder)).url}
        if options.only != "long-key":
            ranking(folder, locations, options.requests)
        for function in FUNCTIONS if options.only != "rank" else ():
            long_window(locations, function, options.requests)


if __name__ == "__main__":
    main()
