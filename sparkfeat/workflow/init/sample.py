"""Reads a few rows from all over a table."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.formats import find_format
from sparkfeat.io.paths import Location
from sparkfeat.workflow.init.csv_groups import csv_groups
from sparkfeat.workflow.init.groups import Group, parquet_groups, tfrecord_groups

_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_BYTES = 128 << 20
_MAX_GROUPS_READ = 100
_MAX_BYTES_READ = 2 << 30


class Table:
    """A table that `sparkfeat init` looks at. `columns` are the names for CSV that has no header."""

    def __init__(self, root: Location, label: str, columns: list[str] | None = None) -> None:
        self._groups = _find_groups(root, label, columns)
        self.rows = sum(group.rows for group in self._groups)
        if not self.rows:
            raise SparkfeatError(f"{root} has no rows. Check the path.")
        names = (name for group in self._groups for name in group.columns)
        self.columns = list(dict.fromkeys(names))
        self._sample_sizes = _plan_sample(self._groups)
        self.sampled_rows = sum(self._sample_sizes.values())

    def file_without(self, column: str) -> Location | None:
        """The first file that lacks the column, if any does."""
        for group in self._groups:
            if column not in group.columns:
                return group.path
        return None

    def sample(self) -> dict[str, list[pa.Array]]:
        """Random rows of evenly spaced groups. A column has parts from each group that holds it."""
        parts: dict[str, list[pa.Array]] = {name: [] for name in self.columns}
        random = np.random.RandomState(0)
        for group, count in self._sample_sizes.items():
            is_chosen = random.permutation(group.rows) < count
            for batch in group.read(group.columns):
                for name, values in batch.items():
                    parts[name].append(values.filter(pa.array(is_chosen[: len(values)])))
                is_chosen = is_chosen[len(values) :]  # What is left belongs to the group's later batches.
        return parts

    def scan(self, column: str) -> Iterator[pa.Array]:
        """Every value of one column."""
        for group in self._groups:
            for batch in group.read([column]):
                yield batch[column]


def _find_groups(root: Location, label: str, columns: list[str] | None) -> list[Group]:
    format_ = find_format(root)
    if format_ not in ("parquet", "delta", "tfrecord", "csv"):
        raise SparkfeatError(f"init reads Parquet, Delta, CSV and TFRecord, and {root} is {format_}. Write the YAML.")
    if format_ == "csv":
        return list(csv_groups(root, label, columns))
    if columns is not None:
        raise SparkfeatError(f"--columns is for CSV with no header, but {root} is {format_}. Leave it out.")
    return list(tfrecord_groups(root) if format_ == "tfrecord" else parquet_groups(root))


def _plan_sample(groups: list[Group]) -> dict[Group, int]:
    """Picks evenly spaced groups to read, and the number of rows to take from each."""
    table_bytes = 1 + sum(group.size for group in groups)  # The 1 keeps it above zero.
    stride = math.ceil(max(len(groups) / _MAX_GROUPS_READ, table_bytes / _MAX_BYTES_READ))
    groups_read = groups[::stride]

    rows_read = sum(group.rows for group in groups_read)
    bytes_read = 1 + sum(group.size for group in groups_read)
    share = min(1, _MAX_SAMPLE_ROWS / rows_read, _MAX_SAMPLE_BYTES / bytes_read)
    return {group: max(1, round(share * group.rows)) for group in groups_read}
