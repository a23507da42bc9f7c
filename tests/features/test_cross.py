import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

import sparkfeat as sf
from tests.helpers import fit

BUCKETS = 1_000_000_000
FITTED = fit([sf.Cross(["a", "b"], buckets=BUCKETS)], {"a": ["x"], "b": ["y"]})


def ids_of(*pairs):
    return FITTED.encode([{"a": a, "b": b} for a, b in pairs])["x_cat"][:, 0].tolist()


@given(
    st.lists(
        st.tuples(*[st.none() | st.text(st.characters(codec="utf-8", exclude_characters=".T"), max_size=4)] * 2),
        min_size=1,
        max_size=5,
    )
)
def test_an_id_is_the_standard_hash_of_the_documented_text(pairs):
    texts = ["".join("-" if key is None else f"{len(key.encode())}:{key}" for key in pair) for pair in pairs]
    assert ids_of(*pairs) == [2 + murmurhash3_32(text, positive=True) % BUCKETS for text in texts]


def test_combinations_that_look_alike_differ():
    pairs = [("a", None), (None, "a"), ("ab", "c"), ("a", "bc"), ("a", ""), ("a", "-"), (None, None), ("1:a", None)]
    assert len(set(ids_of(*pairs))) == len(pairs)


def test_values_match_as_keys_do():
    assert len(set(ids_of((1, "x"), (1.0, "x"), ("1", "x")))) == 1
    assert FITTED.cardinalities == {"a_x_b": BUCKETS + 2}


@pytest.mark.parametrize(("values", "message"), [([0.5], "'b' is read as categories"), ([[1]], "'b' must hold one")])
def test_a_column_that_has_no_keys_is_named(values, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Cross(["a", "b"], buckets=5)], {"a": ["x"], "b": values})


@pytest.mark.parametrize("columns", ["ab", ["a"]])
def test_a_cross_needs_two_columns(columns):
    with pytest.raises(sf.SparkfeatError, match="two or more columns"):
        sf.Cross(columns, buckets=5)
