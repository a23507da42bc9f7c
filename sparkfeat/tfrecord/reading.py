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
    """Every record of a file, a folder or a glob pattern, as a row.

    Args:
        schema: The columns and their types. By default, those that were saved or that the records show.
            A feature that it leaves out gives a warning.
        columns: Read only these, with no warning.
    """
    root = locate(path)
    if schema is not None:
        return pa.Table.from_batches(iter_batches(root, schema=schema, columns=columns), select(schema, columns, root))
    catalog, parts = Catalog(), []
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
    """As `read_table`, a few megabytes or one record at a time.

    With no schema given or saved, it first reads the files once to find it.
    """
    root = locate(path)
    if schema is None:
        catalog = open_catalog(root, among(columns))
        paths, schema = [file.path for file in catalog.files], catalog.schema()
    else:
        paths = list(found := find_files(root))
        for saved in filter(None, found.values()):
            saved.check_times(check_schema(schema))
    return _stream(paths, select(schema, columns, root), warns=columns is None)


def read_block(file: File, block: Block, schema: pa.Schema, chunk_bytes: int = CHUNK_BYTES) -> Iterator[pa.RecordBatch]:
    if stamp(file.path) != file.stamp:
        raise SparkfeatError(f"{file.path} has changed since it was listed. Restore it, or start again.")
    place = Place(file.path, block.record, block.offset)
    for chunk in read_chunks(place, min(chunk_bytes, CHUNK_BYTES), block.rows):
        for decoded in decode(chunk, _in_schema(schema)):
            yield to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


def select(schema: pa.Schema, columns: Sequence[str] | None, root: Location) -> pa.Schema:
    check_schema(schema)
    if columns is None:
        return schema
    names = name_list(columns)
    require_columns(names, schema.names, str(root))
    return pa.schema(map(schema.field, names))


def among(columns: Sequence[str] | None) -> Wanted:
    """It wants both features of one name, because their columns' names depend on each other."""
    names = name_list(columns or ())
    wanted = {*names, *(str(name).removeprefix(STEPS_PREFIX) for name in names)}
    return lambda key: columns is None or key.name in wanted


def warn_of_left_out(keys: Iterable[Key], schema: pa.Schema, where: Location) -> None:
    is_read = _in_schema(schema)
    if names := sorted({key.name for key in keys if not is_read(key)}):
        warn(f"{where} also has {listed(names)}, which the schema leaves out. Add them to it, or pass columns=.")


def _stream(paths: Sequence[Location], schema: pa.Schema, warns: bool) -> Iterator[pa.RecordBatch]:
    told: set[Key] = set()
    for path in paths:
        for decoded in decode_file(path, _in_schema(schema)):
            if warns and not told.issuperset(decoded.skipped):
                warn_of_left_out(set(decoded.skipped) - told, schema, path)
                told.update(decoded.skipped)
            yield to_batch(decoded.chunk.place, len(decoded.chunk), decoded.features, schema)


def _in_schema(schema: pa.Schema) -> Wanted:
    column_of = columns_of(schema)
    return lambda key: column_of(key) is not None
