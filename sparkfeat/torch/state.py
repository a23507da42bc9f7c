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
from sparkfeat.io.paths import Location
from sparkfeat.io.replacing import Replacement, replace_files

_TENSOR_FILE = re.compile(r"tensors-[0-9a-f]{32}\.safetensors")


def write_state(path: Location, format_: Format, state: dict[str, Any], fitted: FittedFeatures | None = None) -> None:
    """`path` is the document's. `fitted` goes into the folder that the state names under "features"."""
    tensors: dict[str, Tensor] = {}
    tree = _flatten(state, "", tensors)
    content = safetensors.torch.save(tensors)
    files = {f"{state['features']}/{name}": one for name, one in fitted.to_files().items()} if fitted else {}
    name = _file_name(content)
    files |= {name: content, path.name: format_.dump({"tensors": name, "state": tree})}
    replace_files(path, format_, partial(_files_of, path.parent), files)


def discard_state(path: Location, format_: Format) -> None:
    """Deletes the document, and then its tensors."""
    if path.exists():
        with Replacement(path, format_, partial(_files_of, path.parent)):
            path.unlink()


def _files_of(folder: Location, document: Mapping[str, Any]) -> list[str]:
    features = document["state"].get("features")
    return [document["tensors"], *(files_within(folder, features) if features else [])]


def read_state(path: Location, format_: Format) -> dict[str, Any]:
    document = format_.parse(read_stored(path, WRITERS), path)
    name = document["tensors"]
    if not _TENSOR_FILE.fullmatch(name) or _file_name(content := read_stored(path.with_name(name), WRITERS)) != name:
        raise damaged(path.parent / name, "its content does not match its checksum")
    return _restore(document["state"], safetensors.torch.load(content))


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        tensors[name] = value.detach().cpu().contiguous().clone()
        return {"$tensor": name}
    if isinstance(value, dict):
        items = [(key, _flatten(one, f"{name}/{key}".lstrip("/"), tensors)) for key, one in value.items()]
        return dict(items) if all(isinstance(key, str) for key in value) else {"$items": items}
    if isinstance(value, list | tuple):
        return [_flatten(one, f"{name}/{index}", tensors) for index, one in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise SparkfeatError(f"{name} is a {type(value).__name__}, which cannot be stored. Make it a tensor.")


def _restore(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_restore(one, tensors) for one in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]].clone()
    return {key: _restore(one, tensors) for key, one in value.get("$items", value.items())}


def _file_name(content: bytes) -> str:
    return f"tensors-{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
