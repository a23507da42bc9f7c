"""The loss that a run minimises: that of the labels' tasks, or the network's own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparkfeat.batch.layout import Layout, Y
from sparkfeat.errors import SparkfeatError
from sparkfeat.torch import TabularMLP
from sparkfeat.torch.losses import batch_losses
from sparkfeat.torch.scores import outputs_by_label

_Form = Callable[[Any, dict[str, Any]], Any]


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
