"""Tells what kind of data a path holds."""

from collections.abc import Iterable

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.io.paths import PathLike, locate
from sparkfeat.io.sniffing import is_tfrecord
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.raw import RawParquet
from sparkfeat.loader.records import RawRecords
from sparkfeat.loader.source import Source


def open_source(path: PathLike, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    root = locate(path)
    if fitted is not None:
        require_fitted(fitted)
    if (root / MANIFEST).is_file():
        return Dataset(root, fitted, keep)
    is_records = is_tfrecord(root)
    if fitted is None:
        raise SparkfeatError(
            f"{root} has no {MANIFEST}, so it is not a whole dataset from write_dataset. "
            "To read raw Parquet or TFRecord, pass fitted."
        )
    return (RawRecords if is_records else RawParquet)(root, fitted, keep)
