from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Output, Target
from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.keys import key_value, read_keys, require_key_type
from sparkfeat.columns.numbers import as_float32, differ_by_rounding, read_numbers, require_number_type, to_float32
from sparkfeat.columns.spellings import are_numbers, plain_keys
from sparkfeat.columns.types import element, type_name
from sparkfeat.errors import SparkfeatError, listed, one_of, warn
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.model import Statistics
from sparkfeat.statistics.numbers import SummariseNumbers
from sparkfeat.vocabulary import ABSENT, Vocabulary

TASKS = ("binary", "multiclass", "regression")

_PAIRS = {key.encode(): pair for pair in (["0", "1"], ["false", "true"]) for key in pair}
_SHOWN = 5  # Values kept for a binary label: enough to show what is wrong when there are more than two.


@dataclass(frozen=True)
class Label(ColumnFeature):
    """The column to predict, as `y` [rows]. A null label, and a class that the fit did not see, are errors.

    Args:
        column: It holds the classes, or for regression the numbers.
        task: "binary" gives float32, and the greater of the two values is 1. "multiclass" gives int64, with the classes
            in ascending order. "regression" gives float32, standardised.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"bought": ["no", "yes", "no"]}
        >>> sf.fit([sf.Label("bought", task="binary")], rows).encode(rows)["y"].tolist()
        [0.0, 1.0, 0.0]
    """

    _: KW_ONLY
    task: str

    kind = "label"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate("task", one_of, TASKS)

    @property
    def is_label(self) -> bool:
        return True

    def check(self, *types: str) -> None:
        require_type = require_number_type if self.task == "regression" else require_key_type
        require_type(self.column, types[0])

    def request(self) -> Statistic:
        if self.task == "regression":
            return SummariseNumbers()
        return CountKeys(self.name, max_size=_SHOWN if self.task == "binary" else None, sort_by_value=True)

    def observe(self, *values: pa.Array) -> Any:
        if self.task == "regression":
            return read_numbers(values[0], self.column)[:, None]
        return read_keys(values[0], self.column)

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if statistics.vocabulary is None:
            (distribution,) = statistics.distributions
            self._refuse_missing(statistics.observed - distribution.count)
            is_constant = differ_by_rounding(distribution.grid[0], distribution.grid[-1], statistics.types[0])
            return {"centre": distribution.mean, "spread": 1.0 if is_constant else distribution.deviation or 1.0}
        self._refuse_missing(statistics.observed - statistics.counted)
        found = statistics.vocabulary.distinct
        pair = _PAIRS.get(plain_keys(statistics.vocabulary.keys)[0].as_py()) if found == 1 else None
        if self.task == "binary" and pair:
            warn(f"Label {self.column!r} has one value only. Its classes are taken to be {pair[0]} and {pair[1]}.")
            return {"classes": pair}
        if found < 2 or (self.task == "binary" and found > 2):
            need = "exactly two values" if self.task == "binary" else "two or more values"
            way_out = "Fit on data that has every class." if found < 2 else "Use task='multiclass'."
            raise SparkfeatError(
                f"Label {self.column!r} needs {need}, but has {found:,}"
                f"{', among them' if found > _SHOWN else ':'} "
                f"{_show(statistics.vocabulary, statistics.types[0])}. {way_out}"
            )
        return {}

    def outputs(self, fit: Fit) -> list[Output]:
        if self.task == "regression":
            return [Target(self.task, 0, fit.parameters["centre"], fit.parameters["spread"])]
        return [Target(self.task, len(_classes(fit)))]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        if self.task == "regression":
            numbers = read_numbers(values[0], self.column)
            self._refuse_missing(int((~np.isfinite(numbers)).sum()))
            return [to_float32((numbers - fit.parameters["centre"]) / fit.parameters["spread"], self.column)]
        if pa.types.is_union(values[0].type):  # The spellings that a value meets depend on its own type.
            return [by_member(values[0], lambda member: pa.array(self.encode(fit, member)[0])).to_numpy()]
        fitted_type = element(fit.statistics.types[0])
        keys, codes = read_keys(values[0], self.column, fitted_type)
        self._refuse_missing(int(null_mask(keys)[codes].sum()))
        found_type = type_name(values[0].type)
        places, _ = _classes(fit).look_up(keys, found_type, not fit.is_exact)
        if "float32" in (fitted_type, found_type) and (places == ABSENT).any():
            places = np.where(places == ABSENT, _places_as_float32(keys, _classes(fit)), places)
        classes = places[codes]
        unseen = codes[classes == ABSENT]
        if len(unseen):
            value = key_value(keys[int(unseen[0])].as_py(), fitted_type)
            raise SparkfeatError(
                f"Label {self.column!r} holds {value!r}, which is not among the fitted classes "
                f"({_show(_classes(fit), fitted_type)}). Filter such rows out, or fit on data that has it."
            )
        return [classes]

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        if self.task == "regression":
            return encoded.astype(np.float64) * fit.parameters["spread"] + fit.parameters["centre"]
        last = len(_classes(fit)) - 1
        valid = (encoded >= 0) & (encoded <= last) & (self.task == "binary" or encoded % 1 == 0)
        if not valid.all():
            need = "0, 1 or a probability" if self.task == "binary" else f"a class from 0 to {last}"
            raise SparkfeatError(
                f"Label {self.column!r} decodes {need}, but got {encoded[~valid].flat[0]}. "
                f"Take the {'sigmoid' if self.task == 'binary' else 'argmax'} of logits first."
            )
        classes = np.floor(encoded + 0.5).astype(np.int64)
        return _classes(fit).values(classes, element(fit.statistics.types[0]))

    def _refuse_missing(self, count: int) -> None:
        if count:
            raise SparkfeatError(
                f"Label {self.column!r} has {count:,} null or non-finite value{'s' if count > 1 else ''}. "
                "Filter those rows out, or drop the column to encode without labels."
            )


def _classes(fit: Fit) -> Vocabulary:
    return Vocabulary(pa.array(fit.parameters["classes"]), 2) if "classes" in fit.parameters else fit.vocabulary


def _places_as_float32(keys: pa.Array, classes: Vocabulary) -> np.ndarray:
    """For each key, the one class that float32 cannot tell from it, or ABSENT. So 0.7 meets 0.699999988."""
    same = _fractions(keys)[:, None] == _fractions(classes.keys)
    return np.where(same.sum(axis=1) == 1, same.argmax(axis=1), ABSENT)


def _fractions(keys: pa.Array) -> np.ndarray:
    """NaN for what is no number, and for a whole number, whose key is exact in any type."""
    numbers = np.full(len(keys), np.nan)
    is_number = are_numbers(keys)
    numbers[is_number] = [float(key) for key in keys.filter(pa.array(is_number)).to_pylist()]
    return as_float32(np.where(numbers % 1 == 0, np.nan, numbers))


def _show(classes: Vocabulary, fitted_type: str) -> str:
    shown = listed(classes.values(np.arange(min(len(classes), _SHOWN)), element(fitted_type)))
    return shown + (", ..." if len(classes) > _SHOWN else "")
