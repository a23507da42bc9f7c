"""The loss that a run minimises, which is that of the labels' tasks or the user's, and a split's scores."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.features import Weight
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import WEIGHT, Layout, Y
from sparkfeat.torch import TabularEnsemble, TabularMLP
from sparkfeat.torch.outputs import batch_losses, outputs_by_label, weighted_mean
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.report import label_score
from sparkfeat.workflow.training.stopping import Stopping

Loss = Callable[[Any, Any], Tensor]
_Form = Callable[[Any, dict[str, Any]], Any]  # One way to call the user's loss, given the outputs and the batch.


def require_loss(loss: Any) -> None:
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise SparkfeatError(f"loss must be a function or a module, such as nn.L1Loss(), but is {loss!r:.80}.")
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise SparkfeatError(
            "loss has parameters, which would be neither trained nor saved. Make it the `loss` of your own network."
        )


class Objective(nn.Module):
    """A network with its loss. As a module it gives the loss of a batch, so a probe can tell when that changes.

    Attributes:
        is_own: Whether the loss is the user's code: a given one, or else the network's method.
        name: What a message calls that.
        leaves_out_own: Whether the network has such a loss, but the run began without it.
    """

    def __init__(self, network: nn.Module, layout: Layout, calls_own_loss: bool, given: Loss | None = None) -> None:
        super().__init__()
        self.network = network
        self.training = network.training
        self._layout = layout
        method = getattr(network, "loss", None)
        is_stock = getattr(method, "__func__", None) is TabularMLP.loss
        has_own = callable(method) and not is_stock
        self._is_tabular = is_stock or isinstance(network, TabularMLP)
        self.is_own = given is not None or (has_own and calls_own_loss)
        self.leaves_out_own = has_own and not self.is_own and not self._is_tabular
        self.name = "The network's loss" if given is None else "The given loss"
        if isinstance(given, nn.Module):
            given.to(next(network.parameters(), torch.empty(0)).device)
            if layout.weights and _averages_rows(given):
                given = copy.copy(given)
                given.reduction = "none"  # type: ignore[assignment]
        self._given = given
        self._form: _Form | None = None

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.of(self.network(batch), batch)

    def of(self, outputs: Any, batch: dict[str, Any]) -> Tensor:
        """The mean loss of a batch, for which the network gave `outputs`."""
        if self._given is not None:
            return torch.stack([self._scalar(self._own_loss(own, batch)) for own in self._by_member(outputs)]).mean()
        if self.is_own:
            return self._scalar(self._own_loss(outputs, batch))
        if self._is_tabular:
            return self._method(outputs, batch)
        return torch.stack(list(batch_losses(self._layout, self._by_label(outputs, batch), batch).values())).sum()

    @property
    def _method(self) -> Callable[..., Tensor]:
        return self.network.loss  # type: ignore[return-value]

    def _by_label(self, outputs: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        return outputs_by_label(outputs, self._layout.targets, len(next(iter(batch.values()))))

    def _by_member(self, outputs: Any) -> list[Any]:
        """In training an ensemble gives all its members' outputs, which a loss would broadcast against y."""
        network = getattr(self.network, "_orig_mod", self.network)  # Inside torch.compile's wrapper.
        if not (isinstance(network, TabularEnsemble) and network.training):
            return [outputs]
        if isinstance(outputs, Mapping):
            return [dict(zip(outputs, own, strict=True)) for own in zip(*outputs.values(), strict=True)]
        return list(outputs)

    def _own_loss(self, outputs: Any, batch: dict[str, Any]) -> Any:
        """As with `TabularMLP.loss`, the second argument may be the batch or its labels. The first call finds which."""
        if self._form:
            return self._form(outputs, batch)
        errors = []
        for form in self._forms():
            try:
                loss = form(outputs, batch)
            except _WeightsIgnoredError:
                raise
            except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
                errors.append(error)
            else:
                self._form = form
                return loss
        causes = "; ".join(dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors))
        way_out = "give it another name" if self._given is None else "leave it out"
        raise SparkfeatError(
            f"{self.name} must take (outputs, batch) or (outputs, y), but it failed ({causes}). "
            f"Mend it, or {way_out} to train with the label's standard loss."
        ) from errors[0]

    def _forms(self) -> list[_Form]:
        if self._given is not None:
            cases = itertools.product([True, False], repeat=2)
            return [partial(self._call_given, self._given, squeezes, takes_batch) for squeezes, takes_batch in cases]
        method = self._method
        if isinstance(method, nn.Module):  # Such as nn.MSELoss, which would broadcast [rows, 1] against y [rows].
            return [lambda outputs, batch: method(*self._by_label(outputs, batch).values(), batch[Y]), method]
        if len(inspect.signature(method).parameters) == 1 and inspect.ismethod(method):
            return [lambda _, batch: method(batch), method]
        return [method, lambda outputs, batch: method(outputs, batch[Y])]

    def _call_given(self, loss: Loss, squeezes: bool, takes_batch: bool, outputs: Any, batch: dict[str, Any]) -> Any:
        """`squeezes` makes [rows, 1] into [rows], like y. A loss that cannot take that gets the outputs as they are."""
        if squeezes:
            by_label = self._by_label(outputs, batch)
            outputs = {**outputs, **by_label} if len(by_label) > 1 else by_label.popitem()[1]
        losses = loss(outputs, batch if takes_batch else batch[Y])
        if not isinstance(losses, Tensor):
            return losses
        if losses.shape in [batch[key].shape for key in self._layout.label_keys.values()] or losses.ndim == 1:
            by_row = losses.reshape(len(losses), -1).mean(1)
            if len(by_row) == len(next(iter(batch.values()))):
                return weighted_mean(by_row, batch.get(WEIGHT))
        if self._layout.weights and not takes_batch:
            raise _WeightsIgnoredError(
                "The features have a Weight, but the given loss takes (outputs, y) and gives one number, so it would "
                "ignore that. Return a loss for each row, or take (outputs, batch) and use batch['weight']."
            )
        return losses

    def _scalar(self, loss: Any) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            received = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise SparkfeatError(f"{self.name} must give a tensor of one number, but gave {received}. Take the mean.")
        return loss.reshape(())


