"""The framing of a TFRecord file: how to recognise it, and how to cut it into verified records.

A file is records end to end, and may be compressed as a whole. Each record is framed like this:

    length: 8 bytes    checksum of the length: 4    content    checksum of the content: 4
"""

import contextlib
import functools
import importlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.storage.files import open_arrow, read_start, reason
from sparkfeat.storage.listing import TFRECORD_SCHEMA, is_unfinished, match_files, unfinished
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import may_pass, resumed
from sparkfeat.tfrecord.wire import words_at

MAX_RECORD_BYTES = 256 << 20
CHUNK_BYTES = 4 << 20

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_FRAME_BYTES = _HEADER.size + 4
_MASK = 0xA282EAD8  # A stored checksum is the CRC-32C, rotated, plus this.
_RESET = 0x9BE09BAB  # Any bytes, followed by their CRC-32C xor this, have the CRC-32C of no bytes.
_HEAD_BYTES = 4096  # Enough to decompress the first bytes.
_GZIP_OR_ZLIB = 47  # The `wbits` with which zlib accepts either header.
_RESTORE = "Restore the file, or write the data again."


@dataclass(frozen=True)
class Place:
    """Where a record is."""

    path: Location
    record: int = 0
    offset: int = 0  # In the file, once it is decompressed.

    def error(self, index: int, problem: str) -> SparkfeatError:
        """The error for the record at `index`, counted from this one."""
        return SparkfeatError(f"{self.path}, record {self.record + index:,} (counting from 0): {problem}")


@dataclass(frozen=True)
class Chunk:
    """Some whole records, whose checksums hold. Record i is `data[starts[i]:ends[i]]`."""

    place: Place
    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def parts(self, rows: int) -> Iterator[tuple[int, "Chunk"]]:
        """The same records, at most `rows` at a time, each part with its first row."""
        for start in range(0, len(self), rows):
            offset = self.place.offset + int(self.starts[start] - self.starts[0])
            place = Place(self.place.path, self.place.record + start, offset)
            yield start, Chunk(place, self.data, self.starts[start : start + rows], self.ends[start : start + rows])


def read_chunks(place: Place, chunk_bytes: int = CHUNK_BYTES, records: int | None = None) -> Iterator[Chunk]:
    """The file's records from `place` on. A compressed file can be read only from its start."""
    compression = find_compression(place.path)
    return resumed(lambda: _chunks(place, compression, chunk_bytes, records), place.path)


def framed(records: pa.LargeBinaryArray) -> bytes:
    """The records as a file holds them, each with its length and both checksums."""
    parts: list[bytes] = []
    for record in records.to_pylist():
        length = _LENGTH.pack(len(record))
        parts += [length, _checksum(length), record, _checksum(record)]
    return b"".join(parts)


def is_tfrecord(root: Location) -> bool:
    """Whether the table is TFRecord. A record begins with a length whose last four bytes are 0, as no text does."""
    if (root / TFRECORD_SCHEMA).is_file():
        return True
    if is_unfinished(root):
        raise unfinished(root)
    verdicts = map(_holds_records, match_files(root))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def find_compression(path: Location) -> str | None:
    """Returns "gzip", "zlib" or None. A plain file can begin like a compressed one, so its checksum decides."""
    with _reading(Place(path)):
        head = read_start(path, _HEADER.size)
    return None if _length(head) is not None else _compression_of(head)


def _holds_records(path: Location) -> bool | None:
    """None for a compressed file with no content, which could be of any format."""
    if ".parquet" in path.suffixes or (isinstance(path, Path) and not os.access(path, os.R_OK)):
        return False
    head = read_start(path, _HEAD_BYTES)
    if head.startswith(b"PAR"):
        return False
    if "tfrec" in path.name or head[4:8] == bytes(4):
        return True
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decompressed = stream.decompress(head, 8)
    except zlib.error:
        return False
    if stream.eof and not decompressed:
        return None
    return bool(_compression_of(head)) and decompressed[4:] == bytes(4)


def _compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes suggest."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else None


