"""Doubles as whole digits in base 2^30. Sums of those are exact, so they do not depend on the order of the rows."""

from collections.abc import Iterator

import numpy as np

DIGIT_BITS = 30  # So an int64 holds the sum of 2^33 digits.


def digits(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each place that some finite value uses, highest first, with every value's digit there as int64.

    A value is the sum of `digit * 2 ** (DIGIT_BITS * place)`, and its digits have its sign.
    """
    rest = values
    while largest := np.abs(rest).max(initial=0):
        place = (int(np.frexp(largest)[1]) - 1) // DIGIT_BITS
        digit = np.trunc(np.ldexp(rest, -DIGIT_BITS * place))
        rest = rest - np.ldexp(digit, DIGIT_BITS * place)
        yield place, digit.astype(np.int64)


def square_parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays whose sum is exactly the square of each value (Dekker, 1971), unless it overflows or underflows."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    low = values - high
    squares = values * values
    return squares, ((high * high - squares) + 2 * high * low) + low * low
