"""The training options of `train` and of new configurations. They were chosen on the tables of `benchmarks.accuracy`.

A key that a configuration leaves out keeps its older default, in `Training`, so that no existing job changes.
"""

import math
from typing import Any

from sparkfeat.modeling.embeddings import ENSEMBLE_HIDDEN, MEMBERS

_MANY_IDS = 100_000  # With more rows in the embedding tables, a dense update would take most of a step.
_MANY_OUTPUTS = 1_000  # With more classes, a head for each member would.


def recommended(rows: int, ids: int, outputs: int = 1, sparse: bool | None = None) -> dict[str, Any]:
    """For so many training rows, rows in all the embedding tables, and outputs of the network.

    `sparse` is the user's own choice, if there is one.
    """
    batch_size = _batch_size(rows)
    steps = math.ceil(rows / batch_size)  # In an epoch.
    if sparse is None:
        sparse = ids > _MANY_IDS
    most_decay = 1.0 if sparse else 3.0  # With sparse updates a rare id learns more slowly.
    return {
        "epochs": _between(10, 10_000 / steps, 100),
        "patience": _between(2 if rows > 100_000 else 3, 150 / steps, 10),
        "batch_size": batch_size,
        "learning_rate": 0.008,
        "table_decay": round(min(most_decay, steps / 80), 2),
        "averaging": 0.99,
        "members": MEMBERS if outputs <= _MANY_OUTPUTS else 1,
        "hidden": list(ENSEMBLE_HIDDEN),
        "numeric": "fine",
        "sparse": sparse,
    }


def _batch_size(rows: int) -> int:
    for most_rows, batch_size in [(500, 32), (2_000, 128), (100_000, 256)]:
        if rows <= most_rows:
            return batch_size
    return 1_024


def _between(least: int, value: float, most: int) -> int:
    return min(max(least, math.ceil(value)), most)
