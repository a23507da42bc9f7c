"""What the loader needs from stored rows, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator

import pyarrow as pa

from sparkfeat.batch.layout import Rows
from sparkfeat.columns.arrays import as_array
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.failures import naming, require_all_rows
from sparkfeat.io.paths import Location
from sparkfeat.loader.kept import hold
from sparkfeat.loader.plan import Extent


class Source(ABC):
    all_features: FittedFeatures
    fitted: FittedFeatures  # Without each label or weight that the rows lack.
    kept: dict[str, str]  # The batch key of each kept column.
    extents: list[Extent]  # One for each row group.
    digest: str  # It changes when the files do, but not when their folder moves.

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
        file, columns = self.file(group), [*self.fitted.input_columns, *self.kept]
        with naming(file, columns):
            for stored in self.read(group, chunk_bytes):
                skipped = max(0, start - passed)
                passed += stored.num_rows
                if skipped < stored.num_rows:
                    encoded = stored.num_rows - skipped, self.encode(stored.slice(skipped))
                    del stored  # The caller may not come back for a whole window.
                    yield encoded
        require_all_rows(file, columns, passed, self.extents[group].rows)


class RawSource(Source):
    """Rows that are encoded as they are read."""

    kept_types: dict[str, pa.DataType]

    def encode(self, stored: pa.RecordBatch) -> Rows:
        rows = self.fitted.encode_rows(stored)
        for column, key in self.kept.items():
            rows[key] = hold(as_array(stored.column(column), column), column, self.kept_types[column])
        return rows
