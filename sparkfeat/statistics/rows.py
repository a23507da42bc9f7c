"""Counts of rows, and of those that are null or empty, which every feature gets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.accumulator import Accumulator, Statistic


class Tally(NamedTuple):
    """Of one feature's columns, in one batch."""

    rows: int
    nulls: int
    empty: int
    uncomposed: int  # How many of the columns had text that composing changed.


@dataclass(frozen=True)
class CountRows(Statistic):
    """Takes a `Tally`."""

    def accumulator(self, members: int) -> "RowCounts":
        return RowCounts(members)


class RowCounts(Accumulator):
    def __init__(self, members: int) -> None:
        self._sums = np.zeros((members, len(Tally._fields)), np.int64)

    def update(self, member: int, values: Tally) -> None:
        self._sums[member] += values

    def to_arrow(self) -> pa.Table:
        return pa.table({"sums": [self._sums.ravel()]})

    def merge(self, other: pa.Table) -> None:
        for sums in other["sums"]:
            self._sums += sums.values.to_numpy().reshape(self._sums.shape)

    def fields(self, member: int) -> dict[str, Any]:
        rows, nulls, empty, uncomposed = self._sums[member].tolist()
        return {"rows": rows, "nulls": nulls, "empty": empty, "has_uncomposed_text": uncomposed > 0}
