import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from tests.inference.events.databases import ORDERS, USERS, after, draw, sales, shop

PAYMENTS = sf.EventTable("payments", time="at")
VERDICTS = sf.EventTable("verdicts", time="at", known_at="confirmed")


def payments():
    """A terminal is compromised for some weeks at a time, and a fraud is confirmed after three days."""
    random = np.random.default_rng(0)
    day, terminal = np.sort(random.uniform(0, 120, 4000)), random.integers(60, size=4000)
    is_compromised = (random.random((60, 4)) < 0.2)[terminal, ((day + terminal) // 30 % 4).astype(int)]
    data = pd.DataFrame({"id": np.arange(4000), "terminal": terminal, "at": after(day, "D")})
    return data.assign(fraud=draw(random, 4 * is_compromised - 3), confirmed=after(day + 3, "D"))


def infer(rows, tables):
    return sf.infer_events(rows, tables, time="at", label="fraud", keys=["terminal"])


def columns_read(events, table):
    entries = [entry for entry in events.entries if entry.table == table]
    return {name for entry in entries for name in [*entry._value_columns, *entry.where]}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.rename(columns={"fraud": "FRAUD"}),
        lambda data: data.rename(columns={"fraud": "chargeback"}),
        lambda data: data.assign(verdict=np.where(data.pop("fraud"), "stolen", "fine")),
        lambda data: data.assign(refunded=data["id"].where(data.pop("fraud") == 1) % 97 + 0.5),
    ],
)
def test_a_label_of_unknown_timing_is_refused_in_any_form(change):
    with pytest.raises(
        sf.SparkfeatError, match="of the table 'payments' .* the label.* Give its EventTable a known_at"
    ):
        infer(payments(), {PAYMENTS: change(payments())})


def test_a_copy_is_found_by_the_id_where_the_times_differ():
    data = payments()
    booked = data.assign(at=data["at"] + pd.Timedelta("9D")).rename(columns={"fraud": "bad"})
    with pytest.raises(sf.SparkfeatError, match="Column 'bad' of the table 'booked' holds the label 'fraud'"):
        infer(data, {sf.EventTable("booked", time="at", id="id"): booked})


@pytest.mark.parametrize("offset", ["1s", "-1s", "2h"])
def test_a_copy_is_found_in_the_events_next_to_the_rows(offset):
    data = payments().drop(columns=["id", "confirmed"])
    log = data.assign(at=data["at"] + pd.Timedelta(offset)).rename(columns={"fraud": "bad"})
    with pytest.raises(sf.SparkfeatError, match="Column 'bad' of the table 'payments' holds the label 'fraud'"):
        infer(data, {PAYMENTS: log})


def test_a_table_of_only_the_positive_rows_is_refused():
    data = payments()
    with pytest.raises(sf.SparkfeatError, match="Whether the table 'payments' has an event for a row tells its label"):
        infer(data, {PAYMENTS: data.loc[data["fraud"] == 1, ["terminal", "at"]]})


def noise_on_busy_terminals(terminals):
    random = np.random.default_rng(0)
    times = after(random.uniform(0, 120, 4000), "D")
    return pd.DataFrame(
        {"terminal": random.integers(terminals, size=4000), "at": times, "fraud": random.random(4000) < 0.2}
    )


@pytest.mark.parametrize(
    ("terminals", "unit", "zone", "share"),
    [(60, "D", None, 1), (6, "D", None, 1), (60, "D", "Europe/Paris", 1), (60, "h", None, 1), (60, "D", None, 0.5)],
)
def test_events_that_are_stamped_with_the_start_of_their_period_are_refused(terminals, unit, zone, share):
    rows = noise_on_busy_terminals(terminals)
    if zone:
        rows["at"] = rows["at"].dt.tz_localize("UTC").dt.tz_convert(zone)
    log = rows.assign(at=rows["at"].dt.floor(unit)).rename(columns={"fraud": "bad"})
    chargebacks = log.loc[log["bad"], ["terminal", "at"]].sample(frac=share, random_state=0)
    with pytest.raises(sf.SparkfeatError, match="has an event in a row's (day|hour) tells its label.*give delay="):
        infer(rows, {PAYMENTS: chargebacks})
    with pytest.raises(sf.SparkfeatError, match="'bad' .* holds the label 'fraud' of the rows of the same (day|hour)"):
        infer(rows, {PAYMENTS: log})


