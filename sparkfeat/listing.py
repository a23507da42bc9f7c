"""Finds the files of a table, tells their format, and refuses folders whose files are not the table."""

import glob
import os
from pathlib import Path

from sparkfeat.errors import SparkfeatError

TFRECORD_SCHEMA = "_tfrecord-schema.json"

_TABLE_FORMATS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
    "_spark_metadata": "Structured Streaming",
}


def is_hidden(name: str) -> bool:
    """Whether Spark passes over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def list_files(root: Path) -> list[Path]:
    if not root.exists():
        raise SparkfeatError(f"There is nothing at {root}. Check the path.")
    if not root.is_dir():
        return [root]
    # A partition's folder is no more a table than the whole is.
    for parent in root.parents:
        if not any("=" in name or name == "data" for name in root.relative_to(parent).parts[:1]):
            break
        _refuse_table_format(parent)
    files = []
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_cannot_list):
        _refuse_table_format(Path(folder))
        if "_temporary" in folders and any(one.is_file() for one in Path(folder, "_temporary").rglob("part-*")):
            raise SparkfeatError(
                f"{folder} holds _temporary, so a Spark write to it is running or was killed, and rows may be "
                "missing. Wait for it, write the data again, or delete _temporary."
            )
        folders[:] = [name for name in folders if not is_hidden(name)]
        files += [Path(folder, name) for name in names if not is_hidden(name)]
    if not files:
        raise SparkfeatError(f"There are no data files in {root}. Check the path.")
    return sorted(files)


def match_files(root: Path) -> list[Path]:
    """As `list_files`, but the path may be a glob pattern too."""
    matches = [] if root.exists() else map(Path, glob.glob(str(root), recursive=True))
    shown = (match for match in matches if not any(map(is_hidden, set(match.parts) - set(root.parts))))
    return sorted({file for match in shown for file in list_files(match)}) or list_files(root)


def belongs(path: Path, root: Path) -> bool:
    """Whether `match_files` would give a file at this path, in a folder from which it gave another."""
    return root.is_dir() or (not root.exists() and (path.match(root.name) or path.parent.match(root.name)))


def is_unfinished(root: Path) -> bool:
    """Whether the folder holds what a write of ours leaves until it is done."""
    return root.is_dir() and any(root.glob("_pending-*"))


def unfinished(root: Path) -> SparkfeatError:
    return SparkfeatError(f"The write to {root} is running or was killed. Wait for it, or write it again.")


def is_tfrecord(root: Path) -> bool:
    """Whether the table is TFRecord, and not Parquet. A record begins with a length whose last four bytes are 0."""
    if (root / TFRECORD_SCHEMA).is_file():
        return True
    if is_unfinished(root):
        raise unfinished(root)
    files = match_files(root)
    path = next((file for file in files if file.is_file() and file.stat().st_size), files[0])
    if ".parquet" in path.suffixes or not os.access(path, os.R_OK):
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


def _refuse_table_format(folder: Path) -> None:
    for marker, name in _TABLE_FORMATS.items():
        if any(folder.glob(marker)):
            raise SparkfeatError(
                f"{folder} is a {name} table, whose files can hold rows that are not in it. "
                "Read it with Spark, and give the DataFrame to write_dataset."
            )


def _cannot_list(error: OSError) -> None:
    raise SparkfeatError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")
