"""Times that are ISO 8601 text. Their values decide the column's type, by the same rule on both engines."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import TIMES
from sparkfeat.errors import SparkfeatError

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d([.,]\d{1,9})?)?"

# For each type, the text that stands for it. Arrow and Java read these patterns alike.
PATTERNS = {
    "date": rf"^({_DATE}|\d{{8}})\z",
    "timestamp_ntz": rf"^{_TIME}\z",
    "timestamp": rf"^{_TIME} ?(Z|[+-]\d\d(:?\d\d)?)\z",
}
_COMPACT_DATE = r"^(\d{4})(\d\d)(\d\d)$"

_COMPILED = {type_: re.compile(pattern.replace(r"\z", r"\Z"), re.ASCII) for type_, pattern in PATTERNS.items()}
_FEW_TEXTS = 64  # Python matches so many sooner than Arrow compiles a pattern.
_DESCRIPTIONS = {"date": "a date", "timestamp_ntz": "a time with no zone", "timestamp": "a time with a zone"}


def examples_of(parts: Iterable[pa.Array]) -> tuple[dict[str, str | None], str | None]:
    """The arguments of `type_of_texts`, for a column of text that comes in parts."""
    found: dict[str | None, str] = {}
    for texts in parts:
        for type_, text in _examples(texts.drop_null()).items():
            found[type_] = min(found.get(type_, text), text)
    return {type_: found.get(type_) for type_ in PATTERNS}, found.get(None)


def _examples(texts: pa.Array) -> dict[str | None, str]:
    """The least text of each type, and under None that of no type. A column of one type gives its first."""
    if len(texts) <= _FEW_TEXTS:
        return {_type_of(text): text for text in sorted(texts.to_pylist(), reverse=True)}
    first = texts[0].as_py()
    if (usual := _type_of(first)) and pc.all(pc.match_substring_regex(texts, PATTERNS[usual])).as_py():
        return {usual: first}
    matches: dict[str | None, pa.Array] = {name: pc.match_substring_regex(texts, own) for name, own in PATTERNS.items()}
    matches[None] = pc.invert(reduce(pc.or_, matches.values()))
    return {type_: pc.min(texts.filter(match)).as_py() for type_, match in matches.items() if match.true_count}


def _type_of(text: str) -> str | None:
    return next((type_ for type_, pattern in _COMPILED.items() if pattern.match(text)), None)


def parsed_times(texts: pa.Array, type_: str, label: str) -> pa.Array:
    """`type_` is what `type_of_texts` gave."""
    if type_ == "null":
        return pa.nulls(len(texts))
    try:
        return texts.cast(TIMES[type_])
    except pa.ArrowInvalid:
        texts = pc.replace_substring_regex(texts, _COMPACT_DATE, r"\1-\2-\3")
        texts = pc.replace_substring_regex(texts, r"[.,](\d{1,6})\d*", r".\1")
        texts = pc.replace_substring_regex(texts, " ([Z+-])", r"\1")
    try:
        return texts.cast(TIMES[type_])
    except pa.ArrowInvalid as error:  # Such as the 31st of June.
        raise no_time_error(label, str(error).split("'")[1]) from None


def type_of_texts(label: str, examples: Mapping[str, str | None], other: str | None) -> str:
    """`examples` has a value that matches each of `PATTERNS`, or None. `other` is one that matches none."""
    if other is not None:
        raise no_time_error(label, other)
    found = {type_: text for type_, text in examples.items() if text is not None}
    if len(found) > 1:
        first, second = [f"{text!r}, which is {_DESCRIPTIONS[type_]}" for type_, text in found.items()][:2]
        raise SparkfeatError(
            f"Column {label} holds {first}, and {second}, so they cannot be put in order. Give them all one form."
        )
    return next(iter(found), "null")


def no_time_error(label: str, text: str) -> SparkfeatError:
    return SparkfeatError(
        f"Column {label} must hold timestamps or dates, but holds the text {text[:80]!r}, which is no ISO 8601 time "
        "such as '2024-07-01T09:00'. Convert it first, as with to_timestamp or pandas.to_datetime."
    )
