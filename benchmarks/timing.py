"""How the benchmarks time their readers."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def median_seconds(readers: Mapping[str, Callable[[], Iterable[Any] | None]], repeats: int) -> dict[str, float]:
    """Of a whole pass. The readers take turns, so that a slow spell of the machine hits them all."""
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(repeats):
        for name, read in readers.items():
            started = time.perf_counter()
            for _ in () if (items := read()) is None else items:
                pass
            seconds[name].append(time.perf_counter() - started)
            del items  # Between the turns, because to free an autotuned tf.data iterator can take half a second.
    return {name: statistics.median(times) for name, times in seconds.items()}
