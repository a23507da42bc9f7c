"""What some TFRecord files hold: the type of each feature, and the blocks in which the records can be read.

TFRecord has no schema, no index and no footer. A `Catalog` stands in for all three. sparkfeat saves one as JSON beside
the files that it writes. For other files, `scan` makes one by reading every record.

A record stores every feature as a list. A `Shape` sums up those lists over many records, and gives the column's type:
`[1]`, `[2]` and `[3]` make a column of int64, but `[1]` and `[2, 3]` one of lists.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import is_utf8
from sparkfeat.columns.types import TIMES, arrow_type, element, family, stem, type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.features.base import Feature, fit_columns, reads
from sparkfeat.storage.files import Format, read_whole, reason
from sparkfeat.storage.listing import SCHEMA_BESIDE, TFRECORD_SCHEMA, belongs, is_unfinished, list_table, unfinished
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import retried
from sparkfeat.tfrecord.decode import MAX_FEATURES, TOO_MANY_FEATURES, Decoded, Key, Wanted, decode_file, mixed_kinds
from sparkfeat.tfrecord.frames import Place, find_compression

FORMAT = Format("sparkfeat.tfrecord-schema", 1)

# If records have a context feature and a feature list of one name, the feature list's column has this before it.
STEPS_PREFIX = "feature_lists."
_CONTEXT_ONLY = {b"tfrecord": b"context"}  # On the other column's field, for when it is selected alone.

_KIND_OF_STEM = {
    **dict.fromkeys(["int", "uint", "bool", "date", "timestamp", "timestamp_ntz"], "int64"),
    **dict.fromkeys(["string", "binary"], "bytes"),
    "float": "float",
    "null": "null",
}
_WIDEST = {"int64": "int64", "float": "float32", "bytes": "binary", "null": "null"}
_STAMP_BYTES = 1 << 16
_PART = re.compile(r"part-\d+-[0-9a-f]{16}\.")


@dataclass(frozen=True)
class Shape:
    """What some records hold under one key."""

    element: str  # The name of a value's type.
    depth: int  # The lists around a value: 0 for a scalar.
    has_gaps: bool  # Whether a record lacks it.
    has_several: bool  # Whether a record has more than one value, or step.

    @classmethod
    def of(cls, key: Key, lists: pa.ListArray) -> "Shape":
        """The shape of a feature's decoded lists."""
        extremes = pc.min_max(pc.list_value_length(lists)).as_py()
        shortest, longest = extremes["min"], extremes["max"]  # None if every list is null.
        if key.has_steps:
            values = lists.flatten().flatten()
            depth = 2
        else:
            values = lists.flatten()
            is_scalar = shortest is None or shortest == longest == 1
            depth = 0 if is_scalar else 1
        is_text = values.type == pa.binary() and is_utf8(values)
        name = "string" if is_text else type_name(values.type)
        return cls(name, depth, has_gaps=bool(lists.null_count), has_several=(longest or 0) > 1)

    @classmethod
    def named(cls, column: str, type_: str) -> "Shape":
        """The shape of a column of this type, before any row is seen. It refuses a type that TFRecord cannot hold."""
        depth = type_.count("list<") + ("vector" in type_)
        if stem(element(type_)) not in _KIND_OF_STEM or depth > 2:
            raise SparkfeatError(
                f"Column {column!r} holds {type_}, which TFRecord cannot. It takes text, bytes, integers, floats, "
                "booleans, dates and timestamps, in at most two levels of lists. Cast or flatten the column."
            )
        return cls(element(type_), depth, has_gaps=False, has_several=False)

    @property
    def kind(self) -> str:
        """The kind of Feature that stores it: "int64", "float", "bytes" or "null"."""
        return _KIND_OF_STEM[stem(self.element)]

    @property
    def label(self) -> str:
        """What an error message calls its values."""
        return self.element if self.element in TIMES else self.kind

    def type(self, depth: int | None = None) -> pa.DataType:
        type_ = arrow_type(self.element)
        for _ in range(self.depth if depth is None else depth):
            type_ = pa.list_(type_)
        return type_

    def merged(self, other: "Shape") -> "Shape | None":
        """The shape that covers both, or None if their kinds or their units of time differ."""
        elements = {self.element, other.element} - {"null"}
        kinds = {self.kind, other.kind} - {"null"}
        if len(kinds) > 1 or len(elements & TIMES.keys()) > 1:
            return None
        widest = _WIDEST[kinds.pop()] if len(elements) > 1 else min(elements, default="null")
        has_gaps = self.has_gaps or other.has_gaps
        has_several = self.has_several or other.has_several
        return Shape(widest, max(self.depth, other.depth), has_gaps, has_several)


