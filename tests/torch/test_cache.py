import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.features.base import KINDS
from sparkfeat.loader import batches
from sparkfeat.torch import Loader
from tests.helpers import ROOT, fit, run_python, write_parquet
from tests.torch.numbered import FITTED, flat, rows_of, write


@pytest.fixture
def raw(tmp_path):
    return write(tmp_path / "raw", [(50, 20), (31, 31)])


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.rglob("*.entry"))


def size(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def as_lists(loader):
    return [{key: (str(values.dtype), values.tolist()) for key, values in batch.items()} for batch in loader]


@pytest.mark.filterwarnings("ignore:.*too large to mix")
@pytest.mark.parametrize("megabyte", [1 << 20, 6000])
def test_the_batches_are_the_same_without_and_with_and_then_need_no_file(tmp_path, cache, monkeypatch, megabyte):
    monkeypatch.setattr(batches, "_MEGABYTE", megabyte)
    rows = range(300)
    table = {
        "item": [f"i{row % 17}" for row in rows],
        "seen": [list(range(row % 4)) for row in rows],
        "n": [row / 7 for row in rows],
        "note": [None if row < 120 else f"t{row % 3}" for row in rows],
        "class": [row % 3 for row in rows],
    }
    write_parquet(tmp_path / "raw" / "a.parquet", table, row_group_size=110)
    features = [sf.Categorical("item"), sf.Sequence(sf.Categorical("seen")), sf.Numeric("n")]
    fitted = fit([*features, sf.Label("class", task="multiclass")], table)
    options = {"batch_size": 7, "shuffle": True, "keep": ["note", "n"], "memory_mb": 1, "world_size": 3}
    plain = [Loader(tmp_path / "raw", fitted, rank=rank, **options) for rank in range(3)]
    cached = [Loader(tmp_path / "raw", fitted, rank=rank, cache_dir=cache, **options) for rank in range(3)]
    first, second = list(map(as_lists, plain)), list(map(as_lists, plain))
    with ThreadPoolExecutor() as ranks:
        assert list(ranks.map(as_lists, cached)) == first
    assert len(entries(cache)) == 3
    shutil.rmtree(tmp_path / "raw")
    assert list(map(as_lists, cached)) == second


def test_a_new_loader_uses_the_entries_whatever_its_order(raw, cache):
    rows_of(Loader(raw, FITTED, cache_dir=cache))
    before = {path: path.stat().st_ino for path in entries(cache)}
    options = {"batch_size": 3, "shuffle": True, "seed": 5}
    assert rows_of(Loader(raw, FITTED, cache_dir=cache, **options)) == rows_of(Loader(raw, FITTED, **options))
    assert {path: path.stat().st_ino for path in entries(cache)} == before


def test_other_features_and_rows_that_changed_under_their_footer_and_time_are_not_found(tmp_path, cache):
    file = tmp_path / "a.parquet"

    def read(fitted=FITTED):
        return rows_of(Loader(file, fitted, cache_dir=cache))

    write_parquet(file, {"n": [1, 2, 3]}, compression="none")
    assert read() == [[1, 2, 3]]
    assert read(fit([sf.Numeric("n")], {"n": [1, 2, 3]})) == [[-1, 0, 1]]
    status = file.stat()
    write_parquet(file, {"n": [3, 2, 1]}, compression="none")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read() == [[3, 2, 1]]


def test_tables_in_memory_that_differ_only_in_their_categories_are_told_apart(cache):
    fitted = fit([sf.Categorical("c")], {"c": ["a", "b", "c"]})
    for values, ids in [(["a", "b"], [[3], [4]]), (["a", "c"], [[3], [5]])]:
        (batch,) = Loader(pd.DataFrame({"c": pd.Categorical(values)}), fitted, cache_dir=cache)
        assert batch["x_cat"].tolist() == ids


def frame_and_edit():
    frame = pd.DataFrame({"n": [1.0, 2.0], "c": pd.Categorical(["a", "b"])})

    def edit():
        frame.loc[0, "n"], frame.loc[0, "c"] = 9.0, "b"

    return frame, edit


def arrays_and_edit(as_table):
    n, codes = np.array([1.0, 2.0]), np.int8([0, 1])

    def edit():
        n[0], codes[0] = 9.0, 1

    return as_table({"n": n, "c": pa.DictionaryArray.from_arrays(codes, ["a", "b"])}), edit


@pytest.mark.parametrize("build", [frame_and_edit, lambda: arrays_and_edit(dict), lambda: arrays_and_edit(pa.table)])
def test_each_loader_has_the_rows_that_it_was_given_though_they_are_edited_in_place(cache, build):
    fitted = fit([sf.Numeric("n", scale="none"), sf.Categorical("c")], {"n": [1.0, 2.0], "c": ["a", "b"]})

    def values(loader):
        (batch,) = loader
        return batch["x_num"][:, 0].tolist(), batch["x_cat"][:, 0].tolist()

    table, edit = build()
    earlier = [Loader(table, fitted, cache_dir=cache), Loader(table, fitted)]
    edit()
    unedited = Loader(build()[0], fitted, cache_dir=cache)
    assert [values(loader) for loader in [*earlier, unedited]] == [([1, 2], [3, 4])] * 3
    assert values(Loader(table, fitted, cache_dir=cache)) == ([9, 2], [4, 4])


def test_a_change_to_code_that_a_custom_kind_calls_is_not_hidden(raw, cache):
    helpers = {"shift": lambda n: n}

    class Shifted(sf.Numeric):
        kind = "shifted"

        def encode(self, fit, values):
            return list(map(helpers["shift"], super().encode(fit, values)))

    try:
        fitted = fit([Shifted("n", scale="none")], {"n": [0]})
        first = Loader(raw, fitted, cache_dir=cache)
        assert flat(rows_of(first)) == list(range(81))
        written = entries(cache)
        assert (flat(rows_of(first)), entries(cache)) == (list(range(81)), written)
        helpers["shift"] = lambda n: n + 1
        assert flat(rows_of(Loader(raw, fitted, cache_dir=cache))) == list(range(1, 82))
    finally:
        del KINDS["shifted"]


@pytest.mark.parametrize("page", [8, 4096])
def test_two_pages_that_change_places_are_noticed(tmp_path, cache, page):
    loader = Loader(write(tmp_path / "raw", [(5000, 5000)]), FITTED, cache_dir=cache)
    rows_of(loader)
    (entry,) = entries(cache)
    content = bytearray(entry.read_bytes())
    first, second = slice(4096, 4096 + page), slice(8192, 8192 + page)
    content[first], content[second] = content[second], content[first]
    entry.write_bytes(content)
    assert flat(rows_of(loader)) == list(range(5000))


def flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)


