import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder
from sparkfeat.statistics.simple import MAX_CELLS, CountCells

HASHED = [sf.Categorical("id", max_size=0, oov_buckets=4), sf.Cross(["id", "site"], buckets=4)]
HASHED.append(sf.Text("id", max_length=1, max_size=0, name="words"))


def times(seed, hours, rows=2_000):
    random = np.random.default_rng(seed)
    seconds = 86_400 * random.integers(0, 364, rows) + 3_600 * random.choice(hours, rows)
    return {"at": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")}


def ids(values):
    return {"id": np.asarray(values).astype(str), "site": ["a"] * len(values)}


def test_only_the_parts_of_a_time_that_moved_have_drifted():
    parts = ["day_of_year", "weekday", "hour", "time_of_day", "time_of_week"]
    fitted = sf.fit([sf.Timestamp("at", parts=parts)], times(0, range(8, 18)))
    assert sf.compare(fitted, times(1, range(8, 18))).drifted == []
    report = sf.compare(fitted, times(1, range(14, 24)))
    assert report.drifted == ["at"]
    assert {drift.name for drift in report.features if drift.psi > 0.2} >= {"at_hour", "at_time_of_day"}
    assert all(drift.psi < 0.05 for drift in report.features if drift.name in ("at_weekday", "at_day_of_year"))
    assert "Mon 8h" in report.to_html()


def test_the_index_of_a_time_is_that_of_its_shares():
    hours = {"at": ["2024-01-01T09:00"] * 50 + ["2024-01-01T10:00"] * 50}
    later = {"at": ["2025-06-01T09:00"] * 20 + ["2025-06-01T10:00"] * 80}
    [drift] = sf.compare(sf.fit([sf.Timestamp("at", parts=["hour"])], hours), later).features
    assert drift.psi == pytest.approx(0.3 * np.log(0.5 / 0.2) + 0.3 * np.log(0.8 / 0.5))
    assert [(bin_.label, bin_.new) for bin_ in drift.bins] == [("9", 0.2), ("10", 0.8)]


@pytest.mark.parametrize(("fitted_rows", "new_rows"), [(20_000, 20_000), (20_000, 1_000), (1_000, 20_000)])
@pytest.mark.parametrize("values", [3, 300, 5_000, 10**9])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_a_fresh_sample_of_hashed_values_has_not_drifted(is_skewed, values, fitted_rows, new_rows):
    random = np.random.default_rng(0)
    rows = fitted_rows + new_rows
    drawn = random.zipf(1.2, rows) % values if is_skewed else random.integers(0, values, rows)
    report = sf.compare(sf.fit(HASHED, ids(drawn[:fitted_rows])), ids(drawn[fitted_rows:]))
    assert max(drift.psi for drift in report.features) < 0.1
    assert not any(drift.nulls_only for drift in report.features)


@pytest.mark.parametrize("values", [4, 300, 5_000])
def test_hashed_values_that_give_way_to_others_have_drifted(values):
    random = np.random.default_rng(0)
    fitted = sf.fit(HASHED, ids(random.integers(0, values, 30_000)))
    report = sf.compare(fitted, ids(random.integers(0, values, 10_000) + values // 2))
    assert sorted(report.drifted) == ["id", "id_x_site", "words"]
    assert [drift.unknown_share.new for drift in report.features] == pytest.approx([0.5] * 3, abs=0.12)


def test_a_cross_sees_columns_pair_up_in_another_way():
    features = [sf.Categorical("a"), sf.Categorical("b"), sf.Cross(["a", "b"], buckets=100)]
    fitted = sf.fit(features, {"a": [0, 1, None] * 100, "b": [0, 1, 2] * 100})
    report = sf.compare(fitted, {"a": [0, 1, None] * 100, "b": [1, 0, 2] * 100})
    assert report.drifted == ["a_x_b"]
    assert report.features[0].null_share.new == pytest.approx(1 / 3)


def test_the_histograms_are_stored_and_do_not_depend_on_the_engine(spark, tmp_path):
    features = [*HASHED, sf.Timestamp("at", parts=["hour"], unit="s")]
    rows = pd.DataFrame(ids(np.arange(2_000) % 700) | {"at": 1_700_000_000 + 977 * np.arange(2_000)})
    FeatureEncoder(features).fit(spark.createDataFrame(rows).repartition(3)).fitted.save(tmp_path)
    stored, local = sf.FittedFeatures.load(tmp_path), sf.fit(features, rows)
    assert [fit.statistics.cells for fit in stored.fits] == [fit.statistics.cells for fit in local.fits]
    assert {drift.psi for drift in sf.compare(stored, rows).features} == {0}


@given(st.integers(0, 2_000), st.integers(0, 2_000))
def test_any_split_of_the_rows_gives_the_same_least_cells(seed, cut):
    cells = np.random.default_rng(seed).integers(0, 1_500, 2_000)
    whole = CountCells().accumulator(1)
    for part in (cells[:cut], cells[cut:]):
        partial = CountCells().accumulator(1)
        partial.update(0, {"cells": (part, np.ones(len(part), int))})
        whole.merge(partial.to_arrow())
    expected = [values[:MAX_CELLS].tolist() for values in np.unique(cells, return_counts=True)]
    assert whole.fields(0) == {"cells": {"cells": expected}}


@pytest.mark.parametrize(("fitted_rows", "new_rows"), [(5_000, 500), (50_000, 200)])
def test_a_few_rows_show_that_two_columns_have_become_one(fitted_rows, new_rows):
    a, b, c, d = np.random.default_rng(0).integers(30, size=(4, fitted_rows))
    fitted = sf.fit([sf.Cross(["a", "b"], buckets=1000, name="pair")], {"a": a, "b": b})
    assert sf.compare(fitted, {"a": c[:new_rows], "b": d[:new_rows]}).drifted == []
    assert sf.compare(fitted, {"a": c[:new_rows], "b": c[:new_rows]}).drifted == ["pair"]


def test_rare_hashed_values_that_are_all_new_are_drift():
    before, after = np.random.default_rng(0).integers(5_000, size=(2, 2_000))
    fitted = sf.fit([sf.Categorical("user", max_size=0, oov_buckets=1000)], {"user": before})
    assert [sf.compare(fitted, {"user": after + shift}).drifted for shift in (0, 5_000)] == [[], ["user"]]
