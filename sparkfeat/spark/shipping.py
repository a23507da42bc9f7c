"""Carries vocabularies to the executors, inside a task's closure. Serverless Spark has no broadcast variables."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import pyarrow as pa
from pyspark import cloudpickle

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.spark.schema import is_connect

MAX_CONNECT_BYTES = 120 << 20  # A message stops at 128 MiB, and the rest of the plan needs room.

T = TypeVar("T")

_KEPT = 2  # Enough for a pipeline's two stages, while a grid search's other fits can go.
_arrived: dict[tuple[str, ...], Any] = {}


class Shipment(Generic[T]):
    """A compressed value. A Python worker unpacks it once, and reuses its look-up tables from task to task.

    `route` is the session or the DataFrame whose tasks will carry it. Without a `key`, each task unpacks it.
    """

    def __init__(self, value: T, route: object, key: tuple[str, ...] | None = None) -> None:
        content = cloudpickle.dumps(value)
        self._key, self._size = key, len(content)
        self._packed = pa.compress(content, "zstd", asbytes=True)
        if is_connect(route) and len(self._packed) > MAX_CONNECT_BYTES:
            raise SparkfeatError(
                f"The vocabularies take {len(self._packed) >> 20} MiB once compressed, and Spark Connect can send "
                f"{MAX_CONNECT_BYTES >> 20} MiB. Fit with min_count or max_size, hash long ids first with xxhash64, "
                "or use a classic Spark session."
            )

    def open(self) -> T:
        return kept_in_worker(self._key, self._unpack) if self._key else self._unpack()

    def _unpack(self) -> T:
        return cloudpickle.loads(pa.decompress(self._packed, self._size, "zstd"))


def kept_in_worker(key: tuple[str, ...], load: Callable[[], T]) -> T:
    """What `load` gave for this key, if the process has used it lately."""
    if key not in _arrived:
        for old in list(_arrived)[: 1 - _KEPT]:
            del _arrived[old]
    _arrived[key] = value = _arrived.pop(key) if key in _arrived else load()
    return value


def ship_fitted(fitted: FittedFeatures, route: object) -> Shipment[FittedFeatures]:
    """Without the counts, which encoding does not need."""
    light = [replace(fit, statistics=replace(fit.statistics, counts=None)) for fit in fitted.fits]
    return Shipment(FittedFeatures(light, fitted.lineage), route, (fitted.fingerprint, *fitted.source_types.values()))
