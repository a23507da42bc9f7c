"""Times that are ISO 8601 text. Their values decide the column's type, by the same rule on both engines."""

from collections.abc import Mapping

from sparkfeat.errors import SparkfeatError

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?"

# For each type, the text that stands for it. Arrow and Java read these patterns alike.
PATTERNS = {
    "date": rf"^{_DATE}\z",
    "timestamp_ntz": rf"^{_TIME}\z",
    "timestamp": rf"^{_TIME}(Z|[+-]\d\d(:?\d\d)?)\z",
}
_DESCRIPTIONS = {"date": "a date", "timestamp_ntz": "a time with no zone", "timestamp": "a time with a zone"}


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
