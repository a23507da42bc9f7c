"""Turns a table's columns of text into numbers and times, in two passes.

The first pass, `Cells.examine`, tries every format on every value, and counts what it finds as `Evidence`. From the
whole table's evidence, `_FormatChooser` picks one format for each column. The second pass, `Cells.convert`, applies it.

The first pass also notes how keys are spelled, since pandas writes 5 as `5.0` in a file with an empty cell. A spelling
is named by an example of it.
"""

import itertools
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.parsing import (
    Format,
    Reading,
    TextOptions,
    differ,
    in_other_units,
    is_unread,
    no_value,
    other_unit,
    present,
    readings,
    resembles_iso,
    rows_by_unit,
    split_amounts,
    unit_fits,
    with_null_numbers,
    with_nulls,
)
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.fitted.reading import StoredReading, map_text
from sparkfeat.sources.text.chunks import Evidence, Key

Columns = dict[str, pa.Array]

_POINT = Format("decimal", ".")
_COMMA = Format("decimal", ",")
_BAD_ROWS = ("malformed", "repeated", "unread", "unit", "total")
_POINT_CURRENCIES = ("$", "US$", "USD", "£", "GBP", "¥", "円", "JPY", "元", "CNY", "₹", "INR", "₩", "원", "KRW")
_MANY_GROUPED = 40  # Of fractions that lose their last zeros, one in ten is shorter. So many would show one.

WHOLE = r"-?(?:0|[1-9][0-9]*)"
ANY_WHOLE_NUMBER = r"^(?:\+|(-))?0*(\d+)(?:\.0*)?$"  # Its two groups are the plain spelling.

_NUMBERS = {"5": WHOLE, "5.0": rf"{WHOLE}\.0", "5.5": rf"{WHOLE}\.[0-9]*[1-9]"}
_BOOLEANS = {"true": "true|false", "True": "True|False", "TRUE": "TRUE|FALSE", "tRUE": "(?i:true|false)"}
_PATTERNS = _NUMBERS | _BOOLEANS
_OTHER = "other"


