"""Shuffles the parts of a dataset as a whole, a bucket of rows at a time.

Each row gets a key from its number in the table, and the rows are sorted by their keys. So the order depends on that of
the table alone, and neither on its partitions nor on a retried task.
"""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.io.files import read_whole
from sparkfeat.io.paths import Location
from sparkfeat.io.streams import as_stream
from sparkfeat.loader.dataset import Part
from sparkfeat.loader.writing import write_stored

_BUCKET_BYTES = 64 << 20
_KEY = "_shuffle_key"  # No batch key starts with an underscore.

Packet = tuple[int, bytes]  # A bucket, and some of its rows.


@dataclass(frozen=True)
class Pile:
    """Consecutive parts that fit into memory together."""

    first_row: int
    files: list[str]


def plan_piles(parts: Sequence[Part], row_bytes: int) -> list[Pile]:
    piles: list[Pile] = []
    rows = 0
    free = 0
    for part in parts:
        if free <= 0:
            piles.append(Pile(rows, []))
            free = _BUCKET_BYTES
        piles[-1].files.append(part.file)
        rows += part.rows
        free -= _bytes(part, row_bytes)
    return piles


def count_buckets(parts: Sequence[Part], row_bytes: int) -> int:
    return math.ceil(sum(_bytes(part, row_bytes) for part in parts) / _BUCKET_BYTES)


def shuffled_here(pending: Location, parts: Sequence[Part], row_bytes: int) -> list[Part]:
    """The whole shuffle on one machine, with a temporary file for each packet."""
    buckets = count_buckets(parts, row_bytes)
    with tempfile.TemporaryDirectory() as folder:
        for number, pile in enumerate(plan_piles(parts, row_bytes)):
            for bucket, content in scatter(pending, pile, buckets):
                Path(folder, str(bucket)).mkdir(exist_ok=True)
                Path(folder, str(bucket), str(number)).write_bytes(content)
        files = ((bucket, file) for bucket in range(buckets) for file in Path(folder, str(bucket)).glob("*"))
        return [part for _, part in gather(pending, ((bucket, file.read_bytes()) for bucket, file in files))]


def scatter(pending: Location, pile: Pile, buckets: int) -> Iterator[Packet]:
    """Sends each row of a pile to the bucket that has its range of keys."""
    files = (pq.ParquetFile(pa.BufferReader(read_whole(pending / name))) for name in pile.files)
    table = pa.concat_tables(file.read(use_threads=False) for file in files).combine_chunks()
    keys = _keys(pile.first_row, table.num_rows)
    table = table.append_column(_KEY, pa.array(keys))
    places = np.argsort(keys)
    bucket_of_row = (keys[places] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
    edges = np.searchsorted(bucket_of_row, np.arange(buckets + 1, dtype=np.uint64))
    for bucket, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start < stop:
            yield bucket, as_stream(table.take(places[start:stop])).to_pybytes()


def gather(pending: Location, packets: Iterable[Packet]) -> Iterator[tuple[int, Part]]:
    """Writes the parts of each bucket. The packets of a bucket must come together."""
    for bucket, of_bucket in itertools.groupby(packets, lambda packet: packet[0]):
        table = pa.concat_tables(pa.ipc.open_stream(content).read_all() for _, content in of_bucket)
        table = table.drop_columns(_KEY).take(np.argsort(table[_KEY].to_numpy()))
        for part in write_stored(pending, table.combine_chunks().to_batches()):
            yield bucket, part


def _bytes(part: Part, row_bytes: int) -> int:
    return part.rows * row_bytes + sum(part.loose_bytes.values())


def _keys(first_row: int, rows: int) -> np.ndarray:
    """Random 64-bit numbers. The generator jumps to the first row, so every row has its own whatever its pile."""
    return np.random.PCG64(0).advance(first_row).random_raw(rows)
