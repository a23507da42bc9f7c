"""Chooses a vocabulary from counted keys, and holds little more than the keys that will stay."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.statistics.accumulator import Selection
from sparkfeat.statistics.ranking import commonest_first, highest_first, pooled_counts
from sparkfeat.vocabulary import Vocabulary

MAX_KEYS = 10_000_000
MAX_KEY_BYTES = 256 << 20

_NUMBER = re.compile(rb"[+-]?\d+(\.\d+)?")
_TOTALS = _OBSERVED, _COUNTED, _DISTINCT = range(3)  # Of all values, of those that are not null, and of their keys.


def count_columns(members: int) -> list[str]:
    return [f"count_{member}" for member in range(members)]


class TopKeys(Selection):
    """The commonest keys, with totals over all the keys.

    Its Arrow form has `key`, a count for each member, and `total`. A row with a `total` holds that total, and no key.

    Args:
        name: Of the vocabulary.
        min_count, max_size: They apply to the sum of the members' counts.
        sort_by_value: Order the keys by their value, and not by their count.
        takes_turns: Keep the commonest keys of each member in turn, and not those of the members' sum.
        payload: The type of a further column of that name, which stays with each key.
    """

    def __init__(
        self,
        name: str,
        members: int,
        min_count: int = 1,
        max_size: int | None = None,
        *,
        sort_by_value: bool = False,
        takes_turns: bool = False,
        payload: pa.DataType | None = None,
    ) -> None:
        self.name = name
        self.count_columns = count_columns(members)
        self.key_bytes = 0
        self._min_count = min_count
        self._max_size = max_size
        self._sort_by_value = sort_by_value
        self._takes_turns = takes_turns
        self._schema = pa.schema({"key": pa.binary()} | dict.fromkeys(self.count_columns, pa.int64()))
        if payload is not None:
            self._schema = self._schema.append(pa.field("payload", payload))
        self._totals = np.zeros((len(_TOTALS), members), np.int64)
        self._tables: list[pa.Table] = []
        self._rows = 0

    def update(self, sums: pa.Table) -> None:
        present = sums.filter(sums["key"].is_valid()) if sums["key"].null_count else sums
        self._totals[_OBSERVED] += self._column_sums(sums)
        self._totals[_COUNTED] += self._column_sums(present)
        if self._max_size != 0:
            self._choose_from(present)

    def to_arrow(self) -> pa.Table:
        self.trim()
        columns = {field.name: pa.nulls(len(_TOTALS), field.type) for field in self._schema}
        totals = pa.table(columns | dict(zip(self.count_columns, self._totals.T, strict=True)), schema=self._schema)
        tables = [totals.append_column("total", pa.array(_TOTALS, pa.int8()))]
        tables += [table.append_column("total", pa.nulls(len(table), pa.int8())) for table in self._tables]
        return pa.concat_tables(tables)

    def merge(self, other: pa.Table) -> None:
        is_total = other["total"].is_valid()
        for row in other.filter(is_total).to_pylist():
            self._totals[row["total"]] += [row[name] for name in self.count_columns]
        self._keep(other.select(self._schema.names).filter(other["key"].is_valid()))

    def fields(self, member: int) -> dict[str, Any]:
        return self.totals(member) | {"vocabulary": self.vocabulary, "counts": self.counts(member)}

    def totals(self, member: int) -> dict[str, Any]:
        return {"observed": int(self._totals[_OBSERVED, member]), "counted": int(self._totals[_COUNTED, member])}

    def counts(self, member: int) -> np.ndarray:
        """How often one member had each key of the vocabulary."""
        return self._ordered[self.count_columns[member]].to_numpy()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Read it only after the last merge. The members share this one object."""
        return Vocabulary(self._ordered["key"].combine_chunks(), self.distinct)

    @property
    def distinct(self) -> int:
        """How many keys there were, before any were cut."""
        return int(self._totals[_DISTINCT, 0])

    def kept(self) -> pa.Table:
        """The keys that stay, with their counts, in no order."""
        self.trim()
        return pa.concat_tables([self._schema.empty_table(), *self._tables])

    @property
    def size(self) -> int:
        """How many keys the vocabulary will have at least."""
        return self._rows if self._max_size is None else min(self._rows, self._max_size)

    def trim(self) -> None:
        """Drops the keys that are past `max_size`."""
        if self._rows > self.size:
            top = self._top_k()
            self._tables = []
            self._rows = self.key_bytes = 0
            self._keep(top)

    def _choose_from(self, sums: pa.Table) -> None:
        self._totals[_DISTINCT] += len(sums)
        if self._min_count > 1:
            sums = sums.filter(pa.array(pooled_counts(sums) >= self._min_count))
        self._keep(sums)

    def _keep(self, sums: pa.Table) -> None:
        self._tables.append(sums)
        self._rows += len(sums)
        self.key_bytes += _text_bytes(sums["key"])
        if self._max_size is not None and self._rows > 2 * self._max_size:
            self.trim()

    def _column_sums(self, sums: pa.Table) -> list[int]:
        return [pc.sum(sums[name], min_count=0).as_py() for name in self.count_columns]

    def _top_k(self) -> pa.Table:
        sums = pa.concat_tables(self._tables).combine_chunks()
        order = highest_first(sums["key"], -self._best_ranks(sums)) if self._takes_turns else commonest_first(sums)
        return sums.take(order[: self.size])

    def _best_ranks(self, sums: pa.Table) -> np.ndarray:
        """For each key, the best rank that it has with any member."""
        orders = [pc.sort_indices(sums, [(name, "descending"), ("key", "ascending")]) for name in self.count_columns]
        return np.min([np.argsort(order) for order in orders], axis=0)

    @cached_property
    def _ordered(self) -> pa.Table:
        """The keys and their counts, in the order of their ids."""
        top = self._top_k() if self._rows else self._schema.empty_table()
        if not self._sort_by_value:
            return top
        return top.take(pa.array(order_by_value(top["key"].to_pylist()), pa.int64()))


