"""Reads TFRecord files into Arrow.

`decode` gives each feature as the lists that the records store. `_to_batch` turns those into the columns of a schema,
such as scalars, dates or text, and refuses any conversion that would lose something.
"""

import bisect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import name_list, null_mask
from sparkfeat.columns.types import is_list
from sparkfeat.errors import SparkfeatError, listed, require_columns, warn
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.tfrecord.catalog import (
    STEPS_PREFIX,
    Block,
    Catalog,
    File,
    check_schema,
    columns_of,
    find_files,
    kind_of,
    open_catalog,
    stamp,
)
from sparkfeat.tfrecord.decode import Key, Wanted, decode, decode_file
from sparkfeat.tfrecord.frames import CHUNK_BYTES, Place, read_chunks

_CONVERSION_ERRORS = (ValueError, TypeError, pa.ArrowException)


def read_table(path: PathLike, *, schema: pa.Schema | None = None, columns: Sequence[str] | None = None) -> pa.Table:
    """Reads TFRecord files of `Example` or `SequenceExample` into an Arrow table, without TensorFlow.

    It needs the `tfrecord` extra. Files that sparkfeat wrote come back with their saved columns and types. For other
    files, a context feature is a scalar if it always has one value and otherwise a list, and a feature list is a list
    of lists. Their values are float32, int64, and string or binary.

    Args:
        path: A file, a folder or a glob pattern. gzip and zlib are recognised by their content.
        schema: The columns and their types. A feature that it leaves out gives a warning. With None, the saved schema
            is used, or else one is worked out from the records.
        columns: The columns to read, in this order. The others are left out with no warning. None reads all.

    Returns:
        A table with a row for each record and a column for each feature. An absent feature is null.

    Raises:
        SparkfeatError: If a record is damaged, or a value does not fit its type. It names the file and the record.

    Example:
        >>> import pyarrow as pa
        >>> from sparkfeat.tfrecord import read_table, write_table
        >>> write_table({"id": [1, 2, 3], "tags": [["a"], [], None]}, "events.tfrecord")
        >>> read_table("events.tfrecord").to_pydict()
        {'id': [1, 2, 3], 'tags': [['a'], [], None]}
        >>> read_table("events.tfrecord", schema=pa.schema({"id": pa.float32()}), columns=["id"]).to_pydict()
        {'id': [1.0, 2.0, 3.0]}
    """
    root = locate(path)
    if schema is not None:
        batches = iter_batches(root, schema=schema, columns=columns)
        return pa.Table.from_batches(batches, select(schema, columns, root))
    catalog = Catalog()
    parts = []
    for file, saved in find_files(root).items():
        if saved:
            catalog.include(saved.only(among(columns)))
        for decoded in decode_file(file, among(columns)):
            if not saved:
                catalog.update(decoded)
            parts.append((decoded.chunk.place, len(decoded.chunk), decoded.features))
    schema = select(catalog.schema(), columns, root)
    return pa.Table.from_batches([_to_batch(*part, schema) for part in parts], schema)


