"""What one rank reads in an epoch, also after the number of ranks has changed in it. This reads no file.

An epoch starts with each rank's windows. If it goes on with another number of ranks, the rows that the old ranks had
not reached are put end to end, and are shared out again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkfeat.errors import SparkfeatError, true_or_false, whole_number
from sparkfeat.loader.plan import Extent, Shard, Span, plan_windows


@dataclass(frozen=True)
class Options:
    """The choices that decide the batches. The field names are stored in states."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    memory_mb: int

    def __post_init__(self) -> None:
        for name, least in {"batch_size": 1, "seed": 0, "memory_mb": 1}.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        true_or_false("shuffle", self.shuffle)
        true_or_false("drop_last", self.drop_last)


@dataclass(frozen=True)
class Leg:
    """A part of an epoch in which so many ranks each took so many steps."""

    world_size: int
    steps: int


@dataclass(frozen=True)
class Stretch:
    """The rows from `start` up to `stop` of a window, in its shuffled order."""

    spans: Sequence[Span]
    seed: np.random.SeedSequence | None  # Of the order. None leaves the rows as they are stored.
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Epochs:
    """The plan of every epoch of some row groups."""

    extents: Sequence[Extent]
    options: Options
    window_bytes: int

    def shard(self, legs: Sequence[Leg], rank: int, world_size: int) -> Shard:
        """A rank's share of the rows that remain after `legs`."""
        options = self.options
        remaining = sum(extent.rows for extent in self.extents)
        for leg in legs:
            first = Shard(remaining, options.batch_size, 0, leg.world_size, options.drop_last)
            remaining -= sum(shard.rows_before(leg.steps) for shard in first.of_all_ranks)
        if legs and 0 < remaining < world_size and not options.drop_last:
            raise SparkfeatError(
                f"Only {remaining} rows remain in this epoch, which cannot give each of {world_size} ranks a batch. "
                f"Finish the epoch on {legs[-1].world_size} ranks."
            )
        return Shard(remaining, options.batch_size, rank, world_size, options.drop_last)

    def stretches(self, epoch: int, legs: Sequence[Leg], shard: Shard, first_step: int) -> list[Stretch]:
        """What the rank of `shard` reads from `first_step` on. The shard is one that follows `legs`."""
        (unread,) = self._unread(epoch, legs, [shard], first_step)
        return unread

    def _unread(self, epoch: int, legs: Sequence[Leg], shards: Sequence[Shard], steps: int) -> Iterator[list[Stretch]]:
        """For each of the shards that follow `legs`, what it has left after so many steps."""
        if not legs:
            for shard in shards:
                yield _between(self._windows(epoch, shard), shard.rows_before(steps), len(shard.rows))
            return
        *earlier, last = legs
        old_shards = self.shard(earlier, 0, last.world_size).of_all_ranks
        remaining = [stretch for unread in self._unread(epoch, earlier, old_shards, last.steps) for stretch in unread]
        for shard in shards:
            yield _between(remaining, shard.rows.start + shard.rows_before(steps), shard.rows.stop)

    def _windows(self, epoch: int, shard: Shard) -> list[Stretch]:
        """The whole windows of a rank that starts the epoch."""
        stretches = []
        for index, spans in enumerate(plan_windows(self.extents, shard.rows, self.window_bytes, self._seed(epoch))):
            rows = sum(span.rows for span in spans)
            stretches.append(Stretch(spans, self._seed(epoch, shard.rank, index), 0, rows))
        return stretches

    def _seed(self, *key: int) -> np.random.SeedSequence | None:
        return np.random.SeedSequence(self.options.seed, spawn_key=key) if self.options.shuffle else None


def _between(stretches: Sequence[Stretch], start: int, stop: int) -> list[Stretch]:
    """The rows from `start` up to `stop`, with the stretches put end to end."""
    chosen = []
    before = 0
    for stretch in stretches:
        first = max(start - before, 0)
        last = min(stop - before, stretch.rows)
        if first < last:
            chosen.append(replace(stretch, start=stretch.start + first, stop=stretch.start + last))
        before += stretch.rows
    return chosen
