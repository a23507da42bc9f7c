"""Files as sources. They are streamed, so they may be larger than memory.

The features say which types the columns of text files and of partition folders should have. Fitted features also say
how the fit read them.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import roots_of, schema_fields
from sparkfeat.columns.keys import hash_one
from sparkfeat.columns.parsing import TextOptions
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.features.base import Feature, fit_columns, input_columns
from sparkfeat.features.specs import key_columns, list_columns, text_types
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.sources.base import SCAN_BYTES, Batches, GroupedSource, RowGroup, Source, in_parts
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.sources.text.chunks import Fetcher, LocalFetcher
from sparkfeat.sources.text.table import Conversion, Needs, TextTable
from sparkfeat.storage.digests import file_digests, json_digest
from sparkfeat.storage.listing import (
    altered_by_spark,
    are_plain_integers,
    folders_between,
    inferred_type,
    lost_as_numbers,
    match_files,
    partition_values,
    typed_partition,
)
from sparkfeat.storage.paths import Location
from sparkfeat.tfrecord.catalog import open_catalog
from sparkfeat.tfrecord.read import among, read_block, select
from sparkfeat.vocabulary.memory import ABSENT

Features = Sequence[Feature] | FittedFeatures

_MOST_THREADS = 8  # Each holds about 100 MiB of rows.
_COMMON_KEYS = 1_000


class ParquetSource(GroupedSource):
    """Parquet that anyone wrote, or one version of a Delta table.

    A partition folder's name has no type. Its column gets the type that it had in the fit, or for a new fit the one
    that Spark would give it. A column that no feature reads is integers if it plainly is, and otherwise text.

    Args:
        keeps_text: Whether a partition such as `code=007` stays text in a new fit, as in `read_input`.
    """

    root: Location

    def __init__(self, table: ParquetTable, features: Features, keeps_text: bool = False) -> None:
        self.table = table
        self.root = table.root
        self.columns = table.columns
        self.snapshot = table.snapshot
        self.groups = [RowGroup(group.file.path, group.rows, sum(group.sizes.values())) for group in table.groups]
        partitions = {name for file in table.distinct_files for name in file.partitions}
        self._partition_types = {name: self._partition_type(name, features, keeps_text) for name in partitions}

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        self.table.require(columns)
        return {name: self._column_type(name) for name in columns}

    def outcomes(self) -> set[str]:
        return self.table.outcomes()

    def require_encodable(self, fitted: FittedFeatures) -> None:
        """Each file is checked alone, since the encoder does not need them to agree on a type."""
        self.table.require(fitted._input_columns)
        for file in self.table.distinct_files:
            types = {field.name: type_name(field.type) for field in file.schema}
            types |= {name: self._partition_types[name] for name in file.partitions}
            try:
                fitted._check(types)
            except SparkfeatError as error:
                raise SparkfeatError(f"{file.path}: {error}") from None
        self.check_partitions(fitted)

    def check_partitions(self, fitted: FittedFeatures) -> None:
        for name in fitted._input_columns:
            check_partition(fitted, name, self.table.partition_texts(name))

    def grouped(self, columns: Sequence[str]) -> GroupedSource:
        self.table.require(columns)
        return self

    def stored_types(self, column: str) -> list[pa.DataType]:
        values = [
            typed_partition(column, text, self._partition_types[column]) for text in self.table.partition_texts(column)
        ]
        return [*self.table.stored_types(column), *(pa.scalar(value).type for value in values)]

    def read(self, group: int, columns: Sequence[str], chunk_bytes: int, row_bytes: int) -> Batches:
        return self.table.read(group, self._types_to_read(columns), chunk_bytes, row_bytes)

    def scan(self, group: int, columns: Sequence[str], chunk_bytes: int = SCAN_BYTES) -> Batches:
        return self.table.scan(group, self._types_to_read(columns), chunk_bytes)

    def held_bytes(self, group: int, kept: Sequence[str], sequences: Sequence[str]) -> int:
        stored = self.table.groups[group]
        kept_bytes = sum(stored.sizes.get(column, 0) for column in kept) // stored.rows
        # `sizes` counts eight bytes for each value of a list, which is four once it is encoded.
        sequence_bytes = sum(stored.sizes.get(column, 0) for column in sequences) // stored.rows
        return 2 * (kept_bytes + 8 * len(kept)) + sequence_bytes

    @cached_property
    def digest(self) -> str:
        if self.snapshot:  # A Delta table never writes to a file twice, so its version decides its rows.
            return self.table.digest
        files = self.table.files
        contents = file_digests([file.path for file in files])
        # The stamps are from the opening, so a file that was replaced since then does not pass for the one read.
        return json_digest([[file.partitions for file in files], [file.stamp for file in files], contents])

    @property
    def earlier_digest(self) -> str:
        return self.table.digest

    def _column_type(self, column: str) -> str:
        if column in self.table.files[0].partitions:
            return self._partition_types[column]
        return type_name(self.table.merged_type(column))

    def _partition_type(self, column: str, features: Features, keeps_text: bool) -> str:
        if isinstance(features, FittedFeatures) and column in features._source_types:
            return features._source_types[column]
        texts = self.table.partition_texts(column)
        if column not in fit_columns(declared(features)):
            return "int64" if are_plain_integers(texts) else "string"
        stays_text = keeps_text and column in text_partitions(self.root, self.table.partitioned_files, features)
        return "string" if stays_text or lost_as_numbers(texts) else inferred_type(texts)

    def _types_to_read(self, columns: Sequence[str]) -> dict[str, str]:
        """Only a partition column needs its type given. The others have theirs in the files."""
        return {name: self._partition_types.get(name, "") for name in columns}


class RecordSource(GroupedSource):
    """TFRecord. Its records must be counted and typed first, so files with no saved schema are read once here."""

    root: Location

    def __init__(self, root: Location, features: Features, columns: Sequence[str] | None) -> None:
        self.root = root
        catalog = open_catalog(root, among(columns))
        self._files = catalog.files
        self._blocks = catalog.blocks
        self._schema = catalog.schema(declared(features))
        self.columns = self._schema.names
        self.groups = [RowGroup(file.path, block.rows, block.size) for file, block in self._blocks]

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return {field.name: type_name(field.type) for field in select(self._schema, columns, self.root)}

    def stored_types(self, column: str) -> list[pa.DataType]:
        return select(self._schema, [column], self.root).types

    def read(self, group: int, columns: Sequence[str], chunk_bytes: int, row_bytes: int) -> Batches:
        return read_block(*self._blocks[group], select(self._schema, columns, self.root), chunk_bytes)

    def held_bytes(self, group: int, kept: Sequence[str], sequences: Sequence[str]) -> int:
        return 2 * self.groups[group].size // self.groups[group].rows if kept or sequences else 0

    @cached_property
    def digest(self) -> str:
        return json_digest([self.earlier_digest, file_digests([file.path for file in self._files])])

    @property
    def earlier_digest(self) -> str:
        return json_digest([(file.stamp, [block.rows for block in file.blocks]) for file in self._files])


class TextSource(Source):
    """CSV or JSON. A column that neither a feature nor the option `types` names stays as the file has it."""

    def __init__(
        self,
        root: Location,
        format_: str,
        features: Features,
        columns: Sequence[str] | None,
        options: Mapping[str, Any],
    ) -> None:
        self.root = root
        self.format = format_
        self._files = match_files(root)
        self._fetcher = LocalFetcher(self._files, thread_count())
        table, self._reading = open_text(root, self._files, format_, features, options, self._fetcher, columns=columns)
        self._use(table.conversion, columns or ())

    def _use(self, conversion: Conversion, columns: Sequence[str]) -> None:
        self._conversion = conversion
        schema = conversion.schema
        self._types = dict(zip(schema.names, schema.types, strict=True))
        self._types |= {name: type_ for name, (_, type_) in schema_fields(schema).items() if name in columns}
        self.columns = list(self._types)

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        require_columns(columns, self.columns, self.name)
        return {name: type_name(self._types[name]) for name in columns}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        """A file is read by one thread."""
        roots = roots_of(columns, self._conversion.schema.names)

        def read(file: int) -> Iterator[pa.RecordBatch]:
            return (batch.select(roots) for batch in self._conversion.convert(self._fetcher.piece(file)))

        return in_parts([1] * len(self._files), count, read)

    def reading(self) -> dict[str, Any]:
        return self._reading.to_json()


class WantedTextSource(TextSource):
    """CSV or JSON that is read for no features, with the types of `open_wanted_text`."""

    def __init__(
        self, root: Location, format_: str, wanted: Mapping[str, str], options: Mapping[str, Any], guesses_others: bool
    ) -> None:
        self.root = root
        self.format = format_
        self._files = match_files(root)
        self._fetcher = LocalFetcher(self._files, thread_count())
        table, self._reading, self._integers = open_wanted_text(
            root, self._files, format_, wanted, options, self._fetcher, guesses_others
        )
        self._use(table.conversion, list(wanted))
        self._types |= dict.fromkeys(self._integers, pa.int64())

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        return [map(self._with_integers, part) for part in super().parts(columns, count)]

    def _with_integers(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        names = batch.schema.names
        columns = [batch[name].cast(pa.int64()) if name in self._integers else batch[name] for name in names]
        return pa.record_batch(columns, names=names)


def open_wanted_text(
    root: Location,
    files: Sequence[Location],
    format_: str,
    wanted: Mapping[str, str],
    options: Mapping[str, Any],
    fetcher: Fetcher,
    guesses_others: bool = False,
) -> tuple[TextTable, StoredReading, set[str]]:
    """`open_text` for columns with the uses of `TextTable.guess_types`. Also returns those to cast to integers."""
    given = TextOptions.of(options).types
    wanted = {name: use for name, use in wanted.items() if name not in given}
    if format_ == "csv":
        types = dict.fromkeys(wanted, "text")
    else:  # A name with a dot may be that of a field, whose text is never parsed.
        types = {name: use if use in ("number", "time") else "text" for name, use in wanted.items() if "." not in name}
    table, reading = open_text(root, files, format_, (), {**options, "types": {**types, **given}}, fetcher)
    guessed = table.guess_types(wanted, guesses_others) if format_ == "csv" else {}
    return table, reading, {name for name, type_ in guessed.items() if type_ == "integer"}


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def declared(features: Features) -> Sequence[Feature]:
    return features.features if isinstance(features, FittedFeatures) else features


def open_text(
    root: Location,
    files: Sequence[Location],
    format_: str,
    features: Features,
    options: Mapping[str, Any],
    fetcher: Fetcher,
    sql: str = "",
    columns: Sequence[str] | None = None,
) -> tuple[TextTable, StoredReading]:
    """CSV or JSON, and how it was read. An option that is given now wins over the fit's.

    With `columns`, the files may lack the features' other columns.
    """
    fit = features._stored_reading if isinstance(features, FittedFeatures) else None
    given_types = TextOptions.of(options).types
    options = {name: value for name, value in options.items() if value is not None}
    types = (_types_of_fit(fit, declared(features), sql) if fit else {}) | dict(given_types)
    if types:
        options["types"] = types
    defaults = fit.value_options() if fit else {}
    if isinstance(features, FittedFeatures) and (fit is None or fit.format != "csv") and _has_padded_keys(features):
        defaults["trim"] = False  # The fit's reader kept the spaces, as pandas does.
    text_options = TextOptions.of(defaults | options)

    needs = _needs(features, fit, types, sql, columns)
    if isinstance(features, FittedFeatures) and format_ == "csv" and "" not in text_options.null_values and not sql:
        blanks = dict.fromkeys(_columns_with_blanks_for_nulls(features), "blank")
        needs = replace(needs, fitted_as={**needs.fitted_as, **blanks})
    table = TextTable(root, files, format_, needs, text_options, fit, fetcher)
    require_columns(given_types, table.conversion.schema.names, str(root))
    options.pop("bad_rows", None)
    return table, StoredReading.learnt(format_, (fit.options if fit else {}) | options, table.settled)


def refuse_text_options(options: Mapping[str, Any], root: Location, format_: str) -> None:
    unused = sorted(options.keys() & vars(TextOptions()).keys() - {"encoding"})
    if unused:
        raise SparkfeatError(
            f"The option {unused[0]!r} is for CSV and JSON, but {root} is read as {format_}. Leave it out."
        )


def text_partitions(root: Location, files: Sequence[Location], features: Features) -> list[str]:
    """The partition columns to keep as text: those that would lose something, and that no feature needs as numbers."""
    numbers = {name for name, type_ in text_types(declared(features)).items() if type_ == "number"}
    if isinstance(features, FittedFeatures):
        numbers |= {name for name, type_ in features._source_types.items() if family(type_) == "number"}
    altered = altered_by_spark(partition_values(folders_between(root, file)) for file in files)
    return sorted(altered - numbers)


def _needs(
    features: Features,
    fit: StoredReading | None,
    given_types: Mapping[str, str],
    sql: str,
    columns: Sequence[str] | None,
) -> Needs:
    declarations = declared(features)
    types = {**text_types(declarations), **given_types}
    keys = [name for name in key_columns(declarations) if types[name] == "text" and name not in given_types]
    fitted_as = {}
    if isinstance(features, FittedFeatures):
        keys = [name for name in keys if fit and fit.spelling_of(name)]
        families = {name: family(type_) for name, type_ in features._source_types.items()}
        types |= {name: "text" for name, found in families.items() if found == "duration"}  # The encoder parses it.
        fitted_as = {name: str(found) for name, found in families.items() if found in ("number", "bool") and not sql}
    required = [] if sql else input_columns(feature for feature in declarations if feature._is_input)
    if columns is not None:
        required = [name for name in required if name in columns]
    sequences, number_lists, arrays = map(sorted, list_columns(declarations))
    return Needs(types, required, keys, sequences, number_lists, arrays, fitted_as, sql)


def _columns_with_blanks_for_nulls(fitted: FittedFeatures) -> list[str]:
    """Those in which the fit saw empty text and no null. There an empty cell of CSV is that text, and not a null."""
    with_nulls = {column for fit in fitted.fits if fit.statistics.nulls for column in fit.feature.columns}
    texts = [name for name, type_ in fitted._source_types.items() if type_ == "string" and name not in with_nulls]
    return [name for name in texts if _knows_empty_text(fitted, name)]


def _has_padded_keys(fitted: FittedFeatures) -> bool:
    """Whether a common category has spaces around it."""
    for fit in fitted.fits:
        if fit.statistics.vocabulary and fit.statistics.types[0] == "string" and len(fit.feature.columns) == 1:
            keys = fit._vocabulary.take(np.arange(min(len(fit._vocabulary), _COMMON_KEYS)))
            if any(key != key.strip() for key in keys.drop_null().to_pylist()):
                return True
    return False


def _types_of_fit(fit: StoredReading, features: Sequence[Feature], sql: str) -> dict[str, str]:
    """A column that was left as text for a query to clean has the features' type again where there is no query."""
    needed = text_types(features)
    return {name: type_ for name, type_ in fit.text_options.types.items() if sql or needed.get(name, "text") == "text"}


