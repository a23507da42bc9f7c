"""Counts of keys in new data, split into those that a vocabulary knows and those that it lacks."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.statistics.accumulator import Accumulator, KeyedStatistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.top_keys import TopKeys
from sparkfeat.vocabulary import ABSENT, Vocabulary


@dataclass(frozen=True, eq=False)
class CountNewKeys(KeyedStatistic):
    """Stands in for a `CountKeys` that has been fitted, and takes the same values."""

    fitted: CountKeys
    known: Vocabulary | None
    type_: str  # Of the new column. It decides which spellings a key meets.
    any_spelling: bool
    min_count: int  # These three choose among the new keys, as in `TopKeys`.
    max_size: int | None
    takes_turns: bool = False

    def accumulator(self, members: int) -> Accumulator:
        return self.fitted.accumulator(members)

    def selection(self, members: int) -> "NewKeys":
        return NewKeys(self, members)

    def without_lookups(self) -> "CountNewKeys":
        return replace(self, known=None)


class NewKeys(TopKeys):
    """Its vocabulary has only the new keys. In its Arrow form, a known key has a `place` and no `key`."""

    def __init__(self, statistic: CountNewKeys, members: int) -> None:
        name = statistic.fitted.vocabulary
        super().__init__(name, members, statistic.min_count, statistic.max_size, takes_turns=statistic.takes_turns)
        self._statistic = statistic
        self._known_sums: list[pa.Table] = []  # With `place` and the counts.

    def to_arrow(self) -> pa.Table:
        new = super().to_arrow()
        new = new.append_column("place", pa.nulls(len(new), pa.int32()))
        return pa.concat_tables([new, *self._known_sums], promote_options="default")

    def merge(self, other: pa.Table) -> None:
        super().merge(other)
        self._known_sums.append(other.select([*self.count_columns, "place"]).drop_null())

    def known_sums(self) -> list[pa.Table]:
        """Tables of `place` and the counts. A place may have several rows."""
        return self._known_sums

    def known_counts(self, member: int, size: int) -> np.ndarray:
        """How often one member had each of the `size` keys of the fitted vocabulary."""
        counts = np.zeros(size, np.int64)
        for sums in self._known_sums:  # Several spellings may have one place.
            np.add.at(counts, sums["place"].to_numpy(), sums[self.count_columns[member]].to_numpy())
        return counts

    def _choose_from(self, sums: pa.Table) -> None:
        statistic = self._statistic
        assert statistic.known is not None, "The step that selects gets the whole plan."
        keys = sums["key"].cast(KEY_TYPE).combine_chunks()
        places, _ = statistic.known.look_up(keys, statistic.type_, statistic.any_spelling)
        is_known = places != ABSENT
        known = sums.select(self.count_columns).filter(pa.array(is_known))
        self._known_sums.append(known.append_column("place", pa.array(places[is_known], pa.int32())))
        super()._choose_from(sums.filter(pa.array(~is_known)))
