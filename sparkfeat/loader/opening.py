"""Tells what kind of data the loader was given."""

import os
from collections.abc import Iterable
from typing import Any

from sparkfeat.columns.arrays import is_table
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.io.delta.versions import Time, as_of, delta_choice
from sparkfeat.io.paths import Location, locate
from sparkfeat.io.remote import RemotePath
from sparkfeat.io.sniffing import is_tfrecord
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.memory import RawTable
from sparkfeat.loader.raw import RawParquet
from sparkfeat.loader.records import RawRecords
from sparkfeat.loader.source import Source


def open_source(data: Any, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    if fitted is not None:
        require_fitted(fitted)
    if not is_table(data):
        return _open_files(locate(data), fitted, keep)
    if fitted is None:
        raise SparkfeatError("A table in memory holds raw rows, so the loader needs fitted features. Pass fitted.")
    return RawTable(data, fitted, keep)


def data_as_of(data: Any, version: int | None, timestamp: Time | None) -> Any:
    """The data, or the path that names the chosen version of it."""
    if version is None and timestamp is None:
        return data
    if not isinstance(data, str | os.PathLike | RemotePath):
        raise SparkfeatError("version and timestamp are for the path of a Delta table, but the data is no path.")
    return as_of(locate(data), version, timestamp)


def _open_files(root: Location, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    if (root / MANIFEST).is_file():
        return Dataset(root, fitted, keep)
    is_records = not delta_choice(root) and is_tfrecord(root)
    if fitted is None:
        raise SparkfeatError(
            f"{root} has no {MANIFEST}, so it is not a whole dataset from write_dataset. "
            "To read raw Parquet, Delta or TFRecord, pass fitted."
        )
    return (RawRecords if is_records else RawParquet)(root, fitted, keep)
