"""A small shop with features over time, for the tests of serving."""

import datetime

import numpy as np
import pyarrow as pa
import torch

import sparkfeat as sf
from sparkfeat.torch import TabularMLP, save_run

START = datetime.datetime(2024, 3, 1)
FIRST_USER = 2**53 + 1  # A double cannot tell these ids apart.

ORDERS = sf.EventTable("orders", time="ordered", id="order")
PRICES = sf.EventTable("prices", time="valid_from")
EVENTS = sf.EventFeatures(
    [
        sf.AsOf(PRICES, by="item", columns=["price", "brand"], name="now"),
        sf.Window(ORDERS, by="user", column="amount", functions=["count", "sum"], windows=["7d"], name="spent"),
        sf.Window(ORDERS, by=["user", "item"], functions=["count"], windows=["all"], name="again"),
        sf.Recent(ORDERS, by="user", columns=["item"], max_length=5, name="last"),
        sf.Outcome(sf.EventTable("refunds", time="refunded"), by="user", horizon="1d", name="refunds_next"),
    ],
    time="at",
)
INPUTS = [
    sf.Categorical("page"),
    sf.Numeric("now_price"),
    sf.Categorical("now_brand"),
    sf.Numeric("spent_count_7d"),
    sf.Numeric("spent_sum_7d"),
    sf.Numeric("again_count_all"),
    sf.Sequence(sf.Categorical("last_item"), max_length=5),
]


class Shop:
    """`rows` are requests with a label, and `joined` the same with their features from `EventFeatures.join`."""

    def __init__(self, zone=None):
        random = np.random.default_rng(0)
        time = pa.timestamp("us", zone)

        def times(count):
            return pa.array([START + datetime.timedelta(hours=int(n)) for n in random.integers(0, 720, count)], time)

        def users(count):
            return FIRST_USER + random.integers(0, 8, count)

        def items(count):
            return [f"item {number}" for number in random.integers(0, 12, count)]

        orders = {"order": np.arange(300), "user": users(300), "item": items(300), "ordered": times(300)}
        prices = {
            "item": [f"item {number}" for number in range(12)] * 2,
            "valid_from": pa.array([START] * 12 + [START + datetime.timedelta(days=15)] * 12, time),
            "price": random.random(24).round(2) * 10,
            "brand": ["a", "b", "c"] * 8,
        }
        self.tables = {
            "orders": pa.table(orders | {"amount": random.integers(1, 50, 300) / 2}),
            "prices": pa.table(prices),
            "refunds": pa.table({"user": users(20), "refunded": times(20)}),
        }
        rows = {"user": users(120), "item": items(120), "at": times(120), "page": ["home", "cart"] * 60}
        self.rows = pa.table(rows | {"bought": random.integers(0, 2, 120)})
        self.joined = EVENTS.join(self.rows, self.tables)
        self.fitted = sf.fit([*INPUTS, sf.Label("bought", task="binary")], self.joined)
        torch.manual_seed(0)
        self.network = TabularMLP(self.fitted)

    def saved(self, folder):
        save_run(folder, self.network, self.fitted, events=EVENTS)
        return str(folder)

    def store(self, location):
        store = sf.EventStore(EVENTS, location)
        for name in ("orders", "prices"):
            store.add(name, self.tables[name])
        return store
