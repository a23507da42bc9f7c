import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import murmurhash3_32

import sparkfeat as sf
from tests.helpers import compare, fit, update

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": np.arange(600), "shop": RANDOM.zipf(1.5, 600) % 60, "day": RANDOM.integers(0, 3, 600)})
TARGETS = {
    "binary": np.where(RANDOM.random(600) < ROWS["shop"] % 3 / 3, "yes", "no"),
    "multiclass": 9 + (ROWS["shop"] + RANDOM.integers(0, 2, 600)) % 3,
    "regression": RANDOM.lognormal(size=600) * ROWS["shop"],
}


def encoded(column="shop", **options):
    return sf.TargetEncoded(column, **{"target": "y", "fold_by": "id", "scale": "none"} | options)


def by_scikit_learn(rows, new, smoothing):
    return TargetEncoder(smooth=smoothing).fit(rows[["shop"]], rows["y"]).transform(new[["shop"]])


@pytest.mark.parametrize("smoothing", ["auto", 0, 7.5])
@pytest.mark.parametrize("task", TARGETS)
def test_a_row_gets_what_scikit_learn_makes_of_the_other_folds_or_with_no_fold_of_all(task, smoothing):
    rows = ROWS.assign(y=TARGETS[task], shop=ROWS["shop"].where(ROWS["shop"] != 2))
    fitted = sf.fit([encoded(smoothing=smoothing)], rows)
    new = pd.DataFrame({"shop": [*range(70), np.nan], "id": None})
    np.testing.assert_allclose(fitted.encode(new)["x_num"], by_scikit_learn(rows, new, smoothing), rtol=1e-6, atol=1e-7)

    folds = np.array([murmurhash3_32(str(id_), positive=True) % 5 for id_ in rows["id"]])
    for fold in range(5):
        expected = by_scikit_learn(rows[folds != fold], rows[folds == fold], smoothing)
        np.testing.assert_allclose(fitted.encode(rows[folds == fold])["x_num"], expected, rtol=1e-6, atol=1e-7)


def test_several_columns_count_as_their_combination():
    rows = ROWS.assign(y=TARGETS["regression"])
    together = sf.fit([encoded(["shop", "day"])], rows).encode(rows.astype({"day": float}).astype({"day": str}))
    joined = rows.assign(shop=rows["shop"] * 3 + rows["day"])
    np.testing.assert_array_equal(together["x_num"], sf.fit([encoded()], joined).encode(joined)["x_num"])


def test_no_two_combinations_are_taken_for_one():
    rows = {
        "a": ["x|y", "x", None, "\\N", "x\\"],
        "b": ["z", "y|z", "z", "z", "y|z"],
        "id": range(5),
        "y": [0.0, 1, 2, 3, 4],
    }
    fitted = fit([encoded(["a", "b"], smoothing=0)], rows)
    assert fitted.encode(rows | {"id": [None] * 5})["x_num"][:, 0].tolist() == rows["y"]


@given(
    st.integers(0, 599), st.sampled_from(list(TARGETS)), st.sampled_from(["standard", "none"]), st.floats(-1e30, 1e30)
)
@pytest.mark.slow
def test_changing_a_rows_target_never_changes_its_own_encoding(row, task, scale, number):
    before = ROWS.assign(y=TARGETS[task])
    after = before.copy()
    others = [value for value in np.unique(before["y"]) if value != before["y"][row]]
    after.loc[row, "y"] = number if task == "regression" else others[0]
    first, second = (sf.fit([encoded(scale=scale)], rows).encode(before)["x_num"] for rows in (before, after))
    assert first[row].tolist() == second[row].tolist()
    assert (first != second).any()


@pytest.mark.parametrize("scale", ["standard", "none"])
def test_unique_ids_carry_no_signal(scale):
    rows = {"id": np.arange(20_000), "shop": np.arange(20_000), "y": np.random.default_rng(1).integers(0, 2, 20_000)}
    numbers = fit([encoded(scale=scale)], rows).encode(rows)["x_num"][:, 0]
    assert roc_auc_score(rows["y"], numbers) == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("task", TARGETS)
def test_the_partitioning_changes_no_bit(task):
    rows = ROWS.assign(y=TARGETS[task]).to_dict("list")
    fits = [fit([encoded(min_count=2, max_size=9)], rows, partitions) for partitions in (1, 7)]
    assert fits[0]._to_files() == fits[1]._to_files()


