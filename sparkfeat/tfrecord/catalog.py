"""What some files hold: their features, and where their records are. It is found by a scan, or saved beside them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkfeat.documents import Format
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature
from sparkfeat.listing import TFRECORD_SCHEMA, is_unfinished, match_files, unfinished
from sparkfeat.tfrecord.decoding import MAX_FEATURES, TOO_MANY_FEATURES, Decoded, Key, Wanted, decode_file, mixed_kinds
from sparkfeat.tfrecord.frames import Place, find_compression
from sparkfeat.tfrecord.shapes import Shape, column_names
from sparkfeat.types import type_name

FORMAT = Format("sparkfeat.tfrecord-schema", 1)

_STAMP_BYTES = 1 << 16


@dataclass(frozen=True)
class Block:
    """Records that can be read without those before them. A compressed file is one block."""

    record: int
    offset: int
    rows: int
    size: int  # In memory, once decoded.


@dataclass(frozen=True)
class File:
    path: Path
    stamp: tuple[int, int]
    compression: str | None
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, path: Path, blocks: Sequence[Block]) -> "File":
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
                raise place.error(0, f"from this record on, {mixed_kinds(key.name, shape.kind, before.kind)}")
            self.shapes[key] = merged
        if len(self.shapes) > MAX_FEATURES:
            raise place.error(0, f"from this record on, {TOO_MANY_FEATURES}")
        self.rows += rows

    def see(self, decoded: Decoded) -> None:
        shapes = {key: Shape.of(key, lists) for key, lists in decoded.features.items()}
        shapes |= dict.fromkeys(decoded.skipped, Shape("null", 0, True, False))  # Errors can then offer their names.
        self.add(shapes, len(decoded.chunk), decoded.chunk.place)

    def include(self, other: "Catalog") -> None:
        if other.shapes or other.rows:
            self.add(other.shapes, other.rows, Place(other.files[0].path))
        self.files += other.files
        self.is_ordered |= other.is_ordered

    @property
    def blocks(self) -> list[tuple[File, Block]]:
        return [(file, block) for file in self.files for block in file.blocks]

    @property
    def columns(self) -> dict[str, Key]:
        """In the order that was written. Records keep no order, so otherwise by name."""
        return column_names(self.shapes if self.is_ordered else sorted(self.shapes, key=lambda key: key[::-1]))

    def schema(self, features: Iterable[Feature] = ()) -> pa.Schema:
        """A column that `features` read is a scalar or a list as they need, if its values allow that.

        So a split in which each list happens to have one value is read as the other splits are.
        """
        readers: dict[str, list[Feature]] = {}
        for feature in features:
            for column in feature.columns:
                readers.setdefault(column, []).append(feature)
        fields = []
        for name, key in self.columns.items():
            shape = self.shapes[key]
            depths = [] if key.has_steps or shape.has_several or name not in readers else [0, 1]
            suiting = (depth for depth in depths if all(_reads(f, name, shape.type(depth)) for f in readers[name]))
            fields.append(pa.field(name, shape.type(next(suiting, None))))
        return pa.schema(fields)

    def to_json(self) -> dict[str, Any]:
        files = [{**asdict(file), "path": file.path.name} for file in self.files]
        return {"features": [key._asdict() | asdict(shape) for key, shape in self.shapes.items()], "files": files}

    @classmethod
    def from_json(cls, body: dict[str, Any], folder: Path) -> "Catalog":
        shapes = {Key(one.pop("name"), one.pop("has_steps")): Shape(**one) for one in map(dict, body["features"])}
        files = [
            File(
                folder / one["path"], tuple(one["stamp"]), one["compression"], tuple(Block(**b) for b in one["blocks"])
            )
            for one in body["files"]
        ]
        return cls(shapes, files, sum(file.rows for file in files))


def schema_beside(file: Path) -> Path:
    return file.with_name(f"_{file.name}.schema.json")


def stamp(path: Path) -> tuple[int, int]:
    """The size, and a CRC-32 of both ends."""
    try:
        with path.open("rb") as file:
            head, size = file.read(_STAMP_BYTES), file.seek(0, 2)
            file.seek(max(size - _STAMP_BYTES, 0))
            return size, zlib.crc32(head + file.read())
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None


def scan(path: Path, is_wanted: Wanted = lambda key: True) -> Catalog:
    """Reads a whole file, so that it misses no feature."""
    catalog, blocks = Catalog(), []
    for decoded in decode_file(path, is_wanted):
        catalog.see(decoded)
        place, size = decoded.chunk.place, sum(lists.nbytes for lists in decoded.features.values())
        blocks.append(Block(place.record, place.offset, len(decoded.chunk), size))
    catalog.files = [File.of(path, blocks)]
    return catalog


def find_files(root: Path) -> dict[Path, Catalog | None]:
    """Each file in order, with what was saved about it."""
    paths = match_files(root)
    saved: dict[Path, tuple[Path, Catalog]] = {}
    for folder in dict.fromkeys(path.parent for path in paths):
        written = dict(_read_saved(folder / TFRECORD_SCHEMA))
        saved |= written
        if is_unfinished(folder):  # Parts that the schema does not list may be only some of their write.
            if not written:
                raise unfinished(folder)
            paths = [path for path in paths if path.parent != folder or path in written]
        for path in written if root.is_dir() else ():
            stamp(path)
    for path in paths:
        saved |= dict(_read_saved(schema_beside(path)))
    return {path: _if_unchanged(*saved[path]) if path in saved else None for path in paths}


def combine(catalogs: Iterable[Catalog]) -> Catalog:
    whole = Catalog()
    for catalog in catalogs:
        whole.include(catalog)
    return whole


def open_catalog(root: Path, is_wanted: Wanted = lambda key: True) -> Catalog:
    return combine(saved or scan(path, is_wanted) for path, saved in find_files(root).items())


def _read_saved(document: Path) -> Iterator[tuple[Path, tuple[Path, Catalog]]]:
    if document.is_file():
        whole = Catalog.from_json(FORMAT.parse(document.read_bytes(), document), document.parent)
        yield from ((file.path, (document, Catalog(whole.shapes, [file], file.rows, True))) for file in whole.files)


def _if_unchanged(document: Path, saved: Catalog) -> Catalog:
    """Other software may have replaced the file. But a cut between two records shows only in their number."""
    (file,) = saved.files
    if stamp(file.path) == file.stamp:
        return saved
    found = scan(file.path)
    if found.rows < saved.rows:
        raise SparkfeatError(
            f"{file.path} was written with {saved.rows:,} records, but has {found.rows:,}. "
            f"Restore it. If it was replaced on purpose, delete {document}."
        )
    return found


def _reads(feature: Feature, column: str, type_: pa.DataType) -> bool:
    try:
        feature.check(*(type_name(type_) if name == column else "null" for name in feature.columns))
    except SparkfeatError:
        return False
    return True
