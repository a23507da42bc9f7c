"""CSV and JSON Lines. Spark reads the cells as text, and the executors check and type them."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.data.partitions import partition_values
from sparkfeat.errors import SparkfeatError, require_columns, warn
from sparkfeat.files import size_of
from sparkfeat.listing import folders_between
from sparkfeat.paths import Location, spark_pattern, spark_url
from sparkfeat.spark.schema import quoted
from sparkfeat.spark.tasks import collect_reports
from sparkfeat.text.cells import Cells, Evidence
from sparkfeat.text.dialect import Dialect, find_dialect, match_names, require_names
from sparkfeat.text.heads import read_head
from sparkfeat.text.options import TextOptions

logger = logging.getLogger("sparkfeat")

_MALFORMED = "_sparkfeat_malformed"
_SPLIT_BYTES = 128 << 20  # Spark would give a smaller file to one task anyway.
_CHARSETS = {"utf-8": "UTF-8", "utf-16": "UTF-16", "utf-16-le": "UTF-16LE", "utf-16-be": "UTF-16BE"}


@dataclass(frozen=True)
class TextReader:
    spark: SparkSession
    root: Location
    types: Mapping[str, str]  # Of every column that is known to be of use: "text", "number" or "time".
    required: Collection[str]
    options: TextOptions

    def csv(self, files: Sequence[Location]) -> DataFrame:
        """Files that are laid out alike are read together."""
        with ThreadPoolExecutor(8) as pool:
            dialects = list(pool.map(lambda file: find_dialect(file, self.types, self.options), files))
        groups: dict[Dialect, dict[Location, Dialect]] = {}
        for file, dialect in zip(files, dialects, strict=True):
            if dialect:
                groups.setdefault(replace(dialect, above=dialect.above[-1:]), {})[file] = dialect
        if not groups:
            raise SparkfeatError(f"{self.root} is empty. Check the path.")
        partitions = self._partitions(files[0])
        in_any = {name for dialect in groups for name in dialect.names}
        for dialect, members in groups.items():
            required = [name for name in self.types if name in self.required or name in in_any]
            require_names([name for name in required if name not in partitions], dialect.names, next(iter(members)))
        frames = [self._csv_group(members, dialect, partitions) for dialect, members in groups.items()]
        while len(frames) > 1:  # In pairs, which keeps the plan shallow.
            frames.append(frames.pop(0).unionByName(frames.pop(0), allowMissingColumns=True))
        return frames[0]

    def json(self, files: Sequence[Location]) -> DataFrame:
        text, encoding, _ = read_head(files[0], self.options.encoding)
        is_array = text.lstrip().startswith("[")
        if encoding != "utf-8" and not (is_array and encoding in _CHARSETS):
            raise SparkfeatError(f"{files[0]} is in {encoding}, but JSON Lines must be in UTF-8. Save it as that.")
        paths = list(map(spark_pattern, files))
        if is_array:  # Spark would read the first value of each file, and say nothing of the others.
            starts = self._lines(paths).where(F.col("value").rlike(r"^\uFEFF?[\[{]"))
            arrays = starts.groupBy("file").agg(F.count_if(~F.col("value").startswith("{")).alias("n"))
            if encoding == "utf-8" and (odd := arrays.where("n != 1").head()):
                raise SparkfeatError(f"{odd.file} must hold one JSON array, or else every file one object a line.")
        else:
            collect_reports(self._lines(paths).where(F.col("value").rlike(r"\}\s*,?\s*\{")), _refuse_run_on_lines)
        settings: dict[str, str | bool] = {"multiLine": is_array, "columnNameOfCorruptRecord": _MALFORMED}
        partitions = self._partitions(files[0])
        found = self.spark.read.options(**settings).json(paths).schema
        fields = [one for one in found if one.name not in (_MALFORMED, *partitions)]
        fields += [T.StructField(name, T.StringType()) for name in partitions]
        df = self._reader(fields, settings).json(paths)
        names = match_names([one.name for one in fields], self.types, self.root)
        if not fields:
            raise SparkfeatError(f"{self.root} holds no JSON object. It starts with {text[:80]!r}. Check the format.")
        require_columns(self.required, names, str(self.root))
        texts = {name for name, one in zip(names, fields, strict=True) if one.dataType == T.StringType()}
        cells = Cells(names, self._to_convert(texts), self.options)
        rows = _numbered(df, [quoted(one.name) for one in fields], quoted(_MALFORMED))
        return self._typed(rows, cells, self._examine(rows, cells))

    def _csv_group(self, files: dict[Location, Dialect], dialect: Dialect, partitions: list[str]) -> DataFrame:
        """The files' titles may differ."""
        below_first = [line for one in files.values() for line in one.above[1:] if line]
        if below_first:
            dialect = replace(dialect, above=((), *dict.fromkeys(below_first)))
        options, paths = self.options, list(map(spark_pattern, files))
        charset, translation = _charset(dialect.encoding)
        # Only a file with no quoted line break can be split among tasks.
        is_large = max(map(size_of, files)) > _SPLIT_BYTES and not charset.startswith("UTF-16")
        splits = is_large and not (options.quote and self._lines(paths).where(self._quotes() % 2 == 1).head())
        settings: dict[str, str | bool] = {
            "sep": dialect.sep,
            "quote": options.quote,
            "escape": dialect.escape,
            "encoding": charset,
            "header": bool(dialect.above),
            "multiLine": not splits,
            "ignoreLeadingWhiteSpace": options.trim,
            "ignoreTrailingWhiteSpace": options.trim,
            "unescapedQuoteHandling": "RAISE_ERROR",
            "columnNameOfCorruptRecord": _MALFORMED,
        }
        if not splits:  # Left to itself, Spark takes the first line end for the only kind.
            settings["lineSep"] = dialect.line_end
        own = [f"_sparkfeat_{number}" for number in range(dialect.width)]
        df = self._reader([T.StructField(name, T.StringType()) for name in [*own, *partitions]], settings).csv(paths)
        *texts, raw = (F.translate(name, *translation) if translation else F.col(name) for name in [*own, _MALFORMED])
        named, extra = len(dialect.names), [name for name in partitions if name not in dialect.names]
        rows = _numbered(df, [*texts[:named], *map(quoted, extra), *texts[named:]], raw)
        names = (*dialect.names, *extra)
        cells = Cells(names, self._to_convert(names), options, dialect, len(below_first))
        evidence = self._examine(rows, cells)
        if ("open",) in evidence.counts:
            self._refuse_open_quote(paths, dialect)
        return self._typed(rows, cells, evidence)

    def _examine(self, rows: DataFrame, cells: Cells) -> Evidence:
        try:
            return Evidence.joined(collect_reports(rows, lambda batches: [cells.examine(batches).to_json()]))
        except SparkfeatError:
            raise
        except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
            if "Unescaped quote" not in (text := str(error)):
                raise
            file, value = re.search(r"reading file (\S+?)\.?\s", text), re.search(r"content parsed=(.*)", text)
            raise SparkfeatError(
                f"{file[1] if file else self.root} has a stray quote inside a quoted value"
                f"{f', after {value[1][:80]!r}' if value else ''}. Mend it, set escape= if another character marks "
                "such quotes, or set quote='' if the file uses no quoting."
            ) from None

    def _typed(self, rows: DataFrame, cells: Cells, evidence: Evidence) -> DataFrame:
        chosen = cells.choose(evidence)
        cells.refuse(faults := cells.faults(evidence, chosen))
        if faults:
            bad = Evidence.joined(collect_reports(rows, lambda batches: [_bad_rows(cells, chosen, batches).to_json()]))
            count = sum(n for key, n in bad.counts.items() if key[0] in ("malformed", "unread"))
            count += cells.repeated_headers(bad)
            warn(f"Skipped {count:,} bad row{'s' * (count != 1)} of {self.root}. For example, {faults[0]}")
        if empty := evidence.counts["empty",]:
            logger.warning("Left out %s rows of %s that have only empty cells", f"{empty:,}", self.root)

        def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                typed = cells.convert(batch, chosen, seen := Evidence())
                cells.refuse(cells.faults(seen, chosen))  # The files may have changed since they were examined.
                yield typed

        schema = T.StructType()
        for name, field in zip(cells.names, rows.schema, strict=False):
            schema.add(field.name, T.DoubleType() if cells.types.get(name) == "number" else field.dataType)
        return rows.mapInArrow(convert, schema).toDF(*cells.names)

    def _refuse_open_quote(self, paths: list[str], dialect: Dialect) -> None:
        """A quote that never closes takes the rest of the file into one cell, and Spark says nothing."""
        escaped = F.regexp_replace("value", r"\\.", "") if dialect.escape == "\\" else F.col("value")
        lines = self._lines(paths).withColumn("value", escaped)
        if odd := lines.groupBy("file").agg(F.sum(self._quotes()).alias("n")).where("n % 2 = 1").head():
            raise SparkfeatError(
                f"{odd.file} has a quote that never closes, so the rows after it would be lost. "
                "Close it, or set quote='' if the file uses no quoting."
            )

    def _quotes(self) -> Column:
        return F.length("value") - F.length(F.translate("value", self.options.quote, ""))

    def _lines(self, paths: list[str]) -> DataFrame:
        return self.spark.read.text(paths).selectExpr("value", "_metadata.file_path AS file")

    def _reader(self, fields: list[T.StructField], settings: Mapping[str, str | bool]) -> DataFrameReader:
        reader = self.spark.read.schema(T.StructType([*fields, T.StructField(_MALFORMED, T.StringType())]))
        return reader.options(**settings, **({"basePath": spark_url(self.root)} if self.root.is_dir() else {}))

    def _partitions(self, file: Location) -> list[str]:
        return list(partition_values(folders_between(self.root, file)))

    def _to_convert(self, names: Collection[str]) -> dict[str, str]:
        return {name: type_ for name, type_ in self.types.items() if type_ != "text" and name in names}


