"""Refuses a DataFrame in which Spark has changed or doubled what is stored, so that no other route would agree."""

import contextlib
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.features.base import fit_columns
from sparkfeat.features.specs import key_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.sources.files import Features, declared
from sparkfeat.spark.schema import numbered, numbered_paths, quoted, spark_type_name
from sparkfeat.spark.tasks import collect
from sparkfeat.storage.listing import lost_as_numbers, partition_values
from sparkfeat.storage.strays import refuse_backups
from sparkfeat.vocabulary.memory import ABSENT

_LOOSE_COLLATIONS = ("LCASE", "_CI", "_AI", "RTRIM")  # These ignore case, accents or trailing spaces.
_PADDED_EXAMPLES = 1000
_REDRAWING = re.compile(r"\bProject \[.*\b(uuid|monotonically_increasing_id)\(")


def refuse_misreadings(df: DataFrame, features: Features, renamed: Mapping[str, str] | None = None) -> None:
    """Checks the columns that the features read. Only a CHAR column of keys takes a Spark job.

    Args:
        renamed: The name in `df` of each of the features' columns, where that differs.
    """
    paths = numbered_paths(df)
    names = {column: (renamed or {}).get(column, column) for column in fit_columns(declared(features))}
    names = {column: name for column, name in names.items() if name in paths}
    fields = {f"p{position}": field for position, field in enumerate(df.schema)}
    for column in filter(names.__contains__, key_columns(declared(features))):
        (root, *_), type_ = paths[names[column]]
        _refuse_collation(names[column], type_)
        declaration = fields[root].metadata.get("__CHAR_VARCHAR_TYPE_STRING", fields[root].dataType.simpleString())
        if re.search(r"\bchar\(", declaration):
            _refuse_padding(df, names[column], features, column)

    files = _input_files(df)
    refuse_backups(files)
    numbers = [name for name in names.values() if family(spark_type_name(paths[name][1])) == "number"]
    _refuse_partitions_as_numbers(files, numbers)


def redrawing_function(df: DataFrame, name: str) -> str | None:
    """The function, such as `uuid`, that draws a column anew each time. It starts no job.

    With only that column selected, the optimised plan computes nothing else. A cached table's own plan does not count.
    """
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):  # Only `explain` shows a plan on Connect too.
        numbered(df).select(quoted(*numbered_paths(df)[name][0])).explain(extended=True)
    optimised = printed.getvalue().partition("== Optimized Logical Plan ==")[2].partition("== Physical Plan ==")[0]
    found = _REDRAWING.search(optimised.partition("InMemoryRelation")[0])
    return found[1] if found else None


def _refuse_collation(name: str, type_: T.DataType) -> None:
    while isinstance(type_, T.ArrayType):
        type_ = type_.elementType
    collation = getattr(type_, "collation", None) or ""  # From Spark 4 on.
    if any(mark in collation.upper() for mark in _LOOSE_COLLATIONS):
        raise SparkfeatError(
            f"Column {name!r} has the collation {collation}, but ids follow the exact text, so values that Spark takes "
            "for one, such as 'a' and 'A', would have different ids. Give them one spelling on every route, as with "
            "lower, and collate the column as UTF8_BINARY."
        )


def _refuse_padding(df: DataFrame, name: str, features: Features, column: str) -> None:
    """A CHAR column is harmless if its values fill it, as country codes do, or if the fit knows them padded."""
    path, type_ = numbered_paths(df)[name]
    values = numbered(df).select(quoted(*path).alias("value"))
    while isinstance(type_, T.ArrayType):
        values, type_ = values.select(F.explode("value").alias("value")), type_.elementType
    if not isinstance(type_, T.StringType | T.CharType):
        return
    if df.isStreaming:
        padded = ["a "]  # A stream cannot be searched.
    else:
        padded = [row.value for row in collect(values.where(F.col("value").endswith(" ")).limit(_PADDED_EXAMPLES))]
    if padded and not (isinstance(features, FittedFeatures) and _knows_any(features, column, padded)):
        raise SparkfeatError(
            f"Column {name!r} is a CHAR, which Spark pads with spaces, so {padded[0]!r} here would have another id "
            f"than {padded[0].rstrip(' ')!r} from a file or a request. Select it with rtrim."
        )


def _knows_any(fitted: FittedFeatures, column: str, texts: list[str]) -> bool:
    keys = pa.array([text.encode() for text in texts], KEY_TYPE)
    fits = (fit for fit in fitted.fits if fit.feature.columns == (column,) and fit.statistics.vocabulary)
    return any((fit._look_up(keys, "string")[0] != ABSENT).any() for fit in fits)


def _input_files(df: DataFrame) -> list[Path]:
    """Only their names matter, so a file in a store is a `Path` too."""
    try:
        urls = df.inputFiles()
    except Exception:  # A stream has none. For any other fault, the work itself will say what is wrong.
        return []
    return [Path(unquote(parts.netloc + parts.path)) for parts in map(urlsplit, urls)]


def _refuse_partitions_as_numbers(files: Sequence[Path], numbers: Sequence[str]) -> None:
    """Spark guesses a partition column's type. It makes 7.0 of both `7d` and `7f`, and 7 of both `007` and `7`."""
    texts: dict[str, set[str]] = defaultdict(set)
    for folder in {file.parent for file in files}:
        for column, text in partition_values(folder.parts).items():
            if text is not None:
                texts[column.lower()].add(text)
    for name in numbers:
        if lost := lost_as_numbers(texts[name.lower()]):
            raise SparkfeatError(
                f"Partition column {name!r} has the folders {listed(lost, 3)}, which Spark took for numbers, so they "
                "would be merged or be unknown in serving. Read the table with read_input and the declared features, "
                "or with a schema in which the column is a string."
            )
