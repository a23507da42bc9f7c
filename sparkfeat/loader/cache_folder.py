"""The files of a cache, which several processes share and which stay within a size."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.io.paths import PathLike, locate

_MEGABYTE = 1 << 20
_POLL_SECONDS = 0.002


class OverLimitError(Exception):
    """There is no room for more, and all that the folder holds is in use."""


class CacheFolder:
    """An entry is written as a draft and then renamed. It never changes, so it is safe to map and to delete.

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
            raise OverLimitError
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
