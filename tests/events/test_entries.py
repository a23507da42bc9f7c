"""A declaration is plain data: it prints, saves and goes into YAML, and a wrong one is refused as it is built."""

import datetime
import json

import numpy as np
import pytest
import yaml

import sparkfeat as sf
from tests.events import worlds

ORDERS = sf.EventTable("orders", time="at")
ALWAYS = sf.EventTable("items")
ODD = sf.EventFeatures(
    [
        sf.AsOf(sf.EventTable("class"), by={"it's": 'a "b"'}, columns="no", where={"on": [datetime.date(2024, 7, 1)]}),
        sf.AsOf(sf.EventTable("a table"), by="k", columns="1", where={"n": np.int64(7), "text": {"007", "null"}}),
    ]
)


def window(table=ORDERS, by="user", **options):
    return sf.Window(table, by, **{"functions": "count", "windows": "7d", **options})


@pytest.mark.parametrize("events", [worlds.declaration("10m", "s"), ODD], ids=["every part", "odd names"])
class TestRoundTrips:
    def test_it_prints_as_python(self, events):
        variables = {"sf": sf}
        exec(str(events), variables)
        assert variables["events"] == eval(repr(events)) == events

    def test_it_goes_through_json_and_yaml(self, events):
        assert sf.EventFeatures.from_dict(json.loads(json.dumps(events.to_dict()))) == events
        assert sf.EventFeatures.from_dict(yaml.safe_load(yaml.safe_dump(events.to_dict()))) == events

    def test_it_saves_and_loads(self, events, tmp_path):
        sf.EventFeatures([window()], "at").save(tmp_path / "events.json")
        events.save(tmp_path / "events.json")
        assert sf.EventFeatures.load(tmp_path / "events.json") == events


def test_it_does_not_save_over_or_load_another_file(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text("{}")
    with pytest.raises(sf.SparkfeatError, match="holds something other"):
        ODD.save(path)
    with pytest.raises(sf.SparkfeatError, match="notes.json"):
        sf.EventFeatures.load(path)
    assert path.read_text() == "{}"


def test_columns_are_named_by_function_and_then_by_window():
    entries = [
        window(column="price", functions=["sum", "last"], windows=["7d", 10], name="spent"),
        window(by=["user", "shop"], windows="all"),
        sf.Recent(ORDERS, "user", columns="item", max_length=2),
        sf.Outcome(ORDERS, "user", horizon="30d"),
    ]
    assert sf.EventFeatures(entries, "at").columns == [
        *["spent_sum_7d", "spent_sum_10", "spent_last_7d", "spent_last_10"],
        *["orders_by_user_shop_count_all", "orders_item", "orders_age", "orders_count_next_30d"],
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: window(functions="meen", column="v"), "but is 'meen'. Did you mean 'mean'"),
        (lambda: window(functions="sum"), "'sum' needs a column"),
        (lambda: window(functions=["count", "count"]), "has 'count' twice"),
        (lambda: window(functions="decayed_sum", column="v"), "needs a half_life"),
        (lambda: window(half_life="1d"), "half_life is only for"),
        (lambda: window(windows="7 days"), "as in '10m', but is '7 days'"),
        (lambda: window(windows="7D"), "but is '7D'. Write '7d'"),
        (lambda: window(windows="1M"), "but is '1M'. It may also be"),
        (lambda: window(windows=datetime.timedelta(hours=36)), "Write '36h'"),
        (lambda: sf.EventFeatures([window()], "at", delay="10 minutes"), "Write '10m'"),
        (lambda: window(function="sum"), "Window has no option 'function'. Did you mean 'functions'"),
        (lambda: sf.Outcome(ORDERS, "user", functions=["count"], horizon="1d"), "Did you mean 'function'"),
        (lambda: sf.Outcome(ORDERS, "user", function=["count"], horizon="1d"), "has one function"),
        (lambda: window(windows="0s"), "above 0"),
        (lambda: window(windows=0), "window of the latest events"),
        (lambda: window(windows=True), "window of the latest events"),
        (lambda: window(windows="99999999d"), "at most 10,000 years"),
        (lambda: window("orders"), "must be an EventTable"),
        (lambda: window(ALWAYS), "'items' has no time"),
        (lambda: window(by=[]), "by must be a list that is not empty"),
        (lambda: window(where="kind = 'buy'"), "where must map columns to values"),
        (lambda: window(where={"kind": []}), "no value for 'kind'"),
        (lambda: window(where={"price": float("nan")}), "where has nan for 'price'"),
        (lambda: sf.Recent(ORDERS, "user", columns="item", max_length=0), "max_length"),
        (lambda: sf.Recent(ALWAYS, "user", columns="item", max_length=2), "'items' has no time"),
        (lambda: sf.Outcome(ORDERS, "user", function="ratio", column="v", horizon="1d"), "but is 'ratio'"),
        (lambda: sf.EventFeatures([], "at"), "at least one entry"),
        (lambda: sf.EventFeatures([window()]), "the rows need one too"),
        (lambda: sf.EventFeatures([window()], "at", delay="-1m"), "delay must be"),
        (lambda: sf.EventFeatures([window()], "at", time_unit="days"), "time_unit"),
    ],
)
def test_a_wrong_argument_is_refused(build, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        build()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([window(name="n"), window(by="shop", name="N")], "Two new columns are called 'N_count_7d'"),
        ([sf.Recent(ORDERS, "user", columns="age", max_length=2)], "called 'orders_age': both are of Recent"),
        ([window(), window(where={"kind": "buy"})], "differ in where, but have the same default name.*a name="),
        ([window(), window()], r"entries\[0\] and entries\[1\] are the same Window"),
        ([window(), window(sf.EventTable("orders", time="paid"), name="n")], "Two different tables are called"),
        ([window(by="items_brand"), sf.AsOf(ALWAYS, "item", columns="brand")], "which no earlier entry adds"),
        ([sf.Outcome(ORDERS, "user", horizon="1d", name="soon"), window(by="soon")], "sees the future"),
    ],
)
def test_entries_that_do_not_go_together_are_refused(entries, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.EventFeatures(entries, "at")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "asof"}, "whose kind is one of"),
        ({"table": "item"}, "no table 'item'.*Did you mean 'items'"),
        ({"colums": ["brand"]}, "no option 'colums'. Did you mean 'columns'"),
        ({"kind": "recent"}, "needs the option 'max_length'"),
    ],
)
def test_a_wrong_entry_in_a_dict_is_refused(changes, message):
    entry = {"kind": "as_of", "table": "items", "by": "item", "columns": ["brand"]}
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.EventFeatures.from_dict({"tables": {"items": None}, "entries": [entry | changes]})
