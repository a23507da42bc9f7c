"""Finds the row of totals with which a spreadsheet ends, and the footnotes below it.

A file's last rows suggest a `Total`. Only then is the file read again, to see whether the rest of it agrees.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.dialect import Row as Row
from sparkfeat.io.text.dialect import stripped
from sparkfeat.io.text.evidence import is_true
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import present, readings
from sparkfeat.io.text.records import Records

TAIL_ROWS = 21  # A total, and the most footnotes.

_WORDS = (
    r"(grand |overall |sub-? ?)?totals?|sum|sum total|total sum|total g[eé]n[eé]ral|total geral|totale( complessivo)?|"
    r"totaal|eindtotaal|totalt|somme|suma|soma|summa|(gesamt|end)?summe|gesamt(ergebnis|betrag)?|insgesamt|"
    r"razem|итого|всего|合计|总计|合計|総計"
)
_ONLY_WORD = re.compile(rf"[\s*]*({_WORDS})(\s*\(.*\))?[\s:.*]*", re.IGNORECASE)
_HAS_WORD = re.compile(rf"\b({_WORDS})\b|^all\b", re.IGNORECASE)
_OTHER_SUMMARY = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?)[\s:.]*", re.IGNORECASE)
_UNITS = r"[$€£¥%()]"


@dataclass(frozen=True)
class Total:
    """A row that may be one of totals."""

    row: Row
    footnotes: tuple[Row, ...]
    label_position: int

    @classmethod
    def among(cls, tail: Sequence[Row]) -> "Total | None":
        """From a file's last rows."""
        rows = [stripped(row) for row in tail]
        footnotes: list[Row] = []
        while rows and _is_footnote(rows[-1]):
            footnotes.insert(0, rows.pop())
        if not rows:
            return None
        labels = [position for position, cell in enumerate(rows[-1]) if _HAS_WORD.search(cell)]
        if not labels or np.isnan(_numbers(pa.array(rows[-1]))).all():
            return None
        return cls(rows[-1], tuple(footnotes), labels[0])

    def measure(self, batches: Iterable[Records]) -> list[float]:
        """Figures that add up over the pieces of a file: its other rows, the rows with the label, and some sums."""
        other_rows = labelled = 0
        sums = np.zeros((len(self.row), 2))
        for records in batches:
            labels = pc.utf8_trim_whitespace(records.column(self.label_position))
            labelled += int(is_true(pc.equal(labels, self.row[self.label_position])).sum())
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
        is_text = is_true(present(pa.array(self.row)).is_valid()) & np.isnan(numbers).all(axis=0)
        if _ONLY_WORD.fullmatch(self.row[self.label_position]) and is_text.sum() == 1:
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
