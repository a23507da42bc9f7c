"""Turns the evidence of a pass into messages."""

from collections.abc import Mapping

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.readings import Format

_HINTS = {
    "number": "If it stands for a missing value, list it in null_values=.",
    "time": "For another spelling, set date_format=, such as '%d/%m/%y %H:%M'.",
}
_BAD_ROWS = ("malformed", "repeated", "unread", "total")


def refuse_unreadable(evidence: Evidence, encoding: str) -> None:
    """After these faults, nobody knows which rows the file has. So they cannot be skipped."""
    if example := evidence.examples.get(("garbled",)):
        raise SparkfeatError(
            f"{example[0]} holds the mark for a character that was lost before it was saved: {example[1]!r}. "
            f"Export it again. If the mark is meant, set encoding={encoding!r}."
        )
    if example := evidence.examples.get(("stray quote",)):
        raise SparkfeatError(
            f"{example[0]} has a stray quote inside a quoted value, after {example[1][:80]!r}. Mend it, set escape= if "
            "another character marks such quotes, or set quote='' if the file uses no quoting."
        )
    if example := evidence.examples.get(("open quote",)):
        raise SparkfeatError(
            f"{example[0]} has a quote that never closes, so the rows after {example[1][:80]!r} would be lost. "
            "Close it, or set quote='' if the file uses no quoting."
        )


def bad_row_messages(
    evidence: Evidence, width: int | None, types: Mapping[str, str], formats: Mapping[str, Format]
) -> list[str]:
    """A message for each kind of bad row. `width` is the number of a CSV file's columns, and None for JSON."""
    messages = []
    if example := evidence.examples.get(("malformed",)):
        need = "parse as JSON" if width is None else f"have the {width} values that its columns need"
        messages.append(f"{example[0]} has a row that does not {need}: {example[1]!r}.")
    if example := evidence.examples.get(("repeated",)):
        messages.append(f"{example[0]} repeats its header or its title among the rows: {example[1]!r}.")
    for name, format_ in formats.items():
        if example := evidence.examples.get(("unread", name, str(format_))):
            file, text = example
            read_as = f" with {format_}" if any(mark in text for mark in ".,/") else ""
            hint = _HINTS[types[name]]
            messages.append(f"{file}: column {name!r} holds {text!r}, which is no {types[name]}{read_as}. {hint}")
    return messages


def refuse_bad_rows(messages: list[str], bad_rows: str) -> None:
    if messages and bad_rows == "error":
        raise SparkfeatError(f"{messages[0]} To leave such rows out and have them counted, set bad_rows='skip'.")


def count_bad_rows(evidence: Evidence) -> int:
    """From the evidence of a conversion, which notes each row once."""
    return sum(count for key, count in evidence.counts.items() if key[0] in _BAD_ROWS)
