"""Parquet that anyone wrote, encoded as it is read."""

import functools
import hashlib
import inspect
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkfeat.data import kept
from sparkfeat.data.partitions import are_plain_integers, partition_values, typed_partition
from sparkfeat.data.plan import Extent
from sparkfeat.data.source import READ_ERRORS, RawSource, unreadable
from sparkfeat.errors import SparkfeatError, require_columns, warn
from sparkfeat.files import open_arrow
from sparkfeat.fitted import FittedFeatures
from sparkfeat.listing import folders_between, list_files
from sparkfeat.paths import Location
from sparkfeat.remote import RemotePath
from sparkfeat.types import family, type_name

_SMALL_DICTIONARY_BYTES = 64 << 10
_INSTANT = pa.timestamp("us", "UTC")
_OPTIONS: dict[str, Any] = {"coerce_int96_timestamp_unit": "us", "buffer_size": 1 << 16, "pre_buffer": False}
if "page_checksum_verification" in inspect.signature(pq.ParquetFile).parameters:
    _OPTIONS["page_checksum_verification"] = True


@dataclass(frozen=True)
class _File:
    path: Location
    stamp: tuple[int, int]  # Its size, and the CRC-32 of its footer.
    schema: pa.Schema
    partitions: dict[str, str | None]
    instants: set[str]  # The INT96 columns. They are instants, but pyarrow gives them no zone.
    varied: set[str]  # The columns that have no small dictionary in some row group.
    rows: list[int]  # Of each row group.
    sizes: list[dict[str, int]]  # For each row group, the decoded bytes of each column that may be read.

    @property
    def columns(self) -> list[str]:
        return [*(name for name in self.schema.names if name not in self.partitions), *self.partitions]


