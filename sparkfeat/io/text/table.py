"""CSV or JSON files as one typed table. Spark and the local engine both read them through this."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.io.listing import folders_between
from sparkfeat.io.partitions import partition_values
from sparkfeat.io.paths import Location
from sparkfeat.io.text.cells import Cells
from sparkfeat.io.text.conversion import Conversion, Group, TextFile
from sparkfeat.io.text.csv_rows import CsvRows
from sparkfeat.io.text.dialect import match_names
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.faults import count_bad_rows, refuse_bad_rows, refuse_unreadable
from sparkfeat.io.text.files import Needs, csv_files, json_files
from sparkfeat.io.text.json_rows import JsonRows
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import Fetcher, Piece
from sparkfeat.io.text.readings import Format
from sparkfeat.io.text.spellings import common_spelling, count_spellings, has_other_spelling, is_padded
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.io.text.totals import TAIL_ROWS, Row, Total

logger = logging.getLogger("sparkfeat")

# After any of these, a cut between two lines may have fallen inside a cell.
_DOUBTS_ABOUT_CUTS = [("line break",), ("open quote",), ("stray quote",)]

Report = dict[str, Any]  # From `Conversion.examine`.


class TextTable:
    """Opening it reads every row, so that a bad one is refused before any other work.

    Attributes:
        conversion: Its `convert` gives the typed rows of a piece of a file.
        settled: What the files showed about their columns, as in `StoredReading.columns`.
    """

    def __init__(
        self,
        root: Location,
        files: Sequence[Location],
        format_: str,
        needs: Needs,
        options: TextOptions,
        fit: StoredReading | None,
        fetcher: Fetcher,
    ) -> None:
        self._root, self._needs, self._options, self._fit, self._fetcher = root, needs, options, fit, fetcher
        self.settled: dict[str, dict[str, Any]] = defaultdict(dict)
        self.conversion = self._lay_out(files, format_)

        reports = self._examine()
        messages = self._set_totals_aside(reports)
        refuse_bad_rows(messages, options.bad_rows)
        if messages:
            reports = self._examine()
        messages += self._choose_formats(reports)
        evidence = Evidence.joined(report["evidence"] for report in reports)
        self._choose_spellings(evidence, is_csv=format_ == "csv")

        if messages:
            count = count_bad_rows(Evidence.joined(fetcher.map(self.conversion.find_bad_rows)))
            rows = "row" if count == 1 else "rows"
            warn(f"Skipped {count:,} bad {rows} of {root}. For example, {messages[0]}")
        if empty := evidence.counts["empty",]:
            logger.warning("Left out %s rows of %s that have only empty cells", f"{empty:,}", root)

    def _lay_out(self, files: Sequence[Location], format_: str) -> Conversion:
        root, needs, options = self._root, self._needs, self._options
        folders = [partition_values(folders_between(root, file)) for file in files]
        keys = list(dict.fromkeys(key for values in folders for key in values))
        partitions = dict(zip(match_names(keys, needs.types, root), keys, strict=True))
        layouts: Sequence[CsvRows | JsonRows | None]
        if format_ == "csv":
            layouts = _with_shared_names(csv_files(files, list(partitions), needs, options, self._fit))
        else:
            layouts = json_files(root, files, list(partitions), needs, options, self._fetcher)

        types: dict[str, pa.DataType] = {}
        groups: dict[object, Group] = {}
        text_files = {}
        for index, rows in enumerate(layouts):
            if rows is None:
                continue
            own = dict(zip(rows.schema.names, rows.schema.types, strict=True))
            from_folders = {name: folders[index].get(key) for name, key in partitions.items() if name not in own}
            columns = own | dict.fromkeys(from_folders, pa.string())
            types |= columns
            layout = replace(rows.dialect, above=rows.dialect.above[-1:]) if isinstance(rows, CsvRows) else None
            if layout not in groups:
                groups[layout] = self._group(rows, columns)
            text_files[index] = TextFile(str(files[index]), rows, from_folders, groups[layout])
        if not text_files:
            raise SparkfeatError(f"{root} is empty. Check the path.")
        if any(group.encoding.startswith("utf-16") for group in groups.values()):
            self._fetcher.keep_whole(has_wide_characters=True)
        for group in groups.values():
            types |= {name: pa.float64() for name, type_ in group.cells.types.items() if type_ == "number"}
        return Conversion(text_files, pa.schema(types))

    def _group(self, rows: CsvRows | JsonRows, columns: dict[str, pa.DataType]) -> Group:
        texts = {name for name, type_ in columns.items() if type_ == pa.string()}
        types = {name: type_ for name, type_ in self._needs.types.items() if type_ != "text" and name in texts}
        if isinstance(rows, JsonRows):
            return Group(Cells(types, (), self._options, self._fit), rows.encoding, None, None)
        dialect = rows.dialect
        keys = tuple(name for name in self._needs.keys if name in dialect.names)
        return Group(Cells(types, keys, self._options, self._fit), dialect.encoding, dialect.sep, len(dialect.names))

    def _examine(self) -> list[Report]:
        """A report for each piece, in the order of the files."""
        reports = self._fetcher.map(self.conversion.examine)
        if any(report["start"] for report in reports):
            evidence = Evidence.joined(report["evidence"] for report in reports)
            if any(doubt in evidence for doubt in _DOUBTS_ABOUT_CUTS):
                self._fetcher.keep_whole()
                reports = self._fetcher.map(self.conversion.examine)
        files = self.conversion.files
        reports = [report for report in reports if report["file"] in files]
        reports.sort(key=lambda report: (report["file"], report["start"]))
        for report in reports:
            refuse_unreadable(Evidence.joined([report["evidence"]]), files[report["file"]].group.encoding)
        return reports

    def _set_totals_aside(self, reports: list[Report]) -> list[str]:
        """Makes each file that ends in a row of totals leave it out. Returns a message for each."""
        files = self.conversion.files
        tails: dict[int, list[Row]] = defaultdict(list)
        for report in reports:
            tails[report["file"]] += report["tail"]
        candidates = {}
        for index, tail in tails.items():
            rows, total = files[index].rows, Total.among(tail[-TAIL_ROWS:])
            if total and isinstance(rows, CsvRows):
                candidates[index] = (rows, total)
        if not candidates:
            return []

        def measure(piece: Piece) -> tuple[int, list[float]] | None:
            if piece.file not in candidates:
                return None
            rows, total = candidates[piece.file]
            return piece.file, total.measure(rows.records(piece, Evidence()))

        measured = list(filter(None, self._fetcher.map(measure)))
        messages = []
        for index, (rows, total) in candidates.items():
            if total.is_confirmed(np.sum([figures for file, figures in measured if file == index], axis=0)):
                files[index].rows = replace(rows, summary_rows=(total.row, *total.footnotes))
                text = rows.dialect.sep.join(total.row)[:200]
                way_out = "Delete it, or move it up if it is data."
                messages.append(f"{files[index].name} ends in a row of totals: {text!r}. {way_out}")
        return messages

    def _choose_formats(self, reports: list[Report]) -> list[str]:
        """Returns a message for each kind of bad row that is to be skipped."""
        by_group: dict[int, tuple[Group, list[Any]]] = {}
        for report in reports:
            group = self.conversion.files[report["file"]].group
            by_group.setdefault(id(group), (group, []))[1].append(report["evidence"])
        messages = []
        formats: dict[str, set[Format]] = defaultdict(set)
        for group, reported in by_group.values():
            evidence = Evidence.joined(reported)
            chooser = group.cells.chooser(evidence, group.sep)
            group.formats = {name: chooser.choose(name) for name in group.cells.types}
            messages += group.bad_row_messages(evidence)
            refuse_bad_rows(messages, self._options.bad_rows)
            for name in filter(chooser.is_settled, group.formats):
                formats[name].add(group.formats[name])
        for name, found in formats.items():
            if len(found) == 1:  # Files that differ in a column's format say nothing about the next file.
                self.settled[name] |= found.pop().to_json()
        return messages

    def _choose_spellings(self, evidence: Evidence, is_csv: bool) -> None:
        schema = self.conversion.schema
        texts = {column.name for column in schema if column.type == pa.string()}
        for name in [name for name in self._needs.keys if name in texts and is_csv]:
            counts = count_spellings(name, evidence)
            spelling = self._fit.spelling_of(name) if self._fit else common_spelling(counts)
            if spelling and counts:
                self.settled[name]["spelling"] = spelling
                if has_other_spelling(counts, spelling):
                    self.conversion.spellings[name] = spelling
            if self._options.trim and not self._needs.sql and not is_padded(name, evidence):
                self.settled[name]["trim"] = True
        self.conversion.spellings |= {name: type_ for name, type_ in self._needs.fitted_as.items() if name in texts}


def _with_shared_names(layouts: list[CsvRows | None]) -> list[CsvRows | None]:
    """Names that differ between files by their case alone are one column, spelled as the first file has it."""
    spellings: dict[str, str] = {}
    renamed: list[CsvRows | None] = []
    for rows in layouts:
        if rows is not None and len({name.lower() for name in rows.dialect.names}) == len(rows.dialect.names):
            names = tuple(spellings.setdefault(name.lower(), name) for name in rows.dialect.names)
            rows = replace(rows, dialect=replace(rows.dialect, names=names))
        renamed.append(rows)
    return renamed
