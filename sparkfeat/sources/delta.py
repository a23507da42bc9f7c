"""One version of a Delta table, behind the methods of a table of Parquet files.

The log says which files the version has, and `delta_log` reads it. The files are read here, with pyarrow. A file does
not hold its rows as the table has them: it lacks the partition columns and those that were added later, may have the
others under other names (column mapping), and keeps the rows that a deletion vector removes.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import Path, null_mask, take_field
from sparkfeat.columns.marks import marked_fields
from sparkfeat.columns.types import is_list, type_name
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.sources.delta_log import USE_SPARK, DataFile, read_contents, refuse_zoneless_partitions
from sparkfeat.sources.parquet import ParquetTable, inspect_all
from sparkfeat.sources.parquet_footers import File, Group, inspect_file, read_group, rebased, wanted_fields
from sparkfeat.storage.delta_versions import Choice, Snapshot, delta_choice
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.files import READ_ERRORS, naming, unreadable
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import retried

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_ID = b"delta.columnMapping.id"
_STORED_ID = b"PARQUET:field_id"
_VALUE_BYTES = 8  # Of a column that the file does not store.


@dataclass(frozen=True)
class _Group(Group):
    """A row group as the table has it. Its `file` has the table's schema, and its `rows` are not deleted."""

    stored: Group
    stored_names: Mapping[str, str]  # By the name in the log's schema.
    data: DataFile
    first_row: int  # Its position in the file, which a deletion vector counts from.


