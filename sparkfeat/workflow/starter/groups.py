"""A table's rows in groups that can each be read alone, whatever their format."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.columns import as_array
from sparkfeat.data.partitions import are_plain_integers, partition_values
from sparkfeat.data.source import READ_ERRORS, unreadable
from sparkfeat.files import open_arrow
from sparkfeat.listing import folders_between, list_files
from sparkfeat.paths import Location
from sparkfeat.tfrecord.catalog import Block, File
from sparkfeat.tfrecord.finding import open_catalog
from sparkfeat.tfrecord.reading import read_block

_BATCH_ROWS = 100_000
_BATCH_BYTES = 128 << 20

Batches = Iterator[dict[str, pa.Array]]


@dataclass(frozen=True, eq=False)
class Group:
    path: Location
    rows: int
    size: int
    columns: list[str]
    read: Callable[[list[str]], Batches]


def parquet_groups(root: Location) -> Iterator[Group]:
    folders = {path: partition_values(folders_between(root, path)) for path in list_files(root)}
    texts = {name for values in folders.values() for name, text in values.items() if not are_plain_integers([text])}

    def read(path: Location, index: int, rows: int, columns: list[str]) -> Batches:
        partitions = {name: text for name, text in folders[path].items() if name in columns}
        with _opened(path) as file:
            for batch in file.iter_batches(rows, [index], [name for name in columns if name not in partitions]):
                found = _arrays(batch)
                for name, text in partitions.items():
                    type_ = pa.string() if name in texts else pa.int64()
                    found[name] = pa.repeat(pa.scalar(text, pa.string()).cast(type_), batch.num_rows)
                yield found

    for path, partitions in folders.items():
        with _opened(path) as file:
            columns = [*file.schema_arrow.names, *partitions]
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        for index, group in enumerate(groups):
            if group.num_rows:
                rows = max(1, min(_BATCH_ROWS, group.num_rows * _BATCH_BYTES // (1 + group.total_byte_size)))
                yield Group(path, group.num_rows, group.total_byte_size, columns, partial(read, path, index, rows))


def tfrecord_groups(root: Location) -> Iterator[Group]:
    catalog = open_catalog(root)
    schema = catalog.schema()

    def read(file: File, block: Block, columns: list[str]) -> Batches:
        # A feature's column can depend on the others in the schema, so all are read.
        return (_arrays(batch.select(columns)) for batch in read_block(file, block, schema))

    for file, block in catalog.blocks:
        yield Group(file.path, block.rows, block.size, schema.names, partial(read, file, block))


def _arrays(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return {name: as_array(one, name) for name, one in zip(batch.schema.names, batch.columns, strict=True)}


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[pq.ParquetFile]:
    try:
        with open_arrow(path) as source:
            yield pq.ParquetFile(source, coerce_int96_timestamp_unit="us", buffer_size=1 << 16, pre_buffer=False)
    except READ_ERRORS as error:
        raise unreadable(path, error) from None
