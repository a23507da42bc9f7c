"""A value keeps its id when pandas, a spreadsheet or Spark spells it in another way."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.columns.keys import KEY_TYPE, plain_keys
from tests.helpers import assert_same_batch, fit, update

PAIRS = [
    (["5.0", "-7.0", None], [5, -7, None]),
    (["5.0", "-7.0", None], [5.0, -7.0, float("nan")]),
    (["True", "False"], [True, False]),
    (["TRUE", "FALSE"], ["true", "false"]),
    (
        ["2024-07-01 16:00:00", "2024-07-02 00:00:00"],
        [datetime.datetime(2024, 7, 1, 16), datetime.datetime(2024, 7, 2)],
    ),
    (["MÃ¼nchen", "Paris"], ["München", "Paris"]),
]
FEATURES = {
    "vocabulary": sf.Categorical("c"),
    "hashed": sf.Categorical("c", max_size=0, oov_buckets=1000),
    "cross": sf.Cross(["c", "other"], buckets=1000),
}


def table(values):
    return {"c": values, "other": ["x"] * len(values)}


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
@pytest.mark.parametrize(("written", "typed"), PAIRS)
def test_either_spelling_meets_the_other(feature, written, typed):
    for fitted_on in (written, typed):
        fitted = fit([feature], table(fitted_on))
        assert_same_batch(fitted.encode(table(written)), fitted.encode(table(typed)))
        assert len(set(fitted.encode(table(typed))["x_cat"][:, 0])) == len(typed)


def test_a_number_meets_the_one_text_that_spells_it():
    fitted = fit([sf.Categorical("c")], {"c": ["007", "007", "1.50"]})
    assert fitted.encode({"c": [7, 1.5, 8]})["x_cat"].tolist() == [[3], [4], [2]]
    assert fitted.encode({"c": ["7", "1.5", "007"]})["x_cat"].tolist() == [[2], [2], [3]]


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_any_text_that_spells_a_fitted_number_meets_it(feature):
    numbers = table([Decimal("1.50"), Decimal("7.00"), None])
    fitted = fit([feature], numbers)
    assert_same_batch(fitted.encode(table(["1.50", "007", None])), fitted.encode(numbers))


def test_two_spellings_in_a_fit_stay_two_values():
    fitted = fit([sf.Categorical("c")], {"c": ["1", "1", "1.0", "2"]})
    assert fitted.encode({"c": ["1", "1.0"]})["x_cat"].tolist() == [[3], [4]]
    assert fitted.encode({"c": [2, None]})["x_cat"].tolist() == [[5], [1]]
    with pytest.raises(sf.SparkfeatError, match="'c' was fitted with '1' and '1.0' as two values.*dtype"):
        fitted.encode({"c": [1]})


def test_labels_meet_their_other_spelling():
    fitted = fit([sf.Numeric("n"), sf.Label("l", task="binary")], {"n": [1, 2], "l": ["True", "False"]})
    assert fitted.encode({"n": [1, 2], "l": [False, True]})["y"].tolist() == [0, 1]


def test_an_update_adds_no_second_spelling():
    fitted = update(fit([sf.Categorical("c")], {"c": ["5.0", "6.0"]}), {"c": [5, 9]})
    assert fitted.decode("c", [3, 4, 5]).tolist() == ["5.0", "6.0", "9"]


@given(st.lists(st.text("0123456789.-TrueÃ¼ :\n", max_size=6) | st.none(), max_size=40))
def test_a_key_is_spelled_alike_alone_and_among_many(texts):
    """Few keys and many are matched by different engines."""
    keys = pa.array(texts, pa.string()).cast(KEY_TYPE)
    alone = [plain_keys(keys[place : place + 1])[0].as_py() for place in range(len(keys))]
    assert plain_keys(pa.concat_arrays([keys] * 50)).to_pylist() == alone * 50
