import math

import pytest

import sparkfeat as sf
from tests.helpers import fit

FEATURES = [sf.Numeric("n"), sf.Weight("w")]


def test_a_weight_is_not_scaled_and_is_left_out_with_its_column():
    fitted = fit(FEATURES, {"n": [1, 2], "w": [0, 300]})
    assert fitted.encode({"n": [1], "w": [2.5]})["weight"].tolist() == [2.5]
    assert list(fitted.encode({"n": [1]})) == ["x_num"]


@pytest.mark.parametrize(
    ("weight", "shown"), [(-0.5, "-0.5"), (math.inf, "inf"), (1e39, r"1e\+39"), (math.nan, "a null"), (None, "a null")]
)
def test_a_bad_weight_is_refused_in_the_fit_and_later(weight, shown):
    rows = {"n": [1, 2], "w": [1.0, weight]}
    with pytest.raises(sf.SparkfeatError, match=f"Weight 'w' must be .* but has {shown}"):
        fit(FEATURES, rows)
    with pytest.raises(sf.SparkfeatError, match=f"Weight 'w' must be .* but has {shown}"):
        fit(FEATURES, {"n": [1], "w": [1]}).encode(rows)


def test_weights_that_are_all_zero_are_refused():
    with pytest.raises(sf.SparkfeatError, match="'w' is 0 in every row"):
        fit(FEATURES, {"n": [1, 2], "w": [0, 0]})


def test_the_key_weight_is_taken_only_beside_a_weight():
    rows, sequence = {"weight": [[1.0]], "w": [1]}, sf.Sequence(sf.Numeric("weight"))
    assert "weight_length" in fit([sequence], rows).encode(rows)
    with pytest.raises(sf.SparkfeatError, match="batch key 'weight', which is taken"):
        fit([sequence, sf.Weight("w")], rows)