@dataclass(frozen=True)
class Cells:
    """Checks and types the columns of files that are laid out alike."""

    types: Mapping[str, str]  # "number" or "time", for the columns of text that must become one.
    keys: tuple[str, ...]  # The columns whose spellings are noted.
    options: TextOptions
    fit: StoredReading | None
    units: Mapping[str, str] = field(default_factory=dict)  # From `choose_units`, once the table has been examined.

    def examine(self, columns: Columns, evidence: Evidence) -> None:
        for name in self.types:
            self._try_formats(name, present(self._with_nulls(columns[name])), evidence)
        for name in self.keys:
            _note_spellings(name, self._with_nulls(columns[name]), evidence)

    def chooser(self, evidence: Evidence, sep: str | None) -> "_FormatChooser":
        candidates = {name: list(self._readings(name)) for name in self.types}
        return _FormatChooser(candidates, evidence, sep, self.fit)

    def convert(self, columns: Columns, formats: Mapping[str, Format], evidence: Evidence) -> Columns:
        """The good rows, typed. `evidence` learns of the others, each once."""
        columns = {name: self._with_nulls(values) for name, values in columns.items()}
        is_bad = np.zeros(len(next(iter(columns.values()))), bool)
        for name, format_ in formats.items():
            texts = present(columns[name])
            plain, units = split_amounts(texts) if self.types[name] == "number" else (texts, {})
            columns[name] = values = self._readings(name)[format_](plain)
            faults: dict[Key, np.ndarray] = {("unread", name, str(format_)): is_unread(texts, values)}
            for found, mask in in_other_units(values, units, self.units.get(name, "")).items():
                faults["unit", name, found] = mask
            for key, mask in faults.items():
                evidence.note_values(key, mask & ~is_bad, texts)
                is_bad |= mask
            if self.types[name] == "time" and self._encoder_would_swap:
                columns[name] = pc.replace_substring_regex(values, r"^(\d{4})-(\d\d)-", r"\1\2")
        null_numbers = self.options.null_numbers
        columns = {name: with_null_numbers(values, null_numbers) for name, values in columns.items()}
        if not is_bad.any():
            return columns
        return {name: values.filter(pa.array(~is_bad)) for name, values in columns.items()}

    @property
    def _encoder_would_swap(self) -> bool:
        """The encoder applies the fit's format to these times again, so `2024-03-01` must then be `20240301`."""
        fitted = self.fit.text_options.date_format if self.fit else None
        return resembles_iso(self.options.date_format) or resembles_iso(fitted)

    def _readings(self, name: str) -> dict[Format, Reading]:
        return readings(self.types[name], self.options, self.fit.text_options if self.fit else None)

    def _try_formats(self, name: str, texts: pa.Array, evidence: Evidence) -> None:
        plain, units = split_amounts(texts) if self.types[name] == "number" else (texts, {})
        results = {format_: read(plain) for format_, read in self._readings(name).items()}
        for format_, values in results.items():
            evidence.note_values(("unread", name, str(format_)), is_unread(texts, values), texts)
        for first, second in itertools.combinations(results, 2):
            evidence.note_values(_differs_key(name, first, second), differ(results[first], results[second]), texts)
        if self.types[name] == "number":
            for unit, mask in rows_by_unit(pc.coalesce(*results.values()), units).items():
                evidence.note_values(("unit", name, unit), mask, texts)
            evidence.note(("numbers", name), count=len(texts) - texts.null_count)
        if _COMMA in results:
            evidence.note_values(("point", name), as_mask(pc.match_substring(texts, ".")), texts)
            evidence.note_values(("comma", name), as_mask(pc.match_substring(texts, ",")), texts)
            has_three_digits = pc.and_(pc.equal(pc.binary_length(plain), 3), pc.ascii_is_decimal(plain))
            evidence.note_values(("hundreds", name), as_mask(has_three_digits), texts)

    def _with_nulls(self, values: pa.Array) -> pa.Array:
        return map_text(values, lambda texts: with_nulls(texts, self.options.null_values))


def _differs_key(column: str, first: Format, second: Format) -> Key:
    """Under it are counted the values that both formats read, and with different results."""
    return ("differs", column, *sorted([str(first), str(second)]))


