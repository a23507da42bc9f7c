"""A safetensors file that is named after its content, and the two ways to open it: by reading, and by mapping."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.runs import WRITERS
from sparkfeat.io.documents import damaged, read_stored, reading_stored
from sparkfeat.io.files import open_arrow, read_chunks
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import retried
from sparkfeat.mapped.fetching import damaged_copy, local_copy

_NAME = re.compile(r"tensors-[0-9a-f]{32}\.safetensors")


def file_name(content: bytes) -> str:
    return _name(hashlib.sha256(content).hexdigest())


def read_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """Each tensor has memory of its own."""
    path = _path(folder, name)
    content = read_stored(path, WRITERS)
    if file_name(content) != name:
        raise _mismatch(path)
    tensors = safetensors.torch.load(content)
    del content
    return {key: tensors.pop(key).clone() for key in list(tensors)}


def map_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """The processes of a machine share these tensors. A write to one copies its page, and never reaches the file."""
    path = _path(folder, name)
    with reading_stored(path, WRITERS):
        local = local_copy(path, _Checked(path), retried(lambda: _size(path), path))
        try:
            for _ in _Checked(local).chunks():
                pass
        except SparkfeatError:
            if local == path:
                raise
            raise damaged_copy(local, path) from None
        return safetensors.torch.load_file(local)


@dataclass(frozen=True)
class _Checked:
    path: Location

    def chunks(self) -> Iterator[bytes]:
        """Raises after the last chunk if the content does not match the file's name."""
        digest = hashlib.sha256()
        with reading_stored(self.path, WRITERS):  # Or it would pass for a failure to write the copy.
            for chunk in read_chunks(self.path):
                digest.update(chunk)
                yield chunk
        if _name(digest.hexdigest()) != self.path.name:
            raise _mismatch(self.path)


def _size(path: Location) -> int:
    """Unlike a store's listing, it raises for a missing file."""
    with open_arrow(path) as file:
        return int(file.size())


def _path(folder: Location, name: str) -> Location:
    if not _NAME.fullmatch(name):
        raise _mismatch(folder / name)
    return folder / name


def _name(digest: str) -> str:
    return f"tensors-{digest[:32]}.safetensors"


def _mismatch(path: Location) -> SparkfeatError:
    return damaged(path, "its content does not match its checksum")