@pytest.mark.parametrize("name", ["fraud", "bad"])
def test_a_label_is_not_known_at_the_midnight_before_its_row(name):
    rows = noise_on_busy_terminals(60)
    log = rows.assign(at=rows["at"].dt.floor("D")).rename(columns={"fraud": name})
    with pytest.raises(sf.SparkfeatError, match="of the rows of the same day"):
        infer(rows, {sf.EventTable("log", time="at", known_at="at"): log})


def test_with_dates_or_a_delay_the_chargebacks_of_a_rows_day_are_not_seen():
    rows = noise_on_busy_terminals(60)
    frauds = rows.loc[rows["fraud"], ["terminal", "at"]]
    for days, delay in [(frauds["at"].dt.date, None), (frauds["at"].dt.floor("D"), "1d")]:
        with pytest.raises(sf.SparkfeatError, match="No event feature helps"):
            sf.infer_events(
                rows, {PAYMENTS: frauds.assign(at=days)}, time="at", label="fraud", keys="terminal", delay=delay
            )


def test_a_daily_table_that_only_helps_is_accepted():
    random = np.random.default_rng(1)
    rows = noise_on_busy_terminals(10)
    terminal, day = np.indices((10, 120)).reshape(2, -1)
    prices = pd.DataFrame({"terminal": terminal, "at": after(day, "D"), "price": random.normal(size=1200)})
    prices["rain"] = random.random(1200) < 0.3
    today = rows.assign(at=rows["at"].dt.floor("D")).merge(prices, how="left")
    rows["fraud"] = draw(random, 2 * today["price"] + 2 * today["rain"] - 2)
    assert columns_read(infer(rows, {PAYMENTS: prices}), PAYMENTS) == {"price", "rain"}


def test_the_label_is_read_only_from_the_table_that_says_when_it_is_known():
    data = payments()
    events = infer(data, {PAYMENTS: data, VERDICTS: data})
    assert columns_read(events, VERDICTS) == {"fraud"}
    assert not columns_read(events, PAYMENTS)
    assert list(events.left_out) == ["payments.confirmed", "payments.fraud", "payments.id", "verdicts.id"]


def test_where_the_rows_are_the_table_no_entry_reads_a_rows_own_label():
    given = sales()
    events = sf.infer_events(**given)
    assert not any(isinstance(entry, sf.AsOf) and entry.table.name == "sold" for entry in events.entries)
    joined = events.join(given["rows"], given["tables"])
    given["rows"].loc[given["rows"]["day"] == given["rows"]["day"].max(), "units"] = 1e6  # It is the table too.
    pd.testing.assert_frame_equal(events.join(given["rows"], given["tables"])[events.columns], joined[events.columns])


def test_values_of_the_rows_own_day_are_not_read_unless_the_table_says_that_they_are_known():
    given = sales()
    rows = given["rows"]
    noise = np.random.default_rng(0).normal(0, 0.3, len(rows))
    visits = rows[["store", "day"]].assign(visitors=rows["units"] + noise)
    for known_at, is_read in [(None, False), ("day", True)]:
        events = sf.infer_events(**given | {"tables": {sf.EventTable("visits", time="day", known_at=known_at): visits}})
        assert ("visits_visitors" in events.columns) == is_read


@pytest.mark.parametrize("table", [USERS, sf.EventTable("users", time="joined")])
def test_a_copy_of_the_label_in_a_dimension_is_left_out(table):
    given = shop(users=2000, rows=6000)
    rows = given["rows"].drop_duplicates("user")
    users = given["tables"][USERS].assign(joined=after(np.arange(2000), "s"))
    users["state"] = users["user"].map(rows.set_index("user")["leaves"].map({0: "active", 1: "gone"}))
    with pytest.warns(sf.SparkfeatWarning, match="'state' of the table 'users' is left out: it gives away the label"):
        events = sf.infer_events(**given | {"rows": rows, "tables": {table: users}})
    assert columns_read(events, table) == {"seats"}


