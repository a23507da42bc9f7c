"""From a network's outputs to probabilities, or to values in a label's own units."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparkfeat.batch.layout import Layout
from sparkfeat.batch.outputs import Target
from sparkfeat.errors import SparkfeatError, listed


class Scores(nn.Module):
    """Runs the network, and checks and converts its outputs. They are float64, and a dict for several labels."""

    def __init__(self, network: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.network = network
        self._targets = layout.targets
        scales = [[target.spread, target.centre] for target in layout.targets.values()]
        self.register_buffer("_scales", torch.tensor(scales, dtype=torch.float64))

    def place_scales(self, device: torch.device) -> None:
        """An exported graph must have all its tensors on one device."""
        self.register_buffer("_scales", self.get_buffer("_scales").to(device))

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
            return outputs.sigmoid()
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
