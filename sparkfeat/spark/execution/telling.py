"""Brings the warnings of tasks to the driver, where people see them."""

import logging
import uuid
from typing import Any

from pyspark.accumulators import AccumulatorParam
from pyspark.sql import DataFrame

from sparkfeat.errors import SparkfeatWarning, warn
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.watch import Tell, Watch
from sparkfeat.spark.schema import is_connect

logger = logging.getLogger("sparkfeat")

Messages = dict[str, str]  # By topic.

_told_here: set[tuple[str, str]] = set()


def watch_of_tasks(fitted: FittedFeatures, df: DataFrame) -> Watch:
    watch = Watch(fitted.fits)
    watch.tell = teller(df)
    return watch


def teller(df: DataFrame) -> Tell:
    """What a task of `df` calls to warn. Each topic is told once.

    Spark Connect has no accumulators, so there the warning stays in the log of each executor.
    """
    if is_connect(df):
        return _InWorker(uuid.uuid4().hex)
    return _OnDriver(df.sparkSession.sparkContext.accumulator({"": ""}, _WarnOnArrival()))


class _InWorker:
    def __init__(self, key: str) -> None:
        self._key = key

    def __call__(self, topic: str, message: str) -> None:
        if (self._key, topic) not in _told_here:
            _told_here.add((self._key, topic))
            warn(message)


class _OnDriver:
    def __init__(self, accumulator: Any) -> None:
        self._accumulator = accumulator

    def __call__(self, topic: str, message: str) -> None:
        self._accumulator.add({topic: message})


class _WarnOnArrival(AccumulatorParam[Messages]):
    """Only the driver's value has the empty topic, since a task's starts from `zero`."""

    def zero(self, value: Messages) -> Messages:
        return {}

    def addInPlace(self, value1: Messages, value2: Messages) -> Messages:
        arrived = [message for topic, message in value2.items() if topic not in value1]
        for message in arrived if "" in value1 else ():
            try:
                warn(message)
            except SparkfeatWarning:  # Warnings are errors here, but one on this thread would stop all accumulators.
                logger.warning("%s", message)
        return value2 | value1
