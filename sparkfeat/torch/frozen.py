"""Rows of an embedding table that training must not change."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class FrozenRows(nn.Module):
    """The frozen rows of one `nn.Embedding`.

    A zero gradient would not protect them from weight decay or momentum. So their vectors are kept here, where no
    optimiser reaches, and stand in for the weight's rows. They are no buffers, which DDP would send at every step.
    """

    filled_starts: frozenset[int] = frozenset()  # The first row of each table that was given vectors, frozen or not.

    def __init__(self) -> None:
        super().__init__()
        self.slots: Tensor | None = None  # For each row of the weight, its place in `vectors`, or -1.
        self.vectors: Tensor | None = None

    def mask(self, weight: Tensor) -> Tensor:
        """Which rows are frozen, as bool [rows]."""
        if self.slots is None:
            return torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
        return self.slots >= 0

    def freeze(self, mask: Tensor, weight: Tensor) -> None:
        """Holds the masked rows at what `weight` has now, and lets all others learn."""
        if not mask.any():
            self.slots = self.vectors = None
            return
        self.slots = torch.where(mask, mask.cumsum(0) - 1, -1)
        self.vectors = weight.detach()[mask]

    def restore(self, weight: Tensor) -> None:
        """Undoes what an optimiser did to the frozen rows. It goes through `data`, so a pending backward pass holds."""
        if self.vectors is not None:
            weight.data[self.mask(weight)] = self.vectors

    def overlay(self, rows: Tensor | slice, learnt: Tensor) -> Tensor:
        """Returns `learnt`, the weight's vectors at `rows`, with the frozen ones in their places."""
        if self.slots is None or self.vectors is None:
            return learnt
        slots = self.slots[rows]
        return torch.where((slots >= 0)[..., None], self.vectors[slots.clamp(min=0)], learnt)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows the module to another device or dtype."""
        if self.slots is not None and self.vectors is not None:
            self.slots, self.vectors = fn(self.slots), fn(self.vectors)
        return self
