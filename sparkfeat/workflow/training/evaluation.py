"""Scores a network on every row of a split."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from sparkfeat.batch.layout import Y
from sparkfeat.fitted import FittedFeatures
from sparkfeat.torch import TabularMLP
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.scores import area_under_curve


@torch.no_grad()
def evaluate(
    network: TabularMLP, fitted: FittedFeatures, batches: Iterable[dict[str, Any]], ranks: Ranks
) -> dict[str, float | None]:
    """`rows`, `loss`, and `auc`, `accuracy` or `rmse` by the task. Every rank gets the same figures."""
    network.eval()
    total, predictions, labels = 0.0, [], []
    for batch in batches:
        outputs = network(batch)
        total += network.loss(outputs, batch[Y]).item() * len(outputs)
        predictions.append((outputs.argmax(-1) if network.task == "multiclass" else outputs).cpu().numpy())
        labels.append(batch[Y].cpu().numpy())
    totals, *arrays = zip(*ranks.gather((total, np.concatenate(predictions), np.concatenate(labels))), strict=True)
    predicted, y = map(np.concatenate, arrays)
    scores: dict[str, float | None] = {"rows": len(y), "loss": sum(totals) / len(y)}
    if network.task == "binary":
        scores["auc"] = area_under_curve(predicted, y)
    elif network.task == "multiclass":
        scores["accuracy"] = float(np.mean(predicted == y))
    else:
        scores["rmse"] = float(np.sqrt(np.mean((fitted.decode_label(predicted) - fitted.decode_label(y)) ** 2)))
    return scores
