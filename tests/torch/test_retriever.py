"""`Retriever`, on one machine."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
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
    found = retriever.evaluate(rows, 3, "had").loc["all"]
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


def test_the_towers_table_is_stored_once_and_is_one_table_again(tmp_path):
    rows = {"seen": [[number] for number in range(2_000)], "item": list(range(2_000))}
    features = [sf.Sequence(sf.Categorical("seen", vocabulary="items")), sf.Categorical("item", vocabulary="items")]
    options = {"query": ["seen"], "item": ["item"], "epochs": 1, "batch_size": 1_000, "progress": False}
    trained = train_retriever(sf.fit(features, rows), rows, None, output=tmp_path, pooling="mean", **options)
    [stored] = (tmp_path / "model").glob("*.safetensors")
    assert stored.stat().st_size < 2.5 * trained.item_vectors.nbytes  # The table, and the items' vectors
    loaded = Retriever.load(tmp_path)
    np.testing.assert_array_equal(loaded.query_vectors(rows), trained.query_vectors(rows))
    np.testing.assert_array_equal(loaded.with_catalogue(rows).item_vectors, trained.item_vectors)


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    rows = {"user": USERS * 3, "item": ITEMS, "spent": [1.0, 2.0, 3.0] * 3}
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item"), sf.Weight("spent")], rows)
    options = {"output": tmp_path_factory.mktemp("weighted"), "epochs": 1, "progress": False}
    return train_retriever(fitted, rows, None, query=["user"], item=["item"], **options)


def weighted_rows(retriever):
    first, second, third = in_order(retriever, "ann")[:3]
    return pd.DataFrame({"user": "ann", "item": [first, second, third], "spent": [3.0, 1.0, 0.0], "page": list("aab")})


def test_rows_count_by_their_weight_if_they_have_one(weighted, tmp_path):
    rows = weighted_rows(weighted)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for given_rows in (rows, tmp_path / "rows.csv", pa.Table.from_pandas(rows).to_reader()):
        np.testing.assert_array_equal(weighted.evaluate(given_rows, k=1, by="page")["recall"], [3 / 4, 3 / 4, np.nan])
    assert weighted.evaluate(rows.drop(columns="spent"), k=1).loc["all", "recall"] == 1 / 3
    with pytest.raises(sf.SparkfeatError, match="Weight 'spent' must be"):
        weighted.evaluate(rows.assign(spent=-1.0))


@pytest.mark.slow
def test_rows_count_by_their_weight_on_spark(spark, weighted):
    df = spark.createDataFrame(weighted_rows(weighted))
    assert [weighted.evaluate(own, k=1).loc["all", "recall"] for own in (df, df.drop("spent"))] == [3 / 4, 1 / 3]


@pytest.mark.slow
def test_a_spark_dataframe_is_sent_to_the_recommender(spark, retriever):
    with pytest.raises(sf.SparkfeatError, match="Recommender"):
        retriever.recommend(spark.sql("SELECT 'ann' AS user"), 1)


def test_items_that_were_fitted_as_numbers_are_numbers_after_training_on_csv(tmp_path):
    rows = pd.DataFrame({"user": USERS * 3, "item": range(9)})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
    options = {"query": ["user"], "item": ["item"], "output": tmp_path / "run", "epochs": 1, "progress": False}
    found = train_retriever(fitted, tmp_path / "rows.csv", tmp_path / "rows.csv", **options)
    assert sorted(found.recommend(rows[:1], 9)[0]) == list(range(9))
    assert found.metrics["validation_recall"] == 1


def test_the_lists_of_a_recent_must_have_one_length_without_being_declared_in_step(tmp_path):
    orders = pd.DataFrame({"user": USERS * 3, "at": range(9), "item": ITEMS})
    recent = sf.Recent(sf.EventTable("orders", time="at"), by="user", columns=["item"], max_length=5, name="last")
    events = sf.EventFeatures([recent], time="at", time_unit="s")
    rows = events.join(orders, {"orders": orders})
    lists = [sf.Sequence(sf.Categorical("last_item")), sf.Sequence(sf.Numeric("last_age"))]
    fitted = sf.fit([*lists, sf.Categorical("item")], rows)
    options = {"query": ["last_item", "last_age"], "item": ["item"], "epochs": 1, "progress": False}
    retriever = train_retriever(fitted, rows, None, events=events, output=tmp_path, **options)
    predictor = Predictor(FeatureEmbedding(fitted), fitted, events=events)
    assert len(retriever.recommend(rows, 1)) == len(predictor.predict(rows)) == 9

    request = [{"last_item": ITEMS[:2], "last_age": [1.0], "item": ITEMS[0]}]
    for answer in (retriever.query_vectors, predictor.predict):
        with pytest.raises(sf.SparkfeatError, match="'last_item' and 'last_age' are in step, but have 2 and 1 steps"):
            answer(request)


def test_two_encodings_of_one_accent_are_one_slice(retriever):
    rows = {"user": USERS[:2], "item": ITEMS[:2], "page": ["caf\u00e9", "cafe\u0301"]}
    assert retriever.evaluate(rows, by="page")["rows"].to_dict() == {"all": 2, "caf\u00e9": 2}


def test_a_column_that_a_file_lacks_is_refused_with_the_name_that_it_has(retriever, tmp_path):
    pd.DataFrame({"user": USERS, "item": ITEMS[:3], "pages": "home"}).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(sf.SparkfeatError, match="Did you mean 'pages'"):
        retriever.evaluate(tmp_path / "rows.csv", by="page")
