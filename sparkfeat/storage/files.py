"""Reading, writing and removing files, with the same calls for a local `Path` and a `RemotePath`.

After those come the errors that name an unreadable file, and `Format`: the name, version and checksum around every
JSON file that sparkfeat stores.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import pyarrow as pa

from sparkfeat.errors import SparkfeatError, StoreError, listed
from sparkfeat.storage.paths import Location
from sparkfeat.storage.remote import RemotePath
from sparkfeat.storage.stores import draft_of, may_pass, retried

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2"}
READ_ERRORS = (OSError, pa.ArrowException, UnicodeError)

_CHUNK_BYTES = 8 << 20
_UNSUPPORTED = (errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EPERM)


class Chunked(Protocol):
    """Content that is too large to hold."""

    def chunks(self) -> Iterator[bytes]: ...


Content = bytes | Chunked


def open_arrow(path: Location) -> pa.NativeFile:
    return path._open_arrow() if isinstance(path, RemotePath) else pa.OSFile(str(path))


def open_stream(path: Location) -> pa.NativeFile:
    """Opens a file, and decompresses it if its name says so, as Spark does."""
    compression = COMPRESSIONS.get(path.suffix)
    return pa.CompressedInputStream(open_arrow(path), compression) if compression else open_arrow(path)


def size_of(path: Location) -> int:
    return int(path._info.size or 0) if isinstance(path, RemotePath) else path.stat().st_size


def changed_at(path: Location) -> int:
    """The time of the last change in nanoseconds, or 0 where the store keeps none."""
    return int(path._info.mtime_ns or 0) if isinstance(path, RemotePath) else path.stat().st_mtime_ns


def read_whole(path: Location) -> bytes:
    return retried(path.read_bytes, path)


def read_start(path: Location, size: int) -> bytes:
    def read() -> bytes:
        with open_arrow(path) as file:
            return bytes(file.read(size))

    return retried(read, path)


def read_chunks(path: Location) -> Iterator[bytes]:
    """The content of a file that may be too large to hold."""

    def read(start: int) -> bytes:
        with open_arrow(path) as file:
            return bytes(file.read_at(_CHUNK_BYTES, start))

    for start in range(0, retried(lambda: size_of(path), path), _CHUNK_BYTES):
        yield retried(functools.partial(read, start), path)


def read_if_there(path: Location) -> bytes | None:
    """The content of a file, or None if there is no such file."""
    try:
        return read_whole(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Check the path and its permissions.") from None


def write_whole(path: Location, content: Content) -> None:
    """Writes a file as `writing_whole` does, and tries again if the store fails."""

    def write() -> None:
        with _writing(path) as file:
            for chunk in [content] if isinstance(content, bytes) else content.chunks():
                file.write(chunk)

    with _explaining_write_errors(path):
        retried(write, path, "write")


@contextlib.contextmanager
def writing_whole(path: Location) -> Iterator[BinaryIO]:
    """Opens a file for writing. A reader finds either the old content or all of the new, even after a kill."""
    with _explaining_write_errors(path), _writing(path) as file:
        yield file


def move(source: Location, target: Location) -> None:
    """Moves a file, and replaces the target."""
    if isinstance(source, RemotePath) and isinstance(target, RemotePath):
        source._move(target)
        return
    try:
        os.replace(str(source), str(target))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # A mounted object store may have no rename. There a file appears when it is closed.
        shutil.copyfile(str(source), str(target))
        source.unlink()


def remove(path: Location) -> None:
    """Deletes a file, or a folder with all that is in it."""
    if not path.is_dir():
        path.unlink()
    elif isinstance(path, RemotePath):
        path._remove_folder()
    else:
        shutil.rmtree(path)


def remove_if_empty(folder: Location) -> None:
    if folder.is_dir() and not any(folder.iterdir()):
        remove(folder)


def _writing(path: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    return path._writing() if isinstance(path, RemotePath) else _drafting(path)


@contextlib.contextmanager
def _explaining_write_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failure = StoreError if may_pass(error, path) else SparkfeatError
        raise failure(f"Cannot write {path}: {reason(error)}. Choose a writable folder.") from error


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[BinaryIO]:
    """Writes to a hidden file beside `path`, and moves that into place once it is whole."""
    draft = path.with_name(draft_of(path.name))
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


def reason(error: object) -> str:
    """What went wrong, as part of a sentence."""
    return str(getattr(error, "strerror", None) or error).strip().rstrip(".")


@contextlib.contextmanager
def naming(file: Location | str, columns: Iterable[str]) -> Iterator[None]:
    """Makes every error name the file."""
    try:
        yield
    except SparkfeatError as error:
        if isinstance(error, StoreError) or str(error).startswith(str(file)):
            raise
        raise SparkfeatError(f"{file}: {error}") from None
    except READ_ERRORS as error:
        raise unreadable(file, error, columns) from None


def require_all_rows(file: Location | str, columns: Iterable[str], found: int, stored: int) -> None:
    """Refuses a row group that gave another number of rows than its footer says."""
    if found != stored:
        raise unreadable(file, f"a row group gave {found:,} of its {stored:,} rows", columns)


def unreadable(file: Location | str, cause: object, columns: Iterable[str] = ()) -> SparkfeatError:
    names = list(columns)
    if names:
        noun = "columns" if len(names) > 1 else "column"
        what = f"{noun} {listed(names)} from {file}"
    else:
        what = f"{file} as Parquet"
    return SparkfeatError(f"Cannot read {what}: {reason(cause)}. Restore the file, or write the data again.")


@dataclass(frozen=True)
class Format:
    """One kind of stored JSON file, and the newest version of it that this release knows."""

    name: str
    version: int

    def dump(self, body: dict[str, Any]) -> bytes:
        document = {"format": self.name, "version": self.version, **body}
        return json.dumps({**document, "checksum": _checksum(document)}, indent=1, allow_nan=False).encode()

    def parse(self, content: bytes | str, where: object) -> dict[str, Any]:
        """Returns the document, once its format, version and checksum are checked. `where` names it in errors."""
        try:
            document = json.loads(content)
        except ValueError as error:
            raise damaged(where, f"it is not whole JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise SparkfeatError(f"{where} is not a {self.name} file. Check the path.")
        self.require_known(document.get("version"), where)
        stored_checksum = document.pop("checksum", None)
        if stored_checksum != _checksum(document):
            raise damaged(where, "its content does not match its checksum")
        return document

    def wrote(self, content: bytes) -> bool:
        """Whether a file was written in this format, though it may be damaged now."""
        return bool(re.search(rb'"format": ?"%s"' % re.escape(self.name).encode(), content))

    def require_known(self, version: object, where: object) -> None:
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise SparkfeatError(
                f"{where} has format version {version}, but this sparkfeat reads up to version "
                f"{self.version}. Upgrade to a newer sparkfeat."
            )


def read_stored(path: Location, writers: str) -> bytes:
    """Reads a file of a saved folder. `writers` names the calls that write such a folder, for the error."""
    with reading_stored(path, writers):
        return read_whole(path)


@contextlib.contextmanager
def reading_stored(path: Location, writers: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SparkfeatError(
            f"Cannot read {path}: {reason(error)}. Give the whole folder that {writers} wrote."
        ) from None


def damaged(where: object, how: str) -> SparkfeatError:
    return SparkfeatError(f"{where} is damaged: {how}. Restore it from a copy, or write it again.")


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def as_stream(rows: pa.RecordBatch | pa.Table, compression: str | None = None) -> pa.Buffer:
    """The rows in Arrow's stream format, which holds any column as it is. The length is a multiple of 8 bytes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(rows)
    return sink.getvalue()
