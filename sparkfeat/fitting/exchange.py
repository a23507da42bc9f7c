"""The steps of a survey between an engine's shuffles, on packets of Arrow. The engine never sees a single key.

1. `spread` on each partition of the input gives numbered packets.
2. `gather` on each partition of those, which must have all the packets of a number next to each other.
3. `finish` once on all of that. The driver opens its packets with `unpack`.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import rechunk
from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.fitting.survey import Survey

SHARES = 256  # A task holds the distinct keys of one share at a time.

_SPREAD_BYTES = 24 << 20
_PACKET_BYTES = 16 << 20
_SUM_ROWS = 1 << 20

Batches = Iterable[pa.RecordBatch]


def spread(survey: Survey, batches: Batches) -> Iterator[pa.RecordBatch]:
    for table in rechunk(survey.scan(batches), _SPREAD_BYTES):
        shares = np.concatenate([_shares(part) for part in table.to_batches()])
        table = table.take(np.argsort(shares, kind="stable")).combine_chunks()
        sizes = np.bincount(shares)
        used, starts = np.flatnonzero(sizes), np.cumsum(sizes) - sizes
        yield _packets([_pack(table.slice(starts[share], sizes[share])) for share in used], used)


def gather(survey: Survey, packets: Batches) -> Iterator[pa.RecordBatch]:
    shares = itertools.groupby(_opened(packets), lambda pair: pair[0])
    sums = (part for _, pairs in shares for part in _summed(survey, (table for _, table in pairs)))
    return _packed(survey.reduce(sums), None)


def finish(survey: Survey, packets: Batches) -> Iterator[pa.RecordBatch]:
    return _packed(survey.merge(part for _, table in _opened(packets) for part in table.to_batches()), "zstd")


def unpack(packet: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(packet).read_all()


def _shares(part: pa.RecordBatch) -> np.ndarray:
    """A part has one slot. Notes and summaries go by their slot, so that those which must be merged meet."""
    slot = part["slot"][0].as_py()
    if slot < 0:
        return np.full(part.num_rows, -slot % SHARES, np.uint8)
    return (murmur3(part["key"].cast(KEY_TYPE)) % SHARES).astype(np.uint8)


def _summed(survey: Survey, tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """Each key once. Notes and summaries pass as they come, since the next step merges them."""
    held, rows, limit = [survey.schema.empty_table()], 0, _SUM_ROWS
    for table in tables:
        if (is_other := table["slot"].to_numpy() < 0).any():
            yield from table.filter(pa.array(is_other)).to_batches()
            table = table.filter(pa.array(~is_other))
        held.append(table)
        if (rows := rows + len(table)) > limit:
            held = [_added(survey, held)]
            rows, limit = len(held[0]), max(limit, 2 * len(held[0]))
    yield from _added(survey, held).to_batches()


def _added(survey: Survey, tables: list[pa.Table]) -> pa.Table:
    grouped = pa.concat_tables(tables).combine_chunks().group_by(["slot", "key"], use_threads=False)
    sums = grouped.aggregate([(name, "sum") for name in survey.count_columns])
    return sums.select(["slot", "key", *(f"{n}_sum" for n in survey.count_columns)]).rename_columns(survey.schema.names)


def _packed(parts: Batches, compression: str | None) -> Iterator[pa.RecordBatch]:
    for table in rechunk(parts, _PACKET_BYTES):
        yield _packets([_pack(table.combine_chunks(), compression)], np.zeros(1))
    pa.default_memory_pool().release_unused()  # The worker lives on, and its next task may need NumPy's memory instead.


def _pack(table: pa.Table, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _packets(packets: list[bytes], shares: np.ndarray) -> pa.RecordBatch:
    return pa.record_batch([pa.array(shares.astype(np.int32)), pa.array(packets, pa.binary())], ["share", "packet"])


def _opened(batches: Batches) -> Iterator[tuple[int, pa.Table]]:
    for batch in batches:
        for share, packet in zip(batch.column(0).to_pylist(), batch.column(1), strict=True):
            yield share, unpack(packet.as_py())
