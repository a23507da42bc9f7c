import datetime
import gzip
import zlib
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given

import sparkfeat as sf
from sparkfeat.tfrecord import read_table, write_table
from tests.tfrecord.records import example, framed, tables, write_records


@given(table=tables())
def test_a_table_comes_back_as_it_was(table, tmp_path):
    write_table(table, tmp_path / "a")
    assert read_table(tmp_path / "a").equals(table)


def test_the_bytes_are_those_of_the_format(tmp_path):
    write_table(
        {"n": [-1, None], "t": [["a", ""], None], "s": [[0.5, 1.0], []]}, tmp_path / "a", sequence_columns=["s"]
    )
    records = [example({"n": [-1], "t": [b"a", b""]}, {"s": [[0.5], [1.0]]}), example(steps={"s": []})]
    assert (tmp_path / "a").read_bytes() == framed(records)


def test_the_saved_schema_restores_what_records_cannot_show(tmp_path):
    noon = datetime.datetime(2024, 7, 1, 12, 0, 0, 5)
    table = pa.table(
        {
            "small": pa.array([1, None], pa.int8()),
            "flag": [True, False],
            "day": [datetime.date(1969, 12, 31), None],
            "clock": [noon, None],
            "instant": pa.array([noon, None], pa.timestamp("us", "UTC")),
            "raw": [b"text", b""],
            "single": [[1], [2]],
            "steps": [["a", "b"], []],
            "no values": pa.array([None, None], pa.float32()),
            "no type": [None, None],
        }
    )
    for rows in (table, table[1:], table[:0]):
        write_table(rows, tmp_path / "a", sequence_columns=["steps"])
        assert read_table(tmp_path / "a").equals(rows)


def test_other_forms_of_a_table_are_written_by_value(tmp_path):
    frame = pd.DataFrame({"c": pd.Categorical(["a", None]), "v": [np.ones(2, np.float32), np.zeros(1, np.float32)]})
    write_table(frame, tmp_path / "a")
    assert read_table(tmp_path / "a").to_pydict() == {"c": ["a", None], "v": [[1, 1], [0]]}


def test_doubles_are_rounded_with_a_warning(tmp_path):
    write_table({"exact": [0.5, np.inf]}, tmp_path / "a")
    with pytest.warns(sf.SparkfeatWarning, match="'d' holds doubles.*0.1 becomes 0.10000000149"):
        write_table({"d": [0.5, 0.1]}, tmp_path / "a")
    assert read_table(tmp_path / "a")["d"].to_pylist() == [0.5, np.float32(0.1)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1e300], r"1e\+300, which is too large"),
        ([[1, None]], "null inside a list"),
        ([[[1], [None]]], "null inside a list"),
        (pa.array([2**63], pa.uint64()), "does not fit"),
        (pa.array([1], pa.timestamp("ns")), "microseconds"),
        ([Decimal("1.5")], "holds decimal"),
        ([[]], "empty lists, of no type"),
        ([{"x": 1}], "holds struct"),
        ([[[[1]]]], "two levels"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, values, message):
    write_table({"a": [True]}, tmp_path / "a")
    with pytest.raises(sf.SparkfeatError, match=f"Column 'c'.*{message}"):
        write_table(pa.table({"c": values}), tmp_path / "a")
    assert read_table(tmp_path).equals(pa.table({"a": [True]}))


@pytest.mark.parametrize(("columns", "message"), [(["n"], "not lists"), (["tag"], "Did you mean 'tags'")])
def test_sequence_columns_must_be_lists(tmp_path, columns, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        write_table({"n": [1], "tags": [[1]]}, tmp_path / "a", sequence_columns=columns)


@pytest.mark.parametrize(("name", "how", "undo"), [("a.gz", None, gzip.decompress), ("a", "zlib", zlib.decompress)])
def test_compression(tmp_path, name, how, undo):
    write_table({"a": [1]}, tmp_path / name, compression=how)
    assert undo((tmp_path / name).read_bytes()) == framed([example({"a": [1]})])


def test_a_cut_between_two_records_is_caught_by_the_saved_count(tmp_path):
    write_table({"a": [1, 2]}, tmp_path / "a")
    write_records(tmp_path / "a", [example({"a": [1]})])
    with pytest.raises(sf.SparkfeatError, match="written with 2 records, but has 1"):
        read_table(tmp_path / "a")


def test_a_file_that_others_replaced_is_not_read_by_the_old_schema(tmp_path):
    write_table({"a": [True]}, tmp_path / "a")
    assert read_table(write_records(tmp_path / "a", [example({"b": [5]})])).to_pylist() == [{"b": 5}]


@pytest.mark.parametrize("form", [dict, pd.DataFrame, lambda data: pd.DataFrame(data).to_dict("records")])
@pytest.mark.parametrize("series", [[1.0, np.nan], np.float32([1, np.nan])])
def test_nan_in_a_series_is_a_value(tmp_path, form, series):
    write_table(form({"s": [series, None]}), tmp_path / "a")
    assert repr(read_table(tmp_path / "a")["s"].to_pylist()) == "[[1.0, nan], None]"


def test_bytes_in_numpy_keep_their_inner_zeros(tmp_path):
    write_table({"image": np.array([b"a\0b"])}, tmp_path / "a")
    assert read_table(tmp_path / "a")["image"].to_pylist() == [b"a\0b"]


def test_days_are_never_taken_for_microseconds(tmp_path):
    write_table({"id": [1], "t": [datetime.date(2020, 1, 1)]}, tmp_path / "a")
    with pytest.raises(sf.SparkfeatError, match="has 't' as date, not timestamp"):
        read_table(tmp_path, schema=pa.schema({"t": pa.timestamp("us")}))
    write_table({"id": [2], "t": [datetime.datetime(2020, 1, 1)]}, tmp_path / "b")
    with pytest.raises(sf.SparkfeatError, match="'t' holds timestamp_ntz values here, but date"):
        read_table(tmp_path)
    assert read_table(tmp_path, columns=["id"])["id"].to_pylist() == [1, 2]


def test_ids_that_pandas_made_doubles_are_refused_and_the_earlier_file_stays(tmp_path):
    frame = pd.DataFrame({"id": [100_000_001, 100_000_002, None], "small": [1, 2, None]})
    write_table(frame.astype({"id": "Int64"}), tmp_path / "a")
    for table in (frame, {"id": [[100_000_001.0]]}):
        with pytest.raises(sf.SparkfeatError, match="'id' holds whole.*100000001 would become 100000000.*Int64"):
            write_table(table, tmp_path / "a")
    assert read_table(tmp_path / "a")["id"].to_pylist() == [100_000_001, 100_000_002, None]
    with pytest.warns(sf.SparkfeatWarning, match="'amount' holds doubles"):
        write_table({"amount": [100_000_001.0, 0.5]}, tmp_path / "a")
