"""A table of Parquet files that anyone wrote: its row groups, its types and its raw rows.

The files may disagree on a column's type, and on the case of its name. `ParquetTable` gives each column one name, and
reads rows in their file's types, which the encoder takes as they are. `UniformTable` also casts them to one schema, as
a DataFrame needs.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import Path, schema_fields, take_field
from sparkfeat.columns.marks import marked_fields
from sparkfeat.columns.types import arrow_type, element, family, is_list, stem, type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.sources.parquet_footers import (
    FEW_ROWS,
    File,
    Group,
    has_values,
    inspect_file,
    name_to_read,
    read_group,
    rebased,
    refuse_encrypted,
    renamed,
)
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.files import READ_ERRORS, naming, require_all_rows, unreadable
from sparkfeat.storage.listing import (
    are_java_numbers,
    folders_between,
    inferred_type,
    match_files,
    partition_values,
    typed_partition,
)
from sparkfeat.storage.paths import Location
from sparkfeat.storage.remote import RemotePath
from sparkfeat.storage.stores import resumed, retried

_REQUESTS = 16  # For footers in a store, at one time.
_UNIFORM_BATCH_BYTES = 32 << 20

_SPARK_TYPES = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20, 0),
    "float16": pa.float32(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
}


T = TypeVar("T")


class ParquetTable:
    """The files at `root` as one table, in which names that differ by case alone are one column.

    Args:
        root: A file, a folder or a glob pattern.
        columns: The columns that may be read, or None for all.
        paths: The files, if they are listed already.
        names: The spellings to give the columns, if `columns` is None.
    """

    snapshot: Snapshot | None = None  # Only a Delta table has versions.

    def __init__(
        self,
        root: Location,
        columns: Collection[str] | None,
        paths: Sequence[Location] = (),
        names: Collection[str] = (),
    ) -> None:
        wanted = None if columns is None else {name.lower() for name in columns}
        inspected = inspect_all(root, functools.partial(_inspect, root, wanted), paths or match_files(root))
        with_rows = [(file, groups) for file, groups in inspected if groups]
        self.files_without_rows = [file for file, groups in inspected if not groups]
        inspected = _with_table_names(with_rows or inspected[:1], columns or names)
        self.root = root
        self.files = [file for file, _ in inspected]
        self.groups = [group for _, groups in inspected for group in groups]
        # The first file with each layout of columns stands for the others.
        by_layout: dict[tuple[object, ...], File] = {}
        for file in self.files:
            special = map(frozenset, (file.int96, file.intervals, file.encrypted))
            layout = (id(file.schema), *special, tuple(file.partitions))
            by_layout.setdefault(layout, file)
        self.distinct_files = sorted(by_layout.values(), key=lambda file: file.path)
        self.columns = list(dict.fromkeys(name for file in self.distinct_files for name in file.columns))

    @property
    def digest(self) -> str:
        """A hash of the files' relative paths and stamps."""
        depth = len(self.root.parts)
        stamps = [("/".join(file.path.parts[depth:]) or ".", file.stamp) for file in self.files]
        return json_digest(stamps)

    def require(self, columns: Sequence[str]) -> None:
        """Refuses a column that any file lacks, or has encrypted."""
        # A field that is null throughout may be a misspelling: see `wanted_fields`.
        present = {name for file in self.distinct_files for name in file.columns if not _is_null_field(file, name)}
        for file in self.distinct_files:
            refuse_encrypted(file.path, file.encrypted, columns)
            missing = present.intersection(columns).difference(file.columns)
            if missing:
                name = min(missing)
                raise SparkfeatError(
                    f"Column {name!r} is not in {file.path}, but is in other files. To take it as null there, read "
                    "the table with read_input or Spark's mergeSchema, and give the DataFrame in place of the path."
                )
            require_columns(columns, [*file.columns, *schema_fields(file.schema)], str(file.path))

    def outcomes(self) -> set[str]:
        """The columns that any file marks as Outcomes."""
        in_schemas = marked_fields(field for file in self.distinct_files for field in file.schema)
        return in_schemas.union(*(file.outcomes for file in self.files))

    def stored_types(self, column: str) -> list[pa.DataType]:
        files = (file for file in self.distinct_files if column not in file.partitions)
        return [file.type(column) for file in files if column in file.schema.names]

    def merged_type(self, column: str) -> pa.DataType:
        try:
            return _merged_type(column, self.stored_types(column))
        except SparkfeatError:  # pandas stores a column of nothing but nulls as doubles, beside text in other files.
            files = [file for file in self.files if column in file.schema.names]
            with_values = [file for file in files if has_values(file, column)] or files[:1]
            return _merged_type(column, [file.type(column) for file in with_values])

    @property
    def partitioned_files(self) -> list[Location]:
        """The files whose folders' names hold values."""
        return [file.path for file in self.files if file.partitions]

    def partition_texts(self, column: str) -> set[str | None]:
        return {file.partitions[column] for file in self.files if column in file.partitions}

    def scan(self, number: int, types: Mapping[str, str], chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        """Like `read`, with errors that name the file. Small groups get no dictionaries, so they can be joined."""
        group = self.groups[number]
        dictionaries = group.rows > FEW_ROWS
        rows_read = 0
        with naming(group.file.path, types):
            for batch in self.read(number, types, chunk_bytes, row_bytes=1, dictionaries=dictionaries, readers=1):
                rows_read += batch.num_rows
                yield batch
        require_all_rows(group.file.path, types, rows_read, group.rows)

    def read(
        self,
        number: int,
        types: Mapping[str, str],
        chunk_bytes: int,
        row_bytes: int,
        dictionaries: bool = True,
        readers: int = 3,
    ) -> Iterator[pa.RecordBatch]:
        """Reads the columns that `types` names from row group `number`. The types matter only for partitions.

        A batch takes about `chunk_bytes`, counting a row as its stored size or `row_bytes`, whichever is more. If the
        group is larger than that, the room is shared among the `readers` that the caller keeps open.
        """
        group = self.groups[number]
        file = group.file
        refuse_encrypted(file.path, file.encrypted, types)
        stored_row_bytes = sum(group.sizes.values()) // group.rows
        rows = max(1, chunk_bytes // max(row_bytes, stored_row_bytes))
        text = []
        if dictionaries:
            text = [field.name for field in file.schema if family(type_name(field.type)) == "text"]
        if rows >= group.rows:  # Reading it all now frees the reader before the caller encodes.
            batches = retried(lambda: list(self._batches(group, types, rows, text)), file.path)
            return _emptying(batches)
        # A reader would index every dictionary, and put a copy of it into every batch, so only small ones are kept.
        small = [name for name in text if name not in file.varied]
        rows_per_reader = math.ceil(rows / readers)
        return resumed(lambda: self._batches(group, types, rows_per_reader, small), file.path)

    def _batches(self, group: Group, types: Mapping[str, str], rows: int, text: list[str]) -> Iterator[pa.RecordBatch]:
        """Reads a row group. The `text` columns stay dictionary-encoded, as do long texts that many rows share."""
        file = group.file
        stored = {file.stored_names.get(name, name): name for name in types if name not in file.partitions}
        dictionaries = []
        for stored_name, name in stored.items():
            if (name in text or name in file.repeated) and stored_name not in file.fields:
                dictionaries.append(file.repeated.get(name, stored_name))
        paths = {name: path for name, path in file.fields.items() if name in stored}
        asked = [name_to_read(file, paths[name]) if name in paths else name for name in stored]
        batches = read_group(group, list(dict.fromkeys(asked)), dictionaries, rows)
        if paths:
            batches = map(functools.partial(_with_fields, list(stored), paths), batches)
        yield from map(functools.partial(self._completed, file, stored, types), batches)

    def _completed(
        self, file: File, names: Mapping[str, str], types: Mapping[str, str], batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        """Gives a batch the table's names, the partition columns, and the values that Spark would read."""
        is_like_all = all(other.schema is file.schema for other in self.distinct_files)
        if is_like_all and not (file.stored_names or file.partitions or file.int96 or file.intervals or file.legacy):
            return batch
        table_names = [names.get(name, name) for name in batch.schema.names]
        columns = dict(zip(table_names, batch.columns, strict=True))
        for name, values in columns.items():
            if name in file.int96 or name in file.intervals:
                values = values.cast(file.type(name))
            if file.legacy:
                values = rebased(values, name, file.legacy, name in file.int96)
            if element(type_name(values.type)) == "float32" and self._has_doubles(name):
                values = _converted(values, self.merged_type(name))
            columns[name] = values
        for name, type_ in types.items():
            if name in file.partitions:
                value = typed_partition(name, file.partitions[name], type_)
                columns[name] = pa.array([value]).take(np.zeros(batch.num_rows, np.int32))
        return pa.record_batch(list(columns.values()), names=list(columns))

    def _has_doubles(self, column: str) -> bool:
        return any(element(type_name(type_)) == "float64" for type_ in self.stored_types(column))


def inspect_all(root: Location, inspect: Callable[[Any], T], files: Iterable[Any]) -> list[T]:
    """Reads the footers of a table's files. Those in a store are read several at a time. On a disk that is slower."""
    if not isinstance(root, RemotePath):
        return list(map(inspect, files))
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(inspect, files))


def _inspect(root: Location, wanted: set[str] | None, path: Location) -> tuple[File, list[Group]]:
    try:
        partitions = partition_values(folders_between(root, path))
        return retried(lambda: inspect_file(path, partitions, wanted), path)
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


def _with_table_names(files: list[tuple[File, list[Group]]], names: Collection[str]) -> list[tuple[File, list[Group]]]:
    """A column takes its spelling from `names`, or else from the first file that has it."""
    table_names = {name.lower(): name for name in names}
    respelled: dict[tuple[object, ...], dict[str, str]] = {}
    result = []
    for file, groups in files:
        layout = (id(file.schema), *file.partitions)
        if layout not in respelled:
            stored = respelled_names(file.schema.names, table_names) | respelled_names([*file.partitions], table_names)
            respelled[layout] = {old: new for old, new in stored.items() if old not in names}
        result.append(renamed(file, groups, respelled[layout]) if respelled[layout] else (file, groups))
    return result


def respelled_names(names: Sequence[str], table_names: dict[str, str]) -> dict[str, str]:
    """Maps each of a file's names to the table's spelling, where they differ in case. Spark matches them so.

    `table_names` maps lower case to the spellings seen so far, and gains the new ones. Names that differ only by case
    within one file stay as they are.
    """
    counts = Counter(name.lower() for name in names)
    respelled = {}
    for name in names:
        if counts[name.lower()] == 1:
            table_name = table_names.setdefault(name.lower(), name)
            if table_name != name:
                respelled[name] = table_name
    return respelled


def _is_null_field(file: File, name: str) -> bool:
    return file.stored_names.get(name, name) in file.fields and element(type_name(file.type(name))) == "null"


def _with_fields(names: list[str], paths: Mapping[str, Path], batch: pa.RecordBatch) -> pa.RecordBatch:
    """The named columns, of which those in `paths` come out of their structs."""
    columns = []
    for name in names:
        root, *inside = paths.get(name, (name,))
        columns.append(take_field(batch.column(root), inside))
    return pa.record_batch(columns, names=names)


def _emptying(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches and drops each from the list, so that it is freed once the caller is done with it."""
    while batches:
        yield batches.pop(0)


class UniformTable:
    """A table's rows in one schema that Spark can hold, however its files differ.

    A column that a file lacks is null in its rows. The partition columns come last.

    Args:
        text_partitions: The partition columns to keep as text, whatever Spark would take them for.
        needed: The columns that features read. Any other becomes text if no other type holds its values.
        columns: The columns to read, or None for all.
    """

    def __init__(
        self,
        table: ParquetTable,
        text_partitions: Collection[str],
        needed: Collection[str],
        columns: Collection[str] | None = None,
    ) -> None:
        self.table = table
        self._partition_types = {
            name: "string" if name in text_partitions else _partition_type(table.partition_texts(name))
            for name in table.files[0].partitions
        }
        names = sorted(columns or table.columns, key=lambda name: name in self._partition_types)
        self.types = {name: self._column_type(name, name in needed) for name in names}

    def read(self, group: int) -> Iterator[pa.RecordBatch]:
        file = self.table.groups[group].file
        file_types = {name: self._partition_types.get(name, "") for name in file.columns if name in self.types}
        for batch in self.table.scan(group, file_types, _UNIFORM_BATCH_BYTES):
            columns = [_column(batch, name, type_, file.path) for name, type_ in self.types.items()]
            yield pa.record_batch(columns, names=list(self.types))

    def _column_type(self, name: str, is_needed: bool) -> pa.DataType:
        if name in self._partition_types:
            return arrow_type(self._partition_types[name])
        try:
            type_ = self.table.merged_type(name)
        except SparkfeatError:
            if is_needed or any(map(pa.types.is_nested, self.table.stored_types(name))):
                raise
            return pa.string()
        if pa.types.is_duration(type_):
            return pa.duration("us")
        return pa.string() if is_foreign(type_) else type_


def _partition_type(texts: Collection[str | None]) -> str:
    """The one that Spark's reader would give. A time stays text, since a folder's name gives no zone."""
    type_ = "float64" if are_java_numbers(texts) else inferred_type(texts)
    return "string" if type_ == "timestamp" else type_


def _column(batch: pa.RecordBatch, name: str, type_: pa.DataType, file: object) -> pa.Array:
    if name not in batch.schema.names:
        return pa.nulls(batch.num_rows, type_)
    try:
        return _converted(batch.column(name), type_)
    except pa.ArrowException as error:
        raise SparkfeatError(
            f"{file}: column {name!r} cannot become {type_}, which the other files need ({error}). Give it one type."
        ) from None


def _merged_type(column: str, types: Iterable[pa.DataType]) -> pa.DataType:
    """The type that can hold the values of all of `types`, with no dictionaries and times in microseconds."""
    distinct = list(dict.fromkeys(map(spark_type, types)))
    if len(distinct) == 1:
        return distinct[0]
    families = {family(element(type_name(type_))) for type_ in distinct} - {"null"}
    all_exact = all(pa.types.is_integer(type_) or pa.types.is_decimal(type_) for type_ in distinct)
    if all_exact and any(map(pa.types.is_decimal, distinct)):
        places = max(getattr(type_, "scale", 0) for type_ in distinct)
        return pa.decimal128(38, places)
    not_null = [type_ for type_ in distinct if element(type_name(type_)) != "null"]
    if families <= {"number"} or families == {None} or len(not_null) == 1:
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema({column: type_}) for type_ in distinct]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    names = sorted(set(map(type_name, distinct)) - {"null"})
    raise SparkfeatError(f"Column {column!r} has the types {listed(names)} in different files. Give it one.")


def spark_type(type_: pa.DataType) -> pa.DataType:
    """The type as Spark has it: signed integers, 32-bit offsets, no dictionaries and times in microseconds."""
    if pa.types.is_dictionary(type_):
        return spark_type(type_.value_type)
    if isinstance(type_, pa.BaseExtensionType):
        return spark_type(type_.storage_type)
    if is_list(type_):
        return pa.list_(spark_type(type_.value_type))
    if pa.types.is_map(type_):
        return pa.map_(spark_type(type_.key_type), spark_type(type_.item_type))
    if pa.types.is_struct(type_):
        return pa.struct(field.with_type(spark_type(field.type)).remove_metadata() for field in type_)
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz and "UTC")
    if pa.types.is_decimal(type_) and type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    return _SPARK_TYPES.get(type_name(type_), type_)


def is_foreign(type_: pa.DataType) -> bool:
    """Whether some Spark that we support cannot read the type from Parquet."""
    is_nanoseconds = pa.types.is_timestamp(type_) and type_.unit == "ns"
    is_too_long = pa.types.is_decimal(type_) and type_.precision > 38
    return is_nanoseconds or is_too_long or pa.types.is_time(type_) or pa.types.is_float16(type_)


def _converted(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """Casts, losing nothing but nanoseconds. A float32 0.7 becomes the double 0.7, which is what was meant."""
    if values.null_count == len(values):
        return pa.nulls(len(values), type_)
    found = element(type_name(values.type))
    if element(type_name(type_)) == "float64" and (found == "float32" or stem(found) == "decimal"):
        values = values.cast(_of_text(type_))
    if pa.types.is_float16(values.type):
        values = pa.array(values.to_numpy(zero_copy_only=False).astype("float32"), from_pandas=True)
    return values.cast(options=pc.CastOptions(type_, allow_time_truncate=True))


def _of_text(type_: pa.DataType) -> pa.DataType:
    return pa.list_(_of_text(type_.value_type)) if is_list(type_) else pa.string()
