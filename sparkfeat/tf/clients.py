"""Clients for TensorFlow Federated.

TFF runs a client's dataset in a process with no Python, and refuses one that holds over 100 MiB. So the rows are
encoded once into a TFRecord file for each client, and a dataset holds only that file's name.
"""

import atexit
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.steps import as_lists
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, require_tff, true_or_false, whole_number
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.paths import Location, PathLike
from sparkfeat.loader.opening import open_source
from sparkfeat.loader.source import Source
from sparkfeat.tf.datasets import plain
from sparkfeat.tf.structure import Structure
from sparkfeat.tfrecord.encoding import Encoder
from sparkfeat.tfrecord.frames import framed

_CHUNK_BYTES = 16 << 20
_SHUFFLE_BYTES = 128 << 20


def make_client_data(
    path: PathLike,
    fitted: FittedFeatures | None = None,
    *,
    client_column: str,
    batch_size: int,
    shuffle: bool = False,
    seed: int | None = None,
) -> Any:
    """A `tff.simulation.datasets.ClientData` with a client for each value of a column, and `make_dataset`'s batches.

    A client's id is its value as text. The encoded rows stay in a temporary folder until the process ends.
    TFF starts a dataset afresh in each round, so with a `seed` every round has the same order.
    """
    require_tff()
    import tensorflow_federated as tff

    whole_number("batch_size", batch_size, 1)
    if seed is not None:
        whole_number("seed", seed, 0)
    true_or_false("shuffle", shuffle)
    source = open_source(path, fitted, [client_column])
    if not source.extents:
        raise SparkfeatError(f"{path} has no rows, and so no clients. Check the path.")
    structure = Structure(source.fitted.layout)
    folder = Path(tempfile.mkdtemp(prefix="sparkfeat-clients-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    files = _write_clients(source, client_column, folder)
    ids = sorted(files)
    names = [str(files[id_]) for id_ in ids]
    rows = sum(extent.rows for extent in source.extents)
    buffer = 1 + _SHUFFLE_BYTES * rows // sum(file.stat().st_size for file in files.values())

    def dataset_of(client_id: tf.Tensor | str) -> tf.data.Dataset:
        place = tf.where(tf.equal(ids, client_id))[0, 0]  # An unknown id fails here.
        records = tf.data.TFRecordDataset(tf.gather(names, place))
        batches = (records.shuffle(buffer, seed) if shuffle else records).batch(batch_size)
        return batches.map(plain(lambda batch: structure.nested(_parse(structure.layout, batch))))

    return tff.simulation.datasets.ClientData.from_clients_and_tf_fn(ids, dataset_of)


def _write_clients(source: Source, column: str, folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for group in range(len(source.extents)):
        for _, rows in source.read_encoded(group, 0, _CHUNK_BYTES):
            table = _as_table(source.fitted.layout, rows)
            records = Encoder({field.name: type_name(field.type) for field in table.schema}, ()).encode(table)
            for id_, places in _clients(rows[source.kept[column]], column, source.file(group)):
                with files.setdefault(id_, folder / f"{len(files)}.tfrecord").open("ab") as file:
                    file.write(framed(records.take(places)))
    return files


def _clients(values: pa.Array, column: str, file: Location) -> Iterator[tuple[str, np.ndarray]]:
    """Each client's id, and the places of its rows."""
    if null_mask(values).any():
        raise SparkfeatError(f"{file}: Client column {column!r} has nulls. Fill them, or filter those rows out.")
    keys, codes = read_keys(values, column)
    order = np.argsort(codes, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        key = keys[int(codes[places[0]])].as_py()
        try:
            yield key.decode(), places
        except UnicodeDecodeError:
            raise SparkfeatError(
                f"Client column {column!r} holds {key!r}, which is no text. Store it as hex."
            ) from None


def _as_table(layout: Layout, rows: Rows) -> pa.Table:
    matrices = layout.stack(rows)
    columns = {key: as_lists(pa.array(one.ravel()), np.full(len(one), one[0].size)) for key, one in matrices.items()}
    return pa.table(columns | {padder.key: rows[padder.key] for padder in layout.sequences})


def _parse(layout: Layout, records: tf.Tensor) -> dict[str, tf.Tensor]:
    """The flat batch. It pads as `Padder` does."""
    specs = {matrix.key: tf.io.FixedLenFeature(matrix.shape, matrix.dtype) for matrix in layout.matrices}
    specs |= {padder.key: tf.io.RaggedFeature(padder.dtype, row_splits_dtype=tf.int64) for padder in layout.sequences}
    batch = tf.io.parse_example(records, specs)
    for padder in layout.sequences:
        flat, step_shape = batch[padder.key], padder.steps.step_shape
        lengths = batch[padder.length_key] = flat.row_lengths() // math.prod(step_shape)
        steps = tf.RaggedTensor.from_row_lengths(tf.reshape(flat.values, (-1, *step_shape)), lengths, validate=False)
        shape = (None, padder.steps.max_length, *step_shape)
        batch[padder.key] = tf.ensure_shape(steps.to_tensor(padder.filler, shape=shape), shape)
    return batch
