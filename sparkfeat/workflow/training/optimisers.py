"""What changes a network's weights in a step: the optimisers, the decay of its tables, and the moving average."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparkfeat.torch import FeatureEmbedding, SparseAdam
from sparkfeat.workflow.config_schema import Training

_DECAYS_IN_AN_EPOCH = 100  # At most, because a step must not touch all of a large table.


def sparse_weights(network: nn.Module) -> list[Tensor]:
    tables = [module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return list(dict.fromkeys(table.weight for table in tables if table.sparse))


def dense_weights(network: nn.Module) -> list[Tensor]:
    sparse_ids = set(map(id, sparse_weights(network)))
    return [weight for weight in network.parameters() if id(weight) not in sparse_ids]


def build_optimisers(network: nn.Module, options: Training) -> list[torch.optim.Optimizer]:
    optimisers: list[torch.optim.Optimizer] = []
    if dense := dense_weights(network):
        optimisers.append(torch.optim.AdamW(dense, options.learning_rate, weight_decay=options.weight_decay))
    if sparse := sparse_weights(network):
        optimisers.append(SparseAdam(sparse, options.learning_rate))
    return optimisers


class WeightAverage:
    """A moving average of a network's weights, which generalises better than the weights of any one step.

    Each step keeps `decay` of the average, or less in the first steps, whose weights are still mostly random.
    """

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


class TableDecay:
    """Multiplies the embedding tables by exp(-rate) in an epoch, so that a rare id cannot learn its few rows by heart.

    Tables that start out trained keep that start. Only what they learn on top of it shrinks.
    """

    def __init__(self, network: nn.Module, rate: float, starts_trained: bool) -> None:
        embeddings = [module for module in network.modules() if isinstance(module, FeatureEmbedding) and rate]
        self._tables = list(dict.fromkeys(table for embed in embeddings for table in embed.tables.parameters()))
        self._starts = [table.detach().clone() if starts_trained else table.new_zeros(()) for table in self._tables]
        self._rate = rate

    @torch.no_grad()
    def apply(self, step: int, steps_in_epoch: int) -> None:
        interval = math.ceil(steps_in_epoch / _DECAYS_IN_AN_EPOCH)
        if step % interval == 0:
            share = -math.expm1(-self._rate * interval / steps_in_epoch)
            for table, start in zip(self._tables, self._starts, strict=True):
                table.lerp_(start, share)
