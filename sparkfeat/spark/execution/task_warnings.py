"""Brings the warnings of tasks to the driver, where people see them."""

import logging
import uuid
from typing import Any

from pyspark.accumulators import AccumulatorParam
from pyspark.sql import DataFrame

from sparkfeat.errors import SparkfeatWarning, warn
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.monitor import Reporter, SkewMonitor
from sparkfeat.spark.schema import is_connect

logger = logging.getLogger("sparkfeat")

Messages = dict[str, str]  # By topic.

_DRIVER_MARK = ""  # A topic that only the driver's value has, because a task's value starts from `zero`.

_warned_in_worker: set[tuple[str, str]] = set()


def task_monitor(fitted: FittedFeatures, df: DataFrame) -> SkewMonitor:
    """Returns a `SkewMonitor` for the tasks of `df`, which sends its warnings through `task_reporter`."""
    monitor = SkewMonitor(fitted.fits)
    monitor.report = task_reporter(df)
    return monitor


def task_reporter(df: DataFrame) -> Reporter:
    """Returns the function that a task of `df` calls to warn. Each topic gives one warning.

    Spark Connect has no accumulators, so there the warning stays in the log of each executor.
    """
    if is_connect(df):
        return _InWorker(uuid.uuid4().hex)
    accumulator = df.sparkSession.sparkContext.accumulator({_DRIVER_MARK: ""}, _WarnOnArrival())
    return _OnDriver(accumulator)


class _InWorker:
    """Warns in the Python worker, once for each topic."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __call__(self, topic: str, message: str) -> None:
        if (self._key, topic) not in _warned_in_worker:
            _warned_in_worker.add((self._key, topic))
            warn(message)


class _OnDriver:
    """Sends a warning to the driver through an accumulator."""

    def __init__(self, accumulator: Any) -> None:
        self._accumulator = accumulator

    def __call__(self, topic: str, message: str) -> None:
        self._accumulator.add({topic: message})


class _WarnOnArrival(AccumulatorParam[Messages]):
    """Merges messages by topic. On the driver, it also warns of each topic that is new."""

    def zero(self, value: Messages) -> Messages:
        return {}

    def addInPlace(self, value1: Messages, value2: Messages) -> Messages:
        if _DRIVER_MARK in value1:
            for topic, message in value2.items():
                if topic not in value1:
                    _warn_or_log(message)
        return value2 | value1


def _warn_or_log(message: str) -> None:
    try:
        warn(message)
    except SparkfeatWarning:  # The user made warnings errors, but one on this thread would stop all accumulators.
        logger.warning("%s", message)
