"""Small histograms, which let a comparison see features that have neither a vocabulary nor quantiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.accumulator import Accumulator, Statistic

MAX_CELLS = 512
# The two histograms of hashed values. The first has every row. The second is a bottom-k sketch: a random sample of the
# distinct values, and the same sample in any data.
HASH_GROUPS, LEAST_HASHES = "hash_groups", "least_hashes"

Cells = tuple[np.ndarray, np.ndarray]  # Whole numbers, and a count for each.

_CELLS_SCHEMA = pa.schema({"member": pa.int32(), "name": pa.string(), "cell": pa.int64(), "count": pa.int64()})


@dataclass(frozen=True)
class CountCells(Statistic):
    """Takes `Cells` by a histogram's name. A cell may come twice. Each histogram keeps its `most` least cells."""

    most: int = MAX_CELLS

    def accumulator(self, members: int) -> "CellCounts":
        return CellCounts(self.most)


class CellCounts(Accumulator):
    def __init__(self, most: int) -> None:
        self._most = most
        self._histograms: dict[tuple[int, str], Cells] = {}

    def update(self, member: int, values: Mapping[str, Cells]) -> None:
        for name, (cells, counts) in values.items():
            if (member, name) in self._histograms:
                earlier_cells, earlier_counts = self._histograms[member, name]
                cells, counts = np.append(earlier_cells, cells), np.append(earlier_counts, counts)
            distinct, places = np.unique(cells, return_inverse=True)
            sums = np.bincount(places, counts).astype(np.int64)
            self._histograms[member, name] = (distinct[: self._most].astype(np.int64), sums[: self._most])

    def to_arrow(self) -> pa.Table:
        tables = [_CELLS_SCHEMA.empty_table()]
        for (member, name), (cells, counts) in self._histograms.items():
            tables.append(pa.table([[member] * len(cells), [name] * len(cells), cells, counts], schema=_CELLS_SCHEMA))
        return pa.concat_tables(tables)

    def merge(self, other: pa.Table) -> None:
        grouped = other.group_by(["member", "name"], use_threads=False).aggregate([("cell", "list"), ("count", "list")])
        for row in grouped.to_pylist():
            self.update(row["member"], {row["name"]: (np.array(row["cell_list"]), np.array(row["count_list"]))})

    def fields(self, member: int) -> dict[str, Any]:
        own = {name: cells for (owner, name), cells in self._histograms.items() if owner == member and len(cells[0])}
        return {"cells": {name: [part.tolist() for part in own[name]] for name in sorted(own)}}


def counted(cells: np.ndarray) -> Cells:
    """From the cell of each row."""
    return np.unique(cells, return_counts=True)


def hash_histograms(hashes: np.ndarray, counts: np.ndarray) -> dict[str, Cells]:
    """From the uint32 hashes of some values, and how many rows each has."""
    hashes, counts = hashes[counts > 0], counts[counts > 0]
    groups = np.bincount(hashes % MAX_CELLS, counts)
    return {HASH_GROUPS: (np.flatnonzero(groups), groups[groups > 0]), LEAST_HASHES: (hashes, counts)}
