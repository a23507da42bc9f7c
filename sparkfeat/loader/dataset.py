"""The encoded dataset: small Parquet parts, the fitted features, and a manifest that lists the parts.

Tasks write parts into a pending folder with `write_parts`. `commit_dataset` then moves them in and writes the manifest.

To shuffle a whole dataset, each row gets a random key from its index in the table, and the rows are sorted by their
keys: `scatter_rows` sends them to buckets that each have a range of keys, and `gather_rows` sorts a bucket in memory.
So the order depends on that of the table alone, and neither on its partitions nor on a retried task.
"""

import itertools
import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkfeat.columns.arrays import rechunk
from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.features.outputs import output_from_json, output_to_json
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout, Matrix, Rows, compact_dtype
from sparkfeat.fitted.storage import files_within
from sparkfeat.loader.plan import Extent
from sparkfeat.loader.rows import EncodedRows, hold, kept_type
from sparkfeat.storage.commit import FolderWrite, new_part, open_folder
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.files import Format, as_stream, damaged, read_whole, reason, write_whole
from sparkfeat.storage.paths import Location

FORMAT = Format("sparkfeat.dataset", 2)
MANIFEST = "_manifest.json"

_PART_BYTES = 16 << 20  # As `rechunk` counts, at eight bytes a value. A shuffle window then mixes many parts.
_BUCKET_BYTES = 64 << 20
_KEY = "_shuffle_key"  # No batch key starts with an underscore.

_Packet = tuple[int, bytes]  # A bucket, and some of its rows.


@dataclass(frozen=True)
class Part:
    """One file, which is one row group."""

    file: str
    rows: int
    size: int
    crc32: int
    loose_bytes: dict[str, int]  # In memory, for each column whose rows vary in size.


def _stored_names(field: Matrix) -> list[str]:
    """A matrix is stored as plain columns, which Parquet decodes several times faster than lists."""
    return [f"{field.key}_{n}" for n in range(field.shape[0])] if field.shape else [field.key]


@dataclass(frozen=True)
class _Encoding:
    """What a reader needs to know of the features. The manifest has it, so that opening loads no vocabulary."""

    fitted_fingerprint: str
    stored_fingerprint: str  # Without each label or weight that the table lacked.
    layout: Layout

    @classmethod
    def of(cls, fitted: FittedFeatures, stored: FittedFeatures) -> "_Encoding":
        return cls(fitted.fingerprint, stored.fingerprint, stored.layout)

    def to_json(self) -> dict[str, Any]:
        outputs = list(map(output_to_json, self.layout.outputs))
        fingerprints = [self.fitted_fingerprint, self.stored_fingerprint]
        stored = {"fingerprints": fingerprints, "outputs": outputs, "names_labels": self.layout.names_labels}
        reused_ids = {name: mark for name, mark in self.layout.reused_ids.items() if mark}
        return stored | {"reused_ids": reused_ids} if reused_ids else stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "_Encoding":
        outputs = list(map(output_from_json, stored["outputs"]))
        reused_ids = {ids.name: "" for ids in Layout(outputs).embedded} | stored.get("reused_ids", {})
        layout = Layout(outputs, stored["names_labels"], reused_ids)
        fitted_fingerprint, stored_fingerprint = stored["fingerprints"]
        return cls(fitted_fingerprint, stored_fingerprint, layout)


