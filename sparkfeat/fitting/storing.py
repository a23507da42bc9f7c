"""Fits vocabularies into a folder. The caller only schedules the work, and receives their descriptions.

1. The pass over the data sums the keys, and spills them: `sparkfeat.statistics.spilled_keys`.
2. A shuffle sorts them: `sparkfeat.fitting.ordering`.
3. One task for each vocabulary streams them into its file: `sparkfeat.fitting.numbering`.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.numbering import Earlier, Numbering
from sparkfeat.fitting.ordering import sort_spills
from sparkfeat.io.paths import PathLike, as_text, locate
from sparkfeat.mapped.scratch import Scratch, scratch_in
from sparkfeat.mapped.vocabulary import MappedVocabulary
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys
from sparkfeat.statistics.spilled_keys import SpillKeys, Spills
from sparkfeat.vocabulary import Vocabulary

MAX_MAPPED_KEYS = 1_000_000_000  # With the most buckets, ids still fit in int32.

_BYTES_PER_KEY = 32  # Roughly. It only decides how many tasks there are.


class Draft(NamedTuple):
    """A vocabulary whose keys have been counted."""

    spills: Spills
    earlier: Earlier

    @classmethod
    def first(cls, spills: Spills) -> "Draft":
        nothing = Vocabulary(pa.array([], KEY_TYPE), 0)
        return cls(spills, Earlier(nothing, [np.zeros(0, np.int64)] * spills.members, range(spills.members)))

    @property
    def size(self) -> int:
        """How many keys it has before `max_size` cuts them."""
        return len(self.earlier.vocabulary) + sum(spill.rows for spill in self.spills.spills)


class Stored(NamedTuple):
    vocabulary: MappedVocabulary
    left_out: bytes | None  # The first key for which `max_size` had no room.


@dataclass(frozen=True)
class Storage:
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
        """Returns the vocabularies by name."""
        if not drafts:
            return {}
        assert self.scratch is not None, "Only then are keys spilled."
        for counting, draft in drafts.items():
            if min(draft.size, counting.max_size or draft.size) > MAX_MAPPED_KEYS:
                raise SparkfeatError(
                    f"A vocabulary may hold {MAX_MAPPED_KEYS:,} values, but {counting.vocabulary!r} would have "
                    f"{draft.size:,}. Set its max_size or min_count, or hash it with max_size=0 and many oov_buckets."
                )
        ranges = sort_spills(self.engine, self.scratch, [draft.spills for draft in drafts.values()])
        tasks = [_numbering(self.scratch, *pair, own) for pair, own in zip(drafts.items(), ranges, strict=True)]
        size = _BYTES_PER_KEY * sum(draft.size for draft in drafts.values())
        reports = dict(self.engine.run_tasks(lambda number: [number, tasks[number].run()], len(tasks), size))

        stored = {}
        for number, counting in enumerate(drafts):
            description, left_out = reports[number]
            vocabulary = MappedVocabulary.from_json(description, self.scratch.root)
            vocabulary.file.require_whole()
            stored[counting.vocabulary] = Stored(vocabulary, None if left_out is None else bytes.fromhex(left_out))
        return stored


@contextlib.contextmanager
def storage_in(folder: PathLike | None, engine: Engine) -> Iterator[Storage]:
    with contextlib.nullcontext() if folder is None else scratch_in(locate(folder)) as scratch:
        yield Storage(engine, scratch)


def _numbering(scratch: Scratch, counting: CountKeys, draft: Draft, ranges: list[str]) -> Numbering:
    spills, known = draft.spills.spills, draft.earlier.vocabulary
    known_tables = [name for spill in spills for name in spill.known_tables]
    # In an update, keys that were cut may have come again.
    distinct = max(known.distinct, len(known) + sum(spill.distinct for spill in spills))
    return Numbering(scratch, draft.earlier, known_tables, ranges, counting.max_size or draft.size, distinct)
