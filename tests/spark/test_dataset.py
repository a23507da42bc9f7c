import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
from pyspark import TaskContext

import sparkfeat as sf
from sparkfeat.spark import write_dataset
from sparkfeat.storage.commit import FolderWrite
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, write_parquet

FITTED = fit([sf.Numeric("id", scale="none"), sf.Label("l", task="binary")], {"id": [0, 1], "l": [0, 1]})


def ids(path):
    return joined(Loader(path))["x_num"][:, 0].tolist()


def test_other_tools_read_the_dataset(spark, tmp_path):
    df = spark.range(0, 5, 1, 7).selectExpr("id", "id % 2 l", "if(id = 1, null, string(id)) `the key`")
    write_dataset(FITTED, df, tmp_path, keep=["the key"])
    expected = {"x_num_0": [0, 1, 2, 3, 4], "y": [0, 1, 0, 1, 0], "the_key": ["0", None, "2", "3", "4"]}
    assert pq.read_table(tmp_path).to_pydict() == expected
    assert spark.read.parquet(str(tmp_path)).count() == 5
    assert joined(Loader(tmp_path, keep=["the key"]))["the_key"].tolist() == expected["the_key"]


def test_a_shuffled_dataset_is_mixed_whole_and_the_same_for_any_partitions(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfeat.loader.dataset._BUCKET_BYTES", 400_000)  # Only the driver reads it.
    fitted = fit(
        [*FITTED.features, sf.Sequence(sf.Numeric("steps", scale="none"))],
        {"id": [0, 1], "l": [0, 1], "steps": [[0], [1]]},
    )
    found = []
    for partitions in (1, 3):
        df = spark.range(0, 30_000, 1, partitions)
        df = df.selectExpr("id", "int(id >= 15000) l", "string(id) key", "array(id, id) steps")
        write_dataset(fitted, df, tmp_path, keep=["key"], shuffle=True, overwrite=True)
        found.append(joined(Loader(tmp_path, keep=["key"])))
    numbers = found[0]["x_num"][:, 0]
    assert numbers.tolist() == found[1]["x_num"][:, 0].tolist() == found[1]["steps"][:, 1].tolist()
    assert numbers.tolist() == list(map(int, found[1]["key"]))
    assert sorted(numbers.tolist()) == list(range(30_000))
    assert sum(pq.read_metadata(part).num_rows for part in tmp_path.rglob("part*")) == 30_000
    assert len(list(tmp_path.glob("part*"))) > 3
    assert all(0.4 < batch["y"].mean() < 0.6 for batch in Loader(tmp_path, batch_size=1000, shuffle=True, memory_mb=1))


def test_a_dataset_is_replaced_only_on_request(spark, tmp_path):
    write_dataset(FITTED, spark.range(3), tmp_path)
    with pytest.raises(sf.SparkfeatError, match="overwrite=True"):
        write_dataset(FITTED, spark.range(2), tmp_path)
    write_dataset(FITTED, spark.range(2), tmp_path, overwrite=True)
    assert ids(tmp_path) == pq.read_table(tmp_path)["x_num_0"].to_pylist() == [0, 1]
    assert len(list(tmp_path.glob("_*"))) == 2


def test_files_of_others_are_never_replaced(spark, tmp_path):
    write_parquet(tmp_path / "part-0.parquet", {"id": [1]})
    with pytest.raises(sf.SparkfeatError, match="part-0.parquet.*never replaced"):
        write_dataset(FITTED, tmp_path, tmp_path, overwrite=True)


def test_a_failed_write_keeps_the_dataset_before(spark, tmp_path):
    write_dataset(FITTED, spark.range(3), tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(sf.SparkfeatError, match="'l' holds 2"):
        write_dataset(FITTED, spark.range(3).selectExpr("id", "id l"), tmp_path, overwrite=True)
    assert (ids(tmp_path), sorted(tmp_path.iterdir())) == ([0, 1, 2], before)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_killed_write_is_never_taken_for_a_dataset(spark, tmp_path, monkeypatch, earlier):
    path, left = tmp_path / "data", tmp_path / "left"
    if earlier:
        write_dataset(FITTED, spark.range(3), path)
    # What a kill just before the manifest would leave.
    with monkeypatch.context() as patch:
        patch.setattr(FolderWrite, "commit", lambda *_: shutil.copytree(path, left))
        write_dataset(FITTED, spark.range(9), path, overwrite=True)
    if earlier:
        assert ids(left) == [0, 1, 2]
    else:
        with pytest.raises(sf.SparkfeatError, match="was killed"):
            Loader(left, FITTED)
    write_dataset(FITTED, spark.range(2), left, overwrite=earlier)
    assert ids(left) == pq.read_table(left)["x_num_0"].to_pylist() == [0, 1]


@pytest.mark.slow
def test_a_retried_task_duplicates_no_rows(spark, tmp_path):
    rows, path, orphans = 10_000, tmp_path / "data", tmp_path / "orphans"

    def fail_once_a_part_is_written(batches):
        (batch,) = batches
        yield batch
        while TaskContext.get().attemptNumber() == 0:
            if any(path.glob("_pending-*/*.parquet")):
                orphans.touch()
                raise RuntimeError("The executor is lost.")
            yield batch

    write_dataset(FITTED, spark.range(0, rows, 1, 1).mapInArrow(fail_once_a_part_is_written, "id long"), path)
    assert orphans.exists()
    assert sum(pq.read_metadata(part).num_rows for part in path.rglob("part-*")) == rows
    assert len(Loader(path, batch_size=1)) == rows
    assert not any(path.glob("_pending-*"))


def test_a_path_keeps_partition_values_as_they_were_fitted(spark, tmp_path):
    for month in ("01", "02"):
        write_parquet(tmp_path / "raw" / f"month={month}" / "a.parquet", {"other": [1]})
    write_dataset(fit([sf.Categorical("month")], {"month": ["01", "02"]}), tmp_path / "raw", tmp_path / "data")
    assert joined(Loader(tmp_path / "data"))["x_cat"].tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("keep", "message"), [(["idd"], "Did you mean 'id'"), (["list"], "'list' holds list"), (["x_num_0"], "is taken")]
)
def test_a_column_that_cannot_be_kept_is_refused(spark, tmp_path, keep, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        write_dataset(FITTED, spark.range(1).selectExpr("id", "array(1) list", "1 x_num_0"), tmp_path, keep=keep)


def test_another_tool_s_manifest_is_never_replaced(spark, tmp_path):
    (tmp_path / "_manifest.json").write_text('{"entries": []}')
    with pytest.raises(sf.SparkfeatError, match="_manifest.json is not a sparkfeat.dataset file"):
        write_dataset(FITTED, spark.range(2), tmp_path, overwrite=True)
    assert (tmp_path / "_manifest.json").read_text() == '{"entries": []}'


def test_of_two_writes_at_once_one_wins_whole(spark, tmp_path, monkeypatch):
    write_dataset(FITTED, spark.range(1), tmp_path)
    barrier, place = threading.Barrier(2), FolderWrite.place
    monkeypatch.setattr(FolderWrite, "place", lambda *arguments: (place(*arguments), barrier.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        writes = {n: pool.submit(write_dataset, FITTED, spark.range(n), tmp_path, overwrite=True) for n in (5, 9)}
    (winner,) = (count for count, done in writes.items() if done.exception() is None)
    assert "Another write" in str(writes[14 - winner].exception())
    assert ids(tmp_path) == pq.read_table(tmp_path)["x_num_0"].to_pylist() == list(range(winner))


def test_small_files_are_encoded_together_in_order_and_an_error_names_its_own(spark, tmp_path):
    sizes, start = [3, 2, 20_000, 1, 4], 0
    for number, size in enumerate(sizes):
        rows = {"id": list(range(start, start := start + size)), "l": [number % 2] * size}
        write_parquet(tmp_path / "raw" / f"part={number}" / "a.parquet", rows)
    write_dataset(FITTED, tmp_path / "raw", tmp_path / "dataset", keep=["part"])
    stored = joined(Loader(tmp_path / "dataset", keep=["part"]))
    assert stored["x_num"][:, 0].tolist() == list(range(sum(sizes)))
    assert stored["part"].tolist() == [number for number, size in enumerate(sizes) for _ in range(size)]

    write_parquet(tmp_path / "raw" / "part=4" / "a.parquet", {"id": [0], "l": [7]})
    with pytest.raises(sf.SparkfeatError, match="part=4/a.parquet: Label 'l' holds 7"):
        write_dataset(FITTED, tmp_path / "raw", tmp_path / "dataset", overwrite=True)
