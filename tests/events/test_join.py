"""`EventFeatures.join`, against brute force and by hand."""

import datetime
import math
import random
import statistics
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from tests.events import brute_force, worlds
from tests.events.files import WITH_OFFSETS
from tests.events.refusals import REFUSALS

EVENTS = sf.EventTable("t", time="at")
LATE = sf.EventTable("t", time="at", known_at="known")
WITH_ID = sf.EventTable("t", time="at", id="id")
JULY = [datetime.date(2024, 7, day) for day in range(1, 5)]


def join(entry, times, events, delay=None, **row_columns):
    """The entry's columns for rows of one key at these times, which are seconds if they are numbers."""
    rows = {"k": ["a"] * len(times), "at": times, **row_columns}
    declared = sf.EventFeatures([entry], "at", delay=delay, time_unit="s" if isinstance(times[0], int) else None)
    joined = declared.join(rows, {"t": {"k": ["a"] * len(events["at"]), **events}})
    columns = [joined[name].to_pylist() for name in declared.columns]
    return columns if len(columns) > 1 else columns[0]


def window(function, length="all", table=EVENTS, column="v", **options):
    return sf.Window(table, "k", column=column, functions=function, windows=length, **options)


def after_all(function, values, length="all"):
    return join(window(function, length), [len(values)], {"at": list(range(len(values))), "v": values})[0]


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_brute_force(seed):
    events = worlds.declaration(delay=[None, "20m"][seed % 2])
    tables = worlds.random_tables(seed, size=[60, 0, 1, 3, 90][seed % 5])
    data = worlds.as_arrow(tables, [[None], ["America/New_York", "UTC", "Asia/Kolkata"]][seed % 3 > 0])
    found = events.join(data["rows"], data).to_pylist()
    worlds.assert_close(found, brute_force.join(events, tables["rows"], tables), events.columns)


@pytest.mark.parametrize("seed", range(10))
def test_what_became_known_after_a_cut_changes_no_feature_before_it(seed):
    events = worlds.declaration(delay=[None, "20m"][seed % 2], time_unit="s")
    cut = worlds.CHANGE_OF_CLOCKS + worlds.STEP * random.Random(seed).randint(-5, 5)
    last_seen = cut - 1200 * (seed % 2)
    tables, others = worlds.random_tables(seed), worlds.random_tables(seed + 100)
    changed = dict(tables)
    for name, clock in [("orders", "paid"), ("clicks", "at"), ("prices", "since")]:
        # A version holds from its own time on, and an event is seen only after it.
        first_unseen = last_seen + (name == "prices")
        kept = [record for record in tables[name] if (record[clock] or 0) < first_unseen]
        changed[name] = kept + [record for record in others[name] if (record[clock] or 0) >= first_unseen]

    names = [name for name in events.columns if name not in events.outcomes]
    before, after = (events.join(tables["rows"], data).select(names).to_pylist() for data in (tables, changed))
    is_early = [(row["at"] or 0) <= cut for row in tables["rows"]]
    assert sum(is_early) > 10
    assert [row for row, early in zip(before, is_early, strict=True) if early] == [
        row for row, early in zip(after, is_early, strict=True) if early
    ]
    assert before != after


@pytest.mark.parametrize(
    ("function", "value", "if_empty"),
    [
        ("count", 3, 0),
        ("sum", 12, None),
        ("mean", 4, None),
        ("std", math.sqrt(12), None),
        ("min", 2, None),
        ("max", 8, None),
        ("last", 2, None),
        ("distinct", 2, 0),
        ("time_since_last", 10, None),
        ("decayed_sum", 2 / 8 + 8 / 4 + 2 / 2, None),
        ("decayed_mean", (2 / 8 + 8 / 4 + 2 / 2) / (1 / 8 + 1 / 4 + 1 / 2), None),
        ("ratio", 10 / 4, None),
    ],
)
def test_each_function_leaves_nulls_out(function, value, if_empty):
    events = {"at": [10, 20, 30, 35, 36], "v": [2.0, 8.0, 2.0, None, math.nan]}
    entry = window(function, half_life="10s" if "decayed" in function else None)
    assert join(entry, [40, 10], events, v=[10, 10]) == [pytest.approx(value), if_empty]


