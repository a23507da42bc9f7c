"""Datasets of nested batches."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.paths import PathLike
from sparkfeat.loader.batches import MEMORY_MB, Batch, Batches
from sparkfeat.loader.epochs import Options
from sparkfeat.loader.opening import open_source
from sparkfeat.tf.structure import Structure


def nest(dataset: tf.data.Dataset, *, label: str) -> tf.data.Dataset:
    """Splits each element of a dataset into inputs and a label, as `make_dataset` does. It adds TensorFlow ops only.

    Args:
        dataset: A dataset of flat dicts.
        label: The key of the label.

    Returns:
        A dataset of `OrderedDict(x=OrderedDict(...), y=...)`. `x` has the other entries, with their order, dtypes and
        shapes.

    Example:
        >>> import tensorflow as tf
        >>> from sparkfeat.tf import nest
        >>> flat = tf.data.Dataset.from_tensor_slices({"shop": [1, 2], "price": [0.5, 1.5], "bought": [0, 1]})
        >>> first = next(iter(nest(flat, label="bought")))
        >>> list(first["x"]), int(first["y"])
        (['shop', 'price'], 0)
    """
    spec = getattr(dataset, "element_spec", dataset)
    if not isinstance(dataset, tf.data.Dataset) or not isinstance(spec, Mapping):
        raise SparkfeatError(f"nest needs a tf.data.Dataset of dicts, but got {spec!r:.200}. Map it to dicts first.")
    require_columns([label], spec, "the dataset")
    names = [name for name in spec if name != label]

    def nested(row: Mapping[str, Any]) -> OrderedDict[str, Any]:
        x = OrderedDict((name, row[name]) for name in names)
        return OrderedDict(x=x, y=row[label])

    return dataset.map(without_autograph(nested))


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
    """Streams encoded batches from files as a `tf.data.Dataset`.

    It reads what `sparkfeat.torch.Loader` reads, and each pass is the next epoch. The rows come through Python, so
    for TensorFlow Federated use `make_client_data`.

    Args:
        path: Raw Parquet or TFRecord files, or a folder that `write_dataset` wrote.
        fitted: The fitted features that encode raw files. A written dataset holds its own.
        batch_size: The rows in a batch.
        shuffle: Whether to shuffle the rows, in a new order for each epoch.
        seed: The seed of the shuffle.
        drop_last: Whether to leave out a last batch that is short.
        memory_mb: The budget for rows in memory, in MiB.

    Returns:
        A dataset of `OrderedDict(x=OrderedDict(...), y=...)`, with `y` only if there is a label. `x` has an entry
        for each output of a feature, in their order: [rows] for an id or a number, and [rows, width] for an array
        or a Vector. A sequence has two: its padded steps [rows, L] or [rows, L, width], and `NAME_length` [rows].
        With several labels, `y` is an `OrderedDict` by their names. A `Weight` adds a third key, `weight`.

    Example:
        >>> import pyarrow as pa
        >>> import pyarrow.parquet as pq
        >>> import sparkfeat as sf
        >>> from sparkfeat.tf import make_dataset
        >>> table = pa.table({"shop": ["a", "a", "b"], "bought": [0, 0, 1]})
        >>> pq.write_table(table, "sales.parquet")
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], table)
        >>> for batch in make_dataset("sales.parquet", fitted, batch_size=3):
        ...     print(batch["x"]["shop"].numpy().tolist(), batch["y"].numpy().tolist())
        [3, 3, 4] [0.0, 0.0, 1.0]
    """
    source = open_source(path, fitted, ())
    batches = Batches(source, Options(batch_size, shuffle, seed, drop_last, memory_mb), threads=None)
    batches.warn_if_empty(world_size=1)
    epochs = itertools.count()

    def next_epoch() -> Iterator[Batch]:
        yield from batches.epoch(next(epochs))

    structure = Structure(source.layout)
    flat = tf.data.Dataset.from_generator(next_epoch, output_signature=structure.flat_spec)
    nested = flat.map(without_autograph(structure.nested))
    return nested.apply(tf.data.experimental.assert_cardinality(batches.steps(world_size=1)))


def without_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function for `Dataset.map` that branches on no tensor, so that AutoGraph does not rewrite it."""
    return tf.autograph.experimental.do_not_convert(function)
