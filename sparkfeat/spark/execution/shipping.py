"""Carries vocabularies to the executors, inside a task's closure. Serverless Spark has no broadcast variables."""

import hashlib
import pickle
import re
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from types import ModuleType
from typing import Any, Generic, TypeVar

import pyarrow as pa
from pyspark import cloudpickle

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature
from sparkfeat.features.registry import is_outside
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.spark.schema import is_connect

MAX_CONNECT_BYTES = 120 << 20  # A message stops at 128 MiB, and the rest of the plan needs room.

Value = TypeVar("Value")

_CACHE_SIZE = 2  # Enough for a pipeline's two stages, while a grid search's other fits can go.
_PICKLING = threading.Lock()  # cloudpickle has one list of the modules that it sends whole.
_worker_cache: dict[tuple[str, ...], Any] = {}


class Payload(Generic[Value]):
    """A compressed value. A Python worker unpacks it once, and reuses its look-up tables from task to task.

    `route` is the session or the DataFrame whose tasks will carry it, and `kinds` are the classes of the features in
    it. Without a `key`, each task unpacks it.
    """

    def __init__(self, value: Value, route: object, kinds: Collection[type], key: tuple[str, ...] | None = None) -> None:
        content = with_code(value, kinds)
        self._key = (*key, code_digest(kinds)) if key else None
        self._size = len(content)
        self._packed = pa.compress(content, "zstd", asbytes=True)
        if is_connect(route) and len(self._packed) > MAX_CONNECT_BYTES:
            raise SparkfeatError(
                f"The vocabularies take {len(self._packed) >> 20} MiB once compressed, and Spark Connect can send "
                f"{MAX_CONNECT_BYTES >> 20} MiB. Fit with a storageDir, or with min_count or max_size."
            )

    def open(self) -> Value:
        return cached_in_worker(self._key, self._unpack) if self._key else self._unpack()

    def _unpack(self) -> Value:
        return cloudpickle.loads(pa.decompress(self._packed, self._size, "zstd"))


def with_code(value: object, kinds: Collection[type]) -> bytes:
    """Pickles the value for a task, with the code of the kinds whose modules may have been edited.

    A Python worker imports a module once, so by name alone it would go on running the old code.
    """
    modules = _editable_modules(kinds)
    with _PICKLING:
        registered = cloudpickle.list_registry_pickle_by_value()
        editable = [module for module in modules if module.__name__ not in registered]
        try:
            for module in editable:
                cloudpickle.register_pickle_by_value(module)
            return cloudpickle.dumps(value)
        except (TypeError, pickle.PicklingError):  # The code needs something that only an import can give, as a lock.
            pass
        finally:
            for module in editable:
                cloudpickle.unregister_pickle_by_value(module)
        return cloudpickle.dumps(value)


def code_digest(kinds: Collection[type]) -> str:
    """It changes when the code of a kind does, which a fingerprint does not."""
    return hashlib.sha256(with_code(sorted(kinds, key=str), kinds)).hexdigest()


def _editable_modules(kinds: Collection[type]) -> set[ModuleType]:
    """The modules that define outside kinds or their bases, and that are not installed."""
    bases = {base for kind in kinds for base in kind.__mro__ if issubclass(base, Feature)}
    modules = {sys.modules.get(base.__module__) for base in bases if is_outside(base)}
    return {module for module in modules if module and _is_editable(module)}


def _is_editable(module: ModuleType) -> bool:
    return not re.search("(site|dist)-packages", getattr(module, "__file__", None) or "")


def cached_in_worker(key: tuple[str, ...], load: Callable[[], Value]) -> Value:
    """What `load` gave for this key, if the process has used it lately."""
    if key in _worker_cache:
        value = _worker_cache.pop(key)
    else:
        for oldest in list(_worker_cache)[: 1 - _CACHE_SIZE]:
            del _worker_cache[oldest]
        value = load()
    _worker_cache[key] = value  # The last entry is the most recently used.
    return value


def ship_fitted(fitted: FittedFeatures, route: object) -> Payload[FittedFeatures]:
    """Without the counts, which encoding does not need. Of a mapped vocabulary, only the description travels."""
    fitted.require_files()
    light = [replace(fit, statistics=replace(fit.statistics, counts=None)) for fit in fitted.fits]
    # These decide which values match and which are refused, but are no part of the fingerprint.
    checks = [(fit.is_exact, fit.composes, fit.statistics.spelled_numbers, fit.statistics.cells) for fit in light]
    key = (
        fitted.fingerprint,
        *fitted.source_types.values(),
        hashlib.sha256(repr([checks, fitted.null_texts]).encode()).hexdigest(),
        repr(fitted.reading),
        *fitted.layout.label_keys.values(),
        *(str(file.path) for file in fitted.mapped_files),
    )
    shipped = FittedFeatures(light, fitted.lineage, fitted.reading, fitted.layout.names_labels)
    shipped.null_texts = fitted.null_texts  # They are worked out from the counts.
    return Payload(shipped, route, classes_of(fitted.features), key)