def test_with_no_column_every_event_counts():
    assert join(window(["count", "time_since_last"], column=None), [9], {"at": [1, 2], "v": [1, None]}) == [[2], [7]]


def test_a_window_holds_its_start_and_not_its_end():
    events = {"at": [84, 85, 94, 95], "v": [1, 10, 100, 1000]}
    assert join(window("sum", "10s"), [100], events, delay="5s") == [110]


def test_a_whole_number_is_the_latest_so_many_events():
    assert join(window("sum", 2), [2, 9], {"at": [1, 2, 3], "v": [1, 10, 100]}) == [1, 110]


def test_a_null_takes_a_place_among_the_latest_events():
    assert after_all("sum", [1, 10, None], 2) == 10


def test_an_event_counts_from_when_it_is_known_and_never_before_it_happens():
    events = {"at": [1, 20, 1], "known": [10, 5, None], "v": [1, 10, 100]}
    assert join(window("sum", table=LATE), [10, 11, 20, 21], events) == [None, 1, 1, 11]


def test_ties_go_by_id_and_otherwise_by_value():
    events = {"at": [1, 1, 1], "id": [2, 3, 1], "v": [9, 5, 7]}
    assert join(sf.Recent(WITH_ID, "k", columns="v", max_length=3), [2], events)[0] == [[7, 9, 5]]
    assert join(sf.Recent(EVENTS, "k", columns="v", max_length=3), [2], events)[0] == [[5, 7, 9]]


def test_an_event_that_comes_twice_counts_once_if_it_has_an_id():
    events = {"at": [1, 1, 2], "id": [1, 1, 1], "v": [5, 5, 5]}
    assert join(window("count", table=WITH_ID), [9], events) == [2]
    assert join(window("count"), [9], events) == [3]


def test_where_takes_any_of_the_values_in_all_of_the_columns():
    events = {"at": [1] * 4, "kind": ["buy", None, "buy", "view"], "web": [True, True, False, True], "v": [1, 2, 4, 8]}
    assert join(window("sum", where={"kind": ["buy", None], "web": True}), [9], events) == [3]


def test_recent_lists_stay_in_step_with_their_nulls():
    events = {"at": [1, 2, 3], "item": ["tea", None, "oil"], "v": [1, 2, None]}
    entry = sf.Recent(EVENTS, "k", columns=["item", "v"], max_length=2)
    assert join(entry, [10], events, delay="2s") == [[[None, "oil"]], [[2, None]], [[8, 7]]]


def test_a_version_holds_from_its_own_time_and_is_taken_whole():
    entry = sf.AsOf(EVENTS, "k", columns="v")
    assert join(entry, [10, 11, 20, 21], {"at": [10, 20], "v": [4, None]}, delay="1s") == [None, 4, 4, None]


def test_an_id_orders_the_versions_of_one_time():
    assert join(sf.AsOf(WITH_ID, "k", columns="v"), [5], {"at": [1, 1], "id": [2, 1], "v": [3, 4]}) == [3]


def test_an_outcome_looks_ahead_and_is_null_where_the_table_ends_sooner():
    entry = sf.Outcome(LATE, "k", column="v", function="sum", horizon="10s")
    events = {"at": [10, 11, 20, 21], "known": [99] * 4, "v": [1, 10, 100, 1000]}
    assert join(entry, [10, 11, 12], events, delay="5s") == [110, 1100, None]


def test_an_entry_may_look_up_by_what_an_earlier_one_added():
    brand = sf.AsOf(sf.EventTable("items"), "item", columns="brand")
    sold = sf.Window(sf.EventTable("sales"), {"items_brand": "maker"}, functions="count", windows="all", name="sold")
    tables = {brand.table: {"item": [1, 2], "brand": ["x", None]}, "sales": {"maker": ["x", "x", None]}}
    assert sf.EventFeatures([brand, sold]).join({"item": [2, 1, 3]}, tables)["sold_count_all"].to_pylist() == [0, 2, 0]


