"""Adds a column to a DataFrame, worked out in Arrow from some of the others. Every row and column is kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError
from sparkfeat.spark.schema import quoted

_MOST_OF = 0.75

Compute = Callable[[Sequence[pa.Array]], pa.Array]


def with_column(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    require_new_columns(df, [output.name])
    names_are_distinct = len({name.lower() for name in df.columns}) == len(df.columns)
    # On a Parquet scan, Spark 4.3 fails an Arrow UDF if any column holds a Vector or collated text.
    types_are_plain = not any(mark in df.schema.json() for mark in ('"udt"', "__COLLATIONS"))
    # A UDF spares the other columns the trip through Python, but takes nearly twice as long for each input.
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

    def sparkfeat(*columns: pa.Array) -> pa.Array:
        return compute(columns)

    udf = F.arrow_udf(sparkfeat, output.dataType)  # type: ignore[call-overload]
    return df.withColumn(output.name, udf(*map(quoted, inputs)))


def _by_mapping(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Every column goes through Arrow. A pandas UDF would not do: it turns int64 ids with a null into floats."""
    positions = [df.columns.index(name) for name in inputs]
    numbered = df.toDF(*(f"p{position}" for position in range(len(df.columns))))

    def append(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            added = compute([batch.column(position) for position in positions])
            yield pa.record_batch([*batch.columns, added], names=[*batch.schema.names, "added"])

    schema = T.StructType([*numbered.schema, T.StructField("added", output.dataType)])
    return numbered.mapInArrow(append, schema).toDF(*df.columns, output.name)
