"""Whatever the types of the events and of the rows, a store gives what `EventFeatures.join` gives."""

import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.store import transactions, writing
from tests.store.checks import ROWS, expected, filled, orders, spending

EVENTS = sf.EventTable("events", time="at")
DAY = dt.date(2024, 7, 1)
NOON = dt.datetime(2024, 7, 1, 12)


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(writing, "_SHORT_TAIL", 2)


def latest(columns=("value",), by="key", table=EVENTS, **options):
    entries = [sf.Recent(table, by, columns=list(columns), max_length=9, name="recent")]
    entries += [sf.Window(table, by, column=name, functions=["last"], windows=["all"], name=name) for name in columns]
    return sf.EventFeatures(entries, time="at", **options)


def served(events, location, *pieces):
    store = sf.EventStore(events, location)
    for piece in pieces:
        store.add("events", piece)
    return store


def assert_same(store, rows, table):
    found, wanted = store.join(rows), store.events.join(rows, {"events": table})
    assert found.schema == wanted.schema
    assert found.equals(wanted)
    return found


VALUES = {
    "bool": pa.array([True, False, None]),
    "int8": pa.array([-128, 127, None], pa.int8()),
    "uint32": pa.array([2**32 - 1, 0, None], pa.uint32()),
    "int64": pa.array([2**63 - 1, -(2**63), None]),
    "uint64": pa.array([2**64 - 1, 0, None], pa.uint64()),
    "float32": pa.array([0.1, np.inf, None], pa.float32()),
    "decimal": pa.array([Decimal("0.00000000"), Decimal("-12345678901234567890.12345678"), None]),
    "text": pa.array(["", "é\0'", None]),
    "large": pa.array(["a", "b", None], pa.large_string()),
    "coded": pa.array(["a", "b", None]).dictionary_encode(),
    "bytes": pa.array([b"\xff\0", b"", None]),
    "date": pa.array([DAY, dt.date(1, 1, 1), None]),
    "seconds": pa.array([-1, 5, None], pa.timestamp("s", "Europe/Paris")),
    "nanoseconds": pa.array([-1, 10**18 + 1, None], pa.timestamp("ns")),
    "duration": pa.array([-1, 5, None], pa.duration("ms")),
    "time": pa.array([1, 5, None], pa.time32("s")),
    "list": pa.array([[1, None], [], None]),
    "struct": pa.array([{"a": 1, "b": ["x"]}, {"a": None, "b": None}, None]),
    "nothing": pa.nulls(3),
    "no_floats": pa.nulls(3, pa.float64()),
}


def test_columns_of_every_type_come_back_in_that_type(store_location):
    table = pa.table({"key": [1] * 9, "at": [1, 2, 3, 4, 4, 4, 5, 6, 7]})
    for name, values in VALUES.items():
        table = table.append_column(name, values.take([0, 1, 2] * 3))
    store = served(latest(VALUES, time_unit="s"), store_location, table[5:], table[:5])
    rows = pa.table({"key": [1, 1, 1, 2, None], "at": [9, 3, None, 9, 9]})
    assert_same(store, rows, table)
    assert_same(store, rows[:0], table)


def test_each_kind_of_table_gives_its_own_kind(store_location):
    table = pd.DataFrame({"key": [1, 1], "at": pd.to_datetime([NOON, NOON], utc=True), "value": [2**60 + 1, 3]})
    table["when"] = table["at"].dt.tz_convert("Asia/Tokyo")
    store = served(latest(["value", "when"]), store_location, table)
    rows = pd.DataFrame({"key": [1.0, None], "at": pd.Timestamp("2024-07-02", tz="UTC")}, index=["b", "a"])
    pd.testing.assert_frame_equal(store.join(rows), store.events.join(rows, {"events": table}))
    row = {"key": 1, "at": "2024-07-02T00:00Z"}
    frame = pl.DataFrame([row])
    found, wanted = store.join(frame), store.events.join(frame, {"events": table})
    assert found.schema == wanted.schema
    assert found.equals(wanted)
    assert store.join(row).equals(store.join({name: [value] for name, value in row.items()}))
    assert_same(store, [row], table)