def check_partition(fitted: FittedFeatures, column: str, texts: Collection[str | None]) -> None:
    """Refuses the folder names of a partition column, if they do not tell the values apart as the fit did."""
    type_ = fitted._source_types[column]
    values = {text: typed_partition(column, text, type_) for text in sorted(filter(None, texts))}
    if column in key_columns(fitted.features):
        first_spellings: dict[Any, str] = {}
        for text, value in values.items():
            if (other := first_spellings.setdefault(value, text)) != text:
                raise SparkfeatError(
                    f"Partition column {column!r} has the folders {other!r} and {text!r}, which would get one id, "
                    f"because it was fitted as {type_}. Fit it as text, through read_input. "
                    "If they are one value, give them one spelling."
                )
    if None in texts and "" not in texts and _knows_empty_text(fitted, column):
        raise SparkfeatError(
            f"Partition column {column!r} was fitted with the empty string, which Spark stores as null, so those rows "
            "would get the id of null. Fit on the stored table, or partition by another column."
        )


def _knows_empty_text(fitted: FittedFeatures, column: str) -> bool:
    fits = [fit for fit in fitted.fits if column in fit.feature.columns and fit.statistics.vocabulary]
    return any(fit._vocabulary.find_one(b"", hash_one(b"")) != ABSENT for fit in fits)
