"""Arrow to TFRecord files."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import column_names, null_mask, read_columns, rechunk
from sparkfeat.columns.types import element, is_list, stem, type_name
from sparkfeat.errors import SparkfeatError, one_of, require_columns, warn
from sparkfeat.io.files import write_whole, writing_whole
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.tfrecord.catalog import FORMAT, Block, Catalog, File, schema_beside
from sparkfeat.tfrecord.encoding import Encoder
from sparkfeat.tfrecord.frames import CHUNK_BYTES, framed

_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def write_table(
    table: Any, path: PathLike, *, sequence_columns: Collection[str] = (), compression: str | None = None
) -> None:
    """Writes a record for each row into one file, and the schema beside it. A file already there is replaced.

    Args:
        table: An Arrow table, a pandas DataFrame, a dict of lists or a list of dicts.
        sequence_columns: Lists to write as feature lists, a Feature for each step. Nested lists always are.
        compression: "gzip" or "zlib". By default gzip if the name ends in .gz, and otherwise none.
    """
    file = locate(path)
    if file.is_dir():
        raise SparkfeatError(f"{file} is a folder. Give write_table the name of a file.")
    require_columns(names := column_names(table), names)
    if not isinstance(table, pa.Table):
        table = pa.table({str(n): _with_nan(table, n, values) for n, values in read_columns(table, names).items()})
    encoder = Encoder({field.name: type_name(field.type) for field in table.schema}, sequence_columns)
    compression = check_compression(compression or ("gzip" if file.suffix == ".gz" else None))
    catalog = write_file(file, encoder, table.to_batches(), compression)
    write_whole(schema_beside(file), FORMAT.dump(catalog.to_json()))
    warn_of_rounding(encoder.rounded)


def write_file(path: Location, encoder: Encoder, batches: Iterable[pa.RecordBatch], compression: str | None) -> Catalog:
    blocks, record, offset = [], 0, 0
    deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
    with writing_whole(path) as file:
        for rows in rechunk(batches, CHUNK_BYTES):
            content = framed(encoder.encode(rows))
            file.write(deflater.compress(content) if deflater else content)
            blocks.append(Block(record, offset, rows.num_rows, rows.nbytes))
            record, offset = record + rows.num_rows, offset + len(content)
        file.write(deflater.flush() if deflater else b"")
        schema_beside(path).unlink(missing_ok=True)  # After a kill, no schema is better than the old file's.
    return Catalog(dict(encoder.shapes), [File.of(path, blocks)], record)


def _with_nan(table: Any, name: str, values: pa.Array) -> pa.Array:
    """`read_columns` takes NaN for null, but here it is a value. Only a whole cell in pandas is missing."""
    is_nested = is_list(values.type)
    if stem(element(type_name(values.type))) != "float" or (hasattr(table, "isna") and not is_nested):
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


def warn_of_rounding(rounded: Mapping[str, float]) -> None:
    for column, value in rounded.items():
        warn(
            f"Column {column!r} holds doubles, which TFRecord rounds to float32: {value!r} becomes "
            f"{float(np.float32(value))!r}. Cast the column to float32 if that is what you want."
        )
