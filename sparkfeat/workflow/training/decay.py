"""Shrinks the embedding tables as they train, so that a rare id cannot learn its few rows by heart."""

import math

import torch
from torch import nn

from sparkfeat.torch import FeatureEmbedding

_TIMES_IN_AN_EPOCH = 100  # At most, because a step must not touch all of a large table.


class TableDecay:
    """Multiplies the tables by exp(-rate) in an epoch.

    Tables that start out trained keep that start. Only what they learn on top of it shrinks.
    """

    def __init__(self, network: nn.Module, rate: float, starts_trained: bool) -> None:
        embeddings = [module for module in network.modules() if isinstance(module, FeatureEmbedding) and rate]
        self._tables = list(dict.fromkeys(table for embed in embeddings for table in embed.tables.parameters()))
        self._starts = [table.detach().clone() if starts_trained else table.new_zeros(()) for table in self._tables]
        self._rate = rate

    @torch.no_grad()
    def apply(self, step: int, steps_in_epoch: int) -> None:
        interval = math.ceil(steps_in_epoch / _TIMES_IN_AN_EPOCH)
        if step % interval == 0:
            share = -math.expm1(-self._rate * interval / steps_in_epoch)
            for table, start in zip(self._tables, self._starts, strict=True):
                table.lerp_(start, share)
