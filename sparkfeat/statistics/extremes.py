"""The least and the greatest of some numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.statistics.accumulator import Accumulator, Statistic


@dataclass(frozen=True)
class FindExtremes(Statistic):
    """Takes float64 [rows], with NaN for a missing value."""

    def accumulator(self, members: int) -> "Extremes":
        return Extremes(members)


class Extremes(Accumulator):
    def __init__(self, members: int) -> None:
        self._least = np.full(members, np.inf)
        self._greatest = np.full(members, -np.inf)

    def update(self, member: int, values: np.ndarray) -> None:
        self._least[member] = np.fmin.reduce(values, initial=self._least[member])
        self._greatest[member] = np.fmax.reduce(values, initial=self._greatest[member])

    def to_arrow(self) -> pa.Table:
        return pa.table({"least": [self._least], "greatest": [self._greatest]})

    def merge(self, other: pa.Table) -> None:
        for least, greatest in zip(other["least"], other["greatest"], strict=True):
            self._least = np.minimum(self._least, least.values.to_numpy())
            self._greatest = np.maximum(self._greatest, greatest.values.to_numpy())

    def fields(self, member: int) -> dict[str, Any]:
        least, greatest = float(self._least[member]), float(self._greatest[member])
        return {"extremes": (least, greatest) if least <= greatest else None}
