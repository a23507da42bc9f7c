"""Keeps the encoded rows of each row group in a local file, which later epochs map.

An entry is an Arrow stream for each chunk, and then a CRC-32 of its name and those streams. A matrix is stored row by
row, as a window holds it.
"""

import math
import zlib
from collections.abc import Generator, Iterator

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Rows, compact_dtype, fill_columns
from sparkfeat.errors import warn
from sparkfeat.io.digests import json_digest
from sparkfeat.io.files import reason
from sparkfeat.io.streams import as_stream
from sparkfeat.loader.cache_folder import CacheFolder, OverLimitError
from sparkfeat.loader.source import Source
from sparkfeat.loader.windows import Chunk, GroupReader

_VERSION = 2  # Of the entries.
_CHECKSUM_BYTES = 4


class Cache:
    """Reads a source through a folder of entries. Whatever goes wrong with the folder, the rows are the same."""

    def __init__(self, source: Source, folder: CacheFolder) -> None:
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
        except OverLimitError:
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
