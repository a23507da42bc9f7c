"""Asks the deltalake package what one version of a table consists of: its schema, its files and their deleted rows.

`read_contents` is the way in. Where deltalake would give wrong rows with no error, the table is refused here: it has
an unknown reader feature, commits that are not yet in the log, or timestamp partitions with no zone.
"""

import contextlib
import datetime
import functools
import hashlib
import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.errors import SparkfeatError, listed, require_extra
from sparkfeat.storage.delta_versions import LOG, Choice, Snapshot
from sparkfeat.storage.files import changed_at, open_arrow, read_whole
from sparkfeat.storage.paths import Location, locate
from sparkfeat.storage.remote import RemotePath
from sparkfeat.storage.stores import s3_endpoint

USE_SPARK = "Read it with Spark, and give the DataFrame in place of the path."

_READER_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_READER_FEATURES |= {"variantType", "variantType-preview"}  # Such a column is a struct of bytes, which no kind takes.
_STAGING_FOLDERS = ("_commits", "_staged_commits")  # In the log. A coordinator copies commits from there into it.
_COMMIT = re.compile(r"(?P<version>\d{20})(\.[\w-]+)?\.json")
_ZONELESS_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+")

_was_forked = False


class UnreadableTableError(SparkfeatError):
    """The log cannot be read here, though Spark may read it."""


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a version."""

    path: Location
    partitions: dict[str, pa.Scalar]  # By the names in the table's schema.
    deletions: bytes  # Compressed, with a bit for each row. Empty if there are none.

    @property
    def deletions_checksum(self) -> int:
        return zlib.crc32(zlib.decompress(self.deletions)) if self.deletions else 0

    def deleted(self, rows: int) -> np.ndarray:
        """Which of the file's first `rows` rows are deleted."""
        bits = np.frombuffer(zlib.decompress(self.deletions), np.uint8)
        return np.unpackbits(bits, count=rows).view(bool)


@dataclass(frozen=True)
class Contents:
    """One version of a table, as its log describes it."""

    snapshot: Snapshot
    schema: pa.Schema
    mapping: str  # How a column is found in the files: by its own name ("none"), by a physical "name", or by "id".
    files: list[DataFile]  # The oldest first.

    @property
    def digest(self) -> str:
        """Tells two copies of a table apart that have since had different commits. Their snapshots may be equal."""
        files = sorted((file.path.name, file.deletions_checksum) for file in self.files)
        return hashlib.sha256(repr([self.schema.names, files]).encode()).hexdigest()


def can_read_logs() -> bool:
    return importlib.util.find_spec("deltalake") is not None


def read_contents(choice: Choice) -> Contents:
    """deltalake cannot run in a fork of a process that has used it, as a notebook's ranks are. A new Python can."""
    if not _was_forked:
        return _read_contents(choice)
    command = [sys.executable, "-c", f"import {__name__} as log; log._answer_parent()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, input=pickle.dumps(choice), stdout=subprocess.PIPE, env=environment, check=True)
    result = pickle.loads(done.stdout)
    if isinstance(result, SparkfeatError):
        raise result
    return result


def _answer_parent() -> None:
    try:
        answer = pickle.dumps(_read_contents(pickle.load(sys.stdin.buffer)))
    except SparkfeatError as error:
        answer = pickle.dumps(error)
    sys.stdout.buffer.write(answer)


def _note_fork() -> None:
    global _was_forked
    _was_forked = "deltalake" in sys.modules


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_note_fork)


def _read_contents(choice: Choice) -> Contents:
    with _explaining(choice):
        table = _open(choice)
        schema = pa.schema(table.schema().to_arrow())
        snapshot = Snapshot(table.metadata().id, table.version())
        return Contents(snapshot, schema, _mapping_of(table), _files(table, choice.folder))


def _mapping_of(table: Any) -> str:
    """The setting counts only if the protocol has the feature."""
    protocol = table.protocol()
    if protocol.min_reader_version != 2 and "columnMapping" not in (protocol.reader_features or ()):
        return "none"
    return table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()