def test_a_value_that_was_cut_gets_the_prior_of_all_the_rows():
    rows = {"id": range(6), "shop": list("aaabbc"), "y": [1.0, 1, 1, 0, 0, 6]}
    for limit in ({"min_count": 3}, {"max_size": 1}):
        batch = fit([encoded(smoothing=0, **limit)], rows).encode({"shop": list("abcz"), "id": [None] * 4})
        assert batch["x_num"][:, 0].tolist() == [1, 1.5, 1.5, 1.5]


def test_standard_scaling_centres_on_the_prior_and_has_unit_spread():
    rows = ROWS.assign(y=TARGETS["regression"])
    fitted = sf.fit([encoded(scale="standard")], rows)
    assert np.mean(fitted.encode(rows.assign(id=None))["x_num"] ** 2) == pytest.approx(1)
    assert fitted.encode({"shop": [999, 999], "id": [None, 3]})["x_num"].tolist() == [[0], [0]]


def test_the_task_is_that_of_the_label():
    rows = ROWS.assign(y=TARGETS["multiclass"])
    assert sf.fit([encoded()], rows).numeric_names == ["y_by_shop_9", "y_by_shop_10", "y_by_shop_11"]
    assert sf.fit([encoded(), sf.Label("y", task="regression")], rows).numeric_names == ["y_by_shop"]


def test_every_spelling_of_a_row_id_is_in_its_fold():
    fitted = sf.fit([encoded()], ROWS.assign(y=TARGETS["regression"]))
    for id_ in range(10):
        spellings = [id_, float(id_), str(id_), f"{id_}.0", f"00{id_}"]
        assert len({fitted.encode({"shop": [1], "id": [spelled]})["x_num"].item() for spelled in spellings}) == 1


def test_serving_needs_no_target_and_warns_of_unknown_values_but_not_of_null_folds():
    fitted = sf.fit([encoded()], ROWS.assign(y=TARGETS["binary"]))
    fitted.encode(ROWS.assign(id=None))
    with pytest.warns(sf.SparkfeatWarning, match="'shop' is unknown in"):
        fitted.encode(ROWS.assign(shop=ROWS["shop"] + 100))


def test_new_data_is_compared_by_its_values_and_an_update_changes_no_encoding():
    features = [encoded(), sf.Categorical("day")]
    fitted = sf.fit(features, ROWS.assign(y=TARGETS["binary"]))
    new = {"shop": [999] * 300 + [None] * 100, "day": [0, 1, 2, 2] * 100, "id": [None] * 400}
    report = compare(fitted, new)
    assert (report.drifted, report.features[0].null_share.new) == (["y_by_shop"], 0.25)
    np.testing.assert_array_equal(update(fitted, {"day": [7]}).encode(ROWS)["x_num"], fitted.encode(ROWS)["x_num"])


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"id": [None, *range(599)]}, "'id' has a null, but 'y_by_shop' needs it"),
        ({}, {"id": 7}, "Every row is in one fold"),
        ({}, {"y": [None] + ["a"] * 599}, "'y' of 'y_by_shop' has a null"),
        ({}, {"y": np.inf}, "not finite"),
        ({}, {"y": 1e300}, "too large for float32"),
        ({}, {"y": "a"}, "needs two or more classes, but has 1"),
        ({}, {"y": range(600)}, "over 100 classes.*task='regression'"),
        ({"task": "binary"}, {"y": TARGETS["multiclass"]}, "exactly two classes, but has 3"),
        ({"task": "regression"}, {}, "'y' must hold numbers"),
        ({"target": "why"}, {}, "'why' is not in the data"),
        ({"fold_by": "y"}, {}, "would give the target away"),
        ({"fold_by": "shop"}, {}, "fold_by='shop', which it encodes"),
        ({"column": ["day", "shop"], "fold_by": "shop"}, {}, "fold_by='shop', which it encodes"),
        ({}, {"id": ROWS["shop"] // 2}, "All the rows of each value of 'shop' are in one fold"),
        ({"fold_by": None}, {}, "in one fold.* declare one that differs among those rows"),
        ({"folds": 1}, {}, "folds must be a whole number from 2 to 20"),
        ({"smoothing": -1}, {}, "smoothing must be at least 0"),
    ],
)
def test_bad_input_is_refused(options, changes, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.fit([encoded(**options)], ROWS.assign(**{"y": TARGETS["binary"]} | changes))


def test_fractions_in_text_need_a_task():
    rows = {"id": list(range(8)), "film": ["a", "b"] * 4, "rating": ["0.5", "4.0"] * 4}
    with pytest.raises(sf.SparkfeatError, match="holds fractions. Give task='regression'"):
        sf.fit([sf.TargetEncoded("film", target="rating", fold_by="id")], rows)
