"""Compares new data with fitted features, on any engine.

One pass counts the new data in the terms of the fit. Each feature's two sets of counts then go into the bins of
`sparkfeat.drift.bins`, and come out as the `Drift` figures of a report.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import key_value
from sparkfeat.columns.numbers import other_width, require_one_width
from sparkfeat.columns.times import ALL_TIMES, HINTS
from sparkfeat.columns.types import element
from sparkfeat.drift.bins import (
    EMPTY,
    Bin,
    NewCounts,
    StoredCells,
    hash_bins,
    key_bins,
    length_index,
    number_bins,
    number_edges,
    stability_index,
    time_bins,
    unknown_by_chance,
    unseen_shares,
)
from sparkfeat.drift.ids import bins_of_hashed_ids, bins_of_ids
from sparkfeat.drift.report import BinShares, Drift, DriftReport, NewValue, Pair
from sparkfeat.errors import SparkfeatError, finite_number, suggest
from sparkfeat.features.base import Fit
from sparkfeat.features.specs import histories_among
from sparkfeat.fitted.describe import show_value
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout
from sparkfeat.fitting.fit import gather_new_data
from sparkfeat.fitting.plan import Engine, Gathered
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.exact_sums import Moments
from sparkfeat.statistics.keys import CountNewKeys, NewKeys, event_counts
from sparkfeat.statistics.numbers import CountInBins, NumberSummaries, SummariseNumbers, Summary
from sparkfeat.statistics.simple import HASH_GROUPS, LEAST_HASHES, CellCounts, CountCells, RowCounts

THRESHOLD = 0.2

_NEW_VALUES_SHOWN = 10
_NEW_VALUES_KEPT = 1000  # For each vocabulary.


def compare_features(
    fitted: FittedFeatures, engine: Engine, threshold: float, ignore: str | Sequence[str] = ()
) -> DriftReport:
    """A label or a weight is left out if the new data has no column for it."""
    if finite_number("threshold", threshold) < 0:
        raise SparkfeatError(f"threshold must be at least 0, but is {threshold!r}.")
    ignored = _ignored_names(ignore, [feature.name for feature in fitted.features])
    fitted = fitted._for_columns(engine.columns)
    gathered = gather_new_data(
        fitted.fits, engine, fitted._reader, _commonest_of_each_feature, _comparable, screens=False
    )
    drifts: list[Drift] = []
    for index in range(len(fitted.fits)):
        drifts += _Comparison(fitted, gathered, index).drifts()
    drifts.sort(key=lambda drift: -drift.psi)
    fitted_rows = max(fit.statistics.rows for fit in fitted.fits)
    return DriftReport(drifts, fitted_rows, gathered.rows, float(threshold), ignored)


def _ignored_names(ignore: Any, names: list[str]) -> list[str]:
    if ignore is not None and not isinstance(ignore, str | list | tuple | set | frozenset):
        raise SparkfeatError(f"ignore must be a list of features' names, but is {ignore!r:.80}.")
    given = [ignore] if isinstance(ignore, str) else list(ignore or ())
    for name in given:
        if name not in names:
            raise SparkfeatError(f"ignore names {name!r:.80}, which is no feature. {suggest(name, names)}")
    return [name for name in names if name in given]


def _commonest_of_each_feature(statistic: CountNewKeys) -> CountNewKeys:
    """Keeps a few of each feature's new values, to show them and to tell rare ones from frequent ones."""
    max_size = 0 if statistic.max_size == 0 else _NEW_VALUES_KEPT
    return replace(statistic, min_count=1, max_size=max_size, round_robin=True)


def _comparable(fit: Fit, statistic: Statistic) -> Statistic | None:
    """What to gather in the new data, in place of a statistic of the fit that counts no keys."""
    if isinstance(statistic, SummariseNumbers):
        return CountInBins(edges=tuple(map(number_edges, fit.statistics.distributions)))
    return statistic if isinstance(statistic, CountCells) and fit.statistics.cells is not None else None


