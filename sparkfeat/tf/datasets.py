"""Makes `tf.data` datasets: of encoded batches (`make_dataset`), and of raw TFRecord files (`read_tfrecord`).

Keras and TensorFlow Federated take a nested batch, `OrderedDict(x=OrderedDict(...), y=...)`, in which each feature has
its own entry. `Structure` cuts the flat batch that the encoder gives into those entries.
"""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.features.outputs import Ids, Numbers, Steps
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import WEIGHT, X_CAT, X_NUM, Layout
from sparkfeat.loader.batches import MEMORY_MB, Batch, Batches
from sparkfeat.loader.plan import Options
from sparkfeat.loader.raw import open_rows
from sparkfeat.storage.paths import PathLike, locate
from sparkfeat.storage.remote import RemotePath
from sparkfeat.tfrecord.catalog import File, Shape, open_catalog
from sparkfeat.tfrecord.decode import Key
from sparkfeat.tfrecord.frames import Place, read_chunks
from sparkfeat.tfrecord.read import among, select

_DTYPES = {"bytes": tf.string, "float": tf.float32, "int64": tf.int64, "null": tf.string}


def make_dataset(
    path: PathLike,
    fitted: FittedFeatures | None = None,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    memory_mb: int = MEMORY_MB,
    **options: Any,
) -> tf.data.Dataset:
    """Streams encoded batches from files as a `tf.data.Dataset`.

    It reads what `sparkfeat.torch.Loader` reads, and each pass is the next epoch. The rows come through Python, so
    for TensorFlow Federated use `make_client_data`.

    Args:
        path: Raw rows, as in `sparkfeat.fit`, or a folder that `write_dataset` wrote.
        fitted: The fitted features that encode raw files. A written dataset holds its own.
        batch_size: The rows in a batch.
        shuffle: Whether to shuffle the rows, in a new order for each epoch.
        seed: The seed of the shuffle.
        drop_last: Whether to leave out a last batch that is short.
        memory_mb: The budget for rows in memory, in MiB.
        options: The reading options of `sparkfeat.fit`.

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
    source = open_rows(path, fitted, **options)
    batches = Batches(source, Options(batch_size, shuffle, seed, drop_last, memory_mb), threads=None)
    batches.warn_if_empty(world_size=1)
    epochs = itertools.count()

    def next_epoch() -> Iterator[Batch]:
        yield from batches.epoch(next(epochs))

    structure = Structure(source.layout)
    flat = tf.data.Dataset.from_generator(next_epoch, output_signature=structure.flat_spec)
    nested = flat.map(without_autograph(structure.nested))
    return nested.apply(tf.data.experimental.assert_cardinality(batches.steps(world_size=1)))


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


def read_tfrecord(path: PathLike, *, columns: Sequence[str] | None = None) -> tf.data.Dataset:
    """Reads TFRecord files as a `tf.data.Dataset`, with the parse spec worked out from the files.

    For local files, the dataset has TensorFlow ops only.

    Args:
        path: A file, a folder or a glob, as a path or a URL.
        columns: The features to read. None reads them all.

    Returns:
        A dataset with an `OrderedDict` of raw tensors for each record. A feature with one value in every record is a
        scalar. Any other context feature is [values], and so is a flat list that sparkfeat wrote as steps. A feature
        list is ragged [steps, values]. A tensor has no null, so an absent feature looks like an empty one.

    Example:
        >>> import pyarrow as pa
        >>> from sparkfeat.tf import read_tfrecord
        >>> from sparkfeat.tfrecord import write_table
        >>> write_table(pa.table({"user": [7, 8], "seen": [[1, 2, 3], [4]]}), "visits.tfrecord")
        >>> for record in read_tfrecord("visits.tfrecord"):
        ...     print(int(record["user"]), record["seen"].numpy().tolist())
        7 [1, 2, 3]
        8 [4]
    """
    root = locate(path)
    catalog = open_catalog(root, among(columns))
    all_shapes = catalog.columns
    shapes_by_column = {name: all_shapes[name] for name in select(catalog.schema(), columns, root).names}
    if not shapes_by_column:
        raise SparkfeatError(f"{root} holds no feature, so there is nothing to parse. Check the path.")
    context_specs: dict[str, Any] = {}
    sequence_specs: dict[str, Any] = {}
    for shapes in shapes_by_column.values():
        kind = next((shape.kind for shape in shapes.values() if shape.kind != "null"), "null")
        for key, shape in shapes.items():
            specs = sequence_specs if key.has_steps else context_specs
            specs[key.name] = _spec(key, shape, _DTYPES[kind])

    def parse(record: tf.Tensor) -> OrderedDict[str, Any]:
        if sequence_specs:
            context, sequences = tf.io.parse_single_sequence_example(record, context_specs, sequence_specs)
        else:
            context, sequences = tf.io.parse_single_example(record, context_specs), {}
        tensors = OrderedDict()
        for name, keys in shapes_by_column.items():
            forms = [sequences[key.name] if key.has_steps else context[key.name] for key in keys]
            tensors[name] = _concatenate(forms)
        return tensors

    groups = itertools.groupby(catalog.files, lambda file: file.compression)
    datasets = [_records(list(files)) for _, files in groups]
    records = functools.reduce(tf.data.Dataset.concatenate, datasets)
    records = records.apply(tf.data.experimental.assert_cardinality(catalog.rows))
    return records.map(without_autograph(parse))


def without_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function for `Dataset.map` that branches on no tensor, so that AutoGraph does not rewrite it."""
    return tf.autograph.experimental.do_not_convert(function)


