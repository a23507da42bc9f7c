"""`EventFeatures.join`: the passes in memory, on threads.

A pass numbers the rows' keys, and cuts those numbers into partitions that fit the processor's cache. A thread sorts a
partition's rows and events, runs the kernels, and writes each result straight to its row's place.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, list_offsets
from sparkfeat.columns.types import arrow_type, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import Magnitudes, require_unit
from sparkfeat.events.entries import AsOf, EventTable, Outcome, Output
from sparkfeat.events.kernels import ClashError, Column, Lookup, to_arrow
from sparkfeat.events.plan import (
    ALWAYS,
    NO_TIME,
    ROWS,
    Feed,
    Pass,
    Plan,
    inexact_key_error,
    own_table_error,
    showing_where_options_go,
)
from sparkfeat.events.tables import LocalRows, LocalTable, open_rows, open_table, read_once
from sparkfeat.events.timeline import Timeline, sort_order, without_nan, without_negative_zero
from sparkfeat.events.untyped import keys_of_text
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.files import thread_count

_PARTITION_RECORDS = 1 << 15
_MOST_PARTITIONS = 1 << 16


def join_locally(plan: Plan, rows: Any, tables: Any, options: Any = None) -> Any:
    given, options = plan.data_of_tables(tables), plan.options_of_tables(options)
    # A reader can be read only once, and may be both the rows and a table.
    read = {id(data): read_once(data) for data in {id(data): data for data in [rows, *given.values()]}.values()}
    with showing_where_options_go(ROWS):
        opened_rows = open_rows(read[id(rows)], plan, options[ROWS])
    opened = {}
    for table, data in given.items():
        with showing_where_options_go(table.name):
            opened[table] = open_table(read[id(data)], table, plan, options[table.name])
    return opened_rows.with_columns(added_columns(plan, opened_rows, opened), plan.outcomes)


def added_columns(plan: Plan, rows: LocalRows, tables: Mapping[EventTable, LocalTable]) -> dict[str, pa.Array]:
    """The columns of all the entries, in their order and in that of the rows."""
    plan.require_new_names(rows.names)
    plan.refuse_outcomes(rows.outcomes, {table: opened.outcomes for table, opened in tables.items()})
    passes = plan.passes(rows.types, {table: opened.types for table, opened in tables.items()})
    require_one_unit(plan, rows, tables)
    for entry in plan.entries:
        if isinstance(entry, AsOf) and _is_own_table(plan, entry, rows, tables[entry.table]):
            raise own_table_error(entry)
    for feed in (feed for step in passes for feed in step.feeds if feed.kind is AsOf):
        _require_order(feed, tables[feed.table], plan.unit)

    times = np.full(rows.length, NO_TIME) if plan.time is None else rows.microseconds(plan.time, plan.unit, NO_TIME)
    columns = dict(rows.columns)
    with ThreadPoolExecutor(thread_count(), "sparkfeat") as pool:
        for step in passes:
            columns |= _run_pass(step, columns, times, tables, plan.unit, pool.map)
    return {name: columns[name] for name in plan.columns}


@dataclass(frozen=True)
class _Side:
    """The rows of a pass, or the events of a feed, as they are in their table."""

    groups: np.ndarray  # The number of each one's key, or -1 for an event that no row can see.
    times: np.ndarray
    columns: Mapping[str, pa.Array]

    def partitioned(self, partition_of_group: np.ndarray) -> list[np.ndarray]:
        """The indices in each partition. The last is of those with no group."""
        partitions = partition_of_group.take(self.groups)
        sizes = np.bincount(partitions, minlength=int(partition_of_group[-1]) + 1)
        return np.split(np.argsort(partitions, kind="stable"), list_offsets(sizes)[1:-1])

    def sorted(self, indices: np.ndarray, first_group: int) -> tuple[np.ndarray, Timeline]:
        """These indices in the order of the timeline, and that timeline with no columns."""
        groups, times = self.groups.take(indices).astype(np.int64) - first_group, self.times.take(indices)
        order = sort_order(groups, times)
        return indices.take(order), Timeline(groups.take(order), times.take(order), {})

    def with_columns(self, indices: np.ndarray, timeline: Timeline) -> Timeline:
        columns = {name: without_nan(values.take(indices)) for name, values in self.columns.items()}
        return Timeline(timeline.groups, timeline.times, columns)


def _run_pass(
    step: Pass,
    columns: Mapping[str, pa.Array],
    times: np.ndarray,
    tables: Mapping[EventTable, LocalTable],
    unit: str | None,
    on_threads: Callable[..., Iterable[Any]],
) -> dict[str, pa.Array]:
    keys = [
        _as_key(columns[name], type_, f"{name!r} of the rows")
        for name, type_ in zip(step.keys, step.key_types, strict=True)
    ]
    numbering = _KeyNumbers(keys)
    rows = _Side(numbering.numbers, times, {name: columns[name] for name in step.own_columns})
    feeds, lookups = [], []
    for feed in step.feeds:
        table = tables[feed.table]
        places, is_placed = places_of(feed, table, unit)
        groups = np.where(is_placed, numbering.find(_keys_of(feed, table, step.key_types)), -1)
        feeds.append(_Side(groups, places, {name: table.columns[name] for name in feed.columns}))
        has_end = feed.kind is Outcome and is_placed.any()
        lookups.append(Lookup(feed, int(places[is_placed].max()) if has_end else None))

    partition_of_group, first_groups = _partitions([rows, *feeds], numbering.count)
    # Where the rows are their own events, one sort serves both.
    is_rows = [np.array_equal(feed.times, rows.times) and np.array_equal(feed.groups, rows.groups) for feed in feeds]
    sides = [rows, *(feed for feed, same in zip(feeds, is_rows, strict=True) if not same)]
    partitioned = dict(
        zip(map(id, sides), on_threads(lambda side: side.partitioned(partition_of_group), sides), strict=True)
    )
    results = _Results(step, len(times), len(first_groups))

    def run(partition: int) -> None:
        first_group = first_groups[partition]
        sorted_rows = rows.sorted(partitioned[id(rows)][partition], first_group)
        row_timeline = rows.with_columns(*sorted_rows)
        found: list[Column] = []
        for feed, lookup, same in zip(feeds, lookups, is_rows, strict=True):
            indices, timeline = sorted_rows if same else feed.sorted(partitioned[id(feed)][partition], first_group)
            try:
                found += lookup.compute(feed.with_columns(indices, timeline), row_timeline)
            except ClashError as clash:
                raise _explained(clash, lookup.feed, tables[lookup.feed.table], indices) from None
        results.write(partition, sorted_rows[0], found)

    list(on_threads(run, range(len(first_groups))))
    return results.columns(on_threads)


class _KeyNumbers:
    """Numbers the distinct keys of the rows. A null is a value like any other here, but no event finds it."""

    def __init__(self, keys: Sequence[pa.Array]) -> None:
        self._keys = keys
        self._values: list[pa.Array] = []  # The distinct values of each column.
        # From the second column on, the distinct keys up to it, as pairs of numbers.
        self._prefixes: list[pa.Array] = []
        for values in keys:
            encoded = values.dictionary_encode(null_encoding="encode")
            self._values.append(encoded.dictionary)
            if len(self._values) > 1:
                encoded = pa.array(_paired(self.numbers, encoded.indices.to_numpy())).dictionary_encode()
                self._prefixes.append(encoded.dictionary)
            self.numbers: np.ndarray = encoded.indices.to_numpy()
            self.count = len(encoded.dictionary)

    def find(self, keys: Sequence[pa.Array]) -> np.ndarray:
        """The number of each key, or -1."""
        if all(not values.null_count and values.equals(own) for values, own in zip(keys, self._keys, strict=True)):
            return self.numbers
        numbers = _index_in(keys[0], self._values[0])
        for values, known, prefixes in zip(keys[1:], self._values[1:], self._prefixes, strict=True):
            numbers = _index_in(pa.array(_paired(numbers, _index_in(values, known))), prefixes)
        return numbers


def _paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """It is negative if either is."""
    return first.astype(np.int64) << 32 | second


def _index_in(values: pa.Array, known: pa.Array) -> np.ndarray:
    return pc.index_in(values, value_set=known, skip_nulls=True).fill_null(-1).to_numpy()


def _partitions(sides: Sequence[_Side], group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The partition of each group and then one more for the group -1, and the first group of each partition."""
    sizes = sum(np.bincount(side.groups + 1, minlength=group_count + 1)[1:] for side in sides)
    ends = np.cumsum(sizes)
    step = max(_PARTITION_RECORDS * len(sides), int(np.sum(sizes)) // (_MOST_PARTITIONS - 2) + 1)
    _, first_groups, partitions = np.unique((ends - sizes) // step, return_index=True, return_inverse=True)
    first_groups = first_groups if group_count else np.zeros(1, np.int64)  # No rows still give columns with types.
    count = len(first_groups)
    return np.append(partitions, count).astype(np.min_scalar_type(count)), first_groups


class _Results:
    """Gathers the partitions' columns. Numbers are written to their places at once, and others are put there last."""

    def __init__(self, step: Pass, length: int, partitions: int) -> None:
        self._length = length
        self._outputs = [(entry, output) for entry in step.entries for output in entry._outputs]
        self._numbers = {
            output.name: np.empty(length, output.type)
            for entry, output in self._outputs
            if output.type and not output.is_list and not isinstance(entry, Outcome)
        }
        self._indices: list[Any] = [None] * partitions
        self._pieces: dict[str, list[Any]] = {
            output.name: [None] * partitions for _, output in self._outputs if output.name not in self._numbers
        }

    def write(self, partition: int, indices: np.ndarray, columns: Sequence[Column]) -> None:
        self._indices[partition] = indices
        for (_, output), column in zip(self._outputs, columns, strict=True):
            if output.name in self._numbers:
                self._numbers[output.name][indices] = column
            else:
                self._pieces[output.name][partition] = to_arrow(column)

    def columns(self, on_threads: Callable[..., Iterable[Any]]) -> dict[str, pa.Array]:
        places = np.empty(self._length if self._pieces else 0, np.int64)
        if self._pieces:
            places[np.concatenate(self._indices)] = np.arange(self._length)

        def column(output: Output) -> pa.Array:
            if output.name in self._numbers:
                return to_arrow(self._numbers[output.name])
            return pa.concat_arrays(self._pieces.pop(output.name)).take(places)

        outputs = [output for _, output in self._outputs]
        return dict(zip((output.name for output in outputs), on_threads(column, outputs), strict=True))


def _as_key(values: pa.Array, type_: str, label: str) -> pa.Array:
    target = {"string": pa.large_string(), "binary": pa.large_binary()}.get(type_) or arrow_type(type_)
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if type_name(values.type) == "string" and type_ != "string":
        values = keys_of_text(values, type_, label)
    if pa.types.is_floating(values.type):
        values = without_negative_zero(without_nan(values))
        exact_below = 2.0 ** (24 if pa.types.is_float32(values.type) else 53)
        if as_mask(pc.greater_equal(pc.abs(values), exact_below)).any():
            raise SparkfeatError(inexact_key_error(label, type_name(values.type)))
    return values.cast(target, safe=False)


def _keys_of(feed: Feed, table: LocalTable, types: Sequence[str]) -> list[pa.Array]:
    return [
        _as_key(table.columns[name], type_, f"{name!r} of the table {feed.table.name!r}")
        for name, type_ in zip(feed.keys, types, strict=True)
    ]


def places_of(feed: Feed, table: LocalTable, unit: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Where each event is placed, and which have a place."""
    if feed.clock is None:
        return np.full(table.length, ALWAYS), np.ones(table.length, bool)
    places = feed.placed(lambda name: table.microseconds(name, unit, ALWAYS), np.maximum)
    return places, as_mask(table.columns[feed.clock].is_valid())


def _require_order(feed: Feed, table: LocalTable, unit: str | None) -> None:
    """Of all the table's keys, and not only those that today's rows have."""
    keys = [without_negative_zero(without_nan(table.columns[name])) for name in feed.keys]
    if any(values.null_count == len(values) for values in keys):
        return
    places, is_placed = places_of(feed, table, unit)
    groups = _KeyNumbers(keys).find(keys)
    side = _Side(groups, places, {name: table.columns[name] for name in feed.columns})
    indices, timeline = side.sorted(np.flatnonzero(is_placed & (groups >= 0)), first_group=0)
    if timeline.is_tied.any():
        try:
            Lookup(feed).require_order(side.with_columns(indices, timeline))
        except ClashError as clash:
            raise _explained(clash, feed, table, indices) from None


def _explained(clash: ClashError, feed: Feed, table: LocalTable, indices: np.ndarray) -> SparkfeatError:
    event = int(indices[clash.event])
    return clash.explained({name: table.columns[name][event].as_py() for name in [*feed.keys, *feed.identity]})


def _is_own_table(plan: Plan, entry: AsOf, rows: LocalRows, table: LocalTable) -> bool:
    """The same data, or a copy or some rows of it: the rows have all its columns, and each is one of its versions."""
    if rows.is_same(table):
        return True
    pairs = plan.pairs_with_itself(entry, rows.names, table.names, table.types)
    if not pairs or not rows.length:
        return False
    further = joined_columns([rows.whole], [own for own, _ in pairs if own not in rows.columns])
    of_rows = [without_nan({**further, **rows.columns}[own]) for own, _ in pairs]
    of_table = [without_nan(table.columns[theirs]) for _, theirs in pairs]
    if any(type_name(own.type) != type_name(theirs.type) for own, theirs in zip(of_rows, of_table, strict=True)):
        return False
    of_table = [theirs.cast(own.type, safe=False) for own, theirs in zip(of_rows, of_table, strict=True)]
    numbers = _KeyNumbers([pa.concat_arrays(both) for both in zip(of_rows, of_table, strict=True)]).numbers
    return bool(np.isin(numbers[: rows.length], numbers[rows.length :]).all())


def require_one_unit(plan: Plan, rows: LocalTable | None, tables: Mapping[EventTable, LocalTable]) -> None:
    columns = {f"{plan.time!r} of the rows": rows.columns[plan.time]} if rows and plan.time else {}
    for table, opened in tables.items():
        columns |= {f"{name!r} of the table {table.name!r}": opened.columns[name] for name in table._time_columns}
    numbers = {label: values for label, values in columns.items() if _holds_numbers(values)}
    require_unit([Magnitudes.of(label, values) for label, values in numbers.items()], plan.unit, plan.unit_option)


def _holds_numbers(values: pa.Array) -> bool:
    return not pa.types.is_temporal(values.type) and not pa.types.is_null(values.type)
