"""A few rows from all over a table."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.fields import schema_fields, take_field
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.inference.groups import Group

MAX_SAMPLE_ROWS = 100_000
MAX_SAMPLE_BYTES = 128 << 20

_MAX_GROUPS_READ = 100
_MAX_BYTES_READ = 2 << 30


@dataclass(frozen=True)
class Sample:
    where: str  # What to call the table in a message.
    rows: int  # Of the whole table.
    columns: dict[str, pa.Array]  # All of one length. A struct is there as its fields.
    left_out: dict[str, str]  # Why a column could not be sampled.
    scan: Callable[[str], Iterable[pa.Array]]  # Gives every distinct value of a column in the whole table.
    categories: frozenset[str] = frozenset()  # The columns that the table itself marks as categorical.


def sample_groups(groups: list[Group], where: str, label: str | None, left_out: dict[str, str]) -> Sample:
    """Takes random rows of evenly spaced groups. `left_out` has the columns that the groups could not include."""
    rows = sum(group.rows for group in groups)
    if not rows:
        raise SparkfeatError(f"Cannot infer features: {where} has no rows. Check its path and its filters.")
    left_out = dict(left_out)
    columns: dict[str, pa.Array] = {}
    for name, parts in _sampled_parts(groups).items():
        if lacking := next((group.where for group in groups if name not in group.columns), None):
            if name == label:
                raise SparkfeatError(
                    f"Label column {label!r} is not in {lacking}. Move that file away, or choose another."
                )
            left_out[name] = f"it is not in {lacking}"
            continue
        try:
            columns[name] = joined(name, parts)
        except pa.ArrowException:
            types = sorted({type_name(part.type) for part in parts})
            left_out[name] = f"it has the types {listed(types)} in different files"

    paths = schema_fields(pa.schema({name: values.type for name, values in columns.items()}))

    def scan(column: str) -> Iterator[pa.Array]:
        root, *inside = paths[column][0] if column in paths else [column]
        for group in groups:
            for batch in group.read([root]):
                yield take_field(batch[root], inside)

    for name, ((root, *inside), _) in paths.items():
        columns[name] = take_field(columns[root], inside)
    structs = {".".join(path[:-1]) for path, _ in paths.values()}
    if label is not None:
        require_columns([label], [*columns, *left_out], where)
    columns = {name: values for name, values in columns.items() if name not in structs or name == label}
    return Sample(where, rows, columns, left_out, scan)


def joined(name: str, parts: list[pa.Array]) -> pa.Array:
    """The parts of a column as one plain array, of a type that holds them all."""
    decoded = [part.dictionary_decode() if pa.types.is_dictionary(part.type) else part for part in parts]
    tables = [pa.table({name: part}) for part in decoded]
    return as_array(pa.concat_tables(tables, promote_options="permissive").column(0), name)


def _sampled_parts(groups: list[Group]) -> dict[str, list[pa.Array]]:
    """A column has parts from each group that holds it."""
    parts: dict[str, list[pa.Array]] = {name: [] for group in groups for name in group.columns}
    random = np.random.RandomState(0)
    for group, count in _plan_sample(groups).items():
        is_chosen = random.permutation(group.rows) < count
        for batch in group.read(group.columns):
            for name, values in batch.items():
                parts[name].append(values.filter(pa.array(is_chosen[: len(values)])))
            is_chosen = is_chosen[len(values) :]  # What is left belongs to the group's later batches.
    return parts


def _plan_sample(groups: list[Group]) -> dict[Group, int]:
    """Picks evenly spaced groups to read, and the number of rows to take from each."""
    table_bytes = 1 + sum(group.size for group in groups)  # The 1 keeps it above zero.
    stride = math.ceil(max(len(groups) / _MAX_GROUPS_READ, table_bytes / _MAX_BYTES_READ))
    groups_read = groups[::stride]

    rows_read = sum(group.rows for group in groups_read)
    bytes_read = 1 + sum(group.size for group in groups_read)
    share = min(1, MAX_SAMPLE_ROWS / rows_read, MAX_SAMPLE_BYTES / bytes_read)
    return {group: max(1, round(share * group.rows)) for group in groups_read}
