"""Gives keys their ids: in a first fit into a folder, in an update and in a refit.

It walks through the earlier vocabulary a chunk at a time, so the same code serves one in memory and one that is mapped.
A key that stays keeps its index. New keys, commonest first, take the free indices from the lowest up, and the rest go
at the end. So a vocabulary grows only when it has no free index, and never shrinks.

Only a refit frees an index. Each key has a count of the refits in a row that it was absent from. With `keep_for=1`:

    earlier    a  b  c  d      with the absences  0 0 1 1
    the data   a=3  x=2
    result     a  b  x  -      with the absences  0 1 0 FREE

A key that the data has is present, however rare: `min_count` only decides which new keys get in. But one that is not
among the `max_size` commonest counts as absent. Otherwise a full vocabulary could take no value that became common.
"""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.statistics.keys import count_columns, event_counts
from sparkfeat.vocabulary.mapped import RESPELLED
from sparkfeat.vocabulary.mapped_file import MappedArray
from sparkfeat.vocabulary.memory import FREE, Vocabulary, index_chunks


class Found(NamedTuple):
    """What a pass counted for one vocabulary. The tables have a column of counts for each member of the pass."""

    known: Iterable[pa.Table]  # With `index`, which may repeat.
    new: Callable[[], Iterable[pa.Table]]  # With `key`, in the order of their ids. For a file, also with respellings.
    distinct: int  # How many new keys there were, before any were cut.


class Outcome(NamedTuple):
    distinct: int  # As in `Vocabulary`.
    taken: int  # How many new keys got an index.
    reused: int  # How many of those got one that another key had had.
    left_out: str | None  # In hex, the first key for which `max_size` had no room.


@dataclass(frozen=True)
class Numbering:
    """The rules by which one vocabulary follows from an earlier one.

    Args:
        members: For each feature that shares the vocabulary, its number in the pass, or None if it was not read.
        earlier_counts: For each of those features, the counts to add to. Only an update has them.
        keep_for: As in `refit`. With None, no index is freed.
        histories: The features that are histories.
        takes_keys: Whether new keys get an index.
    """

    earlier: Vocabulary
    members: Sequence[int | None]
    max_size: int | None
    earlier_counts: Sequence[np.ndarray | MappedArray] = ()
    keep_for: int | None = None
    histories: tuple[int, ...] = ()
    takes_keys: bool = True

    def in_memory(self, found: Found) -> tuple[Vocabulary, list[np.ndarray], Outcome]:
        """The new vocabulary, and each feature's counts."""
        chunks = [self._schema(is_mapped=False).empty_table()]
        outcome = self.run(found, chunks.append, is_mapped=False)
        table = pa.concat_tables(chunks)
        vocabulary = Vocabulary(table["key"].combine_chunks(), outcome.distinct, table["absences"].to_numpy())
        return vocabulary, [table[name].to_numpy() for name in count_columns(len(self.members))], outcome

    def run(self, found: Found, write: Callable[[pa.Table], None], is_mapped: bool) -> Outcome:
        """Gives `write` the new vocabulary in chunks: `key`, `absences`, the counts and for a file the respellings."""
        schema = self._schema(is_mapped)
        new = _Queue((self._of_new_keys(table, schema) for table in found.new() if self.takes_keys), schema)
        kept = 0
        with self._known_counts(found.known, is_mapped) as counts:
            ranking = self._ranking(counts, found)
            for indices in index_chunks(len(self.earlier)):
                chunk = self._of_known_keys(indices, counts[:, indices], ranking, schema)
                is_free = chunk["absences"].to_numpy() == FREE
                kept += int(np.count_nonzero(~is_free))
                write(_refilled(chunk, is_free, new))
        reused = new.taken

        room = None if self.max_size is None else self.max_size - len(self.earlier)
        for chunk in new.chunks(room):
            write(chunk)
        taken = new.taken
        left_out = [key.hex() for chunk in new.chunks(1) for key in chunk["key"].to_pylist()]
        distinct = kept + found.distinct
        if self.earlier_counts:  # Keys that were cut may have come again.
            distinct = max(distinct, self.earlier.distinct)
        return Outcome(distinct, taken, reused, left_out[0] if left_out else None)

    def _schema(self, is_mapped: bool) -> pa.Schema:
        counts = dict.fromkeys(count_columns(len(self.members)), pa.int64())
        respellings = dict.fromkeys(RESPELLED.values() if is_mapped else (), KEY_TYPE)
        return pa.schema({"key": KEY_TYPE, "absences": pa.int32()} | counts | respellings)

    @contextlib.contextmanager
    def _known_counts(self, tables: Iterable[pa.Table], is_mapped: bool) -> Iterator[np.ndarray]:
        """How often the data had each earlier key, as [features, keys]."""
        shape = (len(self.members), len(self.earlier))
        with contextlib.ExitStack() as stack:
            counts: np.ndarray
            if is_mapped and len(self.earlier):
                counts = np.memmap(stack.enter_context(tempfile.TemporaryFile()), np.int64, "w+", shape=shape)
            else:
                counts = np.zeros(shape, np.int64)
            for sums in tables:
                for row, own in zip(counts, self._counts(sums), strict=True):
                    np.add.at(row, sums["index"].to_numpy(), own)
            yield counts

    def _ranking(self, known_counts: np.ndarray, found: Found) -> "_Ranking":
        """Finds the count at which `max_size` cuts. Counts have few distinct values, so a tally of them is small."""
        if self.max_size is None or self.keep_for is None:
            return _Ranking(cut=0, ties=0)
        tally: Counter[int] = Counter()

        def add(counts: Sequence[np.ndarray]) -> None:
            events, keys = np.unique(event_counts(counts, self.histories), return_counts=True)
            tally.update(dict(zip(events.tolist(), keys.tolist(), strict=True)))

        for indices in index_chunks(len(self.earlier)):
            add(list(known_counts[:, indices]))
        for sums in found.new():
            add(self._counts(sums))
        room = self.max_size
        for count in sorted(tally, reverse=True):
            if count > 0 and tally[count] > room:
                return _Ranking(cut=count, ties=room)
            room -= tally[count]
        return _Ranking(cut=0, ties=0)

    def _of_known_keys(
        self, indices: np.ndarray, counts: np.ndarray, ranking: "_Ranking", schema: pa.Schema
    ) -> pa.Table:
        before = self.earlier.absences_at(indices)
        is_present = ranking.are_within(event_counts(list(counts), self.histories))
        absences = np.where(is_present, 0, before)
        if self.keep_for is not None:
            absences[~is_present] += 1
            absences[(before == FREE) | (absences > self.keep_for)] = FREE
        for row, earlier in zip(counts, self.earlier_counts, strict=False):
            row += earlier[indices]
        columns = [self.earlier.take(indices), absences, *counts]
        for is_typed, name in RESPELLED.items():
            if name in schema.names:
                columns.append(_respelled(self.earlier, is_typed, indices))
        return pa.table(columns, schema=schema)

    def _of_new_keys(self, sums: pa.Table, schema: pa.Schema) -> pa.Table:
        respellings = [sums[name] for name in RESPELLED.values() if name in schema.names]
        columns = [sums["key"].cast(KEY_TYPE), np.zeros(len(sums), np.int32), *self._counts(sums), *respellings]
        return pa.table(columns, schema=schema)

    def _counts(self, sums: pa.Table) -> list[np.ndarray]:
        """For each feature that shares the vocabulary."""
        columns = count_columns(len(self.members))
        nothing = np.zeros(len(sums), np.int64)
        return [nothing if member is None else sums[columns[member]].to_numpy() for member in self.members]


