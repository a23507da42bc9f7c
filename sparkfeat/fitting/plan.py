"""What to gather in one pass over a table, and the result of that pass."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask, read_columns, rechunk
from sparkfeat.columns.steps import count_empty
from sparkfeat.columns.unicode import composed
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.statistics.accumulator import Accumulator, KeyedStatistic, Mergeable, Selection, Statistic
from sparkfeat.statistics.rows import CountRows, Tally
from sparkfeat.statistics.top_keys import TopKeys, require_within_limits

_CHUNK_BYTES = 96 << 20
_COLUMN_BYTES = 12 << 20  # Telling the values of one column apart can take several times their size.

Result = TypeVar("Result", bound=Mergeable)
# From a feature's index and a statistic that it declares, to the one to gather in its place, if any.
Substitute = Callable[[int, Statistic], Statistic | None]


class Membership(NamedTuple):
    statistic: int  # The index in `Plan.statistics`.
    member: int


class Plan:
    """The distinct statistics that some features need. An engine sends it to its workers.

    Args:
        reading: As in `FittedFeatures.reading`. Keys are cleaned by it here, as they will be for encoding.
        substitute: For a pass that is no first fit. A substitute takes the same values as the declared statistic.
        screens: Whether to refuse values that a fit must not learn from.
        composes: As in `Fit`.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        reading: Mapping[str, Any],
        substitute: Substitute | None = None,
        screens: bool = True,
        composes: bool = True,
    ) -> None:
        self.features = list(features)
        self.columns = fit_columns(features)
        self.statistics: list[Statistic] = []
        self.member_counts: list[int] = []
        self.memberships: list[list[Membership | None]] = []  # For each feature: its rows, and then each of its needs.
        self._reading = StoredReading.of(reading)
        self._screens = screens
        self._composes = composes

        numbers: dict[Statistic, int] = {}
        for index, feature in enumerate(features):
            needs = [substitute(index, need) if substitute else need for need in feature.needs()]
            memberships = [self._join(need, numbers) if need else None for need in [CountRows(), *needs]]
            self.memberships.append(memberships)

    def is_keyed(self, statistic: int) -> bool:
        return isinstance(self.statistics[statistic], KeyedStatistic)

    def without_lookups(self) -> Self:
        """A smaller copy, for the steps that select no keys."""
        plan = copy.copy(self)
        plan.statistics = [statistic.without_lookups() for statistic in self.statistics]
        return plan

    def accumulate(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
        """Measures a part of the data. It gives the Arrow forms of the accumulators, each with its statistic."""
        accumulators: dict[int, Accumulator] = {}
        for chunk in rechunk(batches, min(_CHUNK_BYTES, _COLUMN_BYTES * len(self.columns))):
            columns = read_columns(chunk, self.columns)
            if self._reading:
                columns = self._reading.cleaned(columns)
            uncomposed = self._compose(columns)
            for feature, memberships in zip(self.features, self.memberships, strict=True):
                measured = self._measure(feature, columns, uncomposed)
                for membership, values in zip(memberships, measured, strict=True):
                    if membership is None:
                        continue
                    statistic, member = membership
                    if statistic not in accumulators:
                        accumulators[statistic] = self.statistics[statistic].accumulator(self.member_counts[statistic])
                    accumulators[statistic].update(member, values)
                    if self.is_keyed(statistic):  # It grows with the data, so it leaves at once.
                        yield statistic, accumulators.pop(statistic).to_arrow()
        for statistic, accumulator in accumulators.items():
            yield statistic, accumulator.to_arrow()

    def _join(self, statistic: Statistic, numbers: dict[Statistic, int]) -> Membership:
        number = numbers.setdefault(statistic, len(numbers))
        if number == len(self.statistics):
            self.statistics.append(statistic)
            self.member_counts.append(0)
        self.member_counts[number] += 1
        return Membership(number, self.member_counts[number] - 1)

    def _compose(self, columns: dict[str, pa.Array]) -> set[str]:
        """Composes the text of the columns in place, and returns the names of those that changed."""
        changed = set()
        for name, values in columns.items() if self._composes else ():
            columns[name] = composed(values)
            if columns[name] is not values:
                changed.add(name)
        return changed

    def _measure(self, feature: Feature, columns: Mapping[str, pa.Array], uncomposed: set[str]) -> list[Any]:
        inputs = [columns[name] for name in (*feature.columns, *feature.learns_from)]
        if self._screens:
            feature.screen(*inputs)
        is_null = functools.reduce(np.logical_or, map(null_mask, inputs[: len(feature.watched_columns)]))
        tally = Tally(
            rows=len(is_null),
            nulls=int(np.count_nonzero(is_null)),
            empty=count_empty(inputs[0]) if feature.has_steps else 0,
            uncomposed=len(uncomposed.intersection(feature.columns)),
        )
        return [tally, *feature.measure(*inputs)]


class Gathered:
    """The merged result of each statistic of a plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._results: dict[int, Mergeable] = {}

    @property
    def rows(self) -> int:
        return int(self._result(0).fields(0)["rows"])  # The first statistic is always CountRows.

    def merge(self, statistic: int, form: pa.Table) -> None:
        self._result(statistic).merge(form)

    def select(self, statistic: int, sums: pa.Table) -> None:
        """Takes the complete sums of some keys of a keyed statistic."""
        selection = self._result(statistic)
        assert isinstance(selection, Selection)
        selection.update(sums)

    def require_within_limits(self) -> None:
        require_within_limits([result for result in self._results.values() if isinstance(result, TopKeys)])

    def to_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        return ((statistic, result.to_arrow()) for statistic, result in self._results.items())

    def fields(self, feature: int) -> dict[str, Any]:
        """All the fields of `Statistics` that were gathered for the feature with this index."""
        fields: dict[str, Any] = {}
        for result, member in self.results(feature, Mergeable):  # type: ignore[type-abstract]
            fields |= result.fields(member)
        return fields

    def results(self, feature: int, type_: type[Result]) -> list[tuple[Result, int]]:
        """The results of one type that the feature has a part in, each with the feature's number as a member."""
        memberships = filter(None, self._plan.memberships[feature])
        results = [(self._result(statistic), member) for statistic, member in memberships]
        return [(result, member) for result, member in results if isinstance(result, type_)]

    def _result(self, number: int) -> Mergeable:
        if number not in self._results:
            statistic = self._plan.statistics[number]
            start = statistic.selection if isinstance(statistic, KeyedStatistic) else statistic.accumulator
            self._results[number] = start(self._plan.member_counts[number])
        return self._results[number]
