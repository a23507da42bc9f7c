import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.feature import Bucketizer
from sklearn.preprocessing import KBinsDiscretizer

import sparkfeat as sf
from tests.helpers import fit


def ids_of(values, bins, partitions=1):
    fitted = fit([sf.Bucketized("n", bins=bins)], {"n": values}, partitions)
    return fitted.encode({"n": values})["x_cat"][:, 0], fitted


def test_quantile_bins_agree_with_scikit_learn():
    values = np.random.default_rng(0).lognormal(size=1000)
    reference = KBinsDiscretizer(10, encode="ordinal", subsample=None).fit_transform(values[:, None])[:, 0]
    np.testing.assert_array_equal(ids_of(values, 10)[0], reference + 2)


def test_given_edges_agree_with_spark(spark):
    values, splits = [-np.inf, -5.0, 0.0, 0.5, 1.0, 7.0, np.inf], [-np.inf, 0.0, 1.0, np.inf]
    df = spark.createDataFrame([(value,) for value in values], "n double")
    expected = [row.bin + 2 for row in Bucketizer(splits=splits, inputCol="n", outputCol="bin").transform(df).collect()]
    assert ids_of(values, splits)[0].tolist() == ids_of(values, [0, 1])[0].tolist() == expected


def test_null_and_nan_have_the_null_id_and_bins_decode_to_their_edges():
    ids, fitted = ids_of([None, np.nan, -1.0, 5.0], [0])
    assert ids.tolist() == [1, 1, 2, 3]
    assert fitted.decode("n", ids).tolist() == [None, None, (-np.inf, 0), (0, np.inf)]


@given(st.lists(st.integers(0, 4) | st.floats(-1e9, 1e9), min_size=1, max_size=40), st.integers(2, 12))
def test_no_bin_is_empty_and_partitioning_changes_nothing(values, bins):
    values = list(map(float, values))
    ids, fitted = ids_of(values, bins)
    assert set(ids) == set(range(2, fitted.cardinalities["n"]))
    assert len(set(ids)) <= bins
    assert ids_of(values[::-1], bins, partitions=3)[1].fingerprint == fitted.fingerprint


def test_a_value_that_fills_most_rows_still_leaves_the_others_a_bin():
    assert ids_of([0] * 95 + [1, 2, 3, 4, 5], 4)[0].tolist() == [2] * 95 + [3] * 5


def test_edges_keep_the_stated_bound_on_a_dense_cluster_among_wide_values():
    random = np.random.default_rng(0)
    values = np.concatenate([1 + random.random(60_000) * 1e-9, random.lognormal(0, 40, 40_000)])
    ids, fitted = ids_of(values, 20, partitions=7)
    assert np.abs(np.cumsum(np.bincount(ids)[2:]) / len(values) - np.arange(1, 21) / 20).max() <= 0.002
    assert ids_of(values, 20)[1].fingerprint == fitted.fingerprint


@pytest.mark.parametrize("bins", [1, 1001, 2.5, [], [2, 1], [1, 1], [np.nan], "ten"])
def test_bad_bins_are_named(bins):
    with pytest.raises(sf.SparkfeatError, match="'n': bins"):
        sf.Bucketized("n", bins=bins)


@pytest.mark.parametrize("bins", [[0.7], 2])
@pytest.mark.parametrize("fitted_type", [pa.float32(), pa.float64()])
def test_a_float32_and_the_double_that_it_stands_for_share_a_bin(bins, fitted_type):
    fitted = fit([sf.Bucketized("n", bins=bins)], {"n": pa.array([0.1, 0.7, 0.7, 0.9], fitted_type)})
    for served in ([0.7], pa.array([0.7], pa.float32())):
        assert fitted.encode({"n": served})["x_cat"].tolist() == [[3]]
