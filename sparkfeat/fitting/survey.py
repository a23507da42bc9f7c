"""One pass over a table that measures every feature, written as steps that any engine can schedule.

Every step gives *parts*: rows of (slot, key, counts). `scan` runs on each partition of the input, `reduce` on each
partition of the sums of equal (slot, key), `merge` once on all of that, and `Tally.add` on the driver.

A vocabulary's slot has a row for each key, and a count column for each feature that shares it. Negative slots
carry small notes and the summaries of numbers, with their content as the key.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask, read_columns, rechunk
from sparkfeat.columns.numbers import require_one_width
from sparkfeat.columns.spellings import lose_spelling_as_numbers, plain_keys
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.statistics.model import CountKeys, SummariseNumbers
from sparkfeat.statistics.shortlist import Shortlist, require_within_limits
from sparkfeat.statistics.summary import Place, Summary

Parts = Iterable[pa.RecordBatch]
Ranges = tuple[np.ndarray, np.ndarray]  # The lows and highs of closed ranges, ascending.

_NOTES = -1  # Summaries have the slots below this.
_CHUNK_BYTES = 96 << 20
_COLUMN_BYTES = 12 << 20  # Telling the values of one column apart can take several times their size.


class Survey:
    """With `focus`, it measures only the numbers inside those ranges."""

    screens = True  # Whether to refuse what a fit must not learn from.

    def __init__(self, features: Sequence[Feature], focus: Mapping[Place, Ranges] | None = None) -> None:
        self.features = list(features)
        self.focus = focus
        chosen = range(len(features)) if focus is None else sorted({index for index, _ in focus})
        self.requests = {index: features[index].request() for index in chosen}
        self.columns = input_columns(features[index] for index in chosen)

        sharing: dict[CountKeys, list[int]] = {}
        for index, request in self.requests.items():
            if isinstance(request, CountKeys):
                sharing.setdefault(request, []).append(index)
        self.vocabularies = list(sharing)
        self.limited = len(sharing)  # So many of the first slots count towards the limits on vocabularies.
        self.count_columns = [f"count_{n}" for n in range(max(map(len, sharing.values()), default=1))]
        # Where each feature's counts go: the slot, and the count column.
        self.seats = {
            index: (slot, self.count_columns[member])
            for slot, members in enumerate(sharing.values())
            for member, index in enumerate(members)
        }
        counts = [(name, pa.int64()) for name in self.count_columns]
        self.schema = pa.schema([("slot", pa.int32()), ("key", pa.binary()), *counts])

    def scan(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        tally = Tally(self)
        try:
            for chunk in rechunk(batches, min(_CHUNK_BYTES, _COLUMN_BYTES * len(self.columns))):
                columns = read_columns(chunk, self.columns)
                tally.notes["rows",] += chunk.num_rows
                for index in self.requests:
                    inputs = [columns[name] for name in self.features[index].columns]
                    yield from self._measure(index, inputs, tally)
        except StoreError:
            raise
        except SparkfeatError as error:
            tally.fail(error)
        yield from tally.parts()

    def reduce(self, sums: Parts) -> Iterator[pa.RecordBatch]:
        return self._tallied(sums, count_distinct=True)

    def light(self) -> Self:
        """A copy to send for `scan` and `merge`, without what `reduce` alone needs."""
        return self

    def run(self, engine: "Engine") -> "Tally":
        tally = Tally(self)
        for parts in engine(self):
            tally.add(parts)
        return tally

    def merge(self, parts: Parts) -> Iterator[pa.RecordBatch]:
        return self._tallied(parts, count_distinct=False)

    def part(self, slot: int, keys: Any, counts: Any, column: str = "count_0") -> pa.RecordBatch:
        keys = keys.cast(pa.binary()) if isinstance(keys, pa.Array) else keys
        zeros = np.zeros(len(keys), np.int64)
        numbers = [counts if name == column else zeros for name in self.count_columns]
        return pa.record_batch([np.full(len(keys), slot, np.int32), keys, *numbers], schema=self.schema)

    def _tallied(self, parts: Parts, count_distinct: bool) -> Iterator[pa.RecordBatch]:
        tally = Tally(self)
        try:
            for part in rechunk(parts, _CHUNK_BYTES // 4):
                tally.add(part, count_distinct)
        except SparkfeatError as error:
            tally.fail(error)
        yield from tally.parts()

    def _measure(self, index: int, inputs: list[pa.Array], tally: "Tally") -> Iterator[pa.RecordBatch]:
        request = self.requests[index]
        tally.notes["nulls", index] += int(np.count_nonzero(functools.reduce(np.logical_or, map(null_mask, inputs))))
        if self.screens:
            self.features[index].screen(*inputs)
            self._note_spelled_numbers(index, inputs, tally)
        if request is None:
            self.features[index].observe(*inputs)
        elif isinstance(request, CountKeys):
            keys, codes = self.features[index].observe(*inputs)
            counts = np.bincount(codes, minlength=len(keys))
            used = (counts > 0) & ~null_mask(keys)
            tally.notes["observed", index] += len(codes)
            tally.notes["counted", index] += int(counts[used].sum())
            if request.max_size != 0 and used.any():
                slot, column = self.seats[index]
                yield self.part(slot, keys.filter(pa.array(used)), counts[used], column)
        elif isinstance(request, SummariseNumbers):
            matrix = self.features[index].observe(*inputs)
            tally.notes["observed", index] += len(matrix)
            if matrix.shape[1]:
                tally.notes["width", index, matrix.shape[1]] += 1
            for position, values in enumerate(matrix.T):
                self._summarise((index, position), values, request, tally)

    def _note_spelled_numbers(self, index: int, inputs: list[pa.Array], tally: "Tally") -> None:
        """It notes the least of them, so that the result is the same under any partitioning."""
        for column, keys in self.features[index].hashed_keys(*inputs).items():
            if len(spelled := keys.filter(lose_spelling_as_numbers(keys))):
                tally.notes["spelled", index, column, pc.min(spelled).as_py().decode()] = 1
            if plain_keys(keys) is not keys and self._is_text(inputs[self.features[index].columns.index(column)]):
                tally.notes["respelled", index] = 1

    @staticmethod
    def _is_text(values: pa.Array) -> bool:
        return family(element(type_name(values.type))) == "text"

    def _summarise(self, place: Place, values: np.ndarray, request: SummariseNumbers, tally: "Tally") -> None:
        if self.focus is None:
            Summary.of(place, values, request).merge_into(tally.summaries)
        elif place in self.focus:
            Summary.of(place, _inside(values, self.focus[place]), request).merge_into(tally.summaries)


Engine = Callable[[Survey], Iterable[pa.Table]]


class Tally:
    """The sum of some parts."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.notes: Counter[tuple[Any, ...]] = Counter()
        self.summaries: dict[Place, Summary] = {}
        self.shortlists = [Shortlist(request, survey.count_columns) for request in survey.vocabularies]

    def add(self, parts: pa.Table, count_distinct: bool = False) -> None:
        parts = parts.cast(self._survey.schema).sort_by("slot")
        start = 0
        for slot, rows in zip(*(a.to_pylist() for a in pc.value_counts(parts["slot"]).flatten()), strict=True):
            self._add_slot(slot, parts.slice(start, rows), count_distinct)
            start += rows
        # A task returns its error as a note, since Spark would retry it and wrap it in a Java trace.
        if errors := [note[1] for note in self.notes if note[0] == "error"]:
            raise SparkfeatError(min(errors))
        require_within_limits(self.shortlists[: self._survey.limited])

    def widths(self) -> dict[int, int]:
        """The length of the arrays of each feature that had numbers."""
        widths: dict[int, list[int]] = {}
        for note in self.notes:
            if note[0] == "width":
                widths.setdefault(note[1], []).append(note[2])
        for index, found in widths.items():
            require_one_width(self._survey.features[index].columns[0], found)
        return {index: found[0] for index, found in widths.items()}

    def spelled_numbers(self, index: int) -> dict[str, str]:
        """For each column that a feature hashes, a key such as `007` if it had any."""
        found = sorted((note[2:] for note in self.notes if note[:2] == ("spelled", index)), reverse=True)
        return dict(found)

    def fail(self, error: SparkfeatError) -> None:
        self.notes, self.summaries, self.shortlists = Counter([("error", str(error))]), {}, []

    def parts(self) -> Iterator[pa.RecordBatch]:
        if self.notes:
            notes = [json.dumps(note).encode() for note in self.notes]
            yield self._survey.part(_NOTES, notes, list(self.notes.values()))
        for summary in self.summaries.values():
            yield self._survey.part(_NOTES - 1 - sum(summary.place), [summary.to_bytes()], [1])
        for shortlist in self.shortlists:
            for table in shortlist.cut():
                yield from (batch for batch in table.to_batches(1 << 16) if batch.num_rows)

    def _add_slot(self, slot: int, rows: pa.Table, count_distinct: bool) -> None:
        if slot >= 0:
            self.shortlists[slot].add(rows)
            if count_distinct:
                self.notes["distinct", slot] += rows.num_rows
            return
        for key, count in zip(rows["key"].to_pylist(), rows["count_0"].to_pylist(), strict=True):
            if slot == _NOTES:
                self.notes[tuple(json.loads(key))] += count
            else:
                Summary.from_bytes(key, times=count).merge_into(self.summaries)


def _inside(values: np.ndarray, ranges: Ranges) -> np.ndarray:
    lows, highs = ranges
    at = np.searchsorted(lows, values, "right") - 1
    return values[(at >= 0) & (values <= highs[at])]
