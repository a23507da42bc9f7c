"""The columns that are worth a trial, and how some of them are written as entries."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import AsOf, Entry, EventTable, Recent, Window
from sparkfeat.inference.events.roles import Role
from sparkfeat.inference.events.survey import Links, Route, Survey

Item = TypeVar("Item")

_ROUND = "10ms 100ms 1s 10s 1m 5m 15m 1h 3h 6h 12h 1d 3d 7d 14d 30d 90d 180d 365d 730d 1825d".split()  # noqa: SIM905
_MOST_GAPS_IN_A_WINDOW = 10_000
_LATEST = (3, 10)
_LIST_LENGTHS = (5, 10, 20)
_MOST_FILTER_VALUES = 8
_MOST_CANDIDATES = 3_000  # Beyond this, the finer kinds are thinned. The basic ones never are.


@dataclass(frozen=True)
class Candidate:
    """One column that an entry could add. For a `Recent`, it is the list of one column."""

    kind: type[Entry]
    links: Links
    column: str | None = None
    function: str = ""
    window: str | int = "all"  # Or the length of a list.
    where: tuple[str, Any] | None = None
    half_life: str | None = None

    @property
    def table(self) -> EventTable:
        return self.links[0].table

    @property
    def family(self) -> tuple[Any, ...]:
        """Candidates of one family read the same values."""
        return self.kind, self.links, self.column, self.where


def list_candidates(surveys: Sequence[Survey], own: Mapping[str, Role]) -> list[Candidate]:
    """`own` has the roles of the rows' columns that a ratio may read."""
    basic: list[Candidate] = []
    finer: list[Candidate] = []
    for survey in surveys:
        for route in survey.routes:
            lister = _Lister(survey, route, own)
            basic += lister.basic()
            finer += lister.finer() if len(route.links) == 1 and not route.is_static else []
    chosen = {*basic, *_spread(finer, max(_MOST_CANDIDATES - len(basic), _MOST_CANDIDATES // 3))}
    routes = list(dict.fromkeys(candidate.links for candidate in [*basic, *finer]))
    return sorted((c for c in dict.fromkeys([*basic, *finer]) if c in chosen), key=lambda c: routes.index(c.links))


def round_windows(route: Route) -> list[str]:
    """Round durations, from about a short gap between a key's events up to half of the time that the events cover.

    A longer window would still be filling up in most of the rows, and so would mean something else in the future.
    """
    short, usual = np.quantile(route.gaps, [0.1, 0.5]) if len(route.gaps) else (route.span / 50, route.span)
    longest = min(route.span / 2, usual * _MOST_GAPS_IN_A_WINDOW, route.reach or np.inf)
    fitting = [text for text in _ROUND if microseconds("window", text) <= longest]
    return [text for text in fitting if microseconds("window", text) >= 0.99 * short] or fitting[-1:]


class _Lister:
    """The candidates of one route. A count or a sum is never over "all" of a timed table: it would only grow."""

    def __init__(self, survey: Survey, route: Route, own: Mapping[str, Role]) -> None:
        self._survey, self._route, self._own = survey, route, own
        self._is_timed = bool(survey.table._time_columns)
        looked_up = {link.theirs for link in route.links}
        self._roles = {name: role for name, role in survey.roles.items() if name not in looked_up}
        self._durations = round_windows(route) if self._is_timed else ["all"]
        # A link that has only its latest events can give no window that goes by number, nor "all".
        self._all = ["all"] if route.reach is None else self._durations[-1:]
        self._latest = _LATEST if self._is_timed and route.reach is None else ()

    def basic(self) -> Iterator[Candidate]:
        route = self._route
        if route.has_versions:
            yield from (Candidate(AsOf, route.links, name) for name in self._roles)
        if route.is_static and not self._is_timed:
            return
        yield from self._windows(None, ["count"], _spread(self._durations, 9))
        yield from self._windows(None, ["time_since_last"], self._all if self._is_timed else [])
        for name in self._named(Role.AMOUNT, Role.FLAG, Role.CATEGORY) if self._is_timed else ():
            recent = [] if route.is_static or len(route.links) > 1 else _spread(self._durations, 7)[:3]
            yield from self._windows(name, ["last"], [*recent, *([] if route.has_versions else self._all)])
        for name in () if route.is_static else self._named(Role.AMOUNT, Role.FLAG):
            yield from self._windows(name, ["mean"], [*_spread(self._durations, 7), *self._latest, *self._all])
            yield from self._windows(name, self._ratio(name), [*_spread(self._durations, 3), *self._all])
            for half_life in _spread(self._durations[:-1], 4) if self._is_timed else ():
                yield from self._windows(name, ["decayed_mean"], self._all, half_life=half_life)

    def finer(self) -> Iterator[Candidate]:
        few, some = _spread(self._durations, 3), _spread(self._durations, 6)
        for name in self._named(Role.AMOUNT):
            yield from self._windows(name, ["sum"], some)
            yield from self._windows(name, ["max", "min", "std"], _spread(self._durations, 4))
        for name in self._named(Role.CATEGORY, Role.ID):
            yield from self._windows(name, ["distinct"], some)
            if self._latest and (self._roles[name] is Role.ID or name in self._survey.keys):
                yield Candidate(Recent, self._route.links, name, window=self._list_length())
        for name in self._named(Role.CATEGORY, Role.FLAG):
            for value in () if name in self._survey.keys else _commonest(self._survey.columns[name]):
                where = (name, value)
                yield from self._windows(None, ["count"], some, where)
                yield from self._windows(None, ["time_since_last"], self._all if self._is_timed else [], where)
                for amount in self._named(Role.AMOUNT):
                    yield from self._windows(amount, ["sum", "mean"], few, where)
                    yield from self._windows(amount, self._ratio(amount), self._all, where)
                    yield from self._windows(amount, ["last"], self._all if self._is_timed else [], where)

    def _windows(
        self,
        column: str | None,
        functions: Sequence[str],
        windows: Sequence[str | int],
        where: tuple[str, Any] | None = None,
        half_life: str | None = None,
    ) -> Iterator[Candidate]:
        for function, window in itertools.product(functions, windows):
            yield Candidate(Window, self._route.links, column, function, window, where, half_life)

    def _named(self, *roles: Role) -> list[str]:
        return [name for name, role in self._roles.items() if role in roles]

    def _ratio(self, name: str) -> list[str]:
        """The function, if the rows have the amount too, and it is never negative."""
        if self._own.get(name) is not Role.AMOUNT or self._roles[name] is not Role.AMOUNT:
            return []
        return [] if (read_numbers(self._survey.columns[name], name) < 0).any() else ["ratio"]

    def _list_length(self) -> int:
        events = len(self._survey.columns[self._route.links[0].theirs])
        per_key = events / max(events - len(self._route.gaps), 1)
        return next((length for length in _LIST_LENGTHS if length >= per_key), _LIST_LENGTHS[-1])


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many, evenly from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[index] for index in np.linspace(0, len(items) - 1, most).round().astype(int)]


def _commonest(values: pa.Array) -> list[Any]:
    """As `where` takes them."""
    counted = [(pair["values"], pair["counts"]) for pair in pc.value_counts(values.drop_null()).to_pylist()]
    plain = [(value, count) for value, count in counted if isinstance(value, str | int | float) and value == value]
    plain.sort(key=lambda pair: (-pair[1], pair[0]))
    chosen = [value for value, _ in plain[:_MOST_FILTER_VALUES] if value not in (np.inf, -np.inf)]
    return [int(value) if isinstance(value, float) and value.is_integer() else value for value in chosen]


def write_entries(candidates: Iterable[Candidate], taken: Collection[str]) -> tuple[list[Entry], dict[Candidate, str]]:
    """The fewest entries that add these columns and the keys that they need, and the name of each column.

    No name equals one of `taken`, in any case.
    """
    candidates = list(candidates)
    keys = [_key_of(candidate) for candidate in candidates if candidate.links[0].via]
    groups: dict[Candidate, list[Candidate]] = {}
    for candidate in sorted(dict.fromkeys([*candidates, *keys]), key=lambda c: c.links[0].via is not None):
        shared = replace(
            candidate, function="", window="all", column=None if candidate.kind is AsOf else candidate.column
        )
        groups.setdefault(shared, []).append(candidate)

    entries: list[Entry] = []
    names: dict[Candidate, str] = {}
    used = {str(name).lower() for name in taken}
    for shared, group in groups.items():
        by = {names[_key_of(shared)] if link.via else link.own: link.theirs for link in shared.links}
        is_only_as_of = sum(other.kind is AsOf and other.table == shared.table for other in groups) == 1
        stem = _stem(shared, [] if shared.kind is AsOf and is_only_as_of else list(by))
        for name in itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2))):
            written = _entries(group, by, name)
            outputs = {output.name.lower() for entry in written for output in entry._outputs}
            if used.isdisjoint(outputs):
                break
        used |= outputs
        entries += written
        names |= {c: f"{name}_{c.function}_{c.window}" if c.kind is Window else f"{name}_{c.column}" for c in group}
    return entries, names


