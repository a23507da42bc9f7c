"""The steps of a pass, which an engine schedules. They exchange packets, so the engine never sees a statistic.

1. `scan` runs on each part of the data, and gives packets that are marked with a share.
2. `reduce` runs on each group of shares. It must get all the packets of a share next to each other.
3. `combine` may run on all of that, so that a driver receives only what is kept.
4. `collect` gives the result.

A packet holds the Arrow forms of some statistics that have one schema, and a column that says whose each row is.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import rechunk
from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.statistics.accumulator import sum_by

SHARES = 256  # `reduce` holds the distinct keys of one share at a time.
PACKET_SCHEMA = pa.schema({"share": pa.int32(), "content": pa.binary(), "error": pa.string()})

_BUFFER_BYTES = 24 << 20
_PACKET_BYTES = 16 << 20
_SUM_ROWS = 1 << 20

Packets = Iterable[pa.RecordBatch]
Arguments = ParamSpec("Arguments")


def errors_as_packets(step: Callable[Arguments, Packets]) -> Callable[Arguments, Iterator[pa.RecordBatch]]:
    """Bad input travels on to `collect`. If a step raised it, Spark would retry the task and add a Java trace."""

    @functools.wraps(step)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[pa.RecordBatch]:
        try:
            yield from step(*args, **kwargs)
        except StoreError:
            raise
        except SparkfeatError as error:
            yield pa.RecordBatch.from_pylist([{"share": 0, "error": str(error)}], PACKET_SCHEMA)

    return guarded


@errors_as_packets
def scan(plan: Plan, batches: Iterable[pa.RecordBatch], shares: int = SHARES) -> Packets:
    forms = itertools.starmap(_labelled, plan.accumulate(batches))
    for table in _buffered(forms):
        row_shares = (_routes(plan, table) % shares).astype(np.uint8)
        table = table.take(np.argsort(row_shares, kind="stable")).combine_chunks()
        sizes = np.bincount(row_shares)
        starts = np.cumsum(sizes) - sizes
        used = np.flatnonzero(sizes)
        yield _packets(used, [_pack(table.slice(starts[share], sizes[share])) for share in used])


@errors_as_packets
def reduce(plan: Plan, packets: Packets) -> Packets:
    gathered = Gathered(plan)
    by_share = itertools.groupby(unpack(packets), lambda packet: packet[0])
    summed = (_summed(plan, (table for _, table in share)) for _, share in by_share)
    for table in _buffered(itertools.chain.from_iterable(summed)):
        for statistic, form in _by_statistic(table):
            add = gathered.select if plan.is_keyed(statistic) else gathered.merge
            add(statistic, form)
        gathered.require_within_limits()
    return _packed(gathered, compression=None)


@errors_as_packets
def combine(plan: Plan, packets: Packets) -> Packets:
    return _packed(collect(plan, packets), compression="zstd")


def collect(plan: Plan, packets: Packets) -> Gathered:
    gathered = Gathered(plan)
    for table in _buffered(table for _, table in unpack(packets)):
        for statistic, form in _by_statistic(table):
            gathered.merge(statistic, form)
        gathered.require_within_limits()
    return gathered


def unpack(packets: Packets) -> Iterator[tuple[int, pa.Table]]:
    """The share and the content of each packet."""
    for batch in packets:
        require_no_error(batch)
        for share, content in zip(batch["share"].to_pylist(), batch["content"], strict=True):
            yield share, pa.ipc.open_stream(content.as_py()).read_all()


def as_packet(share: int, table: pa.Table) -> pa.RecordBatch:
    return _packets(np.array([share]), [_pack(table)])


def require_no_error(packets: pa.RecordBatch) -> None:
    if message := pc.min(packets["error"]).as_py():
        raise SparkfeatError(message)


def _labelled(statistic: int, form: pa.Table) -> pa.Table:
    return form.add_column(0, "statistic", pa.array(np.full(len(form), statistic, np.int32)))


def _by_statistic(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """The reverse of `_labelled`, for a table that holds several statistics."""
    labels = table["statistic"].to_numpy()
    forms = table.drop_columns("statistic").take(np.argsort(labels, kind="stable"))
    start = 0
    for statistic, rows in zip(*np.unique(labels, return_counts=True), strict=True):
        yield int(statistic), forms.slice(start, rows)
        start += rows


def _buffered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins tables of one schema, since a call into Arrow for each of thousands of small ones would take longer."""
    waiting: dict[pa.Schema, list[pa.Table]] = {}
    size = 0
    for table in filter(len, tables):
        waiting.setdefault(table.schema, []).append(table)
        size += table.get_total_buffer_size()
        if size >= _BUFFER_BYTES:
            while waiting:
                yield pa.concat_tables(waiting.popitem()[1])
            size = 0
    yield from map(pa.concat_tables, waiting.values())


def _is_keyed(plan: Plan, table: pa.Table) -> bool:
    return plan.is_keyed(table["statistic"][0].as_py())


def _routes(plan: Plan, table: pa.Table) -> np.ndarray:
    """A number for each row, from which its share follows. Equal keys must meet. Other rows only spread the work."""
    if not _is_keyed(plan, table):
        return np.arange(len(table))
    return np.concatenate([murmur3(keys.cast(KEY_TYPE)) for keys in table["key"].chunks])


def _summed(plan: Plan, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The tables of one share, with each key once. Those of other statistics pass as they come."""
    sums: dict[pa.Schema, _KeySums] = {}
    for table in tables:
        if _is_keyed(plan, table):
            sums.setdefault(table.schema, _KeySums()).add(table)
        else:
            yield table
    for key_sums in sums.values():
        yield key_sums.total()


class _KeySums:
    """Sums whenever the rows have doubled, so that memory follows the distinct keys and time follows the rows."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._rows = 0
        self._limit = _SUM_ROWS

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._rows += len(table)
        if self._rows > self._limit:
            self._tables = [self.total()]
            self._rows = len(self._tables[0])
            self._limit = max(self._limit, 2 * self._rows)

    def total(self) -> pa.Table:
        return sum_by(["statistic", "key"], self._tables)


def _packed(gathered: Gathered, compression: str | None) -> Packets:
    for table in _buffered(itertools.starmap(_labelled, gathered.to_arrow())):
        for piece in rechunk(table.to_batches(), _PACKET_BYTES):
            yield _packets(np.zeros(1), [_pack(piece.combine_chunks(), compression)])
    pa.default_memory_pool().release_unused()  # The worker lives on, and its next task may need NumPy's memory instead.


def _pack(table: pa.Table, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _packets(shares: np.ndarray, contents: list[bytes]) -> pa.RecordBatch:
    return pa.record_batch([shares.astype(np.int32), contents, [None] * len(contents)], schema=PACKET_SCHEMA)
