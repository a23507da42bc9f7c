"""The training options whose defaults depend on the data. They were chosen on the tables of `benchmarks.accuracy`.

`train` and the job both take them from here, and all others from `Training`.
"""

import math
from typing import Any

from sparkfeat.modeling.embeddings import MEMBERS

_MANY_IDS = 100_000  # With more rows in the embedding tables, a dense update would take most of a step.
_MANY_OUTPUTS = 1_000  # With more classes, a head for each member would.
_FEW_ROWS = 100  # Of fewer, no share is enough to choose an epoch by.
_MOST_HELD_OUT = 100_000


def defaults_by_rows(rows: int) -> dict[str, Any]:
    """Those that the number of training rows decides."""
    steps = _steps(rows)
    return {
        "epochs": _between(10, 10_000 / steps, 100),
        "patience": _between(2 if rows > 100_000 else 3, 150 / steps, 10),
        "batch_size": _batch_size(rows),
    }


def defaults_by_data(rows: int, ids: int, outputs: int, sparse: bool | None) -> dict[str, Any]:
    """For so many training rows, rows in all the embedding tables, and outputs of the network.

    `sparse` is the user's own choice, if there is one.
    """
    if sparse is None:
        sparse = ids > _MANY_IDS
    most_decay = 1.0 if sparse else 3.0  # With sparse updates a rare id learns more slowly.
    return defaults_by_rows(rows) | {
        "table_decay": round(min(most_decay, _steps(rows) / 80), 2),
        "members": MEMBERS if outputs <= _MANY_OUTPUTS else 1,
        "sparse": sparse,
    }


def default_holdout(rows: int) -> float:
    """The share of the training rows to hold out, where there is no validation data."""
    if rows < _FEW_ROWS:
        return 0.0
    held_out = min(max(1_000, rows / 10), rows / 5, _MOST_HELD_OUT)
    return held_out / rows


def _steps(rows: int) -> int:
    """In an epoch."""
    return math.ceil(rows / _batch_size(rows))


def _batch_size(rows: int) -> int:
    for most_rows, batch_size in [(500, 32), (2_000, 128), (100_000, 256)]:
        if rows <= most_rows:
            return batch_size
    return 1_024


def _between(least: int, value: float, most: int) -> int:
    return min(max(least, math.ceil(value)), most)