@dataclass
class _Ranking:
    """Tells the keys that are among the commonest. In a tie, an earlier key goes before a later one or a new one."""

    cut: int  # Every key with a greater count is among them.
    ties: int  # How many more keys with just that count are.

    def are_within(self, counts: np.ndarray) -> np.ndarray:
        """It must get the earlier keys in their order."""
        is_within = counts > self.cut
        tied = np.flatnonzero(counts == self.cut)[: self.ties]
        is_within[tied] = True
        self.ties -= len(tied)
        return is_within


class _Queue:
    """The new keys that have no index yet."""

    def __init__(self, tables: Iterator[pa.Table], schema: pa.Schema) -> None:
        self.taken = 0
        self._tables = filter(len, tables)
        self._next = schema.empty_table()

    def chunks(self, most: int | None) -> Iterator[pa.Table]:
        """Takes so many keys, or with None all."""
        stop = None if most is None else self.taken + most
        while stop is None or self.taken < stop:
            if not len(self._next):
                self._next = next(self._tables, self._next)
            if not len(self._next):
                return
            chunk = self._next if stop is None else self._next.slice(0, stop - self.taken)
            self._next = self._next.slice(len(chunk))
            self.taken += len(chunk)
            yield chunk


def _refilled(chunk: pa.Table, is_free: np.ndarray, new: _Queue) -> pa.Table:
    """Puts new keys in the chunk's free rows. A row that stays free has no key and no count."""
    free = np.flatnonzero(is_free)
    if not len(free):
        return chunk
    nothing = {"absences": FREE} | {name: 0 for name in chunk.column_names if name.startswith("count_")}
    joined = pa.concat_tables([chunk, *new.chunks(len(free)), pa.Table.from_pylist([nothing], chunk.schema)])
    rows = np.arange(len(chunk))
    rows[free] = np.minimum(len(chunk) + np.arange(len(free)), len(joined) - 1)
    return joined.take(rows)


def _respelled(vocabulary: Vocabulary, is_typed: bool, indices: np.ndarray) -> pa.Array:
    """`respelled_keys` for some consecutive indices, from what the vocabulary has worked out already."""
    respelled, originals = vocabulary.respellings(is_typed)
    ascending = originals[:]
    start, stop = np.searchsorted(ascending, np.array([indices[0], indices[-1] + 1], ascending.dtype))
    positions = np.full(len(indices), -1)
    positions[ascending[start:stop] - indices[0]] = np.arange(stop - start)
    return respelled.take(np.arange(start, stop)).take(pa.array(positions, mask=positions < 0))
