"""The rows and the tables of `EventFeatures.join`: how they are read as Arrow columns, and how the rows go back."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import (
    as_mask,
    column_name,
    column_names,
    holds,
    instants_without_zone,
    is_pandas,
    is_polars,
    is_table,
    read_columns,
)
from sparkfeat.columns.keys import of_one_type
from sparkfeat.columns.marks import marked_in_table, with_marks
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.parsing import TextOptions
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, arrow_type, element, family, is_list, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SANE_SECONDS, SECOND, far_time_error
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import Needs, Plan, require_needed
from sparkfeat.events.text_times import examples_of, parsed_times, type_of_texts
from sparkfeat.events.timeline import without_nan
from sparkfeat.events.untyped import Untyped, is_untyped
from sparkfeat.sources.base import GroupedSource, Source, joined, joined_columns
from sparkfeat.sources.files import ParquetSource, TextSource
from sparkfeat.sources.memory import MemorySource
from sparkfeat.sources.open import is_path, open_wanted
from sparkfeat.sources.parsed import VALUE_OPTIONS, with_parsed_text
from sparkfeat.storage.paths import locate

BATCH_ROWS = 65_536

Columns = dict[str, pa.Array]
Examples = dict[str, tuple[dict[str, str | None], str | None]]  # What `examples_of` gives, for each column of times.


@dataclass(frozen=True)
class LocalTable:
    """The columns that a join reads from one table. They hold no dictionary, and no time is text."""

    columns: Mapping[str, pa.Array]
    names: Sequence[Any]  # Of all the table's columns.
    origin: Any  # What the caller gave.
    untyped: frozenset[str] = field(default=frozenset(), kw_only=True)  # The columns whose types are `Untyped`.
    outcomes: set[str] = field(default_factory=set, kw_only=True)  # Those that an earlier join has added.

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def types(self) -> dict[str, str]:
        types = {name: type_name(values.type) for name, values in self.columns.items()}
        return {name: Untyped(type_) if name in self.untyped else type_ for name, type_ in types.items()}

    def is_same(self, other: "LocalTable") -> bool:
        if is_path(self.origin) and is_path(other.origin):
            return locate(self.origin).resolve() == locate(other.origin).resolve()
        return self.origin is other.origin

    def microseconds(self, name: str, unit: str | None, for_null: int) -> np.ndarray:
        """From 1970. Integers with no unit stay as they are."""
        values = self.columns[name]
        if values.null_count == len(values):
            return np.full(len(values), for_null)
        if pa.types.is_date(values.type):
            times = _integers(values.cast(pa.date32()).cast(pa.int32())) * (DAY * SECOND)
        elif pa.types.is_timestamp(values.type) or pa.types.is_integer(values.type):
            per_second = PER_SECOND[getattr(values.type, "unit", unit or "us")]
            times = _integers(values)
            times = times // (per_second // SECOND) if per_second > SECOND else times * (SECOND // per_second)
        else:
            scaled = np.nan_to_num(read_numbers(values, name)) * (SECOND / PER_SECOND[str(unit)])
            times = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64)  # As Spark rounds.
        return np.where(as_mask(values.is_null()), for_null, times) if values.null_count else times


@dataclass(frozen=True)
class LocalRows(LocalTable):
    whole: Any  # A DataFrame of pandas or polars, or an Arrow table.

    def with_columns(self, added: Mapping[str, pa.Array], outcomes: Sequence[str]) -> Any:
        return with_marks(self._appended(added), added, {*self.outcomes, *outcomes})

    def _appended(self, added: Mapping[str, pa.Array]) -> Any:
        rows = self.whole
        if is_pandas(rows, "DataFrame"):
            pandas = sys.modules["pandas"]
            new = pandas.DataFrame({name: for_pandas(values) for name, values in added.items()}, copy=False)
            new.index = rows.index
            frame = pandas.concat([rows, new], axis=1)
            frame.attrs = copy.deepcopy(rows.attrs)
            frame.columns = frame.columns.rename(rows.columns.name)
            return frame
        if is_polars(rows, "DataFrame"):
            polars = sys.modules["polars"]
            frame = rows.hstack([polars.Series(name, values) for name, values in added.items()])
            return frame.lazy() if is_polars(self.origin, "LazyFrame") else frame
        for name, values in added.items():
            rows = rows.append_column(name, values)
        return rows


def open_rows(data: Any, plan: Plan, options: Mapping[str, Any] | None = None) -> LocalRows:
    """`options` are the reading options of `fit`."""
    needs, where, options = plan.row_needs(), "the rows", options or {}
    whole, untyped = read_once(data), frozenset[str]()
    outcomes = marked_in_table(whole)
    if is_polars(whole, "LazyFrame"):
        whole = whole.collect()
    elif isinstance(whole, pa.RecordBatch):
        whole = pa.Table.from_batches([whole])
    elif isinstance(whole, Mapping | list | tuple):
        with _naming(where):
            whole = pa.table(_python_columns(whole, needs))
    elif not (is_pandas(whole, "DataFrame") or is_polars(whole, "DataFrame") or isinstance(whole, pa.Table)):
        with _naming(where):
            source = open_wanted(whole, needs, options, reads_others=True)
            whole = pa.table(_all_columns(source))
        untyped = _untyped(source, [name for name in needs if name in source.columns])
        outcomes = source.outcomes()
        is_parsed = isinstance(source, TextSource)
        options = {name: value for name, value in options.items() if name in VALUE_OPTIONS and not is_parsed}
    if options.get("bad_rows") == "skip":
        raise SparkfeatError("A join keeps every row of a typed table, so bad_rows='skip' is not for it. Leave it out.")
    reader = TableReader(whole, needs, where, options)
    return LocalRows(reader.whole(), reader.names, data, whole, untyped=untyped, outcomes=outcomes)


def open_table(data: Any, table: EventTable, plan: Plan, options: Mapping[str, Any] | None = None) -> LocalTable:
    reader = TableReader(data, plan.table_needs(table), f"the table {table.name!r}", options or {})
    return LocalTable(reader.whole(), reader.names, data, untyped=reader.untyped, outcomes=reader.outcomes())


def table_batches(
    data: Any, table: EventTable, plan: Plan, options: Mapping[str, Any] | None = None, rows: int = BATCH_ROWS
) -> Iterator[LocalTable]:
    """The same table in order, at most `rows` at a time. There is at least one batch, which may be empty.

    Text is checked before the first batch. Batches of different Parquet files may differ in their types.
    """
    reader = TableReader(data, plan.table_needs(table), f"the table {table.name!r}", options or {})
    return (LocalTable(columns, reader.names, data, untyped=reader.untyped) for columns in reader.batches(rows))


def read_once(data: Any) -> Any:
    """The same data, in a form that can be read again."""
    return data.read_all() if isinstance(data, pa.RecordBatchReader) else data


def single_value_types(data: Any, where: str, options: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The names of a table's columns, and the stored type of each that can be read and holds one value a row."""
    with _naming(where):
        source = open_wanted(data, {}, options, reads_others=True)
    types = {}
    for name in source.columns:
        with suppress(SparkfeatError):
            if isinstance(name, str) and name and family(type_ := source.column_types([name])[name]):
                types[name] = type_
    return list(source.columns), types


