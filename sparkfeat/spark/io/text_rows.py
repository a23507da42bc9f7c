"""The passes over rows of text: one that examines them, and one that types them each time they are used."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.io.paths import Location
from sparkfeat.io.text.cells import Cells
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.readings import Format
from sparkfeat.io.text.totals import find_totals
from sparkfeat.spark.execution.tasks import collect_reports

logger = logging.getLogger("sparkfeat")

MALFORMED = "_sparkfeat_malformed"


def file_reader(spark: SparkSession, **settings: str | bool) -> DataFrameReader:
    """It takes no columns from folders. Spark would garble `M%C3%BCnchen`, so `Cells` reads them from the paths."""
    return spark.read.options(recursiveFileLookup=True, columnNameOfCorruptRecord=MALFORMED, **settings)


def with_malformed(fields: Sequence[T.StructField]) -> T.StructType:
    return T.StructType([*fields, T.StructField(MALFORMED, T.StringType())])


def lines_of(spark: SparkSession, paths: list[str]) -> DataFrame:
    return spark.read.text(paths, recursiveFileLookup=True).selectExpr("value", "_metadata.file_path AS file")


def as_rows(df: DataFrame, cells: list[Column], malformed: Column, is_split: bool = False) -> DataFrame:
    """With the columns that `Cells` takes."""
    start = F.col("_metadata.file_block_start") if is_split else F.lit(0)
    columns = [*cells, malformed, F.col("_metadata.file_path"), start]
    return df.select(*(column.alias(f"c{number}") for number, column in enumerate(columns)))


def examine(rows: DataFrame, cells: Cells, root: Location) -> tuple[Cells, Evidence]:
    """The cells that come back know which files end in a total, and the evidence leaves those rows out."""
    evidence, endings = _examine_once(rows, cells, root)
    cells.refuse_garbled(evidence)
    if not (totals := find_totals(endings)):
        return cells, evidence
    cells = replace(cells, totals=totals)
    cells.refuse(cells.faults(Evidence(), {}))
    return cells, _examine_once(rows, cells, root)[0]


def typed(rows: DataFrame, cells: Cells, evidence: Evidence, root: Location) -> tuple[DataFrame, dict[str, Format]]:
    """The good rows, and the format of each column for which one was settled."""
    chooser = cells.chooser(evidence)
    chosen = {name: chooser.choose(name) for name in cells.types}
    cells.refuse(faults := cells.faults(evidence, chosen))
    if faults:
        bad = Evidence.joined(collect_reports(rows, lambda batches: [_bad_rows(cells, chosen, batches).to_json()]))
        count = cells.count_bad_rows(bad)
        warn(f"Skipped {count:,} bad row{'s' * (count != 1)} of {root}. For example, {faults[0]}")
    if empty := evidence.counts["empty",]:
        logger.warning("Left out %s rows of %s that have only empty cells", f"{empty:,}", root)

    def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            converted = cells.convert(batch, chosen, seen := Evidence())
            cells.refuse(cells.faults(seen, chosen))  # The files may have changed since they were examined.
            yield converted

    types = {name: field.dataType for name, field in zip(cells.names, rows.schema, strict=False)}
    types |= dict.fromkeys(cells.partitions, T.StringType())
    types |= {name: T.DoubleType() for name, type_ in cells.types.items() if type_ == "number"}
    schema = T.StructType([T.StructField(f"c{number}", type_) for number, type_ in enumerate(types.values())])
    settled = {name: format_ for name, format_ in chosen.items() if chooser.is_settled(name)}
    return rows.mapInArrow(convert, schema).toDF(*types), settled


def _examine_once(rows: DataFrame, cells: Cells, root: Location) -> tuple[Evidence, list[Any]]:
    try:
        reports = collect_reports(rows, lambda batches: [[seen.to_json() for seen in cells.examine(batches)]])
    except SparkfeatError:
        raise
    except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
        if "Unescaped quote" not in (text := str(error)):
            raise
        file, value = re.search(r"reading file (\S+?)\.?\s", text), re.search(r"content parsed=(.*)", text)
        raise SparkfeatError(
            f"{file[1] if file else root} has a stray quote inside a quoted value"
            f"{f', after {value[1][:80]!r}' if value else ''}. Mend it, set escape= if another character marks "
            "such quotes, or set quote='' if the file uses no quoting."
        ) from None
    return Evidence.joined(evidence for evidence, _ in reports), [endings for _, endings in reports]


def _bad_rows(cells: Cells, chosen: Mapping[str, Format], batches: Iterable[pa.RecordBatch]) -> Evidence:
    evidence = Evidence()
    for batch in batches:
        cells.convert(batch, chosen, evidence)
    return evidence
