"""Cuts a stream of counted keys down to a vocabulary, holding little more than the keys that will stay."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.statistics.model import CountKeys

MAX_KEYS = 10_000_000
MAX_KEY_BYTES = 256 << 20

_NUMBER = re.compile(rb"[+-]?\d+(\.\d+)?")


class Shortlist:
    """Takes tables of `key` and one count column for each feature. No key may come twice."""

    def __init__(self, request: CountKeys, count_columns: list[str]) -> None:
        self.request = request
        self._count_columns = count_columns
        self._tables: list[pa.Table] = []
        self._rows = 0
        self._bytes = 0

    def add(self, counted: pa.Table) -> None:
        if self.request.min_count > 1:
            counted = counted.filter(pa.array(self._totals(counted) >= self.request.min_count))
        self._hold(counted)
        if self.request.max_size is not None and self._rows > 2 * self.request.max_size:
            self.cut()

    @property
    def size(self) -> int:
        """How many keys the vocabulary will have at least."""
        return self._rows if self.request.max_size is None else min(self._rows, self.request.max_size)

    @property
    def key_bytes(self) -> int:
        return self._bytes

    def cut(self) -> list[pa.Table]:
        """Drops what is past `max_size`, and returns the rest in no particular order."""
        if self._rows > self.size:
            kept = self._by_count()
            self._tables, self._rows, self._bytes = [], 0, 0
            self._hold(kept)
        return self._tables

    def ordered(self, empty: pa.Table) -> pa.Table:
        """The vocabulary, in the order of its ids."""
        if not self._rows:
            return empty
        kept = self._by_count()
        if not self.request.sort_by_value:
            return kept
        keys = kept["key"].to_pylist()
        if all(map(_NUMBER.fullmatch, keys)):
            keys = [(Decimal(key.decode()), key) for key in keys]
        return kept.take(pa.array(sorted(range(len(keys)), key=keys.__getitem__), pa.int64()))

    def _hold(self, counted: pa.Table) -> None:
        self._tables.append(counted)
        self._rows += counted.num_rows
        self._bytes += pc.sum(pc.binary_length(counted["key"])).as_py() or 0

    def _totals(self, counted: pa.Table) -> np.ndarray:
        return np.sum([counted[name].to_numpy() for name in self._count_columns], axis=0)

    def _by_count(self) -> pa.Table:
        counted = pa.concat_tables(self._tables).combine_chunks()
        totals = self._totals(counted)
        if self.request.for_each:
            orders = [
                pc.sort_indices(counted, [(one, "descending"), ("key", "ascending")]) for one in self._count_columns
            ]
            totals = -np.min([np.argsort(order) for order in orders], axis=0)
        ranking = pa.table({"total": totals, "key": counted["key"]})
        order = pc.sort_indices(ranking, [("total", "descending"), ("key", "ascending")])
        return counted.take(order[: self.size])


def require_within_limits(shortlists: Iterable[Shortlist]) -> None:
    lists = list(shortlists)
    if sum(one.size for one in lists) > MAX_KEYS:
        largest, limit = max(lists, key=lambda one: one.size), f"{MAX_KEYS:,} values"
    elif sum(one.key_bytes for one in lists) > MAX_KEY_BYTES:
        for one in lists:
            one.cut()
        if sum(one.key_bytes for one in lists) <= MAX_KEY_BYTES:
            return
        largest, limit = max(lists, key=lambda one: one.key_bytes), f"{MAX_KEY_BYTES >> 20} MiB of text"
    else:
        return
    raise _too_large(largest.request.vocabulary, limit)


def require_room(vocabularies: Mapping[str, pa.Array]) -> None:
    """The same limits, for the keys of finished vocabularies."""
    counts = {name: len(keys) for name, keys in vocabularies.items()}
    sizes = {name: pc.sum(pc.binary_length(keys)).as_py() or 0 for name, keys in vocabularies.items()}
    if sum(counts.values()) > MAX_KEYS:
        raise _too_large(max(counts, key=counts.__getitem__), f"{MAX_KEYS:,} values")
    if sum(sizes.values()) > MAX_KEY_BYTES:
        raise _too_large(max(sizes, key=sizes.__getitem__), f"{MAX_KEY_BYTES >> 20} MiB of text")


def _too_large(largest: str, limit: str) -> SparkfeatError:
    return SparkfeatError(
        f"The vocabularies together may hold {limit}, and the data has more. The largest is "
        f"{largest!r}. Set its max_size or min_count, "
        "or hash it with max_size=0 and many oov_buckets."
    )
