"""CSV or JSON files as one typed table. Spark and the local engine both read them through this.

Opening a `TextTable` takes three steps:

1. The start of each file gives its layout. Files that are laid out alike make a group.
2. One pass over all rows gathers evidence: the bad rows, and which formats of numbers and times fit each column.
3. The driver refuses what is wrong, and chooses the formats.

The result is a `Conversion`, which gives the typed rows of any piece of a file.
"""

import base64
import codecs
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import holds, schema_names
from sparkfeat.columns.parsing import Format, TextOptions, present, readings
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.sources.text.chunks import Evidence, Fetcher, Piece, read_head
from sparkfeat.sources.text.csv import (
    TAIL_ROWS,
    CsvRows,
    Dialect,
    Row,
    Total,
    find_dialect,
    find_later_dialect,
    header_is_data,
    match_names,
    named_columns,
    require_names,
)
from sparkfeat.sources.text.json import JsonRows, common_fields, fill_null_types
from sparkfeat.sources.text.values import (
    Cells,
    Columns,
    bad_row_messages,
    choose_units,
    common_spelling,
    count_spellings,
    has_other_spelling,
    is_padded,
    refuse_bad_rows,
    refuse_unreadable,
    respelled,
    settled_amounts,
    warn_of_skipped,
)
from sparkfeat.storage.listing import folders_between, partition_values
from sparkfeat.storage.paths import Location

logger = logging.getLogger("sparkfeat")

_THREADS = 8  # For reading the files' starts.
# After any of these, Spark may have split a file inside a cell.
_SIGNS_OF_BAD_SPLITS = [("line break",), ("open quote",), ("stray quote",)]

_INTEGER = r"^(0|-?[1-9]\d{0,17})$"  # It fits int64, and has no other spelling.
_LONG_INTEGER = r"^(0|-?[1-9]\d{0,18})$"  # It may not fit.
_COMPACT_DATE = r"^\d{4}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,14})(\.0+)?$"  # It is exact as a double.
_CODE = r"^[+-]?(0\d|\d{16,}$)"  # As a double, it would lose its zeros or its last digits.

_Report = dict[str, Any]  # From `Conversion.examine`.


@dataclass(frozen=True)
class Needs:
    """What the reader of a table wants from it."""

    types: Mapping[str, str]  # "text", "number" or "time", for every column that is known to be of use.
    required: Sequence[str] = ()
    keys: Sequence[str] = ()  # The columns to read in one spelling.
    sequences: Sequence[str] = ()  # The columns that must hold lists.
    number_lists: Sequence[str] = ()  # Those whose lists must hold numbers.
    arrays: Sequence[str] = ()  # Those that may hold arrays of one length.
    fitted_as: Mapping[str, str] = field(default_factory=dict)  # For `respelled`: "number", "bool" or "blank".
    sql: str = ""  # The query that will run on the result.


@dataclass
class _Group:
    """Files that are laid out alike. Their values decide the formats together."""

    cells: Cells
    encoding: str
    sep: str | None  # None for JSON.
    width: int | None
    formats: dict[str, Format] = field(default_factory=dict)

    def bad_row_messages(self, evidence: Evidence) -> list[str]:
        return bad_row_messages(evidence, self.width, self.cells, self.formats)


@dataclass
class _TextFile:
    name: str
    rows: CsvRows | JsonRows
    partitions: Mapping[str, str | None]  # The value of each column that the folders give.
    group: _Group

    def read(self, piece: Piece, evidence: Evidence, tail: list[Row] | None = None) -> Iterator[Columns]:
        for batch in self.rows.read(piece, evidence, tail):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name, text in self.partitions.items():
                columns[name] = pa.repeat(pa.scalar(text, pa.string()), batch.num_rows)
            yield columns


