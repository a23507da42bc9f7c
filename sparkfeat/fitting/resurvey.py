"""A survey of new data against a fit: it tells known keys from new ones, and counts numbers in given bins."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import rechunk
from sparkfeat.columns.keys import KEY_TYPE, require_matching_type
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.fitting.survey import Engine, Parts, Survey, Tally
from sparkfeat.statistics.model import CountKeys, SummariseNumbers
from sparkfeat.statistics.summary import Place
from sparkfeat.vocabulary import ABSENT, Vocabulary

_LOOKUP_BYTES = 16 << 20


class Resurvey(Survey):
    """Each vocabulary has two slots: its usual one for new keys, and another for the places of known keys.

    Args:
        types: The type of each input column in the new data.
        choose: From a vocabulary's request and its size, the request for its new keys.
        edges: For each place, the upper ends of the bins in which to count its numbers.
    """

    def __init__(
        self,
        fits: Sequence[Fit],
        types: Mapping[str, str],
        choose: Callable[[CountKeys, int], CountKeys],
        edges: Mapping[Place, np.ndarray] | None = None,
    ) -> None:
        super().__init__([fit.feature for fit in fits])
        for index, fit in enumerate(fits):
            fit.feature.check(*(types[name] for name in fit.feature.columns))
            if index in self.seats:
                column = fit.feature.columns[0]
                require_matching_type(column, element(types[column]), element(fit.statistics.types[0]))
        by_slot = {slot: fits[index].vocabulary for index, (slot, _) in self.seats.items()}
        self.known: list[Vocabulary] = [by_slot[slot] for slot in range(self.limited)]
        # For each vocabulary, the arguments of its `look_up`. A column of numbers meets the most spellings.
        self._matching: dict[int, tuple[str, bool]] = {}
        for index, (slot, _) in self.seats.items():
            type_ = types[fits[index].feature.columns[0]]
            if slot not in self._matching or family(element(type_)) != "text":
                self._matching[slot] = type_, not fits[index].is_exact
        self.fitted_requests = self.vocabularies
        self.vocabularies = [choose(one, len(known)) for one, known in zip(self.vocabularies, self.known, strict=True)]
        self.vocabularies += [CountKeys(one.vocabulary) for one in self.fitted_requests]
        self.edges = edges or {}

    def light(self) -> Self:
        survey = copy.copy(self)
        survey.known = []
        return survey

    def run(self, engine: Engine) -> Tally:
        tally = super().run(engine)
        if not tally.notes["rows",]:
            raise SparkfeatError("The new data has no rows. Check its path and its filters.")
        return tally

    def reduce(self, sums: Parts) -> Iterator[pa.RecordBatch]:
        return super().reduce(part for table in rechunk(sums, _LOOKUP_BYTES) for part in self._sorted_out(table))

    def known_counts(self, tally: Tally, index: int) -> np.ndarray:
        """How often the new data had each key of a feature's vocabulary."""
        slot, column = self.seats[index]
        counts = np.zeros(len(self.known[slot]), np.int64)
        for table in tally.shortlists[self.limited + slot].cut():
            places = table["key"].cast(pa.string()).cast(pa.int64()).to_numpy()
            np.add.at(counts, places, table[column].to_numpy())  # Several spellings may have one place.
        return counts

    def new_keys(self, tally: Tally, slot: int) -> pa.Table:
        """The chosen keys that the vocabulary lacks, commonest first, with their counts."""
        return tally.shortlists[slot].ordered(self.schema.empty_table())

    def bin_counts(self, tally: Tally, place: Place) -> list[int]:
        return [tally.notes["bin", *place, number] for number in range(len(self.edges[place]) + 1)]

    def _sorted_out(self, sums: pa.Table) -> list[pa.RecordBatch]:
        sums = sums.cast(self.schema)
        slots = sums["slot"].to_numpy()
        places = np.full(len(slots), ABSENT)
        for slot in np.unique(slots[slots >= 0]):
            rows = np.flatnonzero(slots == slot)
            keys = sums["key"].take(rows).cast(KEY_TYPE).combine_chunks()
            places[rows] = self.known[slot].look_up(keys, *self._matching[slot])[0]
        is_known = places != ABSENT
        known = sums.filter(pa.array(is_known)).select(self.count_columns)
        keys = pa.array(places[is_known]).cast(pa.string()).cast(pa.binary())
        known = pa.table([slots[is_known] + self.limited, keys, *known.columns], schema=self.schema)
        return [*sums.filter(pa.array(~is_known)).to_batches(), *known.to_batches()]

    def _summarise(self, place: Place, values: np.ndarray, request: SummariseNumbers, tally: Tally) -> None:
        super()._summarise(place, values, SummariseNumbers(), tally)
        if place in self.edges:
            bins = np.searchsorted(self.edges[place], values[np.isfinite(values)])
            for number, count in enumerate(np.bincount(bins).tolist()):
                tally.notes["bin", *place, number] += count
