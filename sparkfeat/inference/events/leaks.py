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
from sparkfeat.inference.events.roles import Role, codes_of, correlation
from sparkfeat.inference.events.sampling import EventSample, key_hashes, row_hashes, times_of
from sparkfeat.inference.labels import SampledLabel, suspect
from sparkfeat.inference.values import ENOUGH_ROWS, ranks

_ROWS_TO_CHECK = 20_000
_MIN_KEYS = 30
_STANDARD_ERRORS = 4
_PERIODS = {"day": (DAY * SECOND, "1d"), "hour": (3600 * SECOND, "1h"), "minute": (60 * SECOND, "1m")}
_NEARLY_ALL = 0.95
_MOST_CLASSES = 32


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
    keys = _direct_keys(sample, table)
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


def _direct_keys(sample: EventSample, table: EventTable) -> dict[str, str]:
    return {link.own: link.theirs for link in sample.reach if link.table == table and link.via is None}


def _key_codes(sample: EventSample, table: EventTable) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For all the table's keys together and for each alone, a code for each row and for each event."""
    rows, events, keys = sample.rows.columns, sample.tables[table].columns, _direct_keys(sample, table)
    hashes = {
        own: pa.array(np.append(key_hashes(rows[own], own), key_hashes(events[theirs], theirs)))
        for own, theirs in keys.items()
    }
    for together in [hashes] * (len(keys) > 1) + [{own: hashes[own]} for own in keys]:
        codes = np.unique(row_hashes(together), return_inverse=True)[1]
        yield codes[: len(sample.times)], codes[len(sample.times) :]


def labels_nearby(
    question: Question, sample: EventSample, table: EventTable, roles: Mapping[str, Role], label: Label
) -> set[str]:
    """The columns that hold a row's label in its key's next event, or in the last one before it.

    That finds a log that is written a moment before or after the rows' times. An event is matched only with the
    nearest of the rows that lead to it. A dimension, with one row for each key, has its own checks.
    """
    events, found = sample.tables[table].columns, set[str]()
    names = [name for name, role in roles.items() if role is not Role.TIME]
    if not table._time_columns or not names:
        return found
    times = times_of(events, table._time_columns[:1], question.time_unit)
    codes = list(_key_codes(sample, table))
    if all(np.bincount(of_events).max(initial=0) <= 1 for _, of_events in codes):
        return found
    for of_rows, of_events in codes:
        for sign in (1, -1):
            rows, nearest = _next_events(of_rows, sign * sample.times, of_events, sign * times)
            rows, nearest = rows[times[nearest] > ALWAYS], nearest[times[nearest] > ALWAYS]
            if len(rows) >= ENOUGH_ROWS:
                check = LabelCheck(label, sample.rows.columns[question.label].take(rows))
                found |= {name for name in names if check.is_given_away_by(events[name].take(nearest))}
    return found


