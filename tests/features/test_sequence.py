import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

import sparkfeat as sf
from tests.helpers import fit

TAGS = {"tags": [["a", "b", "a"], ["c"], [], None, ["b", None]]}


def test_lists_are_padded_at_the_end_and_an_inner_null_is_no_padding():
    batch = fit([sf.Sequence(sf.Categorical("tags"))], TAGS).encode(TAGS)
    assert batch["tags"].tolist() == [[3, 4, 3], [5, 0, 0], [0, 0, 0], [0, 0, 0], [4, 1, 0]]
    assert batch["tags_length"].tolist() == [3, 1, 0, 0, 2]
    assert (batch["tags"].dtype, batch["tags_length"].dtype) == (np.int64, np.int64)


@given(
    rows=st.lists(st.none() | st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=6),
    width=st.integers(1, 3),
    most=st.integers(1, 4),
    end=st.sampled_from(["start", "end"]),
)
def test_truncation_agrees_with_slicing(rows, width, most, end):
    feature = sf.Sequence(sf.Numeric("s", scale="none"), max_length=most, truncate=end, width=width)
    steps = [None if row is None else [[value + n for n in range(width)] for value in row] for row in rows]
    batch = fit([feature], {"s": [[[0] * width]]}).encode({"s": steps})
    kept = [(row or [])[-most:] if end == "start" else (row or [])[:most] for row in steps]
    assert batch["s"].tolist() == [row + [[0] * width] * (most - len(row)) for row in kept]
    assert batch["s_length"].tolist() == list(map(len, kept))


def test_statistics_cover_the_real_elements_only():
    data = {"s": [[1.0, 2.0, 3.0, 10.0], [4.0], [], None]}
    batch = fit([sf.Sequence(sf.Numeric("s"), max_length=6)], data).encode(data)
    scaled = StandardScaler().fit_transform([[1], [2], [3], [10], [4]]).ravel() * np.sqrt(4 / 5)
    np.testing.assert_allclose(batch["s"], [[*scaled[:4], 0, 0], [scaled[4], *[0] * 5], [0] * 6, [0] * 6], atol=1e-6)


def test_each_place_in_a_step_is_scaled_by_itself_whether_or_not_the_steps_are_nested():
    nested, flat = {"s": [[[1, 100], [2, 200]], [[3, 300]]]}, {"s": [[1, 100, 2, 200], [3, 300]]}
    for data in (nested, flat):
        batch = fit([sf.Sequence(sf.Numeric("s"), width=2)], data).encode(data)
        assert batch["s"].tolist() == [[[-1, -1], [0, 0]], [[1, 1], [0, 0]]]


def test_nested_lists_without_a_width_give_one_value_a_step():
    data = {"s": [[[1], [2], [3]], [[4, 5]]]}
    assert fit([sf.Sequence(sf.Numeric("s", scale="none"))], data).encode(data)["s"].tolist() == [[1, 2, 3], [4, 5, 0]]


def test_a_history_shares_the_vocabulary_of_a_scalar_id():
    data = {"item": [7, 8], "history": [[9, 9, 9], [7]]}
    features = [sf.Categorical("item", vocabulary="items"), sf.Sequence(sf.Categorical("history", vocabulary="items"))]
    fitted = fit(features, data)
    batch = fitted.encode(data)
    assert (batch["x_cat"].tolist(), batch["history"].tolist()) == ([[4], [5]], [[3, 3, 3], [4, 0, 0]])
    assert fitted.cardinalities == {"item": 6, "history": 6}
    assert fitted.decode("history", batch["history"]).tolist() == [[9, 9, 9], [7, None, None]]


def test_class_labels_are_padded_with_what_cross_entropy_ignores():
    data = {"n": [1, 2], "l": [[10, 2, 10], [30]]}
    fitted = fit([sf.Numeric("n"), sf.Sequence(sf.Label("l", task="multiclass"))], data)
    batch = fitted.encode(data)
    assert (batch["y"].tolist(), batch["y_length"].tolist()) == ([[1, 0, 1], [2, -100, -100]], [3, 1])
    assert fitted.decode_label(batch["y"]).tolist() == [[10, 2, 10], [30, None, None]]
    assert list(fitted.encode({"n": [1]})) == ["x_num"]


def test_a_name_becomes_an_identifier():
    data = {"my tags": [["a"]], "class": [["a"]]}
    fitted = fit([sf.Sequence(sf.Categorical(name)) for name in data], data)
    assert list(fitted.encode(data)) == ["my_tags", "my_tags_length", "f_class", "f_class_length"]


@pytest.mark.parametrize(
    ("features", "data", "message"),
    [
        ([sf.Categorical("s")], {"s": [["a"]]}, "'s' must hold one value a row.*Sequence"),
        ([sf.Numeric("s")], {"s": [[1], [1, 2]]}, "'s'.*Sequence"),
        ([sf.Sequence(sf.Categorical("s"))], {"s": ["a"]}, "'s' is declared a Sequence"),
        ([sf.Sequence(sf.Numeric("s"))], {"s": [["a"]]}, "'s'.*string"),
        ([sf.Sequence(sf.Numeric("s"), width=2)], {"s": [[[1, 2], [3]]]}, "'s' must have steps of width 2.*has 1"),
        ([sf.Sequence(sf.Numeric("s"), width=2)], {"s": [[1, 2, 3]]}, "'s' has a row of 3 values"),
        ([sf.Sequence(sf.Label("s", task="multiclass"))], {"s": [[1, 2, None]]}, "'s' has 1 null"),
        ([sf.Sequence(sf.Numeric(c)) for c in ("a.b", "a_b")], {"a.b": [[1]], "a_b": [[1]]}, "'a_b'.*is taken"),
        ([sf.Sequence(sf.Numeric("y"))], {"y": [[1]]}, "'y'.*is taken"),
    ],
)
def test_bad_data_is_refused_by_name(features, data, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit(features, data)


@pytest.mark.filterwarnings("ignore:.*is empty in")
def test_padding_past_the_memory_limit_is_refused():
    fitted = fit([sf.Sequence(sf.Numeric("s"))], {"s": [[1.0, 2.0]]})
    lists = pa.ListArray.from_arrays([0] + [1_000_000] * 1000, np.zeros(1_000_000))
    with pytest.raises(sf.SparkfeatError, match="'s' would take 3,810 MiB.*set max_length"):
        fitted.encode({"s": lists})


@pytest.mark.parametrize("options", [{"max_length": 0}, {"truncate": "middle"}, {"width": 1.5}])
def test_a_bad_option_is_named(options):
    with pytest.raises(sf.SparkfeatError, match=f"'s': {next(iter(options))} must be"):
        sf.Sequence(sf.Numeric("s"), **options)
