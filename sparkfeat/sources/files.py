"""Files as tables for the local engine. They are streamed, so they may be larger than memory."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import roots_of, schema_fields
from sparkfeat.columns.types import type_name
from sparkfeat.errors import require_columns
from sparkfeat.features.base import Feature
from sparkfeat.sources.memory import Batches, Table, thread_count
from sparkfeat.sources.needs import Features, open_text
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.sources.text.chunks import LocalFetcher
from sparkfeat.storage.listing import match_files
from sparkfeat.storage.paths import Location
from sparkfeat.tfrecord.catalog import open_catalog
from sparkfeat.tfrecord.read import among, read_block, select

_READ_BYTES = 96 << 20


class ParquetFiles(Table):
    """`text_partitions` are the partition columns to keep as text, whatever Spark would take them for."""

    def __init__(self, table: ParquetTable, text_partitions: Collection[str]) -> None:
        self.columns = table.columns
        self.snapshot = table.snapshot
        self._table = table
        self._text_partitions = text_partitions

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        self._table.require(columns)
        return self._table.spark_types(columns, self._text_partitions)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        types = self.column_types(columns)
        sizes = [group.rows for group in self._table.groups]
        return _in_parts(sizes, count, lambda group: self._table.scan(group, types, _READ_BYTES))


class RecordFiles(Table):
    def __init__(self, root: Location, features: Sequence[Feature], columns: Sequence[str] | None) -> None:
        self._root = root
        self._catalog = open_catalog(root, among(columns))
        self._schema = self._catalog.schema(features)
        self.columns = self._schema.names

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return {field.name: type_name(field.type) for field in select(self._schema, columns, self._root)}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        schema, blocks = select(self._schema, columns, self._root), self._catalog.blocks
        return _in_parts([block.size for _, block in blocks], count, lambda number: read_block(*blocks[number], schema))


class TextFiles(Table):
    """CSV or JSON. A file is read by one thread."""

    def __init__(
        self,
        root: Location,
        format_: str,
        features: Features,
        columns: Sequence[str] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._root = root
        self._files = match_files(root)
        self._fetcher = LocalFetcher(self._files, thread_count())
        table, self._reading = open_text(root, self._files, format_, features, options, self._fetcher, columns=columns)
        self._conversion = table.conversion
        schema = table.conversion.schema
        self._types = dict(zip(schema.names, schema.types, strict=True))
        self._types |= {name: type_ for name, (_, type_) in schema_fields(schema).items() if name in (columns or ())}
        self.columns = list(self._types)

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        require_columns(columns, self.columns, str(self._root))
        return {name: type_name(self._types[name]) for name in columns}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        roots = roots_of(columns, self._conversion.schema.names)

        def read(file: int) -> Iterator[pa.RecordBatch]:
            return (batch.select(roots) for batch in self._conversion.convert(self._fetcher.piece(file)))

        return _in_parts([1] * len(self._files), count, read)

    def reading(self) -> dict[str, Any]:
        return asdict(self._reading)


def _in_parts(sizes: Sequence[int], count: int, read: Callable[[int], Batches]) -> list[Batches]:
    """Cuts pieces of these sizes into at most `count` runs of about one size. `read` gives the piece with a number."""
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    part_of = middles * count // max(sum(sizes), 1)
    runs = [np.flatnonzero(part_of == part).tolist() for part in np.unique(part_of)]
    return [itertools.chain.from_iterable(map(read, run)) for run in runs]
