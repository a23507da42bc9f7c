"""Decides which files a table has, for every route, and what the names of their folders say.

`list_table` leaves out what Spark does, and also files that hold no rows of the table: uncommitted ones, backups (see
`strays`), and sparkfeat's own output. It refuses a folder whose files are not the table, such as one of Delta or of an
unfinished write. The functions from `partition_values` on read Hive partitions: columns whose values are in folder
names, such as `month=01/`.
"""

import fnmatch
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sparkfeat.columns.keys import PARSERS
from sparkfeat.columns.types import family, stem
from sparkfeat.errors import NoTableError, SparkfeatError
from sparkfeat.storage.files import read_if_there, read_start, size_of
from sparkfeat.storage.paths import Location
from sparkfeat.storage.remote import RemotePath
from sparkfeat.storage.strays import require_all_shards, without_backups

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
TFRECORD_SCHEMA = "_tfrecord-schema.json"  # For a folder.
SCHEMA_BESIDE = re.compile(r"_(.+)\.schema\.json")  # For the one file that it names.
VOCABULARY_FILE = re.compile(r"vocabulary-[0-9a-f]{32}\.(parquet|bin)")

_DATASET_PART = re.compile(r"part-\d+-([0-9a-f]{16})\.parquet")
_UNFINISHED_ENDINGS = ("._COPYING_", "_$folder$")
_TABLE_FORMATS = {"_delta_log": "Delta", ".hoodie": "Hudi", "_spark_metadata": "Structured Streaming"}

_STARTED, _COMMITTED = "_started_", "_committed_"
_NAME_WITH_WRITE_ID = re.compile(r"[^_].*-tid-([a-z0-9]+)-.*")

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_INFERRED = {
    r"[+-]?\d+": "int",
    r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?": "float64",
    r"\d{4}-\d\d-\d\d": "date",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d)?": "timestamp",
}


class TableFormatError(NoTableError):
    """The folder is a table of a format that only Spark can read."""

    def __init__(self, message: str, folder: Location | None = None, name: str = "") -> None:
        super().__init__(message)
        self.folder = folder
        self.name = name


@dataclass(frozen=True)
class Listing:
    """The files of a table, in order."""

    files: list[Location]
    is_all_there_is: bool  # Whether Spark, given the same path, would read these files and no others.


def list_table(root: Location, with_empty: bool = False) -> Listing:
    """The files that hold the rows of a file, a folder or a glob pattern, in order. Every route reads these.

    An empty file holds no rows, so it is left out unless there is no other. So are backups of the other files.
    """
    if root.is_file():
        return Listing([root], True)
    candidates, left_out = _in_folder(root) if root.exists() else _matching(root)
    if not candidates:
        problem = "There are no data files in" if root.exists() or left_out else "There is nothing at"
        raise SparkfeatError(f"{problem} {root}. Check the path.")
    with_rows = set(filter(_may_have_rows, candidates))
    empty = candidates - with_rows
    files = without_backups(with_rows, root)
    left_out |= files != with_rows
    require_all_shards(files | empty, lambda shard: belongs(shard, root))
    if with_empty or not files:
        files |= empty
    is_nested = any("=" not in name for file in files for name in folders_between(root, file))
    return Listing(sorted(files), root.exists() and not (left_out or is_nested))


def match_files(root: Location) -> list[Location]:
    """The files of the table at `root`. See `list_table`."""
    return list_table(root).files


