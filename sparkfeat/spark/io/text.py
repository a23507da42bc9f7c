"""CSV and JSON Lines. Spark reads the cells as text, and the executors check and type them."""

import codecs
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError, listed, require_columns, warn
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.features.needs import key_columns, text_types
from sparkfeat.io.files import size_of
from sparkfeat.io.listing import folders_between
from sparkfeat.io.partitions import partition_values
from sparkfeat.io.paths import Location, spark_pattern
from sparkfeat.io.text.cells import Cells
from sparkfeat.io.text.dialect import Dialect, find_dialect, match_names, require_names
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.headers import find_later_dialect, header_is_data, named_columns
from sparkfeat.io.text.heads import read_head
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import Format
from sparkfeat.io.text.spellings import WHOLE, common_spelling, count_spellings, has_other_spelling
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.spark.io.json_files import json_rows, refuse_lost_objects
from sparkfeat.spark.io.text_rows import MALFORMED, as_rows, examine, file_reader, lines_of, typed, with_malformed
from sparkfeat.spark.schema import quoted

_SPLIT_BYTES = 128 << 20  # Spark would give a smaller file to one task anyway.
_CHARSETS = {"utf-8": "UTF-8", "utf-16": "UTF-16", "utf-16-le": "UTF-16LE", "utf-16-be": "UTF-16BE"}

Settled = dict[str, dict[str, Any]]  # As `StoredReading.columns`.


