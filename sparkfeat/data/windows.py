"""Reads windows of rows into memory on threads, one window ahead of their use."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from sparkfeat.data.plan import Span, permutation
from sparkfeat.data.source import Source
from sparkfeat.layout import Rows, fill_columns, held_dtype

Held = dict[str, np.ndarray | pa.Array]


class Window:
    """Each span is written to its own place, so the result does not depend on which thread ends first."""

    def __init__(self, source: Source, rows: int) -> None:
        self.rows = rows
        self.order: np.ndarray | None = None
        matrices = source.fitted.layout.matrices
        self.columns: Held = {one.key: np.empty((rows, *one.shape), held_dtype(one.dtype)) for one in matrices}
        self._loose: dict[int, dict[str, pa.Array]] = {}

    def put(self, at: int, rows: Rows, start: int, stop: int) -> None:
        for key, values in rows.items():
            if isinstance(values, pa.Array):
                self._loose.setdefault(at, {})[key] = values[start:stop]
            else:
                fill_columns(self.columns[key][at : at + stop - start], [one[start:stop] for one in values])

    def seal(self) -> None:
        parts = [self._loose.pop(at) for at in sorted(self._loose)]
        for key in list(parts[0]) if parts else ():
            self.columns[key] = pa.concat_arrays([part.pop(key) for part in parts])

    def take(self, start: int, stop: int) -> Held:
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

    def fill(self, window: Window, at: int, rows: int, stopped: threading.Event) -> None:
        end = at + rows
        while at < end and not stopped.is_set():
            if self._used == self._size:
                self._used, (self._size, self._rows) = 0, next(self.parts)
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
) -> Generator[Window, None, None]:
    """Drop each window before asking for the next, and two at most are in memory."""
    ends = {span.group: span.stop for spans in plan for span in spans}
    cursors: dict[int, _Cursor] = {}
    stopped = threading.Event()

    def fill(window: Window, at: int, span: Span) -> None:
        cursors[span.group].fill(window, at, span.rows, stopped)
        if span.stop == ends[span.group]:
            cursors.pop(span.group).parts.close()

    def start(index: int) -> Callable[[], Window]:
        window = Window(source, sum(span.rows for span in plan[index]))
        tasks, at = [], 0
        for span in plan[index]:
            cursors.setdefault(span.group, _Cursor(source, span, chunk_bytes))
            tasks.append(pool.submit(fill, window, at, span))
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
        for index in range(len(plan)):
            if index == 0:
                wait_for_window = start(0)
            ready = wait_for_window()
            if index + 1 < len(plan):
                wait_for_window = start(index + 1)
            yield ready
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        for cursor in cursors.values():
            cursor.parts.close()
