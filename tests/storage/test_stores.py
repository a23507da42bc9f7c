"""RemotePath means the same on every store. S3 is a moto server, and HDFS, GCS and Azure are imitations."""

import errno
import uuid
from pathlib import PurePosixPath

import fsspec
import pytest
from pyarrow import fs

import sparkfeat as sf
from sparkfeat.storage import stores
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.stores import filesystem_path
from sparkfeat.tfrecord import read_table, write_table
from tests.storage.imitations import Azure, FlatAzure, Gcs, Hdfs
from tests.storage.test_paths import FITTED, bucket, endpoint, s3  # noqa: F401  Fixtures.

AZURE = "abfss://box@account.dfs.core.windows.net/x"
IMITATIONS = {
    "hdfs": (Hdfs, "hdfs://namenode/x"),
    "gcs": (Gcs, "gs://bucket/x"),
    "azure": (Azure, AZURE),
    "flat azure": (FlatAzure, AZURE),
}
EVERYTHING = {"info", "list", "open", "delete", "move"}


def imitate(name, folder):
    imitation, url = IMITATIONS[name]
    store = imitation(folder)
    return sf.RemotePath(url, fs.PyFileSystem(store)), store


@pytest.fixture(params=["s3", "fsspec", *IMITATIONS])
def root(request, tmp_path):
    if request.param == "s3":
        return sf.RemotePath(f"s3://{request.getfixturevalue('bucket')}/x", request.getfixturevalue("s3"))
    if request.param == "fsspec":
        return sf.RemotePath(f"gs://bucket/{uuid.uuid4().hex}", fsspec.filesystem("memory"))
    return imitate(request.param, tmp_path)[0]


@pytest.fixture(params=IMITATIONS)
def imitated(request, tmp_path):
    root, store = imitate(request.param, tmp_path)
    write_whole(root / "a", b"old")
    return root, store


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_missing_file_is_not_found(root):
    write_whole(root / "a", b"kept")
    gone = root / "gone"
    for operation in (gone.read_bytes, gone._open_arrow, gone.unlink, lambda: gone._move(root / "a")):
        with pytest.raises(FileNotFoundError) as caught:
            operation()
        assert caught.value.filename == str(gone)
    gone.unlink(missing_ok=True)
    assert (root / "a").read_bytes() == b"kept"
    assert gone.iterdir() == gone.iterdir(recursive=True) == []
    assert not (root / "a" / "below a file").exists()


def test_a_folder_with_no_marker_is_listed(root):
    write_whole(root / "p=1" / "q=2" / "a", b"1")
    write_whole(root / "b", b"12")
    assert {path.name: path.is_dir() for path in root.iterdir()} == {"p=1": True, "b": False}


def test_a_removed_folder_leaves_nothing(root):
    for name in ("kept", "prefix/a", "emptied/a", "nested/b/c/a", "nested/b/c/b"):
        write_whole(root / name, b"1")
    (root / "emptied/a").unlink()
    (root / "nested/b/c/a").unlink()  # On S3 this makes a marker.
    for name in ("prefix", "emptied", "nested", "never there"):
        (root / name)._remove_folder()
        assert not (root / name).exists()
    assert names(root) == ["kept"]


@pytest.mark.parametrize("limit", [100, 2], ids=["copied", "streamed"])
def test_a_move_replaces_its_target_and_creates_its_folder(root, limit, monkeypatch):
    monkeypatch.setattr(stores, "S3_COPY_LIMIT_BYTES", limit)
    monkeypatch.setattr(stores, "AZURE_COPY_LIMIT_BYTES", limit)
    target = root / "new" / "folder" / "t"
    for content in (b"first", b"second"):
        write_whole(root / "a", content)
        (root / "a")._move(target)
        assert (target.read_bytes(), (root / "a").exists()) == (content, False)
    target._move(target)
    write_whole(target, b"third")
    assert (target.read_bytes(), names(target.parent)) == (b"third", ["t"])


def test_s3_is_never_asked_to_copy_more_than_its_limit(s3, bucket, monkeypatch):  # noqa: F811
    from moto.s3.models import S3Backend

    copies, copy = [], S3Backend.copy_object
    monkeypatch.setattr(S3Backend, "copy_object", lambda *args, **named: copies.append(1) or copy(*args, **named))
    monkeypatch.setattr(stores, "S3_COPY_LIMIT_BYTES", 3)
    root = sf.RemotePath(f"s3://{bucket}", s3)
    for content in (b"123", b"1234"):
        write_whole(root / "a", content)
        (root / "a")._move(root / "b")
        assert ((root / "b").read_bytes(), len(copies)) == (content, 1)


def test_azure_streams_where_it_can_neither_rename_nor_copy(tmp_path):
    root, store = imitate("flat azure", tmp_path)
    store.failing = {"copy"}
    write_whole(root / "a", b"new")
    assert ((root / "a").read_bytes(), names(root)) == (b"new", ["a"])


