"""Fits vocabularies that are too large for one process into a folder, by an external sort.

Ids go to keys by count, commonest first, with ties by the keys' bytes. No process holds all the keys, and the caller
sees only a sample of them and the names of files.

1. Spill. The pass over the data sums the keys, and writes them to spill files (`sparkfeat.statistics.spill`).
2. Bounds. The caller sorts the sample, and takes evenly spaced rows of it as the bounds of the ranges.
3. Ranges. Tasks cut each spill at those bounds. The parts of a range meet in a shuffle, are sorted, and are written.
4. Numbering. One task for each vocabulary streams its ranges, in order, into its file. A key's id follows from its
   position there. `sparkfeat.fitting.numbering` says how they join the keys that have ids already.

For example, with each key's count:

    spills     [b=2 a=9 e=1]  [d=2 c=5]
    bound      b=2
    ranges     [a=9 c=5 b=2]  [d=2 e=1]
    numbering  a 0, c 1, b 2, d 3, e 4

The bounds only balance the work. Wherever they fall, the ranges end to end are in the same order.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitting.numbering import Found, Numbering, Outcome
from sparkfeat.fitting.plan import Engine, Packets, as_packets, by_partition, errors_as_packets
from sparkfeat.statistics.keys import CountKeys, CountNewKeys, commonest_first
from sparkfeat.statistics.spill import Scratch, SpillKeys, Spills, scratch_in
from sparkfeat.storage.paths import PathLike, as_text, locate
from sparkfeat.vocabulary.mapped import RESPELLED, MappedVocabulary
from sparkfeat.vocabulary.memory import Vocabulary, respelled_keys
from sparkfeat.vocabulary.writer import VocabularyWriter

RANGE_BYTES = 8 << 20  # Of the keys and counts that are sorted together.

MAX_MAPPED_KEYS = 1_000_000_000  # With the most buckets, ids still fit in int32.

_BYTES_PER_KEY = 32  # Roughly. It only decides how many tasks there are.


class Draft(NamedTuple):
    """A vocabulary whose keys have been counted."""

    spills: Spills
    numbering: Numbering

    @classmethod
    def first(cls, spills: Spills, max_size: int | None) -> "Draft":
        nothing = Vocabulary(pa.array([], KEY_TYPE), 0)
        return cls(spills, Numbering(nothing, range(spills.members), max_size))

    @property
    def size(self) -> int:
        """How many keys it has before `max_size` cuts them, and before any are freed."""
        return self.numbering.earlier.key_count + sum(spill.rows for spill in self.spills.spills)


class Stored(NamedTuple):
    vocabulary: MappedVocabulary
    outcome: Outcome


@dataclass(frozen=True)
class Storage:
    """Where one fit, update or refit puts its vocabularies."""

    engine: Engine
    scratch: Scratch | None  # With None, every vocabulary stays in memory.

    @property
    def name(self) -> str | None:
        return as_text(self.scratch.root) if self.scratch else None

    def statistic(self, statistic: CountKeys | CountNewKeys) -> CountKeys | CountNewKeys | SpillKeys:
        """What to gather in place of a count of keys."""
        counting = statistic.fitted if isinstance(statistic, CountNewKeys) else statistic
        return SpillKeys(statistic, self.scratch) if self.scratch and counting.can_be_mapped else statistic

    def write(self, drafts: Mapping[CountKeys, Draft]) -> dict[str, Stored]:
        """Sorts and numbers the spilled keys. Returns the vocabularies by name."""
        if not drafts:
            return {}
        assert self.scratch is not None, "Only then are keys spilled."
        for counting, draft in drafts.items():
            if min(draft.size, counting.max_size or draft.size) > MAX_MAPPED_KEYS:
                raise SparkfeatError(
                    f"A vocabulary may hold {MAX_MAPPED_KEYS:,} values, but {counting.vocabulary!r} would have "
                    f"{draft.size:,}. Set its max_size or min_count, or hash it with max_size=0 and many oov_buckets."
                )
        ranges = _sort_spills(self.engine, self.scratch, [draft.spills for draft in drafts.values()])
        tasks = []
        for draft, own_ranges in zip(drafts.values(), ranges, strict=True):
            known_tables = [name for spill in draft.spills.spills for name in spill.known_tables]
            distinct = sum(spill.distinct for spill in draft.spills.spills)
            tasks.append(_Writing(self.scratch, draft.numbering, known_tables, own_ranges, distinct))
        size = _BYTES_PER_KEY * sum(draft.size for draft in drafts.values())
        reports = dict(self.engine.run_tasks(lambda number: [number, tasks[number].run()], len(tasks), size))

        stored = {}
        for number, counting in enumerate(drafts):
            description, outcome = reports[number]
            vocabulary = MappedVocabulary.from_json(description, self.scratch.root)
            vocabulary.file.require_whole()
            stored[counting.vocabulary] = Stored(vocabulary, Outcome(*outcome))
        return stored


@contextlib.contextmanager
def storage_in(folder: PathLike | None, engine: Engine) -> Iterator[Storage]:
    with contextlib.nullcontext() if folder is None else scratch_in(locate(folder)) as scratch:
        yield Storage(engine, scratch)


def _sort_spills(engine: Engine, scratch: Scratch, vocabularies: Sequence[Spills]) -> list[list[str]]:
    """The names of each vocabulary's sorted ranges, in order. They have `key`, the counts and the respellings."""
    bounds = list(map(_range_bounds, vocabularies))
    first_partitions = np.cumsum([0, *(len(own) + 1 for own in bounds)]).tolist()
    spills = [(number, spill) for number, own in enumerate(vocabularies) for spill in own.spills if spill.rows]
    tables = [(number, spill.table) for number, spill in spills]
    sorter = _Sorter(scratch, tables, bounds, first_partitions, [own.left_out_of_order for own in vocabularies])
    size = sum(spill.size for _, spill in spills)
    names = dict(engine.run_shuffle(sorter.cut, sorter.sort, len(spills), size))
    return [
        [names[partition] for partition in range(start, stop) if partition in names]
        for start, stop in itertools.pairwise(first_partitions)
    ]


