"""Keys from files that store no types. They take the type of the other side's keys, where that loses nothing.

Whether a CSV column comes out as integers or as text depends on the values that the file happens to have. So its plain
integers may be compared as text, which gives them back as they were written. And its text may be read as the other
side's type, if every value is plainly of that type. `007` is no plain integer, so it never equals 7.
"""

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import arrow_type, family
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.text_times import PATTERNS, parsed_times

INTEGER = r"(0|-?[1-9][0-9]*)"


class Untyped(str):
    """The type name of a column whose file did not say that type. In all else, it is that name."""


def is_untyped(format_: str | None, type_: str) -> bool:
    """For a column of a file. JSON has numbers, but only text for a date."""
    return format_ == "csv" or (format_ == "json" and type_ == "string")


def met(first: str, second: str) -> set[str]:
    """The types of two columns of keys, once an `Untyped` one has taken the other's."""
    for own, other in [(first, second), (second, first)]:
        if isinstance(own, Untyped) and (own, other) == ("int64", "string"):
            return {other}
    for own, other in [(first, second), (second, first)]:
        if isinstance(own, Untyped) and own == "string" and family(other) in ("number", "bool", "time"):
            return {other}
    return {first, second}


def key_pattern(type_: str) -> str:
    """The text that is plainly a key of this type. Arrow and Java read it alike."""
    if type_ in PATTERNS:
        return PATTERNS[type_]
    if type_ == "bool":
        return r"^(?i:true|false)\z"
    return r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?\z" if type_ == "float64" else rf"^{INTEGER}\z"


def keys_of_text(texts: pa.Array, type_: str, label: str) -> pa.Array:
    """Text as keys of the type that `met` chose."""
    unread = texts.filter(pc.invert(pc.match_substring_regex(texts, key_pattern(type_))))
    if len(unread):
        raise no_key_error(label, pc.min(unread).as_py(), type_)
    if type_ in PATTERNS:
        return parsed_times(texts, type_, label)
    try:
        return texts.cast(arrow_type(type_))
    except pa.ArrowInvalid:  # It has too many digits.
        raise no_key_error(label, max(texts.drop_null().to_pylist(), key=len), type_) from None


def no_key_error(label: str, text: str, type_: str) -> SparkfeatError:
    return SparkfeatError(
        f"Key column {label} holds the text {text[:80]!r}, but is matched with keys of the type {type_}, which cannot "
        "hold it as it is written. Mend the value, or cast the other side's keys to text."
    )
