"""`join` takes every kind of table, and gives the rows back as they came."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.events.tables import open_table, table_batches
from sparkfeat.tfrecord import write_table
from sparkfeat.workflow import train
from tests.events.files import CLEAN_ORDERS, EVENTS, EXPECTED, ORDERS, ROWS, SAVED_ORDERS, USERS, added
from tests.helpers import run_python, write_parquet

LONG_ID = 2**62 + 1


def with_dictionaries(table):
    return pa.table({name: table[name].dictionary_encode() for name in table.column_names})


def as_parquet(table, path, **options):
    pq.write_table(table, path, row_group_size=2, **options)
    return path


def as_partitions(table, path):
    """Its rows are in the order of their users already."""
    pq.write_to_dataset(table, path, ["user"])
    return str(path) if table.num_rows else as_parquet(table, f"{path}.parquet")


def as_delta(table, path):
    import deltalake

    deltalake.write_deltalake(str(path), table)
    return path


def as_csv(table, path):
    table.to_pandas().to_csv(path, index=False)
    return path


def as_json(table, path):
    path.write_text("\n".join(json.dumps(row, default=str) for row in table.to_pylist()))
    return path


HELD = {
    "arrow": lambda table: table,
    "chunks": lambda table: pa.concat_tables([table[:0], table[:1], table[1:]]),
    "dictionaries": with_dictionaries,
    "batch": lambda table: pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema),
    "reader": lambda table: table.to_reader(max_chunksize=2),
    "dataset": ds.dataset,
    "pandas": lambda table: table.to_pandas(),
    "categories": lambda table: table.to_pandas().astype("category"),
    "nullable": lambda table: table.to_pandas().convert_dtypes(),
    "objects": lambda table: table.to_pandas().astype(object),
    "index": lambda table: table.to_pandas().set_index("user"),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "enum": lambda table: pl.from_arrow(table).cast({"user": pl.Enum(["cy", "bob", "ann"])}),
    "categorical": lambda table: pl.from_arrow(table).cast({"user": pl.Categorical}),
    "dict": lambda table: table.to_pydict(),
    "dicts": lambda table: table.to_pylist(),
}
STORED = {"parquet": as_parquet, "partitions": as_partitions, "delta": as_delta, "csv": as_csv, "json": as_json}


def given(kind, table, path):
    return HELD[kind](table) if kind in HELD else STORED[kind](table, path)


def spent(rows, orders, **options):
    return EVENTS.join(rows, {"orders": orders, "users": USERS}, **options)


def latest(values, **options):
    """The rows of a pandas frame look up the first value, the last one and nothing."""
    table = sf.EventTable("t", time="at")
    entries = [sf.AsOf(table, "k", columns="v", name="now"), sf.Recent(table, "k", columns="v", max_length=9)]
    events = {"k": [1] * len(values), "at": list(range(len(values))), "v": values}
    rows = pd.DataFrame({"k": [1, 1, 2], "when": [0, 99, 99]})
    return sf.EventFeatures(entries, time="when", time_unit="s").join(rows, {"t": events})


def count(row_keys, tables, where=None, **options):
    window = sf.Window(sf.EventTable("t"), "k", functions="count", windows="all", where=where, name="n")
    return sf.EventFeatures([window]).join(row_keys, {"t": tables}, **options)["n_count_all"].to_pylist()


@pytest.fixture
def csv(tmp_path):
    def write(text):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.mark.parametrize("kind", [*HELD, *STORED])
def test_every_kind_of_table_gives_the_same_values(kind, tmp_path):
    tables = {"orders": given(kind, ORDERS, tmp_path / "orders"), "users": given(kind, USERS, tmp_path / "users")}
    joined = EVENTS.join(given(kind, ROWS, tmp_path / "rows"), tables)
    assert added(joined) == EXPECTED


@pytest.mark.parametrize("kind", [*HELD, "parquet", "delta", "csv"])
def test_tables_and_rows_may_be_empty(kind, tmp_path):
    no_orders = added(spent(ROWS, given(kind, ORDERS[:0], tmp_path / "orders")))
    assert no_orders["spent_count_7d"] == [0, 0, 0]
    assert no_orders["spent_sum_7d"] == [None, None, None]
    assert no_orders["last_item"] == [[], [], []]
    assert added(spent(given(kind, ROWS[:0], tmp_path / "rows"), ORDERS)) == {name: [] for name in EXPECTED}


@pytest.mark.parametrize("kind", ["arrow", "dataset", "reader", "lazy", "parquet"])
def test_an_empty_table_gives_columns_of_the_usual_type(kind, tmp_path):
    joined = spent(ROWS, given(kind, ORDERS[:0], tmp_path / "orders"))
    assert joined["last_item"].type.value_type == pa.int64()


@pytest.mark.parametrize("kind", [*HELD, *STORED])
def test_batches_are_bounded_and_make_up_the_table(kind, tmp_path):
    table, plan = EVENTS.tables[0], EVENTS._plan
    whole = open_table(given(kind, ORDERS, tmp_path / "a"), table, plan)
    batches = list(table_batches(given(kind, ORDERS, tmp_path / "b"), table, plan, rows=2))
    assert max(batch.length for batch in batches) <= 2
    assert all(batch.types == whole.types for batch in batches)
    for name, values in whole.columns.items():
        assert [value for batch in batches for value in batch.columns[name].to_pylist()] == values.to_pylist()


def test_batches_read_dates_in_the_order_that_a_later_batch_shows():
    orders = {"user": ["a"] * 3, "item": [1] * 3, "amount": ["$1"] * 3, "ordered": [None, "01/07/2024", "13/07/2024"]}
    batches = table_batches(orders, EVENTS.tables[0], EVENTS._plan, rows=1)
    days = [batch.columns["ordered"][0].as_py() for batch in batches]
    assert days == [None, datetime.date(2024, 7, 1), datetime.date(2024, 7, 13)]


@pytest.mark.parametrize(
    ("kind", "result"),
    [("pandas", pd.DataFrame), ("polars", pl.DataFrame), ("lazy", pl.LazyFrame), ("dicts", pa.Table)],
)
def test_the_result_is_of_the_rows_library(kind, result):
    assert type(spent(HELD[kind](ROWS), ORDERS)) is result


def test_a_pandas_frame_keeps_its_index_columns_and_attrs_and_is_not_changed():
    rows = ROWS.to_pandas().astype({"user": "category"}).set_axis(pd.Index([7, 7, 3], name="visit"))
    rows[5] = [object(), {1}, "anything"]
    rows.attrs, rows.columns.name = {"source": ["shop"]}, "field"
    before = rows.copy()
    joined = spent(rows, ORDERS)
    assert (joined.attrs, added(joined)) == ({"source": ["shop"]}, EXPECTED)
    pd.testing.assert_frame_equal(joined[list(rows)], before)
    joined.iloc[0, 0] = "bob"
    pd.testing.assert_frame_equal(rows, before)


@pytest.mark.parametrize("name", ["user", "at"])
def test_a_pandas_column_with_no_value_suits_any_type(name):
    assert added(spent(ROWS.to_pandas().assign(**{name: np.nan}), ORDERS))["spent_count_7d"] == [0, 0, 0]


def test_a_pandas_column_of_nat_suits_times_with_a_zone():
    orders = pd.DataFrame({"user": ["ann"], "at": pd.Timestamp("2024-07-01", tz="UTC"), "paid": pd.NaT})
    paid = sf.Window(sf.EventTable("orders", "at", "paid"), "user", functions="count", windows="all", name="paid")
    assert sf.EventFeatures([paid], "at").join(orders, {"orders": orders})["paid_count_all"].tolist() == [0]


def test_dicts_may_differ_in_other_fields_and_in_the_class_of_their_times():
    rows = ROWS.to_pylist()
    rows[1] |= {"note": "new", "at": pd.Timestamp(rows[1]["at"])}
    joined = spent(rows, ORDERS)
    assert (joined["note"].to_pylist(), added(joined)) == ([None, "new", None], EXPECTED)


def test_one_reader_may_be_the_rows_and_a_table():
    reader = pa.table({"k": [1, 1, 2]}).to_reader()
    assert count(reader, reader) == [2, 2, 1]


@pytest.mark.parametrize("kind", ["arrow", "pandas", "polars", "dicts", "dataset", "parquet", "json"])
def test_fields_of_structs_go_by_dotted_names_and_add_no_column(kind, tmp_path):
    orders = pa.Table.from_pylist([{"order": {"user": "ann", "price": price}} for price in (2, 3)])
    rows = pa.Table.from_pylist([{"who": {"name": name}} for name in ("ann", "bob")])
    by = {"who.name": "order.user"}
    window = sf.Window(sf.EventTable("t"), by, column="order.price", functions="sum", windows="all", name="s")
    joined = sf.EventFeatures([window]).join(
        given(kind, rows, tmp_path / "r"), {"t": given(kind, orders, tmp_path / "o")}
    )
    table = pa.Table.from_pandas(joined) if kind == "pandas" else joined.to_arrow() if kind == "polars" else joined
    assert table.to_pydict() == {"who": rows["who"].to_pylist(), "s_sum_all": [5, None]}


def test_periods_and_nanoseconds_are_times():
    orders = ORDERS.to_pandas()
    orders["ordered"] = orders["ordered"].dt.to_period("min")
    rows = ROWS.to_pandas().astype({"at": "datetime64[ns]"})
    rows["at"] += pd.Timedelta(999, "ns")
    assert added(spent(rows, orders)) == EXPECTED


def test_the_int96_times_of_spark_have_a_zone(tmp_path):
    written = {"fields": [{"name": "ordered", "type": "timestamp"}]}
    orders = ORDERS.replace_schema_metadata({"org.apache.spark.sql.parquet.row.metadata": json.dumps(written)})
    path = as_parquet(orders, tmp_path / "orders", use_deprecated_int96_timestamps=True, store_schema=True)
    rows = ROWS.set_column(1, "at", ROWS["at"].cast(pa.timestamp("us", "Asia/Tokyo")))
    assert added(spent(rows, orders)) == added(spent(rows, pq.read_table(path))) == EXPECTED


def test_tfrecord_is_read(tmp_path):
    write_table(pa.table({"k": [1, 1, 2]}), tmp_path / "t")
    assert count(tmp_path / "t", tmp_path / "t") == [2, 2, 1]


def test_long_ids_keep_their_digits_in_pandas():
    joined = latest([LONG_ID, None, LONG_ID + 2])
    assert joined["now_v"].tolist() == [LONG_ID, LONG_ID + 2, pd.NA]
    assert [list(values) for values in joined["t_v"]] == [[], [LONG_ID, None, LONG_ID + 2], []]
    inside = latest(pa.array([{"id": None}, {"id": LONG_ID}]))
    assert inside["now_v"].tolist() == [{"id": None}, {"id": LONG_ID}, None]


@pytest.mark.parametrize(
    "value",
    [
        True,
        "tea",
        b"\xff",
        Decimal("1.10"),
        datetime.date(9999, 12, 31),
        datetime.datetime(9999, 12, 31),
        datetime.datetime(2024, 7, 1, tzinfo=datetime.UTC),
        datetime.timedelta(hours=1),
        datetime.time(9),
        [1, None],
        {"size": 2},
    ],
    ids=repr,
)
def test_values_of_any_type_reach_pandas_and_parquet(value, tmp_path):
    latest(pa.array([None, value])).to_parquet(tmp_path / "joined")
    joined = pq.read_table(tmp_path / "joined")
    assert joined["now_v"].to_pylist() == [None, value, None]
    assert joined["t_v"].to_pylist() == [[], [None, value], []]


@pytest.mark.filterwarnings("ignore:Column 'at' is left out")
@pytest.mark.parametrize("kind", ["arrow", "pandas", "polars"])
def test_the_result_can_be_inferred_and_fitted(kind):
    random = np.random.default_rng(0)
    items = pa.array(random.integers(0, 5, 300), mask=random.random(300) < 0.2)
    data = pa.table({"user": random.integers(0, 9, 300), "at": np.arange(300), "item": items, "y": np.arange(300) % 2})
    table = sf.EventTable("t", time="at")
    entries = [
        sf.Recent(table, "user", columns="item", max_length=3),
        sf.Window(table, "user", column="item", functions=["last", "mean"], windows="1m", name="w"),
    ]
    events = sf.EventFeatures(entries, time="at", time_unit="s")
    joined = events.join(HELD[kind](data), {"t": data})
    batch = sf.fit(sf.infer_features(joined, label="y"), joined).encode(joined)
    assert batch["t_item"].shape == (300, 3)
    assert batch["t_age"].shape[:2] == (300, 3)


@pytest.mark.slow
def test_the_result_can_be_trained_on(tmp_path):
    """The label says whether the user's last item was tea, which only the join can tell."""
    random = np.random.default_rng(0)
    items = random.choice(["tea", "jam", None], 2000)
    clicks = {"user": np.arange(2000), "at": random.integers(0, 50, 2000), "item": items.tolist()}
    rows = pd.DataFrame({"user": np.arange(2000), "at": 60, "y": items == "tea"})
    recent = sf.Recent(sf.EventTable("clicks", time="at"), "user", columns="item", max_length=2)
    joined = sf.EventFeatures([recent], time="at", time_unit="s").join(rows, {"clicks": clicks})
    features = [
        sf.Sequence(sf.Categorical("clicks_item")),
        sf.Sequence(sf.Numeric("clicks_age")),
        sf.Label("y", task="binary"),
    ]
    predictor = train(sf.fit(features, joined), joined, joined, output=tmp_path / "run", epochs=8, batch_size=64)
    assert ((np.asarray(predictor.predict(joined)) > 0.5) == joined["y"]).mean() > 0.95


