"""Reads a CSV file as columns of text, however a person or a spreadsheet has laid it out.

1. `find_dialect` splits the file's start with each likely separator, and finds the header among the first rows.
2. `CsvRows` splits the whole file with a `Tokenizer`, and leaves out the title, the header and the blank rows.
3. `Total` tells whether the last row is one of totals.
"""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, is_utf8
from sparkfeat.columns.parsing import TextOptions, present, readings
from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.sources.text.chunks import HEAD_BYTES, Evidence, Piece, read_head, text_blocks
from sparkfeat.storage.paths import Location

Row = tuple[str, ...]

TAIL_ROWS = 21  # A total, and the most footnotes.
_TITLE_ROWS = 50
_MOST_RECORD_CHARACTERS = 128 << 20  # A quote that stays open for longer is taken never to close.
_SEPARATORS = (",", ";", "\t", "|", "::")
_NUMBER = re.compile(r"-?[\d.,]+")
_VALUE = re.compile(r"[-+]?\d[\d.,:/ T-]*")  # A number, a date or a time.

# The mark for a quoted cell. No decoded text has this character, and no UTF-8 its byte.
_QUOTED, _QUOTED_BYTE = "\udcff", b"\xff"

_TOTAL_WORDS = (
    r"(grand |overall |sub-? ?)?totals?|sum|sum total|total sum|total g[eé]n[eé]ral|total geral|totale( complessivo)?|"
    r"totaal|eindtotaal|totalt|somme|suma|soma|summa|(gesamt|end)?summe|gesamt(ergebnis|betrag)?|insgesamt|"
    r"razem|итого|всего|合计|总计|合計|総計"
)
_ONLY_TOTAL = re.compile(rf"[\s*]*({_TOTAL_WORDS})(\s*\(.*\))?[\s:.*]*", re.IGNORECASE)
_HAS_TOTAL = re.compile(rf"\b({_TOTAL_WORDS})\b|^all\b", re.IGNORECASE)
_OTHER_SUMMARY = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?)[\s:.]*", re.IGNORECASE)
_UNITS = r"[$€£¥%()]"


@dataclass(frozen=True)
class Dialect:
    """How one file is laid out."""

    encoding: str
    sep: str
    escape: str
    names: Row  # Of the columns.
    width: int  # The cells in a row. Those past `names` come from a trailing separator, and must be empty.
    above: tuple[Row, ...]  # The lines of the title and then the header, without their trailing empty cells.
    recurring: Row = field(default=(), compare=False)  # The names that are also values in their own column.


def find_dialect(path: Location, wanted: Collection[str], options: TextOptions) -> Dialect | None:
    """`wanted` are names that the header may have. None stands for a file with nothing in it."""
    head = read_head(path, options.encoding)
    if not head.text.strip():
        return None
    text = head.text + "\n" if head.is_whole else head.text[: head.text.rfind("\n") + 1]
    declared = re.match(r"sep=(.)\n", text)  # Excel writes this line.
    known = options.sep or (declared and declared[1])
    folded = set(map(_fold, wanted))
    candidates = [_Candidate(text, sep, folded, options) for sep in ([known] if known else _SEPARATORS)]
    best = max(candidates, key=lambda candidate: candidate.score)

    if options.columns is not None:
        names, lines_above = _given_names(tuple(options.columns), best.rows)
    elif best.rows:
        names, lines_above = best.rows[best.header], best.header + 1
    else:
        raise SparkfeatError(
            f"{path} has no whole line in its first {HEAD_BYTES >> 10} KiB. Check that it is CSV, or set format=."
        )
    above = tuple(map(_trimmed, best.rows[:lines_above]))
    body = [row for row in best.rows[lines_above:] if any(row)]
    columns, width = _widths(names, body)
    for row in above[:-1]:
        if len(row) == columns > 1 and any(map(_NUMBER.fullmatch, row)):
            raise SparkfeatError(f"{path} has a row of values above its header: {best.sep.join(row)!r}. Move it.")

    matched = match_names(names[:columns], wanted, path)
    values = [row for row in body[:_TITLE_ROWS] if len(row) >= columns and row != names]
    recurring = []
    for position, name in enumerate(names[:columns]):
        if name and any(row[position] == name for row in values):
            recurring.append(matched[position])
    return Dialect(head.encoding, best.sep, best.escape, matched, width, above, tuple(recurring))


