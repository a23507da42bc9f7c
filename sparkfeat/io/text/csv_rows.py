"""The rows of one CSV file as columns of text. What is no row of the table is noted as evidence, and left out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.dialect import Dialect
from sparkfeat.io.text.evidence import Evidence, is_true
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import Piece, text_blocks
from sparkfeat.io.text.records import Records, Syntax
from sparkfeat.io.text.totals import TAIL_ROWS, Row

_MOST_RECORD_CHARACTERS = 128 << 20  # A quote that stays open for longer is taken never to close.


@dataclass(frozen=True)
class CsvRows:
    dialect: Dialect
    options: TextOptions
    summary_rows: tuple[Row, ...] = ()  # The file's row of totals and its footnotes, if it is known to end in them.

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(dict.fromkeys(self.dialect.names, pa.string()))

    def read(self, piece: Piece, evidence: Evidence, tail: list[Row] | None = None) -> Iterator[pa.RecordBatch]:
        """`tail` is left with the piece's last few records, among which a row of totals would be."""
        names = self.dialect.names
        for records in self.records(piece, evidence):
            if tail is not None:
                tail[:] = [*tail, *Records(records.rows[-TAIL_ROWS:]).to_texts()][-TAIL_ROWS:]
            for row in dict.fromkeys(self.summary_rows):
                is_summary = records.equal_to(row)
                evidence.note(("total",), count=int(is_summary.sum()))
                records = records.where(~is_summary)
            is_malformed = (records.lengths != self.dialect.width) | (records.used_lengths > len(names))
            self._note(evidence, "malformed", is_malformed, records)
            records = records.where(~is_malformed)
            yield pa.record_batch([records.column(position) for position in range(len(names))], names=list(names))

    def records(self, piece: Piece, evidence: Evidence) -> Iterator[Records]:
        """Without the title, the header and the rows that have nothing in them."""
        dialect = self.dialect
        lines_above = len(dialect.above) if piece.start == 0 else 0
        # A file of one column has no way to tell a repeated header from a value.
        may_repeat = len(dialect.above) > 1 or len(dialect.names) > 1
        for records in self._cut(piece, evidence):
            is_blank_line = (records.lengths == 1) & (records.used_lengths == 0)
            above = np.flatnonzero(~is_blank_line)[:lines_above]
            lines_above -= len(above)
            is_row = np.arange(len(records)) > (above[-1] if len(above) else -1)

            is_empty = is_row & (records.used_lengths == 0)
            has_cells = ~is_blank_line | is_true(pc.equal(pc.list_element(records.rows, 0), ""))
            evidence.note(("empty",), count=int((is_empty & has_cells).sum()))
            is_row &= ~is_empty
            for line in filter(None, dialect.above if may_repeat else ()):
                is_repeated = is_row & records.equal_to(line)
                self._note(evidence, "repeated", is_repeated, records)
                is_row &= ~is_repeated
            yield records.where(is_row)

    def _cut(self, piece: Piece, evidence: Evidence) -> Iterator[Records]:
        syntax = Syntax(self.dialect.sep, self.options.quote, self.dialect.escape, self.options.trim)
        rest = ""
        for block in text_blocks(piece, self.dialect.encoding, evidence.file):
            lost = block.find("\ufffd") if self.options.encoding is None else -1
            if lost >= 0:
                evidence.note(("garbled",), block[max(block.rfind("\n", 0, lost), lost - 40, 0) : lost + 1])
            records, rest, strays, has_line_break = syntax.cut(rest + block)
            if strays:
                evidence.note(("stray quote",), strays[0])
            if has_line_break:
                evidence.note(("line break",))
            yield records
            if len(rest) > _MOST_RECORD_CHARACTERS:
                break
        if rest:
            evidence.note(("open quote",), rest)

    def _note(self, evidence: Evidence, fault: str, mask: np.ndarray, records: Records) -> None:
        def text_of(row: int) -> str:
            return self.dialect.sep.join(cell or "" for cell in records.rows[row].as_py())

        evidence.note_rows((fault,), mask, text_of)
