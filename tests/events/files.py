"""A few orders, as clean tables and as people save them, with the features worked out by hand."""

import datetime

import pyarrow as pa

import sparkfeat as sf

_ORDERS = sf.EventTable("orders", time="ordered")
EVENTS = sf.EventFeatures(
    [
        sf.Window(_ORDERS, by="user", column="amount", functions=["count", "sum"], windows=["7d"], name="spent"),
        sf.Recent(_ORDERS, by="user", columns=["item"], max_length=2, name="last"),
        sf.AsOf(sf.EventTable("users"), by="user", columns=["country"]),
    ],
    time="at",
)
ROWS = pa.table({"user": ["ann", "bob", "cy"], "at": [datetime.datetime(2024, 7, 3, 12)] * 3})
ORDERS = pa.table(
    {
        "user": ["ann", "ann", "bob"],
        "ordered": [datetime.datetime(2024, 7, day, hour) for day, hour in [(2, 15), (1, 9), (2, 12)]],
        "item": [2, 1, 3],
        "amount": [1200.5, 4.25, 7.0],
    }
)
USERS = pa.table({"user": ["ann", "bob"], "country": ["fr", "it"]})
EXPECTED = {
    "spent_count_7d": [2, 1, 0],
    "spent_sum_7d": [1204.75, 7.0, None],
    "last_item": [[1, 2], [3], []],
    "last_age": [[51 * 3600, 21 * 3600], [24 * 3600], []],
    "users_country": ["fr", "it", None],
}

# Each with its seconds before 10:00 UTC.
WITH_OFFSETS = {
    "2024-07-01T11:00+02:00": 3600,
    "2024-07-01 10:10 +01": 3000,
    "2024-07-01 10:20:00,5 +0100": 2399.5,
    "2024-07-01 09:30:00.250000999Z": 1799.75,
}

CLEAN_ORDERS = """\
user,ordered,item,amount
ann,2024-07-02 15:00,2,1200.5
ann,2024-07-01 09:00,1,4.25
bob,2024-07-02 12:00,3,7
"""
SAVED_ORDERS = {
    "german.csv": """\
\ufeffBestellungen im Juli;;;
 User ;ORDERED;Item;Amount
ann;02.07.2024 15:00;2;1.200,50 €
;;;
ann;01.07.2024 09:00;1;4,25 €
bob;02.07.2024 12:00;3;7,00 €
""",
    "american.tsv": """\
User\tOrdered\tItem\tAmount\tNote
ann\tJul 2, 2024 3:00 PM\t2\t$1,200.50\t01/02/2024
ann\tJul 1, 2024 9:00 AM\t1\t$4.25\t

bob\tJul 2, 2024 12:00 PM\t3\t$7\t
""",
    "api.json": """[
{"User": "ann", "ordered": "2 July 2024 15:00", "item": 2, "amount": "1,200.50"},
{"User": "ann", "ordered": "1 July 2024 09:00", "item": 1, "amount": 4.25},
{"User": "bob", "ordered": "2 July 2024 12:00", "item": 3, "amount": 7}
]""",
}


def added(joined):
    """The new columns as lists, from a table of any library."""
    if hasattr(joined, "collect"):
        joined = joined.collect()
    if hasattr(joined, "iloc"):
        joined = pa.Table.from_pandas(joined[list(EXPECTED)], preserve_index=False)
    table = joined if isinstance(joined, pa.Table) else joined.to_arrow()
    return table.select(list(EXPECTED)).to_pydict()
