"""Keeps the encoded rows of each row group in a local file, which later epochs map.

An entry is an Arrow stream for each chunk, and then a CRC-32 of its name and those streams. A matrix is stored row by
row, as a window holds it.
"""

import contextlib
import math
import os
import time
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from sparkfeat.errors import SparkfeatError, warn, whole_number
from sparkfeat.fitted.layout import Rows, compact_dtype, fill_columns
from sparkfeat.loader.batches import Chunk, GroupReader
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.files import as_stream, reason
from sparkfeat.storage.paths import PathLike, locate

_VERSION = 2  # Of the entries.
_CHECKSUM_BYTES = 4
_MEGABYTE = 1 << 20
_POLL_SECONDS = 0.002


class _OverLimitError(Exception):
    """There is no room for more, and all that the folder holds is in use."""


class CacheFolder:
    """The files of a cache, which several processes share and which stay within a size.

    An entry is written as a draft and then renamed. It never changes, so it is safe to map and to delete.

    To make room, the entries that were used longest ago are deleted, but none that was used since this object was made.
    Epochs go round in a circle, so deleting those would leave nothing to find.
    """

    def __init__(self, cache_dir: PathLike, limit_mb: int) -> None:
        root = locate(cache_dir)
        if not isinstance(root, Path):
            raise SparkfeatError(f"cache_dir must be on a local disk, but is {root}. Give a local folder.")
        self.path = root.absolute() / "sparkfeat-cache"  # Nothing outside it is ever deleted.
        self.limit_mb = whole_number("cache_mb", limit_mb, 1)
        self._drafts = self.path / "drafts"
        self._ledger = self.path / "used-bytes"  # Never less than the truth. It saves listing the folder.
        self._opened_at = time.time_ns()

    def mapped(self, name: str) -> pa.Buffer | None:
        """The content of an entry, or None if it cannot be read."""
        path = self.path / f"{name}.entry"
        try:
            with pa.memory_map(str(path)) as file:
                content = file.read_buffer()
        except OSError:
            return None
        _mark_used(path)
        return content

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Callable[[pa.Buffer | bytes], None]]:
        """Gives a function that adds to the entry. The entry appears at the end of the block."""
        self._drafts.mkdir(parents=True, exist_ok=True)
        draft = self._drafts / f"{name}.{uuid.uuid4().hex}"
        try:
            with draft.open("wb") as file:

                def write(content: pa.Buffer | bytes) -> None:
                    with self._lock():
                        self._reserve(len(content))
                        file.write(content)
                        file.flush()
                        _mark_used(draft)

                yield write
            with self._lock(), contextlib.suppress(FileNotFoundError):  # Another process may have finished it first.
                draft.replace(self.path / f"{name}.entry")
                for other in self._drafts.glob(f"{name}.*"):  # Of processes that were killed, or are slower.
                    other.unlink(missing_ok=True)
        finally:
            draft.unlink(missing_ok=True)

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        return FileLock(self.path / "lock").acquire(poll_interval=_POLL_SECONDS)

    def _reserve(self, size: int) -> None:
        room = self.limit_mb * _MEGABYTE - size
        try:
            used = int(self._ledger.read_bytes())
        except (FileNotFoundError, ValueError):
            used = room + 1
        if used > room:
            used = self._delete_unused(room)
        if used > room:
            raise _OverLimitError
        self._ledger.write_text(str(used + size))

    def _delete_unused(self, most_bytes: int) -> int:
        """Deletes until the rest is within `most_bytes`, if it can. Returns the bytes that remain."""
        files = []
        for path in [*self._drafts.iterdir(), *self.path.glob("*.entry")]:
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for used_at, size, path in sorted(files):
            if used <= most_bytes or used_at >= self._opened_at:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _mark_used(path: Path) -> None:
    """The file system's own clock runs a little behind, so the time is given."""
    now = time.time_ns()
    with contextlib.suppress(OSError):  # The folder may be read-only, or another process may have deleted the file.
        os.utime(path, ns=(now, now))