class _FormatChooser:
    """Chooses the format of each column of numbers or times, from its values, the other columns and the fit.

    Args:
        candidates: The formats that the options leave open for each column.
        sep: None for JSON, and "" for a table that is no text file.
    """

    def __init__(
        self, candidates: Mapping[str, Sequence[Format]], evidence: Evidence, sep: str | None, fit: StoredReading | None
    ) -> None:
        self._evidence, self._sep, self._fit = evidence, sep, fit
        self._best = {column: self._reading_most(column, formats) for column, formats in candidates.items()}
        self._fitted: dict[str, Format] = {}
        for column, formats in candidates.items():
            if fit and (fitted := fit.format_of(column)) and fitted in formats:
                self._fitted[column] = fitted
        # For each format, a column whose values show it. One that is as it was in the fit tells nothing new.
        self._shown: dict[Format, str] = {}
        for column, best in self._best.items():
            if len(best) == 1 and best[0] != self._fitted.get(column):
                self._shown.setdefault(best[0], column)

    def choose(self, column: str) -> Format:
        best = self._best[column]
        if fitted := self._fitted.get(column):
            self._refuse_change_since_fit(column, fitted)
            if fitted in best:
                return fitted
        example = self._ambiguous_value(column)
        if example is None:
            return best[0]
        shown = [format_ for format_ in best if format_ in self._shown]
        if self._fit is None and len(shown) == 1:
            return shown[0]
        file, text = example
        # Where commas part the cells, and in JSON, a point is a decimal point.
        is_fraction = _POINT in best and "," not in text and self._sep in (",", None)
        if is_fraction and (self._fit is None or shown in ([], [_POINT])):
            return _POINT
        grouped = self._with_thousands(column, text)
        if self._fit is None and grouped and grouped in best:
            return grouped
        witness = "no other value" if self._fit is None else "neither the fit nor another value of the column"
        raise SparkfeatError(
            f"{file}: column {column!r} holds {text!r}, which can be read in two ways, and {witness} shows which. "
            f"Set {' or '.join(map(str, best))}."
        )

    def is_settled(self, column: str) -> bool:
        """Whether the choice matters. It does not for whole numbers or ISO dates, which every format reads alike."""
        best = self._best[column]
        return len(best) == 1 or self._fitted.get(column) in best or self._ambiguous_value(column) is not None

    def _with_thousands(self, column: str, text: str) -> Format | None:
        """The format in which the mark of an ambiguous `1,234` parts the thousands, if the column shows that it does.

        Dollars and pounds have no decimal comma. And a program that writes 872 with no mark would write `2,5` for
        `2,500`, so many such values with three digits after the mark are no fractions.
        """
        has_comma = "," in text
        if has_comma and any(("unit", column, unit) in self._evidence for unit in _POINT_CURRENCIES):
            return _POINT
        marked = self._evidence.counts["comma" if has_comma else "point", column]
        if marked >= _MANY_GROUPED and ("hundreds", column) in self._evidence:
            return _POINT if has_comma else _COMMA
        return None

    def _reading_most(self, column: str, formats: Sequence[Format]) -> list[Format]:
        unread = {format_: self._evidence.counts["unread", column, str(format_)] for format_ in formats}
        return [format_ for format_, count in unread.items() if count == min(unread.values())]

    def _ambiguous_value(self, column: str) -> tuple[str, str] | None:
        """A file and a text on which the best formats disagree."""
        keys = (_differs_key(column, *pair) for pair in itertools.combinations(self._best[column], 2))
        return next(filter(None, map(self._evidence.examples.get, keys)), None)

    def _refuse_change_since_fit(self, column: str, fitted: Format) -> None:
        best = self._best[column]
        for other in best:
            example = self._evidence.examples.get(_differs_key(column, fitted, other))
            if example is None:
                continue
            file, text = example
            if fitted not in best:
                sign = "its other values show"
            elif other in self._shown:
                sign = f"column {self._shown[other]!r} shows"
            elif other == _POINT and "," not in text and self._is_json_after_csv():
                sign = "JSON writes numbers with"
            else:
                continue
            raise SparkfeatError(
                f"{file}: column {column!r} holds {text!r}, which can be read in two ways. The fit read the column "
                f"with {fitted}, but {sign} {other}. Set the one that is right for this file."
            )

    def _is_json_after_csv(self) -> bool:
        return self._sep is None and self._fit is not None and self._fit.format != "json"


def choose_units(evidence: Evidence, fit: StoredReading | None, fitted_as_numbers: Container[str]) -> dict[str, str]:
    """The unit of each column of numbers: that of the fit, or else the commonest. Plain numbers have ""."""
    units = {}
    for _, key in sorted((count, key) for key, count in evidence.counts.items() if key[0] == "unit"):
        _, column, unit = key
        if fit:
            unit = fit.unit_of(column)
        elif column in fitted_as_numbers:
            unit = ""
        units[column] = unit
    return units


def settled_amounts(column: str, unit: str, decimal: str | None, evidence: Evidence) -> dict[str, Any]:
    """The "unit" and the "thousands" of `StoredReading`, where the column has them."""
    if unit:
        return {"unit": unit}
    if decimal == "," and ("point", column) in evidence:
        return {"thousands": {name: evidence.counts[name, column] for name in ("numbers", "point", "comma")}}
    return {}


