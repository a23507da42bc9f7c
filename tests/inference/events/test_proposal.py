import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparkfeat as sf
from tests.inference.events.databases import ORDERS, USERS, after, clicks, draw, listens, sales, shop

PLANTED_IN_SHOP = ["orders_kind_refund_by_user_count_30d", "users_seats"]


def shuffled(frame):
    return frame.sample(frac=1, random_state=1)


def test_it_finds_a_filtered_count_and_an_attribute_and_no_noise():
    assert sf.infer_events(**shop()).columns == PLANTED_IN_SHOP


def test_for_an_amount_it_finds_the_last_value_and_the_current_version():
    events = sf.infer_events(**sales())
    strongest = sorted(events.reasons, key=events._shares.get)[-3:]
    assert {"sold_units_by_store_last_1d", "prices_price"} <= set(strongest)


def test_for_classes_it_finds_minutes_a_renamed_key_and_a_key_that_is_looked_up():
    given = clicks()
    views, ads, complaints = given["tables"]
    events = sf.infer_events(**given)
    assert events.tables == [views, ads, complaints]
    assert {"views_by_user_count_5m", "complaints_by_ads_brand_count_1h"} <= set(events.columns)
    assert [entry.by for entry in events.entries[:3]] == [{"user": "viewer"}, {"ad": "ad"}, {"ads_brand": "brand"}]
    assert events.reasons["ads_brand"] == "a key for a later entry"


def test_it_finds_a_list_of_recent_items():
    (entry,) = sf.infer_events(**listens()).entries
    assert (type(entry), entry.by, entry.columns) == (sf.Recent, {"user": "user"}, ("song",))


def test_an_item_that_is_no_key_is_paired_with_one():
    given = listens()
    rows = given["rows"]
    rows["skips"] = draw(np.random.default_rng(1), 4 * rows.duplicated(["user", "song"]) - 2)
    events = sf.infer_events(**given)
    assert {(type(entry), *entry.by) for entry in events.entries} == {(sf.Window, "user", "song")}
    assert len(events.join(rows, given["tables"])) == len(rows)


def test_it_finds_a_pair_of_keys_and_a_ratio():
    random = np.random.default_rng(0)
    paid = pd.DataFrame({"user": random.integers(100, size=6000), "shop": random.integers(60, size=6000)})
    paid["at"] = after(np.sort(random.uniform(0, 100, 6000)), "D")
    surprise = random.normal(0, 0.5, 6000)
    paid["amount"] = np.exp(random.normal(3, 1.5, 100)[paid["user"]] + surprise)
    is_first_visit = ~paid.duplicated(["user", "shop"])
    rows = paid.assign(fraud=draw(random, 3 * surprise + 3 * is_first_visit - 2))
    events = sf.infer_events(
        rows, {sf.EventTable("paid", time="at"): paid}, time="at", label="fraud", keys=["user", "shop"]
    )
    assert any(set(entry.by) == {"user", "shop"} for entry in events.entries)
    assert "paid_amount_by_user_ratio_all" in events.columns


@pytest.mark.parametrize("seed", range(5))
def test_noise_keeps_nothing(seed):
    with pytest.raises(sf.SparkfeatError, match=r"No event feature helps to predict 'leaves': of \d+ that were tried"):
        sf.infer_events(**shop(seed, signal=0))


def test_what_the_rows_have_already_is_not_proposed():
    given = shop()
    given["rows"] = given["rows"].merge(given["tables"][USERS][["user", "seats"]]).rename(columns={"seats": "size"})
    assert sf.infer_events(**given).tables == [ORDERS]


def test_rows_of_one_time_are_held_out_by_key():
    random = np.random.default_rng(0)
    orders = shop(users=1000)["tables"][ORDERS]
    rows = pd.DataFrame({"user": np.arange(1000), "at": pd.Timestamp("2024-09-01")})
    last = orders[orders["ordered"] < "2024-09-01"].groupby("user")["ordered"].max()
    rows["leaves"] = draw(random, (rows["at"] - rows["user"].map(last)).dt.days.fillna(90) / 6 - 3)
    events = sf.infer_events(rows, {ORDERS: orders}, time="at", label="leaves", keys="user")
    assert "orders_by_user_time_since_last_all" in events.columns
    assert "on a held-out part of 1,000 sampled rows" in str(events)


def test_a_table_with_no_time_gives_aggregates_and_a_day_may_be_a_key():
    random = np.random.default_rng(0)
    lines = pd.DataFrame({"order": random.integers(2000, size=6000), "weight": random.exponential(size=6000)})
    days = pd.DataFrame({"date": after(np.arange(200), "D"), "rain": random.random(200)})
    rows = pd.DataFrame({"order": np.arange(2000), "day": days["date"].repeat(10).to_numpy()})
    weight = rows["order"].map(lines.groupby("order")["weight"].sum()).fillna(0)
    rows["hours"] = weight + 4 * days["rain"].repeat(10).to_numpy() + random.normal(size=2000)
    tables = {sf.EventTable("lines"): lines, sf.EventTable("days"): days}
    events = sf.infer_events(rows, tables, time="day", label="hours", keys=["order", {"day": "date"}])
    assert {"lines_weight_by_order_sum_all", "days_rain"} <= set(events.columns)


def test_neither_the_order_of_the_rows_nor_their_container_matters(tmp_path):
    given = clicks()
    expected = repr(sf.infer_events(**given))
    views, ads, complaints = given["tables"]
    shuffled(given["tables"][views]).to_csv(tmp_path / "views.csv", index=False)
    shuffled(given["rows"]).to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=500)
    tables = {
        complaints: pl.from_pandas(shuffled(given["tables"][complaints])).lazy(),
        ads: pa.Table.from_pandas(shuffled(given["tables"][ads]), preserve_index=False).to_reader(),
        views: tmp_path / "views.csv",
    }
    assert repr(sf.infer_events(**given | {"rows": tmp_path / "rows.parquet", "tables": tables})) == expected


