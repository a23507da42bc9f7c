"""A table's rows in one schema that Spark can hold, however its files differ."""

from collections.abc import Collection, Iterator

import pyarrow as pa

from sparkfeat.columns.types import arrow_type
from sparkfeat.errors import SparkfeatError
from sparkfeat.io.parquet.merging import converted
from sparkfeat.io.parquet.table import ParquetTable
from sparkfeat.io.partitions import are_java_numbers, inferred_type

_BATCH_BYTES = 32 << 20


class UniformTable:
    """A column that a file lacks is null in its rows. The partition columns come last.

    Args:
        text_partitions: The partition columns to keep as text, whatever Spark would take them for.
        needed: The columns that features read. Any other becomes text if no other type holds its values.
        columns: The columns to read, or None for all.
    """

    def __init__(
        self,
        table: ParquetTable,
        text_partitions: Collection[str],
        needed: Collection[str],
        columns: Collection[str] | None = None,
    ) -> None:
        self.table = table
        self._partition_types = {
            name: "string" if name in text_partitions else _partition_type(table.partition_texts(name))
            for name in table.files[0].partitions
        }
        names = sorted(columns or table.columns, key=lambda name: name in self._partition_types)
        self.types = {name: self._column_type(name, name in needed) for name in names}

    def read(self, group: int) -> Iterator[pa.RecordBatch]:
        file = self.table.groups[group].file
        file_types = {name: self._partition_types.get(name, "") for name in file.columns if name in self.types}
        for batch in self.table.scan(group, file_types, _BATCH_BYTES):
            columns = [_column(batch, name, type_, file.path) for name, type_ in self.types.items()]
            yield pa.record_batch(columns, names=list(self.types))

    def _column_type(self, name: str, is_needed: bool) -> pa.DataType:
        if name in self._partition_types:
            return arrow_type(self._partition_types[name])
        try:
            type_ = self.table.merged_type(name)
        except SparkfeatError:
            if is_needed or any(map(pa.types.is_nested, self.table.stored_types(name))):
                raise
            return pa.string()
        if pa.types.is_duration(type_):
            return pa.duration("us")
        return pa.string() if is_foreign(type_) else type_


def is_foreign(type_: pa.DataType) -> bool:
    """Whether some Spark that we support cannot read the type from Parquet."""
    is_nanoseconds = pa.types.is_timestamp(type_) and type_.unit == "ns"
    is_too_long = pa.types.is_decimal(type_) and type_.precision > 38
    return is_nanoseconds or is_too_long or pa.types.is_time(type_) or pa.types.is_float16(type_)


def _partition_type(texts: Collection[str | None]) -> str:
    """The one that Spark's reader would give. A time stays text, since a folder's name gives no zone."""
    type_ = "float64" if are_java_numbers(texts) else inferred_type(texts)
    return "string" if type_ == "timestamp" else type_


def _column(batch: pa.RecordBatch, name: str, type_: pa.DataType, file: object) -> pa.Array:
    if name not in batch.schema.names:
        return pa.nulls(batch.num_rows, type_)
    try:
        return converted(batch.column(name), type_)
    except pa.ArrowException as error:
        raise SparkfeatError(
            f"{file}: column {name!r} cannot become {type_}, which the other files need ({error}). Give it one type."
        ) from None
