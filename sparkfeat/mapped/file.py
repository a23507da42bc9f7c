"""A file of named arrays, end to end, followed by the checksum of each block. A description says what is where."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.documents import damaged
from sparkfeat.io.files import open_arrow, reason
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import retried
from sparkfeat.mapped.blocks import BLOCK_BYTES, Blocks, CheckedArray, block_checksums
from sparkfeat.mapped.fetching import damaged_copy, local_copy

CHUNK_BYTES = 256 * BLOCK_BYTES

Arrays = dict[str, CheckedArray]


@dataclass(frozen=True)
class Description:
    name: str  # It comes from the content.
    content_bytes: int  # Without the checksums.
    checksum: str  # The SHA-256 of the blocks' checksums.
    arrays: dict[str, tuple[int, int, str]]  # The first byte, the length and the NumPy type of each.

    @property
    def size(self) -> int:
        blocks = -(-self.content_bytes // BLOCK_BYTES)
        return self.content_bytes + 4 * blocks


class _Mapping(NamedTuple):
    path: str
    status: os.stat_result
    whole: pa.Buffer
    arrays: Arrays


class MappedFile:
    """Nothing is read until it is needed. A pickle of it holds only the path and the description."""

    def __init__(self, folder: Location, description: Description) -> None:
        self.path = folder / description.name
        self.description = description
        self._mapping: _Mapping | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapping": None}

    def length(self, array: str) -> int:
        return self.description.arrays[array][1]

    def arrays(self) -> Arrays:
        """Maps the file, and does so again if it was written to, since its blocks must then be checked again."""
        if self._mapping is None or _was_written_to(self._mapping):
            self._mapping = self._map()
        return self._mapping.arrays

    def require_whole(self) -> None:
        """Refuses a file that is missing or cut short. It reads only the checksums."""
        with self._explaining_errors():
            retried(self._stored_checksums, self.path)

    def follow_copy(self, folder: Location) -> None:
        """Goes over to its copy in `folder`, if the file itself has been deleted."""
        if not self.path.exists():
            self.path = folder / self.description.name

    def chunks(self) -> Iterator[bytes]:
        """The checked content and then the checksums, for a copy. Reading, unlike mapping, takes no memory."""
        with self._explaining_errors():
            # A save over the folder that the file came from may have deleted it. The mapping outlives that.
            kept = self._mapping.whole if self._mapping and not self.path.exists() else None
            checksums = retried(self._stored_checksums, self.path) if kept is None else self._checksums_in(kept)
            for start in range(0, self.description.content_bytes, CHUNK_BYTES):
                size = min(CHUNK_BYTES, self.description.content_bytes - start)
                chunk = self._read(start, size) if kept is None else kept.slice(start, size).to_pybytes()
                expected = checksums[start // BLOCK_BYTES : (start + CHUNK_BYTES) // BLOCK_BYTES]
                if not np.array_equal(block_checksums(chunk), expected):
                    raise _mismatch(self.path)
                yield chunk
            yield checksums.tobytes()

    def _map(self) -> _Mapping:
        with self._explaining_errors():
            path = local_copy(self.path, self, self.description.size)
            status = path.stat()
            with pa.memory_map(str(path)) as file:
                whole = file.read_buffer()
        is_original = path == self.path

        def fault() -> SparkfeatError:
            if is_original:
                return _mismatch(path)
            self._mapping = None
            return damaged_copy(path, self.path)

        try:
            checksums = self._checksums_in(whole)
        except SparkfeatError:
            raise fault() from None
        blocks = Blocks(whole.slice(0, self.description.content_bytes), checksums, fault)
        arrays = {name: CheckedArray(blocks, *place) for name, place in self.description.arrays.items()}
        return _Mapping(str(path), status, whole, arrays)

    def _read(self, start: int, size: int) -> bytes:
        def read() -> bytes:
            with open_arrow(self.path) as file:
                return bytes(file.read_at(size, start))

        return retried(read, self.path)

    def _stored_checksums(self) -> np.ndarray:
        with open_arrow(self.path) as file:
            return self._read_checksums(file)

    def _checksums_in(self, whole: pa.Buffer) -> np.ndarray:
        return self._read_checksums(pa.BufferReader(whole))

    def _read_checksums(self, file: pa.NativeFile) -> np.ndarray:
        start, size = self.description.content_bytes, self.description.size
        if file.size() != size:
            raise damaged(self.path, f"it has {file.size():,} bytes, and should have {size:,}")
        content = file.read_at(size - start, start)
        if hashlib.sha256(content).hexdigest() != self.description.checksum:
            raise _mismatch(self.path)
        return np.frombuffer(content, "<u4")

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._mapping:
                raise SparkfeatError(
                    f"Cannot read the vocabulary {self.path}: it was deleted while in use, as by a save over its "
                    "folder. This process still has its content. Save these features to another folder, and go on."
                ) from None
            cause = "there is no such file" if isinstance(error, FileNotFoundError) else reason(error)
            raise SparkfeatError(
                f"Cannot read the vocabulary {self.path}: {cause}. Restore it, or load a saved copy of the features. "
                "On Spark, it must be in a folder that the driver and every executor can read."
            ) from None


class MappedArray:
    """One array of a `MappedFile`. Indexing reads only those items, and `np.asarray` reads all."""

    def __init__(self, file: MappedFile, name: str) -> None:
        self.file = file
        self.name = name

    def __len__(self) -> int:
        return self.file.length(self.name)

    def __getitem__(self, index: Any) -> Any:
        return self.file.arrays()[self.name][index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)


def _was_written_to(mapping: _Mapping) -> bool:
    """A file that was deleted or replaced does not count, because the mapping still has the old content."""
    try:
        before, now = mapping.status, os.stat(mapping.path)
    except OSError:
        return False
    return now.st_ino == before.st_ino and (now.st_mtime_ns != before.st_mtime_ns or now.st_size != before.st_size)


def _mismatch(path: Location) -> SparkfeatError:
    return damaged(path, "its content does not match its checksum")
