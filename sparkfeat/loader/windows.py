"""Reads windows of rows into memory on threads, one window ahead, and gives their rows in order, a block at a time."""

import itertools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Matrix, compact_dtype, fill_columns
from sparkfeat.loader.epochs import Stretch
from sparkfeat.loader.plan import Span, permutation
from sparkfeat.loader.pool import Pool, Task

_BLOCK_BYTES = 4 << 20  # With smaller ones, the threads spend their time on handing over.
_BLOCKS_IN_WINDOW = 16  # At least, so that the blocks that wait add little to its memory.
_BLOCKS_AHEAD = 2

Columns = dict[str, np.ndarray | pa.Array]
Block = tuple[int, Columns]  # Rows in their final order, and how many they are.
# Some encoded rows, by batch key. A matrix is whole, or a list of its columns.
Chunk = Mapping[str, list[np.ndarray] | np.ndarray | pa.Array]
# Takes a row group, its first row and the bytes of a chunk, and gives the chunks with their lengths.
GroupReader = Callable[[int, int, int], Iterator[tuple[int, Chunk]]]


class BufferPool:
    """The matrices of windows that are done with. Fresh memory can cost more in page faults than decoding does."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._matrices = matrices
        self._free: list[dict[str, np.ndarray]] = []

    def __reduce__(self) -> tuple[type, tuple[Sequence[Matrix]]]:
        return BufferPool, (self._matrices,)

    def acquire(self, rows: int) -> dict[str, np.ndarray]:
        if self._free and all(len(matrix) >= rows for matrix in self._free[-1].values()):
            return self._free.pop()
        del self._free[-1:]
        rows += rows // 3  # Windows differ in size, and pages cost nothing until they are written.
        return {matrix.key: np.empty((rows, *matrix.shape), compact_dtype(matrix.dtype)) for matrix in self._matrices}

    def release(self, matrices: dict[str, np.ndarray]) -> None:
        self._free.append(matrices)


class Window:
    """Each span is written to its own place, so the result does not depend on which thread ends first."""

    def __init__(self, matrices: dict[str, np.ndarray], stretch: Stretch) -> None:
        self._stretch = stretch
        self._size = _size(stretch)
        self._order = np.empty(0, np.intp)
        self._columns: Columns = {key: matrix[: self._size] for key, matrix in matrices.items()}
        self._arrow_parts: dict[int, dict[str, pa.Array]] = {}  # Sequences and kept columns, by their first row.

    def put(self, at: int, chunk: Chunk, start: int, stop: int) -> None:
        for key, values in chunk.items():
            if isinstance(values, pa.Array):
                self._arrow_parts.setdefault(at, {})[key] = values[start:stop]
            elif isinstance(values, np.ndarray):
                self._columns[key][at : at + stop - start] = values[start:stop]
            else:
                target = self._columns[key][at : at + stop - start]
                fill_columns(target, [column[start:stop] for column in values])

    def draw_order(self) -> None:
        stretch = self._stretch
        order = np.arange(self._size) if stretch.seed is None else permutation(self._size, stretch.seed)
        self._order = order[stretch.start : stretch.stop]

    def seal(self) -> None:
        """Joins the Arrow parts of each column, once all spans are in."""
        parts = [self._arrow_parts.pop(at) for at in sorted(self._arrow_parts)]
        for key in list(parts[0]) if parts else ():
            self._columns[key] = pa.concat_arrays([part.pop(key) for part in parts])

    def blocks(self, pool: Pool) -> Iterator[Block]:
        """Idle threads copy the next few blocks. One that no thread has started is copied here."""
        window_bytes = sum(values.nbytes for values in self._columns.values())
        block_rows = math.ceil(self._size / max(window_bytes / _BLOCK_BYTES, _BLOCKS_IN_WINDOW))
        upcoming = (self._order[start : start + block_rows] for start in range(0, len(self._order), block_rows))
        submitted = ((places, pool.submit(self._take, places)) for places in upcoming)
        waiting = deque(itertools.islice(submitted, _BLOCKS_AHEAD))
        while waiting:
            places, task = waiting.popleft()
            waiting.extend(itertools.islice(submitted, 1))
            yield len(places), self._take(places) if task.cancel() else task.result()

    def _take(self, places: np.ndarray) -> Columns:
        return {
            key: values.take(places, axis=0) if isinstance(values, np.ndarray) else values.take(places)
            for key, values in self._columns.items()
        }


class _Cursor:
    """A place in a row group. A group that is larger than a window is read on from where it stopped."""

    def __init__(self, chunks: Iterator[tuple[int, Chunk]]) -> None:
        self.spans = 0  # How many it has yet to read.
        self.last_task: Task[None] | None = None
        self._chunks = chunks
        self._chunk: Chunk = {}
        self._used = self._size = 0

    def fill(self, window: Window, at: int, rows: int, earlier: Task[None] | None, stopped: threading.Event) -> None:
        if earlier:  # It has started, since the pool takes tasks in order.
            earlier.result()
        end = at + rows
        while at < end and not stopped.is_set():
            if self._used == self._size:
                self._size, self._chunk = next(self._chunks)
                self._used = 0
            count = min(end - at, self._size - self._used)
            window.put(at, self._chunk, self._used, self._used + count)
            self._used += count
            at += count
        self.spans -= 1
        if not self.spans:
            self.release()

    def release(self) -> None:
        """Lets go of the reader, which closes its file once no thread runs it."""
        self._chunks, self._chunk = iter(()), {}


def read_blocks(
    read_group: GroupReader, stretches: Sequence[Stretch], threads: int, chunk_bytes: int, buffers: BufferPool
) -> Generator[Block, None, None]:
    """The rows of the stretches, end to end. Two windows at most are in memory."""
    cursors = _cursors(stretches, lambda span: read_group(span.group, span.start, chunk_bytes))
    stopped = threading.Event()
    in_use: deque[dict[str, np.ndarray]] = deque()

    def start(index: int) -> Callable[[], Window]:
        stretch = stretches[index]
        in_use.append(buffers.acquire(_size(stretch)))
        window = Window(in_use[-1], stretch)
        tasks = [pool.submit(window.draw_order)]
        at = 0
        for span, cursor in zip(stretch.spans, cursors[index], strict=True):
            cursor.last_task = pool.submit(cursor.fill, window, at, span.rows, cursor.last_task, stopped)
            tasks.append(cursor.last_task)
            at += span.rows

        def finish() -> Window:
            for task in tasks:
                task.result()
            window.seal()
            return window

        return finish

    pool = Pool(threads)
    process = os.getpid()
    user = threading.get_ident()
    is_interrupted = False
    is_exiting = sys.is_finalizing  # By then, this module's names may be gone.
    try:
        waiting = deque([start(0)])
        for index in range(len(stretches)):
            if index + 1 < len(stretches):  # Before this one is full, so that no thread idles at its end.
                waiting.append(start(index + 1))
            finish = waiting.popleft()
            for block in finish().blocks(pool):
                user = threading.get_ident()
                yield block
            del finish  # It holds the window.
            buffers.release(in_use.popleft())
    except KeyboardInterrupt:
        is_interrupted = True  # The caller is not kept waiting for a slow read.
        raise
    finally:
        # A forked process has none of the threads, and their locks may be held.
        if not is_exiting() and os.getpid() == process:
            stopped.set()
            # The garbage collector may close an abandoned pass on any thread, even one that the readers need.
            can_wait = not is_interrupted and threading.get_ident() == user
            pool.close(can_wait)
            if can_wait:
                _release(cursors, in_use, buffers)


def _cursors(stretches: Sequence[Stretch], read: Callable[[Span], Iterator[tuple[int, Chunk]]]) -> list[list[_Cursor]]:
    """For each span of each window. A span that starts where an earlier one stopped has the same cursor."""
    stopped_at: dict[tuple[int, int], _Cursor] = {}
    cursors: list[list[_Cursor]] = []
    for stretch in stretches:
        cursors.append([])
        for span in stretch.spans:
            cursor = stopped_at.pop((span.group, span.start), None) or _Cursor(read(span))
            cursor.spans += 1
            stopped_at[span.group, span.stop] = cursor
            cursors[-1].append(cursor)
    return cursors


def _release(cursors: list[list[_Cursor]], in_use: deque[dict[str, np.ndarray]], buffers: BufferPool) -> None:
    for of_window in cursors:
        for cursor in of_window:
            cursor.release()
    for matrices in in_use:
        buffers.release(matrices)


def _size(stretch: Stretch) -> int:
    """The rows of the whole window."""
    return sum(span.rows for span in stretch.spans)
