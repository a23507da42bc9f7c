"""Reading Parquet as other tools write it."""

import datetime
import gc
import os
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.loader.raw import open_rows
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, write_parquet

FITTED = fit([sf.Numeric("n", scale="none")], {"n": [0.0, 4.0]})


def numbers(path):
    return joined(Loader(path, FITTED))["x_num"][:, 0].tolist()


@pytest.mark.parametrize("months", [["01", "02", None], [1, 2, None]])
def test_hive_partitions_stay_as_they_were_fitted(tmp_path, months):
    for month in ["01", "02", "__HIVE_DEFAULT_PARTITION__"]:
        write_parquet(tmp_path / f"month={month}" / "city=a%2Fb c" / "part.parquet", {"n": [1, 2]})
    write_parquet(tmp_path / "month=01" / "city=x" / "empty.parquet", {"n": pa.array([], pa.int64())})
    for name in ["_SUCCESS", "_committed_1", ".part.parquet.crc"]:
        (tmp_path / name).write_text("not Parquet")
    batch = joined(Loader(tmp_path, fit([sf.Categorical("month")], {"month": months}), keep=["city"]))
    assert batch["x_cat"][:, 0].tolist() == [3, 3, 4, 4, 1, 1]
    assert set(batch["city"]) == {"a/b c"}


def test_one_folder_by_any_spelling(tmp_path, monkeypatch):
    write_parquet(tmp_path / "a b" / "part.parquet", {"n": [1, 2]})
    monkeypatch.chdir(tmp_path)
    for path in ["a b", Path("a b"), (tmp_path / "a b").as_uri(), f"file:{tmp_path}/a b", "a b/part.parquet"]:
        assert numbers(path) == [1, 2]


def test_files_may_differ_in_order_and_type(tmp_path):
    write_parquet(tmp_path / "0.parquet", {"n": pa.array([1], pa.int8()), "k": pa.array([1], pa.int32())})
    write_parquet(tmp_path / "1.parquet", {"k": [2**40], "other": [[1]], "n": [Decimal("2.5")]})
    write_parquet(tmp_path / "2.parquet", {"n": pa.nulls(1), "k": [3]})
    batches = list(Loader(tmp_path, FITTED, batch_size=1, keep=["k"]))
    assert [(b["x_num"].item(), b["k"].item()) for b in batches] == [(1, 1), (2.5, 2**40), (2, 3)]
    assert len({batch["k"].dtype for batch in batches}) == 1


def test_kept_columns_come_through_exactly(tmp_path):
    kept = {
        "id": [2**53 + 1, -1],
        "weight": [0.1, 2.0],
        "flag": [True, False],
        "text": [None, "é"],
        "money": [Decimal("1.10"), None],
        "moment": [datetime.datetime(9999, 12, 31, 1), datetime.datetime(2013, 1, 1)],
    }
    write_parquet(tmp_path / "a.parquet", {"n": [1, 2], **kept}, row_group_size=1, use_deprecated_int96_timestamps=True)
    (batch,) = Loader(tmp_path, FITTED, keep=list(kept))
    assert {name: batch[name].tolist() for name in kept} == kept
    assert [name for name in kept if isinstance(batch[name], np.ndarray)] == ["text", "money", "moment"]


@pytest.mark.parametrize(("values", "message"), [([1, None], "has nulls"), ([[1], [2]], "holds list")])
def test_a_column_that_cannot_be_kept_is_named(tmp_path, values, message):
    write_parquet(tmp_path / "a.parquet", {"n": [1, 2], "k": values})
    with pytest.raises(sf.SparkfeatError, match=f"'k' {message}"):
        list(Loader(tmp_path, FITTED, keep=["k"]))


@pytest.mark.parametrize(
    ("other", "message"), [({"m": [1]}, "'n' is not in .*b.parquet"), ({"n": ["x"]}, "b.parquet.*'n'")]
)
def test_a_file_with_a_wrong_column_is_named(tmp_path, other, message):
    write_parquet(tmp_path / "a.parquet", {"n": [1]})
    write_parquet(tmp_path / "b.parquet", other)
    with pytest.raises(sf.SparkfeatError, match=message):
        Loader(tmp_path, FITTED)


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("_delta_log/0.json", "Delta table"),
        ("metadata/v1.metadata.json", "Iceberg table"),
        ("_spark_metadata/0", "Structured Streaming table"),
        ("_temporary/0/task/part-0", "was killed"),
        ("k=1/notes.txt", "notes.txt as Parquet"),
    ],
)
def test_a_folder_whose_files_are_not_the_table_is_refused(tmp_path, stray, message):
    write_parquet(tmp_path / "k=1" / "a.parquet", {"n": [1]})
    (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / stray).write_text("{}")
    with pytest.raises(sf.SparkfeatError, match=message):
        Loader(tmp_path, FITTED)


