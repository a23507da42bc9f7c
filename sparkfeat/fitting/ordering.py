"""Sorts spilled keys into the order of their ids, in ranges that are each small enough for one task.

A sample of the keys gives the bounds of the ranges. Each spill is cut at those bounds, the parts of a range meet in a
shuffle, and the sorted range goes back to storage. Where the bounds fall changes no id.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.exchange import Packets, as_packet, errors_as_packets, unpack
from sparkfeat.mapped.scratch import Scratch
from sparkfeat.mapped.vocabulary import RESPELLED
from sparkfeat.statistics.ranking import commonest_first
from sparkfeat.statistics.spilled_keys import Spills
from sparkfeat.vocabulary import respelled_keys

RANGE_BYTES = 8 << 20


def sort_spills(engine: Engine, scratch: Scratch, vocabularies: Sequence[Spills]) -> list[list[str]]:
    """For each vocabulary, its tables in their order. They have `key`, the counts, and each key's respellings."""
    bounds = list(map(_range_bounds, vocabularies))
    first_shares = np.cumsum([0, *(len(own) + 1 for own in bounds)]).tolist()
    spills = [(number, spill) for number, own in enumerate(vocabularies) for spill in own.spills if spill.rows]
    sorter = _Sorter(scratch, [(number, spill.table) for number, spill in spills], bounds, first_shares)
    size = sum(spill.size for _, spill in spills)
    tables = dict(engine.run_shuffle(sorter.cut, sorter.sort, len(spills), size))
    shares = itertools.starmap(range, itertools.pairwise(first_shares))
    return [[tables[share] for share in own if share in tables] for own in shares]


def _range_bounds(spills: Spills) -> pa.Table:
    sample = spills.sample
    ranges = min(math.ceil(sum(spill.size for spill in spills.spills) / RANGE_BYTES), len(sample))
    positions = np.arange(1, ranges) * len(sample) // max(ranges, 1)
    return sample.take(commonest_first(sample).take(positions))


@dataclass(frozen=True)
class _Sorter:
    """What the tasks do. Each range of each vocabulary is one share of the shuffle."""

    scratch: Scratch
    spills: list[tuple[int, str]]  # The number of the vocabulary, and the name of the table.
    bounds: list[pa.Table]  # By vocabulary, like the next.
    first_shares: list[int]

    @errors_as_packets
    def cut(self, numbers: Iterable[int]) -> Packets:
        for vocabulary, name in map(self.spills.__getitem__, numbers):
            for number, part in enumerate(_cut_at(self.scratch.read(name), self.bounds[vocabulary])):
                if len(part):
                    yield as_packet(self.first_shares[vocabulary] + number, part)

    def sort(self, packets: Packets) -> Iterator[list[Any]]:
        for share, parts in itertools.groupby(unpack(packets), lambda packet: packet[0]):
            sums = pa.concat_tables(table for _, table in parts).combine_chunks()
            sums = sums.take(commonest_first(sums))
            keys = sums["key"].cast(KEY_TYPE).combine_chunks()
            for is_typed, column in RESPELLED.items():
                sums = sums.append_column(column, respelled_keys(keys, is_typed))
            yield [share, self.scratch.write(sums)]


def _cut_at(sums: pa.Table, bounds: pa.Table) -> Iterator[pa.Table]:
    """The rows before the first bound, those before the second, and so on."""
    if not len(bounds):
        yield sums
        return
    order = commonest_first(pa.concat_tables([sums, bounds]).combine_chunks())
    cuts = np.flatnonzero(order >= len(sums))
    for start, stop in zip([0, *cuts + 1], [*cuts, len(order)], strict=True):
        yield sums.take(order[start:stop])
