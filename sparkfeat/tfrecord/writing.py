"""Arrow to TFRecord files."""

import zlib
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import column_names, null_mask, read_columns, rechunk
from sparkfeat.columns.types import element, is_list, stem, type_name
from sparkfeat.errors import SparkfeatError, one_of, require_columns
from sparkfeat.io.files import write_whole, writing_whole
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.tfrecord.catalog import FORMAT, Block, Catalog, File, schema_beside
from sparkfeat.tfrecord.encoding import Encoder
from sparkfeat.tfrecord.frames import CHUNK_BYTES, framed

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
    if not compression:
        compression = "gzip" if file.suffix == ".gz" else None
    check_compression(compression)
    catalog = write_file(file, encoder, table.to_batches(), compression, is_whole_table=True)
    write_whole(schema_beside(file), FORMAT.dump(catalog.to_json()))
    encoder.rounding.warn()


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


def check_compression(compression: str | None) -> str | None:
    return None if compression is None else one_of("compression", compression, _WINDOW_BITS)
