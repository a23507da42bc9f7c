"""Adds the encoded struct to a DataFrame."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns import rechunk
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.layout import Layout, Rows
from sparkfeat.padding import MAX_PADDING_BYTES
from sparkfeat.spark.schema import batch_type, column_types, quoted
from sparkfeat.spark.shipping import Shipment

_CHUNK_BYTES = 64 << 20


def with_encoded(df: DataFrame, fitted: FittedFeatures, inputs: Sequence[str], output: str) -> DataFrame:
    """`inputs` are the columns of `df` that stand for `fitted.input_columns`."""
    found = column_types(df, inputs)
    fitted.check({name: found[column] for name, column in zip(fitted.input_columns, inputs, strict=True)})
    require_new_columns(df, [output])
    shipment, type_ = Shipment(fitted), batch_type(fitted.layout)
    names_are_distinct = len({name.lower() for name in df.columns}) == len(df.columns)
    # On a Parquet scan, Spark 4.3 fails an Arrow UDF if any column holds a Vector or collated text.
    types_are_plain = not any(mark in df.schema.json() for mark in ('"udt"', "__COLLATIONS"))
    if hasattr(F, "arrow_udf") and names_are_distinct and types_are_plain:
        return _by_udf(df, shipment, inputs, T.StructField(output, type_))
    return _by_mapping(df, shipment, inputs, T.StructField(output, type_))


def require_new_columns(df: DataFrame, outputs: Sequence[str]) -> None:
    taken = {name.lower() for name in df.columns}
    for name in outputs:
        if name.lower() in taken:
            raise SparkfeatError(f"Output column {name!r} is there already. Drop it, or choose another name.")
        taken.add(name.lower())


def _by_udf(df: DataFrame, shipment: Shipment, inputs: Sequence[str], output: T.StructField) -> DataFrame:
    """Spark 4.1 and later. Only the input columns leave the JVM."""

    def encode(*columns: pa.Array) -> pa.Array:
        return _encode(shipment.open(), columns)

    udf = F.arrow_udf(encode, output.dataType)  # type: ignore[call-overload]
    return df.withColumn(output.name, udf(*map(quoted, inputs)))


def _by_mapping(df: DataFrame, shipment: Shipment, inputs: Sequence[str], output: T.StructField) -> DataFrame:
    """Every column goes through Arrow. A pandas UDF would not do: it turns int64 ids with a null into floats."""
    positions = [df.columns.index(name) for name in inputs]
    numbered = df.toDF(*(f"p{position}" for position in range(len(df.columns))))

    def append(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            encoded = _encode(shipment.open(), [batch.column(position) for position in positions])
            yield pa.record_batch([*batch.columns, encoded], names=[*batch.schema.names, "encoded"])

    schema = T.StructType([*numbered.schema, T.StructField("encoded", output.dataType)])
    return numbered.mapInArrow(append, schema).toDF(*df.columns, output.name)


def _encode(fitted: FittedFeatures, columns: Sequence[pa.Array]) -> pa.StructArray:
    rows = pa.record_batch(list(columns), names=fitted.input_columns)
    structs = [
        _as_struct(fitted.layout, fitted.encode_rows(one)) for one in list(rechunk([rows], _CHUNK_BYTES)) or [rows]
    ]
    return structs[0] if len(structs) == 1 else pa.concat_arrays(structs)


def _as_struct(layout: Layout, rows: Rows) -> pa.StructArray:
    columns = {key: _nested(values) for key, values in layout.stack(rows).items()}
    for padder in layout.sequences:
        lists = rows[padder.key]
        if padder.steps.max_length:
            columns |= {key: _nested(values) for key, values in padder.pad(lists, MAX_PADDING_BYTES).items()}
        else:  # A DataFrame has no batches, so there is no longest row to pad to.
            lengths = padder.lengths(lists)
            steps = (
                cast(pa.Array, lists).flatten().to_numpy().astype(padder.dtype).reshape(-1, *padder.steps.step_shape)
            )
            offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
            columns |= {
                padder.key: pa.ListArray.from_arrays(offsets, _nested(steps)),
                padder.length_key: pa.array(lengths),
            }
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def _nested(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    rows, width, *rest = values.shape
    offsets = pa.array(np.arange(rows + 1) * width, pa.int32())
    return pa.ListArray.from_arrays(offsets, _nested(values.reshape(rows * width, *rest)))
