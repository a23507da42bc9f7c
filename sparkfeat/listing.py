"""Finds the files of a table, tells their format, and refuses folders whose files are not the table."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sparkfeat.errors import SparkfeatError
from sparkfeat.files import size_of
from sparkfeat.paths import Location
from sparkfeat.remote import RemotePath

TFRECORD_SCHEMA = "_tfrecord-schema.json"  # For a folder.
SCHEMA_BESIDE = re.compile(r"_(.+)\.schema\.json")  # For the one file that it names.

_TABLE_FORMATS = {"_delta_log": "Delta", ".hoodie": "Hudi", "_spark_metadata": "Structured Streaming"}


class TableFormatError(SparkfeatError):
    """The folder is a table of a format that only Spark can read."""

    def __init__(self, message: str, folder: Location | None = None, name: str = "") -> None:
        super().__init__(message)
        self.folder, self.name = folder, name


def is_hidden(name: str) -> bool:
    """Whether Spark passes over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def list_files(root: Location) -> list[Location]:
    if not root.exists():
        raise SparkfeatError(f"There is nothing at {root}. Check the path.")
    if not root.is_dir():
        return [root]
    # A partition's folder is no more a table than the whole is.
    child = root
    while "=" in child.name or child.name == "data":
        child = child.parent
        _refuse_table_format(child, [name for name in [*_TABLE_FORMATS, "metadata"] if (child / name).is_dir()])
    found = []
    for folder, folders, files in _walk(root):
        _refuse_table_format(folder, folders)
        pending = _walk(folder / "_temporary") if "_temporary" in folders else ()
        if any(file.name.startswith("part-") for _, _, inside in pending for file in inside):
            raise SparkfeatError(
                f"{folder} holds _temporary, so a Spark write to it is running or was killed, and rows may be "
                "missing. Wait for it, write the data again, or delete _temporary."
            )
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [file for file in files if not (is_hidden(file.name) or SCHEMA_BESIDE.fullmatch(file.name))]
    if not found:
        raise SparkfeatError(f"There are no data files in {root}. Check the path.")
    return sorted(found)


def match_files(root: Location) -> list[Location]:
    """As `list_files`, but the path may be a glob pattern too."""
    matches = [] if root.exists() else expand(root)
    shown = (match for match in matches if not any(map(is_hidden, set(match.parts) - set(root.parts))))
    return sorted({file for match in shown for file in list_files(match)}) or list_files(root)


def expand(pattern: Location) -> list[Location]:
    if isinstance(pattern, Path):
        return list(map(Path, glob.glob(str(pattern), recursive=True)))
    if not glob.has_magic("/".join(pattern.parts)):
        return [pattern] if pattern.exists() else []
    folders = [folder for folder in expand(pattern.parent) if isinstance(folder, RemotePath) and folder.is_dir()]
    if pattern.name == "**":
        return [*folders, *(one for folder in folders for one in folder.iterdir(recursive=True))]
    return [one for folder in folders for one in folder.iterdir() if fnmatch.fnmatchcase(one.name, pattern.name)]


def folders_between(root: Location, file: Location) -> tuple[str, ...]:
    """The names of the folders from the table's own down to a file. A single file or a pattern has none."""
    return tuple(file.parts[len(root.parts) : -1]) if file.parts[: len(root.parts)] == root.parts else ()


def belongs(path: Location, root: Location) -> bool:
    """Whether `match_files` would give a file at this path, in a folder from which it gave another."""
    return root.is_dir() or (not root.exists() and (path.match(root.name) or path.parent.match(root.name)))


def is_unfinished(root: Location) -> bool:
    """Whether the folder holds what a write of ours leaves until it is done."""
    return root.is_dir() and any(one.name.startswith("_pending-") for one in root.iterdir())


def unfinished(root: Location) -> SparkfeatError:
    return SparkfeatError(f"The write to {root} is running or was killed. Wait for it, or write it again.")


def is_tfrecord(root: Location) -> bool:
    """Whether the table is TFRecord, and not Parquet. A record begins with a length whose last four bytes are 0."""
    if (root / TFRECORD_SCHEMA).is_file():
        return True
    if is_unfinished(root):
        raise unfinished(root)
    files = match_files(root)
    path = next((file for file in files if file.is_file() and size_of(file)), files[0])
    if ".parquet" in path.suffixes or (isinstance(path, Path) and not os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(8)
    return not head.startswith(b"PAR") and (head[4:] == bytes(4) or bool(compression_of(head)) or "tfrec" in path.name)


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes suggest."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else None


def _walk(root: Location) -> Iterator[tuple[Location, list[str], list[Location]]]:
    """As `os.walk`. A store is listed in one go."""
    if isinstance(root, Path):
        for name, folders, names in os.walk(root, followlinks=True, onerror=_cannot_list):
            yield Path(name), folders, [Path(name, one) for one in names]
        return
    inside: dict[RemotePath, set[RemotePath]] = {}
    for path in root.iterdir(recursive=True):
        while path != root:
            inside.setdefault(path.parent, set()).add(path)
            path = path.parent
    waiting = [root]
    while waiting:
        children = inside.get(folder := waiting.pop(), set())
        folders = [one.name for one in children if one in inside or one.is_dir()]
        yield folder, folders, [one for one in children if one not in inside and one.is_file()]
        waiting += [folder / name for name in folders]


def _refuse_table_format(folder: Location, folders: list[str]) -> None:
    names = [name for marker, name in _TABLE_FORMATS.items() if marker in folders]
    if "metadata" in folders and any(one.name.endswith(".metadata.json") for one in (folder / "metadata").iterdir()):
        names.append("Iceberg")
    if names:
        raise TableFormatError(
            f"{folder} is {'an' if names[0] == 'Iceberg' else 'a'} {names[0]} table, whose files can hold rows that "
            "are not in it. Read it with Spark, and give the DataFrame in place of the path.",
            folder,
            names[0],
        )


def _cannot_list(error: OSError) -> None:
    raise SparkfeatError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")
