"""With small limits, small tables take the paths of huge ones."""

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from sparkfeat.inference.events import sampling
from sparkfeat.inference.events.inputs import Question, open_locally
from sparkfeat.inference.events.proposal import join_sample, propose_events
from tests.inference.events.databases import ORDERS, after, draw, shop


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    limits = {"MAX_ROWS": 3000, "MAX_EVENTS": 10_000, "_MIN_KEYS": 100, "_MIN_ROWS_OF_PERIOD": 500}
    for name, limit in limits.items():
        monkeypatch.setattr(sampling, name, limit)


def proposed(rows, tables, time, label, keys, delay=None):
    """It also checks that the sample gave each column the values that the whole tables give."""
    question = Question.of(tables, time, label, keys, delay, None, None)
    events, sample = propose_events(question, *open_locally(question, rows))
    whole = events.join(sample.rows.whole, tables)
    for name, values in join_sample(events, sample).items():
        assert values.to_pylist() == whole[name].to_pylist()
    return events, sample


def airports():
    """Three airports have all the departures, and their delays wander. Each aircraft has few."""
    random = np.random.default_rng(0)
    count = 60_000
    hour, airport = np.sort(random.uniform(0, 3000, count)), random.integers(3, size=count)
    level = random.normal(0, 2, (3, 250))[airport, (hour // 12).astype(int)]
    flights = pd.DataFrame({"airport": airport, "aircraft": random.integers(9000, size=count), "at": after(hour, "h")})
    departures = flights.assign(minutes=level + random.normal(0, 2, count))
    return flights.assign(late=draw(random, level)), {sf.EventTable("departures", time="at"): departures}


def test_many_small_keys_are_sampled_with_all_their_events():
    given = shop(users=3000, rows=20_000)
    events, sample = proposed(**given)
    assert "orders_kind_refund_by_user_count_30d" in events.columns
    assert 5000 < sample.tables[ORDERS].length <= 10_000
    assert len(sample.times) > 2000
    assert set(sample.reach.values()) == {None}


@pytest.mark.parametrize("keys", [["airport"], ["airport", "aircraft"]])
def test_few_huge_keys_keep_their_latest_events_and_only_windows_that_those_fill(keys):
    rows, tables = airports()
    events, sample = proposed(rows, tables, "at", "late", keys, delay="10m")
    (departures,) = sample.tables.values()
    assert departures.length <= 10_000 * len(keys)
    by_airport = [entry for entry in events.entries if list(entry.by) == ["airport"]]
    assert "minutes" in {entry.column for entry in by_airport}
    assert all(isinstance(window, str) and window != "all" for entry in by_airport for window in entry.windows)


def test_a_rare_class_keeps_all_its_rows_and_their_order_plays_no_part():
    rows, tables = airports()
    rows["late"] &= rows.index % 40 == 0
    question = Question.of(tables, "at", "late", ["airport"], None, None, None)
    drawn = [
        sampling.draw_rows(open_locally(question, data)[0], sampling.RowFilter("at", None, "late"))
        for data in (rows, rows.sample(frac=1, random_state=0))
    ]
    (columns, total), again = drawn
    assert (columns, total) == again
    assert total == len(rows)
    assert sum(columns["late"].to_pylist()) == rows["late"].sum()
    assert len(columns["late"]) == pytest.approx(3000, rel=0.05)


def test_a_key_whose_events_fit_no_sample_is_left_out():
    given = shop(users=300)
    given["rows"]["site"] = 1
    given["tables"][sf.EventTable("pages")] = pd.DataFrame({"site": 1, "bytes": np.arange(20_000) % 100})
    events, _ = proposed(**given | {"keys": ["user", "site"]})
    assert events.left_out == {"pages.site": "its values have too many events for a sample"}
