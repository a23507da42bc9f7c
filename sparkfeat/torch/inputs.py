"""Takes tensors out of a batch, and pools sequences."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkfeat.errors import SparkfeatError


def read_tensor(batch: Any, key: str) -> Tensor:
    if hasattr(batch, "_asdict"):  # A Petastorm reader gives named tuples.
        batch = batch._asdict()
    if not isinstance(batch, Mapping) or key not in batch:
        received = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise SparkfeatError(f"The batch must be a dict with the key {key!r}, but {received}. Encode it first.")
    return batch[key] if isinstance(batch[key], Tensor) else torch.tensor(batch[key])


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
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def as_index(places: Sequence[int] | slice, device: torch.device) -> Any:
    """An index into tensors on `device`. A list would be copied there at each step, and the host would wait."""
    if isinstance(places, slice) or device.type == "cpu" or in_graph():
        return places
    return _index_tensor(tuple(places), device)


@functools.lru_cache(maxsize=256)
def _index_tensor(places: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may use it later.
        return torch.tensor(places, dtype=torch.int64, device=device)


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
