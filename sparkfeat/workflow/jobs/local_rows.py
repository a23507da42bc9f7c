"""A table with event features or a split by time, without Spark.

Only the keys and the times of the rows are held in memory, with the columns that the entries read and add. The rows'
other columns are streamed, and each batch is given its part of the added ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, roots_of
from sparkfeat.columns.times import DAY, HAS_OFFSET
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import AsOf
from sparkfeat.events.local import added_columns
from sparkfeat.events.plan import require_needed
from sparkfeat.events.tables import LocalTable, open_rows, open_table
from sparkfeat.events.timeline import without_nan
from sparkfeat.events.untyped import is_untyped
from sparkfeat.features.base import input_columns
from sparkfeat.sources.base import Batches, Source, joined_columns, types_of
from sparkfeat.sources.files import Features, declared
from sparkfeat.sources.open import local_format, open_source
from sparkfeat.workflow.jobs.periods import DATE_LENGTH, no_time, null_time, position, report_left_out, require_kind
from sparkfeat.workflow.tables import Join, Table, parsed_types, without_added


class DerivedSource(Source):
    """The rows of a source for which `is_kept` is true, with the `added` columns. Both have a value for every row."""

    def __init__(self, source: Source, added: Mapping[str, pa.Array], is_kept: np.ndarray) -> None:
        self.columns = [*source.columns, *added]
        self.root = source.root
        self.snapshot = source.snapshot
        self.stored = source
        self._added = pa.table(dict(added))
        self._is_kept = is_kept

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        added, stored = self._sides(columns)
        require_columns(stored, self.columns, self.name)
        types = self.stored.column_types(stored) | types_of(self._added, added)
        return {name: types[name] for name in columns}

    def parts(self, columns: Sequence[str], count: int) -> list[Batches]:
        added, stored = self._sides(columns)
        names = roots_of(added, self._added.column_names)
        if stored:
            return [self.derive(self.stored.batches(stored), names)]
        return [self._added.select(names).filter(pa.array(self._is_kept)).to_batches()]

    def reading(self) -> dict[str, Any]:
        return self.stored.reading()

    def derive(self, batches: Batches, names: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """`batches` has all the stored rows in order. `names` are the columns to add, by default all."""
        names = self._added.column_names if names is None else names
        start = 0
        for batch in batches:
            is_kept = self._is_kept[start : start + batch.num_rows]
            if len(is_kept) == batch.num_rows and is_kept.any():
                added = [self._added[name].chunk(0).slice(start, batch.num_rows) for name in names]
                whole = pa.RecordBatch.from_arrays([*batch.columns, *added], [*batch.schema.names, *names])
                yield whole if is_kept.all() else whole.filter(pa.array(is_kept))
            start += batch.num_rows
        if start != len(self._is_kept):
            raise SparkfeatError(f"{self.name} changed while it was read. Run the job again once it is written.")

    def _sides(self, columns: Sequence[str]) -> tuple[list[str], list[str]]:
        """The added columns and their fields, and the stored ones."""
        stored = without_added(columns, self._added.column_names)
        return [name for name in columns if name not in stored], stored


class TableOpener:
    """Opens the tables of one job. The splits of one table share one join."""

    def __init__(self) -> None:
        self._joined: tuple[Table, dict[str, pa.Array]] | None = None
        self._event_tables: dict[str, LocalTable] = {}

    def open(self, table: Table, features: Features, columns: Sequence[str] | None) -> Source:
        """`columns` are those that may be read, or None for all."""
        _require_files(table)
        if not table.is_derived:
            return open_source(table.path, features, columns, table.options)
        needs = table.needs
        if columns is None and _is_text(table):  # It gives all its columns anyway, but would require the added ones.
            columns = input_columns(feature for feature in declared(features) if feature._is_input)
        wanted = None if columns is None else list(dict.fromkeys([*_stored(columns, table), *needs]))
        options = _with_types(table, parsed_types(needs))
        source = open_source(table.path, features, wanted, options)
        require_needed(needs, source.columns, str(table.as_written))
        held = joined_columns(source.batches(list(needs)), list(needs))

        added = self._added(table, source, held, features) if table.join else {}
        is_kept = in_period = _in_period(table, held)
        for limit in table.limits:
            is_kept = is_kept & _before(table, held, limit.column, limit.before, limit.is_known_at)
        if table.join:
            added = _with_labels(table.join, added)
            known = [as_mask(added[outcome.name].is_valid()) for outcome in table.join.labels]
            is_kept = reduce(np.logical_and, known, is_kept)
        report_left_out(table, int(in_period.sum()), int(is_kept.sum()))
        return DerivedSource(source, added, is_kept)

    def _added(
        self, table: Table, source: Source, held: Mapping[str, pa.Array], features: Features
    ) -> dict[str, pa.Array]:
        if self._joined and self._joined[0] == table.uncut:
            return self._joined[1]
        join = table.join
        assert join is not None
        plan = join.plan
        # With these, the join can tell whether the versions are a copy of the rows.
        versions = [name for entry in plan.entries if isinstance(entry, AsOf) for name in entry.columns]
        further = [name for name in dict.fromkeys(versions) if name in source.columns and name not in held]
        columns = {**held, **(joined_columns(source.batches(further), further) if further else {})}
        format_ = local_format(table.path, table.options)
        untyped = frozenset(name for name, values in held.items() if is_untyped(format_, type_name(values.type)))
        rows = replace(open_rows(pa.table(columns), plan), names=source.columns, origin=table.path, untyped=untyped)

        tables = {}
        for event_table in plan.tables:
            data = join.tables[event_table.name]
            _require_files(data)
            options = _with_types(data, join.text_types(event_table, declared(features)))
            key = repr([event_table, data.name, options])
            if key not in self._event_tables:
                self._event_tables[key] = open_table(data.path, event_table, plan, options)
            tables[event_table] = self._event_tables[key]
        self._joined = table.uncut, added_columns(plan, rows, tables)
        return self._joined[1]


def _require_files(table: Table) -> None:
    if not table.is_path:
        raise SparkfeatError(f"The table {table} is in a catalog or a database, which needs `engine: spark`.")


def _stored(columns: Sequence[str], table: Table) -> list[str]:
    return without_added(columns, table.join.plan.columns if table.join else [])


def _is_text(table: Table) -> bool:
    return local_format(table.path, table.options) in ("csv", "json")


def _with_types(table: Table, types: Mapping[str, str]) -> dict[str, Any]:
    """The table's reading options. In CSV and JSON, columns get these types unless it gives them others."""
    return table.with_types(types) if _is_text(table) else table.options


