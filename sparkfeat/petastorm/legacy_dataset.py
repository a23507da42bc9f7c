"""The part of pyarrow's former `ParquetDataset` interface that Petastorm calls, on today's `ParquetFile`."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from sparkfeat.columns.types import is_list
from sparkfeat.errors import SparkfeatError
from sparkfeat.petastorm.files import table_files
from sparkfeat.sources.parquet import respelled_names
from sparkfeat.storage.listing import NULL_PARTITION, are_plain_integers, partition_values

_PLAIN_TYPES = {
    "large_string": pa.string(),
    "string_view": pa.string(),
    "large_binary": pa.binary(),
    "binary_view": pa.binary(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "null": pa.float64(),
}


@dataclass(frozen=True)
class Level:
    """One partition column: its values as the folders' text (`keys`), and typed (`dictionary`)."""

    name: str
    keys: list[str]
    dictionary: pa.Array


class Partitions(list[Level]):
    @property
    def partition_names(self) -> set[str]:
        return {level.name for level in self}


@dataclass(frozen=True)
class Piece:
    """Stands in for `ParquetDatasetPiece`: a file, or one row group of it."""

    path: str
    open_file_func: Callable[[str], Any]
    row_group: int | None = None
    partition_keys: Sequence[tuple[str, int]] = ()

    def get_metadata(self) -> SimpleNamespace:
        with self.open_file_func(self.path) as source:
            file = self._open(source)
            schema = _plain_schema(file.schema_arrow)
            return SimpleNamespace(
                num_rows=file.metadata.num_rows,
                num_row_groups=file.metadata.num_row_groups,
                row_group=file.metadata.row_group,
                schema=SimpleNamespace(to_arrow_schema=lambda: schema),
            )

    def read(self, columns: Iterable[str], partitions: Partitions | None = None) -> pa.Table:
        """Reads some columns of the row group, and appends the partition columns."""
        wanted = set(columns)
        with self.open_file_func(self.path) as source:
            file = self._open(source)
            # Petastorm takes the names from the first file.
            respelled = respelled_names(file.schema_arrow.names, {name.lower(): name for name in wanted})
            names = [name for name in file.schema_arrow.names if respelled.get(name, name) in wanted]
            table = file.read_row_group(self.row_group, names, use_threads=False).select(names)
        table = table.rename_columns([respelled.get(name, name) for name in names])
        # pandas' own metadata would turn a stored index back into an index, out of the transform's sight.
        table = table.cast(_plain_schema(table.schema)).replace_schema_metadata()
        for level, (name, index) in zip(partitions or (), self.partition_keys, strict=True):
            indices = np.full(table.num_rows, index, np.int32)
            table = table.append_column(name, pa.DictionaryArray.from_arrays(indices, level.dictionary))
        return table

    def _open(self, source: Any) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
        except (pa.ArrowException, OSError) as error:
            raise SparkfeatError(f"Cannot read {self.path} as Parquet: {error} Restore or move it.") from None


class Dataset:
    """Stands in for the legacy `ParquetDataset`: a `Piece` for each file of a table."""

    metadata = None  # Without a summary file, Petastorm reads each footer.

    def __init__(self, path_or_paths: str | list[str], filesystem: Any, filters: Any = None, **_: Any) -> None:
        if type(filesystem).__name__ == "LocalFileSystem":  # pyarrow 15 still has its former one, which cannot `find`.
            filesystem = LocalFileSystem()
        self.fs = filesystem
        self.paths = path_or_paths
        roots = [path_or_paths] if isinstance(path_or_paths, str) else path_or_paths
        files = table_files(path_or_paths, filesystem)
        keys_by_file = {path: _partition_keys(folders) for path, folders in files.items()}
        names = list(next(iter(keys_by_file.values())))
        for path, keys in keys_by_file.items():
            if list(keys) != names:
                raise SparkfeatError(f"{path} is not partitioned by {names}, as the others are. Move it away.")

        self.partitions = Partitions()
        indices = {}  # By the column's name, and then by the folder's text.
        for name in names:
            level = _level(name, {keys[name] for keys in keys_by_file.values()})
            self.partitions.append(level)
            indices[name] = {key: index for index, key in enumerate(level.keys)}
        self.pieces = []
        for path, keys in keys_by_file.items():
            partition_keys = [(name, indices[name][keys[name]]) for name in names]
            self.pieces.append(Piece(path, self.fs.open, None, partition_keys))
        if filters:
            self.pieces = self._filtered(filters)
        self.common_metadata = self._petastorm_metadata(roots[0]) if len(roots) == 1 else None

    def _filtered(self, filters: Any) -> list[Piece]:
        """Returns the pieces whose partition values pass the filters."""
        columns = {}
        for depth, level in enumerate(self.partitions):
            indices = [piece.partition_keys[depth][1] for piece in self.pieces]
            columns[level.name] = level.dictionary.take(indices)
        # A row for each piece. Its number goes under the empty name, which no partition column has.
        table = pa.table({**columns, "": np.arange(len(self.pieces))})
        try:
            passing = ds.dataset(table).to_table(filter=pq.filters_to_expression(filters))
        except pa.ArrowException:
            types = {name: str(values.type) for name, values in columns.items()}
            raise SparkfeatError(
                f"filters can test only partition columns ({types}), with values of their types, but is "
                f"{filters!r}. Filter other columns in Spark, or with predicate=."
            ) from None
        if not len(passing):
            raise SparkfeatError(f"No partition of {self.paths} passes the filters {filters!r}. Loosen them.")
        return [self.pieces[index] for index in passing[""].to_pylist()]

    def _petastorm_metadata(self, root: str) -> pq.FileMetaData | None:
        """Returns the table's `_common_metadata`, if Petastorm wrote it."""
        path = posixpath.join(root, "_common_metadata")
        if not self.fs.exists(path):
            return None
        with self.fs.open(path) as source:
            metadata = pq.read_metadata(source)
        is_petastorms = any(key.startswith(b"dataset-toolkit.") for key in metadata.metadata or ())
        return metadata if is_petastorms else None


def _partition_keys(folders: Iterable[str]) -> dict[str, str]:
    return {name: NULL_PARTITION if text is None else text for name, text in partition_values(folders).items()}


def _level(name: str, texts: set[str]) -> Level:
    keys = sorted(texts)
    dictionary = pa.array(keys, pa.string())
    return Level(name, keys, dictionary.cast(pa.int64()) if are_plain_integers(keys) else dictionary)


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field.with_type(_plain_type(field.type)) for field in schema])


def _plain_type(type_: pa.DataType) -> pa.DataType:
    """Returns the nearest type that Petastorm knows. It drops columns of the types that came to Arrow after it."""
    if pa.types.is_dictionary(type_):
        return _plain_type(type_.value_type)
    if is_list(type_):
        return pa.list_(_plain_type(type_.value_type))
    return _PLAIN_TYPES.get(str(type_), type_)
