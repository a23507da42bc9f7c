"""Parquet that Spark's reader would refuse or misread, as a DataFrame. The executors read it as `Loader` does."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparkfeat.columns.types import arrow_type, is_list, is_vector
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.io.listing import folders_between
from sparkfeat.io.parquet.merging import converted, merged_type, plain_type
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.spark.execution.tasks import numbered_tasks, numbers_in

_BATCH_BYTES = 32 << 20


def spark_reads_alike(table: ParquetTable, needed: Collection[str]) -> bool:
    """Whether Spark's own reader gives the table's names, types and partition values.

    `needed` are the columns that the features read.
    """
    folders = {folders_between(table.root, file.path) for file in table.files}
    texts = [text or "" for file in table.files for text in file.partitions.values()]
    has_plain_folders = any("=" not in name for names in folders for name in names)
    if (texts and has_plain_folders) or not all(map(str.isascii, texts)):
        return False
    leaves: dict[str, tuple[str, pa.DataType]] = {}
    for file in table.distinct_files:
        require_columns(file.schema.names, file.schema.names, str(file.path))
        if file.stored_names:
            return False
        for name in file.schema.names:
            for path, type_ in _leaves(name, file.type(name), name in file.int96):
                if _is_foreign(type_) or (pa.types.is_null(type_) and name in needed):
                    return False
                # Every file must agree with the first on the leaf's spelling and type.
                leaf = (path, plain_type(type_))
                if leaves.setdefault(path.lower(), leaf) != leaf:
                    return False
    return True


def read_on_executors(
    spark: SparkSession, table: ParquetTable, partition_types: Mapping[str, str], needed: Collection[str]
) -> DataFrame:
    """Reads the table with pyarrow, a row group at a time. A column that a file lacks is null in its rows."""
    names = sorted(table.columns, key=lambda name: name in partition_types)
    types = {name: _column_type(table, name, partition_types, needed) for name in names}
    numbered = [f"c{number}" for number in range(len(names))]  # Spark takes `a` and `A` for one name.

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in numbers_in(batches):
            file = table.groups[number].file
            file_types = {name: partition_types.get(name, "") for name in file.columns}
            for batch in table.scan(number, file_types, _BATCH_BYTES):
                columns = [_column(batch, name, type_, file.path) for name, type_ in types.items()]
                yield pa.record_batch(columns, names=numbered)

    spark_types = [_spark_type(type_) for type_ in types.values()]
    schema = T.StructType(list(map(T.StructField, numbered, spark_types)))
    size = sum(sum(group.sizes.values()) for group in table.groups)
    return numbered_tasks(spark, len(table.groups), size).mapInArrow(read, schema).toDF(*names)


def _column_type(
    table: ParquetTable, name: str, partition_types: Mapping[str, str], needed: Collection[str]
) -> pa.DataType:
    """The type to give Spark. A column that no feature needs becomes text if no other type holds its values."""
    if name in partition_types:
        return arrow_type(partition_types[name])
    stored = table.stored_types(name)
    try:
        type_ = merged_type(name, stored)
    except SparkfeatError:
        if name in needed or any(map(pa.types.is_nested, stored)):
            raise
        return pa.string()
    if pa.types.is_duration(type_):
        return pa.duration("us")
    return pa.string() if _is_foreign(type_) else type_


def _column(batch: pa.RecordBatch, name: str, type_: pa.DataType, file: object) -> pa.Array:
    if name not in batch.schema.names:
        return pa.nulls(batch.num_rows, type_)
    try:
        return converted(batch.column(name), type_)
    except pa.ArrowException as error:
        raise SparkfeatError(
            f"{file}: column {name!r} cannot become {type_}, which the other files need ({error}). Give it one type."
        ) from None


def _leaves(path: str, type_: pa.DataType, is_int96: bool) -> Iterator[tuple[str, pa.DataType]]:
    """Yields the path and type of a column and of everything nested in it, since Spark merges field by field."""
    if pa.types.is_struct(type_):
        yield path, pa.struct([])
        for field in type_:
            yield from _leaves(f"{path}.{field.name}", field.type, is_int96)
    elif is_list(type_) or pa.types.is_map(type_):
        yield path, pa.list_(pa.null())
        yield from _leaves(f"{path}[]", type_.field(0).type, is_int96)
    elif is_int96 and pa.types.is_timestamp(type_):
        yield path, pa.timestamp("us", "UTC")
    else:
        yield path, type_


def _is_foreign(type_: pa.DataType) -> bool:
    """Whether some Spark that we support cannot read the type from Parquet."""
    is_nanoseconds = pa.types.is_timestamp(type_) and type_.unit == "ns"
    is_too_long = pa.types.is_decimal(type_) and type_.precision > 38
    return is_nanoseconds or is_too_long or pa.types.is_time(type_) or pa.types.is_float16(type_)


def _spark_type(type_: pa.DataType) -> T.DataType:
    return VectorUDT() if is_vector(type_) else from_arrow_type(type_, prefer_timestamp_ntz=True)
