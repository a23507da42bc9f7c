"""Gives Petastorm the files and the values that every other route reads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import take_field
from sparkfeat.errors import SparkfeatError
from sparkfeat.sources.parquet_footers import leaves_of_fields, legacy_kinds, rebased, wanted_fields
from sparkfeat.storage.digests import file_mark, json_digest
from sparkfeat.storage.listing import are_plain_integers, folders_between, match_files, refuse_table_format_above
from sparkfeat.storage.paths import Location
from sparkfeat.storage.remote import RemotePath


def table_files(path_or_paths: str | list[str], filesystem: Any) -> dict[str, tuple[str, ...]]:
    """Maps each file of a table, as the filesystem spells it, to the folders between the table's root and it."""
    paths = [path_or_paths] if isinstance(path_or_paths, str) else path_or_paths
    roots = {path.rstrip("/"): _located(path, filesystem) for path in paths}
    if len(roots) > 1:  # They may come from a glob, which finds the removed files of a Delta table too.
        root_by_parent = {root.parent: root for root in roots.values()}
        for parent, root in root_by_parent.items():
            refuse_table_format_above(root, parent)
    files = {}
    for path, root in roots.items():
        for file in match_files(root):
            relative_parts = file.parts[len(root.parts) :]
            files["/".join([path, *relative_parts])] = folders_between(root, file)
    return files


def with_table_files(original: Callable[[Any], Any], dataset: Any) -> Any:
    """Wraps a reader's schema inference, to drop the files that pyarrow's own legacy dataset wrongly takes for rows."""
    if hasattr(dataset, "_pieces"):
        filesystem = getattr(dataset.fs, "fs", dataset.fs)
        if _can_list(filesystem):
            files = table_files(dataset.paths, filesystem)
            dataset._pieces = [piece for piece in dataset._pieces if piece.path in files]
    return original(dataset)


def with_struct_fields(
    original: Callable[..., pa.Table], worker: Any, piece: Any, file: Any, columns: set[str], *args: Any
) -> pa.Table:
    """Wraps a worker's read of a row group, to add the struct fields that our transform needs. Petastorm drops structs.

    Other transforms get what they always got.
    """
    spellings = {name.lower(): name for name in _our_columns(worker) if "." in name}
    fields = wanted_fields(file.schema_arrow, spellings) if spellings else {}
    if not fields:
        return original(worker, piece, file, columns, *args)
    paths = {spellings[name.lower()]: path for name, (path, _) in fields.items()}
    roots = {path[0] for path in paths.values()}
    table = original(worker, piece, file, columns | roots, *args)
    leaves = leaves_of_fields(file.schema_arrow, paths)
    int96 = {name for leaf, name in leaves if file.schema.column(leaf).physical_type == "INT96"}
    legacy = legacy_kinds(file.metadata.metadata)
    for name, (root, *inside) in paths.items():
        values = take_field(table[root].combine_chunks(), inside)
        table = table.append_column(name, rebased(values, name, legacy, name in int96) if legacy else values)
    return table.drop(list(roots - columns))


def in_gregorian_calendar(
    original: Callable[..., pa.Table], worker: Any, piece: Any, file: Any, *args: Any
) -> pa.Table:
    """Wraps a worker's read of a row group, to convert dates and times that Spark wrote in its legacy calendar."""
    table = original(worker, piece, file, *args)
    legacy = legacy_kinds(file.metadata.metadata)
    if not legacy:
        return table
    int96 = {leaf.path.partition(".")[0] for leaf in file.schema if leaf.physical_type == "INT96"}
    try:
        columns = [rebased(table[name].combine_chunks(), name, legacy, name in int96) for name in table.column_names]
    except SparkfeatError as error:
        raise SparkfeatError(f"{piece.path}: {error}") from None
    return pa.table(columns, schema=table.schema)


def with_partitions_as_written(original: Callable[..., pa.Table], worker: Any, piece: Any, *args: Any) -> pa.Table:
    """Wraps a worker's read of a row group. pyarrow's own legacy dataset reads the folder `c=007` as the integer 7."""
    table = original(worker, piece, *args)
    if not _our_columns(worker):
        return table
    for level, (name, index) in zip(worker._dataset.partitions or (), piece.partition_keys, strict=True):
        if name not in table.column_names:
            continue
        worker._transform_spec.func.check_partition(name, level.keys)
        if pa.types.is_integer(level.dictionary.type) and not are_plain_integers(level.keys):
            texts = pa.DictionaryArray.from_arrays(np.full(table.num_rows, index, np.int32), level.keys)
            table = table.set_column(table.column_names.index(name), name, texts)
    return table


def with_cache_by_content(original: Callable[..., None], worker: Any, *args: Any, **options: Any) -> None:
    """Wraps the start of a worker, so that a disk cache gives our transform's rows only while they still hold."""
    original(worker, *args, **options)
    if _our_columns(worker) and type(worker._local_cache).__name__ != "NullCache":
        worker._local_cache = _ContentCache(worker, worker._local_cache)


class _ContentCache:
    """Petastorm knows an entry by its path and its number among the row groups. This adds all else that decides it."""

    def __init__(self, worker: Any, cache: Any) -> None:
        self._worker = worker
        self._cache = cache

    def get(self, key: str, fill: Callable[[], pa.Table]) -> pa.Table:
        worker = self._worker
        piece = worker._split_pieces[int(key.rpartition(":")[2])]
        filesystem = getattr(worker._dataset.fs, "fs", worker._dataset.fs)
        if not _can_list(filesystem):  # Nothing could tell of a change to the file.
            return fill()
        file = file_mark(_located(piece.path, filesystem))
        marks = [worker._transform_spec.func.digest, file, piece.row_group, worker._shuffle_rows]
        return self._cache.get(f"{key}:{json_digest(marks)}", fill)


def _our_columns(worker: Any) -> list[str]:
    """The columns that the worker's transform reads, or none if that is not from `make_transform_spec`."""
    return getattr(getattr(worker._transform_spec, "func", None), "sparkfeat_columns", [])


def _can_list(filesystem: Any) -> bool:
    """Returns whether sparkfeat can list this filesystem. It can list all but pyarrow's former HDFS client."""
    return type(filesystem).__name__ == "LocalFileSystem" or hasattr(filesystem, "find")


def _located(path: str, filesystem: Any) -> Location:
    if type(filesystem).__name__ == "LocalFileSystem":
        return Path(path).absolute()
    return RemotePath(f"fsspec://{path}", filesystem)
