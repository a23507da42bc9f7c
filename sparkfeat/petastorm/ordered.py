"""Makes a seed decide the order of Petastorm's rows.

By itself, a reader gives its row groups as its workers finish them, and a loader shuffles with the global generators.
"""

import importlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from petastorm.workers_pool import EmptyResultError
from petastorm.workers_pool.process_pool import ProcessPool
from petastorm.workers_pool.thread_pool import ThreadPool

_POLL_SECONDS = 0.01


class OrderedPool:
    """Replaces Petastorm's thread pool. The workers take the row groups in turn, and results keep that order."""

    def __init__(self, workers_count: int) -> None:
        self.workers_count = workers_count
        self._threads = [ThreadPoolExecutor(1) for _ in range(workers_count)]
        self._published: list[list[Any]] = [[] for _ in range(workers_count)]
        self._tasks: queue.Queue[Future[list[Any]]] = queue.Queue()
        self._ready: list[Any] = []
        self._started = 0

    def start(self, worker_class: Any, worker_args: Any = None, ventilator: Any = None) -> None:
        self._workers = [worker_class(n, results.append, worker_args) for n, results in enumerate(self._published)]
        self._ventilator = ventilator
        ventilator.start()

    def ventilate(self, *args: Any, **kwargs: Any) -> None:
        """Hands a row group to the next worker."""
        number = self._started % self.workers_count
        self._started += 1
        self._tasks.put(self._threads[number].submit(self._process, number, args, kwargs))

    def get_results(self) -> Any:
        """Waits for the next result in order. `EmptyResultError` tells the reader that there are no more."""
        while not self._ready:
            if self._ventilator.completed() and self._tasks.empty():
                raise EmptyResultError
            try:
                self._ready = self._tasks.get(timeout=_POLL_SECONDS).result()
            except queue.Empty:
                continue
            except Exception:
                self.stop()
                raise
            self._ventilator.processed_item()
        return self._ready.pop(0)

    def stop(self) -> None:
        self._ventilator.stop()
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    @property
    def diagnostics(self) -> dict[str, int]:
        return {"output_queue_size": self._tasks.qsize()}

    def _process(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self._workers[number].process(*args, **kwargs)
        results = self._published[number][:]
        self._published[number].clear()
        return results


def start_reader(original: Callable[..., None], reader: Any, *args: Any, **options: Any) -> None:
    """Wraps `Reader.__init__`. With a seed, threads are put in order. Processes cannot be, so only one is used."""
    seed = options.get("seed")
    pool: Any = options.get("reader_pool")
    if seed is not None and type(pool) is ThreadPool:
        options["reader_pool"] = OrderedPool(pool.workers_count)
    elif seed is not None and type(pool) is ProcessPool:
        pool.workers_count = 1
    reader.shuffle_seeds = None if seed is None else np.random.RandomState(seed)
    original(reader, *args, **options)


def shuffle_by_seed(original: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Wraps a pass of a torch loader. The global generators are seeded for each batch, and then restored."""
    torch = importlib.import_module("torch")  # The loaders are patched only where it is installed.
    batches = original(loader)
    seeds = getattr(loader.reader, "shuffle_seeds", None)
    if seeds is None or not loader.shuffling_queue_capacity:
        yield from batches
        return
    while True:
        numpy_state = np.random.get_state()
        torch_state = torch.get_rng_state()
        seed = int(seeds.randint(2**31))
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            batch = next(batches, None)
        finally:
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)
        if batch is None:
            return
        yield batch
