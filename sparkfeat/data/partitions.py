"""Hive partitions: columns whose values are in folder names, such as `month=01/`."""

import datetime
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.types import stem

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "uint": int,
    "float": float,
    "decimal": Decimal,
    "bool": {"true": True, "false": False}.__getitem__,
    "date": datetime.date.fromisoformat,
    "timestamp_ntz": datetime.datetime.fromisoformat,
}


def partition_values(folders: Iterable[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == NULL_PARTITION else unquote(text) for name, text in pairs}


def are_plain_integers(texts: Iterable[str | None]) -> bool:
    """Whether integers would lose nothing of these texts. `01` is not plain."""
    return all(text is None or _PLAIN_INTEGER.fullmatch(text) for text in texts)


def typed_partition(column: str, text: str | None, fitted_type: str) -> Any:
    """The value in the type that the fit saw, so `01` is 1 only if it was 1 then. Text, if it has no such value."""
    if stem(fitted_type) == "timestamp":
        raise SparkfeatError(
            f"Column {column!r} is a timestamp partition, whose folder names give no time zone. "
            "Partition by a date instead, and keep the timestamp in the files."
        )
    if text is None:
        return None
    try:
        value = _PARSERS.get(stem(fitted_type), str)(text)
        pa.scalar(value)
    except (ValueError, KeyError, ArithmeticError):
        return text
    return value
