"""Walks through a stream of rows and events that is sorted by key and time, as a partition of Spark is.

The stream is cut into chunks of whole keys where it can be. A key that is longer than a chunk is cut between two
times, and the kernels then keep what its later rows may need. So a key may have more events than fit in memory.

A stream may be sorted by a hash of its keys instead. The rare keys that share a hash are then set apart here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.events.kernels import ClashError, Column, Follower, Lists, Lookup, to_arrow
from sparkfeat.events.plan import NO_TIME
from sparkfeat.events.timeline import Timeline

ROW = 0  # The source of a row. Those of the feeds count from 1, so a row sorts before the events of its time.

TIME_BITS = 24  # Of a sort prefix, below those of the keys' hash.

_CHUNK_RECORDS = 1 << 16
_CHUNK_BYTES = 64 << 20
_HELD_PER_RECORD = 64  # A chunk grows with what the kernels hold, so that their work on that is spread thinly.
_BATCH_VALUES = 1 << 20  # Of the results, in one batch that goes out.


@dataclass(frozen=True)
class Stream:
    """The names of the stream's columns."""

    keys: Sequence[str]
    time: str
    source: str | None  # It tells rows from each feed's events. With None, each row is an event of the one feed too.
    passed: Sequence[str]  # Those that a row passes on.
    own: Mapping[str, str]  # For each of the rows' columns that a kernel reads, its name in the stream.
    feeds: Sequence[Mapping[str, str]]  # Likewise for each feed.
    drops_repeats: bool = False  # Whether to pass equal rows on only once. The stream must have them side by side.
    prefix: str | None = None  # If the stream is sorted by the hash in this column and by time, and not by its keys.


