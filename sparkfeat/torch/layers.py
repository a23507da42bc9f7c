"""What `FeatureEmbedding` is made of, besides its tables.

First come the embeddings of numbers, after Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in
Tabular Deep Learning" (2022). Each takes [rows, N] to [rows, N, dim], and has weights for each column. A tower that
shares the module passes `columns`, to say which of them its numbers are.

Then come the functions that read a batch and pool a sequence, and those that cut a tower's part out of shared weights.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.layout import address_of

_Grids = Sequence[Sequence[float]]  # The quantiles of each column. A column with none has an empty grid.
_Columns = list[int] | slice


_ALL = slice(None)
_PIECES = 20
_FINE_PIECES = 96
_MAX_SPLITS = 6  # Of the range between two neighbouring quantiles.
_FREQUENCIES = 24
_FREQUENCY_DEVIATION = 0.1


class _EachLinear(nn.Module):
    """A separate linear layer for each column: [rows, N, inputs] to [rows, N, dim]."""

    def __init__(self, columns: int, inputs: int, dim: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(columns, inputs, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(columns, dim).uniform_(-bound, bound))

    def forward(self, values: Tensor, columns: _Columns = _ALL) -> Tensor:
        return torch.einsum("rni,nid->rnd", values, self.weight[columns]) + self.bias[columns]


class _Linear(nn.Module):
    """Multiplies each number by a learnt vector, and adds another."""

    def __init__(self, grids: _Grids, dim: int) -> None:
        super().__init__()
        self.linear = _EachLinear(len(grids), 1, dim)

    def forward(self, numbers: Tensor, columns: _Columns = _ALL) -> Tensor:
        return self.linear(numbers[..., None], columns)


class _Piecewise(nn.Module):
    """Measures how far a number is through each range between its quantiles, and applies a linear layer."""

    pieces: Tensor  # [4, N, _PIECES]: each range's start and length, and the lower and upper limit of its value.

    def __init__(self, grids: _Grids, dim: int) -> None:
        super().__init__()
        pieces = np.stack([_pieces(grid) for grid in grids], axis=1)
        self.register_buffer("pieces", torch.from_numpy(pieces))
        self.linear = _EachLinear(len(grids), _PIECES, dim)

    def encode(self, numbers: Tensor, columns: _Columns = _ALL) -> Tensor:
        """Returns [rows, N, _PIECES]: 1 for a range below the number, 0 for one above, and a fraction for its own."""
        starts, lengths, lower, upper = self.pieces[:, columns]
        return ((numbers[..., None] - starts) / lengths).clamp(lower, upper)

    def forward(self, numbers: Tensor, columns: _Columns = _ALL) -> Tensor:
        return self.linear(self.encode(numbers, columns), columns)


class _Fine(nn.Module):
    """A linear embedding, plus a learnt correction that is linear in each of many small ranges, and starts at zero."""

    pieces: Tensor  # [2, N, _FINE_PIECES]: each range's start and length.

    def __init__(self, grids: _Grids, dim: int) -> None:
        super().__init__()
        pieces = np.stack([_fine_pieces(grid) for grid in grids], axis=1)
        self.register_buffer("pieces", torch.from_numpy(pieces))
        self.slope = nn.Parameter(torch.empty(len(grids), dim).uniform_(-1, 1))
        self.bias = nn.Parameter(torch.empty(len(grids), dim).uniform_(-1, 1))
        self.rises = nn.Parameter(torch.zeros(len(grids), _FINE_PIECES, dim))

    def forward(self, numbers: Tensor, columns: _Columns = _ALL) -> Tensor:
        starts, lengths = self.pieces[:, columns]
        rises = self.rises[columns]
        linear = numbers[..., None] * self.slope[columns] + self.bias[columns]
        if in_graph() or not numbers.is_cpu:  # ONNX has no search, and on a GPU a gather's gradient varies by run.
            passed = ((numbers[..., None] - starts) / lengths).clamp(0, 1)
            return linear + torch.einsum("rnp,npd->rnd", passed, rises)
        # The same sum, several times as fast: the rises up to the end of a number's own range, less the part ahead.
        by_column = numbers.T.contiguous()
        own = (torch.searchsorted(starts, by_column) - 1).clamp(min=0)  # [N, rows]
        ahead = 1 - ((by_column - starts.gather(1, own)) / lengths.gather(1, own)).clamp(0, 1)
        own = own[..., None].expand(-1, -1, rises.shape[2])
        return linear + (rises.cumsum(1).gather(1, own) - ahead[..., None] * rises.gather(1, own)).transpose(0, 1)


class _Periodic(nn.Module):
    """Takes sines and cosines at learnt frequencies, and applies a linear layer and a ReLU."""

    def __init__(self, grids: _Grids, dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(len(grids), _FREQUENCIES) * _FREQUENCY_DEVIATION)
        self.linear = _EachLinear(len(grids), 2 * _FREQUENCIES, dim)

    def forward(self, numbers: Tensor, columns: _Columns = _ALL) -> Tensor:
        angles = 2 * math.pi * self.frequencies[columns] * numbers[..., None]
        return self.linear(torch.cat([angles.sin(), angles.cos()], dim=-1), columns).relu()


NUMERIC_EMBEDDINGS = {"linear": _Linear, "piecewise": _Piecewise, "fine": _Fine, "periodic": _Periodic}


def _pieces(grid: Sequence[float]) -> np.ndarray:
    """Returns one column's part of `_Piecewise.pieces`, [4, _PIECES].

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
    """Returns one column's part of `_Fine.pieces`, [2, _FINE_PIECES]. The unused ranges always give 0.

    The ranges are spread over the distinct quantiles. So a column of mostly zeros has them all for the rest.
    """
    quantiles = np.unique(np.array(grid, np.float32))
    if len(quantiles) < 2:
        quantiles = np.array([0, 1], np.float32)
    gaps = len(quantiles) - 1
    count = min(_FINE_PIECES, gaps * _MAX_SPLITS) if gaps > 1 else 1
    edges = np.interp(np.linspace(0, gaps, count + 1), np.arange(len(quantiles)), quantiles)
    edges = np.unique(edges.astype(np.float32))
    pieces = np.full((2, _FINE_PIECES), np.finfo(np.float32).max)
    pieces[:, : len(edges) - 1] = edges[:-1], np.diff(edges)
    return pieces.astype(np.float32)


