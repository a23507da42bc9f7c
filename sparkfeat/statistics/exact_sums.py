"""Sums of floats with no rounding, and the means and deviations that follow from them.

Float addition rounds at each step, so its result depends on the order: (1e16 + 1) + 1 is 1e16, but (1 + 1) + 1e16 is
1e16 + 2. A fit would then depend on the partitioning. But every float is an integer times a power of two, and integers
add up to the same bits in any order. So the count, the sum and the sum of squares are kept as integers, merging is
plain addition, and only the final mean and deviation are rounded. The integers take two forms:

- `Moments`, for a whole column, holds Python integers in a unit that divides every float. If that unit were a quarter,
  1.5 and 0.25 would be 6 and 1. Their sum is 7 quarters, and that of their squares is 37 sixteenths.
- `digits`, for many groups or windows at once, cuts floats into digits in base 2^30, which NumPy and Arrow can sum as
  int64. Each power of the base has its own sum, and nothing is carried until the end. In base 10:

               tens  units  tenths
      19.5        1      9       5
       0.7        0      0       7
      sum         1      9      12    which is 20.2

  Such sums can also be subtracted exactly. That is how `GroupSums` leaves out a fold.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sparkfeat.statistics.keys import order_by_value

DIGIT_BITS = 30  # So an int64 holds the sum of 2^33 digits.

CLASS, SUM, SQUARES = b"c", b"s", b"q"
MISSING, FINITE = CLASS + b"0", CLASS + b"1"

_BLOCK_GROUPS = 1 << 16  # Groups whose sums are Python integers at one time.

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
            # A squared mantissa would overflow int64, so it is made of the products of its two halves.
            high, low = mantissas >> _LIMB, mantissas & ((1 << _LIMB) - 1)

            # NumPy sums each short run of one exponent, and Python shifts the runs' sums into line.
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
            total += block_total << (least - _LEAST_EXPONENT)
            squares += block_squares << 2 * (least - _LEAST_EXPONENT)
        return cls(len(values), total, squares)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.squares + other.squares)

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


def digits(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each power of the base that some value uses, highest first, with every value's digit there as int64.

    The values must be finite. Each is the sum of `digit * 2 ** (DIGIT_BITS * power)`, and its digits have its sign.
    """
    rest = values
    while largest := np.abs(rest).max(initial=0):
        power = (int(np.frexp(largest)[1]) - 1) // DIGIT_BITS
        digit = np.trunc(scaled(rest, -DIGIT_BITS * power))
        rest = rest - scaled(digit, DIGIT_BITS * power)
        yield power, digit.astype(np.int64)


def scaled(values: np.ndarray, bits: int) -> np.ndarray:
    """`values * 2 ** bits`, as doubles. Where that factor is itself a double, a product is quicker than `ldexp`."""
    return values * 2.0**bits if abs(bits) < 1000 else np.ldexp(values, bits)


def square_parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays whose sum is exactly the square of each value (Dekker, 1971), unless it overflows or underflows."""
    stretched = values * (2.0**27 + 1)
    high = stretched - (stretched - values)
    low = values - high
    squares = values * values
    return squares, ((high * high - squares) + 2 * high * low) + low * low


class GroupMoments(NamedTuple):
    """Each is [groups, folds + 1]: of the rows outside each fold, and then of all. With no rows, all three are 0."""

    rows: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray  # The sum of the squared differences from the mean.


@dataclass(frozen=True, eq=False)
class GroupSums:
    """The sums of each group of rows, by fold. The groups are those of a vocabulary, and then one of all the rows.

    There is a row for each group and *part*. A part's name says what was added up:

    - `c` and a class's key: the rows of that class. For numbers, `c1` counts the finite ones and `c0` the others.
    - `s` and a power: the numbers' digits at that power. `q` and a power: those of their squares.
    """

    groups: np.ndarray  # Ascending.
    parts: np.ndarray  # Indices into `part_names`.
    part_names: Sequence[bytes]
    sums: np.ndarray  # int64 [rows, folds]
    extremes: np.ndarray | None  # [rows, 2]: the least and the greatest number, in the rows of FINITE.

    @property
    def group_count(self) -> int:
        return int(self.groups[-1]) + 1

    @property
    def classes(self) -> list[bytes]:
        """In ascending order, as a `Label` has them."""
        keys = [name.removeprefix(CLASS) for name in self.part_names if name.startswith(CLASS)]
        return [keys[index] for index in order_by_value(keys)]

    def rows_by_fold(self, parts: Sequence[bytes]) -> np.ndarray:
        """The sum of these parts, as [groups, folds]."""
        totals = np.zeros((self.group_count, self.sums.shape[1]), np.int64)
        for rows in map(self._rows_of, parts):
            totals[self.groups[rows]] += self.sums[rows]
        return totals

    def class_moments(self, key: bytes) -> GroupMoments:
        """Of a number that is 1 in the rows of this class, and 0 in the others."""
        count = _outside_each_fold(self.rows_by_fold([CLASS + other for other in self.classes]))
        own = _outside_each_fold(self.rows_by_fold([CLASS + key]))
        mean = own / np.maximum(count, 1)
        return GroupMoments(count, mean, (count - own) * mean)

    def number_moments(self) -> GroupMoments:
        """Each figure is rounded once, so the rows of one fold leave no trace in the figures outside it."""
        count = _outside_each_fold(self.rows_by_fold([FINITE]))
        mean, scatter = np.zeros(count.shape), np.zeros(count.shape)
        lowest = min((int(name[1:]) for name in self.part_names if name.startswith(SUM)), default=0)
        for start in range(0, len(count), _BLOCK_GROUPS):
            block = slice(start, min(start + _BLOCK_GROUPS, len(count)))
            divisors = np.maximum(count[block], 1).astype(object)
            sums = _outside_each_fold(self._integers(SUM, lowest, block))
            squares = _outside_each_fold(self._integers(SQUARES, 2 * lowest, block))
            mean[block] = sums / divisors
            scatter[block] = (divisors * squares - sums * sums) / divisors
        return GroupMoments(count, np.ldexp(mean, DIGIT_BITS * lowest), np.ldexp(scatter, 2 * DIGIT_BITS * lowest))

    def group_extremes(self) -> np.ndarray:
        """[groups, 2], with NaN for a group that has no finite number."""
        assert self.extremes is not None
        extremes = np.full((self.group_count, 2), np.nan)
        rows = self._rows_of(FINITE)
        extremes[self.groups[rows]] = self.extremes[rows]
        return extremes

    def _rows_of(self, part: bytes) -> np.ndarray:
        if part not in self.part_names:
            return np.zeros(0, int)
        return np.flatnonzero(self.parts == self.part_names.index(part))

    def _integers(self, prefix: bytes, lowest: int, block: slice) -> np.ndarray:
        """Puts digits together as Python integers [groups, folds], in units of the base to the power `lowest`."""
        first, last = np.searchsorted(self.groups, [block.start, block.stop])
        totals = np.zeros((block.stop - block.start, self.sums.shape[1]), object)
        for number, name in enumerate(self.part_names):
            if name.startswith(prefix):
                rows = first + np.flatnonzero(self.parts[first:last] == number)
                shift = DIGIT_BITS * (int(name[1:]) - lowest)
                totals[self.groups[rows] - block.start] += self.sums[rows].astype(object) << shift
        return totals


def _outside_each_fold(by_fold: np.ndarray) -> np.ndarray:
    """From [groups, folds] to [groups, folds + 1]: the total without each fold, and then the whole total."""
    whole = by_fold.sum(axis=1, keepdims=True)
    return np.hstack([whole - by_fold, whole])