def test_a_row_with_no_time_is_kept_and_sees_no_event():
    assert join(window("count"), [9, None], {"at": [1], "v": [1]}) == [1, 0]


def test_a_date_beside_finer_times_is_known_at_the_end_of_its_day():
    times = [datetime.datetime(2024, 7, 1, 23, 59, 59), datetime.datetime(2024, 7, 2)]
    assert join(window("count"), times, {"at": JULY[:1], "v": [1]}) == [0, 1]
    assert join(sf.AsOf(EVENTS, "k", columns="v"), times, {"at": JULY[:1], "v": [1]}) == [None, 1]


def test_a_row_with_a_date_is_at_the_start_of_its_day():
    events = {"at": [datetime.datetime(2024, 7, 1, 9)], "v": [1]}
    assert join(window("time_since_last"), JULY[:2], events) == [None, 15 * 3600]
    assert join(window("count", "2d"), JULY, {"at": JULY, "v": [1] * 4}) == [0, 1, 2, 2]


def test_text_with_offsets_is_compared_as_instants():
    events = {"at": list(WITH_OFFSETS)}
    ages = join(sf.Recent(EVENTS, "k", columns="k", max_length=9), ["2024-07-01T06:00-0400"], events)[1]
    assert ages == [list(WITH_OFFSETS.values())]


@pytest.mark.parametrize("type_", [pa.date32(), pa.date64(), pa.timestamp("s"), pa.timestamp("us")], ids=str)
def test_the_first_and_the_last_day_may_stand_for_always_and_never(type_):
    days = pa.array([datetime.date.min, datetime.date.max]).cast(type_)
    times = [datetime.datetime(2024, 7, 1), datetime.datetime(9999, 12, 30)]
    assert join(sf.AsOf(EVENTS, "k", columns="v"), times, {"at": days, "v": [1, 2]}) == [1, 1]
    assert join(window("count", "3650000d"), times, {"at": days, "v": [1, 2]}, delay="3650000d") == [0, 1]


@pytest.mark.parametrize(
    ("values", "total"),
    [
        ([Decimal("0.25"), Decimal("1.50")], 1.75),
        ([True, False, True], 2),
        ([datetime.timedelta(minutes=1), datetime.timedelta(milliseconds=500)], 60.5),
        (pa.array([100, 100], pa.int8()), 200),
        (pa.array([2**63, 2**63], pa.uint64()), 2.0**64),
        ([1.0, math.inf], 1),
    ],
)
def test_decimals_booleans_and_durations_are_numbers(values, total):
    assert after_all("sum", values) == total


@pytest.mark.parametrize(
    "values",
    [[Decimal("1.5"), Decimal("2.5")], [False, True], JULY[:2], [[1], [1, None]], [{"a": 1}, {"a": 2}], [1, 2**62 + 1]],
)
def test_last_keeps_the_type_of_its_column(values):
    assert join(window("last"), [9], {"at": [1, 1], "v": values[::-1]}) == [values[-1]]


@pytest.mark.parametrize(
    ("of_rows", "of_events"),
    [
        ([1.0, None, 2.5], [1, 1, 2]),
        ([-0.0, math.nan, 1.0], [0.0, 0.0, math.nan]),
        (pa.array([1, 2, 3], pa.int8()), [1, 1, 258]),
        (pa.array([1, 2**64 - 1, 3], pa.uint64()), [1, 1, -1]),
        ([Decimal("1.0"), Decimal("2.5"), None], [1, 1, 2]),
    ],
)
def test_keys_that_are_numbers_match_by_value(of_rows, of_events):
    events = {"k": of_events, "at": [1] * 3}
    assert join(window("count", column=None), [9] * 3, events, k=of_rows) == [2, 0, 0]


@pytest.mark.parametrize("value", [0.1, 1e9 + 0.1, 1e300])
def test_constants_have_no_spread(value):
    assert after_all("std", [value] * 7) == 0
    assert after_all("mean", [value] * 7) == pytest.approx(value, rel=1e-15)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1.0), (1e15, 10.0), (0.0, 1e150)])
