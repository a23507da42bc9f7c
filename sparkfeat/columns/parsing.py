"""The ways to read text as a number or as a time. Each gives null for a text that it cannot read."""

import codecs
import contextlib
import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.times import seconds_of_day
from sparkfeat.errors import SparkfeatError, one_of, some_text, suggest, true_or_false

# The options of `read_input` for text files.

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


Reading = Callable[[pa.Array], pa.Array]

# In a column of numbers or times, in any case.
MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "?", "-", "\\n"])

_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_CLOCK = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" *(?P<half>[ap]m)? *(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)
_DATES = [
    re.compile(date + _CLOCK, re.ASCII)
    for date in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<first>\d\d?)([-/.])(?P<other>\d\d?)\2(?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<day>\d\d?)[- ](?P<month>[a-z]+)\.?,?[- ](?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<month>[a-z]+)\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]


class Format(NamedTuple):
    """One way to write numbers or times, by the option that would choose it."""

    option: str
    value: str | bool

    def __str__(self) -> str:
        return f"{self.option}={self.value!r}"

    def to_json(self) -> dict[str, Any]:
        return {self.option: self.value}


def readings(type_: str, options: TextOptions, fitted: TextOptions | None = None) -> dict[Format, Reading]:
    """Those that the options leave open. The options of a fit, `fitted`, rule none out, but may add one."""
    if type_ == "number":
        return {Format("decimal", mark): partial(_numbers, mark) for mark in options.decimal or ".,"}
    if pattern := options.date_format:
        return {Format("date_format", pattern): partial(_each_distinct, partial(_formatted, pattern))}
    if options.day_first is not None:
        return {Format("day_first", options.day_first): partial(_times, options.day_first, False)}
    is_guess = fitted is None or fitted.day_first is None
    orders: dict[Format, Reading] = {
        Format("day_first", order): partial(_times, order, is_guess) for order in (True, False)
    }
    return orders | readings(type_, fitted) if fitted and fitted.date_format else orders


def present(texts: pa.Array) -> pa.Array:
    """Trimmed, and null for each way to write that a value is missing."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), MISSING), None, texts)


def _numbers(mark: str, texts: pa.Array) -> pa.Array:
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64())
    groups = _SPACERS + {".": ",", ",": "."}[mark]
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+|[1-9]\d?([{groups}]\d\d)+[{groups}]\d{{3}})"
    pattern = rf"(?i)^[+-]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    for old, new in {"\N{MINUS SIGN}": "-", "(?i)^true$": "1", "(?i)^false$": "0"}.items():
        texts = pc.replace_substring_regex(texts, old, new)
    texts = pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)
    return pc.replace_substring(pc.replace_substring_regex(texts, rf"[{groups}]|^\+", ""), ",", ".").cast(pa.float64())


def _times(day_first: bool, is_guess: bool, texts: pa.Array) -> pa.Array:
    """As ISO 8601 text, which leaves the question of zones to the feature."""
    for type_ in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            texts.cast(type_)
            return texts
    return _each_distinct(partial(_spelled, day_first, is_guess), texts)


def _each_distinct(parse: Callable[[str], str], texts: pa.Array) -> pa.Array:
    def attempt(text: str) -> str | None:
        try:
            return parse(text)
        except (ValueError, KeyError):
            return None

    encoded = texts.dictionary_encode()
    return pa.array(map(attempt, encoded.dictionary.to_pylist()), texts.type).take(encoded.indices)


def _formatted(pattern: str, text: str) -> str:
    moment = datetime.datetime.strptime(text, pattern)
    return moment.isoformat() if re.search("%[HIXc]", pattern) else moment.date().isoformat()


def _spelled(day_first: bool, is_guess: bool, text: str) -> str:
    if seconds_of_day(text) is not None:
        return text
    with contextlib.suppress(ValueError):
        if not text.isdigit() or len(text) == len("20240131"):  # Python would read most counts of seconds as dates.
            datetime.datetime.fromisoformat(text)
            return text
    normalised = " ".join(text.lower().split())
    matches = (pattern.fullmatch(normalised) for pattern in _DATES)
    parts = next(filter(None, matches), None)
    if parts is None:
        raise ValueError(text)
    if "first" in parts.groupdict():
        day_first |= is_guess and parts[2] == "."  # Where dates have points, the day comes first.
        day, month = parts.group("first", "other")[:: 1 if day_first else -1]
    else:
        day, month = parts.group("day", "month")
    date = datetime.date(int(parts["year"]), int(month) if month.isdigit() else _MONTHS[month], int(day))
    if parts["hour"] is None:
        return date.isoformat()
    hour = int(parts["hour"])
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    zone = "Z" if (parts["zone"] or "").isalpha() else parts["zone"] or ""
    iso = f"{date}T{hour:02}:{parts['minute']}:{parts['second'] or '00'}.{(parts['fraction'] or '0')[:6]}{zone}"
    return datetime.datetime.fromisoformat(iso).isoformat()
