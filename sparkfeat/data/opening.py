"""Tells what kind of data a path holds."""

from collections.abc import Iterable

from sparkfeat.data.dataset import MANIFEST, Dataset
from sparkfeat.data.raw import RawParquet
from sparkfeat.data.source import Source
from sparkfeat.data.writing import is_unfinished
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures, require_fitted
from sparkfeat.paths import PathLike, local_path


def open_source(path: PathLike, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    root = local_path(path)
    if fitted is not None:
        require_fitted(fitted)
    if (root / MANIFEST).is_file():
        return Dataset(root, fitted, keep)
    if is_unfinished(root):
        raise SparkfeatError(f"The write to {root} is running or was killed. Wait for it, or write it again.")
    if not root.exists():
        raise SparkfeatError(f"There is nothing at {root}. Check the path.")
    if fitted is None:
        raise SparkfeatError(
            f"{root} has no {MANIFEST}, so it is not a whole dataset from write_dataset. "
            "To read raw Parquet, pass fitted."
        )
    return RawParquet(root, fitted, keep)