@dataclass
class Conversion:
    """What runs on each piece of the files. `TextTable` fills it in, and it travels to Spark's executors."""

    files: dict[int, _TextFile]  # By index. Those with nothing in them are left out.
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
        arrays = [columns[own.name] if own.name in columns else pa.nulls(rows, own.type) for own in self.schema]
        return pa.record_batch(arrays, schema=self.schema)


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
        messages = self._leave_out_totals(reports)
        refuse_bad_rows(messages, options.bad_rows)
        if messages:
            reports = self._examine()
        messages += self._choose_formats(reports)
        evidence = _merged_evidence(reports)
        self._choose_spellings(evidence, is_csv=format_ == "csv")

        if messages:
            warn_of_skipped(Evidence.joined(fetcher.map(self.conversion.find_bad_rows)), root, messages[0])
        if empty := evidence.counts["empty",]:
            logger.warning("Left out %s rows of %s that have only empty cells", f"{empty:,}", root)

    def guess_types(self, wanted: Mapping[str, str] | None = None, guesses_others: bool = True) -> dict[str, str]:
        """Types the CSV columns that nothing named. Returns "integer", "number" or "time" for those that are no text.

        It takes two more passes. The integers are text or doubles in `conversion`, and a cast of them loses nothing.

        Args:
            wanted: Columns that were opened as text and are to be typed too, each with its use: "any", "number",
                "time", or "key", in which a fraction stays text. For all of these, plain integers are integers.
            guesses_others: If not, only `wanted` are typed.
        """
        conversion, options, wanted = self.conversion, self._options, wanted or {}
        in_files = [{*file.rows.schema.names, *file.partitions} for file in conversion.files.values()]
        others = set.intersection(*in_files) - self._needs.types.keys() if guesses_others else set()
        names = sorted({*others, *wanted})

        def examine(piece: Piece) -> list[Any]:
            evidence = Evidence()
            for batch in conversion.convert(piece):
                for name in names:
                    distinct = batch[name].unique().drop_null()
                    if name in wanted:
                        _note_integers(name, distinct, evidence)
                    if wanted.get(name) not in ("number", "time"):
                        _note_types(name, distinct, options, evidence)
            return evidence.to_json()

        evidence = Evidence.joined(self._fetcher.map(examine))
        guessed = {name: _guessed_type(name, options, evidence) for name in others}
        guessed |= {name: _wanted_type(name, use, options, evidence) for name, use in wanted.items()}
        types = {name: type_ for name, type_ in sorted(guessed.items()) if type_}
        parsed = {name: type_ for name, type_ in types.items() if type_ != "integer"}
        self._needs = replace(self._needs, keys=[name for name in names if name not in types])
        for file in conversion.files.values():
            cells = file.group.cells
            file.group.cells = replace(cells, types={**cells.types, **parsed}, keys=tuple(self._needs.keys))
        numbers = {name for name, type_ in parsed.items() if type_ == "number"}
        fields = [own.with_type(pa.float64()) if own.name in numbers else own for own in conversion.schema]
        conversion.schema = pa.schema(fields)
        reports = self._examine()
        if (messages := self._choose_formats(reports)) and wanted:
            warn_of_skipped(Evidence.joined(self._fetcher.map(conversion.find_bad_rows)), self._root, messages[0])
        self._choose_spellings(_merged_evidence(reports), is_csv=True)
        return types | {name: "integer" for name in numbers if wanted.get(name) == "key"}

    def _lay_out(self, files: Sequence[Location], format_: str) -> Conversion:
        root, needs, options = self._root, self._needs, self._options
        folders = [partition_values(folders_between(root, file)) for file in files]
        keys = list(dict.fromkeys(key for values in folders for key in values))
        partitions = dict(zip(match_names(keys, needs.types, root), keys, strict=True))
        layouts: Sequence[CsvRows | JsonRows | None]
        if format_ == "csv":
            layouts = _csv_files(files, list(partitions), needs, options, self._fit, self._fetcher)
        else:
            layouts = _json_files(root, files, list(partitions), needs, options, self._fetcher)

        types: dict[str, pa.DataType] = {}
        groups: dict[object, _Group] = {}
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
            text_files[index] = _TextFile(str(files[index]), rows, from_folders, groups[layout])
        if not text_files:
            raise SparkfeatError(f"{root} is empty. Check the path.")
        for group in groups.values():
            types |= {name: pa.float64() for name, type_ in group.cells.types.items() if type_ == "number"}
        return Conversion(text_files, pa.schema(types))

    def _group(self, rows: CsvRows | JsonRows, columns: dict[str, pa.DataType]) -> _Group:
        texts = {name for name, type_ in columns.items() if type_ == pa.string()}
        types = {name: type_ for name, type_ in self._needs.types.items() if type_ != "text" and name in texts}
        if isinstance(rows, JsonRows):
            return _Group(Cells(types, (), self._options, self._fit), rows.encoding, None, None)
        dialect = rows.dialect
        keys = tuple(name for name in self._needs.keys if name in dialect.names)
        return _Group(Cells(types, keys, self._options, self._fit), dialect.encoding, dialect.sep, len(dialect.names))

    def _examine(self) -> list[_Report]:
        """A report for each piece, in the order of the files."""
        reports = self._fetcher.map(self.conversion.examine)
        if any(report["start"] for report in reports):
            evidence = _merged_evidence(reports)
            if any(sign in evidence for sign in _SIGNS_OF_BAD_SPLITS):
                self._fetcher.keep_whole()
                reports = self._fetcher.map(self.conversion.examine)
        files = self.conversion.files
        reports = [report for report in reports if report["file"] in files]
        reports.sort(key=lambda report: (report["file"], report["start"]))
        for report in reports:
            refuse_unreadable(_merged_evidence([report]), files[report["file"]].group.encoding)
        return reports

    def _leave_out_totals(self, reports: list[_Report]) -> list[str]:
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

    def _choose_formats(self, reports: list[_Report]) -> list[str]:
        """Returns a message for each kind of bad row that is to be skipped."""
        by_group: dict[int, tuple[_Group, list[Any]]] = {}
        for report in reports:
            group = self.conversion.files[report["file"]].group
            by_group.setdefault(id(group), (group, []))[1].append(report["evidence"])
        messages = []
        formats: dict[str, set[Format]] = defaultdict(set)
        whole = _merged_evidence(reports)
        units = choose_units(whole, self._fit, self._needs.fitted_as)
        for group, reported in by_group.values():
            evidence = Evidence.joined(reported)
            group.cells = replace(group.cells, units=units)
            chooser = group.cells.chooser(evidence, group.sep)
            group.formats = {name: chooser.choose(name) for name in group.cells.types}
            messages += group.bad_row_messages(evidence)
            refuse_bad_rows(messages, self._options.bad_rows)
            for name in filter(chooser.is_settled, group.formats):
                formats[name].add(group.formats[name])
        for name, found in formats.items():
            if len(found) == 1:  # Files that differ in a column's format say nothing about the next file.
                self.settled[name] |= found.pop().to_json()
        for name, unit in units.items():
            self.settled[name] |= settled_amounts(name, unit, self.settled[name].get("decimal"), whole)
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
            if not self._needs.sql:
                self.settled[name]["trim"] = self._options.trim and not is_padded(name, evidence)
        if self._options.null_values and not is_csv and not self._needs.sql:
            for name in texts.intersection(self._needs.keys):
                self.settled[name]["trim"] = False
        self.conversion.spellings |= {name: type_ for name, type_ in self._needs.fitted_as.items() if name in texts}


