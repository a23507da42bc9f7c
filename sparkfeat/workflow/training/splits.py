"""The tables that `train` is given, as data that a `Loader` reads, and the checks that come before any training."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from sparkfeat.columns.arrays import column_names, is_polars, is_table
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.formats import find_format
from sparkfeat.io.listing import match_files
from sparkfeat.io.paths import Location, locate
from sparkfeat.io.remote import RemotePath
from sparkfeat.loader.dataset import MANIFEST
from sparkfeat.loader.opening import open_source
from sparkfeat.local.opening import open_table
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.locally import encode_table
from sparkfeat.workflow.jobs.origins import checksum
from sparkfeat.workflow.training.feeds import require_labels


@dataclass(frozen=True)
class Split:
    data: Any  # A table in memory, or a path.
    rows: int
    checksums: list[str] | None  # Of raw files, whose rows can change under the same footers.


def checked_split(name: str, data: Any, fitted: FittedFeatures, output: Location) -> Split:
    """Any error says which split it is about."""
    try:
        split = _open_split(name, data, fitted, output)
        _require_varied_labels(name, split, fitted)
    except SparkfeatError as error:
        if f"{name} data" in str(error):
            raise
        raise type(error)(f"In the {name} data: {str(error).removeprefix('The table: ')}") from None
    return split


def _open_split(name: str, data: Any, fitted: FittedFeatures, output: Location) -> Split:
    """What a `Loader` cannot read as it is, such as a Spark DataFrame or CSV, is encoded into `output` first."""
    where = f"the {name} data"
    prepared = output / "prepared" / name
    checksums = None
    if is_path := isinstance(data, str | os.PathLike | RemotePath):
        data = locate(data)
    format_ = find_format(data) if is_path and not (data / MANIFEST).is_file() else None

    if format_ in ("parquet", "tfrecord"):
        checksums = list(map(checksum, match_files(data)))
    elif hasattr(data, "mapInArrow"):
        from sparkfeat.spark.io.dataset import write_encoded

        write_encoded(fitted, data, prepared, keep=(), overwrite=True)
        data = prepared
    elif format_ not in (None, "delta") or is_polars(data, "LazyFrame") or not (is_path or is_table(data)):
        encode_table(open_table(data, fitted, fitted.input_columns, {}), fitted, prepared, shuffle=False, origin=None)
        data = prepared

    has_columns = not is_table(data) or column_names(data)
    source = open_source(data, fitted, ()) if has_columns else None
    if source is None or not source.extents:
        raise SparkfeatError(f"The {name} data has no rows. Check how it was cut or filtered.")
    require_labels(source.layout, fitted, name, where)
    return Split(data, sum(extent.rows for extent in source.extents), checksums)


def _require_varied_labels(name: str, split: Split, fitted: FittedFeatures) -> None:
    """It reads training rows only until each label has shown two values. It reads, and so checks, all others."""
    label_keys = fitted.layout.label_keys
    firsts: dict[str, torch.Tensor] = {}
    constant = list(label_keys)
    for batch in Loader(split.data, fitted, batch_size=4_096, rank=0, world_size=1):
        for label in list(constant):
            y = batch[label_keys[label]]
            if (y != firsts.setdefault(label, y[0])).any():
                constant.remove(label)
        if name == "train" and not constant:
            return
    if constant and name != "test":
        label = constant[0]
        task = fitted.layout.targets[label].task
        value = fitted.decode_label(firsts[label][None].numpy(), label).tolist()[0]
        raise SparkfeatError(
            f"Label {label!r} has a single {'value' if task == 'regression' else 'class'} in the {name} data: "
            f"{value!r}. Shuffle the rows before you split them, or give more."
        )
