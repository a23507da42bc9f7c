"""Paths in object stores and HDFS, with the part of `pathlib.Path`'s interface that sparkfeat uses."""

import contextlib
import errno
import functools
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO, ClassVar, Literal, TypeVar

import pyarrow as pa
from pyarrow import fs

from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.storage.stores import (
    ALIASES,
    URL,
    Store,
    as_arrow,
    default_filesystem,
    filesystem_path,
    on_databricks,
    retried,
)

_IN_MEMORY_BYTES = 64 << 20  # A larger file waits on the disk for its upload.

T = TypeVar("T")


@functools.total_ordering
class RemotePath:
    """A URL such as `s3://bucket/run`, together with the filesystem that reaches it.

    Pass it wherever sparkfeat takes a path, and join names to it with `/`. A plain URL is enough when the keys and
    the endpoint are in the environment. A path with its own filesystem is refused where Spark itself must open the
    files, as in `read_input`.

    Args:
        url: A URL with a scheme, such as `s3://`, `gs://`, `abfss://` or `hdfs://`.
        filesystem: A filesystem from pyarrow or fsspec. It travels to Spark's executors, with any keys that it holds.
            With None, pyarrow or else fsspec makes one from the URL and the environment.

    Example:
        >>> import fsspec
        >>> import sparkfeat as sf
        >>> from sparkfeat.tfrecord import read_table, write_table
        >>> store = fsspec.filesystem("memory")  # Or pyarrow.fs.S3FileSystem(endpoint_override=...)
        >>> folder = sf.RemotePath("s3://bucket/shops", filesystem=store)
        >>> folder / "part.tfrecord"
        RemotePath('s3://bucket/shops/part.tfrecord')
        >>> write_table({"shop": ["a", "b"]}, folder / "part.tfrecord")
        >>> read_table(folder).to_pydict()
        {'shop': ['a', 'b']}
    """

    def __init__(self, url: str, filesystem: Any = None) -> None:
        parts = URL.fullmatch(url) if isinstance(url, str) else None
        if not parts:
            raise SparkfeatError(f"A RemotePath needs a URL such as 's3://bucket/folder', but got {url!r}.")
        scheme, host, key = parts.groups()
        self._scheme = scheme.lower()
        self._host = host
        self._key = PurePosixPath("/", key.lstrip("/"))
        self._given = None if filesystem is None else as_arrow(filesystem)
        self._listing: _Listing | None = None

    def __str__(self) -> str:
        return f"{self._scheme}://{self._host}{self._key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return self._at(self._key / name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._identity == other._identity

    def __lt__(self, other: Any) -> bool:
        return bool(self._identity < other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listing": None}

    # These mirror `pathlib.Path`, so that the package's code takes either class.

    name = property(lambda self: self._key.name)
    stem = property(lambda self: self._key.stem)
    suffix = property(lambda self: self._key.suffix)
    suffixes = property(lambda self: self._key.suffixes)
    parts = property(lambda self: self._key.parts)

    @property
    def parent(self) -> "RemotePath":
        return self._at(self._key.parent)

    @property
    def parents(self) -> list["RemotePath"]:
        return [self._at(key) for key in self._key.parents]

    def with_name(self, name: str) -> "RemotePath":
        return self._at(self._key.with_name(name))

    def match(self, pattern: str) -> bool:
        return self._key.match(pattern)

    def resolve(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        return bool(self._info.type != fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self._info.type == fs.FileType.File)

    def is_dir(self) -> bool:
        return bool(self._info.type == fs.FileType.Directory)

    def iterdir(self, recursive: bool = False) -> list["RemotePath"]:
        """Lists a folder. A missing folder is empty."""
        children = self._ask(lambda: self._store.children(self._path, recursive))
        listing = _Listing({(self / name)._identity: info for name, info in children.items()})
        return [self._at(self._key / name, listing) for name in children]

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(self._open_arrow())

    def read_bytes(self) -> bytes:
        with self._naming_missing():
            return self._store.read(self._path)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self._changing(), self._naming_missing():
                self._store.delete(self._path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    @property
    def _has_own_filesystem(self) -> bool:
        return self._given is not None

    @property
    def _info(self) -> fs.FileInfo:
        listed = self._listing and self._listing.infos.get(self._identity)
        return listed or self._ask(lambda: self._store.info(self._path))

    def _open_arrow(self) -> pa.NativeFile:
        with self._naming_missing():
            return self._store.open(self._path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        """Opens a file for writing. It is uploaded only once whole, since a stream closed by an error is stored too."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as draft:
            yield draft  # type: ignore[misc]
            size = draft.seek(0, os.SEEK_END)
            draft.seek(0)
            with self._changing():
                self._store.write(self._path, draft, size)

    def _move(self, target: "RemotePath") -> None:
        """Moves a file. It replaces the target, and creates the target's folder."""
        with self._changing(), target._changing(), self._naming_missing():
            if self._identity[:2] == target._identity[:2]:
                self._store.move(self._path, target._path)
            else:
                self._store.stream(self._path, target._store, target._path)
                self._store.delete(self._path)

    def _remove_folder(self) -> None:
        """Deletes a folder with all that is in it. A missing folder is no error."""
        with self._changing(with_contents=True):
            self._store.delete_folder(self._path)

    @property
    def _identity(self) -> tuple[str, ...]:
        """The scheme, the host and the parts of the key. Aliases such as `s3a` and `s3` give the same."""
        return ALIASES.get(self._scheme, self._scheme), self._host, *self._key.parts

    @property
    def _filesystem(self) -> fs.FileSystem:
        return self._given or default_filesystem(*self._identity[:2])

    @property
    def _store(self) -> Store:
        return Store(self._filesystem, self._scheme)

    @property
    def _path(self) -> str:
        return filesystem_path(self._scheme, self._host, self._key, self._has_own_filesystem)

    def _at(self, key: PurePosixPath, listing: "_Listing | None" = None) -> "RemotePath":
        """Another path on the same host and filesystem."""
        other = object.__new__(RemotePath)
        vars(other).update(vars(self), _key=key, _listing=listing)
        return other

    @contextlib.contextmanager
    def _changing(self, with_contents: bool = False) -> Iterator[None]:
        """Wraps a change to this path, and then drops what listings said of it."""
        try:
            yield
        finally:  # A change that failed may be half made.
            _Listing.forget(self._identity, with_contents)

    @contextlib.contextmanager
    def _naming_missing(self) -> Iterator[None]:
        """Makes a FileNotFoundError name the whole URL."""
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def _ask(self, request: Callable[[], T]) -> T:
        """Makes a request with retries, and explains a failure to reach the store."""
        try:
            return retried(request, self, "reach")
        except (OSError, StoreError, pa.ArrowException) as error:
            cause = error.__cause__ if isinstance(error, StoreError) else error
            advice = "Check the keys and the endpoint in the environment, or give a RemotePath with a filesystem."
            if on_databricks():
                advice += " On Databricks, Python does not get Spark's access to a store: give a path in /Volumes."
            failure = StoreError if isinstance(error, StoreError) else SparkfeatError
            raise failure(f"Cannot reach {self}: {str(cause).rstrip('.')}. {advice}") from cause


class _Listing:
    """What a listing said of each path. It saves a request for each file, until this process changes the file."""

    _live: ClassVar["weakref.WeakSet[_Listing]"] = weakref.WeakSet()
    _lock = threading.Lock()

    def __init__(self, infos: dict[tuple[str, ...], fs.FileInfo]) -> None:
        self.infos = infos  # By `RemotePath._identity`.
        with self._lock:
            self._live.add(self)

    @classmethod
    def forget(cls, identity: tuple[str, ...], with_contents: bool) -> None:
        """Drops a path from every listing, with the folders above it, which can vanish with their last file."""
        above = [identity[:length] for length in range(1, len(identity))]
        with cls._lock:
            for listing in cls._live:
                stale = [*above, identity]
                if with_contents:
                    stale += [key for key in listing.infos if key[: len(identity)] == identity]
                for key in stale:
                    listing.infos.pop(key, None)
