"""Adds the encoded struct to a DataFrame."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.batch.padding import MAX_PADDING_BYTES
from sparkfeat.columns.arrays import nested, rechunk
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.spark.execution.adding import with_column
from sparkfeat.spark.execution.shipping import ship_fitted
from sparkfeat.spark.execution.task_warnings import task_monitor
from sparkfeat.spark.misreadings import refuse_misreadings
from sparkfeat.spark.schema import batch_type, column_types, readable_names

_CHUNK_BYTES = 64 << 20


def with_encoded(df: DataFrame, fitted: FittedFeatures, inputs: Sequence[str], output: str) -> DataFrame:
    """Adds the struct column `output`. `inputs` are the columns of `df` that stand for `fitted.input_columns`."""
    types = column_types(df, inputs)
    fitted.check({name: types[column] for name, column in zip(fitted.input_columns, inputs, strict=True)})
    refuse_misreadings(df, fitted, dict(zip(fitted.input_columns, inputs, strict=True)))
    payload = ship_fitted(fitted, df)
    monitor = task_monitor(fitted, df)
    field = T.StructField(output, batch_type(fitted.layout))
    targets = [name for name in fitted.targets_among(readable_names(df)) if name not in inputs]
    names = [*fitted.input_columns, *targets]

    def encode(columns: Sequence[pa.Array]) -> pa.StructArray:
        return _encode(payload.open(), pa.record_batch(list(columns), names=names), monitor)

    return with_column(df, [*inputs, *targets], field, encode)


def _encode(fitted: FittedFeatures, rows: pa.RecordBatch, monitor: SkewMonitor) -> pa.StructArray:
    chunks = list(rechunk([rows], _CHUNK_BYTES, fitted.layout.row_bytes)) or [rows]
    structs = [_as_struct(fitted.layout, fitted.encode_rows(chunk, monitor)) for chunk in chunks]
    return structs[0] if len(structs) == 1 else pa.concat_arrays(structs)


def _as_struct(layout: Layout, rows: Rows) -> pa.StructArray:
    """Turns encoded rows into a struct array with a field for each batch key."""
    columns = {key: nested(values) for key, values in layout.stack(rows).items()}
    for padder in layout.sequences:
        lists = rows[padder.key]
        if padder.steps.max_length:
            padded = padder.pad(lists, MAX_PADDING_BYTES)
            columns |= {key: nested(values) for key, values in padded.items()}
        else:  # A DataFrame has no batches, so there is no longest row to pad to.
            lengths = padder.lengths(lists)
            flat = cast(pa.Array, lists).flatten().to_numpy()
            steps = flat.astype(padder.dtype).reshape(-1, *padder.steps.step_shape)
            offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
            columns[padder.key] = pa.ListArray.from_arrays(offsets, nested(steps))
            columns[padder.length_key] = pa.array(lengths)
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))
