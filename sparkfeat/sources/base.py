"""`Source`: a table that is open for reading, whatever holds it.

Every source has typed columns, and gives its rows as streams of Arrow batches. That is all that a fit, a prediction or
a sample needs. A loader must also jump to any row group, and know whether the rows are still the same. Parquet, Delta
and TFRecord are stored in such groups, and are a `GroupedSource`. Any other source becomes one by copying its rows.
"""

import hashlib
import itertools
import math
import mmap
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_array, read_columns
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.digests import file_mark, table_digest
from sparkfeat.storage.paths import Location

# A batch has each column that was asked for. For a field such as `user.age`, it may have the whole struct instead.
Batches = Iterable[pa.RecordBatch]

SCAN_BYTES = 96 << 20
_COPY_GROUP_ROWS = 32_768  # A shuffle draws whole groups from all over the table, so they are small.


class Source(ABC):
    """A table's typed columns and its rows. `open_source` makes one."""

    columns: list[str]
    root: Location | None = None  # None for a table that the program holds.
    snapshot: Snapshot | None = None  # The version, for a Delta table.
    follows_latest = False  # Whether it is a Delta table of which the caller chose no version.
    has_ordered_parts = True  # Whether its `parts`, one after another, have the rows in order. A single one always has.

    @property
    def name(self) -> str:
        """What a message calls it."""
        return "the data" if self.root is None else str(self.root)

    @abstractmethod
    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        """The type name of each column. It refuses a column that the table lacks."""

    @abstractmethod
    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        """At most `count` streams that threads can read at the same time. Together they have each row once."""

    def reading(self) -> dict[str, Any]:
        """How its text became numbers and times, for a fit to store."""
        return {}

    def outcomes(self) -> set[str]:
        """The columns that a join has marked as Outcomes."""
        return set()

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All the rows, in order."""
        return itertools.chain.from_iterable(self.parts(columns, 1))

    def require_encodable(self, fitted: FittedFeatures) -> None:
        """Refuses a table that lacks one of the features' columns, or has it in a type that they cannot read."""
        types = self.column_types(fitted._input_columns)
        try:
            fitted._check(types)
        except SparkfeatError as error:
            raise SparkfeatError(f"{self.root}: {error}" if self.root else str(error)) from None

    def grouped(self, columns: Sequence[str]) -> "GroupedSource":
        """The same rows in groups. A stream is read once, into a temporary file that is mapped into memory."""
        self.column_types(columns)
        batches = _mapped(pa.RecordBatch.from_pydict(read_columns(batch, columns)) for batch in self.batches(columns))
        copies = {}
        for name in columns:
            chunks = [batch[name] for batch in batches] or [pa.nulls(0)]
            has_one_type = len({chunk.type for chunk in chunks}) == 1  # Parquet files may differ.
            copies[name] = pa.chunked_array(chunks) if has_one_type else joined(name, chunks)
        return Copy(pa.table(copies), self.root)


class RowGroup(NamedTuple):
    """Rows that can be read without those before them."""

    file: Location | str  # For messages. It is text if the rows are not read from a file.
    rows: int
    size: int  # In bytes.


class GroupedSource(Source):
    """A source whose row groups can be read in any order.

    Stored loader states depend on the order of the groups, the digests and `held_bytes`, so those must not change.
    """

    groups: Sequence[RowGroup]

    @abstractmethod
    def read(self, group: int, columns: Sequence[str], chunk_bytes: int, row_bytes: int) -> Batches:
        """The rows of one group, about `chunk_bytes` at a time. A row counts as `row_bytes` at least."""

    @abstractmethod
    def stored_types(self, column: str) -> list[pa.DataType]:
        """The column's Arrow type, or several if its files differ."""

    @abstractmethod
    def held_bytes(self, group: int, kept: Sequence[str], sequences: Sequence[str]) -> int:
        """The memory that a shuffle window needs for these columns, for each row. It holds two copies of them."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """It changes with any value in the rows, but not when their folder moves. The first call may read them all."""

    @property
    @abstractmethod
    def earlier_digest(self) -> str:
        """What loader states before version 3 hold in place of `digest`, as do checkpoints and datasets of their time.

        It misses a change that leaves the Parquet footers or a dictionary's indices as they were. So nothing new is
        stored with it alone.
        """

    @property
    def address(self) -> list[Any]:
        """JSON values that tell this source from others, even from a copy of its files. It reads no file."""
        return [str(group.file) for group in self.groups]

    def change_marks(self) -> list[Any]:
        """JSON values that change with the rows. Unlike `digest`, they need no download if the files' times tell."""
        files = dict.fromkeys(group.file for group in self.groups)
        mark = str if self.snapshot else file_mark  # A Delta table never writes to a file twice.
        return [self.earlier_digest, [mark(file) for file in files if not isinstance(file, str)]]

    def scan(self, group: int, columns: Sequence[str], chunk_bytes: int = SCAN_BYTES) -> Batches:
        """Like `read`, for a caller that takes the whole group at once. Any error names the file."""
        return self.read(group, columns, chunk_bytes, row_bytes=1)

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        return in_parts([group.rows for group in self.groups], count, lambda group: self.scan(group, columns))

    def grouped(self, columns: Sequence[str]) -> "GroupedSource":
        return self


