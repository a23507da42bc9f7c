"""Epochs of NumPy batches for one rank, with a position that can be saved."""

import contextlib
import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, true_or_false, warn, whole_number
from sparkfeat.io.documents import Format
from sparkfeat.loader import kept
from sparkfeat.loader.plan import Shard, plan_windows
from sparkfeat.loader.source import Source
from sparkfeat.loader.windows import BufferPool, Columns, Window, read_windows

FORMAT = Format("sparkfeat.loader-state", 1)

MEMORY_MB = 512

_WINDOWS_IN_BUDGET = 4  # One in use and one being read. The rest is for decoding.
_MOST_THREADS = 4
_MEGABYTE = 1 << 20

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Options:
    batch_size: int
    shuffle: bool
    seed: int
    world_size: int
    drop_last: bool
    memory_mb: int

    def __post_init__(self) -> None:
        for name, least in {"batch_size": 1, "seed": 0, "world_size": 1, "memory_mb": 1}.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        true_or_false("shuffle", self.shuffle)
        true_or_false("drop_last", self.drop_last)


class Batches:
    def __init__(self, source: Source, options: Options, rank: int, threads: int | None) -> None:
        self._source, self._options = source, options
        rank = whole_number("rank", rank, 0, options.world_size - 1)
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if threads is None else threads
        self._threads = whole_number("threads", threads, 1)
        total = sum(extent.rows for extent in source.extents)
        self.shard = Shard(total, options.batch_size, rank, options.world_size, options.drop_last)
        if not self.shard.steps:
            warn(f"The data has {total:,} rows, so the loader gives no batch. Check the path and drop_last.")
        self._next = self._reached = (0, 0)  # Where the next pass starts, and where the last one stands.
        self._epoch_is_set = False
        self._buffers = BufferPool(source.fitted.layout.matrices)

    def __iter__(self) -> Generator[Batch, None, None]:
        epoch, first_step = self._reached = self._next
        self._next = (epoch if self._epoch_is_set else epoch + 1, 0)
        with contextlib.closing(self._epoch(epoch, first_step)) as batches:
            for step, batch in enumerate(batches, first_step + 1):
                self._reached = (epoch, step)
                yield batch
        self._reached = (epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch_is_set = True
        if whole_number("epoch", epoch, 0) != self._next[0]:  # Else a restored step stands.
            self._next = (int(epoch), 0)
        self._reached = self._next

    def state_dict(self) -> dict[str, Any]:
        epoch, step = self._reached
        return {
            "format": FORMAT.name,
            "version": FORMAT.version,
            "epoch": epoch,
            "step": step,
            **self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        identity = self._identity()
        if not isinstance(state, Mapping) or state.get("format") != FORMAT.name:
            raise SparkfeatError(f"The state must come from a Loader's state_dict, but is {state!r:.80}.")
        FORMAT.require_known(state.get("version"), "The loader's state")
        for name, value in identity.items():
            if state.get(name) != value:
                raise SparkfeatError(
                    f"The state was saved with {name}={state.get(name)!r}, but this loader has {name}={value!r}, "
                    f"so it would repeat or skip rows. Use the same {name}, or start an epoch with set_epoch."
                )
        epoch = whole_number("The state's epoch", state.get("epoch"), 0)
        step = whole_number("The state's step", state.get("step"), 0, self.shard.steps)
        self._next = self._reached = (epoch, step)

    def _identity(self) -> dict[str, Any]:
        """All that decides the batches. It leaves the rank out, so one rank's state serves every rank."""
        source = self._source
        identity = {"files": source.digest[:16], "fitted": source.fitted.fingerprint[:16]}
        return {**identity, **vars(self._options), "keep": sorted(source.kept)}

    def _epoch(self, epoch: int, first_step: int) -> Generator[Batch, None, None]:
        options, shard = self._options, self.shard
        if first_step == shard.steps:
            return

        def seed(*key: int) -> np.random.SeedSequence | None:
            return np.random.SeedSequence(options.seed, spawn_key=(epoch, *key)) if options.shuffle else None

        window_bytes = options.memory_mb * _MEGABYTE // _WINDOWS_IN_BUDGET
        plan = plan_windows(self._source.extents, shard.rows, window_bytes, seed())
        window_rows = [sum(span.rows for span in spans) for spans in plan]
        window_starts = np.cumsum([0, *window_rows])

        # A resumed epoch starts inside a window.
        rows_done = shard.rows_before(first_step)
        first = int(np.searchsorted(window_starts, rows_done, "right")) - 1
        offset = rows_done - int(window_starts[first])

        seeds = [seed(shard.rank, index) for index in range(first, len(plan))]
        batch_sizes = map(shard.rows_in, range(first_step, shard.steps))
        # Encoding takes about half as much again as the decoded rows.
        chunk_bytes = window_bytes * (_WINDOWS_IN_BUDGET - 2) * 2 // 3 // self._threads
        windows = read_windows(self._source, plan[first:], seeds, self._threads, chunk_bytes, self._buffers)
        with contextlib.closing(windows):
            yield from map(self._finish, _cut(windows, offset, batch_sizes))

    def _finish(self, pieces: list[Columns]) -> Batch:
        kept_keys = self._source.kept.values()
        for piece in pieces:
            piece |= {key: kept.to_numpy(piece[key]) for key in kept_keys}
        columns = _joined(pieces)
        layout = self._source.fitted.layout
        batch = {matrix.key: columns[matrix.key].astype(matrix.dtype, copy=False) for matrix in layout.matrices}
        batch |= layout.pad(columns, self._options.memory_mb * _MEGABYTE)
        return batch | {key: columns[key] for key in kept_keys}


def _cut(windows: Iterator[Window], at: int, sizes: Iterator[int]) -> Iterator[list[Columns]]:
    """The pieces of each batch: one, or several where it runs over the end of a window."""
    window = next(windows)
    for size in sizes:
        pieces = []
        while size:
            if at == window.rows:
                del window
                window, at = next(windows), 0
            count = min(size, window.rows - at)
            pieces.append(window.take(at, at + count))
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
