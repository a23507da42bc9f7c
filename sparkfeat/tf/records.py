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
from sparkfeat.tf.datasets import plain
from sparkfeat.tfrecord.catalog import File
from sparkfeat.tfrecord.decoding import Key
from sparkfeat.tfrecord.finding import open_catalog
from sparkfeat.tfrecord.frames import Place, read_chunks
from sparkfeat.tfrecord.reading import among, select
from sparkfeat.tfrecord.shapes import Shape

_DTYPES = {"bytes": tf.string, "float": tf.float32, "int64": tf.int64, "null": tf.string}


def read_tfrecord(path: PathLike, *, columns: Sequence[str] | None = None) -> tf.data.Dataset:
    """An OrderedDict of tensors for each record, in TensorFlow ops only if the files are local.

    A feature with one value in every record is a scalar. Any other context feature is [values], and so is a flat
    list that sparkfeat wrote as steps. A feature list is ragged [steps, values]. What is absent is empty.
    """
    root = locate(path)
    catalog = open_catalog(root, among(columns))
    found = catalog.columns
    chosen = {name: found[name] for name in select(catalog.schema(), columns, root).names}
    if not chosen:
        raise SparkfeatError(f"{root} holds no feature, so there is nothing to parse. Check the path.")
    specs: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for shapes in chosen.values():
        kind = min((shape.kind for shape in shapes.values()), key=lambda one: one == "null")
        for key, shape in shapes.items():
            specs[key.has_steps][key.name] = _spec(key, shape, _DTYPES[kind])

    def parse(record: tf.Tensor) -> OrderedDict[str, Any]:
        if specs[True]:
            parsed = tf.io.parse_single_sequence_example(record, specs[False], specs[True])
        else:
            parsed = [tf.io.parse_single_example(record, specs[False])]
        return OrderedDict(
            (name, _joined([parsed[key.has_steps][key.name] for key in keys])) for name, keys in chosen.items()
        )

    runs = itertools.groupby(catalog.files, lambda file: file.compression)
    records = functools.reduce(tf.data.Dataset.concatenate, (_records(list(files)) for _, files in runs))
    return records.apply(tf.data.experimental.assert_cardinality(catalog.rows)).map(plain(parse))


def _joined(forms: list[Any]) -> Any:
    """A series that records store in two ways is one flat tensor."""
    return forms[0] if len(forms) == 1 else tf.concat([getattr(one, "flat_values", one) for one in forms], 0)


def _spec(key: Key, shape: Shape, dtype: tf.DType) -> Any:
    if key.has_steps and shape.depth == 1:
        return tf.io.FixedLenSequenceFeature((), dtype, allow_missing=True)
    if shape.depth or shape.has_gaps:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature((), dtype)


def _records(files: Sequence[File]) -> tf.data.Dataset:
    if isinstance(files[0].path, RemotePath):  # TensorFlow has no S3, and would not use our filesystem.
        return tf.data.Dataset.from_generator(lambda: _streamed(files), output_signature=tf.TensorSpec((), tf.string))
    return tf.data.TFRecordDataset([str(file.path) for file in files], (files[0].compression or "").upper())


def _streamed(files: Sequence[File]) -> Iterator[bytes]:
    for file in files:
        for chunk in read_chunks(Place(file.path)):
            yield from (chunk.data[start:end].tobytes() for start, end in zip(chunk.starts, chunk.ends, strict=True))
