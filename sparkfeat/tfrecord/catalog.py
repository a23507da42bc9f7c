"""What some files hold: their features, and where their records are. It is found by a scan, or saved beside them."""

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, fit_columns, reads
from sparkfeat.io.documents import Format
from sparkfeat.io.files import reason
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import retried
from sparkfeat.tfrecord.decoding import MAX_FEATURES, TOO_MANY_FEATURES, Decoded, Key, Wanted, decode_file, mixed_kinds
from sparkfeat.tfrecord.frames import Place, find_compression
from sparkfeat.tfrecord.shapes import CONTEXT_ONLY, STEPS_PREFIX, Shape, columns_of

FORMAT = Format("sparkfeat.tfrecord-schema", 1)

_STAMP_BYTES = 1 << 16
_UNREAD = Shape("null", 0, True, False)  # Of a feature that was not wanted. Errors can still offer its name.


@dataclass(frozen=True)
class Block:
    """Records that can be read without those before them. A compressed file is one block."""

    record: int
    offset: int
    rows: int
    size: int  # In memory, once decoded.


@dataclass(frozen=True)
class File:
    """One TFRecord file, and the blocks in which it can be read."""

    path: Location
    stamp: tuple[int, int]
    compression: str | None
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, path: Location, blocks: Sequence[Block]) -> "File":
        compression = find_compression(path)
        if compression and blocks:
            blocks = [Block(0, 0, sum(block.rows for block in blocks), sum(block.size for block in blocks))]
        return cls(path, stamp(path), compression, tuple(blocks))

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