class _WeightsIgnoredError(SparkfeatError):
    """The loss has worked, so no other way of calling it is tried."""


def _averages_rows(loss: nn.Module) -> bool:
    """Whether it is one of torch's own losses, which can give each row's instead."""
    return type(loss).__module__ == nn.MSELoss.__module__ and getattr(loss, "reduction", None) == "mean"


@dataclass
class _Outcomes:
    """What one rank found for one label, batch by batch."""

    loss_sum: float = 0.0
    predicted: list[np.ndarray] = field(default_factory=list)
    y: list[np.ndarray] = field(default_factory=list)


@torch.no_grad()
def evaluate(
    objective: Objective,
    stopping: Stopping,
    fitted: FittedFeatures,
    batches: Iterable[dict[str, Any]],
    ranks: Ranks,
    split: str,
) -> dict[str, float | None]:
    """Returns `rows`, `loss`, one of `auc`, `accuracy` and `rmse`, and those of `stopping`. All ranks get the same.

    With several labels, `loss` is their sum, and each has `loss_NAME` and a score such as `auc_NAME`.
    With a loss of the user's, `loss` is that.
    """
    network = objective.network.eval()
    own_loss_sum = 0.0
    layout = fitted.layout
    outcomes = {name: _Outcomes() for name in layout.targets}
    row_weights = []
    scored = []
    for batch in batches:
        rows = len(next(iter(batch.values())))
        given = network(batch)
        outputs = outputs_by_label(given, layout.targets, rows)
        row_weights.append(batch[WEIGHT].cpu().numpy().astype(np.float64) if WEIGHT in batch else np.ones(rows))
        if objective.is_own and row_weights[-1].any():
            own_loss_sum += objective.of(given, batch).item() * float(row_weights[-1].sum())
        scored.append(stopping.scored(outputs, batch))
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
    further = {name: value for name, value in stopping.scores(scored, ranks).items() if name not in scores}
    return {"rows": len(weights), "loss": total_loss, **scores, **further}
