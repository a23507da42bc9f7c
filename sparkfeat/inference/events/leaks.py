"""Finds the columns of the tables that would tell a row its own label, or its future."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import ALWAYS
from sparkfeat.features import Categorical, Label, Numeric
from sparkfeat.inference.events.inputs import Link, Question, Scan
from sparkfeat.inference.events.roles import Role, correlation, ranks
from sparkfeat.inference.events.sampling import EventSample, key_hashes, row_hashes, times_of
from sparkfeat.inference.labels import SampledLabel, suspect
from sparkfeat.inference.values import ENOUGH_ROWS

_ROWS_TO_CHECK = 20_000
_MIN_KEYS = 30
_STANDARD_ERRORS = 4


def labels_by_name(question: Question, tables: Mapping[EventTable, Scan]) -> dict[EventTable, set[str]]:
    """Each table's columns that have the label's name, in any case. It refuses those of unknown timing."""
    label = question.label.casefold()
    found = {table: {name for name in scan.types if name.casefold() == label} for table, scan in tables.items()}
    require_timing(question, found)
    return found


def require_timing(question: Question, labels: Mapping[EventTable, set[str]]) -> None:
    """Some table must say when each of these columns became known. Another, of the same data, then need not."""
    stated = {name for table, names in labels.items() if table.known_at for name in names}
    for table, names in labels.items():
        for name in sorted(names - stated):
            same = "is the label" if name == question.label else f"holds the label {question.label!r}"
            raise _timing_error(table, f"Column {name!r} of the table {table.name!r} {same}", "drop the column")


def _timing_error(table: EventTable, fault: str, way_out: str) -> SparkfeatError:
    at_once = f" If it is known at once, give known_at={table.time!r}." if table.time else ""
    return SparkfeatError(
        f"{fault}, but the table does not say when that became known, so a row might see labels that nobody had yet. "
        f"Give its EventTable a known_at: the column of those times.{at_once} Or {way_out}."
    )


class LabelCheck:
    """Tells whether a column of some rows is their label in another form."""

    def __init__(self, label: Label, values: pa.Array) -> None:
        self._rows = np.arange(0, len(values), 1 + len(values) // _ROWS_TO_CHECK)
        self._label = SampledLabel(label, values.take(self._rows))

    def is_given_away_by(self, values: pa.Array) -> bool:
        is_number = family(type_name(values.type)) in ("number", "duration")
        feature = Numeric("values") if is_number else Categorical("values")
        suspicion = suspect(feature, values.take(self._rows), self._label)
        return suspicion is not None and suspicion.is_leak


class OwnEvents(NamedTuple):
    """What a table has about the rows themselves: events with a row's keys and time, or with its id."""

    share: float  # Of the rows, that have one.
    labels: set[str]  # The columns in which those events hold their row's label.


def own_events(
    question: Question, sample: EventSample, table: EventTable, roles: Mapping[str, Role], label: Label
) -> OwnEvents:
    """It refuses a table of unknown timing in which only one class has events, such as one of chargebacks."""
    labels, share = set(), 0.0
    label_values = sample.rows.columns[question.label]
    is_daily = not (sample.times % (DAY * SECOND)).any()  # An order on a row's day is then no sign of that row.
    for of_rows, of_events, is_by_id in _identities(question, sample, table):
        order = np.argsort(of_events)
        first, stop = (np.searchsorted(of_events[order], of_rows, side) for side in ("left", "right"))
        share = max(share, float(np.mean(stop > first)))
        may_be_late = table.known_at is None and (is_by_id or not is_daily)
        if may_be_late and LabelCheck(label, label_values).is_given_away_by(pa.array(stop > first)):
            fault = f"Whether the table {table.name!r} has an event for a row tells its label {question.label!r}"
            raise _timing_error(table, fault, "leave the table out")
        matched = np.flatnonzero(stop == first + 1)
        if len(matched) >= ENOUGH_ROWS:
            check, events = LabelCheck(label, label_values.take(matched)), order[first[matched]]
            values = {name: sample.tables[table].columns[name] for name, role in roles.items() if role is not Role.TIME}
            labels |= {name for name in values if check.is_given_away_by(values[name].take(events))}
    return OwnEvents(share, labels)