@dataclass(frozen=True)
class TextReader:
    spark: SparkSession
    root: Location
    features: Sequence[Feature]
    options: TextOptions
    sql: str  # The query that will run on the result. Empty if there is none.
    fit: StoredReading | None
    is_fitted: bool  # Features can be fitted and have no stored reading.

    @cached_property
    def types(self) -> dict[str, str]:
        """Of every column that is known to be of use: "text", "number" or "time"."""
        return text_types(self.features, self.options)

    def csv(self, files: Sequence[Location]) -> tuple[DataFrame, Settled]:
        """Files that are laid out alike are read together."""
        groups, partitions = self._by_dialect(files), self._partitions(files)
        self._check_headers(groups, partitions)
        frames = []
        formats: dict[str, set[Format]] = defaultdict(set)
        spellings: dict[str, Counter[str]] = {name: Counter() for name in self._keys}
        for dialect, members in groups.items():
            rows, cells, evidence = self._examine_csv(members, dialect, partitions)
            frame, chosen = typed(rows, cells, evidence, self.root)
            frames.append(frame)
            for name, format_ in chosen.items():
                formats[name].add(format_)
            for name in cells.keys:
                spellings[name] += count_spellings(name, evidence)
        while len(frames) > 1:  # In pairs, which keeps the plan shallow.
            frames.append(frames.pop(0).unionByName(frames.pop(0), allowMissingColumns=True))
        df, spelled = self._in_one_spelling(frames[0], spellings)
        # Where the files differ in a column's format, they say nothing about the next file.
        agreed = {name: found.pop().to_json() for name, found in formats.items() if len(found) == 1}
        return df, agreed | spelled

    def json(self, files: Sequence[Location]) -> tuple[DataFrame, Settled]:
        text, encoding, _ = read_head(files[0], self.options.encoding)
        is_array = text.lstrip().startswith("[")
        if encoding != "utf-8" and not (is_array and encoding in _CHARSETS):
            raise SparkfeatError(f"{files[0]} is in {encoding}, but JSON Lines must be in UTF-8. Save it as that.")
        if encoding == "utf-8":
            refuse_lost_objects(self.spark, files, is_array)
        paths, partitions = list(map(spark_pattern, files)), self._partitions(files)
        reader = file_reader(self.spark, multiLine=is_array)
        inferred = [field for field in reader.json(paths).schema if field.name not in (MALFORMED, *partitions)]
        if not inferred and not partitions:
            raise SparkfeatError(f"{self.root} holds no JSON object. It starts with {text[:80]!r}. Check the format.")
        names = match_names([*(field.name for field in inferred), *partitions], self.types, self.root)
        require_columns(self._required, names, str(self.root))
        own, from_folders = names[: len(inferred)], dict(zip(names[len(inferred) :], partitions, strict=True))
        rows = json_rows(reader, paths, dict(zip(own, inferred, strict=True)), self.features)
        texts = [name for name, field in zip(own, rows.schema, strict=False) if field.dataType == T.StringType()]
        cells = Cells(own, from_folders, self._to_convert({*texts, *from_folders}), self.options, self.fit)
        df, chosen = typed(rows, *examine(rows, cells, self.root), self.root)
        return df, {name: format_.to_json() for name, format_ in chosen.items()}

    @cached_property
    def _required(self) -> list[str]:
        return [] if self.sql else input_columns(feature for feature in self.features if not feature.is_label)

    @cached_property
    def _keys(self) -> list[str]:
        """The columns to read in one spelling. After a fit, only those that had one in it."""
        keys = [name for name in key_columns(self.features) if self.types[name] == "text"]
        keys = [name for name in keys if name not in self.options.types]
        return [name for name in keys if self.fit and self.fit.spelling_of(name)] if self.is_fitted else keys

    def _by_dialect(self, files: Sequence[Location]) -> dict[Dialect, dict[Location, Dialect]]:
        def dialect_of(file: Location) -> Dialect | None:
            if self.fit is None:
                return find_dialect(file, self.types, self.options)
            return find_later_dialect(file, self.types, self.options, self.fit.text_options, self.sql)

        with ThreadPoolExecutor(8) as pool:
            dialects = list(pool.map(dialect_of, files))
        groups: dict[Dialect, dict[Location, Dialect]] = {}
        for file, dialect in zip(files, dialects, strict=True):
            if dialect:
                groups.setdefault(replace(dialect, above=dialect.above[-1:]), {})[file] = dialect
        if not groups:
            raise SparkfeatError(f"{self.root} is empty. Check the path.")
        return groups

    def _check_headers(self, groups: Mapping[Dialect, Collection[Location]], partitions: list[str]) -> None:
        needed = {*self._required, *(name for dialect in groups for name in dialect.names)} - set(partitions)
        for dialect, members in groups.items():
            file = next(iter(members))
            require_names([name for name in self.types if name in needed], dialect.names, file)
            if header_is_data(dialect, self.types, self.sql):
                raise SparkfeatError(
                    f"{file} seems to have no header: it starts with {listed(dialect.above[-1])}. "
                    "Give columns=[...]. If that row is the header, give its names."
                )
            if self.sql and dialect.above and not named_columns(dialect, self.types, self.sql):
                warn(
                    f"The row {listed(dialect.above[-1])} is taken for the header of {file}, though no feature and "
                    "no query uses these names. If it is data, give columns=[...]."
                )

    def _examine_csv(
        self, files: dict[Location, Dialect], dialect: Dialect, partitions: list[str]
    ) -> tuple[DataFrame, Cells, Evidence]:
        """The files' titles may differ."""
        below_first = [line for one in files.values() for line in one.above[1:] if line]
        if below_first:
            dialect = replace(dialect, above=((), *dict.fromkeys(below_first)))
        options = self.options
        if self.fit and (fitted := self.fit.text_options.encoding) and codecs.lookup(fitted).name == dialect.encoding:
            options = replace(options, encoding=fitted)  # To name an encoding is to accept its lost characters.
        from_folders = {name: name for name in partitions if name not in dialect.names}
        types = self._to_convert({*dialect.names, *from_folders})
        keys = tuple(name for name in self._keys if name in dialect.names)
        cells = Cells(dialect.names, from_folders, types, options, self.fit, dialect, len(below_first), keys)
        rows = self._csv_rows(list(files), dialect)
        cells, evidence = examine(rows, cells, self.root)
        if ("open",) in evidence.counts:
            self._refuse_open_quote(list(map(spark_pattern, files)), dialect)
        return rows, cells, evidence

    def _csv_rows(self, files: list[Location], dialect: Dialect) -> DataFrame:
        options, paths = self.options, list(map(spark_pattern, files))
        charset, translation = _charset(dialect.encoding)
        # Only a file with no quoted line break can be split among tasks.
        is_large = max(map(size_of, files)) > _SPLIT_BYTES and not charset.startswith("UTF-16")
        splits = is_large and not (options.quote and lines_of(self.spark, paths).where(self._quotes() % 2 == 1).head())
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
        }
        if not splits:  # Left to itself, Spark takes the first line end for the only kind.
            settings["lineSep"] = dialect.line_end
        own = [f"_sparkfeat_{number}" for number in range(dialect.width)]
        schema = with_malformed([T.StructField(name, T.StringType()) for name in own])
        df = file_reader(self.spark, **settings).schema(schema).csv(paths)
        *texts, raw = (F.translate(name, *translation) if translation else F.col(name) for name in schema.names)
        return as_rows(df, texts, raw, splits)

    def _in_one_spelling(self, df: DataFrame, spellings: Mapping[str, Counter[str]]) -> tuple[DataFrame, Settled]:
        changes, settled = {}, {}
        for name, counts in spellings.items():
            if spelling := self.fit.spelling_of(name) if self.fit else common_spelling(counts):
                settled[name] = {"spelling": spelling}
                if has_other_spelling(counts, spelling):
                    changes[name] = _respelled(quoted(name), spelling)
        return df.withColumns(changes) if changes else df, settled

    def _refuse_open_quote(self, paths: list[str], dialect: Dialect) -> None:
        """A quote that never closes takes the rest of the file into one cell, and Spark says nothing."""
        escaped = F.regexp_replace("value", r"\\.", "") if dialect.escape == "\\" else F.col("value")
        lines = lines_of(self.spark, paths).withColumn("value", escaped)
        if odd := lines.groupBy("file").agg(F.sum(self._quotes()).alias("n")).where("n % 2 = 1").head():
            raise SparkfeatError(
                f"{odd.file} has a quote that never closes, so the rows after it would be lost. "
                "Close it, or set quote='' if the file uses no quoting."
            )

    def _quotes(self) -> Column:
        return F.length("value") - F.length(F.translate("value", self.options.quote, ""))

    def _partitions(self, files: Sequence[Location]) -> list[str]:
        names = (name for file in files for name in partition_values(folders_between(self.root, file)))
        return list(dict.fromkeys(names))

    def _to_convert(self, names: Collection[str]) -> dict[str, str]:
        return {name: type_ for name, type_ in self.types.items() if type_ != "text" and name in names}


def _respelled(texts: Column, spelling: str) -> Column:
    if spelling.startswith("5"):
        return F.regexp_replace(texts, rf"^({WHOLE})(\.0)?\z", "$1" + spelling.removeprefix("5"))
    cased = {"true": F.lower, "True": F.initcap, "TRUE": F.upper}[spelling](texts)
    return F.when(F.lower(texts).isin("true", "false"), cased).otherwise(texts)


def _charset(encoding: str) -> tuple[str, tuple[str, str] | None]:
    """Spark 4 knows few charsets. So one of single bytes is read as Latin-1, and its other characters are put right."""
    if encoding in _CHARSETS:
        return _CHARSETS[encoding], None
    upper = bytes(range(128, 256))
    characters = "".join(bytes([byte]).decode(encoding, "replace") for byte in upper)
    if characters != upper.decode(encoding, "replace") or b"az,\n".decode(encoding, "replace") != "az,\n":
        raise SparkfeatError(f"Spark cannot read the encoding {encoding}. Convert the file to UTF-8, as with iconv.")
    return "ISO-8859-1", (upper.decode("latin-1"), characters)
