"""The one place where a user's path becomes a place to read or write, for Python and for Spark alike."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sparkfeat.errors import SparkfeatError
from sparkfeat.remote import URL, RemotePath

PathLike = str | os.PathLike[str] | RemotePath
Location = Path | RemotePath

DBFS, VOLUMES = Path("/dbfs"), Path("/Volumes")


def locate(path: PathLike) -> Location:
    """A path with no scheme is local, whatever Spark's default file system is. A local result is absolute."""
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SparkfeatError(f"A path must be text, a Path or a RemotePath, but is {path!r}.")
    text = os.fspath(path)
    if local := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", text, re.DOTALL):
        return Path(unquote(local[1]))
    if text.startswith("dbfs:/"):
        return _mounted(text)
    if URL.fullmatch(text) and not text.startswith("file:"):
        return RemotePath(text)
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise SparkfeatError(
            f"{text!r} is neither a local path nor a whole URL. Write it as in file:///folder or s3://bucket/folder, "
            "as text: a Path drops the second slash."
        )
    return Path(text).expanduser().absolute()


def local_path(path: PathLike) -> Path:
    found = locate(path)
    if not isinstance(found, Path):
        raise SparkfeatError(f"{found} must be on a local or mounted file system here. Give such a path.")
    return found


def spark_url(path: Location) -> str:
    """The same place for Spark, which would take a bare path to the cluster's default file system."""
    on_databricks = "DATABRICKS_RUNTIME_VERSION" in os.environ
    if isinstance(path, RemotePath):
        if path.has_own_filesystem:
            raise SparkfeatError(
                f"Spark cannot use the filesystem of {path}, and might take that URL for another place. "
                "Give Spark's Hadoop settings the same endpoint and keys, and pass the URL as text."
            )
        return str(path) if on_databricks else re.sub("^s3:", "s3a:", str(path))
    if on_databricks and path.is_relative_to(VOLUMES):
        return f"dbfs:/Volumes/{path.relative_to(VOLUMES)}"
    if on_databricks and path.is_relative_to(DBFS):
        return f"dbfs:/{path.relative_to(DBFS)}"
    return f"file://{path}"


def spark_pattern(path: Location) -> str:
    """For Spark's readers, which take brackets and stars for a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", spark_url(path))


def overlap(one: Location, other: Location) -> bool:
    """Whether one is the other, or is inside it."""
    first, second = one.resolve(), other.resolve()
    return first in (second, *second.parents) or second in first.parents


def _mounted(url: str) -> Path:
    rest = url.removeprefix("dbfs:").lstrip("/")
    first, _, others = rest.partition("/")
    mount, rest = (VOLUMES, others) if first == "Volumes" else (DBFS, rest)
    if not mount.is_dir():
        raise SparkfeatError(
            f"{url} is {mount / rest} to Python, but this machine has no {mount}. "
            "Run on Databricks compute that mounts it, or give another path."
        )
    return mount / rest
