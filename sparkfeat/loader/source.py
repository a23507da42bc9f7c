"""What the loader needs from stored rows, whatever their format."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from dataclasses import fields
from typing import Any

import pyarrow as pa

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.columns.arrays import as_array
from sparkfeat.features.registry import is_outside
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.digests import file_mark
from sparkfeat.io.failures import naming, require_all_rows
from sparkfeat.io.paths import Location
from sparkfeat.loader.kept import hold
from sparkfeat.loader.plan import Extent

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
        return [*self.fitted.input_columns, *self.kept]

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
        rows = self.fitted.encode_rows(stored)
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
    marks = [_ENCODING_VERSION, fitted.fingerprint, fitted.reading, fitted.source_types, flags, keys]
    if any(map(is_outside, classes_of(fitted.features))):
        marks.append(uuid.uuid4().hex)
    return marks
