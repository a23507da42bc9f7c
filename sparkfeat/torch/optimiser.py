"""The optimiser for sparse embedding tables."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkfeat.errors import SparkfeatError


class SparseAdam(torch.optim.SparseAdam):
    """`torch.optim.SparseAdam` for embedding tables, with its arguments, its updates and its state.

    It is quicker on a CPU, because it works on the batch's rows as plain tensors.
    """

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        tables = [(one, group) for group in self.param_groups for one in group["params"] if one.grad is not None]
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

    def _update(self, table: Tensor, rows: Tensor, gradients: Tensor, group: dict[str, Any]) -> None:
        state, (mean_decay, square_decay) = self.state[table], group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
        state["step"] += 1
        gradients = -gradients if group["maximize"] else gradients
        means = state["exp_avg"].index_select(0, rows).lerp_(gradients, 1 - mean_decay)
        squares = state["exp_avg_sq"].index_select(0, rows).lerp_(gradients.square(), 1 - square_decay)
        state["exp_avg"].index_copy_(0, rows, means)
        state["exp_avg_sq"].index_copy_(0, rows, squares)
        rate = float(group["lr"]) * math.sqrt(1 - square_decay ** state["step"]) / (1 - mean_decay ** state["step"])
        moved = table.index_select(0, rows).addcdiv_(means, squares.sqrt_().add_(group["eps"]), value=-rate)
        table.index_copy_(0, rows, moved)


def _summed_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows [n] of a sparse gradient, and the sum for each [n, width]."""
    if not gradient.is_cpu or len(gradient) > 2**31 or gradient.is_coalesced():
        gradient = gradient.coalesce()
        return gradient.indices()[0], gradient.values()
    # Sorting row and place as one number is several times quicker than `coalesce`.
    pairs = gradient._indices()[0].numpy() << 32 | np.arange(gradient._nnz())
    pairs.sort()
    rows, places = pairs >> 32, pairs & 0xFFFFFFFF
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    sums = functional.embedding_bag(torch.from_numpy(places), gradient._values(), torch.from_numpy(starts), mode="sum")
    return torch.from_numpy(rows[starts]), sums