def is_hidden(name: str) -> bool:
    """Whether Spark passes over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith(_UNFINISHED_ENDINGS)


def refuse_table_format_above(path: Location, up_to: Location | None = None) -> None:
    """Refuses a path inside a table of a format such as Delta.

    It looks above partition folders and `data` folders, and at every folder up to `up_to`.
    """
    child = path
    while "=" in child.name or child.name == "data" or (up_to is not None and up_to in child.parents):
        child = child.parent
        _refuse_table_format(child, _log_folders(child))


def log_files(table: Location) -> list[Location]:
    """The files in which a table format, such as Delta, records its commits."""
    files: list[Location] = []
    for name in _log_folders(table):
        for _, _, inside in _walk(table / name):
            files += inside
    return sorted(files)


def would_read(root: Location, path: Location) -> bool:
    """Whether a file at `path` would be taken for part of the table at `root`, which may be a pattern."""
    base = _before_pattern(root)
    if base.resolve() not in path.resolve().parents:
        return False
    below = path.resolve().parts[len(base.resolve().parts) :]
    return not any(map(is_hidden, below)) and _matches_prefix(root.parts[len(base.parts) :], below)


def expand(pattern: Location) -> list[Location]:
    """The files and folders that match a glob pattern."""
    if isinstance(pattern, Path):
        return list(map(Path, glob.glob(str(pattern), recursive=True)))
    if not glob.has_magic("/".join(pattern.parts)):
        return [pattern] if pattern.exists() else []
    folders = [folder for folder in expand(pattern.parent) if isinstance(folder, RemotePath) and folder.is_dir()]
    if pattern.name == "**":
        descendants = [path for folder in folders for path in folder.iterdir(recursive=True)]
        return [*folders, *descendants]
    children = [child for folder in folders for child in folder.iterdir()]
    return [child for child in children if fnmatch.fnmatchcase(child.name, pattern.name)]


def folders_between(root: Location, file: Location) -> tuple[str, ...]:
    """The names of the folders from the table's own down to a file. A single file or a pattern has none."""
    depth = len(root.parts)
    return tuple(file.parts[depth:-1]) if file.parts[:depth] == root.parts else ()


def belongs(path: Location, root: Location) -> bool:
    """Whether `match_files(root)` would list `path` if it existed, given that it lists another file beside it."""
    if root.is_dir():
        return True
    return not root.exists() and (path.match(root.name) or path.parent.match(root.name))


def is_unfinished(root: Location) -> bool:
    """Whether the folder holds the pending folder of a running or killed sparkfeat write."""
    return root.is_dir() and any(child.name.startswith("_pending-") for child in root.iterdir())


def unfinished(root: Location) -> SparkfeatError:
    return SparkfeatError(f"The write to {root} is running or was killed. Wait for it, or write it again.")


def _in_folder(root: Location, is_top: bool = True) -> tuple[set[Location], bool]:
    """Returns the table's files at any depth, and whether any was left out that Spark might read."""
    refuse_table_format_above(root)
    table_files: set[Location] = set()
    left_out = False
    for folder, folders, files in _walk(root):
        visible = [file for file in files if not is_hidden(file.name)]
        excluded = _excluded_names(folder, folders, files, is_top and folder == root)
        table_files.update(file for file in visible if file.name not in excluded)
        left_out |= any(file.name in excluded for file in visible)
        ours = {name for name in folders if _holds_a_model(folder / name)}
        left_out |= bool(ours)
        folders[:] = [name for name in folders if not is_hidden(name) and name not in ours]
    return table_files, left_out


def _matching(pattern: Location) -> tuple[set[Location], bool]:
    """Like `_in_folder`, for a pattern. Whether a match is part of the table depends on the files beside it."""
    base = _before_pattern(pattern)
    by_folder: dict[Location, list[Location]] = {}
    for match in expand(pattern):
        wildcard_names = set(match.parts) - set(pattern.parts)
        if not any(map(is_hidden, wildcard_names)):
            by_folder.setdefault(match.parent, []).append(match)
    table_files: set[Location] = set()
    for folder, matches in by_folder.items():
        refuse_table_format_above(folder, base)
        children: list[Location] = list(folder.iterdir())
        folders = {child.name for child in children if child.is_dir()}
        files = [child for child in children if child.name not in folders]
        excluded = _excluded_names(folder, folders, files, folder == base)
        for match in matches:
            inside = _in_folder(match, is_top=False)[0] if match.name in folders else {match}
            if match.name not in excluded:
                table_files |= inside
    return table_files, bool(by_folder)


def _excluded_names(folder: Location, folders: Collection[str], files: list[Location], is_top: bool) -> set[str]:
    """The names of a folder's files that hold no rows of the table. It refuses a folder that is no plain table."""
    _refuse_table_format(folder, folders)
    pending = _walk(folder / "_temporary") if "_temporary" in folders else ()
    if any(file.name.startswith("part-") for _, _, inside in pending for file in inside):
        raise NoTableError(
            f"{folder} holds _temporary, so a Spark write to it is running or was killed, and rows may be "
            "missing. Wait for it, write the data again, or delete _temporary."
        )
    return _uncommitted(files) | {file.name for file in files if _is_our_output(file, folders, is_top)}


