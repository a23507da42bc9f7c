"""What a `Label` does for each task. The methods are those of `Feature`, for one column and one output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Target
from sparkfeat.columns.arrays import as_array, null_mask
from sparkfeat.columns.keys import key_value, read_keys, refuse_fractions, require_key_type
from sparkfeat.columns.numbers import MAX_WIDTH, differ_by_rounding, read_numbers, require_number_type, to_float32
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.columns.steps import read_steps
from sparkfeat.columns.tokens import read_tokens
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.columns.unicode import composed
from sparkfeat.errors import SparkfeatError, listed, warn
from sparkfeat.features.base import Fit
from sparkfeat.features.categorical import encode_ids
from sparkfeat.features.classes import SHOWN, class_numbers, classes_of_label, in_order, refuse_missing, show_classes
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.model import Statistics
from sparkfeat.statistics.numbers import SummariseNumbers
from sparkfeat.vocabulary import ABSENT, FIRST_UNKNOWN_ID, NULL_ID, Vocabulary

_PAIRS = {key.encode(): pair for pair in (["0", "1"], ["false", "true"]) for key in pair}


@dataclass(frozen=True)
class Task(ABC):
    column: str
    name: str

    def check(self, type_: str) -> None:
        require_key_type(self.column, type_)

    def screen(self, values: pa.Array) -> None:  # noqa: B027
        pass

    def observe(self, values: pa.Array) -> Any:
        return read_keys(values, self.column)

    @abstractmethod
    def request(self) -> Statistic: ...

    @abstractmethod
    def fit(self, statistics: Statistics) -> dict[str, Any]: ...

    @abstractmethod
    def target(self, fit: Fit) -> Target: ...

    @abstractmethod
    def encode(self, fit: Fit, values: pa.Array) -> np.ndarray: ...

    @abstractmethod
    def decode(self, fit: Fit, y: np.ndarray) -> np.ndarray: ...

    def _require_probabilities(self, y: np.ndarray) -> None:
        self._require(y, (y >= 0) & (y <= 1), "0, 1 or a probability", "sigmoid")

    def _require_classes(self, y: np.ndarray, count: int) -> None:
        self._require(y, (y >= 0) & (y < count) & (y % 1 == 0), f"a class from 0 to {count - 1}", "argmax")

    def _require(self, y: np.ndarray, is_valid: np.ndarray, need: str, function: str) -> None:
        if not is_valid.all():
            raise SparkfeatError(
                f"Label {self.column!r} decodes {need}, but got {y[~is_valid].flat[0]}. "
                f"Take the {function} of logits first."
            )


class Regression(Task):
    def check(self, type_: str) -> None:
        require_number_type(self.column, type_)

    def request(self) -> Statistic:
        return SummariseNumbers()

    def observe(self, values: pa.Array) -> np.ndarray:
        return read_numbers(values, self.column)[:, None]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        (distribution,) = statistics.distributions
        refuse_missing(self.column, statistics.observed - distribution.count)
        is_constant = differ_by_rounding(distribution.grid[0], distribution.grid[-1], statistics.types[0])
        return {"centre": distribution.mean, "spread": 1.0 if is_constant else distribution.deviation or 1.0}

    def target(self, fit: Fit) -> Target:
        return Target("regression", 0, fit.parameters["centre"], fit.parameters["spread"], self.name)

    def encode(self, fit: Fit, values: pa.Array) -> np.ndarray:
        numbers = read_numbers(values, self.column)
        refuse_missing(self.column, int((~np.isfinite(numbers)).sum()))
        return to_float32((numbers - fit.parameters["centre"]) / fit.parameters["spread"], self.column)

    def decode(self, fit: Fit, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float64) * fit.parameters["spread"] + fit.parameters["centre"]


@dataclass(frozen=True)
class Classes(Task):
    """One class a row, out of two or out of many."""

    is_binary: bool
    given: Sequence[Any] | None  # The classes in their order, if the declaration lists them.

    def request(self) -> Statistic:
        return CountKeys(self.name, max_size=SHOWN if self.is_binary else None, sort_by_value=True)

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        assert statistics.vocabulary is not None
        refuse_missing(self.column, statistics.observed - statistics.counted)
        if self.given is not None:
            return self._parameters(self._given_keys(self.given, statistics), statistics.vocabulary)
        found = statistics.vocabulary.distinct
        if self.is_binary and found == 1 and len(statistics.class_order) == 2:
            return {"classes": list(statistics.class_order)}
        pair = _PAIRS.get(plain_keys(statistics.vocabulary.keys)[0].as_py()) if found == 1 else None
        if self.is_binary and pair:
            warn(f"Label {self.column!r} has one value only. Its classes are taken to be {pair[0]} and {pair[1]}.")
            return {"classes": pair}
        if found < 2 or (self.is_binary and found > 2):
            need = "exactly two values" if self.is_binary else "two or more values"
            way_out = "Fit on data that has every class." if found < 2 else "Use task='multiclass'."
            raise SparkfeatError(
                f"Label {self.column!r} needs {need}, but has {found:,}"
                f"{', among them' if found > SHOWN else ':'} "
                f"{show_classes(statistics.vocabulary, statistics.types[0])}. {way_out}"
            )
        keys = in_order(statistics.vocabulary.keys.to_pylist(), statistics.class_order)
        return self._parameters(keys, statistics.vocabulary)

    def _given_keys(self, given: Sequence[Any], statistics: Statistics) -> list[bytes]:
        """The keys of the given classes. One that the data has is spelled as it is there."""
        assert statistics.vocabulary is not None
        found = statistics.vocabulary.keys
        values = composed(as_array(list(given), self.column))
        keys, codes = read_keys(values, self.column)
        classes = Vocabulary(keys.take(codes), len(codes))
        places, _ = classes.look_up(found, element(statistics.types[0]), any_spelling=True)
        spelled = classes.keys.to_pylist()
        for number, (key, place) in enumerate(zip(found.to_pylist(), places.tolist(), strict=True)):
            if place == ABSENT or place in places[:number]:
                raise SparkfeatError(
                    f"Label {self.column!r} holds {key_value(key, element(statistics.types[0]))!r}, which is not among "
                    f"its classes {listed(given)}. List it, or filter such rows out."
                )
            spelled[place] = key
        return list(spelled)

    def _parameters(self, keys: list[bytes], ascending: Vocabulary) -> dict[str, Any]:
        return {} if keys == ascending.keys.to_pylist() else {"classes": [key.decode() for key in keys]}

    def target(self, fit: Fit) -> Target:
        return Target("binary" if self.is_binary else "multiclass", len(classes_of_label(fit)), name=self.name)

    def encode(self, fit: Fit, values: pa.Array) -> np.ndarray:
        return class_numbers(fit, values, self.column)

    def decode(self, fit: Fit, y: np.ndarray) -> np.ndarray:
        classes = classes_of_label(fit)
        if self.is_binary:
            self._require_probabilities(y)
        else:
            self._require_classes(y, len(classes))
        return classes.values(np.floor(y + 0.5).astype(np.int64), element(fit.statistics.types[0]))


@dataclass(frozen=True)
class SharedIds(Task):
    """One class a row, where the classes are the ids of other features' vocabulary."""

    vocabulary: str

    def request(self) -> Statistic:
        return CountKeys(self.vocabulary, follows=True)

    def screen(self, values: pa.Array) -> None:
        refuse_fractions(values, self.column)

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        assert statistics.counting is not None
        refuse_missing(self.column, statistics.observed - statistics.counted)
        return {"oov_buckets": statistics.counting.oov_buckets}

    def target(self, fit: Fit) -> Target:
        reserved = FIRST_UNKNOWN_ID + fit.parameters["oov_buckets"]
        return Target("multiclass", reserved + len(fit.vocabulary), name=self.name, reserved=reserved)

    def encode(self, fit: Fit, values: pa.Array) -> np.ndarray:
        ids = encode_ids(fit, values, self.column, fit.parameters["oov_buckets"])
        refuse_missing(self.column, int((ids == NULL_ID).sum()))
        return ids

    def decode(self, fit: Fit, y: np.ndarray) -> np.ndarray:
        target = self.target(fit)
        self._require_classes(y, target.classes)
        return fit.vocabulary.values(y.astype(np.int64) - target.reserved, element(fit.statistics.types[0]))


