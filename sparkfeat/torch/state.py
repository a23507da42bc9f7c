"""Stores a tree of dicts, lists and tensors as a JSON document and one safetensors file.

The tensor file is named after its content and the document is replaced last, so a kill leaves the old state.
"""

import hashlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import safetensors.torch
from torch import Tensor

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.runs import WRITERS
from sparkfeat.fitted.storage import files_within
from sparkfeat.io.documents import Format, damaged, read_stored
from sparkfeat.io.files import Content
from sparkfeat.io.paths import Location
from sparkfeat.io.replacing import Replacement, replace_files

_TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{32}\.safetensors")


def write_state(path: Location, format_: Format, state: dict[str, Any], fitted: FittedFeatures | None = None) -> None:
    """Writes the document at `path`, and its tensors beside it. `fitted` goes into the folder `state["features"]`."""
    tensors: dict[str, Tensor] = {}
    tree = _flatten(state, "", tensors)
    content = safetensors.torch.save(tensors)
    tensor_file = _file_name(content)
    files: dict[str, Content] = {}
    if fitted:
        files = {f"{state['features']}/{name}": data for name, data in fitted.to_files().items()}
    files[tensor_file] = content
    files[path.name] = format_.dump({"tensors": tensor_file, "state": tree})
    replace_files(path, format_, partial(_files_of, path.parent), files)


def discard_state(path: Location, format_: Format) -> None:
    """Deletes the document, and then its tensors."""
    if path.exists():
        with Replacement(path, format_, partial(_files_of, path.parent)):
            path.unlink()


def _files_of(folder: Location, document: Mapping[str, Any]) -> list[str]:
    """Lists the files that a document refers to."""
    features = document["state"].get("features")
    feature_files = files_within(folder, features) if features else []
    return [document["tensors"], *feature_files]


def read_state(path: Location, format_: Format) -> dict[str, Any]:
    """Reads what `write_state` wrote, and checks the tensor file against the checksum in its name."""
    document = format_.parse(read_stored(path, WRITERS), path)
    name = document["tensors"]
    content = read_stored(path.with_name(name), WRITERS) if _TENSOR_FILE.fullmatch(name) else None
    if content is None or _file_name(content) != name:
        raise damaged(path.parent / name, "its content does not match its checksum")
    return _restore(document["state"], safetensors.torch.load(content))


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `value` as JSON values. Each tensor moves into `tensors`, and a reference takes its place."""
    if isinstance(value, Tensor):
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        tensors[name] = value.detach().cpu().contiguous().clone()
        return {"$tensor": name}
    if isinstance(value, dict):
        items = [(key, _flatten(child, f"{name}/{key}".lstrip("/"), tensors)) for key, child in value.items()]
        if all(isinstance(key, str) for key in value):
            return dict(items)
        return {"$items": items}  # JSON would turn an optimiser's integer keys into text.
    if isinstance(value, list | tuple):
        return [_flatten(child, f"{name}/{index}", tensors) for index, child in enumerate(value)]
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
        return tensors[value["$tensor"]].clone()
    items = value.get("$items", value.items())
    return {key: _restore(child, tensors) for key, child in items}


def _file_name(content: bytes) -> str:
    return f"tensors-{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
