"""Exports a module that takes a batch as a graph for any number of rows, with `torch.export` or as an ONNX file.

torch converts the network. `sparkfeat.onnx` then puts the encoding of raw columns, or checks of the ids, in front.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import PathLike, locate

_ONNX_BYTES = 2**31 - (16 << 20)  # A protobuf message stops at 2 GiB, and the graph needs some room too.
_OUTPUT = "prediction"
# torch.export would take a size of 0 or 1 for a constant.
_EXAMPLE_ROWS = 3
_EXAMPLE_STEPS = 5


def export(module: nn.Module, layout: Layout, device: torch.device) -> torch.export.ExportedProgram:
    """Exports the module with a free number of rows, and a free length for each sequence with no `max_length`."""
    free_axes = _free_axes(layout)
    names = {name for axes in free_axes.values() for name in axes.values()}
    dims = {name: torch.export.Dim(name) for name in names}
    shapes = {}
    for key, axes in free_axes.items():
        shapes[key] = {axis: dims[name] for axis, name in axes.items()}
    return torch.export.export(module, (example_batch(layout, device),), dynamic_shapes=(shapes,), strict=False)


def export_onnx(module: nn.Module, fitted: FittedFeatures, path: PathLike, raw: bool) -> None:
    if raw and torch.__version__ < (2, 4):  # type: ignore[operator]
        raise SparkfeatError(
            f"export_onnx(raw=True) needs ONNX opset 20, but torch {torch.__version__} writes at most opset 19. "
            "Install torch 2.4 or later, or export without raw=True."
        )
    require_extra("onnx", "onnx", "onnxscript")
    import onnx

    from sparkfeat.onnx.builder import OPSETS
    from sparkfeat.onnx.encode import add_batch_checks, encoding_model, with_encoding

    file = locate(path)
    encoding = encoding_model(fitted) if raw else None
    size = sum(weight.nbytes for weight in module.parameters()) + (encoding.ByteSize() if encoding else 0)
    if size > _ONNX_BYTES:
        raise SparkfeatError(
            f"The {'weights and vocabularies' if raw else 'weights'} take {size >> 20:,} MiB, and one ONNX file holds "
            "2 GiB. Give the result of export() to torch.onnx.export with external_data=True."
        )
    model = _network_model(module, fitted, OPSETS[""] if raw else None)
    if encoding:
        model = with_encoding(model, encoding)
    else:
        add_batch_checks(model, fitted._inputs.layout)
    onnx.helper.set_model_props(model, {"sparkfeat.fingerprint": fitted.fingerprint})
    write_whole(file, model.SerializeToString())


def _network_model(module: nn.Module, fitted: FittedFeatures, opset: int | None) -> Any:
    """The ONNX model that takes a batch."""
    import onnx

    layout = fitted._inputs.layout
    outputs = [f"{_OUTPUT}_{name}" for name in fitted.layout.targets] if fitted.layout.names_labels else [_OUTPUT]
    keys = [field.key for field in layout.fields]
    for name in set(outputs) & set(keys):
        raise SparkfeatError(f"The graph's output is called {name!r}, and so is a feature. Give that a name=.")
    device = torch.device("cpu")  # An ONNX graph has no devices, and a GPU's kernels need not have an ONNX form.
    if not all(weight.is_cpu for weight in module.parameters()):
        module = copy.deepcopy(module).to(device)
    options: dict[str, Any] = {"input_names": keys, "output_names": outputs, "opset_version": opset, "verbose": False}
    with tempfile.TemporaryDirectory() as folder:
        draft = str(Path(folder, "model.onnx"))
        if torch.__version__ >= (2, 6):  # type: ignore[operator]
            torch.onnx.export(export(module, layout, device), (), draft, dynamo=True, **options)
        else:
            axes = _free_axes(layout) | {name: {0: "rows"} for name in outputs}
            torch.onnx.export(module, (example_batch(layout, device), {}), draft, dynamic_axes=axes, **options)
        model = onnx.load(draft)
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold stack traces, with the paths of the machine that exported.
    return model


def _free_axes(layout: Layout) -> dict[str, dict[int, str]]:
    """Returns, for each batch key, a name for each axis whose size may change."""
    axes = {field.key: {0: "rows"} for field in layout.fields}
    numbers = {field.key: number for number, field in enumerate(layout.fields)}
    for padder in layout.sequences:
        if padder.steps.max_length is None:  # Lists that are in step have one length.
            leader = layout.input_sequences.get(padder.steps.in_step_with or "", padder)
            axes[padder.key][1] = f"steps_{numbers[leader.key]}"
    return axes


def example_batch(layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """Returns a batch of ones to trace the module with."""
    batch = {}
    for field in layout.fields:
        row_shape = [size or _EXAMPLE_STEPS for size in field.shape]
        ones = np.ones((_EXAMPLE_ROWS, *row_shape), field.dtype)
        batch[field.key] = torch.from_numpy(ones).to(device)
    return batch
