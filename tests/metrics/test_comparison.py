"""The paired bootstrap against a plain one with scikit-learn, and the verdicts."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import sparkfeat as sf
from sparkfeat.metrics.bootstrap import t_quantile
from sparkfeat.sources.open import open_source
from sparkfeat.torch import Predictor, TabularMLP
from sparkfeat.torch.comparison import Pair, Side
from sparkfeat.torch.evaluation import Question
from tests.metrics.given import Given, group_metrics, predictor_of


def rows_of(seed, count=1500, noises=(1.0, 1.0), users=150, shared=0.0, task="binary"):
    """The outputs `new` and `old` are the true logit with noise. `shared` is more noise, the same for a user's rows."""
    random = np.random.default_rng(seed)
    logit, user = random.normal(-1, 2, count), random.integers(users, size=count)
    rows = pd.DataFrame({"user": user, "shop": random.integers(50, size=count)})
    rows["label"] = (random.logistic(size=count) < logit) * 1 if task == "binary" else logit
    for name, noise in zip(["new", "old"], noises, strict=True):
        rows[name] = logit + random.normal(0, noise, count) + random.normal(0, shared, users)[user]
        if task == "regression":  # A network gives standardised values.
            rows[name] = (rows[name] - logit.mean()) / logit.std()
    return rows


def compare_models(models, rows, group=None, by=None, metric=None):
    sides = [Side.of(model, Question.checked(model.fitted, None, by, 3, None)) for model in models]
    pair = Pair(sides, [group] if group else [], metric)
    return pair.compare(open_source(rows, (), list(rows), {}))


def compare(rows, task="binary", outputs=(["new"], ["old"]), **arguments):
    return compare_models([predictor_of(rows, task, own) for own in outputs], rows, **arguments)


def binary_metrics(rows, column):
    y, p, weight = rows["label"].to_numpy(), 1 / (1 + np.exp(-rows[column].to_numpy())), rows.get("weight")
    return np.array(
        [
            metrics.roc_auc_score(y, p, sample_weight=weight),
            metrics.average_precision_score(y, p, sample_weight=weight),
            metrics.log_loss(y, p, sample_weight=weight),
        ]
    )


def plain_interval(rows, group, difference, resamples=200):
    members = list(rows.groupby(group).indices.values()) if group else np.arange(len(rows))[:, None]
    random = np.random.default_rng(0)
    draws = (random.integers(len(members), size=len(members)) for _ in range(resamples))
    found = [difference(rows.iloc[np.concatenate([members[index] for index in draw])]) for draw in draws]
    return np.quantile(found, [0.025, 0.975], axis=0).T


def assert_like_plain(comparison, names, rows, group, difference):
    for name, exact, (low, high) in zip(names, difference(rows), plain_interval(rows, group, difference), strict=True):
        found = comparison.overall.metrics[name]
        assert found.difference == pytest.approx(exact, abs=1e-5)
        assert (found.low, found.high) == pytest.approx((low, high), abs=0.2 * (high - low))


@pytest.mark.slow
@pytest.mark.parametrize("group", [None, "user"])
def test_the_interval_is_that_of_a_plain_paired_bootstrap(group):
    rows = rows_of(0, shared=1.0).assign(weight=np.resize([0, 0.5, 2], 1500))

    def difference(own):
        return binary_metrics(own, "new") - binary_metrics(own, "old")

    assert_like_plain(compare(rows, group=group), ["auc", "average_precision", "log_loss"], rows, group, difference)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_so_is_that_of_several_classes(task):
    random = np.random.default_rng(0)
    logits, outputs = random.normal(0, 2, (600, 3)), ([f"{name}{at}" for at in range(3)] for name in ("new", "old"))
    outputs = list(outputs)
    rows = pd.concat([pd.DataFrame(logits + random.normal(size=(600, 3)), columns=own) for own in outputs], axis=1)
    rows["label"] = logits.argmax(axis=1) if task == "multiclass" else [np.flatnonzero(own > 0) for own in logits]

    def macro_f1(own, columns):
        if task == "multiclass":
            return metrics.f1_score(own["label"], own[columns].to_numpy().argmax(axis=1), average="macro")
        return metrics.f1_score(logits[own.index] > 0, own[columns] >= 0, average="macro")

    comparison = compare(rows, task, outputs)
    assert_like_plain(
        comparison, ["macro_f1"], rows, None, lambda own: [macro_f1(own, outputs[0]) - macro_f1(own, outputs[1])]
    )
    assert comparison.skill == {"label": [1, 1]}
    assert "base rate" in compare(rows.assign(label=np.roll(rows["label"], 1)), task, outputs[:1] * 2).verdict


