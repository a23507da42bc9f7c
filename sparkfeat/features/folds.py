"""Gives each row of a target encoding its fold, and notices fitted rows that come back in other folds.

A fold is a hash of a column such as a row id (`read_folds`), or of all the row's inputs (`hash_rows`). Both are stored
formats. An input is hashed in a form that every route agrees on, so that a row is in one fold wherever it is encoded:

    "key"       The hash of its key, in which `007`, `7.0` and 7 are one
    "number"    Its value as a float32, which hides the last digits that parsers and narrower types change
    "time"      Its whole seconds

The arithmetic is modulo a prime below 2^31. So every product fits int64, and an ONNX graph can repeat it.
"""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import murmur3, read_keys, typed_keys
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.times import read_wall_clock
from sparkfeat.features.grouped import may_be_text, once_per_array
from sparkfeat.statistics.simple import CountCells

READINGS = ("key", "number", "time")
PRIME = 2**31 - 1
NULL_HASH = 1_234_567_891
NUMBER_SCALE = 2.0**40  # It makes whole numbers of the fractions that matter, and loses no bit.

_MULTIPLIER = 950_706_376

_latest = threading.local()  # The last call of `hash_rows`.

SAMPLE = CountCells(most=4096)

# An entry of the sample packs the hash of a row's inputs, that of its target and its fold, as digits in these bases.
_TARGET_BASE, _FOLD_BASE = 65_521, 32
_INPUTS_STEP = _TARGET_BASE * _FOLD_BASE
_ENOUGH = 16  # Where chance would give this many, it gives none about once in ten million times.
_NEARLY_ALL = 0.9
_MANY_KNOWN_ROWS = 0.3  # New rows fall into fitted cells a third as often at most, if nearly all of those have one row.
_MANY_MOVED_ROWS = 0.05
_FEW_OTHER_TARGETS = 0.02


@once_per_array
def read_folds(values: pa.Array, column: str, folds: int) -> np.ndarray:
    """The fold of each row, or `folds` for a null. Every spelling of a value has the same fold, also `007` and 7."""
    hashes, is_null = _key_hashes(values, column)
    return np.where(is_null, folds, hashes % folds).astype(np.int32)


def hash_rows(columns: Mapping[str, pa.Array], inputs: Sequence[tuple[str, str]], constants: Mapping[str, int]) -> Any:
    """int64 [rows], below PRIME. `inputs` has each column with its reading, and `constants` some columns' fixed hashes.

    The target encodings of a batch all ask for the same hash, so each thread remembers its latest.
    """
    arrays = [columns[column] for column, _ in inputs]
    arguments = (tuple(inputs), dict(constants))
    references, last_arguments, hashes = getattr(_latest, "hash", ([], None, None))
    are_last_arrays = (reference() is array for reference, array in zip(references, arrays, strict=True))
    if last_arguments != arguments or not all(are_last_arrays):
        hashes = 0
        for values, (column, reading) in zip(arrays, inputs, strict=True):
            hashes = mix(hashes, constants[column] if column in constants else hash_input(values, column, reading))
        _latest.hash = (list(map(weakref.ref, arrays)), arguments, hashes)
    return hashes


def mix(state: Any, number: Any) -> Any:
    """One step of the hash, for int64 in NumPy or in a graph. The square keeps evenly spaced numbers from lining up."""
    spread = (state + number) * _MULTIPLIER % PRIME
    return (spread * spread + spread) % PRIME


@once_per_array
def hash_input(values: pa.Array, column: str, reading: str) -> np.ndarray:
    """int64 [rows], below PRIME."""
    if reading == "key":
        hashes, is_null = _key_hashes(values, column)
        return np.where(is_null, NULL_HASH, hashes % PRIME)
    if reading == "time":
        seconds = read_wall_clock(values, column, ZoneInfo("UTC"))
        return seconds.fill_null(NULL_HASH).to_numpy() % PRIME
    with np.errstate(over="ignore"):
        numbers = read_matrix(values, column).astype(np.float32).astype(np.float64)
    is_finite = np.isfinite(numbers)
    scaled = np.where(is_finite, numbers, 0) * NUMBER_SCALE
    is_large = np.abs(scaled) >= 2.0**62
    scaled[is_large] = np.fmod(scaled[is_large], PRIME)  # It is exact, but far slower than the integers' remainder.
    whole = np.floor(scaled).astype(np.int64) % PRIME
    return np.where(is_finite.any(axis=1), whole.sum(axis=1) % PRIME, NULL_HASH)  # An array counts as its sum.


