"""Copies a file from a store to this machine's disk, once for all its processes."""

import contextlib
import getpass
import os
import tempfile
import time
from pathlib import Path

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import Chunked, write_whole
from sparkfeat.io.paths import Location, is_on_disk

_KEPT_SECONDS = 7 * 24 * 3600


def local_copy(path: Location, content: Chunked) -> Path:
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
                _make_room(folder)
                write_whole(copy, content)
    return copy


def damaged_copy(copy: Path, path: Location) -> SparkfeatError:
    """Deletes a local copy, so that the next use fetches it again, and returns the error."""
    copy.unlink(missing_ok=True)
    return SparkfeatError(f"{copy}, the local copy of {path}, was damaged and is now deleted. Try again.")


def _make_room(folder: Path) -> None:
    """Deletes what killed copies left, and the copies that nothing has opened lately. Their mappings stay valid."""
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)
    for mark in folder.glob("*.used"):
        with contextlib.suppress(OSError):
            if mark.stat().st_mtime < time.time() - _KEPT_SECONDS:
                mark.with_suffix("").unlink(missing_ok=True)
                mark.unlink()
