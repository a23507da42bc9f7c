import datetime
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

import sparkfeat as sf
from tests.helpers import fit


def ids(fitted, values):
    return fitted.encode({"c": values})["x_cat"][:, 0].tolist()


def test_null_unknown_empty_text_and_the_word_null_all_differ():
    fitted = fit([sf.Categorical("c")], {"c": ["a", "a", "b", None, "", "null"]})
    assert ids(fitted, ["a", "b", None, "", "null", "z"]) == [3, 5, 1, 4, 6, 2]
    assert fitted.cardinalities == {"c": 7}


def test_keys_match_only_without_loss():
    fitted = fit([sf.Categorical("c")], {"c": [1, 2, 3]})
    assert ids(fitted, [1.0, "2", float("nan"), 1.5, "01", "1.0", Decimal("3.00")]) == [3, 4, 1, 2, 2, 3, 5]


def test_fractions_are_refused_with_a_pointer_to_buckets():
    with pytest.raises(sf.SparkfeatError, match=r"'c'.*0\.25.*[Bb]ucketize"):
        fit([sf.Categorical("c")], {"c": [0.25, 0.5]})


def test_ids_past_float_precision_stay_distinct():
    values = [2**53, 2**53 + 1, None]
    fitted = fit([sf.Categorical("c")], {"c": values})
    assert ids(fitted, values) == ids(fitted, pd.Series(values, dtype="Int64")) == [3, 4, 1]
    with pytest.raises(sf.SparkfeatError, match="'c'.*as text"):
        ids(fitted, pd.Series(values, dtype="float64"))


@given(
    values=st.lists(st.none() | st.text("abé€\0", max_size=3), min_size=1).filter(any),
    min_count=st.integers(1, 3),
    max_size=st.none() | st.integers(0, 5),
    buckets=st.integers(1, 4),
    partitions=st.integers(1, 7),
)
def test_ids_follow_the_documented_rule_under_any_partitioning(values, min_count, max_size, buckets, partitions):
    counts = Counter(value for value in values if value is not None)
    known = sorted((v for v in counts if counts[v] >= min_count), key=lambda v: (-counts[v], v.encode()))[:max_size]

    def expected(value):
        if value in known:
            return 2 + buckets + known.index(value)
        return 1 if value is None else 2 + murmurhash3_32(value, positive=True) % buckets

    feature = sf.Categorical("c", min_count=min_count, max_size=max_size, oov_buckets=buckets)
    fitted = fit([feature], {"c": values}, partitions)
    assert ids(fitted, values) == [expected(value) for value in values]
    assert fitted.cardinalities["c"] == 2 + buckets + len(known)
    assert fitted.decode("c", ids(fitted, values)).tolist() == [v if v in known else None for v in values]


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ([-7, 12], [b"-7", b"12"]),
        ([-7.0, 12.0], [b"-7", b"12"]),
        ([False, True], [b"false", b"true"]),
        ([Decimal("1.50"), Decimal("20.00")], [b"1.5", b"20"]),
        ([datetime.date(2013, 1, 2), datetime.date(9999, 12, 31)], [b"2013-01-02", b"9999-12-31"]),
        (
            [datetime.datetime(2013, 1, 2), datetime.datetime(2013, 1, 2, 3, 4, 5, 600000)],
            [b"2013-01-02", b"2013-01-02T03:04:05.6"],
        ),
        ([b"\x00", b"\xff"], [b"\x00", b"\xff"]),
    ],
)
def test_each_type_has_its_stored_key_and_decodes_to_itself(values, keys):
    fitted = fit([sf.Categorical("c")], {"c": values})
    assert fitted.fits[0]._vocabulary.keys.to_pylist() == keys
    assert ids(fitted, values) == ids(fitted, pa.array(values).dictionary_encode()) == [3, 4]
    decoded = fitted.decode("c", [3, 4]).tolist()
    assert decoded == values
    assert type(decoded[0]) is type(values[0])


def test_a_shared_vocabulary_pools_its_counts():
    features = [sf.Categorical(name, vocabulary="airport", min_count=2) for name in ("origin", "dest")]
    fitted = fit(features, {"origin": ["JFK", "LGA", "LGA"], "dest": ["LGA", "JFK", "BOS"]})
    assert fitted.encode({"origin": ["JFK", "BOS"], "dest": ["JFK", "LGA"]})["x_cat"].tolist() == [[4, 4], [2, 3]]


def test_features_that_share_a_vocabulary_must_agree():
    features = [sf.Categorical("a", vocabulary="v"), sf.Categorical("b", vocabulary="v", oov_buckets=2)]
    with pytest.raises(sf.SparkfeatError, match="share the vocabulary 'v'"):
        fit(features, {"a": ["x"], "b": ["x"]})


def test_a_column_of_nulls_warns():
    with pytest.warns(sf.SparkfeatWarning, match="'c'"):
        fitted = fit([sf.Categorical("c")], {"c": pa.nulls(2, pa.string())})
    assert ids(fitted, [None, "a"]) == [1, 2]


def test_a_type_that_could_never_match_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'c' was fitted as bool, but now holds int64"):
        ids(fit([sf.Categorical("c")], {"c": [True]}), np.array([1]))


def test_a_list_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'c' must hold one value a row"):
        fit([sf.Categorical("c")], {"c": [["a"]]})


@pytest.mark.parametrize("option", [{"min_count": 0}, {"max_size": -1}, {"oov_buckets": 1.5}, {"vocabulary": ""}])
def test_a_bad_option_is_named(option):
    with pytest.raises(sf.SparkfeatError, match=f"'c': {next(iter(option))}"):
        sf.Categorical("c", **option)
