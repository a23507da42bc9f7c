"""A table in memory, encoded as it is read. The loader has the rows that the table held when it was given."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkfeat.columns.mixed import of_one_type
from sparkfeat.columns.types import family, type_name
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.digests import table_digest
from sparkfeat.loader import kept
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.source import RawSource

_GROUP_ROWS = 32_768  # A shuffle draws whole groups from all over the table, so they are small.


class RawTable(RawSource):
    def __init__(self, data: Any, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.fitted = fitted.for_table(data)
        self.kept = fitted.layout.kept_keys(keep)
        arrays = self.fitted.read_table(data, list(dict.fromkeys([*self.fitted.input_columns, *self.kept])))
        columns = {name: _own_copy(of_one_type(values, name)) for name, values in arrays.items()}
        self.fitted.check({name: type_name(values.type) for name, values in columns.items()})
        self.kept_types = {name: kept.kept_type(name, [columns[name].type]) for name in self.kept}

        self._table = table = pa.RecordBatch.from_pydict(columns)
        self._groups = [table.slice(start, _GROUP_ROWS) for start in range(0, table.num_rows, _GROUP_ROWS)]
        self.extents = [Extent(group.num_rows, self._row_bytes(group)) for group in self._groups]

    @cached_property
    def digest(self) -> str:
        return table_digest(self._table)

    @cached_property
    def earlier_digest(self) -> str:
        digest = hashlib.sha256()
        for group in self._groups:
            digest.update(group.take(pa.array(range(group.num_rows))).serialize())  # A copy has no bytes of others.
        return digest.hexdigest()

    @property
    def address(self) -> list[Any]:
        return [self.digest]

    def _row_marks(self) -> list[Any]:
        return [self.digest]

    def file(self, group: int) -> str:
        return "The table"

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        rows = max(1, chunk_bytes // self.extents[group].row_bytes)
        batch = self._groups[group]
        return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))

    def _row_bytes(self, group: pa.RecordBatch) -> int:
        """A window holds kept columns and sequences in Arrow, and joins them, which makes a second copy."""
        variable_bytes = sum(group[name].nbytes for name in [*self.kept, *self.fitted.sequence_columns])
        return self.fitted.layout.row_bytes + 2 * variable_bytes // group.num_rows


def _own_copy(values: pa.Array) -> pa.Array:
    """Arrow shares the memory of NumPy's numbers and of pandas' category codes, which their owner can edit in place."""
    if pa.types.is_dictionary(values.type):
        indices, dictionary = _own_copy(values.indices), _own_copy(values.dictionary)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=values.type.ordered, safe=False)
    return values if family(type_name(values.type)) == "text" else pa.concat_arrays([values])
