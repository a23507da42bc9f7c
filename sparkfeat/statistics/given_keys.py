"""Counts of keys for a vocabulary that the declaration lists."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys, NewKeys
from sparkfeat.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class CountGivenKeys(CountNewKeys):
    """Stands in for a `CountKeys` in a first fit. Keys that are not given are counted only in total."""

    @classmethod
    def of(cls, counting: CountKeys, keys: pa.Array, type_: str) -> "CountGivenKeys":
        return cls(counting, Vocabulary(keys, len(keys)), type_, any_spelling=True, min_count=1, max_size=1)

    def selection(self, members: int) -> "GivenKeys":
        return GivenKeys(self, members)


class GivenKeys(NewKeys):
    def fields(self, member: int) -> dict[str, Any]:
        counts = self.known_counts(member, len(self._given))
        return self.totals(member) | {"vocabulary": self._given, "counts": counts}

    @cached_property
    def _given(self) -> Vocabulary:
        given = self._statistic.known
        assert given is not None, "The caller collects with the whole plan."
        return Vocabulary(given.keys, len(given) + self.vocabulary.distinct)
