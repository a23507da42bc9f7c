"""What the sample shows of each table: its usable columns, and whether it holds events or a dimension."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import ALWAYS
from sparkfeat.features import Label
from sparkfeat.inference.events import leaks
from sparkfeat.inference.events.inputs import Link, Question
from sparkfeat.inference.events.roles import Role, codes_of, combined, find_roles, follows
from sparkfeat.inference.events.sampling import EventSample, times_of

Links = tuple[Link, ...]  # One key, or several that are looked up together.

_MOST_PAIRS = 10  # For each table.
_NAMES_A_VERSION = re.compile("(?i)valid|since|from|effective|start|updated|modified|changed|as_?of|snapshot")


@dataclass(frozen=True)
class Route:
    """A way to look a table up, by one key or by several."""

    links: Links
    is_static: bool  # Whether each key has one row.
    has_versions: bool  # Whether `AsOf` may read it.
    gaps: np.ndarray  # Between a key's events, in microseconds. None is 0.
    span: int  # From the first events to the last row.
    reach: int | None  # As in `EventSample`.


@dataclass(frozen=True)
class Survey:
    """It knows only the events up to the last row's time."""

    table: EventTable
    columns: Mapping[str, pa.Array]
    roles: Mapping[str, Role]  # Of the columns that an entry may read.
    keys: set[str]
    labels: set[str]  # The columns that hold the label.
    routes: list[Route]


def survey_tables(
    question: Question, sample: EventSample, named: Mapping[EventTable, set[str]], label: Label, y: np.ndarray
) -> tuple[list[Survey], dict[str, str]]:
    """The surveys, and why a column may not be read. `named` is from `labels_by_name`, and `y` has the labels."""
    past, times, roles, own = {}, {}, {}, {}
    for table, sampled in sample.tables.items():
        clock = times_of(sampled.columns, table._time_columns, question.time_unit)
        is_past = (clock <= sample.times[-1]) & ((clock > ALWAYS) | (not table._time_columns))
        past[table] = {name: values.filter(pa.array(is_past)) for name, values in sampled.columns.items()}
        times[table] = clock[is_past]
        values = {name: past[table][name] for name in sorted(past[table]) if name not in question.needs(table)}
        roles[table] = find_roles(values, _keys(sample, table))
        own[table] = leaks.own_events(question, sample, table, roles[table], label)
        leaks.require_exact_times(question, sample, table, roles[table], label)
    labels = {table: named[table] | own[table].labels for table in sample.tables}
    copies = {
        table: labels[table] | leaks.labels_nearby(question, sample, table, roles[table], label) for table in labels
    }
    leaks.require_timing(question, copies)

    surveys: list[Survey] = []
    left_out: dict[str, str] = {}
    for table, sampled in sample.tables.items():
        amounts = [name for name, role in roles[table].items() if role is Role.AMOUNT and name not in labels[table]]
        trends = [name for name in amounts if follows(past[table][name], times[table])]
        reasons = dict.fromkeys(trends, "it only follows the time, so the future will have other values")
        if table.known_at is None:
            reasons |= dict.fromkeys(copies[table], "it holds the label, which only a table with known_at may give")
        if table.known_at in (None, table.time):
            reasons |= dict.fromkeys(sampled.outcomes, "it is an Outcome, and so sees the future")
        # `AsOf` takes a version of the row's own instant. That must not be the row itself, or what came of it.
        is_rows = set(sampled.names) <= set(sample.rows.names)
        may_be_as_of = not (is_rows or own[table].labels) and (own[table].share < 0.5 or table.known_at is not None)
        items = _item_links(
            question, sample, table, {n: r for n, r in roles[table].items() if n not in {*reasons, *copies[table]}}
        )
        routes = list(_routes(sample, table, past[table], times[table], may_be_as_of or not table._time_columns, items))
        _require_time(table, roles[table], _keys(sample, table), routes)
        for link in (route.links[0] for route in routes if route.is_static and len(route.links) == 1):
            for name, source in leaks.future_aggregates(question, sample, link, roles, y).items():
                reasons[name] = f"it was computed from {source}, also after the rows' times"
                warn_of_column(table, name, reasons[name])
        usable = {name: role for name, role in roles[table].items() if name not in reasons and role is not Role.TIME}
        surveys.append(Survey(table, past[table], usable, _keys(sample, table), labels[table], routes))
        if routes:
            reasons = _unread(question, sample, table, past[table], roles[table]) | reasons
        left_out |= {f"{table.name}.{name}": reason for name, reason in sorted(reasons.items())}
    return _with_sound_chains(surveys), left_out


def _unread(
    question: Question,
    sample: EventSample,
    table: EventTable,
    events: Mapping[str, pa.Array],
    roles: Mapping[str, Role],
) -> dict[str, str]:
    """Why no entry can read some of a table's columns. Its keys, its id and its own times have their use."""
    reasons = {}
    used = {*question.needs(table), *(theirs for _, theirs in question.key_pairs(table, events)), *_keys(sample, table)}
    for name in sample.tables[table].names:
        if name in used or roles.get(name, Role.TIME) is not Role.TIME:
            continue
        if name in roles:
            reasons[name] = "it holds times, which are not tried; declare an entry for it"
            if not table._time_columns:
                reasons[name] += f". If the table's rows became known then, give its EventTable time={name!r}"
        elif name not in events:
            reasons[name] = "it holds no single values"
        elif type_name(events[name].type) in ("binary", "time_of_day"):
            reasons[name] = "it holds bytes or times of day; give it as text or as a number"
        elif codes_of(events[name]).max() < 1:
            reasons[name] = "it has at most one value in the sample"
        else:
            reasons[name] = "its values seldom repeat, like ids or free text"
    return reasons