class _Comparison:
    """One feature's statistics, `before` in the fit and `after` in the new data."""

    def __init__(self, fitted: FittedFeatures, gathered: Gathered, index: int) -> None:
        self.fitted = fitted
        self.fit = fitted.fits[index]
        layout = Layout(self.fit.feature.outputs(self.fit))
        self.has_lists = bool(layout.sequences) or any(label.task == "multilabel" for label in layout.targets.values())
        self.step_size = math.prod(layout.sequences[0].steps.step_shape) if layout.sequences else 1
        self.before = self.fit.statistics

        [(row_counts, member)] = gathered.results(index, RowCounts)
        counts: dict[str, Any] = row_counts.fields(member) | {"observed": 0, "counted": 0}
        self.new_keys = gathered.results(index, NewKeys)
        for new_keys, member in self.new_keys:
            counts |= new_keys.totals(member)
        self.summaries: list[Summary] = []
        for summaries, member in gathered.results(index, NumberSummaries):
            self._require_fitted_width(summaries.widths(member))
            self.summaries = summaries.of(member)
            counts["observed"] = summaries.observed(member)
        for cell_counts, member in gathered.results(index, CellCounts):
            counts |= cell_counts.fields(member)
        self.after = replace(self.before, **counts)
        if self._has_cells(ALL_TIMES):
            self.before, self.after = (
                replace(sample, observed=sum(histogram[1]))
                for sample, histogram in zip((self.before, self.after), self._histograms(ALL_TIMES), strict=True)
            )

    def drifts(self) -> Iterator[Drift]:
        if not self.fit.feature._is_input and self.after.nulls == self.after.rows:  # The labels are not known yet.
            return
        if self._has_cells(ALL_TIMES):
            yield from self._of_times()
        elif self._has_cells(HASH_GROUPS):
            yield self._of_hashes()
        elif self.before.vocabulary is not None:
            yield self._of_keys()
        elif self.before.distributions:
            yield from map(self._of_numbers, range(len(self.before.distributions)))
        else:
            yield self._of_nulls()

    def _require_fitted_width(self, widths: set[int]) -> None:
        column = self.fit.feature.columns[0]
        require_one_width(column, widths)
        fitted_width = len(self.before.distributions) or 1
        if widths - {fitted_width}:
            raise other_width(column, fitted_width, max(widths))

    def _of_nulls(self) -> Drift:
        present = [0 if self.has_lists else sample.rows - sample.nulls for sample in (self.before, self.after)]
        return self._drift(self.fit.feature.name, [Bin.of("any value", present[0], present[1])], nulls_only=True)

    def _has_cells(self, name: str) -> bool:
        return any(name in (sample.cells or {}) for sample in (self.before, self.after))

    def _histograms(self, name: str) -> list[StoredCells]:
        return [(sample.cells or {}).get(name, EMPTY) for sample in (self.before, self.after)]

    def _of_times(self) -> Iterator[Drift]:
        parts = {*(self.before.cells or ()), *(self.after.cells or ())} - {ALL_TIMES, HINTS}
        for part in sorted(parts):
            yield self._drift(f"{self.fit.feature.name}_{part}", time_bins(part, *self._histograms(part)))
        if not parts:
            yield self._of_nulls()

    def _of_hashes(self) -> Drift:
        """The groups show a shift among common values, and the sample shows rare ones giving way to others."""
        groups = self._histograms(HASH_GROUPS)
        fitted_total, new_total = (sum(counts) for _, counts in groups)
        fitted_least, new_least = self._histograms(LEAST_HASHES)
        by_chance, unseen = unseen_shares(fitted_least, new_least, fitted_total, new_total)
        of_ids = bins_of_hashed_ids(self.fit, groups, [fitted_least, new_least], by_chance, unseen)
        drift = self._drift(self.fit.feature.name, hash_bins(*groups), of_ids, unknown_share=Pair(by_chance, unseen))
        if of_ids:
            return drift
        sides = {"seen": (1 - by_chance, 1 - unseen), "unseen": (by_chance, unseen)}
        turnover = [Bin.of(label, round(p * fitted_total), round(q * new_total)) for label, (p, q) in sides.items()]
        return replace(drift, psi=max(drift.psi, stability_index(turnover)))

    def _of_keys(self) -> Drift:
        [(new_keys, member)] = self.new_keys
        unknown = pa.table({"key": new_keys.vocabulary.keys, "count": new_keys.counts(member)})
        unknown = unknown.sort_by([("count", "descending"), ("key", "ascending")])
        known_counts = new_keys.known_counts(member, len(self.fit._vocabulary))
        counts = NewCounts(self.after.counted, known_counts, unknown["count"].to_numpy())

        counting = self.fit._counting
        sharers = [fit for fit in self.fitted.fits if fit._counting == counting]
        features = [fit.feature for fit in sharers]
        histories = histories_among(features, features)
        pooled = event_counts([np.asarray(fit.statistics.counts) for fit in sharers], histories)
        is_history = any(sharers[member] is self.fit for member in histories)
        bins = key_bins(self.fit, pooled, counts, self.fitted._is_updated, is_history)
        if counting and counting.max_size == 0:
            return self._drift(self.fit.feature.name, bins, nulls_only=True)

        type_ = element(self.before.types[0])
        commonest = [row for row in unknown[:_NEW_VALUES_SHOWN].to_pylist() if row["count"]]
        values = [NewValue(show_value(key_value(row["key"], type_)), row["count"]) for row in commonest]
        unknown_share = _shares(bins[-1], self._totals())
        texts = [key.decode(errors="replace") for key in unknown["key"].to_pylist()]
        of_ids = bins_of_ids(self.fit, counts, texts, unknown_by_chance(self.fit, pooled))
        return self._drift(self.fit.feature.name, bins, of_ids, unknown_share=unknown_share, new_values=values)

    def _of_numbers(self, position: int) -> Drift:
        before = self.before.distributions[position]
        if self.summaries:
            after, bin_counts = self.summaries[position].moments, self.summaries[position].bin_counts.tolist()
        else:
            after, bin_counts = Moments(), [0] * (len(number_edges(before)) + 1)
        figures: dict[str, Any] = {
            "mean": Pair(before.mean if before.count else None, after.mean if after.count else None),
            "deviation": Pair(before.deviation if before.count else None, after.deviation if after.count else None),
            "measured_after": self.fit.feature._measured_after or None,
        }
        if before.deviation and after.count:
            figures["mean_shift"] = _finite((after.mean - before.mean) / before.deviation)
            figures["deviation_ratio"] = _finite(after.deviation / before.deviation)
        name = self.fit.feature._position_name(self.fit, position)
        return self._drift(name, number_bins(before, bin_counts), **figures)

    def _totals(self) -> list[int]:
        """How many values each sample has, nulls included. Those of a sequence are its elements."""
        return [sample.observed if self.has_lists else sample.rows for sample in (self.before, self.after)]

    def _drift(self, name: str, bins: list[Bin], of_ids: list[Bin] | None = None, **figures: Any) -> Drift:
        """Adds the bin of nulls, and for lists their lengths, and works out the index. For that, `of_ids` go first."""
        totals = self._totals()
        present = np.sum([(bin_.fitted.sum(), bin_.new.sum()) for bin_ in bins], axis=0)
        nulls = Bin.of("null", *(totals - present))
        psi = stability_index([*(of_ids or bins), nulls])
        figures["as_ids"] = bool(of_ids)
        null_share = _shares(nulls, totals)
        used = [bin_ for bin_ in [*bins, nulls] if bin_.fitted.any() or bin_.new.any()]
        shares = [BinShares(bin_.label, bin_.is_value, **vars(_shares(bin_, totals))) for bin_ in used]
        # A group or a cross with a null in its key has a bin like any other.
        if self.fit.table is not None or len(self.fit.feature.columns) > 1:
            null_share = _shares(Bin.of("null", self.before.nulls, self.after.nulls), totals)
        if self.has_lists:
            before, after = self.before, self.after
            null_lists = Bin.of("null", before.nulls, after.nulls)
            lists = Bin.of("list", before.rows - before.nulls, after.rows - after.nulls)
            lengths = self._mean_lengths()
            psi += stability_index([null_lists, lists])
            psi += length_index(*lengths)
            null_share = _shares(null_lists, [before.rows, after.rows])
            figures["length"] = Pair(*lengths)
        return Drift(name, self.fit.feature.name, self.fit.feature.kind, psi, null_share, bins=shares, **figures)

    def _mean_lengths(self) -> list[float]:
        """Keys are observed one by one, and numbers a step at a time."""
        per_step = self.step_size if self.before.vocabulary is not None else 1
        samples = (self.before, self.after)
        return [sample.observed / per_step / max(sample.rows - sample.nulls, 1) for sample in samples]


def _shares(bin_: Bin, totals: list[int]) -> Pair:
    return Pair(float(bin_.fitted.sum() / max(totals[0], 1)), float(bin_.new.sum() / max(totals[1], 1)))


def _finite(number: float) -> float | None:
    return number if np.isfinite(number) else None
