"""Reads the NumPy batches of one rank, from any position."""

import contextlib
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, warn, whole_number
from sparkfeat.io.digests import json_digest
from sparkfeat.loader import kept
from sparkfeat.loader.epochs import Epochs, Options
from sparkfeat.loader.progress import Position
from sparkfeat.loader.source import Source
from sparkfeat.loader.windows import Block, BufferPool, Columns, GroupReader, read_blocks

MEMORY_MB = 512
CACHE_MB = 32_768

_WINDOWS_IN_BUDGET = 4  # One in use and one being read. The rest is for decoding.
_MOST_THREADS = 4
_MEGABYTE = 1 << 20

Batch = dict[str, np.ndarray]


class Batches:
    """The batches of every epoch and rank. It keeps no position."""

    def __init__(self, source: Source, options: Options, threads: int | None) -> None:
        self._source = source
        self._options = options
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if threads is None else threads
        self._threads = whole_number("threads", threads, 1)
        self._buffers = BufferPool(source.layout.matrices)
        self.epochs = Epochs(source.extents, options, options.memory_mb * _MEGABYTE // _WINDOWS_IN_BUDGET)
        if options.shuffle and not source.is_shuffled:
            self._warn_of_poor_mixing()

    def identity(self, state_version: int) -> dict[str, Any]:
        """All that decides the rows of an epoch and their windows, as a state of this version holds it."""
        source = self._source
        identity: dict[str, Any] = {"snapshot": asdict(source.snapshot)} if source.snapshot else {}
        options = {"fitted": source.fingerprint[:16], **vars(self._options), "keep": sorted(source.kept)}
        if state_version < 3:
            return identity | {"files": source.earlier_digest[:16], **options}
        return identity | {"data": source.digest[:16], **options, "row_sizes": self._row_sizes}

    @cached_property
    def _row_sizes(self) -> str | None:
        """A digest of the groups' sizes in memory, where those decide the windows of a shuffle and so its order."""
        sizes = [(extent.rows, extent.row_bytes) for extent in self._source.extents]
        if not self._options.shuffle or sum(rows * row_bytes for rows, row_bytes in sizes) <= self.epochs.window_bytes:
            return None
        return json_digest(sizes)[:16]

    def steps(self, world_size: int) -> int:
        """Of a whole epoch."""
        return self.epochs.shard((), 0, world_size).steps

    def warn_if_empty(self, world_size: int) -> None:
        if not self.steps(world_size):
            rows = sum(extent.rows for extent in self._source.extents)
            warn(f"The data has {rows:,} rows, so the loader gives no batch. Check the path and drop_last.")

    def steps_after(self, start: Position) -> range:
        """The steps that remain in the epoch."""
        return (
            range(0) if start.is_last else range(start.step, self.epochs.shard(start.legs, 0, start.world_size).steps)
        )

    def epoch(self, epoch: int) -> Generator[Batch, None, None]:
        """A whole epoch, for one process alone."""
        return self.read(Position(epoch), 0, range(self.steps(world_size=1)))

    def read(
        self, start: Position, rank: int, steps: Sequence[int], read_group: GroupReader | None = None
    ) -> Generator[Batch, None, None]:
        """The batches of some or all of `steps_after(start)`. `read_group` stands in for the source's own reading."""
        if not steps:
            return
        shard = self.epochs.shard(start.legs, rank, start.world_size)
        stretches = self.epochs.stretches(start.epoch, start.legs, shard, steps[0])
        first_row = shard.rows_before(steps[0])
        places = ((shard.rows_before(step) - first_row, shard.rows_in(step)) for step in steps)
        # Encoding takes about half as much again as the decoded rows.
        chunk_bytes = self.epochs.window_bytes * (_WINDOWS_IN_BUDGET - 2) * 2 // 3 // self._threads
        read_group = read_group or self._source.read_encoded
        blocks = read_blocks(read_group, stretches, self._threads, chunk_bytes, self._buffers)
        process = os.getpid()
        with contextlib.closing(blocks):
            for pieces in _cut(blocks, places):
                yield self._finish(pieces)
                if os.getpid() != process:
                    raise SparkfeatError(
                        "This pass began before the process was forked, and its threads stayed behind. "
                        "To go on from here, call loader.load_state_dict(loader.state_dict()) and iterate again."
                    )

    def _finish(self, pieces: list[Columns]) -> Batch:
        kept_keys = self._source.kept.values()
        for piece in pieces:
            piece |= {key: kept.to_numpy(piece[key]) for key in kept_keys}
        columns = _joined(pieces)
        layout = self._source.layout
        is_view = len(pieces) == 1  # It would keep its whole block in memory.
        batch = {matrix.key: columns[matrix.key].astype(matrix.dtype, copy=is_view) for matrix in layout.matrices}
        layout.mark(batch)
        batch |= layout.pad(columns, self._options.memory_mb * _MEGABYTE)
        return batch | {key: columns[key] for key in kept_keys}

    def _warn_of_poor_mixing(self) -> None:
        sizes = [extent.rows * extent.row_bytes for extent in self._source.extents]
        # A window takes a piece of several large groups, each from the same end. With over half of each, it is mixed.
        needed_bytes = min(sum(sizes), 2 * max(sizes, default=0))
        if needed_bytes <= self.epochs.window_bytes:
            return
        group = int(np.argmax(sizes))
        enough_mb = -(-needed_bytes * _WINDOWS_IN_BUDGET // _MEGABYTE)
        warn(
            f"{self._source.file(group)} has a row group of {self._source.extents[group].rows:,} rows, which is too "
            f"large to mix within memory_mb={self._options.memory_mb}. If its rows are sorted, as by time or label, "
            f"the batches are too. Raise memory_mb to {enough_mb}, or store the rows with write_dataset(shuffle=True). "
            "In a job, that is `shuffle: true` and `sparkfeat prepare`."
        )


def _cut(blocks: Iterator[Block], places: Iterator[tuple[int, int]]) -> Iterator[list[Columns]]:
    """The pieces of each batch: one, or several where it runs over the end of a block.

    `places` has the first row and the size of each batch, with the blocks put end to end.
    """
    before = rows = 0
    columns: Columns = {}
    for at, size in places:
        pieces = []
        while size:
            while at >= before + rows:
                before += rows
                rows, columns = next(blocks)
            count = min(size, before + rows - at)
            pieces.append({key: values[at - before : at - before + count] for key, values in columns.items()})
            at += count
            size -= count
        yield pieces


def _joined(pieces: list[Columns]) -> Columns:
    if len(pieces) == 1:
        return pieces[0]
    columns: Columns = {}
    for key, first in pieces[0].items():
        parts = [piece[key] for piece in pieces]
        columns[key] = np.concatenate(parts) if isinstance(first, np.ndarray) else pa.concat_arrays(parts)
    return columns