@pytest.mark.parametrize("source", ["log.outcome", "log"])
def test_a_giveaway_is_left_out_and_displaces_nothing(source):
    given = shop()
    rows = given["rows"]
    log = pd.DataFrame({"user": rows["user"], "at": rows["at"] - pd.Timedelta("1s"), "outcome": rows["leaves"]})
    if source == "log":
        log = log.loc[log["outcome"] == 1, ["user", "at"]]
    given["tables"][sf.EventTable("log", time="at", known_at="at")] = log
    with pytest.warns(sf.SparkfeatWarning, match=f"'{source}' is left out"):
        events = sf.infer_events(**given)
    assert {"orders_kind_refund_by_user_count_30d", "users_seats"} <= set(events.columns)
    assert "log" not in [table.name for table in events.tables]
    assert "gives away the label 'leaves'" in events.left_out[source]
    assert "Window(" in events.left_out[source]


def test_aggregates_of_the_future_are_left_out_but_not_the_causes_that_they_go_with():
    random = np.random.default_rng(0)
    given = shop()
    rows, orders, users = given["rows"], given["tables"][ORDERS], given["tables"][USERS]
    users["income"] = random.lognormal(0, 0.5, len(users))
    orders["amount"] *= users["income"].to_numpy()[orders["user"]]
    of_user = orders.groupby("user")
    aggregates = {
        "orders": of_user.size(),
        "spent": of_user["amount"].sum(),
        "usual": of_user["amount"].mean(),
        "idle": (orders["ordered"].max() - of_user["ordered"].max()).dt.days,
        "risk": rows.groupby("user")["leaves"].mean(),
    }
    users["early"] = orders[orders["ordered"] < rows["at"].min()].groupby("user").size()
    given["tables"][USERS] = users.assign(**aggregates)
    with pytest.warns(sf.SparkfeatWarning, match="is left out: it was computed from .* after the rows' times"):
        events = sf.infer_events(**given)
    assert set(events.left_out) == {f"users.{name}" for name in aggregates}
    assert columns_read(events, USERS) == {"seats"}


def test_outcomes_are_neither_read_nor_looked_up_by():
    given = shop()
    soon = sf.EventFeatures([sf.Outcome(ORDERS, by="user", horizon="30d", name="soon")], time="ordered")
    given["tables"][ORDERS] = soon.join(given["tables"][ORDERS], given["tables"])
    assert sf.infer_events(**given).left_out == {"orders.soon": "it is an Outcome, and so sees the future"}
    rows = given["tables"][ORDERS].assign(leaves=lambda orders: orders["order_id"] % 2)
    with pytest.raises(sf.SparkfeatError, match="The key 'soon' is an Outcome"):
        sf.infer_events(**given | {"rows": rows, "time": "ordered", "keys": ["user", "soon"]})


def test_a_copy_of_the_label_in_the_rows_hides_nothing():
    given = shop()
    given["rows"]["left"] = given["rows"]["leaves"] * 2.5
    assert sf.infer_events(**given) == sf.infer_events(**shop())


def test_what_only_grows_with_time_is_not_proposed_for_a_label_that_does():
    given = shop(signal=0)
    rows, orders = given["rows"], given["tables"][ORDERS]
    rows["leaves"] = (rows["at"] - rows["at"].min()).dt.days + np.random.default_rng(0).normal(0, 20, len(rows))
    orders["serial"] = orders["order_id"] * 3
    orders["unix"] = (orders["ordered"] - pd.Timestamp(0)) // pd.Timedelta("1s")
    orders["so_far"] = orders["order_id"] + orders["amount"] * 3
    with pytest.raises(sf.SparkfeatError, match="No event feature helps"):
        sf.infer_events(**given)