@pytest.mark.parametrize(
    "values",
    [
        [None, 1, 2.5, 3],
        [None, "a", None, "b"],
        [1, 2**63 + 1, -4],
        [Decimal("1.5"), Decimal("100.125"), 7, 0.25],
        [Decimal("1.5"), 0.123456, Decimal("2.5"), 4],
        [7, Decimal("0.5")],
        [[], [1], [2.5], None],
        [np.datetime64("2024-07-01T00:00:01"), NOON.replace(microsecond=5)],
    ],
    ids=str,
)
def test_single_events_widen_a_column(values, store_location):
    events = [{"key": 1, "at": at, "value": value} for at, value in enumerate(values)]
    store = served(latest(time_unit="s"), store_location, *events)
    assert store.join({"key": 1, "at": 9})["recent_value"].to_pylist() == [values]


def test_a_column_that_pandas_left_empty_can_become_text(store_location):
    window = sf.Window(EVENTS, "key", functions=["count"], windows=["all"], where={"kind": "buy"}, name="buys")
    empty = pd.DataFrame({"key": [np.nan], "at": [1], "kind": [np.nan]})
    store = served(sf.EventFeatures([window], time="at"), store_location, empty)
    assert store.join({"key": "a", "at": 9})["buys_count_all"].to_pylist() == [0]
    store.add("events", {"key": "a", "at": 1, "kind": "buy"})
    assert store.join({"key": "a", "at": 9})["buys_count_all"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": "x"}, "'value' of the table 'events' holds string, but the store has int64"),
        ({"value": True}, "holds bool, but the store has int64"),
        ({"key": 2.0**60}, "digits may be lost"),
        ({"key": "1"}, "holds string, but the store has int64"),
        ({"at": "2024-07-01T12:00Z"}, "holds timestamp.*but the store has timestamp"),
    ],
)
def test_an_event_that_no_type_holds_is_refused(change, message, store_location):
    first = {"key": 1, "at": NOON, "value": 1}
    store = served(latest(), store_location, first)
    with pytest.raises(sf.SparkfeatError, match=message):
        store.add("events", first | change)
    assert_same(store, [{"key": 1, "at": NOON.replace(hour=13)}], [first])


def test_keys_are_only_text_and_never_run_together(store_location):
    texts = ["", "a", "a:", ":a", "1:a", "'; DROP TABLE sparkfeat; --", '"', "*", "[a]", "%", "\0", "a\0", "é", "state"]
    pairs = [(first, second) for first in texts for second in texts]
    table = pa.table({"key": [pair[0] for pair in pairs], "other": [pair[1] for pair in pairs]})
    rows = table.append_column("at", [[9] * len(pairs)])
    table = table.append_column("at", [[1] * len(pairs)]).append_column("value", [range(len(pairs))])
    entries = [
        sf.Window(EVENTS, by, column="value", functions=["count", "sum"], windows=["30s"], name=name)
        for name, by in {"one": "key", "both": ["key", "other"]}.items()
    ]
    store = served(sf.EventFeatures(entries, time="at", time_unit="s"), store_location, table)
    store.trim(9)
    assert assert_same(store, rows, table)["both_sum_30s"].to_pylist() == list(range(len(pairs)))


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ([7, 0], [7.0, -0.0, 7.5]),
        ([7.0, 0.5], [7, 8]),
        ([Decimal("7.50"), Decimal("8.00")], [7.5, 8.0]),
        ([2**60, 2**60 + 1], [2**60 + 1, 1]),
        ([True, False], [False]),
        ([DAY], [DAY]),
        ([b"\xff"], [b"\xff", b""]),
    ],
    ids=str,
)
def test_keys_match_by_value(stored, asked, store_location):
    table = pa.table({"key": stored, "at": [1] * len(stored), "value": range(len(stored))})
    store = served(latest(time_unit="s"), store_location, table)
    found = assert_same(store, pa.table({"key": asked, "at": [9] * len(asked)}), table)
    assert found["value_last_all"][0].is_valid


