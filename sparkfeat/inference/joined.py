"""What inference knows of rows over time: what the columns of event features hold, and what the future will repeat."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparkfeat.events.entries import AsOf, Entry, Recent, Window
from sparkfeat.events.features import EventFeatures

_MOST_STEPS_BACK = 0.01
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
    by_time = np.lexsort((numbers[is_known], times[is_known]))
    steps = np.diff(numbers[is_known][by_time])
    at_one_time = np.diff(times[is_known][by_time]) == 0
    # Values that differ at one time are in order only because they were sorted.
    odd_steps = np.count_nonzero((steps < 0) | ((steps > 0) & at_one_time))
    return bool((steps > 0).any() and odd_steps <= _MOST_STEPS_BACK * np.count_nonzero(steps))


def moves_with(seconds: np.ndarray, times: np.ndarray) -> bool:
    """Whether a column of times keeps close to the rows' own, as a day of delivery does and a birthday does not."""
    is_known = np.isfinite(seconds) & np.isfinite(times)
    own, others = seconds[is_known], times[is_known]
    return bool(len(own) > 1 and np.ptp(own) and np.ptp(others) and np.corrcoef(own, others)[0, 1] > _IN_STEP)
