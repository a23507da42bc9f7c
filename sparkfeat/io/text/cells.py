"""From the cells that Spark read to typed columns. One pass gathers evidence, from which the formats are chosen."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.partitions import partition_values
from sparkfeat.io.text.choosing import FormatChooser, differs_key
from sparkfeat.io.text.dialect import Dialect
from sparkfeat.io.text.evidence import Evidence, is_true, shown_path
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import Format, Reading, present, readings
from sparkfeat.io.text.spellings import note_spellings
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.io.text.totals import Ending, Endings, total_rows

_SKIP = "To leave such rows out and have them counted, set bad_rows='skip'."
_HINTS = {
    "number": "If it stands for a missing value, list it in null_values=.",
    "time": "For another spelling, set date_format=, such as '%d/%m/%y %H:%M'.",
}


@dataclass(frozen=True)
class Cells:
    """Checks and types batches of rows.

    A batch has the file's columns, the empty cells after them, the text of a malformed row, the file's URL, and the
    offset at which the task's part of the file starts.
    """

    names: tuple[str, ...]  # Of the file's columns.
    partitions: Mapping[str, str]  # For each column that folders give, its name in them.
    types: Mapping[str, str]  # "number" or "time", for the columns of text that must become one.
    options: TextOptions
    fit: StoredReading | None = None
    dialect: Dialect | None = None  # JSON has none.
    lines_above: int = 0  # Of the titles and headers in all the files, those that Spark does not drop itself.
    keys: tuple[str, ...] = ()  # The columns whose spellings are counted.
    totals: Mapping[str, Ending] = field(default_factory=dict)  # By URL, the files that are known to end in one.

    def examine(self, batches: Iterable[pa.RecordBatch]) -> tuple[Evidence, Endings]:
        evidence, endings = Evidence(), Endings()
        for batch in batches:
            columns, files = self._sound_rows(batch, evidence, endings)
            for name in self.types:
                self._try_formats(name, present(columns[name]), files, evidence)
            for name in self.keys:
                note_spellings(name, columns[name], files, evidence)
        return evidence, endings

    def chooser(self, evidence: Evidence) -> FormatChooser:
        candidates = {name: list(self._readings(name)) for name in self.types}
        return FormatChooser(candidates, evidence, self.dialect.sep if self.dialect else None, self.fit)

    def refuse_garbled(self, evidence: Evidence) -> None:
        if ("garbled",) in evidence.counts and self.dialect:
            file, text = evidence.examples["garbled",]
            raise SparkfeatError(
                f"{file} is not in the encoding {self.dialect.encoding}, or it holds the mark for a lost character: "
                f"{text!r}. Set encoding={self.dialect.encoding!r} to accept that, or name another, such as 'cp1252'."
            )

    def faults(self, evidence: Evidence, chosen: Mapping[str, Format]) -> list[str]:
        """A message for each kind of bad row."""
        found = []
        if self.totals and self.dialect:
            url, ending = next(iter(self.totals.items()))
            row = self.dialect.sep.join(ending.last_full_row)[:200]
            found.append(f"{shown_path(url)} ends in a row of totals: {row!r}. Delete it, or move it up if it is data.")
        if ("malformed",) in evidence.counts:
            file, text = evidence.examples["malformed",]
            need = f"have the {len(self.names)} values that its columns need" if self.dialect else "parse as JSON"
            found.append(f"{file} has a row that does not {need}: {text!r}.")
        if self._repeated_headers(evidence):
            file, text = evidence.examples["above",]
            found.append(f"{file} or a file beside it repeats its header or its title among the rows: {text!r}.")
        for name, format_ in chosen.items():
            if example := evidence.examples.get(("unread", name, str(format_))):
                (file, text), type_ = example, self.types[name]
                read_as = f" with {format_}" if any(mark in text for mark in ".,/") else ""
                found.append(f"{file}: column {name!r} holds {text!r}, which is no {type_}{read_as}. {_HINTS[type_]}")
        return found

    def refuse(self, faults: list[str]) -> None:
        if faults and self.options.bad_rows == "error":
            raise SparkfeatError(f"{faults[0]} {_SKIP}")

    def count_bad_rows(self, evidence: Evidence) -> int:
        """From what `convert` saw, which counts a row once."""
        count = sum(n for key, n in evidence.counts.items() if key[0] in ("malformed", "unread", "total"))
        return count + self._repeated_headers(evidence)

    def convert(self, batch: pa.RecordBatch, chosen: Mapping[str, Format], evidence: Evidence) -> pa.RecordBatch:
        """The good rows, typed. `evidence` learns of the others."""
        columns, files = self._sound_rows(batch, evidence)
        bad = np.zeros(len(files), bool)
        for name, format_ in chosen.items():
            texts = present(columns[name])
            columns[name] = self._readings(name)[format_](texts)
            unread = is_true(texts.is_valid()) & is_true(columns[name].is_null())
            evidence.note(("unread", name, str(format_)), unread & ~bad, files, texts)
            bad |= unread
        typed = pa.record_batch(list(columns.values()), names=[f"c{n}" for n in range(len(columns))])
        return typed.filter(pa.array(~bad)) if bad.any() else typed

    def _readings(self, name: str) -> dict[Format, Reading]:
        return readings(self.types[name], self.options, self.fit.text_options if self.fit else None)

    def _try_formats(self, name: str, texts: pa.Array, files: pa.Array, evidence: Evidence) -> None:
        results = {format_: read(texts) for format_, read in self._readings(name).items()}
        for format_, values in results.items():
            unread = is_true(texts.is_valid()) & is_true(values.is_null())
            evidence.note(("unread", name, str(format_)), unread, files, texts)
        for first, second in itertools.combinations(results, 2):
            differs = is_true(pc.not_equal(results[first], results[second]))
            evidence.note(differs_key(name, first, second), differs, files, texts)

    def _repeated_headers(self, evidence: Evidence) -> int:
        """Spark drops the first line of each file. The rest of a title and the header are known by their content."""
        return max(evidence.counts["above",] - self.lines_above, 0)

    def _sound_rows(
        self, batch: pa.RecordBatch, evidence: Evidence, endings: Endings | None = None
    ) -> tuple[dict[str, pa.Array], pa.Array]:
        *cells, raw, files, starts = batch.columns
        malformed, left_out = is_true(raw.is_valid()), np.zeros(batch.num_rows, bool)
        if dialect := self.dialect:
            cells = list(map(_plain_line_ends, cells))
            filled = np.array([is_true(pc.not_equal(pc.utf8_trim_whitespace(one), "")) for one in cells])
            left_out = _rows_without_data(dialect, cells, filled, raw, files, evidence)
            if endings is not None and len(self.names) > 1:
                endings.update(cells, filled & ~left_out, files, starts)
            if self.totals:
                totals = total_rows(self.totals, cells, filled, files) & ~left_out
                evidence.note(("total",), totals, files, files)
                left_out |= totals
            if (spilled := filled[len(self.names) :].any(axis=0) & ~left_out).any():
                raw = pc.coalesce(raw, pc.binary_join_element_wise(*(one.fill_null("") for one in cells), dialect.sep))
            malformed |= spilled
            for one in cells if self.options.encoding is None else ():
                evidence.note(("garbled",), is_true(pc.match_substring(one, "\ufffd")), files, one)
            for one in cells if malformed.any() else cells[len(self.names) - 1 :]:
                evidence.note(("open",), is_true(pc.match_substring_regex(one, r"[\r\n]")), files, one)
        evidence.note(("malformed",), malformed & ~left_out, files, raw)
        if (dropped := malformed | left_out).any():
            *cells, files = (one.filter(pa.array(~dropped)) for one in [*cells, files])
        columns = dict(zip(self.names, cells, strict=False)) | self._partition_columns(files)
        return {name: self._with_nulls(values) for name, values in columns.items()}, files

    def _partition_columns(self, files: pa.Array) -> dict[str, pa.Array]:
        if not self.partitions:
            return {}
        urls = files.dictionary_encode()
        # The URL has escapes of its own, on top of those in the folders' names.
        by_file = [partition_values(map(unquote, url.split("/")[:-1])) for url in urls.dictionary.to_pylist()]
        return {
            name: pa.array([values.get(key) for values in by_file], files.type).take(urls.indices)
            for name, key in self.partitions.items()
        }

    def _with_nulls(self, values: pa.Array) -> pa.Array:
        if not self.options.null_values or values.type not in (pa.string(), pa.large_string()):
            return values
        return pc.if_else(pc.is_in(values, pa.array(self.options.null_values, values.type)), None, values)


def _rows_without_data(
    dialect: Dialect, cells: list[pa.Array], filled: np.ndarray, raw: pa.Array, files: pa.Array, evidence: Evidence
) -> np.ndarray:
    """Marks blank rows, titles and headers. `filled` is [cells, rows]."""
    separator = "".join(rf"\x{{{ord(character):x}}}" for character in dialect.sep)
    marked: np.ndarray = ~filled.any(axis=0) & ~is_true(pc.match_substring_regex(raw, rf"[^\s{separator}]"))
    is_blank_line = is_true(pc.equal(pc.utf8_trim_whitespace(raw), ""))
    evidence.note(("empty",), marked & ~is_blank_line, files, files)
    for line in filter(None, dialect.above if len(dialect.above) > 1 or len(dialect.names) > 1 else ()):
        above = _rows_like(line, cells, filled) & ~marked
        evidence.note(("above",), above, files, pa.repeat(dialect.sep.join(line), len(files)))
        marked |= above
    return marked


def _plain_line_ends(texts: pa.Array) -> pa.Array:
    """Lines are cut at LF, so a file with CRLF leaves a CR at the end of a row, and in each quoted line break."""
    content = texts.buffers()[2]
    if content is None or not (np.frombuffer(content, np.uint8) == ord("\r")).any():
        return texts
    texts = pc.replace_substring_regex(texts, r"\r(\n|$)", r"\1")
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _rows_like(line: tuple[str, ...], cells: list[pa.Array], filled: np.ndarray) -> np.ndarray:
    alike = np.ones(len(cells[0]), bool)
    for number, values in enumerate(cells):
        text = line[number] if number < len(line) else ""
        alike &= is_true(pc.equal(pc.utf8_trim(values, " \t\ufeff"), text)) if text else ~filled[number]
        if not alike.any():
            break
    return alike
