"""One Parquet file: what its footer says, and the reading of a row group with it.

`inspect_file` reads the footer once, and gives a `File` and its `Group`s. They are small, so they travel to workers and
executors, where `read_group` reads the rows. The rest deals with what writers put in a file: fields of structs,
encrypted columns, and dates in Spark's legacy calendar.
"""

import functools
import inspect
import re
import threading
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkfeat.columns.arrays import Path, plain_table, schema_fields, spark_intervals
from sparkfeat.columns.marks import marked_in_footer
from sparkfeat.columns.types import TIMES, element, is_list, plain_type, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import changed_at, open_arrow
from sparkfeat.storage.paths import Location
from sparkfeat.storage.remote import RemotePath

FEW_ROWS = 16_384  # A row group of so many rows, or fewer, is small.

_TRAILER_BYTES = 8  # A file ends with its footer's length and "PAR1".
_SMALL_DICTIONARY_BYTES = 64 << 10
_LONG_TEXT_BYTES = 64
_LARGE_TEXT_BYTES = 16 << 20
_KEPT_FOOTER_BYTES = 64 << 20
_OPTIONS: dict[str, Any] = {"coerce_int96_timestamp_unit": "us", "buffer_size": 1 << 16, "pre_buffer": False}
if "page_checksum_verification" in inspect.signature(pq.ParquetFile).parameters:
    _OPTIONS["page_checksum_verification"] = True

_WITH_KEYS = "Read it with a Spark that has the keys, and give the DataFrame in place of the path."

_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15, in days from 1970.
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_FIRST_SAFE_TIME = np.datetime64("1900-01-01")  # Before it, the two calendars' zones differ too.

_Stamp = tuple[int, int]  # A file's size, and the CRC-32 of its footer.


@dataclass(frozen=True)
class File:
    """What a footer says about one Parquet file. Its columns are spelled as the table spells them."""

    path: Location
    stamp: _Stamp
    changed_at: int
    schema: pa.Schema  # With plain types in place of views.
    partitions: dict[str, str | None] = field(default_factory=dict)
    row_groups: int = 0
    has_views: bool = False
    has_encryption: bool = False  # In any column, also one that is not wanted.
    legacy: frozenset[str] = frozenset()  # See `legacy_kinds`.
    int96: set[str] = field(default_factory=set)  # Such columns are instants, but pyarrow gives them no zone.
    intervals: set[str] = field(default_factory=set)  # Spark stores a day-time interval as plain microseconds.
    encrypted: set[str] = field(default_factory=set)
    outcomes: set[str] = field(default_factory=set)  # Those that are marked outside `schema`, by Spark or pandas.
    varied: set[str] = field(default_factory=set)  # The columns that have no small dictionary in some row group.
    # For each column whose rows share a few long texts, Parquet's path of the text.
    repeated: dict[str, str] = field(default_factory=dict)
    stored_names: dict[str, str] = field(default_factory=dict)  # Where the file spells a name in another case.
    # The path of each struct field that is read by its dotted name, as the file spells it. `schema` lists them too.
    fields: dict[str, Path] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [*(name for name in self.schema.names if name not in self.partitions), *self.partitions]

    def type(self, column: str) -> pa.DataType:
        if column in self.intervals:
            return pa.duration("us")
        stored = self.schema.field(column).type
        return TIMES["timestamp"] if column in self.int96 and pa.types.is_timestamp(stored) else stored


@dataclass(frozen=True)
class Group:
    """One row group of a file."""

    file: File
    index: int
    rows: int
    sizes: dict[str, int]  # The decoded bytes of each column that may be read.

    @property
    def is_small(self) -> bool:
        """Whether it is quicker to read it at once than to set up a stream."""
        return self.rows <= FEW_ROWS and sum(self.sizes.values()) <= _LARGE_TEXT_BYTES


