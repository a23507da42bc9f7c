"""What an `add` and a `trim` change in the entries of one feed. Each works on all the keys of a transaction at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import list_offsets
from sparkfeat.events.kernels import ClashError, Latest
from sparkfeat.events.timeline import Timeline, sort_order
from sparkfeat.store.databases import Changes, Get
from sparkfeat.store.feeds import COPY, SIZE, StoredFeed
from sparkfeat.store.records import note_of

_SHORT_TAIL = 100  # Events. A tail or a block may always have so many.
_MOST_OPENED = 1_000_000  # Events of blocks, in one transaction.
_NEW = "\0new"


class TooManyBlocksError(Exception):
    """The events are late for more blocks than one transaction should hold. The caller gives fewer at a time."""


class NewClashError(Exception):
    """A `ClashError` whose `event` is an index into the new events."""

    def __init__(self, clash: ClashError, event: int) -> None:
        self.clash, self.event = clash, event


def add_events(feed: StoredFeed, get: Get, keys: Sequence[bytes], new: Timeline, rivals: Sequence[int] = ()) -> Changes:
    """The groups of `new` are indices into `keys`, and each key has an event. `rivals` are as in `write_chunk`."""
    stored_tails = get(feed.tail_names(keys))
    tails = feed.read_events(stored_tails)
    in_blocks = np.array(list(map(note_of, stored_tails)), np.int64)
    in_tails = np.bincount(tails.groups, minlength=len(keys)) + np.bincount(new.groups, minlength=len(keys))
    most = np.maximum(_SHORT_TAIL, np.sqrt(in_blocks + in_tails)).astype(np.int64)

    # The index is read only for a key whose blocks may change.
    is_late = tails.before(new.groups, new.times + 1) == tails.group_starts(new.groups)
    changes_blocks = in_tails > most
    changes_blocks[new.groups[is_late]] = True
    indexed = np.flatnonzero(changes_blocks & (in_blocks > 0))
    index = feed.read_index(get(feed.index_names([keys[group] for group in indexed.tolist()])), indexed)
    is_opened = np.isin(np.arange(len(index)), _homes(index, new))
    opened = index.where(is_opened)
    if len(new) > 1 and len(opened) > 1 and opened.columns[SIZE].to_numpy().sum() > _MOST_OPENED:
        raise TooManyBlocksError
    opened_names = feed.block_names(keys, opened)
    stored_blocks = get(opened_names)
    if None in stored_blocks:
        raise ValueError("a block is missing")
    blocks = feed.read_events(stored_blocks, opened.groups)

    events = _merged(feed, [blocks, tails], new, rivals)
    pieces = _Pieces.of(events, _homes(index, events), len(index), most)
    records = feed.event_records(events)
    changes: dict[bytes, bytes | None] = dict.fromkeys(opened_names)
    if not pieces.is_tail.all():
        starts, stops = pieces.starts[~pieces.is_tail], pieces.stops[~pieces.is_tail]
        made = feed.summarise(events, starts, stops)
        changes |= zip(feed.block_names(keys, made), records.values(starts, stops), strict=True)
        changed = np.unique(made.groups)
        kept = index.where(~is_opened & np.isin(index.groups, changed))
        changes |= _index_changes(feed, keys, _sorted([kept, made]), changed, in_blocks)

    # A key whose last events went into a block keeps an empty tail, by which `trim` finds it.
    starts, stops = np.zeros((2, len(keys)), np.int64)
    with_tail = events.groups[pieces.starts[pieces.is_tail]]
    starts[with_tail], stops[with_tail] = pieces.starts[pieces.is_tail], pieces.stops[pieces.is_tail]
    return changes | dict(zip(feed.tail_names(keys), records.values(starts, stops, in_blocks), strict=True))


def _homes(index: Timeline, events: Timeline) -> np.ndarray:
    """For each event, the first block of its key that does not end before it. After the blocks' numbers come tails'."""
    blocks = index.before(events.groups, events.times)
    has_block = np.append(index.groups, -1)[blocks] == events.groups
    return np.where(has_block, blocks, len(index) + events.groups)


def _merged(feed: StoredFeed, stored: Sequence[Timeline], new: Timeline, rivals: Sequence[int]) -> Timeline:
    """All the events in order, each once. It refuses two that nothing orders."""
    parts = [*stored, new]
    origins = np.concatenate([*(np.full(len(part), -1) for part in stored), np.arange(len(new))])
    events = _sorted(parts, origins)
    if not events.is_tied.any():
        return events
    _refuse_rivals(feed, events, rivals)
    ties = events.ties([COPY, *feed.feed.columns])
    is_kept = np.ones(len(events), bool)
    is_kept[ties.events[ties.is_like_previous[-1]]] = False
    once = events.where(is_kept)
    try:
        feed.lookup.require_order(once)
        feed.lookup.without_repeats(once.select(feed.feed.columns))
    except ClashError as clash:
        is_alike = (once.groups == once.groups[clash.event]) & (once.times == once.times[clash.event])
        origins = once.columns[_NEW].to_numpy()
        event = origins[clash.event] if origins[clash.event] >= 0 else origins[is_alike].max()
        raise NewClashError(clash, int(event)) from None
    return once


def _refuse_rivals(feed: StoredFeed, events: Timeline, rivals: Sequence[int]) -> None:
    origins, signs = events.columns[_NEW].to_numpy(), np.sign(events.columns[COPY].to_numpy())
    is_rival = (origins < 0) & np.isin(signs, rivals)
    if not is_rival.any():
        return
    ties = events.ties(feed.feed.columns)
    is_repeat = ties.is_like_previous[-1] if feed.feed.columns else events.is_tied[ties.places]
    equals = np.cumsum(~is_repeat)  # Equal events share a number.
    is_new = (origins[ties.events] >= 0) & (signs[ties.events] != 0)
    refused = ties.events[is_new & np.isin(equals, equals[is_rival[ties.events]])]
    if len(refused):
        message = (
            f"The store has the event with \0 of the table {feed.feed.table.name!r} already, from another stream, "
            "backfill or add. With no id, that may be the same event or a second one. Give the EventTable an id, or "
            "filter by time so that the two do not overlap."
        )
        raise NewClashError(ClashError(message, int(refused[0])), int(origins[refused[0]]))


def _sorted(parts: Sequence[Timeline], origins: np.ndarray | None = None) -> Timeline:
    columns = {name: pa.concat_arrays([part.columns[name] for part in parts]) for name in parts[0].columns}
    if origins is not None:
        columns[_NEW] = pa.array(origins)
    groups, times = (np.concatenate([getattr(part, name) for part in parts]) for name in ("groups", "times"))
    return Timeline(groups, times, columns).take(sort_order(groups, times))


@dataclass(frozen=True)
class _Pieces:
    """The spans of some events that become blocks and tails."""

    starts: np.ndarray
    stops: np.ndarray
    is_tail: np.ndarray

    @classmethod
    def of(cls, events: Timeline, homes: np.ndarray, block_count: int, most: np.ndarray) -> "_Pieces":
        """A home with more than its key's `most` events is cut evenly. The events of one time stay together."""
        runs = np.flatnonzero(~events.is_tied)
        run_sizes = np.diff(runs, append=len(events))
        homes, most = homes[runs], most[events.groups[runs]]
        starts_home = np.append(True, homes[1:] != homes[:-1])
        home_starts = runs[starts_home]
        home_of_run = np.cumsum(starts_home) - 1
        sizes = np.diff(home_starts, append=len(events))[home_of_run]
        numbers = (runs - home_starts[home_of_run]) * ((sizes - 1) // most + 1) // sizes
        # A run that is too long for a block has one to itself, which no window can then start inside.
        is_long = run_sizes > most
        starts_piece = starts_home | is_long | np.append(False, (numbers[1:] != numbers[:-1]) | is_long[:-1])
        ends_home = np.append(starts_home[starts_piece][1:], True)
        is_tail = ends_home & (homes[starts_piece] >= block_count) & ~is_long[starts_piece]
        starts = runs[starts_piece]
        return cls(starts, np.append(starts[1:], len(events)), is_tail)


def _index_changes(
    feed: StoredFeed, keys: Sequence[bytes], index: Timeline, groups: np.ndarray, in_blocks: np.ndarray
) -> dict[bytes, bytes | None]:
    """The new indexes of these groups. It also puts their new numbers of events into `in_blocks`."""
    starts, stops = np.searchsorted(index.groups, groups), np.searchsorted(index.groups, groups + 1)
    events_before = list_offsets(index.columns[SIZE].to_numpy())
    in_blocks[groups] = events_before[stops] - events_before[starts]
    values = feed.index_records(index).values(starts, stops)
    names = feed.index_names([keys[group] for group in groups])
    return {name: value if count else None for name, value, count in zip(names, values, stops - starts, strict=True)}


def trim_events(feed: StoredFeed, get: Get, keys: Sequence[bytes], before: int) -> Changes:
    """Drops the blocks, and the events of tails, that no row can see whose time is `before` or later."""
    stored_tails = get(feed.tail_names(keys))
    tails, index = feed.read_events(stored_tails), feed.read_index(get(feed.index_names(keys)))
    # Each time of a tail is taken for a block of its own.
    runs = np.flatnonzero(~tails.is_tied)
    units = _sorted([index, feed.summarise(tails, runs, np.append(runs[1:], len(tails))[: len(runs)])])
    earliest = _earliest_needed(feed, units, len(keys), before)

    keeps_block, keeps_event = index.times >= earliest[index.groups], tails.times >= earliest[tails.groups]
    changes: dict[bytes, bytes | None] = dict.fromkeys(feed.block_names(keys, index.where(~keeps_block)))
    in_blocks = np.array(list(map(note_of, stored_tails)), np.int64)
    if not keeps_block.all():
        changes |= _index_changes(
            feed, keys, index.where(keeps_block), np.unique(index.groups[~keeps_block]), in_blocks
        )

    groups = np.union1d(index.groups[~keeps_block], tails.groups[~keeps_event])
    tails = tails.where(keeps_event)
    starts, stops = np.searchsorted(tails.groups, groups), np.searchsorted(tails.groups, groups + 1)
    values = feed.event_records(tails).values(starts, stops, in_blocks[groups])
    is_left = (stops > starts) | (in_blocks[groups] > 0)
    names = feed.tail_names([keys[group] for group in groups])
    return changes | {name: value if left else None for name, value, left in zip(names, values, is_left, strict=True)}


def _earliest_needed(feed: StoredFeed, index: Timeline, key_count: int, before: int) -> np.ndarray:
    """For each key, the time before which nothing is needed. An event that comes later can only raise it."""
    groups = np.arange(key_count)
    earliest = np.full(key_count, before)
    stops, firsts = index.before(groups, earliest), index.group_starts(groups)
    for number, kernel in enumerate(feed.lookup.kernels):
        for window in [kernel.max_length] if isinstance(kernel, Latest) else kernel.windows:
            if window == "all":
                return np.full(key_count, np.iinfo(np.int64).min)
            if isinstance(window, int):
                counts = list_offsets(feed.wanted(index, number))
                starts = np.maximum(np.searchsorted(counts, counts[stops] - window, side="right") - 1, firsts)
                needed = np.where(starts < stops, np.append(index.times, 0)[starts], before)
            else:
                assert not isinstance(kernel, Latest)
                needed = np.full(key_count, before - kernel.durations[window])
            earliest = np.minimum(earliest, needed)
    return earliest