def find_later_dialect(
    path: Location, wanted: Collection[str], options: TextOptions, fitted: TextOptions, sql: str
) -> Dialect | None:
    """As `find_dialect`, after a fit. The fit's layout applies only to a file that shows no header without it."""
    options = replace(options, encoding=options.encoding or fitted.encoding)
    layout = {name: getattr(options, name) or getattr(fitted, name) for name in ("sep", "escape", "columns")}
    as_fitted = replace(options, **layout)
    if as_fitted == options or options.columns is not None:
        return find_dialect(path, wanted, options)
    with contextlib.suppress(SparkfeatError):
        dialect = find_dialect(path, wanted, options)
        if dialect and named_columns(dialect, wanted, sql) and not header_is_data(dialect, wanted, sql):
            return dialect
    return find_dialect(path, wanted, as_fitted)


class _Candidate:
    """The rows under one separator. The candidate with the highest score has the right one."""

    def __init__(self, text: str, sep: str, wanted: set[str], options: TextOptions) -> None:
        # Most programs double a quote inside quotes. Spark puts a backslash before it.
        escapes = [options.escape] if options.escape else [options.quote or "\\", "\\"]
        splits = {escape: Tokenizer(sep, options.quote, escape, options.trim).split(text) for escape in escapes}
        self.sep = sep
        self.escape = min(splits, key=lambda escape: len(splits[escape].strays) + bool(splits[escape].rest))
        self.rows = [row for row in splits[self.escape].records.to_texts() if row != ("",)]

        widths = Counter(map(len, self.rows))
        width, rows_of_width = widths.most_common(1)[0] if widths else (0, 0)
        top = self.rows[:_TITLE_ROWS]
        hits = [len(wanted.intersection(map(_fold, row))) for row in top]
        if any(hits):
            self.header = hits.index(max(hits))
        else:  # A title fills one cell, or has another width.
            is_full = [len(row) == width and sum(map(bool, row)) > (width > 1) for row in top]
            self.header = is_full.index(True) if any(is_full) else 0

        if options.columns is not None:
            fitting = sum(len(_trimmed(row)) <= len(options.columns) <= len(row) for row in self.rows)
            # Where two separators fit, as in `0,5;1`, the likelier one gives more numbers, or else comes first.
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for row in top for cell in row)
            self.score: tuple[int, ...] = (fitting, numbers, -len(top[0][0]) if top else 0)
        else:
            splits_header = bool(top) and len(top[self.header]) > 1
            self.score = (max(hits, default=0), splits_header, rows_of_width, width)


def _given_names(names: Row, rows: list[Row]) -> tuple[Row, int]:
    """The names of the file's columns, and 1 if its first row is a header after all."""
    first_row = list(map(_fold, _trimmed(rows[0]))) if rows else []
    by_folded = {_fold(name): name for name in names}
    if first_row == list(map(_fold, names)):
        return names, 1
    # A header may have fewer of the columns, as where the label is absent, or have them in another order.
    if 1 < len(first_row) == len(by_folded.keys() & first_row):
        return tuple(by_folded[name] for name in first_row), 1
    return names, 0