HARMS = {
    "emptied": lambda path, _: os.truncate(path, 0),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size - 16),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "a flipped bit": flip_a_bit,
    "another entry": lambda path, other: shutil.copyfile(other, path),
    "all deleted": lambda path, _: shutil.rmtree(path.parent.parent),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_entry_is_written_again(raw, cache, harm):
    loader = Loader(raw, FITTED, cache_dir=cache)
    rows_of(loader)
    whole = {path: path.read_bytes() for path in entries(cache)}
    HARMS[harm](*entries(cache)[:2])
    assert flat(rows_of(loader)) == list(range(81))
    assert {path: path.read_bytes() for path in entries(cache)} == whole


def test_the_limit_holds_and_what_is_in_use_stays(tmp_path, cache):
    first, second = (write(tmp_path / name, [(400_000, 50_000)]) for name in ("first", "second"))
    (cache / "mine.entry").parent.mkdir()
    (cache / "mine.entry").write_text("a user's")
    found = []
    for raw in (first, second):
        loader = Loader(raw, FITTED, batch_size=400_000, cache_dir=cache, cache_mb=1, threads=1)
        with pytest.warns(sf.SparkfeatWarning, match="has reached cache_mb=1"):
            assert rows_of(loader) == [list(range(400_000))]
        found.append(set(entries(cache)))
        assert rows_of(loader) == [list(range(400_000))]
        assert set(entries(cache)) == found[-1]
        assert 800_000 < size(cache) <= 1 << 20
    assert found[0] & found[1] == {cache / "mine.entry"}


def test_a_folder_that_cannot_be_made_warns(raw, cache):
    cache.write_text("a file")
    with pytest.warns(sf.SparkfeatWarning, match="cannot be written"):
        assert flat(rows_of(Loader(raw, FITTED, cache_dir=cache))) == list(range(81))


def test_a_store_is_refused_as_a_cache(raw):
    with pytest.raises(sf.SparkfeatError, match="cache_dir must be on a local disk"):
        Loader(raw, FITTED, cache_dir="memory://cache")


READING = """
import os, resource, signal, sys, warnings
from sparkfeat.torch import Loader
from tests.torch.numbered import FITTED, flat, rows_of
loader = Loader(sys.argv[1], FITTED, cache_dir=sys.argv[2], memory_mb=1)
"""


@pytest.mark.slow
def test_a_disk_that_fills_gives_a_warning_and_every_row(tmp_path, cache):
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
with warnings.catch_warnings(record=True) as caught:
    print(flat(rows_of(loader)) == list(range(100_000)), *(warning.message for warning in caught))
"""
    printed = run_python(READING + code, write(tmp_path / "raw", [(100_000, 100_000)]), cache)
    assert printed.startswith("True The cache in")
    assert "cannot be written (File too large)" in printed
    assert size(cache) < 100


@pytest.mark.slow
def test_a_kill_within_an_entry_leaves_nothing_that_is_read_or_kept(tmp_path, cache):
    raw = write(tmp_path / "raw", [(100_000, 100_000)])
    code = """
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The kernel ends the process in mid-write, with the lock held.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
rows_of(loader)
"""
    killed = subprocess.run([sys.executable, "-c", READING + code, raw, cache], cwd=ROOT, timeout=300, check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert (entries(cache), size(cache) >= 100_000) == ([], True)
    np.testing.assert_array_equal(flat(rows_of(Loader(raw, FITTED, cache_dir=cache))), range(100_000))
    (entry,) = entries(cache)
    assert size(cache) < entry.stat().st_size + 100
