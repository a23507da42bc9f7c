"""A table of Parquet files that anyone wrote: its row groups, its types and its raw rows."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sparkfeat.columns.fields import Path, schema_fields, take_field
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.failures import READ_ERRORS, naming, require_all_rows, unreadable
from sparkfeat.io.listing import folders_between, match_files
from sparkfeat.io.parquet.calendars import rebased
from sparkfeat.io.parquet.footers import (
    FEW_ROWS,
    File,
    Group,
    has_values,
    inspect_file,
    open_group,
    read_group,
    renamed,
)
from sparkfeat.io.parquet.merging import converted, merged_type, respelled_names
from sparkfeat.io.parquet.structs import name_to_read
from sparkfeat.io.partitions import inferred_type, lost_as_numbers, partition_values, typed_partition
from sparkfeat.io.paths import Location
from sparkfeat.io.remote import RemotePath
from sparkfeat.io.retrying import resumed, retried

_REQUESTS = 16

T = TypeVar("T")


class ParquetTable:
    """The files at `root` as one table, in which names that differ by case alone are one column.

    Args:
        root: A file, a folder or a glob pattern.
        columns: The columns that may be read, or None for all.
        paths: The files, if they are listed already.
        names: The spellings to give the columns, if `columns` is None.
    """

    snapshot: Snapshot | None = None  # Only a Delta table has versions.

    def __init__(
        self,
        root: Location,
        columns: Collection[str] | None,
        paths: Sequence[Location] = (),
        names: Collection[str] = (),
    ) -> None:
        wanted = None if columns is None else {name.lower() for name in columns}
        inspected = inspect_all(root, functools.partial(_inspect, root, wanted), paths or match_files(root))
        with_rows = [(file, groups) for file, groups in inspected if groups]
        self.files_without_rows = [file for file, groups in inspected if not groups]
        inspected = _with_table_names(with_rows or inspected[:1], columns or names)
        self.root = root
        self.files = [file for file, _ in inspected]
        self.groups = [group for _, groups in inspected for group in groups]
        # The first file with each layout of columns stands for the others.
        by_layout: dict[tuple[object, ...], File] = {}
        for file in self.files:
            layout = (id(file.schema), frozenset(file.int96), tuple(file.partitions))
            by_layout.setdefault(layout, file)
        self.distinct_files = sorted(by_layout.values(), key=lambda file: file.path)
        self.columns = list(dict.fromkeys(name for file in self.distinct_files for name in file.columns))

    @property
    def digest(self) -> str:
        """A hash of the files' relative paths and stamps."""
        depth = len(self.root.parts)
        stamps = [("/".join(file.path.parts[depth:]) or ".", file.stamp) for file in self.files]
        return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()

    def require(self, columns: Sequence[str]) -> None:
        """Refuses a column that any file lacks."""
        for file in self.distinct_files:
            missing = set(self.columns).intersection(columns).difference(file.columns)
            if missing:
                name = min(missing)
                raise SparkfeatError(
                    f"Column {name!r} is not in {file.path}, but is in other files. To take it as null there, read "
                    "the table with read_input or Spark's mergeSchema, and give the DataFrame in place of the path."
                )
            require_columns(columns, [*file.columns, *schema_fields(file.schema)], str(file.path))

    def stored_types(self, column: str) -> list[pa.DataType]:
        files = (file for file in self.distinct_files if column not in file.partitions)
        return [file.type(column) for file in files if column in file.schema.names]

    def merged_type(self, column: str) -> pa.DataType:
        try:
            return merged_type(column, self.stored_types(column))
        except SparkfeatError:  # pandas stores a column of nothing but nulls as doubles, beside text in other files.
            files = [file for file in self.files if column in file.schema.names]
            with_values = [file for file in files if has_values(file, column)] or files[:1]
            return merged_type(column, [file.type(column) for file in with_values])

    @property
    def partitioned_files(self) -> list[Location]:
        """The files whose folders' names hold values."""
        return [file.path for file in self.files if file.partitions]

    def partition_texts(self, column: str) -> set[str | None]:
        return {file.partitions[column] for file in self.files if column in file.partitions}

    def spark_types(self, columns: Sequence[str], text_partitions: Collection[str]) -> dict[str, str]:
        """The types that Spark gives the columns, but text for `text_partitions` and where Spark would lose values."""
        types = {}
        for column in columns:
            if column in self.files[0].partitions:
                texts = self.partition_texts(column)
                is_text = column in text_partitions or lost_as_numbers(texts)
                types[column] = "string" if is_text else inferred_type(texts)
            else:
                types[column] = type_name(self.merged_type(column))
        return types

    def scan(self, number: int, types: Mapping[str, str], chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        """Like `read`, with errors that name the file. Small groups get no dictionaries, so they can be joined."""
        group = self.groups[number]
        dictionaries = group.rows > FEW_ROWS
        rows_read = 0
        with naming(group.file.path, types):
            for batch in self.read(number, types, chunk_bytes, row_bytes=1, dictionaries=dictionaries, readers=1):
                rows_read += batch.num_rows
                yield batch
        require_all_rows(group.file.path, types, rows_read, group.rows)

    def read(
        self,
        number: int,
        types: Mapping[str, str],
        chunk_bytes: int,
        row_bytes: int,
        dictionaries: bool = True,
        readers: int = 3,
    ) -> Iterator[pa.RecordBatch]:
        """Reads the columns that `types` names from row group `number`. The types matter only for partitions.

        A batch takes about `chunk_bytes`, counting a row as its stored size or `row_bytes`, whichever is more. If the
        group is larger than that, the room is shared among the `readers` that the caller keeps open.
        """
        group = self.groups[number]
        file = group.file
        stored_row_bytes = sum(group.sizes.values()) // group.rows
        rows = max(1, chunk_bytes // max(row_bytes, stored_row_bytes))
        text = []
        if dictionaries:
            text = [field.name for field in file.schema if family(type_name(field.type)) == "text"]
        if rows >= group.rows:  # Reading it all now frees the reader before the caller encodes.
            batches = retried(lambda: list(self._batches(group, types, rows, text)), file.path)
            return _emptying(batches)
        # A reader would index every dictionary, and put a copy of it into every batch, so only small ones are kept.
        small = [name for name in text if name not in file.varied]
        rows_per_reader = math.ceil(rows / readers)
        return resumed(lambda: self._batches(group, types, rows_per_reader, small), file.path)

    def _batches(self, group: Group, types: Mapping[str, str], rows: int, text: list[str]) -> Iterator[pa.RecordBatch]:
        """Reads a row group. The `text` columns stay dictionary-encoded, as do long texts that many rows share."""
        file = group.file
        stored = {file.stored_names.get(name, name): name for name in types if name not in file.partitions}
        dictionaries = []
        for stored_name, name in stored.items():
            if (name in text or name in file.repeated) and stored_name not in file.fields:
                dictionaries.append(file.repeated.get(name, stored_name))
        with open_group(group, dictionaries) as reader:
            paths = {name: path for name, path in file.fields.items() if name in stored}
            asked = [name_to_read(reader.schema_arrow, paths[name]) if name in paths else name for name in stored]
            batches = read_group(reader, group, list(dict.fromkeys(asked)), rows)
            if paths:
                batches = map(functools.partial(_with_fields, list(stored), paths), batches)
            yield from map(functools.partial(self._completed, file, stored, types), batches)

    def _completed(
        self, file: File, names: Mapping[str, str], types: Mapping[str, str], batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        """Gives a batch the table's names, the partition columns, and the values that Spark would read."""
        is_like_all = all(other.schema is file.schema for other in self.distinct_files)
        if is_like_all and not (file.stored_names or file.partitions or file.int96 or file.legacy):
            return batch
        table_names = [names.get(name, name) for name in batch.schema.names]
        columns = dict(zip(table_names, batch.columns, strict=True))
        for name, values in columns.items():
            if name in file.int96:
                values = values.cast(file.type(name))
            if file.legacy:
                values = rebased(values, name, file.legacy, name in file.int96)
            if element(type_name(values.type)) == "float32" and self._has_doubles(name):
                values = converted(values, self.merged_type(name))
            columns[name] = values
        for name, type_ in types.items():
            if name in file.partitions:
                value = typed_partition(name, file.partitions[name], type_)
                columns[name] = pa.array([value]).take(np.zeros(batch.num_rows, np.int32))
        return pa.record_batch(list(columns.values()), names=list(columns))

    def _has_doubles(self, column: str) -> bool:
        return any(element(type_name(type_)) == "float64" for type_ in self.stored_types(column))


def inspect_all(root: Location, inspect: Callable[[Any], T], files: Iterable[Any]) -> list[T]:
    """Reads the footers of a table's files. Those in a store are read several at a time. On a disk that is slower."""
    if not isinstance(root, RemotePath):
        return list(map(inspect, files))
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(inspect, files))


def _inspect(root: Location, wanted: set[str] | None, path: Location) -> tuple[File, list[Group]]:
    try:
        partitions = partition_values(folders_between(root, path))
        return retried(lambda: inspect_file(path, partitions, wanted), path)
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


def _with_table_names(files: list[tuple[File, list[Group]]], names: Collection[str]) -> list[tuple[File, list[Group]]]:
    """A column takes its spelling from `names`, or else from the first file that has it."""
    table_names = {name.lower(): name for name in names}
    respelled: dict[tuple[object, ...], dict[str, str]] = {}
    result = []
    for file, groups in files:
        layout = (id(file.schema), *file.partitions)
        if layout not in respelled:
            stored = respelled_names(file.schema.names, table_names) | respelled_names([*file.partitions], table_names)
            respelled[layout] = {old: new for old, new in stored.items() if old not in names}
        result.append(renamed(file, groups, respelled[layout]) if respelled[layout] else (file, groups))
    return result


def _with_fields(names: list[str], paths: Mapping[str, Path], batch: pa.RecordBatch) -> pa.RecordBatch:
    """The named columns, of which those in `paths` come out of their structs."""
    columns = []
    for name in names:
        root, *inside = paths.get(name, (name,))
        columns.append(take_field(batch.column(root), inside))
    return pa.record_batch(columns, names=names)


def _emptying(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches and drops each from the list, so that it is freed once the caller is done with it."""
    while batches:
        yield batches.pop(0)
