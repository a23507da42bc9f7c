"""Proposes target encodings and counts, of single columns and of several together, where they help on held-out rows.

An embedding needs many rows of a value, and soon learns a rare one's rows by heart. A target encoding shrinks a rare
value towards the mean, and a count says how far to trust it. Each candidate is tried beyond what is already chosen:

1. The amounts and the small categories, which a network learns well by itself.
2. Each column of many values, and how common its values are.
3. Pairs of columns, the best first. A pair that is chosen is then tried with a third column, and so on.

A target encoding also does some harm. Beside the embedding of its value, it lets a network work out the labels of a
row's own fold. So none is proposed unless one of them gains much that no embedding could.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.features import GroupStats, TargetEncoded
from sparkfeat.features.base import Feature
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.trial import Gain, Trial, ranges_of
from sparkfeat.inference.values import FEW_VALUES, value_codes

_MOST_CLASSES = 10  # An encoding has an output for each.
_MOST_ENCODED = 24  # Single columns.
_MOST_COMBINED = 12  # The columns whose combinations are tried.
_MOST_COMBINATIONS = 10
_LONGEST_COMBINATION = 4
_MOST_GROUPS = 4_000_000  # Of all the encodings together, so that they stay within the limits of a fit.
_FEWEST_INPUTS_IN_A_CLASS = 10

# In standard errors. Far more combinations are tried than columns, so chance has more tries.
_CLEAR_FOR_A_COLUMN, _CLEAR_FOR_A_COMBINATION = 2.0, 2.5
_LEAST_GAIN = 0.0005
_SHUFFLES = 5

_FOLDS = 10
_SMOOTHING = 5.0

# What makes target encodings worth their harm: a column of rare values, or a combination, that gains so much.
_RARE_VALUE_ROWS, _SHARE_OF_RARE_ROWS = 30, 0.2
_DECISIVE_FOR_A_COLUMN, _DECISIVE_FOR_A_COMBINATION = 0.005, 0.01


class Encoding(NamedTuple):
    feature: Feature
    reason: str


def propose_encodings(
    categories: Mapping[str, pa.Array], amounts: Sequence[np.ndarray], label: SampledLabel, table_rows: int
) -> list[Encoding]:
    """`categories` has the sampled values of each `Categorical`, and `amounts` the numbers of each `Numeric`."""
    codes = {column: value_codes(values)[label.rows] + 1 for column, values in categories.items()}
    if not codes or (label.has_classes and label.class_count > _MOST_CLASSES):
        return []
    numbers = [values[label.rows] for values in amounts]
    inputs = _combined([*codes.values(), *(value_codes(pa.array(values)) for values in numbers)])
    if label.fewest_in_a_class(inputs) < _FEWEST_INPUTS_IN_A_CLASS:
        return []  # A whole class could fall into one fold.

    # Rows with equal inputs are in one fold of a `TargetEncoded`, so they must not tell of each other here either.
    search = _Search(label.trial(inputs), codes, label, table_rows)
    for groups in [*map(ranges_of, numbers), *(groups for groups in codes.values() if groups.max() <= FEW_VALUES)] * 2:
        search.trial.add(groups)
    found = [*search.of_columns(), *search.of_combinations()]
    return found if search.is_decisive else [own for own in found if isinstance(own.feature, GroupStats)]


class _Search:
    def __init__(self, trial: Trial, codes: Mapping[str, np.ndarray], label: SampledLabel, table_rows: int) -> None:
        self.trial = trial
        self.is_decisive = False
        self._codes = codes
        self._target = label.column
        self._unsampled_share = max(table_rows / len(label.rows) - 1, 0)
        self._room = _MOST_GROUPS / (label.class_count - 1 if label.has_classes else 1)
        self._gains = {column: trial.gain(groups).size for column, groups in codes.items()}

    def of_columns(self) -> Iterator[Encoding]:
        """The columns may say the same, as a user and their town do. Each counts, since either can be new."""
        gains = {column: self.trial.gain(groups) for column, groups in self._codes.items() if groups.max() > FEW_VALUES}
        best = sorted(gains, key=lambda column: -gains[column].size)[:_MOST_ENCODED]
        for column in sorted(best, key=lambda column: self._codes[column].max()) * 2:
            self.trial.add(self._codes[column])
        for column in (column for column in gains if column in best):
            if gains[column].is_clear(_CLEAR_FOR_A_COLUMN, _LEAST_GAIN) and self._takes_room(self._codes[column]):
                is_large = gains[column].size > _DECISIVE_FOR_A_COLUMN
                self.is_decisive |= is_large and _has_rare_values(self._codes[column])
                yield self._encoding((column,), gains[column])
            yield from self._count((column,), self._codes[column])

    def of_combinations(self) -> Iterator[Encoding]:
        """A gain hardly ever rises as others are chosen. So only the best candidate is measured again."""
        columns = sorted(self._codes, key=lambda column: -self._gains[column])[:_MOST_COMBINED]
        waiting: list[tuple[float, tuple[str, ...]]] = []  # A heap, with the greatest gain first.
        tried = set()

        def offer(members: Sequence[str]) -> None:
            combination = tuple(column for column in self._codes if column in members)
            if combination not in tried:
                tried.add(combination)
                heapq.heappush(waiting, (-np.inf, combination))

        for pair in itertools.combinations(columns, 2):
            offer(pair)
        chosen = 0
        while waiting and chosen < _MOST_COMBINATIONS:
            _, combination = heapq.heappop(waiting)
            groups = _combined([self._codes[column] for column in combination])
            if groups.max() <= max(2 * FEW_VALUES, *(self._codes[column].max() for column in combination)):
                continue  # A network learns so few by itself, or one column decides the others.
            gain = self.trial.gain(groups)
            if not gain.is_clear(_CLEAR_FOR_A_COMBINATION, _LEAST_GAIN):
                continue
            if waiting and gain.size < -waiting[0][0]:
                heapq.heappush(waiting, (-gain.size, combination))
                continue
            if not self._takes_room(groups):
                continue
            chosen += 1
            self.is_decisive |= gain.size > _DECISIVE_FOR_A_COMBINATION
            self.trial.add(groups)
            yield self._encoding(combination, gain)
            yield from self._count(combination, groups)
            for column in columns if len(combination) < _LONGEST_COMBINATION else ():
                offer([*combination, column])

    def _takes_room(self, groups: np.ndarray) -> bool:
        """Whether the whole table's groups still fit. Other rows are new at most as often as these are alone."""
        rows = np.bincount(groups)
        needed = np.count_nonzero(rows) + np.count_nonzero(rows == 1) * self._unsampled_share
        if needed > self._room:
            return False
        self._room -= needed
        return True

    def _encoding(self, columns: tuple[str, ...], gain: Gain) -> Encoding:
        feature = TargetEncoded(columns, target=self._target, smoothing=_SMOOTHING, folds=_FOLDS)
        return Encoding(feature, _reason(gain))

    def _count(self, columns: tuple[str, ...], groups: np.ndarray) -> Iterator[Encoding]:
        """Ranges of any number that goes with a group tell a little of its effect. A count must tell more than that."""
        ranges = ranges_of(np.bincount(groups)[groups].astype(float), count=8)
        gain = self.trial.gain(ranges)
        if not gain.is_clear(_CLEAR_FOR_A_COLUMN, _LEAST_GAIN):
            return
        by_group = np.zeros(groups.max() + 1, np.intp)
        by_group[groups] = ranges
        random = np.random.RandomState(0)
        by_chance = max(self.trial.gain(random.permutation(by_group)[groups]).size for _ in range(_SHUFFLES))
        if gain.size > 2 * by_chance and self._takes_room(groups):
            self.trial.add(ranges)
            yield Encoding(GroupStats(columns, stats=["count"]), _reason(gain))


def _has_rare_values(groups: np.ndarray) -> bool:
    rows = np.bincount(groups)
    return bool(rows[rows < _RARE_VALUE_ROWS].sum() > _SHARE_OF_RARE_ROWS * len(groups))


def _reason(gain: Gain) -> str:
    return f"it lowers the held-out loss by {gain.size:.2%}"


def _combined(codes: Sequence[np.ndarray]) -> np.ndarray:
    """The groups of rows that are equal in all these groupings, numbered from 1 as a column's values are."""
    groups = codes[0]
    for other in codes[1:]:
        groups = value_codes(pa.array(groups * (other.max() + 2) + other)) + 1
    return groups
