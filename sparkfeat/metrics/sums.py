"""Tables of sums by key, which can be added together in any order, and arithmetic on runs of their sorted rows."""

from collections.abc import Sequence

import numpy as np

Sums = dict[str, np.ndarray]  # Columns of one length. Some are keys, and the others are float64 sums.


def add_up(parts: Sequence[Sums], keys: Sequence[str]) -> Sums:
    """One row for each distinct key of the parts, in ascending order, with the sum of each other column."""
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    varying = [table[key] for key in keys if (table[key] != table[key][:1]).any()]
    if varying:
        table = take(table, np.lexsort(varying[::-1]))
    starts = run_starts(table, keys)
    return {name: values[starts] if name in keys else run_sums(values, starts) for name, values in table.items()}


def take(table: Sums, rows: np.ndarray) -> Sums:
    return {name: values[rows] for name, values in table.items()}


def run_starts(table: Sums, keys: Sequence[str]) -> np.ndarray:
    """The first row of each run of equal keys."""
    is_start = np.zeros(len(table[keys[0]]), bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= table[key][1:] != table[key][:-1]
    return np.flatnonzero(is_start)


def run_sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, starts, dtype=np.float64)


def for_each_row(by_run: np.ndarray, starts: np.ndarray, rows: int) -> np.ndarray:
    return np.repeat(by_run, np.diff(starts, append=rows))


def later_sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each row, the sum of the later rows of its run. The runs [1, 2, 4] and [8, 16] give [6, 4, 0] and [16, 0]."""
    running = np.cumsum(values, dtype=np.longdouble)  # A light run may follow heavy ones.
    last_rows = np.append(starts, len(values))[1:] - 1
    return (for_each_row(running[last_rows], starts, len(values)) - running).astype(np.float64)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
