"""`Exact`: an array of numbers that add, subtract and multiply with no rounding.

A window's sum is the difference of two running sums. With doubles, one huge value would spoil every later window, and
the result would depend on where a partition starts. So each number is kept as its digits in base 2^30, as
`sparkfeat.statistics.exact_sums` explains, and only the result is rounded.
"""

from dataclasses import dataclass

import numpy as np

from sparkfeat.statistics.exact_sums import DIGIT_BITS, digits, scaled

_HALF_BASE = 1 << (DIGIT_BITS - 1)
_PRODUCTS_PER_CARRY = 7  # An int64 holds the sum of so many products of two digits.


@dataclass(frozen=True)
class Exact:
    """Each number is the sum of `digit * 2 ** (30 * power)`. An array of one number stands for any length."""

    digits: dict[int, np.ndarray]  # int64, by power. Powers at which all the digits are 0 may be left out.

    @classmethod
    def of(cls, values: np.ndarray) -> "Exact":
        """The values must be finite."""
        return cls(dict(digits(values)))

    def __add__(self, other: "Exact") -> "Exact":
        total = dict(self.digits)
        for power, digit in other.digits.items():
            total[power] = total[power] + digit if power in total else digit
        return Exact(total)

    def __mul__(self, other: "Exact") -> "Exact":
        """No digit of either may reach the base. `of` and `carried` see to that."""
        product = Exact({})
        for number, (power, digit) in enumerate(self.digits.items(), start=1):
            product += Exact({power + other_power: digit * factor for other_power, factor in other.digits.items()})
            if number % _PRODUCTS_PER_CARRY == 0:
                product = product.carried()
        return product

    def times(self, factors: np.ndarray | int) -> "Exact":
        """For small integers, or a mask."""
        return Exact({power: digit * factors for power, digit in self.digits.items()})

    def running(self) -> "Exact":
        """The sum of none, of the first, of the first two, and so on."""
        sums = {}
        for power, digit in self.digits.items():
            sums[power] = np.zeros(len(digit) + 1, np.int64)
            np.cumsum(digit, out=sums[power][1:])
        return Exact(sums)

    def between(self, starts: np.ndarray, stops: np.ndarray) -> "Exact":
        """The sum of each span, from `running` sums."""
        return Exact({power: sums.take(stops) - sums.take(starts) for power, sums in self.digits.items()})

    def carried(self) -> "Exact":
        """The same numbers with every digit from minus half the base up to half of it. That form is unique."""
        waiting, done = dict(self.digits), {}
        while waiting:
            power = min(waiting)
            digit = waiting.pop(power)
            carry = (digit + _HALF_BASE) >> DIGIT_BITS
            done[power] = digit - (carry << DIGIT_BITS)
            if carry.any():
                waiting[power + 1] = waiting[power + 1] + carry if power + 1 in waiting else carry
        return Exact(done)

    def rounded(self, length: int) -> np.ndarray:
        """As doubles. A power whose digits are 0 changes no bit, so the other numbers of the array play no part."""
        total = np.zeros(length)
        with np.errstate(over="ignore", invalid="ignore"):
            for power in sorted(self.digits, reverse=True):
                total += scaled(self.digits[power], DIGIT_BITS * power)
        return total

    def square_root_over(self, divisors: np.ndarray) -> np.ndarray:
        """The square root of each number over its divisor. The numbers themselves may be too large for a double."""
        # Each number is fraction * 2 ** (30 * top), where top is the highest power so far whose digit is not 0.
        fractions, tops = np.zeros(len(divisors)), np.zeros(len(divisors), np.int32)
        for power, digit in sorted(self.carried().digits.items()):
            new_tops = np.where(digit != 0, np.int32(power), tops)
            fractions = digit + np.ldexp(fractions, DIGIT_BITS * (tops - new_tops))
            tops = new_tops
        with np.errstate(over="ignore"):
            return np.ldexp(np.sqrt(fractions / divisors), DIGIT_BITS // 2 * tops)