def test_dates_are_known_at_the_end_of_their_day_only_beside_finer_times(store_location):
    table = pa.table({"key": [1] * 6, "at": [DAY + dt.timedelta(days) for days in range(6)], "value": range(6)})
    entries = [*latest().entries, sf.AsOf(EVENTS, "key", columns=["value"], name="now")]
    store = served(sf.EventFeatures(entries, time="at"), store_location, table)
    assert_same(store, pa.table({"key": [1, 1], "at": [DAY, DAY + dt.timedelta(3)]}), table)
    assert_same(store, pa.table({"key": [1] * 4, "at": [NOON + dt.timedelta(n / 2) for n in range(4)]}), table)
    with pytest.raises(sf.SparkfeatError, match="unknown when each day ends"):
        store.join({"key": 1, "at": "2024-07-03T00:00Z"})


def test_times_may_come_in_any_unit_and_zone(store_location):
    times = [pa.array([-1500], pa.timestamp("ns", "Asia/Tokyo")), pa.array([10**11], pa.timestamp("s", "UTC"))]
    store = served(latest(), store_location, *(pa.table({"key": [1], "at": at, "value": [1]}) for at in times))
    rows = pa.table({"key": [1, 1], "at": pa.array([-1, 10**17 + 1], pa.timestamp("us", "UTC"))})
    assert store.join(rows)["recent_age"].to_pylist() == [[1e-6], [1e11, 1e-6]]


