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
    """Returns `rows`, `loss`, and one of `auc`, `accuracy` and `rmse`. Every rank gets the same figures."""
    network.eval()
    loss_sum = 0.0
    predictions, labels = [], []
    for batch in batches:
        outputs = network(batch)
        loss_sum += network.loss(outputs, batch[Y]).item() * len(outputs)
        prediction = outputs.argmax(-1) if network.task == "multiclass" else outputs
        predictions.append(prediction.cpu().numpy())
        labels.append(batch[Y].cpu().numpy())

    by_rank = ranks.gather((loss_sum, np.concatenate(predictions), np.concatenate(labels)))
    loss_sums, predictions_by_rank, labels_by_rank = zip(*by_rank, strict=True)
    predicted = np.concatenate(predictions_by_rank)
    y = np.concatenate(labels_by_rank)

    scores: dict[str, float | None] = {"rows": len(y), "loss": sum(loss_sums) / len(y)}
    if network.task == "binary":
        scores["auc"] = area_under_curve(predicted, y)
    elif network.task == "multiclass":
        scores["accuracy"] = float(np.mean(predicted == y))
    else:
        errors = fitted.decode_label(predicted) - fitted.decode_label(y)
        scores["rmse"] = float(np.sqrt(np.mean(errors**2)))
    return scores
