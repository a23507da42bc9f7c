"""The additive model that candidates are tried in."""

import numpy as np
import pytest

from sparkfeat.inference.trial import Trial, ranges_of

ROWS = 6_000
HALVES = np.array([np.arange(ROWS) % 2 == 0, np.arange(ROWS) % 2 == 1])


def test_the_gain_is_the_share_of_the_variance_that_the_groups_explain():
    random = np.random.default_rng(0)
    groups = random.integers(2, size=ROWS)
    y = 2.0 * groups + random.normal(size=ROWS)  # Each part has a variance of 1.
    trial = Trial(y[:, None], False, HALVES)
    assert trial.gain(groups).size == pytest.approx(0.5, abs=0.03)
    trial.add(groups)
    assert trial.loss == pytest.approx(0.5, abs=0.03)
    assert not trial.gain(groups).is_clear(3, least=1e-4)


@pytest.mark.parametrize("count", [2, 50, 3_000])
@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_noise_has_no_clear_gain_and_an_effect_has(count, rate):
    random = np.random.default_rng(count)
    groups = random.integers(count, size=ROWS)
    y = random.random(ROWS) < np.where(groups % 2, 1.9, 0.1) * rate
    trial = Trial(y[:, None], True, HALVES)
    assert not any(trial.gain(random.permutation(groups)).is_clear(3, least=1e-4) for _ in range(20))
    assert trial.gain(groups).is_clear(3) or (count, rate) == (3_000, 0.02)


def test_ranges_keep_the_order_and_set_nulls_a_common_value_and_the_tail_apart():
    numbers = np.concatenate([[np.nan], np.zeros(5_000), np.arange(1.0, 5_000)])
    groups = ranges_of(numbers)
    assert (np.diff(groups) >= 0).all()
    assert groups[0] < groups[1] == groups[5_000] < groups[5_001]
    assert 30 <= (groups == groups[-1]).sum() < 100
