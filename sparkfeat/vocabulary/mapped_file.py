"""A file of named arrays that is mapped into memory, and checked a block at a time.

    | array | array | ... | array | CRC-32 of block 0 | CRC-32 of block 1 | ...
    |<------ content_bytes ------>|

Each array starts at a multiple of 8 bytes. The content is cut into blocks of 64 KiB, wherever the arrays end. The file
has no header: a `Description` says where each array is, and holds the SHA-256 of the checksums. Opening reads only the
checksums, and a block is checked when it is first used. So a large file opens quickly, and damage is never read as
data. Only a disk can be mapped, so a file in a store is first copied to one.
"""

import contextlib
import getpass
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import Chunked, damaged, open_arrow, reason, write_whole
from sparkfeat.storage.paths import Location, is_on_disk
from sparkfeat.storage.stores import retried

_KEPT_SECONDS = 7 * 24 * 3600  # How long a local copy stays unused before it may go.
_SAFE_SECONDS = 600  # A process that opened a copy so lately may not have mapped it yet.

BLOCK_BYTES = 1 << 16
CHUNK_BYTES = 256 * BLOCK_BYTES  # Of one read or write, where the whole file is copied.


@dataclass(frozen=True)
class Description:
    """What is where in the file. It is stored outside the file, with the features."""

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
    arrays: dict[str, "CheckedArray"]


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

    def arrays(self) -> dict[str, "CheckedArray"]:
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
            if kept is None:
                checksums = retried(self._stored_checksums, self.path)
            else:
                checksums = self._read_checksums(pa.BufferReader(kept))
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
            checksums = self._read_checksums(pa.BufferReader(whole))
        except SparkfeatError:
            raise fault() from None
        blocks = _Blocks(whole.slice(0, self.description.content_bytes), checksums, fault)
        arrays = {name: CheckedArray(blocks, *position) for name, position in self.description.arrays.items()}
        return _Mapping(str(path), status, whole, arrays)

    def _read(self, start: int, size: int) -> bytes:
        def read() -> bytes:
            with open_arrow(self.path) as file:
                return bytes(file.read_at(size, start))

        return retried(read, self.path)

    def _stored_checksums(self) -> np.ndarray:
        with open_arrow(self.path) as file:
            return self._read_checksums(file)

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


def block_checksums(content: bytes | memoryview) -> np.ndarray:
    """The CRC-32 of each block. The last block may be short."""
    view = memoryview(content)
    return np.array(
        [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)], "<u4"
    )


class _Blocks:
    """The content of a file, and which of its blocks have been checked. `fault` gives the error for a damaged one."""

    def __init__(self, content: pa.Buffer, checksums: np.ndarray, fault: Callable[[], Exception]) -> None:
        self.content = content
        self.are_all_checked = False
        self._checksums = checksums
        self._fault = fault
        self._unchecked = bytearray(b"\1" * len(checksums))

    def check_span(self, start: int, stop: int) -> None:
        """Checks the bytes from `start` to before `stop`."""
        end = -(-stop // BLOCK_BYTES)
        block = start // BLOCK_BYTES
        while (block := self._unchecked.find(1, block, end)) >= 0:
            self._check(block)

    def check_bytes(self, positions: np.ndarray) -> None:
        blocks = positions // BLOCK_BYTES
        is_unchecked = np.frombuffer(self._unchecked, bool).take(blocks)
        for block in np.unique(blocks[is_unchecked]).tolist():
            self._check(block)

    def _check(self, block: int) -> None:
        start = block * BLOCK_BYTES
        if zlib.crc32(self.content[start : start + BLOCK_BYTES]) != self._checksums[block]:
            raise self._fault()
        self._unchecked[block] = 0
        self.are_all_checked = 1 not in self._unchecked


class CheckedArray:
    """A read-only array within `_Blocks`. It takes a position, a slice or an array of positions, none negative."""

    def __init__(self, blocks: _Blocks, start: int, length: int, dtype: str) -> None:
        self.unchecked = np.frombuffer(blocks.content, dtype, length, start)
        self._blocks = blocks
        self._start = start
        self._width = self.unchecked.itemsize

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._check_span(*index.indices(len(self))[:2])
            return self.unchecked[index]
        if isinstance(index, np.ndarray):
            self._check_positions(index)
            return self.unchecked.take(index)
        return self.item(int(index))

    def item(self, position: int) -> int:
        self._check_span(position, position + 1)
        return self.unchecked.item(position)

    def check_spans(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Checks the items from each start to before its stop."""
        if self._blocks.are_all_checked:
            return
        sizes = (stops - starts) * self._width
        self._check_positions(starts[sizes > 0])
        self._check_positions(stops[sizes > 0] - 1)
        for long in np.flatnonzero(sizes > BLOCK_BYTES):  # Only those can have a block between their ends.
            self._check_span(int(starts[long]), int(stops[long]))

    def _check_span(self, start: int, stop: int) -> None:
        if not self._blocks.are_all_checked:
            self._blocks.check_span(self._start + start * self._width, self._start + stop * self._width)

    def _check_positions(self, positions: np.ndarray) -> None:
        if not self._blocks.are_all_checked:
            self._blocks.check_bytes(self._start + positions.astype(np.int64) * self._width)


def local_copy(path: Location, content: Chunked, size: int) -> Path:
    """The file itself if it is on a disk. Otherwise a copy under `TMPDIR`, which the processes of a machine share.

    The file's name must come from its content.
    """
    if isinstance(path, Path) and is_on_disk(path):
        return path
    from filelock import FileLock

    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"sparkfeat-vocabularies-{user}")
    folder.mkdir(0o700, exist_ok=True)
    copy = folder / path.name
    (folder / f"{path.name}.used").touch()
    if not copy.exists():
        with FileLock(folder / "lock"):
            if not copy.exists():  # Another process may have fetched it meanwhile.
                _make_room(folder, size)
                write_whole(copy, content)
    return copy


def damaged_copy(copy: Path, path: Location) -> SparkfeatError:
    """Deletes a local copy, so that the next use fetches it again, and returns the error."""
    copy.unlink(missing_ok=True)
    return SparkfeatError(f"{copy}, the local copy of {path}, was damaged and is now deleted. Try again.")


def _make_room(folder: Path, size: int) -> None:
    """Deletes what killed copies left, and the copies that nothing has opened for a week. Their mappings stay valid.

    It goes on, the least recently opened first, while the copies and a new one of `size` bytes would take more of the
    disk than they leave free.
    """
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)
    marks = sorted(folder.glob("*.used"), key=os.path.getmtime)
    sizes = [_size_if_there(mark.with_suffix("")) for mark in marks]
    taken = sum(sizes) + size
    room = (shutil.disk_usage(folder).free + sum(sizes)) // 2
    for mark, copy_size in zip(marks, sizes, strict=True):
        idle_seconds = time.time() - os.path.getmtime(mark)
        if idle_seconds > (_SAFE_SECONDS if taken > room else _KEPT_SECONDS):
            with contextlib.suppress(OSError):
                mark.with_suffix("").unlink(missing_ok=True)
                mark.unlink()
                taken -= copy_size


def _size_if_there(copy: Path) -> int:
    try:
        return copy.stat().st_size
    except FileNotFoundError:
        return 0
