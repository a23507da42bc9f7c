import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from tests.helpers import fit


def fit_label(values, task):
    return fit([sf.Label("l", task=task)], {"l": values})


@pytest.mark.parametrize("pair", [[0, 1], [False, True], ["no", "yes"], [2, 10], [-1.0, 1.0]])
def test_the_greater_of_two_values_is_one(pair):
    fitted = fit_label([pair[1], pair[1], pair[0]], "binary")
    y = fitted.encode({"l": pair})["y"]
    assert (y.tolist(), y.dtype) == ([0, 1], np.float32)
    assert fitted.decode_label([0.2, 0.9]).tolist() == pair


def test_classes_sort_as_numbers():
    fitted = fit_label([10, 9, 100, 100], "multiclass")
    y = fitted.encode({"l": [9, 10, 100]})["y"]
    assert (y.tolist(), y.dtype) == ([0, 1, 2], np.int64)
    assert fitted.decode_label([2, 0]).tolist() == [100, 9]


def test_a_regression_label_is_standardised_and_decodes_back():
    fitted = fit_label([10, 20, 30], "regression")
    assert fitted.encode({"l": [10, 40]})["y"].tolist() == [-1, 2]
    assert fitted.decode_label([-1, 2]).tolist() == [10, 40]


def test_a_lone_one_is_still_the_positive_class():
    with pytest.warns(sf.SparkfeatWarning, match="'l' has one value"):
        fitted = fit_label([1, 1], "binary")
    assert fitted.encode({"l": [0, 1]})["y"].tolist() == [0, 1]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_null_labels_are_counted_and_refused(task):
    with pytest.raises(sf.SparkfeatError, match="'l' has 2 null"):
        fit_label([0, 1, None, None], task)
    with pytest.raises(sf.SparkfeatError, match="'l' has 1 null"):
        fit_label([0, 1], task).encode({"l": [0, None]})


@pytest.mark.parametrize(("values", "message"), [([0, 1, 2], "has 3: 0, 1, 2"), (["yes"], "has 1: 'yes'")])
def test_a_binary_label_needs_two_values(values, message):
    with pytest.raises(sf.SparkfeatError, match=f"'l'.*{message}"):
        fit_label(values, "binary")


def test_an_unseen_class_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'l' holds 'c'"):
        fit_label(["a", "b"], "multiclass").encode({"l": ["c"]})


def test_logits_are_not_decoded():
    with pytest.raises(sf.SparkfeatError, match="got 3.5.*sigmoid"):
        fit_label([0, 1], "binary").decode_label([3.5])


def test_classes_with_a_plus_sign_sort_as_numbers():
    data = {"l": ["+1", "-1"]}
    assert fit([sf.Label("l", task="binary")], data).encode(data)["y"].tolist() == [1, 0]


@pytest.mark.parametrize("fitted_type", [pa.float32(), pa.float64()])
def test_a_float32_class_meets_the_double_that_it_stands_for(fitted_type):
    fitted = fit([sf.Label("l", task="multiclass")], {"l": pa.array([0.1, 0.7, 2], fitted_type)})
    for served in ([0.7, 0.1], pa.array([0.7, 0.1], pa.float32())):
        assert fitted.encode({"l": served})["y"].tolist() == [1, 0]
