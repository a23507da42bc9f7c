"""`open_source`: the one way to open a table on this machine, and the one place that tells a path's format."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeGuard

import pyarrow as pa

from sparkfeat.columns.arrays import is_polars, is_table
from sparkfeat.columns.parsing import TextOptions
from sparkfeat.errors import SparkfeatError, some_text, suggest
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.sources.base import Source
from sparkfeat.sources.delta import DeltaTable
from sparkfeat.sources.files import (
    Features,
    ParquetSource,
    RecordSource,
    TextSource,
    WantedTextSource,
    refuse_text_options,
)
from sparkfeat.sources.memory import ArrowSource, DatasetSource, LazyFrameSource, MemorySource
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.sources.parsed import VALUE_OPTIONS, with_parsed_text
from sparkfeat.storage.delta_versions import delta_choice, require_delta, with_chosen_version
from sparkfeat.storage.files import COMPRESSIONS, read_start
from sparkfeat.storage.listing import is_unfinished, match_files
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.storage.remote import RemotePath
from sparkfeat.tfrecord.frames import is_tfrecord

READING_OPTIONS = ("format", "version", "timestamp", *(option.name for option in fields(TextOptions)))
WITHOUT_FILES = ("table", "jdbc")

_LOCAL_FORMATS = ("parquet", "delta", "csv", "json", "tfrecord")
_ALIASES = {"tsv": "csv", "jsonl": "json"}
_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **{f".{name}": name for name in ("parquet", "orc", "avro", "xml")},
}
_BY_START = {b"PAR": "parquet", b"ORC": "orc", b"Obj\x01": "avro"}


def open_source(
    data: Any, features: Features, columns: Sequence[str] | None, options: Mapping[str, Any], keeps_text: bool = True
) -> Source:
    """Opens any table or path that the public functions take. A source that is open already is given back.

    Args:
        features: What the table is read for. They give types to text, and fitted ones read it as their fit did.
        columns: Those that may be read, or None for all. The table may lack some.
        options: Some of `READING_OPTIONS`. One that is None counts as not given.
        keeps_text: Whether a Parquet partition such as `code=007` stays text in a new fit, as in `read_input`.
            Otherwise it has the type that Spark gives it, as in `fit_parquet`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    value_options = {name: value for name, value in options.items() if name in VALUE_OPTIONS}
    if is_path(data):
        source = _open_files(locate(data), features, columns, options, keeps_text)
        if isinstance(source, TextSource):
            return source
    else:
        refuse_options(options.keys() - value_options.keys(), "is for files, but the data is no path")
        if isinstance(data, Source):
            return with_parsed_text(data, features, columns, options) if options else data
        source = _open_held(data, features, columns)
    return with_parsed_text(source, features, columns, value_options)


def open_wanted(data: Any, wanted: Mapping[str, str], options: Mapping[str, Any], reads_others: bool = False) -> Source:
    """`open_source` for no features. CSV and JSON are typed by the uses in `wanted`, as in `TextTable.guess_types`."""
    options = {name: value for name, value in options.items() if value is not None}
    if is_path(data):
        root, chosen = with_chosen_version(locate(data), options)
        format_ = local_format(root, chosen)
        if format_ in ("csv", "json"):
            text_options = {name: value for name, value in chosen.items() if name != "format"}
            return WantedTextSource(root, format_, wanted, text_options, reads_others)
    layout_options = {name: value for name, value in options.items() if name not in VALUE_OPTIONS}
    return open_source(data, (), None if reads_others else list(wanted), layout_options)


