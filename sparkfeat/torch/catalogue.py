"""The items that a retriever knows: their own values (`Items`), and their encoded features (`Catalogue`).

An item is known by its value and not by its id. Items that `min_count` cut, that are hashed or that came after the fit
share an id, and each must still be told apart, excluded and recommended.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.layout import Layout, Rows, take_rows
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.vocabulary.memory import ABSENT, Vocabulary

REPEATED_ITEM = "Give the catalogue one row for each item."

_LEAST_PENDING = 1 << 16  # So many rows may wait before their repeats are first dropped.


class Items:
    """The values of distinct items, as the column had them, and the search for a value among them."""

    def __init__(self, values: pa.Array, column: str) -> None:
        self.values = values
        self.column = column
        self.type = type_name(values.type)

    def __len__(self) -> int:
        return len(self.values)

    def find(self, values: pa.Array, column: str) -> np.ndarray:
        """The index of each value, or ABSENT. Values match as they do in `encode`, so that `"7"` meets 7."""
        if pa.types.is_union(values.type):
            return by_member(values, lambda member: pa.array(self.find(member, column))).to_numpy().astype(np.int64)
        keys, codes = read_keys(composed(values), column, self.type)
        indices, _ = self._vocabulary.look_up(keys, type_name(values.type), any_spelling=True)
        return indices.take(codes).astype(np.int64)

    def objects(self, indices: np.ndarray) -> np.ndarray:
        """The values at `indices` as Python objects, in the same shape. ABSENT gives None."""
        distinct, codes = np.unique(indices, return_inverse=True)
        values = self.values.take(pa.array(distinct, mask=distinct == ABSENT)).to_pylist()
        return np.array(values, object)[codes.ravel()].reshape(indices.shape)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(_keys(self.values, self.column), len(self))


@dataclass(frozen=True)
class Catalogue:
    """One row for each item, in the order of their keys. So it depends on neither the ranks nor the rows' order."""

    items: Items
    layout: Layout  # Of the item's features.
    rows: Rows
    counts: np.ndarray  # How many rows each item had.

    @classmethod
    def of(cls, values: pa.Array, column: str, layout: Layout, rows: Rows) -> "Catalogue":
        """Of some rows as they come, with their repeats, for `merged`. `values` has the item of each."""
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if null_mask(values).any():
            raise no_item(column)
        return cls(Items(values, column), layout, rows, np.ones(len(values), np.int64))

    @property
    def digest(self) -> str:
        content = hashlib.sha256(self.items._vocabulary.digest.encode())
        for values in self.rows.values():
            for array in values if isinstance(values, list) else [values.value_lengths(), values.flatten()]:
                content.update(np.asarray(array, np.float64).tobytes())
        return content.hexdigest()

    def batch(self, indices: np.ndarray, device: torch.device) -> dict[str, Any]:
        """The features of these items. It takes no longer for a larger catalogue."""
        rows = take_rows(self.rows, indices)
        batch = self.layout.stack(rows) | self.layout.pad(rows)
        return {key: torch.from_numpy(values).to(device) for key, values in batch.items()}

    def typed_as(self, type_: str, way_out: str | None = REPEATED_ITEM) -> "Catalogue":
        """With whole numbers for values, if the type is of those and these spell them, as a CSV file's text does."""
        if type_ == self.items.type or not type_.startswith(("int", "uint")):
            return self
        try:
            values = self.items.values.cast(type_)
        except (ValueError, pa.ArrowNotImplementedError):
            return self
        return _distinct([replace(self, items=Items(values, self.items.column))], way_out)

    def with_features_of(self, other: "Catalogue") -> "Catalogue":
        """The same items. Those that `other` has too get their features from it."""
        found = other.items.find(self.items.values, self.items.column)
        indices = np.where(found == ABSENT, np.arange(len(found)), len(found) + found)
        return Catalogue(self.items, self.layout, take_rows(_joined([self.rows, other.rows]), indices), self.counts)


def merged(parts: Iterable[Catalogue], way_out: str | None) -> Catalogue | None:
    """Each item once, or None for no parts. Memory follows the items, since repeats go whenever the rows have doubled.

    Args:
        way_out: For the refusal of an item whose rows differ. With None, such an item keeps its first row.
    """
    pending: list[Catalogue] = []
    rows, limit = 0, _LEAST_PENDING
    for part in parts:
        pending.append(part)
        rows += len(part.items)
        if rows > limit:
            pending = [_distinct(pending, way_out)]
            rows = len(pending[0].items)
            limit = max(limit, 2 * rows)
    return _distinct(pending, way_out) if pending else None


def _distinct(parts: Sequence[Catalogue], way_out: str | None) -> Catalogue:
    column, layout = parts[0].items.column, parts[0].layout
    values = pa.concat_arrays([part.items.values for part in parts])
    rows = _joined([part.rows for part in parts])
    keys = _keys(values, column).dictionary_encode()
    ranks = np.argsort(pc.sort_indices(keys.dictionary).to_numpy())
    indices = ranks[keys.indices.to_numpy()]  # Of each row's item.
    _, first_rows = np.unique(indices, return_index=True)
    if way_out is not None:
        _require_same(values, layout, rows, take_rows(rows, first_rows[indices]), way_out)
    counts = np.bincount(indices, np.concatenate([part.counts for part in parts])).astype(np.int64)
    return Catalogue(Items(values.take(first_rows), column), layout, take_rows(rows, first_rows), counts)


def _require_same(values: pa.Array, layout: Layout, rows: Rows, firsts: Rows, way_out: str) -> None:
    """`firsts` has, for each row, the first row of its item."""
    differences = {}  # By a feature's name, the first row that differs.
    for key, names in layout.column_names.items():
        for name, own, first in zip(names, rows.get(key, []), firsts.get(key, []), strict=True):
            if (own != first).any():
                differences[name] = int((own != first).argmax())
    for name, padder in layout.input_sequences.items():
        lists: Any = rows[padder.key]
        if not lists.equals(firsts[padder.key]):
            differences[name] = next(
                row for row, pair in enumerate(zip(lists, firsts[padder.key], strict=True)) if pair[0] != pair[1]
            )
    for name, row in differences.items():
        raise SparkfeatError(
            f"Item {values[row].as_py()!r:.80} has several values of {name!r}, but an item has one vector. {way_out}"
        )


def _joined(parts: Sequence[Rows]) -> Rows:
    joined: Rows = {}
    for key, first in parts[0].items():
        if isinstance(first, list):
            joined[key] = [np.concatenate(columns) for columns in zip(*(part[key] for part in parts), strict=True)]
        else:
            joined[key] = pa.concat_arrays([pc.cast(part[key], first.type) for part in parts])
    return joined


def _keys(values: pa.Array, column: str) -> pa.Array:
    keys, codes = read_keys(composed(values), column)
    return keys.take(codes)


def no_item(column: str) -> SparkfeatError:
    return SparkfeatError(f"Column {column!r} has nulls, but every row needs its item. Leave those rows out.")


def parts_of(source: EncodedRows, chunks: Iterable[Rows], layout: Layout) -> Iterator[Catalogue]:
    """For `merged`. The source keeps the item's column, and has the features of `layout` among its own."""
    [(column, key)] = source.kept.items()
    try:
        for rows in chunks:
            yield Catalogue.of(rows[key], column, layout, layout.rows_from(rows, source.layout))
    except SparkfeatError as error:
        if f"Kept column {column!r} has nulls" in str(error):
            raise no_item(column) from None
        raise