def _identities(
    question: Question, sample: EventSample, table: EventTable
) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Ways to match rows with events, as a hash for each of both. The last item says whether it is by the id."""
    rows, events = sample.rows.columns, sample.tables[table].columns
    keys = {link.own: link.theirs for link in sample.reach if link.table == table and link.via is None}
    if table.id is not None and table.id in rows:
        yield key_hashes(rows[table.id], table.id), key_hashes(events[table.id], table.id), True
    if not keys or not table._time_columns:
        return
    of_rows = {f"key {own}": pa.array(key_hashes(rows[own], own)) for own in keys}
    of_events = {f"key {own}": pa.array(key_hashes(events[theirs], theirs)) for own, theirs in keys.items()}
    of_rows["time"] = pa.array(sample.times)
    of_events["time"] = pa.array(times_of(events, table._time_columns[:1], question.time_unit))
    yield row_hashes(of_rows), row_hashes(of_events), False
    # Where a key has several events at one time, the other columns that both have may tell them apart.
    if shared := sorted(rows.keys() & events.keys() - {*keys, question.time, question.label}):
        of_rows |= {f"column {name}": rows[name] for name in shared}
        of_events |= {f"column {name}": events[name] for name in shared}
        yield row_hashes(of_rows), row_hashes(of_events), False


class _Series(NamedTuple):
    """Some events of the keys of a dimension."""

    name: str  # What a message calls them.
    keys: np.ndarray  # Hashes.
    times: np.ndarray
    values: np.ndarray | None


def future_aggregates(
    question: Question, sample: EventSample, link: Link, roles: Mapping[EventTable, Mapping[str, Role]], y: np.ndarray
) -> dict[str, str]:
    """The amounts of a dimension that were computed from events after the rows' times, each with from which.

    Such an amount, like a customer's number of orders, goes with the key's events. But so does a true cause, like the
    customer's income. They differ in this. Cut the events into those before and after the middle row. Among customers
    with one income, many early orders say nothing against many late ones. Among customers with one total they do,
    because the two parts add up to it. So a negative correlation of the parts, given the amount, shows an aggregate.

    `link` leads to a table with one row for each key, and `y` has a number for each row's label.
    """
    dimension = sample.tables[link.table].columns
    keys, positions = np.unique(key_hashes(dimension[link.theirs], link.theirs), return_index=True)
    names = [name for name, role in roles[link.table].items() if role is Role.AMOUNT]
    amounts = {name: read_numbers(dimension[name], name)[positions] for name in names}
    middle = sample.times[len(sample.times) // 2]
    found: dict[str, str] = {}
    for series in _series_of_key(question, sample, link, roles, y) if amounts and len(keys) >= _MIN_KEYS else ():
        places = np.searchsorted(keys, series.keys).clip(max=len(keys) - 1)
        is_kept = (keys[places] == series.keys) & (series.times > ALWAYS)
        values = np.ones(len(places)) if series.values is None else series.values
        is_kept &= np.isfinite(values)
        cells = (2 * places + (series.times >= middle))[is_kept]
        counts, sums = (np.bincount(cells, w, 2 * len(keys)).reshape(-1, 2) for w in (None, values[is_kept]))
        last = np.full(len(keys), ALWAYS)
        np.maximum.at(last, places[is_kept], series.times[is_kept])
        for name, amount in amounts.items():
            has_both, has_any = np.isfinite(amount) & counts.all(axis=1), np.isfinite(amount) & counts.any(axis=1)
            # Keys that come and go have parts that are opposed anyway, so a sum must be followed more closely.
            is_sum = _is_made_of(amount[has_any], sums[has_any], sums[has_any].sum(axis=1), least=0.9)
            means, mean = sums[has_both] / counts[has_both], sums[has_both].sum(axis=1) / counts[has_both].sum(axis=1)
            is_later = has_any & (last > middle)
            is_recency = is_later.sum() >= _MIN_KEYS and abs(_rank_correlation(amount[is_later], last[is_later])) > 0.98
            if is_sum or is_recency or _is_made_of(amount[has_both], means, mean, least=0.5):
                found.setdefault(name, series.name)
    return found


def _series_of_key(
    question: Question, sample: EventSample, link: Link, roles: Mapping[EventTable, Mapping[str, Role]], y: np.ndarray
) -> Iterator[_Series]:
    for other, reach in sample.reach.items():
        is_same_key = (other.own, other.via) == (link.own, link.via) and other.table != link.table
        if is_same_key and other.table._time_columns and reach is None:
            events = sample.tables[other.table].columns
            keys = key_hashes(events[other.theirs], other.theirs)
            times = times_of(events, other.table._time_columns, question.time_unit)
            yield _Series(f"the events of {other.table.name!r}", keys, times, None)
            for name, role in roles[other.table].items():
                if role in (Role.AMOUNT, Role.FLAG):
                    yield _Series(f"{name!r} of {other.table.name!r}", keys, times, read_numbers(events[name], name))
    if link.via is None:
        keys = key_hashes(sample.rows.columns[link.own], link.own)
        yield _Series(f"the label {question.label!r}", keys, sample.times, y)


def _is_made_of(amount: np.ndarray, parts: np.ndarray, whole: np.ndarray, least: float) -> bool:
    """`parts` is [keys, 2], and `whole` their aggregate, with which the amount must have the correlation `least`."""
    if len(amount) < _MIN_KEYS or abs(_rank_correlation(amount, whole)) < least:
        return False
    amount, early, late = (ranks(values.round(9)) - 0.5 for values in (amount, *parts.T))
    rests = [part - amount * (part @ amount) / (amount @ amount) for part in (early, late)]
    given_amount = correlation(*rests)
    is_opposed = given_amount * np.sqrt(len(amount)) < -_STANDARD_ERRORS
    return bool(is_opposed and given_amount < correlation(early, late) - 0.1)


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return correlation(ranks(first.round(9)), ranks(second.round(9)))