def test_a_move_between_stores(root, tmp_path_factory):
    other = sf.RemotePath("gs://other/x", fs.PyFileSystem(Gcs(tmp_path_factory.mktemp("other"))))
    write_whole(root / "a", b"1")
    (root / "a")._move(other / "b")
    assert ((other / "b").read_bytes(), (root / "a").exists()) == (b"1", False)


def test_a_listing_is_not_trusted_after_a_change(root):
    for name in ("deleted", "moved", "replaced", "written", "folder/a"):
        write_whole(root / name, b"1")
    write_whole(root / "moved", b"123")
    listed = {path.name: path for path in root.iterdir(recursive=True)}
    listed["deleted"].unlink()
    listed["moved"]._move(listed["replaced"])
    write_whole(root / "written", b"12")
    (root / "folder")._remove_folder()
    sizes = {name: path._info.size for name, path in listed.items() if path.exists()}
    assert sizes == {"replaced": 3, "written": 2}


def test_features_and_records_are_saved_over_themselves(root):
    for _ in range(2):
        FITTED.save(root / "features")
        write_table({"c": ["a"]}, root / "records" / "t.tfrecord")
    assert sf.FittedFeatures.load(root / "features").fingerprint == FITTED.fingerprint
    assert read_table(root / "rec*" / "*")["c"].to_pylist() == ["a"]


def test_a_listing_saves_requests(imitated):
    root, store = imitated
    (listed,) = root.iterdir()
    write_whole(root / "b", b"")
    store.failing = EVERYTHING
    assert listed._info.size == 3


@pytest.mark.parametrize("failing", [EVERYTHING, {"open", "delete", "move"}], ids=["unreachable", "one request"])
def test_a_failure_is_never_taken_for_a_missing_file(imitated, failing):
    root, store = imitated
    store.failing, file = failing, root / "a"
    for operation in (file.read_bytes, lambda: file.unlink(missing_ok=True), lambda: file._move(root / "b")):
        with pytest.raises(OSError, match="timed out"):
            operation()
    with pytest.raises(OSError, match="timed out"):
        root._remove_folder()


def test_an_unreachable_folder_is_neither_missing_nor_empty(imitated):
    root, store = imitated
    store.failing = EVERYTHING
    for operation in (root.exists, root.iterdir):
        with pytest.raises(sf.SparkfeatError, match="Cannot reach .*timed out") as caught:
            operation()
        assert isinstance(caught.value.__cause__, OSError)


def test_a_failure_that_fsspec_hides_is_no_missing_file(monkeypatch):
    def unreachable(*_, **__):
        raise OSError(errno.ETIMEDOUT, "timed out")

    memory = fsspec.filesystem("memory", skip_instance_cache=True)
    root = sf.RemotePath(f"s3://bucket/{uuid.uuid4().hex}", memory)
    write_whole(root / "a", b"1")
    monkeypatch.setattr(memory, "info", unreachable)
    for name in ("isfile", "isdir", "exists"):  # As fsspec's base class answers after any exception.
        monkeypatch.setattr(memory, name, lambda path: False)
    with pytest.raises(OSError, match="timed out"):
        (root / "a").read_bytes()
    with pytest.raises(sf.SparkfeatError, match="Cannot reach"):
        root.iterdir()


@pytest.mark.parametrize(("name", "failing"), [("a", "write"), ("a", "close"), ("a", "move"), ("new", "write")])
def test_a_failed_write_leaves_what_was_there(imitated, name, failing):
    root, store = imitated
    store.failing = {failing}
    with pytest.raises(sf.SparkfeatError, match="Cannot write .*timed out"):
        write_whole(root / name, b"new content")
    assert ((root / "a").read_bytes(), names(root)) == (b"old", ["a"])


def test_hdfs_keeps_the_target_of_a_rename_that_fails(tmp_path):
    root, store = imitate("hdfs", tmp_path)
    for name in "ab":
        write_whole(root / name, name.encode())
    store.failing = {"move a"}
    with pytest.raises(OSError, match="timed out"):
        (root / "a")._move(root / "b")
    assert ((root / "b").read_bytes(), names(root)) == (b"b", ["a", "b"])


@pytest.mark.parametrize(
    ("url", "has_own_filesystem"),
    [
        ("abfss://box@account.dfs.core.windows.net/a/b", False),
        ("wasbs://box@account.blob.core.windows.net/a/b", False),
        ("abfss://account.blob.core.windows.net/box/a/b", False),
        ("abfs://account@127.0.0.1:10000/box/a/b", False),
        ("abfs://account@box/a/b", False),
        ("abfs://box@account/a/b", True),
        ("az://box/a/b", False),
        ("gs://anonymous@box/a/b", False),
    ],
)
def test_each_form_of_url_names_its_container(url, has_own_filesystem):
    scheme, _, host, key = url.split("/", 3)
    assert filesystem_path(scheme.rstrip(":"), host, PurePosixPath("/", key), has_own_filesystem) == "box/a/b"