def test_the_spread_is_accurate_beside_large_values(offset, scale):
    values = (offset + scale * np.random.default_rng(0).normal(size=200)).tolist()
    assert after_all("std", values, 50) == pytest.approx(statistics.stdev(values[-50:]), rel=1e-9)


def test_a_huge_value_that_has_left_the_window_leaves_no_trace():
    assert [after_all(function, [1e300, 1.0, 2.0], 2) for function in ("sum", "std")] == [3, pytest.approx(0.5**0.5)]


def test_extremes_are_right_over_long_windows():
    values = np.random.default_rng(0).normal(size=5000).cumsum()
    times = list(range(5000))
    least, most = join(window(["min", "max"], "1234s"), times[1:], {"at": times, "v": values})
    assert least == [values[max(0, time - 1234) : time].min() for time in times[1:]]
    assert most == [values[max(0, time - 1234) : time].max() for time in times[1:]]


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_is_refused_by_name(name):
    case = REFUSALS[name]
    with pytest.raises(sf.SparkfeatError, match=case.message):
        case.events.join(case.rows, {"t": case.table})


def test_a_missing_table_is_refused():
    with pytest.raises(sf.SparkfeatError, match="table 't' is not among the given tables, 'T'"):
        sf.EventFeatures([window("count")], "at").join({"k": [1], "at": [1]}, {"T": {}})


def test_as_of_refuses_the_rows_own_object_or_path(tmp_path):
    events = sf.EventFeatures([sf.AsOf(sf.EventTable("t"), "k", columns="v")])
    rows, path = {"k": [1], "v": [2]}, tmp_path / "rows.csv"
    path.write_text("k,v\n1,2\n")
    for own, table in [(rows, rows), (path, f"{tmp_path}/./rows.csv")]:
        with pytest.raises(sf.SparkfeatError, match="holds the rows themselves"):
            events.join(own, {"t": table})


@pytest.mark.parametrize(
    "times",
    [
        pa.array([1_700_000_000_000], pa.timestamp("s")),
        pa.array([-(2**63) + 1], pa.timestamp("us")),
        pa.array([2**31 - 1], pa.date32()),
    ],
    ids=lambda times: str(times.type),
)
def test_times_outside_the_calendar_are_refused(times):
    with pytest.raises(sf.SparkfeatError, match="'at' of the table 't' holds a time outside the years 1 to 9999"):
        join(window("count"), [datetime.datetime(2024, 7, 1)], {"at": times, "v": [1]})


def test_text_that_is_matched_with_a_time_is_read_as_one():
    rows = {"at": ["2024-07-04", "2024-07-05"], "joined": ["2024-07-04", "2024-07-03"]}
    entries = [
        sf.AsOf(sf.EventTable("holidays"), {"at": "day"}, columns="title"),
        sf.Window(EVENTS, {"joined": "at"}, functions="count", windows="all", name="n"),
    ]
    tables = {"holidays": {"day": ["2024-07-04"], "title": ["Fourth"]}, "t": {"at": ["2024-07-03"] * 2}}
    joined = sf.EventFeatures(entries, "at").join(rows, tables)
    assert joined.to_pydict() == rows | {"holidays_title": ["Fourth", None], "n_count_all": [0, 2]}


def test_a_version_counts_once_it_is_known_even_ahead_of_its_time():
    forecasts = sf.AsOf(sf.EventTable("t", time="at", known_at="known"), "k", columns="v")
    assert join(forecasts, [0, 1, 2, 10], {"at": [10, 10], "known": [2, 1], "v": [4, 5]}) == [None, 5, 4, 4]


def test_where_matches_by_value():
    events = {"at": [0, 1], "v": [-0.0, 0.0], "day": [datetime.datetime(2024, 7, 1)] * 2}
    wanted = {"v": 0, "day": np.datetime64("2024-07-01", "ns")}
    assert join(window("count", where=wanted), [2], events) == [2]