def _note_spellings(column: str, texts: pa.Array, evidence: Evidence) -> None:
    evidence.note_values(("padded", column), as_mask(pc.not_equal(pc.ascii_trim_whitespace(texts), texts)), texts)
    if ("spelled", column, _OTHER) in evidence:
        return
    encoded = texts.dictionary_encode()
    unmatched = as_mask(texts.is_valid())
    for spelling, pattern in _PATTERNS.items():
        if not unmatched.any():
            return
        matches = pc.match_substring_regex(encoded.dictionary, f"^(?:{pattern})$")
        has_spelling = unmatched & as_mask(matches.take(encoded.indices))
        evidence.note_values(("spelled", column, spelling), has_spelling, texts)
        unmatched = unmatched & ~has_spelling
    evidence.note_values(("spelled", column, _OTHER), unmatched, texts)


def is_padded(column: str, evidence: Evidence) -> bool:
    """Whether some key kept spaces around it, as it does inside quotes."""
    return ("padded", column) in evidence


def count_spellings(column: str, evidence: Evidence) -> Counter[str]:
    counts = Counter({spelling: evidence.counts["spelled", column, spelling] for spelling in [*_PATTERNS, _OTHER]})
    return +counts


def common_spelling(counts: Counter[str]) -> str | None:
    """The one to read a column in. None, unless its values are all plain numbers or all booleans."""
    if counts.keys() <= _NUMBERS.keys():
        return next((spelling for spelling in ("5", "5.0") if spelling in counts), None)
    if counts.keys() <= _BOOLEANS.keys():
        cases = [spelling for spelling in ("true", "True", "TRUE") if spelling in counts]
        return max(cases, key=counts.__getitem__, default="true")
    return None


def has_other_spelling(counts: Counter[str], spelling: str) -> bool:
    alike = _BOOLEANS.keys() if spelling in _BOOLEANS else {"5", "5.0"}
    return any(other != spelling and other in alike for other in counts)


def respelled(texts: pa.Array, spelling: str) -> pa.Array:
    """`spelling` may also be "number" or "bool", for the keys of a column that was fitted in that type.

    It is "blank" for a column in which the fit had empty texts, and no nulls.
    """
    if spelling == "blank":
        return texts.fill_null("")
    if spelling == "number":
        return pc.replace_substring_regex(texts, ANY_WHOLE_NUMBER, r"\1\2")
    if spelling == "bool":
        return pc.utf8_lower(texts)
    if spelling.startswith("5"):
        return pc.replace_substring_regex(texts, rf"^({WHOLE})(\.0)?$", r"\1" + spelling.removeprefix("5"))
    cased = {"true": pc.ascii_lower, "True": pc.ascii_capitalize, "TRUE": pc.ascii_upper}[spelling](texts)
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), pa.array(["true", "false"])), cased, texts)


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


def bad_row_messages(evidence: Evidence, width: int | None, cells: Cells, formats: Mapping[str, Format]) -> list[str]:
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
            messages.append(f"{file}: column {no_value(name, text, cells.types[name], format_)}")
    for key, (file, text) in evidence.examples.items():
        if key[0] == "unit" and not unit_fits(key[2], unit := cells.units.get(key[1], "")):
            messages.append(f"{file}: column {other_unit(key[1], text, unit)}")
    return messages


def refuse_bad_rows(messages: list[str], bad_rows: str) -> None:
    if messages and bad_rows == "error":
        raise SparkfeatError(f"{messages[0]} To leave such rows out and have them counted, set bad_rows='skip'.")


def warn_of_skipped(evidence: Evidence, table: object, message: str) -> None:
    """`evidence` is that of a conversion, which notes each bad row once."""
    count = sum(count for key, count in evidence.counts.items() if key[0] in _BAD_ROWS)
    warn(f"Skipped {count:,} bad {'row' if count == 1 else 'rows'} of {table}. For example, {message}")
