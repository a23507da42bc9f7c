"""The options of `read_input` for text files."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sparkfeat.errors import SparkfeatError, one_of, some_text, suggest, true_or_false

_TYPES = ("text", "number", "time")


@dataclass(frozen=True)
class TextOptions:
    """None leaves the choice to what the files show."""

    sep: str | None = None
    quote: str = '"'
    escape: str | None = None
    encoding: str | None = None
    columns: Sequence[str] | None = None
    trim: bool = True
    decimal: str | None = None
    day_first: bool | None = None
    date_format: str | None = None
    null_values: Sequence[str] = ()
    types: Mapping[str, str] = field(default_factory=dict)
    bad_rows: str = "error"

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "TextOptions":
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            hint = _OTHER_NAMES.get(name) or suggest(name, [*known, "format", "sql"])
            raise SparkfeatError(f"There is no option {name!r} for CSV or JSON. {hint}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if self.sep is not None and not (isinstance(self.sep, str) and re.fullmatch(r"[^\\\r\n]+", self.sep)):
            raise SparkfeatError(
                f"sep must be one or more characters, with no backslash or line break, but is {self.sep!r}. "
                'It is no pattern. In YAML, a tab is "\\t" in double quotes.'
            )
        for name in ("quote", "escape"):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, str) and (len(value) == 1 or (name, value) == ("quote", ""))
            ):
                raise SparkfeatError(f"{name} must be one character, but is {value!r}.")
        for name in ("columns", "null_values"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)):
                raise SparkfeatError(f"{name} must be a list of texts, but is {value!r}.")
        if not isinstance(self.types, Mapping):
            raise SparkfeatError(f"types must be a mapping such as {{'delay': 'number'}}, but is {self.types!r}.")
        for column, type_ in self.types.items():
            one_of(f"The type of {column!r}", type_, _TYPES)
        one_of("decimal", self.decimal or ".", (".", ","))
        one_of("bad_rows", self.bad_rows, ("error", "skip"))
        true_or_false("trim", self.trim)
        if self.day_first is not None:
            true_or_false("day_first", self.day_first)
        if self.date_format is not None and "%" not in some_text("date_format", self.date_format):
            raise SparkfeatError(
                f"date_format must be as for strptime, such as '%d/%m/%y', but is {self.date_format!r}."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise SparkfeatError(f"encoding must be one such as 'cp1252', but is {self.encoding!r}.") from None


_OTHER_NAMES = {
    "header": "The header is found by the features' columns. For a file with none, give columns=[...].",
    "delimiter": "Use sep.",
    "thousands": "Use decimal: the other mark then parts the thousands.",
    "mode": "Use bad_rows='skip' to leave bad rows out.",
    "nullValue": "Use null_values=[...].",
    "na_values": "Use null_values=[...].",
    "inferSchema": "The features decide the types. For other columns, use types={...}.",
    "multiLine": "Quoted line breaks are always read.",
}
