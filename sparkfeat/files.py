"""Reading, writing and removing files, wherever they are."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.paths import Location
from sparkfeat.remote import RemotePath

_UNSUPPORTED = (errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EPERM)


def open_arrow(path: Location) -> pa.NativeFile:
    return path.open_arrow() if isinstance(path, RemotePath) else pa.OSFile(str(path))


def size_of(path: Location) -> int:
    return int(path.info.size or 0) if isinstance(path, RemotePath) else path.stat().st_size


def changed_at(path: Location) -> int:
    return int(path.info.mtime_ns or 0) if isinstance(path, RemotePath) else path.stat().st_mtime_ns


def reason(error: object) -> str:
    """What went wrong, as part of a sentence."""
    return str(getattr(error, "strerror", None) or error).strip().rstrip(".")


def write_whole(path: Location, content: bytes) -> None:
    with writing_whole(path) as file:
        file.write(content)


@contextlib.contextmanager
def writing_whole(path: Location) -> Iterator[BinaryIO]:
    """Opens a file so that a reader, or a kill, finds either the old content or the new."""
    try:
        with path.writing() if isinstance(path, RemotePath) else _drafting(path) as file:
            yield file
    except OSError as error:
        raise SparkfeatError(f"Cannot write {path}: {reason(error)}. Choose a writable folder.") from error


def move(source: Location, target: Location) -> None:
    if isinstance(source, RemotePath) and isinstance(target, RemotePath):
        source.move(target)
        return
    try:
        os.replace(str(source), str(target))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # A mounted object store may have no rename. There a file appears when it is closed.
        shutil.copyfile(str(source), str(target))
        source.unlink()


def move_folder(source: Location, target: Location) -> None:
    """The folder holds only files, and there is nothing at `target`."""
    if isinstance(source, Path):
        shutil.move(source, str(target))
        return
    for file in sorted(source.iterdir(), reverse=True):  # So that `_SUCCESS` comes after the parts.
        move(file, target / file.name)
    remove(source)


def remove(path: Location) -> None:
    """A file, or a folder with all that is in it."""
    if not path.is_dir():
        path.unlink()
    elif isinstance(path, RemotePath):
        path.remove_folder()
    else:
        shutil.rmtree(path)


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
        move(draft, path)
    finally:
        if draft.exists():
            draft.unlink()
