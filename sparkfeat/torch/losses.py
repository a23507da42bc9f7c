"""The loss of each label."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from sparkfeat.batch.layout import WEIGHT, Layout

_FUNCTIONS = {
    "binary": functional.binary_cross_entropy_with_logits,
    "multiclass": functional.cross_entropy,
    "multilabel": functional.binary_cross_entropy_with_logits,
    "regression": functional.mse_loss,
}


def label_loss(task: str, outputs: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    """The mean over the rows, weighted if there is a `weight` [rows]. Rows that all weigh nothing give 0."""
    function = _FUNCTIONS[task]
    y = y.to(outputs.device)
    if weight is None:
        return function(outputs, y)  # type: ignore[operator]
    losses = function(outputs, y, reduction="none")  # type: ignore[operator]
    by_row = losses.mean(1) if task == "multilabel" else losses
    weight = weight.to(outputs.device)
    shares = weight / weight.sum().clamp(min=torch.finfo(torch.float32).tiny)
    return (by_row * shares).sum()


def batch_losses(layout: Layout, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the label's name, as `outputs` are."""
    return {
        name: label_loss(target.task, outputs[name].float(), batch[layout.label_keys[name]], batch.get(WEIGHT))
        for name, target in layout.targets.items()
    }