def _range_bounds(spills: Spills) -> pa.Table:
    """Evenly spaced rows of the sorted sample, which cut the keys into ranges of about `RANGE_BYTES`."""
    sample = spills.sample
    ranges = min(math.ceil(sum(spill.size for spill in spills.spills) / RANGE_BYTES), len(sample))
    positions = np.arange(1, ranges) * len(sample) // max(ranges, 1)
    return sample.take(commonest_first(sample, spills.left_out_of_order).take(positions))


@dataclass(frozen=True)
class _Sorter:
    """The two sides of the shuffle. Each range of each vocabulary is one partition."""

    scratch: Scratch
    spills: list[tuple[int, str]]  # The number of the vocabulary, and the name of the table.
    bounds: list[pa.Table]  # By vocabulary, like the next two.
    first_partitions: list[int]
    histories: list[tuple[int, ...]]  # The members that the order leaves out.

    @errors_as_packets
    def cut(self, numbers: Iterable[int]) -> Packets:
        """Cuts the spills with these numbers at the bounds, and sends each part to its range."""
        for vocabulary, name in map(self.spills.__getitem__, numbers):
            parts = _cut_at(self.scratch.read(name), self.bounds[vocabulary], self.histories[vocabulary])
            for number, part in enumerate(parts):
                if len(part):
                    yield as_packets({self.first_partitions[vocabulary] + number: part})

    def sort(self, packets: Packets) -> Iterator[list[Any]]:
        """Sorts and writes each range. It gives the partition and the name of the table."""
        for partition, parts in by_partition(packets):
            sums = pa.concat_tables(parts).combine_chunks()
            vocabulary = bisect.bisect_right(self.first_partitions, partition) - 1
            sums = sums.take(commonest_first(sums, self.histories[vocabulary]))
            keys = sums["key"].cast(KEY_TYPE).combine_chunks()
            for is_typed, column in RESPELLED.items():
                sums = sums.append_column(column, respelled_keys(keys, is_typed))
            yield [partition, self.scratch.write(sums)]


def _cut_at(sums: pa.Table, bounds: pa.Table, histories: Sequence[int]) -> Iterator[pa.Table]:
    """The rows before the first bound, those before the second, and so on."""
    if not len(bounds):
        yield sums
        return
    order = commonest_first(pa.concat_tables([sums, bounds]).combine_chunks(), histories)
    cuts = np.flatnonzero(order >= len(sums))
    for start, stop in zip([0, *cuts + 1], [*cuts, len(order)], strict=True):
        yield sums.take(order[start:stop])


@dataclass(frozen=True)
class _Writing:
    """The task that numbers the sorted ranges of one vocabulary, and writes its file."""

    scratch: Scratch
    numbering: Numbering
    known_tables: list[str]  # The new counts of the keys that have ids.
    ranges: list[str]  # The new keys.
    distinct: int

    def run(self) -> tuple[dict[str, Any], Outcome]:
        """Returns the description of the vocabulary too."""
        read = self.scratch.read
        found = Found(map(read, self.known_tables), lambda: map(read, self.ranges), self.distinct)
        with VocabularyWriter(len(self.numbering.members)) as writer:
            outcome = self.numbering.run(found, writer.add, is_mapped=True)
            return writer.write(self.scratch.root, outcome.distinct).to_json(), outcome
