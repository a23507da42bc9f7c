"""Parquet that anyone wrote, or a Delta table, encoded as it is read."""

import hashlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import is_table, rechunk
from sparkfeat.columns.keys import hash_one, of_one_type
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.specs import key_columns
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.layout import Rows
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.source import RawSource, Source, kept_type
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.parquet_footers import FEW_ROWS, File, Group
from sparkfeat.storage.delta_versions import Time, as_of, at_version, delta_choice
from sparkfeat.storage.digests import file_digests, json_digest, table_digest
from sparkfeat.storage.listing import are_plain_integers, typed_partition
from sparkfeat.storage.paths import Location, locate
from sparkfeat.storage.remote import RemotePath
from sparkfeat.tfrecord.catalog import open_catalog
from sparkfeat.tfrecord.frames import is_tfrecord
from sparkfeat.tfrecord.read import among, read_block, select
from sparkfeat.vocabulary.memory import ABSENT

_JOINED_ROWS = 65_536  # At most. More would save no time, and take fresh memory.


class _RawParquet(RawSource):
    def __init__(self, root: Location, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        self._table = table = open_parquet_or_delta(root, [*fitted._input_columns, *self.kept])
        self.snapshot = table.snapshot
        self._follows_latest = table.snapshot is not None and table.root == root
        self.fitted = fitted._for_columns(table.columns)
        columns = list(dict.fromkeys([*self.fitted._input_columns, *self.kept]))
        table.require(columns)
        for file in table.distinct_files:
            self._check(file)
        for name in self.fitted._input_columns:
            check_partition(self.fitted, name, table.partition_texts(name))
        self.kept_types = {column: _kept_type(column, table.files, fitted._source_types) for column in self.kept}
        self._types = {name: fitted._source_types.get(name) or type_name(self.kept_types[name]) for name in columns}
        self.extents = [Extent(group.rows, self._row_bytes(group)) for group in table.groups]

    @cached_property
    def digest(self) -> str:
        if self.snapshot:  # A Delta table never writes to a file twice, so its version decides its rows.
            return self._table.digest
        files = self._table.files
        contents = file_digests([file.path for file in files])
        # The stamps are from the opening, so a file that was replaced since then does not pass for the one read.
        return json_digest([[file.partitions for file in files], [file.stamp for file in files], contents])

    @property
    def earlier_digest(self) -> str:
        return self._table.digest

    @property
    def follows_latest(self) -> bool:
        return self._follows_latest

    def at_version(self, version: int) -> "_RawParquet":
        other = _RawParquet(at_version(self._table.root, version), self.all_features, self.kept)
        other._follows_latest = True
        return other

    def file(self, group: int) -> Location:
        return self._table.groups[group].file.path

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        return self._table.read(group, self._types, chunk_bytes, self.extents[group].row_bytes)

    def read_groups(self, groups: Iterable[int], chunk_bytes: int) -> Iterator[Rows]:
        for are_small, run in itertools.groupby(groups, lambda group: self.extents[group].rows <= FEW_ROWS):
            read = self._read_joined if are_small else super().read_groups
            yield from read(list(run), chunk_bytes)

    def _read_joined(self, groups: list[int], chunk_bytes: int) -> Iterator[Rows]:
        """Encodes small groups together, because each call of the encoder has a cost for every column."""
        batches = (batch for group in groups for batch in self._table.scan(group, self._types, chunk_bytes))
        row_bytes = max(self.layout.row_bytes, chunk_bytes // _JOINED_ROWS)
        try:
            yield from map(self.encode, rechunk(batches, chunk_bytes, row_bytes))
        except SparkfeatError:
            for _ in super().read_groups(groups, chunk_bytes):  # It meets the same error, and names its file.
                pass
            raise

    def _check(self, file: File) -> None:
        types = {field.name: type_name(field.type) for field in file.schema}
        types |= {name: self.fitted._source_types.get(name, "string") for name in file.partitions}
        try:
            self.fitted._check(types)
        except SparkfeatError as error:
            raise SparkfeatError(f"{file.path}: {error}") from None

    def _row_bytes(self, group: Group) -> int:
        kept_bytes = sum(group.sizes.get(column, 0) for column in self.kept) // group.rows
        # `sizes` counts eight bytes for each value of a list, which is four once it is encoded.
        steps = sum(group.sizes.get(column, 0) for column in self.fitted._sequence_columns) // group.rows
        return self.fitted.layout.row_bytes + 2 * (kept_bytes + 8 * len(self.kept)) + steps


def check_partition(fitted: FittedFeatures, column: str, texts: Collection[str | None]) -> None:
    """Refuses the folder names of a partition column, if they do not tell the values apart as the fit did."""
    type_ = fitted._source_types[column]
    values = {text: typed_partition(column, text, type_) for text in sorted(filter(None, texts))}
    if column in key_columns(fitted.features):
        first_spellings: dict[Any, str] = {}
        for text, value in values.items():
            if (other := first_spellings.setdefault(value, text)) != text:
                raise SparkfeatError(
                    f"Partition column {column!r} has the folders {other!r} and {text!r}, which would get one id, "
                    f"because it was fitted as {type_}. Fit it as text, through read_input. "
                    "If they are one value, give them one spelling."
                )
    if None in texts and "" not in texts and _knows_empty_text(fitted, column):
        raise SparkfeatError(
            f"Partition column {column!r} was fitted with the empty string, which Spark stores as null, so those rows "
            "would get the id of null. Fit on the stored table, or partition by another column."
        )


def _knows_empty_text(fitted: FittedFeatures, column: str) -> bool:
    fits = [fit for fit in fitted.fits if column in fit.feature.columns and fit.statistics.vocabulary]
    return any(fit.vocabulary.find_one(b"", hash_one(b"")) != ABSENT for fit in fits)


def _kept_type(column: str, files: list[File], fitted_types: dict[str, str]) -> pa.DataType:
    texts = [file.partitions[column] for file in files if column in file.partitions]
    types = [file.type(column) for file in files if column not in file.partitions]
    if texts:
        type_ = fitted_types.get(column) or ("int64" if are_plain_integers(texts) else "string")
        types += [pa.scalar(typed_partition(column, text, type_)).type for text in set(texts)]
    return kept_type(column, types)


# A table in memory, encoded as it is read. The loader has the rows that the table held when it was given.

_GROUP_ROWS = 32_768  # A shuffle draws whole groups from all over the table, so they are small.


class _RawTable(RawSource):
    def __init__(self, data: Any, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.fitted = fitted._for_table(data)
        self.kept = fitted.layout.kept_keys(keep)
        arrays = self.fitted._read_table(data, list(dict.fromkeys([*self.fitted._input_columns, *self.kept])))
        columns = {name: _own_copy(of_one_type(values, name)) for name, values in arrays.items()}
        self.fitted._check({name: type_name(values.type) for name, values in columns.items()})
        self.kept_types = {name: kept_type(name, [columns[name].type]) for name in self.kept}

        self._table = table = pa.RecordBatch.from_pydict(columns)
        self._groups = [table.slice(start, _GROUP_ROWS) for start in range(0, table.num_rows, _GROUP_ROWS)]
        self.extents = [Extent(group.num_rows, self._row_bytes(group)) for group in self._groups]

    @cached_property
    def digest(self) -> str:
        return table_digest(self._table)

    @cached_property
    def earlier_digest(self) -> str:
        digest = hashlib.sha256()
        for group in self._groups:
            digest.update(group.take(pa.array(range(group.num_rows))).serialize())  # A copy has no bytes of others.
        return digest.hexdigest()

    @property
    def address(self) -> list[Any]:
        return [self.digest]

    def _row_marks(self) -> list[Any]:
        return [self.digest]

    def file(self, group: int) -> str:
        return "The table"

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        rows = max(1, chunk_bytes // self.extents[group].row_bytes)
        batch = self._groups[group]
        return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))

    def _row_bytes(self, group: pa.RecordBatch) -> int:
        """A window holds kept columns and sequences in Arrow, and joins them, which makes a second copy."""
        variable_bytes = sum(group[name].nbytes for name in [*self.kept, *self.fitted._sequence_columns])
        return self.fitted.layout.row_bytes + 2 * variable_bytes // group.num_rows


def _own_copy(values: pa.Array) -> pa.Array:
    """Arrow shares the memory of NumPy's numbers and of pandas' category codes, which their owner can edit in place."""
    if pa.types.is_dictionary(values.type):
        indices, dictionary = _own_copy(values.indices), _own_copy(values.dictionary)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=values.type.ordered, safe=False)
    return values if family(type_name(values.type)) == "text" else pa.concat_arrays([values])


# TFRecord files, encoded as they are read.


class _RawRecords(RawSource):
    """The records must be counted first, so files with no saved schema are read once here."""

    def __init__(self, root: Location, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        catalog = open_catalog(root, among([*fitted._input_columns, *self.kept]))
        self.fitted = fitted._for_columns(catalog.columns)
        self._schema = select(catalog.schema(fitted.features), [*self.fitted._input_columns, *self.kept], root)
        try:
            self.fitted._check({field.name: type_name(field.type) for field in self._schema})
        except SparkfeatError as error:
            raise SparkfeatError(f"{root}: {error}") from None
        self.kept_types = {name: kept_type(name, [self._schema.field(name).type]) for name in self.kept}
        self._groups = catalog.blocks
        copies = 2 if self.kept or self.fitted._sequence_columns else 0  # A window holds and joins these.
        row_bytes = self.fitted.layout.row_bytes
        self.extents = [Extent(block.rows, row_bytes + copies * block.size // block.rows) for _, block in self._groups]
        self._files = catalog.files

    @cached_property
    def digest(self) -> str:
        return json_digest([self.earlier_digest, file_digests([file.path for file in self._files])])

    @property
    def earlier_digest(self) -> str:
        return json_digest([(file.stamp, [block.rows for block in file.blocks]) for file in self._files])

    def file(self, group: int) -> Location:
        return self._groups[group][0].path

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        return read_block(*self._groups[group], self._schema, chunk_bytes)


# Tells what kind of data the loader was given.


def open_source(data: Any, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    if fitted is not None:
        require_fitted(fitted)
    if not is_table(data):
        return _open_files(locate(data), fitted, keep)
    if fitted is None:
        raise SparkfeatError("A table in memory holds raw rows, so the loader needs fitted features. Pass fitted.")
    return _RawTable(data, fitted, keep)


def data_as_of(data: Any, version: int | None, timestamp: Time | None) -> Any:
    """The data, or the path that names the chosen version of it."""
    if version is None and timestamp is None:
        return data
    if not isinstance(data, str | os.PathLike | RemotePath):
        raise SparkfeatError("version and timestamp are for the path of a Delta table, but the data is no path.")
    return as_of(locate(data), version, timestamp)


def _open_files(root: Location, fitted: FittedFeatures | None, keep: Iterable[str]) -> Source:
    if (root / MANIFEST).is_file():
        return Dataset(root, fitted, keep)
    is_records = not delta_choice(root) and is_tfrecord(root)
    if fitted is None:
        raise SparkfeatError(
            f"{root} has no {MANIFEST}, so it is not a whole dataset from write_dataset. "
            "To read raw Parquet, Delta or TFRecord, pass fitted."
        )
    return (_RawRecords if is_records else _RawParquet)(root, fitted, keep)
