"""What runs on each piece of a table's text files. It travels to Spark's executors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sparkfeat.io.text.cells import Cells, Columns
from sparkfeat.io.text.csv_rows import CsvRows
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.faults import bad_row_messages, refuse_bad_rows, refuse_unreadable
from sparkfeat.io.text.json_rows import JsonRows
from sparkfeat.io.text.pieces import Piece
from sparkfeat.io.text.readings import Format
from sparkfeat.io.text.spellings import respelled
from sparkfeat.io.text.totals import Row


@dataclass
class Group:
    """Files that are laid out alike. Their values decide the formats together."""

    cells: Cells
    encoding: str
    sep: str | None  # None for JSON.
    width: int | None
    formats: dict[str, Format] = field(default_factory=dict)

    def bad_row_messages(self, evidence: Evidence) -> list[str]:
        return bad_row_messages(evidence, self.width, self.cells.types, self.formats)


@dataclass
class TextFile:
    name: str
    rows: CsvRows | JsonRows
    partitions: Mapping[str, str | None]  # The value of each column that the folders give.
    group: Group

    def read(self, piece: Piece, evidence: Evidence, tail: list[Row] | None = None) -> Iterator[Columns]:
        for batch in self.rows.read(piece, evidence, tail):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name, text in self.partitions.items():
                columns[name] = pa.repeat(pa.scalar(text, pa.string()), batch.num_rows)
            yield columns


@dataclass
class Conversion:
    """`TextTable` fills it in as it learns about the files."""

    files: dict[int, TextFile]  # By index. Those with nothing in them are left out.
    schema: pa.Schema
    spellings: dict[str, str] = field(default_factory=dict)  # For the columns of keys that must be respelled.

    def examine(self, piece: Piece) -> dict[str, Any]:
        """Tries every format on the piece."""
        tail: list[Row] = []
        evidence = Evidence()
        if file := self.files.get(piece.file):
            evidence.file = file.name
            for columns in file.read(piece, evidence, tail):
                file.group.cells.examine(columns, evidence)
        return {"file": piece.file, "start": piece.start, "evidence": evidence.to_json(), "tail": tail}

    def find_bad_rows(self, piece: Piece) -> list[Any]:
        evidence = Evidence()
        for _ in self.convert(piece, evidence):
            pass
        return evidence.to_json()

    def convert(self, piece: Piece, evidence: Evidence | None = None) -> Iterator[pa.RecordBatch]:
        """The good rows of the piece, in the table's schema."""
        if piece.file not in self.files:
            return
        file = self.files[piece.file]
        group = file.group
        evidence = Evidence() if evidence is None else evidence
        evidence.file = file.name
        for texts in file.read(piece, evidence):
            columns = group.cells.convert(texts, group.formats, evidence)
            # The files may have changed since they were examined.
            refuse_bad_rows(group.bad_row_messages(evidence), group.cells.options.bad_rows)
            yield self._in_schema(columns)
        refuse_unreadable(evidence, group.encoding)

    def _in_schema(self, columns: Columns) -> pa.RecordBatch:
        """A column that the file lacks is null."""
        rows = len(next(iter(columns.values())))
        for name in self.spellings.keys() & columns.keys():
            columns[name] = respelled(columns[name], self.spellings[name])
        arrays = [columns[name] if name in columns else pa.nulls(rows, type_) for name, type_ in self._types]
        return pa.record_batch(arrays, schema=self.schema)

    @property
    def _types(self) -> Iterator[tuple[str, pa.DataType]]:
        return zip(self.schema.names, self.schema.types, strict=True)
