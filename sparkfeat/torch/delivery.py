"""Turns NumPy batches into tensors on a device."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkfeat.loader.batches import Batch

Tensors = dict[str, Any]


def deliver(batches: Iterable[Batch], device: torch.device | None, pin: bool) -> Iterator[Tensors]:
    """With pinned memory and a GPU, the next batch is copied while the model works on this one."""
    if pin and device is not None and device.type == "cuda":
        return _copied_ahead(batches, device)
    return (_tensors(batch, device, pin) for batch in batches)


def _copied_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[Tensors]:
    stream = torch.cuda.Stream(device)
    waiting = None
    for batch in batches:
        with torch.cuda.stream(stream):
            copying = _tensors(batch, device, pin=True), stream.record_event()
        if waiting:
            yield _arrived(*waiting, device)
        waiting = copying
    if waiting:
        yield _arrived(*waiting, device)


def _arrived(batch: Tensors, copied: torch.cuda.Event, device: torch.device) -> Tensors:
    """Makes the model's stream wait for the copy. The host does not wait."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(copied)
    for values in batch.values():
        if isinstance(values, Tensor):
            values.record_stream(stream)  # Or the next copy could get its memory while the model still reads it.
    return batch


def _tensors(batch: Batch, device: torch.device | None, pin: bool) -> Tensors:
    return {key: _tensor(values, device, pin) for key, values in batch.items()}


def _tensor(values: np.ndarray, device: torch.device | None, pin: bool) -> Tensor | np.ndarray:
    if values.dtype.kind not in "biuf":
        return values
    tensor = torch.from_numpy(values)
    if pin:
        tensor = tensor.pin_memory()
    return tensor if device is None else tensor.to(device, non_blocking=pin)
