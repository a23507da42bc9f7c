"""The one place where a user's path becomes a place to read or write, for Python and for Spark alike."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.storage.remote import RemotePath
from sparkfeat.storage.stores import URL, on_databricks

PathLike = str | os.PathLike[str] | RemotePath
Location = Path | RemotePath

DBFS, VOLUMES, _WORKSPACE = Path("/dbfs"), Path("/Volumes"), Path("/Workspace")

_DBFS_FOLDERS = ("mnt", "FileStore", "databricks-datasets")  # Notebooks name these with no dbfs: before them.
_A_VOLUME = "a path in a Volume, as in /Volumes/catalog/schema/volume/folder"


def locate(path: PathLike) -> Location:
    """Turns a user's path into an absolute `Path` or a `RemotePath`.

    A path with no scheme is local, whatever Spark's default file system is.
    """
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
    plain = Path(text).expanduser().absolute()
    return _plain_on_databricks(plain) if on_databricks() else plain


def local_path(path: PathLike) -> Path:
    """Like `locate`, but refuses a path in a store."""
    location = locate(path)
    if not isinstance(location, Path):
        raise SparkfeatError(f"{location} must be on a local or mounted file system here. Give such a path.")
    return location


def spark_url(path: Location) -> str:
    """The same place for Spark, which would take a bare path to the cluster's default file system."""
    if isinstance(path, RemotePath):
        if path._has_own_filesystem:
            raise SparkfeatError(
                f"Spark cannot use the filesystem of {path}, and might take that URL for another place. "
                "Give Spark's Hadoop settings the same endpoint and keys, and pass the URL as text."
            )
        return str(path) if on_databricks() else re.sub("^s3:", "s3a:", str(path))
    if not on_databricks():
        return f"file://{path}"
    if path.is_relative_to(VOLUMES):
        return f"dbfs:/Volumes/{path.relative_to(VOLUMES)}"
    if path.is_relative_to(DBFS):
        return f"dbfs:/{path.relative_to(DBFS)}"
    if path.exists():
        warn_if_only_on_driver(path)
    return f"file://{path}"


def warn_if_only_on_driver(path: Location) -> None:
    """Warns on Databricks if Spark is given a path on the driver's disk.

    It is only a warning, because the cluster may have a single node, which cannot be told from here.
    """
    if not on_databricks() or not is_on_disk(path):
        return
    top = Path(*path.parts[:2])  # So that Python need not repeat the warning for each of a table's files.
    warn(
        f"On Databricks, {top} is on the driver's own disk. Spark can use it only on dedicated compute with a "
        f"single node. On other compute, give {_A_VOLUME}."
    )


def is_on_disk(path: Location) -> bool:
    """False for a store, also where Databricks mounts one so that its path looks local."""
    if isinstance(path, RemotePath):
        return False
    return not on_databricks() or not any(path.is_relative_to(mount) for mount in (VOLUMES, DBFS, _WORKSPACE))


def as_text(path: Location) -> str | None:
    """The text that `locate` turns back into this path. There is none for a path with its own filesystem."""
    return None if isinstance(path, RemotePath) and path._has_own_filesystem else str(path)


def spark_pattern(path: Location) -> str:
    """Like `spark_url`, with glob characters escaped for Spark's readers."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", spark_url(path))


def overlap(path: Location, other: Location) -> bool:
    """Whether two paths are the same, or one is inside the other."""
    first, second = path.resolve(), other.resolve()
    return first in (second, *second.parents) or second in first.parents


def _plain_on_databricks(path: Path) -> Path:
    """Keeps a path that means shared storage from becoming a new folder on a disk that ends with the cluster."""
    if path.is_relative_to(DBFS):
        return _mounted(f"dbfs:/{path.relative_to(DBFS)}")
    top = Path(*path.parts[:3])  # Such as /mnt/sales.
    if len(path.parts) < 2 or path.parts[1] not in _DBFS_FOLDERS or _is_folder(top):
        return path
    return _mounted(f"dbfs:{path}")


def _mounted(url: str) -> Path:
    """The local path at which Databricks mounts a `dbfs:` URL."""
    rest = url.removeprefix("dbfs:").lstrip("/")
    mount = DBFS
    top, _, below = rest.partition("/")
    if top == "Volumes":
        mount, rest = VOLUMES, below
    if not _is_folder(mount):
        raise SparkfeatError(
            f"{url} is {mount / rest} to Python, but this machine has no {mount}. "
            f"Databricks mounts {DBFS} only on dedicated compute, and {VOLUMES} on every kind with Unity Catalog. "
            f"Run there, and give {_A_VOLUME}."
        )
    return mount / rest


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # A mount that refuses this process is of no more use than none.
        return False
