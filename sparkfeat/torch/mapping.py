"""Embedding tables that stay in the file of a saved run, so that the processes of a machine share them."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

_IS_LOADING = ContextVar("is_loading", default=False)


@contextlib.contextmanager
def blank_tables() -> Iterator[None]:
    """Tables that are built within the block are zeros, which take no memory until they are written to."""
    token = _IS_LOADING.set(True)
    try:
        yield
    finally:
        _IS_LOADING.reset(token)


def are_tables_blank() -> bool:
    return _IS_LOADING.get() and torch.empty(0).is_cpu


def blank_embedding(rows: int, width: int, sparse: bool) -> nn.Embedding:
    dtype = torch.get_default_dtype()
    zeros = np.zeros((rows, width * dtype.itemsize), np.uint8)  # Unlike torch's zeros, these touch no page.
    return nn.Embedding.from_pretrained(torch.from_numpy(zeros).view(dtype), freeze=False, sparse=sparse)


def adopt(weight: nn.Parameter, stored: Tensor) -> bool:
    """Gives a weight the memory of `stored`, if that changes nothing else about it. Returns whether it did."""
    if (weight.shape, weight.dtype, weight.device) != (stored.shape, stored.dtype, stored.device):
        return False
    own = weakref.ref(weight.untyped_storage())
    place = (int(weight.storage_offset()), weight.shape, weight.stride())
    weight.data = stored
    if (kept := own()) is not None:  # The network holds a view of the table, which must see the loaded values too.
        weight.data = stored.new_empty(0).set_(kept, *place)
    return kept is None