def order_by_value(keys: Sequence[bytes]) -> list[int]:
    """The places of the keys in ascending order, which is numerical if all are numbers."""
    sortable: Sequence[Any] = keys
    if all(map(_NUMBER.fullmatch, keys)):
        sortable = [(Decimal(key.decode()), key) for key in keys]
    return sorted(range(len(keys)), key=sortable.__getitem__)


def require_within_limits(selections: Sequence[TopKeys]) -> None:
    """Refuses vocabularies that are too large together, while they are still being chosen."""
    if sum(selection.key_bytes for selection in selections) > MAX_KEY_BYTES:
        for selection in selections:
            selection.trim()
    sizes = {selection.name: selection.size for selection in selections}
    _require_small(sizes, {selection.name: selection.key_bytes for selection in selections})


def require_room(vocabularies: Mapping[str, Vocabulary]) -> None:
    """The same limits, for finished vocabularies."""
    sizes = {name: len(vocabulary) for name, vocabulary in vocabularies.items()}
    _require_small(sizes, {name: _text_bytes(vocabulary.keys) for name, vocabulary in vocabularies.items()})


def _require_small(sizes: Mapping[str, int], key_bytes: Mapping[str, int]) -> None:
    if sum(sizes.values()) > MAX_KEYS:
        raise _too_large(sizes, f"{MAX_KEYS:,} values")
    if sum(key_bytes.values()) > MAX_KEY_BYTES:
        raise _too_large(key_bytes, f"{MAX_KEY_BYTES >> 20} MiB of text")


def _too_large(sizes: Mapping[str, int], limit: str) -> SparkfeatError:
    largest = max(sizes, key=sizes.__getitem__)
    return SparkfeatError(
        f"The vocabularies together may hold {limit}, and the data has more. The largest is {largest!r}. "
        "Set its max_size or min_count, or hash it with max_size=0 and many oov_buckets. To keep every id, give a "
        "folder for the vocabularies: storageDir on Spark, and storage_dir in sparkfeat.fit or a configuration."
    )


def _text_bytes(keys: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(keys), min_count=0).as_py())