@dataclass
class Catalog:
    """The shape of each feature in some files, and the files' blocks."""

    shapes: dict[Key, Shape] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    rows: int = 0
    is_ordered: bool = False  # Whether `shapes` has the order of a table that was written.

    def add(self, shapes: dict[Key, Shape], rows: int, place: Place) -> None:
        """Merges in the shapes of more records, the first of which is at `place`."""
        if not self.rows:  # The types of an empty file stand only until there are records.
            self.shapes = {}
        elif not rows:
            return
        for key in self.shapes.keys() - shapes.keys():
            self.shapes[key] = replace(self.shapes[key], has_gaps=True)
        for key, shape in shapes.items():
            before = self.shapes.get(key) or replace(shape, has_gaps=bool(self.rows))
            merged = before.merged(shape)
            if merged is None:
                raise place.error(0, f"from this record on, {mixed_kinds(key.name, shape.label, before.label)}")
            self.shapes[key] = merged
        if len(self.shapes) > MAX_FEATURES:
            raise place.error(0, f"from this record on, {TOO_MANY_FEATURES}")
        self.rows += rows

    def see(self, decoded: Decoded) -> None:
        """Merges in the shapes of a decoded chunk."""
        shapes = {key: Shape.of(key, lists) for key, lists in decoded.features.items()}
        shapes |= dict.fromkeys(decoded.skipped, _UNREAD)
        self.add(shapes, len(decoded.chunk), decoded.chunk.place)

    def include(self, other: "Catalog") -> None:
        """Merges in the catalog of other files."""
        if other.shapes or other.rows:
            self.add(other.shapes, other.rows, Place(other.files[0].path))
        self.files += other.files
        self.is_ordered |= other.is_ordered

    @property
    def blocks(self) -> list[tuple[File, Block]]:
        return [(file, block) for file in self.files for block in file.blocks]

    def only(self, is_wanted: Wanted) -> "Catalog":
        """A copy without the types of unwanted features, which then cannot conflict with those in other files."""
        shapes = {key: shape if is_wanted(key) else _UNREAD for key, shape in self.shapes.items()}
        return replace(self, shapes=shapes)

    @property
    def columns(self) -> dict[str, dict[Key, Shape]]:
        """The features that make each column, in the written order, or else by name, since records keep no order."""
        columns: dict[str, dict[Key, Shape]] = {}
        keys = list(self.shapes)
        if not self.is_ordered:
            keys.sort(key=lambda key: (key.has_steps, key.name))
        for key in keys:
            name = STEPS_PREFIX + key.name if self._needs_prefix(key) else key.name
            columns.setdefault(name, {})[key] = self.shapes[key]
        return columns

    def _needs_prefix(self, key: Key) -> bool:
        """Whether a feature list needs a column apart from the context feature of the same name."""
        context = self.shapes.get(Key(key.name, has_steps=False))
        if not key.has_steps or context is None:
            return False
        steps = self.shapes[key]
        # If each is absent from some records, they are taken for one series that is stored in two ways.
        is_one_series = context.has_gaps and steps.has_gaps and context.merged(steps) is not None
        return not is_one_series

    def schema(self, features: Iterable[Feature] = ()) -> pa.Schema:
        """The Arrow schema. A column that `features` read is a scalar or a list as they need, if its values allow.

        So a split in which each list happens to have one value is read as the other splits are.
        """
        readers: dict[str, list[Feature]] = {}
        for feature in features:
            for column in fit_columns([feature]):
                readers.setdefault(column, []).append(feature)
        columns = self.columns
        fields = []
        for name, shapes in columns.items():
            (key, shape), *others = shapes.items()
            depth = None
            if others:  # One series, stored in two ways.
                _, other_shape = others[0]
                shape = shape.merged(other_shape) or shape
                depth = 1
            elif name in readers and not key.has_steps and not shape.has_several:
                depth = _depth_for(readers[name], name, shape)
            metadata = CONTEXT_ONLY if STEPS_PREFIX + name in columns else None
            fields.append(pa.field(name, shape.type(depth), metadata=metadata))
        return pa.schema(fields)

    def check_times(self, schema: pa.Schema) -> None:
        """Refuses to read dates as timestamps, or the reverse. Both are int64, so only a saved schema can tell."""
        column_of = columns_of(schema)
        for key, shape in self.shapes.items():
            name = column_of(key)
            if name is None:
                continue
            stored = shape.element
            wanted = element(type_name(schema.field(name).type))
            are_times = family(stored) == family(wanted) == "time"
            if are_times and (stored == "date") != (wanted == "date"):
                raise SparkfeatError(
                    f"{self.files[0].path} has {name!r} as {stored}, not {wanted}. Read it as that, and cast it."
                )

    def to_json(self) -> dict[str, Any]:
        features = [key._asdict() | asdict(shape) for key, shape in self.shapes.items()]
        # The path is blanked first, because `asdict` would deep-copy a RemotePath and its filesystem.
        files = [asdict(replace(file, path=Path())) | {"path": file.path.name} for file in self.files]
        return {"features": features, "files": files}

    @classmethod
    def from_json(cls, body: dict[str, Any], folder: Location) -> "Catalog":
        shapes = {}
        for feature in map(dict, body["features"]):
            key = Key(feature.pop("name"), feature.pop("has_steps"))
            shapes[key] = Shape(**feature)
        files = []
        for entry in body["files"]:
            blocks = tuple(Block(**block) for block in entry["blocks"])
            files.append(File(folder / entry["path"], tuple(entry["stamp"]), entry["compression"], blocks))
        return cls(shapes, files, sum(file.rows for file in files))


def _depth_for(readers: Sequence[Feature], column: str, shape: Shape) -> int | None:
    """0 if all the features can read the column as a scalar, else 1 if they can read it as a list, else None."""
    for depth in (0, 1):
        type_ = type_name(shape.type(depth))
        if all(reads(feature, column, type_) for feature in readers):
            return depth
    return None


def schema_beside(file: Location) -> Location:
    return file.with_name(f"_{file.name}.schema.json")


def stamp(path: Location) -> tuple[int, int]:
    """A file's size and a CRC-32 of both its ends, by which a change is noticed."""

    def read() -> tuple[int, int]:
        with path.open("rb") as file:
            head = file.read(_STAMP_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _STAMP_BYTES, 0))
            return size, zlib.crc32(head + file.read())

    try:
        return retried(read, path)
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Restore the file.") from None


def scan(path: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    """Makes the catalog of one file. It reads every record, so that it misses no feature."""
    catalog = Catalog()
    blocks = []
    for decoded in decode_file(path, is_wanted):
        catalog.see(decoded)
        place = decoded.chunk.place
        size = sum(lists.nbytes for lists in decoded.features.values())
        blocks.append(Block(place.record, place.offset, len(decoded.chunk), size))
    catalog.files = [File.of(path, blocks)]
    return catalog


def combine(catalogs: Iterable[Catalog]) -> Catalog:
    whole = Catalog()
    for catalog in catalogs:
        whole.include(catalog)
    return whole