def iter_batches(
    path: PathLike, *, schema: pa.Schema | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Streams TFRecord files as Arrow batches, holding a few megabytes or one record at a time.

    It follows the rules of `read_table`. With no schema given or saved, it first reads the files once to find one.

    Args:
        path: A file, a folder or a glob pattern. gzip and zlib are recognised by their content.
        schema: The columns and their types. A feature that it leaves out gives a warning. With None, the saved schema
            is used, or else one is worked out from the records.
        columns: The columns to read, in this order. The others are left out with no warning. None reads all.

    Returns:
        An iterator of record batches of one schema, with a row for each record, in the order of the files.

    Example:
        >>> from sparkfeat.tfrecord import iter_batches, write_table
        >>> write_table({"id": [1, 2, 3], "shop": ["a", "b", "a"]}, "events.tfrecord")
        >>> for batch in iter_batches("events.tfrecord", columns=["id"]):
        ...     print(batch.to_pydict())
        {'id': [1, 2, 3]}
    """
    root = locate(path)
    if schema is None:
        catalog = open_catalog(root, among(columns))
        paths = [file.path for file in catalog.files]
        schema = catalog.schema()
    else:
        catalogs = find_files(root)
        paths = list(catalogs)
        for saved in filter(None, catalogs.values()):
            saved.check_times(check_schema(schema))
    return _stream(paths, select(schema, columns, root), warns=columns is None)


def read_block(file: File, block: Block, schema: pa.Schema, chunk_bytes: int = CHUNK_BYTES) -> Iterator[pa.RecordBatch]:
    """Reads the records of one block, unless its file has changed since it was listed."""
    if stamp(file.path) != file.stamp:
        raise SparkfeatError(f"{file.path} has changed since it was listed. Restore it, or start again.")
    place = Place(file.path, block.record, block.offset)
    for chunk in read_chunks(place, min(chunk_bytes, CHUNK_BYTES), block.rows):
        for decoded in decode(chunk, _in_schema(schema)):
            yield _to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


def select(schema: pa.Schema, columns: Sequence[str] | None, root: Location) -> pa.Schema:
    """Checks a schema, and narrows it to `columns` if any are given."""
    check_schema(schema)
    if columns is None:
        return schema
    names = name_list(columns)
    require_columns(names, schema.names, str(root))
    return pa.schema(map(schema.field, names))


def among(columns: Sequence[str] | None) -> Wanted:
    """A test of whether a feature is needed for `columns`. None needs every feature.

    A context feature and a feature list of one name go together, because their columns' names depend on each other.
    """
    names = name_list(columns or ())
    wanted = {*names, *(str(name).removeprefix(STEPS_PREFIX) for name in names)}
    return lambda key: columns is None or key.name in wanted


def warn_of_left_out(keys: Iterable[Key], schema: pa.Schema, where: Location) -> None:
    is_read = _in_schema(schema)
    names = sorted({key.name for key in keys if not is_read(key)})
    if names:
        warn(f"{where} also has {listed(names)}, which the schema leaves out. Add them to it, or pass columns=.")


def _stream(paths: Sequence[Location], schema: pa.Schema, warns: bool) -> Iterator[pa.RecordBatch]:
    warned_of: set[Key] = set()
    for path in paths:
        for decoded in decode_file(path, _in_schema(schema)):
            if warns and not warned_of.issuperset(decoded.skipped):
                warn_of_left_out(set(decoded.skipped) - warned_of, schema, path)
                warned_of.update(decoded.skipped)
            yield _to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


def _in_schema(schema: pa.Schema) -> Wanted:
    column_of = columns_of(schema)
    return lambda key: column_of(key) is not None


def _to_batch(place: Place, rows: int, features: dict[Key, pa.ListArray], schema: pa.Schema) -> pa.RecordBatch:
    """Converts the decoded features of `rows` records, the first at `place`, into a batch of the schema."""
    column_of = columns_of(schema)
    by_column: dict[str | None, dict[bool, pa.ListArray]] = {}
    for key, lists in features.items():
        if lists.null_count < rows:
            by_column.setdefault(column_of(key), {})[key.has_steps] = lists
    columns = [_column(place, rows, by_column.get(field.name, {}), field) for field in schema]
    if not columns:  # The batch must still know its number of rows.
        return pa.record_batch([pa.nulls(rows)], ["_"]).select([])
    return pa.record_batch(columns, schema=schema)


def _column(place: Place, rows: int, stored: dict[bool, pa.ListArray], field: pa.Field) -> pa.Array:
    """Builds one column. `stored` maps `has_steps` to the lists that are stored in that way."""

    def refuse(row: int | np.integer, problem: str) -> SparkfeatError:
        return place.error(int(row), f"feature {field.name!r} {problem}")

    def convert(lists: pa.ListArray, has_steps: bool) -> pa.Array:
        return _reshaped(lists, has_steps, *_unnest(field.type)).cast(field.type)

    forms = []
    for has_steps, lists in stored.items():
        try:
            forms.append(convert(lists, has_steps))
        except _CONVERSION_ERRORS:
            row = _first_failure(partial(convert, has_steps=has_steps), lists)
            shown = _shown(lists[row : row + 1].flatten())
            raise refuse(row, f"holds {shown}, which is no {field.type}. Give it another type in schema=.") from None
    column = forms[0] if forms else pa.nulls(rows, field.type)
    if len(forms) > 1:
        in_first, in_second = (~null_mask(lists) for lists in stored.values())
        in_both = in_first & in_second
        if in_both.any():
            advice = f"Give a schema that has {STEPS_PREFIX + field.name!r} too."
            raise refuse(in_both.argmax(), f"is both a context feature and a feature list. {advice}")
        column = pa.concat_arrays(forms).take(np.arange(rows) + rows * in_second)
    if column.null_count and not field.nullable:
        raise refuse(np.argmax(column.is_null()), "is absent, but the schema allows no null. Make its field nullable.")
    return column


def _reshaped(lists: pa.ListArray, has_steps: bool, element: pa.DataType, depth: int) -> pa.Array:
    """Converts lists to `depth` levels of lists of `element`. Raises one of _CONVERSION_ERRORS on any loss."""
    if has_steps and depth == 2:
        return _with_values(lists, _reshaped(lists.flatten(), False, element, 1))
    if has_steps:
        steps = lists.flatten()
        if steps.null_count:
            raise ValueError
        lists = _with_values(lists, steps.flatten(), _offsets(steps)[_offsets(lists)])
    values = _converted(lists.flatten(), element)
    if depth == 2:  # A value a step.
        values = pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)
    if depth:
        return _with_values(lists, values)
    offsets = _offsets(lists)
    sizes = np.diff(offsets)
    if sizes.max(initial=0) > 1:
        raise ValueError
    if len(values) == len(lists):
        return values
    return values.take(pa.array(offsets[:-1], mask=sizes == 0))


def _converted(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """Casts stored values to a type of the same kind, or integers to floats. It raises on any loss."""
    if not len(values):
        return pa.nulls(0, type_)
    if pa.types.is_dictionary(type_):
        return _converted(values, type_.value_type).dictionary_encode()
    stored, wanted = kind_of(values.type), kind_of(type_)
    is_castable = stored == wanted or (stored == "int64" and wanted == "float")
    if not is_castable or pa.types.is_float16(type_):
        raise TypeError
    if pa.types.is_boolean(type_) and (values.to_numpy() >> 1).any():  # Neither 0 nor 1.
        raise ValueError
    if pa.types.is_timestamp(type_):
        values = values.cast(pa.timestamp("us", type_.tz))
    elif pa.types.is_date(type_):
        values = values.cast(pa.int32()).cast(pa.date32())
    return values.cast(type_)


def _offsets(lists: pa.ListArray) -> np.ndarray:
    """The offsets of the lists in `lists.flatten()`. This relies on our null lists having no values."""
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset)
    return offsets - offsets[0] if offsets[0] else offsets


def _with_values(lists: pa.ListArray, values: pa.Array, offsets: np.ndarray | None = None) -> pa.ListArray:
    """Lists with the nulls of `lists`, and their offsets unless others are given, around new values."""
    offsets = _offsets(lists) if offsets is None else offsets
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null() if lists.null_count else None)


def _first_failure(convert: Callable[[pa.Array], pa.Array], lists: pa.Array) -> int:
    """Finds by bisection the first row that `convert` fails on."""

    def fails(last: int) -> bool:
        try:
            convert(lists[: last + 1])
        except _CONVERSION_ERRORS:
            return True
        return False

    return bisect.bisect(range(len(lists) - 1), False, key=fails)


def _shown(values: pa.Array) -> str:
    """The first few values, for an error message."""
    shown = []
    for value in values[:7]:
        is_step = value.is_valid and is_list(value.type)
        shown.append(value.values[:7].to_pylist() if is_step else value.as_py())
    return reprlib.repr(shown)


def _unnest(type_: pa.DataType) -> tuple[pa.DataType, int]:
    """The type inside any lists, and the number of lists around it."""
    depth = 0
    while is_list(type_):
        type_, depth = type_.value_type, depth + 1
    return type_, depth
