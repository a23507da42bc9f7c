import sys
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, finite_number, one_of, true_or_false, warn
from sparkfeat.features.base import ColumnFeature, Fit
from sparkfeat.numbers import read_matrix, require_number_type, to_float32
from sparkfeat.outputs import Numbers, Output
from sparkfeat.statistics.model import Distribution, Statistics, SummariseNumbers
from sparkfeat.types import element, family

SCALES = ("standard", "minmax", "robust", "none")

_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Numeric(ColumnFeature):
    """A number, a Vector or a fixed-length array, as columns of `x_num`.

    A value is clipped, then logged, then scaled. The statistics are those of the clipped and logged values.

    Args:
        scale: "standard" (mean and sample deviation), "minmax" (to 0..1), "robust" (median and interquartile
            range) or "none".
        log: Take sign(x) * log(1 + |x|).
        clip: (low, high) in the column's own units. Either may be None.
        fill: What null, NaN and infinity become: "mean", "median", or a number in the column's own units.
        missing_flag: Add a column, NAME_missing, that is 1 where the value was filled and 0 elsewhere.
    """

    _: KW_ONLY
    scale: str = "standard"
    log: bool = False
    clip: tuple[float | None, float | None] | None = None
    fill: str | float = "mean"
    missing_flag: bool = False

    kind = "numeric"
    fit_only = ("scale", "fill")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate("scale", one_of, SCALES)
        self.validate("log", true_or_false)
        self.validate("missing_flag", true_or_false)
        self.validate("fill", _fill_option)
        if self.clip is not None:
            self.validate("clip", _clip_option)

    def check(self, *types: str) -> None:
        (name,) = types
        inner = "float64" if name == "vector" else name.removeprefix("list<").removesuffix(">")
        require_number_type(self.column, inner if family(inner) else name)

    def request(self) -> SummariseNumbers:
        return SummariseNumbers(_QUARTILES if self.scale == "robust" or self.fill == "median" else ())

    def observe(self, *values: pa.Array) -> np.ndarray:
        return self._reshaped(read_matrix(values[0], self.column))

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        is_array = element(statistics.types[0]) != statistics.types[0]
        if is_array and not statistics.distributions:
            raise SparkfeatError(
                f"Column {self.column!r} has only nulls, so the length of its arrays is unknown. "
                "Fit on data that has some, or leave the feature out."
            )
        distributions = statistics.distributions or (Distribution(0, 0.0, 0.0, (0.0,), (0,), (0.0,) * 3),)
        if empty := [position for position, one in enumerate(distributions) if not one.count]:
            where = f" at position {empty[0]}" if is_array else ""
            warn(f"Column {self.column!r} has no finite value{where}, so it is neither centred nor scaled.")
        centres, spreads = zip(*map(self._centre_and_spread, distributions), strict=True)
        return {
            "array": is_array,
            "centre": list(centres),
            "spread": [min(spread, sys.float_info.max) or 1.0 for spread in spreads],
            "fill": [self._fill_value(distribution) for distribution in distributions],
        }

    def outputs(self, fit: Fit) -> list[Output]:
        positions = range(len(fit.parameters["centre"]))
        suffixes = [f"[{position}]" for position in positions] if fit.parameters["array"] else [""]
        stems = [self.name, f"{self.name}_missing"] if self.missing_flag else [self.name]
        return [Numbers(tuple(stem + suffix for suffix in suffixes)) for stem in stems]

    def encode(self, fit: Fit, *values: pa.Array) -> list[np.ndarray]:
        parameters, width = fit.parameters, len(fit.parameters["centre"])
        numbers = self.observe(*values)
        if numbers.shape[1] == 0:
            numbers = np.full((len(numbers), width), np.nan)
        if numbers.shape[1] != width:
            raise SparkfeatError(
                f"Column {self.column!r} was fitted with {width} numbers a row, but now has "
                f"{numbers.shape[1]}. Build it as it was built for the fit."
            )
        finite = np.isfinite(numbers)
        scaled = np.where(finite, numbers, parameters["fill"])
        with np.errstate(over="ignore"):
            scaled -= parameters["centre"]
            scaled /= parameters["spread"]
        encoded = to_float32(scaled, self.column)
        return [encoded, (~finite).astype(np.float32)] if self.missing_flag else [encoded]

    def _reshaped(self, numbers: np.ndarray) -> np.ndarray:
        if self.clip is not None:
            numbers = np.where(np.isfinite(numbers), np.clip(numbers, *self.clip), np.nan)
        return np.copysign(np.log1p(np.abs(numbers)), numbers) if self.log else numbers

    def _centre_and_spread(self, distribution: Distribution) -> tuple[float, float]:
        if self.scale == "standard":
            return distribution.mean, distribution.deviation
        if self.scale == "minmax":
            return distribution.grid[0], distribution.grid[-1] - distribution.grid[0]
        if self.scale == "robust":
            lower, median, upper = distribution.quantiles
            return median, upper - lower
        return 0.0, 1.0

    def _fill_value(self, distribution: Distribution) -> float:
        if self.fill == "mean":
            return distribution.mean
        if self.fill == "median":
            return distribution.quantiles[1]
        return float(self._reshaped(np.array([self.fill]))[0])


def _fill_option(what: str, value: Any) -> str | float:
    if value in ("mean", "median"):
        return value
    return finite_number(f"{what}, unless it is 'mean' or 'median',", value)


def _clip_option(what: str, value: Any) -> tuple[float | None, float | None] | None:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise SparkfeatError(f"{what} must be a pair (low, high), but is {value!r}.")
    low, high = (
        None if bound in (None, unbounded) else finite_number(what, bound)
        for bound, unbounded in zip(value, (-np.inf, np.inf), strict=True)
    )
    if low is not None and high is not None and low > high:
        raise SparkfeatError(f"{what} must have low <= high, but is {value!r}.")
    return None if low is None and high is None else (low, high)
