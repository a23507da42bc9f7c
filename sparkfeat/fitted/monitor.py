"""Detects training-serving skew while rows are encoded, and warns once about each column."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import warn
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.grouped import GroupedFeature
from sparkfeat.fitted import ambiguity
from sparkfeat.vocabulary import ABSENT, FIRST_UNKNOWN_ID

_MIN_COUNT = 20  # Fewer odd values than this prove nothing, whatever their share.
_MARGIN = 0.2  # By which a share must pass the fit's, beyond chance.
_WINDOW = 2000  # Counts start again after so many values, so that a long quiet run does not hide a change.
_SAMPLE = 4096  # Of a larger batch, about so many ids are looked at.
_MANY_KEYS = 100  # A vocabulary of this size is taken for ids, of which new ones are to be expected.
_MAX_NOVELTY = 0.5

_REPORT_LOCK = threading.Lock()

Reporter = Callable[[str, str], None]  # It takes a topic, which is the same for the same fault, and a message.


@dataclass
class _Share:
    """The share of recent values that are null, or of those that are unknown."""

    fitted: float
    expected: float
    odd: int = 0
    seen: int = 0

    def count(self, odd: int, seen: int) -> None:
        """Threads may lose a count, which only delays the warning."""
        if self.seen >= _WINDOW:
            self.odd = self.seen = 0
        self.odd += odd
        self.seen += seen

    def is_far_above(self, more: int = 0) -> bool:
        """`more` are further odd values that have not been counted."""
        odd, seen = self.odd + more, self.seen + more
        if odd < _MIN_COUNT or odd > seen:
            return False
        chance = 3 * math.sqrt(self.expected * (1 - self.expected) / seen)
        return odd / seen > self.expected + _MARGIN + chance

    def __str__(self) -> str:
        return f"{self.odd / max(self.seen, 1):.0%} of recent values, against {self.fitted:.0%} in the fit"


class SkewMonitor:
    """It holds a few numbers for each feature, so it can travel with a task."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.report: Reporter = _warn
        self._reported: set[str] = set()
        inputs = [fit for fit in fits if fit.feature.is_input]
        self._nulls = {fit.feature.name: _null_share(fit) for fit in inputs}
        self._unknown = {fit.feature.name: _unknown_share(fit) for fit in inputs if _has_known_keys(fit)}
        self._first_known_ids = {fit.feature.name: _first_known_id(fit) for fit in inputs if _has_known_keys(fit)}
        self._null_texts: dict[str, str] = {}  # By column.
        for fit in inputs:
            for column in fit.feature.watched_columns:
                if text := ambiguity.null_text(fit, column):
                    self._null_texts[column] = text
        self._last_types: dict[str, list[pa.DataType]] = {}  # By feature.

    def observe(self, fit: Fit, inputs: Sequence[pa.Array], outputs: Sequence[Encoded], from_pandas: bool) -> None:
        """Takes one feature's input columns, and what it made of them."""
        name = fit.feature.name
        if name not in self._nulls or not len(inputs[0]):
            return
        if isinstance(fit.feature, GroupedFeature):  # Its numbers do not show which groups were unknown.
            inputs = [values[:_SAMPLE] for values in inputs[: len(fit.feature.watched_columns)]]
            outputs = [FIRST_UNKNOWN_ID + (fit.feature.places(fit, *inputs) != ABSENT)]
        types = [values.type for values in inputs]
        if types != self._last_types.get(name):
            self._last_types[name] = types
            self._observe_types(fit, types)
        if self._is_one_ordinary_value(name, inputs, outputs[0]):
            self._nulls[name].count(0, 1)
            if name in self._unknown:
                self._unknown[name].count(0, 1)
            return
        self._observe_nulls(fit, inputs, from_pandas)
        if name in self._unknown:
            self._observe_unknown(fit, inputs[0], outputs[0])

    def count_value(self, fit: Fit, column: str, is_null: bool, id_: int = 0) -> bool:
        """The quick form of `observe`, for one value of the fitted type.

        If a warning may be due, it counts nothing and returns False. `observe` must then see the value.
        """
        name = fit.feature.name
        nulls, unknown = self._nulls[name], self._unknown.get(name)
        is_unknown = unknown is not None and not is_null and id_ < self._first_known_ids[name]
        if is_null and f"null {column}" not in self._reported:
            if nulls.is_far_above(more=1) or (column in self._null_texts and not nulls.fitted):
                return False
        elif is_unknown and f"unknown {column}" not in self._reported and self._unknown[name].is_far_above(more=1):
            return False
        nulls.count(is_null, 1)
        if unknown:
            unknown.count(is_unknown, 1)
        return True

    def report_once(self, topic: str, message: str) -> None:
        with _REPORT_LOCK:
            is_new = topic not in self._reported
            self._reported.add(topic)
        if is_new:
            self.report(topic, message)

    def _is_one_ordinary_value(self, name: str, inputs: Sequence[pa.Array], encoded: Encoded) -> bool:
        """A known key or a finite number. Most requests are one such row, for which work on arrays costs too much."""
        if len(inputs) > 1 or len(inputs[0]) > 1 or not isinstance(encoded, np.ndarray):
            return False
        if name in self._first_known_ids:
            return bool(encoded.item(0) >= self._first_known_ids[name])
        value = inputs[0][0]
        return isinstance(value, pa.DoubleScalar | pa.Int64Scalar) and value.is_valid and math.isfinite(value.as_py())

    def _observe_types(self, fit: Fit, types: Sequence[pa.DataType]) -> None:
        for column, type_ in zip(fit.feature.watched_columns, types, strict=True):
            if message := ambiguity.lost_spelling(fit, column, type_name(type_)):
                self.report_once(f"spelling {column}", message)

    def _observe_nulls(self, fit: Fit, inputs: Sequence[pa.Array], from_pandas: bool) -> None:
        counts = [_null_count(values) for values in inputs]
        share = self._nulls[fit.feature.name]
        share.count(max(counts), len(inputs[0]))
        for column, values, nulls in zip(fit.feature.watched_columns, inputs, counts, strict=True):
            if not nulls or f"null {column}" in self._reported:
                continue
            text = self._null_texts.get(column)
            if text is not None and (from_pandas or not share.fitted) and not _holds(values, text):
                self.report_once(f"null {column}", ambiguity.null_text_message([column], text))
            elif share.is_far_above() and nulls == max(counts):
                self.report_once(
                    f"null {column}",
                    f"Column {column!r} is null (None, NaN or infinite) in {share}. "
                    "Check how it is filled, and that it is read as it was for the fit.",
                )

    def _observe_unknown(self, fit: Fit, values: pa.Array, encoded: Encoded) -> None:
        column = " with ".join(fit.feature.watched_columns)
        share = self._unknown[fit.feature.name]
        if f"unknown {column}" in self._reported:
            return
        all_ids = encoded if isinstance(encoded, np.ndarray) else encoded.flatten().to_numpy()
        step = len(all_ids) // _SAMPLE | 1
        ids = all_ids[::step]
        first_known_id = self._first_known_ids[fit.feature.name]
        places = np.flatnonzero((ids >= FIRST_UNKNOWN_ID) & (ids < first_known_id)) * step
        if not len(places):
            share.count(0, len(ids))
            return

        rows = places if isinstance(encoded, np.ndarray) else pc.list_parent_indices(encoded).take(places).to_numpy()
        is_one_value = len(rows) == 1 or _are_one_value(values, rows)
        # One request may have a list of new values, or ask about one new user for each of many items.
        is_one_user = is_one_value and len(fit.vocabulary) >= _MANY_KEYS and len(values) < _SAMPLE
        is_one_row = len(values) == 1 and len(rows) == len(ids)
        odd, seen = (1, 1) if is_one_user or is_one_row else (len(rows), len(ids))
        share.count(odd, seen)

        fitted_type = element(fit.statistics.types[0])
        found_type = element(type_name(values.type))
        is_other_type = family(found_type) not in (family(fitted_type), None)
        if share.is_far_above() or (is_other_type and not is_one_value and ids.max() < first_known_id):
            types = f" It was fitted as {fitted_type}, and now holds {found_type}." if is_other_type else ""
            self.report_once(
                f"unknown {column}",
                f"Column {column!r} is unknown in {share}: for example {values[int(rows[0])].as_py()!r:.80}, where "
                f"the fit has values such as {_commonest(fit)!r:.80}.{types} "
                "Read it as it was read for the fit, or update the features.",
            )