@dataclass(frozen=True)
class SetsOfClasses(Task):
    """Any number of classes a row."""

    separator: str | None

    def check(self, type_: str) -> None:
        if self.separator is not None:
            require_key_type(self.column, type_)
        elif type_ != "null" and not (type_.startswith("list<") and family(type_[len("list<") : -1])):
            raise SparkfeatError(
                f"Label {self.column!r} is multilabel, so it must hold lists of classes, but holds {type_}. "
                "Collect them into an array, or for text such as 'a|b' give separator='|'."
            )

    def request(self) -> Statistic:
        return CountKeys(self.name, max_size=MAX_WIDTH, sort_by_value=True)

    def observe(self, values: pa.Array) -> Any:
        members, _ = self._read(values)
        return read_keys(members, self.column)

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        classes = statistics.vocabulary
        assert classes is not None
        null_lists = statistics.nulls if self.separator is None else 0
        refuse_missing(self.column, null_lists + statistics.observed - statistics.counted)
        if not 0 < classes.distinct <= MAX_WIDTH:
            raise SparkfeatError(
                f"Label {self.column!r} needs from 1 to {MAX_WIDTH:,} classes, but has {classes.distinct:,}. "
                "Check the column. For many classes, declare Sequence(Label(..., task='multiclass'))."
            )
        are_flags = len(classes) <= 2 and all(key in _PAIRS for key in plain_keys(classes.keys).to_pylist())
        if are_flags and statistics.counted >= 2 * statistics.rows:
            raise SparkfeatError(
                f"Label {self.column!r} seems to hold a 0 or a 1 for each class, but it must list the classes that a "
                "row has. Give such lists, or declare a binary Label for each class."
            )
        return {}

    def target(self, fit: Fit) -> Target:
        return Target("multilabel", len(fit.vocabulary), name=self.name)

    def encode(self, fit: Fit, values: pa.Array) -> np.ndarray:
        if self.separator is None:
            refuse_missing(self.column, int(null_mask(values).sum()))
        members, counts = self._read(values)
        y = np.zeros((len(values), len(fit.vocabulary)), np.float32, order="F")  # A batch is kept as columns.
        y[np.repeat(np.arange(len(values)), counts), class_numbers(fit, members, self.column)] = 1
        return y

    def decode(self, fit: Fit, y: np.ndarray) -> np.ndarray:
        count = len(fit.vocabulary)
        if y.shape[-1:] != (count,):
            raise SparkfeatError(
                f"Label {self.column!r} decodes [rows, {count}], with a number for each class, but got "
                f"{list(y.shape)}. Give y, or the sigmoid of the logits."
            )
        self._require_probabilities(y)
        classes = fit.vocabulary.values(np.arange(count), element(fit.statistics.types[0]))
        rows = y.reshape(-1, count)
        lists = np.fromiter((classes[row >= 0.5].tolist() for row in rows), object, len(rows))
        return lists.reshape(y.shape[:-1])

    def _read(self, values: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The classes of all rows end to end, and how many each row has."""
        if self.separator is not None:
            values = read_tokens(values, self.column, self.separator)
        elif not pa.types.is_nested(values.type) and not null_mask(values).all():
            self.check(type_name(values.type))
        return read_steps(values, self.column, None)