def _merged_evidence(reports: list[_Report]) -> Evidence:
    return Evidence.joined(report["evidence"] for report in reports)


def _csv_files(
    files: Sequence[Location],
    partitions: list[str],
    needs: Needs,
    options: TextOptions,
    fit: StoredReading | None,
    fetcher: Fetcher,
) -> list[CsvRows | None]:
    """None stands for a file with nothing in it."""

    def dialect_of(file: Location) -> Dialect | None:
        if fit is None:
            return find_dialect(file, needs.types, options)
        return find_later_dialect(file, needs.types, options, fit.text_options, needs.sql)

    with ThreadPoolExecutor(_THREADS) as pool:
        dialects = list(pool.map(dialect_of, files))
    examples = {dialect: file for dialect, file in zip(dialects, files, strict=True) if dialect}
    needed = {*needs.required, *(name for dialect in examples for name in dialect.names)} - set(partitions)
    for dialect, file in examples.items():
        require_names([name for name in needs.types if name in needed], dialect.names, file)
        _require_header(dialect, file, needs)
    if any(dialect.encoding.startswith("utf-16") for dialect in examples):
        fetcher.keep_whole(is_utf16=True)
    dialects = _with_shared_names(dialects)
    named = fit.text_options.encoding if fit else None
    fitted_encoding = named and codecs.lookup(named).name.removesuffix("-sig")
    return [CsvRows(dialect, options, dialect.encoding == fitted_encoding) if dialect else None for dialect in dialects]


