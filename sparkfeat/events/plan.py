"""Checks a declaration against the types of its tables, and groups its entries into passes. It reads no data.

A *pass* sorts the rows by some keys and by time, which on Spark is one shuffle. All the entries that look up by those
keys share it. Each table comes into the pass as a *feed*, whose events are placed on the rows' clock so that one rule
serves every kind of entry: a row sees the events of its key that are placed before its time.

    Entry             An event is placed at        So a row at time t sees those with
    Window, Recent    known_at + delay             known_at < t - delay
    AsOf              known_at + delay - 1         known_at <= t - delay
    Outcome           event time - horizon - 1     event time <= t + horizon
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import family, stem
from sparkfeat.errors import SparkfeatError, listed, some_text, suggest
from sparkfeat.events.conditions import wanted_values
from sparkfeat.events.durations import SECOND, microseconds
from sparkfeat.events.entries import NEED_NUMBERS, AsOf, Entry, EventTable, Outcome, Output, Window
from sparkfeat.events.untyped import Untyped, met
from sparkfeat.sources.open import READING_OPTIONS

Times = TypeVar("Times")  # Microseconds, as a NumPy array or a Spark column.
Types = Mapping[str, str]  # The type name of each column.
Needs = dict[str, str]  # "time", "number", "key" or "any", for each column that is read.

ROWS = "rows"  # Their name among the reading options.

ALWAYS = -(2**62)  # Where the rows of a table with no time are placed.
NO_TIME = ALWAYS + 1  # The time of a row that has none. It sees only what was always known.

_REST_OF_DAY = DAY * SECOND - 1  # To a day's last microsecond, so that a row at midnight sees the day before.


@dataclass
class Feed:
    """The events of one table, as some entries of a pass see them."""

    table: EventTable
    keys: tuple[str, ...]  # The table's columns, in the order of the pass's keys.
    lag: int  # From when an event is known, or for an outcome from when it happens, to where it is placed.
    kind: type[Entry]  # AsOf, Outcome, or Window for the others.
    ends_day: bool  # Whether its clock holds dates, beside rows with finer times.
    entries: list[Entry] = field(default_factory=list)

    @property
    def clock(self) -> str | None:
        """The column from which an event is placed. One with a null there is left out."""
        return self.table.time if self.kind is Outcome else self.table.known_at or self.table.time

    @property
    def order(self) -> str | None:
        """The column that orders the events of one key and place, before their values do."""
        has_two_times = self.table.time is not None and self.table.known_at is not None
        return self.table.id or (self.table.time if self.kind is AsOf and has_two_times else None)

    @property
    def columns(self) -> list[str]:
        """Those that the kernels read."""
        read = [name for entry in self.entries for name in [*entry._value_columns, *entry.where]]
        return list(dict.fromkeys([*read, *filter(None, [self.order])]))

    @property
    def identity(self) -> list[str]:
        """The columns that find an event in its table, with the keys."""
        return list(dict.fromkeys(filter(None, [self.clock, self.order])))

    def placed(self, times: Callable[[str], Times], greatest: Callable[..., Any]) -> Times:
        """Where each event is placed. `times` gives a column of the table, and `greatest` skips a null."""
        assert self.clock is not None
        known: Any = times(self.clock)
        placed = known + (self.lag + self.ends_day * _REST_OF_DAY)
        if self.kind is AsOf or self.table.time in (None, self.clock):  # `AsOf` never reads the rows' own table.
            return placed
        # An event that was known early must still not be seen before it happens, or its own row would see it.
        happened: Any = times(str(self.table.time))
        return greatest(placed, happened)


@dataclass
class Pass:
    """The entries that look up by the same columns of the rows."""

    keys: tuple[str, ...]
    key_types: tuple[str, ...]  # Both the rows' keys and the events' are cast to these.
    feeds: list[Feed] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [entry for feed in self.feeds for entry in feed.entries]

    @property
    def outputs(self) -> list[tuple[EventTable, Output]]:
        return [(entry.table, output) for entry in self.entries for output in entry._outputs]

    @property
    def own_columns(self) -> list[str]:
        """The rows' columns that the kernels read."""
        ratios = [entry for entry in self.entries if isinstance(entry, Window) and "ratio" in entry.functions]
        return list(dict.fromkeys(str(entry.column) for entry in ratios))