def _chunks(place: Place, compression: str | None, chunk_bytes: int, records: int | None) -> Iterator[Chunk]:
    """Fills one buffer after another. A record that a buffer cuts off is carried over to the next."""
    stop_record = None if records is None else place.record + records
    with _reading(place), contextlib.ExitStack() as stack:
        file = stream = stack.enter_context(open_arrow(place.path))
        file.seek(place.offset)
        if compression:
            stream = stack.enter_context(pa.CompressedInputStream(file, "gzip"))  # Which reads zlib too.
        rest = np.empty(0, np.uint8)
        while place.record != stop_record:
            needed = _needed(place, rest)
            if not compression and needed > file.size() - place.offset:
                raise _cut_short(place)
            data = _buffer(max(chunk_bytes, needed + _HEADER.size))
            data[: len(rest)] = rest
            with _reading(place):
                filled = len(rest) + stream.readinto(data[len(rest) :])
            records_left = None if stop_record is None else stop_record - place.record
            chunk = _whole_records(place, data[:filled], records_left)
            used = int(chunk.ends[-1]) + 4 if len(chunk) else 0
            rest = data[used:filled].copy()
            place = Place(place.path, place.record + len(chunk), place.offset + used)
            if len(chunk):
                yield chunk
            if filled < len(data) and place.record != stop_record:
                if len(rest) or stop_record is not None:
                    _needed(place, rest)  # A damaged length is the better error, so it goes first.
                    raise _cut_short(place)
                return


def _whole_records(place: Place, data: np.ndarray, most: int | None) -> Chunk:
    """Finds and verifies the whole records at the start of `data`, up to `most` of them."""
    read_length = _LENGTH.unpack_from  # Looked up once, because the loop runs for every record.
    view = data.data
    heads = []
    position = 0
    last_head = len(data) - _FRAME_BYTES
    while position <= last_head:
        heads.append(position)
        position += read_length(view, position)[0] + _FRAME_BYTES
    if position <= len(data):  # The last record is whole, so its end is a bound too.
        heads.append(position)
    bounds = np.array(heads, np.int64)
    if most is not None:
        bounds = bounds[: most + 1]
    starts, ends = bounds[:-1] + _HEADER.size, bounds[1:] - 4
    if len(starts):
        _verify(place, data[: bounds[-1]], starts, ends)
    return Chunk(place, data, starts, ends)


def _verify(place: Place, data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    """Checks all the checksums with one CRC of the whole buffer, since a call for each record would be slow.

    Each stored checksum is unmasked and xored with `_RESET`, in place. If it is right, the running CRC is 0 again after
    it, as at the start. So the CRC of `length, checksum, content, checksum, length, ...` is 0 if all are right. A wrong
    one leaves a difference that lasts to the end, and only then is each record checked alone.
    """
    words = words_at(data, "<u4")
    positions = np.append(starts - 4, ends)
    stored = words[positions]
    rotated = stored - np.uint32(_MASK)
    words[positions] = (rotated >> 17 | rotated << 15) ^ np.uint32(_RESET)
    if not _crc32c()(data):
        return
    words[positions] = stored
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if _length(data[start - _HEADER.size : start].tobytes()) is None:
            raise _bad_length(place, index)
        if _checksum(data[start:end].tobytes()) != data[end : end + 4].tobytes():
            raise place.error(index, f"its content does not match its checksum. {_RESTORE}")


def _needed(place: Place, rest: np.ndarray) -> int:
    """The size of the record that `rest` begins. Its length is checked before any memory is taken for it."""
    if len(rest) < _HEADER.size:
        return 0
    length = _length(rest[: _HEADER.size].tobytes())
    if length is None:
        raise _bad_length(place, 0)
    if length > MAX_RECORD_BYTES:
        raise place.error(0, too_large(length))
    return length + _FRAME_BYTES


def _length(header: bytes) -> int | None:
    """The length in a record's header, or None if the header is cut short or fails its checksum."""
    is_sound = len(header) == _HEADER.size and _checksum(header[:8]) == header[8:]
    return _HEADER.unpack(header)[0] if is_sound else None


def _checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC-32C, as it is stored."""
    crc = _crc32c()(content)
    return (((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF).to_bytes(4, "little")


@functools.cache
def _crc32c() -> Callable[[Any], int]:
    """It is imported late, so that `sparkfeat.spark` needs the extra only for TFRecord."""
    require_extra("tfrecord", "google_crc32c")
    return importlib.import_module("google_crc32c").value


def _buffer(size: int) -> np.ndarray:
    """Allocates from Arrow's pool, which reuses pages. NumPy would fault in fresh ones for each large record."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def too_large(length: int) -> str:
    return f"it has {length:,} bytes, and the limit is {MAX_RECORD_BYTES >> 20} MiB. Split it into several records."


def _bad_length(place: Place, index: int) -> SparkfeatError:
    problem = f"its length does not match its checksum. {_RESTORE}"
    if place.record + index == 0:
        problem += " If it is no TFRecord file, choose the right ones with a glob pattern."
    return place.error(index, problem)


def _cut_short(place: Place) -> SparkfeatError:
    return place.error(0, f"the file ends before this record does. {_RESTORE}")


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[None]:
    """Turns a permanent failure to read into an error that names the record. Transient ones pass, to be retried."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if may_pass(error, place.path):
            raise
        raise place.error(0, f"the file cannot be read from here on ({reason(error)}). {_RESTORE}") from None
