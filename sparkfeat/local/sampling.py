"""Random rows of a table, for work that does not need them all."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.local.tables import Table


def sample_rows(table: Table, columns: Sequence[str], most: int, seed: int) -> list[pa.RecordBatch]:
    """At most `most` rows, in the table's order. It reads the table twice, and holds only those rows."""
    total = sum(batch.num_rows for part in table.parts(columns, 1) for batch in part)
    chosen = np.sort(np.random.default_rng(seed).choice(total, min(most, total), replace=False))
    batches = []
    start = 0
    for part in table.parts(columns, 1):
        for batch in part:
            first, last = np.searchsorted(chosen, [start, start + batch.num_rows])
            if last > first:
                batches.append(batch.take(pa.array(chosen[first:last] - start)))
            start += batch.num_rows
    return batches