def _warn(topic: str, message: str) -> None:
    warn(message)


def _has_known_keys(fit: Fit) -> bool:
    return fit.statistics.counts is not None and len(fit.vocabulary) > 0


def _first_known_id(fit: Fit) -> int:
    return max(fit.counting.first_id if fit.counting else 0, FIRST_UNKNOWN_ID + 1)


def _null_share(fit: Fit) -> _Share:
    """A fit on a few rows cannot show that nulls are rare."""
    nulls, rows = fit.statistics.nulls, fit.statistics.rows
    return _Share(nulls / rows, (nulls + 1) / (rows + 1))


def _unknown_share(fit: Fit) -> _Share:
    """As Good and Turing showed, new data has about as many new values as the fit had values that it saw once."""
    counts, observed = fit.statistics.count_summary, max(fit.statistics.observed, 1)
    cut = (fit.statistics.counted - counts.total) / observed
    novelty = counts.singles / observed if len(fit.vocabulary) >= _MANY_KEYS else 0.0
    return _Share(cut, min(cut + min(novelty, _MAX_NOVELTY), 1.0))


def _null_count(values: pa.Array) -> int:
    if pa.types.is_floating(values.type):
        return len(values) - int(np.count_nonzero(np.isfinite(values.to_numpy(zero_copy_only=False))))
    if pa.types.is_union(values.type):
        return int(np.count_nonzero(null_mask(values)))
    return int(values.null_count)


def _holds(values: pa.Array, text: str) -> bool:
    plain = values.dictionary if pa.types.is_dictionary(values.type) else values
    return type_name(plain.type) == "string" and bool(pc.any(pc.equal(plain, text)).as_py())


def _are_one_value(values: pa.Array, rows: np.ndarray) -> bool:
    first = values[int(rows[0])].as_py()
    return all(values[row].as_py() == first for row in rows[:: len(rows) // _MIN_COUNT + 1].tolist())


def _commonest(fit: Fit) -> Any:
    return fit.vocabulary.values(np.zeros(1, np.int64), element(fit.statistics.types[0]))[0]
