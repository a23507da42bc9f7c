"""Adds a column to a DataFrame, worked out in Arrow from some of the others. Every row and column is kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError
from sparkfeat.spark.schema import numbered, quoted

_MOST_OF = 0.75
_JOINED_BYTES = 48 << 20

Columns = Sequence[pa.Array]
Compute = Callable[[Columns], pa.Array]


def with_column(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    require_new_columns(df, [output.name])
    names_are_distinct = len({name.lower() for name in df.columns}) == len(df.columns)
    # On a Parquet scan, Spark 4.3 fails an Arrow UDF if any column holds a Vector or collated text.
    types_are_plain = not any(mark in df.schema.json() for mark in ('"udt"', "__COLLATIONS"))
    # A UDF spares the other columns the trip through Python, but takes the JVM longer for each input.
    spares_enough = len(inputs) < _MOST_OF * len(df.columns)
    by_udf = hasattr(F, "arrow_udf") and names_are_distinct and types_are_plain and spares_enough
    return (_by_udf if by_udf else _by_mapping)(df, inputs, output, compute)


def require_new_columns(df: DataFrame, outputs: Sequence[str]) -> None:
    taken = {name.lower() for name in df.columns}
    for name in outputs:
        if name.lower() in taken:
            raise SparkfeatError(f"Output column {name!r} is there already. Drop it, or choose another name.")
        taken.add(name.lower())


def nested(values: np.ndarray) -> pa.Array:
    """A level of lists for each dimension after the first."""
    if values.ndim == 1:
        return pa.array(values)
    rows, width, *rest = values.shape
    offsets = pa.array(np.arange(rows + 1) * width, pa.int32())
    return pa.ListArray.from_arrays(offsets, nested(values.reshape(rows * width, *rest)))


def _by_udf(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Spark 4.1 and later. Only the input columns leave the JVM."""

    def sparkfeat(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        tuples = batches if len(inputs) > 1 else zip(batches, strict=True)  # Spark gives a single column bare.
        return (added for _, added in _computed(tuples, range(len(inputs)), compute))

    udf = F.arrow_udf(sparkfeat, output.dataType)  # type: ignore[call-overload]
    return df.withColumn(output.name, udf(*map(quoted, inputs)))


def _by_mapping(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Every column goes through Arrow. A pandas UDF would not do: it turns int64 ids with a null into floats."""
    positions, plain = [df.columns.index(name) for name in inputs], numbered(df)
    schema = T.StructType([*plain.schema, T.StructField("added", output.dataType)])

    def append(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns, added in _computed((batch.columns for batch in batches), positions, compute):
            yield pa.record_batch([*columns, added], names=schema.names)

    return plain.mapInArrow(append, schema).toDF(*df.columns, output.name)


def _computed(
    batches: Iterable[Columns], positions: Sequence[int], compute: Compute
) -> Iterator[tuple[Columns, pa.Array]]:
    """Each batch with its result. Several are computed at once, so that a value they share is looked up once."""
    batches = iter(batches)
    added_bytes = float(_JOINED_BYTES)  # For a row. The first batch goes alone, and shows how many it really is.
    while True:
        joined, size = [], 0.0
        while size < _JOINED_BYTES and (columns := next(batches, None)):
            joined.append(columns)
            size += sum(one.nbytes for one in columns) + len(columns[0]) * added_bytes
        if not joined:
            return
        added = compute([pa.concat_arrays([columns[position] for columns in joined]) for position in positions])
        added_bytes = added.nbytes / len(added) if len(added) else added_bytes
        for columns in joined:
            yield columns, added[: len(columns[0])]
            added = added[len(columns[0]) :]
