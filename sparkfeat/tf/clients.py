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

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.sequences import as_lists
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, require_tff, true_or_false, whole_number
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout, Rows
from sparkfeat.loader.raw import open_rows
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.paths import Location, PathLike
from sparkfeat.tf.datasets import Structure, without_autograph
from sparkfeat.tfrecord.frames import framed
from sparkfeat.tfrecord.write import Encoder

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
    """Splits a dataset into clients for TensorFlow Federated, one for each value of a column.

    The rows are encoded once, into a temporary file for each client under `TMPDIR`. The files stay until the
    process ends, so the rounds must run on this machine.

    Args:
        path: Raw files, or a folder that `write_dataset` wrote, as for `make_dataset`.
        fitted: The fitted features that encode raw files. A written dataset holds its own.
        client_column: The column that says whose row it is. A client's id is its value as text. A null is an error.
        batch_size: The rows in a batch.
        shuffle: Whether to shuffle each client's rows, in a new order for each round.
        seed: The seed of the shuffle. TFF starts a dataset afresh in each round, so with a seed, or with
            TensorFlow's global one, every round has the same order.

    Returns:
        A `tff.simulation.datasets.ClientData` whose datasets give the batches of `make_dataset`. Its
        `element_type_structure` is the `input_spec` that TFF asks for.

    Example:
        >>> import pyarrow as pa
        >>> import pyarrow.parquet as pq
        >>> import sparkfeat as sf
        >>> from sparkfeat.tf import make_client_data
        >>> table = pa.table({"clinic": ["north", "north", "south"], "age": [30.0, 40.0, 50.0]})
        >>> pq.write_table(table, "visits.parquet")
        >>> fitted = sf.fit([sf.Numeric("age")], table)
        >>> clients = make_client_data("visits.parquet", fitted, client_column="clinic", batch_size=2)
        >>> clients.client_ids
        ['north', 'south']
        >>> batch = next(iter(clients.create_tf_dataset_for_client("north")))
        >>> batch["x"]["age"].numpy().tolist()
        [-1.0, 0.0]
    """
    require_tff()
    import tensorflow_federated as tff

    whole_number("batch_size", batch_size, 1)
    if seed is not None:
        whole_number("seed", seed, 0)
    true_or_false("shuffle", shuffle)
    source = open_rows(path, fitted, [client_column])
    if not source.extents:
        raise SparkfeatError(f"{path} has no rows, and so no clients. Check the path.")
    structure = Structure(source.layout)
    folder = Path(tempfile.mkdtemp(prefix="sparkfeat-clients-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    files = _write_clients(source, client_column, folder)
    client_ids = sorted(files)
    file_names = [str(files[client_id]) for client_id in client_ids]
    total_rows = sum(extent.rows for extent in source.extents)
    total_bytes = sum(file.stat().st_size for file in files.values())
    buffer_rows = 1 + _SHUFFLE_BYTES * total_rows // total_bytes

    def parse(records: tf.Tensor) -> Any:
        return structure.nested(_parse(structure.layout, records))

    def dataset_of(client_id: tf.Tensor | str) -> tf.data.Dataset:
        index = tf.where(tf.equal(client_ids, client_id))[0, 0]  # An unknown id fails here.
        records = tf.data.TFRecordDataset(tf.gather(file_names, index))
        if shuffle:
            records = records.shuffle(buffer_rows, seed)
        return records.batch(batch_size).map(without_autograph(parse))

    return tff.simulation.datasets.ClientData.from_clients_and_tf_fn(client_ids, dataset_of)


def _write_clients(source: EncodedRows, column: str, folder: Path) -> dict[str, Path]:
    """Writes each client's encoded rows to a TFRecord file, and returns the files by client id."""
    files: dict[str, Path] = {}
    for group in range(len(source.extents)):
        for _, rows in source.read_encoded(group, 0, _CHUNK_BYTES):
            table = _as_table(source.layout, rows)
            types = {field.name: type_name(field.type) for field in table.schema}
            records = Encoder(types, ()).encode(table)
            for client_id, indices in _clients(rows[source.kept[column]], column, source.file(group)):
                client_file = files.setdefault(client_id, folder / f"{len(files)}.tfrecord")
                with client_file.open("ab") as file:
                    file.write(framed(records.take(indices)))
    return files


def _clients(values: pa.Array, column: str, file: Location | str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each client's id with the indices of its rows."""
    if null_mask(values).any():
        raise SparkfeatError(f"{file}: Client column {column!r} has nulls. Fill them, or filter those rows out.")
    keys, codes = read_keys(values, column)
    order = np.argsort(codes, kind="stable")
    boundaries = np.flatnonzero(np.diff(codes[order])) + 1
    for indices in np.split(order, boundaries):
        key = keys[int(codes[indices[0]])].as_py()
        try:
            yield key.decode(), indices
        except UnicodeDecodeError:
            raise SparkfeatError(
                f"Client column {column!r} holds {key!r}, which is no text. Store it as hex."
            ) from None


def _as_table(layout: Layout, rows: Rows) -> pa.Table:
    """Returns encoded rows as a table with one flat list for each row and batch key."""
    columns = {}
    for key, matrix in layout.stack(rows).items():
        lengths = np.full(len(matrix), matrix[0].size)
        columns[key] = as_lists(pa.array(matrix.ravel()), lengths)
    for padder in layout.sequences:
        columns[padder.key] = rows[padder.key]
    return pa.table(columns)


def _parse(layout: Layout, records: tf.Tensor) -> dict[str, tf.Tensor]:
    """Parses serialised records into a flat batch, with the sequences padded as `Padder` pads them."""
    specs = {matrix.key: tf.io.FixedLenFeature(matrix.shape, matrix.dtype) for matrix in layout.matrices}
    specs |= {padder.key: tf.io.RaggedFeature(padder.dtype, row_splits_dtype=tf.int64) for padder in layout.sequences}
    batch = tf.io.parse_example(records, specs)
    for padder in layout.sequences:
        flat = batch[padder.key]
        step_shape = padder.steps.step_shape
        lengths = flat.row_lengths() // math.prod(step_shape)
        batch[padder.length_key] = lengths
        values = tf.reshape(flat.values, (-1, *step_shape))
        steps = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        shape = (None, padder.steps.max_length, *step_shape)
        batch[padder.key] = tf.ensure_shape(steps.to_tensor(padder.filler, shape=shape), shape)
    return batch