# The shape of a feature that was not wanted. Errors can still offer its name.
_UNREAD = Shape("null", depth=0, has_gaps=True, has_several=False)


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

    def _add(self, shapes: dict[Key, Shape], rows: int, place: Place) -> None:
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

    def update(self, decoded: Decoded) -> None:
        """Merges in the shapes of a decoded chunk."""
        shapes = {key: Shape.of(key, lists) for key, lists in decoded.features.items()}
        shapes |= dict.fromkeys(decoded.skipped, _UNREAD)
        self._add(shapes, len(decoded.chunk), decoded.chunk.place)

    def include(self, other: "Catalog") -> None:
        """Merges in the catalog of other files."""
        if other.shapes or other.rows:
            self._add(other.shapes, other.rows, Place(other.files[0].path))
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
            metadata = _CONTEXT_ONLY if STEPS_PREFIX + name in columns else None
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


def open_catalog(root: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    """The catalog of all the files at `root`. Files with no saved schema are scanned."""
    files = find_files(root)
    catalogs = (saved.only(is_wanted) if saved else scan(path, is_wanted) for path, saved in files.items())
    return combine(catalogs)


def scan(path: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    """Makes the catalog of one file. It reads every record, so that it misses no feature."""
    catalog = Catalog()
    blocks = []
    for decoded in decode_file(path, is_wanted):
        catalog.update(decoded)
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


def find_files(root: Location) -> dict[Location, Catalog | None]:
    """Maps each file, in order, to its catalog if a schema was saved for it, and otherwise to None."""
    paths = list_table(root, with_empty=True).files  # An emptied file may have lost its records.
    saved: dict[Location, tuple[Location, Catalog]] = {}
    for folder in dict.fromkeys(path.parent for path in paths):
        written = dict(_read_saved(folder / TFRECORD_SCHEMA))
        saved |= written
        if is_unfinished(folder):  # Parts that the schema does not list may be only some of their write.
            if not written:
                raise unfinished(folder)
            paths = [path for path in paths if path.parent != folder or path in written or not _PART.match(path.name)]
        _refuse_lone_schemas(folder, root)
        for path in written:
            if belongs(path, root):
                stamp(path)  # It refuses a file that is gone.
    for path in paths:
        saved |= dict(_read_saved(schema_beside(path)))
    return {path: _current_catalog(*saved[path]) if path in saved else None for path in paths}


def _refuse_lone_schemas(folder: Location, root: Location) -> None:
    """Refuses a schema whose file is gone."""
    names = set() if root.is_file() else {path.name for path in folder.iterdir()}
    described = sorted(match[1] for match in map(SCHEMA_BESIDE.fullmatch, names) if match)
    lost = [name for name in described if name not in names and belongs(folder / name, root)]
    if lost:
        raise SparkfeatError(
            f"{folder} has a schema for {listed(lost, 3)}, but not the file, so rows are missing. "
            f"Restore it. If it was removed on purpose, delete {schema_beside(folder / lost[0]).name}."
        )


def _read_saved(document: Location) -> Iterator[tuple[Location, tuple[Location, Catalog]]]:
    """Yields each file that a saved schema lists, with the schema's path and a catalog of that file alone."""
    if document.is_file():
        whole = Catalog.from_json(FORMAT.parse(read_whole(document), document), document.parent)
        for file in whole.files:
            yield file.path, (document, Catalog(whole.shapes, [file], file.rows, is_ordered=True))


def _current_catalog(document: Location, saved: Catalog) -> Catalog:
    """Returns the saved catalog, or a new scan if other software has replaced the file.

    It refuses a file with fewer records than were saved: a cut between two records shows in no other way.
    """
    (file,) = saved.files
    if stamp(file.path) == file.stamp:
        return saved
    scanned = scan(file.path)
    if scanned.rows < saved.rows:
        raise SparkfeatError(
            f"{file.path} was written with {saved.rows:,} records, but has {scanned.rows:,}. "
            f"Restore it. If it was replaced on purpose, delete {document}."
        )
    return scanned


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


def _depth_for(readers: Sequence[Feature], column: str, shape: Shape) -> int | None:
    """0 if all the features can read the column as a scalar, else 1 if they can read it as a list, else None."""
    for depth in (0, 1):
        type_ = type_name(shape.type(depth))
        if all(reads(feature, column, type_) for feature in readers):
            return depth
    return None


def kind_of(type_: pa.DataType) -> str | None:
    """The kind of Feature that holds values of this type."""
    return _KIND_OF_STEM.get(stem(type_name(type_)))


def columns_of(schema: pa.Schema) -> Callable[[Key], str | None]:
    """Returns a function that gives the schema's column for a feature, or None if it has none."""
    names = set(schema.names)
    apart = names | {STEPS_PREFIX + field.name for field in schema if field.metadata == _CONTEXT_ONLY}

    def column(key: Key) -> str | None:
        prefixed = STEPS_PREFIX + key.name
        name = prefixed if key.has_steps and prefixed in apart else key.name
        return name if name in names else None

    return column


def check_schema(schema: pa.Schema) -> pa.Schema:
    """Returns `schema`, if it is an Arrow schema with distinct names and types that TFRecord can hold."""
    if not isinstance(schema, pa.Schema):
        raise SparkfeatError(f"schema must be a pyarrow.Schema, but is {schema!r}. Make one with pyarrow.schema.")
    require_columns(schema.names, schema.names, "the schema")
    for column in schema:
        Shape.named(column.name, type_name(column.type))
    return schema
