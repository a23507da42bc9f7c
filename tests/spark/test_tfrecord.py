import datetime
import shutil

import pytest
from pyspark import TaskContext
from pyspark.ml.linalg import Vectors
from pyspark.sql.types import ArrayType, LongType, StructType

import sparkfeat as sf
from sparkfeat.spark import read_tfrecord, write_tfrecord
from sparkfeat.storage.commit import FolderWrite
from sparkfeat.tfrecord import read_table, write_table
from tests.tfrecord.records import example, write_records


def ids(path):
    return read_table(path)["id"].to_pylist()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_dataframe_comes_back_as_it_was(spark, tmp_path, compression):
    noon = datetime.datetime(2024, 7, 1, 12)
    rows = [(1, "вес", True, noon.date(), noon, noon, b"\xff", [0.5], [[1, 2], [], None], ["a"]), (None,) * 10]
    types = "`a.b` int, text string, flag boolean, day date, at timestamp, clock timestamp_ntz, raw binary"
    df = spark.createDataFrame(rows, f"{types}, one array<float>, nested array<array<long>>, steps array<string>")
    write_tfrecord(df, tmp_path, sequence_columns=["steps"], compression=compression)
    back = read_tfrecord(spark, tmp_path)
    assert (back.dtypes, back.collect()) == (df.dtypes, df.collect())


def test_a_vector_is_written_as_its_numbers_and_rounding_warns_on_the_driver(spark, tmp_path):
    df = spark.createDataFrame([(Vectors.sparse(2, {1: 0.5}), 0.1), (None, 1.0)], ["v", "d"])
    with pytest.warns(sf.SparkfeatWarning, match="'d' holds doubles"):
        write_tfrecord(df, tmp_path)
    assert read_table(tmp_path)["v"].to_pylist() == [[0, 0.5], None]


def test_files_of_others_get_one_schema(spark, tmp_path):
    write_records(tmp_path / "a", [example({"n": [1], "none": None})])
    write_records(tmp_path / "b", [example({"n": [2, 3], "late": [b"x"]})])
    assert read_tfrecord(spark, tmp_path).collect() == [(None, [1], None), ("x", [2, 3], None)]
    with pytest.warns(sf.SparkfeatWarning, match="also has 'late', 'none'"):
        df = read_tfrecord(spark, tmp_path, schema=StructType().add("n", ArrayType(LongType())))
    assert df.collect() == [([1],), ([2, 3],)]
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:-3])
    with pytest.raises(sf.SparkfeatError, match="/b, record 0"):
        read_tfrecord(spark, tmp_path)


def test_a_schema_joins_files_of_two_kinds(spark, tmp_path):
    write_records(tmp_path / "a", [example({"n": [1]})])
    write_records(tmp_path / "b", [example({"n": [1.5]})])
    assert read_tfrecord(spark, tmp_path, schema=StructType().add("n", "float")).collect() == [(1,), (1.5,)]


def test_no_rows_keep_their_schema(spark, tmp_path):
    write_tfrecord(spark.range(0), tmp_path)
    back = read_tfrecord(spark, tmp_path)
    assert (back.dtypes, back.count()) == ([("id", "bigint")], 0)


def test_files_are_replaced_only_on_request_and_a_lost_one_is_missed(spark, tmp_path):
    write_tfrecord(spark.range(3), tmp_path)
    with pytest.raises(sf.SparkfeatError, match="overwrite=True"):
        write_tfrecord(spark.range(2), tmp_path)
    with pytest.raises(sf.SparkfeatError, match="null inside a list"):
        write_tfrecord(spark.range(2).selectExpr("array(id, null) a"), tmp_path, overwrite=True)
    write_tfrecord(read_tfrecord(spark, tmp_path).where("id != 1"), tmp_path, overwrite=True)
    assert ids(tmp_path) == [0, 2]
    write_tfrecord(spark.range(0, 4, 1, 2), tmp_path, overwrite=True)
    next(tmp_path.glob("part-00001*")).unlink()
    for path in (tmp_path, tmp_path / "part-*"):
        with pytest.raises(sf.SparkfeatError, match="Cannot read .*part-00001"):
            read_table(path)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_killed_write_gives_no_row(spark, tmp_path, monkeypatch, earlier):
    path, left = tmp_path / "data", tmp_path / "left"
    if earlier:
        write_tfrecord(spark.range(3), path)
    monkeypatch.setattr(FolderWrite, "commit", lambda *_: shutil.copytree(path, left))  # As a kill would leave it.
    write_tfrecord(spark.range(9), path, overwrite=True)
    if earlier:
        assert ids(left) == [0, 1, 2]
    else:
        with pytest.raises(sf.SparkfeatError, match="was killed"):
            read_table(left)


def test_a_retried_task_duplicates_no_rows(spark, tmp_path):
    def fail_once(batches):
        yield from batches
        if TaskContext.get().attemptNumber() == 0:
            raise RuntimeError("The executor is lost.")

    write_tfrecord(spark.range(0, 5, 1, 1).mapInArrow(fail_once, "id long"), tmp_path)
    assert ids(tmp_path) == [0, 1, 2, 3, 4]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_killed_overwrite_hides_its_own_parts_and_no_other_file(spark, tmp_path):
    write_tfrecord(spark.range(2, numPartitions=1), tmp_path)
    (part,) = tmp_path.glob("part-*")
    (tmp_path / f"part-00000-{'0' * 16}.tfrecord").write_bytes(part.read_bytes())
    (tmp_path / f"_pending-{'0' * 16}").mkdir()
    write_table({"id": [7]}, tmp_path / "extra.tfrecord")
    assert read_table(tmp_path)["id"].to_pylist() == [7, 0, 1]


def test_whole_doubles_that_float32_would_merge_are_refused(spark, tmp_path):
    df = spark.range(2, numPartitions=2).selectExpr("double(100000001 + id) AS id", "IF(id = 0, 1.5D, 100000001) AS x")
    with pytest.warns(sf.SparkfeatWarning, match="'x' holds doubles"):
        write_tfrecord(df.select("x"), tmp_path)
    with pytest.raises(sf.SparkfeatError, match="'id' holds whole numbers as doubles"):
        write_tfrecord(df, tmp_path, overwrite=True)
    assert read_table(tmp_path).to_pydict() == {"x": [1.5, 100_000_000]}
