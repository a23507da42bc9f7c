"""Cuts CSV text into records of cells.

pyarrow's reader cannot do this job: it takes no separator of several characters, cannot trim outside quotes alone, and
reads on in silence after a stray quote.
"""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.evidence import is_true

# It stands for a quoted cell while the text is cut. No decoded text has this character, and no UTF-8 its byte.
_QUOTED, _QUOTED_BYTE = "\udcff", b"\xff"


class Records:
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
        is_filled = is_true(pc.not_equal(pc.utf8_trim_whitespace(self._cells), ""))
        ends = np.where(is_filled, np.arange(1, len(is_filled) + 1), 0)
        return np.maximum(np.maximum.reduceat(ends, self._starts) - self._starts, 0) if len(self) else self.lengths

    def column(self, position: int) -> pa.Array:
        """An empty cell is null, and so is one that a short row lacks."""
        cells = self._cells.take(pa.array(self._starts + position, mask=self.lengths <= position))
        return pc.if_else(pc.equal(cells, ""), None, cells)

    def where(self, mask: np.ndarray) -> "Records":
        return self if mask.all() else Records(self.rows.filter(pa.array(mask)))

    def equal_to(self, row: tuple[str, ...]) -> np.ndarray:
        """Marks the rows that have these cells, and after them only blank ones."""
        is_equal: np.ndarray = self.used_lengths == len(row)
        for position, text in enumerate(row):
            if is_equal.any():
                is_equal &= is_true(pc.equal(pc.utf8_trim(self.column(position).fill_null(""), " \t\ufeff"), text))
        return is_equal

    def to_texts(self) -> list[tuple[str, ...]]:
        """With each cell trimmed."""
        return [tuple((cell or "").strip() for cell in row) for row in self.rows.to_pylist()]


class Cut(NamedTuple):
    records: Records
    rest: str  # The last record, if a quote is still open where the text ends.
    strays: list[str]  # For each quote that neither ends a cell nor is escaped, the text before it.
    has_line_break: bool  # Whether some cell has one.


@dataclass(frozen=True)
class Syntax:
    sep: str
    quote: str  # Empty for a file with no quoting.
    escape: str
    trim: bool = True

    def cut(self, text: str) -> Cut:
        """`text` is empty, or ends with a line feed. A quote counts only at the start of a cell."""
        if not self.quote or self.quote not in text:
            return Cut(self._records(text, []), "", [], False)
        # Four parts for each quoted cell: the text before, the separator, the content, and how the cell failed to end.
        parts = self._quoted_cell.split("\n" + text)
        contents, failures = parts[2::4], parts[3::4]
        if failures and failures[-1] == "":
            line_start = text.rfind("\n", 0, len(text) - len(contents[-1])) + 1
            before = self.cut(text[:line_start])
            return before._replace(rest=before.rest + text[line_start:])
        strays = list(itertools.compress(contents, failures))
        parts[2::4] = [_QUOTED] * len(contents)
        parts[3::4] = [""] * len(contents)
        outside = "".join(parts)[1:]
        return Cut(self._records(outside, contents), "", strays, outside.count("\n") < text.count("\n"))

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        sep, quote, escape = map(re.escape, (self.sep, self.quote, self.escape))
        blanks = "[" + "".join(blank for blank in " \t" if blank not in self.sep) + "\f]*+"
        escaped = quote * 2 if escape == quote else f"{escape}."
        content = f"(?:[^{quote}{escape}]++|{escaped})*+"
        opening = f"({sep}|\n){blanks if self.trim else ''}{quote}"
        return re.compile(rf"{opening}({content})(?:{quote}{blanks}(?={sep}|\n)|({quote}|\Z))", re.DOTALL)

    def _records(self, outside: str, contents: list[str]) -> Records:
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
        return Records(pa.ListArray.from_arrays(rows.offsets, cells))

    def _unescaped(self, contents: list[str]) -> pa.Array:
        texts = pa.array(contents, pa.string())
        if self.escape == self.quote:
            return pc.replace_substring(texts, self.quote * 2, self.quote)
        escape, quote = (rf"\x{{{ord(character):x}}}" for character in (self.escape, self.quote))
        return pc.replace_substring_regex(texts, f"{escape}([{escape}{quote}])", r"\1")
