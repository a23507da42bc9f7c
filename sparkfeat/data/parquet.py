"""A table of Parquet files that anyone wrote: its row groups, its types and its raw rows."""

import contextlib
import functools
import hashlib
import inspect
import json
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.data.partitions import inferred_type, partition_values, typed_partition
from sparkfeat.data.source import READ_ERRORS, naming, require_all_rows, unreadable
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.files import open_arrow
from sparkfeat.listing import folders_between, list_files
from sparkfeat.paths import Location
from sparkfeat.remote import RemotePath
from sparkfeat.types import element, family, type_name

_SMALL_DICTIONARY_BYTES = 64 << 10
_FEW_ROWS = 16_384
_REQUESTS = 16
_INSTANT = pa.timestamp("us", "UTC")
_SIGNED = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "decimal(20,0)"}
_OPTIONS: dict[str, Any] = {"coerce_int96_timestamp_unit": "us", "buffer_size": 1 << 16, "pre_buffer": False}
if "page_checksum_verification" in inspect.signature(pq.ParquetFile).parameters:
    _OPTIONS["page_checksum_verification"] = True


@dataclass(frozen=True)
class File:
    path: Location
    stamp: tuple[int, int]  # Its size, and the CRC-32 of its footer.
    schema: pa.Schema
    partitions: dict[str, str | None]
    instants: set[str]  # The INT96 columns. They are instants, but pyarrow gives them no zone.
    varied: set[str]  # The columns that have no small dictionary in some row group.

    @property
    def columns(self) -> list[str]:
        return [*(name for name in self.schema.names if name not in self.partitions), *self.partitions]

    def type(self, column: str) -> pa.DataType:
        return _INSTANT if column in self.instants else self.schema.field(column).type


@dataclass(frozen=True)
class Group:
    file: File
    index: int
    rows: int
    sizes: dict[str, int]  # The decoded bytes of each column that may be read.


