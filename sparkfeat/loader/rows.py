"""The encoded rows that a loader reads, one row group at a time, and the kept columns that pass through as they are."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout, Rows
from sparkfeat.loader.plan import Extent
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.files import naming, require_all_rows
from sparkfeat.storage.paths import Location


class EncodedRows(ABC):
    """`Dataset` has its rows stored in encoded form, and `RawRows` encodes those of a `Source` as they are read."""

    all_features: FittedFeatures
    fitted: FittedFeatures  # Without each label or weight that the rows lack.
    kept: dict[str, str]  # The batch key of each kept column.
    extents: list[Extent]  # One for each row group.
    is_shuffled = False  # Whether the rows are stored in a random order.
    snapshot: Snapshot | None = None  # The version of a Delta table that the rows are from.
    follows_latest = False  # Whether it reads a Delta table of which the caller chose no version.

    @property
    @abstractmethod
    def digest(self) -> str:
        """It, `earlier_digest` and `address` mean what they do for a `GroupedSource`."""

    @property
    def earlier_digest(self) -> str:
        return self.digest

    @property
    def address(self) -> list[Any]:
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

    def at_version(self, version: int) -> "EncodedRows":
        """Another version of the table, if `follows_latest`."""
        raise NotImplementedError

    @abstractmethod
    def content_marks(self) -> list[Any]:
        """JSON values that are the same only while the encoded rows are. A cache asks for them on every opening."""

    @abstractmethod
    def file(self, group: int) -> Location | str:
        """What an error calls the place of a group."""

    @abstractmethod
    def read(self, group: int, chunk_bytes: int) -> Iterable[pa.RecordBatch]:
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
