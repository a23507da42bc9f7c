"""Draws some rows, and all the events that those rows can see, from tables of any size.

Every choice goes by a hash of the values, so the sample depends on neither the engine nor the order of the rows. Each
pass counts or filters, and a table is read only once a count has shown that the result is small.

1. Rows are drawn by their hash. A rare class keeps more of its rows than a common one.
2. Each link needs all the events of the drawn rows' keys. If those are too many, the rows are drawn again, from a
   share of the values of the key that has the most.
3. That cannot help where a few keys have all the events, as three airports do. Such a link keeps only its latest
   events. The rows are then drawn from the second half of that period, and no window may be longer than the first.

So each feature has on the sample exactly the value that it has on the whole tables.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import murmur3, read_keys
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import ALWAYS
from sparkfeat.events.tables import Columns, LocalRows, LocalTable
from sparkfeat.inference.events.inputs import Link, Question, Scan
from sparkfeat.sources.base import joined

MAX_ROWS = 80_000
MAX_EVENTS = 1_000_000  # For each link.
MIN_ROWS = 100

_MAX_CELLS = 16_000_000  # Wide tables give fewer rows and events.
_MIN_KEYS = 2_000  # A share of a key's values has at least so many.
_MIN_ROWS_OF_PERIOD = 2_000
_MOST_CLASSES = 32

# Events are counted by their age at the last row's time, in ranges that grow by 9% each. Range 0 is the future.
_RANGES_PER_DOUBLING = 8
_RANGES = 2 + 64 * _RANGES_PER_DOUBLING


@dataclass(frozen=True)
class EventSample:
    rows: LocalRows  # In the order of their times. Each has a time and a label.
    times: np.ndarray  # In microseconds.
    tables: dict[EventTable, LocalTable]
    # The links that were sampled. Each has the longest window that is exact, or None if its keys have all their events.
    reach: dict[Link, int | None]
    total_rows: int  # That had a time and a label.


@dataclass(frozen=True)
class RowFilter:
    """Which rows may be drawn. It travels to the executors."""

    time: str
    unit: str | None
    label: str
    start: int = ALWAYS
    stop: int = -ALWAYS
    key: str | None = None
    key_share: float = 1.0

    def apply(self, columns: Columns) -> Columns:
        times = times_of(columns, [self.time], self.unit)
        is_kept = (self.start < times) & (times < self.stop) & ~null_mask(columns[self.label])
        if self.key is not None:
            is_kept &= key_hashes(columns[self.key], self.key) < self.key_share * 2**32
        return _filtered(columns, is_kept)


@dataclass(frozen=True)
class _Wanted:
    """The events that one link needs."""

    column: str
    hashes: np.ndarray  # Of its keys.
    ages: range = range(_RANGES)


def sample_events(
    question: Question, rows: Scan, tables: Mapping[EventTable, Scan], links: Sequence[Link], stop: int = -ALWAYS
) -> EventSample:
    """Only rows before the time `stop` are drawn."""
    chosen = RowFilter(question.time, question.time_unit, question.label, stop=stop)
    draw = _Draw(question, rows, tables, links, chosen)
    total = draw.total

    huge = [link for link in draw.counts if draw.key_count(link) <= _MIN_KEYS]
    others = [link for link in draw.counts if link not in huge]
    for narrowed, causes in [(_by_time, huge), (_by_key, others), (_by_time, others)]:
        if (fewer := narrowed(draw, chosen, causes)) != chosen:
            chosen, draw = fewer, _Draw(question, rows, tables, links, fewer)

    reach = {}
    for link in links:
        longest = draw.reach(link)
        if link in draw.counts and (longest is None or longest > 0):
            reach[link] = longest
    sampled = {}
    for table, scan in tables.items():
        columns = draw.read(table, [link for link in reach if link.table == table])
        sampled[table] = LocalTable(columns, scan.names, table, untyped=scan.untyped, outcomes=scan.outcomes)
    whole = pa.table(draw.rows)
    of_rows = LocalRows(draw.rows, rows.names, None, whole, untyped=rows.untyped, outcomes=rows.outcomes)
    return EventSample(of_rows, draw.times, sampled, reach, total)


def draw_rows(rows: Scan, chosen: RowFilter, favours_rare: bool = True) -> tuple[Columns, int]:
    """Some of the chosen rows in the order of their times, and how many there are in all."""
    classes: Counter[int] = Counter()
    for part in rows.run(partial(_count_classes, chosen)):
        classes.update(dict(zip(part["class"].to_pylist(), part["rows"].to_pylist(), strict=True)))
    total, most = classes.total(), min(MAX_ROWS, _MAX_CELLS // len(rows.types))
    has_classes = favours_rare and -1 not in classes and len(classes) <= _MOST_CLASSES
    rates = _class_rates(classes, most) if has_classes else {}
    columns = _stacked(rows.run(partial(_draw, chosen, rates, most / max(total, 1))), rows.types)
    order = np.lexsort([row_hashes(columns), times_of(columns, [chosen.time], chosen.unit)])
    return {name: values.take(order) for name, values in columns.items()}, total


class _Draw:
    """Some rows, and how many events of each age each link needs for them."""

    def __init__(
        self,
        question: Question,
        rows: Scan,
        tables: Mapping[EventTable, Scan],
        links: Sequence[Link],
        chosen: RowFilter,
    ) -> None:
        self._question, self._tables = question, tables
        self.rows, self.total = draw_rows(rows, chosen)
        self.times = times_of(self.rows, [question.time], question.time_unit)
        if len(self.times) < MIN_ROWS:
            raise SparkfeatError(
                f"Cannot infer event features from {len(self.times)} rows that have both a time in {question.time!r} "
                f"and a label in {question.label!r}. Give at least {MIN_ROWS}, or declare the entries yourself."
            )
        self._wanted: dict[Link, _Wanted] = {}
        self.counts: dict[Link, np.ndarray] = {}
        self._count({link: self.rows[link.own] for link in links if link.via is None})
        vias = dict.fromkeys(link.via for link in links if link.via and self.reach(link.via) is None)
        found = {via: self.read(via.table, [via]) for via in vias}
        self._count({link: found[link.via][link.own] for link in links if link.via in found})

    def excess(self, link: Link) -> float:
        """By what factor the link has too many events in the past."""
        return float(self.counts[link][1:].sum() / self._budget(link)) if link in self.counts else 0.0

    def key_count(self, link: Link) -> int:
        return len(self._wanted[link].hashes)

    def key_sizes(self) -> tuple[str, np.ndarray]:
        """The key with the most values, and how many rows each of them has."""
        keys = self._question.keys
        sizes = {key: np.unique(key_hashes(self.rows[key], key), return_counts=True)[1] for key in keys}
        return max(sizes.items(), key=lambda item: len(item[1]))

    def ages(self, link: Link) -> range:
        """The ranges of age that fit. The future goes first, since only a check for leaks reads it."""
        counts, budget = self.counts.get(link, np.zeros(_RANGES)), self._budget(link)
        if counts.sum() <= budget:
            return range(_RANGES)
        return range(1, 1 + int(np.searchsorted(np.cumsum(counts[1:]), budget, "right")))

    def reach(self, link: Link) -> int | None:
        ages = self.ages(link)
        if ages.stop == _RANGES:
            return None
        types = self._tables[link.table].types
        rest_of_day = DAY * SECOND * any(types[name] == "date" for name in link.table._time_columns)
        return _oldest(ages) - int(self.times[-1] - self.times[0]) - self._question.delay_length - rest_of_day

    def read(self, table: EventTable, links: Sequence[Link]) -> Columns:
        wanted = [replace(self._wanted[link], ages=self.ages(link)) for link in links]
        scan = self._tables[table]
        return _stacked(scan.run(partial(_read_events, self._clock(table), wanted)), scan.types)

    def _count(self, keys: Mapping[Link, pa.Array]) -> None:
        for link, values in keys.items():
            self._wanted[link] = _Wanted(link.theirs, np.unique(key_hashes(values.drop_null(), link.own)))
        for table in dict.fromkeys(link.table for link in keys):
            links = [link for link in keys if link.table == table]
            work = partial(_count_events, self._clock(table), [self._wanted[link] for link in links])
            parts = self._tables[table].run(work)
            for number, link in enumerate(links):
                self.counts[link] = sum((part[str(number)].to_numpy() for part in parts), np.zeros(_RANGES, np.int64))

    def _budget(self, link: Link) -> int:
        return min(MAX_EVENTS, _MAX_CELLS // len(self._tables[link.table].types))

    def _clock(self, table: EventTable) -> "_Clock":
        return _Clock(table._time_columns, self._question.time_unit, int(self.times[-1]))


def _by_time(draw: _Draw, chosen: RowFilter, links: Sequence[Link]) -> RowFilter:
    """Only the rows in the second half of the period that these links have events for, unless that leaves too few."""
    end = int(draw.times[-1])
    middles = [end - _oldest(ages) // 2 for link in links if (ages := draw.ages(link)).stop < _RANGES]
    least = min(_MIN_ROWS_OF_PERIOD, draw.total / 4)
    starts = [start for start in middles if np.mean(draw.times > start) * draw.total >= max(least, 2 * MIN_ROWS)]
    return replace(chosen, start=max([chosen.start, *starts]))


def _by_key(draw: _Draw, chosen: RowFilter, links: Sequence[Link]) -> RowFilter:
    """Only so many values of the finest key that these links' events fit, but not too few.

    The draw may have met only some of the table's values. Their number in all is estimated from how many it met once
    and twice, as species are counted (Chao's estimator).
    """
    excess = max(map(draw.excess, links), default=0)
    if excess <= 1:
        return chosen
    key, sizes = draw.key_sizes()
    once, twice = int(np.sum(sizes == 1)), int(np.sum(sizes == 2))
    unmet = min(once * (once - 1) / (2 * (twice + 1)), once * (draw.total / len(draw.times) - 1))
    share = max(0.85 * len(sizes) / excess, _MIN_KEYS) / (len(sizes) + unmet)
    return replace(chosen, key=key, key_share=share) if share < 1 else chosen


def _class_rates(classes: Mapping[int, int], most: int) -> dict[int, float]:
    """The chance of each class's rows. All get equal parts of `most`, and the others share what a rare one leaves."""
    rates, left = {}, float(most)
    for number, (class_, count) in enumerate(sorted(classes.items(), key=lambda item: item[::-1])):
        taken = min(count, left / (len(classes) - number))
        rates[class_], left = taken / count, left - taken
    return rates


@dataclass(frozen=True)
class _Clock:
    columns: Sequence[str]
    unit: str | None
    end: int  # The last row's time.

    def age_ranges(self, events: Columns) -> np.ndarray:
        """The range of each event's age. With no time, that is the last."""
        ages = (self.end - times_of(events, self.columns, self.unit)).astype(np.float64)
        return np.where(ages < 0, 0, 1 + _RANGES_PER_DOUBLING * np.log2(np.maximum(ages, 1))).astype(np.int64)


def _oldest(ages: range) -> int:
    """Every younger event is in these ranges."""
    return int(2 ** ((ages.stop - 1) / _RANGES_PER_DOUBLING) * (1 - 1e-9)) if ages.stop < _RANGES - 32 else 0


def _count_classes(chosen: RowFilter, batches: Iterable[Columns]) -> Columns:
    """If there are too many classes, all the rows count as the class -1."""
    classes: Counter[int] = Counter()
    for batch in batches:
        found, counts = np.unique(_classes(chosen.apply(batch), chosen), return_counts=True)
        classes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        if len(classes) > _MOST_CLASSES:
            classes = Counter({-1: classes.total()})
    return {"class": pa.array(list(classes), pa.int64()), "rows": pa.array(list(classes.values()), pa.int64())}


def _classes(columns: Columns, chosen: RowFilter) -> np.ndarray:
    return (row_hashes({chosen.label: columns[chosen.label]}) >> np.uint64(1)).astype(np.int64)


def _draw(chosen: RowFilter, rates: Mapping[int, float], other_rate: float, batches: Iterable[Columns]) -> Columns:
    parts = []
    for batch in batches:
        columns = chosen.apply(batch)
        classes = _classes(columns, chosen)
        chances = np.full(len(classes), other_rate)
        for class_, rate in rates.items():
            chances[classes == class_] = rate
        parts.append(_filtered(columns, row_hashes(columns) / 2.0**64 <= chances))
    return _stacked(parts, parts[0] if parts else ())


def _count_events(clock: _Clock, wanted: Sequence[_Wanted], batches: Iterable[Columns]) -> Columns:
    counts = np.zeros((len(wanted), _RANGES), np.int64)
    for batch in batches:
        ages = clock.age_ranges(batch)
        for of_link, own in zip(counts, wanted, strict=True):
            of_link += np.bincount(ages[_has_key(batch, own)], minlength=_RANGES)
    return {str(number): pa.array(of_link) for number, of_link in enumerate(counts)}


def _read_events(clock: _Clock, wanted: Sequence[_Wanted], batches: Iterable[Columns]) -> Columns:
    parts = []
    for batch in batches:
        ages = clock.age_ranges(batch)
        is_kept = np.zeros(len(ages), bool)
        for own in wanted:
            is_kept |= _has_key(batch, own) & (own.ages.start <= ages) & (ages < own.ages.stop)
        parts.append(_filtered(batch, is_kept))
    return _stacked(parts, parts[0] if parts else ())


def _has_key(events: Columns, wanted: _Wanted) -> np.ndarray:
    """Two keys may share a hash. That only adds events that no row looks up."""
    values = events[wanted.column]
    keys, codes = read_keys(values, wanted.column)
    return np.isin(murmur3(keys), wanted.hashes)[codes] & ~null_mask(values)


def times_of(columns: Mapping[str, pa.Array], names: Sequence[str], unit: str | None) -> np.ndarray:
    """The latest of each row's times in these columns, in microseconds. With none, it is `ALWAYS`."""
    table = LocalTable(columns, (), None)
    return np.max([np.full(table.length, ALWAYS), *(table.microseconds(name, unit, ALWAYS) for name in names)], axis=0)


def key_hashes(values: pa.Array, name: str) -> np.ndarray:
    """32 bits for each value. The key 7 has the same as an integer, a float and text."""
    keys, codes = read_keys(values, name)
    return np.where(null_mask(values), 0, murmur3(keys)[codes])


def row_hashes(columns: Columns) -> np.ndarray:
    """64 bits for each row, from all its values. A number's width and a time's precision play no part."""
    state = np.zeros(len(next(iter(columns.values()))), np.uint64)
    for name in sorted(columns):
        values = columns[name]
        kind = family(type_name(values.type))
        if kind == "time":
            bits = times_of(columns, [name], None).view(np.uint64)
        elif kind in ("number", "bool", "duration"):
            bits = (read_numbers(values, name).astype(np.float64) + 0.0).view(np.uint64)
        else:
            bits = key_hashes(values, name).astype(np.uint64) if kind == "text" else np.zeros_like(state)
        state = state + np.where(null_mask(values), np.uint64(0), bits) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:  # SplitMix64's mixing.
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state


def _filtered(columns: Columns, is_kept: np.ndarray) -> Columns:
    mask = pa.array(is_kept)
    return {name: values.filter(mask) for name, values in columns.items()}


def _stacked(parts: Sequence[Columns], names: Iterable[str]) -> Columns:
    """A part with no batch has no columns."""
    return {name: joined(name, [part[name] for part in parts if part] or [pa.nulls(0)]) for name in names}
