"""The loss that a run minimises, which is that of the labels' tasks or the network's own, and a split's scores."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Weight
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import WEIGHT, Layout, Y
from sparkfeat.torch import TabularMLP
from sparkfeat.torch.outputs import batch_losses, outputs_by_label
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.report import label_score

_Form = Callable[[Any, dict[str, Any]], Any]  # One way to call a network's own loss, given the outputs and the batch.


class Objective(nn.Module):
    """A network with its loss. As a module it gives the loss of a batch, so a probe can tell when that changes.

    Attributes:
        is_own: Whether the loss is the user's code.
        leaves_out_own: Whether the network has such a loss, but the run began without it.
    """

    def __init__(self, network: nn.Module, layout: Layout, calls_own_loss: bool) -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        self._layout = layout
        method = getattr(network, "loss", None)
        is_stock = getattr(method, "__func__", None) is TabularMLP.loss
        has_own = callable(method) and not is_stock
        self._is_tabular = is_stock or isinstance(network, TabularMLP)
        self.is_own = has_own and calls_own_loss
        self.leaves_out_own = has_own and not calls_own_loss and not self._is_tabular
        self._form: _Form | None = None

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.of(self.network(batch), batch)

    def of(self, outputs: Any, batch: dict[str, Any]) -> Tensor:
        """The mean loss of a batch, for which the network gave `outputs`."""
        if self.is_own:
            return _scalar(self._own_loss(outputs, batch))
        if self._is_tabular:
            return self._method(outputs, batch)
        return torch.stack(list(batch_losses(self._layout, self._by_label(outputs, batch), batch).values())).sum()

    @property
    def _method(self) -> Callable[..., Tensor]:
        return self.network.loss  # type: ignore[return-value]

    def _by_label(self, outputs: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        return outputs_by_label(outputs, self._layout.targets, len(next(iter(batch.values()))))

    def _own_loss(self, outputs: Any, batch: dict[str, Any]) -> Any:
        """As with `TabularMLP.loss`, the second argument may be the batch or its labels. The first call finds which."""
        if self._form:
            return self._form(outputs, batch)
        errors = []
        for form in self._forms():
            try:
                loss = form(outputs, batch)
            except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
                errors.append(error)
            else:
                self._form = form
                return loss
        causes = "; ".join(f"{type(error).__name__}: {error}" for error in errors)
        raise SparkfeatError(
            f"The network's loss must take (outputs, batch) or (outputs, y), but it failed ({causes}). "
            "Mend it, or give it another name to train with the label's standard loss."
        ) from errors[0]

    def _forms(self) -> list[_Form]:
        method = self._method
        if isinstance(method, nn.Module):  # Such as nn.MSELoss, which would broadcast [rows, 1] against y [rows].
            return [lambda outputs, batch: method(*self._by_label(outputs, batch).values(), batch[Y]), method]
        if len(inspect.signature(method).parameters) == 1 and inspect.ismethod(method):
            return [lambda _, batch: method(batch), method]
        return [method, lambda outputs, batch: method(outputs, batch[Y])]


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        received = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise SparkfeatError(
            f"The network's loss must give a tensor of one number, but gave {received}. Take the mean."
        )
    return loss.reshape(())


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