@pytest.mark.parametrize("name", SAVED_ORDERS)
def test_files_as_people_save_them_give_the_values_of_a_clean_table(name, tmp_path):
    (tmp_path / name).write_text(SAVED_ORDERS[name], encoding="utf-8")
    assert added(spent(ROWS, tmp_path / name)) == EXPECTED


def test_text_in_a_frame_is_read_as_fit_reads_it_and_the_rows_keep_theirs():
    orders = ORDERS.to_pandas()
    orders["ordered"] = orders["ordered"].dt.strftime("%d %b %Y %H:%M")
    orders["amount"] = [f"${amount:,.2f}" for amount in orders["amount"]]
    rows = ROWS.to_pandas().assign(at=lambda frame: frame["at"].dt.strftime("%d.%m.%Y %H:%M"))
    joined = spent(rows, orders)
    assert added(joined) == EXPECTED
    assert joined["at"][0] == "03.07.2024 12:00"


def test_floats_among_text_with_decimal_commas_are_refused():
    with pytest.raises(sf.SparkfeatError, match="'amount' holds both numbers and text with a decimal comma"):
        spent(ROWS, ORDERS.to_pandas().assign(amount=[1.234, "2,5", "3,25"]))


@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_ambiguous_dates_ask_for_an_option_that_join_takes(read, csv):
    orders = read(csv(CLEAN_ORDERS.replace("2024-07-01", "01/07/2024").replace("2024-07-02", "02/07/2024")))
    with pytest.raises(sf.SparkfeatError, match=r"table 'orders'.*day_first=True.*options=\{'orders'"):
        spent(ROWS, orders)
    assert added(spent(ROWS, orders, options={"orders": {"day_first": True}})) == EXPECTED


