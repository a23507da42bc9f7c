"""Columns that are named by a number, that lie in an index, or whose names collide."""

import random

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf

NUMBERED = {0: ["a", "b", "a"], 2024: [0.5, 1.5, 2.5], 1.5: ["no", "yes", "no"]}


@pytest.mark.parametrize("data", [pd.DataFrame(NUMBERED, columns=pd.Index(NUMBERED, dtype=object)), NUMBERED])
def test_a_column_that_is_named_by_a_number_goes_by_its_text(data):
    features = sf.infer_features(data, label=1.5)
    assert features == [sf.Categorical("0"), sf.Numeric(2024, scale="quantile"), sf.Label("1.5", task="binary")]
    fitted = sf.fit(features, data)
    assert fitted.encode(data)["x_cat"].tolist() == [[3], [4], [3]]
    for row in ({0: "b", 2024: 1.5, 1.5: "yes"}, {"0": "b", "2024": 1.5, 1.5: "yes"}):
        batch = fitted.encode([row])
        assert (batch["x_cat"].tolist(), batch["y"].tolist()) == ([[4]], [1])


def test_every_kind_takes_a_number_for_a_column():
    assert sf.Cross([0, np.int64(1)], buckets=9) == sf.Cross(["0", "1"], buckets=9)
    assert sf.TargetEncoded(0, target=1, fold_by=2) == sf.TargetEncoded("0", target="1", fold_by="2")
    assert sf.GroupStats([1], column=0, stats="mean") == sf.GroupStats("1", column="0", stats="mean")


def test_a_number_and_its_text_are_one_name_twice():
    with pytest.raises(sf.SparkfeatError, match="'0' is in the data 2 times"):
        sf.fit([sf.Numeric(0)], pd.DataFrame({0: [1.0], "0": [2.0]}))


@pytest.mark.parametrize("levels", [["at"], ["shop"], ["at", "shop", 7], ["sold"]])
def test_a_named_index_is_read_as_its_columns(levels):
    at = pd.date_range("2024-07-01", periods=3, freq="7h", tz="Europe/Paris")
    frame = pd.DataFrame({"cost": [0.5, 1.5, 2.5], "at": at, "shop": ["a", None, "b"], 7: [1, 2, 2], "sold": [0, 1, 0]})
    indexed = frame.set_index(levels)
    features = sf.infer_features(frame, label="sold")
    fitted = sf.fit(features, frame)

    assert set(sf.infer_features(indexed, label="sold")) == set(features)
    assert sf.fit(features, indexed).fingerprint == fitted.fingerprint
    np.testing.assert_equal(fitted.encode(indexed), fitted.encode(frame))


def test_a_column_comes_before_an_index_of_its_name():
    frame = pd.DataFrame({"price": [1.0, 2.0]}, index=pd.Index([7.0, 8.0], name="price"))
    assert sf.fit([sf.Numeric("price", scale="none")], frame).encode(frame)["x_num"].tolist() == [[1], [2]]


def test_lists_whose_batch_keys_would_collide_are_renamed():
    lists = [["a"], ["a", "b"]]
    rows = {"a b": lists, "a_b": lists, "x_cat": lists}
    features = sf.infer_features(rows)
    assert [feature.name for feature in features] == ["a b_values", "a_b", "x_cat_values"]
    assert eval(repr(features)) == features
    assert sf.fit(features, rows).encode(rows)["a_b_values"].tolist() == [[3, 0], [3, 4]]


COLUMNS = [
    ["a", "b", "a"],
    [0.5, None, 2.5],
    [[0.5, 1.5]] * 2 + [[1.5, 0.5]],
    [["a"], [], ["a", "b"]],
    [[0.5], [], [0.5, 1.5]],
    ["a|b", "b|c", "a"],
    ["2024-07-01T10:00", "2024-07-02T11:00", "2024-07-03T12:00"],
    ["08:15", "09:30", "23:00"],
]
STEMS = ["a", "a", "a", "A", "a b", "a_b", "x_cat", "x num", "y", "class", "f_class", "_a", "f__a", "ª", "weight"]
SUFFIXES = ["", "", "", "_length", "_values", "_part", "_part_hour", "_hour", "_time_of_day_sin", "_missing", "[0]"]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_names_the_fit_accepts_what_is_proposed(seed):
    choose = random.Random(seed).choice
    for _ in range(8):
        rows = {choose(STEMS) + choose(SUFFIXES): choose(COLUMNS) for _ in range(40)}
        label = choose(list(rows))
        rows[label] = [0, 1, 0]
        features = sf.infer_features(rows, label=label)
        keys = list(sf.fit(features, rows).encode(rows))

        assert len({key.lower() for key in keys}) == len(keys)
        assert all("whatever the case" in reason for reason in features.left_out.values())