def test_group_metrics_are_exact_and_have_an_interval():
    rows = rows_of(1, 600, (3.0, 0.3), users=60)
    found = compare(rows, group="user", metric="group_auc")
    new, old = (group_metrics(rows.assign(prediction=rows[name]), 3) for name in ("new", "old"))
    for name in ("group_auc", "ndcg"):
        own = found.overall.metrics[name]
        assert (own.run, own.against) == pytest.approx((new[name], old[name]))
        assert own.low < own.difference < own.high < 0
    assert found.verdict.startswith("Worse: group_auc is")


@pytest.mark.slow
def test_the_interval_covers_the_truth_and_equal_runs_seldom_fail():
    """By symmetry the true difference is 0. Resampling the rows of correlated groups would cover it too seldom."""
    tables = [rows_of(seed, 1000, (0.3, 0.3), 50, shared=0.7) for seed in range(60)]
    models = [predictor_of(tables[0], "binary", [name]) for name in ("new", "old")]
    comparisons = [compare_models(models, rows, group="user") for rows in tables]
    for name in ("log_loss", "auc", "ndcg"):
        covered = sum(own.overall.metrics[name].low <= 0 <= own.overall.metrics[name].high for own in comparisons)
        assert covered >= 52
    assert sum(own.is_worse for own in comparisons) <= 5


def test_correlated_groups_widen_the_interval():
    rows = rows_of(2, 3000, (0.1, 0.1), 60, shared=1.0, task="regression")
    by_user, by_row = (compare(rows, "regression", group=group).overall.metrics["mae"] for group in ("user", None))
    assert by_user.high - by_user.low > 4 * (by_row.high - by_row.low)


def test_equal_rows_are_separate_samples():
    """There are 4 distinct rows. The squared errors differ by 0.12 or by -0.28, which gives the standard error."""
    random = np.random.default_rng(0)
    label, noise = random.integers(2, size=(2, 20_000))
    logit = np.log([0.4 / 0.6, 0.6 / 0.4, 0.2 / 0.8, 0.8 / 0.2])
    guess = np.where(noise & random.integers(2, size=20_000), 1 - label, label)
    rows = pd.DataFrame({"label": label, "new": logit[guess], "old": logit[2 + guess]})
    expected = np.where(guess == label, 0.12, -0.28).std() / 20_000**0.5
    found = compare(rows)
    assert found.overall.blocks == 1024
    assert found.overall.metrics["brier"].standard_error == pytest.approx(expected, rel=0.1)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([None, "user"]))
def test_the_order_of_the_rows_changes_nothing(seed, group):
    rows = rows_of(seed, 200, users=40).round(0).assign(shop=lambda own: own["shop"] % 2)
    rows["user"] = rows["user"].where(rows["user"] > 5)
    first, second = (compare(own, group=group, by="shop") for own in (rows, rows.sample(frac=1, random_state=seed)))
    for one, other in zip([first.overall, *first.slices], [second.overall, *second.slices], strict=True):
        np.testing.assert_allclose(*([found[1:] for found in own.metrics.values()] for own in (one, other)), atol=1e-12)


@pytest.mark.parametrize("samples", [20, 30, 1000])
@pytest.mark.parametrize("probability", [0.975, 0.9999])
def test_the_quantiles_are_students(samples, probability):
    assert t_quantile(probability, samples) == pytest.approx(stats.t.ppf(probability, samples - 1), rel=5e-3)


ROWS = rows_of(3)
SHUFFLED = np.random.default_rng(0).permutation(len(ROWS))


@pytest.mark.parametrize(
    ("rows", "arguments", "verdict"),
    [
        (ROWS.assign(new=ROWS["old"]), {}, "No worse: log_loss"),
        (ROWS.assign(new=ROWS["old"] * 1.0001), {}, "No worse: log_loss"),
        (rows_of(3, noises=(0.2, 2.0)), {}, "Better: log_loss"),
        (rows_of(3, noises=(2.0, 0.2)), {}, "Worse: log_loss"),
        (rows_of(3, noises=(2.0, 0.2)), {"metric": "auc"}, "Worse: auc"),
        (ROWS.assign(new=-ROWS["new"]), {}, "Worse: log_loss"),
        (ROWS.assign(new=-0.6), {}, "Worse: log_loss"),
        (ROWS.assign(old=-ROWS["old"]), {}, "Better: .* The earlier run does worse than chance"),
        (ROWS.assign(new=-0.6, label=ROWS["label"].to_numpy()[SHUFFLED]), {}, "Undecided: neither run is shown"),
        (ROWS.assign(user=ROWS["user"] % 8), {"group": "user"}, "Undecided: about 8 groups are too few"),
        (ROWS.head(12), {}, "Undecided: about 12 rows are too few"),
        (ROWS.assign(label=(ROWS.index < 2) * 1, new=ROWS["old"]), {}, "Undecided: nearly all rows have one value"),
        (ROWS.assign(label=(ROWS.index < 2) * 1), {"metric": "auc"}, "Undecided: these rows give no interval for auc"),
        (ROWS.assign(new=ROWS["old"].mask(ROWS.index == ROWS["label"].argmin(), 300)), {}, "Undecided: .* too much"),
    ],
)
def test_verdicts(rows, arguments, verdict):
    found = compare(rows, **arguments)
    assert pd.Series([found.verdict]).str.match(verdict).all(), found.verdict
    assert found.is_worse == verdict.startswith(("Worse", "Undecided")) == json.loads(found.to_json())["is_worse"]


