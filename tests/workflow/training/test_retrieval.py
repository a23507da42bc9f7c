"""`train_retriever`, and the sampled softmax that it minimises."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sparkfeat as sf
from sparkfeat.torch import Retriever
from sparkfeat.workflow import train, train_retriever
from sparkfeat.workflow.training.retrieval import Sampler, sampled_losses
from tests.helpers import torchrun
from tests.torch.shop import EVENTS, Shop
from tests.workflow.training.test_resuming import interrupt_after_step

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

ITEMS = 40


def walks(seed, rows=400):
    """The next item follows the last one of the history. So a bag of the same items does not tell it."""
    histories = np.random.default_rng(seed).integers(0, ITEMS, (rows, 3))
    items = (histories[:, -1] + 1) % ITEMS
    return pd.DataFrame({"history": histories.tolist(), "item": items, "kind": items % 4})


TRAIN, VALIDATION = walks(0), walks(1, 100)
FEATURES = [
    sf.Sequence(sf.Categorical("history", vocabulary="items"), max_length=5),
    sf.Categorical("item", vocabulary="items"),
    sf.Categorical("kind"),
]
FITTED = sf.fit(FEATURES, TRAIN)
TOWERS = {"query": ["history"], "item": ["item", "kind"], "progress": False}
QUICK = TOWERS | {"output": "run", "epochs": 2, "batch_size": 100, "negatives": 8}


def vectors_of(rows, width, seed):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(st.integers(2, 30), st.integers(0, 100))
def test_with_as_many_negatives_as_items_the_loss_is_that_of_the_full_softmax(items, seed):
    queries, vectors = vectors_of(7, 4, seed).float(), vectors_of(items, 4, seed + 1).float()
    positives = torch.arange(7) % items
    negatives, corrections = Sampler(np.arange(1, items + 1), 30).draw()
    losses = sampled_losses(queries, vectors[torch.cat([positives, negatives])], positives, negatives, corrections)
    torch.testing.assert_close(losses, functional.cross_entropy(queries @ vectors.T, positives, reduction="none"))


def test_corrected_draws_estimate_the_full_sum_without_bias_even_where_one_item_has_half_of_the_rows():
    counts = np.append(10_000, np.arange(1, 141))
    queries, vectors = vectors_of(3, 4, 0).float() / 2, vectors_of(len(counts), 4, 1).float()
    positives, sampler = torch.tensor([0, 1, 140]), Sampler(counts, 32)
    generator, estimates = torch.Generator().manual_seed(0), []
    for _ in range(1_500):
        negatives, corrections = sampler.draw(generator)
        drawn = vectors[torch.cat([positives, negatives])]
        estimates.append(sampled_losses(queries, drawn, positives, negatives, corrections).exp())
    full = functional.cross_entropy(queries @ vectors.T, positives, reduction="none").exp()
    torch.testing.assert_close(torch.stack(estimates).mean(0), full, rtol=0.02, atol=0)


def test_a_row_whose_negatives_are_all_its_own_item_has_no_loss():
    own = torch.tensor([5, 5, 5])
    losses = sampled_losses(torch.ones(1, 2), torch.ones(4, 2), own[:1], own, torch.zeros(3))
    assert losses.tolist() == [0]


@pytest.mark.slow
def test_the_defaults_learn_the_order_of_a_history_and_save_the_best_epoch():
    test = walks(2, 100)
    retriever = train_retriever(FITTED, TRAIN, VALIDATION, test=test, output="run", **TOWERS)
    best = Retriever.load("run").recommend(test, 10)
    assert (best == retriever.recommend(test, 10)).all()
    assert np.mean(best[:, 0] == test["item"].to_numpy()) > 0.9
    gains = (best == test[["item"]].to_numpy()) / np.log2(np.arange(2, 12))
    assert retriever.metrics["test_ndcg"] == pytest.approx(gains.sum(1).mean())
    history = retriever.metrics["history"]
    assert retriever.metrics["validation_ndcg"] == max(epoch["validation_ndcg"] for epoch in history)
    assert "<svg" in retriever._repr_html_()


def test_a_step_changes_only_the_rows_of_its_batch_and_its_negatives():
    rows = {"user": np.arange(2_000) % 5, "item": np.arange(2_000)}
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
    touched = []

    def note(optimiser, *_):
        tables = [table for group in optimiser.param_groups for table in group["params"] if len(table) > 2_000]
        touched.extend(table.grad._nnz() for table in tables)

    with register_optimizer_step_pre_hook(note):
        train_retriever(fitted, rows, None, **QUICK | {"query": ["user"], "item": ["item"], "epochs": 1})
    assert touched == [100 + 8] * 20


def test_an_interrupted_run_ends_as_one_that_was_not(monkeypatch):
    options = QUICK | {"checkpoint_steps": 1}
    whole = train_retriever(FITTED, TRAIN, VALIDATION, **options | {"output": "whole"})
    with monkeypatch.context() as patch:
        interrupt_after_step(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            train_retriever(FITTED, TRAIN, VALIDATION, **options)
    resumed = train_retriever(FITTED, TRAIN, VALIDATION, **options)
    np.testing.assert_array_equal(resumed.item_vectors, whole.item_vectors)
    np.testing.assert_array_equal(resumed.query_vectors(VALIDATION), whole.query_vectors(VALIDATION))


@pytest.mark.parametrize(
    "change", [{"item": ["item"]}, {"negatives": 9}, {"catalogue": TRAIN.drop_duplicates("item")[:30]}]
)
def test_a_checkpoint_of_other_towers_options_or_items_is_refused(change):
    train_retriever(FITTED, TRAIN, VALIDATION, **QUICK)
    with pytest.raises(sf.SparkfeatError, match="restart=True"):
        train_retriever(FITTED, TRAIN, VALIDATION, **QUICK | change)


@pytest.mark.parametrize("kind", [sf.Categorical("kind"), sf.Numeric("kind")])
def test_a_new_item_is_recommended_by_its_attributes_and_as_itself(kind):
    kinds = np.arange(600) % 3
    rows = pd.DataFrame({"user": kinds, "item": [f"{number % 60}" for number in range(600)], "kind": kinds})
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item"), kind], rows)
    new = pd.DataFrame({"item": ["new a", "new b", "new c", "new d"], "kind": [0, 1, 2, 2]})
    options = {"query": ["user"], "catalogue": pd.concat([rows[:60], new]), "epochs": 10}
    retriever = train_retriever(fitted, rows, rows, **QUICK | options)
    queries = {"user": [0, 1, 2], "old": [rows["item"][:60].tolist()] * 2 + [[*rows["item"][:60], "new c"]]}
    assert retriever.recommend(queries, 1, exclude="old").tolist() == [["new a"], ["new b"], ["new d"]]


@pytest.mark.slow
def test_the_features_of_a_query_count_together():
    rows = pd.DataFrame({"user": np.arange(800) % 2, "hour": np.arange(800) // 2 % 2})
    rows["item"] = rows["user"] ^ rows["hour"]
    fitted = sf.fit([sf.Categorical("user"), sf.Numeric("hour"), sf.Categorical("item")], rows)
    retriever = train_retriever(fitted, rows, rows, query=["user", "hour"], item=["item"], output="run", progress=False)
    assert retriever.recommend(rows[:4], 1).tolist() == [[0], [1], [1], [0]]


def test_items_that_share_an_id_are_still_told_apart():
    rows = {"user": ["ann"] * 8, "item": ["a"] * 5 + ["b", "c", "d"]}
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item", min_count=5)], rows)
    retriever = train_retriever(fitted, rows, None, **QUICK | {"query": ["user"], "item": ["item"]})
    [best] = retriever.recommend([{"user": "ann", "had": ["c"]}], 4, exclude="had").tolist()
    assert (sorted(best[:3]), best[3]) == (["a", "b", "d"], None)


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_a_warm_start_scores_the_earlier_towers_first_and_gives_a_reused_id_no_old_vector():
    def weighted(rows):
        return rows.assign(weight=1.0)

    fitted, options = sf.fit([*FEATURES, sf.Weight("weight")], weighted(TRAIN)), QUICK | {"item": ["item"], "epochs": 6}
    first = train_retriever(fitted, weighted(TRAIN), weighted(VALIDATION), **options | {"dim": 16})
    later = walks(3)
    later = later[[7 not in [*history, item] for history, item in zip(later["history"], later["item"], strict=True)]]
    later = weighted(pd.concat([later, later[:1].assign(item=99)]))
    refitted = sf.refit(fitted, later)
    assert refitted.decode("item", fitted.select(["item"]).encode({"item": [7]})["x_cat"]).item() == 99

    options |= {"output": "later", "warm_start": "run", "epochs": 1, "learning_rate": 1e-9}
    second = train_retriever(refitted, later, weighted(VALIDATION), **options)
    assert [epoch["epoch"] for epoch in second.metrics["history"]] == [0, 1]
    before, after = (dict(zip(own.items, own.item_vectors, strict=True)) for own in (first, second))
    np.testing.assert_allclose(after[20], before[20], atol=1e-4)
    assert after[99] @ before[7] < 0.8
    with pytest.raises(sf.SparkfeatError, match="Leave dim and pooling out"):
        train_retriever(refitted, later, None, **options | {"dim": 8, "output": "other"})


def test_a_weight_counts_as_so_many_rows():
    rows = pd.DataFrame({"user": "ann", "item": ["often"] * 3 + ["heavy"], "weight": [1, 1, 1, 30]}).loc[
        [*range(4)] * 25
    ]
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item"), sf.Weight("weight")], rows)
    retriever = train_retriever(fitted, rows, None, **QUICK | {"query": ["user"], "item": ["item"], "epochs": 20})
    assert retriever.recommend([{"user": "ann"}], 1).tolist() == [["heavy"]]


def test_files_give_the_model_of_a_table_in_memory():
    TRAIN.to_parquet("train.parquet")
    TRAIN.to_json("train.jsonl", orient="records", lines=True)
    TRAIN.drop_duplicates("item")[["item", "kind"]].to_csv("items.csv", sep=";", index=False)
    expected = train_retriever(FITTED, TRAIN, None, **QUICK | {"batch_size": 400, "dropout": 0.0, "id_masking": 0.0})
    for path in ("train.parquet", "train.jsonl"):
        options = {"output": f"{path}.run", "batch_size": 400, "dropout": 0.0, "id_masking": 0.0}
        found = train_retriever(FITTED, path, None, catalogue="items.csv", **QUICK | options)
        assert sorted(found.items) == sorted(found.with_catalogue("items.csv").items) == list(range(ITEMS))
        assert found.metrics["train_loss"] == pytest.approx(expected.metrics["train_loss"], rel=1e-3)


def test_held_out_rows_leave_their_items_in_the_catalogue():
    rows = {"user": np.arange(200) % 5, "item": np.arange(200)}
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
    retriever = train_retriever(fitted, rows, None, holdout=0.25, **QUICK | {"query": ["user"], "item": ["item"]})
    assert (len(retriever.items), retriever.metrics["train_rows"] + retriever.metrics["validation_rows"]) == (200, 200)
    assert retriever.metrics["validation_loss"] is None  # No held-out item was trained on.


def test_with_a_store_a_query_brings_only_its_keys_and_its_time():
    shop = Shop()
    features = [sf.Sequence(sf.Categorical("last_item", vocabulary="items"), max_length=5), sf.Numeric("spent_sum_7d")]
    fitted = sf.fit([*features, sf.Categorical("item", vocabulary="items")], shop.joined)
    events = sf.EventFeatures([EVENTS.entries[1], EVENTS.entries[3]], time="at")
    towers = {"query": ["last_item", "spent_sum_7d"], "item": ["item"], "events": events}
    expected = train_retriever(fitted, shop.joined, None, **QUICK | towers).recommend(shop.joined, 3, "last_item")
    store = sf.EventStore(events, "events.db")
    store.add("orders", shop.tables["orders"])
    served = Retriever.load("run", store=store).recommend(shop.rows.select(["user", "at"]), 3, "last_item")
    assert served.tolist() == expected.tolist()
    with pytest.raises(sf.SparkfeatError, match="'spent_sum_7d', which changes with every event"):
        train_retriever(
            fitted, shop.joined, None, **QUICK | towers | {"query": "last_item", "item": ["item", "spent_sum_7d"]}
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": ["histroy"]}, "Did you mean 'history'"),
        ({"query": []}, "query must list the names"),
        ({"query": ["history", "kind"]}, "'kind' of query reads 'kind', which describes the item"),
        ({"query": ["kind"], "item": ["history"]}, "must be a Categorical"),
        ({"hidden": [8]}, "hidden is an option for predicting a label"),
        ({"dim": {"items": 8}}, "dim must be a whole number"),
        ({"train": TRAIN.assign(kind=range(len(TRAIN)))}, "several values of 'kind'.*catalogue="),
        ({"train": TRAIN.assign(item=TRAIN["item"].astype("Int64").where(TRAIN.index > 0))}, "'item' has nulls"),
        ({"train": TRAIN[TRAIN["item"] == 3]}, "a single item"),
        ({"catalogue": {"item": [1, 1], "kind": [0, 1]}}, "Item 1 has several values of 'kind'"),
        ({"catalogue": {"item": [100, 101]}, "item": ["item"]}, "none of the train data's"),
        ({"catalogue": {"item": [1, 2]}}, "'kind'"),
    ],
)
@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_what_cannot_be_learnt_is_refused(change, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        train_retriever(**{"fitted": FITTED, "train": TRAIN, "validation": VALIDATION} | QUICK | change)


def test_rows_that_were_not_chosen_are_refused_and_train_names_the_way_to_a_retriever():
    rows = TRAIN.assign(clicked=TRAIN.index % 2)
    with pytest.raises(sf.SparkfeatError, match="Keep only the positive rows"):
        train_retriever(sf.fit([*FEATURES, sf.Label("clicked", task="binary")], rows), rows, rows, **QUICK)
    with pytest.raises(sf.SparkfeatError, match="use train_retriever"):
        train(FITTED, TRAIN, VALIDATION, output="run")


@pytest.mark.slow
def test_spark_dataframes_and_a_dataset_are_trained_on(spark, folder):
    from sparkfeat.spark import write_dataset

    TRAIN.to_parquet("train.parquet")
    df = spark.read.parquet("train.parquet")
    write_dataset(FITTED, df, "kept", keep=["item"])
    write_dataset(FITTED, df, "bare")
    retriever = train_retriever(FITTED, df, "kept", catalogue=df.select("item", "kind").distinct(), **QUICK)
    assert retriever.metrics["validation_ndcg"] == pytest.approx(retriever.evaluate(TRAIN).loc["all", "ndcg"])
    with pytest.raises(sf.SparkfeatError, match="'item'"):
        train_retriever(FITTED, "bare", None, **QUICK | {"output": "other"})


@pytest.mark.slow
def test_two_ranks_learn_one_model_of_all_the_items(tmp_path):
    TRAIN.sort_values("item").to_parquet("rows.parquet", row_group_size=50)
    FITTED.save("features")
    (tmp_path / "script.py").write_text(
        "import os, numpy as np, sparkfeat as sf, sparkfeat.workflow\n"
        f"options = {QUICK | {'epochs': 15}}\n"
        "fitted = sf.FittedFeatures.load('features')\n"
        "retriever = sf.workflow.train_retriever(fitted, 'rows.parquet', 'rows.parquet', **options)\n"
        "np.save(os.environ['RANK'], retriever.item_vectors)\n"
    )
    torchrun(tmp_path / "script.py")
    retriever, metrics = Retriever.load("run"), json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (len(retriever.items), metrics["train_rows"], metrics["validation_rows"]) == (ITEMS, 400, 400)
    assert metrics["validation_ndcg"] == pytest.approx(retriever.evaluate(TRAIN).loc["all", "ndcg"])
    assert metrics["validation_ndcg"] > 0.6
    for rank in "01":
        np.testing.assert_array_equal(np.load(f"{rank}.npy"), retriever.item_vectors)
