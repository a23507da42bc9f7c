"""What becomes of a network's outputs.

`Scores` checks their shapes, and turns them into probabilities or into values in a label's own units. It is the module
that `Predictor` runs and exports. `result_of` and `concatenate` then make the predictions of all rows from the scores
of each batch. In training, `label_loss` compares the outputs with the labels.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.features.outputs import Target
from sparkfeat.fitted.layout import MAX_PADDING_BYTES, WEIGHT, Layout

NO_LABEL = ""  # What stands for a label's name in the results of a network that has none.

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "binary": functional.binary_cross_entropy_with_logits,
    "multiclass": functional.cross_entropy,
    "multilabel": functional.binary_cross_entropy_with_logits,
    "regression": functional.mse_loss,
}


class Scores(nn.Module):
    """Runs the network, and checks and converts its outputs. They are float64, and a dict for several labels."""

    def __init__(self, network: nn.Module, layout: Layout, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self._targets = layout.targets
        scales = [[target.spread, target.centre] for target in layout.targets.values()]
        # An exported graph must have all its tensors on one device.
        self.register_buffer("_scales", torch.tensor(scales, dtype=torch.float64, device=device))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        rows = next(iter(batch.values())).shape[0]
        outputs = self.network(batch)
        if not self._targets:
            return _checked(outputs, rows, None).double()
        by_label = outputs_by_label(outputs, self._targets, rows)
        scores = {name: self._convert(index, values) for index, (name, values) in enumerate(by_label.items())}
        return scores if len(scores) > 1 else scores.popitem()[1]

    def _convert(self, index: int, outputs: Tensor) -> Tensor:
        target = list(self._targets.values())[index]
        outputs = outputs.double()
        if target.task in ("binary", "multilabel"):
            return 1 / (1 + (-outputs).exp())  # The last bit of `sigmoid` depends on the position, which breaks ties.
        if target.task == "multiclass":
            return outputs.softmax(-1)
        spread, centre = self.get_buffer("_scales")[index].to(outputs.device)
        return outputs * spread + centre


def outputs_by_label(outputs: Any, targets: Mapping[str, Target], rows: int) -> dict[str, Tensor]:
    """Checks what a network gave for one or more labels."""
    if len(targets) == 1:
        outputs = dict.fromkeys(targets, outputs)
    if not isinstance(outputs, Mapping) or not outputs.keys() >= targets.keys():
        received = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise SparkfeatError(
            f"The network must give a dict with a tensor for each of the labels {listed(targets)}, but gave "
            f"{received}. Wrap it in a module that does."
        )
    return {name: _checked(outputs[name], rows, target) for name, target in targets.items()}


def _checked(outputs: Any, rows: int, target: Target | None) -> Tensor:
    """Checks the shape of the outputs for one label, or for none. One value may come with a last axis of 1."""
    classes = target.classes if target and target.task in ("multiclass", "multilabel") else None
    axes = ["rows", "steps"] if target and target.per_step else ["rows"]
    if classes:
        axes.append(str(classes))
    if not isinstance(outputs, Tensor) or outputs.ndim == 0:
        raise _wrong_outputs(axes, f"a {type(outputs).__name__}", target)

    if target and not classes and outputs.ndim == len(axes) + 1 and outputs.shape[-1] == 1:
        outputs = outputs.squeeze(-1)
    has_rows = outputs.shape[0] == rows
    has_axes = target is None or outputs.ndim == len(axes)
    has_classes = not classes or outputs.shape[-1] == classes
    if not (has_rows and has_axes and has_classes):
        raise _wrong_outputs(axes, f"{list(outputs.shape)} for {rows} rows", target)
    return outputs


def _wrong_outputs(axes: list[str], received: str, target: Target | None) -> SparkfeatError:
    way_out = "Wrap it in a module that does."
    if target:
        way_out = (
            f"That is for the label {target.name!r}. Wrap it in a module that does, or for a tower select no label."
        )
    return SparkfeatError(
        f"The network must give a tensor of the shape [{', '.join(axes)}], but gave {received}. {way_out}"
    )


class Result(NamedTuple):
    """What a network gave for one label."""

    prediction: np.ndarray
    probabilities: np.ndarray | None


def result_of(scores: np.ndarray, target: Target | None, with_probabilities: bool) -> Result:
    """The prediction of a multiclass label is still the index of its class."""
    if target is None or not target.classes:
        return Result(scores, None)
    prediction = target.likeliest(scores) if target.task == "multiclass" else scores
    if not with_probabilities:
        return Result(prediction, None)
    return Result(prediction, np.stack([1 - scores, scores], axis=-1) if target.task == "binary" else scores)


def require_finite(scores: np.ndarray, rows_before: int) -> None:
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        index = tuple(np.argwhere(~is_finite)[0])
        raise SparkfeatError(
            f"The network gave {scores[index]} for row {rows_before + index[0]}. "
            "Check that row for an extreme number, and the weights for NaN."
        )


def concatenate(parts: list[np.ndarray]) -> np.ndarray:
    """Joins the outputs of the batches. Outputs with an axis of steps are padded with zeros to the longest."""
    if len(parts) == 1:
        return parts[0]
    row_shape = np.max([part.shape[1:] for part in parts], axis=0)
    shape = (sum(map(len, parts)), *row_shape)
    padding = math.prod(shape) - sum(part.size for part in parts)
    if padding * parts[0].itemsize > MAX_PADDING_BYTES:
        raise SparkfeatError(
            f"The outputs for each step would have the shape {list(map(int, shape))}, with over "
            f"{MAX_PADDING_BYTES >> 20:,} MiB of padding. Predict the long rows by themselves, or set max_length."
        )
    joined = np.zeros(shape, parts[0].dtype)
    start = 0
    for part in parts:
        rows = slice(start, start + len(part))
        other_axes = [slice(size) for size in part.shape[1:]]
        joined[(rows, *other_axes)] = part
        start += len(part)
    return joined


def label_loss(task: str, outputs: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    """The mean over the rows, weighted if there is a `weight` [rows]. Rows that all weigh nothing give 0."""
    function = _LOSSES[task]
    y = y.to(outputs.device)
    if weight is None:
        return function(outputs, y)
    losses = function(outputs, y, reduction="none")
    return weighted_mean(losses.mean(1) if task == "multilabel" else losses, weight)


def weighted_mean(by_row: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return by_row.mean()
    weight = weight.to(by_row.device)
    shares = weight / weight.sum().clamp(min=torch.finfo(torch.float32).tiny)
    return (by_row * shares).sum()


def batch_losses(layout: Layout, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The loss of each label, by its name."""
    return {
        name: label_loss(target.task, outputs[name].float(), batch[layout.label_keys[name]], batch.get(WEIGHT))
        for name, target in layout.targets.items()
    }
