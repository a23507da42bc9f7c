"""The encoded dataset: small Parquet parts, the fitted features, and a manifest that lists the parts."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.batch.layout import Layout, Matrix, Rows
from sparkfeat.batch.outputs import output_from_json, output_to_json
from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.digests import json_digest
from sparkfeat.io.documents import Format, damaged
from sparkfeat.io.files import read_whole, reason
from sparkfeat.io.paths import Location
from sparkfeat.loader import kept
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.source import Source

FORMAT = Format("sparkfeat.dataset", 2)
MANIFEST = "_manifest.json"


@dataclass(frozen=True)
class Part:
    """One file, which is one row group."""

    file: str
    rows: int
    size: int
    crc32: int
    loose_bytes: dict[str, int]  # In memory, for each column whose rows vary in size.


def stored_names(field: Matrix) -> list[str]:
    """A matrix is stored as plain columns, which Parquet decodes several times faster than lists."""
    return [f"{field.key}_{n}" for n in range(field.shape[0])] if field.shape else [field.key]


@dataclass(frozen=True)
class Encoding:
    """What a reader needs to know of the features. The manifest has it, so that opening loads no vocabulary."""

    fitted_fingerprint: str
    stored_fingerprint: str  # Without each label or weight that the table lacked.
    layout: Layout

    @classmethod
    def of(cls, fitted: FittedFeatures, stored: FittedFeatures) -> "Encoding":
        return cls(fitted.fingerprint, stored.fingerprint, stored.layout)

    def to_json(self) -> dict[str, Any]:
        outputs = list(map(output_to_json, self.layout.outputs))
        fingerprints = [self.fitted_fingerprint, self.stored_fingerprint]
        return {"fingerprints": fingerprints, "outputs": outputs, "names_labels": self.layout.names_labels}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Encoding":
        layout = Layout(list(map(output_from_json, stored["outputs"])), stored["names_labels"])
        fitted_fingerprint, stored_fingerprint = stored["fingerprints"]
        return cls(fitted_fingerprint, stored_fingerprint, layout)


class Dataset(Source):
    def __init__(self, root: Location, fitted: FittedFeatures | None, keep: Iterable[str]) -> None:
        self._root = root
        self._manifest = manifest = FORMAT.parse(read_whole(root / MANIFEST), root / MANIFEST)
        if "encoding" in manifest:
            self.encoding = Encoding.from_json(manifest["encoding"])
        else:
            self.encoding = Encoding.of(self.all_features, self.fitted)
        stored = self.encoding.layout
        if fitted is not None and fitted.fingerprint != self.encoding.fitted_fingerprint:
            self._choose(fitted)
        self.is_shuffled = manifest.get("shuffled", False)
        self.snapshot = Snapshot.of(manifest.get("snapshot"))
        self.origin: str | None = manifest["origin"]  # It identifies the raw table.
        self.kept = self.layout.kept_keys(keep)
        for column in self.kept.keys() - manifest["kept"]:
            raise SparkfeatError(
                f"Column {column!r} was not kept in {root}. {suggest(column, manifest['kept'])} "
                "To keep it, name it in write_dataset's keep."
            )
        self._parts = [Part(**part) for part in manifest["parts"]]
        self._sequences = {padder.key: stored.key_of(padder.steps) for padder in self.layout.sequences}
        self.extents = [Extent(part.rows, self._row_bytes(part)) for part in self._parts]
        self._names = _matrix_columns(self.layout, stored)

    @cached_property
    def all_features(self) -> FittedFeatures:  # type: ignore[override]
        return FittedFeatures.load(self._root / self._manifest["features"])

    @cached_property
    def fitted(self) -> FittedFeatures:  # type: ignore[override]
        if "left_out" in self._manifest:
            return self.all_features.without(self._manifest["left_out"])
        return self.all_features if self._manifest["label"] else self.all_features.inputs  # Version 1.

    @cached_property
    def digest(self) -> str:
        """The manifest has a checksum of each part's content, which every read checks."""
        return json_digest([(part.rows, part.crc32) for part in self._parts])

    @property
    def layout(self) -> Layout:
        return self.encoding.layout

    @property
    def fingerprint(self) -> str:
        return self.encoding.stored_fingerprint

    @property
    def columns(self) -> list[str]:
        return list(self.kept)

    def content_marks(self) -> list[Any]:
        return [self.digest, self.fingerprint, [field.key for field in self.layout.fields], self.kept]

    def _choose(self, fitted: FittedFeatures) -> None:
        """Reads only some of the stored features."""
        _require_subset(fitted, self.all_features, self._root)
        absent = {feature.name for feature in fitted.features} - {feature.name for feature in self.fitted.features}
        if len(absent) == len(fitted.fits):
            raise SparkfeatError(f"{self._root} was written without {listed(sorted(absent))}. Write it again.")
        self.all_features, self.fitted = fitted, fitted.without(absent)
        self.encoding = Encoding.of(fitted, self.fitted)

    def file(self, group: int) -> Location:
        return self._root / self._parts[group].file

    def read(self, group: int, chunk_bytes: int) -> Iterator[pa.RecordBatch]:
        part = self._parts[group]
        try:
            content = read_whole(self.file(group))
        except OSError as error:
            raise damaged("The dataset", f"this part cannot be read ({reason(error)})") from None
        if len(content) != part.size:
            raise damaged("This part", f"it has {len(content):,} bytes, not {part.size:,}")
        if zlib.crc32(content) != part.crc32:
            raise damaged("This part", "its content does not match its checksum")
        matrix_columns = [name for names in self._names.values() for name in names]
        columns = [*matrix_columns, *self._sequences.values(), *self.kept.values()]
        reader = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
        yield from reader.read_row_group(0, columns, use_threads=False).to_batches()

    def encode(self, stored: pa.RecordBatch) -> Rows:
        rows: Rows = {}
        for key, names in self._names.items():
            rows[key] = [stored.column(name).to_numpy() for name in names]
        rows |= {key: stored.column(name) for key, name in self._sequences.items()}
        for column, key in self.kept.items():
            values = stored.column(key)
            rows[key] = kept.hold(values, column, kept.kept_type(column, [values.type]))
        return rows

    def _row_bytes(self, part: Part) -> int:
        variable_bytes = sum(part.loose_bytes[key] for key in [*self._sequences.values(), *self.kept.values()])
        return self.layout.row_bytes + 2 * (variable_bytes // part.rows + 8 * len(self.kept))


def _require_subset(fitted: FittedFeatures, own: FittedFeatures, root: Location) -> None:
    if not set(fitted.identities) <= set(own.identities):
        raise SparkfeatError(
            f"{root} was encoded with other fitted features (fingerprint {own.fingerprint[:12]}, "
            f"not {fitted.fingerprint[:12]}). Write the dataset again, or leave fitted out to use its own."
        )


def _matrix_columns(layout: Layout, stored: Layout) -> dict[str, list[str]]:
    """The stored columns of each matrix of `layout`, which has some or all of the outputs of `stored`."""
    stored_columns = {matrix.key: stored_names(matrix) for matrix in stored.matrices}
    stored_keys = {key: stored.label_keys[name] for name, key in layout.label_keys.items()}
    columns = {}
    for matrix in layout.matrices:
        columns[matrix.key] = stored_columns[stored_keys.get(matrix.key, matrix.key)]
        if matrix.key in layout.column_names:
            by_name = dict(zip(stored.column_names[matrix.key], columns[matrix.key], strict=True))
            columns[matrix.key] = [by_name[name] for name in layout.column_names[matrix.key]]
    return columns
