"""TFRecord files to Arrow."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from sparkfeat.columns.arrays import name_list
from sparkfeat.errors import SparkfeatError, listed, require_columns, warn
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.tfrecord.catalog import Block, Catalog, File, stamp
from sparkfeat.tfrecord.converting import to_batch
from sparkfeat.tfrecord.decoding import Key, Wanted, decode, decode_file
from sparkfeat.tfrecord.finding import find_files, open_catalog
from sparkfeat.tfrecord.frames import CHUNK_BYTES, Place, read_chunks
from sparkfeat.tfrecord.shapes import STEPS_PREFIX, check_schema, columns_of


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
                catalog.see(decoded)
            parts.append((decoded.chunk.place, len(decoded.chunk), decoded.features))
    schema = select(catalog.schema(), columns, root)
    return pa.Table.from_batches([to_batch(*part, schema) for part in parts], schema)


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
            yield to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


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
            yield to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


def _in_schema(schema: pa.Schema) -> Wanted:
    column_of = columns_of(schema)
    return lambda key: column_of(key) is not None
