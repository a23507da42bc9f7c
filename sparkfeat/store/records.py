"""Columns as stored bytes. Thousands of small values are written and read in one step, with no loop over their rows.

A stored value is a header, its rows, and a heap:

    header    two uint64: the number of rows, and a number for the caller
    a row     an int64 cell for each column, and then a byte for each cell that says what it holds
    heap      the bytes of the cells that have some, row after row. Such a cell holds their length

All are little-endian. A value names no types, so a column that was integers or all nulls can become doubles or text
while the old values stay as they are.
"""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_mask, list_offsets
from sparkfeat.storage.files import as_stream

_HEADER = struct.Struct("<QQ")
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
        return [
            _HEADER.pack(count, note) + self._rows[start:stop] + self._heap[heap_start:heap_stop]
            for count, note, start, stop, heap_start, heap_stop in zip(
                *(bound.tolist() for bound in bounds), strict=True
            )
        ]


def note_of(value: bytes | None) -> int:
    return _HEADER.unpack_from(value)[1] if value else 0


def read_records(values: Sequence[bytes | None], types: Sequence[pa.DataType]) -> tuple[np.ndarray, list[pa.Array]]:
    """The number of rows in each value, and the columns of all of them. None is a value with no rows."""
    row_type = _row_type(len(types))
    counts, row_parts, heap_parts = [], [], []
    for value in values:
        counts.append(_HEADER.unpack_from(value)[0] if value else 0)
        if value:
            end = _HEADER.size + counts[-1] * row_type.itemsize
            view = memoryview(value)
            row_parts.append(view[_HEADER.size : end])
            heap_parts.append(view[end:])
    rows = np.frombuffer(b"".join(row_parts), row_type, sum(counts))
    cells, tags = np.ascontiguousarray(rows["cells"].T), np.ascontiguousarray(rows["tags"].T)

    in_heap = [index for index, type_ in enumerate(types) if _is_in_heap(type_)]
    heap = pa.py_buffer(b"".join(heap_parts))
    offsets = list_offsets(cells[in_heap].T.ravel()) if in_heap else np.zeros(1, np.int64)
    if offsets[-1] != heap.size or (cells[in_heap] < 0).any():
        raise ValueError("the lengths in a value do not add up")
    texts = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), heap])

    columns = []
    for index, type_ in enumerate(types):
        if pa.types.is_null(type_):
            columns.append(pa.nulls(len(rows)))
        elif index in in_heap:
            places = np.arange(in_heap.index(index), len(texts), len(in_heap))
            columns.append(_from_bytes(texts.take(_array(places, tags[index], pa.int64())), type_))
        else:
            columns.append(_from_cells(cells[index], tags[index], type_))
    return np.array(counts, np.int64), columns


def _row_type(width: int) -> np.dtype:
    return np.dtype([("cells", "<i8", (width,)), ("tags", "u1", (width,))])


def _is_integer(type_: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type_) or pa.types.is_boolean(type_) or pa.types.is_temporal(type_))


def _is_in_heap(type_: pa.DataType) -> bool:
    return not (_is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_null(type_))


def _integer_type(type_: pa.DataType) -> pa.DataType:
    """A date of 32 bits has no cast to or from int64."""
    return pa.int32() if type_.bit_width == 32 else pa.int64()


def _offsets(values: pa.LargeBinaryArray) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)


def _as_bytes(values: pa.Array) -> pa.LargeBinaryArray:
    """A decimal is its text. A list or a struct is an Arrow stream of one row."""
    if values.type.num_fields:
        rows = (pa.record_batch([values.take([index])], names=[""]) for index in range(len(values)))
        return pa.array([as_stream(row).to_pybytes() for row in rows], pa.large_binary())
    return (values.cast(pa.string()) if pa.types.is_decimal(values.type) else values).cast(pa.large_binary())


def _from_bytes(values: pa.LargeBinaryArray, type_: pa.DataType) -> pa.Array:
    if type_.num_fields:
        streams = values.to_pylist()
        rows = [
            pa.ipc.open_stream(row).read_next_batch()[0].cast(type_) if row else pa.nulls(1, type_) for row in streams
        ]
        return pa.concat_arrays(rows) if rows else pa.nulls(0, type_)
    return (values.cast(pa.string()) if pa.types.is_decimal(type_) else values).cast(type_)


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
