"""Columns as stored bytes. Thousands of small values are written and read in one step, with no loop over their rows.

A stored value is a header, its rows, and a heap:

    header    the CRC-32 of all that follows, the number of rows as a uint32, and a uint64 for the caller
    a row     an int64 cell for each column, and then a byte for each cell that says what it holds
    heap      the bytes of the cells that have some, row after row. Such a cell holds their length

All are little-endian. A value names no types, so a column that was integers, decimals or all nulls can take a wider
type while the old values stay as they are. Seconds and milliseconds are stored as microseconds, for the same reason.
"""

import struct
import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, list_offsets
from sparkfeat.columns.types import family, type_name
from sparkfeat.storage.files import as_stream

_HEADER, _AFTER_CHECKSUM = struct.Struct("<IIQ"), struct.Struct("<IQ")
_NULL, _INTEGER, _DOUBLE, _BYTES = range(4)


class Records:
    """Some columns, from whose rows `value` makes stored values."""

    def __init__(self, columns: Sequence[pa.Array]) -> None:
        rows = np.zeros(len(columns[0]), _row_type(len(columns)))
        heaps = []
        for index, values in enumerate(columns):
            if values.null_count == len(values):
                continue
            if pa.types.is_floating(values.type):
                tag, cells = _DOUBLE, values.cast(pa.float64()).fill_null(0).to_numpy().view(np.int64)
            elif _is_integer(values.type):
                tag, cells = _INTEGER, values.cast(_integer_type(values.type)).cast(pa.int64()).fill_null(0).to_numpy()
            else:
                heaps.append(_as_bytes(values).fill_null(b""))
                tag, cells = _BYTES, np.diff(_offsets(heaps[-1]))
            rows["cells"][:, index] = cells
            rows["tags"][:, index] = tag * as_mask(values.is_valid())
        self._rows, self._width = rows.tobytes(), rows.itemsize
        self._heap, self._heap_offsets = b"", np.zeros(len(rows) + 1, np.int64)
        if heaps:
            row_after_row = np.arange(len(heaps) * len(rows)).reshape(len(heaps), -1).T.ravel()
            heap = pa.concat_arrays(heaps).take(row_after_row)
            self._heap, self._heap_offsets = heap.buffers()[2].to_pybytes(), _offsets(heap)[:: len(heaps)]

    def values(self, starts: np.ndarray, stops: np.ndarray, notes: np.ndarray | None = None) -> list[bytes]:
        """The stored value of each span of rows. `note_of` gives its note back."""
        notes = np.zeros(len(starts), int) if notes is None else notes
        bounds = [stops - starts, notes, starts * self._width, stops * self._width]
        bounds += [self._heap_offsets[starts], self._heap_offsets[stops]]
        bodies = (
            _AFTER_CHECKSUM.pack(count, note) + self._rows[start:stop] + self._heap[heap_start:heap_stop]
            for count, note, start, stop, heap_start, heap_stop in zip(
                *(bound.tolist() for bound in bounds), strict=True
            )
        )
        return [zlib.crc32(body).to_bytes(4, "little") + body for body in bodies]


def note_of(value: bytes | None) -> int:
    return _HEADER.unpack_from(value)[2] if value else 0


def read_records(values: Sequence[bytes | None], types: Sequence[pa.DataType]) -> tuple[np.ndarray, list[pa.Array]]:
    """The number of rows in each value, and the columns of all of them. None is a value with no rows."""
    row_type = _row_type(len(types))
    counts, row_parts, heap_parts = [], [], []
    for value in values:
        checksum, count, _ = (0, 0, 0) if value is None else _HEADER.unpack_from(value)
        counts.append(count)
        if value:
            end = _HEADER.size + count * row_type.itemsize
            view = memoryview(value)
            if zlib.crc32(view[4:]) != checksum:
                raise ValueError("a value does not match its checksum")
            row_parts.append(view[_HEADER.size : end])
            heap_parts.append(view[end:])
    rows = np.frombuffer(b"".join(row_parts), row_type, sum(counts))
    cells, tags = np.ascontiguousarray(rows["cells"].T), np.ascontiguousarray(rows["tags"].T)

    is_bytes = tags == _BYTES
    has_bytes = is_bytes.any(axis=1).tolist()
    in_heap = [index for index, type_ in enumerate(types) if has_bytes[index] or _is_in_heap(type_)]
    heap = pa.py_buffer(b"".join(heap_parts))
    offsets = list_offsets((cells * is_bytes)[in_heap].T.ravel()) if in_heap else np.zeros(1, np.int64)
    texts = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), heap])

    columns = []
    for index, type_ in enumerate(types):
        if pa.types.is_null(type_):
            columns.append(pa.nulls(len(rows)))
        elif index in in_heap:
            places = np.arange(in_heap.index(index), len(texts), len(in_heap))
            column = _from_bytes(texts.take(_array(places, is_bytes[index], pa.int64())), type_)
            if column.null_count:
                column = _with_cells(column, cells[index], tags[index] * ~is_bytes[index])
            columns.append(column)
        else:
            columns.append(_from_cells(cells[index], tags[index], type_))
    return np.array(counts, np.int64), columns


