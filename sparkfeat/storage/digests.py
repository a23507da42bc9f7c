"""Digests of files and of tables in memory, by which checkpoints, caches and loader states recognise their rows.

They are stored, so the same content must give the same digest in every release.
"""

import functools
import hashlib
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import changed_at, read_chunks, reason, size_of
from sparkfeat.storage.paths import Location

_THREADS = 4
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50  # A kernel stamps files from a clock that moves in steps of up to 10 ms.
_CLOCK_SKEW = 60 * _SECOND  # A store that keeps whole seconds has a clock of its own, too.

_NULL = -1  # As an index.
_CHUNK_VALUES = 1 << 18
_CHUNK_BYTES = 16 << 20
_LAYOUTS = {"large_string": "string", "string_view": "string", "large_binary": "binary", "binary_view": "binary"}


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(file: Location) -> str:
    """The SHA-256 of a file's content. A process reads an untouched file only once."""
    try:
        stamp = change_stamp(file)
        return _read_digest(file) if stamp is None else _remembered_digest(file, stamp)
    except OSError as error:
        raise SparkfeatError(f"Cannot read {file}: {reason(error)}. Restore the file.") from None


def file_digests(files: Sequence[Location]) -> list[str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(file_digest, files))


def change_stamp(file: Location) -> tuple[int, int, int] | None:
    """A file's size and times, if any later write is sure to change them. Otherwise only its content can tell.

    A program can set a local file's time of change back, but not the time at which its status changed. Some stores keep
    no times. Others keep whole seconds, so a file that was just written can be written again under the same time.
    """
    modified = changed_at(file)
    status_changed = file.stat().st_ctime_ns if isinstance(file, Path) else 0
    latest = status_changed or modified
    margin = _CLOCK_TICK if latest % _SECOND else _CLOCK_SKEW
    unsettled = latest + margin - time.time_ns()
    if not latest or unsettled > _CLOCK_TICK:
        return None
    if unsettled > 0:  # A write within the same tick gets the same time, so the caller must read after that.
        time.sleep(unsettled / _SECOND)
    return size_of(file), modified, status_changed


def file_mark(file: Location) -> list[Any]:
    """JSON values that change whenever the file does. They are quick to get, but differ for a copy."""
    return [str(file.resolve()), change_stamp(file) or file_digest(file)]


@functools.lru_cache(maxsize=65_536)
def _remembered_digest(file: Location, stamp: tuple[int, int, int]) -> str:
    return _read_digest(file)


def _read_digest(file: Location) -> str:
    digest = hashlib.sha256()
    for chunk in read_chunks(file):
        digest.update(chunk)
    return digest.hexdigest()


def table_digest(table: pa.Table | pa.RecordBatch) -> str:
    """A SHA-256 of the names, types and values of the columns, whatever their layout in memory.

    Slices, chunks, dictionaries, run-end encoding, views and the width of offsets make no difference. Nor do the bytes
    behind a null.
    """
    columns = []
    for name, column in zip(table.schema.names, table.columns, strict=True):
        digest = _ColumnDigest()
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            for start in range(0, len(chunk), _CHUNK_VALUES):
                digest.add(chunk, np.arange(start, min(start + _CHUNK_VALUES, len(chunk))))
        columns.append([name, _logical_type(column.type), digest.result()])
    return json_digest(columns)


def stream_digest(batches: Iterable[pa.RecordBatch]) -> str:
    """Like `table_digest`, for rows that are not held. Where a batch ends makes no difference."""
    digests: defaultdict[str, _ColumnDigest] = defaultdict(_ColumnDigest)
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for start in range(0, len(column), _CHUNK_VALUES):
                indices = np.arange(start, min(start + _CHUNK_VALUES, len(column)))
                digests[json.dumps([name, _logical_type(column.type)])].add(column, indices)
    return json_digest({column: digest.result() for column, digest in digests.items()})