class DeltaTable(ParquetTable):
    """Every file seems to have all the table's columns in the table's types, the partition columns among them.

    The arguments after `choice` are those of `ParquetTable`. Once it is built, it needs neither the log nor deltalake.
    """

    snapshot: Snapshot

    def __init__(self, choice: Choice, columns: Collection[str] | None, names: Collection[str] = ()) -> None:
        contents = read_contents(choice)
        self.root = choice.folder
        self.snapshot = contents.snapshot
        self._mapping = contents.mapping
        self._fields = {field.name: field for field in contents.schema}
        self._paths, schema = _readable_columns(contents.schema, columns or names)
        self.columns = schema.names
        self._wanted = [name for name in self.columns if columns is None or name in columns]
        marked = marked_fields(contents.schema)
        outcomes = {name for name, (root, *_) in self._paths.items() if root in marked}
        self._template = File(self.root, (0, 0), 0, schema, outcomes=outcomes)
        by_file = [groups for groups in inspect_all(self.root, self._inspect, contents.files) if groups]
        self.groups = [group for groups in by_file for group in groups]
        self.files = [groups[0].file for groups in by_file] or [self._template]
        self.distinct_files = [self._template]
        self.files_without_rows = []
        if contents.files and (times := self._timestamp_partitions(contents.files[0], columns or names)):
            refuse_zoneless_partitions(self.root, contents, times)

    @property
    def digest(self) -> str:
        """A hash of the version and of the files' stamps."""
        return json_digest([asdict(self.snapshot), sorted(file.stamp for file in self.files)])

    def require(self, columns: Collection[str]) -> None:
        require_columns(columns, self.columns, f"version {self.snapshot.version} of {self.root}")

    def _timestamp_partitions(self, file: DataFile, asked: Collection[str]) -> dict[str, str]:
        """The names of those that are asked for, by their names in the log."""
        found = {}
        for name, (root, *_) in self._paths.items():
            field = self._fields[root]
            if name in asked and root in file.partitions and type_name(field.type) == "timestamp":
                found[_physical_name(field, self._mapping)] = name
        return found

    def _inspect(self, data: DataFile) -> list[_Group]:
        roots = [self._fields[self._paths[name][0]] for name in self._wanted]
        wanted = None if self._mapping == "id" else {_physical_name(root, self._mapping).lower() for root in roots}
        try:
            stored, stored_groups = retried(lambda: inspect_file(data.path, {}, wanted), data.path)
        except FileNotFoundError:
            raise self._vacuumed(data.path) from None
        except READ_ERRORS as error:
            raise unreadable(data.path, error) from None
        with naming(data.path, ()):
            names = _stored_names(stored.schema, roots, self._mapping)
        names = {root: stored_name for root, stored_name in names.items() if root not in data.partitions}
        sources = {name: names.get(self._paths[name][0]) for name in self._wanted}
        file = replace(
            self._template,
            path=data.path,
            stamp=stored.stamp,
            changed_at=stored.changed_at,
            varied={name for name, source in sources.items() if source in stored.varied},
            encrypted={name for name, source in sources.items() if source in stored.encrypted},
        )

        deleted = data.deleted(sum(group.rows for group in stored_groups)) if data.deletions else np.zeros(0, bool)
        groups = []
        first_row = 0
        for group in stored_groups:
            rows = group.rows - int(np.count_nonzero(deleted[first_row : first_row + group.rows]))
            sizes = {name: group.sizes.get(source or "", _VALUE_BYTES * group.rows) for name, source in sources.items()}
            sizes = {name: size * rows // group.rows for name, size in sizes.items()}
            if rows:
                groups.append(_Group(file, group.index, rows, sizes, group, names, data, first_row))
            first_row += group.rows
        return groups

    def _batches(self, group: Group, types: Mapping[str, str], rows: int, text: list[str]) -> Iterator[pa.RecordBatch]:
        assert isinstance(group, _Group)
        stored = group.stored
        roots = {self._paths[name][0] for name in types}
        names = {root: stored_name for root, stored_name in group.stored_names.items() if root in roots}
        text_roots = {self._paths[name] for name in text}
        dictionaries = []
        for root, name in names.items():
            if (root,) in text_roots or name in stored.file.repeated:
                dictionaries.append(stored.file.repeated.get(name, name))
        kept = None
        if group.rows < stored.rows:
            kept = ~group.data.deleted(group.first_row + stored.rows)[group.first_row :]
        start = 0
        try:
            for batch in read_group(stored, list(names.values()), dictionaries, rows):
                mask = None if kept is None else kept[start : start + batch.num_rows]
                start += batch.num_rows
                if mask is None or mask.any():
                    yield self._as_in_table(group, list(types), batch, mask)
        except FileNotFoundError:
            raise self._vacuumed(stored.file.path) from None

    def _as_in_table(
        self, group: _Group, names: list[str], batch: pa.RecordBatch, kept: np.ndarray | None
    ) -> pa.RecordBatch:
        rows = batch.num_rows if kept is None else int(np.count_nonzero(kept))
        file = group.stored.file

        @functools.cache
        def column(root: str) -> pa.Array:
            type_ = self._fields[root].type
            if root in group.data.partitions:
                return pa.repeat(group.data.partitions[root], rows)
            if root not in group.stored_names:
                return pa.nulls(rows, type_)
            values = batch.column(group.stored_names[root])
            return _conformed(values if kept is None else values.filter(pa.array(kept)), type_, self._mapping)

        columns = []
        for name in names:
            root, *inside = self._paths[name]
            values = take_field(column(root), inside)
            if file.legacy and root in group.stored_names:
                values = rebased(values, name, file.legacy, group.stored_names[root] in file.int96)
            columns.append(values)
        return pa.record_batch(columns, names=names)

    def _vacuumed(self, path: Location) -> SparkfeatError:
        return SparkfeatError(
            f"{path} is missing, though version {self.snapshot.version} of the Delta table has it, as happens after "
            f"VACUUM. Choose a later version, or keep old files for longer. If Spark finds the file: {USE_SPARK}"
        )


def open_parquet_or_delta(root: Location, columns: Collection[str] | None, names: Collection[str] = ()) -> ParquetTable:
    """The arguments are those of `ParquetTable`."""
    choice = delta_choice(root)
    return DeltaTable(choice, columns, names) if choice else ParquetTable(root, columns, names=names)


def _readable_columns(schema: pa.Schema, asked: Collection[str]) -> tuple[dict[str, Path], pa.Schema]:
    """The path and the type of each column and of each struct field that is asked for, spelled as they are asked."""
    spellings = {name.lower(): name for name in asked}
    found = {field.name: ((field.name,), field.type) for field in schema} | wanted_fields(schema, spellings)
    by_name = {spellings.get(name.lower(), name): place for name, place in found.items()}
    paths = {name: path for name, (path, _) in by_name.items()}
    return paths, pa.schema({name: type_ for name, (_, type_) in by_name.items()})


def _physical_name(field: pa.Field, mapping: str) -> str:
    return field.name if mapping == "none" else field.metadata[_PHYSICAL_NAME].decode()


def _stored_names(stored: Iterable[pa.Field], fields: Iterable[pa.Field], mapping: str) -> dict[str, str]:
    """The name that a file has for each of the table's fields. One that was added after it was written has none."""
    by_name = {field.name.lower(): field.name for field in stored}
    found = {field.name: by_name.get(_physical_name(field, mapping).lower()) for field in fields}
    if mapping == "id":
        ids = {field.name: (field.metadata or {}).get(_STORED_ID) for field in stored}
        # Beside the table's columns, a file may have some of the writer's own with no id, such as `_change_type`.
        for name, id_ in ids.items():
            if id_ is None and (name in found.values() or not any(ids.values())):
                raise SparkfeatError(f"The table finds its columns by id, but {name!r} has none. {USE_SPARK}")
        by_id = {id_: name for name, id_ in ids.items()}
        found = {field.name: by_id.get(field.metadata[_ID]) for field in fields}
    return {name: stored_name for name, stored_name in found.items() if stored_name is not None}


def _conformed(values: pa.Array, type_: pa.DataType, mapping: str) -> pa.Array:
    """Stored values in the table's type, and with its names for the fields of structs. Dictionaries stay."""
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), type_)
    if pa.types.is_struct(type_):
        return _conformed_structs(values, type_, mapping)
    if pa.types.is_map(type_):
        values = values.view(pa.list_(values.type.field(0)))  # Few of pyarrow's functions take a map.
        pairs = values.flatten()
        keys = _conformed(pairs.field(0), type_.key_type, mapping)
        return pa.MapArray.from_arrays(_offsets(values), keys, _conformed(pairs.field(1), type_.item_type, mapping))
    if is_list(type_):
        return pa.ListArray.from_arrays(_offsets(values), _conformed(values.flatten(), type_.value_type, mapping))
    if type_name(values.type) == type_name(type_):
        return values
    return values.cast(options=pc.CastOptions(type_, allow_time_truncate=True))


def _conformed_structs(values: pa.StructArray, type_: pa.StructType, mapping: str) -> pa.Array:
    names = _stored_names(values.type, type_, mapping)
    children = []
    for field in type_:
        stored = values.field(names[field.name]) if field.name in names else pa.nulls(len(values))
        children.append(_conformed(stored, field.type, mapping))
    return pa.StructArray.from_arrays(children, [field.name for field in type_], mask=values.is_null())


def _offsets(lists: pa.Array) -> pa.Array:
    """Into the flattened values, with a null for each null list."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.array(np.append(0, np.cumsum(lengths)), pa.int32(), mask=np.append(null_mask(lists), False))
