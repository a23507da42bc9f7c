"""`Timeline`: rows or events in the order of their keys and then of their times.

The events that a row sees are one span of a timeline, which a binary search finds. Spans never go backwards from one
row to the next, and the kernels rely on that.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask


@dataclass
class Timeline:
    """The keys are numbered from 0, and called groups. An event's time is where its feed placed it."""

    groups: np.ndarray
    times: np.ndarray
    columns: Mapping[str, pa.Array]  # They hold no NaN, and no dictionary.

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def of_one_key(cls, times: np.ndarray, columns: Mapping[str, pa.Array]) -> "Timeline":
        return cls(np.broadcast_to(np.int64(0), len(times)), times, columns)

    def before(self, groups: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each pair, how many events are of an earlier group, or of that group and an earlier time."""
        if not len(self):
            return np.zeros(len(times), np.int64)
        pack, packed = self._packing
        # A later group than any here is packed as the next one, which has room.
        return np.searchsorted(packed, pack(np.minimum(groups, self.groups[-1] + 1), times))

    def group_starts(self, groups: np.ndarray) -> np.ndarray:
        sizes = np.bincount(self.groups, minlength=groups.max(initial=0) + 1)
        return (np.cumsum(sizes) - sizes)[groups]

    def take(self, indices: np.ndarray) -> "Timeline":
        columns = {name: values.take(indices) for name, values in self.columns.items()}
        return Timeline(self.groups[indices], self.times[indices], columns)

    def where(self, mask: np.ndarray) -> "Timeline":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def select(self, names: Sequence[str]) -> "Timeline":
        return self._with_columns({name: self.columns[name] for name in names})

    def then(self, later: "Timeline") -> "Timeline":
        """Both must be of one key."""
        columns = {name: pa.concat_arrays([values, later.columns[name]]) for name, values in self.columns.items()}
        return Timeline.of_one_key(np.concatenate([self.times, later.times]), columns)

    @cached_property
    def is_tied(self) -> np.ndarray:
        """Which events have the key and the time of the one before them."""
        is_tied = np.zeros(len(self), bool)
        is_tied[1:] = (self.times[1:] == self.times[:-1]) & (self.groups[1:] == self.groups[:-1])
        return is_tied

    def ties(self, names: Sequence[str]) -> "Ties":
        """Sorts the events of each key and time by these columns, with nulls first."""
        is_tied = self.is_tied
        places = np.flatnonzero(is_tied | np.append(is_tied[1:], False)[: len(self)])
        runs = np.cumsum(~is_tied[places])
        ranks = np.array([runs, *(_ranks(self.columns[name].take(places)) for name in names)])
        order = np.lexsort(ranks[::-1])
        ranks = ranks[:, order]
        is_like_previous = np.zeros(ranks.shape, bool)
        is_like_previous[:, 1:] = np.logical_and.accumulate(ranks[:, 1:] == ranks[:, :-1])
        return Ties(places, places[order], is_like_previous[1:])

    def ordered_by(self, names: Sequence[str]) -> "Timeline":
        """The same events, with those of one key and time in the order of these columns."""
        if not names or not self.is_tied.any():
            return self
        ties = self.ties(names)
        indices = np.arange(len(self))
        indices[ties.places] = ties.events
        return self._with_columns({name: values.take(indices) for name, values in self.columns.items()})

    def _with_columns(self, columns: Mapping[str, pa.Array]) -> "Timeline":
        """The copy keeps what has been worked out about the times."""
        timeline = copy.copy(self)
        timeline.columns = columns
        return timeline

    @cached_property
    def _packing(self) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], np.ndarray]:
        pack = _packer(self.groups, self.times)
        return pack, pack(self.groups, self.times)


@dataclass(frozen=True)
class Ties:
    """The events that share their key and time with another."""

    places: np.ndarray  # Their indices, ascending.
    events: np.ndarray  # Their indices, in the order of some columns.
    is_like_previous: np.ndarray  # [columns, events]: whether it equals the one before it, up to and with that column.


def sort_order(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The indices that sort these pairs. Equal ones come in any order."""
    if not len(times):
        return np.zeros(0, np.int64)
    return np.argsort(_packer(groups, times)(groups, times))


def _packer(groups: np.ndarray, times: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns a function that makes one int64 of a group and a time, which compares with these pairs as it does.

    That is `group * width + offset`. The offset counts from the earliest of these times. Where many groups and a long
    period would overflow, it counts the earlier times instead.
    """
    first = int(times.min())
    width = int(times.max()) - first + 2
    if (int(groups.max()) + 2) * width < 2**63:
        return lambda groups, times: groups * width + (times.clip(first, first + width - 1) - first)
    distinct = np.unique(times)
    return lambda groups, times: groups * (len(distinct) + 1) + np.searchsorted(distinct, times)


def value_codes(values: pa.Array) -> np.ndarray:
    """A number for each value, which equal values share. A null has -1."""
    return _encoded(values).indices.fill_null(-1).to_numpy()


def without_negative_zero(values: pa.Array) -> pa.Array:
    """A hash tells -0.0 from 0.0."""
    return pc.add(values, pa.scalar(0, values.type)) if pa.types.is_floating(values.type) else values


def without_nan(values: pa.Array) -> pa.Array:
    """NaN becomes null."""
    if not pa.types.is_floating(values.type) or not as_mask(is_nan := pc.is_nan(values)).any():
        return values
    return pc.if_else(is_nan, pa.scalar(None, values.type), values)


def _encoded(values: pa.Array) -> pa.DictionaryArray:
    if pa.types.is_null(values.type):
        values = pa.nulls(len(values), pa.int8())
    return without_negative_zero(values).dictionary_encode()


def _ranks(values: pa.Array) -> np.ndarray:
    """Numbers that sort as the values do, and are equal where those are."""
    if values.type.num_fields:  # Arrow cannot sort lists.
        keys = list(map(_sort_key, values.to_pylist()))
        rank_of = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        return np.array([rank_of[key] for key in keys], np.int64)
    encoded = _encoded(values)
    ranks = np.argsort(pc.sort_indices(encoded.dictionary).to_numpy())
    return np.append(ranks, -1)[encoded.indices.fill_null(-1).to_numpy()]


def _sort_key(value: Any) -> tuple[Any, ...]:
    """Nested values go as Spark sorts them: field by field, with null first and NaN last."""
    if value is None:
        return (0,)
    if isinstance(value, dict | list | tuple):
        return (1, *map(_sort_key, value.values() if isinstance(value, dict) else value))
    return (1, value) if value == value else (2,)
