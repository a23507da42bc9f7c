"""Finds the Parquet files of a table, and refuses folders whose files are not the table."""

import os
from pathlib import Path

from sparkfeat.data.partitions import is_hidden
from sparkfeat.errors import SparkfeatError

_TABLE_FORMATS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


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
        raise SparkfeatError(f"There are no Parquet files in {root}. Check the path.")
    return sorted(files)


def _refuse_table_format(folder: Path) -> None:
    for marker, name in _TABLE_FORMATS.items():
        if any(folder.glob(marker)):
            raise SparkfeatError(
                f"{folder} is a {name} table, whose files also hold deleted and replaced rows. "
                "Read it with Spark, and give the DataFrame to write_dataset."
            )


def _cannot_list(error: OSError) -> None:
    raise SparkfeatError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")
