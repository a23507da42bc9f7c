"""Writes a dataset so that no kill and no retried task can leave wrong rows in it.

Tasks write parts into a pending folder, which Spark and pyarrow pass over, and report them. Only the parts of
tasks that succeeded are reported, and only those move into the dataset. The manifest is replaced last.
"""

import contextlib
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.columns import rechunk
from sparkfeat.data.dataset import FORMAT, MANIFEST, Part, stored_names
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.layout import Layout, Rows, held_dtype
from sparkfeat.paths import write_whole

_PART_BYTES = 16 << 20  # As `rechunk` counts, at eight bytes a value. A shuffle window then mixes many parts.
_OURS = re.compile(
    r"_manifest\.json|\._manifest\.json\.\w+\.tmp|_(pending|features)-[0-9a-f]{16}|part-\d+-[0-9a-f]{16}\.parquet"
)


def write_parts(pending: Path, layout: Layout, encoded: Iterable[Rows]) -> Iterator[Part]:
    """What a task does."""
    for table in rechunk((_stored(layout, rows) for rows in encoded), _PART_BYTES):
        loose = [field.name for field in table.schema if field.nullable]
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, table.num_rows, compression="zstd", use_dictionary=loose)
        content = sink.getvalue().to_pybytes()
        name = f"{uuid.uuid4().hex}.parquet"
        if not pending.is_dir():
            raise SparkfeatError(
                f"An executor cannot see {pending.parent}. Write to a folder that every machine mounts."
            )
        write_whole(pending / name, content)
        yield Part(name, table.num_rows, len(content), zlib.crc32(content), {n: table[n].nbytes for n in loose})


class DatasetWrite:
    """What the driver does. Use it as a context, and call `commit` inside."""

    def __init__(self, root: Path, overwrite: bool) -> None:
        self._root, self._id = root, uuid.uuid4().hex[:16]
        self.pending = root / f"_pending-{self._id}"
        if root.is_file():
            raise SparkfeatError(f"{root} is a file. Give write_dataset a new or empty folder.")
        found = [path.name for path in root.iterdir()] if root.exists() else []
        if foreign := [name for name in found if not _OURS.fullmatch(name) and not name.startswith(".")]:
            raise SparkfeatError(
                f"{root} holds {min(foreign)}, which is no part of a sparkfeat dataset and is never replaced. "
                "Give write_dataset a new or empty folder."
            )
        if MANIFEST in found and not overwrite:
            raise SparkfeatError(f"There is a dataset in {root} already. To replace it, pass overwrite=True.")

    def __enter__(self) -> "DatasetWrite":
        try:
            self.pending.mkdir(parents=True)
        except OSError as error:
            raise SparkfeatError(f"Cannot write {self._root}: {error.strerror}. Choose a writable folder.") from None
        return self

    def __exit__(self, *_: object) -> None:
        manifest = self._root / MANIFEST
        committed = manifest.exists() and self._id.encode() in manifest.read_bytes()
        for path in self._root.iterdir():
            if path == self.pending or (
                _OURS.fullmatch(path.name) and path != manifest and (self._id in path.name) != committed
            ):
                _remove(path)

    def commit(
        self,
        parts: Sequence[Part],
        fitted: FittedFeatures,
        label: bool,
        kept: Iterable[str],
        origin: str | None,
    ) -> None:
        if not parts:
            raise SparkfeatError("The data has no rows to write. Check its path and its filters.")
        features = f"_features-{self._id}"
        fitted.save(self._root / features)
        placed = [replace(part, file=f"part-{n:05d}-{self._id}.parquet") for n, part in enumerate(parts)]
        for part, final in zip(parts, placed, strict=True):
            shutil.move(self.pending / part.file, self._root / final.file)
        body = {"features": features, "label": label, "kept": list(kept), "origin": origin}
        body |= {"rows": sum(part.rows for part in parts), "parts": list(map(asdict, placed))}
        write_whole(self._root / MANIFEST, FORMAT.dump(body))


def is_unfinished(root: Path) -> bool:
    """Whether a folder with no manifest holds what a write of ours left."""
    return root.is_dir() and any(root.glob("_pending-*"))


def require_free_names(layout: Layout, kept: dict[str, str]) -> None:
    """Spark takes names that differ by case alone for one column."""
    taken = {name.lower() for matrix in layout.matrices for name in stored_names(matrix)}
    for name, key in [*((padder.steps.name, padder.key) for padder in layout.sequences), *kept.items()]:
        if key.lower() in taken:
            raise SparkfeatError(f"{name!r} would be stored as the column {key!r}, which is taken. Rename it.")
        taken.add(key.lower())


def _stored(layout: Layout, rows: Rows) -> pa.RecordBatch:
    fields: list[pa.Field] = []
    columns: list[pa.Array] = []
    for field in layout.matrices:
        columns += [pa.array(np.ascontiguousarray(column, held_dtype(field.dtype))) for column in rows[field.key]]
        fields += [pa.field(name, columns[-1].type, nullable=False) for name in stored_names(field)]
    for key, values in rows.items():
        if isinstance(values, pa.Array):
            columns.append(values.dictionary_decode() if pa.types.is_dictionary(values.type) else values)
            fields.append(pa.field(key, columns[-1].type))
    return pa.record_batch(columns, schema=pa.schema(fields))


def _remove(path: Path) -> None:
    # A task that Spark gave up on may still be writing here. The next write clears what is left.
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