def _open(choice: Choice) -> Any:
    """Returns deltalake's table at the chosen version."""
    require_extra("delta", "deltalake")
    from deltalake import DeltaTable

    folder = choice.folder
    if escape := re.search("%[0-9a-fA-F]{2}", str(folder.resolve())):  # It would read the log of `a b` for `a%20b`.
        raise _unreadable(folder, f"deltalake takes the {escape[0]} in its path for an escape. Rename that folder")
    if isinstance(folder, RemotePath):
        open_version = functools.partial(DeltaTable, _escaped_url(folder), storage_options=_storage_options(folder))
    else:
        open_version = functools.partial(DeltaTable, folder.resolve().as_uri())
    version = choice.version
    if choice.time is not None:
        version = _version_at(open_version(), folder, choice.time)
    elif version and not (folder / LOG / _commit_name(version)).is_file():
        latest = open_version().version()
        if version > latest:
            _refuse_staged_commits(folder, latest)
            raise SparkfeatError(f"{folder} has no version {version}. Its latest is {latest}.")
    table = open_version(version=version)
    unknown = sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES)
    if unknown:
        raise _unreadable(folder, f"it has the table feature {listed(unknown)}")
    # The next commit may be among the staged ones, and may have been made before the chosen time.
    if choice.version is None and not (choice.time and (folder / LOG / _commit_name(table.version() + 1)).is_file()):
        _refuse_staged_commits(folder, table.version())
    return table


def _refuse_staged_commits(folder: Location, latest: int) -> None:
    """Only the table's commit coordinator knows which of the commits after `latest` count."""
    for staging in (folder / LOG / name for name in _STAGING_FOLDERS):
        commits = (_COMMIT.fullmatch(file.name) for file in staging.iterdir()) if staging.is_dir() else ()
        staged = max((int(commit["version"]) for commit in commits if commit), default=0)
        if staged > latest:
            raise _unreadable(
                folder,
                f"its commit coordinator has not yet backfilled version {staged} from {staging.name} into the log, so "
                f"rows would be left out. Wait for that, or choose version={latest}",
            )


def _escaped_url(folder: RemotePath) -> str:
    """deltalake parses its URL, so a bare `#` or `?` would end the key."""
    return f"{folder._scheme}://{folder._host}{quote(str(folder._key))}"


def _storage_options(folder: RemotePath) -> dict[str, str]:
    """Sends deltalake where pyarrow goes. pyarrow asks S3 for a bucket's region, but deltalake does not."""
    if folder._has_own_filesystem:
        raise _unreadable(folder, "deltalake takes a store's keys from the environment, and not from a filesystem")
    options = {}
    if region := getattr(folder._filesystem, "region", None):
        options["aws_region"] = region
    if endpoint := s3_endpoint(folder._scheme):
        options |= {"aws_endpoint_url": endpoint, "allow_http": str(endpoint.startswith("http:")).lower()}
    return options


def _version_at(table: Any, folder: Location, time: datetime.datetime) -> int:
    """The last version that was committed at or before the time."""
    if time > datetime.datetime.now(datetime.UTC):
        raise SparkfeatError(f"{time} is in the future, so {folder} has no version for it yet. Give an earlier time.")
    milliseconds = round(time.timestamp() * 1000)
    times = _commit_times(table, folder)
    earlier = [version for version, committed in times.items() if committed <= milliseconds]
    if not earlier:
        earliest = datetime.datetime.fromtimestamp(min(times.values()) / 1000, datetime.UTC)
        raise SparkfeatError(f"{folder} has no version at {time}: its log begins at {earliest}. Give a later time.")
    return max(earlier)


