"""Saving, fetching and damage."""

import os
import pickle
import shutil
import tempfile
import time
import zlib

import fsspec
import numpy as np
import pytest
import torch

import sparkfeat as sf
from sparkfeat.storage import paths
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, save_run
from sparkfeat.vocabulary.mapped_file import BLOCK_BYTES
from tests.helpers import run_python, write_parquet

KEYS = [f"{number:06}" for number in range(20_000)]
IDS = [[3 + number] for number in range(len(KEYS))]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapped")
    sf.fit([sf.Categorical("c")], {"c": KEYS}, storage_dir=folder / "storage").save(folder / "features")
    shutil.rmtree(folder / "storage")
    return folder / "features"


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "features")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"sparkfeat-vocabularies-{os.getuid()}"


def ids(fitted, values=KEYS):
    return fitted.encode({"c": values})["x_cat"].tolist()


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)
        file.seek(position)
        file.write(bytes([byte[0] ^ 1]))


def use_wholly(fitted):
    return ids(fitted), ids(fitted, list(range(len(KEYS)))), fitted.counts("c")


def test_saved_features_need_no_storage_folder(saved):
    fitted = sf.FittedFeatures.load(saved)
    assert ids(fitted) == ids(fitted, list(range(len(KEYS)))) == IDS


def test_opening_reads_no_block_and_one_value_reads_a_few(saved, monkeypatch):
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda block: checked.append(len(block)) or crc32(block))
    fitted = sf.FittedFeatures.load(saved)
    assert "20,000 of 20,000 values kept" in fitted._repr_html_()
    assert fitted._monitor
    assert len(pickle.dumps(fitted)) < 5000
    assert checked == []
    assert ids(fitted, [KEYS[12_345]]) == [IDS[12_345]]
    assert 0 < sum(checked) <= 6 * BLOCK_BYTES < fitted._mapped_files[0].description.size / 3


def test_damage_to_any_block_is_an_error_for_look_ups_and_for_a_copy(saved, tmp_path):
    [file] = saved.glob("*.bin")
    for position in [*range(100, file.stat().st_size, BLOCK_BYTES), file.stat().st_size - 1]:
        flip(file, position)
        with pytest.raises(sf.SparkfeatError, match=f"{file.name} is damaged"):
            use_wholly(sf.FittedFeatures.load(saved))
        with pytest.raises(sf.SparkfeatError, match=f"{file.name} is damaged"):
            sf.FittedFeatures.load(saved).save(tmp_path / "copy")
        flip(file, position)
    assert list((tmp_path / "copy").iterdir()) == []


@pytest.mark.parametrize("values", [KEYS, KEYS[:1]], ids=["a batch", "one row"])
def test_a_file_that_is_changed_while_it_is_in_use_is_checked_again(saved, values):
    fitted, [file] = sf.FittedFeatures.load(saved), saved.glob("*.bin")
    os.utime(file, (0, 0))
    use_wholly(fitted)
    flip(file, fitted._mapped_files[0].description.arrays["keys.text"][0])
    with pytest.raises(sf.SparkfeatError, match="does not match its checksum"):
        ids(fitted, values)
    os.truncate(file, 10)
    with pytest.raises(sf.SparkfeatError, match="is damaged"):
        ids(fitted, values)


def test_a_missing_or_short_file_is_refused_on_opening(saved):
    [file] = saved.glob("*.bin")
    unopened = pickle.loads(pickle.dumps(sf.FittedFeatures.load(saved)))
    os.truncate(file, 1000)
    with pytest.raises(sf.SparkfeatError, match=f"{file.name} is damaged: it has 1,000 bytes"):
        sf.FittedFeatures.load(saved)
    file.unlink()
    for use in (lambda: sf.FittedFeatures.load(saved), lambda: ids(unopened), lambda: unopened.save(saved)):
        with pytest.raises(sf.SparkfeatError, match=f"{file.name}: there is no such file"):
            use()


def test_an_update_saves_over_the_features_that_it_came_from(saved, tmp_path):
    serving = sf.FittedFeatures.load(saved)
    sf.update(sf.FittedFeatures.load(saved), {"c": ["new"]}, storage_dir=tmp_path / "storage").save(saved)
    assert ids(serving) == IDS
    sf.FittedFeatures.load(saved).save(saved)
    assert len(list(saved.iterdir())) == 2
    assert ids(sf.FittedFeatures.load(saved), [*KEYS, "new"]) == [*IDS, [3 + len(KEYS)]]


def test_a_subset_keeps_its_own_counts(tmp_path):
    features = [sf.Categorical(name, vocabulary="shared") for name in "ab"]
    fitted = sf.fit(features, {"a": list("xxx"), "b": list("xyy")}, storage_dir=tmp_path / "storage")
    fitted.select(["b"]).save(tmp_path / "b")
    subset = sf.FittedFeatures.load(tmp_path / "b")
    assert subset.counts("b").tolist() == [0, 0, 0, 1, 2]
    assert sf.update(subset, {"b": list("yz")}).counts("b").tolist() == [0, 0, 0, 1, 3, 1]


