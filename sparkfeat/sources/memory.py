"""The tables that a program holds: DataFrames, Arrow tables and dicts, and the queries of polars and pyarrow."""

import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import read_columns, readable_names, roots_of, schema_names, select_lazily
from sparkfeat.columns.keys import of_one_type
from sparkfeat.columns.marks import marked_in_table
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import require_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.sources.base import Batches, Copy, GroupedSource, Source, types_of
from sparkfeat.storage.strays import refuse_backups

_FEWEST_ROWS = 16_384  # In a part. Fewer are not worth a thread.


class MemorySource(Source):
    """Its columns become Arrow when they are first asked for. With `fitted`, they are read as `encode` reads them."""

    def __init__(self, data: Any, wanted: Iterable[str] = (), fitted: FittedFeatures | None = None) -> None:
        self.columns = readable_names(data, wanted)
        self._data = data
        self._read_table = fitted._read_table if fitted else read_columns
        self._reader = fitted._reader if fitted else None
        self._arrays: dict[str, pa.Array] = {}
        self.mixed: set[str] = set()  # The columns that were read and had Python values of several types.

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return {name: type_name(values.type) for name, values in self._read(columns).items()}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        return _sliced(pa.table(self._read(columns)), count)

    def outcomes(self) -> set[str]:
        return marked_in_table(self._data)

    def grouped(self, columns: Sequence[str]) -> GroupedSource:
        return Copy(pa.table({name: _own_copy(values) for name, values in self._read(columns).items()}))

    def _read(self, columns: Sequence[str]) -> dict[str, pa.Array]:
        if not self._arrays.keys() >= set(columns):
            arrays = self._read_table(self._data, columns)
            mixed = {name: values for name, values in arrays.items() if pa.types.is_union(values.type)}
            self.mixed.update(mixed)
            if self._reader:  # Once floats have become text, nothing could tell 1.234 from the German `1.234`.
                arrays |= self._reader.read(mixed)
            self._arrays = {name: of_one_type(values, name) for name, values in arrays.items()}
        return {name: self._arrays[name] for name in columns}


class ArrowSource(MemorySource):
    """A `pyarrow.Table` to fit on. Its chunks are never joined, which would copy it."""

    def __init__(self, table: pa.Table) -> None:
        super().__init__(table)
        self.columns = schema_names(table.schema)

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return types_of(self._data, columns)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        return _sliced(self._data.select(roots_of(columns, self._data.column_names)), count)


class _Query(Source):
    """A table that another library reads anew for each pass, with threads of its own."""

    has_ordered_parts = False

    @abstractmethod
    def _empty(self, columns: Sequence[str]) -> pa.Table: ...

    @abstractmethod
    def _stream(self, columns: Sequence[str]) -> Batches: ...

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        require_columns(columns, self.columns)
        return types_of(self._empty(columns), columns)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        """The parts take turns at its one stream."""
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


class DatasetSource(_Query):
    """A `pyarrow.dataset.Dataset`."""

    def __init__(self, dataset: Any) -> None:
        refuse_backups([Path(file) for file in getattr(dataset, "files", ())])
        self.columns = schema_names(dataset.schema)
        self._dataset = dataset

    def outcomes(self) -> set[str]:
        return marked_in_table(self._dataset)

    def _empty(self, columns: Sequence[str]) -> pa.Table:
        return self._dataset.schema.empty_table()

    def _stream(self, columns: Sequence[str]) -> Batches:
        from pyarrow.dataset import field

        fields = {name: field(name) for name in roots_of(columns, self._dataset.schema.names)}
        return iter(self._dataset.to_batches(columns=fields, batch_readahead=2, fragment_readahead=1))


class LazyFrameSource(_Query):
    """A polars query."""

    def __init__(self, frame: Any, wanted: Iterable[str] = ()) -> None:
        self.columns = readable_names(frame, wanted)
        self._frame = frame

    def outcomes(self) -> set[str]:
        return marked_in_table(self._frame)

    def _empty(self, columns: Sequence[str]) -> pa.Table:
        return select_lazily(self._frame, columns).clear().collect().to_arrow()

    def _stream(self, columns: Sequence[str]) -> Batches:
        query = select_lazily(self._frame, columns)
        frames = query.collect_batches() if hasattr(query, "collect_batches") else [query.collect()]  # From 1.34 on.
        for frame in frames:
            yield from frame.to_arrow().to_batches()

    def grouped(self, columns: Sequence[str]) -> GroupedSource:
        """polars cuts its stream differently each time. That would change `held_bytes`, on which ranks must agree."""
        return MemorySource(self._frame, columns).grouped(columns)


def _sliced(table: pa.Table, count: int) -> list[Batches]:
    rows = max(-(-table.num_rows // count), _FEWEST_ROWS)
    return [table.slice(start, rows).to_batches() for start in range(0, table.num_rows, rows)]


def _own_copy(values: pa.Array) -> pa.Array:
    """Arrow shares the memory of NumPy's numbers and of pandas' category codes, which their owner can edit in place."""
    if pa.types.is_dictionary(values.type):
        indices, dictionary = _own_copy(values.indices), _own_copy(values.dictionary)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=values.type.ordered, safe=False)
    return values if family(type_name(values.type)) == "text" else pa.concat_arrays([values])
