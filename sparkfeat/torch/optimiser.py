"""The optimiser for sparse embedding tables."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import REUSED_IDS


class SparseAdam(torch.optim.SparseAdam):
    """Adam for embedding tables with sparse gradients. A step touches only the rows that its batch used.

    It has the arguments, the updates and the state of `torch.optim.SparseAdam`, and is faster on a CPU because it
    works on the batch's rows as dense tensors. Give it the tables, and give the other weights to another optimiser.
    `load_state_dict` refuses the state of tables whose ids a refit has since reused.

    Args:
        params: `embed.tables.parameters()` of a `FeatureEmbedding` with `sparse=True`, or groups of such tables.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: A term added to the denominator, for numerical stability.
        maximize: Whether to maximise the objective instead of minimising it.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import FeatureEmbedding, SparseAdam
        >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]})
        >>> embed = FeatureEmbedding(fitted, sparse=True)
        >>> optimiser = SparseAdam(embed.tables.parameters(), lr=0.01)
        >>> before = embed.table("shop").detach().clone()
        >>> embed(fitted.encode({"shop": ["b"]})).sum().backward()
        >>> optimiser.step()
        >>> (embed.table("shop") != before).any(dim=1).tolist()  # Only the row of "b" has moved
        [False, False, False, False, True]
    """

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Updates the rows that have a gradient. The class has an example.

        Args:
            closure: A function that computes the loss and its gradients again.

        Returns:
            What `closure` returned, or None without one.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        tables = []
        for group in self.param_groups:
            tables += [(table, group) for table in group["params"] if table.grad is not None]
        for table, _ in tables:
            if not (table.grad.is_sparse and table.grad.sparse_dim() == 1 and table.ndim == 2):
                raise SparkfeatError(
                    f"SparseAdam takes tables with sparse gradients, but a parameter of the shape {list(table.shape)} "
                    "has none. Give it embed.tables.parameters() of a module with sparse=True, and the rest to Adam."
                )
        with torch.no_grad():
            for table, group in tables:
                self._update(table, *_summed_rows(table.grad), group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {REUSED_IDS: self._marks()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for stored, own in zip(state_dict.get(REUSED_IDS, ()), self._marks(), strict=False):
            if None not in (stored, own) and stored != own:
                raise SparkfeatError(
                    "This state is of tables whose rows stand for other values, because a refit has reused their ids. "
                    "After grow, start with a new optimiser."
                )
        super().load_state_dict(state_dict)

    def _marks(self) -> list[str | None]:
        """None for a table that no `FeatureEmbedding` built."""
        return [getattr(table, REUSED_IDS, None) for group in self.param_groups for table in group["params"]]

    def _update(self, table: Tensor, rows: Tensor, gradients: Tensor, group: dict[str, Any]) -> None:
        """Applies Adam's update to the distinct `rows` [n] of a table, from their `gradients` [n, width]."""
        state = self.state[table]
        mean_decay, square_decay = group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
        state["step"] += 1
        gradients = -gradients if group["maximize"] else gradients
        means = state["exp_avg"].index_select(0, rows).lerp_(gradients, 1 - mean_decay)
        squares = state["exp_avg_sq"].index_select(0, rows).lerp_(gradients * gradients, 1 - square_decay)
        state["exp_avg"].index_copy_(0, rows, means)
        state["exp_avg_sq"].index_copy_(0, rows, squares)
        mean_correction = 1 - mean_decay ** state["step"]
        square_correction = 1 - square_decay ** state["step"]
        step_size = float(group["lr"]) * math.sqrt(square_correction) / mean_correction
        denominator = squares.sqrt_().add_(group["eps"])
        updated = table.index_select(0, rows).addcdiv_(means, denominator, value=-step_size)
        table.index_copy_(0, rows, updated)


def _summed_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct rows [n] of a sparse gradient, and the sum for each [n, width]."""
    if not gradient.is_cpu or len(gradient) > 2**31 or gradient.is_coalesced():
        gradient = gradient.coalesce()
        return gradient.indices()[0], gradient.values()
    # Pack each row and its position into one int64. Sorting those is several times faster than `coalesce`.
    pairs = gradient._indices()[0].numpy() << 32
    pairs |= np.arange(len(pairs))
    pairs.sort()
    rows = pairs >> 32
    pairs &= 0xFFFFFFFF
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    starts = np.flatnonzero(is_first)
    positions = torch.from_numpy(pairs)
    sums = functional.embedding_bag(positions, gradient._values(), torch.from_numpy(starts), mode="sum")
    return torch.from_numpy(rows[starts]), sums
