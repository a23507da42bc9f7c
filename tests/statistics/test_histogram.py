import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.statistics.numbers import Histogram


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-9, 9), min_size=40), st.integers(2, 4))
def test_many_values_at_once_give_the_buckets_of_one_at_a_time(values, buckets):
    ascending = np.sort(np.array(values, float) + 0.0)
    singles = [Histogram.of(ascending[place : place + 1], buckets) for place in range(len(ascending))]
    expected = functools.reduce(lambda first, second: first.merged(second, buckets), singles)
    np.testing.assert_equal(vars(Histogram.of(ascending, buckets)), vars(expected))
