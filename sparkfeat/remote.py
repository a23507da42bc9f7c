"""Paths in object stores and HDFS, with the part of `pathlib.Path`'s interface that sparkfeat uses."""

import contextlib
import errno
import functools
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal

import pyarrow as pa
from pyarrow import fs

from sparkfeat.errors import SparkfeatError

URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)

_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
_ROOTED = ("hdfs", "viewfs", "webhdfs")  # Their URLs name a server, where the others name a bucket.
_OBJECT_STORES = ("s3", "gs", "abfs", "abfss")  # An object appears whole or not at all.
_SPOOL_BYTES = 64 << 20


@functools.total_ordering
class RemotePath:
    """A URL such as `s3://bucket/run`, with the filesystem that reaches it. It goes wherever a path does.

    Args:
        filesystem: One from pyarrow or fsspec. It travels to Spark's executors, with any keys that it was given.
            By default, pyarrow or fsspec makes one from the URL and the environment.
    """

    def __init__(self, url: str, filesystem: Any = None) -> None:
        if not isinstance(url, str) or not (parts := URL.fullmatch(url)):
            raise SparkfeatError(f"A RemotePath needs a URL such as 's3://bucket/folder', but got {url!r}.")
        self.scheme, self._host, self._key = parts[1].lower(), parts[2], PurePosixPath("/", parts[3].lstrip("/"))
        self._given = None if filesystem is None else _as_arrow(filesystem)
        self._listed: fs.FileInfo | None = None  # It saves a request for each file of a listing.

    def __str__(self) -> str:
        return f"{self.scheme}://{self._host}{self._key}".removesuffix("/")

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
        return {**vars(self), "_listed": None}

    # What follows is not part of the public interface.

    name = property(lambda self: self._key.name)
    stem = property(lambda self: self._key.stem)
    suffix = property(lambda self: self._key.suffix)
    suffixes = property(lambda self: self._key.suffixes)
    parts = property(lambda self: self._key.parts)

    @property
    def has_own_filesystem(self) -> bool:
        return self._given is not None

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
        return bool(self.info.type != fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self.info.type == fs.FileType.File)

    def is_dir(self) -> bool:
        return bool(self.info.type == fs.FileType.Directory)

    @property
    def info(self) -> fs.FileInfo:
        with self._reaching():
            return self._listed or self._filesystem.get_file_info(self._path)

    def iterdir(self, recursive: bool = False) -> list["RemotePath"]:
        with self._reaching():
            found = self._filesystem.get_file_info(fs.FileSelector(self._path, True, recursive))
        start = len(self._path.strip("/"))
        children = [(info.path.strip("/")[start:].lstrip("/"), info) for info in found]
        return [self._at(self._key / name, info) for name, info in children if name]

    def open_arrow(self) -> pa.NativeFile:
        try:
            return self._filesystem.open_input_file(self._path)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(self.open_arrow())

    def read_bytes(self) -> bytes:
        with self.open_arrow() as file:
            return bytes(file.read())

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Nothing is sent until the content is whole, since closing a stream after an error would still store it."""
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            yield spool  # type: ignore[misc]
            spool.seek(0)
            is_direct = self._identity[0] in _OBJECT_STORES and self._filesystem.type_name not in ("local", "subtree")
            target = self if is_direct else self.with_name(f".{self.name}.{uuid.uuid4().hex}.tmp")
            if not is_direct:
                self._filesystem.create_dir(self.parent._path)
            with self._filesystem.open_output_stream(target._path, compression=None) as stream:
                shutil.copyfileobj(spool, stream, 8 << 20)
        if not is_direct:
            target.move(self)

    def move(self, target: "RemotePath") -> None:
        if self.scheme in _ROOTED:
            self._filesystem.create_dir(target.parent._path)
            target.unlink(missing_ok=True)  # HDFS renames onto no file.
        self._filesystem.move(self._path, target._path)

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self._filesystem.delete_file(self._path)

    def remove_folder(self) -> None:
        self._filesystem.delete_dir(self._path)

    @property
    def _identity(self) -> tuple[str, str, tuple[str, ...]]:
        return _ALIASES.get(self.scheme, self.scheme), self._host, self._key.parts

    @property
    def _filesystem(self) -> fs.FileSystem:
        return self._given or _default_filesystem(*self._identity[:2])

    @property
    def _path(self) -> str:
        """As the filesystem spells it. Azure's host is `container@account`."""
        if self.scheme in _ROOTED or not self._host:
            return str(self._key)
        return f"{self._host.partition('@')[0]}{self._key}".removesuffix("/")

    def _at(self, key: PurePosixPath, listed: fs.FileInfo | None = None) -> "RemotePath":
        other = object.__new__(RemotePath)
        vars(other).update(vars(self), _key=key, _listed=listed)
        return other

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise SparkfeatError(
                f"Cannot reach {self}: {str(error).rstrip('.')}. Check the keys and the endpoint in the environment, "
                "or give a RemotePath with a filesystem."
            ) from None


def _as_arrow(filesystem: Any) -> fs.FileSystem:
    if isinstance(filesystem, fs.FileSystem):
        return filesystem
    if not any(base.__name__ == "AbstractFileSystem" for base in type(filesystem).__mro__):
        raise SparkfeatError(f"filesystem must be one from pyarrow or fsspec, but is a {type(filesystem).__name__}.")
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem))


def _default_filesystem(scheme: str, host: str) -> fs.FileSystem:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _connect(scheme, host, endpoint if scheme == "s3" else None)


@functools.cache
def _connect(scheme: str, host: str, endpoint: str | None) -> fs.FileSystem:
    if endpoint:  # Given only the URL, pyarrow would ask Amazon for the bucket's region.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return fs.S3FileSystem(endpoint_override=endpoint, region=region)
    try:
        return fs.FileSystem.from_uri(f"{scheme}://{host}/")[0]
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = str(error).rstrip(".")
    try:
        from fsspec.core import url_to_fs

        return _as_arrow(url_to_fs(f"{scheme}://{host}/")[0])
    except (ImportError, ValueError, OSError) as error:
        raise SparkfeatError(
            f"Neither pyarrow ({reason}) nor fsspec ({str(error).rstrip('.')}) can open {scheme}://{host}. "
            "Install the fsspec package for it, or give a RemotePath with a filesystem."
        ) from None