class TableReader:
    """Reads the needed columns of a table. Text becomes numbers and times by the rules of `fit`."""

    def __init__(self, data: Any, needs: Needs, where: str, options: Mapping[str, Any]) -> None:
        self._data, self._needs, self._where = read_once(data), needs, where
        with _naming(where):
            self._source = open_wanted(self._data, needs, options)
        self.names = self._source.columns
        if not _has_no_columns(self._data):
            require_needed(needs, self.names, where)
        self.untyped = _untyped(self._source, list(needs))
        self._options = {name: value for name, value in options.items() if name in VALUE_OPTIONS and value is not None}
        self._instants = needs.keys() & instants_without_zone(self._data)

    def outcomes(self) -> set[str]:
        return self._source.outcomes()

    def whole(self) -> Columns:
        """The table is read once, and its text is parsed in memory."""
        names = list(self._needs)
        with _naming(self._where):
            columns = _held_columns(self._data, names) if is_table(self._data) else _source_columns(self._source, names)
        texts = [name for name in self._parsed_needs if type_name(columns[name].type) == "string"]
        examples = {name: examples_of([columns[name]]) for name in texts if self._needs[name] == "time"}
        if not _has_no_columns(self._data) and (types := self._types_to_parse(texts, examples)):
            held = self._source if isinstance(self._source, MemorySource) else MemorySource(columns)
            source, examples = self._parsed(held, types, examples)
            columns = _source_columns(source, names)
        return self._finished(columns, self._time_types(examples))

    def types(self) -> dict[str, str]:
        """Those of the first batch, whose text is parsed."""
        return {name: type_name(values.type) for name, values in next(self.batches()).items()}

    def batches(self, rows: int = BATCH_ROWS) -> Iterator[Columns]:
        names = list(self._needs)
        is_empty = True
        if not _has_no_columns(self._data):
            with _naming(self._where):
                types = self._source.column_types(names)
            texts = [name for name in self._parsed_needs if types[name] == "string"]
            source = self._source
            examples = {name: examples_of(_parts(source, name)) for name in texts if self._needs[name] == "time"}
            if to_parse := self._types_to_parse(texts, examples):
                source, examples = self._parsed(source, to_parse, examples)
            time_types = self._time_types(examples)
            for batch in source.batches(names):
                for start in range(0, batch.num_rows, rows):
                    is_empty = False
                    yield self._finished(joined_columns([batch.slice(start, rows)], names), time_types)
        if is_empty:
            yield self.whole()

    @property
    def _parsed_needs(self) -> Needs:
        return {name: need for name, need in self._needs.items() if need in ("number", "time")}

    def _types_to_parse(self, texts: Sequence[str], examples: Examples) -> dict[str, str]:
        """The option `types` for `with_parsed_text`. It is empty if no text needs a parser, as ISO 8601 does not."""
        if isinstance(self._source, TextSource):
            return {}
        if not self._options:
            return {name: self._needs[name] for name in texts if name not in examples or examples[name][1] is not None}
        types = {name: self._needs[name] if name in texts else "text" for name in self._needs}
        given = TextOptions.of(self._options).types
        return types | {name: type_ for name, type_ in given.items() if name in types or name not in self.names}

    def _parsed(self, source: Source, types: Mapping[str, str], examples: Examples) -> tuple[Source, Examples]:
        """A source in which that text is numbers or ISO 8601, and the examples of its times."""
        with _naming(self._where):
            source = with_parsed_text(source, (), list(self._needs), {**self._options, "types": types})
        return source, {name: examples_of(_parts(source, name)) for name in examples if types.get(name) != "number"}

    def _time_types(self, examples: Examples) -> dict[str, str]:
        return {name: type_of_texts(self._label(name), *found) for name, found in examples.items()}

    def _finished(self, columns: Columns, time_types: Mapping[str, str]) -> Columns:
        finished = dict(columns)
        for name, values in columns.items():
            if name in time_types:
                values = parsed_times(values, time_types[name], self._label(name))
            elif name in self._instants:
                values = values.cast(pa.timestamp(values.type.unit, "UTC"))
            if self._needs[name] in ("key", "time") and self._is_blank_in_pandas(values):
                values = pa.nulls(len(values))
            if self._needs[name] in ("number", "time") and name not in time_types:
                values = without_nan(values)
                _require_sane_times(values, self._label(name))
            finished[name] = values
        return finished

    def _is_blank_in_pandas(self, values: pa.Array) -> bool:
        """pandas takes a column with no value for one of floats, or of times with no zone if it was given NaT."""
        if values.null_count < len(values) or not is_pandas(self._data, "DataFrame"):
            return False
        return pa.types.is_floating(values.type) or (len(values) > 0 and type_name(values.type) == "timestamp_ntz")

    def _label(self, name: str) -> str:
        return f"{name!r} of {self._where}"


