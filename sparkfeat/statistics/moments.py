"""Mean and deviation from exact integer sums.

A float is an integer times a power of two, so its sum and its sum of squares can be kept without rounding.
Merging is then plain addition: no cancellation, and the same bits in any order.
"""

import math
import sys
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

_LEAST_EXPONENT = -1073  # What np.frexp gives for the smallest float64.
_UNIT = 1 << (53 - _LEAST_EXPONENT)  # `total` counts in 1 / _UNIT, and `squares` in 1 / _UNIT ** 2.
_LIMB = 27  # Half a mantissa.
_RUN = 256  # So many mantissas, or products of two limbs, can be summed in int64.
_BLOCK_ROWS = 1 << 15


@dataclass(frozen=True)
class Moments:
    """The count, the sum and the sum of squares of some numbers, all exact."""

    count: int = 0
    total: int = 0
    squares: int = 0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Sums `values`, which must be finite. It is quickest when they are sorted, which groups equal exponents."""
        total = squares = 0
        for start in range(0, len(values), _BLOCK_ROWS):
            fractions, exponents = np.frexp(values[start : start + _BLOCK_ROWS])
            mantissas = (fractions * 2.0**53).astype(np.int64)
            high, low = mantissas >> _LIMB, mantissas & ((1 << _LIMB) - 1)
            starts_run = np.append(True, exponents[1:] != exponents[:-1])
            starts_run[::_RUN] = True
            runs = np.flatnonzero(starts_run)
            least = int(exponents[runs].min())  # The block is summed in this unit, to keep its integers short.
            shifts = (exponents[runs] - least).tolist()
            sums = (np.add.reduceat(terms, runs).tolist() for terms in (mantissas, low * low, low * high, high * high))
            block_total = block_squares = 0
            for shift, plain, lows, mixed, highs in zip(shifts, *sums, strict=True):
                block_total += plain << shift
                block_squares += (lows + (2 * mixed << _LIMB) + (highs << 2 * _LIMB)) << 2 * shift
            total += block_total << least - _LEAST_EXPONENT
            squares += block_squares << 2 * (least - _LEAST_EXPONENT)
        return cls(len(values), total, squares)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.squares + other.squares)

    def __mul__(self, times: int) -> "Moments":
        return Moments(self.count * times, self.total * times, self.squares * times)

    @property
    def mean(self) -> float:
        return self.total / (self.count * _UNIT) if self.count else 0.0

    @property
    def deviation(self) -> float:
        """The sample standard deviation, or 0 for fewer than two values."""
        if self.count < 2:
            return 0.0
        variance = (self.count * self.squares - self.total**2) // (self.count * (self.count - 1))
        deviation = Fraction(math.isqrt(variance), _UNIT)
        return float(min(deviation, Fraction(sys.float_info.max)))
