"""One listing decides which files are a table, for every route."""

import json

import pytest

import sparkfeat as sf
from sparkfeat.petastorm import make_batch_reader, make_transform_spec
from sparkfeat.spark import FeatureEncoder, read_input, write_dataset
from sparkfeat.storage.listing import match_files, would_read
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, write_parquet

FEATURES = [sf.Numeric("n", scale="none")]
FITTED = fit(FEATURES, {"n": [0, 1]})


def by_petastorm(url):
    with make_batch_reader(url, transform_spec=make_transform_spec(FITTED), reader_pool_type="dummy") as reader:
        return sorted(joined(reader)["x_num"][:, 0])


def marker(folder, name, added=(), removed=()):
    (folder / name).write_text(json.dumps({"added": list(added), "removed": list(removed)}))


def part(write):
    return f"part-00000-tid-{write}-0b1c-1-1-c000.snappy.parquet"


def test_every_route_reads_the_same_files(spark, tmp_path):
    for write in (1, 2, 3, 4):  # Replaced, committed, never committed, and so old that its markers are gone.
        write_parquet(tmp_path / part(write), {"n": [write]})
    for write in (1, 2, 3):
        (tmp_path / f"_started_{write}").touch()
    marker(tmp_path, "_committed_1", [part(1)])
    marker(tmp_path, "_committed_2", [part(2)], [part(1)])
    write_parquet(tmp_path / "stray" / part(2).replace("00000", "00001"), {"n": [5]})
    write_parquet(tmp_path / "half.parquet._COPYING_", {"n": [6]})
    (tmp_path / "empty.parquet").touch()
    FITTED.save(tmp_path / "features")
    write_dataset(FITTED, tmp_path, tmp_path / "encoded")

    expected = [2, 4, 5]
    assert sorted(row.n for row in read_input(spark, tmp_path, FEATURES).collect()) == expected
    assert FeatureEncoder(FEATURES).fit_parquet(spark, tmp_path).fitted.fits[0].statistics.rows == len(expected)
    for batches in (Loader(tmp_path, FITTED), Loader(tmp_path / "encoded"), Loader(tmp_path / "*", FITTED)):
        assert sorted(joined(batches)["x_num"][:, 0]) == expected


def test_petastorm_reads_only_committed_parts(tmp_path):
    for write in (1, 2):
        write_parquet(tmp_path / part(write), {"n": [write]})
    marker(tmp_path, "_committed_2", [part(2)], [part(1)])
    assert by_petastorm(tmp_path.as_uri()) == [2]


def test_a_retried_task_s_part_is_left_out(tmp_path):
    kept, retried = (
        write_parquet(tmp_path / name, {"n": [1]}) for name in (part(1), part(1).replace("-1-1-", "-2-1-"))
    )
    marker(tmp_path, "_committed_1", [kept.name])
    assert (match_files(tmp_path), retried.exists()) == ([kept], True)


def test_a_damaged_marker_is_refused(tmp_path):
    write_parquet(tmp_path / part(1), {"n": [1]})
    (tmp_path / "_committed_1").write_text('{"added": [')
    with pytest.raises(sf.SparkfeatError, match="_committed_1 is damaged"):
        match_files(tmp_path)


def test_a_delta_table_is_refused_however_it_is_named(tmp_path):
    files = [write_parquet(tmp_path / "t" / f"{name}.parquet", {"n": [1]}) for name in "ab"]
    (tmp_path / "t" / "_delta_log").mkdir()
    for pattern in ("t/*.parquet", "t/*", "*/a*", "**/*.parquet"):
        with pytest.raises(sf.SparkfeatError, match="is a Delta table"):
            Loader(tmp_path / pattern, FITTED)
    for urls in ((tmp_path / "t").as_uri(), [file.as_uri() for file in files]):
        with pytest.raises(sf.SparkfeatError, match="is a Delta table"):
            by_petastorm(urls)


def test_text_beside_empty_and_unfinished_files(spark, tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "b").write_text("n\n1\n")
    (tmp_path / "c._COPYING_").write_text("n\n2\n")
    assert [row.n for row in read_input(spark, tmp_path, FEATURES).collect()] == [1]


@pytest.mark.parametrize(
    ("table", "file", "is_read"),
    [
        ("t", "t/run/a.parquet", True),
        ("t", "t/_run/a.parquet", False),
        ("t", "t2/a.parquet", False),
        ("t/*", "t/run/a.parquet", True),
        ("t/*.csv", "t/run/a.parquet", False),
        ("t/**/*.parquet", "t/run/a.parquet", True),
    ],
)
def test_whether_an_output_would_be_read_as_input(tmp_path, table, file, is_read):
    (tmp_path / "t").mkdir()
    assert would_read(tmp_path / table, tmp_path / file) == is_read