class MemoryCache:
    """Holds the encoded rows of a small source, for which each call of the encoder costs more than the rows do."""

    def __init__(self, source: EncodedRows) -> None:
        self._source = source
        self._groups: dict[int, list[tuple[int, Rows]]] = {}

    def start_pass(self) -> GroupReader:
        return self._read_group

    def _read_group(self, group: int, start: int, chunk_bytes: int) -> Iterator[tuple[int, Chunk]]:
        if start:
            yield from self._source.read_encoded(group, start, chunk_bytes)
            return
        if group not in self._groups:
            self._groups[group] = list(self._source.read_encoded(group, 0, chunk_bytes))
        yield from self._groups[group]


class Cache:
    """Reads a source through a folder of entries. Whatever goes wrong with the folder, the rows are the same."""

    def __init__(self, source: EncodedRows, folder: CacheFolder) -> None:
        self._source = source
        self._folder = folder
        self._key = json_digest([_VERSION, source.content_marks()])
        self._is_writing = True
        self._has_warned = False

    def start_pass(self) -> GroupReader:
        """Each pass tries to write again, since there may be room by now."""
        self._is_writing = True
        return self._read_group

    def _read_group(self, group: int, start: int, chunk_bytes: int) -> Iterator[tuple[int, Chunk]]:
        name = json_digest([self._key, group])[:32]
        content = self._checked(name)
        if content is None and self._is_writing:
            yield from self._write(name, group, chunk_bytes)
            content = self._checked(name)
        if content is None:
            yield from self._source.read_encoded(group, start, chunk_bytes)
            return
        streams = pa.BufferReader(content)
        while streams.tell() < content.size:
            (batch,) = pa.ipc.open_stream(streams)
            if start < batch.num_rows:
                yield batch.num_rows - start, self._chunk(batch, start)
            start = max(0, start - batch.num_rows)

    def _checked(self, name: str) -> pa.Buffer | None:
        """The streams of an entry, or None if it is missing or not whole."""
        entry = self._folder.mapped(name)
        if entry is None or entry.size <= _CHECKSUM_BYTES:
            return None
        content = entry[:-_CHECKSUM_BYTES]
        stored = int.from_bytes(entry[-_CHECKSUM_BYTES:].to_pybytes(), "little")
        return content if stored == zlib.crc32(content, zlib.crc32(name.encode())) else None

    def _write(self, name: str, group: int, chunk_bytes: int) -> Generator[tuple[int, Chunk], None, None]:
        """Writes a whole group, whichever part of it this rank needs. It yields no rows, only chances to stop."""
        checksum = zlib.crc32(name.encode())
        try:
            with self._folder.writing(name) as write:
                for count, rows in self._source.read_encoded(group, 0, chunk_bytes):
                    stream = as_stream(self._stored(count, rows))
                    write(stream)
                    checksum = zlib.crc32(stream, checksum)
                    del rows, stream
                    yield 0, {}
                write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
        except _OverLimitError:
            self._stop_writing(f"has reached cache_mb={self._folder.limit_mb}", "Raise cache_mb")
        except OSError as error:
            self._stop_writing(f"cannot be written ({reason(error)})", "Give a writable cache_dir that has room")

    def _stop_writing(self, cause: str, way_out: str) -> None:
        self._is_writing = False
        if not self._has_warned:
            self._has_warned = True
            warn(f"The cache in {self._folder.path} {cause}, so the other rows are read without it. {way_out}.")

    def _stored(self, count: int, rows: Rows) -> pa.RecordBatch:
        columns = dict(rows)
        for matrix in self._source.layout.matrices:
            values = np.empty((count, *matrix.shape), compact_dtype(matrix.dtype))
            fill_columns(values, rows[matrix.key])
            columns[matrix.key] = pa.FixedSizeListArray.from_arrays(values.ravel(), math.prod(matrix.shape))
        return pa.RecordBatch.from_pydict(columns)

    def _chunk(self, batch: pa.RecordBatch, start: int) -> Chunk:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for matrix in self._source.layout.matrices:
            columns[matrix.key] = columns[matrix.key].values.to_numpy().reshape(-1, *matrix.shape)
        return {key: values[start:] for key, values in columns.items()}
