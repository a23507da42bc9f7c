"""Some of the features: their selection, their counts, and an update of them alone."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoderModel
from tests.helpers import fit, update

ROWS = {"user": [1, 1, 2], "seen": [["b"], ["b", "c"], []], "film": ["a", "a", None], "year": [1.0, 2.0, 3.0]}
FITTED = fit(
    [
        sf.Categorical("user"),
        sf.Sequence(sf.Categorical("seen", vocabulary="films")),
        sf.Categorical("film", vocabulary="films"),
        sf.Numeric("year"),
    ],
    ROWS,
)


def test_a_selection_is_in_declaration_order_and_keeps_the_ids_also_once_stored(tmp_path):
    FITTED.select(["year", "film", "year"]).save(tmp_path)
    films = sf.FittedFeatures.load(tmp_path)
    assert [feature.name for feature in films.features] == ["film", "year"]
    assert films.encode({"film": ["c", "b"], "year": [2, 2]})["x_cat"].tolist() == [[5], [4]]


def test_a_selection_has_the_fingerprint_of_a_fit_of_those_features():
    assert (
        FITTED.select(["year", "user"]).fingerprint
        == fit([sf.Categorical("user"), sf.Numeric("year")], ROWS).fingerprint
    )


@pytest.mark.parametrize(("names", "message"), [(["flim"], "Did you mean 'film'"), ([], "No feature is named")])
def test_a_bad_selection_is_refused(names, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        FITTED.select(names)


@given(st.lists(st.integers(0, 9) | st.none()), st.integers(1, 3))
def test_counts_are_those_of_the_encoded_ids(values, min_count):
    values = {"c": [*values, 0, 0, 0]}
    fitted = fit([sf.Categorical("c", min_count=min_count)], values, partitions=2)
    ids = Counter(fitted.encode(values)["x_cat"][:, 0].tolist())
    assert fitted.counts("c").tolist() == [ids[id_] for id_ in range(fitted.cardinalities["c"])]


def test_counts_are_a_features_own_or_the_events_of_a_vocabulary():
    counts = [FITTED.counts(name).tolist() for name in ("film", "seen", "films")]
    assert counts == [[0, 1, 0, 2, 0, 0], [0, 0, 0, 0, 2, 1], [0, 1, 0, 2, 1, 1]]
    with pytest.raises(sf.SparkfeatError, match="'year' is no feature with a vocabulary"):
        FITTED.counts("year")


def test_unknown_values_are_divided_among_their_ids():
    fitted = fit([sf.Categorical("c", min_count=2, oov_buckets=2)], {"c": list("aabcd")})
    assert fitted.counts("c").tolist() == [0, 0, 2, 1, 2]


def test_an_update_of_some_features_needs_only_their_columns_and_keeps_shared_ids_alike(spark, tmp_path):
    updated = update(FITTED, {"film": ["new", "a"], "user": [99, 99]}, only=["film"])
    by_spark = FeatureEncoderModel.from_fitted(FITTED).update(spark.sql("SELECT 'new' AS film"), only=["film"])
    assert by_spark.fitted.fingerprint == updated.fingerprint
    updated.save(tmp_path)
    loaded = sf.FittedFeatures.load(tmp_path)
    batch = loaded.encode({"user": [99], "seen": [["new"]], "film": ["new"], "year": [2]})
    assert (batch["x_cat"].tolist(), batch["seen"].tolist()) == ([[2, 6]], [[6]])
    assert (loaded.counts("film")[3:].tolist(), loaded.counts("seen")[3:].tolist()) == ([3, 0, 0, 1], [0, 2, 1, 0])


def test_an_update_of_a_feature_with_no_vocabulary_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'year' has no vocabulary that an update could extend"):
        sf.update(FITTED, ROWS, only=["year"])
