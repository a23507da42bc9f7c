"""What the local engine needs from a table, and the tables that a program holds."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import read_columns, readable_names, roots_of, schema_names, select_lazily
from sparkfeat.columns.keys import of_one_type
from sparkfeat.columns.types import type_name
from sparkfeat.errors import require_columns
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.strays import refuse_backups

Batches = Iterable[pa.RecordBatch]

_MOST_THREADS = 8  # Each holds about 100 MiB of rows.
_FEWEST_ROWS = 16_384  # In a part. Fewer are not worth a thread.


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


class Table(ABC):
    snapshot: Snapshot | None = None  # Its version, if it is in Delta.
    columns: list[str]

    @abstractmethod
    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        """The type name of each column. It refuses a column that the table lacks."""

    @abstractmethod
    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        """At most `count` streams that threads can read at the same time. Together they have each row once."""

    def reading(self) -> dict[str, Any]:
        """How the table was read, if it is text."""
        return {}


class MemoryTable(Table):
    """Anything that `encode` takes."""

    def __init__(self, data: Any, wanted: Iterable[str] = ()) -> None:
        self.columns = readable_names(data, wanted)
        self._data = data
        self._arrays: dict[str, pa.Array] = {}

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return {name: type_name(values.type) for name, values in self._read(columns).items()}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        batch = pa.RecordBatch.from_pydict(self._read(columns))
        rows = max(-(-batch.num_rows // count), _FEWEST_ROWS)
        return [[batch.slice(start, rows)] for start in range(0, batch.num_rows, rows)]

    def _read(self, columns: Sequence[str]) -> dict[str, pa.Array]:
        if not self._arrays.keys() >= set(columns):
            arrays = read_columns(self._data, columns)
            self._arrays = {name: of_one_type(values, name) for name, values in arrays.items()}
        return {name: self._arrays[name] for name in columns}


class _StreamedTable(Table):
    """A table that another library reads, with threads of its own. The parts take turns at its one stream."""

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        require_columns(columns, self.columns)
        return _types_of(self._empty(columns), columns)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        stream = iter(self._stream(columns))
        turn = threading.Lock()

        def part() -> Iterator[pa.RecordBatch]:
            while True:
                with turn:
                    batch = next(stream, None)
                if batch is None:
                    return
                yield batch

        return [part() for _ in range(count)]

    @abstractmethod
    def _empty(self, columns: Sequence[str]) -> pa.Table: ...

    @abstractmethod
    def _stream(self, columns: Sequence[str]) -> Batches: ...


class ArrowTable(Table):
    """A `pyarrow.Table`. Its chunks are never joined, which would copy it."""

    def __init__(self, table: pa.Table) -> None:
        self.columns = schema_names(table.schema)
        self._table = table

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return _types_of(self._table, columns)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        table = self._table.select(roots_of(columns, self._table.column_names))
        rows = max(-(-table.num_rows // count), _FEWEST_ROWS)
        return [table.slice(start, rows).to_batches() for start in range(0, table.num_rows, rows)]


class ArrowDataset(_StreamedTable):
    def __init__(self, dataset: Any) -> None:
        refuse_backups([Path(file) for file in getattr(dataset, "files", ())])
        self.columns = schema_names(dataset.schema)
        self._dataset = dataset

    def _empty(self, columns: Sequence[str]) -> pa.Table:
        return self._dataset.schema.empty_table()

    def _stream(self, columns: Sequence[str]) -> Batches:
        from pyarrow.dataset import field

        fields = {name: field(name) for name in roots_of(columns, self._dataset.schema.names)}
        return iter(self._dataset.to_batches(columns=fields, batch_readahead=2, fragment_readahead=1))


class LazyFrame(_StreamedTable):
    """A polars query. It runs once for each pass."""

    def __init__(self, frame: Any, wanted: Iterable[str] = ()) -> None:
        self.columns = readable_names(frame, wanted)
        self._frame = frame

    def _empty(self, columns: Sequence[str]) -> pa.Table:
        return select_lazily(self._frame, columns).clear().collect().to_arrow()

    def _stream(self, columns: Sequence[str]) -> Batches:
        query = select_lazily(self._frame, columns)
        frames = query.collect_batches() if hasattr(query, "collect_batches") else [query.collect()]  # From 1.34 on.
        for frame in frames:
            yield from frame.to_arrow().to_batches()


def _types_of(table: pa.Table, columns: Sequence[str]) -> dict[str, str]:
    empty = read_columns(table.slice(0, 0), columns)
    return {name: type_name(values.type) for name, values in empty.items()}
