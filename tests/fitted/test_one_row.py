"""A request of one row takes a way of its own, which must show in nothing but its speed."""

import copy
import datetime
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from tests.helpers import assert_same_batch, joined

KEYS = [
    "a",
    "5",
    "5.0",
    "7.0",
    "007",
    "7",
    "True",
    "true",
    "",
    "é",
    "Ã©",
    "2024-07-01 00:00:00",
    "\ud800",
    "NA",
    "x" * 200,
]
VALUES = st.one_of(
    st.sampled_from([*KEYS, None, 0.7, np.float64(2.5), np.float32(0.7), np.int64(7), datetime.date(2024, 7, 1), [1]]),
    st.text(max_size=9),
    st.floats(),
    st.integers(-9, 9),
    st.integers(),
    st.booleans(),
)
DATA = {
    "text": ["a", "7.0", "007", "true", "é", "2024-07-01"],
    "id": [1, 7, 7, 2**60, None, 0],
    "flag": [True] * 6,
    "double": [0.7, -3.0, None, 1e6, 2.0, 2.0],
    "single": np.array([0.7, 1, 2, 3, 4, 5], np.float32),
    "sold": [0, 1] * 3,
}
FEATURES = [sf.Categorical(name, oov_buckets=101, vocabulary="all") for name in ("text", "id")]
FEATURES += [sf.Categorical("flag", oov_buckets=7), sf.Label("sold", task="binary")]
for name in ("double", "single"):
    FEATURES += [sf.Numeric(name, name=f"{name}_{scale}", scale=scale) for scale in sf.features.numeric.SCALES]
    FEATURES += [sf.Numeric(name, log=True, clip=(-1, 50), missing_flag=True)]
    FEATURES += [sf.Bucketized(name, bins=[0.7, 2], name=f"{name}_bin")]


FITTED = sf.fit(FEATURES, DATA)


def outcome(fitted, rows):
    """A tuple of dicts takes the way of any batch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = {
                key: (values.dtype, values.shape, values.tobytes()) for key, values in fitted.encode(rows).items()
            }
        except sf.SparkfeatError as error:
            result = str(error)
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", [feature.name for feature in FEATURES])
@given(values=st.lists(VALUES, min_size=1, max_size=8))
def test_any_value_gives_what_it_does_in_a_batch(name, values):
    quick, general = FITTED.select([name]), FITTED.select([name])
    for value in values * 2:
        row = {quick._input_columns[0]: value}
        assert outcome(quick, [row]) == outcome(general, (row,))


@pytest.mark.parametrize("odd", [{"text": "new"}, {"text": None}, {"double": float("nan")}])
def test_a_warning_comes_at_the_same_request(odd):
    features, data = (
        [sf.Categorical("text"), sf.Numeric("double")],
        {"text": ["a", "b"] * 50, "double": [1.0, 2.0] * 50},
    )
    quick, general = sf.fit(features, data), sf.fit(features, data)
    rows = [{"text": "a", "double": 1.0} | (odd if number % 2 else {}) for number in range(100)]
    found = [outcome(quick, [row]) for row in rows]
    assert found == [outcome(general, (row,)) for row in rows]
    assert sum(len(messages) for _, messages in found) == 1


def test_keys_are_trimmed_as_the_fit_read_them(tmp_path):
    (path := tmp_path / "a.csv").write_text("n, shop\n1, a\n2, ?\n")
    fitted = sf.fit([sf.Categorical("shop")], path, null_values=["?"])
    assert [fitted.encode({"shop": [shop]})["x_cat"].item() for shop in ("a", " a ", "?", " ")] == [3, 3, 1, 1]


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_threads_share_the_features(monkeypatch):
    monkeypatch.setattr("sparkfeat.fitted.one_row._REMEMBERED_IDS", 5)
    fitted = sf.fit(FEATURES, DATA)
    rows = [dict.fromkeys(DATA, number % 11) | {"text": str(number % 13), "flag": True} for number in range(2000)]
    rows = [row | {"sold": number % 2} for number, row in enumerate(rows)]
    with ThreadPoolExecutor(8) as pool:
        assert_same_batch(joined(pool.map(lambda row: fitted.encode([row]), rows)), fitted.encode(rows))


def test_a_batch_is_the_callers_own_and_the_features_still_copy():
    fitted = sf.fit(FEATURES, DATA).select(["text", "sold"])
    fitted.encode([{"text": "a", "sold": 1}])["y"][:] = 9
    for other in (fitted, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert other.encode([{"text": "a", "sold": 1}])["y"].tolist() == [1]
