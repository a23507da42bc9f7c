"""Small random tables with ties, late events, nulls and repeated rows, and a declaration that uses every part."""

import datetime
import math
import random

import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.events.entries import FUNCTIONS

CHANGE_OF_CLOCKS = 1_730_613_600  # In New York, in 2024.
STEP = 600
AMOUNTS = [None, math.nan, math.inf, 0.0, -0.0, 0.1, 0.7, 2.0, 5.25, 1e9 + 0.5, 1e-9]
TIME_COLUMNS = ("at", "ordered", "paid", "since")
TYPES = {
    **dict.fromkeys(["number", "item", "order", "version", *TIME_COLUMNS], pa.int64()),
    **dict.fromkeys(["user", "buyer", "kind", "brand", "country"], pa.string()),
    **dict.fromkeys(["amount", "price"], pa.float64()),
}
COLUMNS = {
    "rows": ["number", "user", "item", "at", "amount"],
    "orders": ["order", "buyer", "item", "brand", "kind", "ordered", "paid", "amount"],
    "clicks": ["user", "item", "at", "amount"],
    "prices": ["item", "since", "version", "price", "brand"],
    "users": ["user", "country"],
}


def declaration(delay=None, time_unit=None):
    orders = sf.EventTable("orders", time="ordered", known_at="paid", id="order")
    clicks = sf.EventTable("clicks", time="at")
    prices = sf.EventTable("prices", time="since", id="version")
    buyer, windows = {"user": "buyer"}, ["30m", "3h", 3, "all"]
    everything = {"column": "amount", "functions": list(FUNCTIONS), "windows": windows}
    entries = [
        sf.AsOf(prices, by="item", columns=["price", "brand"], name="now"),
        sf.AsOf(sf.EventTable("users"), by="user", columns=["country"]),
        sf.Window(orders, by=buyer, **everything, half_life="1h", where={"kind": ["buy", None]}, name="spent"),
        sf.Window(clicks, by="user", **everything, half_life="20s", name="clicked"),
        sf.Window(clicks, by=["user", "item"], functions=["count", "time_since_last"], windows=[2, "1h"]),
        sf.Window(orders, by={"now_brand": "brand"}, column="kind", functions=["last", "distinct"], windows=windows),
        sf.Recent(orders, by=buyer, columns=["item", "amount"], max_length=4),
        sf.Recent(clicks, by="user", columns=["amount", "item"], max_length=2),
        sf.Outcome(orders, by=buyer, horizon="1h", name="soon"),
        sf.Outcome(clicks, by="user", column="amount", function="last", horizon="30m", where={"item": [1, 2]}),
    ]
    return sf.EventFeatures(entries, time="at", delay=delay, time_unit=time_unit)


def random_tables(seed, size=60):
    """Lists of dicts, by the tables' names. `rows` is among them. Times are seconds."""
    choose = random.Random(seed)

    def maybe(value):
        return None if choose.random() < 0.06 else value

    def time():
        return CHANGE_OF_CLOCKS + STEP * choose.randint(-15, 15)

    def user():
        return maybe(choose.choice(["ann", "ann", "ann", "bob", "Bob", ""]))

    def click():
        item, amount = maybe(choose.randint(1, 3)), choose.choice(AMOUNTS)
        return {"user": user(), "item": item, "at": maybe(time()), "amount": amount}

    def order(number):
        ordered = time()
        paid = ordered + STEP * choose.choice([-3, 0, 0, 0, 1, 2, 9])
        times = {"ordered": maybe(ordered), "paid": maybe(paid)}
        texts = {"buyer": user(), "brand": maybe(choose.choice("xy")), "kind": maybe(choose.choice(["buy", "return"]))}
        return (
            {"order": maybe(number), "item": maybe(choose.randint(1, 3)), "amount": choose.choice(AMOUNTS)}
            | texts
            | times
        )

    def price(version):
        values = {"price": choose.choice(AMOUNTS), "brand": maybe(choose.choice("xy"))}
        return {"item": maybe(choose.randint(1, 3)), "since": maybe(time()), "version": version} | values

    def with_repeats(records):
        records = records + choose.sample(records, len(records) // 8)
        return choose.sample(records, len(records))

    return {
        "rows": [{"number": number} | row for number, row in enumerate(with_repeats([click() for _ in range(size)]))],
        "orders": with_repeats([order(number) for number in range(size)]),
        "clicks": with_repeats([click() for _ in range(size)]),
        "prices": with_repeats([price(version) for version in range(size // 2)]),
        "users": [{"user": "ann", "country": "fr"}, {"user": "bob", "country": None}, {"user": None, "country": "it"}],
    }


def as_arrow(tables, zones=("UTC",)):
    """The tables' times become timestamps, in these zones in turn. With None they have no zone."""
    converted = {}
    for index, (name, records) in enumerate(tables.items()):
        table = pa.Table.from_pylist(records, pa.schema({column: TYPES[column] for column in COLUMNS[name]}))
        zone = zones[index % len(zones)]
        for column in set(TIME_COLUMNS) & set(table.column_names):
            times = table[column].cast(pa.timestamp("s", zone)).cast(pa.timestamp("us", zone))
            table = table.set_column(table.column_names.index(column), column, times)
        converted[name] = table
    return converted


def moment(seconds):
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)


def assert_close(found, expected, columns):
    """Both are lists of dicts. A sum of floats may differ from that of `math.fsum` in its last digit."""
    assert len(found) == len(expected)
    for row, wanted in zip(found, expected, strict=True):
        for name in columns:
            value = wanted[name]
            is_right = row[name] == (pytest.approx(value, rel=1e-11, abs=1e-25) if isinstance(value, float) else value)
            assert is_right, (name, row[name], value, wanted["number"])