def inspect_file(
    path: Location, partitions: dict[str, str | None], wanted: Collection[str] | None
) -> tuple[File, list[Group]]:
    """Reads a footer, and describes the file and those of its row groups that have rows.

    `wanted` are the columns that may be read, in lower case, or None for all.
    """
    time = changed_at(path)
    with open_arrow(path) as source:
        footer, stamp = _read_footer(source)
    reader = open_file(pa.BufferReader(footer), path)
    _FETCHED.keep(path, stamp, footer)
    metadata = reader.metadata
    roots = tuple(names[0] for names in reader.reader.column_paths)
    has_encryption = len(footer) > metadata.serialized_size + _TRAILER_BYTES  # Such a file signs its footer.
    schema = reader.schema_arrow
    if wanted and not has_encryption:
        schema = _with_null_structs(schema, metadata, roots, wanted)
    columns = _columns(_serialized(schema), roots, None if wanted is None else frozenset(wanted))
    encrypted = set()
    if has_encryption:
        with open_arrow(path) as source:
            whole = open_file(source, path)
            encrypted = {name for leaf, name in columns.leaves if is_encrypted(whole, leaf)}
    # `metadata.schema` is a reference cycle, which would keep every footer in memory.
    parquet_schema = pq.ParquetSchema(metadata)
    file = File(
        path,
        stamp,
        time,
        columns.schema,
        partitions,
        row_groups=metadata.num_row_groups,
        has_views=columns.has_views,
        has_encryption=has_encryption,
        legacy=legacy_kinds(metadata.metadata),
        int96={name for leaf, name in columns.times if parquet_schema.column(leaf).physical_type == "INT96"},
        intervals=set(spark_intervals(metadata.metadata)),
        encrypted=encrypted,
        outcomes=marked_in_footer(metadata.metadata),
        fields=columns.paths,
    )
    # pyarrow aborts the process if it is asked to describe an encrypted column chunk.
    leaves = [(leaf, name) for leaf, name in columns.leaves if name not in encrypted]
    groups = []
    for index in range(file.row_groups):
        row_group = metadata.row_group(index)
        if row_group.num_rows:
            groups.append(Group(file, index, row_group.num_rows, _measure(file, row_group, leaves)))
    return file, groups


def open_file(source: Any, path: object, options: Mapping[str, Any] = _OPTIONS) -> pq.ParquetFile:
    """Parses the footer in `source`. `path` names the file in errors."""
    try:
        return pq.ParquetFile(source, **options)
    except (pa.ArrowInvalid, OSError) as error:
        if "Unrecognized type" in str(error):  # In the Arrow schema that the writer stored.
            raise SparkfeatError(
                f"{path} has a column of a type that pyarrow {pa.__version__} is too old to read, such as string_view "
                "or list_view. Install pyarrow 18 or later, or read it with Spark and give the DataFrame."
            ) from None
        if "encrypted" in str(error):
            raise SparkfeatError(f"{path} is encrypted. {_WITH_KEYS}") from None
        raise


def is_encrypted(reader: pq.ParquetFile, leaf: int) -> bool:
    """Tries to read one value of a leaf column, since pyarrow has no other way to tell."""
    try:
        next(reader.reader.iter_batches(1, range(reader.num_row_groups), [leaf], use_threads=False), None)
    except OSError as error:
        if "decrypt" not in str(error):
            raise
        return True
    return False


def refuse_encrypted(path: object, encrypted: set[str], columns: Iterable[str]) -> None:
    if names := encrypted.intersection(columns):
        raise SparkfeatError(f"{path} has the encrypted column {min(names)!r}. {_WITH_KEYS}")


def _measure(file: File, row_group: pq.RowGroupMetaData, leaves: list[tuple[int, str]]) -> dict[str, int]:
    """Returns the decoded size of each column in a row group, and adds to the file's `varied` and `repeated`."""
    sizes: dict[str, int] = {}
    for leaf, name in leaves:
        chunk = row_group.column(leaf)
        size, values = chunk.total_uncompressed_size, chunk.num_values
        sizes[name] = sizes.get(name, 0) + max(size, 8 * values)
        dictionary_start = chunk.dictionary_page_offset
        dictionary_bytes = chunk.data_page_offset - dictionary_start if dictionary_start else 0
        if not dictionary_start or dictionary_bytes > _SMALL_DICTIONARY_BYTES:
            file.varied.add(name)
        may_be_large = size * values > _LARGE_TEXT_BYTES
        if dictionary_start and may_be_large and _may_repeat_long_text(chunk, dictionary_bytes):
            file.repeated[name] = chunk.path_in_schema
    return sizes


class _Columns(NamedTuple):
    schema: pa.Schema  # With the wanted fields of structs.
    paths: dict[str, Path]  # Of those fields.
    leaves: list[tuple[int, str]]  # The index of each of Parquet's leaf columns that may be read, and its column.
    times: list[tuple[int, str]]  # Those that may hold times.
    has_views: bool