def _commit_times(table: Any, folder: Location) -> dict[int, int]:
    """The time of each version in milliseconds: its in-commit timestamp, or else the time of its file.

    As in Spark, a file counts as later than the one before it.
    """
    inside = {}
    if table.metadata().configuration.get("delta.enableInCommitTimestamps", "").lower() == "true":
        inside = {commit["version"]: commit.get("inCommitTimestamp") for commit in table.history()}
    files = {file.name: file for file in (folder / LOG).iterdir()}
    times: dict[int, int] = {}
    for version in range(table.version() + 1):
        if file := files.get(_commit_name(version)):
            times[version] = inside.get(version) or max(changed_at(file) // 1_000_000, times.get(version - 1, -1) + 1)
    return times


def _commit_name(version: int) -> str:
    return f"{version:020}.json"


def _files(table: Any, folder: Location) -> list[DataFile]:
    actions = pa.table(table.get_add_actions(flatten=False))
    if not actions.num_rows:
        return []
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    partitions = {}
    for name in table.metadata().partition_columns:
        partitions[name] = actions["partition"].combine_chunks().field(name)
    vectors = _deletion_vectors(table, actions, folder)
    deletions = _deletions(table) if any(vectors) else {}

    root = folder.resolve()  # As deltalake was given it.
    files = []
    for row, (name, vector) in enumerate(zip(actions["path"].to_pylist(), vectors, strict=True)):
        # A shallow clone has URLs or absolute paths.
        path = _located(name) if urlsplit(name).scheme else root / unquote(name)
        deleted, count = deletions.get(path, (b"", 0))
        if vector and count != vector["cardinality"]:
            raise _unreadable(folder, f"the deletion vector of {name} has {count} of its {vector['cardinality']} rows")
        files.append(DataFile(path, {column: values[row] for column, values in partitions.items()}, deleted))
    return files


def _deletion_vectors(table: Any, actions: pa.Table, folder: Location) -> list[dict[str, Any] | None]:
    """Each file's entry for its deletion vector. Before 1.7, deltalake leaves these out of the actions."""
    import deltalake

    release = tuple(map(int, re.findall(r"\d+", deltalake.__version__)[:2]))
    if release >= (1, 7) and "deletion_vector" in actions.column_names:
        return list(actions["deletion_vector"].to_pylist())
    may_have_some = "deletionVectors" in (table.protocol().reader_features or ())
    if may_have_some and (not hasattr(table, "deletion_vectors") or _deletions(table)):
        raise _unreadable(
            folder,
            f"it has deletion vectors, and with deltalake {deltalake.__version__} the deleted rows would come back. "
            "Install deltalake>=1.7",
        )
    return [None] * actions.num_rows


def _located(url: str) -> Location:
    return locate(url if url.startswith("file:") else unquote(url))


def _deletions(table: Any) -> dict[Location, tuple[bytes, int]]:
    """`DataFile.deletions` and the number of deleted rows, by file."""
    found = {}
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for url, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            deleted = ~kept.values.to_numpy(zero_copy_only=False)
            found[_located(url)] = zlib.compress(np.packbits(deleted).tobytes(), 1), int(deleted.sum())
    return found


def refuse_zoneless_partitions(folder: Location, contents: Contents, columns: Mapping[str, str]) -> None:
    """Refuses timestamp partitions that the log gives with no zone, as Spark once wrote them in its session's zone.

    deltalake reads those as UTC, and does not tell which they are. That is right only for what it wrote itself.

    Args:
        columns: The name of each such column, by its name in the log.
    """
    names = {file.path.name for file in contents.files}
    for path, values in _partitions_from_other_writers(folder / LOG, contents.snapshot.version):
        for stored, text in values.items():
            if stored in columns and _ZONELESS_TIME.fullmatch(text or "") and unquote(path).split("/")[-1] in names:
                cause = f"its timestamp partition {columns[stored]!r} holds {text!r}, in a zone that the log leaves out"
                raise _unreadable(folder, cause)


def _partitions_from_other_writers(log: Location, version: int) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Yields the path and the partition values, as text, of each file that another writer than deltalake added."""
    files: list[Location] = list(log.iterdir())
    has_other_writer = False
    for file in files:
        commit = _COMMIT.fullmatch(file.name)
        if not commit or int(commit["version"]) > version:
            continue
        actions = [json.loads(line) for line in read_whole(file).splitlines() if line.strip()]
        if not any("delta-rs" in str(action.get("commitInfo")) for action in actions):
            has_other_writer = True
            adds = (action["add"] for action in actions if action.get("add"))
            yield from ((add["path"], add["partitionValues"]) for add in adds)
    if has_other_writer and log / _commit_name(0) not in files:  # Only checkpoints are left of the first commits.
        sidecars: list[Location] = list((log / "_sidecars").iterdir()) if (log / "_sidecars").is_dir() else []
        for checkpoint in (file for file in [*files, *sidecars] if file.suffix == ".parquet"):
            with open_arrow(checkpoint) as content:
                rows = pq.ParquetFile(content).read(["add.path", "add.partitionValues"]).to_pylist()
            adds = (row["add"] for row in rows if row.get("add"))
            yield from ((add["path"], dict(add["partitionValues"])) for add in adds)


@contextlib.contextmanager
def _explaining(choice: Choice) -> Iterator[None]:
    """deltalake's errors have no common class, and its panics are not even an `Exception`."""
    try:
        yield
    except (SparkfeatError, ModuleNotFoundError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        without_trace = re.split(r"\n\s*0: ", str(error))[0]
        cause = " ".join(without_trace.split()).rstrip(".")[:400]
        at = "" if choice.version is None else f"at version {choice.version}, "
        raise _unreadable(choice.folder, f"{at}{cause}") from None


def _unreadable(folder: Location, cause: str) -> UnreadableTableError:
    return UnreadableTableError(f"{folder} is a Delta table that cannot be read directly: {cause}. {USE_SPARK}")
