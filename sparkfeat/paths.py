"""The one place where a user's path becomes a place to read or write."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from sparkfeat.errors import SparkfeatError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")


def local_path(path: PathLike) -> Path:
    """Takes a plain path, a Path or a `file:` URL, and returns an absolute Path."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SparkfeatError(f"A path must be text or a Path, but is {path!r}.")
    text = os.fspath(path)
    if local := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", text, re.DOTALL):
        text = unquote(local[1])
    elif _URL.match(text):
        raise SparkfeatError(
            f"{text!r} is not on a local or mounted file system. "
            "Mount the store and give the mounted path, such as /dbfs/... or /Volumes/..."
        )
    return Path(text).expanduser().absolute()


def write_whole(path: Path, content: bytes) -> None:
    with writing_whole(path) as file:
        file.write(content)


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """Opens a file so that a reader, or a kill, finds either the old content or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise SparkfeatError(f"Cannot write {path}: {error.strerror}. Choose a writable folder.") from error
    finally:
        if draft.exists():
            draft.unlink()
