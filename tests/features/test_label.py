import numpy as np
import pandas as pd
import polars as pl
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


RISKS = ["high", "low", "mid", "low"]


def ordered_risks(form, values, tmp_path):
    rows = pd.DataFrame({"l": pd.Categorical(values, ["low", "mid", "high"], ordered=True)})
    if form == "parquet":
        rows.to_parquet(tmp_path / "a.parquet")
        return tmp_path / "a.parquet"
    return pl.DataFrame({"l": values}, {"l": pl.Enum(["low", "mid", "high"])}) if form == "polars" else rows


@pytest.mark.parametrize("form", ["pandas", "polars", "parquet"])
def test_an_ordered_category_keeps_its_order(form, tmp_path):
    binary = sf.fit([sf.Label("l", task="binary")], ordered_risks(form, RISKS[:2], tmp_path))
    assert binary.encode({"l": ["low", "high"]})["y"].tolist() == [0, 1]
    assert "the positive class is &#39;high&#39;" in binary._repr_html_()
    sf.fit([sf.Label("l", task="multiclass")], ordered_risks(form, RISKS, tmp_path)).save(tmp_path / "features")
    assert sf.FittedFeatures.load(tmp_path / "features").decode_label([0, 1, 2]).tolist() == ["low", "mid", "high"]


def test_a_target_encoding_is_the_share_of_an_ordered_categorys_greater_class():
    rows = pd.DataFrame({"id": range(8), "shop": list("aaaabbbb"), "l": ["high"] * 4 + ["low"] * 4})
    rows["l"] = pd.Categorical(rows["l"], ["low", "high"], ordered=True)
    fitted = sf.fit([sf.TargetEncoded("shop", target="l", fold_by="id", scale="none")], rows)
    assert fitted.encode({"shop": ["a", "b"], "id": [None, None]})["x_num"].tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("classes", "values"),
    [(["low", "high"], ["low", "high"]), ([1, 0], ["1.0", "0.0"]), ([True, False], [True, False])],
)
def test_given_classes_have_their_order_whichever_the_data_has(classes, values):
    for fitted_values in (values, values[:1]):
        fitted = fit([sf.Label("l", task="binary", classes=classes)], {"l": fitted_values})
        assert fitted.encode({"l": values})["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "multiclass", "classes": ["low", "high"]}, "'l' holds 'mid', which is not among its classes"),
        ({"task": "binary", "classes": ["low", "mid", "high"]}, "needs exactly two classes, but lists 3"),
        ({"task": "binary", "classes": ["low", "low"]}, "has 'low' more than once"),
        ({"task": "regression", "classes": [1, 2]}, "only a binary or multiclass label"),
    ],
)
def test_classes_that_do_not_suit_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Label("l", **options)], {"l": RISKS})


@pytest.mark.parametrize(
    "feature",
    [
        sf.Cross(["shop", "y"], buckets=9),
        sf.Numeric("y", name="n"),
        sf.Categorical("y", name="n"),
        sf.Bucketized("y", bins=2, name="n"),
        sf.Text("y", max_length=1, name="n"),
        sf.TargetEncoded("y", target="price", fold_by="id"),
        sf.TargetEncoded("shop", target="price", fold_by="y"),
        sf.GroupStats("y", stats=["count"]),
    ],
    ids=repr,
)
def test_no_input_may_read_a_label(feature):
    rows = {"id": [1, 2], "shop": ["a", "b"], "price": [1.0, 2.0], "y": [0, 1]}
    with pytest.raises(sf.SparkfeatError, match="reads the label 'y'"):
        sf.fit([feature, sf.Label("y", task="binary")], rows)


def test_a_weight_and_another_label_may_read_a_label():
    features = [sf.Label("y", task="binary"), sf.Label("y", task="regression", name="amount"), sf.Weight("y", name="w")]
    assert sf.fit(features, {"y": [1, 3]}).encode({"y": [3]})["weight"].tolist() == [3]
