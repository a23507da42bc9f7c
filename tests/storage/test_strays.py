"""No row is read twice because of a backup, and none is lost with a shard."""

import gzip
import shutil

import pyarrow.dataset
import pytest

import sparkfeat as sf
from sparkfeat.spark import read_input
from sparkfeat.storage.listing import match_files
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from tests.helpers import joined, write_parquet

FEATURES = [sf.Numeric("n", scale="none")]
WRITERS = {
    "csv": lambda path: path.write_text("n\n1\n2\n"),
    "json": lambda path: path.write_text('{"n": 1}\n{"n": 2}\n'),
    "parquet": lambda path: write_parquet(path, {"n": [1, 2]}),
    "tfrecord": lambda path: write_table({"n": [1, 2]}, path),
}
ENDINGS = ["~", ".bak", ".BAK", ".orig", ".tmp", ".part", ".crdownload", ".old", ".bak~", ".bak.2024-07-01", "_old"]


def with_backups(folder, format_):
    folder.mkdir(exist_ok=True)
    WRITERS[format_](original := folder / f"a.{format_}")
    for name in [*(original.name + ending for ending in ENDINGS), "a.bak", f"#{original.name}#"]:
        shutil.copy(original, folder / name)
    return folder


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"n\n{name}\n")


@pytest.mark.parametrize("format_", WRITERS)
def test_backups_are_left_out(tmp_path, format_):
    with_backups(tmp_path, format_)
    for path in (tmp_path, tmp_path / "*"):
        fitted = sf.fit(FEATURES, path)
        assert fitted.fits[0].statistics.rows == 2
    if format_ in ("parquet", "tfrecord"):
        assert sorted(joined(Loader(tmp_path, fitted))["x_num"][:, 0]) == [1, 2]


@pytest.mark.parametrize("format_", ["csv", "parquet"])
def test_spark_leaves_them_out_too(spark, tmp_path, format_):
    with_backups(tmp_path / "day=1", format_)
    assert [row.n for row in read_input(spark, tmp_path, FEATURES).collect()] == [1, 2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.csv", "b.csv.part"], "b.csv.part is named like a backup or an unfinished file.*no whole 'b.csv'"),
        (["a.csv", "Unconfirmed 1.crdownload"], "crdownload is named like"),
        (["b.csv.crdownload"], "crdownload is named like"),
        *((["a.csv", name], "copy of 'a.csv'") for name in ("a - Copy.csv", "a copy 2.csv", "a.bak.csv")),
        (["day=1/a.csv", "day=1.bak/a.csv"], "day=1.bak seems to be a copy of 'day=1'"),
        (["t-00000-of-00003.csv", "t-00002-of-00003.csv"], "lacks 't-00001-of-00003.csv'"),
        (["part-00000-of-00002"], "lacks 'part-00001-of-00002'"),
        (["part_1_of_3.json", "part_3_of_3.json"], "lacks 'part_2_of_3.json'"),
        (["a/t-00-of-02", "a/t-01-of-02", "b/t-01-of-02"], "b lacks 't-00-of-02'"),
    ],
)
def test_files_that_leave_the_rows_in_doubt_are_refused(tmp_path, names, message):
    touch(tmp_path, names)
    with pytest.raises(sf.SparkfeatError, match=message):
        match_files(tmp_path)


def test_a_download_beside_its_empty_placeholder_is_refused(tmp_path):
    touch(tmp_path, ["a.csv.part"])
    (tmp_path / "a.csv").touch()
    with pytest.raises(sf.SparkfeatError, match="no whole 'a.csv'"):
        match_files(tmp_path)


@pytest.mark.parametrize("name", ["a (1).csv", "a.csv.1", "a.csv.gz"])
def test_a_doubtful_name_is_refused_if_the_content_is_the_same(tmp_path, name):
    (tmp_path / "a.csv").write_bytes(b"n\n1\n")
    (tmp_path / name).write_bytes(gzip.compress(b"n\n1\n") if name.endswith(".gz") else b"n\n1\n")
    with pytest.raises(sf.SparkfeatError, match="seems to be a copy of 'a.csv'"):
        match_files(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["0.part", "1.part"],
        ["part.0.parquet", "part.1.parquet", "data.part-0001", "data.part-0002", "data"],
        ["a.csv", "a (1).csv", "a.csv.1", "a_old.csv", "a.part.csv", "hard_copy.csv", "b", "b_old"],
        ["kind=db/a.csv", "kind=db_backup/a.csv"],
        ["week-1-of-52.csv", "top-10-of-2023.csv"],
        ["t-00001-of-00002", "t-00002-of-00002"],
        ["t-00000-of-00002-4f1a.parquet", "t-00001-of-00002-9c3e.parquet"],
        ["a/t-00000-of-00002", "b/t-00001-of-00002"],
    ],
)
def test_ordinary_names_are_all_read(tmp_path, names):
    touch(tmp_path, names)
    assert match_files(tmp_path) == sorted(tmp_path / name for name in names)


def test_a_file_or_a_pattern_may_choose_backups_and_some_shards(tmp_path):
    touch(tmp_path, ["a.csv", "a.csv.bak", "t-00000-of-00003"])
    for name, pattern in {"a.csv.bak": "*.bak", "t-00000-of-00003": "t-00000-*"}.items():
        assert match_files(tmp_path / name) == match_files(tmp_path / pattern) == [tmp_path / name]


def test_an_arrow_dataset_with_a_backup_is_refused(tmp_path):
    shutil.copy(write_parquet(tmp_path / "a.parquet", {"n": [1]}), tmp_path / "a.parquet.bak")
    with pytest.raises(sf.SparkfeatError, match="a.parquet.bak beside 'a.parquet'"):
        sf.fit(FEATURES, pyarrow.dataset.dataset(tmp_path))
