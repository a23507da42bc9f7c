"""Counts of rows and of nulls, which every feature gets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.accumulator import Accumulator, Statistic


@dataclass(frozen=True)
class CountRows(Statistic):
    """Takes a boolean array [rows] that marks the null rows."""

    def accumulator(self, members: int) -> "RowCounts":
        return RowCounts(members)


class RowCounts(Accumulator):
    def __init__(self, members: int) -> None:
        self.rows = np.zeros(members, np.int64)
        self.nulls = np.zeros(members, np.int64)

    def update(self, member: int, values: np.ndarray) -> None:
        self.rows[member] += len(values)
        self.nulls[member] += np.count_nonzero(values)

    def to_arrow(self) -> pa.Table:
        return pa.table({"rows": [self.rows], "nulls": [self.nulls]})

    def merge(self, other: pa.Table) -> None:
        for rows, nulls in zip(other["rows"], other["nulls"], strict=True):
            self.rows += rows.values.to_numpy()
            self.nulls += nulls.values.to_numpy()

    def fields(self, member: int) -> dict[str, Any]:
        return {"rows": int(self.rows[member]), "nulls": int(self.nulls[member])}