def _require_header(dialect: Dialect, file: Location, needs: Needs) -> None:
    if header_is_data(dialect, needs.types, needs.sql):
        raise SparkfeatError(
            f"{file} seems to have no header: it starts with {listed(dialect.above[-1])}. "
            "Give columns=[...]. If that row is the header, give its names."
        )
    if needs.sql and dialect.above and not named_columns(dialect, needs.types, needs.sql):
        raise SparkfeatError(
            f"{file} starts with {listed(dialect.above[-1])}, which no feature and no query uses as names, so that row "
            "may be data. Give columns=[...]. If it is the header, give its names."
        )


def _with_shared_names(dialects: list[Dialect | None]) -> list[Dialect | None]:
    """Names that differ between files by their case alone are one column, spelled as the first file has it."""
    spellings: dict[str, str] = {}
    renamed = []
    for dialect in dialects:
        if dialect and len({name.lower() for name in dialect.names}) == len(dialect.names):
            dialect = replace(dialect, names=tuple(spellings.setdefault(name.lower(), name) for name in dialect.names))
        renamed.append(dialect)
    return renamed


def _json_files(
    root: Location,
    files: Sequence[Location],
    partitions: list[str],
    needs: Needs,
    options: TextOptions,
    fetcher: Fetcher,
) -> list[JsonRows | None]:
    """It reads all the files once, to find their types."""
    with ThreadPoolExecutor(_THREADS) as pool:
        layouts = list(pool.map(lambda file: _json_layout(file, needs, options), files))
    is_utf16 = any(layout.encoding.startswith("utf-16") for layout in layouts)
    if is_utf16 or any(layout.is_array for layout in layouts):
        fetcher.keep_whole(is_utf16)
    names = list(map(str, files))

    def infer(piece: Piece) -> str:
        schema = layouts[piece.file].infer(piece, names[piece.file])
        return base64.b64encode(schema.serialize()).decode()

    schemas = [pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) for text in set(fetcher.map(infer))]
    types = common_fields(column for schema in schemas for column in schema if column.name not in partitions)
    if not types:
        start = read_head(files[0], options.encoding).text[:80]
        raise SparkfeatError(f"{root} holds no JSON object. It starts with {start!r}. Check the format.")
    keys = dict(zip(match_names(list(types), needs.types, root), types, strict=True))
    schema = pa.schema({name: _json_type(name, types[key], needs) for name, key in keys.items()})
    require_columns(needs.required, [*schema_names(schema), *partitions], str(root))
    return [replace(layout, schema=schema, keys=keys) for layout in layouts]


def _json_layout(file: Location, needs: Needs, options: TextOptions) -> JsonRows:
    head = read_head(file, options.encoding)
    is_array = head.text.lstrip().startswith("[")
    return JsonRows(head.encoding, is_array, {name.casefold() for name in needs.number_lists}, needs.arrays)