def _open_held(data: Any, features: Features, columns: Sequence[str] | None) -> Source:
    if hasattr(data, "mapInArrow"):
        raise SparkfeatError(
            "The data is a Spark DataFrame, which this reads only from its path or after toPandas(). On Spark, use "
            "sparkfeat.spark.infer_features, sparkfeat.spark.FeatureEncoder and its model, write_dataset or a Scorer."
        )
    if isinstance(data, pa.RecordBatchReader):  # It can be read only once, and a fit may need a second pass.
        data = data.read_all()
    if isinstance(features, FittedFeatures) and is_table(data):
        data = features._with_own_names(data)
    if is_polars(data, "LazyFrame"):
        return LazyFrameSource(data, columns or ())
    if isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())):
        return DatasetSource(data)
    if isinstance(features, FittedFeatures):
        return MemorySource(data, columns or (), features)
    return ArrowSource(data) if isinstance(data, pa.Table) else MemorySource(data, columns or ())


def is_path(data: Any) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike | RemotePath)


def refuse_options(options: Iterable[str], why: str) -> None:
    """For data that takes none. `why` says what a reading option is for instead."""
    for name in sorted(options):
        if name not in READING_OPTIONS:
            raise SparkfeatError(f"There is no option {name!r}. {suggest(name, READING_OPTIONS)}")
        raise SparkfeatError(f"The option {name!r} {why}. Leave it out.")


def local_format(root: Location, options: Mapping[str, Any]) -> str:
    """Refuses what only Spark can read."""
    format_ = format_name(options.get("format")) or find_format(root)
    if format_ not in _LOCAL_FORMATS:
        raise SparkfeatError(
            f"{root} is read as {format_}, but without Spark sparkfeat reads Parquet, Delta, CSV, JSON and TFRecord. "
            "Use Spark, or convert it to Parquet."
        )
    if options.get("sql") is not None:
        raise SparkfeatError(f"The sql step for {root} needs Spark. Use Spark, or filter the table beforehand.")
    return format_


def format_name(given: object) -> str | None:
    """The usual name of a format that the user gave, or None if none was given."""
    if given is None:
        return None
    name = some_text("format", given).lower()
    return _ALIASES.get(name, name)


def find_format(root: Location) -> str:
    """Returns Spark's name for the table's format, or "tfrecord". Files that show no other format are CSV."""
    if delta_choice(root):
        return "delta"
    if is_unfinished(root) and is_tfrecord(root):
        return "tfrecord"
    files = match_files(root)
    known = [name for name in map(_by_name, files) if name]
    if known:
        return "parquet" if "parquet" in known else known[0]
    if is_tfrecord(root):
        return "tfrecord"
    head = read_start(files[0], 64)
    for start, name in _BY_START.items():
        if head.startswith(start) and b"\0" in head:
            return name
    import webencodings  # A server that only encodes may lack it.

    text, _ = webencodings.decode(head, "latin1")  # It heeds a byte order mark.
    return "json" if text.lstrip().startswith(("{", "[")) else "csv"


def _open_files(
    path: Location, features: Features, columns: Sequence[str] | None, options: Mapping[str, Any], keeps_text: bool
) -> Source:
    root, options = with_chosen_version(path, options)
    format_ = local_format(root, options)
    options = {name: value for name, value in options.items() if name != "format"}
    if format_ in ("csv", "json"):
        return TextSource(root, format_, features, columns, options)
    options = {name: value for name, value in options.items() if name not in VALUE_OPTIONS}
    if format_ == "tfrecord" and options.keys() <= {"columns"}:
        return RecordSource(root, features, options.get("columns", columns))
    refuse_text_options(options, root, format_)
    if options:
        raise SparkfeatError(
            f"The option {min(options)!r} is misspelt, or is for Spark's reader, which {root} is not read with."
        )
    if format_ == "parquet":
        return ParquetSource(ParquetTable(root, columns), features, keeps_text)
    choice = require_delta(root)
    source = ParquetSource(DeltaTable(choice, columns), features)
    source.follows_latest = choice.is_latest
    return source


def _by_name(file: Location) -> str | None:
    suffixes = [suffix.lower() for suffix in file.suffixes if suffix not in COMPRESSIONS]
    return _BY_SUFFIX.get(suffixes[-1]) if suffixes else None
