"""Parquet that Spark's reader would refuse or misread, as a DataFrame. The executors read it as `Loader` does."""

from collections.abc import Collection, Iterable, Iterator

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparkfeat.columns.types import is_list, is_vector
from sparkfeat.errors import require_columns
from sparkfeat.io.listing import folders_between
from sparkfeat.io.parquet.merging import plain_type
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.io.parquet.uniform import UniformTable, is_foreign
from sparkfeat.spark.execution.tasks import numbered_tasks, numbers_in


def spark_reads_alike(table: ParquetTable, needed: Collection[str]) -> bool:
    """Whether Spark's own reader gives the table's names, types and partition values.

    `needed` are the columns that the features read.
    """
    folders = {folders_between(table.root, file.path) for file in table.files}
    texts = [text for file in table.files for text in file.partitions.values()]
    has_plain_folders = any("=" not in name for names in folders for name in names)
    if (texts and has_plain_folders) or "" in texts or not all(map(str.isascii, filter(None, texts))):
        return False
    leaves: dict[str, tuple[str, pa.DataType]] = {}
    for file in [*table.distinct_files, *table.files_without_rows]:
        require_columns(file.schema.names, file.schema.names, str(file.path))
        if file.stored_names:
            return False
        for name in file.schema.names:
            for path, type_ in _leaves(name, file.type(name), name in file.int96):
                if is_foreign(type_) or (pa.types.is_null(type_) and name in needed):
                    return False
                # Every file must agree with the first on the leaf's spelling and type.
                leaf = (path, plain_type(type_))
                if leaves.setdefault(path.lower(), leaf) != leaf:
                    return False
    return True


def read_on_executors(spark: SparkSession, uniform: UniformTable) -> DataFrame:
    """Reads the table with pyarrow, a row group at a time."""
    numbered = [f"c{number}" for number in range(len(uniform.types))]  # Spark takes `a` and `A` for one name.

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in numbers_in(batches):
            for batch in uniform.read(number):
                yield pa.record_batch(batch.columns, names=numbered)

    spark_types = map(_spark_type, uniform.types.values())
    schema = T.StructType(list(map(T.StructField, numbered, spark_types)))
    groups = uniform.table.groups
    size = sum(sum(group.sizes.values()) for group in groups)
    return numbered_tasks(spark, len(groups), size).mapInArrow(read, schema).toDF(*uniform.types)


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


def _spark_type(type_: pa.DataType) -> T.DataType:
    return VectorUDT() if is_vector(type_) else from_arrow_type(type_, prefer_timestamp_ntz=True)
