"""The walk over a sorted stream, cut into tiny chunks so that a key is continued across every kind of boundary."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.columns.types import type_name
from sparkfeat.events.entries import FUNCTIONS
from sparkfeat.events.kernels import Lookup
from sparkfeat.events.stream import ROW, TIME_BITS, Stream, annotate
from sparkfeat.events.timeline import Timeline

FAR = 2**57 - 50  # Times past the year 6000, on both sides of a power of two.
TABLE = sf.EventTable("events", time="at")
SCHEMA = pa.schema({"number": pa.int64(), "key": pa.int64(), "at": pa.int64(), "value": pa.float64()})


def declaration(windows=("3us", "40us", 1, 25, "all"), functions=FUNCTIONS):
    half_life = "1us" if "decayed_sum" in functions else None
    entries = [
        sf.Window(TABLE, "key", column="value", functions=list(functions), windows=list(windows), half_life=half_life),
        sf.Recent(TABLE, "key", columns=["value"], max_length=4),
    ]
    return sf.EventFeatures(entries, time="at", time_unit="us")


def records(seed, count):
    random = np.random.default_rng(seed)
    values = random.choice([np.nan, np.inf, 0.1, 0.7, -2.0, 5.0, 1e30, 1e-300, *range(20)], count)
    times = FAR + random.integers(0, random.choice([20, 400]), count)
    columns = [np.arange(count), random.choice([1, 1, 1, 1, 2, 3], count), times, pa.array(values, from_pandas=True)]
    return pa.table(columns, schema=SCHEMA)


def walk(events, rows, table, chunk_records, batch_records=5, drops_repeats=False, passed=("number",), hashes=None):
    """With `table` None, the rows are the events too. With `hashes`, the stream is sorted by that of each key."""
    types = {field.name: type_name(field.type) for field in SCHEMA}
    [step] = events._plan.passes(types, {TABLE: types})
    sides = [rows] if table is None else [rows, table]
    sides = [side.append_column("source", [[ROW + number] * len(side)]) for number, side in enumerate(sides)]
    both, prefix = pa.concat_tables(sides), "prefix" if hashes else None
    if hashes:
        both = both.append_column(prefix, [[hashes[key] << TIME_BITS for key in both["key"].to_pylist()]])
    ordered = both.sort_by([(name, "ascending") for name in (prefix or "key", "at", "source")])
    source = None if table is None else "source"
    stream = Stream(["key"], "at", source, passed, {"value": "value"}, [{"value": "value"}], drops_repeats, prefix)
    with patch.multiple("sparkfeat.events.stream", _CHUNK_RECORDS=chunk_records, _BATCH_VALUES=700):
        parts = list(annotate(ordered.to_batches(batch_records), stream, [Lookup(step.feeds[0])]))
    batches = [pa.record_batch(columns, names=[*passed, *events.columns]) for columns in parts]
    return pa.Table.from_batches(batches).sort_by([(name, "ascending") for name in passed])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("rows_are_events", [False, True])
def test_the_chunks_change_no_bit(seed, rows_are_events):
    events = declaration() if seed % 2 else declaration(windows=["9us", 12])
    rows = records(seed, 120)
    table = None if rows_are_events else records(seed + 100, 200)
    whole = events.join(rows, {"events": table or rows})
    found = walk(events, rows, table, chunk_records=[1, 7, 30][seed % 3])
    assert found.select(events.columns).to_pydict() == whole.select(events.columns).to_pydict()


@pytest.mark.parametrize("hashes", [(7, 7, 7, 7), (-1, 5, -1, 5), (4, 3, 3, 0)])
@pytest.mark.parametrize("batch_records", [1, 50])
def test_keys_that_share_a_hash_stay_apart(hashes, batch_records):
    events, table = declaration(functions=["sum", "last"]), records(1, 90)
    rows = records(0, 60).set_column(1, "key", [[1, 2, 3, None] * 15])
    found = walk(events, rows, table, 7, batch_records, hashes=dict(zip([1, 2, 3, None], hashes, strict=True)))
    whole = events.join(rows, {"events": table})
    assert found.select(events.columns).to_pydict() == whole.select(events.columns).to_pydict()


def test_equal_rows_are_passed_on_once_even_across_a_cut():
    rows = records(0, 40).set_column(2, "at", [[FAR] * 37 + [FAR + 1] * 3]).set_column(1, "key", [[1] * 40])
    found = walk(declaration(functions=["count"]), rows, records(1, 9), 4, drops_repeats=True, passed=["key", "at"])
    assert found["at"].to_pylist() == [FAR, FAR + 1]


@pytest.mark.parametrize(("window", "most"), [("all", 10), ("50us", 200), (50, 200)])
def test_a_long_key_keeps_only_the_events_that_a_window_can_reach(window, most):
    functions = [name for name in FUNCTIONS if name != "distinct"]
    types = {field.name: type_name(field.type) for field in SCHEMA}
    [step] = declaration([window], functions)._plan.passes(types, {TABLE: types})
    lookup = Lookup(step.feeds[0])
    followers = lookup.follow()
    for start in range(0, 3000, 100):
        chunk = Timeline.of_one_key(np.arange(start, start + 100), {"value": pa.array(np.ones(100))})
        counts = lookup.compute(chunk, chunk, followers)[0]
        assert sum(follower.held for follower in followers) <= most
    assert counts[-1] == (2999 if window == "all" else 50)
