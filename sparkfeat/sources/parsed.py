"""Reads the numbers and dates that a DataFrame or a Parquet file holds as text, by the rules for CSV."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import read_columns
from sparkfeat.columns.numbers import require_number_type
from sparkfeat.columns.parsing import Format, TextOptions, are_iso
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.features.specs import key_columns, text_types
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import TABLE, StoredReading
from sparkfeat.sources.base import Batches, Source
from sparkfeat.sources.files import Features, ParquetSource, declared
from sparkfeat.sources.memory import MemorySource
from sparkfeat.sources.text.chunks import Evidence
from sparkfeat.sources.text.values import (
    Cells,
    Columns,
    bad_row_messages,
    choose_units,
    refuse_bad_rows,
    settled_amounts,
    warn_of_skipped,
)

# The reading options that are about values, and not about the layout of a file.
VALUE_OPTIONS = ("decimal", "day_first", "date_format", "null_values", "types", "bad_rows")


def with_parsed_text(
    source: Source, features: Features, columns: Sequence[str] | None, options: Mapping[str, Any]
) -> Source:
    """The source itself, unless it has text that the features need as numbers or times, or there are options."""
    is_fitted = isinstance(features, FittedFeatures)
    if is_fitted and not options:  # Their encoder reads text as the fit did.
        return source
    given = TextOptions.of(options).types
    require_columns(given, source.columns, source.name)
    wanted = text_types(declared(features)) | dict(given)
    if not options and set(wanted.values()) <= {"text"}:
        return source
    # Asking for all the columns at once lets a DataFrame be converted once.
    names = [name for name in dict.fromkeys([*(columns or wanted), *given]) if name in source.columns]
    texts = [name for name, type_ in source.column_types(names).items() if type_ == "string"]
    types = {name: wanted[name] for name in texts if wanted.get(name, "text") != "text"}
    if not options:
        types = {name: type_ for name, type_ in types.items() if type_ == "number" or not _starts_as_iso(source, name)}
    if not types and not options:
        return source
    keys = [name for name in key_columns(declared(features)) if name in texts and name not in types]
    fit = features._stored_reading if isinstance(features, FittedFeatures) else None
    return _ParsedSource(source, types, keys, options, fit, types if is_fitted else ())


def _starts_as_iso(source: Source, column: str) -> bool:
    """Such times are common and need no parser, so they are spared a pass over the table."""
    batch = next(source.batches([column]), None)
    return batch is None or are_iso(_texts(batch, [column], [column])[column])


class _ParsedSource(Source):
    """Opening it reads the columns in `types` once, to choose their formats and to refuse a bad value early.

    Args:
        types: "number" or "time", for each column of text that must become one.
        keys: The columns of text that are categories.
        fitted_as_numbers: The columns whose unit is the fit's to say.
    """

    def __init__(
        self,
        source: Source,
        types: Mapping[str, str],
        keys: Sequence[str],
        options: Mapping[str, Any],
        fit: StoredReading | None,
        fitted_as_numbers: Container[str],
    ) -> None:
        self._source = source
        self.columns = source.columns
        self.root = source.root
        self.snapshot = source.snapshot
        self.follows_latest = source.follows_latest
        self.has_ordered_parts = source.has_ordered_parts
        cells = Cells(types, (), TextOptions.of((fit.value_options() if fit else {}) | dict(options)), fit)
        evidence = Evidence(self.name)
        for batch in source.batches(list(types)) if types else ():
            cells.examine(_texts(batch, list(types), types), evidence)
        self._cells = replace(cells, units=choose_units(evidence, fit, fitted_as_numbers))
        chooser = cells.chooser(evidence, sep="")
        self._formats = {name: chooser.choose(name) for name in types}
        self._refuse_words(evidence)
        self._report_bad_rows(evidence)

        settled: dict[str, dict[str, Any]] = {name: {"trim": False} for name in keys if cells.options.null_values}
        for name, format_ in self._formats.items():
            settled[name] = format_.to_json() if chooser.is_settled(name) else {}
            unit = self._cells.units.get(name, "")
            settled[name] |= settled_amounts(name, unit, settled[name].get("decimal"), evidence)
            if format_ == Format("decimal", ",") and ("point", name) in evidence:
                self._refuse_mixed(name)
        stored_options = {name: value for name, value in options.items() if name != "bad_rows"}
        self._reading = StoredReading.learnt(TABLE, stored_options, settled)

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        types = self._source.column_types(columns)
        return types | {name: "float64" for name in columns if self._cells.types.get(name) == "number"}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        # A bad value leaves its row out of every pass, also of one that does not read its column.
        names = list(dict.fromkeys([*columns, *self._formats]))
        return [self._converted(part, names, columns) for part in self._source.parts(names, count)]

    def require_encodable(self, fitted: FittedFeatures) -> None:
        super().require_encodable(fitted)
        if isinstance(self._source, ParquetSource):
            self._source.check_partitions(fitted)

    def outcomes(self) -> set[str]:
        return self._source.outcomes()

    def reading(self) -> dict[str, Any]:
        return self._reading.to_json()

    def _converted(self, batches: Batches, names: Sequence[str], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            evidence = Evidence(self.name)
            typed = self._cells.convert(_texts(batch, names, self._formats), self._formats, evidence)
            refuse_bad_rows(self._messages(evidence), self._cells.options.bad_rows)  # A query may give other rows now.
            yield pa.RecordBatch.from_pydict({name: typed[name] for name in columns})

    def _refuse_words(self, evidence: Evidence) -> None:
        """A column with no number at all was declared wrongly, which needs other advice than a bad row does."""
        for name, format_ in self._formats.items():
            unread = ("unread", name, str(format_))
            if 0 < evidence.counts["numbers", name] == evidence.counts[unread]:
                require_number_type(name, "string", evidence.examples[unread][1])

    def _report_bad_rows(self, evidence: Evidence) -> None:
        messages = self._messages(evidence)
        refuse_bad_rows(messages, self._cells.options.bad_rows)
        if messages:
            skipped, names = Evidence(), list(self._formats)
            for batch in self._source.batches(names):
                self._cells.convert(_texts(batch, names, names), self._formats, skipped)
            warn_of_skipped(skipped, self.name, messages[0])

    def _messages(self, evidence: Evidence) -> list[str]:
        return bad_row_messages(evidence, None, self._cells, self._formats)

    def _refuse_mixed(self, column: str) -> None:
        """Among texts, the float 1.234 has become the text `1.234`, which would be read as a thousand times more."""
        if isinstance(self._source, MemorySource) and column in self._source.mixed:
            raise SparkfeatError(
                f"Column {column!r} holds both numbers and text with a decimal comma. Give all its values as text, "
                f"as with dtype={{{column!r}: str}}, or all as numbers."
            )


def _texts(batch: pa.RecordBatch, names: Sequence[str], parsed: Iterable[str]) -> Columns:
    """The named columns, with those in `parsed` as plain text."""
    columns = read_columns(batch, names)
    return columns | {name: columns[name].cast(pa.large_string()) for name in parsed}
