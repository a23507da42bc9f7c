import math
from decimal import Decimal
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from sklearn.preprocessing import MinMaxScaler, QuantileTransformer, RobustScaler

import sparkfeat as sf
from tests.helpers import fit

NAN, INF = float("nan"), float("inf")


def scaled(values, applied=None, **options):
    fitted = fit([sf.Numeric("n", **options)], {"n": values})
    return fitted.encode({"n": values if applied is None else applied})["x_num"]


def test_statistics_cover_finite_values_and_the_rest_is_filled():
    found = scaled([1, 3, NAN, None, INF], missing_flag=True)
    np.testing.assert_allclose(found, [[-(0.5**0.5), 0], [0.5**0.5, 0], [0, 1], [0, 1], [0, 1]], rtol=1e-6)


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
@pytest.mark.parametrize("values", [[5.0], [5.0, 5.0, 5.0]])
def test_a_constant_column_has_scale_one(values, scale):
    assert scaled(values, [5.0, 7.0], scale=scale).tolist() == [[0], [2]]


def test_a_column_of_nulls_warns():
    with pytest.warns(sf.SparkfeatWarning, match="'n'"):
        assert scaled(pa.nulls(2, pa.float64()), [None, 3]).tolist() == [[0], [3]]


def test_no_rows_is_an_error():
    with pytest.raises(sf.SparkfeatError, match="no rows"):
        scaled(pa.array([], pa.float64()))


def test_a_large_offset_costs_no_precision():
    assert scaled([1700000000, 1700000001, 1700000002]).tolist() == [[-1], [0], [1]]


@pytest.mark.parametrize(("scale", "peer"), [("minmax", MinMaxScaler()), ("robust", RobustScaler())])
def test_scales_agree_with_scikit_learn(scale, peer):
    values = np.random.default_rng(0).lognormal(size=1001)
    np.testing.assert_allclose(scaled(values, scale=scale), peer.fit_transform(values[:, None]), atol=1e-6)


def test_a_value_is_clipped_and_then_logged():
    found = scaled([-5.0, 0.0, 500.0, INF], clip=(-1, 99), log=True, scale="none", fill=9)
    np.testing.assert_allclose(found[:, 0], [-math.log(2), 0, math.log(100), math.log(10)], rtol=1e-6)


def test_the_median_can_fill():
    assert scaled([1, 2, 90], [None], fill="median", scale="none").tolist() == [[2]]


@pytest.mark.parametrize(
    "values", [[Decimal("0.00"), Decimal("1.00")], [False, True], pa.array([0, 1]).dictionary_encode()]
)
def test_other_types_are_read_by_value(values):
    assert scaled(values, scale="none").tolist() == [[0], [1]]


def test_each_position_of_an_array_has_its_own_statistics():
    fitted = fit([sf.Numeric("n", scale="minmax")], {"n": [[0, 10], [2, 30], None, [None, 20]]})
    rows = [Vectors.dense(1, 30), Vectors.sparse(2, {1: 10.0}), None]
    assert fitted.numeric_names == ["n[0]", "n[1]"]
    assert fitted.encode({"n": rows})["x_num"].tolist() == [[0.5, 1], [0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("partitions", [1, 2])
def test_arrays_of_unequal_length_are_refused(partitions):
    with pytest.raises(sf.SparkfeatError, match="'n'.*lengths 1, 2"):
        fit([sf.Numeric("n")], {"n": [[1.0], [1.0, 2.0]]}, partitions)


def test_another_width_than_the_fitted_one_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'n' was fitted with 2 numbers a row, but now has 3"):
        scaled([[1, 2]], [[1, 2, 3]])


def test_text_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'n' must hold numbers.*'12'"):
        scaled([1.0], ["12"])


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
@given(st.lists(st.none() | st.floats(), min_size=1), st.sampled_from(sf.features.numeric.SCALES), st.booleans())
def test_every_output_is_finite(values, scale, log):
    try:
        encoded = scaled(pa.array(values, pa.float64()), scale=scale, log=log)
    except sf.SparkfeatError:
        assert not log
        assert scale != "quantile"
    else:
        assert np.isfinite(encoded).all()


def test_a_number_that_float32_cannot_hold_is_refused():
    fitted = fit([sf.Numeric("n")], {"n": [1.0, 2.0, 3.0]})
    with pytest.raises(sf.SparkfeatError, match="'n' has a value that is 1e.300 in size .* clip"):
        fitted.encode({"n": [1e300]})


@pytest.mark.parametrize("option", [{"scale": "z"}, {"clip": (2, 1)}, {"clip": 3}, {"fill": NAN}, {"log": "yes"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(sf.SparkfeatError, match=f"'n': {next(iter(option))}"):
        sf.Numeric("n", **option)


def test_the_quantile_scale_agrees_with_scikit_learn_under_any_partitioning():
    values = np.random.default_rng(0).lognormal(size=5000)
    fitted = fit([sf.Numeric("n", scale="quantile")], {"n": values})
    reference = QuantileTransformer(n_quantiles=1001, output_distribution="normal").fit(values[:, None])
    probes = np.append(values, [-1, 1e3])
    np.testing.assert_allclose(fitted.encode({"n": probes})["x_num"], reference.transform(probes[:, None]), atol=1e-4)
    again = fit([sf.Numeric("n", scale="quantile")], {"n": values}, partitions=7)
    np.testing.assert_array_equal(again.encode({"n": probes})["x_num"], fitted.encode({"n": probes})["x_num"])


def test_the_quantile_scale_gives_tied_values_their_middle_rank():
    fitted = fit([sf.Numeric("n", scale="quantile")], {"n": [0] * 500 + [1] * 500})
    assert fitted.encode({"n": [0, 1]})["x_num"][:, 0].tolist() == pytest.approx([-0.6745, 0.6745], abs=0.01)


@pytest.mark.parametrize("outlier", [[], [1e12]])
@pytest.mark.parametrize("partitions", [1, 3])
def test_rare_values_beside_a_heavy_tie_encode_by_their_rank(outlier, partitions):
    rare = [1, 12, 23, 34, 45, 56, 67, 78, 89, 100]
    values = [0] * 99_990 + rare + outlier
    scores = fit([sf.Numeric("n", scale="quantile")], {"n": values}, partitions).encode({"n": rare})["x_num"][:, 0]
    by_rank = [NormalDist().inv_cdf((99_990 + place) / (len(values) - 1)) for place in range(9)]
    assert scores[:9] == pytest.approx(by_rank, abs=0.01)
    assert (np.diff(scores) > 0).all()


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust"])
def test_rounding_error_is_no_spread(scale):
    fitted = fit([sf.Numeric("n", scale=scale)], {"n": [0.3, 0.1 + 0.2] * 50})
    assert fitted.encode({"n": [0.3, 0.4]})["x_num"][:, 0] == pytest.approx([0, 0.1], abs=1e-6)


def test_a_small_true_spread_is_kept():
    values = [1.7e18, 1.7e18 + 1e9, 1.7e18 + 2e9]
    assert fit([sf.Numeric("n")], {"n": values}).encode({"n": values})["x_num"][:, 0] == pytest.approx([-1, 0, 1])


def test_one_value_in_both_widths_of_float_is_constant():
    fitted = fit([sf.Numeric("n")], {"n": [0.7, float(np.float32(0.7))]})
    assert fitted.encode({"n": [1.7]})["x_num"][0, 0] == pytest.approx(1)
