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
from sparkfeat.io.parquet.merging import respelled_names
from sparkfeat.io.partitions import NULL_PARTITION, are_plain_integers, partition_values
from sparkfeat.petastorm.files import table_files


@dataclass(frozen=True)
class Level:
    """One partition column."""

    name: str
    keys: list[str]
    dictionary: pa.Array


class Partitions(list[Level]):
    @property
    def partition_names(self) -> set[str]:
        return {level.name for level in self}


@dataclass(frozen=True)
class Piece:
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
    metadata = None  # Without a summary file, Petastorm reads each footer.

    def __init__(self, path_or_paths: str | list[str], filesystem: Any, filters: Any = None, **_: Any) -> None:
        if type(filesystem).__name__ == "LocalFileSystem":  # pyarrow 15 still has its former one, which cannot `find`.
            filesystem = LocalFileSystem()
        self.fs, self.paths = filesystem, path_or_paths
        roots = [path_or_paths] if isinstance(path_or_paths, str) else path_or_paths
        files = {path: _partition_keys(folders) for path, folders in table_files(path_or_paths, filesystem).items()}
        names = list(next(iter(files.values())))
        if odd := [path for path, values in files.items() if list(values) != names]:
            raise SparkfeatError(f"{odd[0]} is not partitioned by {names}, as the others are. Move it away.")
        self.partitions = Partitions(_level(name, {v[name] for v in files.values()}) for name in names)
        places = {level.name: {key: n for n, key in enumerate(level.keys)} for level in self.partitions}
        self.pieces = [
            Piece(path, self.fs.open, None, [(name, places[name][values[name]]) for name in names])
            for path, values in files.items()
        ]
        if filters:
            self.pieces = self._filtered(filters)
        self.common_metadata = self._petastorm_metadata(roots[0]) if len(roots) == 1 else None

    def _filtered(self, filters: Any) -> list[Piece]:
        columns = {
            level.name: level.dictionary.take([piece.partition_keys[n][1] for piece in self.pieces])
            for n, level in enumerate(self.partitions)
        }
        table = pa.table({**columns, "": np.arange(len(self.pieces))})
        try:
            kept = ds.dataset(table).to_table(filter=pq.filters_to_expression(filters))[""].to_pylist()
        except pa.ArrowException:
            types = {name: str(values.type) for name, values in columns.items()}
            raise SparkfeatError(
                f"filters can test only partition columns ({types}), with values of their types, but is "
                f"{filters!r}. Filter other columns in Spark, or with predicate=."
            ) from None
        if not kept:
            raise SparkfeatError(f"No partition of {self.paths} passes the filters {filters!r}. Loosen them.")
        return [self.pieces[index] for index in kept]

    def _petastorm_metadata(self, root: str) -> pq.FileMetaData | None:
        path = posixpath.join(root, "_common_metadata")
        if not self.fs.exists(path):
            return None
        with self.fs.open(path) as source:
            metadata = pq.read_metadata(source)
        return metadata if any(key.startswith(b"dataset-toolkit.") for key in metadata.metadata or ()) else None


def _partition_keys(folders: Iterable[str]) -> dict[str, str]:
    return {name: NULL_PARTITION if text is None else text for name, text in partition_values(folders).items()}


def _level(name: str, texts: set[str]) -> Level:
    keys = sorted(texts)
    dictionary = pa.array(keys, pa.string())
    return Level(name, keys, dictionary.cast(pa.int64()) if are_plain_integers(keys) else dictionary)


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field.with_type(_plain_type(field.type)) for field in schema])


def _plain_type(type_: pa.DataType) -> pa.DataType:
    """Petastorm drops columns of the types that came to Arrow after it."""
    if pa.types.is_dictionary(type_):
        return _plain_type(type_.value_type)
    if is_list(type_):
        return pa.list_(_plain_type(type_.value_type))
    plain = {"large_string": "string", "string_view": "string", "large_binary": "binary"}
    plain |= {"binary_view": "binary", "uint16": "int32", "uint32": "int64", "null": "float64"}
    return pa.type_for_alias(plain[str(type_)]) if str(type_) in plain else type_
