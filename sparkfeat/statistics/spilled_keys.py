"""Counts of keys that go to storage as soon as they are summed, so that no process holds them all."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.mapped.scratch import Scratch
from sparkfeat.statistics.accumulator import Accumulator, KeyedStatistic, Selection
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys, NewKeys
from sparkfeat.statistics.top_keys import count_columns

_BYTES_PER_SAMPLE = 32 << 10
_LEAST_SAMPLES = 16
_SAMPLED_KEY_BYTES = 256  # The start of a key is enough to cut the order into ranges.


@dataclass(frozen=True, eq=False)
class SpillKeys(KeyedStatistic):
    """Stands in for another count of keys, and takes the same values."""

    counting: CountKeys | CountNewKeys
    scratch: Scratch

    def accumulator(self, members: int) -> Accumulator:
        return self.counting.accumulator(members)

    def selection(self, members: int) -> "Spills":
        return Spills(self, members)

    def without_lookups(self) -> "SpillKeys":
        return replace(self, counting=self.counting.without_lookups())


@dataclass(frozen=True)
class Spill:
    """What became of some summed keys."""

    table: str  # In the scratch folder, with `key` and the counts of the keys that may stay.
    rows: int
    size: int  # In bytes.
    known_tables: list[str]  # In an update, with `place` and the counts of the keys that have ids already.
    distinct: int
    totals: list[dict[str, int]]  # For each member.


class Spills(Selection):
    """In its Arrow form, a row is a `spill` as JSON, or else one of a sample of the spilled rows."""

    def __init__(self, statistic: SpillKeys, members: int) -> None:
        self.members = members
        self.spills: list[Spill] = []
        self._statistic = statistic
        self._schema = pa.schema({"key": pa.binary()} | dict.fromkeys(count_columns(members), pa.int64()))
        self._samples = [self._schema.empty_table()]

    @property
    def sample(self) -> pa.Table:
        return pa.concat_tables(self._samples).combine_chunks()

    def update(self, sums: pa.Table) -> None:
        scratch = self._statistic.scratch
        chosen = self._statistic.counting.selection(self.members)
        chosen.update(sums)
        kept = chosen.kept()
        known = chosen.known_sums() if isinstance(chosen, NewKeys) else []
        known_tables = [scratch.write(table) for table in known if len(table)]
        totals = list(map(chosen.totals, range(self.members)))
        self.spills.append(Spill(scratch.write(kept), len(kept), kept.nbytes, known_tables, chosen.distinct, totals))
        self._samples.append(_sample_of(kept))

    def to_arrow(self) -> pa.Table:
        spills = pa.table({"spill": pa.array([json.dumps(asdict(spill)) for spill in self.spills], pa.string())})
        return pa.concat_tables([self.sample, spills], promote_options="default")

    def merge(self, other: pa.Table) -> None:
        self.spills += [Spill(**json.loads(text)) for text in other["spill"].drop_null().to_pylist()]
        self._samples.append(other.select(self._schema.names).drop_null())

    def fields(self, member: int) -> dict[str, Any]:
        return {name: sum(spill.totals[member][name] for spill in self.spills) for name in ("observed", "counted")}


def _sample_of(sums: pa.Table) -> pa.Table:
    count = min(len(sums), max(sums.nbytes // _BYTES_PER_SAMPLE, _LEAST_SAMPLES))
    sample = sums.take(np.linspace(0, len(sums) - 1, count).astype(np.int64))
    return sample.set_column(0, "key", pc.binary_slice(sample["key"], 0, _SAMPLED_KEY_BYTES))