def _json_type(name: str, inferred: pa.DataType, needs: Needs) -> pa.DataType:
    """The features decide where no value shows a type."""
    if pa.types.is_struct(inferred) and inferred.num_fields:
        return pa.struct({child.name: _field_type(f"{name}.{child.name}", child.type, needs) for child in inferred})
    if inferred in (pa.null(), pa.struct([])) and name not in needs.types:
        # A struct that is null in every row has the fields that the features read.
        rests = [other.removeprefix(f"{name}.") for other in needs.required if holds(name, other)]
        if rests:
            return pa.struct({rest: _field_type(f"{name}.{rest}", pa.null(), needs) for rest in rests})
    if name in needs.sequences and pa.types.is_null(inferred):
        inferred = pa.list_(pa.null())
    holds_numbers = name in needs.number_lists and pa.types.is_list(inferred)
    return fill_null_types(inferred, pa.float64() if holds_numbers else pa.string())


def _field_type(name: str, inferred: pa.DataType, needs: Needs) -> pa.DataType:
    """Text in a struct is never parsed as a number, as that of a column is."""
    if pa.types.is_null(inferred) and needs.types.get(name) == "number":
        return pa.float64()
    return _json_type(name, inferred, needs)


def _note_types(name: str, distinct: pa.Array, options: TextOptions, evidence: Evidence) -> None:
    """Notes the types and formats that these values rule out."""

    def count(pattern: str, texts: pa.Array) -> int:
        return len(texts.filter(pc.match_substring_regex(texts, pattern)))

    values = present(distinct).drop_null()
    evidence.note(("values", name), count=len(values))
    evidence.note(("no integer", name), count=len(distinct) - count(_INTEGER, distinct))
    evidence.note(("no whole number", name), count=len(values) - count(_WHOLE_NUMBER, values))
    evidence.note(("code", name), count=count(_CODE, values))
    for type_ in ("number", "time"):
        for format_, read in readings(type_, options).items():
            key = ("unread", name, str(format_))
            # A few values rule most formats out, and times are slow to read.
            if key in evidence or read(values[:8]).null_count or (results := read(values)).null_count:
                evidence.note(key)
            elif type_ == "number" and pc.any(pc.not_equal(pc.floor(results), results)).as_py():
                evidence.note(("fraction", name, str(format_)))


def _note_integers(name: str, distinct: pa.Array, evidence: Evidence) -> None:
    """Ids and nanoseconds may have all the 19 digits of an int64."""

    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(distinct, pattern), min_count=0).as_py())

    evidence.note(("cells", name), count=len(distinct))
    if not all_match(_LONG_INTEGER):
        evidence.note(("no int64", name))
        return
    try:
        distinct.cast(pa.int64())
    except pa.ArrowInvalid:
        evidence.note(("no int64", name))
    if not all_match(_COMPACT_DATE):
        evidence.note(("no compact date", name))


def _wanted_type(name: str, use: str, options: TextOptions, evidence: Evidence) -> str | None:
    """Like `_guessed_type`, for a column with a known use."""
    are_integers = ("cells", name) in evidence and ("no int64", name) not in evidence
    if use == "time":
        are_counts = are_integers and ("no compact date", name) in evidence and not options.date_format
        return "integer" if are_counts else "time"
    if are_integers:
        return "integer"
    if use == "number":
        return "number"
    guessed = _guessed_type(name, options, evidence)
    # The keys `1.1` and `1.10` differ.
    return None if (use, guessed) == ("key", "number") and ("no whole number", name) in evidence else guessed


def _guessed_type(name: str, options: TextOptions, evidence: Evidence) -> str | None:
    """None for text. A column is a number only if that changes no category.

    So it is plain whole numbers, or else has a fraction, which no categorical feature takes. `007`, `+49` and
    `12E3` stay text.
    """

    def formats(type_: str) -> list[str]:
        return [str(format_) for format_ in readings(type_, options) if ("unread", name, str(format_)) not in evidence]

    if ("values", name) not in evidence:
        return None
    if ("no integer", name) not in evidence:
        return "integer"
    if formats("number"):
        has_fraction = any(("fraction", name, format_) in evidence for format_ in formats("number"))
        is_number = has_fraction or ("no whole number", name) not in evidence
        return "number" if is_number and ("code", name) not in evidence else None
    return "time" if formats("time") else None
