"""What inference knows of rows over time: what the columns of event features hold, and what the future will repeat."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparkfeat.events.entries import AsOf, Entry, Recent, Window
from sparkfeat.events.features import EventFeatures
from sparkfeat.inference.values import ENOUGH_ROWS, ranks

_ROWS_IN_A_STRETCH = 20
_IN_STEP = 0.95  # A correlation.


class Origin(NamedTuple):
    """What a column that an entry adds was made from."""

    entry: Entry
    source: str | None  # The table's column whose values it holds. None for an aggregate or an age.
    row_column: str | None  # A column of the rows that holds values of the same kind, if the declaration shows one.


def origins_of(events: EventFeatures) -> dict[str, Origin]:
    """By the name of each column that is no Outcome."""
    entries = [entry for entry in events.entries if isinstance(entry, Window | Recent | AsOf)]
    origins = {}
    for entry in entries:
        for output in entry._outputs:
            twins = (column for column in _twins(entries, entry, output.source) if column != output.name)
            origins[output.name] = Origin(entry, output.source, next(twins, None))
    return origins


def _twins(entries: list[Window | Recent | AsOf], entry: Entry, source: str | None) -> Iterator[str]:
    """A key that is looked up in that column, best of the same table, or an attribute of that name."""
    for other in sorted(entries, key=lambda other: other.table != entry.table):
        yield from (own for own, theirs in other.by.items() if theirs == source)
    for other in entries:
        if isinstance(other, AsOf):
            yield from (output.name for output in other._outputs if output.source == source)


def only_rises(numbers: np.ndarray, times: np.ndarray) -> bool:
    """Whether a column counts the time, as a year, a running number or the months within one year do."""
    is_known = np.isfinite(numbers) & np.isfinite(times)
    own, others = numbers[is_known], times[is_known]
    if len(own) >= ENOUGH_ROWS and moves_with(ranks(own), ranks(others)):
        return True
    return names_periods(np.unique(own, return_inverse=True)[1], others)


def names_periods(codes: np.ndarray, times: np.ndarray) -> bool:
    """Whether each value has a stretch of time to itself, as `2022Q1` has. A null's code is -1."""
    codes, times = _by_time(codes, times)
    values = len(np.unique(codes))
    changes = int(np.count_nonzero(np.diff(codes)))
    return 1 < values <= len(codes) / 2 and changes < values and _is_decided(codes, times)


def stretches_of(codes: np.ndarray, times: np.ndarray) -> np.ndarray | None:
    """If the time alone decides a column, such as the day of the month, the number of each row's run of a value."""
    order = np.argsort(times, kind="stable")
    runs = np.empty(len(codes), np.intp)
    runs[order] = np.cumsum(np.diff(codes[order], prepend=codes[order[0]]) != 0)
    return runs if runs.max() < len(runs) / _ROWS_IN_A_STRETCH and _is_decided(codes[order], times[order]) else None


def _by_time(codes: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    known = np.flatnonzero((codes >= 0) & np.isfinite(times))
    order = known[np.argsort(times[known], kind="stable")]
    return codes[order], times[order]


def _is_decided(codes: np.ndarray, times: np.ndarray) -> bool:
    """Whether rows of one time have one value. Both are in the order of the times."""
    return not ((np.diff(codes) != 0) & (np.diff(times) == 0)).any()


def moves_with(seconds: np.ndarray, times: np.ndarray) -> bool:
    """Whether a column of times keeps close to the rows' own, as a day of delivery does and a birthday does not."""
    is_known = np.isfinite(seconds) & np.isfinite(times)
    own, others = seconds[is_known], times[is_known]
    return bool(len(own) > 1 and np.ptp(own) and np.ptp(others) and np.corrcoef(own, others)[0, 1] > _IN_STEP)
