"""How rows are shared among ranks, and cut into windows and batches. This is arithmetic: it reads no file."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sparkfeat.errors import SparkfeatError

_LANES = 4  # A shuffle window draws on at least this many row groups, however large they are.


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
    """One rank's share of `total` rows. Shares differ by one row at most, and all take the same steps."""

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
        """Its places in the epoch's order."""
        share, extra = divmod(self.total, self.world_size)
        start = self.rank * share + min(self.rank, extra)
        return range(start, start + share + (self.rank < extra))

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
    for piece in _pieces(extents, spans, window_bytes // _LANES, 1 if shuffle is None else _LANES):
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


def _pieces(extents: Sequence[Extent], spans: Iterator[Span], piece_bytes: int, lanes: int) -> Iterator[Span]:
    """Parquet reads a row group only from its start, so large groups take turns to give their next piece."""
    open_: deque[Span] = deque()
    while True:
        if len(open_) < lanes and (fresh := next(spans, None)):
            span = fresh
        elif open_:
            span = open_.popleft()
        else:
            return
        stop = min(span.stop, span.start + max(1, piece_bytes // extents[span.group].row_bytes))
        yield Span(span.group, span.start, stop)
        if stop < span.stop:
            open_.append(Span(span.group, stop, span.stop))