class Dataset(EncodedRows):
    def __init__(self, root: Location, fitted: FittedFeatures | None, keep: Iterable[str]) -> None:
        self._root = root
        self._manifest = manifest = FORMAT.parse(read_whole(root / MANIFEST), root / MANIFEST)
        if "encoding" in manifest:
            self.encoding = _Encoding.from_json(manifest["encoding"])
        else:
            self.encoding = _Encoding.of(self.all_features, self.fitted)
        stored = self.encoding.layout
        if fitted is not None and fitted.fingerprint != self.encoding.fitted_fingerprint:
            self._choose(fitted)
        if fitted is not None:
            self._require_same_dates(fitted)
        self.is_shuffled = manifest.get("shuffled", False)
        self.snapshot = Snapshot.of(manifest.get("snapshot"))
        self.origin: str | None = manifest["origin"]  # It identifies the raw table.
        self.kept = self.layout.kept_keys(keep)
        self.stored_kept: list[str] = manifest["kept"]
        for column in self.kept.keys() - self.stored_kept:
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
            return self.all_features._without(self._manifest["left_out"])
        return self.all_features if self._manifest["label"] else self.all_features._inputs  # Version 1.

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
        self.all_features, self.fitted = fitted, fitted._without(absent)
        self.encoding = _Encoding.of(fitted, self.fitted)

    def _require_same_dates(self, fitted: FittedFeatures) -> None:
        """A `Timestamp` measures nothing, so fits that read a date in two ways have one fingerprint."""
        given = fitted.reading.get("options", {})
        for option in given.keys() & {"day_first", "date_format"}:
            own = FittedFeatures.load(self._root / self._manifest["features"]).reading.get("options", {})
            if own.get(option, given[option]) != given[option]:
                raise SparkfeatError(
                    f"{self._root} was encoded with {option}={own[option]!r}, but these features were fitted with "
                    f"{given[option]!r}. Write the dataset again, or leave fitted out to use its own."
                )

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
            rows[key] = hold(values, column, kept_type(column, [values.type]))
        return rows

    def _row_bytes(self, part: Part) -> int:
        variable_bytes = sum(part.loose_bytes[key] for key in [*self._sequences.values(), *self.kept.values()])
        return self.layout.row_bytes + 2 * (variable_bytes // part.rows + 8 * len(self.kept))


def _require_subset(fitted: FittedFeatures, own: FittedFeatures, root: Location) -> None:
    if not set(fitted._identities) <= set(own._identities):
        raise SparkfeatError(
            f"{root} was encoded with other fitted features (fingerprint {own.fingerprint[:12]}, "
            f"not {fitted.fingerprint[:12]}). Write the dataset again, or leave fitted out to use its own."
        )


def _matrix_columns(layout: Layout, stored: Layout) -> dict[str, list[str]]:
    """The stored columns of each matrix of `layout`, which has some or all of the outputs of `stored`."""
    stored_columns = {matrix.key: _stored_names(matrix) for matrix in stored.matrices}
    stored_keys = {key: stored.label_keys[name] for name, key in layout.label_keys.items()}
    columns = {}
    for matrix in layout.matrices:
        columns[matrix.key] = stored_columns[stored_keys.get(matrix.key, matrix.key)]
        if matrix.key in layout.column_names:
            by_name = dict(zip(stored.column_names[matrix.key], columns[matrix.key], strict=True))
            columns[matrix.key] = [by_name[name] for name in layout.column_names[matrix.key]]
    return columns


def write_parts(pending: Location, layout: Layout, encoded: Iterable[Rows]) -> Iterator[Part]:
    return _write_stored(pending, (batch for rows in encoded for batch in _decoded(_stored(layout, rows))))


def _write_stored(pending: Location, batches: Iterable[pa.RecordBatch]) -> Iterator[Part]:
    """Writes rows that have the columns of a part already."""
    for table in rechunk(batches, _PART_BYTES):
        variable_columns = [field.name for field in table.schema if field.nullable]
        repeating = [field.name for field in table.schema if field.nullable or pa.types.is_integer(field.type)]
        sink = pa.BufferOutputStream()
        # With zstd a part is a seventh smaller, and takes nearly three times as long to decode.
        pq.write_table(table, sink, table.num_rows, compression="snappy", use_dictionary=repeating)
        content = sink.getvalue().to_pybytes()
        path = new_part(pending, "parquet")
        write_whole(path, content)
        sizes = {name: table[name].nbytes for name in variable_columns}
        yield Part(path.name, table.num_rows, len(content), zlib.crc32(content), sizes)


def open_dataset(root: Location, overwrite: bool) -> FolderWrite:
    def files_of(manifest: Mapping[str, Any]) -> list[str]:
        return [*(part["file"] for part in manifest["parts"]), *files_within(root, manifest["features"])]

    return open_folder(root / MANIFEST, FORMAT, files_of, "dataset", overwrite)


def commit_dataset(
    write: FolderWrite,
    parts: Sequence[Part],
    fitted: FittedFeatures,
    encoded: FittedFeatures,
    kept: Iterable[str],
    origin: str | None,
    is_shuffled: bool = False,
    snapshot: Snapshot | None = None,
) -> Location:
    """Returns the folder of the features. `encoded` is `fitted`, less each label or weight that the table lacks."""
    if not parts:
        raise SparkfeatError("The data has no rows to write. Check its path and its filters.")
    features = f"_features-{write.id}"
    files = {f"{features}/{name}": content for name, content in fitted._to_files().items()}
    write.announce(files)
    for name, content in files.items():
        write_whole(write.root / name, content)
    names = write.place([write.pending / part.file for part in parts])
    placed = [replace(part, file=name) for part, name in zip(parts, names, strict=True)]
    left_out = [fit.feature.name for fit in fitted.fits if fit not in encoded.fits]
    body: dict[str, Any] = {"features": features, "left_out": left_out, "kept": list(kept), "origin": origin}
    body |= {"encoding": _Encoding.of(fitted, encoded).to_json(), "shuffled": is_shuffled}
    body |= {"snapshot": asdict(snapshot) if snapshot else None}
    body |= {"rows": sum(part.rows for part in parts), "parts": list(map(asdict, placed))}
    write.commit(FORMAT.dump(body))
    return write.root / features


def require_free_names(layout: Layout, kept: dict[str, str]) -> None:
    """Spark takes names that differ by case alone for one column."""
    taken: set[str] = set()
    matrices = [(matrix.key, column) for matrix in layout.matrices for column in _stored_names(matrix)]
    sequences = [(padder.steps.name, padder.key) for padder in layout.sequences]
    for name, key in [*matrices, *sequences, *kept.items()]:
        if key.lower() in taken:
            raise SparkfeatError(f"{name!r} would be stored as the column {key!r}, which is taken. Rename it.")
        taken.add(key.lower())


def _stored(layout: Layout, rows: Rows) -> pa.RecordBatch:
    fields: list[pa.Field] = []
    columns: list[pa.Array] = []
    for field in layout.matrices:
        columns += [pa.array(np.ascontiguousarray(column, compact_dtype(field.dtype))) for column in rows[field.key]]
        fields += [pa.field(name, columns[-1].type, nullable=False) for name in _stored_names(field)]
    for key, values in rows.items():
        if isinstance(values, pa.Array):
            columns.append(values)
            fields.append(pa.field(key, columns[-1].type))
    return pa.record_batch(columns, schema=pa.schema(fields))


def _decoded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Without dictionaries, a few rows at a time: a long text that many rows share grows when each has its own."""
    types = [type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in batch.schema.types]
    schema = pa.schema(field.with_type(type_) for field, type_ in zip(batch.schema, types, strict=True))
    shared = [values for values in batch.columns if pa.types.is_dictionary(values.type)]
    longest = sum(pc.max(pc.binary_length(values.dictionary)).as_py() or 0 for values in shared)
    step = max(1, _PART_BYTES // max(longest, 1))
    for start in range(0, batch.num_rows, step):
        columns = batch.slice(start, step).columns
        decoded = [values.cast(type_) for values, type_ in zip(columns, types, strict=True)]
        yield pa.record_batch(decoded, schema=schema)


@dataclass(frozen=True)
class _Pile:
    """Consecutive parts that fit into memory together."""

    first_row: int
    files: list[str]


def plan_piles(parts: Sequence[Part], row_bytes: int) -> list[_Pile]:
    piles: list[_Pile] = []
    rows = 0
    free = 0
    for part in parts:
        if free <= 0:
            piles.append(_Pile(rows, []))
            free = _BUCKET_BYTES
        piles[-1].files.append(part.file)
        rows += part.rows
        free -= _bytes(part, row_bytes)
    return piles


def count_buckets(parts: Sequence[Part], row_bytes: int) -> int:
    return math.ceil(sum(_bytes(part, row_bytes) for part in parts) / _BUCKET_BYTES)


def shuffled_here(pending: Location, parts: Sequence[Part], row_bytes: int) -> list[Part]:
    """The whole shuffle on one machine, with a temporary file for each packet."""
    buckets = count_buckets(parts, row_bytes)
    with tempfile.TemporaryDirectory() as folder:
        for number, pile in enumerate(plan_piles(parts, row_bytes)):
            for bucket, content in scatter_rows(pending, pile, buckets):
                Path(folder, str(bucket)).mkdir(exist_ok=True)
                Path(folder, str(bucket), str(number)).write_bytes(content)
        files = ((bucket, file) for bucket in range(buckets) for file in Path(folder, str(bucket)).glob("*"))
        return [part for _, part in gather_rows(pending, ((bucket, file.read_bytes()) for bucket, file in files))]


def scatter_rows(pending: Location, pile: _Pile, buckets: int) -> Iterator[_Packet]:
    """Sends each row of a pile to the bucket that has its range of keys."""
    files = (pq.ParquetFile(pa.BufferReader(read_whole(pending / name))) for name in pile.files)
    table = pa.concat_tables(file.read(use_threads=False) for file in files).combine_chunks()
    keys = _keys(pile.first_row, table.num_rows)
    table = table.append_column(_KEY, pa.array(keys))
    order = np.argsort(keys)
    bucket_of_row = (keys[order] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
    edges = np.searchsorted(bucket_of_row, np.arange(buckets + 1, dtype=np.uint64))
    for bucket, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start < stop:
            yield bucket, as_stream(table.take(order[start:stop])).to_pybytes()


def gather_rows(pending: Location, packets: Iterable[_Packet]) -> Iterator[tuple[int, Part]]:
    """Writes the parts of each bucket. The packets of a bucket must come together."""
    for bucket, of_bucket in itertools.groupby(packets, lambda packet: packet[0]):
        table = pa.concat_tables(pa.ipc.open_stream(content).read_all() for _, content in of_bucket)
        table = table.drop_columns(_KEY).take(np.argsort(table[_KEY].to_numpy()))
        for part in _write_stored(pending, table.combine_chunks().to_batches()):
            yield bucket, part


def _bytes(part: Part, row_bytes: int) -> int:
    return part.rows * row_bytes + sum(part.loose_bytes.values())


def _keys(first_row: int, rows: int) -> np.ndarray:
    """Random 64-bit numbers. The generator jumps to the first row, so every row has its own whatever its pile."""
    return np.random.PCG64(0).advance(first_row).random_raw(rows)
