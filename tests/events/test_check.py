"""`EventFeatures.check`: no input holds the future, or its row's own label."""

import pytest

import sparkfeat as sf

ORDERS = sf.EventTable("orders", time="ordered")
EVENTS = sf.EventFeatures(
    [
        sf.Window(ORDERS, by="user", column="amount", functions=["mean", "ratio"], windows=["7d"], name="spent"),
        sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"]),
        sf.Window(ORDERS, by={"items_brand": "brand"}, functions=["count"], windows=["all"], name="sales"),
        sf.Recent(ORDERS, by="item", columns=["user"], max_length=3, name="buyers"),
        sf.Outcome(ORDERS, by="user", horizon="30d", name="soon"),
        sf.Outcome(ORDERS, by="user", horizon="90d", name="later"),
    ],
    time="at",
)
SOON = sf.Label("soon", task="regression")


@pytest.mark.parametrize(
    "feature",
    [
        sf.Numeric("later"),
        sf.Categorical("later", name="other"),
        sf.Bucketized("later", bins=3),
        sf.Cross(["user", "later"], buckets=10),
        sf.Sequence(sf.Numeric("later")),
        sf.GroupStats("user", column="later", stats=["mean"]),
        sf.GroupStats("later", stats=["count"]),
        sf.TargetEncoded("later", target="soon"),
        sf.TargetEncoded("user", target="soon", fold_by="later"),
        sf.TargetEncoded("user", target="later"),
    ],
    ids=repr,
)
def test_an_outcome_feeds_no_input(feature):
    with pytest.raises(sf.SparkfeatError, match=f"Feature '{feature.name}' .* 'later', which is an Outcome"):
        EVENTS.check([sf.Categorical("item"), feature, SOON])


def test_fitted_features_are_refused_by_the_one_that_declared_the_outcome():
    rows = {"user": list("abc") * 40, "later": list(range(120)), "soon": [n % 7 for n in range(120)]}
    features = [sf.TargetEncoded("user", target="soon"), sf.Categorical("user"), SOON]
    EVENTS.check([*features, sf.Weight("later")])
    with pytest.raises(sf.SparkfeatError, match="Feature 'later' reads 'later'"):
        EVENTS.check(sf.fit([*features, sf.Numeric("later")], rows))


@pytest.mark.parametrize(
    ("label", "feature", "cause"),
    [
        ("amount", sf.Numeric("spent_ratio_7d"), "Window 'spent' takes the ratio of the label 'amount'"),
        ("user", sf.Numeric("spent_mean_7d"), "Window 'spent' looks its events up by the label 'user'"),
        ("item", sf.Categorical("items_brand"), "AsOf 'items' looks its events up by the label 'item'"),
        ("item", sf.Numeric("sales_count_all"), "AsOf 'items' looks its events up by the label 'item'"),
        ("item", sf.Sequence(sf.Categorical("buyers_user")), "Recent 'buyers' looks its events up by the label"),
        ("items_brand", sf.Numeric("sales_count_all"), "Window 'sales' looks its events up by the label"),
    ],
)
def test_no_input_is_made_from_the_rows_own_label(label, feature, cause):
    with pytest.raises(sf.SparkfeatError, match=f"reads '{feature.columns[0]}', .* own label away: {cause}"):
        EVENTS.check([feature, sf.Label(label, task="multiclass")])
    EVENTS.check([feature, SOON])


def test_the_past_of_the_label_is_an_input_and_its_ratio_a_weight():
    EVENTS.check([sf.Numeric("spent_mean_7d"), sf.Weight("spent_ratio_7d"), sf.Label("amount", task="regression")])
    with pytest.raises(sf.SparkfeatError, match="'spent_mean_7d' is not a feature"):
        EVENTS.check(["spent_mean_7d"])