def warn_of_column(table: EventTable, name: str | None, reason: str) -> None:
    what = f"Column {name!r} of the table" if name else "The number of rows in the table"
    warn(f"{what} {table.name!r} is left out: {reason}. If it is known before each row's time, add an entry for it.")


def _keys(sample: EventSample, table: EventTable) -> set[str]:
    return {link.theirs for link in sample.reach if link.table == table}


def _item_links(question: Question, sample: EventSample, table: EventTable, roles: Mapping[str, Role]) -> list[Link]:
    """The ids of a table of events that the rows have too, though not as keys, such as the item beside the user.

    They serve only in a pair with a key, since the sample has all the events of a user, but not of an item.
    """
    rows, events = sample.rows.columns, sample.tables[table].columns
    barred = {*question.keys, question.time, question.label, *sample.rows.outcomes, *_keys(sample, table)}
    return [
        Link(table, name, name)
        for name, role in roles.items()
        if table._time_columns and role is Role.ID and name in rows and name not in barred
        if family(type_name(rows[name].type)) == family(type_name(events[name].type))
    ]


def _routes(
    sample: EventSample,
    table: EventTable,
    events: Mapping[str, pa.Array],
    times: np.ndarray,
    may_be_as_of: bool,
    items: list[Link],
) -> Iterator[Route]:
    links = [link for link in sample.reach if link.table == table]
    if not len(times):
        return
    span = int(sample.times[-1] - np.quantile(times, 0.001)) if table._time_columns else 0
    # Events may come to share a time any day, and `AsOf` would then refuse them. Versions are named so, or are regular.
    is_regular = 2 * len(np.unique(times)) <= len(times)
    are_versions = is_regular or any(map(_NAMES_A_VERSION.search, table._time_columns))
    for together, codes in _key_sets(links, items, events, needs_repeats=bool(table._time_columns)):
        order = np.lexsort([times, codes])[np.sum(codes < 0) :]
        gaps = np.diff(times[order])[np.diff(codes[order]) == 0]
        reaches = [sample.reach[link] for link in together if link not in items]
        reach = None if None in reaches else max(filter(None, reaches))
        has_versions = may_be_as_of and reach is None and (not len(gaps) or (are_versions and bool(gaps.all())))
        yield Route(together, not len(gaps), has_versions, gaps[gaps > 0], span, reach)


def _key_sets(
    links: list[Link], items: list[Link], events: Mapping[str, pa.Array], needs_repeats: bool
) -> list[tuple[Links, np.ndarray]]:
    """Each key, and the pairs that are finer than both their keys, with each event's code. The coarsest pairs win.

    Pairs with one of the `items` come after those of the keys.
    """
    codes = {link: codes_of(events[link.theirs]) for link in [*links, *items]}
    direct = [link for link in links if link.via is None]
    pairs = []
    of_keys = [*itertools.combinations(direct, 2), *([tuple(direct)] if len(direct) > 2 else [])]
    for together in [*of_keys, *itertools.product(direct, items)]:
        if len({link.own for link in together}) == len({link.theirs for link in together}) == len(together):
            joint = combined([codes[link] for link in together])
            count = len(np.unique(joint))
            is_finer = count > 1.1 * max(codes[link].max() + 1 for link in together)
            if is_finer and not (needs_repeats and count > 0.99 * len(joint)):
                pairs.append((count, together, joint))
    pairs.sort(key=lambda pair: (pair[1][-1] in items, pair[0]))
    return [*(((link,), codes[link]) for link in links), *(pair[1:] for pair in pairs[:_MOST_PAIRS])]


def _require_time(table: EventTable, roles: Mapping[str, Role], keys: set[str], routes: list[Route]) -> None:
    times = [name for name, role in roles.items() if role is Role.TIME]
    if not table._time_columns and times and keys.isdisjoint(times) and not any(route.is_static for route in routes):
        raise SparkfeatError(
            f"The table {table.name!r} has several rows for a key, and times in {times[0]!r}, but its EventTable has "
            f"no time, so each row would see later events. Give it time={times[0]!r}. If all its rows were always "
            "known, drop that column."
        )


def _with_sound_chains(surveys: list[Survey]) -> list[Survey]:
    """A look-up through a dimension needs one row there for each key, and a column that may be read."""
    sound = {
        (route.links[0], name)
        for survey in surveys
        for route in survey.routes
        if route.has_versions and len(route.links) == 1
        for name in survey.roles
    }
    for survey in surveys:
        survey.routes[:] = [r for r in survey.routes if not r.links[0].via or (r.links[0].via, r.links[0].own) in sound]
    return surveys
