"""The walk over a sorted stream, cut into tiny chunks so that events are carried across every kind of boundary."""

import math
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.events.kernels import Latest, Rolling
from sparkfeat.events.stream import Stream, annotate
from tests.events import brute_force

FUNCTIONS = ["count", "sum", "mean", "min", "max", "time_since_last"]
SCHEMA = pa.schema(
    {"number": pa.int64(), "key": pa.string(), "at": pa.int64(), "value": pa.float64(), "is_row": pa.bool_()}
)
RECORDS = st.lists(
    st.fixed_dictionaries(
        {
            "key": st.sampled_from(["a", "a", "b", None]),
            "time": st.sampled_from([*range(-3, 12), None]),
            "value": st.sampled_from([None, 0.1, 0.7, -2.0, 5.0, 1e30, 1e-300]),
            "is_row": st.booleans(),
        }
    ),
    max_size=40,
)
FAR = 2**57 - 5  # Times past the year 6000, on both sides of a power of two.


def walk(records, summary, delay, chunk_rows, each_is_both):
    """Returns the rows, the events, and each row's results."""
    records = [{**record, "known": record["time"], "number": number} for number, record in enumerate(records)]
    for record in records:
        waits = not each_is_both and not record["is_row"]
        record["at"] = None if record["time"] is None else FAR + record["time"] + waits * delay
    ordered = sorted(records, key=lambda record: (record["key"] or "", record["at"] or 0, record["value"] or 0))
    batches = pa.Table.from_pylist(ordered, SCHEMA).to_batches(chunk_rows)
    stream = Stream(1, [1], 2, [3], *((None, delay) if each_is_both else (4, 0)))
    with patch.multiple("sparkfeat.events.stream", _CHUNK_ROWS=chunk_rows, _BATCH_VALUES=20):
        parts = list(annotate(batches, stream, summary))
    found = sorted(row for columns in parts for row in zip(*(column.to_pylist() for column in columns), strict=True))
    rows = [record for record in records if each_is_both or record["is_row"]]
    assert [number for number, *_ in found] == [row["number"] for row in rows]
    return rows, [record for record in records if each_is_both or not record["is_row"]], [row[1:] for row in found]


@given(RECORDS, st.integers(0, 3), st.integers(1, 9), st.booleans())
def test_rolling_aggregates_equal_brute_force_and_ignore_the_chunks(records, delay, chunk_rows, each_is_both):
    summary = Rolling(FUNCTIONS, [1, 6], delay)
    rows, events, found = walk(records, summary, delay, chunk_rows, each_is_both)
    for row, results in zip(rows, found, strict=True):
        expected = [brute_force.aggregate(name, row, events, delay, window) for name in FUNCTIONS for window in (1, 6)]
        np.testing.assert_allclose(np.array(results, float), np.array(expected, float), rtol=1e-12)
    assert found == walk(records, summary, delay, 100, each_is_both)[2]


@given(RECORDS, st.integers(0, 3), st.integers(1, 9), st.booleans(), st.integers(1, 4))
def test_histories_equal_brute_force(records, delay, chunk_rows, each_is_both, max_length):
    rows, events, found = walk(records, Latest(max_length), delay, chunk_rows, each_is_both)
    assert found == [(brute_force.history(row, events, delay, max_length),) for row in rows]


def test_values_that_are_not_finite_are_left_out():
    values = [1.0, math.inf, math.nan, 2.0, 0.0]
    records = [{"key": "a", "time": time, "value": value, "is_row": True} for time, value in enumerate(values)]
    assert walk(records, Rolling(["count", "sum"], [9], 0), 0, 2, True)[2][-1] == (2, 3.0)