def test_one_partition_of_a_delta_table_is_refused(tmp_path):
    write_parquet(tmp_path / "k=1" / "a.parquet", {"n": [1]})
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(sf.SparkfeatError, match="Delta table"):
        Loader(tmp_path / "k=1", FITTED)


@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 50), lambda path: write_parquet(path, {"n": [9]})]
)
def test_a_file_that_changes_under_the_loader_is_named(tmp_path, harm):
    write_parquet(tmp_path / "a.parquet", {"n": [1]})
    loader = Loader(write_parquet(tmp_path / "b.parquet", {"n": [2]}).parent, FITTED)
    harm(tmp_path / "b.parquet")
    with pytest.raises(sf.SparkfeatError, match="b.parquet"):
        list(loader)


@pytest.mark.skipif(pa.__version__ < "15", reason="pyarrow 14 cannot verify page checksums")
def test_a_flipped_bit_in_a_page_with_a_checksum_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": np.arange(999.0)}), path, compression="none", write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(sf.SparkfeatError, match="'n' from .*a.parquet"):
        numbers(tmp_path)


def test_raw_parquet_needs_fitted_features(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="pass fitted"):
        Loader(write_parquet(tmp_path / "a.parquet", {"n": [1]}).parent)
    with pytest.raises(sf.SparkfeatError, match="nothing at .*gone"):
        Loader(tmp_path / "gone", FITTED)


@pytest.mark.parametrize(
    ("folders", "fitted_on", "message"),
    [
        (["7d", "7f"], [7.0], "holds '7d'"),
        (["30D"], [30.0], "holds '30D'"),
        (["007", "7"], [7], "folders '007' and '7'"),
        (["1.0", "1"], [1.0], "folders '1' and '1.0'"),
        (["__HIVE_DEFAULT_PARTITION__"], ["x", ""], "was fitted with the empty string"),
    ],
)
def test_folders_that_the_fit_cannot_tell_apart_are_refused(tmp_path, folders, fitted_on, message):
    for folder in folders:
        write_parquet(tmp_path / f"w={folder}" / "a.parquet", {"n": [1]})
    with pytest.raises(sf.SparkfeatError, match=f"'w' .*{message}"):
        Loader(tmp_path, fit([sf.Categorical("w")], {"w": fitted_on}))
    (batch,) = Loader(tmp_path, fit([sf.Categorical("w")], {"w": folders}))
    assert len(set(batch["x_cat"][:, 0].tolist()) - {2}) == len(folders)


def test_folders_of_one_amount_and_an_empty_string_beside_null_are_read(tmp_path):
    for folder in ("w=07/k=", "w=7/k=__HIVE_DEFAULT_PARTITION__"):
        write_parquet(tmp_path / folder / "a.parquet", {"n": [1]})
    (batch,) = Loader(tmp_path, fit([sf.Numeric("w", scale="none"), sf.Categorical("k")], {"w": [7], "k": [""]}))
    assert (batch["x_num"].tolist(), batch["x_cat"].tolist()) == ([[7], [7]], [[3], [1]])


def test_a_column_that_only_later_files_have_gets_a_way_out(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"m": [1]})
    write_parquet(tmp_path / "b.parquet", {"m": [1], "n": [1]})
    with pytest.raises(sf.SparkfeatError, match="'n' is not in .*a.parquet.*mergeSchema"):
        Loader(tmp_path, FITTED)


def test_listing_many_files_keeps_none_of_their_footers(tmp_path):
    for number in range(10):
        write_parquet(tmp_path / f"{number}.parquet", {"n": [number]})

    def footers():
        return sum(type(one) is pq.FileMetaData for one in gc.get_objects())

    gc.disable()
    try:
        before = footers()
        loader = Loader(tmp_path, FITTED, batch_size=1)
        assert (len(loader), footers()) == (10, before)
    finally:
        gc.enable()


def test_a_spawned_worker_is_sent_a_table_in_memory_only_once():
    table = pa.table({"n": np.arange(200_000.0)})
    assert len(pickle.dumps(open_rows(table, FITTED))) < 1.1 * table.nbytes
