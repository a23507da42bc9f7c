"""From the cells that Spark read to typed columns. One pass gathers evidence, from which a reading is chosen."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.text.dialect import Dialect
from sparkfeat.text.options import TextOptions
from sparkfeat.text.readings import Reading, present, readings

_SKIP = "To leave such rows out and have them counted, set bad_rows='skip'."
_HINTS = {
    "number": "If it stands for a missing value, list it in null_values=.",
    "time": "For another spelling, set date_format=, such as '%d/%m/%y %H:%M'.",
}

Key = tuple[str, ...]


@dataclass
class Evidence:
    """How often each thing was seen, with the file and the text of one such case."""

    counts: Counter[Key] = field(default_factory=Counter)
    examples: dict[Key, tuple[str, str]] = field(default_factory=dict)

    def note(self, key: Key, mask: np.ndarray, files: pa.Array, texts: pa.Array) -> None:
        if mask.any():
            self.counts[key] += int(mask.sum())
            row = int(mask.argmax())
            file = unquote(files[row].as_py()).removeprefix("file:").replace("///", "/", 1)
            self.examples.setdefault(key, (file, str(texts[row].as_py()).strip("\r\n")[:200]))

    def to_json(self) -> list[Any]:
        return [[key, count, self.examples[key]] for key, count in self.counts.items()]

    @classmethod
    def joined(cls, reports: Iterable[list[Any]]) -> "Evidence":
        whole = cls()
        for key, count, example in (entry for report in reports for entry in report):
            whole.counts[tuple(key)] += count
            whole.examples.setdefault(tuple(key), tuple(example))
        return whole


@dataclass(frozen=True)
class Cells:
    """It takes batches of: the columns, the empty cells after them, the text of a malformed row, and the file."""

    names: tuple[str, ...]
    types: Mapping[str, str]  # "number" or "time", for the columns of text that must become one.
    options: TextOptions
    dialect: Dialect | None = None  # JSON has none.
    lines_above: int = 0  # Of the titles and headers in all the files, those that Spark does not drop itself.

    def examine(self, batches: Iterable[pa.RecordBatch]) -> Evidence:
        evidence = Evidence()
        for batch in batches:
            columns, files = self._sound_rows(batch, evidence)
            for name, type_ in self.types.items():
                texts = present(columns[name])
                results = {option: read(texts) for option, read in readings(type_, self.options).items()}
                for option, values in results.items():
                    evidence.note(
                        ("unread", name, option), _true(texts.is_valid()) & _true(values.is_null()), files, texts
                    )
                if len(results) > 1:
                    evidence.note(("differs", name), _true(pc.not_equal(*results.values())), files, texts)
        return evidence

    def choose(self, evidence: Evidence) -> dict[str, str]:
        """For each typed column, the reading that fits more of its values, or else that the other columns showed."""
        if ("garbled",) in evidence.counts and self.dialect:
            file, text = evidence.examples["garbled",]
            raise SparkfeatError(
                f"{file} is not in the encoding {self.dialect.encoding}, or it holds the mark for a lost character: "
                f"{text!r}. Set encoding={self.dialect.encoding!r} to accept that, or name another, such as 'cp1252'."
            )
        best = {}
        for name, type_ in self.types.items():
            unread = {option: evidence.counts["unread", name, option] for option in readings(type_, self.options)}
            best[name] = [option for option, count in unread.items() if count == min(unread.values())]
        chosen = {}
        for name, options in best.items():
            shown = {one[0] for one in best.values() if len(one) == 1 and one[0] in options}
            if len(options) == 1 or ("differs", name) not in evidence.counts:
                chosen[name] = options[0]
            else:
                chosen[name] = shown.pop() if len(shown) == 1 else self._by_custom(name, options, evidence)
        return chosen

    def faults(self, evidence: Evidence, chosen: Mapping[str, str]) -> list[str]:
        """A message for each kind of bad row."""
        found = []
        if ("malformed",) in evidence.counts:
            file, text = evidence.examples["malformed",]
            need = (
                f"have the {len(self.dialect.names)} values that its columns need" if self.dialect else "parse as JSON"
            )
            found.append(f"{file} has a row that does not {need}: {text!r}.")
        if self.repeated_headers(evidence):
            file, text = evidence.examples["above",]
            found.append(f"{file} or a file beside it repeats its header or its title among the rows: {text!r}.")
        for name, option in chosen.items():
            if ("unread", name, option) in evidence.counts:
                (file, text), type_ = evidence.examples["unread", name, option], self.types[name]
                read_as = f" with {option}" if any(mark in text for mark in ".,/") and "=" in option else ""
                found.append(f"{file}: column {name!r} holds {text!r}, which is no {type_}{read_as}. {_HINTS[type_]}")
        return found

    def refuse(self, faults: list[str]) -> None:
        if faults and self.options.bad_rows == "error":
            raise SparkfeatError(f"{faults[0]} {_SKIP}")

    def repeated_headers(self, evidence: Evidence) -> int:
        """Spark drops the first line of each file. The rest of a title and the header are known by their content."""
        return max(evidence.counts["above",] - self.lines_above, 0)

    def convert(self, batch: pa.RecordBatch, chosen: Mapping[str, str], evidence: Evidence) -> pa.RecordBatch:
        """The good rows, typed. `evidence` learns of the others."""
        columns, files = self._sound_rows(batch, evidence)
        bad = np.zeros(len(files), bool)
        for name, option in chosen.items():
            read: Reading = readings(self.types[name], self.options)[option]
            columns[name] = read(texts := present(columns[name]))
            unread = _true(texts.is_valid()) & _true(columns[name].is_null())
            evidence.note(("unread", name, option), unread & ~bad, files, texts)
            bad |= unread
        typed = pa.record_batch(list(columns.values()), names=[f"c{n}" for n in range(len(columns))])
        return typed.filter(pa.array(~bad)) if bad.any() else typed

    def _sound_rows(self, batch: pa.RecordBatch, evidence: Evidence) -> tuple[dict[str, pa.Array], pa.Array]:
        *cells, raw, files = batch.columns
        if self.dialect:
            cells = list(map(_plain_line_ends, cells))
        malformed, left_out = _true(raw.is_valid()), np.zeros(batch.num_rows, bool)
        if dialect := self.dialect:
            own = cells[: len(dialect.names)] + cells[len(self.names) :]
            filled = [_true(pc.not_equal(pc.utf8_trim_whitespace(one), "")) for one in own]
            left_out = ~np.any(filled, axis=0)
            is_blank_line = _true(pc.equal(pc.utf8_trim_whitespace(raw), ""))
            left_out &= ~_true(pc.match_substring_regex(raw, rf"[^\s\x{{{ord(dialect.sep):x}}}]"))
            evidence.note(("empty",), left_out & ~is_blank_line, files, files)
            for line in filter(None, dialect.above if len(dialect.above) > 1 or len(dialect.names) > 1 else ()):
                above = _rows_like(line, own, filled) & ~left_out
                evidence.note(("above",), above, files, pa.repeat(dialect.sep.join(line), batch.num_rows))
                left_out |= above
            if (spilled := np.any(filled[len(dialect.names) :], axis=0) & ~left_out).any():
                raw = pc.coalesce(raw, pc.binary_join_element_wise(*(one.fill_null("") for one in own), dialect.sep))
            malformed |= spilled
            for one in own if self.options.encoding is None else ():
                evidence.note(("garbled",), _true(pc.match_substring(one, "\ufffd")), files, one)
            for one in own if malformed.any() else own[len(dialect.names) - 1 :]:
                evidence.note(("open",), _true(pc.match_substring_regex(one, r"[\r\n]")), files, one)
        evidence.note(("malformed",), malformed & ~left_out, files, raw)
        if (dropped := malformed | left_out).any():
            *cells, files = (one.filter(pa.array(~dropped)) for one in [*cells, files])
        return {name: self._with_nulls(one) for name, one in zip(self.names, cells, strict=False)}, files

    def _with_nulls(self, values: pa.Array) -> pa.Array:
        if not self.options.null_values or values.type not in (pa.string(), pa.large_string()):
            return values
        return pc.if_else(pc.is_in(values, pa.array(self.options.null_values, values.type)), None, values)

    def _by_custom(self, name: str, options: list[str], evidence: Evidence) -> str:
        """Where commas part the cells, and in JSON, a point is a decimal point. Any other doubt goes to the user."""
        file, text = evidence.examples["differs", name]
        if self.types[name] == "number" and "," not in text and (self.dialect is None or self.dialect.sep == ","):
            return options[0]
        raise SparkfeatError(
            f"{file}: column {name!r} holds {text!r}, which can be read in two ways, and no other value shows which. "
            f"Set {' or '.join(options)}."
        )


def _plain_line_ends(texts: pa.Array) -> pa.Array:
    """Lines are cut at LF, so a file with CRLF leaves a CR at the end of a row, and in each quoted line break."""
    content = texts.buffers()[2]
    if content is None or not (np.frombuffer(content, np.uint8) == ord("\r")).any():
        return texts
    texts = pc.replace_substring_regex(texts, r"\r(\n|$)", r"\1")
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _rows_like(line: tuple[str, ...], cells: list[pa.Array], filled: list[np.ndarray]) -> np.ndarray:
    alike = np.ones(len(cells[0]), bool)
    for number, values in enumerate(cells):
        text = line[number] if number < len(line) else ""
        alike &= _true(pc.equal(pc.utf8_trim(values, " \t\ufeff"), text)) if text else ~filled[number]
        if not alike.any():
            break
    return alike


def _true(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)
