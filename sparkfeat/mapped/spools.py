"""Arrays that grow in temporary files, and that end as one `MappedFile`."""

import hashlib
import io
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sparkfeat.io.files import write_whole
from sparkfeat.io.paths import Location
from sparkfeat.mapped.blocks import block_checksums
from sparkfeat.mapped.file import CHUNK_BYTES, Description, MappedFile

_MEMORY_BYTES = 1 << 20
_ALIGNMENT = 8  # An item then never lies in two blocks.


class Spool:
    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115  The owner calls `close`.

    @property
    def size(self) -> int:
        return self.length * self.dtype.itemsize

    def append(self, items: np.ndarray) -> None:
        self._file.seek(0, io.SEEK_END)
        self._file.write(np.ascontiguousarray(items, self.dtype).data)
        self.length += len(items)

    def read(self, start: int, stop: int) -> np.ndarray:
        self._file.seek(start * self.dtype.itemsize)
        return np.frombuffer(self._file.read((stop - start) * self.dtype.itemsize), self.dtype)

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(CHUNK_BYTES), b"")

    def close(self) -> None:
        self._file.close()


def write_mapped(folder: Location, spools: Mapping[str, Spool]) -> MappedFile:
    """The file appears only once it is whole. It is named after its content, so a task may write it twice."""
    arrays, size = {}, 0
    for name, spool in spools.items():
        arrays[name] = (size, spool.length, spool.dtype.str)
        size += spool.size + len(_padding(spool))
    digest, checksums = hashlib.sha256(), b""
    for chunk in _joined(spools):
        digest.update(chunk)
        checksums += block_checksums(chunk).tobytes()
    name = f"vocabulary-{digest.hexdigest()[:32]}.bin"
    write_whole(folder / name, _Content(spools, checksums))
    return MappedFile(folder, Description(name, size, hashlib.sha256(checksums).hexdigest(), arrays))


@dataclass(frozen=True)
class _Content:
    spools: Mapping[str, Spool]
    checksums: bytes

    def chunks(self) -> Iterator[bytes]:
        yield from _joined(self.spools)
        yield self.checksums


def _joined(spools: Mapping[str, Spool]) -> Iterator[bytes]:
    """The arrays end to end. Each chunk but the last is of whole blocks."""
    waiting = b""
    for spool in spools.values():
        for chunk in spool.chunks():
            waiting += chunk
            if len(waiting) >= CHUNK_BYTES:
                yield waiting[:CHUNK_BYTES]
                waiting = waiting[CHUNK_BYTES:]
        waiting += _padding(spool)
    yield waiting


def _padding(spool: Spool) -> bytes:
    return bytes(-spool.size % _ALIGNMENT)