@dataclass(frozen=True)
class Plan:
    """An `EventFeatures`, as the engines see it."""

    entries: Sequence[Entry]
    time: str | None
    delay: int
    unit: str | None  # Of times that are numbers.
    unit_option: str  # What an error calls that option.

    @property
    def tables(self) -> list[EventTable]:
        return list(dict.fromkeys(entry.table for entry in self.entries))

    @property
    def columns(self) -> list[str]:
        return [output.name for entry in self.entries for output in entry._outputs]

    @property
    def outcomes(self) -> list[str]:
        return [entry.name for entry in self.entries if isinstance(entry, Outcome)]

    @property
    def measures_time(self) -> bool:
        """If not, only the order of the times matters, and integers need no unit."""
        return bool(self.delay) or any(entry._measures_time for entry in self.entries)

    def data_of_tables(self, given: Any) -> dict[EventTable, Any]:
        """Finds each table in the caller's mapping, which may hold others too."""
        by_name = tables_by_name(given)
        for table in self.tables:
            if by_name.get(table.name) is None:
                raise SparkfeatError(
                    f"The table {table.name!r} is not among the given tables, {listed(by_name) or 'which are none'}. "
                    "Add its data under that name."
                )
        return {table: by_name[table.name] for table in self.tables}

    def options_of_tables(self, given: Any) -> dict[str, dict[str, Any]]:
        """The reading options of each table by its name, and those of the rows as `ROWS`."""
        names = [*(table.name for table in self.tables), ROWS]
        options = options_by_name(given)
        for name in options:
            if name not in names:
                raise SparkfeatError(f"options has {name!r}, which is no table. {suggest(name, names)}")
        return {name: options.get(name, {}) for name in names}

    def row_needs(self) -> Needs:
        """The columns that the rows must bring."""
        needs = {name: "key" for entry in self.entries for name in entry._row_columns}
        for entry in self.entries:
            if isinstance(entry, Window) and "ratio" in entry.functions:
                needs[str(entry.column)] = "number"
        needs |= dict.fromkeys(self.row_times, self._time_need)
        return {name: need for name, need in needs.items() if name not in self.columns}

    def table_needs(self, table: EventTable) -> Needs:
        entries = [entry for entry in self.entries if entry.table == table]
        read = [name for entry in entries for name in [*entry.by.values(), *entry._value_columns, *entry.where]]
        needs = dict.fromkeys([*read, *filter(None, [table.id])], "any")
        needs |= {name: "key" for entry in entries for name in self._compared_columns(entry)}
        needs |= {name: "number" for entry in entries for name in entry._number_columns}
        return needs | dict.fromkeys(self.table_times(table), self._time_need)

    @property
    def row_times(self) -> list[str]:
        """The rows' columns whose text is read as times: their time, and any key that must equal a table's time."""
        names = [] if self.time is None else [self.time]
        for entry in self.entries:
            names += [own for own, theirs in entry.by.items() if theirs in entry.table._time_columns]
        return [name for name in dict.fromkeys(names) if name not in self.columns]

    def table_times(self, table: EventTable) -> list[str]:
        """Likewise, such as the day in a table of holidays."""
        keys = [entry.by[self.time] for entry in self.entries if entry.table == table and self.time in entry.by]
        return list(dict.fromkeys([*table._time_columns, *keys]))

    def _compared_columns(self, entry: Entry) -> list[str]:
        """The columns of the entry's table that are keys, also through a later entry, or that `where` takes as text."""
        row_keys = {name for other in self.entries for name in other.by}
        later_keys = [output.source for output in entry._outputs if output.name in row_keys and not output.type]
        texts = [name for name, values in entry.where.items() if any(isinstance(value, str) for value in values)]
        return [*entry.by.values(), *filter(None, [*later_keys, entry.table.id]), *texts]

    @property
    def _time_need(self) -> str:
        return "number" if self.unit else "time"

    def require_new_names(self, present: Sequence[Any]) -> None:
        taken = {str(name).lower() for name in present}
        for name in self.columns:
            if name.lower() in taken:
                raise SparkfeatError(
                    f"Output column {name!r} is there already, in the rows. Drop it, or choose another name."
                )

    def refuse_outcomes(self, of_rows: Collection[str], of_tables: Mapping[EventTable, Collection[str]]) -> None:
        """For the Outcomes that an earlier join added. Another row's may be read once it is known, as a label may."""
        for entry in self.entries:
            if isinstance(entry, Outcome):
                continue
            for name in entry._row_columns:
                if name in of_rows:
                    raise own_outcome_error(entry, name)
            for name in [*entry.by.values(), *entry._value_columns, *entry.where]:
                if name in of_tables[entry.table] and entry.table.known_at in (None, entry.table.time):
                    raise SparkfeatError(
                        f"{entry._label} reads {name!r} of the table {entry.table.name!r}, which is an Outcome and so "
                        "sees the future. Give the table a known_at: each event's time plus the Outcome's horizon."
                    )

    def pairs_with_itself(
        self, entry: AsOf, rows: Sequence[Any], table: Sequence[Any], types: Types
    ) -> list[tuple[str, str]]:
        """If the rows have all the table's columns, they may be a copy of it, or some of its rows.

        They are, if each equals a version in these pairs of a column of the rows and one of the table.
        """
        times = entry.table._time_columns
        clock = self.time if self.time in times else entry.table.known_at or entry.table.time
        if clock is None or not set(table) <= set(rows) or not set(entry.by) <= set(rows):
            return []
        values = [name for name in entry.columns if family(types[name]) not in (None, "null") and name != clock]
        return [*entry.by.items(), (str(self.time), clock), *zip(values, values, strict=True)]

    def passes(self, rows: Types, tables: Mapping[EventTable, Types]) -> list[Pass]:
        """Refuses types that do not suit the entries. Times that were text must have their own type by now."""
        for table, types in tables.items():
            self._require_one_clock(rows, table, types)
        rows = dict(rows)
        passes: list[Pass] = []
        made_in: dict[str, int] = {}  # For each added column, the index of its pass.
        for entry in self.entries:
            types = tables[entry.table]
            _require_value_types(entry, rows, types)
            keys = tuple(sorted(entry.by))
            key_types = tuple(_key_type(entry, key, rows[key], types[entry.by[key]]) for key in keys)
            first = 1 + max(made_in.get(name, -1) for name in entry._row_columns)
            alike = [n for n in range(first, len(passes)) if (passes[n].keys, passes[n].key_types) == (keys, key_types)]
            if not alike:
                passes.append(Pass(keys, key_types))
            index = alike[0] if alike else len(passes) - 1
            self._feed_of(entry, passes[index], rows, types).entries.append(entry)
            for output in entry._outputs:
                type_ = output.type or types[str(output.source)]
                rows[output.name] = f"list<{type_}>" if output.is_list else type_
                made_in[output.name] = index
        return passes

    def _feed_of(self, entry: Entry, in_pass: Pass, rows: Types, types: Types) -> Feed:
        """The pass's feed for this entry. It is added if the pass lacks it."""
        keys = tuple(entry.by[key] for key in in_pass.keys)
        if isinstance(entry, Outcome):
            new = Feed(entry.table, keys, -microseconds("horizon", entry.horizon) - 1, Outcome, False)
        elif isinstance(entry, AsOf):
            new = Feed(entry.table, keys, self.delay - 1, AsOf, False)
        else:
            new = Feed(entry.table, keys, self.delay, Window, False)
        for feed in in_pass.feeds:
            if (feed.table, feed.keys, feed.lag, feed.kind) == (new.table, new.keys, new.lag, new.kind):
                return feed
        new.ends_day = new.clock is not None and types[new.clock] == "date" and rows[str(self.time)] != "date"
        in_pass.feeds.append(new)
        return new

    def _require_one_clock(self, rows: Types, table: EventTable, types: Types) -> None:
        if self.time is None:
            return
        of_rows = self._clock(f"{self.time!r} of the rows", rows[self.time])
        for name in table._time_columns:
            label = f"{name!r} of the table {table.name!r}"
            if types[name] == "date" and rows[self.time] == "timestamp":
                raise SparkfeatError(
                    f"Column {label} holds dates, but column {self.time!r} of the rows holds times with a zone, so it "
                    f"is unknown when each day ends. Give {self.time!r} on the clocks of the dates' own zone, with no "
                    f"zone. On Spark that is convert_timezone('Europe/Paris', CAST({self.time} AS TIMESTAMP_NTZ))."
                )
            of_events = self._clock(label, types[name])
            if None not in (of_rows, of_events) and of_rows != of_events:
                raise SparkfeatError(
                    f"Column {self.time!r} of the rows holds {of_rows}, but column {label} holds {of_events}. "
                    "Convert one to the type of the other."
                )

    def _clock(self, label: str, type_: str) -> str | None:
        """What kind of time a column holds, or None if it has only nulls. Only times of one kind can be compared."""
        if type_ == "null":
            return None
        if family(type_) == "time":
            return "times with a zone" if type_ == "timestamp" else "times with no zone"
        is_ordinal = stem(type_) in ("int", "uint") and not self.measures_time
        if is_ordinal or (self.unit is not None and family(type_) == "number" and type_ != "float32"):
            return "numbers"
        if type_ == "float32":
            way_out = "That type rounds a time of today by up to a minute. Store the times as integers or doubles."
        elif family(type_) == "number":
            way_out = f"For integers or doubles that count from 1970, give {self.unit_option}, such as 's'."
        else:
            way_out = "Convert it first, for example with to_timestamp."
        raise SparkfeatError(f"Column {label} must hold timestamps or dates, but holds {type_}. {way_out}")


