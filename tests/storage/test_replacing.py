"""A writer deletes only its own files, and of two writers one wins whole."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparkfeat as sf
from sparkfeat.storage import commit
from sparkfeat.storage.commit import Replacement
from sparkfeat.storage.files import Format, write_whole
from sparkfeat.torch import TabularMLP, load_run, save_run
from tests.helpers import fit
from tests.storage.test_paths import bucket, endpoint, s3  # noqa: F401  Fixtures.

FORMAT = Format("sparkfeat.test", 1)


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "_PAUSE", (0.1, 0.3))
    if request.param == "disk":
        return tmp_path
    return sf.RemotePath(f"s3://{request.getfixturevalue('bucket')}/x", request.getfixturevalue("s3"))


def write(root, name, before_commit=lambda: None):
    with Replacement(root / "list.json", FORMAT, lambda document: document["files"]) as replacement:
        replacement.announce([name])
        write_whole(root / name, b"rows")
        before_commit()
        replacement.commit(FORMAT.dump({"files": [name]}))


def names(root):
    return sorted(path.name for path in root.iterdir())


def fitted_on(*values):
    return fit([sf.Categorical("c"), sf.Label("l", task="binary")], {"c": list(values), "l": [0, 1]})


def test_the_first_to_commit_wins_and_the_other_is_told(root):
    write(root, "old")
    with pytest.raises(sf.SparkfeatError, match="Another write to .* finished while this one ran"):
        write(root, "slow", lambda: write(root, "quick"))
    assert names(root) == ["list.json", "quick"]


@pytest.mark.parametrize("attempt", range(3))
@pytest.mark.slow
def test_of_writers_that_commit_at_once_one_wins(root, attempt):
    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        writes = {name: pool.submit(write, root, name, barrier.wait) for name in "abc"}
    (winner,) = (name for name, done in writes.items() if done.exception() is None)
    assert all("Another write" in str(done.exception()) for name, done in writes.items() if name != winner)
    assert json.loads((root / "list.json").read_bytes())["files"] == [winner]
    assert [name for name in names(root) if not name.startswith("_pending-")] == [winner, "list.json"]


def test_a_manifest_cannot_have_files_outside_its_folder_deleted(tmp_path):
    (tmp_path / "precious").touch()
    write_whole(tmp_path / "x" / "list.json", FORMAT.dump({"files": ["../precious", str(tmp_path / "precious")]}))
    write(tmp_path / "x", "new")
    assert names(tmp_path) == ["precious", "x"]


def test_another_tool_s_document_is_never_replaced(tmp_path):
    (tmp_path / "features.json").write_text('{"type": "FeatureCollection"}')
    with pytest.raises(sf.SparkfeatError, match="features.json is not a sparkfeat.features file"):
        fitted_on("a", "b").save(tmp_path)
    assert (names(tmp_path), "FeatureCollection" in (tmp_path / "features.json").read_text()) == (
        ["features.json"],
        True,
    )


def test_a_save_leaves_files_that_only_look_like_its_own(tmp_path):
    first, second = fitted_on("a", "b"), fitted_on("x", "y")
    save_run(tmp_path, TabularMLP(first), first)
    others = [f"tensors-{'0' * 32}.safetensors", f"features-{first.fingerprint[:16]}/notes.txt"]
    for name in others:
        (tmp_path / "model" / name).touch()
    save_run(tmp_path, TabularMLP(second), second)
    assert all((tmp_path / "model" / name).exists() for name in others)
    assert len(list((tmp_path / "model").rglob("features.json"))) == 1
    assert load_run(tmp_path)[1].fingerprint == second.fingerprint


def test_ranks_that_save_the_same_features_all_succeed(root):
    fitted = fitted_on("a", "b")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fitted.save, [root] * 3))
    assert sf.FittedFeatures.load(root).fingerprint == fitted.fingerprint
