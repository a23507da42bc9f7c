"""TFRecord files, encoded as they are read."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import pyarrow as pa

from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.digests import file_digests, json_digest
from sparkfeat.io.paths import Location
from sparkfeat.loader import kept
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.source import RawSource
from sparkfeat.tfrecord.finding import open_catalog
from sparkfeat.tfrecord.reading import among, read_block, select


class RawRecords(RawSource):
    """The records must be counted first, so files with no saved schema are read once here."""

    def __init__(self, root: Location, fitted: FittedFeatures, keep: Iterable[str]) -> None:
        self.all_features = fitted
        self.kept = fitted.layout.kept_keys(keep)
        catalog = open_catalog(root, among([*fitted.input_columns, *self.kept]))
        self.fitted = fitted.for_columns(catalog.columns)
        self._schema = select(catalog.schema(fitted.features), [*self.fitted.input_columns, *self.kept], root)
        try:
            self.fitted.check({field.name: type_name(field.type) for field in self._schema})
        except SparkfeatError as error:
            raise SparkfeatError(f"{root}: {error}") from None
        self.kept_types = {name: kept.kept_type(name, [self._schema.field(name).type]) for name in self.kept}
        self._groups = catalog.blocks
        copies = 2 if self.kept or self.fitted.sequence_columns else 0  # A window holds these in Arrow, and joins them.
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
