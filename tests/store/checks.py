"""What the tests of the store share."""

import pyarrow as pa

import sparkfeat as sf

ORDERS = sf.EventTable("orders", time="at", id="id")


def spending(**options):
    """Each order is in two feeds, and a third is looked up by a column that the first adds."""
    sums = {"column": "amount", "functions": ["count", "sum"], "windows": ["all"]} | options
    entries = [
        sf.Window(ORDERS, by="user", **sums, name="user"),
        sf.Window(ORDERS, by="shop", **sums, name="shop"),
        sf.Window(ORDERS, by="user", column="shop", functions=["last"], windows=[1], name="visited"),
        sf.Window(ORDERS, by={"visited_last_1": "shop"}, **sums, name="chained"),
    ]
    return sf.EventFeatures(entries, time="at", time_unit="s")


def orders(start, stop):
    """Their times are not in the order of their ids."""
    ids = range(start, stop)
    keys = {"user": [f"u{number % 3}" for number in ids], "shop": [number % 2 for number in ids]}
    return pa.table({"id": ids, "at": [number * 37 % 1000 for number in ids], "amount": ids} | keys)


ROWS = pa.table({"user": ["u0", "u1", "u2"], "shop": [0, 1, 1], "at": [2000, 2000, 500]})


def expected(count):
    """The answer of `spending` to `ROWS`, after the first so many orders."""
    return spending().join(ROWS, {"orders": orders(0, count + 1)[:count]}).to_pylist()


def filled(location, count=10, **options):
    store = sf.EventStore(spending(), location, **options)
    store.add("orders", orders(0, count))
    return store