class _ColumnDigest:
    """Hashes a column's values as a few streams, each in the order of the rows, so it cannot tell where a chunk ends.

    One stream says which values are null, one has their lengths or a union's type codes, and one has their bytes. The
    items of lists and each field of a struct or union are a column of their own. So `[["a", "bc"], None]` is the
    validity `1 0` and the length `2`, and its items are the validity `1 1`, the lengths `1 2` and the bytes `abc`.

    Values are picked by their indices. A dictionary or a run only translates those, and so leaves no trace.
    """

    def __init__(self) -> None:
        self._validity = hashlib.sha256()
        self._shapes = hashlib.sha256()
        self._bytes = hashlib.sha256()
        self._children: defaultdict[int, _ColumnDigest] = defaultdict(_ColumnDigest)

    def result(self) -> list[Any]:
        streams = [stream.hexdigest() for stream in (self._validity, self._shapes, self._bytes)]
        return [*streams, [[number, child.result()] for number, child in sorted(self._children.items())]]

    def add(self, values: pa.Array, indices: np.ndarray) -> None:
        """Adds the values at these indices, and a null for each `_NULL`."""
        if isinstance(values, pa.ExtensionArray):
            self.add(values.storage, indices)
            return
        is_valid = indices != _NULL
        if pa.types.is_null(values.type):
            is_valid[:] = False
        elif _has_validity_bits(values):
            is_valid[is_valid] = _bits(values, 0, indices[is_valid])
        valid = indices[is_valid]

        if pa.types.is_dictionary(values.type) or pa.types.is_run_end_encoded(values.type):
            inner, inner_indices = _decoded(values, valid)
            translated = np.full(len(indices), _NULL)
            translated[is_valid] = inner_indices
            self.add(inner, translated)
            return
        self._validity.update(is_valid.data)
        if len(valid):
            self._add_valid(values, valid)

    def _add_valid(self, values: pa.Array, indices: np.ndarray) -> None:
        type_ = values.type
        if pa.types.is_struct(type_):
            for number in range(type_.num_fields):
                self._children[number].add(values.field(number), indices)
        elif pa.types.is_union(type_):
            self._add_union(values, indices)
        elif type_.num_fields:
            self._add_lists(values, indices)
        elif pa.types.is_boolean(type_):
            self._bytes.update(_bits(values, 1, indices).data)
        elif _logical_type(type_) in ("string", "binary"):
            self._add_texts(values, indices)
        else:
            self._bytes.update(_buffer_entries(values, 1, f"V{type_.bit_width // 8}", indices).tobytes())

    def _add_union(self, values: pa.UnionArray, indices: np.ndarray) -> None:
        codes = _buffer_entries(values, 1, "i1", indices)
        self._shapes.update(codes.data)
        if values.type.mode == "dense":
            indices = _buffer_entries(values, 2, "i4", indices).astype(np.int64)
        for number, code in enumerate(values.type.type_codes):
            if (is_member := codes == code).any():
                self._children[number].add(values.field(number), indices[is_member])

    def _add_lists(self, values: pa.Array, indices: np.ndarray) -> None:
        starts, lengths = _ranges(values, indices)
        self._shapes.update(lengths.data)
        for rows in _row_slices(lengths, _CHUNK_VALUES):
            ends = np.cumsum(lengths[rows])
            if ends[-1]:
                shifts = np.repeat(starts[rows] - (ends - lengths[rows]), lengths[rows])
                self._children[0].add(values.values, np.arange(ends[-1]) + shifts)

    def _add_texts(self, values: pa.Array, indices: np.ndarray) -> None:
        first = int(indices.min())
        texts = values[first : int(indices.max()) + 1].cast(pa.large_binary())
        indices = indices - first
        _, lengths = _ranges(texts, indices)
        self._shapes.update(lengths.data)
        for rows in _row_slices(lengths, _CHUNK_BYTES):
            if size := int(lengths[rows].sum()):
                self._bytes.update(texts.take(indices[rows]).buffers()[2][:size])


def _logical_type(type_: pa.DataType) -> Any:
    """A type without its layout, as JSON values."""
    if isinstance(type_, pa.BaseExtensionType):
        return [type_.extension_name, _logical_type(type_.storage_type)]
    if pa.types.is_dictionary(type_) or pa.types.is_run_end_encoded(type_):
        return _logical_type(type_.value_type)
    if pa.types.is_map(type_):
        return ["map", _logical_type(type_.key_type), _logical_type(type_.item_type)]
    if pa.types.is_struct(type_) or pa.types.is_union(type_):
        fields = [[field.name, _logical_type(field.type)] for field in type_]
        return ["struct", fields] if pa.types.is_struct(type_) else ["union", fields, type_.type_codes]
    if type_.num_fields:
        return ["list", _logical_type(type_.value_type)]
    return _LAYOUTS.get(str(type_), str(type_))


def _has_validity_bits(values: pa.Array) -> bool:
    """Unions and runs have none: their nulls are in their children."""
    return not (pa.types.is_union(values.type) or pa.types.is_run_end_encoded(values.type)) and values.null_count > 0


def _decoded(values: pa.Array, indices: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The array that holds the values of a dictionary or of runs, and the same indices within that."""
    if pa.types.is_dictionary(values.type):
        return values.dictionary, _buffer_entries(values.indices, 1, values.type.index_type.to_pandas_dtype(), indices)
    return values.values, np.searchsorted(values.run_ends.to_numpy(), indices + values.offset, side="right")


def _ranges(values: pa.Array, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each of these lists or texts starts among all the items, and its length."""
    if pa.types.is_fixed_size_list(values.type):
        size = values.type.list_size
        return (indices + values.offset) * size, np.full(len(indices), size, np.int64)
    layout = str(values.type).partition("<")[0]
    dtype = "i8" if layout.startswith("large_") else "i4"
    starts = _buffer_entries(values, 1, dtype, indices).astype(np.int64)
    if layout.endswith("_view"):
        return starts, _buffer_entries(values, 2, dtype, indices).astype(np.int64)
    return starts, _buffer_entries(values, 1, dtype, indices + 1) - starts


def _buffer_entries(values: pa.Array, buffer: int, dtype: Any, indices: np.ndarray) -> np.ndarray:
    """The entries at these indices of one of an array's buffers."""
    content = values.buffers()[buffer] or b""
    return np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize)[indices + values.offset]


def _bits(values: pa.Array, buffer: int, indices: np.ndarray) -> np.ndarray:
    positions = indices + values.offset
    content = np.frombuffer(values.buffers()[buffer], np.uint8)
    return (content[positions >> 3] >> (positions & 7) & 1).astype(bool)


def _row_slices(lengths: np.ndarray, size: int) -> Iterator[slice]:
    """Slices of rows whose lengths add up to about `size`. They bound the memory when rows share a long value."""
    cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // size)) + 1
    return itertools.starmap(slice, itertools.pairwise([0, *cuts, len(lengths)]))