def _uncommitted(files: Sequence[Location]) -> set[str]:
    """Among all the files of one folder, the names of those that were replaced or never committed.

    A write on Databricks names its files `...-tid-ID-...`, and puts `_started_ID` and then `_committed_ID` beside them.
    The second lists the files that the write added, and those that it replaced, which stay for days.
    """
    writes: dict[str, str] = {}  # The id of the write that made each file.
    for file in files:
        if match := _NAME_WITH_WRITE_ID.fullmatch(file.name):
            writes[file.name] = match[1]
    started = {file.name.removeprefix(_STARTED) for file in files if file.name.startswith(_STARTED)}
    markers = [file for file in files if file.name.startswith(_COMMITTED)]
    added: dict[str, set[str]] = {}
    left_out: set[str] = set()
    for marker in markers:
        if changes := _read_marker(marker, must_parse=bool(writes)):
            added_names, removed_names = changes
            added[marker.name.removeprefix(_COMMITTED)] = added_names
            left_out |= removed_names
    for name, write in writes.items():
        # With neither marker, the write is so old that its markers were cleared.
        is_committed = name in added[write] if write in added else write not in started
        if not is_committed:
            left_out.add(name)
    return left_out


def _read_marker(marker: Location, must_parse: bool) -> tuple[set[str], set[str]] | None:
    """Returns the names of the added and the removed files, or None for the empty marker of a cancelled write."""
    content = read_if_there(marker)
    if not content:
        return None
    try:
        changes = json.loads(content)
        return set(changes["added"]), set(changes["removed"])
    except (ValueError, KeyError, TypeError):
        if not must_parse:
            return None
        raise NoTableError(
            f"{marker} is damaged, so it is unknown which files beside it hold the table's rows. "
            "Restore it, or write the data again."
        ) from None


def _is_our_output(file: Location, folders: Collection[str], is_top: bool) -> bool:
    """Whether a file belongs to features or a dataset that were saved inside the table that they came from."""
    if part := _DATASET_PART.fullmatch(file.name):
        return not is_top and f"_features-{part[1]}" in folders
    if file.name == "features.json":
        return b'"sparkfeat.features"' in read_start(file, 64)
    return bool(SCHEMA_BESIDE.fullmatch(file.name) or VOCABULARY_FILE.fullmatch(file.name))


def _holds_a_model(folder: Location) -> bool:
    """Whether it is the `model` folder that `save_run` writes."""
    document = folder / "model.json"
    return folder.name == "model" and document.is_file() and b'"sparkfeat.model"' in read_start(document, 64)


def _may_have_rows(file: Location) -> bool:
    try:
        return size_of(file) > 0
    except OSError:  # Such as a broken link. Its reader names it.
        return True


def _before_pattern(root: Location) -> Location:
    """The folder in which a pattern starts, or `root` itself."""
    while not root.exists() and glob.has_magic("/".join(root.parts)):
        root = root.parent
    return root


def _matches_prefix(patterns: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the parts of a pattern match the parts of a path, or those of a folder above it."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _matches_prefix(patterns[1:], names) or _matches_prefix(patterns, names[1:])
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _matches_prefix(patterns[1:], names[1:])


def _walk(root: Location) -> Iterator[tuple[Location, list[str], list[Location]]]:
    """Like `os.walk`, but with files as paths. A store is listed with one recursive request."""
    if isinstance(root, Path):
        for parent, folders, names in os.walk(root, followlinks=True, onerror=_cannot_list):
            yield Path(parent), folders, [Path(parent, name) for name in names]
        return
    children_of: dict[RemotePath, set[RemotePath]] = {}
    for path in root.iterdir(recursive=True):
        while path != root:
            children_of.setdefault(path.parent, set()).add(path)
            path = path.parent
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        children = children_of.get(folder, set())
        folders = [child.name for child in children if child in children_of or child.is_dir()]
        yield folder, folders, [child for child in children if child not in children_of and child.is_file()]
        waiting += [folder / name for name in folders]


def _log_folders(table: Location) -> list[str]:
    """The names of the subfolders in which a table format may keep its log."""
    return [name for name in [*_TABLE_FORMATS, "metadata"] if (table / name).is_dir()]


def _refuse_table_format(folder: Location, folders: Collection[str]) -> None:
    names = [name for marker, name in _TABLE_FORMATS.items() if marker in folders]
    if "metadata" in folders and any(file.name.endswith(".metadata.json") for file in (folder / "metadata").iterdir()):
        names.append("Iceberg")
    if names:
        article = "an" if names[0] == "Iceberg" else "a"
        direct = "Give its own folder to fit_delta, sf.fit, Loader or write_dataset. Or read"
        raise TableFormatError(
            f"{folder} is {article} {names[0]} table, whose files can hold rows that are not in it. "
            f"{direct if names[0] == 'Delta' else 'Read'} it with Spark, and give the DataFrame in place of the path.",
            folder,
            names[0],
        )


def _cannot_list(error: OSError) -> None:
    raise SparkfeatError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")


def partition_values(folders: Iterable[str]) -> dict[str, str | None]:
    """The column names and values in folder names such as `month=01`."""
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == NULL_PARTITION else unquote(text) for name, text in pairs}


