"""`Retriever`, on one machine."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, Retriever, save_run
from sparkfeat.workflow import train_retriever

ITEMS = [f"item {number}" for number in range(9)]
USERS = ["ann", "bob", "cy"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rows = {"user": USERS * 30, "item": ITEMS * 10}
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
    train_retriever(fitted, rows, None, query=["user"], item=["item"], output=folder, epochs=1, progress=False)
    return folder


@pytest.fixture(scope="module")
def retriever(run):
    return Retriever.load(run)


def in_order(retriever, user):
    [scores] = retriever.query_vectors([{"user": user}]) @ retriever.item_vectors.T
    return retriever.items[np.argsort(-scores)].tolist()


_HAD = st.none() | st.lists(st.sampled_from([*ITEMS, "gone", None]), max_size=15)


@given(st.lists(st.fixed_dictionaries({"user": st.sampled_from(USERS), "had": _HAD}), min_size=1), st.integers(1, 12))
def test_a_query_gets_its_best_items_that_are_left_and_then_none(retriever, queries, k):
    left = [[item for item in in_order(retriever, own["user"]) if item not in (own["had"] or [])] for own in queries]
    assert retriever.recommend(queries, k, exclude="had").tolist() == [(items + [None] * k)[:k] for items in left]


def test_a_path_gives_what_its_rows_do_and_no_rows_give_none(retriever, tmp_path):
    rows = pd.DataFrame({"user": USERS, "had": [ITEMS[:2], [], ITEMS[5:]]})
    rows.to_parquet(tmp_path / "rows.parquet")
    expected = retriever.recommend(rows, 3, "had").tolist()
    assert retriever.recommend(tmp_path / "rows.parquet", 3, "had").tolist() == expected
    assert retriever.recommend(rows[:0], 3).shape == (0, 3)


def test_an_item_that_is_missed_excluded_or_unknown_gains_nothing(retriever):
    first, second, third, fourth = in_order(retriever, "ann")[:4]
    rows = {"user": ["ann"] * 5, "item": [first, third, fourth, "gone", first], "had": [[], [second], [], [], [first]]}
    found = retriever.evaluate(rows, k=3, exclude="had").loc["all"]
    expected = {"rows": 5, "recall": 2 / 5, "ndcg": (1 + 1 / math.log2(3)) / 5, "mrr": 1.5 / 5}
    assert found.to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be a whole number"),
        ({"k": 10**9}, "100,000"),
        ({"k": 1, "exclude": "hda"}, "Did you mean 'had'"),
        ({"k": 1, "exclude": "user"}, "must name a column of lists"),
    ],
)
def test_a_bad_request_is_refused(retriever, arguments, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        retriever.recommend({"user": ["ann"], "had": [["item 1"]]}, **arguments)


def test_each_kind_of_run_names_the_class_that_opens_it(run, retriever, tmp_path):
    save_run(tmp_path, nn.Sequential(FeatureEmbedding(retriever.fitted)), retriever.fitted)
    with pytest.raises(sf.SparkfeatError, match="Open it with Predictor.load"):
        Retriever.load(tmp_path)
    [cosine] = Predictor.load(run).predict([{"user": "bob", "item": "item 4"}])
    assert cosine == pytest.approx(retriever.query_vectors([{"user": "bob"}])[0] @ retriever.item_vectors[4], abs=1e-6)