def write_csv(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize("order", [1, -1])
def test_files_whose_types_are_guessed_apart_give_what_one_file_gives(order, store_location, tmp_path):
    header, first, second = "key,at,value,kind", ["7,1,10,1", "8,2,11,2", "7,3,12,1"], ["007,1,x,1", "7,4,y,b"]
    buys = sf.Window(EVENTS, "key", functions=["count"], windows=["all"], where={"kind": ["1", "b"]}, name="buys")
    events = sf.EventFeatures([*latest().entries, buys], time="at", time_unit="s")
    files = [write_csv(tmp_path / f"{n}.csv", header, *lines) for n, lines in enumerate([first, second])]
    store = served(events, store_location, *files[::order])
    whole = write_csv(tmp_path / "whole.csv", header, *first, *second)
    assert_same(store, [{"key": "7", "at": 9}, {"key": "007", "at": 9}], whole)
    assert_same(store, write_csv(tmp_path / "rows.csv", "key,at", "7,9"), whole)
    with pytest.raises(sf.SparkfeatError, match="'key' of the table 'events' came from a file as text"):
        store.join({"key": 7, "at": 9})


@pytest.mark.parametrize(("text", "key"), [("7", "7"), ("7", 7), ("2024-07-01", DAY), ("1.5", 1.5), ("true", True)])
def test_keys_of_a_file_meet_typed_ones(text, key, store_location, tmp_path):
    file, event = write_csv(tmp_path / "events.csv", "key,at,value", f"{text},1,5"), {"key": key, "at": 2, "value": 6}
    store = served(latest(time_unit="s"), store_location, file)
    assert_same(store, [{"key": key, "at": 9}], file)
    store.add("events", event)
    assert store.join({"key": key, "at": 9})["recent_value"].to_pylist() == [[5, 6]]
    store.clear()
    store.add("events", event)
    assert_same(store, write_csv(tmp_path / "rows.csv", "key,at", f"{text},9"), [event])
    store.add("events", file)
    assert store.join({"key": key, "at": 9})["recent_value"].to_pylist() == [[5, 6]]


def test_a_file_with_only_a_header_settles_no_type(store_location, tmp_path):
    store = served(latest(), store_location, write_csv(tmp_path / "events.csv", "key,at,value"))
    assert store.join({"key": 7, "at": NOON})["recent_value"].to_pylist() == [[]]


def test_a_key_that_a_file_spells_its_own_way_is_found_or_refused(store_location, tmp_path):
    event = {"key": NOON, "at": 1, "value": 5}
    file = tmp_path / "events.json"
    file.write_text(json.dumps(event | {"key": "2024-07-01 12:00", "at": 9}))
    store = served(latest(time_unit="s"), store_location, [event])
    assert assert_same(store, file, [event])["value_last_all"].to_pylist() == [5]
    store.clear()
    store.add("events", file)
    with pytest.raises(sf.SparkfeatError, match="not all of which is plainly timestamp_ntz"):
        store.join({"key": NOON, "at": 10})


def test_a_file_is_not_cast_to_text_that_it_may_have_spelled_otherwise(store_location, tmp_path):
    store = served(latest(time_unit="s"), store_location, {"key": 1, "at": 1, "value": "x"})
    file = write_csv(tmp_path / "events.csv", "key,at,value", "1,2,1.50")
    with pytest.raises(sf.SparkfeatError, match=r"give types=\{'value': 'text'\}"):
        store.add("events", file)
    store.add("events", file, types={"value": "text"})
    assert store.join({"key": 1, "at": 9})["recent_value"].to_pylist() == [["x", "1.50"]]


@pytest.mark.parametrize(("id_", "count"), [(1, 1), (None, 3), (np.nan, 3)])
def test_equal_events_are_one_only_with_an_id(id_, count, store_location):
    event = pa.table({"id": [id_], "key": [1], "at": [1], "value": [1]})
    events = latest(table=sf.EventTable("events", time="at", id="id"), time_unit="s")
    store = served(events, store_location, event, pa.concat_tables([event, event]))
    assert store.join({"key": 1, "at": 9})["recent_value"].to_pylist() == [[1] * count]


def test_an_id_with_other_values_is_refused_and_nothing_is_written(store_location):
    store = filled(store_location, 30)
    fresh, changed = store.freshness(), orders(4, 5).to_pylist()[0] | {"amount": 0.5}
    with pytest.raises(sf.SparkfeatError, match="two events with user='u1', at=148, id=4, but they differ in 'amount'"):
        store.add("orders", [*orders(30, 40).to_pylist(), changed])
    assert store.join(ROWS).to_pylist() == expected(30)
    assert store.freshness() == fresh


def test_versions_that_nothing_orders_are_refused_and_nothing_is_written(store_location):
    events = sf.EventFeatures([sf.AsOf(sf.EventTable("events"), "key", columns=["value"])])
    store = served(events, store_location, {"key": 1, "value": "a"}, {"key": 1, "value": "a"})
    with pytest.raises(sf.SparkfeatError, match="two versions with key=1, and nothing orders them"):
        store.add("events", {"key": [2, 1], "value": ["c", "b"]})
    assert store.join({"key": [1, 2]})["events_value"].to_pylist() == ["a", None]


def test_a_giant_tie(store_location):
    table = pa.table({"key": [1] * 3002, "at": [1, *[2] * 3000, 3], "value": np.random.default_rng(0).random(3002)})
    window = sf.Window(EVENTS, "key", column="value", functions=["sum", "last"], windows=[7, 3001, "2s"])
    store = served(sf.EventFeatures([window], time="at", time_unit="s"), store_location, table[1000:], table[:1000])
    for at in range(2, 6):
        assert_same(store, [{"key": 1, "at": at}], table)


@pytest.mark.parametrize(
    ("module", "limit"), [(transactions, "_TRANSACTION_EVENTS"), (writing, "_MOST_OPENED")], ids=["large", "late"]
)
def test_an_add_of_several_transactions_can_be_repeated_without_ids(module, limit, store_location, monkeypatch):
    store = sf.EventStore(spending(), store_location)
    table = orders(0, 90).set_column(0, "id", pa.nulls(90, pa.int64()))
    store.add("orders", table[:60])
    monkeypatch.setattr(module, limit, 25)
    store.add("orders", table[60:])
    store.add("orders", table[60:])
    assert store.join(ROWS).to_pylist() == expected(90)
