"""Datasets of nested batches."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.paths import PathLike
from sparkfeat.loader.batches import MEMORY_MB, Batches, Options
from sparkfeat.loader.opening import open_source
from sparkfeat.tf.structure import Structure


def nest(dataset: tf.data.Dataset, *, label: str) -> tf.data.Dataset:
    """Turns a dataset of flat dicts into one of `OrderedDict(x=OrderedDict(...), y=...)`, in TensorFlow ops only."""
    spec = getattr(dataset, "element_spec", dataset)
    if not isinstance(dataset, tf.data.Dataset) or not isinstance(spec, Mapping):
        raise SparkfeatError(f"nest needs a tf.data.Dataset of dicts, but got {spec!r:.200}. Map it to dicts first.")
    require_columns([label], spec, "the dataset")
    names = [name for name in spec if name != label]

    def nested(row: Mapping[str, Any]) -> OrderedDict[str, Any]:
        return OrderedDict(x=OrderedDict((name, row[name]) for name in names), y=row[label])

    return dataset.map(plain(nested))


def make_dataset(
    path: PathLike,
    fitted: FittedFeatures | None = None,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    memory_mb: int = MEMORY_MB,
) -> tf.data.Dataset:
    """Streams encoded batches as `OrderedDict(x=OrderedDict(...), y=...)`, with an entry for each feature.

    It reads what `sparkfeat.torch.Loader` reads, with the same options, and each pass is the next epoch. The rows
    come through Python, so for TensorFlow Federated use `make_client_data`.
    """
    source = open_source(path, fitted, ())
    batches = Batches(source, Options(batch_size, shuffle, seed, 1, drop_last, memory_mb), rank=0, threads=None)
    structure = Structure(source.fitted.layout)
    flat = tf.data.Dataset.from_generator(batches.__iter__, output_signature=structure.flat_spec)
    return flat.map(plain(structure.nested)).apply(tf.data.experimental.assert_cardinality(batches.shard.steps))


def plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `map`. Our functions branch on no tensor, so AutoGraph need not rewrite them."""
    return tf.autograph.experimental.do_not_convert(function)
