"""The things that change the weights in a step: the optimisers, the moving average, and the decay of the tables."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparkfeat.torch import FeatureEmbedding, SparseAdam
from sparkfeat.workflow.config_schema import Training

_WARM_STEPS = 30  # A warm start's average begins as if it had taken so many steps.
_DECAYS_IN_AN_EPOCH = 100  # At most, because a step must not touch all of a large table.
_FIRST_EPSILON = 0.01  # Of the tables, until their gradients have been measured.
_STEPS_FOR_AN_EPSILON = 8  # To read it from a GPU makes the host wait.


class Optimisers:
    """AdamW for the dense weights, and `SparseAdam` for sparse tables.

    Adam divides each weight's step by the size of that weight's own gradients. So an id that two rows have moves nearly
    as fast as one that thousands have, and soon fits its rows' noise. With a `table_rate`, Adam's epsilon for the
    tables is the size of a whole table's gradient instead. An id then moves in proportion to its rows, and together
    with `TableDecay` that shrinks a rare id as a ridge regression would.

    Attributes:
        all: The optimisers, whose states a checkpoint holds.
    """

    def __init__(self, network: nn.Module, options: Training) -> None:
        self._options = options
        self._table_count = len({table for embed in _embeddings(network) for table in embed.tables.plan.values()})
        groups = _dense_groups(network, options)
        self.all: list[torch.optim.Optimizer] = []
        if groups:
            fused = all(_can_fuse(weight) for group in groups for weight in group["params"]) or None
            self.all.append(
                torch.optim.AdamW(groups, options.learning_rate, weight_decay=options.weight_decay, fused=fused)
            )
        if sparse := sparse_weights(network):
            self.all.append(SparseAdam(sparse, options.learning_rate))

    def begin_epoch(self, epoch: int) -> None:
        rate = self._options.learning_rate * self._options.learning_rate_decay**epoch
        for optimiser in self.all:
            for group in optimiser.param_groups:
                group["lr"] = rate * group.get("rate", 1)

    def step(self, step_in_epoch: int) -> None:
        for optimiser in self.all:
            optimiser.step()
            for group in optimiser.param_groups:
                if group.get("pools") and step_in_epoch % _STEPS_FOR_AN_EPSILON == 0:
                    self._pool_epsilon(
                        group, [optimiser.state[table] for table in group["params"] if table.grad is not None]
                    )

    def _pool_epsilon(self, group: dict[str, Any], states: list[dict[str, Tensor]]) -> None:
        """The root of the second moments, summed over a table's ids and averaged over its width and the tables."""
        if states:
            squares = sum(float(state["exp_avg_sq"].sum()) / state["exp_avg_sq"].shape[1] for state in states)
            bias_correction = 1 - group["betas"][1] ** float(states[0]["step"])
            group["eps"] = max(math.sqrt(squares / self._table_count / bias_correction), 1e-8)


def _dense_groups(network: nn.Module, options: Training) -> list[dict[str, Any]]:
    """AdamW's groups of weights. `rate` multiplies the learning rate, and `pools` marks that of the tables."""
    tables = set(_tables(network)) if options.table_rate else set()
    pieces = {getattr(embed.numbers, "rises", None) for embed in _embeddings(network) if options.fine_rate != 1}
    dense = dense_weights(network)
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in dense if weight not in tables and weight not in pieces]},
        {"params": [weight for weight in dense if weight in pieces], "rate": options.fine_rate},
        {"params": [weight for weight in dense if weight in tables], "rate": options.table_rate},
    ]
    groups[-1] |= {"eps": _FIRST_EPSILON, "pools": True}
    return [group for group in groups if group["params"]]


def sparse_weights(network: nn.Module) -> list[Tensor]:
    tables = [module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return list(dict.fromkeys(table.weight for table in tables if table.sparse))


def dense_weights(network: nn.Module) -> list[Tensor]:
    sparse_ids = set(map(id, sparse_weights(network)))
    return [weight for weight in network.parameters() if id(weight) not in sparse_ids]


def _embeddings(network: nn.Module) -> list[FeatureEmbedding]:
    return [module for module in network.modules() if isinstance(module, FeatureEmbedding)]


def _tables(network: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(table for embed in _embeddings(network) for table in embed.tables.parameters()))


def _can_fuse(weight: Tensor) -> bool:
    """One kernel for the whole update is several times as fast. On a CPU it came with torch 2.4."""
    return weight.dtype == torch.float32 and weight.is_contiguous() and torch.__version__ >= "2.4"


class WeightAverage:
    """A moving average of a network's weights, which generalises better than the weights of any one step.

    Each step keeps `decay` of the average, or less in the first steps, whose weights are still mostly random. Those of
    a warm start are not, and its few steps would otherwise hardly be averaged.
    """

    def __init__(self, weights: list[Tensor], decay: float, is_warm: bool = False) -> None:
        self._weights = weights if decay else []
        self._decay = decay
        self._averages = [weight.detach().clone() for weight in self._weights]
        self._steps = _WARM_STEPS if is_warm else 0

    @torch.no_grad()
    def update(self) -> None:
        self._steps += 1
        decay = min(self._decay, self._steps / (self._steps + 9))
        if self._weights:
            torch._foreach_lerp_(self._averages, self._weights, 1 - decay)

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
        self._tables = _tables(network) if rate else []
        self._starts = [table.detach().clone() if starts_trained else table.new_zeros(()) for table in self._tables]
        self._rate = rate

    @torch.no_grad()
    def apply(self, step: int, steps_in_epoch: int) -> None:
        interval = math.ceil(steps_in_epoch / _DECAYS_IN_AN_EPOCH)
        if step % interval == 0:
            share = -math.expm1(-self._rate * interval / steps_in_epoch)
            for table, start in zip(self._tables, self._starts, strict=True):
                table.lerp_(start, share)
