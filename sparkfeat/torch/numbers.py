"""Embeddings for numbers, each from [rows, N] to [rows, N, dim].

After Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning" (2022).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

Grids = Sequence[Sequence[float]]  # The quantiles of each column. They may be absent.

_PIECES = 20
_FREQUENCIES = 24
_FREQUENCY_DEVIATION = 0.1


class _EachLinear(nn.Module):
    """A separate linear layer for each column: [rows, N, inputs] to [rows, N, dim]."""

    def __init__(self, columns: int, inputs: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(columns, inputs, dim).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.empty(columns, dim).uniform_(-(inputs**-0.5), inputs**-0.5))

    def forward(self, values: Tensor) -> Tensor:
        return torch.einsum("rni,nid->rnd", values, self.weight) + self.bias


class Linear(nn.Module):
    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        self.linear = _EachLinear(len(grids), 1, dim)

    def forward(self, numbers: Tensor) -> Tensor:
        return self.linear(numbers[..., None])


class Piecewise(nn.Module):
    """How far the number has come through each range between quantiles, and then a linear layer."""

    pieces: Tensor  # [4, N, _PIECES]: each range's start and length, and the least and the most that it gives.

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        self.register_buffer("pieces", torch.from_numpy(np.stack(list(map(_pieces, grids)), axis=1)))
        self.linear = _EachLinear(len(grids), _PIECES, dim)

    def encode(self, numbers: Tensor) -> Tensor:
        starts, lengths, least, most = self.pieces
        return ((numbers[..., None] - starts) / lengths).clamp(least, most)

    def forward(self, numbers: Tensor) -> Tensor:
        return self.linear(self.encode(numbers))


class Periodic(nn.Module):
    """Sines and cosines at learnt frequencies, a linear layer and a ReLU."""

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(len(grids), _FREQUENCIES) * _FREQUENCY_DEVIATION)
        self.linear = _EachLinear(len(grids), 2 * _FREQUENCIES, dim)

    def forward(self, numbers: Tensor) -> Tensor:
        angles = 2 * math.pi * self.frequencies * numbers[..., None]
        return self.linear(torch.cat([angles.sin(), angles.cos()], dim=-1)).relu()


NUMERIC_EMBEDDINGS = {"linear": Linear, "piecewise": Piecewise, "periodic": Periodic}


def _pieces(grid: Sequence[float]) -> np.ndarray:
    """Tied quantiles leave ranges over, and those always give 0. The outer ranges go on past their ends."""
    chosen = np.linspace(0, len(grid) - 1, _PIECES + 1 if grid else 0).round().astype(int)
    edges = np.unique(np.array(grid, np.float32)[chosen])
    if len(edges) < 2:
        edges = np.array([0, 1], np.float32)
    count = len(edges) - 1
    starts, lengths, least, most = pieces = np.zeros((4, _PIECES), np.float32)
    lengths[:] = 1
    starts[:count], lengths[:count], most[:count] = edges[:-1], np.diff(edges), 1
    least[0], most[count - 1] = -np.inf, np.inf
    return pieces
