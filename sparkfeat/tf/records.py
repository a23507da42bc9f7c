"""TFRecord files as a tf.data.Dataset, with the parse spec worked out."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.paths import PathLike, locate
from sparkfeat.io.remote import RemotePath
from sparkfeat.tf.datasets import without_autograph
from sparkfeat.tfrecord.catalog import File
from sparkfeat.tfrecord.decoding import Key
from sparkfeat.tfrecord.finding import open_catalog
from sparkfeat.tfrecord.frames import Place, read_chunks
from sparkfeat.tfrecord.reading import among, select
from sparkfeat.tfrecord.shapes import Shape

_DTYPES = {"bytes": tf.string, "float": tf.float32, "int64": tf.int64, "null": tf.string}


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
