from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.statistics.exact_sums import DIGIT_BITS, Moments, digits, square_parts

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@given(st.lists(FINITE))
def test_summed_digits_give_the_exact_sum(values):
    base = Fraction(2**DIGIT_BITS)
    found = sum(int(digit.sum()) * base**power for power, digit in digits(np.array(values)))
    assert found == sum(map(Fraction, values))


@given(st.floats(1e-60, 1e60) | st.floats(-1e60, -1e-60))
def test_the_parts_of_a_square_add_up_to_it_exactly(value):
    [rounded], [error] = square_parts(np.array([value]))
    assert Fraction(rounded) + Fraction(error) == Fraction(value) ** 2


def test_small_values_outlast_huge_ones_that_cancel():
    parts = [Moments.of(np.array([value])) for value in (1e16, 1.0, 1.0, -1e16)]
    assert sum(parts, Moments()).mean == 0.5
