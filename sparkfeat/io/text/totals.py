"""Finds the row of totals with which a spreadsheet ends, and the footnotes below it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.evidence import is_true
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import present, readings

_WORDS = (
    r"(grand |overall |sub-? ?)?totals?|sum|sum total|total sum|total g[eé]n[eé]ral|total geral|totale( complessivo)?|"
    r"totaal|eindtotaal|totalt|somme|suma|soma|summa|(gesamt|end)?summe|gesamt(ergebnis|betrag)?|insgesamt|"
    r"razem|итого|всего|合计|总计|合計|総計"
)
_LABEL = rf"(?i)^[\s*]*({_WORDS})(\s*\(.*\))?[\s:.*]*$"
_UNITS = re.compile(r"[$€£¥%()]")
_MOST_FOOTNOTES = 20


@dataclass
class Ending:
    """How a stretch of a file's rows ends. A full row is one with two or more filled cells."""

    rows: int = 0
    labels: Counter[str] = field(default_factory=Counter)  # The rows that start with each word for a total.
    last_full_row: list[str] = field(default_factory=list)  # Empty if there is none, and [""] if it has no such word.
    footnotes: list[str] = field(default_factory=list)  # The rows of one cell after it.

    def extend(self, later: "Ending") -> None:
        self.rows += later.rows
        self.labels.update(later.labels)
        if later.last_full_row:
            self.last_full_row, self.footnotes = later.last_full_row, []
        self.footnotes = [*self.footnotes, *later.footnotes][: _MOST_FOOTNOTES + 1]

    @property
    def label(self) -> str:
        return next(filter(None, self.last_full_row), "")

    def is_total(self) -> bool:
        """A word that starts several rows is a category, and a row with none above it sums nothing."""
        if self.labels[self.label] != 1 or len(self.footnotes) > _MOST_FOOTNOTES:
            return False
        _, *others = filter(None, self.last_full_row)
        return self.rows > 1 + len(self.footnotes) and _are_numbers(others)


class Endings:
    """The ending of each part of a file that one task reads. Spark gives the rows of a part in order."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, int], Ending] = {}

    def update(self, cells: Sequence[pa.Array], filled: np.ndarray, files: pa.Array, starts: pa.Array) -> None:
        """`filled` is [cells, rows], and false in every cell of a row to pass over. `starts` tell the parts apart."""
        sizes, firsts = filled.sum(axis=0), _first_cells(cells, filled)
        is_label = is_true(pc.match_substring_regex(firsts, _LABEL)) & (sizes > 1)
        file_numbers, offsets = files.dictionary_encode().indices.to_numpy(), starts.to_numpy()
        cuts = 1 + np.flatnonzero((np.diff(file_numbers) != 0) | (np.diff(offsets) != 0))
        for part in np.split(np.arange(len(files)), cuts):
            rows = part[sizes[part] > 0]
            if not len(rows):
                continue
            ending = Ending(len(rows), Counter(firsts.take(rows[is_label[rows]]).to_pylist()))
            below = rows
            if len(full := rows[sizes[rows] > 1]):
                last = int(full[-1])
                ending.last_full_row = [(one[last].as_py() or "").strip() for one in cells] if is_label[last] else [""]
                below = rows[rows > last]
            ending.footnotes = firsts.take(below[: _MOST_FOOTNOTES + 1]).to_pylist()
            place = (files[int(rows[0])].as_py(), int(offsets[rows[0]]))
            self._parts.setdefault(place, Ending()).extend(ending)

    def to_json(self) -> list[Any]:
        return [[*place, vars(ending)] for place, ending in self._parts.items()]


def find_totals(reports: Iterable[list[Any]]) -> dict[str, Ending]:
    """The files that end in a total, by URL, from the `Endings` of all tasks."""
    files: dict[str, Ending] = {}
    parts = [part for report in reports for part in report]
    for file, _, ending in sorted(parts, key=lambda part: part[:2]):
        files.setdefault(file, Ending()).extend(Ending(**ending))
    return {file: ending for file, ending in files.items() if ending.is_total()}


def total_rows(
    totals: Mapping[str, Ending], cells: Sequence[pa.Array], filled: np.ndarray, files: pa.Array
) -> np.ndarray:
    """Marks the totals and their footnotes, which are known by their content."""
    sizes, firsts = filled.sum(axis=0), _first_cells(cells, filled)
    marked = np.zeros(len(files), bool)
    for file in totals.keys() & set(pc.unique(files).to_pylist()):
        ending = totals[file]
        is_total = (sizes > 1) & is_true(pc.equal(firsts, ending.label))
        is_footnote = (sizes == 1) & is_true(pc.is_in(firsts, pa.array(ending.footnotes, firsts.type)))
        marked |= is_true(pc.equal(files, file)) & (is_total | is_footnote)
    return marked


def _first_cells(cells: Sequence[pa.Array], filled: np.ndarray) -> pa.Array:
    """The first filled cell of each row, trimmed."""
    places = filled.argmax(axis=0)
    firsts = cells[0]
    for place in np.unique(places[places > 0]):
        firsts = pc.if_else(pa.array(places == place), cells[place], firsts)
    return pc.utf8_trim_whitespace(firsts)


def _are_numbers(cells: Sequence[str]) -> bool:
    texts = present(pa.array([_UNITS.sub("", cell) for cell in cells], pa.string())).drop_null()
    results = [is_true(read(texts).is_valid()) for read in readings("number", TextOptions()).values()]
    return len(texts) > 0 and bool(np.any(results, axis=0).all())