class Copy(GroupedSource):
    """Rows that nobody else can change, in memory or in a mapped file."""

    def __init__(self, table: pa.Table, root: Location | None = None) -> None:
        self.root = root
        self.columns = table.column_names
        self._table = table
        name = "The table" if root is None else str(root)
        slices = map(self._slice, range(math.ceil(table.num_rows / _COPY_GROUP_ROWS)))
        self.groups = [RowGroup(name, rows.num_rows, rows.nbytes) for rows in slices]

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return types_of(self._table, columns)

    def stored_types(self, column: str) -> list[pa.DataType]:
        return [self._table.schema.field(column).type]

    def read(self, group: int, columns: Sequence[str], chunk_bytes: int, row_bytes: int) -> Batches:
        return self._slice(group).to_batches(max_chunksize=max(1, chunk_bytes // row_bytes))

    def held_bytes(self, group: int, kept: Sequence[str], sequences: Sequence[str]) -> int:
        rows = self._slice(group)
        return 2 * sum(rows[name].nbytes for name in [*kept, *sequences]) // rows.num_rows

    @cached_property
    def digest(self) -> str:
        return table_digest(self._table)

    @cached_property
    def earlier_digest(self) -> str:
        digest = hashlib.sha256()
        for group in range(len(self.groups)):
            for batch in self._slice(group).to_batches():
                digest.update(batch.take(np.arange(batch.num_rows)).serialize())  # A copy has no bytes of other rows.
        return digest.hexdigest()

    @property
    def address(self) -> list[Any]:
        return [self.digest]

    def change_marks(self) -> list[Any]:
        return [self.digest]

    def _slice(self, group: int) -> pa.Table:
        """Slices are not kept, because each would bring the whole table into a pickle for a spawned worker."""
        return self._table.slice(group * _COPY_GROUP_ROWS, _COPY_GROUP_ROWS)


def _mapped(batches: Batches) -> list[pa.RecordBatch]:
    """The same batches, from a temporary file that has an Arrow stream for each run of batches with one schema."""
    with tempfile.TemporaryFile() as file:  # It has no name, so it goes with its mapping, even after a kill.
        for schema, run in itertools.groupby(batches, lambda batch: batch.schema):
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in run:
                    writer.write(batch)
        file.flush()
        if not file.tell():
            return []
        streams = pa.BufferReader(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    mapped = []
    while streams.tell() < streams.size():
        mapped += pa.ipc.open_stream(streams)
    return mapped


def types_of(table: pa.Table, columns: Sequence[str]) -> dict[str, str]:
    empty = read_columns(table.slice(0, 0), columns)
    return {name: type_name(values.type) for name, values in empty.items()}


def in_parts(sizes: Sequence[int], count: int, read: Callable[[int], Batches]) -> list[Batches]:
    """Cuts pieces of these sizes into at most `count` runs of about one size. `read` gives the piece with an index."""
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    part_of_piece = middles * count // max(sum(sizes), 1)
    runs = [np.flatnonzero(part_of_piece == part).tolist() for part in np.unique(part_of_piece)]
    return [itertools.chain.from_iterable(map(read, run)) for run in runs]


def joined(column: str, parts: Sequence[pa.Array]) -> pa.Array:
    """The parts of a column as one plain array, of a type that holds them all."""
    parts = [part.dictionary_decode() if pa.types.is_dictionary(part.type) else part for part in parts]
    if len({part.type for part in parts}) > 1:
        # pandas stores a column that has only nulls as doubles, even if it is text in other files.
        parts = [pa.nulls(len(part)) if part.null_count == len(part) else part for part in parts]
    try:
        table = pa.concat_tables([pa.table({column: part}) for part in parts], promote_options="permissive")
    except pa.ArrowException:
        types = sorted({type_name(part.type) for part in parts} - {"null"})
        raise SparkfeatError(
            f"Column {column!r} has the types {listed(types)} in different files. Give it one."
        ) from None
    return as_array(table.column(0), column)


def joined_columns(batches: Batches, columns: Sequence[str]) -> dict[str, pa.Array]:
    """Each column of all the batches as one array."""
    arrays = [read_columns(batch, columns) for batch in batches]
    return {name: joined(name, [part[name] for part in arrays] or [pa.nulls(0)]) for name in columns}


def random_rows(batches: Batches, most_rows: int, seed: int, most_bytes: int | None = None) -> list[pa.RecordBatch]:
    """A uniform sample, in the rows' own order. It takes one pass, and holds little more than twice the sample.

    Each row draws a random key, and the sample is the rows with the least keys. Whenever too many rows are held, the
    limit for a key falls.
    """
    random = np.random.RandomState(seed)
    held: list[tuple[np.ndarray, pa.RecordBatch]] = []
    limit = 1.0
    rows_seen = bytes_seen = rows_held = 0
    size = most_rows

    def below_limit(keys: np.ndarray, batch: pa.RecordBatch) -> tuple[np.ndarray, pa.RecordBatch]:
        is_kept = keys < limit
        return (keys, batch) if is_kept.all() else (keys[is_kept], batch.filter(pa.array(is_kept)))

    def first_key_left_out() -> float:
        return float(np.partition(np.concatenate([keys for keys, _ in held]), size)[size])

    for batch in batches:
        rows_seen += batch.num_rows
        bytes_seen += batch.nbytes
        if most_bytes and bytes_seen:
            size = max(1, min(most_rows, most_bytes * rows_seen // bytes_seen))
        held.append(below_limit(random.random_sample(batch.num_rows), batch))
        rows_held += held[-1][1].num_rows
        if rows_held > 2 * size:
            limit, rows_held = first_key_left_out(), size
            held = [below_limit(*part) for part in held if (part[0] < limit).any()]
    if rows_held > size:
        limit = first_key_left_out()
    return [batch for _, batch in itertools.starmap(below_limit, held) if batch.num_rows]
