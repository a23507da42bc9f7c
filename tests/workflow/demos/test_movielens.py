"""The example in jobs/movielens."""

import importlib
import json

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from benchmarks import movielens
from sparkfeat.spark import EventJoiner
from sparkfeat.torch import Retriever
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

RATINGS = [(1, 10, 4, 100), (1, 30, 2.5, 200), (1, 20, 5, 200), (1, 40, 3, 300), (2, 10, 1, 50)]
FILMS = [(10, "Misérables, Les (1995)", "Drama|War"), (20, '"Great" Cats: 2 (1998)', "Musical"), (30, "9", "Drama")]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs" / "movielens")
    return importlib.import_module("run")


def publish(folder, edition):
    if edition == "latest":
        ratings = pd.DataFrame(RATINGS, columns=["userId", "movieId", "rating", "timestamp"])
        return movielens.write_folder(folder, ratings, pd.DataFrame(FILMS, columns=["movieId", "title", "genres"]))
    tables = {"ratings": RATINGS, "movies": FILMS, "users" if edition == "1m" else "tags": []}
    for name, rows in tables.items():
        text = "".join("::".join(map(str, row)) + "\n" for row in rows)
        (folder / f"{name}.dat").write_text(text, "latin-1" if edition == "1m" else "utf-8")
    return folder


@pytest.mark.parametrize("edition", ["latest", "1m", "10m"])
def test_every_edition_gives_the_same_tables_and_no_history_has_a_rating_of_its_own_second(
    spark, example, edition, tmp_path
):
    films = example.read_films(spark, publish(tmp_path, edition), None)
    ratings = example.read_ratings(spark, tmp_path)
    rows = EventJoiner(example.HISTORY, {"ratings": ratings}).transform(example.numbered(ratings, films))
    assert (sorted(map(tuple, ratings.collect())), sorted(map(tuple, films.collect()))) == (sorted(RATINGS), FILMS)
    found = [(row.from_last, row.movieId, row.last_movieId) for row in rows.orderBy("userId", "from_last").collect()]
    assert found == [(1, 40, [10, 20, 30]), (2, 30, [10]), (3, 20, [10]), (4, 10, []), (1, 10, [])]


def test_a_folder_with_no_ratings_is_refused(spark, example, tmp_path):
    with pytest.raises(sf.SparkfeatError, match="has no ratings.csv and no ratings.dat"):
        example.read_ratings(spark, tmp_path)


def test_retrieval_beats_popularity_and_the_metrics_are_those_worked_out_by_hand(example, folder):
    ratings, films = movielens.load()
    ratings = ratings.sort_values(["timestamp", "movieId"]).groupby("userId").head(70)
    assert example.main([str(movielens.write_folder(folder / "published", ratings, films)), "--epochs", "5"]) == 0
    run = folder / "runs" / "movielens"
    expected, found = movielens.metrics(ratings, run), json.loads((run / "metrics.json").read_text())
    assert [found["recall"], found["ndcg"]] == pytest.approx(expected.loc["retrieved"].tolist(), abs=0.002)
    assert found["ranked_ndcg"] == pytest.approx(expected.loc["ranked", "ndcg"], abs=0.002)
    assert expected["ndcg"].idxmin() == "popularity"

    vectors = pd.read_parquet(run / "vectors").set_index("movieId")
    retriever = Retriever.load(run / "retriever")
    assert sorted(vectors.index) == films["movieId"].tolist()
    np.testing.assert_array_equal(np.stack(vectors.loc[list(retriever.items), "vector"]), retriever.item_vectors)