def _key_of(chained: Candidate) -> Candidate:
    """The column by which it looks its table up."""
    link = chained.links[0]
    assert link.via is not None
    return Candidate(AsOf, (link.via,), link.own)


def _stem(shared: Candidate, keys: Sequence[str]) -> str:
    """Such as `orders_kind_buy_amount_by_user`."""
    words = [shared.table.name, *map(str, shared.where or ())]
    if shared.kind is Window:
        words += filter(None, [shared.column])
    words += ["recent"] * (shared.kind is Recent) + ["by"] * bool(keys) + list(keys)
    words += ["half", shared.half_life] if shared.half_life else []
    return re.sub(r"\W+", "_", "_".join(word[:40] for word in words))


def _entries(group: Sequence[Candidate], by: Mapping[str, str], name: str) -> list[Entry]:
    first = group[0]
    if first.kind is AsOf:
        return [AsOf(first.table, by, columns=[str(candidate.column) for candidate in group], name=name)]
    if first.kind is Recent:
        return [Recent(first.table, by, columns=[str(first.column)], max_length=int(first.window), name=name)]
    functions: dict[tuple[str | int, ...], list[str]] = {}  # An entry has every window for each of its functions.
    for function in dict.fromkeys(candidate.function for candidate in group):
        functions.setdefault(tuple(c.window for c in group if c.function == function), []).append(function)
    options = {"column": first.column, "where": dict([first.where]) if first.where else None, "name": name}
    return [
        Window(first.table, by, functions=own, windows=windows, half_life=first.half_life, **options)  # type: ignore[arg-type]
        for windows, own in functions.items()
    ]
