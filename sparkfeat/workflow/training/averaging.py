"""A moving average of a network's weights. It generalises better than the weights of any one step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class WeightAverage:
    """Each step keeps `decay` of the average, or less in the first steps, whose weights are still mostly random."""

    def __init__(self, weights: list[Tensor], decay: float) -> None:
        self._weights = weights if decay else []
        self._decay = decay
        self._averages = [weight.detach().clone() for weight in self._weights]
        self._steps = 0

    @torch.no_grad()
    def update(self) -> None:
        self._steps += 1
        decay = min(self._decay, self._steps / (self._steps + 9))
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The network has the averages for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any] | None:
        return {"steps": self._steps, "averages": self._averages} if self._decay else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._steps = state["steps"]
            for average, stored in zip(self._averages, state["averages"], strict=True):
                average.copy_(stored)

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(self._averages, self._weights, strict=True):
            learnt = weight.clone()
            weight.copy_(average)
            average.copy_(learnt)