def test_the_result_prints_as_python_and_serves_as_a_plain_declaration(tmp_path):
    given = shop()
    events = sf.infer_events(**given, delay="1m")
    program = {"sf": sf}
    exec(str(events), program)
    plain = program["events"]
    assert type(plain) is sf.EventFeatures
    assert plain == events == eval(repr(events)) == pickle.loads(pickle.dumps(events))
    assert hash(plain) == hash(events)
    assert events.delay == "1m"
    assert "name='users'),  # shuffled, the loss rises" in str(events)
    events.save(tmp_path / "events.json")
    assert sf.EventFeatures.load(tmp_path / "events.json") == events
    pd.testing.assert_frame_equal(
        events.join(given["rows"], given["tables"]), plain.join(given["rows"], given["tables"])
    )


def test_names_avoid_the_rows_columns_and_odd_text_stays_text():
    given = shop()
    given["rows"]["Users_Seats"] = 1
    given["tables"][ORDERS]["kind"] = given["tables"][ORDERS]["kind"].replace("refund", "it's\nback")
    events = sf.infer_events(**given)
    assert events.columns == ["orders_kind_it_s_back_by_user_count_30d", "users2_seats"]
    assert eval(repr(events)).entries[0].where == {"kind": ("it's\nback",)}


def test_rows_with_no_label_or_no_time_and_odd_columns_are_skipped():
    given = shop()
    rows, orders = given["rows"], given["tables"][ORDERS]
    rows["leaves"] = rows["leaves"].where(rows.index % 20 > 0)
    rows["at"] = rows["at"].where(rows.index % 21 > 0)
    rows["tags"] = [["a"]] * len(rows)
    orders["ordered"] = orders["ordered"].where(orders.index % 50 > 0)
    orders["user"] = orders["user"].where(orders.index % 51 > 0)
    orders["nothing"], orders["lists"], orders["far"] = None, [[1]] * len(orders), np.inf
    orders["took"] = pd.to_timedelta(orders.index % 7, "min")
    assert set(PLANTED_IN_SHOP) <= set(sf.infer_events(**given).columns)


def test_the_error_names_the_columns_that_were_not_read():
    given = shop(signal=0)
    users = given["tables"][USERS]
    users["signup"], users["tags"], users["planet"] = after(-users["user"], "D"), [["a"]] * len(users), "Earth"
    users["email"] = users["user"].map("{}@example.com".format)
    with pytest.raises(sf.SparkfeatError, match="No event feature helps") as error:
        sf.infer_events(**given)
    reasons = {
        "signup": "it holds times",
        "tags": "it holds no single",
        "planet": "it has at most",
        "email": "its values",
    }
    for name, reason in reasons.items():
        assert f"'users.{name}' was left out: {reason}" in str(error.value)
    assert "time='signup'" in str(error.value)


def test_a_key_that_no_table_has_gives_a_warning():
    given = shop()
    given["rows"]["device"] = given["rows"].index % 3
    with pytest.warns(sf.SparkfeatWarning, match="No table has a column 'device'"):
        assert set(PLANTED_IN_SHOP) <= set(sf.infer_events(**given | {"keys": ["user", "device"]}).columns)


def in_shop(**changes):
    return lambda given: given | changes


def with_orders(change, table=ORDERS):
    return lambda given: given | {"tables": {table: change(given["tables"][ORDERS])}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (in_shop(label="leafs"), "Column 'leafs' is not in the rows. Did you mean 'leaves'"),
        (in_shop(time="when"), "Column 'when' is not in the rows"),
        (in_shop(keys=[]), "keys must list the rows' columns"),
        (in_shop(keys=["user", "leaves"]), "The label 'leaves' is also one of keys"),
        (in_shop(keys={"user": {"order": "user"}}), "keys has 'order' for 'user', which is no table. Did you mean"),
        (in_shop(keys={"user": {"orders": "buyer"}}), "Column 'buyer' is not in the table 'orders'"),
        (in_shop(tables={"orders": "orders.parquet"}), "Each key of tables must be an EventTable"),
        (in_shop(tables=[]), "tables must map each EventTable to its data"),
        (in_shop(delay="2 days"), "Write '2d'"),
        (in_shop(options={"order": {}}), "options has 'order', which is no table"),
        (lambda given: given | {"rows": given["rows"][:40]}, "from 40 rows that have both a time"),
        (lambda given: given | {"rows": given["rows"][:0]}, "from 0 rows"),
        (lambda given: given | {"rows": given["rows"].assign(leaves=1)}, "has 1 distinct value"),
        (lambda given: given | {"rows": given["rows"].assign(at=5)}, "must hold timestamps or dates.*give time_unit"),
        (lambda given: given | {"rows": given["rows"].eval("leaves = leaves * (at < '2024-06')")}, "only one value"),
        (with_orders(lambda orders: orders.rename(columns={"user": "users"})), "Did you mean 'users'.*that_name"),
        (with_orders(lambda orders: orders.astype({"user": str})), "'user' holds int64 in the rows, but string"),
        (with_orders(lambda orders: orders.eval("user = user + 999")), "No event of 'orders' has a row's key"),
        (with_orders(lambda orders: orders[:0]), "No event of 'orders' has a row's key"),
        (with_orders(lambda orders: orders.drop(columns="ordered")), "'ordered' is not in the table 'orders'"),
        (with_orders(lambda orders: orders, sf.EventTable("orders")), "several rows for a key.*time='ordered'"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.infer_events(**change(shop(rows=600)))
