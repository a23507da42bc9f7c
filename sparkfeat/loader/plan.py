"""The plan of an epoch: which rows each rank reads, and in which order. It is arithmetic, and reads no file.

1. The row groups are shuffled, and put end to end.
2. That sequence is cut into one `Shard` for each rank. Shards differ by one row at most.
3. A shard is cut into windows that fit into memory. A window is a few `Span`s, each of one row group. Large
   groups take turns, so that a window mixes several.
4. The rows of a window are shuffled. Batches are cut from the windows, put end to end.

Take groups A, B and C of 4 rows, two ranks, and windows of 4 rows. If step 1 gives C A B, then:

    rank 0 has C0-C3 and A0-A1, as the windows [C0-C1, A0-A1] and [C2-C3]
    rank 1 has A2-A3 and B0-B3, as the windows [A2-A3, B0-B1] and [B2-B3]

Each shuffle is seeded by the loader's seed, the epoch, the rank and the window's index. So a `Position` of a few
numbers is enough to resume: the plan is worked out again, and the rows before that step are skipped.

An epoch may go on with another number of ranks, in a new `Phase`. The rows that the old ranks had not reached are put
end to end, in the order that they would have come, and are cut into new shards. Had each rank above taken 3 rows,
three ranks would share the 6 that are left, 2 each.

Saved states rely on all of this, so the plan for given options must never change.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparkfeat.errors import SparkfeatError, true_or_false, whole_number
from sparkfeat.storage.files import Format

FORMAT = Format("sparkfeat.loader-state", 3)
NEW_EPOCH_HINT = ", or start an epoch with set_epoch"  # For those who run a loader themselves.

_OPEN_GROUPS = 4  # A shuffle window draws on at least this many row groups, however large they are.

_Identity = Callable[[int], Mapping[str, Any]]  # All that decides the batches, for a version of the state.


@dataclass(frozen=True)
class Extent:
    """The size of a row group."""

    rows: int
    row_bytes: int  # In memory, once encoded.


@dataclass(frozen=True)
class Span:
    """The rows from `start` up to `stop` of one row group."""

    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Shard:
    """One rank's part of `total` rows. All ranks take the same number of steps, or DDP would wait for ever."""

    total: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        if self.total < self.world_size * self.steps:
            way_out = "fewer ranks" if self.total < self.world_size else "a larger batch_size"
            raise SparkfeatError(
                f"{self.total:,} rows cannot give {self.world_size} ranks {self.steps:,} batches each without "
                f"repeating a row. Use {way_out}, or drop_last=True."
            )

    @cached_property
    def rows(self) -> range:
        """Its rows' indices in the epoch's order."""
        size, extra = divmod(self.total, self.world_size)
        start = self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))

    @cached_property
    def steps(self) -> int:
        if self.drop_last:
            return self.total // self.world_size // self.batch_size
        return -(-self.total // (self.world_size * self.batch_size))

    @property
    def of_all_ranks(self) -> list["Shard"]:
        return [replace(self, rank=rank) for rank in range(self.world_size)]

    def rows_before(self, step: int) -> int:
        rows = len(self.rows)
        if not self.drop_last and step == self.steps - 1 and step * self.batch_size == rows:
            return rows - self.batch_size // 2  # It would have no row left, so it halves the batch before.
        return min(step * self.batch_size, rows)

    def rows_in(self, step: int) -> int:
        return self.rows_before(step + 1) - self.rows_before(step)


def plan_windows(
    extents: Sequence[Extent], rows: range, window_bytes: int, shuffle: np.random.SeedSequence | None
) -> list[list[Span]]:
    """Cuts the epoch's order down to `rows`, and those into windows. A window has one span of a group at most."""
    order = np.arange(len(extents)) if shuffle is None else permutation(len(extents), shuffle)
    spans = _spans_within(extents, order.tolist(), rows)
    windows: list[dict[int, Span]] = []
    free = 0
    for piece in _pieces(extents, spans, window_bytes // _OPEN_GROUPS, 1 if shuffle is None else _OPEN_GROUPS):
        size = piece.rows * extents[piece.group].row_bytes
        if size > free:
            windows.append({})
            free = window_bytes
        free -= size
        earlier = windows[-1].get(piece.group, piece)
        windows[-1][piece.group] = Span(piece.group, earlier.start, piece.stop)
    return [list(window.values()) for window in windows]


def permutation(size: int, seed: np.random.SeedSequence) -> np.ndarray:
    """NumPy promises that RandomState's results never change, so a saved position holds in any version."""
    return np.random.RandomState(np.random.PCG64(seed)).permutation(size)


def _spans_within(extents: Sequence[Extent], order: Sequence[int], rows: range) -> Iterator[Span]:
    before = 0
    for group in order:
        start, stop = max(rows.start - before, 0), min(rows.stop - before, extents[group].rows)
        if start < stop:
            yield Span(group, start, stop)
        before += extents[group].rows


def _pieces(extents: Sequence[Extent], spans: Iterator[Span], piece_bytes: int, most_open: int) -> Iterator[Span]:
    """Parquet reads a row group only from its start, so large groups take turns to give their next piece."""
    open_: deque[Span] = deque()
    while True:
        if len(open_) < most_open and (fresh := next(spans, None)):
            span = fresh
        elif open_:
            span = open_.popleft()
        else:
            return
        stop = min(span.stop, span.start + max(1, piece_bytes // extents[span.group].row_bytes))
        yield Span(span.group, span.start, stop)
        if stop < span.stop:
            open_.append(Span(span.group, stop, span.stop))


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
class Phase:
    """A part of an epoch in which `world_size` ranks each took `steps` steps. A state stores these as "legs"."""

    world_size: int
    steps: int


@dataclass(frozen=True)
class WindowSlice:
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

    def shard(self, phases: Sequence[Phase], rank: int, world_size: int) -> Shard:
        """A rank's part of the rows that remain after `phases`."""
        options = self.options
        remaining = sum(extent.rows for extent in self.extents)
        for phase in phases:
            first = Shard(remaining, options.batch_size, 0, phase.world_size, options.drop_last)
            remaining -= sum(shard.rows_before(phase.steps) for shard in first.of_all_ranks)
        if phases and 0 < remaining < world_size and not options.drop_last:
            raise SparkfeatError(
                f"Only {remaining} rows remain in this epoch, which cannot give each of {world_size} ranks a batch. "
                f"Finish the epoch on {phases[-1].world_size} ranks."
            )
        return Shard(remaining, options.batch_size, rank, world_size, options.drop_last)

    def slices(self, epoch: int, phases: Sequence[Phase], shard: Shard, first_step: int) -> list[WindowSlice]:
        """What the rank of `shard` reads from `first_step` on. The shard is one that follows `phases`."""
        (unread,) = self._unread(epoch, phases, [shard], first_step)
        return unread

    def _unread(
        self, epoch: int, phases: Sequence[Phase], shards: Sequence[Shard], steps: int
    ) -> Iterator[list[WindowSlice]]:
        """For each of the shards that follow `phases`, what it has left after so many steps."""
        if not phases:
            for shard in shards:
                yield _between(self._windows(epoch, shard), shard.rows_before(steps), len(shard.rows))
            return
        *earlier, last = phases
        old_shards = self.shard(earlier, 0, last.world_size).of_all_ranks
        remaining = [part for unread in self._unread(epoch, earlier, old_shards, last.steps) for part in unread]
        for shard in shards:
            yield _between(remaining, shard.rows.start + shard.rows_before(steps), shard.rows.stop)

    def _windows(self, epoch: int, shard: Shard) -> list[WindowSlice]:
        """The whole windows of a rank that starts the epoch."""
        slices = []
        for index, spans in enumerate(plan_windows(self.extents, shard.rows, self.window_bytes, self._seed(epoch))):
            rows = sum(span.rows for span in spans)
            slices.append(WindowSlice(spans, self._seed(epoch, shard.rank, index), 0, rows))
        return slices

    def _seed(self, *key: int) -> np.random.SeedSequence | None:
        return np.random.SeedSequence(self.options.seed, spawn_key=key) if self.options.shuffle else None


def _between(slices: Sequence[WindowSlice], start: int, stop: int) -> list[WindowSlice]:
    """The rows from `start` up to `stop`, with the slices put end to end."""
    chosen = []
    before = 0
    for part in slices:
        first = max(start - before, 0)
        last = min(stop - before, part.rows)
        if first < last:
            chosen.append(replace(part, start=part.start + first, stop=part.start + last))
        before += part.rows
    return chosen


@dataclass(frozen=True)
class Position:
    """A point between two steps. It is the same on every rank."""

    epoch: int = 0
    step: int = 0  # The steps that `world_size` ranks have taken since the last of the `phases`.
    world_size: int = 1
    phases: tuple[Phase, ...] = ()  # The earlier parts of this epoch, on other numbers of ranks.
    is_last: bool = False  # Whether the epoch's last batch has been given.

    def on(self, world_size: int) -> "Position":
        """The same point, for `world_size` ranks."""
        phases = (*self.phases, Phase(self.world_size, self.step)) if self.step else self.phases
        if phases and phases[-1].world_size == world_size:
            return replace(self, step=phases[-1].steps, world_size=world_size, phases=phases[:-1])
        return replace(self, step=0, world_size=world_size, phases=phases)


@dataclass
class Progress:
    """Passes count up from epoch 0, until an epoch is set."""

    upcoming: Position = field(default_factory=Position)  # Where the next pass starts.
    reached: Position | None = field(default_factory=Position)  # None after a pass in other processes.
    set_to: int | None = None
    data_version: int | None = None  # That of a Delta table, once a state has been loaded.

    def start_pass(self, world_size: int) -> Position:
        start = self.upcoming
        if start.is_last and self.set_to != start.epoch:
            start = Position(start.epoch + 1)
        self.reached = start = start.on(world_size)
        self.upcoming = Position(start.epoch + 1 if self.set_to is None else start.epoch)
        return start

    def set_epoch(self, epoch: int) -> None:
        self.set_to = whole_number("epoch", epoch, 0)
        if self.set_to != self.upcoming.epoch:  # Else a restored step stands.
            self.upcoming = Position(self.set_to)
        self.reached = self.upcoming

    def restore(self, position: Position) -> None:
        self.upcoming = self.reached = position


def dump_state(position: Position, identity: _Identity) -> dict[str, Any]:
    """After an epoch's last step, the state is that of the next epoch."""
    shown = Position(position.epoch + 1) if position.is_last else position
    return {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "epoch": shown.epoch,
        "step": shown.step,
        "world_size": position.world_size,
        "legs": [[phase.world_size, phase.steps] for phase in shown.phases],
        "after_last_step": position.is_last,
        **identity(FORMAT.version),
    }


def parse_state(state: Any, identity: _Identity, epochs: Epochs) -> Position:
    """Refuses the state of a loader with another `identity`, and a position that `epochs` do not have."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT.name:
        raise SparkfeatError(f"The state must come from a Loader's state_dict, but is {state!r:.80}.")
    FORMAT.require_known(state.get("version"), "The loader's state")
    for name, value in identity(state["version"]).items():
        if state.get(name) != value:
            raise SparkfeatError(
                f"The state was saved with {name}={state.get(name)!r}, but this loader has {name}={value!r}, "
                f"so it would repeat or skip rows. Use the same {name}{NEW_EPOCH_HINT}."
            )
    epoch = whole_number("The state's epoch", state.get("epoch"), 0)
    if state.get("after_last_step") and epoch and state.get("step") == 0:
        return Position(epoch - 1, is_last=True)
    phases: list[Phase] = []
    for ranks, steps in [*state.get("legs", ()), (state.get("world_size"), state.get("step"))]:
        world_size = whole_number("The state's world_size", ranks, 1)
        most_steps = epochs.shard(phases, 0, world_size).steps
        phases.append(Phase(world_size, whole_number("The state's step", steps, 0, most_steps)))
    *earlier, current = phases
    return Position(epoch, current.steps, current.world_size, tuple(earlier))