@contextmanager
def _naming(where: str) -> Iterator[None]:
    """A reader's error does not say which of a join's tables it is about."""
    try:
        yield
    except SparkfeatError as error:
        error.args = (f"{where[0].upper()}{where[1:]}: {str(error).removeprefix('the data: ')}",)
        raise


def _has_no_columns(data: Any) -> bool:
    """An empty list of dicts, which stands for any table with no rows."""
    return isinstance(data, list | tuple) and not data


def _untyped(source: Source, names: Sequence[str]) -> frozenset[str]:
    if isinstance(source, TextSource):
        return frozenset(name for name, type_ in source.column_types(names).items() if is_untyped(source.format, type_))
    if isinstance(source, ParquetSource):  # A folder's name has no type either.
        return frozenset(name for name in names if source.table.partition_texts(name))
    return frozenset()


def _parts(source: Source, name: str) -> Iterable[pa.Array]:
    return (joined_columns([batch], [name])[name] for batch in source.batches([name]))


def _python_columns(data: Any, needs: Needs) -> Columns:
    """Of a dict of lists or a list of dicts. A field that the join does not read may be in only some of the dicts."""
    names = list(needs) if _has_no_columns(data) else column_names(data)
    if not isinstance(data, Mapping) and any(len(row) < len(names) for row in data):
        blanks = dict.fromkeys(key for row in data for key in row if column_name(key) not in needs)
        data = [{**blanks, **row} for row in data]
    return _held_columns(data, names)


