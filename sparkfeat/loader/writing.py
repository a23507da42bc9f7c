"""Writes a dataset: what a task does, and what the driver does."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkfeat.batch.layout import Layout, Rows, compact_dtype
from sparkfeat.columns.arrays import rechunk
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.storage import files_within
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.files import write_whole
from sparkfeat.io.folders import FolderWrite, new_part, open_folder
from sparkfeat.io.paths import Location
from sparkfeat.loader.dataset import FORMAT, MANIFEST, Encoding, Part, stored_names

_PART_BYTES = 16 << 20  # As `rechunk` counts, at eight bytes a value. A shuffle window then mixes many parts.


def write_parts(pending: Location, layout: Layout, encoded: Iterable[Rows]) -> Iterator[Part]:
    return write_stored(pending, (batch for rows in encoded for batch in _decoded(_stored(layout, rows))))


def write_stored(pending: Location, batches: Iterable[pa.RecordBatch]) -> Iterator[Part]:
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
    files = {f"{features}/{name}": content for name, content in fitted.to_files().items()}
    write.announce(files)
    for name, content in files.items():
        write_whole(write.root / name, content)
    names = write.place([write.pending / part.file for part in parts])
    placed = [replace(part, file=name) for part, name in zip(parts, names, strict=True)]
    left_out = [fit.feature.name for fit in fitted.fits if fit not in encoded.fits]
    body: dict[str, Any] = {"features": features, "left_out": left_out, "kept": list(kept), "origin": origin}
    body |= {"encoding": Encoding.of(fitted, encoded).to_json(), "shuffled": is_shuffled}
    body |= {"snapshot": asdict(snapshot) if snapshot else None}
    body |= {"rows": sum(part.rows for part in parts), "parts": list(map(asdict, placed))}
    write.commit(FORMAT.dump(body))
    return write.root / features


def require_free_names(layout: Layout, kept: dict[str, str]) -> None:
    """Spark takes names that differ by case alone for one column."""
    taken: set[str] = set()
    matrices = [(matrix.key, column) for matrix in layout.matrices for column in stored_names(matrix)]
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
        fields += [pa.field(name, columns[-1].type, nullable=False) for name in stored_names(field)]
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