def _next_events(
    row_keys: np.ndarray, row_times: np.ndarray, event_keys: np.ndarray, event_times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the rows that an event directly follows among their key's rows and events, and of those events."""
    keys = np.append(row_keys, event_keys)
    times = np.append(row_times, event_times)
    order = np.lexsort([times, keys])
    first, second = order[:-1], order[1:]
    is_pair = (first < len(row_keys)) & (second >= len(row_keys)) & (keys[first] == keys[second])
    # Of several events at one time, the first would depend on the table's order.
    is_pair[:-1] &= (keys[second[:-1]] != keys[second[1:]]) | (times[second[:-1]] != times[second[1:]])
    return first[is_pair], second[is_pair] - len(row_keys)


def require_exact_times(
    question: Question, sample: EventSample, table: EventTable, roles: Mapping[str, Role], label: Label
) -> None:
    """Refuses a table whose times were rounded down, as to midnight, if a row's own period tells its label.

    An event of the evening then seems to have been known all day. A table with a `known_at` is taken at its word,
    except that a row's own label cannot have been known before the row.
    """
    events, labels = sample.tables[table].columns, sample.rows.columns[question.label]
    names = [name for name, role in roles.items() if role is not Role.TIME]
    clock = table.known_at or table.time
    if clock is None or type_name(events[clock].type) == "date" or (table.known_at and not names):
        return
    times = times_of(events, table._time_columns, question.time_unit)
    unit = _rounded_to(times[times > ALWAYS], sample.times)
    if unit is None or question.delay_length >= _PERIODS[unit][0]:
        return
    length, delay = _PERIODS[unit]
    cause = f"Its times in {clock!r} are whole {unit}s and the rows' are not, so a row would see all of its own {unit}."
    as_dates = "store them as dates, which are known at the day's end, or " * (unit == "day")
    later = f"{as_dates}give delay={delay!r}"
    for of_rows, of_events in _key_codes(sample, table):
        periods = _Periods(of_rows, sample.times, of_events, times, length, label, labels)
        if not table.known_at and periods.presence_tells():
            raise SparkfeatError(
                f"Whether the table {table.name!r} has an event in a row's {unit} tells its label {question.label!r}. "
                f"{cause} Give its EventTable a known_at: the column of the times when its events became known. "
                f"Or {later}."
            )
        for name in names:
            is_trusted = table.known_at and name.casefold() != question.label.casefold()
            may_mark = not is_trusted and roles[name] in (Role.FLAG, Role.CATEGORY)
            if not (periods.is_copy(events[name]) or (may_mark and periods.marks_a_class(events[name]))):
                continue
            raise SparkfeatError(
                f"Column {name!r} of the table {table.name!r} holds the label {question.label!r} of the rows of the "
                f"same {unit}. {cause} Give its EventTable a known_at: the column of the times when that became "
                f"known. If it is known by the {unit}'s end, give known_at={clock!r}, and also {later}."
            )


def _rounded_to(times: np.ndarray, of_rows: np.ndarray) -> str | None:
    """The longest of the periods at whose starts all the events lie, unless the rows do too."""
    for unit, (length, _) in _PERIODS.items():
        offsets = np.unique(times % length)  # A zone's midnight is two times of day in UTC, with summer time.
        if 0 < len(offsets) <= (2 if unit == "day" else 1):
            return None if np.isin(of_rows % length, offsets).all() else unit
    return None


class _Periods:
    """Matches rows and events by cell, which is one key in one period.

    A busy key has rows of several classes in a cell, so an event there need not explain much of each row's label. But
    a leak still shows as a rule with hardly an exception, such as that each fraud has a chargeback in its cell. The
    rule must fail seven periods earlier. Otherwise it is about the key or the weekday, and not about that cell.
    """

    def __init__(
        self,
        row_keys: np.ndarray,
        row_times: np.ndarray,
        event_keys: np.ndarray,
        event_times: np.ndarray,
        length: int,
        label: Label,
        labels: pa.Array,
    ) -> None:
        starts = np.unique(event_times[event_times > ALWAYS])

        def cells(keys: np.ndarray, times: np.ndarray) -> np.ndarray:
            """A time in a period that has no events at all gets the cell -1."""
            period = np.searchsorted(starts, times, "right") - 1
            return np.where((period >= 0) & (times < starts[period] + length), keys * len(starts) + period, -1)

        self._own, self._earlier = cells(row_keys, row_times), cells(row_keys, row_times - 7 * length)
        self._events = np.where(event_times > ALWAYS, cells(event_keys, event_times), -2)
        self._is_covered = row_times - 7 * length >= starts[0]
        self._label, self._labels = label, labels
        codes = codes_of(labels)
        has_classes = label.task != "regression" and codes.max() < _MOST_CLASSES
        self._classes = [codes == code for code in range(codes.max() + 1)] if has_classes else []

    def presence_tells(self) -> bool:
        has_event, had_event = np.isin(self._own, self._events), np.isin(self._earlier, self._events)
        if LabelCheck(self._label, self._labels).is_given_away_by(pa.array(has_event)):
            return True
        # Where only some frauds have a chargeback, each chargeback still has a fraud in its cell.
        for is_class in (is_class for is_class in self._classes if is_class.mean() < 0.5):
            has_class = np.isin(self._own, self._own[is_class & (self._own >= 0)])
            if _is_rule(has_class[has_event], has_class[~has_event], has_class[had_event]):
                return True
        return self._class_needs(self._events)

    def is_copy(self, values: pa.Array) -> bool:
        """Whether a column of the events gives the label away, in the cells that have one event."""
        order = np.argsort(self._events)
        first, stop = (np.searchsorted(self._events[order], self._own, side) for side in ("left", "right"))
        matched = np.flatnonzero(stop == first + 1)
        if len(matched) < ENOUGH_ROWS:
            return False
        return LabelCheck(self._label, self._labels.take(matched)).is_given_away_by(values.take(order[first[matched]]))

    def marks_a_class(self, values: pa.Array) -> bool:
        """Whether some class nearly always has an event with one of these few values in its cell."""
        codes = codes_of(values)
        return any(self._class_needs(self._events[codes == code]) for code in range(codes.max() + 1))

    def _class_needs(self, events: np.ndarray) -> bool:
        """Whether some class's rows nearly always have one of these events in their cell."""
        has_event, had_event = np.isin(self._own, events), np.isin(self._earlier, events)
        return any(
            _is_rule(has_event[is_class], has_event[~is_class], had_event[is_class & self._is_covered])
            for is_class in self._classes
        )


def _is_rule(holds: np.ndarray, *controls: np.ndarray) -> bool:
    """Whether nearly all of `holds` are true, and clearly fewer of each control."""
    if min(map(len, [holds, *controls])) < _MIN_KEYS or holds.mean() < _NEARLY_ALL:
        return False
    for control in controls:
        error = np.append(holds, control).std() * np.sqrt(1 / len(holds) + 1 / len(control))
        if holds.mean() - control.mean() < max(0.1, _STANDARD_ERRORS * error):
            return False
    return True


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