@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_the_rows_take_options_too(read, csv):
    rows = read(csv("user,at\nann,07/03/2024 12:00\nbob,07/03/2024 12:00\ncy,07/03/2024 12:00\n"))
    assert added(spent(rows, ORDERS, options={"rows": {"day_first": False}})) == EXPECTED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": {}}, "'order', which is no table. Did you mean 'orders'"),
        ({"day_first": True}, "must map a table's name"),
        ({"orders": {"dayfirst": True}}, "no option 'dayfirst'"),
        ({"orders": {"sep": ";"}}, "'sep' is for files"),
        ({"rows": {"bad_rows": "skip"}}, "keeps every row"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        spent(ROWS, ORDERS, options=options)


def test_a_bad_value_in_a_file_is_refused_or_skipped_with_a_warning(csv):
    orders = csv(CLEAN_ORDERS + "ann,2024-07-01 09:30,4,lots\n")
    with pytest.raises(sf.SparkfeatError, match="'amount' holds 'lots', which is no number"):
        spent(ROWS, orders)
    with pytest.warns(sf.SparkfeatWarning, match="Skipped 1 bad row"):
        assert added(spent(ROWS, orders, options={"orders": {"bad_rows": "skip"}})) == EXPECTED


@pytest.mark.parametrize(
    ("keys", "cells", "counts"),
    [
        (["7", "007", "x"], "7 7 8", [2, 0, 0]),
        (["7", "007"], "007 007 7", [1, 2]),
        (["1.1", "1.10"], "1.10 1.10", [0, 2]),
        (["7"], "7.0 8.0", [1]),
        ([7, 8], "7.0 7.0", [2, 0]),
        ([7.0, None], "7 7", [2, 0]),
        ([1.5], "1.5 1.50 2", [2]),
        ([LONG_ID, LONG_ID + 1], f"{LONG_ID}", [1, 0]),
        ([True, False], "TRUE True", [2, 0]),
        ([datetime.date(2024, 7, 13)], "13/07/2024 14/07/2024", [1]),
    ],
)
def test_the_keys_of_a_csv_file_take_the_type_of_the_other_side(keys, cells, counts, csv):
    assert count({"k": keys}, csv("k,v\n" + "".join(f"{cell},a\n" for cell in cells.split()))) == counts


def test_two_csv_files_meet_although_only_one_has_words_among_its_keys(csv):
    assert count(csv("k\n7\n8\n"), csv("k\n7\nguest\n007\n")) == [1, 0]


def test_a_code_with_zeros_is_refused_beside_integers(csv):
    with pytest.raises(sf.SparkfeatError, match="'k' of the table 't' holds the text '007'.*int64"):
        count({"k": [7]}, csv("k\n007\n8\n"))


def test_a_partition_folder_meets_keys_that_are_text(tmp_path):
    write_parquet(tmp_path / "k=7" / "part.parquet", {"v": [1, 2]})
    assert count({"k": ["7", "x"]}, tmp_path) == [2, 0]


@pytest.mark.parametrize(
    ("cells", "wanted", "found"),
    [("7 7 8", "7", 2), ("7 7 8", 7, 2), ("7 7 8", ["007", "x"], 0), ("7 007 x", 7, 1), ("1.1 1.10", "1.10", 1)],
)
def test_where_matches_a_csv_file_as_it_is_written(cells, wanted, found, csv):
    events = csv("k,v\n" + "".join(f"a,{cell}\n" for cell in cells.split()))
    assert count({"k": ["a"]}, events, where={"v": wanted}) == [found]


def test_nanoseconds_in_a_csv_file_keep_their_digits(csv):
    window = sf.Window(sf.EventTable("t", time="at"), "k", functions="time_since_last", windows="all", name="w")
    data = csv("k,at\na,1700000000000000999\na,1700000000000001000\n")
    joined = sf.EventFeatures([window], time="at", time_unit="ns").join(data, {"t": data})
    assert joined["w_time_since_last_all"].to_pylist() == [None, 1e-6]


def test_seconds_in_a_csv_file_ask_for_their_unit(csv):
    with pytest.raises(sf.SparkfeatError, match="'ordered' of the table 'orders'.*give time_unit"):
        spent(ROWS, csv("user,ordered,item,amount\nann,1700000000,1,2\n"))


def test_join_needs_no_pyspark():
    code = "from tests.events.files import *; print(EVENTS.join(ROWS, {'orders': ORDERS, 'users': USERS}).num_rows)"
    assert run_python(code, without=["pyspark", "py4j"]).strip() == "3"
