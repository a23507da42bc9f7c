"""Detects training-serving skew while rows are encoded, and warns each time that it begins in a column.

For each feature, it keeps the recent share of nulls, of unknown values and of empty lists, and compares each with the
fit's. It also looks for numbers far outside the fitted range. One row is counted in plain Python, by `count_value`.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import differ_by_rounding, read_matrix
from sparkfeat.columns.sequences import count_empty, read_steps
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import warn
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.grouped import GroupedFeature
from sparkfeat.features.recipes import Bin, EachStep, Scale
from sparkfeat.fitted.turnover import MANY_IDS, are_respelled, holds_ids, most_new
from sparkfeat.vocabulary.memory import ABSENT, FIRST_UNKNOWN_ID

_MIN_COUNT = 20  # Fewer odd values than this prove nothing, whatever their share. Nor do fewer usual ones.
_MARGIN = 0.2  # By which a share must pass the fit's, beyond chance.
_WINDOW = 2000  # Counts start again after so many values, so that a long quiet run does not hide a change.
_SAMPLE = 4096  # Of a larger batch, about so many ids are looked at.
_MAX_NOVELTY = 0.5
_EXAMPLES = 60  # Of a batch's unknown values, so many are looked at.
_NEARLY_ALL = 0.97
_RESPELLED = 0.2  # The share of the unknown ids that may be known ones in another spelling.
_FAR_DEVIATIONS = 1000  # Beyond the fitted range.

_REPORT_LOCK = threading.Lock()

_Reporter = Callable[[str, str], None]  # It takes a topic, which is the same for the same fault, and a message.


@dataclass
class _Share:
    """The share of recent values that are odd in one way, such as null.

    An alarm begins when the share is far above the fit's. It ends with a run of values whose share is usual again.
    Threads may lose a count, which only delays either.
    """

    fitted: float
    expected: float
    odd: int = 0
    seen: int = 0
    is_alarmed: bool = False
    alarms: int = 0

    def count(self, odd: int, seen: int) -> None:
        if self.seen >= _WINDOW:
            self.restart()
        self.odd += odd
        self.seen += seen
        if not self.is_alarmed:
            return
        if self.odd > self.seen * self._usual:
            self.restart()
        elif self.seen >= _MIN_COUNT:
            self.is_alarmed = False

    def restart(self) -> None:
        self.odd = self.seen = 0

    def is_due(self, more: int = 0) -> bool:
        """Whether an alarm begins. `more` are further odd values that have not been counted."""
        odd, seen = self.odd + more, self.seen + more
        if self.is_alarmed or odd < _MIN_COUNT or odd > seen:
            return False
        chance = 3 * math.sqrt(self.expected * (1 - self.expected) / seen)
        return odd / seen > self.expected + _MARGIN + chance

    @property
    def _usual(self) -> float:
        return self.expected + _MARGIN / 2

    def __str__(self) -> str:
        return f"{self.odd / max(self.seen, 1):.0%} of recent values, against {self.fitted:.0%} in the fit"


@dataclass
class _Unknown(_Share):
    """The share of values that the fit does not know."""

    def note(self, values: Iterable[Any]) -> None:
        """Takes some of the unknown values."""

    def is_fault(self, fit: Fit, more: int = 0) -> bool:
        """As `is_due`."""
        return self.is_due(more)


@dataclass
class _UnknownIds(_Unknown):
    """New ids are ordinary. An alarm needs respelled ones, or too many that are not just those of a few new users."""

    most_new: float = 0.0
    most_of_one: int = 0  # More unknown values than this are no few users' own.
    examples: dict[str, bool | None] = field(default_factory=dict)  # Whether each is respelled, once that is known.
    were_respelled: bool = False

    def restart(self) -> None:
        super().restart()
        self.examples = {}

    def note(self, values: Iterable[Any]) -> None:
        if len(self.examples) < _MIN_COUNT:
            for value in values:
                self.examples.setdefault(str(value), None)

    def is_fault(self, fit: Fit, more: int = 0) -> bool:
        if not self.is_due(more):
            return False
        examples = dict(self.examples)  # Another thread may add one.
        if texts := [text for text in examples if examples[text] is None]:
            examples.update(zip(texts, are_respelled(fit, texts).tolist(), strict=True))
            self.examples.update(examples)
        self.were_respelled = sum(map(bool, examples.values())) > _RESPELLED * len(examples)
        odd, seen = self.odd + more, max(self.seen + more, 1)
        chance = 3 * math.sqrt(self.most_new * (1 - self.most_new) / seen)
        is_too_many = odd / seen > min(self.most_new + _MARGIN / 2 + chance, _NEARLY_ALL)
        return self.were_respelled or (is_too_many and (len(examples) >= _MIN_COUNT or odd > self.most_of_one))

    @property
    def _usual(self) -> float:
        return super()._usual if self.were_respelled else max(super()._usual, self.most_new)


@dataclass
class _FarNumbers(_Share):
    """One number outside the limits begins an alarm, and a run without any ends it."""

    limits: tuple[np.ndarray, np.ndarray] = (np.zeros(0), np.zeros(0))  # By position, in the column's own units.

    def __post_init__(self) -> None:
        self.lowest, self.highest = float(self.limits[0].min()), float(self.limits[1].max())

    def count(self, odd: int, seen: int) -> None:
        self.odd = odd
        self.seen = 0 if odd else self.seen + seen
        if self.seen >= _MIN_COUNT:
            self.is_alarmed = False


class SkewMonitor:
    """Counts odd values as they are encoded. It holds a few numbers for each feature, so it can travel with a task."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.report: _Reporter = _warn
        inputs = {fit.feature.name: fit for fit in fits if fit.feature._is_input}
        keyed = {name: fit for name, fit in inputs.items() if _has_known_keys(fit)}
        self._nulls = {name: _share_of_rows(fit, fit.statistics.nulls) for name, fit in inputs.items()}
        self._unknown = {name: _unknown_share(fit) for name, fit in keyed.items()}
        self._first_known_ids = {name: _first_known_id(fit) for name, fit in keyed.items()}
        self._empty: dict[str, _Share] = {}
        self._far: dict[str, _FarNumbers] = {}
        for name, fit in inputs.items():
            if fit.feature._has_steps and fit.statistics.empty is not None:
                self._empty[name] = _share_of_rows(fit, fit.statistics.empty)
            if limits := _far_limits(fit):
                self._far[name] = _FarNumbers(0, 0, limits=limits)
        self._by_name = {name: (self._nulls[name], self._unknown.get(name), self._far.get(name)) for name in inputs}
        # By topic, the share that last gave its warning. Several features may read one column.
        self._last_warned: dict[str, _Share] = {}
        self._repeated: frozenset[str] = frozenset()

    def with_repeated(self, columns: frozenset[str]) -> "SkewMonitor":
        """The same counts, for rows in which these columns repeat one request's value. It counts once, not as a run."""
        monitor = copy.copy(self)
        monitor._repeated = columns
        return monitor

    def observe(self, fit: Fit, inputs: Sequence[pa.Array], outputs: Sequence[Encoded]) -> None:
        """Takes one feature's input columns, and what it made of them."""
        name = fit.feature.name
        if name not in self._nulls or not len(inputs[0]):
            return
        if self._repeated and self._repeated.issuperset(fit.feature.columns):
            inputs, outputs = [values[:1] for values in inputs], [values[:1] for values in outputs]
        if isinstance(fit.feature, GroupedFeature):  # Its numbers do not show which groups were unknown.
            inputs = [values[:_SAMPLE] for values in inputs[: len(fit.feature._watched_columns)]]
            outputs = [FIRST_UNKNOWN_ID + (fit.feature._table_rows(fit, *inputs) != ABSENT)]
        if self._counts_as_one_value(fit, inputs, outputs[0]):
            return
        self._observe_nulls(fit, inputs)
        if name in self._unknown:
            self._observe_unknown(fit, inputs[0], outputs[0])
        if name in self._empty:
            self._observe_empty(fit, inputs[0])
        if name in self._far:
            self._observe_numbers(fit, inputs[0])

    def count_value(self, fit: Fit, value: Any, id_: int = 0) -> bool:
        """The quick form of `observe`, for one Python value of the fitted type.

        If a warning may be due, it counts nothing and returns False. `observe` must then see the value.
        """
        name = fit.feature.name
        nulls, unknown, far = self._by_name[name]
        is_null = value is None or (isinstance(value, float) and not math.isfinite(value))
        is_unknown = unknown is not None and not is_null and id_ < self._first_known_ids[name]
        if is_null:
            if nulls.is_due(more=1):
                return False
        elif is_unknown:
            self._unknown[name].note([value])
            if self._unknown[name].is_fault(fit, more=1):
                return False
        elif far:
            if not far.lowest <= value <= far.highest:
                return False
            if far.is_alarmed:
                far.count(0, 1)
        nulls.count(is_null, 1)
        if unknown:
            unknown.count(is_unknown, 1)
        return True

    def _alarm(self, share: _Share, topic: str, message: str) -> None:
        """Python shows a warning only once for each text, so a later alarm has its number in it."""
        with _REPORT_LOCK:
            last = self._last_warned.get(topic, share)
            is_reported = last.is_alarmed
            share.is_alarmed = True
            share.restart()
            if is_reported:
                return
            share.alarms = last.alarms + 1
            self._last_warned[topic] = share
        again = f" This has now begun {share.alarms} times." if share.alarms > 1 else ""
        self.report(f"{topic} {share.alarms}", message + again)

    def _counts_as_one_value(self, fit: Fit, inputs: Sequence[pa.Array], encoded: Encoded) -> bool:
        """Counts a known key or a number. Most requests are one such row, for which array work costs too much."""
        if len(inputs) > 1 or len(inputs[0]) > 1 or not isinstance(encoded, np.ndarray):
            return False
        if fit.feature.name in self._first_known_ids:
            id_ = encoded.item(0)
            return id_ >= self._first_known_ids[fit.feature.name] and self.count_value(fit, "a known key", id_)
        value = inputs[0][0]
        return isinstance(value, pa.DoubleScalar | pa.Int64Scalar) and self.count_value(fit, value.as_py())

    def _observe_nulls(self, fit: Fit, inputs: Sequence[pa.Array]) -> None:
        counts = [_null_count(values) for values in inputs]
        share = self._nulls[fit.feature.name]
        share.count(max(counts), len(inputs[0]))
        if max(counts) and share.is_due():
            column = fit.feature._watched_columns[counts.index(max(counts))]
            self._alarm(
                share,
                f"null {column}",
                f"Column {column!r} is null (None, NaN or infinite) in {share}. "
                "Check how it is filled, and that it is read as it was for the fit.",
            )

    def _observe_empty(self, fit: Fit, values: pa.Array) -> None:
        column, share = fit.feature.columns[0], self._empty[fit.feature.name]
        empty = count_empty(values)
        share.count(empty, len(values))
        if empty and share.is_due():
            self._alarm(share, f"empty {column}", f"Column {column!r} is empty in {share}. Check how it is filled.")

    def _observe_numbers(self, fit: Fit, values: pa.Array) -> None:
        column, share = fit.feature.columns[0], self._far[fit.feature.name]
        low, high = share.limits
        if fit.feature._has_steps:
            values, _ = read_steps(values, column, None)
            low, high = low.min(), high.max()
        numbers = read_matrix(values, column)
        if not numbers.size:
            return
        far = numbers[(numbers < low) | (numbers > high)]
        far = far[np.isfinite(far)]
        share.count(len(far), len(numbers))
        if len(far) and not share.is_alarmed:
            self._alarm(
                share,
                f"far {column}",
                f"Column {column!r} holds {far[0]:.6g}, which is over {_FAR_DEVIATIONS:,} standard deviations outside "
                "the fitted values. Check its unit, and make null what stands for a missing value.",
            )

    def _observe_unknown(self, fit: Fit, values: pa.Array, encoded: Encoded) -> None:
        column = " with ".join(fit.feature._watched_columns)
        share = self._unknown[fit.feature.name]
        all_ids = encoded if isinstance(encoded, np.ndarray) else encoded.flatten().to_numpy()
        step = len(all_ids) // _SAMPLE | 1
        ids = all_ids[::step]
        first_known_id = self._first_known_ids[fit.feature.name]
        indices = np.flatnonzero((ids >= FIRST_UNKNOWN_ID) & (ids < first_known_id)) * step
        if not len(indices):
            share.count(0, len(ids))
            return

        rows = indices if isinstance(encoded, np.ndarray) else pc.list_parent_indices(encoded).take(indices).to_numpy()
        is_one_value = len(rows) == 1 or _are_one_value(values, rows)
        # One request may have a list of new values, or ask about one new user for each of many items.
        is_one_user = is_one_value and len(fit._vocabulary) >= MANY_IDS and len(values) < _SAMPLE
        is_one_row = len(values) == 1 and len(rows) == len(ids)
        odd, seen = (1, 1) if is_one_user or is_one_row else (len(rows), len(ids))
        share.count(odd, seen)
        share.note(values[row].as_py() for row in rows[:: len(rows) // _EXAMPLES + 1].tolist())

        fitted_type = element(fit.statistics.types[0])
        found_type = element(type_name(values.type))
        is_other_type = family(found_type) not in (family(fitted_type), None)
        is_misread = is_other_type and not is_one_value and ids.max() < first_known_id
        if share.is_fault(fit) or (is_misread and not share.is_alarmed):
            types = f" It was fitted as {fitted_type}, and now holds {found_type}." if is_other_type else ""
            self._alarm(
                share,
                f"unknown {column}",
                f"Column {column!r} is unknown in {share}: for example {values[int(rows[0])].as_py()!r:.80}, where "
                f"the fit has values such as {_commonest(fit)!r:.80}.{types} "
                "Read it as it was read for the fit, or update the features.",
            )


def _warn(topic: str, message: str) -> None:
    warn(message)


def _has_known_keys(fit: Fit) -> bool:
    return fit.statistics.counts is not None and len(fit._vocabulary) > 0


def _first_known_id(fit: Fit) -> int:
    return max(fit._counting.first_id if fit._counting else 0, FIRST_UNKNOWN_ID + 1)


def _share_of_rows(fit: Fit, odd: int) -> _Share:
    """A fit on a few rows cannot show that odd ones are rare."""
    rows = fit.statistics.rows
    return _Share(odd / rows, (odd + 1) / (rows + 1))


def _unknown_share(fit: Fit) -> _Unknown:
    """As Good and Turing showed, new data has about as many new values as the fit had values that it saw once."""
    counts, observed = fit.statistics.count_summary, max(fit.statistics.observed, 1)
    cut = (fit.statistics.counted - counts.total) / observed
    novelty = counts.singles / observed if len(fit._vocabulary) >= MANY_IDS else 0.0
    expected = min(cut + min(novelty, _MAX_NOVELTY), 1.0)
    if not (counts.commonest and holds_ids(fit, max(len(fit._vocabulary), fit._vocabulary.distinct))):
        return _Unknown(cut, expected)
    greatest = counts.commonest[0][1]
    limit = most_new(expected, cut, greatest, counts.total / len(fit._vocabulary))
    return _UnknownIds(cut, expected, most_new=limit, most_of_one=min(2 * greatest, _WINDOW - 1))


def _far_limits(fit: Fit) -> tuple[np.ndarray, np.ndarray] | None:
    """For each position, the least and the greatest number that is not far from the fitted ones.

    A clipped side has no limit. Nor has a position with too few values, or with only one, to have a deviation.
    """
    recipe = fit._recipe.element if isinstance(fit._recipe, EachStep) else fit._recipe
    distributions = fit.statistics.distributions
    if not isinstance(recipe, Scale | Bin) or not distributions:
        return None
    deviations = []
    for own in distributions:
        is_constant = differ_by_rounding(own.grid[0], own.grid[-1], fit.statistics.types[0])
        deviations.append(np.inf if is_constant or own.count < _MIN_COUNT else own.deviation)
    with np.errstate(over="ignore"):
        margins = _FAR_DEVIATIONS * np.array(deviations)
        low = np.array([own.grid[0] for own in distributions]) - margins
        high = np.array([own.grid[-1] for own in distributions]) + margins
        if isinstance(recipe, Scale) and recipe.log:
            low, high = (np.copysign(np.expm1(np.abs(limit)), limit) for limit in (low, high))
    if isinstance(recipe, Scale) and recipe.clip:
        low[:] = low if recipe.clip[0] is None else -np.inf
        high[:] = high if recipe.clip[1] is None else np.inf
    return (low, high) if np.isfinite([low, high]).any() else None


def _null_count(values: pa.Array) -> int:
    if pa.types.is_floating(values.type):
        return len(values) - int(np.count_nonzero(np.isfinite(values.to_numpy(zero_copy_only=False))))
    if pa.types.is_union(values.type):
        return int(np.count_nonzero(null_mask(values)))
    return int(values.null_count)


def _are_one_value(values: pa.Array, rows: np.ndarray) -> bool:
    first = values[int(rows[0])].as_py()
    return all(values[row].as_py() == first for row in rows[:: len(rows) // _MIN_COUNT + 1].tolist())


def _commonest(fit: Fit) -> Any:
    return fit._vocabulary.example(element(fit.statistics.types[0]))