def test_a_regression_must_follow_its_label():
    rows = rows_of(4, task="regression")
    assert not compare(rows.assign(new=rows["old"]), "regression").is_worse
    spoiled = rows.assign(new=0.0, label=rows["label"].to_numpy()[SHUFFLED])
    assert "neither run is shown" in compare(spoiled, "regression").verdict


def test_one_class_does_not_pass():
    models = [predictor_of(ROWS, "binary", ["old"])] * 2
    assert "one value" in compare_models(models, ROWS.assign(label=0)).verdict


@pytest.mark.slow
def test_of_fifty_slices_only_a_broken_one_fails_the_run():
    rows = rows_of(5, 10_000, (0.7, 0.7), task="regression")
    found = compare(rows, "regression", by="shop")
    assert any(own.metrics["rmse"].low > 0 for own in found.slices)  # By chance.
    assert not found.is_worse

    rows = rows_of(5, 10_000, (0.5, 0.7), task="regression")
    found = compare(rows.assign(new=rows["new"].mask(rows["shop"] == 7, 0)), "regression", by="shop")
    assert found.overall.metrics["rmse"].direction == "better"
    assert found.verdict.startswith("Worse: where shop is 7, rmse is")
    assert [own["by"] for own in json.loads(found.to_json())["slices"] if own["is_worse"]] == [{"shop": 7}]


def test_the_weights_of_the_run_count_for_both():
    rows = ROWS.assign(weight=np.resize([0, 0.5, 2], len(ROWS)))
    models = [predictor_of(rows, "binary", ["new"]), predictor_of(ROWS, "binary", ["old"])]
    found = compare_models(models, rows).overall.metrics["log_loss"]
    assert (found.run, found.against) == pytest.approx([binary_metrics(rows, name)[2] for name in ("new", "old")])
    assert compare_models(models[::-1], rows).overall.metrics["log_loss"].against == pytest.approx(
        binary_metrics(ROWS, "new")[2]
    )


def test_each_of_several_labels_is_judged_and_lists_tell_rows_apart():
    rows = ROWS[:300].assign(amount=ROWS["old"], tags=[[row % 20, row // 20, 0][: 2 + row % 2] for row in range(300)])
    labels = [sf.Label("label", task="binary"), sf.Label("amount", task="regression")]
    fitted = sf.fit([sf.Sequence(sf.Categorical("tags")), *labels], rows)
    models = [Predictor(TabularMLP(fitted), fitted) for _ in range(2)]
    found, shuffled = (compare_models(models, own) for own in (rows, rows.sample(frac=1, random_state=0)))
    assert found.deciding == ["log_loss_label", "rmse_amount"]
    expected = metrics.root_mean_squared_error(rows["amount"], models[1].predict(rows)["amount"])
    assert found.overall.metrics["rmse_amount"].against == pytest.approx(expected, rel=1e-5)
    assert found.overall.metrics["rmse_amount"][1:] == pytest.approx(
        shuffled.overall.metrics["rmse_amount"][1:], abs=1e-6
    )


def test_users_text_stays_text():
    found = compare(ROWS.assign(shop=np.resize(["<script>\n", "all", None], len(ROWS))), by="shop")
    assert "<script>" not in found.to_html()
    assert "&lt;script&gt;\\n" in found.to_html()
    assert [line.split()[0] for line in found.to_text().split("\n\n")[1].splitlines()] == [
        "shop",
        "<script>\\n",
        "shop=all",
        "(null)",
    ]


@pytest.mark.parametrize(
    ("label", "metric", "message"),
    [
        (sf.Label("label", task="regression"), None, r"predicts 'label' \(binary of 'label'\), but the earlier one"),
        (sf.Label("other", task="binary", name="label"), None, r"earlier one 'label' \(binary of 'other'\)"),
        (sf.Label("label", task="binary", classes=[1, 0]), None, "classes 0, 1 in the run, but 1, 0 in the earlier"),
        (sf.Label("label", task="binary"), "ndcg", "no metric 'ndcg'.* need evaluate.group"),
    ],
)
def test_other_labels_and_unknown_metrics_are_refused(label, metric, message):
    rows = ROWS.assign(other=ROWS["label"])
    earlier = Predictor(Given(), sf.fit([sf.Numeric("old"), label], rows))
    with pytest.raises(sf.SparkfeatError, match=message):
        compare_models([predictor_of(rows, "binary", ["new"]), earlier], rows, metric=metric)
