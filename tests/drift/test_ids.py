"""New ids set off neither drift nor a warning, and faults in ids do. In these tests, a warning is an error."""

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf

FEATURES = [
    sf.Categorical("user"),
    sf.Categorical("user", min_count=5, name="common"),
    sf.Categorical("user", max_size=0, oov_buckets=100, name="hashed"),
]


def week_and_day(rate, users=1500, rows=3000, skew=1.0):
    """Each day, that share of the users is replaced by new ones. Some are far more active than others."""
    random = np.random.default_rng(0)
    ids, activity, days = np.arange(users), random.lognormal(0, skew, users), []
    for _ in range(8):
        is_new = random.random(users) < rate
        ids = np.where(is_new, ids.max() + np.cumsum(is_new), ids)
        days.append(pd.Series(random.choice(ids, rows, p=activity / activity.sum())).map("u{}".format))
    return sf.fit(FEATURES, {"user": pd.concat(days[:7]).tolist()}), days[7]


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.4])
@pytest.mark.parametrize(("users", "skew"), [(200, 0), (1500, 0), (1500, 1.5)])
def test_ordinary_new_users_are_no_drift_and_give_no_warning(rate, users, skew):
    fitted, day = week_and_day(rate, users, skew=skew)
    report = sf.compare(fitted, {"user": day.tolist()})
    assert report.drifted == []
    unknown = (fitted.encode({"user": day.tolist()})["x_cat"][:, 0] == 2).mean()
    assert unknown > rate / 2
    assert next(one for one in report.features if one.name == "user").unknown_share.new == pytest.approx(unknown)
    for user in day[:300]:
        fitted.encode([{"user": user}])


@pytest.mark.parametrize("are_new", [False, True])
def test_a_day_of_a_few_busy_users_is_ordinary(are_new):
    fitted, day = week_and_day(0.05, users=200)
    busy = ["u900001", "u900002", "u900003"] if are_new else day.value_counts().index[:3]
    users = np.repeat(busy, [150, 30, 40]).tolist()
    assert sf.compare(fitted, {"user": users}).drifted == []
    for user in users:
        fitted.encode([{"user": user}])


@pytest.mark.parametrize(
    ("spoil", "drifted", "warning"),
    [
        (lambda day: day.str.upper(), "common hashed user", "unknown"),
        (lambda day: day.mask(day.index % 2 == 0, day + " "), "common user", "unknown"),
        (lambda day: day.mask(day.index % 100 > 0, "x" + day), "common hashed user", "unknown"),
        (lambda day: day.astype(object).mask(day.index % 2 == 0, None), "common hashed user", "null"),
        (lambda day: day.mask(day.index % 3 == 0, "none"), "common hashed user", None),
    ],
    ids=["respelled", "half respelled", "nearly all unknown", "a join gone null", "a placeholder"],
)
def test_a_fault_among_ordinary_new_users_shows(spoil, drifted, warning):
    fitted, day = week_and_day(0.2)
    users = spoil(day).tolist()
    assert sorted(sf.compare(fitted, {"user": users}).drifted) == drifted.split()
    if warning:
        with pytest.warns(sf.SparkfeatWarning, match=f"'user' is {warning}"):
            fitted.encode({"user": users})


def test_each_outage_of_single_requests_is_told_between_days_of_new_users():
    fitted, day = week_and_day(0.4)
    fitted = fitted.select(["user"])
    with pytest.warns(sf.SparkfeatWarning, match="'user' is unknown") as caught:
        [fitted.encode([{"user": user}]) for user in [*("x" + day[:100]), *day[:100], *("x" + day), *("x" + day)]]
    assert len(caught) == 2


def test_a_shift_of_a_large_category_with_new_values_shows():
    random = np.random.default_rng(0)
    before, after = (random.integers(low, low + 300, 5000) for low in (1, 31))
    before[:2000], after[:300] = 0, 0
    assert sf.compare(sf.fit([sf.Categorical("country")], {"country": before}), {"country": after}).drifted == [
        "country"
    ]
