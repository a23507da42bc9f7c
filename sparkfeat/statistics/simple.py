"""The statistics whose size does not grow with the data.

They are counts of rows, histograms of a few cells, extremes, examples of spellings, and the order of classes.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.keys import KEY_TYPE, NULL_TEXTS, lose_spelling_as_numbers, plain_keys, read_keys
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.statistics.base import Accumulator, Statistic

MAX_CELLS = 512
# The two histograms of hashed values. The first has every row. The second is a bottom-k sketch: a random sample of the
# distinct values, and the same sample in any data.
HASH_GROUPS, LEAST_HASHES = "hash_groups", "least_hashes"

Cells = tuple[np.ndarray, np.ndarray]  # The cells of a histogram, which are whole numbers, and a count for each.

_CELLS_SCHEMA = pa.schema({"member": pa.int32(), "name": pa.string(), "cell": pa.int64(), "count": pa.int64()})


class Tally(NamedTuple):
    """Of one feature's columns, in one batch."""

    rows: int
    nulls: int
    empty: int
    uncomposed: int  # How many of the columns had text that composing changed.


@dataclass(frozen=True)
class CountRows(Statistic):
    """Counts rows, and those that are null or empty. Every feature gets it. It takes a `Tally`."""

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


@dataclass(frozen=True)
class CountCells(Statistic):
    """Counts small histograms, which let a comparison see features that have neither a vocabulary nor quantiles.

    It takes `Cells` by a histogram's name. A cell may come twice. Each histogram keeps its `most` least cells.
    """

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
            distinct, indices = np.unique(cells, return_inverse=True)
            sums = np.bincount(indices, counts).astype(np.int64)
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


class _Minima(Accumulator):
    """Keeps the least value under each key, which any partitioning finds. Its Arrow form has each pair as JSON."""

    def __init__(self) -> None:
        self._minima: dict[tuple[Any, ...], Any] = {}

    def to_arrow(self) -> pa.Table:
        return pa.table({"pair": pa.array(map(json.dumps, self._minima.items()), pa.string())})

    def merge(self, other: pa.Table) -> None:
        for key, value in map(json.loads, other["pair"].to_pylist()):
            self._note(tuple(key), value)

    def _note(self, key: tuple[Any, ...], value: Any) -> None:
        self._minima[key] = min(value, self._minima.get(key, value))


@dataclass(frozen=True)
class FindExtremes(Statistic):
    """Finds the least and the greatest number. It takes float64 [rows], with NaN for a missing value."""

    def accumulator(self, members: int) -> "_Extremes":
        return _Extremes()


class _Extremes(_Minima):
    def update(self, member: int, values: np.ndarray) -> None:
        self._note((member, "least"), float(np.fmin.reduce(values, initial=np.inf)))
        self._note((member, "negated greatest"), -float(np.fmax.reduce(values, initial=-np.inf)))

    def fields(self, member: int) -> dict[str, Any]:
        least = self._minima.get((member, "least"), np.inf)
        greatest = -self._minima.get((member, "negated greatest"), np.inf)
        return {"extremes": (least, greatest) if least <= greatest else None}


@dataclass(frozen=True)
class NoteSpellings(Statistic):
    """Notes how the keys of a hashed feature are spelled, since it has no vocabulary that would show it.

    It takes a mapping from each column's name to its distinct keys.
    """

    def accumulator(self, members: int) -> "_Spellings":
        return _Spellings()


class _Spellings(_Minima):
    """Keeps an example for each member, kind of spelling and column."""

    def update(self, member: int, values: Mapping[str, pa.Array]) -> None:
        for column, keys in values.items():
            masks = {
                "number": pa.array(lose_spelling_as_numbers(keys)),  # Such as `007`.
                "null": pc.is_in(keys, pa.array(NULL_TEXTS, KEY_TYPE)),  # Such as `NA`.
                "other": pc.not_equal(plain_keys(keys), keys),  # Such as `5.0`.
            }
            for topic, mask in masks.items():
                if least := pc.min(keys.filter(mask)).as_py():
                    self._note((member, topic, column), least.decode(errors="replace"))

    def fields(self, member: int) -> dict[str, Any]:
        by_topic: dict[str, dict[str, str]] = {"number": {}, "null": {}, "other": {}}
        for (owner, topic, column), example in sorted(self._minima.items()):
            if owner == member:
                by_topic[topic][column] = example
        return {
            "spelled_numbers": by_topic["number"],
            "null_texts": by_topic["null"],
            "hashes_other_spellings": bool(by_topic["other"]),
        }


@dataclass(frozen=True)
class NoteOrder(Statistic):
    """Notes the order that a column gives its own classes, as an ordered pandas category and a polars Enum do.

    It takes an Arrow array of this column. Its members all read that column.
    """

    column: str

    def accumulator(self, members: int) -> "_Orders":
        return _Orders(self.column)


class _Orders(_Minima):
    """Its keys are the orders that it met. Each file of a table may list other classes, such as only those it has."""

    def __init__(self, column: str) -> None:
        super().__init__()
        self._column = column

    def update(self, member: int, values: pa.Array) -> None:
        if order := declared_order(values, self._column):
            self._note(order, True)

    def fields(self, member: int) -> dict[str, Any]:
        orders = sorted(self._minima)
        longest = max(orders, key=len, default=())
        for order in orders:
            if order != tuple(key for key in longest if key in order):
                raise SparkfeatError(
                    f"Column {self._column!r} orders its classes as {listed(longest)} in one part of the data, and as "
                    f"{listed(order)} in another. Give every part the same categories."
                )
        return {"class_order": longest}


def declared_order(values: pa.Array, column: str) -> tuple[str, ...]:
    """The keys of an ordered dictionary, as text. Any other array gives none."""
    if not pa.types.is_dictionary(values.type) or not values.type.ordered:
        return ()
    keys, codes = read_keys(values.dictionary, column)
    texts = [key.decode(errors="replace") for key in keys.take(codes).drop_null().to_pylist()]
    return tuple(dict.fromkeys(texts))