@functools.lru_cache(maxsize=8)
def _columns(serialized_schema: bytes, roots: tuple[str, ...], wanted: frozenset[str] | None) -> _Columns:
    """What follows from a file's schema alone. It is cached, because thousands of files may have one schema.

    `roots` has the column that each leaf lies in.
    """
    stored = _deserialized(serialized_schema)
    fields = wanted_fields(stored, wanted or ())
    paths = {name: path for name, (path, _) in fields.items()}
    plain = [column.with_type(plain_type(column.type)) for column in stored]
    schema = _shared(pa.schema([*plain, *(pa.field(name, type_) for name, (_, type_) in fields.items())]))
    leaves = [(leaf, name) for leaf, name in enumerate(roots) if wanted is None or name.lower() in wanted]
    leaves += leaves_of_fields(stored, paths)
    with_times = {column.name for column in schema if re.search("timestamp|extension", str(column.type))}
    times = [(leaf, name) for leaf, name in leaves if name in with_times]
    return _Columns(schema, paths, leaves, times, has_views=plain != list(stored))


def has_values(file: File, column: str) -> bool:
    """False only if the footer's statistics show that a plain column is null in every row."""
    metadata = _metadata(file.path, file.stamp)
    paths = [leaf.path for leaf in pq.ParquetSchema(metadata)]
    stored_name = file.stored_names.get(column, column)
    return stored_name not in paths or column in file.encrypted or not _is_all_null(metadata, paths.index(stored_name))


def _is_all_null(metadata: pq.FileMetaData, leaf: int) -> bool:
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (row_group.column(leaf) for row_group in row_groups if row_group.num_rows)
    return all(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks)


def renamed(file: File, groups: list[Group], names: Mapping[str, str]) -> tuple[File, list[Group]]:
    """Renames columns to the table's spelling. `names` maps the file's spelling to the table's."""

    def rename(name: str) -> str:
        return names.get(name, name)

    file = replace(
        file,
        schema=_shared(pa.schema(column.with_name(rename(column.name)) for column in file.schema)),
        partitions={rename(name): text for name, text in file.partitions.items()},
        int96=set(map(rename, file.int96)),
        intervals=set(map(rename, file.intervals)),
        encrypted=set(map(rename, file.encrypted)),
        outcomes=set(map(rename, file.outcomes)),
        varied=set(map(rename, file.varied)),
        repeated={rename(name): path for name, path in file.repeated.items()},
        stored_names={new: old for old, new in names.items()},
    )
    renamed_groups = []
    for group in groups:
        sizes = {rename(name): size for name, size in group.sizes.items()}
        renamed_groups.append(replace(group, file=file, sizes=sizes))
    return file, renamed_groups


