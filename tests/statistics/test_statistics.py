import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.statistics import keys
from tests.helpers import fit

RANDOM = np.random.default_rng(0)


def distribution(values, partitions=1):
    return fit([sf.Numeric("n", scale="robust")], {"n": values}, partitions).fits[0].statistics.distributions[0]


@given(st.lists(st.floats(-1e150, 1e150), min_size=2), st.integers(1, 5))
def test_moments_are_exact_under_any_partitioning(values, partitions):
    found = distribution(values, partitions)
    assert found == distribution(values[::-1])
    assert found.mean == statistics.mean(values)
    assert found.deviation == pytest.approx(statistics.stdev(values), rel=1e-12, abs=1e-320)


@pytest.mark.parametrize(
    "values",
    [
        RANDOM.normal(size=100_000),
        1.7e9 + RANDOM.random(100_000),
        np.append(1 + RANDOM.lognormal(size=60_000) * 1e-9, 10.0 ** RANDOM.uniform(-300, 300, 40_000)),
    ],
    ids=["normal", "offset", "cluster among outliers"],
)
def test_quantiles_keep_their_error_bound_under_any_partitioning(values):
    found = distribution(values)
    assert found == distribution(np.sort(values), partitions=7)
    ranks = [np.mean(values <= quantile) for quantile in found.quantiles]
    np.testing.assert_allclose(ranks, [0.25, 0.5, 0.75], atol=0.002)


def test_a_fit_stores_its_counts():
    found = fit([sf.Categorical("c", max_size=1)], {"c": ["a", "a", "b", None]}).fits[0].statistics
    assert (found.types, found.rows, found.nulls, found.counted) == (("string",), 4, 1, 3)
    assert (found.counts.tolist(), found.vocabulary.distinct) == ([2], 2)


@pytest.mark.parametrize("limit", ["MAX_KEYS", "MAX_KEY_BYTES"])
def test_vocabularies_past_a_limit_are_refused(monkeypatch, limit):
    monkeypatch.setattr(keys, limit, 50)
    data = {"small": [1] * 100, "large": list(range(100))}
    with pytest.raises(sf.SparkfeatError, match="largest is 'large'.*max_size"):
        fit([sf.Categorical("small"), sf.Categorical("large")], data, partitions=3)
    assert fit([sf.Categorical("large", max_size=10)], data).cardinalities == {"large": 13}
