"""A table's rows in groups that can each be read alone, whatever their format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from sparkfeat.columns.arrays import as_array
from sparkfeat.io.delta.table import open_parquet_or_delta
from sparkfeat.io.partitions import are_plain_integers
from sparkfeat.io.paths import Location
from sparkfeat.local.tables import Table
from sparkfeat.tfrecord.catalog import Block, File
from sparkfeat.tfrecord.finding import open_catalog
from sparkfeat.tfrecord.reading import read_block

_BATCH_BYTES = 128 << 20

Batches = Iterator[dict[str, pa.Array]]


@dataclass(frozen=True, eq=False)
class Group:
    """Rows of one file, such as a Parquet row group."""

    where: str  # What to call it in a message.
    rows: int
    size: int  # In bytes.
    columns: list[str]
    read: Callable[[list[str]], Batches]  # Reads the columns that it is given.


def parquet_groups(root: Location) -> Iterator[Group]:
    table = open_parquet_or_delta(root, None)
    text_partitions = set()  # The partition columns that hold anything but integers.
    for file in table.files:
        text_partitions |= {name for name, value in file.partitions.items() if not are_plain_integers([value])}

    def read(number: int, columns: list[str]) -> Batches:
        types = {name: "string" if name in text_partitions else "int64" for name in columns}
        return map(_arrays, table.scan(number, types, _BATCH_BYTES))

    for number, group in enumerate(table.groups):
        size = sum(group.sizes.values())
        yield Group(str(group.file.path), group.rows, size, group.file.columns, partial(read, number))


def tfrecord_groups(root: Location) -> Iterator[Group]:
    catalog = open_catalog(root)
    schema = catalog.schema()

    def read(file: File, block: Block, columns: list[str]) -> Batches:
        # A feature's column can depend on the others in the schema, so all are read.
        return (_arrays(batch.select(columns)) for batch in read_block(file, block, schema))

    for file, block in catalog.blocks:
        yield Group(str(file.path), block.rows, block.size, schema.names, partial(read, file, block))


def table_group(table: Table, columns: list[str], where: str) -> Group:
    """A table that is read from its start, as one group. It is read once here, to count its rows."""

    def read(wanted: list[str]) -> Batches:
        for part in table.parts(wanted, 1):
            yield from map(_arrays, part)

    rows = size = 0
    for batch in read(columns):
        rows += len(batch[columns[0]])
        size += sum(values.nbytes for values in batch.values())
    return Group(where, rows, size, columns, read)


def _arrays(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return {name: as_array(values, name) for name, values in zip(batch.schema.names, batch.columns, strict=True)}
