"""The example in jobs/movielens."""

import importlib
import json

import numpy as np
import pandas as pd
import pytest

import sparkfeat as sf
from benchmarks import movielens
from sparkfeat.workflow.cli import main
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
    train, test = example.hold_out_last(example.read_ratings(spark, tmp_path), films)
    assert sorted(map(tuple, films.collect())) == FILMS
    assert sorted((row.movieId, row.history) for row in train.collect()) == [(10, []), (20, [10]), (30, [10])]
    held_out = [(row.movieId, row.history, sorted(row.seen or [])) for row in test.orderBy("userId").collect()]
    assert held_out == [(40, [10, 20, 30], [10, 20, 30]), (10, [], [])]


def test_a_folder_with_no_ratings_is_refused(spark, example, tmp_path):
    with pytest.raises(sf.SparkfeatError, match="has no ratings.csv and no ratings.dat"):
        example.read_ratings(spark, tmp_path)


def test_the_towers_beat_popularity_and_the_predict_job_gives_their_vectors(example, folder):
    ratings, films = movielens.load()
    config = str(movielens.write_config(folder / "config.yaml", epochs=3))
    assert example.main([str(movielens.write_folder(folder / "published", ratings, films)), "--config", config]) == 0
    run = folder / "runs" / "movielens"
    by_towers, by_popularity = movielens.recalls(ratings, run)
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["recall"], metrics["popularity_recall"]) == pytest.approx((by_towers, by_popularity), abs=0.002)
    assert by_towers > 1.5 * by_popularity

    assert main(["predict", config, "--run", str(run / "film"), "--engine", "local"]) == 0
    by_spark, by_job = (pd.read_parquet(run / name).sort_values("movieId") for name in ("vectors", "film/predictions"))
    assert by_spark["movieId"].tolist() == films["movieId"].tolist()
    np.testing.assert_allclose(np.stack(by_spark["vector"]), np.stack(by_job["prediction"]), atol=1e-5)
