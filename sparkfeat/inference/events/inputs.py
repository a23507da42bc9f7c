"""The arguments of `infer_events`, checked, and its tables as either engine gives them to the sampling."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sparkfeat.columns.types import PER_SECOND, family, stem
from sparkfeat.errors import SparkfeatError, listed, one_of, some_text, suggest, warn
from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import ROWS, Needs, options_by_name, require_needed, showing_where_options_go
from sparkfeat.events.tables import Columns, TableReader, read_once, single_value_types
from sparkfeat.events.untyped import Untyped
from sparkfeat.inference.values import names_a_code

Work = Callable[[Iterable[Columns]], Columns]  # From the batches of one part of a table to a few rows.


@dataclass(frozen=True)
class Scan:
    """The columns of a table that hold single values. No time among those that were asked for is text."""

    types: Mapping[str, str]
    names: list[str]  # Of all its columns.
    outcomes: set[str]
    untyped: frozenset[str]  # As in `LocalTable`.
    run: Callable[[Work], list[Columns]]  # Does the work on each part, wherever the rows are.

    @property
    def stated_types(self) -> dict[str, str]:
        """As a `Plan` takes them."""
        return {name: Untyped(type_) if name in self.untyped else type_ for name, type_ in self.types.items()}


@dataclass(frozen=True)
class Link:
    """A key that leads from the rows to a table."""

    table: EventTable
    own: str  # A column of the rows, or with `via` a column of that link's table.
    theirs: str
    via: "Link | None" = None


@dataclass(frozen=True)
class Question:
    """What is to be predicted, when, and from which tables."""

    time: str
    label: str
    keys: Mapping[str, Any]  # For each key of the rows, its other names: a list, or a mapping by table.
    tables: Mapping[EventTable, Any]
    delay: str | None
    time_unit: str | None
    options: Mapping[str, Mapping[str, Any]]

    @classmethod
    def of(cls, tables: Any, time: Any, label: Any, keys: Any, delay: Any, time_unit: Any, options: Any) -> "Question":
        _check_tables(tables)
        some_text("time, the rows' column of times,", time)
        some_text("label, the name of a column,", label)
        if delay is not None:
            microseconds("delay", delay)
        if time_unit is not None:
            one_of("time_unit", time_unit, PER_SECOND)
        names = [table.name for table in tables]
        keys = _checked_keys(keys, names)
        if label == time or label in keys:
            raise SparkfeatError(
                f"The label {label!r} is also {'the time' if label == time else 'one of keys'}, which would give each "
                "row's label away. Choose another column."
            )
        options = options_by_name(options)
        for name in options.keys() - {*names, ROWS}:
            raise SparkfeatError(f"options has {name!r}, which is no table. {suggest(name, [*names, ROWS])}")
        in_order = {table: tables[table] for table in sorted(tables, key=lambda table: table.name)}
        return cls(time, label, keys, in_order, delay, time_unit, options)

    @property
    def delay_length(self) -> int:
        return microseconds("delay", self.delay or "0s")

    def needs(self, table: EventTable | None) -> Needs:
        """The columns that a table must have, or with None the rows."""
        if table is None:
            return {**dict.fromkeys(self.keys, "key"), self.label: "any", self.time: self._time_need}
        return dict.fromkeys(filter(None, [table.id]), "key") | dict.fromkeys(table._time_columns, self._time_need)

    def uses(self, table: EventTable | None, names: Iterable[str]) -> Needs:
        """How each of these columns is read. A key that equals the rows' time is a time too."""
        uses = dict.fromkeys(names, "any")
        if table is None:  # The rows may have a table's column that says when their label became known.
            uses |= {name: self._time_need for name in uses for other in self.tables if name == other.known_at}
        else:
            for own, theirs in self.key_pairs(table, uses):
                uses[theirs] = self._time_need if own == self.time else "key"
        return uses | self.needs(table)

    def key_pairs(self, table: EventTable, names: Iterable[str]) -> list[tuple[str, str]]:
        """Each key of the rows that the table has, with its name there."""
        pairs, present = [], list(names)
        for own, others in self.keys.items():
            if isinstance(others, Mapping):
                others = [others[table.name]] if table.name in others else []
                require_needed(dict.fromkeys(others, "key"), present, where(table))
            found = [name for name in others if name in present] or ([own] if own in present else [])
            if own != self.time or not table._time_columns:  # No event of the row's own time is known yet.
                pairs += [(own, theirs) for theirs in found]
        return pairs

    @property
    def _time_need(self) -> str:
        return "number" if self.time_unit else "time"


def where(table: EventTable | None) -> str:
    """What an error calls a table, or the rows."""
    return "the rows" if table is None else f"the table {table.name!r}"


def open_locally(question: Question, rows: Any) -> tuple[Scan, dict[EventTable, Scan]]:
    # A reader can be read only once, and may be both the rows and a table.
    given = {id(data): data for data in [rows, *question.tables.values()]}
    read = {identity: read_once(data) for identity, data in given.items()}
    of_rows = _local_scan(question, None, read[id(rows)])
    return of_rows, {table: _local_scan(question, table, read[id(data)]) for table, data in question.tables.items()}


