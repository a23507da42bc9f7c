"""Runs work on the parts of a table at the same time. Arrow and NumPy release the interpreter while they compute."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