def _key_hashes(values: pa.Array, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash as int64, and whether it is null."""
    keys, codes = read_keys(values, column)
    hashes = murmur3(typed_keys(keys) if may_be_text(values) else keys)
    return hashes.astype(np.int64)[codes], null_mask(keys)[codes]


def entries_of(inputs: np.ndarray, targets: np.ndarray, folds: np.ndarray | int) -> np.ndarray:
    """Each row's cell and fold as one number. The first two arguments are hashes below PRIME."""
    return inputs * _INPUTS_STEP + targets % _TARGET_BASE * _FOLD_BASE + folds


class FoldCheck:
    """Notices fitted rows that come back in other folds, where a target encoding would show them their own targets.

    That happens when row ids are numbered anew, drawn anew or left null. An id cannot tell by itself: validation rows
    may start from 0 again, and that is harmless. So the check asks what the rows *are*.

    A *cell* is what is known of a row besides its id: its target, its group and, where they do not decide its fold, its
    other inputs. For a random sample of the cells, the fit keeps how many rows each had in each fold. The sample is the
    cells with the least hashes, so it is the same in any data.

        The fit         (a, yes): 1 row in fold 0       (b, no): 1 row in fold 3
        Fitted rows     (a, yes) in fold 0              They overfill neither a cell nor a fold of a cell
        Renumbered      (a, yes) in fold 2              They overfill no cell, but they overfill its folds
        New rows        (a, no), or (b, no) twice       They soon overfill a cell, such as one that was empty

    Where nearly every fitted row has a cell to itself, a row in such a cell is that row, and must be in its fold.
    Otherwise rows are refused if they overfill folds but hardly a cell, though new rows would have overfilled many
    cells.

    It adds up successive batches, since one may be too small a part of the fitted rows to tell.

    Args:
        has_other_inputs: Whether a cell has more of a row than its group and its target.
        tolerance: Rows that were added since the fit overfill some cells. This many are allowed, as a share of those
            that all-new rows would overfill.
    """

    def __init__(self, entries: Sequence[int], counts: Sequence[int], has_other_inputs: bool, tolerance: float) -> None:
        stored, stored_counts = np.array(entries, np.int64), np.array(counts, np.int64)
        # A full sample may lack some entries of its last inputs.
        self._end = (stored[-1] // _INPUTS_STEP if len(stored) == SAMPLE.most else PRIME) * _INPUTS_STEP
        self._tolerance = tolerance
        self._entries = stored[stored < self._end]
        self._entry_rows = stored_counts[stored < self._end]
        self._cells, cell_of_entry = np.unique(self._entries // _FOLD_BASE, return_inverse=True)
        self._cell_rows = np.bincount(cell_of_entry, self._entry_rows)
        self._single_rows = int(np.count_nonzero(self._cell_rows == 1))
        self._knows_rows = has_other_inputs and self._single_rows >= _NEARLY_ALL * self._cell_rows.sum()
        # Where cells have one size by design, new rows of that design fill them exactly too.
        _, cells = np.unique(self._cell_rows[self._cell_rows > 1], return_counts=True)
        self._informative_cells = len(self._cells) - int(cells.max(initial=0))
        self._suspects = np.zeros(0, np.int64)  # The sampled entries of the latest run of suspect batches.

    def finds_a_leak(self, entries: np.ndarray) -> bool:
        """Takes `entries_of` a batch. Threads may lose a batch, which only delays the finding."""
        sampled = entries[entries < self._end]
        if not len(sampled):
            return False
        earlier, self._suspects = self._suspects, sampled[:0]
        weigh = self._evidence_of_rows if self._knows_rows else self._evidence_of_counts
        run, evidence = sampled, weigh(sampled)
        if evidence is None:
            return False
        if len(earlier) and (joint_evidence := weigh(np.append(earlier, sampled))) is not None:
            run, evidence = np.append(earlier, sampled), max(evidence, joint_evidence)
        if evidence >= _ENOUGH:
            return True
        self._suspects = run[-SAMPLE.most * _ENOUGH :]
        return False

    def _evidence_of_rows(self, entries: np.ndarray) -> float | None:
        """How many fitted rows are in other folds. None if they are too few to be suspect."""
        cells = entries // _FOLD_BASE
        is_known = np.isin(cells, self._cells)
        moved = len(np.unique(cells[is_known & ~np.isin(entries, self._entries)]))
        # Later rows of the same subjects may have the same inputs, but then often have other targets.
        has_other_target = ~is_known & np.isin(entries // _INPUTS_STEP, self._entries // _INPUTS_STEP)
        if np.count_nonzero(has_other_target) > _FEW_OTHER_TARGETS * moved:
            return None
        return moved if moved >= _MANY_KNOWN_ROWS * len(np.unique(cells)) else None

    def _evidence_of_counts(self, entries: np.ndarray) -> float | None:
        """How many cells speak for fitted rows in other folds. None if the rows look new, or are in their folds."""
        rows, fitted_rows = _new_and_fitted_counts(entries // _FOLD_BASE, self._cells, self._cell_rows)
        expected = self._overfilled_by_new_rows(len(entries))
        if np.count_nonzero(rows > fitted_rows) > self._tolerance * expected:
            return None
        fold_rows, fitted_fold_rows = _new_and_fitted_counts(entries, self._entries, self._entry_rows)
        moved = np.maximum(fold_rows - fitted_fold_rows, 0).sum() - np.maximum(rows - fitted_rows, 0).sum()
        if moved < _MANY_MOVED_ROWS * len(entries):
            return None
        return float(min(moved, expected, self._informative_cells, np.count_nonzero(rows == fitted_rows)))

    def _overfilled_by_new_rows(self, rows: int) -> float:
        """How many cells so many new rows would overfill."""
        share = rows / self._cell_rows.sum()
        # As Good and Turing showed, new rows fall into empty cells as often as fitted rows were alone in theirs.
        expected = share * self._single_rows
        for size, cells in zip(*np.unique(self._cell_rows, return_counts=True), strict=True):
            mean = share * size  # The cell's new rows are about normal, with this as their variance too.
            expected += cells * math.erfc((size + 0.5 - mean) / math.sqrt(2 * mean)) / 2
        return float(expected)


def _new_and_fitted_counts(
    numbers: np.ndarray, fitted: np.ndarray, fitted_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct number, how often it comes now and how often it did in the fit. `fitted` ascends."""
    distinct, rows = np.unique(numbers, return_counts=True)
    indices = np.searchsorted(fitted, distinct).clip(max=len(fitted) - 1)
    return rows, np.where(fitted[indices] == distinct, fitted_rows[indices], 0)
