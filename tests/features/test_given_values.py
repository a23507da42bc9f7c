import datetime

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from tests.helpers import fit, update

ROWS = {"size": ["M", "M", "XL", None, "S"], "was": ["L", "XL", "XL", "S", "S"]}
SIZES = sf.Categorical("size", values=["S", "M", "L"], vocabulary="sizes")


def test_ids_follow_the_given_order_and_the_data_only_counts_them():
    fitted = fit([SIZES], ROWS, partitions=2)
    assert fitted.encode({"size": ["S", "M", "L", "XL", None]})["x_cat"][:, 0].tolist() == [3, 4, 5, 2, 1]
    assert fitted.counts("size").tolist() == [0, 1, 1, 1, 2, 0]
    assert fitted.fingerprint == fit([SIZES], {"size": ["L"]}).fingerprint


@pytest.mark.parametrize(
    ("values", "column"),
    [
        (np.array([30, 10]), [10, 30]),
        (pd.Series([30.0, 10.0]), [10, 30]),
        (["30", 10], ["10.0", "30.0"]),
        (range(30, 0, -20), [10, 30]),
        ([datetime.date(2024, 7, 2), datetime.date(2024, 7, 1)], [datetime.date(2024, 7, day) for day in (1, 2)]),
    ],
)
def test_values_of_any_form_match_the_column_also_after_a_reload(values, column, tmp_path):
    fitted = fit([sf.Categorical("c", values=values)], {"c": column})
    fitted.save(tmp_path)
    loaded = sf.FittedFeatures.load(tmp_path)
    assert (loaded.features, loaded.counts("c").tolist()) == (fitted.features, [0, 0, 0, 1, 1])
    assert loaded.encode({"c": column})["x_cat"].tolist() == [[4], [3]]


def test_features_that_share_the_vocabulary_follow():
    fitted = fit([sf.Categorical("was", vocabulary="sizes"), SIZES], ROWS)
    assert fitted.encode(ROWS)["x_cat"][:, 0].tolist() == [5, 2, 2, 3, 3]
    assert update(fitted.select(["was"]), ROWS).cardinalities == {"was": 6}
    with pytest.raises(sf.SparkfeatError, match="'was' lists other values"):
        fit([SIZES, sf.Categorical("was", values=["S"], vocabulary="sizes")], ROWS)


def test_it_grows_only_when_the_update_names_it():
    fitted = fit([SIZES], ROWS)
    assert update(fitted, ROWS).fingerprint == fitted.fingerprint
    assert update(fitted, ROWS, only=["size"]).decode("size", [3, 6]).tolist() == ["S", "XL"]


def test_values_that_the_column_never_has_are_refused():
    with pytest.raises(sf.SparkfeatError, match="No value of column 'size' is among the given values, such as 's'"):
        fit([sf.Categorical("size", values=["s", "m"])], ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": [1, "1"]}, "has '1' more than once"),
        ({"values": ["a", None]}, "a null at position 1"),
        ({"values": {"a", "b"}}, "must be a list, but is a set"),
        ({"values": "ab"}, "must be a list, but is a str"),
        ({"values": []}, "from 1 to"),
        ({"values": [0.5]}, "not a whole number"),
        ({"values": ["a"], "min_count": 2}, "nothing to choose"),
    ],
)
def test_bad_values_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.Categorical("c", **options)
