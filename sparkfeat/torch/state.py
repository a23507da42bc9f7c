"""Stores a tree of dicts, lists and tensors as a JSON document and one safetensors file.

`{"epoch": 3, "bias": tensor}` becomes `{"epoch": 3, "bias": {"$tensor": "bias"}}`, and the tensor goes into the file.
That file is named after its checksum, and the document is replaced last, so a kill leaves the old state. The file is
either read, or mapped so that the processes of a machine share it. Tied weights are in it once.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.runs import WRITERS
from sparkfeat.fitted.storage import files_within
from sparkfeat.storage.commit import Replacement, read_standing, replace_files
from sparkfeat.storage.files import Content, Format, damaged, open_arrow, read_chunks, read_stored, reading_stored
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import retried
from sparkfeat.vocabulary.mapped_file import damaged_copy, local_copy

_TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{32}\.safetensors")


def write_state(
    path: Location, format_: Format, state: dict[str, Any], fitted: FittedFeatures | None = None, **fields: Any
) -> None:
    """Writes the document at `path`, and its tensors beside it. `fitted` goes into the folder `state["features"]`.

    `fields` are JSON values, which the document holds as they are, beside the state.
    """
    tensors: dict[str, Tensor] = {}
    tree = _flatten(state, "", tensors, {})
    content = safetensors.torch.save(_unshared(tensors))
    tensor_file = _file_name(hashlib.sha256(content).hexdigest())
    files: dict[str, Content] = {}
    if fitted:
        files = {f"{state['features']}/{name}": data for name, data in fitted._to_files().items()}
    files[tensor_file] = content
    files[path.name] = format_.dump({"tensors": tensor_file, "state": tree, **fields})
    replace_files(path, format_, partial(files_of, path.parent), files)
    if fitted:
        fitted._follow_copies(path.parent / state["features"])


def discard_state(path: Location, format_: Format) -> None:
    """Deletes the document, and then its tensors."""
    if path.exists():
        with Replacement(path, format_, partial(files_of, path.parent)):
            path.unlink()


def read_state(path: Location, format_: Format) -> dict[str, Any]:
    """Reads what `write_state` wrote, and checks the tensor file against the checksum in its name."""
    return read_standing(path, lambda: with_tensors(path, read_document(path, format_), is_mapped=False))


def read_document(path: Location, format_: Format) -> dict[str, Any]:
    """Its `state` has references in place of the tensors."""
    return format_.parse(read_stored(path, WRITERS), path)


def with_tensors(path: Location, document: Mapping[str, Any], is_mapped: bool) -> dict[str, Any]:
    """The state of the document at `path`."""
    open_tensors = _map_tensors if is_mapped else _read_tensors
    return _restore(document["state"], open_tensors(path.parent, document["tensors"]))


def is_same_state(first: dict[str, Any], second: dict[str, Any]) -> bool:
    ours: dict[str, Tensor] = {}
    theirs: dict[str, Tensor] = {}
    if _flatten(first, "", ours, {}) != _flatten(second, "", theirs, {}):
        return False
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as the parts of one table do. Only those are copied."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        name: tensor.clone() if users[tensor.untyped_storage().data_ptr()] > 1 else tensor
        for name, tensor in tensors.items()
    }


def _flatten(value: Any, name: str, tensors: dict[str, Tensor], names: dict[tuple, str]) -> Any:
    """Returns `value` as JSON values. Each tensor moves into `tensors`, and a reference takes its place.

    `names` has the first name of each view of memory, to which any later tensor with the same view refers.
    """
    if isinstance(value, Tensor):
        view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        first = names.setdefault(view, name) if value.numel() else name
        if first == name:
            tensors[name] = value.detach().cpu().contiguous()
        return {"$tensor": first}
    if isinstance(value, dict):
        items = [(key, _flatten(child, f"{name}/{key}".lstrip("/"), tensors, names)) for key, child in value.items()]
        if all(isinstance(key, str) for key in value):
            return dict(items)
        return {"$items": items}  # JSON would turn an optimiser's integer keys into text.
    if isinstance(value, list | tuple):
        return [_flatten(child, f"{name}/{index}", tensors, names) for index, child in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise SparkfeatError(f"{name} is a {type(value).__name__}, which cannot be stored. Make it a tensor.")


def _restore(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Undoes `_flatten`."""
    if isinstance(value, list):
        return [_restore(child, tensors) for child in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]]
    items = value.get("$items", value.items())
    return {key: _restore(child, tensors) for key, child in items}


def files_of(folder: Location, document: Mapping[str, Any]) -> list[str]:
    """Lists the files that a document refers to."""
    features = document["state"].get("features")
    feature_files = files_within(folder, features) if features else []
    return [document["tensors"], *feature_files]


def _read_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """Each tensor has memory of its own."""
    path = _tensor_path(folder, name)
    content = read_stored(path, WRITERS)
    if _file_name(hashlib.sha256(content).hexdigest()) != name:
        raise _mismatch(path)
    tensors = safetensors.torch.load(content)
    del content
    return {key: tensors.pop(key).clone() for key in list(tensors)}


def _map_tensors(folder: Location, name: str) -> dict[str, Tensor]:
    """The processes of a machine share these tensors. A write to one copies its page, and never reaches the file."""
    path = _tensor_path(folder, name)
    with reading_stored(path, WRITERS):
        local = local_copy(path, _CheckedFile(path), retried(lambda: _size(path), path))
        try:
            for _ in _CheckedFile(local).chunks():
                pass
        except SparkfeatError:
            if local == path:
                raise
            raise damaged_copy(local, path) from None
        return safetensors.torch.load_file(local)


@dataclass(frozen=True)
class _CheckedFile:
    path: Location

    def chunks(self) -> Iterator[bytes]:
        """Raises after the last chunk if the content does not match the file's name."""
        digest = hashlib.sha256()
        with reading_stored(self.path, WRITERS):  # Or it would pass for a failure to write the copy.
            for chunk in read_chunks(self.path):
                digest.update(chunk)
                yield chunk
        if _file_name(digest.hexdigest()) != self.path.name:
            raise _mismatch(self.path)


def _size(path: Location) -> int:
    """Unlike a store's listing, it raises for a missing file."""
    with open_arrow(path) as file:
        return int(file.size())


def _file_name(sha256: str) -> str:
    return f"tensors-{sha256[:32]}.safetensors"


def _tensor_path(folder: Location, name: str) -> Location:
    if not _TENSOR_FILE.fullmatch(name):
        raise _mismatch(folder / name)
    return folder / name


def _mismatch(path: Location) -> SparkfeatError:
    return damaged(path, "its content does not match its checksum")
