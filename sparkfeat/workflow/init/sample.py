"""Reads a few rows from all over a table."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.formats import find_format
from sparkfeat.io.paths import Location
from sparkfeat.workflow.init.csv_groups import csv_groups
from sparkfeat.workflow.init.groups import parquet_groups, tfrecord_groups

_ROWS = 100_000
_BYTES = 128 << 20
_GROUPS = 100
_BYTES_READ = 2 << 30


class Table:
    def __init__(self, root: Location, label: str, columns: list[str] | None = None) -> None:
        readers = {
            "parquet": parquet_groups,
            "tfrecord": tfrecord_groups,
            "csv": lambda path: csv_groups(path, label, columns),
        }
        if (name := find_format(root)) not in readers:
            raise SparkfeatError(f"init reads Parquet, CSV and TFRecord, and {root} is {name}. Write the YAML by hand.")
        if columns is not None and name != "csv":
            raise SparkfeatError(f"--columns is for CSV with no header, but {root} is {name}. Leave it out.")
        self._groups = list(readers[name](root))
        self.rows = sum(group.rows for group in self._groups)
        if not self.rows:
            raise SparkfeatError(f"{root} has no rows. Check the path.")
        self.columns = list(dict.fromkeys(name for group in self._groups for name in group.columns))

        size = 1 + sum(group.size for group in self._groups)
        groups_read = self._groups[:: max(-(-len(self._groups) // _GROUPS), -(-size // _BYTES_READ))]
        share = min(1, _ROWS / sum(g.rows for g in groups_read), _BYTES / (1 + sum(g.size for g in groups_read)))
        self._sampled = {group: max(1, round(share * group.rows)) for group in groups_read}
        self.sampled_rows = sum(self._sampled.values())

    def file_without(self, column: str) -> Location | None:
        return next((group.path for group in self._groups if column not in group.columns), None)

    def sample(self) -> dict[str, list[pa.Array]]:
        """Random rows of evenly spaced groups. A column has parts from each group that holds it."""
        parts: dict[str, list[pa.Array]] = {name: [] for name in self.columns}
        random = np.random.RandomState(0)
        for group, count in self._sampled.items():
            chosen = random.permutation(group.rows) < count
            for columns in group.read(group.columns):
                for name, values in columns.items():
                    parts[name].append(values.filter(pa.array(chosen[: len(values)])))
                chosen = chosen[len(values) :]
        return parts

    def scan(self, column: str) -> Iterator[pa.Array]:
        """Every value of one column."""
        for group in self._groups:
            yield from (columns[column] for columns in group.read([column]))