def _all_columns(source: Source) -> Columns:
    """Some sources list the fields of their structs among the columns."""
    names = source.columns
    if dotted := [name for name in names if "." in str(name)]:
        roots = [root for root in names if any(holds(root, name) for name in dotted)]
        structs = [root for root, type_ in source.column_types(roots).items() if element(type_).startswith("struct")]
        names = [name for name in names if not any(holds(root, name) for root in structs)]
    return _source_columns(source, names)


def _held_columns(data: Any, names: Sequence[str]) -> Columns:
    """Each column of a table in memory as one plain array. It spares a request the cost of a source's batches."""
    if _has_no_columns(data):
        return {name: pa.nulls(0) for name in names}
    return {name: _plain(values, name) for name, values in read_columns(data, names).items()}


def _source_columns(source: Source, names: Sequence[str]) -> Columns:
    """Each column as one plain array. A table with no rows keeps its types."""
    columns = joined_columns(source.batches(names), names)
    if any(map(len, columns.values())):
        return columns
    if isinstance(source, GroupedSource):
        stored = {name: source.stored_types(name) or [pa.null()] for name in names}
        return {name: joined(name, [pa.nulls(0, type_) for type_ in types]) for name, types in stored.items()}
    return {name: pa.nulls(0, type_named(type_)) for name, type_ in source.column_types(names).items()}


def _plain(values: pa.Array, name: str) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else of_one_type(values, name)


def type_named(name: str) -> pa.DataType:
    """The null type, where the name does not tell the Arrow type."""
    if name.startswith("list<"):
        return pa.list_(type_named(name[len("list<") : -1]))
    return pa.null() if family(name) in (None, "duration", "time_of_day") else arrow_type(name)


def _require_sane_times(values: pa.Array, label: str) -> None:
    """Nanoseconds cannot leave the range, and numbers are checked with their unit."""
    if family(type_name(values.type)) != "time" or values.null_count == len(values):
        return
    if pa.types.is_date32(values.type):
        counts, per_second = values.view(pa.int32()), 1 / DAY
    else:
        counts, per_second = values.view(pa.int64()), PER_SECOND[getattr(values.type, "unit", "ms")]
    extremes = pc.min_max(counts).as_py()
    first, last = SANE_SECONDS
    if extremes["min"] < first * per_second or extremes["max"] >= last * per_second:
        raise SparkfeatError(far_time_error(label))


def _integers(values: pa.Array) -> np.ndarray:
    values = values.cast(pa.int64())
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def for_pandas(values: pa.Array) -> Any:
    """No integer becomes a float, which would round a long id. With nulls, they get pandas' own nullable types."""
    pandas = sys.modules["pandas"]
    if values.null_count and (pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)):
        return pandas.array(np.zeros(0, values.type.to_pandas_dtype())).dtype.__from_arrow__(values)
    if not _needs_python_objects(values):
        with suppress(pa.ArrowInvalid):  # pandas 1 has no times after the year 2262.
            return values.to_pandas()
    return pandas.Series(values.to_pylist(), dtype=object)


def _needs_python_objects(values: pa.Array) -> bool:
    """Whether NumPy would lose something inside its lists or structs: digits beside a null, or a zone."""
    if is_list(values.type):
        elements = values.flatten()
        has_gaps = pa.types.is_integer(elements.type) and elements.null_count > 0
        return has_gaps or pa.types.is_timestamp(elements.type) or _needs_python_objects(elements)
    return bool(values.type.num_fields)
