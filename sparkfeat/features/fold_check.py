"""Notices fitted rows that come back in other folds, where a target encoding would show them their own targets.

That happens when row ids are numbered anew, drawn anew or left null. An id cannot tell by itself: validation rows may
start from 0 again, and that is harmless. So the check asks what the rows *are*.

A *cell* is a pair of a group and a target, such as (shop "a", bought). For a random sample of the cells, the fit keeps
how many rows each had in each fold. The sample is the cells with the least hashes, so it is the same in any data.

    The fit         (a, yes): 1 row in fold 0       (b, no): 1 row in fold 3
    Fitted rows     (a, yes) in fold 0              They never overfill a cell, nor a fold of a cell
    Renumbered      (a, yes) in fold 2              They never overfill a cell, but they overfill its folds
    New rows        (a, no), or (b, no) twice       They soon overfill a cell, such as one that was empty

Rows are refused once they overfill folds and no cell, though new rows would have overfilled many cells by then.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.columns.folds import PRIME, hash_input, mix
from sparkfeat.columns.hashing import murmur3
from sparkfeat.statistics.cells import CountCells

SAMPLE = CountCells(most=4096)
# By how the target is hashed, the name under which the fit keeps the sample.
SAMPLE_NAMES = {"key": "folds_by_class", "number": "folds_by_number"}

_FOLD_ROOM = 32  # An entry of the sample is its cell's hash times this, plus the fold.
_ENOUGH = 16  # So many overfilled cells are expected of new rows, which then have none once in ten million times.


def entries_of(
    groups: tuple[pa.Array, np.ndarray], target: pa.Array, column: str, reading: str, folds: np.ndarray
) -> np.ndarray:
    """int64 [rows]: each row's cell and fold as one number. `groups` is what `read_groups` gives."""
    keys, codes = groups
    group_hashes = mix(0, murmur3(keys).astype(np.int64) % PRIME)
    cells = mix(group_hashes[codes], hash_input(target, column, reading))
    return cells * _FOLD_ROOM + folds


class FoldCheck:
    """It adds up successive batches, since one may be too small a part of the fitted rows to tell."""

    def __init__(self, entries: Sequence[int], counts: Sequence[int]) -> None:
        stored, stored_counts = np.array(entries, np.int64), np.array(counts, np.int64)
        # A full sample may lack some folds of its last cell.
        self._end = stored[-1] // _FOLD_ROOM * _FOLD_ROOM if len(stored) == SAMPLE.most else PRIME * _FOLD_ROOM
        self._entries = stored[stored < self._end]
        self._entry_rows = stored_counts[stored < self._end]
        self._cells, cell_of_entry = np.unique(self._entries // _FOLD_ROOM, return_inverse=True)
        self._cell_rows = np.bincount(cell_of_entry, self._entry_rows)
        self._seen = np.zeros(len(self._cells))  # The rows of each cell, in the latest run of suspect batches.

    def finds_a_leak(self, entries: np.ndarray) -> bool:
        """Takes `entries_of` a batch. Threads may lose a batch's counts, which only delays the finding."""
        sampled = entries[entries < self._end]
        if not len(sampled):
            return False
        earlier, self._seen = self._seen, np.zeros(len(self._cells))
        rows = _counts_among(self._cells, sampled // _FOLD_ROOM)
        if not _fit_into(self._cell_rows, rows):  # Some rows are new.
            return False
        if _fit_into(self._entry_rows, _counts_among(self._entries, sampled)):  # All are in their folds.
            return False
        assert rows is not None
        seen = earlier + rows if _fit_into(self._cell_rows, earlier + rows) else rows
        full_cells = int(np.count_nonzero(seen == self._cell_rows))
        if min(full_cells, self._overfilled_by_new_rows(seen.sum())) >= _ENOUGH:
            return True
        self._seen = seen
        return False

    def _overfilled_by_new_rows(self, rows: float) -> float:
        """How many cells so many new rows would overfill."""
        share = rows / self._cell_rows.sum()
        # As Good and Turing showed, new rows fall into empty cells as often as fitted rows were alone in theirs.
        expected = share * np.count_nonzero(self._cell_rows == 1)
        for size, cells in zip(*np.unique(self._cell_rows, return_counts=True), strict=True):
            mean = share * size  # The cell's new rows are about normal, with this as their variance too.
            expected += cells * math.erfc((size + 0.5 - mean) / math.sqrt(2 * mean)) / 2
        return float(expected)


def _counts_among(known: np.ndarray, numbers: np.ndarray) -> np.ndarray | None:
    """How often each of `known`, which ascend, is among the numbers. None if some number is not known."""
    places = np.searchsorted(known, numbers).clip(max=len(known) - 1)
    return np.bincount(places, minlength=len(known)) if (known[places] == numbers).all() else None


def _fit_into(room: np.ndarray, counts: np.ndarray | None) -> bool:
    return counts is not None and bool((counts <= room).all())
