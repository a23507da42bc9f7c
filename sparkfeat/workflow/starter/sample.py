"""Reads a few rows from all over a Parquet table."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.columns import as_array
from sparkfeat.data.listing import list_files
from sparkfeat.data.partitions import are_plain_integers, partition_values
from sparkfeat.data.source import READ_ERRORS, unreadable
from sparkfeat.errors import SparkfeatError

_ROWS = 100_000
_BYTES = 128 << 20
_GROUPS = 100
_BYTES_READ = 2 << 30


@dataclass(frozen=True)
class _Group:
    path: Path
    index: int
    rows: int
    size: int


class Table:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._groups: list[_Group] = []
        self._columns: dict[Path, list[str]] = {}
        for path in list_files(root):
            with _opened(path) as file:
                groups = enumerate(map(file.metadata.row_group, range(file.num_row_groups)))
                self._groups += [_Group(path, n, g.num_rows, g.total_byte_size) for n, g in groups if g.num_rows]
                if file.metadata.num_rows:
                    self._columns[path] = [*file.schema_arrow.names, *self._partitions(path)]
        self.rows = sum(group.rows for group in self._groups)
        if not self.rows:
            raise SparkfeatError(f"{root} has no rows. Check the path.")
        self.columns = list(dict.fromkeys(name for names in self._columns.values() for name in names))
        partitions = (pair for path in self._columns for pair in self._partitions(path).items())
        self._text_partitions = {name for name, text in partitions if not are_plain_integers([text])}

        size = sum(group.size for group in self._groups)
        groups_read = self._groups[:: max(-(-len(self._groups) // _GROUPS), -(-size // _BYTES_READ))]
        share = min(1, _ROWS / sum(g.rows for g in groups_read), _BYTES / (1 + sum(g.size for g in groups_read)))
        self._sampled = {group: max(1, round(share * group.rows)) for group in groups_read}
        self.sampled_rows = sum(self._sampled.values())

    def file_without(self, column: str) -> Path | None:
        return next((path for path, names in self._columns.items() if column not in names), None)

    def sample(self) -> dict[str, list[pa.Array]]:
        """Random rows of evenly spaced row groups. A column has parts from each group that holds it."""
        parts: dict[str, list[pa.Array]] = {name: [] for name in self.columns}
        random = np.random.RandomState(0)
        for group, count in self._sampled.items():
            chosen = random.permutation(group.rows) < count
            for columns in self._read(group, self._columns[group.path]):
                for name, values in columns.items():
                    parts[name].append(values.filter(pa.array(chosen[: len(values)])))
                chosen = chosen[len(values) :]
        return parts

    def scan(self, column: str) -> Iterator[pa.Array]:
        """Every value of one column."""
        for group in self._groups:
            yield from (columns[column] for columns in self._read(group, [column]))

    def _read(self, group: _Group, columns: list[str]) -> Iterator[dict[str, pa.Array]]:
        partitions = {name: text for name, text in self._partitions(group.path).items() if name in columns}
        rows = max(1, min(_ROWS, group.rows * _BYTES // (1 + group.size)))
        with _opened(group.path) as file:
            for batch in file.iter_batches(rows, [group.index], [name for name in columns if name not in partitions]):
                found = {name: as_array(one, name) for name, one in zip(batch.schema.names, batch.columns, strict=True)}
                for name, text in partitions.items():
                    type_ = pa.string() if name in self._text_partitions else pa.int64()
                    found[name] = pa.repeat(pa.scalar(text, pa.string()).cast(type_), batch.num_rows)
                yield found

    def _partitions(self, path: Path) -> dict[str, str | None]:
        return partition_values(path.relative_to(self._root).parts[:-1])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us", buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except READ_ERRORS as error:
        raise unreadable(path, error) from None
