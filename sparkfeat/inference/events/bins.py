"""Orders the sampled rows into earlier and later ones, and turns any column of theirs into bins for the trees."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import DAY
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.durations import SECOND
from sparkfeat.features import Label
from sparkfeat.inference.events.roles import codes_of, combined, correlation
from sparkfeat.inference.events.sampling import key_hashes, row_hashes
from sparkfeat.inference.events.trees import BINS, Target
from sparkfeat.inference.values import ranks

_EARLIER_SHARE = 0.65
_MOST_OUTPUTS = 8
_FOLDS = 5
_PERIODS = 20
_ROWS_OF_PRIOR = 10
_ROWS_FOR_EDGES = 8_000


def target_of(label: Label, values: pa.Array) -> Target:
    """An amount counts by its rank, which no outlier can sway. Of many classes, only the commonest are told apart."""
    if label.task == "regression":
        places = ranks(read_numbers(values, label.column))
        return Target(((places - 0.5) / places.std())[None], has_classes=False)
    codes = codes_of(values)
    commonest = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_OUTPUTS]
    classes = [1] if len(commonest) == 2 else commonest
    return Target(np.array([codes == code for code in classes], np.float64), has_classes=True)


class Binner:
    """Rows that are all of about one time have no later ones. Some values of their finest key are held out instead.

    Args:
        times: The rows' times, in ascending order.
        keys: The rows' keys.
    """

    def __init__(self, times: np.ndarray, keys: Sequence[pa.Array], target: Target, label: str) -> None:
        finest = max((key_hashes(values, "key") for values in keys), key=lambda hashes: len(np.unique(hashes)))
        self._order = np.arange(len(times))
        self.earlier = _boundary(times)
        self.is_by_time = 0.3 <= self.earlier / len(times) <= 0.9
        if not self.is_by_time:
            # With the keys that have the least hashes in the sample, their own order would be no random one.
            draws = row_hashes({"key": pa.array(finest)})
            if not 0.3 <= _boundary(np.sort(draws)) / len(times) <= 0.9:
                draws = np.random.RandomState(0).permutation(len(times)).astype(np.uint64)
            self._order = np.argsort(draws, kind="stable")
            self.earlier = _boundary(draws[self._order])
        self._times = times[self._order]
        self.target = Target(target.values[:, self._order], target.has_classes)
        for name, part in [("earlier", slice(self.earlier)), ("later", slice(self.earlier, None))]:
            if not np.ptp(self.target.values[:, part], axis=1).any():
                raise SparkfeatError(
                    f"Label {label!r} has only one value in the {name} of the rows, so no feature can be tried on "
                    "them. Leave out the rows whose label is not known yet, or give a longer period."
                )
        later_times = self._times[self.earlier :]
        periods = np.searchsorted(later_times, later_times) * _PERIODS // len(later_times)
        later_keys = np.unique(finest[self._order][self.earlier :], return_inverse=True)[1]
        self.clusters = [later_keys, periods] if self.is_by_time else [later_keys]

        # A fold is a run of earlier rows. The later rows are one more, from which nothing is learnt.
        self._folds = np.minimum(np.arange(len(times)) * _FOLDS // self.earlier, _FOLDS)
        means = [np.bincount(self._folds, values) / np.bincount(self._folds) for values in self.target.values]
        self._deviations = (self.target.values - np.array(means)[:, self._folds]) * (self._folds < _FOLDS)

    def of_times(self) -> list[np.ndarray]:
        """The hour, the weekday and the period. With the last, a column gains nothing by standing in for the date."""
        seconds = self._times // SECOND
        periods = np.searchsorted(np.sort(seconds), seconds) * _PERIODS // len(seconds)
        return [part.astype(np.uint8) for part in (seconds % DAY // 3600, (seconds // DAY + 3) % 7, periods)]

    def of_amounts(self, values: pa.Array) -> np.ndarray:
        return _cut(read_numbers(values, "values")[self._order])

    def of_categories(self, values: pa.Array) -> np.ndarray:
        """A few categories get a bin each, in the order of their mean label. Many go by their effect on other rows."""
        codes = codes_of(values)[self._order]
        if codes.max() >= BINS - 1:
            return _cut(np.where(codes < 0, np.nan, self._effects(codes + 1, np.arange(len(codes)))))
        sums, counts = self._sums(codes + 1, np.arange(len(codes)))
        means = sums.sum(axis=0) / (counts.sum(axis=0) + _ROWS_OF_PRIOR)
        return np.append(0, 1 + np.argsort(np.argsort(means[1:], kind="stable")))[codes + 1].astype(np.uint8)

    def of_lists(self, lists: pa.Array, own: pa.Array | None) -> list[np.ndarray]:
        """What a network could take from a list of items: their mean effect on the label, and that of the last.

        With the row's `own` item, also its effect after the last item. How often it is in the list does not count: a
        network hardly learns that, and a window by the key and the item holds it.
        """
        lists = lists.take(self._order)
        rows, items = pc.list_parent_indices(lists).to_numpy(), lists.flatten()
        lengths = np.bincount(rows, minlength=len(lists))
        if not len(items):
            return []
        hashes = key_hashes(items, "items").astype(np.int64)
        codes = np.unique(hashes, return_inverse=True)[1]
        every, ends = np.arange(len(lists)), (np.cumsum(lengths) - 1).clip(0)
        last = np.where(lengths > 0, codes[ends] + 1, 0)
        numbers: list[np.ndarray] = [np.bincount(rows, self._effects(codes, rows), len(lists)) / np.maximum(lengths, 1)]
        numbers.append(self._effects(last, every))
        if own is not None:
            own_hashes = key_hashes(own, "items").astype(np.int64)[self._order]
            numbers.append(self._effects(combined([last, own_hashes]), every))
        return [_cut(np.where(lengths > 0, values, np.nan)) for values in numbers]

    def follows_time(self, bins: np.ndarray) -> bool:
        """Whether the values mostly rise or fall with time, so that future rows will have ones that no row had."""
        present = np.flatnonzero(bins)
        if not self.is_by_time or len(present) < 2:
            return False
        if abs(correlation(bins[present].astype(np.float64), present.astype(np.float64))) > 0.8:
            return True
        earlier, later = bins[present[present < self.earlier]], bins[present[present >= self.earlier]]
        if not len(earlier) or not len(later):
            return True
        low, high = np.searchsorted(np.cumsum(np.bincount(earlier)), np.array([0.02, 0.98]) * len(earlier))
        return bool(np.mean((later < low) | (later > high)) > 0.5)

    def _sums(self, codes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels' deviations and their number, as [folds, codes], for the output that the codes explain best."""
        shape = (_FOLDS + 1, codes.max() + 1)
        cells, size = self._folds[rows] * shape[1] + codes, shape[0] * shape[1]
        counts = np.bincount(cells, self._folds[rows] < _FOLDS, size).reshape(shape)
        outputs = (np.bincount(cells, values[rows], size).reshape(shape) for values in self._deviations)
        return max(outputs, key=lambda sums: np.sum(sums.sum(axis=0) ** 2 / (counts.sum(axis=0) + 1))), counts

    def _effects(self, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each code, which belongs to one of `rows`, the mean deviation of the label in the other folds."""
        sums, counts = self._sums(codes, rows)
        effects = (sums.sum(axis=0) - sums) / (counts.sum(axis=0) - counts + _ROWS_OF_PRIOR)
        return effects[self._folds[rows], codes]


def _boundary(ascending: np.ndarray) -> int:
    """Where the later rows begin. Equal values stay on one side."""
    wanted = int(_EARLIER_SHARE * len(ascending))
    ends = [int(np.searchsorted(ascending, ascending[wanted], side)) for side in ("left", "right")]
    return min(ends, key=lambda end: abs(end - wanted) if 0 < end < len(ascending) else len(ascending))


def _cut(numbers: np.ndarray) -> np.ndarray:
    """Half the edges part the rows equally, and half the distinct values. So rare values among zeros get bins too."""
    is_present = np.isfinite(numbers)
    present = numbers[is_present]
    if not len(present):
        return np.zeros(len(numbers), np.uint8)
    some = np.sort(present[:: 1 + len(present) // _ROWS_FOR_EDGES])
    distinct = np.unique(some)
    if len(distinct) >= BINS - 1:
        shares = np.linspace(0, 1, BINS - 3)[1:-1]
        of_rows = some[(np.append(shares[::2], [0.005, 0.995]) * len(some)).astype(int)]
        distinct = np.union1d(of_rows, distinct[(shares[1::2] * len(distinct)).astype(int)])
    return np.where(is_present, 1 + np.searchsorted(distinct, numbers), 0).astype(np.uint8)