class RawParquet(RawSource):
    def __init__(self, root: Location, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        files = [_inspect(root, path, {*fitted.input_columns, *self.kept}) for path in list_files(root)]
        files = [file for file in files if any(file.rows)] or files[:1]
        present = {name for file in files for name in file.columns}
        self.fitted = fitted.for_columns(present)
        self._columns = list(dict.fromkeys([*self.fitted.input_columns, *self.kept]))
        for file in files:
            self._check(file, present)
        _warn_of_lost_empty_text(self.fitted, files)
        self.kept_types = {column: _kept_type(column, files, fitted.source_types) for column in self.kept}
        self._groups = [(file, index) for file in files for index, rows in enumerate(file.rows) if rows]
        self.extents = [Extent(file.rows[index], self._row_bytes(file, index)) for file, index in self._groups]
        stamps = [("/".join(file.path.parts[len(root.parts) :]) or ".", file.stamp) for file in files]
        self.digest = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()

    def file(self, group: int) -> Location:
        return self._groups[group][0].path

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        file, index = self._groups[group]
        row_bytes = max(self.extents[group].row_bytes, sum(file.sizes[index].values()) // file.rows[index])
        rows = max(1, chunk_bytes // row_bytes)
        text = [field.name for field in file.schema if family(type_name(field.type)) == "text"]
        if rows >= file.rows[index]:
            return _emptying(list(self._batches(file, index, rows, text)))  # The reader is gone before the encoding.
        # Several such readers stay open from window to window. Each would index every dictionary, and put a copy
        # of it into every batch, so only small ones are read as dictionaries.
        return self._batches(file, index, -(-rows // 3), [name for name in text if name not in file.varied])

    def _batches(self, file: _File, index: int, rows: int, dictionaries: list[str]) -> Iterator[pa.RecordBatch]:
        stored = [name for name in self._columns if name not in file.partitions]
        options = {"read_dictionary": [name for name in stored if name in dictionaries], **_OPTIONS}
        if isinstance(file.path, RemotePath):  # A few large requests, and not one for each page.
            options |= {"pre_buffer": True, "buffer_size": 0}
        with open_arrow(file.path) as source:
            if _stamp(source) != file.stamp:
                raise SparkfeatError("The file has changed since it was listed. Restore it, or start again.")
            reader = pq.ParquetFile(source, metadata=_footer(file.path, file.stamp), **options)
            yield from map(functools.partial(self._completed, file), reader.iter_batches(rows, [index], stored, False))

    def _completed(self, file: _File, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns |= {name: columns[name].cast(_INSTANT) for name in file.instants & columns.keys()}
        for name in file.partitions.keys() & self._columns:
            columns[name] = self._partition(name, file.partitions[name], batch.num_rows)
        return pa.record_batch(list(columns.values()), names=list(columns))

    def _check(self, file: _File, present: set[str]) -> None:
        for name in sorted(present.intersection(self._columns).difference(file.columns)):
            raise SparkfeatError(
                f"Column {name!r} is not in {file.path}, but is in other files. To take it as null there, "
                "read the table with Spark's mergeSchema, and give the DataFrame to write_dataset."
            )
        require_columns(self._columns, file.columns, str(file.path))
        types = {field.name: type_name(field.type) for field in file.schema}
        types |= {name: self.fitted.source_types.get(name, "string") for name in file.partitions}
        try:
            self.fitted.check(types)
        except SparkfeatError as error:
            raise SparkfeatError(f"{file.path}: {error}") from None

    def _partition(self, name: str, text: str | None, rows: int) -> pa.Array:
        type_ = self.fitted.source_types.get(name) or type_name(self.kept_types[name])
        return pa.array([typed_partition(name, text, type_)]).take(np.zeros(rows, np.int32))

    def _row_bytes(self, file: _File, index: int) -> int:
        loose = sum(file.sizes[index].get(column, 0) for column in self.kept) // file.rows[index]
        # `sizes` counts eight bytes for each value of a list, which is four once it is encoded.
        steps = sum(file.sizes[index].get(column, 0) for column in self.fitted.sequence_columns) // file.rows[index]
        return self.fitted.layout.row_bytes + 2 * (loose + 8 * len(self.kept)) + steps


def _warn_of_lost_empty_text(fitted: FittedFeatures, files: list[_File]) -> None:
    nulls = {name for file in files for name, text in file.partitions.items() if text is None}
    for fit in fitted.fits:
        names = nulls.intersection(fit.feature.columns)
        if names and fit.statistics.vocabulary and pc.min(pc.binary_length(fit.vocabulary.keys)).as_py() == 0:
            warn(
                f"Partition column {min(names)!r} was fitted with the empty string, which Spark stores as null, so "
                "those rows now get the id of null. Fit on the stored table, or partition by another column."
            )


def _emptying(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


def _inspect(root: Location, path: Location, wanted: set[str]) -> _File:
    try:
        with open_arrow(path) as source:
            reader = pq.ParquetFile(source, **_OPTIONS)
            stamp, metadata = _stamp(source), reader.metadata
            schema = _shared(reader.schema_arrow.remove_metadata())
    except READ_ERRORS as error:
        raise unreadable(path, error) from None
    leaves = [(n, names[0]) for n, names in enumerate(reader.reader.column_paths) if names[0] in wanted]
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    sizes: list[dict[str, int]] = [{} for _ in groups]
    varied = set()
    for group, size in zip(groups, sizes, strict=True):
        for leaf, name in leaves:
            chunk = group.column(leaf)
            size[name] = size.get(name, 0) + max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            start = chunk.dictionary_page_offset
            if not start or chunk.data_page_offset - start > _SMALL_DICTIONARY_BYTES:
                varied.add(name)
    physical = {name: metadata.schema.column(leaf).physical_type for leaf, name in leaves}
    instants = {f.name for f in schema if physical.get(f.name) == "INT96" and pa.types.is_timestamp(f.type)}
    partitions = partition_values(folders_between(root, path))
    return _File(path, stamp, schema, partitions, instants, varied, [group.num_rows for group in groups], sizes)


def _kept_type(column: str, files: list[_File], fitted_types: dict[str, str]) -> pa.DataType:
    texts = [file.partitions[column] for file in files if column in file.partitions]
    stored = [file for file in files if column not in file.partitions]
    types = [_INSTANT if column in file.instants else file.schema.field(column).type for file in stored]
    if texts:
        type_ = fitted_types.get(column) or ("int64" if are_plain_integers(texts) else "string")
        types += [pa.scalar(typed_partition(column, text, type_)).type for text in set(texts)]
    return kept.kept_type(column, types)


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
