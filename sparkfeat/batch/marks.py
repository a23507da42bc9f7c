"""Remembers which columns a batch's `x_cat` and `x_num` hold, so that a module can refuse those of other features.

A batch is a plain dict of plain arrays, which frameworks and users take apart and rebuild as they like. So the names
cannot travel in it. They are kept here by the address of the array's memory, for as long as the array lives. A tensor
from `torch.from_numpy` has that address too. A copy has another, so nothing is known of it but its shape.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from sparkfeat.errors import SparkfeatError, listed

_NAMES: dict[int, tuple[Sequence[str], weakref.ref[np.ndarray]]] = {}  # The reference removes its entry.


def mark_columns(batch: Mapping[str, np.ndarray], names_by_key: Mapping[str, Sequence[str]]) -> None:
    """Notes the names of the columns of each matrix. The matrices must own their memory."""
    for key, names in names_by_key.items():
        if key in batch and batch[key].size:
            address = address_of(batch[key])
            _NAMES[address] = names, weakref.ref(batch[key], functools.partial(_NAMES.pop, address))


def address_of(values: np.ndarray) -> int:
    """Where the memory starts that an array, or a view of it, lies in."""
    owner = values.base if isinstance(values.base, np.ndarray) else values
    return int(owner.__array_interface__["data"][0])


def require_columns_of(key: str, address: int, width: int, picks: Sequence[int] | None, own: Sequence[str]) -> None:
    """Refuses a matrix whose columns are known to be others than a module's `own`.

    Args:
        width: That of the matrix as it was given. A user who has cut columns out of it has chosen them.
        picks: The columns that the module takes from it, or None for all.
    """
    names, _ = _NAMES.get(address, (None, None))
    if names is None or len(names) != width:
        return
    found = list(names) if picks is None else [names[pick] for pick in picks]
    if found != list(own):
        raise SparkfeatError(
            f"The batch's {key} holds {listed(names)}, but this module reads {listed(own)}. Encode with the fitted "
            "features that built it. For a tower on embed.select(names), fitted.select(names) will do too."
        )
