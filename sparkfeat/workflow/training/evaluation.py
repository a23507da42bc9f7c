"""Scores a network on every row of a split."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sparkfeat.batch.layout import WEIGHT
from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Weight
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.torch.losses import batch_losses
from sparkfeat.torch.scores import outputs_by_label
from sparkfeat.workflow.training.objective import Objective
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.scores import label_score


@dataclass
class _Outcomes:
    """What one rank found for one label, batch by batch."""

    loss_sum: float = 0.0
    predicted: list[np.ndarray] = field(default_factory=list)
    y: list[np.ndarray] = field(default_factory=list)


@torch.no_grad()
def evaluate(
    objective: Objective, fitted: FittedFeatures, batches: Iterable[dict[str, Any]], ranks: Ranks, split: str
) -> dict[str, float | None]:
    """Returns `rows`, `loss`, and one of `auc`, `accuracy` and `rmse`. Every rank gets the same figures.

    With several labels, `loss` is their sum, and each has `loss_NAME` and a score such as `auc_NAME`.
    For a network with a loss of its own, `loss` is that.
    """
    network = objective.network.eval()
    own_loss_sum = 0.0
    layout = fitted.layout
    outcomes = {name: _Outcomes() for name in layout.targets}
    row_weights = []
    for batch in batches:
        rows = len(next(iter(batch.values())))
        given = network(batch)
        outputs = outputs_by_label(given, layout.targets, rows)
        row_weights.append(batch[WEIGHT].cpu().numpy().astype(np.float64) if WEIGHT in batch else np.ones(rows))
        if objective.is_own and row_weights[-1].any():
            own_loss_sum += objective.of(given, batch).item() * float(row_weights[-1].sum())
        for name, batch_loss in batch_losses(layout, outputs, batch).items():
            target = layout.targets[name]
            prediction = target.likeliest(outputs[name]) if target.task == "multiclass" else outputs[name]
            outcomes[name].loss_sum += batch_loss.item() * float(row_weights[-1].sum())
            outcomes[name].predicted.append(prediction.cpu().numpy().copy())  # A view would keep every head's outputs.
            outcomes[name].y.append(batch[layout.label_keys[name]].cpu().numpy())

    weights_by_rank, outcomes_by_rank = zip(*ranks.gather((np.concatenate(row_weights), outcomes)), strict=True)
    weights = np.concatenate(weights_by_rank)
    if not weights.any():
        column = next(feature.columns[0] for feature in fitted.features if isinstance(feature, Weight))
        raise SparkfeatError(f"Weight {column!r} is 0 in every row of the {split} data. Mend that, and train again.")
    total_loss = 0.0
    scores: dict[str, float | None] = {}
    for name, target in layout.targets.items():
        found = [of_rank[name] for of_rank in outcomes_by_rank]
        loss = sum(outcome.loss_sum for outcome in found) / float(weights.sum())
        predicted = np.concatenate([part for outcome in found for part in outcome.predicted])
        y = np.concatenate([part for outcome in found for part in outcome.y])
        score_name, score = label_score(target, predicted, y, weights)
        scores |= {f"loss_{name}": loss, f"{score_name}_{name}": score} if layout.names_labels else {score_name: score}
        total_loss += loss
    if objective.is_own:
        total_loss = sum(ranks.gather(own_loss_sum)) / float(weights.sum())
    return {"rows": len(weights), "loss": total_loss, **scores}