def _row_type(width: int) -> np.dtype:
    return np.dtype([("cells", "<i8", (width,)), ("tags", "u1", (width,))])


def _is_integer(type_: pa.DataType) -> bool:
    if pa.types.is_uint64(type_):
        return False
    return bool(pa.types.is_integer(type_) or pa.types.is_boolean(type_) or pa.types.is_temporal(type_))


def _is_in_heap(type_: pa.DataType) -> bool:
    return not (_is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_null(type_))


def _integer_type(type_: pa.DataType) -> pa.DataType:
    """What a column is cast to on its way to or from int64. A date of 32 bits has no such cast."""
    if pa.types.is_timestamp(type_) and type_.unit != "ns":
        return pa.timestamp("us", type_.tz)
    if pa.types.is_duration(type_) and type_.unit != "ns":
        return pa.duration("us")
    return pa.int32() if type_.bit_width == 32 and pa.types.is_temporal(type_) else pa.int64()


def _offsets(values: pa.LargeBinaryArray) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)


def _as_bytes(values: pa.Array) -> pa.LargeBinaryArray:
    """A decimal or a uint64 is its text. A list or a struct is an Arrow stream of one row."""
    if values.type.num_fields:
        rows = (pa.record_batch([values.take([index])], names=[""]) for index in range(len(values)))
        return pa.array(
            [as_stream(row).to_pybytes() if row[0][0].is_valid else None for row in rows], pa.large_binary()
        )
    return (values.cast(pa.string()) if _is_number(values.type) else values).cast(pa.large_binary())


def _from_bytes(values: pa.LargeBinaryArray, type_: pa.DataType) -> pa.Array:
    if type_.num_fields:
        streams = values.to_pylist()
        rows = [
            pa.ipc.open_stream(row).read_next_batch()[0].cast(type_, safe=False) if row else pa.nulls(1, type_)
            for row in streams
        ]
        return pa.concat_arrays(rows) if rows else pa.nulls(0, type_)
    return (values.cast(pa.string()) if _is_number(type_) else values).cast(type_)


def _is_number(type_: pa.DataType) -> bool:
    return family(type_name(type_)) == "number"


def _with_cells(column: pa.Array, cells: np.ndarray, tags: np.ndarray) -> pa.Array:
    """Fills in the numbers of a column whose type has changed between one in the cells and one in the heap."""
    if not tags.any():
        return column
    if pa.types.is_floating(column.type):
        return pc.coalesce(column, _from_cells(cells, tags, column.type))
    return pc.coalesce(column, _array(cells, tags, pa.int64()).cast(pa.string()).cast(column.type))


def _from_cells(cells: np.ndarray, tags: np.ndarray, type_: pa.DataType) -> pa.Array:
    if pa.types.is_floating(type_):
        values = _array(np.where(tags == _INTEGER, cells, cells.view(np.float64)), tags, pa.float64())
    else:
        values = _array(cells, tags, pa.int64())
    if values.type == type_:
        return values
    return (values.cast(_integer_type(type_)) if _is_integer(type_) else values).cast(type_)


def _array(values: np.ndarray, tags: np.ndarray, type_: pa.DataType) -> pa.Array:
    bitmap = None if tags.all() else pa.py_buffer(np.packbits(tags, bitorder="little"))
    return pa.Array.from_buffers(type_, len(values), [bitmap, pa.py_buffer(values)])
