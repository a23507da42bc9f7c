"""Counts of keys, from which a vocabulary is chosen."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.statistics.accumulator import Accumulator, KeyedStatistic
from sparkfeat.statistics.top_keys import TopKeys, count_columns
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID


@dataclass(frozen=True)
class CountKeys(KeyedStatistic):
    """Counts each key, and keeps the commonest. Features that name one vocabulary pool their counts.

    It takes the distinct keys and the rows' codes, as `read_keys` gives them.
    """

    vocabulary: str
    min_count: int = 1
    max_size: int | None = None
    sort_by_value: bool = False  # Otherwise the commonest key is first.
    oov_buckets: int = 0  # It changes no count. It is here because features that share ids must agree on it.
    is_given: bool = False  # Whether the declaration lists the keys, so that the data only counts them.
    follows: bool = False  # Whether it takes its options from the other features that name the vocabulary.

    @property
    def first_id(self) -> int:
        """The id of the vocabulary's first key. The classes of a label have no reserved ids before them."""
        return FIRST_UNKNOWN_ID + self.oov_buckets if self.oov_buckets else 0

    @property
    def can_be_mapped(self) -> bool:
        """Whether it is a vocabulary of ids that the data decides. Classes, groups and given values stay in memory."""
        return self.oov_buckets > 0 and self.max_size != 0 and not self.is_given

    def accumulator(self, members: int) -> "ValueCounts":
        return ValueCounts(members, tells_keys_apart=self.max_size != 0)

    def selection(self, members: int) -> TopKeys:
        return TopKeys(self.vocabulary, members, self.min_count, self.max_size, sort_by_value=self.sort_by_value)


class ValueCounts(Accumulator):
    """Its Arrow form has `key` and a count for each member. A key may have several rows, and null is a key too."""

    def __init__(self, members: int, tells_keys_apart: bool = True) -> None:
        self._members = members
        self._tells_keys_apart = tells_keys_apart
        self._schema = pa.schema({"key": pa.binary()} | dict.fromkeys(count_columns(members), pa.int64()))
        self._tables: list[pa.Table] = []

    def update(self, member: int, values: tuple[pa.Array, np.ndarray]) -> None:
        keys, codes = values
        counts = np.bincount(codes, minlength=len(keys))
        if not self._tells_keys_apart:  # Pure hashing needs only the totals, so every key counts as the empty one.
            nulls = counts[null_mask(keys)].sum()
            keys = pa.array([None, b""])
            counts = np.array([nulls, len(codes) - nulls])
        if not counts.all():
            keys = keys.filter(pa.array(counts > 0))
            counts = counts[counts > 0]
        columns = [np.zeros(len(keys), np.int64)] * self._members
        columns[member] = counts
        self._tables.append(pa.table([keys.cast(pa.binary()), *columns], schema=self._schema))

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables(self._tables) if self._tables else self._schema.empty_table()

    def merge(self, other: pa.Table) -> None:
        self._tables.append(other)
