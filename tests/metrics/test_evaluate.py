"""`Predictor.evaluate` on one machine, against scikit-learn."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn import metrics

import sparkfeat as sf
from sparkfeat.metrics.ranking import range_of_probabilities
from sparkfeat.torch import Predictor, TabularEnsemble, TabularMLP
from tests.metrics.given import (
    assert_figures,
    calibration_error,
    group_metrics,
    predictor_of,
    seeded_rows,
    slices_of,
    weights_of,
)
from tests.torch.shop import EVENTS, Shop

ROWS = seeded_rows(1)


@pytest.fixture(scope="module")
def binary():
    return predictor_of(ROWS, "binary")


@pytest.mark.parametrize("seed", range(6))
def test_a_binary_label_has_the_metrics_of_scikit_learn(seed):
    rows = seeded_rows(seed, 200)
    predictor = predictor_of(rows, "binary")
    table = predictor.evaluate(rows, group="user", by="shop", k=3)
    assert list(table.index) == ["all", "a", "b", "c", None]
    for name, part in slices_of(rows.assign(prediction=predictor.predict(rows)), "shop"):
        y, p, weights = part["label"], part["prediction"], weights_of(part)
        expected = {
            "rows": len(part),
            "auc": metrics.roc_auc_score(y, p, sample_weight=weights),
            "average_precision": metrics.average_precision_score(y, p, sample_weight=weights),
            "log_loss": metrics.log_loss(y, p, sample_weight=weights),
            "brier": metrics.brier_score_loss(y, p, sample_weight=weights),
            "calibration_error": calibration_error(y, p, weights),
            "positive_rate": np.average(y, weights=weights),
            "mean_prediction": np.average(p, weights=weights),
        }
        assert_figures(table, name, expected | group_metrics(part, 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_regression_has_the_metrics_of_scikit_learn(seed):
    rows = seeded_rows(seed, 200, "regression")
    predictor = predictor_of(rows, "regression")
    table = predictor.evaluate(rows, group="user", by="shop", k=4)
    for name, part in slices_of(rows.assign(prediction=predictor.predict(rows)), "shop"):
        y, p, weights = part["label"], part["prediction"], weights_of(part)
        expected = {
            "rmse": metrics.mean_squared_error(y, p, sample_weight=weights) ** 0.5,
            "mae": metrics.mean_absolute_error(y, p, sample_weight=weights),
            "r2": metrics.r2_score(y, p, sample_weight=weights),
            "ndcg": group_metrics(part, 4)["ndcg"],
        }
        assert_figures(table, name, expected)


def test_a_negative_label_has_no_ndcg_and_a_constant_one_no_r2():
    rows = pd.DataFrame({"output": [1.0, 2, 3, 4, 5], "label": [-1, 2, 0.1, 0.1, 0.1], "shop": list("aabbb")})
    table = predictor_of(rows, "regression").evaluate(rows, group="shop", by="shop")
    assert table["ndcg"].isna().tolist() == [True, True, False]
    assert table["r2"].isna().tolist() == [False, False, True]


def rows_with_classes(seed):
    random = np.random.default_rng(seed)
    rows = seeded_rows(seed)
    logits = random.normal(size=(len(rows), 4)).round(seed)
    rows[list("wxyz")] = logits
    return rows, logits + random.normal(size=logits.shape)


@pytest.mark.parametrize("seed", range(2))
def test_a_multiclass_label_has_the_metrics_of_scikit_learn(seed):
    rows, signal = rows_with_classes(seed)
    rows["label"] = signal.argmax(axis=1)
    predictor = predictor_of(rows, "multiclass", "wxyz")
    table = predictor.evaluate(rows, by="shop", k=2)
    for name, part in slices_of(rows, "shop"):
        y, p, weights = part["label"], predictor.probabilities(part), weights_of(part)
        likeliest = predictor.predict(part).astype(int)
        expected = {
            "accuracy": metrics.accuracy_score(y, likeliest, sample_weight=weights),
            "top_k_accuracy": metrics.top_k_accuracy_score(y, p, k=2, sample_weight=weights),
            "macro_f1": metrics.f1_score(y, likeliest, average="macro", sample_weight=weights),
            "log_loss": metrics.log_loss(y, p, sample_weight=weights),
            "calibration_error": calibration_error(y == likeliest, p.max(axis=1), weights),
        }
        assert_figures(table, name, expected)


@pytest.mark.parametrize("seed", range(2))
def test_a_multilabel_label_has_the_metrics_of_scikit_learn(seed):
    rows, signal = rows_with_classes(seed)
    rows["label"] = [np.flatnonzero(row > 0.3).tolist() for row in signal]
    predictor = predictor_of(rows, "multilabel", "wxyz")
    table = predictor.evaluate(rows, by="shop")
    for name, part in slices_of(rows, "shop"):
        y, p, weights = signal[part.index] > 0.3, predictor.predict(part), weights_of(part)
        expected = {
            "auc": metrics.roc_auc_score(y, p, sample_weight=weights),
            "average_precision": metrics.average_precision_score(y, p, sample_weight=weights),
            "macro_f1": metrics.f1_score(y, p >= 0.5, average="macro", sample_weight=weights),
            "micro_f1": metrics.f1_score(y, p >= 0.5, average="micro", sample_weight=weights),
            "log_loss": metrics.log_loss(y.ravel(), p.ravel(), sample_weight=np.repeat(weights, 4)),
        }
        assert_figures(table, name, expected)


def test_an_item_outside_a_shared_vocabulary_is_a_miss():
    rows = {"item": list("abc"), "next": list("bca")}
    features = [sf.Categorical("item", vocabulary="items"), sf.Label("next", task="multiclass", vocabulary="items")]
    fitted = sf.fit(features, rows)
    table = Predictor(TabularMLP(fitted), fitted).evaluate({"item": list("abcc"), "next": list("bcaz")}, k=100)
    assert table.loc["all", "top_k_accuracy"] == 0.75
    assert np.isfinite(table.loc["all"].astype(float)).all()


def test_the_order_of_tied_rows_changes_nothing(binary):
    rows = seeded_rows(3, 5001)
    shuffled = rows.sample(frac=1, random_state=0)
    tables = [binary.evaluate(own, group="user", by="shop") for own in (rows, shuffled)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-12)
    assert len(set(binary.predict(rows))) == rows["output"].nunique()


def test_rows_that_are_counted_in_parts_have_the_same_figures(binary, monkeypatch):
    whole = binary.evaluate(ROWS, group="user", by="shop")
    monkeypatch.setattr("sparkfeat.torch.evaluation._COUNTED_SCORES", 50)
    monkeypatch.setattr("sparkfeat.metrics.tally._UNMERGED_ROWS", 20)
    monkeypatch.setattr(binary, "_batch_rows", 37)
    pd.testing.assert_frame_equal(binary.evaluate(ROWS, group="user", by="shop"), whole, rtol=1e-12)


def test_a_higher_probability_never_has_a_lower_range():
    logits = np.random.default_rng(0).normal(size=20_000) * np.logspace(-12, 2, 20_000)
    probabilities = np.sort([0, 5e-324, 0.5, 1, *torch.from_numpy(logits).sigmoid().tolist()])
    assert (np.diff(range_of_probabilities(probabilities)) >= 0).all()


def test_a_saturated_probability_has_the_loss_of_its_logit():
    rows = pd.DataFrame({"output": [1000.0, -800.0], "label": [0, 1]})
    assert predictor_of(rows, "binary").evaluate(rows).loc["all", "log_loss"] == 900


def test_a_slice_with_one_class_has_no_auc(binary):
    table = binary.evaluate(ROWS, by="label", group="user")
    assert table.loc[[0, 1], ["auc", "average_precision", "group_auc"]].isna().all().all()
    assert table["log_loss"].notna().all()


def test_rows_without_the_weights_column_count_alike(binary):
    rows = ROWS.drop(columns="weight")
    assert_figures(binary.evaluate(rows), "all", {"auc": metrics.roc_auc_score(rows["label"], rows["output"])})


def test_the_value_all_is_a_slice_of_its_own(binary):
    rows = ROWS.head(6).assign(shop=["all", "all", "shop=all", "b", "b", "b"], weight=1)
    assert binary.evaluate(rows, by="shop")["rows"].to_dict() == {"all": 6, "shop=shop=all": 2, "b": 3, "shop=all": 1}


def test_rows_with_a_null_group_are_in_none(binary):
    rows = ROWS.assign(user=ROWS["user"].where(ROWS.index >= 100))
    with pytest.warns(sf.SparkfeatWarning, match="100 of 400 rows have a null in 'user'"):
        table = binary.evaluate(rows, group="user")
    assert_figures(table, "all", {"rows": 400} | group_metrics(ROWS[100:].assign(prediction=ROWS["output"]), 10))


def test_groups_and_slices_may_be_several_columns(binary):
    rows = ROWS.assign(tens=ROWS["user"] // 10, ones=ROWS["user"] % 10)
    table = binary.evaluate(rows, group=["tens", "ones"], by=["shop", "tens"])
    part = rows[(rows["shop"] == "a") & (rows["tens"] == 2)]
    assert table.loc[("a", 2), "rows"] == len(part)
    assert_figures(table, ("a", 2), group_metrics(part.assign(prediction=part["output"]), 10))
    assert table["rows"].iloc[1:].sum() == table.loc[("all", "all"), "rows"] == len(rows)


def test_every_form_of_a_table_has_the_same_figures(binary, tmp_path):
    rows = ROWS.assign(day=ROWS["user"] % 12)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_csv(tmp_path / "rows.csv", index=False, sep=";")
    expected = binary.evaluate(rows, group="user", by=["shop", "day"])
    forms = [tmp_path / "rows.parquet", rows.to_dict("records"), pl.scan_parquet(tmp_path / "rows.parquet")]
    for form, options in [(tmp_path / "rows.csv", {"sep": ";"}), *((form, {}) for form in forms)]:
        pd.testing.assert_frame_equal(binary.evaluate(form, group="user", by=["shop", "day"], **options), expected)


def test_with_a_store_the_requests_have_the_figures_of_the_joined_rows(tmp_path):
    shop = Shop()
    online = Predictor(shop.network, shop.fitted, events=EVENTS, store=shop.store(tmp_path / "events.db"))
    (label,) = shop.fitted.layout.targets
    requests = shop.rows if label in shop.rows.column_names else shop.rows.append_column(label, shop.joined[label])
    offline = Predictor(shop.network, shop.fitted, events=EVENTS)
    expected = offline.evaluate(shop.joined, group="user", by="page")
    pd.testing.assert_frame_equal(online.evaluate(requests, group="user", by="page"), expected, atol=1e-5)
    with pytest.raises(sf.SparkfeatError, match="one of the model's features over time"):
        offline.evaluate(requests)


def test_several_labels_have_a_column_for_each_metric():
    rows = ROWS.assign(price=ROWS["output"] * 3)
    labels = [sf.Label("label", task="binary"), sf.Label("price", task="regression")]
    fitted = sf.fit([sf.Numeric("output"), *labels], rows)
    predictor = Predictor(TabularEnsemble(fitted), fitted)
    predicted = predictor.predict(rows)
    auc = metrics.roc_auc_score(rows["label"], predicted["label"])
    mae = metrics.mean_absolute_error(rows["price"], predicted["price"])
    assert_figures(predictor.evaluate(rows), "all", {"rows": 400, "auc_label": auc, "mae_price": mae})
    assert_figures(predictor.evaluate(rows, label="price"), "all", {"mae": mae})
    assert_figures(predictor.evaluate(rows.drop(columns="price")), "all", {"auc": auc})


def test_the_result_shows_a_plot_and_stays_a_dataframe(binary):
    table = binary.evaluate(ROWS.assign(shop=ROWS["shop"].replace("a", "<script>")), by="shop")
    page = table._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert page.count("<circle") == 15
    assert pickle.loads(pickle.dumps(table))._repr_html_() == page
    for derived in [table.loc[["b"]], table * 2, table.T, table[["auc"]], table.reset_index()]:
        assert type(derived) is pd.DataFrame
    table["note"] = "<b>"
    assert "&lt;b&gt;" in table._repr_html_()


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (ROWS.drop(columns="label"), {}, "Label column 'label' is not in the data"),
        (ROWS, {"by": "shopp"}, "Did you mean 'shop'"),
        (ROWS, {"group": 3}, "group must name a column"),
        (ROWS, {"k": 0}, "k must be a whole number"),
        (ROWS, {"label": "lable"}, "Did you mean 'label'"),
        (ROWS, {"groups": "user"}, "There is no option 'groups'"),
        (ROWS.assign(tags=[[1]] * 400), {"by": "tags"}, "makes no groups or slices"),
        (ROWS.head(0), {}, "no rows"),
        (ROWS.assign(weight=0), {"group": "user"}, "the weight 0"),
        (ROWS.assign(label=math.nan), {}, "Label 'label' has 400 null"),
    ],
)
def test_bad_input_is_refused(binary, rows, arguments, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        binary.evaluate(rows, **arguments)