def _local_scan(question: Question, table: EventTable | None, data: Any) -> Scan:
    if hasattr(data, "mapInArrow"):
        raise SparkfeatError(f"The data of {where(table)} is a Spark DataFrame. Use sparkfeat.spark.infer_events.")
    name = ROWS if table is None else table.name
    options = question.options.get(name, {})
    with showing_where_options_go(name):
        names, types = single_value_types(data, where(table), options)
        require_readable(question, table, names, types)
        reader = TableReader(data, question.uses(table, types), where(table), options)

    def run(work: Work) -> list[Columns]:
        with showing_where_options_go(name):
            return [work(reader.batches())]

    return Scan(reader.types(), names, reader.outcomes(), reader.untyped, run)


def require_readable(question: Question, table: EventTable | None, names: list[str], types: Mapping[str, str]) -> None:
    """`types` has those of the columns `names` that hold single values."""
    needs = question.needs(table)
    require_needed(needs, names, where(table))
    keys = [] if table is None else [theirs for _, theirs in question.key_pairs(table, names)]
    for name in [*needs, *keys]:
        if name not in types:
            raise SparkfeatError(
                f"Column {name!r} of {where(table)} must hold one value a row (text, a number, a boolean or a time). "
                "Select one value from it."
            )


def find_links(question: Question, rows: Scan, tables: Mapping[EventTable, Scan]) -> list[Link]:
    """The keys' links, and then those through a table with no time, such as from an item to its brand's returns."""
    for key in rows.outcomes.intersection(question.keys):
        raise SparkfeatError(f"The key {key!r} is an Outcome, and so sees the future. Take it out of keys.")
    direct = [Link(table, *pair) for table, scan in tables.items() for pair in question.key_pairs(table, scan.types)]
    for key, others in question.keys.items():
        if not any(link.own == key for link in direct):
            wanted = others[0] if others and isinstance(others, list) else key
            columns = dict.fromkeys(name for scan in tables.values() for name in scan.types)
            fault = (
                f"No table has a column {wanted!r} to look the key {key!r} up in. {suggest(wanted, columns)} "
                f"If the tables have another name for it, give keys={{{key!r}: 'that_name'}}."
            )
            if others or not direct:
                raise SparkfeatError(fault)
            warn(fault)
    chained = []
    for first in (link for link in direct if not link.table._time_columns):
        keys = {link.theirs for link in direct if link.table == first.table}
        for name, type_ in tables[first.table].types.items():
            is_key = type_ == "string" or (stem(type_) in ("int", "uint") and names_a_code(name))
            if not is_key or name in {*keys, *question.keys, question.label, *tables[first.table].outcomes}:
                continue
            for table, scan in tables.items():
                is_shared = table != first.table and family(scan.types.get(name, "null")) == family(type_)
                if is_shared and name not in (*table._time_columns, *scan.outcomes):
                    chained.append(Link(table, name, name, first))
    for table, scan in tables.items():
        if not any(link.table == table for link in [*direct, *chained]):
            raise SparkfeatError(
                f"The table {table.name!r} has none of the keys {listed(question.keys)}, but {listed(scan.names)}. "
                f"If it has another name for one, give keys={{{next(iter(question.keys))!r}: 'that_name'}}. "
                "For events that concern every row, add a constant column to both, as a key."
            )
    return [*direct, *chained]


def _check_tables(tables: Any) -> None:
    example = "as in {sf.EventTable('orders', time='ordered'): 'data/orders'}"
    if not isinstance(tables, Mapping) or not tables:
        raise SparkfeatError(f"tables must map each EventTable to its data, {example}, but is {tables!r:.80}.")
    names = set()
    for table, data in tables.items():
        if not isinstance(table, EventTable):
            raise SparkfeatError(
                f"Each key of tables must be an EventTable, which says when the table's rows became known, {example}, "
                f"but one is {table!r:.80}."
            )
        if data is None:
            raise SparkfeatError(f"The data of the table {table.name!r} is None. Give a table or a path.")
        if table.name in names:
            raise SparkfeatError(f"Two different tables are called {table.name!r}. Give one another name.")
        names.add(table.name)


def _checked_keys(keys: Any, tables: list[str]) -> dict[str, Any]:
    items = [keys] if isinstance(keys, str | Mapping) else keys
    if not isinstance(items, list | tuple) or not keys:
        raise SparkfeatError(
            f"keys must list the rows' columns to look up by, as in ['user', 'item'], but is {keys!r:.80}."
        )
    checked: dict[str, Any] = {}
    for item in items:
        named: Mapping[Any, Any] = item if isinstance(item, Mapping) else {some_text("Each of keys", item): []}
        for own, others in named.items():
            what = f"A table's name for the key {some_text('Each of keys', own)!r}"
            if isinstance(others, Mapping):
                by_name = {getattr(table, "name", table): some_text(what, name) for table, name in others.items()}
                for name in by_name.keys() - set(tables):
                    raise SparkfeatError(f"keys has {name!r} for {own!r}, which is no table. {suggest(name, tables)}")
                checked[own] = by_name
            else:
                checked[own] = [some_text(what, n) for n in (others if isinstance(others, list | tuple) else [others])]
    return dict(sorted(checked.items()))
