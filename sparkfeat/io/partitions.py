"""Hive partitions: columns whose values are in folder names, such as `month=01/`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sparkfeat.columns.keys import PARSERS
from sparkfeat.columns.types import family, stem
from sparkfeat.errors import SparkfeatError

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_INFERRED = {
    r"[+-]?\d+": "int",
    r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?": "float64",
    r"\d{4}-\d\d-\d\d": "date",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d)?": "timestamp",
}


def partition_values(folders: Iterable[str]) -> dict[str, str | None]:
    """The column names and values in folder names such as `month=01`."""
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == NULL_PARTITION else unquote(text) for name, text in pairs}


def are_plain_integers(texts: Iterable[str | None]) -> bool:
    """Whether integers would lose nothing of these texts. `01` is not plain."""
    return all(text is None or _PLAIN_INTEGER.fullmatch(text) for text in texts)


def inferred_type(texts: Collection[str | None]) -> str:
    """The type that Spark gives a partition column with these folder names."""
    present = [text for text in texts if text is not None]
    if not present:
        return "null"
    for pattern, name in _INFERRED.items():
        if all(re.fullmatch(pattern, text, re.ASCII) for text in present):
            return _integer_type([int(text) for text in present]) if name == "int" else name
    return "string"


def _integer_type(values: Collection[int]) -> str:
    """The narrowest of Spark's types for a partition that holds all the values."""
    for bits in (32, 64):
        limit = 2 ** (bits - 1)
        if all(-limit <= value < limit for value in values):
            return f"int{bits}"
    return "decimal(38,0)"


def are_java_numbers(texts: Iterable[str | None]) -> bool:
    """Whether Spark reads these as doubles only because Java lets a number end in a letter, as `7d` does."""
    present = [text for text in texts if text is not None]
    bare = [_without_java_suffix(text) for text in present]
    return bare != present and family(inferred_type(bare)) == "number"


def lost_as_numbers(texts: Collection[str | None]) -> list[str]:
    """Some folder names that Spark would merge or cut by taking them for numbers: `7d`, or `007` beside `7`."""
    present = sorted(text for text in set(texts) if text is not None)
    if are_java_numbers(present):
        return [text for text in present if text[-1].isalpha()]
    by_value = defaultdict(list)
    for text in present if family(inferred_type(present)) == "number" else ():
        by_value[Decimal(text)].append(text)
    return next((spellings for spellings in by_value.values() if len(spellings) > 1), [])


def altered_by_spark(folders: Iterable[Mapping[str, str | None]]) -> set[str]:
    """The partition columns that Spark's guess at a type would change, as it makes 7 of `007`."""
    pairs = {pair for values in folders for pair in values.items()}
    return {name for name, text in pairs if not are_plain_integers([text]) and inferred_type([text]) != "date"}


def typed_partition(column: str, text: str | None, fitted_type: str) -> Any:
    """Parses a folder's value as the fitted type, so `01` is 1 only if it was 1 in the fit. Otherwise it stays text."""
    if stem(fitted_type) == "timestamp":
        raise SparkfeatError(
            f"Column {column!r} is a timestamp partition, whose folder names give no time zone. "
            "Partition by a date instead, and keep the timestamp in the files."
        )
    if text is None:
        return None
    if fitted_type == "float64" and are_java_numbers([text]):
        raise SparkfeatError(
            f"Partition column {column!r} is read as a number, but holds {text!r}. spark.read.parquet takes that for "
            f"{float(_without_java_suffix(text))} and drops the letter, which no other reader does. "
            "Fit it as a Categorical through read_input or fit_parquet, or rename the folders."
        )
    parse = PARSERS.get(stem(fitted_type), str)
    try:
        value = parse(text)
        pa.scalar(value)  # It raises if Arrow cannot hold the value.
    except (ValueError, KeyError, ArithmeticError):
        return text
    return value


def _without_java_suffix(text: str) -> str:
    return re.sub(r"(?<=[0-9.])[dDfF]$", "", text)