def are_plain_integers(texts: Iterable[str | None]) -> bool:
    """Whether integers would lose nothing of these texts. `01` is not plain."""
    return all(text is None or _PLAIN_INTEGER.fullmatch(text) for text in texts)


def inferred_type(texts: Collection[str | None]) -> str:
    """The type that Spark gives a partition column with these folder names."""
    present = [text for text in texts if text is not None]
    if not present:
        return "null"
    for pattern, name in _INFERRED.items():
        if all(re.fullmatch(pattern, text, re.ASCII) for text in present):
            return _integer_type([int(text) for text in present]) if name == "int" else name
    return "string"


def _integer_type(values: Collection[int]) -> str:
    """The narrowest of Spark's types for a partition that holds all the values."""
    for bits in (32, 64):
        limit = 2 ** (bits - 1)
        if all(-limit <= value < limit for value in values):
            return f"int{bits}"
    return "decimal(38,0)"


def are_java_numbers(texts: Iterable[str | None]) -> bool:
    """Whether Spark reads these as doubles only because Java lets a number end in a letter, as `7d` does."""
    present = [text for text in texts if text is not None]
    bare = [_without_java_suffix(text) for text in present]
    return bare != present and family(inferred_type(bare)) == "number"


def lost_as_numbers(texts: Collection[str | None]) -> list[str]:
    """Some folder names that Spark would merge or cut by taking them for numbers: `7d`, or `007` beside `7`."""
    present = sorted(text for text in set(texts) if text is not None)
    if are_java_numbers(present):
        return [text for text in present if text[-1].isalpha()]
    by_value = defaultdict(list)
    for text in present if family(inferred_type(present)) == "number" else ():
        by_value[Decimal(text)].append(text)
    return next((spellings for spellings in by_value.values() if len(spellings) > 1), [])


def altered_by_spark(folders: Iterable[Mapping[str, str | None]]) -> set[str]:
    """The partition columns that Spark's guess at a type would change, as it makes 7 of `007`."""
    pairs = {pair for values in folders for pair in values.items()}
    return {name for name, text in pairs if not are_plain_integers([text]) and inferred_type([text]) != "date"}


def typed_partition(column: str, text: str | None, fitted_type: str) -> Any:
    """Parses a folder's value as the fitted type, so `01` is 1 only if it was 1 in the fit. Otherwise it stays text."""
    if stem(fitted_type) == "timestamp":
        raise SparkfeatError(
            f"Column {column!r} is a timestamp partition, whose folder names give no time zone. "
            "Partition by a date instead, and keep the timestamp in the files."
        )
    if text is None:
        return None
    if fitted_type == "float64" and are_java_numbers([text]):
        raise SparkfeatError(
            f"Partition column {column!r} is read as a number, but holds {text!r}. spark.read.parquet takes that for "
            f"{float(_without_java_suffix(text))} and drops the letter, which no other reader does. "
            "Fit it as a Categorical through read_input or fit_parquet, or rename the folders."
        )
    parse = PARSERS.get(stem(fitted_type), str)
    try:
        value = parse(text)
        pa.scalar(value)  # It raises if Arrow cannot hold the value.
    except (ValueError, KeyError, ArithmeticError):
        return text
    return value


def _without_java_suffix(text: str) -> str:
    return re.sub(r"(?<=[0-9.])[dDfF]$", "", text)