def _widths(names: Row, body: list[Row]) -> tuple[int, int]:
    """The number of columns, and that of the cells in a row."""
    # Empty names at the end of the header are columns only if most rows fill them.
    lengths = sorted(min(len(_trimmed(row)), len(names)) for row in body) or [0]
    columns = max(len(_trimmed(names)), lengths[(len(lengths) - 1) // 2])
    # One long row that ends in an empty cell may be a shifted row. So a trailing separator must be the rule.
    widths = Counter(len(row) for row in body if len(_trimmed(row)) <= columns <= len(row))
    return columns, widths.most_common(1)[0][0] if widths else columns


def match_names(names: Sequence[str], wanted: Collection[str], where: object) -> Row:
    """Gives a column the wanted spelling if only case and spaces differ. A nameless or repeated one is numbered."""
    found = [name if name in wanted else name.strip() for name in names]
    for name in wanted:
        indices = [n for n, other in enumerate(found) if other == name]
        indices = indices or [n for n, other in enumerate(found) if _fold(other) == _fold(name) and other not in wanted]
        if len(indices) > 1:
            raise SparkfeatError(f"Column {name!r} is in {where} {len(indices)} times. Rename or drop one.")
        for index in indices:
            found[index] = name
    counts = Counter(name.lower() for name in found)
    is_plain = [name in wanted or (name and counts[name.lower()] == 1) for name in found]
    return tuple(name if is_plain[n] else f"{name}_c{n}" for n, name in enumerate(found))


def require_names(required: Collection[str], names: Sequence[str], path: Location) -> None:
    missing = [name for name in required if name not in names]
    if missing and len(missing) == len(required):
        raise SparkfeatError(
            f"Column {missing[0]!r} is not in {path}, whose header reads as {listed(names)}. If the file has no "
            "header, give columns=[...]. If the names run together, set sep=. Otherwise mend the names."
        )
    if missing:
        raise SparkfeatError(f"Column {missing[0]!r} is not in {path}. {suggest(missing[0], names)}")


def named_columns(dialect: Dialect, wanted: Collection[str], sql: str = "") -> list[str]:
    """The names in the header that a feature or the query uses."""

    def is_in_query(name: str) -> bool:
        pattern = f"`{re.escape(name)}`" if _VALUE.fullmatch(name) else rf"(?<![\w']){re.escape(name)}(?![\w'])"
        return bool(sql and re.search(pattern, sql, re.IGNORECASE))

    return [name for name in dialect.names if name in wanted or is_in_query(name)]


def header_is_data(dialect: Dialect, wanted: Collection[str], sql: str = "") -> bool:
    """Whether the row that was taken for the header looks like one of values."""
    if not dialect.above:
        return False
    named = named_columns(dialect, wanted, sql)
    values = [cell for cell in dialect.above[-1] if _VALUE.fullmatch(cell)]
    if not named:
        return bool(values or dialect.recurring)
    words = [name for name in dialect.names if not _VALUE.fullmatch(name)]
    if any(name in named and name not in dialect.recurring for name in words):
        return False
    if words and not dialect.recurring:  # Names that are numbers stand beside others, as in `country,2019,2024`.
        return False
    return bool(values) and not (set(values) <= set(named) or _count_up(values))


def _count_up(cells: list[str]) -> bool:
    """Years are names, and so are the 0, 1, 2 that pandas gives to columns that have none."""
    if not all(cell.isdigit() for cell in cells):
        return False
    numbers = list(map(int, cells))
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _trimmed(row: Sequence[str]) -> Row:
    """Without the spaces around each cell, and the empty cells at the end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


class _Records:
    """Rows of any lengths. A cell that is empty and has no quotes is null."""

    def __init__(self, rows: pa.ListArray) -> None:
        self.rows = rows
        self.lengths = pc.list_value_length(rows).to_numpy()
        self._cells = rows.flatten()
        self._starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def used_lengths(self) -> np.ndarray:
        """The length of each row without the blank cells at its end. It is 0 for a row of blank cells."""
        is_filled = as_mask(pc.not_equal(pc.utf8_trim_whitespace(self._cells), ""))
        ends = np.where(is_filled, np.arange(1, len(is_filled) + 1), 0)
        return np.maximum(np.maximum.reduceat(ends, self._starts) - self._starts, 0) if len(self) else self.lengths

    def column(self, position: int) -> pa.Array:
        """An empty cell is null, and so is one that a short row lacks."""
        cells = self._cells.take(pa.array(self._starts + position, mask=self.lengths <= position))
        return pc.if_else(pc.equal(cells, ""), None, cells)

    def where(self, mask: np.ndarray) -> "_Records":
        return self if mask.all() else _Records(self.rows.filter(pa.array(mask)))

    def equal_to(self, row: Row) -> np.ndarray:
        """Marks the rows that have these cells, and after them only blank ones."""
        is_equal: np.ndarray = self.used_lengths == len(row)
        for position, text in enumerate(row):
            if is_equal.any():
                is_equal &= as_mask(pc.equal(pc.utf8_trim(self.column(position).fill_null(""), " \t\ufeff"), text))
        return is_equal

    def to_texts(self) -> list[Row]:
        """With each cell trimmed."""
        return [tuple((cell or "").strip() for cell in row) for row in self.rows.to_pylist()]


class _Split(NamedTuple):
    records: _Records
    rest: str  # The last record, if a quote is still open where the text ends.
    strays: list[str]  # For each quote that neither ends a cell nor is escaped, the text before it.
    has_line_break: bool  # Whether some cell has one.


@dataclass(frozen=True)
class Tokenizer:
    """Splits text into records of cells.

    A regular expression takes out the quoted cells and leaves a mark for each, so `1,"a,b",2` becomes `1,?,2`. Arrow
    splits what is left at the line feeds and separators, and the marks get their contents back.

    Python's `csv.reader` takes no separator such as `::`, cannot trim outside quotes alone, drops the backslash of
    `C:\\dir` once that is the escape, and is five times slower where nothing is quoted. pyarrow's reader goes on in
    silence after a stray quote.
    """

    sep: str
    quote: str  # Empty for a file with no quoting.
    escape: str
    trim: bool = True

    def split(self, text: str) -> _Split:
        """`text` is empty, or ends with a line feed. A quote counts only at the start of a cell."""
        if not self.quote or self.quote not in text:
            return _Split(self._records(text, []), "", [], False)
        # Four parts for each quoted cell: the text before, the separator, the content, and how the cell failed to end.
        parts = self._quoted_cell.split("\n" + text)
        contents, failures = parts[2::4], parts[3::4]
        if failures and failures[-1] == "":
            line_start = text.rfind("\n", 0, len(text) - len(contents[-1])) + 1
            before = self.split(text[:line_start])
            return before._replace(rest=before.rest + text[line_start:])
        strays = list(itertools.compress(contents, failures))
        parts[2::4] = [_QUOTED] * len(contents)
        parts[3::4] = [""] * len(contents)
        outside = "".join(parts)[1:]
        return _Split(self._records(outside, contents), "", strays, outside.count("\n") < text.count("\n"))

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        sep, quote, escape = map(re.escape, (self.sep, self.quote, self.escape))
        blanks = "[" + "".join(blank for blank in " \t" if blank not in self.sep) + "\f]*+"
        escaped = quote * 2 if escape == quote else f"{escape}."
        content = f"(?:[^{quote}{escape}]++|{escaped})*+"
        opening = f"({sep}|\n){blanks if self.trim else ''}{quote}"
        return re.compile(rf"{opening}({content})(?:{quote}{blanks}(?={sep}|\n)|({quote}|\Z))", re.DOTALL)

    def _records(self, outside: str, contents: list[str]) -> _Records:
        """`outside` has a mark in place of each quoted cell, and `contents` what was between its quotes."""
        whole = pa.array([outside.encode(errors="surrogateescape")], pa.binary())
        lines = pc.split_pattern(whole, "\n").flatten()[:-1]
        rows = pc.split_pattern(lines, self.sep)
        raw = rows.flatten()
        cells = raw.view(pa.string())
        if self.trim:
            cells = pc.ascii_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if contents:
            cells = pc.replace_with_mask(cells, pc.starts_with(raw, _QUOTED_BYTE), self._unescaped(contents))
        return _Records(pa.ListArray.from_arrays(rows.offsets, cells))

    def _unescaped(self, contents: list[str]) -> pa.Array:
        texts = pa.array(contents, pa.string())
        if self.escape == self.quote:
            return pc.replace_substring(texts, self.quote * 2, self.quote)
        escape, quote = (rf"\x{{{ord(character):x}}}" for character in (self.escape, self.quote))
        return pc.replace_substring_regex(texts, f"{escape}([{escape}{quote}])", r"\1")


@dataclass(frozen=True)
class CsvRows:
    """Reads one file as columns of text. What is no row of the table is noted as evidence, and left out."""

    dialect: Dialect
    options: TextOptions
    has_fitted_encoding: bool = False  # Whether it is read in the encoding that was named for the fit.
    summary_rows: tuple[Row, ...] = ()  # The file's row of totals and its footnotes, if it is known to end in them.

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(dict.fromkeys(self.dialect.names, pa.string()))

    def read(self, piece: Piece, evidence: Evidence, tail: list[Row] | None = None) -> Iterator[pa.RecordBatch]:
        """`tail` is left with the piece's last few records, among which a row of totals would be."""
        names = self.dialect.names
        for records in self.records(piece, evidence):
            if tail is not None:
                tail[:] = [*tail, *_Records(records.rows[-TAIL_ROWS:]).to_texts()][-TAIL_ROWS:]
            for row in dict.fromkeys(self.summary_rows):
                is_summary = records.equal_to(row)
                evidence.note(("total",), count=int(is_summary.sum()))
                records = records.where(~is_summary)
            is_malformed = (records.lengths != self.dialect.width) | (records.used_lengths > len(names))
            self._note(evidence, "malformed", is_malformed, records)
            records = records.where(~is_malformed)
            yield pa.record_batch([records.column(position) for position in range(len(names))], names=list(names))

    def records(self, piece: Piece, evidence: Evidence) -> Iterator[_Records]:
        """Without the title, the header and the rows that have nothing in them."""
        dialect = self.dialect
        lines_above = len(dialect.above) if piece.start == 0 else 0
        # A file of one column has no way to tell a repeated header from a value.
        may_repeat = len(dialect.above) > 1 or len(dialect.names) > 1
        for records in self._split(piece, evidence):
            is_blank_line = (records.lengths == 1) & (records.used_lengths == 0)
            above = np.flatnonzero(~is_blank_line)[:lines_above]
            lines_above -= len(above)
            is_row = np.arange(len(records)) > (above[-1] if len(above) else -1)

            is_empty = is_row & (records.used_lengths == 0)
            has_cells = ~is_blank_line | as_mask(pc.equal(pc.list_element(records.rows, 0), ""))
            evidence.note(("empty",), count=int((is_empty & has_cells).sum()))
            is_row &= ~is_empty
            for line in filter(None, dialect.above if may_repeat else ()):
                is_repeated = is_row & records.equal_to(line)
                self._note(evidence, "repeated", is_repeated, records)
                is_row &= ~is_repeated
            yield records.where(is_row)

    def _split(self, piece: Piece, evidence: Evidence) -> Iterator[_Records]:
        tokenizer = Tokenizer(self.dialect.sep, self.options.quote, self.dialect.escape, self.options.trim)
        rest = ""
        for block in text_blocks(piece, self.dialect.encoding, evidence.file):
            if self.options.encoding is None:
                self._check_characters(block, evidence)
            records, rest, strays, has_line_break = tokenizer.split(rest + block)
            if strays:
                evidence.note(("stray quote",), strays[0])
            if has_line_break:
                evidence.note(("line break",))
            yield records
            if len(rest) > _MOST_RECORD_CHARACTERS:
                break
        if rest:
            evidence.note(("open quote",), rest)

    def _check_characters(self, block: str, evidence: Evidence) -> None:
        """Looks for signs of a wrong encoding in text that did decode. Naming the file's encoding overrules them."""
        encoding = self.dialect.encoding
        if not self.has_fitted_encoding:
            if (lost := block.find("\ufffd")) >= 0:
                evidence.note(("garbled",), block[max(block.rfind("\n", 0, lost), lost - 40, 0) : lost + 1])
        elif encoding != "utf-8" and _is_misread_utf8(block, encoding):
            line = next(line for line in block.split("\n") if not line.isascii())
            raise SparkfeatError(
                f"{evidence.file} seems to be in UTF-8, but the fit's files were in {encoding}, in which it reads as "
                f"{line[:200]!r}. Set encoding='utf-8', or encoding={encoding!r} if that is right."
            )

    def _note(self, evidence: Evidence, fault: str, mask: np.ndarray, records: _Records) -> None:
        def text_of(row: int) -> str:
            return self.dialect.sep.join(cell or "" for cell in records.rows[row].as_py())

        evidence.note_rows((fault,), mask, text_of)


def _is_misread_utf8(text: str, encoding: str) -> bool:
    """cp1252 takes nearly any bytes, and makes `Ã©` of UTF-8's `é`. Its own accents are seldom valid UTF-8."""
    if text.isascii():
        return False
    data = text.encode(encoding)
    return not data.isascii() and is_utf8(pa.array([data]))


@dataclass(frozen=True)
class Total:
    """A row that may be the one of totals with which a spreadsheet ends, and the footnotes below it.

    A file's last rows suggest it. Only then is the file read again, to see whether the other rows agree.
    """

    row: Row
    footnotes: tuple[Row, ...]
    label_position: int

    @classmethod
    def among(cls, tail: Sequence[Row]) -> "Total | None":
        """From a file's last rows."""
        rows = [_trimmed(row) for row in tail]
        footnotes: list[Row] = []
        while rows and _is_footnote(rows[-1]):
            footnotes.insert(0, rows.pop())
        if not rows:
            return None
        labels = [position for position, cell in enumerate(rows[-1]) if _HAS_TOTAL.search(cell)]
        if not labels or np.isnan(_numbers(pa.array(rows[-1]))).all():
            return None
        return cls(rows[-1], tuple(footnotes), labels[0])

    def measure(self, batches: Iterable[_Records]) -> list[float]:
        """Figures that add up over the pieces of a file: its other rows, the rows with the label, and some sums."""
        other_rows = labelled = 0
        sums = np.zeros((len(self.row), 2))
        for records in batches:
            labels = pc.utf8_trim_whitespace(records.column(self.label_position))
            labelled += int(as_mask(pc.equal(labels, self.row[self.label_position])).sum())
            for row in (self.row, *self.footnotes):
                records = records.where(~records.equal_to(row))
            other_rows += len(records)
            sums += [np.nansum(_numbers(records.column(position)), axis=1) for position in range(len(self.row))]
        return [other_rows, labelled, *sums.T.ravel().tolist()]

    def is_confirmed(self, measured: np.ndarray) -> bool:
        """A word that labels several rows is a category. Unless the row is plainly a total, it must also add up."""
        other_rows, labelled, *sums = measured
        if labelled != 1 or not other_rows:
            return False
        numbers = _numbers(pa.array(self.row))
        is_text = as_mask(present(pa.array(self.row)).is_valid()) & np.isnan(numbers).all(axis=0)
        if _ONLY_TOTAL.fullmatch(self.row[self.label_position]) and is_text.sum() == 1:
            return True
        adds_up = np.isclose(numbers.ravel(), sums, rtol=1e-6) & (numbers.ravel() != 0)
        return bool(other_rows > 1 and adds_up.any())


def _is_footnote(row: Row) -> bool:
    filled = list(filter(None, row))
    return len(filled) <= 1 or bool(_OTHER_SUMMARY.fullmatch(filled[0]))


def _numbers(cells: pa.Array) -> np.ndarray:
    """[2, cells], for each decimal mark. What is no number is NaN."""
    texts = present(pc.replace_substring_regex(cells, _UNITS, ""))
    results = [read(texts) for read in readings("number", TextOptions()).values()]
    return np.array([numbers.to_numpy(zero_copy_only=False) for numbers in results])
