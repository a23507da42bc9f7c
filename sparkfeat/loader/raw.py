"""Parquet that anyone wrote, or a Delta table, encoded as it is read."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkfeat.batch.layout import Rows
from sparkfeat.columns.arrays import rechunk
from sparkfeat.columns.hashing import hash_one
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.needs import key_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.delta.table import open_parquet_or_delta
from sparkfeat.io.delta.versions import at_version
from sparkfeat.io.digests import file_digests, json_digest
from sparkfeat.io.parquet.footers import FEW_ROWS, File, Group
from sparkfeat.io.partitions import are_plain_integers, typed_partition
from sparkfeat.io.paths import Location
from sparkfeat.loader import kept
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.source import RawSource
from sparkfeat.vocabulary import ABSENT

_JOINED_ROWS = 65_536  # At most. More would save no time, and take fresh memory.


class RawParquet(RawSource):
    def __init__(self, root: Location, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        self._table = table = open_parquet_or_delta(root, [*fitted.input_columns, *self.kept])
        self.snapshot = table.snapshot
        self._follows_latest = table.snapshot is not None and table.root == root
        self.fitted = fitted.for_columns(table.columns)
        columns = list(dict.fromkeys([*self.fitted.input_columns, *self.kept]))
        table.require(columns)
        for file in table.distinct_files:
            self._check(file)
        for name in self.fitted.input_columns:
            check_partition(self.fitted, name, table.partition_texts(name))
        self.kept_types = {column: _kept_type(column, table.files, fitted.source_types) for column in self.kept}
        self._types = {name: self.fitted.source_types.get(name) or type_name(self.kept_types[name]) for name in columns}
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

    def at_version(self, version: int) -> "RawParquet":
        other = RawParquet(at_version(self._table.root, version), self.all_features, self.kept)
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
        types |= {name: self.fitted.source_types.get(name, "string") for name in file.partitions}
        try:
            self.fitted.check(types)
        except SparkfeatError as error:
            raise SparkfeatError(f"{file.path}: {error}") from None

    def _row_bytes(self, group: Group) -> int:
        kept_bytes = sum(group.sizes.get(column, 0) for column in self.kept) // group.rows
        # `sizes` counts eight bytes for each value of a list, which is four once it is encoded.
        steps = sum(group.sizes.get(column, 0) for column in self.fitted.sequence_columns) // group.rows
        return self.fitted.layout.row_bytes + 2 * (kept_bytes + 8 * len(self.kept)) + steps


def check_partition(fitted: FittedFeatures, column: str, texts: Collection[str | None]) -> None:
    """Refuses the folder names of a partition column, if they do not tell the values apart as the fit did."""
    type_ = fitted.source_types[column]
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
    return kept.kept_type(column, types)
