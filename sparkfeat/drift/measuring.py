"""Compares new data with fitted features, given an engine that can run a `Survey` over it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparkfeat.batch.layout import Layout
from sparkfeat.columns.keys import key_value
from sparkfeat.columns.numbers import other_width
from sparkfeat.columns.types import element
from sparkfeat.drift.bins import Bin, NewCounts, key_bins, length_index, number_bins, number_edges, stability_index
from sparkfeat.drift.figures import Drift, NewValue, Pair, Share
from sparkfeat.drift.report import DriftReport
from sparkfeat.errors import SparkfeatError, finite_number
from sparkfeat.features.base import Fit
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.describe import position_name, show_value
from sparkfeat.fitting.resurvey import Resurvey
from sparkfeat.fitting.survey import Engine, Tally
from sparkfeat.statistics.model import CountKeys
from sparkfeat.statistics.moments import Moments

THRESHOLD = 0.2

_NEW_VALUES_SHOWN = 10
_NEW_VALUES_KEPT = 1000  # For each vocabulary.


def compare_features(fitted: FittedFeatures, types: Mapping[str, str], engine: Engine, threshold: float) -> DriftReport:
    if finite_number("threshold", threshold) < 0:
        raise SparkfeatError(f"threshold must be at least 0, but is {threshold!r}.")
    edges = {
        (index, position): number_edges(distribution)
        for index, fit in enumerate(fitted.fits)
        for position, distribution in enumerate(fit.statistics.distributions)
    }
    survey = Resurvey(
        fitted.fits, types, lambda one, _: CountKeys(one.vocabulary, max_size=_NEW_VALUES_KEPT, for_each=True), edges
    )
    survey.screens = False
    tally = survey.run(engine)
    for index, width in tally.widths().items():
        fit = fitted.fits[index]
        if width != (fitted_width := len(fit.statistics.distributions) or 1):
            raise other_width(fit.feature.columns[0], fitted_width, width)
    drifts = [one for index in range(len(fitted.fits)) for one in _Comparison(fitted, survey, tally, index).drifts()]
    rows = max(fit.statistics.rows for fit in fitted.fits)
    return DriftReport(sorted(drifts, key=lambda one: -one.psi), rows, tally.notes["rows",], float(threshold))


class _Comparison:
    def __init__(self, fitted: FittedFeatures, survey: Resurvey, tally: Tally, index: int) -> None:
        self.fit: Fit = fitted.fits[index]
        self.fits, self.survey, self.tally, self.index = fitted.fits, survey, tally, index
        self.before = self.fit.statistics
        notes: dict[str, Any] = {name: tally.notes[name, index] for name in ("nulls", "observed", "counted")}
        self.after = replace(self.before, rows=tally.notes["rows",], **notes)
        self.sequences = Layout(self.fit.feature.outputs(self.fit)).sequences
        self.is_sequence = bool(self.sequences)
        self.is_updated = bool(fitted.lineage.ancestors)

    def drifts(self) -> Iterator[Drift]:
        if self.fit.feature.is_label and self.after.nulls == self.after.rows:  # The labels are not known yet.
            return
        if self.before.vocabulary is not None:
            yield self._of_keys()
        elif self.before.distributions:
            yield from map(self._of_numbers, range(len(self.before.distributions)))
        else:
            before, after = (0 if self.is_sequence else one.rows - one.nulls for one in (self.before, self.after))
            yield self._drift(self.fit.feature.name, [Bin.of("any value", before, after)], nulls_only=True)

    def _of_keys(self) -> Drift:
        slot, column = self.survey.seats[self.index]
        sharers = (self.fits[index] for index, seat in self.survey.seats.items() if seat[0] == slot)
        pooled = np.sum([np.asarray(fit.statistics.counts) for fit in sharers], axis=0)
        new = self.survey.new_keys(self.tally, slot).sort_by([(column, "descending"), ("key", "ascending")])
        counts = NewCounts(self.after.counted, self.survey.known_counts(self.tally, self.index), new[column].to_numpy())
        bins = key_bins(self.fit, pooled, counts, self.is_updated)
        if self.survey.fitted_requests[slot].max_size == 0:
            return self._drift(self.fit.feature.name, bins, nulls_only=True)
        type_ = element(self.before.types[0])
        pairs = zip(*(new[name][:_NEW_VALUES_SHOWN].to_pylist() for name in ("key", column)), strict=True)
        values = [NewValue(show_value(key_value(key, type_)), count) for key, count in pairs if count]
        unknown = self._shares(bins[-1], self._totals())
        return self._drift(self.fit.feature.name, bins, unknown_share=unknown, new_values=values)

    def _of_numbers(self, position: int) -> Drift:
        place, before = (self.index, position), self.before.distributions[position]
        after = self.tally.summaries[place].moments if place in self.tally.summaries else Moments()
        figures: dict[str, Any] = {
            name: Pair(*(getattr(one, name) if one.count else None for one in (before, after)))
            for name in ("mean", "deviation")
        }
        if before.deviation and after.count:
            shift, ratio = (after.mean - before.mean) / before.deviation, after.deviation / before.deviation
            figures |= {"mean_shift": _finite(shift), "deviation_ratio": _finite(ratio)}
        bins = number_bins(before, self.survey.bin_counts(self.tally, place))
        name = position_name(self.fit, position)
        return self._drift(name, bins, measured_after=self.fit.feature.measured_after or None, **figures)

    def _totals(self) -> list[int]:
        """How many values each sample has, nulls included. Those of a sequence are its elements."""
        return [one.observed if self.is_sequence else one.rows for one in (self.before, self.after)]

    def _drift(self, name: str, bins: list[Bin], **figures: Any) -> Drift:
        totals = self._totals()
        present = np.sum([(one.fitted.sum(), one.new.sum()) for one in bins], axis=0)
        nulls = Bin.of("null", *(totals - present))
        psi, null_share = stability_index([*bins, nulls]), self._shares(nulls, totals)
        shown = [one for one in [*bins, nulls] if one.fitted.any() or one.new.any()]
        shares = [Share(one.label, one.is_value, *vars(self._shares(one, totals)).values()) for one in shown]
        if self.is_sequence:
            before, after = samples = self.before, self.after
            nulls = Bin.of("null", before.nulls, after.nulls)
            # Keys are observed one by one, and numbers a step at a time.
            per_step = math.prod(self.sequences[0].steps.step_shape) if before.vocabulary is not None else 1
            lengths = [one.observed / per_step / max(one.rows - one.nulls, 1) for one in samples]
            psi += stability_index([nulls, Bin.of("list", before.rows - before.nulls, after.rows - after.nulls)])
            psi += length_index(*lengths)
            null_share, figures["length"] = self._shares(nulls, [before.rows, after.rows]), Pair(*lengths)
        return Drift(name, self.fit.feature.name, self.fit.feature.kind, psi, null_share, bins=shares, **figures)

    @staticmethod
    def _shares(one: Bin, totals: list[int]) -> Pair:
        return Pair(float(one.fitted.sum() / max(totals[0], 1)), float(one.new.sum() / max(totals[1], 1)))


def _finite(number: float) -> float | None:
    return number if np.isfinite(number) else None
