"""`Recommender`, and `Retriever.evaluate` on Spark's executors."""

import datetime
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml import Pipeline, PipelineModel

import sparkfeat as sf
from sparkfeat.torch import Retriever, TabularMLP, save_run
from sparkfeat.workflow import Recommender, train_retriever
from tests.torch.shop import EVENTS, Shop

ITEMS = [2**53 + number for number in range(1, 13)]  # A double cannot tell them apart.
QUERIES = [
    (0, "u0", [], ITEMS[0]),
    (1, "u1", None, ITEMS[5]),
    (2, "u2", [ITEMS[2], ITEMS[2], None, 5], ITEMS[2]),
    (3, "u3", ITEMS[2:], ITEMS[1]),
    (4, None, ITEMS, ITEMS[3]),
    (5, "new", ITEMS[:3], 5),
    (6, "u1", ITEMS[:9], ITEMS[10]),
]
SCHEMA = "row int, user string, had array<long>, item long"


def trained(folder, items=ITEMS, seed=0):
    rows = pa.table({"user": [f"u{number % 4}" for number in range(len(items))], "item": items})
    rows = pa.concat_tables([rows] * 5)
    fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
    options = {"epochs": 1, "seed": seed, "progress": False, "restart": True}
    return train_retriever(fitted, rows, None, query=["user"], item=["item"], output=folder, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trained(folder)
    return folder


@pytest.fixture
def queries(spark):
    return spark.createDataFrame(QUERIES, SCHEMA)


def sorted_by_hand(run, k):
    """For each query, its best items that are left, with their scores."""
    retriever = Retriever.load(run)
    scores = retriever.query_vectors({"user": [query[1] for query in QUERIES]}) @ retriever.item_vectors.T
    best = []
    for (_, _, had, _), own in zip(QUERIES, scores, strict=True):
        left = [(item, score) for item, score in zip(retriever.items, own, strict=True) if item not in (had or [])]
        best.append(sorted(left, key=lambda pair: -pair[1])[:k])
    return best


def check_recommendations(spark, run):
    recommender = Recommender(run, 4, "had", scoreCol="scores")
    result = recommender.transform(spark.createDataFrame(QUERIES, SCHEMA))
    assert result.dtypes[4:] == [("recommendations", "array<bigint>"), ("scores", "array<float>")]
    rows = sorted(result.collect(), key=lambda row: row.row)
    assert [tuple(row[:4]) for row in rows] == QUERIES
    assert [len(row.recommendations) for row in rows] == [4, 4, 4, 2, 0, 4, 3]
    for row, best in zip(rows, sorted_by_hand(run, 4), strict=True):
        assert row.recommendations == [item for item, _ in best]
        np.testing.assert_allclose(row.scores, [score for _, score in best], atol=1e-6)


def check_evaluation(spark, run):
    ranks = []
    for query, best in zip(QUERIES, sorted_by_hand(run, 8), strict=True):
        ranks += [rank for rank, (item, _) in enumerate(best, 1) if item == query[3]]
    sums = [len(ranks), sum(1 / math.log2(1 + rank) for rank in ranks), sum(1 / rank for rank in ranks)]
    table = Retriever.load(run).evaluate(spark.createDataFrame(QUERIES, SCHEMA), k=8, exclude="had")
    assert table.loc["all", "rows"] == 7
    np.testing.assert_allclose(table.loc["all", ["recall", "ndcg", "mrr"]], np.array(sums) / 7)
    return table


def test_every_row_is_kept_and_gets_its_best_items_that_are_left(spark, run):
    check_recommendations(spark, run)


def test_an_evaluation_on_the_executors_gives_the_numbers_of_one_machine(spark, run):
    rows = [dict(zip(["row", "user", "had", "item"], query, strict=True)) for query in QUERIES]
    here = Retriever.load(run).evaluate(rows, k=8, exclude="had")
    pd.testing.assert_frame_equal(check_evaluation(spark, run), here, check_exact=True)


def test_what_cannot_be_recommended_for_is_refused_before_any_job(run, queries, tmp_path):
    fitted = sf.fit([sf.Categorical("user"), sf.Label("y", task="binary")], {"user": ["a", "b"], "y": [0, 1]})
    save_run(tmp_path, TabularMLP(fitted), fitted)
    for recommender, message in [
        (Recommender(run), "needs k"),
        (Recommender(run, 3, "has"), "'has' is not in the data. Did you mean 'had'"),
        (Recommender(run, 3, "item"), "excludeCol must name a column of lists, but 'item' holds int64"),
        (Recommender(run, 3, outputCol="had"), "'had' is there already"),
        (Recommender(run, 3, tables={"orders": queries}), "reads no features over time.*train_retriever"),
        (Recommender(tmp_path, 3), "holds no retriever"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            recommender.transform(queries)
    with pytest.raises(sf.SparkfeatError, match="k must be"):
        Recommender(run, 0)


@pytest.mark.slow
def test_a_saved_pipeline_recommends_all_the_items_for_a_large_k(run, queries, tmp_path):
    Pipeline(stages=[Recommender(run, 100_000, outputCol="best")]).fit(queries).save(str(tmp_path / "pipeline"))
    pipeline = PipelineModel.load(str(tmp_path / "pipeline"))
    assert [sorted(row.best) for row in pipeline.transform(queries).collect()] == [ITEMS] * 7
    assert pipeline.transform(queries.where("row < 0")).collect() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "type_"),
    [
        (pa.array(["tea", "žluť"], pa.large_string()), "string"),
        (pa.array([1, 2**64 - 1], pa.uint64()), "decimal(20,0)"),
        (pa.array([1, 2], pa.int16()), "smallint"),
        (pa.array([datetime.date(2024, 1, day) for day in (1, 2)]), "date"),
    ],
)
def test_the_items_keep_their_type(items, type_, queries, tmp_path):
    trained(tmp_path, items)
    result = Recommender(tmp_path, 5).transform(queries)
    assert result.dtypes[-1] == ("recommendations", f"array<{type_}>")
    assert sorted(result.first().recommendations) == items.to_pylist()


@pytest.mark.slow
def test_a_run_that_changed_after_transform_is_refused(queries, tmp_path):
    trained(tmp_path)
    result = Recommender(tmp_path, 3).transform(queries)
    trained(tmp_path, seed=1)
    with pytest.raises(Exception, match="has changed since transform was called"):
        result.collect()


@pytest.mark.slow
def test_the_excluded_list_may_be_joined_from_the_tables(spark, tmp_path):
    shop = Shop("UTC")
    joined = shop.joined.drop_columns(["refunds_next"])
    features = [sf.Categorical("page"), sf.Numeric("spent_sum_7d"), sf.Categorical("item")]
    towers = {"query": ["page", "spent_sum_7d"], "item": ["item"]}
    options = {"output": tmp_path / "run", "events": EVENTS, "epochs": 1, "progress": False}
    retriever = train_retriever(sf.fit(features, joined), joined, None, **towers, **options)
    tables = {name: tmp_path / f"{name}.parquet" for name in ("orders", "prices")}
    for name, path in tables.items():
        pq.write_table(shop.tables[name], path)
    pq.write_table(shop.rows.append_column("row", [np.arange(len(shop.rows))]), tmp_path / "rows.parquet")
    rows = spark.read.parquet(str(tmp_path / "rows.parquet"))

    result = Recommender(tmp_path / "run", 12, "last_item", tables=tables).transform(rows)

    assert result.columns == [*rows.columns, "recommendations"]
    found = [row.recommendations for row in sorted(result.collect(), key=lambda row: row.row)]
    for items, had in zip(found, joined["last_item"].to_pylist(), strict=True):
        assert set(items) == set(retriever.items) - set(had or [])
    assert [items[0] for items in found] == retriever.recommend(joined, 1, "last_item")[:, 0].tolist()
    with pytest.raises(sf.SparkfeatError, match="give tables= to the Recommender"):
        Recommender(tmp_path / "run", 3).transform(rows)

    served = Retriever.load(tmp_path / "run", store=shop.store(tmp_path / "store.db"))
    expected = retriever.evaluate(joined, k=5, exclude="last_item")
    pd.testing.assert_frame_equal(served.evaluate(rows, k=5, exclude="last_item"), expected)


@pytest.mark.slow
def test_a_large_retriever_is_read_from_its_run_by_the_executors(spark, run, queries, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkfeat.torch.retriever.SHIPPED_BYTES", 0)
    check_evaluation(spark, run)
    trained(tmp_path)
    retriever = Retriever.load(tmp_path)
    trained(tmp_path, seed=1)
    with pytest.raises(sf.SparkfeatError, match="has changed since it was loaded"):
        retriever.evaluate(queries)


@pytest.mark.slow
def test_bad_rows_of_an_evaluation_are_refused_on_the_driver(run, queries):
    retriever = Retriever.load(run)
    for rows, message in [
        (queries.drop("item"), "'item' is not in the data"),
        (queries.selectExpr("user", "nullif(item, 5) AS item"), "'item' has nulls"),
        (queries.where("row < 0"), "no rows to measure"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            retriever.evaluate(rows)