class ParquetTable:
    """`columns` are those that may be read, or None for all. `paths` are the files, by default all below `root`."""

    def __init__(self, root: Location, columns: Collection[str] | None, paths: Sequence[Location] = ()) -> None:
        inspect_file = functools.partial(_inspect, root, None if columns is None else set(columns))
        with ThreadPoolExecutor(_REQUESTS if isinstance(root, RemotePath) else 1) as pool:
            found = list(pool.map(inspect_file, paths or list_files(root)))
        self.root = root
        self.files = [file for file, groups in found if groups] or [found[0][0]]
        self.groups = [group for _, groups in found for group in groups]
        self.columns = {name for file in self.files for name in file.columns}

    @property
    def digest(self) -> str:
        stamps = [("/".join(file.path.parts[len(self.root.parts) :]) or ".", file.stamp) for file in self.files]
        return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()

    def require(self, columns: Sequence[str]) -> None:
        for file in self.files:
            for name in sorted(self.columns.intersection(columns).difference(file.columns)):
                raise SparkfeatError(
                    f"Column {name!r} is not in {file.path}, but is in other files. To take it as null there, "
                    "read the table with Spark's mergeSchema, and give the DataFrame in place of the path."
                )
            require_columns(columns, file.columns, str(file.path))

    def spark_types(self, columns: Sequence[str], text_partitions: Collection[str]) -> dict[str, str]:
        """The types that Spark gives the columns, but that the named partition columns are text."""
        types = {}
        distinct = {(id(file.schema), *sorted(file.instants), None, *file.partitions): file for file in self.files}
        for column in columns:
            if column in self.files[0].partitions:
                texts = {file.partitions.get(column) for file in self.files}
                types[column] = "string" if column in text_partitions else inferred_type(texts)
                continue
            name = _one_type(column, [file.type(column) for file in distinct.values() if column not in file.partitions])
            types[column] = name.replace(element(name), _SIGNED.get(element(name), element(name)))
        return types

    def scan(self, number: int, types: Mapping[str, str], chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        """As `read`, with errors that name the file. Small groups have no dictionaries, so that they can be joined."""
        group, passed = self.groups[number], 0
        with naming(group.file.path, types):
            for batch in self.read(number, types, chunk_bytes, 1, group.rows > _FEW_ROWS, readers=1):
                passed += batch.num_rows
                yield batch
        require_all_rows(group.file.path, types, passed, group.rows)

    def read(
        self,
        number: int,
        types: Mapping[str, str],
        chunk_bytes: int,
        row_bytes: int,
        dictionaries: bool = True,
        readers: int = 3,
    ) -> Iterator[pa.RecordBatch]:
        """The columns that `types` names. Their types matter only for partitions.

        A batch takes about `chunk_bytes`, as it is stored or at `row_bytes` a row. For a group that is larger,
        that room is shared among the `readers` that the caller keeps open.
        """
        group = self.groups[number]
        rows = max(1, chunk_bytes // max(row_bytes, sum(group.sizes.values()) // group.rows))
        text = [field.name for field in group.file.schema if dictionaries and family(type_name(field.type)) == "text"]
        if rows >= group.rows:
            return _emptying(list(_batches(group, types, rows, text)))  # The reader is gone before the encoding.
        # A reader would index every dictionary, and put a copy of it into every batch, so only small ones are kept.
        return _batches(group, types, -(-rows // readers), [name for name in text if name not in group.file.varied])


def _batches(group: Group, types: Mapping[str, str], rows: int, dictionaries: list[str]) -> Iterator[pa.RecordBatch]:
    file = group.file
    stored = [name for name in types if name not in file.partitions]
    options = {"read_dictionary": [name for name in stored if name in dictionaries], **_OPTIONS}
    if isinstance(file.path, RemotePath):  # A few large requests, and not one for each page.
        options |= {"pre_buffer": True, "buffer_size": 0}
    with open_arrow(file.path) as source:
        if _stamp(source) != file.stamp:
            raise SparkfeatError("The file has changed since it was listed. Restore it, or start again.")
        reader = pq.ParquetFile(source, metadata=_footer(file.path, file.stamp), **options)
        yield from map(
            functools.partial(_completed, file, types), reader.iter_batches(rows, [group.index], stored, False)
        )


def _completed(file: File, types: Mapping[str, str], batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns |= {name: columns[name].cast(_INSTANT) for name in file.instants & columns.keys()}
    for name in [name for name in types if name in file.partitions]:
        value = typed_partition(name, file.partitions[name], types[name])
        columns[name] = pa.array([value]).take(np.zeros(batch.num_rows, np.int32))
    return pa.record_batch(list(columns.values()), names=list(columns))


def _emptying(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


def _one_type(column: str, types: list[pa.DataType]) -> str:
    by_name = {type_name(type_): type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in types}
    if len(by_name) > 1:
        by_name.pop("null", None)
    if len(by_name) == 1:
        return next(iter(by_name))
    if {family(name) for name in by_name} == {"number"}:
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema({column: type_}) for type_ in by_name.values()]
            return type_name(pa.unify_schemas(schemas, promote_options="permissive").field(0).type)
    raise SparkfeatError(f"Column {column!r} has the types {listed(sorted(by_name))} in different files. Give it one.")


def _inspect(root: Location, wanted: set[str] | None, path: Location) -> tuple[File, list[Group]]:
    try:
        with open_arrow(path) as source:
            reader = pq.ParquetFile(source, **_OPTIONS)
            stamp, metadata = _stamp(source), reader.metadata
            schema = _shared(reader.schema_arrow.remove_metadata())
    except READ_ERRORS as error:
        raise unreadable(path, error) from None
    leaves = [
        (n, names[0]) for n, names in enumerate(reader.reader.column_paths) if wanted is None or names[0] in wanted
    ]
    described = pq.ParquetSchema(metadata)  # `metadata.schema` is a cycle, which would keep every footer in memory.
    physical = {name: described.column(leaf).physical_type for leaf, name in leaves}
    instants = {f.name for f in schema if physical.get(f.name) == "INT96" and pa.types.is_timestamp(f.type)}
    file, groups = File(path, stamp, schema, partition_values(folders_between(root, path)), instants, set()), []
    for index in range(metadata.num_row_groups):
        stored = metadata.row_group(index)
        sizes: dict[str, int] = {}
        for leaf, name in leaves:
            chunk = stored.column(leaf)
            sizes[name] = sizes.get(name, 0) + max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            start = chunk.dictionary_page_offset
            if not start or chunk.data_page_offset - start > _SMALL_DICTIONARY_BYTES:
                file.varied.add(name)
        if stored.num_rows:
            groups.append(Group(file, index, stored.num_rows, sizes))
    return file, groups


def _stamp(source: pa.NativeFile) -> tuple[int, int]:
    size = source.size()
    length = min(int.from_bytes(source.read_at(4, max(size - 8, 0)), "little") + 8, size)
    return size, zlib.crc32(source.read_at(length, size - length))


@functools.lru_cache(maxsize=32)
def _footer(path: Location, stamp: tuple[int, int]) -> pq.FileMetaData:
    """Parsing a footer again for each of its row groups would take time by their square."""
    with open_arrow(path) as source:
        return pq.read_metadata(source)


@functools.lru_cache(maxsize=8)
def _shared(schema: pa.Schema) -> pa.Schema:
    """One object for the equal schemas of thousands of files."""
    return schema
