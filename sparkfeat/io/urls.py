"""What a store's URL names: the kind of store, the filesystem that reaches it, and a path on that filesystem."""

import functools
import os
import re
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from sparkfeat.errors import SparkfeatError

URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}

_KINDS = {
    **dict.fromkeys(["s3", "s3a", "s3n"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["abfs", "abfss", "az", "wasb", "wasbs"], "azure"),
    **dict.fromkeys(["hdfs", "viewfs", "webhdfs"], "hdfs"),
}


def store_kind(scheme: str) -> str | None:
    """`s3`, `gcs`, `azure` or `hdfs`, for a URL's scheme or the type name of one of pyarrow's filesystems."""
    return _KINDS.get(scheme)


def filesystem_path(scheme: str, host: str, key: PurePosixPath, has_own_filesystem: bool) -> str:
    """The path as the filesystem spells it: absolute on HDFS, and from the bucket down in an object store."""
    kind = store_kind(scheme)
    if kind == "hdfs" or not host:
        return str(key)
    if kind == "azure":
        bucket = _azure_container(host, has_own_filesystem)
    elif kind in ("s3", "gcs"):
        bucket = host.rpartition("@")[2]  # As in gs://anonymous@bucket.
    else:
        bucket = host.partition("@")[0]
    return f"{bucket}{key}".strip("/")


def as_arrow(filesystem: Any) -> fs.FileSystem:
    """Wraps a filesystem from fsspec as one of pyarrow's. It does not import fsspec, which is optional."""
    if isinstance(filesystem, fs.FileSystem):
        return filesystem
    if not any(base.__name__ == "AbstractFileSystem" for base in type(filesystem).__mro__):
        raise SparkfeatError(f"filesystem must be one from pyarrow or fsspec, but is a {type(filesystem).__name__}.")
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem))


def default_filesystem(scheme: str, host: str) -> fs.FileSystem:
    """The filesystem for a URL that was given none, set up from the environment."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _connect(scheme, host, endpoint if scheme == "s3" else None)


def _azure_container(host: str, has_own_filesystem: bool) -> str:
    """The container that the host names. It is empty where the path begins with the container."""
    user, _, server = host.rpartition("@")
    if re.search(r"\.(dfs|blob)\.", server):  # Hadoop's container@account.dfs.core.windows.net, or only the account.
        return user
    if re.search(r"[.:]", server):  # pyarrow's account@host:port.
        return ""
    # pyarrow reads account@container. A filesystem that is given has its account, and the order is Hadoop's.
    return user if user and has_own_filesystem else server


@functools.cache
def _connect(scheme: str, host: str, endpoint: str | None) -> fs.FileSystem:
    """Makes a filesystem with pyarrow, or else with fsspec."""
    if endpoint:  # Given only the URL, pyarrow would ask Amazon for the bucket's region.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return fs.S3FileSystem(endpoint_override=endpoint, region=region)
    try:
        return fs.FileSystem.from_uri(f"{scheme}://{host}/")[0]
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = str(error).rstrip(".")
    try:
        from fsspec.core import url_to_fs

        return as_arrow(url_to_fs(f"{scheme}://{host}/")[0])
    except (ImportError, ValueError, OSError) as error:
        raise SparkfeatError(
            f"Neither pyarrow ({reason}) nor fsspec ({str(error).rstrip('.')}) can open {scheme}://{host}. "
            "Install the fsspec package for it, or give a RemotePath with a filesystem."
        ) from None