def tables_by_name(given: Any) -> dict[str, Any]:
    """The caller's mapping, whose keys are `EventTable`s or their names."""
    if not isinstance(given, Mapping):
        raise SparkfeatError(
            "tables must map each table's name to its data, as in {'orders': 'data/orders'}, "
            f"but is a {type(given).__name__}."
        )
    by_name: dict[str, Any] = {}
    for key, data in given.items():
        name = key.name if isinstance(key, EventTable) else some_text("Each key of tables", key)
        if by_name.setdefault(name, data) is not data:
            raise SparkfeatError(f"The table {name!r} is given twice, with different data. Give it once.")
    return by_name


def options_by_name(given: Any) -> dict[str, dict[str, Any]]:
    """The caller's reading options, whose keys are as in `tables_by_name`."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(options, Mapping) for options in given.values()):
        raise SparkfeatError(
            "options must map a table's name to its reading options, as in {'orders': {'day_first': True}}, "
            f"but is {given!r:.80}."
        )
    return {key.name if isinstance(key, EventTable) else key: dict(options) for key, options in given.items()}


@contextmanager
def showing_where_options_go(name: str) -> Iterator[None]:
    """A reader's error may ask for an option, such as `day_first=True`, which a join takes by the table's name."""
    try:
        yield
    except SparkfeatError as error:
        if re.search(rf"\b({'|'.join(READING_OPTIONS)})=", str(error)):
            error.args = (f"{error} Reading options go in options={{{name!r}: {{...}}}}.",)
        raise


def require_needed(needs: Needs, present: Sequence[Any], where: str) -> None:
    """`where` is "the rows", or names a table."""
    for name in needs:
        if name not in present:
            raise SparkfeatError(f"Column {name!r} is not in {where}. {suggest(name, present)}")


def own_outcome_error(entry: Entry, column: str) -> SparkfeatError:
    return SparkfeatError(
        f"{entry._label} reads {column!r}, which is an Outcome and so sees the future. "
        "An Outcome can feed only a Label or a Weight."
    )


def own_table_error(entry: Entry) -> SparkfeatError:
    return SparkfeatError(
        f"{entry._label} reads the table {entry.table.name!r}, which holds the rows themselves, so each row would "
        "find its own values. For those of the row before it, use a Window with the function 'last', or a Recent."
    )


def inexact_key_error(label: str, type_: str) -> str:
    return (
        f"Key column {label} holds numbers that {type_} cannot tell apart, so digits may be lost. Store the keys as "
        "integers or text. (pandas turns integers into float64 when one is null: use its type Int64.)"
    )


def _key_type(entry: Entry, key: str, of_rows: str, of_events: str) -> str:
    """The type that holds the keys of both sides."""
    table = f"the table {entry.table.name!r}"
    for name, where, type_ in [(key, "the rows", of_rows), (entry.by[key], table, of_events)]:
        if family(type_) in (None, "duration", "time_of_day"):
            raise SparkfeatError(
                f"Key column {name!r} of {where} must hold one value a row (text, a number, a boolean or a date), "
                f"but holds {type_}. Select one value from it."
            )
    types = met(of_rows, of_events) - {"null"}
    stems = set(map(stem, types))
    if set(map(family, types)) == {"number"}:
        if "float" in stems:
            return "float64"
        if "decimal" in stems or "uint64" in types:
            scales = [int(type_[:-1].rpartition(",")[2]) for type_ in types if stem(type_) == "decimal"]
            return f"decimal(38,{max([0, *scales])})"
        return "int64"
    if len(stems) > 1:
        named = "" if entry.by[key] == key else f"column {entry.by[key]!r} of "
        raise SparkfeatError(
            f"Key column {key!r} holds {of_rows} in the rows, but {of_events} in {named}{table}. Cast one."
        )
    return str(types.pop()) if types else "int64"


def _require_value_types(entry: Entry, rows: Types, types: Types) -> None:
    table = f"the table {entry.table.name!r}"
    functions = entry.functions if isinstance(entry, Window) else [getattr(entry, "function", None)]
    for name in entry._number_columns:
        function = next(function for function in functions if function in NEED_NUMBERS)
        _require_numbers(f"{name!r} of {table}", types[name], function)
        if "ratio" in functions:
            _require_numbers(f"{name!r} of the rows", rows[name], "ratio")
    for name in entry._value_columns:
        if "distinct" in functions and family(types[name]) is None:
            raise SparkfeatError(
                f"Column {name!r} of {table} must hold one value a row for 'distinct', but holds {types[name]}. "
                "Select one value from it."
            )
    if entry.table.id is not None and family(types[entry.table.id]) is None:
        raise SparkfeatError(
            f"The id {entry.table.id!r} of {table} must hold one value a row, but holds {types[entry.table.id]}. "
            "Select one value from it."
        )
    for name, values in entry.where.items():
        wanted_values(f"{name!r} of {table}", values, types[name], isinstance(types[name], Untyped))


def _require_numbers(label: str, type_: str, function: Any) -> None:
    if family(type_) not in ("number", "bool", "duration", "null"):
        raise SparkfeatError(
            f"Column {label} must hold numbers for {function!r}, but holds {type_}. "
            "Cast it, or take a function that needs none, such as 'count'."
        )
