"""`Numeric`: numbers that are clipped, logged, filled and scaled."""

import sys
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import (
    FLOAT32_MAX,
    as_float32,
    differ_by_rounding,
    other_width,
    read_matrix,
    require_fitted_unit,
    require_number_type,
    to_float32,
)
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError, finite_number, one_of, true_or_false, warn
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.features.outputs import Numbers, Output
from sparkfeat.features.recipes import NORMAL_SCORES, NORMAL_SHARES, Scale
from sparkfeat.statistics.measured import Distribution, Statistics
from sparkfeat.statistics.numbers import SummariseNumbers

SCALES = ("standard", "minmax", "robust", "quantile", "none")

_QUARTILES = (0.25, 0.5, 0.75)
_NO_VALUES = Distribution(0, 0.0, 0.0, grid=(0.0,), edges=(), at_or_below=(), quantiles=(0.0,) * 3, next_values=())


@dataclass(frozen=True)
class Numeric(ColumnFeature):
    """A number, a Vector or a fixed-length array, as columns of `x_num`.

    A value is clipped, then logged, then scaled. The statistics are those of the clipped and logged values.

    Args:
        column: It holds a number, a Spark Vector, or an array of one length. Each position of an array has its own
            statistics and its own name, such as `features[0]`. A duration counts as its seconds.
        scale: "standard" subtracts the mean and divides by the sample standard deviation. "minmax" maps the fitted
            range to 0..1. "robust" subtracts the median and divides by the interquartile range. "quantile" gives
            the value's rank as a standard normal score. "none" leaves the value as it is.
        log: Take sign(x) * log(1 + |x|).
        clip: (low, high) in the column's own units. Either may be None.
        fill: What null, NaN and infinity become: "mean", "median", or a number in the column's own units.
        missing_flag: Add a column, NAME_missing, that is 1 where the value was filled and 0 elsewhere.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Numeric("price", missing_flag=True)], {"price": [1.0, 2.0, 3.0]})
        >>> fitted.encode({"price": [4.0, None]})["x_num"].tolist()
        [[2.0, 0.0], [0.0, 1.0]]
    """

    _: KW_ONLY
    scale: str = "standard"
    log: bool = False
    clip: tuple[float | None, float | None] | None = None
    fill: str | float = "mean"
    missing_flag: bool = False

    kind = "numeric"
    _fit_only = ("scale", "fill")
    _reads_arrays = True
    _hashed_as = "number"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("scale", one_of, SCALES)
        self._validate("log", true_or_false)
        self._validate("missing_flag", true_or_false)
        self._validate("fill", _fill_option)
        if self.clip is not None:
            self._validate("clip", _clip_option)

    @property
    def _measured_after(self) -> str:
        return " and ".join(option for option in ("clip", "log") if getattr(self, option))

    def check(self, *types: str) -> None:
        (name,) = types
        inner = "float64" if name == "vector" else name.removeprefix("list<").removesuffix(">")
        require_number_type(self.column, inner if family(inner) else name)

    def request(self) -> SummariseNumbers:
        if self.scale == "quantile":
            return SummariseNumbers(_QUARTILES, ranks=True)
        needs_quartiles = self.scale == "robust" or self.fill == "median"
        return SummariseNumbers(_QUARTILES if needs_quartiles else ())

    def observe(self, *values: pa.Array) -> np.ndarray:
        return self._clipped_and_logged(read_matrix(values[0], self.column))

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        is_array = element(statistics.types[0]) != statistics.types[0]
        if is_array and not statistics.distributions:
            raise SparkfeatError(
                f"Column {self.column!r} has only nulls, so the length of its arrays is unknown. "
                "Fit on data that has some, or leave the feature out."
            )
        distributions = statistics.distributions or (_NO_VALUES,)
        empty = [position for position, distribution in enumerate(distributions) if not distribution.count]
        if empty:
            where = f" at position {empty[0]}" if is_array else ""
            warn(f"Column {self.column!r} has no finite value{where}, so it is neither centred nor scaled.")

        type_ = element(statistics.types[0])
        scalings = [self._centre_and_spread(distribution, type_) for distribution in distributions]
        parameters: dict[str, Any] = {}
        if self.scale == "quantile":
            parameters["knots"] = [_knots(distribution, type_) for distribution in distributions]
        return parameters | {
            "array": is_array,
            "centre": [centre for centre, _ in scalings],
            "spread": [min(spread, sys.float_info.max) or 1.0 for _, spread in scalings],
            "fill": [self._fill_value(distribution) for distribution in distributions],
        }

    def _position_name(self, fit: Fit, position: int) -> str:
        return f"{self.name}[{position}]" if fit.parameters["array"] else self.name

    def outputs(self, fit: Fit) -> list[Output]:
        width = len(fit.parameters["centre"])
        names = tuple(self._position_name(fit, position) for position in range(width))
        grids = np.array([distribution.grid for distribution in fit.statistics.distributions or (_NO_VALUES,)])
        scaled = self._scaled(grids.T, fit.parameters).clip(-FLOAT32_MAX, FLOAT32_MAX)
        outputs: list[Output] = [Numbers(names, tuple(map(tuple, scaled.T.tolist())))]
        if self.missing_flag:
            flags = tuple(f"{self.name}_missing{name.removeprefix(self.name)}" for name in names)
            outputs.append(Numbers(flags, ((0.0, 1.0),) * width))
        return outputs

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        parameters = fit.parameters
        width = len(parameters["centre"])
        numbers = read_matrix(values[0], self.column)
        require_fitted_unit(values[0], self.column, fit.statistics.types[0])
        if fit._rounds_to_float32 and not pa.types.is_float32(values[0].type):
            numbers = as_float32(numbers)
        numbers = self._clipped_and_logged(numbers)
        if numbers.shape[1] == 0:
            numbers = np.full((len(numbers), width), np.nan)
        if numbers.shape[1] != width:
            raise other_width(self.column, width, numbers.shape[1])
        finite = np.isfinite(numbers)
        filled = np.where(finite, numbers, parameters["fill"])
        encoded = to_float32(self._scaled(filled, parameters), self.column)
        return [encoded, (~finite).astype(np.float32)] if self.missing_flag else [encoded]

    def _recipe(self, fit: Fit) -> Scale:
        parameters = fit.parameters
        return Scale(
            self.column,
            is_array=parameters["array"],
            rounds_to_float32=fit._rounds_to_float32,
            clip=self.clip,
            log=self.log,
            fill=parameters["fill"],
            centre=parameters["centre"],
            spread=parameters["spread"],
            knots=parameters.get("knots", []),
            missing_flag=self.missing_flag,
        )

    def _scaled(self, numbers: np.ndarray, parameters: dict[str, Any]) -> np.ndarray:
        """It overwrites `numbers`, which are [rows, width]."""
        with np.errstate(over="ignore"):
            numbers -= parameters["centre"]
            numbers /= parameters["spread"]
        for column, (values, shares) in zip(numbers.T, parameters.get("knots", ()), strict=False):
            column[:] = np.interp(np.interp(column, values, shares), NORMAL_SHARES, NORMAL_SCORES)
        return numbers

    def _clipped_and_logged(self, numbers: np.ndarray) -> np.ndarray:
        if self.clip is not None:
            numbers = np.where(np.isfinite(numbers), np.clip(numbers, *self.clip), np.nan)
        return np.copysign(np.log1p(np.abs(numbers)), numbers) if self.log else numbers

    def _centre_and_spread(self, distribution: Distribution, type_: str) -> tuple[float, float]:
        """A spread that is only rounding error counts as none."""
        low, high = distribution.grid[0], distribution.grid[-1]
        if self.scale == "standard":
            centre, spread = distribution.mean, distribution.deviation
        elif self.scale == "minmax":
            centre, spread = low, high - low
        elif self.scale == "robust":
            low, centre, high = distribution.quantiles
            spread = high - low
        else:
            return 0.0, 1.0
        return centre, 0.0 if differ_by_rounding(low, high, type_) else spread

    def _fill_value(self, distribution: Distribution) -> float:
        if self.fill == "mean":
            return distribution.mean
        if self.fill == "median":
            return distribution.quantiles[len(distribution.quantiles) // 2]
        return float(self._clipped_and_logged(np.array([self.fill]))[0])


def _knots(distribution: Distribution, type_: str) -> list[list[float]]:
    """Ascending values, and the share of the column that ranks below each.

    A tie takes its middle share, so that the scale has no jump. Values that differ by rounding alone are one tie.
    """
    if not distribution.count:
        return [[0.0], [0.5]]
    values, lowest, highest = map(np.array, distribution.ranks)
    starts = np.flatnonzero(np.append(True, ~differ_by_rounding(values[:-1], values[1:], type_)))
    ends = np.append(starts[1:], len(values)) - 1
    is_tie = differ_by_rounding(values[starts], values[ends], type_)  # A dense run of many small steps is none.
    sizes = ends - starts + 1
    tie_shares = np.repeat((lowest[starts] + highest[ends]) / 2, sizes)
    shares = np.where(np.repeat(is_tie, sizes), tie_shares, (lowest + highest) / 2)
    return [values.tolist(), shares.tolist()]


def _fill_option(what: str, value: Any) -> str | float:
    if value in ("mean", "median"):
        return value
    return finite_number(f"{what}, unless it is 'mean' or 'median',", value)


def _clip_option(what: str, value: Any) -> tuple[float | None, float | None] | None:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise SparkfeatError(f"{what} must be a pair (low, high), but is {value!r}.")
    low = None if value[0] in (None, -np.inf) else finite_number(what, value[0])
    high = None if value[1] in (None, np.inf) else finite_number(what, value[1])
    if low is not None and high is not None and low > high:
        raise SparkfeatError(f"{what} must have low <= high, but is {value!r}.")
    return None if low is None and high is None else (low, high)