def test_a_run_is_whole_and_a_checkpoint_holds_only_the_path(tmp_path):
    data = {"c": KEYS, "y": np.arange(len(KEYS)) % 2}
    fitted = sf.fit([sf.Categorical("c"), sf.Label("y", task="binary")], data, storage_dir=tmp_path / "storage")
    network = TabularMLP(fitted, dim=2).eval()
    expected = Predictor(network, fitted).predict(data)
    torch.save(fitted, tmp_path / "fitted.pt")
    assert (tmp_path / "fitted.pt").stat().st_size < 20_000
    assert ids(torch.load(tmp_path / "fitted.pt")) == IDS
    save_run(tmp_path / "run", network, fitted)
    shutil.rmtree(tmp_path / "storage")
    assert Predictor.load(tmp_path / "run").predict(data).tolist() == expected.tolist()


def test_a_file_in_a_store_is_fetched_once_and_a_damaged_copy_again(cache, tmp_path):
    root = sf.RemotePath(f"s3://bucket/{tmp_path.name}", fsspec.filesystem("memory"))
    sf.fit([sf.Categorical("c")], {"c": KEYS}, storage_dir=root / "storage").save(root / "features")
    assert sf.FittedFeatures.load(root / "features").cardinalities == {"c": 3 + len(KEYS)}
    assert not cache.exists()
    with pytest.raises(sf.SparkfeatError, match="had its own filesystem.*Give the update a storage_dir"):
        sf.update(sf.FittedFeatures.load(root / "features"), {"c": ["new"]})
    assert ids(sf.FittedFeatures.load(root / "features")) == IDS
    [copy] = cache.glob("*.bin")
    fetched = copy.stat()
    assert ids(sf.FittedFeatures.load(root / "features")) == IDS
    assert (copy.stat().st_ino, copy.stat().st_mtime_ns) == (fetched.st_ino, fetched.st_mtime_ns)

    flip(copy, 100)
    fitted = sf.FittedFeatures.load(root / "features")
    with pytest.raises(sf.SparkfeatError, match="the local copy of s3://bucket/.* Try again"):
        ids(fitted)
    assert ids(fitted) == IDS


def test_a_volume_of_databricks_is_fetched_too_and_old_copies_go(saved, cache, monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    monkeypatch.setattr(paths, "VOLUMES", saved)
    cache.mkdir()
    for name in ("old.bin", "old.bin.used", "recent.bin", "recent.bin.used"):
        (cache / name).touch()
    os.utime(cache / "old.bin.used", (0, 0))
    assert ids(sf.FittedFeatures.load(saved)) == IDS
    assert {path.name for path in cache.glob("*.bin")} == {"recent.bin", next(saved.glob("*.bin")).name}


def test_on_a_filling_disk_the_least_recently_opened_copies_go(saved, cache, monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    monkeypatch.setattr(paths, "VOLUMES", saved)
    cache.mkdir()
    free = shutil.disk_usage(cache).free
    for name, idle_hours in {"older.bin": 2, "newer.bin": 1}.items():
        (cache / name).touch()
        os.truncate(cache / name, free * 3 // 4)  # It is sparse, and so takes no room.
        (cache / f"{name}.used").touch()
        os.utime(cache / f"{name}.used", (0, time.time() - 3600 * idle_hours))
    assert ids(sf.FittedFeatures.load(saved)) == IDS
    assert {path.name for path in cache.glob("*.bin")} == {"newer.bin", next(saved.glob("*.bin")).name}


def test_a_killed_fit_leaves_no_vocabulary_and_no_rows_for_the_next(tmp_path):
    write_parquet(tmp_path / "part.parquet", {"c": KEYS})
    code = """
        import os, sparkfeat as sf
        from sparkfeat.storage import files
        move = files.move
        files.move = lambda draft, target: os._exit(0) if target.suffix == ".bin" else move(draft, target)
        sf.fit([sf.Categorical("c")], sys.argv[1], storage_dir=sys.argv[1] + "/storage")
    """
    run_python(code, tmp_path)
    assert {path.name[0] for path in (tmp_path / "storage").iterdir()} == {"_", "."}
    for _ in range(2):
        assert ids(sf.fit([sf.Categorical("c")], tmp_path, storage_dir=tmp_path / "storage")) == IDS


def test_a_file_in_the_way_of_a_folder_is_named_with_the_way_out(tmp_path):
    fitted = sf.fit([sf.Categorical("c")], {"c": ["a"]}, storage_dir=tmp_path / "project" / "storage")
    fitted.save(tmp_path / "features")
    shutil.rmtree(tmp_path / "project")
    (tmp_path / "project").touch()
    loaded = sf.FittedFeatures.load(tmp_path / "features")
    with pytest.raises(sf.SparkfeatError, match="Cannot write .*project/storage.*give it as storage_dir"):
        sf.update(loaded, {"c": ["b"]})
    with pytest.raises(sf.SparkfeatError, match="project is a file. Give a folder for the run"):
        save_run(tmp_path / "project", FeatureEmbedding(loaded), loaded)
