"""What some files hold: their features, and where their records are. It is found by a scan, or saved beside them."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, reads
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
    shapes: dict[Key, Shape] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    rows: int = 0
    is_ordered: bool = False  # Whether `shapes` has the order of a table that was written.

    def add(self, shapes: dict[Key, Shape], rows: int, place: Place) -> None:
        """Takes in more records, the first of which is at `place`."""
        if not self.rows:  # The types of an empty file stand only until there are records.
            self.shapes = {}
        elif not rows:
            return
        for key in self.shapes.keys() - shapes.keys():
            self.shapes[key] = replace(self.shapes[key], has_gaps=True)
        for key, shape in shapes.items():
            before = self.shapes.get(key) or replace(shape, has_gaps=bool(self.rows))
            if (merged := before.merged(shape)) is None:
                raise place.error(0, f"from this record on, {mixed_kinds(key.name, shape.label, before.label)}")
            self.shapes[key] = merged
        if len(self.shapes) > MAX_FEATURES:
            raise place.error(0, f"from this record on, {TOO_MANY_FEATURES}")
        self.rows += rows

    def see(self, decoded: Decoded) -> None:
        shapes = {key: Shape.of(key, lists) for key, lists in decoded.features.items()}
        shapes |= dict.fromkeys(decoded.skipped, _UNREAD)
        self.add(shapes, len(decoded.chunk), decoded.chunk.place)

    def include(self, other: "Catalog") -> None:
        if other.shapes or other.rows:
            self.add(other.shapes, other.rows, Place(other.files[0].path))
        self.files += other.files
        self.is_ordered |= other.is_ordered

    @property
    def blocks(self) -> list[tuple[File, Block]]:
        return [(file, block) for file in self.files for block in file.blocks]

    def only(self, is_wanted: Wanted) -> "Catalog":
        """Without the types of the other features, which then cannot conflict with those of other files."""
        return replace(self, shapes={key: one if is_wanted(key) else _UNREAD for key, one in self.shapes.items()})

    @property
    def columns(self) -> dict[str, dict[Key, Shape]]:
        """The features of each column. In the order that was written, or by name, as records keep no order."""
        columns: dict[str, dict[Key, Shape]] = {}
        for key in self.shapes if self.is_ordered else sorted(self.shapes, key=lambda key: key[::-1]):
            shape, context = self.shapes[key], self.shapes.get(Key(key.name, False))
            # If each is absent from some records, they are taken for one series that is stored in two ways.
            is_apart = key.has_steps and context and not (context.has_gaps and shape.has_gaps and context.merged(shape))
            columns.setdefault(STEPS_PREFIX + key.name if is_apart else key.name, {})[key] = shape
        return columns

    def schema(self, features: Iterable[Feature] = ()) -> pa.Schema:
        """A column that `features` read is a scalar or a list as they need, if its values allow that.

        So a split in which each list happens to have one value is read as the other splits are.
        """
        readers: dict[str, list[Feature]] = {}
        for feature in features:
            for column in feature.columns:
                readers.setdefault(column, []).append(feature)
        columns, fields = self.columns, []
        for name, shapes in columns.items():
            (key, shape), *others = shapes.items()
            if others:
                shape = replace(shape.merged(others[0][1]) or shape, depth=1)
            depths = [] if others or key.has_steps or shape.has_several or name not in readers else [0, 1]
            suiting = (
                depth for depth in depths if all(reads(f, name, type_name(shape.type(depth))) for f in readers[name])
            )
            marks = CONTEXT_ONLY if STEPS_PREFIX + name in columns else None
            fields.append(pa.field(name, shape.type(next(suiting, None)), metadata=marks))
        return pa.schema(fields)

    def check_times(self, schema: pa.Schema) -> None:
        """Days and microseconds are both stored as int64, so only the saved schema can tell them apart."""
        column_of = columns_of(schema)
        for key, shape in self.shapes.items():
            if (name := column_of(key)) is not None:
                stored, wanted = shape.element, element(type_name(schema.field(name).type))
                if family(stored) == family(wanted) == "time" and (stored == "date") != (wanted == "date"):
                    raise SparkfeatError(
                        f"{self.files[0].path} has {name!r} as {stored}, not {wanted}. Read it as that, and cast it."
                    )

    def to_json(self) -> dict[str, Any]:
        files = [{**asdict(replace(file, path=Path())), "path": file.path.name} for file in self.files]
        return {"features": [key._asdict() | asdict(shape) for key, shape in self.shapes.items()], "files": files}

    @classmethod
    def from_json(cls, body: dict[str, Any], folder: Location) -> "Catalog":
        shapes = {Key(one.pop("name"), one.pop("has_steps")): Shape(**one) for one in map(dict, body["features"])}
        files = [
            File(
                folder / one["path"], tuple(one["stamp"]), one["compression"], tuple(Block(**b) for b in one["blocks"])
            )
            for one in body["files"]
        ]
        return cls(shapes, files, sum(file.rows for file in files))


def schema_beside(file: Location) -> Location:
    return file.with_name(f"_{file.name}.schema.json")


def stamp(path: Location) -> tuple[int, int]:
    """The size, and a CRC-32 of both ends."""

    def read() -> tuple[int, int]:
        with path.open("rb") as file:
            head, size = file.read(_STAMP_BYTES), file.seek(0, 2)
            file.seek(max(size - _STAMP_BYTES, 0))
            return size, zlib.crc32(head + file.read())

    try:
        return retried(read, path)
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Restore the file.") from None


def scan(path: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    """Reads a whole file, so that it misses no feature."""
    catalog, blocks = Catalog(), []
    for decoded in decode_file(path, is_wanted):
        catalog.see(decoded)
        place, size = decoded.chunk.place, sum(lists.nbytes for lists in decoded.features.values())
        blocks.append(Block(place.record, place.offset, len(decoded.chunk), size))
    catalog.files = [File.of(path, blocks)]
    return catalog


def combine(catalogs: Iterable[Catalog]) -> Catalog:
    whole = Catalog()
    for catalog in catalogs:
        whole.include(catalog)
    return whole