def read_tensor(batch: Any, key: str) -> Tensor:
    if hasattr(batch, "_asdict"):  # A Petastorm reader gives named tuples.
        batch = batch._asdict()
    if not isinstance(batch, Mapping) or key not in batch:
        received = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise SparkfeatError(f"The batch must be a dict with the key {key!r}, but {received}. Encode it first.")
    return batch[key] if isinstance(batch[key], Tensor) else torch.tensor(batch[key])


def batch_address(batch: Any, key: str) -> int:
    """Where the memory of one key of a batch starts, or 0 if it has none that an encoder could have filled."""
    values = batch[key] if isinstance(batch, Mapping) else read_tensor(batch, key)
    if isinstance(values, np.ndarray):
        return address_of(values)
    if type(values) is Tensor and values.is_cpu:
        with contextlib.suppress(RuntimeError):  # Under `torch.vmap` or `torch.func.grad`, a tensor has no storage.
            return values.untyped_storage().data_ptr()
    return 0


def require_shape(key: str, values: Tensor, shape: tuple[int | None, ...]) -> None:
    """`shape` is that of one row, with None for any size."""
    sizes = zip(shape, values.shape[1:], strict=False)
    has_wrong_size = any(expected is not None and expected != size for expected, size in sizes)
    if values.ndim != 1 + len(shape) or has_wrong_size:
        axes = ", ".join(["rows", *(str(size or "L") for size in shape)])
        raise SparkfeatError(
            f"{key} must have the shape [{axes}], but has {list(values.shape)}. "
            "Encode with the fitted features that built this model."
        )


def in_graph() -> bool:
    """Whether the code is being compiled or traced, and so cannot look at a tensor's values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def as_index(indices: Sequence[int] | slice, device: torch.device) -> Any:
    """An index into tensors on `device`. A list would be copied there at each step, and the host would wait."""
    if isinstance(indices, slice) or device.type == "cpu" or in_graph():
        return indices
    return _index_tensor(tuple(indices), device)


@functools.lru_cache(maxsize=256)
def _index_tensor(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may use it later.
        return torch.tensor(indices, dtype=torch.int64, device=device)


def pool(values: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Reduces [rows, L, size] to [rows, size] over the real steps. The padding must be zero."""
    counts = mask.sum(1, keepdim=True)
    if pooling == "max":
        values = values.masked_fill(~mask[..., None], -math.inf)
        # Add a step, because a batch of empty sequences has none to take the maximum of.
        values = functional.pad(values, (0, 0, 0, 1), value=-math.inf)
        return values.amax(1).masked_fill(counts == 0, 0)
    sums = values.sum(1)
    return sums / counts.clamp(min=1) if pooling == "mean" else sums


@dataclass(frozen=True)
class Part:
    """The slices of a shared tensor that one module uses, along one axis.

    The module's `state_dict` has only those, joined. So it equals that of a module built for the same features alone,
    and a saved tower carries none of the other towers' tables.
    """

    axis: int
    spans: tuple[tuple[int, int], ...]  # The start and the length of each.

    def views(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.axis, start, length) for start, length in self.spans]


def narrow_state(state: dict[str, Tensor], prefix: str, parts: Mapping[str, Part]) -> None:
    """Replaces each whole tensor of `state` with a copy of its part."""
    for key, part in parts.items():
        state[prefix + key] = torch.cat(part.views(state[prefix + key]), part.axis)


def widen_state(
    state: dict[str, Tensor], prefix: str, parts: Mapping[str, Part], wholes: Mapping[str, Tensor], errors: list[str]
) -> None:
    """Writes each part in `state` into its tensor of `wholes`, and puts that tensor in its place."""
    for key, part in parts.items():
        if prefix + key not in state:
            continue
        stored, whole = state[prefix + key], wholes[key]
        lengths = [length for _, length in part.spans]
        shape = list(whole.shape)
        shape[part.axis] = sum(lengths)
        if list(stored.shape) == shape:
            for view, piece in zip(part.views(whole), stored.detach().split(lengths, part.axis), strict=True):
                view.copy_(piece)
        else:
            errors.append(f"size mismatch for {prefix + key}: the state has {list(stored.shape)}, not {shape}.")
        state[prefix + key] = whole


def number_parts(module: nn.Module, columns: list[int]) -> dict[str, Part]:
    """What some columns use of each tensor, by its key in the module's state."""
    spans = tuple((column, 1) for column in columns)
    return {key: Part(1 if key == "pieces" else 0, spans) for key in module.state_dict()}
