"""Embeddings for numbers, each from [rows, N] to [rows, N, dim].

A module has weights for each column. `places` says which of those columns the numbers are.

After Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning" (2022).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.torch.sharing import Part

Grids = Sequence[Sequence[float]]  # The quantiles of each column. A column with none has an empty grid.
Places = list[int] | slice

ALL = slice(None)

_PIECES = 20
_FINE_PIECES = 96
_MOST_SPLITS = 6  # Of the range between two neighbouring quantiles.
_FREQUENCIES = 24
_FREQUENCY_DEVIATION = 0.1


class _EachLinear(nn.Module):
    """A separate linear layer for each column: [rows, N, inputs] to [rows, N, dim]."""

    def __init__(self, columns: int, inputs: int, dim: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(columns, inputs, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(columns, dim).uniform_(-bound, bound))

    def forward(self, values: Tensor, places: Places = ALL) -> Tensor:
        return torch.einsum("rni,nid->rnd", values, self.weight[places]) + self.bias[places]


class Linear(nn.Module):
    """Multiplies each number by a learnt vector, and adds another."""

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        self.linear = _EachLinear(len(grids), 1, dim)

    def forward(self, numbers: Tensor, places: Places = ALL) -> Tensor:
        return self.linear(numbers[..., None], places)


class Piecewise(nn.Module):
    """Measures how far a number is through each range between its quantiles, and applies a linear layer."""

    pieces: Tensor  # [4, N, _PIECES]: each range's start and length, and the lower and upper limit of its value.

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        pieces = np.stack([_pieces(grid) for grid in grids], axis=1)
        self.register_buffer("pieces", torch.from_numpy(pieces))
        self.linear = _EachLinear(len(grids), _PIECES, dim)

    def encode(self, numbers: Tensor, places: Places = ALL) -> Tensor:
        """Returns [rows, N, _PIECES]: 1 for a range below the number, 0 for one above, and a fraction for its own."""
        starts, lengths, lower, upper = self.pieces[:, places]
        return ((numbers[..., None] - starts) / lengths).clamp(lower, upper)

    def forward(self, numbers: Tensor, places: Places = ALL) -> Tensor:
        return self.linear(self.encode(numbers, places), places)


class Fine(nn.Module):
    """A linear embedding, plus a learnt correction that is linear in each of many small ranges, and starts at zero."""

    pieces: Tensor  # [2, N, _FINE_PIECES]: each range's start and length.

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        pieces = np.stack([_fine_pieces(grid) for grid in grids], axis=1)
        self.register_buffer("pieces", torch.from_numpy(pieces))
        self.slope = nn.Parameter(torch.empty(len(grids), dim).uniform_(-1, 1))
        self.bias = nn.Parameter(torch.empty(len(grids), dim).uniform_(-1, 1))
        self.rises = nn.Parameter(torch.zeros(len(grids), _FINE_PIECES, dim))

    def forward(self, numbers: Tensor, places: Places = ALL) -> Tensor:
        starts, lengths = self.pieces[:, places]
        passed = ((numbers[..., None] - starts) / lengths).clamp(0, 1)
        linear = numbers[..., None] * self.slope[places] + self.bias[places]
        return linear + torch.einsum("rnp,npd->rnd", passed, self.rises[places])


class Periodic(nn.Module):
    """Takes sines and cosines at learnt frequencies, and applies a linear layer and a ReLU."""

    def __init__(self, grids: Grids, dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(len(grids), _FREQUENCIES) * _FREQUENCY_DEVIATION)
        self.linear = _EachLinear(len(grids), 2 * _FREQUENCIES, dim)

    def forward(self, numbers: Tensor, places: Places = ALL) -> Tensor:
        angles = 2 * math.pi * self.frequencies[places] * numbers[..., None]
        return self.linear(torch.cat([angles.sin(), angles.cos()], dim=-1), places).relu()


NUMERIC_EMBEDDINGS = {"linear": Linear, "piecewise": Piecewise, "fine": Fine, "periodic": Periodic}


def number_parts(module: nn.Module, places: list[int]) -> dict[str, Part]:
    """What some columns use of each tensor, by its key in the module's state."""
    spans = tuple((place, 1) for place in places)
    return {key: Part(1 if key == "pieces" else 0, spans) for key in module.state_dict()}


def _pieces(grid: Sequence[float]) -> np.ndarray:
    """Returns one column's part of `Piecewise.pieces`, [4, _PIECES].

    Tied quantiles make fewer ranges, and the unused ones always give 0. The first and the last range extrapolate.
    """
    positions = np.linspace(0, len(grid) - 1, _PIECES + 1 if grid else 0).round().astype(int)
    edges = np.unique(np.array(grid, np.float32)[positions])
    if len(edges) < 2:
        edges = np.array([0, 1], np.float32)
    count = len(edges) - 1
    pieces = np.zeros((4, _PIECES), np.float32)
    starts, lengths, lower, upper = pieces  # Views, which the lines below fill.
    starts[:count] = edges[:-1]
    lengths[:count] = np.diff(edges)
    lengths[count:] = 1
    upper[:count] = 1
    lower[0] = -np.inf
    upper[count - 1] = np.inf
    return pieces


def _fine_pieces(grid: Sequence[float]) -> np.ndarray:
    """Returns one column's part of `Fine.pieces`, [2, _FINE_PIECES]. The unused ranges always give 0.

    The ranges are spread over the distinct quantiles. So a column of mostly zeros has them all for the rest.
    """
    quantiles = np.unique(np.array(grid, np.float32))
    if len(quantiles) < 2:
        quantiles = np.array([0, 1], np.float32)
    gaps = len(quantiles) - 1
    count = min(_FINE_PIECES, gaps * _MOST_SPLITS) if gaps > 1 else 1
    edges = np.interp(np.linspace(0, gaps, count + 1), np.arange(len(quantiles)), quantiles)
    edges = np.unique(edges.astype(np.float32))
    pieces = np.full((2, _FINE_PIECES), np.finfo(np.float32).max)
    pieces[:, : len(edges) - 1] = edges[:-1], np.diff(edges)
    return pieces.astype(np.float32)
