"""Whatever the order in which events arrive, a store gives the bits that `EventFeatures.join` gives."""

import random

import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.events.entries import FUNCTIONS
from tests.events import worlds


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("sparkfeat.store.writing._SHORT_TAIL", 2)


def assert_same(store, rows, tables):
    expected = store.events.join(rows, tables).drop_columns(store.events.outcomes)
    found = store.join(rows)
    assert found.column_names == expected.column_names
    for name in found.column_names[rows.num_columns :]:
        assert found[name].to_pylist() == expected[name].to_pylist(), name


def replay(store, tables, choose):
    """Each table comes in random pieces, and a piece of one with an id may come twice."""
    pieces = []
    for table in store.events.tables:
        data = tables[table.name]
        cuts = sorted(choose.sample(range(len(data) + 1), min(len(data), 5)))
        for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True):
            piece = data.slice(start, stop - start)
            has_ids = table.id and not piece[table.id].null_count
            pieces += [(table.name, piece)] * (choose.choice([1, 2]) if has_ids else 1)
    for name, piece in choose.sample(pieces, len(pieces)):
        store.add(name, piece)


@pytest.mark.parametrize("seed", range(6))
def test_late_shuffled_and_repeated_events(seed, store_location, tiny_blocks):
    store = sf.EventStore(worlds.declaration(delay=[None, "20m"][seed % 2]), store_location)
    tables = worlds.as_arrow(worlds.random_tables(seed, size=[150, 3, 60][seed % 3]), ["UTC", "America/New_York"])
    replay(store, tables, random.Random(seed))
    assert_same(store, tables["rows"], tables)
    for start in range(min(4, len(tables["rows"]))):  # Alone, a row leaves most blocks closed.
        assert_same(store, tables["rows"].slice(start, 1), tables)


def long_keys(seed, functions, windows, half_life=None):
    numbers = np.random.default_rng(seed)
    count, period = 1500, numbers.choice([40, 5000])
    values = numbers.choice([np.nan, 0.1, -2.5, 1e12, 1e-9, *range(9)], count)
    events = {"key": numbers.choice([1, 1, 1, 2], count), "at": numbers.integers(0, period, count), "value": values}
    events["kind"] = numbers.choice(["a", "b", "rare"], count, p=[0.6, 0.38, 0.02])
    table = sf.EventTable("events", time="at")
    options = {"column": "value", "functions": functions, "windows": windows, "half_life": half_life}
    entries = [
        sf.Window(table, "key", **options, name="any"),
        sf.Window(table, "key", **options, where={"kind": "rare"}, name="rare"),
        sf.Recent(table, "key", columns=["value", "kind"], max_length=7, where={"kind": "rare"}),
    ]
    rows = {"key": numbers.choice([1, 1, 2, 3], 8), "at": numbers.integers(0, period + 9, 8), "value": values[:8]}
    return sf.EventFeatures(entries, time="at", time_unit="s"), pa.table(rows), {"events": pa.table(events)}


@pytest.mark.parametrize("seed", range(4))
def test_the_summaries_of_closed_blocks_give_the_same_bits(seed, store_location, tiny_blocks):
    functions = [name for name in FUNCTIONS if name != "distinct"]
    events, rows, tables = long_keys(seed, functions, ["17s", "900s", 3, 400, "all"], ["2s", "300s"][seed % 2])
    store = sf.EventStore(events, store_location)
    replay(store, tables, random.Random(seed))
    for start in range(len(rows)):
        assert_same(store, rows.slice(start, 1), tables)
    assert_same(store, rows[:3], tables)


@pytest.mark.parametrize("seed", range(4))
def test_a_trim_changes_no_answer_from_its_time_on(seed, store_location, tiny_blocks):
    events, rows, tables = long_keys(seed, ["sum", "last", "distinct"], ["9s", 12])
    store = sf.EventStore(events, store_location)
    before = int(np.median(rows["at"]))
    store.add("events", tables["events"][:1000])
    store.trim(before)
    store.add("events", tables["events"][1000:])
    store.trim(before)
    later = rows.filter(np.array(rows["at"]) >= before)
    assert_same(store, pa.concat_tables([later, later.set_column(1, "at", [[before] * len(later)])]), tables)
    with pytest.raises(sf.SparkfeatError, match=f"at={before - 1}, but .* was trimmed for rows from {before} on"):
        store.join({"key": 1, "at": before - 1, "value": 1.0})
