"""What the loader needs from stored rows, whatever their format."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.types import family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import is_outside
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout, Rows
from sparkfeat.loader.plan import Extent
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.digests import file_mark
from sparkfeat.storage.files import naming, require_all_rows
from sparkfeat.storage.paths import Location

# Columns that pass through to the batch as they are. They stay in Arrow until a batch is cut.


def require_keepable(column: str, name: str) -> None:
    if family(name) is None:
        raise SparkfeatError(
            f"Column {column!r} holds {name}, but a kept column must hold one value a row (text, a number, a "
            "boolean or a date). Declare it as a feature, or select one value from it."
        )


def kept_type(column: str, types: list[pa.DataType]) -> pa.DataType:
    """One type for a column that may have several across files."""
    plain = {type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in types}
    names = {type_name(type_) for type_ in plain} - {"null"}
    for name in names:
        require_keepable(column, name)
    if names in ({"string"}, {"binary"}):
        return pa.type_for_alias(f"large_{names.pop()}")
    if len(set(map(stem, names))) <= 1:
        try:
            schemas = [pa.schema({"kept": type_}) for type_ in plain]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            pass
    raise SparkfeatError(f"Kept column {column!r} has the types {sorted(names)} in different files. Give it one.")


def hold(values: pa.Array, column: str, type_: pa.DataType) -> pa.Array:
    """Text stays in a dictionary, so that it takes about the room that it has in the file."""
    if values.null_count and (pa.types.is_integer(type_) or pa.types.is_boolean(type_)):
        raise SparkfeatError(
            f"Kept column {column!r} has nulls, which a tensor of {type_} cannot hold. "
            "Fill them, or store the column as text."
        )
    if pa.types.is_dictionary(values.type) and values.null_count < len(values):
        if family(type_name(type_)) == "text":
            return values.cast(pa.dictionary(pa.int32(), type_))
        values = values.dictionary_decode()
    values = pa.nulls(len(values), type_) if values.null_count == len(values) else values.cast(type_)
    return values.dictionary_encode() if family(type_name(type_)) == "text" else values


def to_numpy(values: pa.Array) -> np.ndarray:
    """Rows with the same text share one object."""
    if pa.types.is_dictionary(values.type):
        used = pc.dictionary_encode(values.indices, null_encoding="encode")
        return to_numpy(values.dictionary.take(used.dictionary))[used.indices.to_numpy()]
    return values.to_numpy(zero_copy_only=False, writable=True)


_ENCODING_VERSION = 1  # Raise it when an encoding is corrected, so that no cache gives the rows of before.


class Source(ABC):
    all_features: FittedFeatures
    fitted: FittedFeatures  # Without each label or weight that the rows lack.
    kept: dict[str, str]  # The batch key of each kept column.
    extents: list[Extent]  # One for each row group.
    is_shuffled = False  # Whether the rows are stored in a random order.
    snapshot: Snapshot | None = None  # The version of a Delta table that the rows are from.

    @property
    @abstractmethod
    def digest(self) -> str:
        """It changes with any value in the rows, but not when their folder moves. The first call may read them all."""

    @property
    def earlier_digest(self) -> str:
        """What loader states before version 3 hold in place of `digest`, as do checkpoints and datasets of their time.

        It can miss a change: under the same footers, or in a dictionary. So it serves only to recognise those.
        """
        return self.digest

    @property
    def address(self) -> list[Any]:
        """JSON values that tell this source from others, even from a copy of its files. It reads no file."""
        return [str(self.file(group)) for group in range(len(self.extents))]

    @property
    def layout(self) -> Layout:
        return self.fitted.layout

    @property
    def fingerprint(self) -> str:
        """That of `fitted`."""
        return self.fitted.fingerprint

    @property
    def columns(self) -> list[str]:
        """The columns that an error in reading may name."""
        return [*self.fitted._input_columns, *self.kept]

    @property
    def follows_latest(self) -> bool:
        """Whether it reads a Delta table of which the caller chose no version."""
        return False

    def at_version(self, version: int) -> "Source":
        """For a source that `follows_latest`, another version of its table."""
        raise NotImplementedError

    @abstractmethod
    def content_marks(self) -> list[Any]:
        """JSON values that are the same only while the encoded rows are. A cache asks for them on every opening."""

    @abstractmethod
    def file(self, group: int) -> Location | str:
        """What an error calls the place of a group."""

    @abstractmethod
    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        """The stored rows of one group, about `chunk_bytes` at a time."""

    @abstractmethod
    def encode(self, stored: pa.RecordBatch) -> Rows: ...

    def read_encoded(self, group: int, start: int, chunk_bytes: int) -> Generator[tuple[int, Rows], None, None]:
        """The group's rows from `start` on, each part with its length. Any error names the file."""
        passed = 0
        file, columns = self.file(group), self.columns
        with naming(file, columns):
            for stored in self.read(group, chunk_bytes):
                skipped = max(0, start - passed)
                passed += stored.num_rows
                if skipped < stored.num_rows:
                    encoded = stored.num_rows - skipped, self.encode(stored.slice(skipped))
                    del stored  # The caller may not come back for a whole window.
                    yield encoded
        require_all_rows(file, columns, passed, self.extents[group].rows)

    def read_groups(self, groups: Iterable[int], chunk_bytes: int) -> Iterator[Rows]:
        """The rows of several groups, in order. A part may span groups."""
        for group in groups:
            yield from (rows for _, rows in self.read_encoded(group, 0, chunk_bytes))


class RawSource(Source):
    """Rows that are encoded as they are read."""

    kept_types: dict[str, pa.DataType]

    def content_marks(self) -> list[Any]:
        return [self._row_marks(), encoder_marks(self.fitted), self.kept]

    def _row_marks(self) -> list[Any]:
        """Unlike `digest`, these need no download where the files' times can tell of a change."""
        files = dict.fromkeys(map(self.file, range(len(self.extents))))
        mark = str if self.snapshot else file_mark  # A Delta table never writes to a file twice.
        return [self.earlier_digest, [mark(file) for file in files if not isinstance(file, str)]]

    def encode(self, stored: pa.RecordBatch) -> Rows:
        rows = self.fitted._encode_rows(stored)
        for column, key in self.kept.items():
            rows[key] = hold(as_array(stored.column(column), column), column, self.kept_types[column])
        return rows


def encoder_marks(fitted: FittedFeatures) -> list[Any]:
    """JSON values that are the same only while a raw row is encoded the same way.

    A kind from outside sparkfeat may call any code, which may have changed since an earlier run. Nothing can tell, so
    with such a kind each call gives other marks.
    """
    # A fit's flags say by which format's rules it reads text. The fingerprint need not have them.
    flags = [[getattr(fit, field.name) for field in fields(fit) if field.type is bool] for fit in fitted.fits]
    keys = [field.key for field in fitted.layout.fields]
    marks = [_ENCODING_VERSION, fitted.fingerprint, fitted.reading, fitted._source_types, flags, keys]
    if any(map(is_outside, classes_of(fitted.features))):
        marks.append(uuid.uuid4().hex)
    return marks
