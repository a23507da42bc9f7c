"""Reads windows of rows into memory on threads, one window ahead of their use."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Matrix, Rows, compact_dtype, fill_columns
from sparkfeat.loader.plan import Span, permutation
from sparkfeat.loader.source import Source

Columns = dict[str, np.ndarray | pa.Array]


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

    def __init__(self, matrices: dict[str, np.ndarray], rows: int) -> None:
        self.rows = rows
        self.order: np.ndarray | None = None
        self.columns: Columns = {key: matrix[:rows] for key, matrix in matrices.items()}
        self._arrow_parts: dict[int, dict[str, pa.Array]] = {}  # Sequences and kept columns, by their first row.

    def put(self, at: int, rows: Rows, start: int, stop: int) -> None:
        for key, values in rows.items():
            if isinstance(values, pa.Array):
                self._arrow_parts.setdefault(at, {})[key] = values[start:stop]
            else:
                target = self.columns[key][at : at + stop - start]
                fill_columns(target, [column[start:stop] for column in values])

    def seal(self) -> None:
        """Joins the Arrow parts of each column, once all spans are in."""
        parts = [self._arrow_parts.pop(at) for at in sorted(self._arrow_parts)]
        for key in list(parts[0]) if parts else ():
            self.columns[key] = pa.concat_arrays([part.pop(key) for part in parts])

    def take(self, start: int, stop: int) -> Columns:
        """A copy of the rows at these places in the window's order."""
        places = np.arange(start, stop) if self.order is None else self.order[start:stop]
        return {
            key: values.take(places, axis=0) if isinstance(values, np.ndarray) else values.take(places)
            for key, values in self.columns.items()
        }


class _Cursor:
    """A place in a row group. A group that is larger than a window is read on from where it stopped."""

    def __init__(self, source: Source, span: Span, chunk_bytes: int) -> None:
        self.parts = source.read_encoded(span.group, span.start, chunk_bytes)
        self._rows: Rows = {}
        self._used = self._size = 0
        self.last_task: Future[None] | None = None

    def fill(self, window: Window, at: int, rows: int, stopped: threading.Event) -> None:
        end = at + rows
        while at < end and not stopped.is_set():
            if self._used == self._size:
                self._size, self._rows = next(self.parts)
                self._used = 0
            count = min(end - at, self._size - self._used)
            window.put(at, self._rows, self._used, self._used + count)
            self._used += count
            at += count


def read_windows(
    source: Source,
    plan: Sequence[Sequence[Span]],
    seeds: Sequence[np.random.SeedSequence | None],
    threads: int,
    chunk_bytes: int,
    buffers: BufferPool,
) -> Generator[Window, None, None]:
    """A window is overwritten once the next is asked for. Drop it by then, and two at most are in memory."""
    ends = {span.group: span.stop for spans in plan for span in spans}
    cursors: dict[int, _Cursor] = {}
    stopped = threading.Event()
    in_use: deque[dict[str, np.ndarray]] = deque()

    def fill(window: Window, at: int, span: Span, earlier: Future[None] | None) -> None:
        if earlier:  # It has started, since the pool takes tasks in order.
            earlier.result()
        cursors[span.group].fill(window, at, span.rows, stopped)
        if span.stop == ends[span.group]:
            cursors.pop(span.group).parts.close()

    def start(index: int) -> Callable[[], Window]:
        rows = sum(span.rows for span in plan[index])
        in_use.append(buffers.acquire(rows))
        window = Window(in_use[-1], rows)
        tasks, at = [], 0
        for span in plan[index]:
            cursor = cursors.setdefault(span.group, _Cursor(source, span, chunk_bytes))
            cursor.last_task = pool.submit(fill, window, at, span, cursor.last_task)
            tasks.append(cursor.last_task)
            at += span.rows
        seed = seeds[index]
        order = None if seed is None else pool.submit(permutation, window.rows, seed)

        def finish() -> Window:
            for task in tasks:
                task.result()
            window.order = order.result() if order else None
            window.seal()
            return window

        return finish

    pool = ThreadPoolExecutor(threads, "sparkfeat-loader")
    try:
        waiting = deque([start(0)])
        for index in range(len(plan)):
            if index + 1 < len(plan):  # Before this one is full, so that no thread idles at its end.
                waiting.append(start(index + 1))
            finish = waiting.popleft()
            yield finish()
            del finish  # It holds the window.
            buffers.release(in_use.popleft())
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        for cursor in cursors.values():
            cursor.parts.close()
        for matrices in in_use:
            buffers.release(matrices)