def annotate(batches: Iterable[pa.RecordBatch], stream: Stream, lookups: Sequence[Lookup]) -> Iterator[list[pa.Array]]:
    """Yields the columns of batches of rows: those that are passed on, and then those of the lookups."""
    chunks = _Chunks(_key_by_key(batches, stream) if stream.prefix else batches, stream)
    followers: Sequence[Sequence[Follower] | None] = [None] * len(lookups)
    last_row: pa.RecordBatch | None = None
    held = 0
    while chunk := chunks.next(max(_CHUNK_RECORDS, held // _HELD_PER_RECORD)):
        if not chunk.continues_key:
            followers = [lookup.follow() if chunk.leaves_key_open else None for lookup in lookups]
        records = chunk.records
        sources = records[stream.source].to_numpy() if stream.source else np.full(len(records), ROW)
        row_indices = np.flatnonzero(sources == ROW)
        passed = _take(records.select(stream.passed), row_indices)
        if stream.drops_repeats and len(passed):
            is_new = _differs_from_previous(passed, last_row)
            passed, row_indices, last_row = passed.filter(pa.array(is_new)), row_indices[is_new], passed[-1:]
        rows = chunk.timeline(row_indices, stream.time, stream.own)

        columns: list[Column] = []
        for number, (lookup, names) in enumerate(zip(lookups, stream.feeds, strict=True)):
            indices = np.flatnonzero(sources == number + 1) if stream.source else _complete(records, stream)
            try:
                columns += lookup.compute(chunk.timeline(indices, stream.time, names), rows, followers[number])
            except ClashError as clash:
                raise clash.explained(_identity(records[indices[clash.event] :], stream, lookup, names)) from None
        for part in _slices(len(rows), columns):
            yield [*passed[part].columns, *(_for_spark(to_arrow(column[part])) for column in columns)]
        held = sum(follower.held for of_lookup in followers for follower in of_lookup or ())


@dataclass(frozen=True)
class Repacking:
    """Takes apart the column in which an earlier pass packed its numbers, and packs some for the next pass."""

    position: int  # Of the packed column that comes in.
    types: Sequence[str]  # Of the numbers in it. With none, there is no such column.
    to_pack: Sequence[int]  # Positions among the columns once it is taken apart.

    def apply(self, columns: Sequence[pa.Array]) -> list[pa.Array]:
        """The new packed column comes last."""
        columns = list(columns)
        if self.types:
            columns[self.position : self.position + 1] = _unpack(columns[self.position], self.types)
        kept = [values for position, values in enumerate(columns) if position not in self.to_pack]
        return [*kept, _pack([columns[position] for position in self.to_pack])] if self.to_pack else kept


def _pack(columns: Sequence[pa.Array]) -> pa.Array:
    """Makes one binary column of some of int64 and float64. Only those of floats may have nulls, and none has NaN."""
    cells = np.column_stack([values.to_numpy(zero_copy_only=False).view(np.int64) for values in columns])
    rows = pa.Array.from_buffers(pa.binary(cells[0].nbytes), len(cells), [None, pa.py_buffer(cells)])
    return rows.cast(pa.binary())


def _unpack(packed: pa.Array, types: Sequence[str]) -> list[pa.Array]:
    """Undoes `_pack`."""
    _, offsets, content = packed.buffers()
    start = np.frombuffer(offsets, np.int64 if pa.types.is_large_binary(packed.type) else np.int32)[packed.offset]
    cells = np.frombuffer(content, np.int64, len(packed) * len(types), start).reshape(len(packed), len(types))
    return [to_arrow(values.view(type_)) for values, type_ in zip(cells.T.copy(), types, strict=True)]


def _key_by_key(batches: Iterable[pa.RecordBatch], stream: Stream) -> Iterator[pa.RecordBatch]:
    """The first key of each hash stays where it is. The records of any other wait for the end of the stream."""
    waiting = []
    first: pa.RecordBatch | None = None  # Of the latest hash.
    for batch in filter(len, batches):
        marks = batch.select([stream.prefix, *stream.keys])
        marks = _concatenated([marks[:1] if first is None else first, marks])
        hashes = marks[stream.prefix].to_numpy() >> TIME_BITS
        is_first = np.append(True, hashes[1:] != hashes[:-1])
        firsts = np.maximum.accumulate(np.arange(len(marks)) * is_first)
        first = marks[firsts[-1] : firsts[-1] + 1]
        keys = marks.select(stream.keys)
        if (_differs_from_previous(keys, None) & ~is_first).any():
            is_other = _differs(keys, keys.take(firsts))[1:]
            waiting.append(batch.filter(pa.array(is_other)))
            batch = batch.filter(pa.array(~is_other))
        yield batch
    if waiting:  # The sort is stable, so the times stay in order.
        yield from pa.Table.from_batches(waiting).sort_by([(name, "ascending") for name in stream.keys]).to_batches()


@dataclass(frozen=True)
class _Chunk:
    records: pa.RecordBatch
    groups: np.ndarray
    continues_key: bool  # If either is true, it has only one key.
    leaves_key_open: bool

    def timeline(self, indices: np.ndarray, time: str, names: Mapping[str, str]) -> Timeline:
        taken = _take(self.records.select(list(dict.fromkeys([time, *names.values()]))), indices)
        columns = {name: taken[in_stream] for name, in_stream in names.items()}
        return Timeline(self.groups[indices], taken[time].to_numpy(), columns)


class _Chunks:
    """Cuts the stream. What it has read beyond a cut waits for the next chunk, and has the key that may go on."""

    def __init__(self, batches: Iterable[pa.RecordBatch], stream: Stream) -> None:
        self._batches = iter(batches)
        self._stream = stream
        self._waiting: pa.RecordBatch | None = None
        self._is_inside_key = False

    def next(self, size: int) -> _Chunk | None:
        while True:
            records, is_end = self._read(size)
            if records is None:
                return None
            is_new_key = _differs_from_previous(records.select(self._stream.keys), None)
            key_starts = np.flatnonzero(is_new_key)
            continues, leaves_open = self._is_inside_key, False
            if continues and len(key_starts) > 1:
                cut = key_starts[1]
            elif is_end:
                cut = len(records)
            elif len(key_starts) > 1:
                cut = key_starts[-1]
            else:
                cut, leaves_open = self._cut_inside_key(records), True
            self._waiting = records[cut:] if cut < len(records) else None
            if cut:
                self._is_inside_key = leaves_open
                return _Chunk(records[:cut], np.cumsum(is_new_key[:cut]) - 1, continues, leaves_open)
            size = 2 * len(records)

    def _cut_inside_key(self, records: pa.RecordBatch) -> int:
        """The events of one time stay together, because their order is not yet settled. Rows may be cut anywhere."""
        source = self._stream.source
        if source and records[source][-1].as_py() == ROW:
            return len(records) - 1
        times = records[self._stream.time].to_numpy()
        return int(np.searchsorted(times, times[-1]))

    def _read(self, size: int) -> tuple[pa.RecordBatch | None, bool]:
        """What was waiting and at least one more batch, and whether the stream has ended."""
        taken = [] if self._waiting is None else [self._waiting]
        count = sum(map(len, taken))
        most_bytes = _CHUNK_BYTES + 2 * sum(batch.nbytes for batch in taken)
        for batch in self._batches:
            taken.append(batch)
            count += len(batch)
            most_bytes -= batch.nbytes
            if count and (count >= size or most_bytes <= 0):
                return _concatenated(taken), False
        return (_concatenated(taken) if count else None), True


def _concatenated(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    columns = [pa.concat_arrays(pieces) for pieces in zip(*(batch.columns for batch in batches), strict=True)]
    return pa.record_batch(columns, names=batches[0].schema.names)


def _differs_from_previous(records: pa.RecordBatch, previous: pa.RecordBatch | None) -> np.ndarray:
    """The first record is compared with `previous`."""
    return np.append(previous is None or _differs(records[:1], previous), _differs(records[1:], records[:-1]))


def _differs(records: pa.RecordBatch, others: pa.RecordBatch) -> np.ndarray:
    """A null equals a null."""
    differs = np.zeros(len(records), bool)
    for own, other in zip(records.columns, others.columns, strict=True):
        if own.null_count < len(own):
            differs |= as_mask(pc.not_equal(own, other))
        if own.null_count or other.null_count:
            differs |= as_mask(own.is_null()) != as_mask(other.is_null())
    return differs


def _complete(records: pa.RecordBatch, stream: Stream) -> np.ndarray:
    """The indices of the rows that are events too: those with no null key, and with a time."""
    is_complete = records[stream.time].to_numpy() != NO_TIME
    for name in stream.keys:
        is_complete &= as_mask(records[name].is_valid())
    return np.flatnonzero(is_complete)


def _identity(records: pa.RecordBatch, stream: Stream, lookup: Lookup, names: Mapping[str, str]) -> dict[str, object]:
    """The values that find the first record in its table."""
    keys = dict(zip(lookup.feed.keys, stream.keys, strict=True))
    shown = keys | {name: names[name] for name in lookup.feed.identity if name in names}
    return {name: records[in_stream][0].as_py() for name, in_stream in shown.items()}


def _take(records: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    """`indices` ascend, so as many as there are records are all of them."""
    return records if len(indices) == len(records) else records.take(indices)


def _slices(rows: int, columns: Sequence[Column]) -> Iterator[slice]:
    """Cuts the rows so that the results of each slice make a batch of a moderate size."""
    lists = [column for column in columns if isinstance(column, Lists)]
    width = len(columns) + sum(int((column.stops - column.starts).max(initial=0)) for column in lists)
    step = max(1, _BATCH_VALUES // max(1, width))
    return (slice(start, start + step) for start in range(0, rows, step))


def _for_spark(values: pa.Array) -> pa.Array:
    """Spark's lists have 32-bit offsets."""
    if not pa.types.is_large_list(values.type):
        return values
    return pa.ListArray.from_arrays(values.offsets.cast(pa.int32()), values.values)
