"""`Bucketized`: a number as the id of its bin."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import (
    as_float32,
    differ_by_rounding,
    read_numbers,
    require_fitted_unit,
    require_number_type,
)
from sparkfeat.errors import SparkfeatError, finite_number, warn, whole_number
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.features.outputs import Ids, Output
from sparkfeat.features.recipes import Bin
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.numbers import SummariseNumbers
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID as FIRST_ID
from sparkfeat.vocabulary.memory import NULL_ID

_MAX_QUANTILE_BINS = 1_000


@dataclass(frozen=True)
class Bucketized(ColumnFeature):
    """A number as the id of its bin, in one column of `x_cat`. Null and NaN are 1, and the lowest bin is 2.

    A bin holds its lower edge. The outer bins have no outer edge.

    Args:
        column: It holds numbers, or durations, which count as their seconds.
        bins: How many bins of about equal counts to fit, or the edges between the bins, ascending. Tied values
            can give fewer bins, but never an empty one.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Bucketized("age", bins=[18, 65])], {"age": [30]})
        >>> fitted.encode({"age": [5, 18, 90, None]})["x_cat"].tolist()
        [[2], [3], [4], [1]]
        >>> fitted.decode("age", [3]).tolist()
        [(18.0, 65.0)]
    """

    _: KW_ONLY
    bins: int | Sequence[float]

    kind = "bucketized"
    _fit_only = ("bins",)
    _hashed_as = "number"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("bins", _bins_option)

    def check(self, *types: str) -> None:
        require_number_type(self.column, *types)

    def request(self) -> SummariseNumbers:
        if not isinstance(self.bins, int):
            return SummariseNumbers()
        return SummariseNumbers(tuple(number / self.bins for number in range(1, self.bins)))

    def observe(self, *values: pa.Array) -> np.ndarray:
        return read_numbers(values[0], self.column)[:, None]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        (distribution,) = statistics.distributions
        if not distribution.count:
            warn(f"Column {self.column!r} has no finite value, so every bin of it is empty.")
        if not isinstance(self.bins, int):
            # A float32 column holds 0.7 as 0.69999999, which would fall below an edge given as 0.7.
            rounds_down = statistics.types[0] == "float32" and (as_float32(np.array(self.bins)) < self.bins).any()
            return {"edges": list(self.bins), **({"float32_edges": True} if rounds_down else {})}
        if differ_by_rounding(distribution.grid[0], distribution.grid[-1], statistics.types[0]):
            return {"edges": []}
        # Quantiles with the same next value have nothing between them, so only the last of those is an edge.
        least = distribution.grid[0]
        edges = {}
        for quantile, next_value in zip(distribution.quantiles, distribution.next_values, strict=True):
            if next_value > least:
                edges[next_value] = quantile if quantile > least else next_value
        return {"edges": sorted(edges.values())}

    def outputs(self, fit: Fit) -> list[Output]:
        return [Ids(self.name, self.name, FIRST_ID + len(fit.parameters["edges"]) + 1, reserved=FIRST_ID)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        edges = self._recipe(fit).edges
        numbers = read_numbers(values[0], self.column)
        require_fitted_unit(values[0], self.column, fit.statistics.types[0])
        if fit._rounds_to_float32:
            numbers = as_float32(numbers)
        elif pa.types.is_float32(values[0].type) and fit.statistics.types[0] != "float32":
            # Petastorm's converter narrows doubles. A value on an edge must not fall to its other side.
            with np.errstate(over="ignore"):
                edges = edges.astype(np.float32)
        return [np.where(np.isnan(numbers), NULL_ID, FIRST_ID + np.searchsorted(edges, numbers, "right"))]

    def _recipe(self, fit: Fit) -> Bin:
        edges = np.array(fit.parameters["edges"], np.float64)
        if fit._rounds_to_float32 and "float32_edges" in fit.parameters:
            edges = as_float32(edges)
        return Bin(self.column, edges, fit._rounds_to_float32)

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        """Each bin as (low, high)."""
        bins = itertools.pairwise([-np.inf, *fit.parameters["edges"], np.inf])
        return np.fromiter([*[None] * FIRST_ID, *bins], object)[encoded]


def _bins_option(what: str, value: Any) -> int | tuple[float, ...]:
    if not isinstance(value, list | tuple | range | np.ndarray):
        return whole_number(f"{what}, unless it is a list of edges,", value, 2, _MAX_QUANTILE_BINS)
    edges = list(value)
    if edges[:1] == [-np.inf]:  # Spark's splits have both infinities.
        del edges[0]
    if edges[-1:] == [np.inf]:
        del edges[-1]
    found = tuple(finite_number(what, edge) for edge in edges)
    if not found or any(low >= high for low, high in itertools.pairwise(found)):
        raise SparkfeatError(f"{what} must be one or more edges, each above the last, but is {value!r}.")
    return found
