"""What inference learns from the label: codes and amounts, target encodings, counts and pairs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import sparkfeat as sf
from sparkfeat.inference.proposal import propose
from sparkfeat.inference.sample import sample_table
from sparkfeat.workflow import train

N = 4_000
SIZES = {"user": 500, "agent": 500, "shop": 20, "day": 15}


def kinds_of(values, effect, name="x"):
    y = effect + np.random.default_rng(9).normal(size=len(values))
    features = sf.infer_features({name: values, "y": y}, label="y")
    return [feature.kind for feature in features if feature.kind in ("categorical", "numeric")]


def encodings(features, kind=sf.TargetEncoded):
    return [feature._key_columns for feature in features if isinstance(feature, kind)]


def test_the_label_tells_codes_from_amounts_and_both_are_used_where_it_cannot():
    random = np.random.default_rng(0)
    numbers = random.integers(150, size=N)
    effects = random.normal(size=150)[numbers]
    assert kinds_of(numbers, effects) == kinds_of(numbers * 37 + 11, effects) == ["categorical"]
    assert (kinds_of(1.0 * numbers, effects), kinds_of(1.0 * numbers, 0)) == (["categorical"], ["numeric"])
    assert kinds_of(numbers % 12, random.normal(size=12)[numbers % 12]) == ["categorical"]
    assert kinds_of(numbers, numbers / 50) == kinds_of(numbers, np.cos(numbers / 25)) == ["numeric"]
    assert kinds_of(numbers, numbers / 50, "zone") == ["numeric"]
    assert kinds_of(numbers, 0) == kinds_of(numbers, effects + numbers / 40) == ["numeric", "categorical"]


def test_a_name_is_not_overruled_but_added_to():
    random = np.random.default_rng(1)
    numbers = random.integers(150, size=N)
    assert kinds_of(numbers, 0, "user_id") == ["categorical"]
    assert kinds_of(numbers, 0, "age") == ["numeric"]
    assert kinds_of(numbers, numbers / 50, "user_id") == ["categorical", "numeric"]
    assert kinds_of(numbers, random.normal(size=150)[numbers], "age") == ["numeric", "categorical"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("price_sum_7d_by_user_id", "numeric"),
        ("price_by_user_id_sum_7d", "numeric"),
        ("item_id_distinct_30d_by_user_id", "numeric"),
        ("orders_by_shop", "numeric"),
        ("visits_per_store_id", "numeric"),
        ("time_since_last_by_user_id", "numeric"),
        ("item_id_last_7d_by_user_id", "categorical"),
        ("created_by_user_id", "categorical"),
        ("sold_by_store", "categorical"),
    ],
)
def test_the_key_that_an_aggregate_is_taken_by_does_not_make_it_a_code(name, kind):
    assert [feature.kind for feature in sf.infer_features({name: np.arange(300) % 7})] == [kind]


def test_rare_values_are_kept_and_lone_ones_teach_the_unknown_row():
    rare = sf.infer_features({"name": [f"n{row // 2}" for row in range(N)]})
    lone = sf.infer_features({"name": [f"n{row // 2 if row % 4 < 2 else -row}" for row in range(N)]})
    assert (rare, lone) == ([sf.Categorical("name")], [sf.Categorical("name", min_count=2)])


def test_names_of_several_words_are_also_categories_and_reviews_are_not():
    random = np.random.default_rng(2)
    texts = [" ".join(f"w{word}" for word in words) for words in random.integers(90, size=(600, 4))]
    features = sf.infer_features({"maker": random.choice(texts[:60], 600), "remark": texts})
    assert [(own.kind, own.name) for own in features] == [
        ("text", "maker"),
        ("categorical", "maker_code"),
        ("text", "remark"),
    ]


def shop_rows(rows=N, seed=3):
    """`user` matters, as does `shop` together with `day`. `agent` is noise."""
    random = np.random.default_rng(seed)
    columns = {name: random.integers(count, size=rows) for name, count in SIZES.items()}
    effects = (
        random.normal(size=500)[columns["user"]] + 1.5 * random.normal(size=(20, 15))[columns["shop"], columns["day"]]
    )
    return pd.DataFrame(columns).astype(str).assign(y=effects + random.logistic(size=rows) > 0)


def test_target_encodings_and_pairs_are_proposed_where_they_help_and_only_there():
    rows = shop_rows()
    features = sf.infer_features(rows, label="y")
    assert encodings(features) == [("user",), ("shop", "day")]
    assert "lowers the held-out loss by" in features.reasons["y_by_shop_day"]
    assert eval(repr(features)) == features
    assert sf.fit(features, rows).numeric_names == ["y_by_user", "y_by_shop_day"]


@settings(max_examples=15)
@given(st.integers(0, 1_000), st.sampled_from([0.05, 0.5]), st.sampled_from([300, 2_000]))
def test_a_label_of_noise_gets_no_target_encoding(seed, rate, count):
    rows = shop_rows(count, seed).assign(y=np.random.default_rng([seed, 1]).random(count) < rate)
    assert not encodings(sf.infer_features(rows, label="y"))


def test_a_count_is_proposed_where_common_values_differ_from_rare_ones():
    random = np.random.default_rng(4)
    ids = random.zipf(1.3, N)
    is_rare = pd.Series(ids).map(pd.Series(ids).value_counts()) < 3
    rows = {"device": ids.astype(str), "y": random.random(N) < np.where(is_rare, 0.5, 0.1)}
    assert encodings(sf.infer_features(rows, label="y"), sf.GroupStats) == [("device",)]


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_other_tasks_get_encodings_that_fit(task):
    random = np.random.default_rng(5)
    users = random.integers(600, size=N)
    y = random.normal(size=600)[users] + random.normal(size=N)
    rows = {"user_id": users, "price": random.random(N), "y": y if task == "regression" else np.digitize(y, [-1, 1])}
    features = sf.infer_features(rows, label="y")
    assert encodings(features) == [("user_id",)]
    assert len(sf.fit(features, rows).numeric_names) == (2 if task == "regression" else 4)


def test_no_encoding_is_proposed_that_the_fit_would_refuse():
    """With no other input, all the rows of a user are in one fold."""
    rows = shop_rows()[["user", "y"]]
    assert not encodings(sf.infer_features(rows, label="y"))


def test_the_encodings_of_a_huge_table_stay_within_the_limits_of_a_fit():
    """The users of so small a sample may be few of the table's, but it has every pair of a shop and a day."""
    sample = replace(sample_table(shop_rows(2_500), "y", {}), rows=10**10)
    features = propose(sample, "y")
    assert encodings(features) == [("shop", "day")]
    assert features[0] == sf.Categorical("user", min_count=5, max_size=1_000_000)


