"""TFRecord to and from DataFrames, on the executors. They must reach the path, and have the `tfrecord` extra."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from sparkfeat.columns.types import type_name
from sparkfeat.errors import true_or_false
from sparkfeat.io.files import size_of
from sparkfeat.io.folders import new_part, open_folder
from sparkfeat.io.listing import TFRECORD_SCHEMA
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.spark.execution.packing import packed
from sparkfeat.spark.execution.tasks import collect_reports, numbered_tasks, numbers_in
from sparkfeat.spark.schema import column_types, require_dataframe, spark_type_name
from sparkfeat.tfrecord.catalog import FORMAT, Catalog, combine, scan
from sparkfeat.tfrecord.encoding import Encoder
from sparkfeat.tfrecord.finding import find_files
from sparkfeat.tfrecord.reading import among, read_block, select, warn_of_left_out
from sparkfeat.tfrecord.shapes import Shape, check_schema
from sparkfeat.tfrecord.writing import check_compression, warn_of_rounding, write_file

_SUFFIXES = {None: "tfrecord", "gzip": "tfrecord.gz", "zlib": "tfrecord.zz"}


def read_tfrecord(
    spark: SparkSession,
    path: PathLike,
    *,
    schema: StructType | pa.Schema | None = None,
    columns: Sequence[str] | None = None,
) -> DataFrame:
    """A row for each record, as `sparkfeat.tfrecord.read_table` gives them.

    Files with no saved schema are read once now, on the executors, to find it.
    """
    root = locate(path)
    if schema is None:
        catalog = combine(find_catalogs(spark, root, columns))
        return as_dataframe(spark, catalog, select(catalog.schema(), columns, root))
    schema = select(_as_arrow(schema) if isinstance(schema, StructType) else schema, columns, root)
    parts = find_catalogs(spark, root, schema.names)
    for part in parts:
        part.check_times(schema)
    catalog = combine(part.only(lambda key: False) for part in parts)  # With a schema, the files' types may differ.
    if columns is None:
        warn_of_left_out(catalog.shapes, schema, root)
    return as_dataframe(spark, catalog, schema)


def write_tfrecord(
    df: DataFrame,
    path: PathLike,
    *,
    sequence_columns: Collection[str] = (),
    compression: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder with a file for each partition, and the schema, as `sparkfeat.tfrecord.write_table` does.

    Args:
        overwrite: Replace what an earlier call wrote at `path`. It stays readable until the new files are whole.
    """
    names = require_dataframe(df).columns
    encoder = Encoder(column_types(df, names), sequence_columns)
    suffix = _SUFFIXES[check_compression(compression)]
    overwrite = true_or_false("overwrite", overwrite)
    folder = open_folder(locate(path) / TFRECORD_SCHEMA, FORMAT, _files_of, "set of TFRecord files", overwrite)
    pending = folder.pending
    tasks, read = packed(df, names)

    def write(batches: Iterable[pa.RecordBatch]) -> dict[str, Any]:
        catalog = write_file(new_part(pending, suffix), encoder, read(batches), compression)
        return {**catalog.to_json(), "rounded": encoder.rounded}

    with folder:
        reports = collect_reports(tasks, lambda batches: [write(batches)]) or [write([])]
        parts = [Catalog.from_json(report, folder.pending) for report in reports]
        catalog = combine([part for part in parts if part.rows] or parts[:1])
        placed = folder.place([file.path for file in catalog.files])
        catalog.files = [replace(file, path=Path(name)) for file, name in zip(catalog.files, placed, strict=True)]
        folder.commit(FORMAT.dump(catalog.to_json()))
    warn_of_rounding({column: value for report in reports for column, value in report["rounded"].items()})


def _files_of(schema: Mapping[str, Any]) -> list[str]:
    return [file["path"] for file in schema["files"]]


def find_catalogs(spark: SparkSession, root: Location, columns: Sequence[str] | None) -> list[Catalog]:
    found = find_files(root)
    if paths := [path for path, saved in found.items() if not saved]:
        tasks = numbered_tasks(spark, len(paths), sum(map(size_of, paths)))
        reports = collect_reports(tasks, lambda ns: (scan(paths[n], among(columns)).to_json() for n in numbers_in(ns)))
        found |= {path: Catalog.from_json(report, path.parent) for path, report in zip(paths, reports, strict=True)}
    return [catalog.only(among(columns)) for catalog in found.values() if catalog]


def as_dataframe(spark: SparkSession, catalog: Catalog, schema: pa.Schema) -> DataFrame:
    blocks = catalog.blocks
    schema = pa.schema(field.with_type(_for_spark(field.name, type_name(field.type))) for field in schema)

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in numbers_in(batches):
            yield from read_block(*blocks[number], schema)

    tasks = numbered_tasks(spark, len(blocks), sum(block.size for _, block in blocks))
    return tasks.mapInArrow(read, from_arrow_schema(schema, prefer_timestamp_ntz=True))


def _as_arrow(schema: StructType) -> pa.Schema:
    fields = (pa.field(one.name, _for_spark(one.name, spark_type_name(one.dataType)), one.nullable) for one in schema)
    return check_schema(pa.schema(fields))


def _for_spark(column: str, type_: str) -> pa.DataType:
    """In the plain Arrow types that every Spark takes. It has no unsigned integers."""
    return Shape.named(column, re.sub(r"uint\d+", "int64", type_)).type()
