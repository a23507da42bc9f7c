"""The engine for one machine. It runs the steps that Spark runs on threads, so the result is the same to the last bit.

Arrow and NumPy release the interpreter while they compute, so threads do use the cores.
"""

import itertools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import IO, Any, TypeVar

import pyarrow as pa

from sparkfeat.fitting.plan import (
    PACKET_SCHEMA,
    Engine,
    Gathered,
    Plan,
    Receive,
    Send,
    collect_packets,
    reduce_packets,
    require_no_error,
    scan_rows,
)
from sparkfeat.sources.base import Batches, Source
from sparkfeat.sources.files import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


_PARTITIONS = 64
_MEMORY_BYTES = 256 << 20  # Packets beyond this go to a temporary file.


class LocalEngine(Engine):
    def __init__(self, source: Source, threads: int | None = None) -> None:
        self._source = source
        self.snapshot = source.snapshot
        self._threads = threads or thread_count()

    @property
    def columns(self) -> list[str]:
        return self._source.columns

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return self._source.column_types(columns)

    def gather(self, plan: Plan) -> Gathered:
        with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
            shuffle = _Shuffle(file)

            def scan(batches: Batches) -> None:
                for packets in scan_rows(plan, batches, _PARTITIONS):
                    shuffle.write(packets)

            parts = self._source.parts(plan.columns, self._threads)
            on_threads(scan, parts)
            reducers = len(parts)  # A small table has one part, and needs no thread.
            groups = [shuffle.read(range(first, _PARTITIONS, reducers)) for first in range(reducers)]
            reduced = _joined_results(lambda packets: reduce_packets(plan, packets), groups)
        return collect_packets(plan, reduced)

    def run_tasks(self, work: Callable[[int], Any], count: int, size: int) -> list[Any]:
        return _joined_results(lambda numbers: map(work, numbers), self._dealt(range(count)))

    def run_shuffle(self, send: Send, receive: Receive, count: int, size: int) -> list[Any]:
        with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
            shuffle = _Shuffle(file)
            _joined_results(lambda numbers: map(shuffle.write, send(numbers)), self._dealt(range(count)))
            return _joined_results(receive, list(map(shuffle.read, self._dealt(shuffle.partitions))))

    def reading(self, columns: Sequence[str]) -> dict[str, Any]:
        return self._source.reading()

    def _dealt(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        """Some of the numbers for each thread."""
        return [numbers[first :: self._threads] for first in range(min(self._threads, len(numbers)))]


def on_threads(work: Callable[[Iterable[Item]], Result], parts: Sequence[Iterable[Item]]) -> list[Result]:
    """The result of `work` for each part. After an error or Ctrl-C, the other parts end at their next item."""
    if len(parts) <= 1:
        return list(map(work, parts))
    stopped = threading.Event()
    with ThreadPoolExecutor(len(parts), "sparkfeat") as pool:
        tasks = [pool.submit(work, itertools.takewhile(lambda _: not stopped.is_set(), part)) for part in parts]
        try:
            wait(tasks, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()
        return [task.result() for task in tasks]


def _joined_results(work: Callable[[Any], Iterable[Any]], parts: Sequence[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(on_threads(lambda part: list(work(part)), parts)))


class _Shuffle:
    """Keeps packets in one file, and gives them back by partition."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # The offset and size of each packet.

    @property
    def partitions(self) -> list[int]:
        return sorted(self._places)

    def write(self, packets: pa.RecordBatch) -> None:
        require_no_error(packets)
        with self._lock:
            for partition, content in zip(packets["partition"].to_pylist(), packets["content"], strict=True):
                offset = self._file.seek(0, os.SEEK_END)
                self._places[partition].append((offset, self._file.write(content.as_buffer())))

    def read(self, partitions: Iterable[int]) -> Iterator[pa.RecordBatch]:
        for partition in partitions:
            for offset, size in self._places.get(partition, ()):
                with self._lock:
                    self._file.seek(offset)
                    content = self._file.read(size)
                yield pa.record_batch([[partition], [content], [None]], schema=PACKET_SCHEMA)
