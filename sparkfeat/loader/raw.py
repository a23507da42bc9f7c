"""The rows of any `Source`, encoded as they are read. `open_rows` chooses between those and a dataset."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import as_array, rechunk
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import is_outside
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.layout import Rows
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.rows import EncodedRows, hold, kept_type
from sparkfeat.sources.base import Batches
from sparkfeat.sources.open import is_path, open_source, refuse_options
from sparkfeat.sources.parquet_footers import FEW_ROWS
from sparkfeat.storage.delta_versions import at_version
from sparkfeat.storage.paths import Location, locate

_ENCODING_VERSION = 2  # Raise it when an encoding is corrected, so that no cache gives the rows of before.
_JOINED_ROWS = 65_536  # At most. More would save no time, and take fresh memory.


def open_rows(data: Any, fitted: FittedFeatures | None, keep: Iterable[str] = (), **options: Any) -> EncodedRows:
    """`data` is the folder of a dataset, or anything that `open_source` takes."""
    if fitted is not None:
        require_fitted(fitted)
    if is_path(data) and (locate(data) / MANIFEST).is_file():
        given = {name: value for name, value in options.items() if value is not None}
        refuse_options(given, f"is for raw tables, but {data} is a dataset from write_dataset")
        return Dataset(locate(data), fitted, keep)
    if fitted is not None:
        return RawRows(data, fitted, keep, options)
    if is_path(data):
        raise SparkfeatError(
            f"{data} has no {MANIFEST}, so it is not a whole dataset from write_dataset. To read raw rows, pass fitted."
        )
    raise SparkfeatError("A table in memory holds raw rows, so the loader needs fitted features. Pass fitted.")


class RawRows(EncodedRows):
    """The rows of a table, which `fitted` encodes each time that they are read."""

    def __init__(self, data: Any, fitted: FittedFeatures, keep: Iterable[str], options: Mapping[str, Any]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        source = open_source(data, fitted, [*fitted._input_columns, *self.kept], options)
        self.fitted = fitted._for_columns(source.columns)
        self._columns = list(dict.fromkeys([*self.fitted._input_columns, *self.kept]))
        self.source = source.grouped(self._columns)
        source.require_encodable(self.fitted)
        self._options = options
        self.snapshot = source.snapshot
        self.follows_latest = source.follows_latest
        self._kept_types = {column: kept_type(column, self.source.stored_types(column)) for column in self.kept}
        self.extents = [Extent(group.rows, self._row_bytes(index)) for index, group in enumerate(self.source.groups)]

    @property
    def digest(self) -> str:
        return self.source.digest

    @property
    def earlier_digest(self) -> str:
        return self.source.earlier_digest

    @property
    def address(self) -> list[Any]:
        return self.source.address

    def content_marks(self) -> list[Any]:
        return [self.source.change_marks(), encoder_marks(self.fitted), self.kept]

    def at_version(self, version: int) -> "RawRows":
        assert self.source.root is not None
        other = RawRows(at_version(self.source.root, version), self.all_features, self.kept, self._options)
        other.follows_latest = True
        return other

    def file(self, group: int) -> Location | str:
        return self.source.groups[group].file

    def read(self, group: int, chunk_bytes: int) -> Batches:
        return self.source.read(group, self._columns, chunk_bytes, self.extents[group].row_bytes)

    def encode(self, stored: pa.RecordBatch) -> Rows:
        rows = self.fitted._encode_rows(stored)
        for column, key in self.kept.items():
            rows[key] = hold(as_array(stored.column(column), column), column, self._kept_types[column])
        return rows

    def read_groups(self, groups: Iterable[int], chunk_bytes: int) -> Iterator[Rows]:
        for are_small, run in itertools.groupby(groups, lambda group: self.extents[group].rows <= FEW_ROWS):
            read = self._read_joined if are_small else super().read_groups
            yield from read(list(run), chunk_bytes)

    def _read_joined(self, groups: list[int], chunk_bytes: int) -> Iterator[Rows]:
        """Encodes small groups together, because each call of the encoder has a cost for every column."""
        batches = (batch for group in groups for batch in self.source.scan(group, self._columns, chunk_bytes))
        row_bytes = max(self.layout.row_bytes, chunk_bytes // _JOINED_ROWS)
        try:
            yield from map(self.encode, rechunk(batches, chunk_bytes, row_bytes))
        except SparkfeatError:
            for _ in super().read_groups(groups, chunk_bytes):  # It meets the same error, and names its file.
                pass
            raise

    def _row_bytes(self, group: int) -> int:
        return self.layout.row_bytes + self.source.held_bytes(group, list(self.kept), self.fitted._sequence_columns)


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
