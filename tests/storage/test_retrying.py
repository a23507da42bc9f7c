"""A store's passing failure is tried again. These stores fail on purpose."""

import errno
import io
import os

import fsspec
import pyarrow as pa
import pytest
from pyarrow import fs
from pyspark import TaskContext

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.storage import stores
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, write_parquet
from tests.storage.imitations import Objects

ROWS = 3000
FEATURES = [sf.Numeric("n", scale="none")]
FITTED = fit(FEATURES, {"n": [0, 1]})


class Unsteady(Objects):
    """One read in every `period` fails. It notes where each read ended, as bytes from the end of its file."""

    def __init__(self, folder, period):
        super().__init__(folder)
        self.period, self.reads = period, []

    def open_input_file(self, path):
        self.require_file(path)
        return pa.PythonFile(Download(self, self.file(path).read_bytes()), mode="r")


class Download(io.BytesIO):
    def __init__(self, store, content):
        super().__init__(content)
        self.store, self.size = store, len(content)

    def read(self, size=-1):
        content = super().read(size)
        self.store.reads.append(self.size - self.tell())
        if len(self.store.reads) % self.store.period == 0:
            raise OSError("Connection reset by peer")
        return content


def in_store(folder, tmp_path, period):
    (tmp_path / "store").mkdir()
    store = Unsteady(tmp_path / "store", period)
    for file in [file for file in folder.rglob("*") if file.is_file()]:
        store.put(f"bucket/t/{file.relative_to(folder)}", file.read_bytes())
    return sf.RemotePath("s3://bucket/t", fs.PyFileSystem(store)), store


@pytest.fixture
def raw(tmp_path):
    return write_parquet(tmp_path / "raw" / "a.parquet", {"n": range(ROWS)}, row_group_size=100).parent


def numbers(loader):
    return sorted(joined(loader)["x_num"][:, 0])


@pytest.mark.parametrize("source", ["parquet", "tfrecord", "dataset"])
def test_the_loader_gives_every_row_once(spark, source, raw, tmp_path):
    folder = raw if source == "parquet" else tmp_path / source
    if source == "tfrecord":
        for start in range(0, ROWS, 500):
            write_table({"n": list(range(start, start + 500))}, folder / f"{start}.tfrecord")
    elif source == "dataset":
        write_dataset(FITTED, spark.range(0, ROWS, 1, 6).toDF("n"), folder)
    root, store = in_store(folder, tmp_path, period=7)
    assert numbers(Loader(root, FITTED, shuffle=True)) == list(range(ROWS))
    assert len(store.reads) > store.period


def test_a_store_that_keeps_failing_is_named(raw, tmp_path):
    root, store = in_store(raw, tmp_path, period=10**9)
    loader, store.period = Loader(root, FITTED), 1
    with pytest.raises(sf.SparkfeatError, match="Cannot read s3://bucket/t/a.parquet in 4 attempts: Connection reset"):
        list(loader)


def test_a_footer_is_fetched_once_for_all_its_row_groups(raw, tmp_path):
    root, store = in_store(raw, tmp_path, period=10**9)
    loader = Loader(root, FITTED, shuffle=True)
    store.reads.clear()
    assert numbers(loader) == list(range(ROWS))
    assert 0 not in store.reads


def test_a_read_that_breaks_off_goes_on_where_it_was():
    failures = iter([2, 0, 4])

    def start():
        breaks_at = next(failures, None)
        for item in range(6):
            if item == breaks_at:
                raise ConnectionResetError
            yield item

    assert list(stores.resumed(start, "s3://bucket/a")) == list(range(6))


@pytest.mark.parametrize(
    ("code", "attempts"), [(errno.ENOENT, 1), (errno.EACCES, 1), (errno.ENOSPC, 1), (errno.EIO, 4)]
)
def test_on_a_disk_only_a_mount_s_failures_are_tried_again(code, attempts, tmp_path):
    calls = []

    def fail():
        calls.append(code)
        raise OSError(code, os.strerror(code))

    with pytest.raises((OSError, sf.SparkfeatError), match=os.strerror(code)):
        stores.retried(fail, tmp_path)
    assert len(calls) == attempts


@pytest.mark.slow
def test_spark_tries_a_task_again(spark, raw, tmp_path):
    class DownForFirstAttempts(fs.FSSpecHandler):
        def open_input_file(self, path):
            if (task := TaskContext.get()) and task.attemptNumber() == 0:
                stores.PAUSES = (0, 0, 0)
                raise OSError("503 Slow Down")
            return super().open_input_file(path)

    root = sf.RemotePath(f"hdfs://namenode{raw}", fs.PyFileSystem(DownForFirstAttempts(fsspec.filesystem("file"))))
    assert FeatureEncoder(FEATURES).fit_parquet(spark, root).fitted.fits[0].statistics.rows == ROWS
    write_dataset(FITTED, root, tmp_path / "encoded")
    assert numbers(Loader(tmp_path / "encoded")) == list(range(ROWS))
