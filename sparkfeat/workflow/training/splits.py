"""A run's splits, as data that a `Loader` reads, and the checks that come before any training."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from sparkfeat.columns.arrays import column_names, is_polars, is_table
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout
from sparkfeat.loader.dataset import MANIFEST
from sparkfeat.loader.raw import open_rows
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.sources.open import find_format, is_path, open_source
from sparkfeat.storage.paths import Location, locate
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.local import encode_table

logger = logging.getLogger("sparkfeat")

CHUNK_BYTES = 16 << 20  # For a pass over a split's source.


@dataclass(frozen=True)
class Split:
    data: Any  # A table in memory, or a path.
    source: EncodedRows

    @classmethod
    def of(cls, data: Any, fitted: FittedFeatures) -> "Split":
        return cls(data, open_rows(data, fitted, ()))

    @property
    def rows(self) -> int:
        return sum(extent.rows for extent in self.source.extents)


def checked_split(name: str, data: Any, fitted: FittedFeatures, output: Location) -> Split:
    """Opens what `train` was given. Any error says which split it is about."""
    try:
        split = _open_split(name, data, fitted, output)
        _require_varied_labels(name, split, fitted)
    except SparkfeatError as error:
        if f"{name} data" in str(error):
            raise
        raise type(error)(f"In the {name} data: {str(error).removeprefix('The table: ')}") from None
    return split


def require_labels(layout: Layout, fitted: FittedFeatures, split: str, where: str) -> None:
    """`layout` is that of the split's data, which may lack a label or the weight."""
    for feature in fitted.features:
        if feature.is_input or (feature.name in layout.targets if feature.is_label else layout.weights):
            continue
        column = feature.columns[0]
        if feature.is_label:
            raise SparkfeatError(f"Label column {column!r} is not in {where}. Training and its scores need it.")
        if split == "train":
            raise SparkfeatError(f"Weight column {column!r} is not in {where}. Training needs it.")
        logger.info("The %s data has no column %r, so its rows all have the same weight", split, column)


def _open_split(name: str, data: Any, fitted: FittedFeatures, output: Location) -> Split:
    """What a `Loader` cannot read as it is, such as a Spark DataFrame or CSV, is encoded into `output` first."""
    prepared = output / "prepared" / name
    if is_path(data):
        data = locate(data)
        is_readable = (data / MANIFEST).is_file() or find_format(data) in (None, "parquet", "tfrecord", "delta")
    else:
        is_readable = is_table(data) and not is_polars(data, "LazyFrame")

    if hasattr(data, "mapInArrow"):
        from sparkfeat.spark.dataset import write_encoded

        write_encoded(fitted, data, prepared, keep=(), overwrite=True)
        data = prepared
    elif not is_readable:
        encode_table(open_source(data, fitted, fitted._input_columns, {}), fitted, prepared, shuffle=False, origin=None)
        data = prepared

    has_columns = not is_table(data) or column_names(data)
    split = Split.of(data, fitted) if has_columns else None
    if split is None or not split.rows:
        raise SparkfeatError(f"The {name} data has no rows. Check how it was cut or filtered.")
    require_labels(split.source.layout, fitted, name, f"the {name} data")
    return split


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