def _numbered(df: DataFrame, cells: list[Column], malformed: Column) -> DataFrame:
    columns = [*cells, malformed, F.col("_metadata.file_path")]
    return df.select(*(column.alias(f"c{number}") for number, column in enumerate(columns)))


def _bad_rows(cells: Cells, chosen: Mapping[str, str], batches: Iterable[pa.RecordBatch]) -> Evidence:
    evidence = Evidence()
    for batch in batches:
        cells.convert(batch, chosen, evidence)
    return evidence


def _refuse_run_on_lines(batches: Iterable[pa.RecordBatch]) -> list[None]:
    """Of two objects on one line, Spark reads the first and says nothing of the second."""
    for line in (row for batch in batches for row in batch.to_pylist()):
        try:
            json.loads(line["value"])
        except ValueError as error:
            if "Extra data" in str(error):
                raise SparkfeatError(
                    f"{line['file']} has several objects on one line: {line['value'][:200]!r}. Give each its own line."
                ) from None
    return []


def _charset(encoding: str) -> tuple[str, tuple[str, str] | None]:
    """Spark 4 knows few charsets. So one of single bytes is read as Latin-1, and its other characters are put right."""
    if encoding in _CHARSETS:
        return _CHARSETS[encoding], None
    upper = bytes(range(128, 256))
    characters = "".join(bytes([byte]).decode(encoding, "replace") for byte in upper)
    if characters != upper.decode(encoding, "replace") or b"az,\n".decode(encoding, "replace") != "az,\n":
        raise SparkfeatError(f"Spark cannot read the encoding {encoding}. Convert the file to UTF-8, as with iconv.")
    return "ISO-8859-1", (upper.decode("latin-1"), characters)