@dataclass(frozen=True)
class Entry:
    """One entry of `x`, and where the flat batch has its values."""

    name: str
    key: str  # Its key in the flat batch.
    columns: int | slice | None = None  # Its columns of `x_cat` or `x_num`. None takes the whole tensor.


class Structure:
    """Maps the flat batch of a layout to the nested one."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.entries: list[Entry] = []
        id_column = 0
        number_column = 0
        padders = iter(layout.sequences)
        labels = layout.label_keys.values()
        for output in layout.outputs:
            if isinstance(output, Ids):
                self.entries.append(Entry(output.name, X_CAT, id_column))
                id_column += 1
            elif isinstance(output, Numbers):
                self.entries += _number_entries(output, number_column)
                number_column += len(output.names)
            elif isinstance(output, Steps):
                padder = next(padders)
                self.entries += [Entry(key, key) for key in (padder.key, padder.length_key) if key not in labels]
        names: set[str] = set()
        for entry in self.entries:
            if entry.name in names:
                raise SparkfeatError(f"Two features make an entry called {entry.name!r}. Give one a name=.")
            names.add(entry.name)

    def nested(self, batch: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """Nests a flat batch of NumPy arrays or of tensors."""
        x = OrderedDict()
        for entry in self.entries:
            values = batch[entry.key]
            x[entry.name] = values if entry.columns is None else values[:, entry.columns]
        nested: OrderedDict[str, Any] = OrderedDict(x=x)
        labels = OrderedDict((name, batch[key]) for name, key in self.layout.label_keys.items())
        if labels:
            nested["y"] = labels if self.layout.names_labels else next(iter(labels.values()))
        if self.layout.weights:
            nested[WEIGHT] = batch[WEIGHT]
        return nested

    @property
    def flat_spec(self) -> dict[str, tf.TensorSpec]:
        return {field.key: tf.TensorSpec((None, *field.shape), field.dtype) for field in self.layout.fields}

    def shape(self, entry: Entry) -> tuple[int | None, ...]:
        """Returns the shape of one row of an entry."""
        if entry.columns is None:
            return next(field.shape for field in self.layout.fields if field.key == entry.key)
        return () if isinstance(entry.columns, int) else (entry.columns.stop - entry.columns.start,)


def _number_entries(numbers: Numbers, first: int) -> list[Entry]:
    """Returns an entry for each number from column `first` on, or a single one for all the positions of an array."""
    if numbers._array_name is not None:
        return [Entry(numbers._array_name, X_NUM, slice(first, first + len(numbers.names)))]
    return [Entry(name, X_NUM, column) for column, name in enumerate(numbers.names, first)]


def _concatenate(forms: list[Any]) -> Any:
    """Joins the forms of a series that some records store in the context and others as steps, as one flat tensor."""
    if len(forms) == 1:
        return forms[0]
    return tf.concat([getattr(form, "flat_values", form) for form in forms], 0)


def _spec(key: Key, shape: Shape, dtype: tf.DType) -> Any:
    """Returns the `tf.io` spec that parses one feature."""
    if key.has_steps and shape.depth == 1:
        return tf.io.FixedLenSequenceFeature((), dtype, allow_missing=True)
    if shape.depth or shape.has_gaps:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature((), dtype)


def _records(files: Sequence[File]) -> tf.data.Dataset:
    """Returns the serialised records of files that share one compression."""
    if isinstance(files[0].path, RemotePath):  # TensorFlow has no S3, and would not use our filesystem.
        return tf.data.Dataset.from_generator(lambda: _streamed(files), output_signature=tf.TensorSpec((), tf.string))
    compression = (files[0].compression or "").upper()
    return tf.data.TFRecordDataset([str(file.path) for file in files], compression)


def _streamed(files: Sequence[File]) -> Iterator[bytes]:
    for file in files:
        for chunk in read_chunks(Place(file.path)):
            for start, end in zip(chunk.starts, chunk.ends, strict=True):
                yield chunk.data[start:end].tobytes()
