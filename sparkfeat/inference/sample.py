"""A few rows from all over a table."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_array, schema_fields, take_field
from sparkfeat.columns.parsing import Reading, TextOptions, present, readings
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns, suggest
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.memory import Table
from sparkfeat.sources.text.chunks import Evidence, LocalFetcher
from sparkfeat.sources.text.csv import CsvRows, Dialect, find_dialect, header_is_data
from sparkfeat.sources.text.values import refuse_unreadable
from sparkfeat.storage.listing import are_plain_integers, folders_between, match_files, partition_values
from sparkfeat.storage.paths import Location
from sparkfeat.tfrecord.catalog import Block, File, open_catalog
from sparkfeat.tfrecord.read import read_block

# A table's rows in groups that can each be read alone, whatever their format.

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
        columns[name] = joined(name, [take_field(columns[root], inside)])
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


# CSV files as groups of rows, with the types that their values suggest.

_NO_HEADER = "If it has no header, name its columns with --columns a,b,c, or in Python with columns=[...]."


def csv_groups(root: Location, label: str | None, options: TextOptions) -> list[Group]:
    """A file is one group. Rows of the wrong length are passed over here, and `fit` refuses them."""
    names = options.columns
    candidates: dict[str, list[Reading]] = {}  # For each column, the best first. Text has none.

    def typed(name: str, texts: pa.Array) -> pa.Array:
        if not candidates.get(name):
            return texts
        best_reading = candidates[name][0]
        return best_reading(present(texts))

    def narrow(name: str, texts: pa.Array) -> None:
        if candidates.get(name) == []:  # It is known to be text.
            return
        values = present(texts).drop_null()
        if len(values):
            candidates[name] = _narrowed(candidates.get(name), values, options)

    def read(path: Location, dialect: Dialect, columns: list[str]) -> Batches:
        for batch in _texts(root, path, dialect, options):
            yield {name: typed(name, batch[name]) for name in columns}

    if names is not None and ("" in names or len(set(names)) < len(names)):
        raise SparkfeatError(f"--columns must give each column a name of its own, but gives {listed(names)}.")
    groups = []
    for path in match_files(root):
        if dialect := find_dialect(path, [label] if label else [], options):
            _check_header(root, path, dialect, label)
            rows = size = 0
            for batch in _texts(root, path, dialect, options):
                rows += len(batch[dialect.names[0]])
                for name, texts in batch.items():
                    size += texts.nbytes
                    narrow(name, texts)
            if rows:
                groups.append(Group(str(path), rows, size, list(batch), partial(read, path, dialect)))
            elif not dialect.above:
                raise SparkfeatError(
                    f"No row of {path} has the {len(dialect.names)} values that --columns names. Name every column."
                )
    return groups


def _check_header(root: Location, path: Location, dialect: Dialect, label: str | None) -> None:
    if header_is_data(dialect, [label] if label else []):
        raise SparkfeatError(f"{path} starts with {listed(dialect.above[-1])}, which look like values. {_NO_HEADER}")
    names = [*dialect.names, *partition_values(folders_between(root, path))]
    if dialect.above and label and label not in names:
        raise SparkfeatError(f"Column {label!r} is not in {path}. {suggest(label, names)} {_NO_HEADER}")


def _texts(root: Location, path: Location, dialect: Dialect, options: TextOptions) -> Batches:
    """The columns of the file, and then those that its folders give."""
    evidence = Evidence(str(path))
    partitions = partition_values(folders_between(root, path))
    for batch in CsvRows(dialect, options).read(LocalFetcher([path], threads=1).piece(0), evidence):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, texts in columns.items() if options.null_values else ():
            columns[name] = pc.if_else(pc.is_in(texts, pa.array(options.null_values, texts.type)), None, texts)
        for name, text in partitions.items():
            columns.setdefault(name, pa.repeat(pa.scalar(text, pa.string()), batch.num_rows))
        yield columns
    refuse_unreadable(evidence, dialect.encoding)


def _narrowed(candidates: list[Reading] | None, values: pa.Array, options: TextOptions) -> list[Reading]:
    """The readings from the first that takes all these values. Codes such as `007` are text.

    If none does, earlier rows stand: a stray word does not make categories of numbers, and `fit` refuses it.
    """
    if pc.any(pc.match_substring_regex(values, r"^0\d+$|(?i)^(true|false)$")).as_py():
        return []
    tried = candidates or [_integers, *readings("number", options).values(), *readings("time", options).values()]
    return list(itertools.dropwhile(lambda read: read(values).null_count, tried)) or candidates or []


def _integers(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, r"^-?\d{1,18}$"), texts, None).cast(pa.int64())
