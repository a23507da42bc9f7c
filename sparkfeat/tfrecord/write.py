"""Writes Arrow rows as TFRecord files.

`Encoder` builds the messages that `decode` describes from the inside out, a whole column at a time. `write_file` frames
them, and returns the catalog to save beside the file.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_array, column_names, name_list, null_mask, read_columns, rechunk
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.types import element, is_list, is_vector, stem, type_name
from sparkfeat.errors import SparkfeatError, one_of, require_columns, warn
from sparkfeat.storage.files import write_whole, writing_whole
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.tfrecord import wire
from sparkfeat.tfrecord.catalog import FORMAT, STEPS_PREFIX, Block, Catalog, File, Shape, kind_of, schema_beside
from sparkfeat.tfrecord.decode import KINDS, MAX_FEATURES, Key
from sparkfeat.tfrecord.frames import CHUNK_BYTES, MAX_RECORD_BYTES, framed, too_large
from sparkfeat.tfrecord.wire import FIRST, SECOND

_TAGS = {kind: tag for tag, kind in KINDS.items()}
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def write_table(
    table: Any, path: PathLike, *, sequence_columns: Collection[str] = (), compression: str | None = None
) -> None:
    """Writes a table as one TFRecord file, with a record for each row, without TensorFlow.

    It needs the `tfrecord` extra. The schema is saved beside the file, so that `read_table` restores the columns'
    order and types. Integers, booleans, dates and timestamps are stored as int64, and text as bytes. Doubles and
    Vectors are rounded to float32, with a warning if that changes a value. A null is an absent feature.

    Args:
        table: An Arrow table, a pandas DataFrame (its index is left out), a dict of lists or a list of dicts.
        path: The file to write. A file that is already there is replaced.
        sequence_columns: The list columns to store as feature lists, with a `Feature` for each value. Nested lists
            are always stored as feature lists.
        compression: "gzip" or "zlib". None means gzip if the name ends in `.gz`, and otherwise no compression.

    Raises:
        SparkfeatError: For what TFRecord cannot hold, such as decimals, structs, maps, a null among a list's values,
            or a column of whole doubles, such as ids, that float32 would change.

    Example:
        >>> from sparkfeat.tfrecord import read_table, write_table
        >>> table = {"id": [1, 2], "levels": [[5, 6], [7]]}
        >>> write_table(table, "events.tfrecord.gz", sequence_columns=["levels"])
        >>> read_table("events.tfrecord.gz").to_pydict()
        {'id': [1, 2], 'levels': [[5, 6], [7]]}
    """
    file = locate(path)
    if file.is_dir():
        raise SparkfeatError(f"{file} is a folder. Give write_table the name of a file.")
    names = column_names(table)
    require_columns(names, names)
    if not isinstance(table, pa.Table):
        columns = read_columns(table, names)
        table = pa.table({str(name): _with_nan(table, name, values) for name, values in columns.items()})
    encoder = Encoder({field.name: type_name(field.type) for field in table.schema}, sequence_columns)
    compression = check_compression(compression or ("gzip" if file.suffix == ".gz" else None))
    catalog = write_file(file, encoder, table.to_batches(), compression, is_whole_table=True)
    write_whole(schema_beside(file), FORMAT.dump(catalog.to_json()))
    encoder.rounding.warn()


class Encoder:
    """Encodes rows as records, and learns from those rows the shapes to save beside them."""

    def __init__(self, types: Mapping[str, str], sequence_columns: Collection[str]) -> None:
        stepped = name_list(sequence_columns)
        require_columns(stepped, types)
        if not 0 < len(types) <= MAX_FEATURES:
            raise SparkfeatError(f"The table must have 1 to {MAX_FEATURES:,} columns, but has {len(types):,}.")
        self.rounding = Rounding()
        self.shapes: dict[Key, Shape] = {}
        self._columns: dict[str, Key] = {}
        for column, type_ in types.items():
            shape = _shape(column, type_, column in stepped)
            has_steps = column in stepped or shape.depth == 2
            plain = column.removeprefix(STEPS_PREFIX)
            key = Key(plain if has_steps and plain in types else column, has_steps)
            if key in self.shapes:
                raise SparkfeatError(f"Column {column!r} would be stored as the feature list {plain!r}. Rename it.")
            self._columns[column] = key
            self.shapes[key] = shape

    def encode(self, rows: pa.Table | pa.RecordBatch) -> pa.LargeBinaryArray:
        """Returns a serialized Example or SequenceExample for each row."""
        maps: dict[int, list[pa.Array]] = {FIRST: [], SECOND: []}
        for column, key in self._columns.items():
            values = _plain(as_array(rows[column], column), column)
            self._update_shape(key, values)
            if values.null_count < len(values):
                encode_values = self._feature_lists if key.has_steps else self._features
                contents = encode_values(values, column)
                name = wire.wrapped(FIRST, pa.array([key.name.encode()], pa.large_binary()))[0].as_py()
                entries = wire.wrapped(FIRST, wire.joined(name, wire.wrapped(SECOND, contents)))
                maps[SECOND if key.has_steps else FIRST].append(entries.fill_null(b""))
        nothing = pa.repeat(pa.scalar(b"", pa.large_binary()), rows.num_rows)
        fields = [wire.wrapped(FIRST, wire.joined(nothing, *maps[FIRST]))]
        if maps[SECOND]:
            fields.append(wire.wrapped(SECOND, wire.joined(nothing, *maps[SECOND])))
        records = wire.joined(*fields)
        longest = pc.max(pc.binary_length(records)).as_py()
        if longest > MAX_RECORD_BYTES:
            raise SparkfeatError(f"A row cannot be one record: {too_large(longest)}")
        return records

    def _update_shape(self, key: Key, values: pa.Array) -> None:
        longest = pc.max(pc.list_value_length(values)).as_py() if is_list(values.type) else None
        seen = Shape("null", depth=0, has_gaps=bool(values.null_count), has_several=(longest or 0) > 1)
        self.shapes[key] = self.shapes[key].merged(seen) or self.shapes[key]

    def _feature_lists(self, lists: pa.Array, column: str) -> pa.LargeBinaryArray:
        """A FeatureList message for each row, or null."""
        steps = _plain(lists.flatten(), column)
        if len(steps) > wire.MAX_PARTS:
            raise _too_many(column)
        if not is_list(steps.type):
            _refuse_nulls(steps, column)
        return _by_list(lists, wire.wrapped(FIRST, self._features(steps, column).fill_null(b"")))

    def _features(self, values: pa.Array, column: str) -> pa.LargeBinaryArray:
        """A Feature message for each value or list, or null."""
        flat = _plain(values.flatten(), column) if is_list(values.type) else values.drop_null()
        _refuse_nulls(flat, column)
        if pa.types.is_null(flat.type):
            if values.null_count == len(values):
                return pa.nulls(len(values), pa.large_binary())
            raise SparkfeatError(
                f"Column {column!r} has only empty lists, of no type, and TFRecord needs one. "
                "Cast the column to the type that it has in your other data."
            )
        kind = str(kind_of(flat.type))
        if kind == "bytes":
            lists = _by_list(values, wire.wrapped(FIRST, flat.cast(pa.large_binary())))
        else:
            if kind == "float":
                packed = _with_nulls(values, wire.binary(4 * _row_offsets(values), self._floats(flat, column)))
            else:
                packed = _by_list(values, wire.varints(_integers(flat, column)))
            lists = pc.if_else(pc.equal(pc.binary_length(packed), 0), packed, wire.wrapped(FIRST, packed))
        if kind != "float" and len(flat) > wire.MAX_PARTS:
            raise _too_many(column)
        return wire.wrapped(_TAGS[kind], lists)

    def _floats(self, values: pa.Array, column: str) -> np.ndarray:
        """Casts to float32. It notes what this rounds, and refuses a value that overflows."""
        numbers = values.to_numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = numbers.astype(np.float32, copy=False)
        if narrow is numbers:
            return narrow
        changed = np.flatnonzero((narrow != numbers) & ~np.isnan(numbers))
        huge = changed[np.isinf(narrow[changed])]
        if len(huge):
            raise SparkfeatError(
                f"Column {column!r} holds {numbers[huge[0]]}, which is too large for TFRecord's float32. "
                "Scale the column, or store it as text."
            )
        self.rounding.update(column, numbers, numbers[changed])
        return narrow


@dataclass
class Rounding:
    """What float32 did to the columns of doubles. It holds JSON values, so that a task can report it.

    float32 keeps 7 digits. That suits a measurement, but it merges ids and times above 2^24. pandas makes doubles of
    those when one is null, and they show themselves in that the column has no fraction.
    """

    changed: dict[str, float] = field(default_factory=dict)  # A value of each column that changed.
    large: dict[str, float] = field(default_factory=dict)  # Such a value that could be an int64.
    has_fraction: dict[str, bool] = field(default_factory=dict)  # True for each column that has one.

    @classmethod
    def merged(cls, parts: Iterable["Rounding"]) -> "Rounding":
        whole = cls()
        for part in parts:
            whole.changed |= part.changed
            whole.large |= part.large
            whole.has_fraction |= part.has_fraction
        return whole

    def update(self, column: str, numbers: np.ndarray, changed: np.ndarray) -> None:
        """`changed` are those of the numbers that float32 rounds."""
        if (np.floor(numbers) < numbers).any():
            self.has_fraction[column] = True
        if len(changed):
            self.changed.setdefault(column, float(changed[0]))
        integers = changed[np.abs(changed) <= 2.0**64]
        if len(integers):
            self.large.setdefault(column, float(integers[0]))

    def refuse_lost_ids(self) -> None:
        for column, value in self.large.items():
            if column not in self.has_fraction:
                raise SparkfeatError(
                    f"Column {column!r} holds whole numbers as doubles, which TFRecord would round to float32: "
                    f"{value:.0f} would become {float(np.float32(value)):.0f}. Cast ids and times to integers, in "
                    "pandas with astype('Int64'). Cast amounts to float32."
                )

    def warn(self) -> None:
        for column, value in self.changed.items():
            warn(
                f"Column {column!r} holds doubles, which TFRecord rounds to float32: {value!r} becomes "
                f"{float(np.float32(value))!r}. Cast the column to float32 if that is what you want."
            )


def write_file(
    path: Location,
    encoder: Encoder,
    batches: Iterable[pa.RecordBatch],
    compression: str | None,
    is_whole_table: bool = False,
) -> Catalog:
    """Writes the batches as one file, and returns its catalog. Only a whole table shows that a column holds ids."""
    blocks = []
    record = offset = 0
    deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
    with writing_whole(path) as file:
        for rows in rechunk(batches, CHUNK_BYTES):
            content = framed(encoder.encode(rows))
            file.write(deflater.compress(content) if deflater else content)
            blocks.append(Block(record, offset, rows.num_rows, rows.nbytes))
            record += rows.num_rows
            offset += len(content)
        if is_whole_table:
            encoder.rounding.refuse_lost_ids()
        if deflater:
            file.write(deflater.flush())
        schema_beside(path).unlink(missing_ok=True)  # After a kill, no schema is better than the old file's.
    return Catalog(dict(encoder.shapes), [File.of(path, blocks)], record)


def check_compression(compression: str | None) -> str | None:
    return None if compression is None else one_of("compression", compression, _WINDOW_BITS)


def _with_nan(table: Any, name: str, values: pa.Array) -> pa.Array:
    """Restores the NaNs that `read_columns` took for nulls. Only a whole cell of a pandas frame stays null."""
    is_nested = is_list(values.type)
    has_floats = stem(element(type_name(values.type))) == "float"
    is_pandas = hasattr(table, "isna")
    if not has_floats or (is_pandas and not is_nested):
        return values
    cells = [row[name] for row in table] if isinstance(table, list | tuple) else table[name]
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return values
    if is_nested:
        cells = [cell if is_there else None for cell, is_there in zip(cells, ~null_mask(values), strict=True)]
    try:
        return pa.array(cells, values.type, from_pandas=False)
    except (pa.ArrowException, TypeError, ValueError):  # Such as Vectors, which pyarrow does not know.
        return values


def _shape(column: str, type_: str, is_stepped: bool) -> Shape:
    """The shape in which a column of this type is stored."""
    shape = Shape.named(column, type_)
    if is_stepped and not shape.depth and shape.element != "null":
        raise SparkfeatError(f"Column {column!r} holds {type_}, not lists. Take it out of sequence_columns.")
    element = "float32" if shape.kind == "float" else shape.element
    return replace(shape, element=element, depth=max(shape.depth, int(is_stepped)))


def _plain(values: pa.Array, column: str) -> pa.Array:
    """Decodes a dictionary, and turns Vectors into lists."""
    if pa.types.is_dictionary(values.type):
        return values.dictionary_decode()
    if not is_vector(values.type):
        return as_array(values, column)
    missing = null_mask(values)
    matrix = read_matrix(values, column)[~missing]
    offsets = np.append(0, np.cumsum(~missing)) * matrix.shape[1]
    return pa.LargeListArray.from_arrays(offsets, matrix.ravel(), mask=pa.array(missing))


def _integers(values: pa.Array, column: str) -> np.ndarray:
    """The values as int64: days for dates, and microseconds for timestamps."""
    try:
        if pa.types.is_date(values.type):
            values = values.cast(pa.date32()).cast(pa.int32())
        elif pa.types.is_timestamp(values.type):
            values = values.cast(pa.timestamp("us", values.type.tz))
        return values.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid as error:
        raise SparkfeatError(
            f"Column {column!r} does not fit TFRecord's int64, in which a timestamp is microseconds ({error}). "
            "Round the column, or store it as text."
        ) from None


def _row_offsets(values: pa.Array) -> np.ndarray:
    """Where each row's values start and end, among all that are not in a null row."""
    has_lists = is_list(values.type)
    sizes = pc.list_value_length(values).fill_null(0) if has_lists else values.is_valid().cast(pa.int8())
    return np.append(0, np.cumsum(sizes.to_numpy(), dtype=np.int64))


def _by_list(values: pa.Array, parts: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Joins the parts of each row of `values`."""
    offsets = np.frombuffer(parts.buffers()[1], np.int64, len(parts) + 1, 8 * parts.offset)
    return _with_nulls(values, wire.binary(offsets[_row_offsets(values)], parts.buffers()[2] or b""))


def _with_nulls(values: pa.Array, contents: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Makes `contents` null wherever `values` is."""
    return pc.if_else(values.is_valid(), contents, None) if values.null_count else contents


def _too_many(column: str) -> SparkfeatError:
    return SparkfeatError(f"A row of column {column!r} cannot be written: {wire.TOO_MANY}")


def _refuse_nulls(values: pa.Array, column: str) -> None:
    if values.null_count:
        raise SparkfeatError(
            f"Column {column!r} has a null inside a list, which TFRecord cannot hold. "
            "Fill such nulls, with NaN if they are floats, or take them out."
        )
