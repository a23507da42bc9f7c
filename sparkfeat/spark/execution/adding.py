"""Adds a column to a DataFrame, worked out in Arrow from some of the others. Every row and column is kept."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError
from sparkfeat.spark.schema import fields_of, numbered, quoted

_MAX_UDF_INPUT_SHARE = 0.75  # Of a DataFrame's columns.
_GROUP_BYTES = 48 << 20  # The inputs and results of the batches that are computed together.

Columns = Sequence[pa.Array]
Compute = Callable[[Columns], pa.Array]


def with_column(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Returns `df` with the column `output`, which `compute` makes on the executors from the columns `inputs`."""
    require_new_columns(df, [output.name])
    paths = {name: path for name, (path, _) in fields_of(df).items() if name in inputs}
    if paths:  # Each struct field becomes a column for the time being.
        aliases = {name: f"field_{uuid.uuid4().hex}" for name in paths}
        wider = df.select("*", *(quoted(*path).alias(aliases[name]) for name, path in paths.items()))
        return with_column(wider, [aliases.get(name, name) for name in inputs], output, compute).drop(*aliases.values())
    names_are_distinct = len({name.lower() for name in df.columns}) == len(df.columns)
    # On a Parquet scan, Spark 4.3 fails an Arrow UDF if any column holds a Vector or collated text.
    types_are_plain = not any(mark in df.schema.json() for mark in ('"udt"', "__COLLATIONS"))
    # A UDF spares the other columns the trip through Python, but takes the JVM longer for each input.
    spares_enough = len(inputs) < _MAX_UDF_INPUT_SHARE * len(df.columns)
    if hasattr(F, "arrow_udf") and names_are_distinct and types_are_plain and spares_enough:
        return _by_udf(df, inputs, output, compute)
    return _by_mapping(df, inputs, output, compute)


def require_new_columns(df: DataFrame, outputs: Sequence[str]) -> None:
    taken = {name.lower() for name in df.columns}
    for name in outputs:
        if name.lower() in taken:
            raise SparkfeatError(f"Output column {name!r} is there already. Drop it, or choose another name.")
        taken.add(name.lower())


def _by_udf(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Adds the column with an Arrow UDF, which needs Spark 4.1. Only the input columns leave the JVM."""

    def sparkfeat(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        tuples = batches if len(inputs) > 1 else zip(batches, strict=True)  # Spark gives a single column bare.
        return (added for _, added in _computed(tuples, range(len(inputs)), compute))

    udf = F.arrow_udf(sparkfeat, output.dataType)  # type: ignore[call-overload]
    return df.withColumn(output.name, udf(*map(quoted, inputs)))


def _by_mapping(df: DataFrame, inputs: Sequence[str], output: T.StructField, compute: Compute) -> DataFrame:
    """Adds the column with `mapInArrow`, which sends every column through Python.

    A pandas UDF would not do: it turns int64 ids with a null into floats.
    """
    positions = [df.columns.index(name) for name in inputs]
    plain = numbered(df)
    schema = T.StructType([*plain.schema, T.StructField("added", output.dataType)])

    def append(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns, added in _computed((batch.columns for batch in batches), positions, compute):
            yield pa.record_batch([*columns, added], names=schema.names)

    return plain.mapInArrow(append, schema).toDF(*df.columns, output.name)


def _computed(
    batches: Iterable[Columns], positions: Sequence[int], compute: Compute
) -> Iterator[tuple[Columns, pa.Array]]:
    """Yields each batch with its result. Batches are computed in groups, so a value they share is looked up once."""
    batches = iter(batches)
    # This first guess makes the first batch a group by itself. Its result then gives the real figure.
    added_bytes_per_row = float(_GROUP_BYTES)
    while True:
        group = []
        group_bytes = 0.0
        for columns in batches:
            group.append(columns)
            group_bytes += sum(column.nbytes for column in columns) + len(columns[0]) * added_bytes_per_row
            if group_bytes >= _GROUP_BYTES:
                break
        if not group:
            return
        added = compute([_concatenate(group, position) for position in positions])
        if len(added):
            added_bytes_per_row = added.nbytes / len(added)
        for columns in group:
            rows = len(columns[0])
            yield columns, added[:rows]
            added = added[rows:]


def _concatenate(batches: Sequence[Columns], position: int) -> pa.Array:
    return pa.concat_arrays([columns[position] for columns in batches])
