"""`Weight`: how much each row counts in training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.numbers import FLOAT32_MAX, read_numbers, require_number_type
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.features.outputs import Output, Weights
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.numbers import SummariseNumbers


@dataclass(frozen=True)
class Weight(ColumnFeature):
    """How much each row counts in training, as `weight` float32 [rows]. It is not scaled, and is no input.

    Like a label, it is left out where the data has no column for it. The fit's statistics are not weighted.

    Args:
        column: It holds numbers. One that is negative, null or not finite is an error.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"clicks": [2, 0, 5]}
        >>> sf.fit([sf.Weight("clicks")], rows).encode(rows)["weight"].tolist()
        [2.0, 0.0, 5.0]
    """

    kind = "weight"
    _is_step = False
    _is_input = False

    def check(self, *types: str) -> None:
        require_number_type(self.column, types[0])

    def request(self) -> SummariseNumbers:
        return SummariseNumbers()

    def _check_values(self, *values: pa.Array) -> None:
        self._read(values[0])

    def observe(self, *values: pa.Array) -> np.ndarray:
        return read_numbers(values[0], self.column)[:, None]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if not statistics.distributions[0].mean:
            raise SparkfeatError(f"Weight {self.column!r} is 0 in every row, so no row would count. Check the column.")
        return {}

    def _refit(self, fit: Fit, statistics: Statistics) -> Fit:
        """The mean scales no value, and training needs that of the present rows."""
        return replace(fit, statistics=replace(statistics, first_distributions=None), parameters=self.fit(statistics))

    def outputs(self, fit: Fit) -> list[Output]:
        return [Weights(fit.statistics.distributions[0].mean)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        return [self._read(values[0]).astype(np.float32)]

    def _read(self, values: pa.Array) -> np.ndarray:
        weights = read_numbers(values, self.column)
        wrong = weights[~((weights >= 0) & (weights <= FLOAT32_MAX))]
        if len(wrong):
            found = "a null or NaN" if np.isnan(wrong[0]) else wrong[0]
            raise SparkfeatError(
                f"Weight {self.column!r} must be a finite float32 of at least 0, but has {found}. "
                "Mend those rows, or filter them out."
            )
        return weights