def _with_labels(join: Join, added: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    columns = {name: added[name] for name in join.events.columns}
    for name in join.binary:
        columns[name] = pc.greater(added[name], 0).cast(pa.int64())
    for name, count in join.counts_of_sums.items():
        columns[name] = pc.if_else(added[count.name].is_valid(), added[name].fill_null(0.0), None)
    return columns


def _in_period(table: Table, held: Mapping[str, pa.Array]) -> np.ndarray:
    period = table.period
    if period is None:
        return np.ones(len(next(iter(held.values()))), bool)
    if without_nan(held[period.column]).null_count:
        raise SparkfeatError(null_time(period.column))
    is_within = _before(table, held, period.column, period.stop)
    return is_within if period.start is None else is_within & ~_before(table, held, period.column, period.start)


def _before(
    table: Table, held: Mapping[str, pa.Array], name: str, bound: str | float | None, ends_day: bool = False
) -> np.ndarray:
    """Whether each value is below the bound, if there is one, and not null. `ends_day` puts a date at its day's end."""
    values = without_nan(held[name])
    if bound is None or values.null_count == len(values):
        return as_mask(values.is_valid())
    assert table.period is not None
    type_ = type_name(values.type)
    require_kind(table.period, name, type_)
    if type_ == "string":
        values = _text_microseconds(values, name, ends_day)
    elif family(type_) == "time":
        times = LocalTable({name: values}, [name], None).microseconds(name, None, 0)
        rest_of_day = DAY * SECOND - 1 if ends_day and type_ == "date" else 0
        values = pa.array(times + rest_of_day, mask=as_mask(values.is_null()))
    is_exact = pa.types.is_signed_integer(values.type) and isinstance(position(bound), int)
    numbers = values.cast(pa.int64() if is_exact else pa.float64(), safe=False)
    return as_mask(pc.less(numbers, position(bound) if is_exact else float(position(bound))))


def _text_microseconds(texts: pa.Array, name: str, ends_day: bool) -> pa.Array:
    """ISO 8601 text, in which a time with no zone is UTC."""
    encoded = texts.dictionary_encode()
    distinct = encoded.dictionary.cast(pa.string())
    is_date = pc.less_equal(pc.utf8_length(distinct), DATE_LENGTH)
    ending = pc.if_else(is_date, "T23:59:59.999999Z" if ends_day else "T00:00:00Z", "Z")
    ending = pc.if_else(pc.match_substring_regex(distinct, HAS_OFFSET), "", ending)
    complete = pc.replace_substring_regex(pc.binary_join_element_wise(distinct, ending, ""), r"(\.\d{6})\d+", r"\1")
    try:
        return complete.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).take(encoded.indices)
    except pa.ArrowInvalid as error:
        culprit = max(pc.index(complete, str(error).split("'")[1]).as_py(), 0)
        raise SparkfeatError(no_time(name, distinct[culprit].as_py()[:80])) from None