def test_further_features_get_names_of_their_own():
    rows = shop_rows().assign(y_by_user=np.arange(N) % 7 + 0.5, x=np.arange(N) % 90, X_CODE=np.arange(N) % 3 + 0.5)
    names = sf.fit(sf.infer_features(rows, label="y"), rows).numeric_names
    assert "y_by_user2" in names
    assert "x_code2" in sf.infer_features(rows, label="y").reasons


@pytest.mark.slow
def test_the_encodings_raise_the_score_of_new_rows(tmp_path):
    rows = shop_rows(3_000)
    train_rows, validation_rows, test_rows = rows[:1_600], rows[1_600:2_000], rows[2_000:]
    features = sf.infer_features(train_rows, label="y")
    scores = []
    for chosen in (features, [own for own in features if not isinstance(own, sf.TargetEncoded)]):
        options = {"output": tmp_path, "restart": True, "progress": False}
        predictor = train(sf.fit(chosen, train_rows), train_rows, validation_rows, **options)
        scores.append(roc_auc_score(test_rows["y"], predictor.predict(test_rows)))
    assert scores[0] > scores[1] + 0.02


def test_a_rare_class_keeps_the_tails_of_amounts_that_have_no_far_outliers():
    random = np.random.default_rng(6)
    price = random.lognormal(size=N)
    rows = {"price": price, "weight": np.where(np.arange(N) == 7, 999_999, price / 2)}
    for rate, scales in [(0.02, ["standard", "quantile"]), (0.3, ["quantile", "quantile"])]:
        features = sf.infer_features(rows | {"y": random.random(N) < rate}, label="y")
        assert [feature.scale for feature in features[:2]] == scales
