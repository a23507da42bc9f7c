"""A pool of threads that Ctrl-C cannot break.

A KeyboardInterrupt inside the standard pool's own code can leave one of its locks held, and Python then never exits.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Task(Generic[Result]):
    def __init__(self, future: Future[Result]) -> None:
        self._future = future
        self._running = running = threading.Lock()  # To wait for a bare lock is safe.
        running.acquire()
        future.add_done_callback(lambda _: running.release())

    def result(self) -> Result:
        with self._running, _interrupts_put_off():
            return self._future.result()

    def cancel(self) -> bool:
        """Whether no thread had started it."""
        with _interrupts_put_off():
            return self._future.cancel()


class Pool:
    """It starts its tasks in order."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "sparkfeat-loader")

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Task[Result]:
        with _interrupts_put_off():
            return Task(self._executor.submit(function, *arguments))

    def close(self, wait: bool) -> None:
        """Drops the tasks that have not started."""
        with _interrupts_put_off():
            self._executor.shutdown(wait=False, cancel_futures=True)
        if wait:
            self._executor.shutdown()


@contextlib.contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """A Ctrl-C within the block takes effect at its end. Only the main thread gets one."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
