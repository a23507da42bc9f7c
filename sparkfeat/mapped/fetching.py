"""Copies a file from a store to this machine's disk, once for all its processes."""

import contextlib
import getpass
import os
import shutil
import tempfile
import time
from pathlib import Path

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import Chunked, write_whole
from sparkfeat.io.paths import Location, is_on_disk

_KEPT_SECONDS = 7 * 24 * 3600
_SAFE_SECONDS = 600  # A process that opened a copy so lately may not have mapped it yet.


def local_copy(path: Location, content: Chunked, size: int) -> Path:
    """The file itself if it is on a disk, and else a copy under `TMPDIR`. Its name must come from its content."""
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