def read_group(group: Group, columns: list[str], dictionaries: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Yields batches of at most `rows`, unless the file has changed since it was inspected.

    The names are spelled as in the file, and `dictionaries` stay dictionary-encoded.
    """
    file = group.file
    options = {"read_dictionary": dictionaries, **_OPTIONS}
    if group.is_small:
        options["buffer_size"] = 0
    if isinstance(file.path, RemotePath):  # A few large requests, and not one for each page.
        options |= {"pre_buffer": True, "buffer_size": 0}
    with open_arrow(file.path) as source:
        # A local file with one row group parses its footer as it opens. That is quicker than through the cache.
        is_read_once = file.row_groups == 1 and not isinstance(file.path, RemotePath)
        is_untouched = source.size() == file.stamp[0] and changed_at(file.path) == file.changed_at
        if (is_read_once or not is_untouched) and _read_footer(source)[1] != file.stamp:
            raise _changed()
        metadata = None if is_read_once else _metadata(file.path, file.stamp)
        reader = pq.ParquetFile(source, metadata=metadata, **options)
        # In pyarrow 14, `read_row_group` looks at columns that it was not asked for, and fails if one is encrypted.
        if group.is_small and group.rows <= rows and columns and not file.has_encryption:
            batches = reader.read_row_group(group.index, columns, use_threads=False).to_batches()
        else:
            batches = reader.iter_batches(rows, [group.index], columns, use_threads=False)
        yield from map(plain_table, batches) if file.has_views else batches


class _FooterCache:
    """A cache of unparsed footers from stores. Without it, each shuffled row group would fetch its footer again."""

    def __init__(self) -> None:
        self._footers: OrderedDict[tuple[Location, _Stamp], bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, path: Location, stamp: _Stamp) -> bytes | None:
        return self._footers.get((path, stamp))

    def keep(self, path: Location, stamp: _Stamp, footer: bytes) -> None:
        with self._lock:
            if isinstance(path, RemotePath) and (path, stamp) not in self._footers:
                self._footers[path, stamp] = footer
                self._size += len(footer)
            while self._size > _KEPT_FOOTER_BYTES:
                self._size -= len(self._footers.popitem(last=False)[1])


_FETCHED = _FooterCache()


@functools.lru_cache(maxsize=32)
def _metadata(path: Location, stamp: _Stamp) -> pq.FileMetaData:
    """The parsed footer. It is cached, because parsing it for each row group would take quadratic time."""
    footer = _FETCHED.get(path, stamp)
    if footer is None:
        with open_arrow(path) as source:
            footer, current_stamp = _read_footer(source)
        if current_stamp != stamp:
            raise _changed()
        _FETCHED.keep(path, stamp, footer)
    return pq.read_metadata(pa.BufferReader(footer))


def _read_footer(source: pa.NativeFile) -> tuple[bytes, _Stamp]:
    """Returns the footer with its trailer, and the stamp. An encrypted footer ends in "PARE"."""
    size = source.size()
    trailer = source.read_at(min(size, _TRAILER_BYTES), max(size - _TRAILER_BYTES, 0))
    length = len(trailer)
    if trailer.endswith((b"PAR1", b"PARE")):
        length = min(int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES, size)
    footer = source.read_at(length, size - length)
    return footer, (size, zlib.crc32(footer))


def _may_repeat_long_text(chunk: pq.ColumnChunkMetaData, dictionary_bytes: int) -> bool:
    """Whether a column chunk may be a few long texts that become very large once decoded.

    A footer gives no decoded size. But b bits a row can tell only 2 ** b texts apart, and those fill the dictionary.
    """
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.num_values:
        return False
    bits = 8 * (chunk.total_compressed_size - dictionary_bytes) / chunk.num_values
    length = chunk.total_uncompressed_size / 2 ** min(bits, 64)
    return length > _LONG_TEXT_BYTES and length * chunk.num_values > _LARGE_TEXT_BYTES


def _changed() -> SparkfeatError:
    return SparkfeatError("The file has changed since it was listed. Restore it, or start again.")


def _shared(schema: pa.Schema) -> pa.Schema:
    """One object for the equal schemas of thousands of files. Unlike `==`, it tells the ids of fields apart."""
    return _deserialized(_serialized(schema))


def _serialized(schema: pa.Schema) -> bytes:
    return bytes(schema.remove_metadata().serialize())


@functools.lru_cache(maxsize=16)
def _deserialized(schema: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(schema))


def wanted_fields(schema: pa.Schema, wanted: Collection[str]) -> dict[str, tuple[Path, pa.DataType]]:
    """The path and type of the struct fields whose dotted names, in lower case, are in `wanted` and name no column.

    pandas stores a struct that is null in every row with the null type, so the file shows none of its fields. Any
    field of it is null too, and has the path of that column.
    """
    missing = {name for name in wanted if "." in name}.difference(name.lower() for name in schema.names)
    if not missing:
        return {}
    fields = schema_fields(schema)
    found = {name: field for name, field in fields.items() if name.lower() in missing}
    missing.difference_update(name.lower() for name in found)
    for path, type_ in [*(((column.name,), plain_type(column.type)) for column in schema), *fields.values()]:
        if element(type_name(type_)) == "null":
            prefix = ".".join(path).lower() + "."
            found |= {name: (path, type_) for name in sorted(missing) if name.startswith(prefix)}
    return found


def _with_null_structs(
    schema: pa.Schema, metadata: pq.FileMetaData, roots: Sequence[str], wanted: Collection[str]
) -> pa.Schema:
    """Gives the null type to each column of null doubles that has wanted fields. pandas stores a struct of NaNs so."""
    structs = {name.partition(".")[0] for name in wanted if "." in name}
    for index, column in enumerate(schema if structs else ()):
        is_double = column.name.lower() in structs and pa.types.is_float64(column.type)
        if is_double and _is_all_null(metadata, roots.index(column.name)):
            schema = schema.set(index, column.with_type(pa.null()))
    return schema


def leaves_of_fields(schema: pa.Schema, paths: Mapping[str, Path]) -> list[tuple[int, str]]:
    """The index of each of Parquet's leaf columns that lies in one of these fields, with the field's name."""
    if not paths:
        return []
    leaves = [leaf for column in schema for leaf in _leaves((column.name,), column.type)]
    found = []
    for name, path in paths.items():
        found += [(index, name) for index, leaf in enumerate(leaves) if leaf[: len(path)] == path]
    return found


def name_to_read(file: File, path: Path) -> str:
    """What pyarrow must be asked for. Writers differ in the names inside a list, so a list is read whole."""
    table_names = {stored: name for name, stored in file.stored_names.items()}
    type_ = file.type(table_names.get(path[0], path[0]))
    for depth, name in enumerate(path[1:], 1):
        if not pa.types.is_struct(type_):
            return ".".join(path[:depth])
        type_ = type_.field(name).type
    return ".".join(path)


def _leaves(path: Path, type_: pa.DataType) -> Iterator[Path]:
    type_ = getattr(type_, "storage_type", type_)
    if not type_.num_fields:
        yield path
    for child in map(type_.field, range(type_.num_fields)):
        yield from _leaves((*path, child.name) if pa.types.is_struct(type_) else path, child.type)


def legacy_kinds(metadata: Mapping[bytes, bytes] | None) -> frozenset[str]:
    """Tells from a footer's metadata which times use the legacy calendar: "int96", "others", both or neither.

    Spark 2, and the LEGACY rebase mode of later ones, store a day before 1582-10-15 in the Julian calendar. Arrow is
    Gregorian throughout, and would read 1500-01-01 as 1500-01-10.
    """
    keys = metadata or {}
    version = tuple(keys.get(b"org.apache.spark.version", b"9").split(b".")[:2])
    is_before_spark_3 = version[0] in (b"1", b"2")
    kinds = set()
    if is_before_spark_3 or b"org.apache.spark.legacyDateTime" in keys:
        kinds.add("others")
    if is_before_spark_3 or version == (b"3", b"0") or b"org.apache.spark.legacyINT96" in keys:
        kinds.add("int96")
    return frozenset(kinds)


def rebased(values: pa.Array, column: str, legacy: frozenset[str], is_int96: bool) -> pa.Array:
    """Converts legacy dates as Spark does. It refuses early dates in lists, and early times, which need a zone."""
    if pa.types.is_date32(values.type):
        return _from_julian(values) if "others" in legacy else values
    flat = values
    while is_list(flat.type):
        flat = flat.flatten()
    is_date = pa.types.is_date32(flat.type)
    kind = "int96" if is_int96 and not is_date else "others"
    if (is_date or pa.types.is_timestamp(flat.type)) and kind in legacy:
        times = flat.drop_null().to_numpy(zero_copy_only=False)
        first_safe = np.datetime64(_FIRST_GREGORIAN_DAY, "D") if is_date else _FIRST_SAFE_TIME
        if (times < first_safe).any():
            raise SparkfeatError(
                f"Column {column!r} holds {times.min()} in Spark's legacy calendar, which only Spark reads exactly. "
                "Give the DataFrame in place of the path, or write the file again with the rebase mode CORRECTED."
            )
    return values


def _from_julian(dates: pa.Array) -> pa.Array:
    """The same year, month and day in the Gregorian calendar."""
    days = dates.cast(pa.int32()).fill_null(0).to_numpy().astype(np.int64)
    is_early = days < _FIRST_GREGORIAN_DAY
    if not is_early.any():
        return dates
    # Years are counted from March, so that a leap day is the last of its year.
    elapsed = days - _JULIAN_MARCH_OF_YEAR_0
    year = (4 * elapsed + 3) // 1461
    march = ((year - 1970) * 12 + 2).astype("datetime64[M]")
    first_of_march = march.astype("datetime64[D]").astype(np.int64)
    day_of_year = elapsed - 1461 * year // 4
    gregorian = np.where(is_early, first_of_march + day_of_year, days)
    return pc.if_else(dates.is_valid(), pa.array(gregorian.astype(np.int32)).cast(pa.date32()), None)
