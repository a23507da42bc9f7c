"""`Summary`: the state of the window functions for some events, which merges with that of later events.

`Series.summarise` gives the summaries of any spans of events, at a cost that does not depend on their lengths. Merging
the summaries of two neighbouring spans gives that of the whole, to the last bit. So a window can be put together from
pieces: the chunks of a long key, or the periods of a store.

`distinct` has no state of a fixed size. Its own is `LastSeen`.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.events.durations import SECOND
from sparkfeat.events.exact import Exact
from sparkfeat.events.timeline import value_codes, without_negative_zero

_NEVER = -(2**62 + 2**61)  # The latest time, and the latest epoch, of no events.
_EPOCH = 120  # Half-lives.
_TOP_LEVEL = 6  # Of the table in `_extremes`.

# The fields of a `Summary` that each function needs, besides the count and the last time.
_FIELDS = {
    "sum": ["total"],
    "mean": ["total"],
    "ratio": ["total"],
    "std": ["total", "squares"],
    "min": ["least"],
    "max": ["greatest"],
    "last": ["last"],
    "decayed_sum": ["decayed"],
    "decayed_mean": ["decayed", "weights"],
}


def fields_of(functions: Collection[str]) -> frozenset[str]:
    return frozenset(itertools.chain.from_iterable(_FIELDS.get(function, ()) for function in functions))


@dataclass(frozen=True)
class Decayed:
    """A sum of values whose weights halve with each half-life.

    Time is cut into epochs of 120 half-lives, and each event is weighted as at the end of its own epoch. That weight
    never changes, so the sums can be exact. The state has those of the latest epoch with an event, and of the epoch
    before it. An older event has less than 2^-120 of the latest one's weight, and is dropped.
    """

    epochs: np.ndarray
    latest: Exact
    previous: Exact

    def merge(self, other: "Decayed") -> "Decayed":
        epochs = np.maximum(self.epochs, other.epochs)
        latest = previous = Exact({})
        for side in (self, other):
            behind = epochs - side.epochs
            latest += side.latest.times(behind == 0)
            previous += side.previous.times(behind == 0) + side.latest.times(behind == 1)
        return Decayed(epochs, latest, previous)

    def at_end_of_epoch(self, length: int) -> np.ndarray:
        return self.latest.rounded(length) + self.previous.rounded(length) * 2.0**-_EPOCH

    def at(self, times: np.ndarray, half_life: int) -> np.ndarray:
        half_lives, rest = np.divmod(times, half_life)
        ends = (np.maximum(self.epochs, _NEVER // _EPOCH) + 1) * _EPOCH
        exponents = (ends - half_lives).clip(-4000, _EPOCH).astype(np.int32)
        return np.ldexp(self.at_end_of_epoch(len(times)) * np.exp2(-rest / half_life), exponents)


@dataclass(frozen=True)
class Summary:
    """One summary for each row. A single one stands for any number of rows. A field that nothing needs is None."""

    count: np.ndarray
    last_time: np.ndarray  # When the last event became known.
    total: Exact | None = None
    squares: Exact | None = None
    least: np.ndarray | None = None
    greatest: np.ndarray | None = None
    last: pa.Array | None = None
    decayed: Decayed | None = None
    weights: Decayed | None = None

    def merge(self, later: "Summary") -> "Summary":
        """The summary of these events and some others. Of two with the same time, the other one is the later."""

        def last(earlier: pa.Array, other: pa.Array) -> pa.Array:
            indices = np.where(
                later.last_time >= self.last_time, len(earlier) + np.arange(len(other)), np.arange(len(earlier))
            )
            return pa.concat_arrays([earlier, other]).take(indices)

        merges = {
            "count": np.add,
            "total": Exact.__add__,
            "squares": Exact.__add__,
            "least": np.minimum,
            "greatest": np.maximum,
            "last": last,
            "last_time": np.maximum,
            "decayed": Decayed.merge,
            "weights": Decayed.merge,
        }
        merged = {}
        for name, merge in merges.items():
            if getattr(self, name) is not None:
                merged[name] = merge(getattr(self, name), getattr(later, name))  # type: ignore[operator]
        return Summary(**merged)

    def result(
        self, function: str, times: np.ndarray, own: pa.Array | None, half_life: int | None
    ) -> np.ndarray | pa.Array:
        """For rows with these times, and for a ratio these values of their own. NaN stands for null."""
        if function == "count":
            return self.count
        if function == "last":
            return self.last
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return self._numbers(function, times, own, half_life) + self._nan_if_empty

    def _numbers(self, function: str, times: np.ndarray, own: pa.Array | None, half_life: int | None) -> np.ndarray:
        match function, self:
            case "sum", _:
                return self._sums
            case "mean", _:
                return self._sums / self.count
            case "ratio", _:
                ratios = read_numbers(own, "") / (self._sums / self.count)
                return np.where(np.isfinite(ratios), ratios, np.nan)
            case "std", Summary(total=Exact() as total, squares=Exact() as squares):
                # n times the sum of squares, less the square of the sum, is n (n - 1) times the variance.
                total = total.carried()
                scatter = squares.carried().times(self.count) + (total * total).carried().times(-1)
                return scatter.square_root_over(self.count * (self.count - 1.0))
            case ("min", Summary(least=np.ndarray() as extremes)) | ("max", Summary(greatest=np.ndarray() as extremes)):
                return extremes
            case "time_since_last", _:
                return (times - self.last_time) / SECOND
            case "decayed_sum", Summary(decayed=Decayed() as decayed) if half_life:
                return decayed.at(times, half_life)
            case "decayed_mean", Summary(decayed=Decayed() as decayed, weights=Decayed() as weights):
                return decayed.at_end_of_epoch(len(times)) / weights.at_end_of_epoch(len(times))
        raise AssertionError(f"This summary was not made for {function!r}.")

    @cached_property
    def _sums(self) -> np.ndarray:
        assert self.total is not None
        return self.total.rounded(len(self.count))

    @cached_property
    def _nan_if_empty(self) -> np.ndarray:
        return np.where(self.count > 0, 0.0, np.nan)


class Series:
    """The events of a timeline whose value counts: it is not null, and if it is a number it is finite.

    Args:
        known_at: When each event became known.
        values: Their values, or None if every event counts.
        fields: Those that its summaries have.
    """

    def __init__(
        self, known_at: np.ndarray, values: pa.Array | None, fields: frozenset[str], half_life: int | None
    ) -> None:
        self._fields = fields
        self._half_life = half_life
        self._counted_before = None  # For each event of the timeline, how many of the series precede it.
        if values is not None and not (counts := _counts(values)).all():
            self._counted_before = np.append(0, np.cumsum(counts))
            known_at, values = known_at[counts], values.filter(pa.array(counts))
        self._known_at = known_at
        self.values = values

    def indices(self, places: np.ndarray) -> np.ndarray:
        """From places in the timeline to those in the series."""
        return places if self._counted_before is None else self._counted_before.take(places)

    def places(self) -> np.ndarray:
        """Where its events are in the timeline."""
        if self._counted_before is None:
            return np.arange(len(self._known_at))
        return np.flatnonzero(np.diff(self._counted_before))

    def summarise(self, starts: np.ndarray, stops: np.ndarray) -> Summary:
        """Of the events of the timeline from each start up to its stop."""
        starts, stops = self.indices(starts), self.indices(stops)
        is_empty = starts == stops
        found: dict[str, object] = {}
        if "total" in self._fields:
            found["total"] = self._running_total.between(starts, stops)
        if "squares" in self._fields:
            found["squares"] = self._running_squares.between(starts, stops)
        if "least" in self._fields or "greatest" in self._fields:
            cover = _Cover(len(self._known_at), starts, stops)
            for name in self._fields & {"least", "greatest"}:
                found[name] = self._extremes[name].over(cover)
        if "last" in self._fields:
            found["last"] = self._present.take(pa.array(stops - 1, mask=is_empty))
        for name in self._fields & {"decayed", "weights"}:
            found[name] = self._decayed(name, starts, stops)
        last_time = np.where(is_empty, _NEVER, self._time_before.take(stops))
        return Summary(self._count(starts, stops), last_time, **found)  # type: ignore[arg-type]

    def _count(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return stops - starts

    @cached_property
    def _time_before(self) -> np.ndarray:
        return np.append(_NEVER, self._known_at)

    @property
    def _present(self) -> pa.Array:
        assert self.values is not None, "Only the functions that need no column go without one."
        return self.values

    @cached_property
    def _numbers(self) -> np.ndarray:
        return read_numbers(self._present, "") + 0.0  # -0.0 becomes 0.0, or a minimum would depend on the order.

    @cached_property
    def _digits(self) -> Exact:
        return Exact.of(self._numbers)

    @cached_property
    def _running_total(self) -> Exact:
        return self._digits.running()

    @cached_property
    def _running_squares(self) -> Exact:
        return (self._digits * self._digits).carried().running()

    @cached_property
    def _extremes(self) -> dict[str, "_Extremes"]:
        ways = {"least": (np.minimum, np.inf), "greatest": (np.maximum, -np.inf)}
        return {name: _Extremes(self._values_for(name), *ways[name]) for name in self._fields & ways.keys()}

    def _values_for(self, name: str) -> np.ndarray:
        return self._numbers

    @cached_property
    def _running_decayed(self) -> dict[str, Exact]:
        assert self._half_life is not None
        half_lives, rest = np.divmod(self._known_at, self._half_life)
        weights = np.ldexp(np.exp2(rest / self._half_life), (half_lives % _EPOCH - _EPOCH).astype(np.int32))
        terms = {"decayed": weights * self._numbers, "weights": weights}
        return {name: Exact.of(terms[name]).running() for name in self._fields & terms.keys()}

    @cached_property
    def _epochs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each stop, the epoch of the event before it, and the index at which that epoch's events start."""
        assert self._half_life is not None
        epochs = np.append(_NEVER, self._known_at // self._half_life // _EPOCH)
        is_new = epochs[1:] != epochs[:-1]
        return epochs, np.append(0, np.maximum.accumulate(np.arange(len(is_new)) * is_new))

    def _decayed(self, name: str, starts: np.ndarray, stops: np.ndarray) -> Decayed:
        epochs, epoch_starts = self._epochs
        latest = np.where(stops > starts, epochs[stops], _NEVER)
        middles = np.maximum(epoch_starts[stops], starts)
        firsts = np.where(epochs[middles] == latest - 1, np.maximum(epoch_starts[middles], starts), middles)
        running = self._running_decayed[name]
        previous = running.between(firsts, middles) + self._brought_along(name, middles, stops)
        return Decayed(latest, running.between(middles, stops), previous)

    def _brought_along(self, name: str, starts: np.ndarray, stops: np.ndarray) -> Exact:
        """What these events of one epoch hold of the epoch before it."""
        return Exact({})


class SummarySeries(Series):
    """The summaries of blocks of events, in order. `summarise` merges those of each span, all in one step.

    Args:
        counts: Which blocks of the timeline have a summary here. None of those is empty.
    """

    def __init__(self, counts: np.ndarray, blocks: Summary, fields: frozenset[str], half_life: int | None) -> None:
        super().__init__(blocks.last_time, None, fields, half_life)
        self._counted_before = np.append(0, np.cumsum(counts))
        self._blocks: Any = blocks
        self.values = blocks.last

    def _count(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        running = np.append(0, np.cumsum(self._blocks.count))
        return running[stops] - running[starts]

    @cached_property
    def _running_total(self) -> Exact:
        return self._blocks.total.running()

    @cached_property
    def _running_squares(self) -> Exact:
        return self._blocks.squares.running()

    def _values_for(self, name: str) -> np.ndarray:
        return getattr(self._blocks, name)

    @cached_property
    def _running_decayed(self) -> dict[str, Exact]:
        return {name: getattr(self._blocks, name).latest.running() for name in self._fields & {"decayed", "weights"}}

    def _brought_along(self, name: str, starts: np.ndarray, stops: np.ndarray) -> Exact:
        return getattr(self._blocks, name).previous.running().between(starts, stops)


def _counts(values: pa.Array) -> np.ndarray:
    return as_mask(pc.is_finite(values) if pa.types.is_floating(values.type) else values.is_valid())


class _Cover:
    """Covers each span with two runs of 2^level values, which may overlap: for 6 values, the first 4 and the last 4.

    A run has at most 64 values. The middle of a longer span is whole blocks of 64, which are covered in the same way.
    """

    def __init__(self, length: int, starts: np.ndarray, stops: np.ndarray) -> None:
        counts = stops - starts
        levels = np.minimum(np.frexp(counts)[1], _TOP_LEVEL + 1).astype(np.int64)  # One up, and 0 for an empty span.
        self.levels = int(levels.max(initial=0))
        rows = levels * (length + 1)
        self.firsts = rows + starts
        self.lasts = rows + stops - ((1 << levels) >> 1)
        self.long = np.flatnonzero(counts > 2 << _TOP_LEVEL)
        if len(self.long):
            block_starts = -(-starts[self.long] >> _TOP_LEVEL)
            self.middles = _Cover(length >> _TOP_LEVEL, block_starts, stops[self.long] >> _TOP_LEVEL)


class _Extremes:
    """The least, or the greatest, of every run of 0, 1, 2, 4 and so on values. Each level comes from the one below."""

    def __init__(self, values: np.ndarray, better: np.ufunc, worst: float) -> None:
        self._length, self._better, self._worst = len(values), better, worst
        self._values = values
        self._levels = 0
        self._blocks: _Extremes | None = None

    def over(self, cover: _Cover) -> np.ndarray:
        self._fill(cover.levels)
        extremes = self._better(self._table.take(cover.firsts), self._table.take(cover.lasts))
        if len(cover.long):
            if self._blocks is None:
                block = 1 << _TOP_LEVEL
                whole_blocks = self._table[-1, ::block][: self._length // block]
                self._blocks = _Extremes(whole_blocks, self._better, self._worst)
            extremes[cover.long] = self._better(extremes[cover.long], self._blocks.over(cover.middles))
        return extremes

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.empty((_TOP_LEVEL + 2, self._length + 1))
        table[0] = self._worst
        return table

    def _fill(self, levels: int) -> None:
        for level in range(self._levels + 1, levels + 1):
            half = (1 << level) >> 2
            runs = self._length + 1 - (1 << (level - 1))
            below = self._table[level - 1]
            if level == 1:
                self._table[1, :-1] = self._values
            else:
                self._better(below[:runs], below[half : half + runs], out=self._table[level, :runs])
            self._levels = level


@dataclass(frozen=True)
class LastSeen:
    """The state of `distinct`: each value, and the number of the last event that had it. The numbers ascend."""

    values: pa.Array
    numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, values: pa.Array, numbers: np.ndarray) -> "LastSeen":
        earlier, _ = repeats(values)
        is_last = np.ones(len(values), bool)
        is_last[earlier] = False
        return cls(values, numbers).where(is_last)

    def where(self, mask: np.ndarray) -> "LastSeen":
        return self if mask.all() else LastSeen(self.values.filter(pa.array(mask)), self.numbers[mask])

    def among(self, values: pa.Array) -> np.ndarray:
        """Which of its values are among these."""
        if not len(self.values) or not len(values):
            return np.zeros(len(self.values), bool)
        return as_mask(pc.is_in(without_negative_zero(self.values), value_set=without_negative_zero(values)))

    def merge(self, later: "LastSeen") -> "LastSeen":
        kept = self.where(~self.among(later.values))
        return LastSeen(pa.concat_arrays([kept.values, later.values]), np.concatenate([kept.numbers, later.numbers]))


def repeats(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each pair of equal values that have no third between them: the earlier ones, and the later."""
    packed = value_codes(values).astype(np.int64) << 32 | np.arange(len(values))
    packed.sort()
    is_repeat = packed[1:] >> 32 == packed[:-1] >> 32
    return packed[:-1][is_repeat] & 0xFFFFFFFF, packed[1:][is_repeat] & 0xFFFFFFFF


def count_distinct(pairs: tuple[np.ndarray, np.ndarray], starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """How many distinct values each span has: its length, less the `repeats` that lie wholly inside it.

    The starts and the stops ascend, so the spans that hold a pair are neighbours. They go from the first that stops
    after its later value, to the last that starts at or before its earlier one.
    """
    earlier, later = pairs
    size = int(later.max(initial=0)) + 1
    first = np.cumsum(np.bincount(stops, minlength=size))[later]
    beyond = np.cumsum(np.bincount(starts, minlength=size))[earlier]
    is_held = first < beyond
    bins = len(starts) + 1
    changes = np.bincount(first[is_held], minlength=bins) - np.bincount(beyond[is_held], minlength=bins)
    return stops - starts - np.cumsum(changes[:-1])
