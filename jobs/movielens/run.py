"""Which film will a user rate next? Retrieves candidates among all the films, ranks them, and measures both steps.

python jobs/movielens/run.py FOLDER, or spark-submit jobs/movielens/run.py FOLDER
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from grouplens import read_films, read_ratings
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import EventJoiner, FeatureEncoder
from sparkfeat.torch import Predictor, Retriever
from sparkfeat.workflow import Recommender, train, train_retriever
from sparkfeat.workflow.jobs.session import spark_session

K = 20
CANDIDATES = 100
# Each user's ratings are numbered from the last, which is the test. The retriever must not train on the ranker's rows,
# or it would find their films more easily than it finds new ones.
RETRIEVER_TRAINS, HELD_OUT = "from_last > 10", "from_last <= 10"
RANKER_TRAINS, RANKER_STOPS, TEST = "from_last > 3", "from_last IN (2, 3)", "from_last = 1"

ratings = sf.EventTable("ratings", time="timestamp")


def over_time(*entries: Any) -> sf.EventFeatures:
    return sf.EventFeatures(entries, time="timestamp", time_unit="s")


HISTORY = over_time(sf.Recent(ratings, by="userId", columns=["movieId", "rating"], max_length=50, name="last"))
SEEN = over_time(sf.Recent(ratings, by="userId", columns=["movieId"], max_length=100_000, name="seen"))
USER = [
    sf.Sequence(sf.Categorical("last_movieId", vocabulary="films"), max_length=50),
    sf.Sequence(sf.Numeric("last_rating"), max_length=50, in_step_with="last_movieId"),
]
FILM = [
    sf.Categorical("movieId", vocabulary="films"),
    sf.Text("title", max_length=12, min_count=2),
    sf.Text("genres", max_length=8, separator="|"),
]

# What a film's one vector cannot know: how popular it is at the moment of the request.
MOMENT = over_time(
    sf.Window(ratings, by="movieId", functions=["count"], windows=["30d", "365d"], name="film"),
    sf.Window(ratings, by="movieId", functions=["count", "time_since_last"], windows=["all"], name="film"),
    sf.Window(ratings, by="movieId", column="rating", functions=["mean"], windows=["all"], name="stars"),
    sf.Window(ratings, by="userId", functions=["count", "time_since_last"], windows=["all"], name="user"),
)
CANDIDATE = [
    *(sf.Numeric(column, scale="quantile") for column in ["score", "place", *MOMENT.columns]),
    sf.Label("is_next", task="binary"),
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Retrieve and rank the film that each user will rate next.")
    parser.add_argument("folder", type=Path, help="has ratings.csv and movies.csv, or ratings.dat and movies.dat")
    parser.add_argument("--output", type=Path, default="runs/movielens", help="default: %(default)s")
    parser.add_argument("--encoding", help="that of the films' file; default: that of GroupLens's edition")
    parser.add_argument("--epochs", type=int, help="the most for each model; default: until it stops improving")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    training = {"epochs": options.epochs, "seed": options.seed, "restart": True}
    try:
        with spark_session({"spark.sql.shuffle.partitions": "8"}) as spark:
            rated, films = read_ratings(spark, options.folder), read_films(spark, options.folder, options.encoding)
            recommend(spark, rated, films, options.output.absolute(), training)
    except sf.SparkfeatError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def recommend(spark: SparkSession, rated: DataFrame, films: DataFrame, output: Path, training: dict[str, Any]) -> None:
    def stored(rows: DataFrame, name: str) -> DataFrame:
        """So that Spark computes the rows once."""
        rows.write.parquet(str(output / name), mode="overwrite")
        return spark.read.parquet(str(output / name))

    rated, films = stored(rated, "data/ratings"), stored(films, "data/films")
    tables = {ratings: rated}
    rows = stored(EventJoiner(HISTORY, tables).transform(numbered(rated, films)), "data/rows")
    queries = stored(EventJoiner(SEEN, tables).transform(rows.where(HELD_OUT)), "data/queries")

    retriever = learn_to_retrieve(rows.where(RETRIEVER_TRAINS), queries, films, output / "retriever", training)
    vectors = pd.DataFrame({"movieId": list(retriever.items), "vector": retriever.item_vectors.tolist()})
    stored(films.join(spark.createDataFrame(vectors, "movieId long, vector array<float>"), "movieId"), "vectors")

    pairs = stored(retrieved(queries, output / "retriever"), "data/pairs")
    candidates = stored(EventJoiner(MOMENT, tables).transform(pairs), "data/candidates")
    ranker = learn_to_rank(candidates, output / "ranker", training)
    report(retriever, queries.where(TEST), ranker, candidates.where(TEST), output)


def numbered(rated: DataFrame, films: DataFrame) -> DataFrame:
    latest_first = Window.partitionBy("userId").orderBy(F.desc("timestamp"), F.desc("movieId"))
    return rated.withColumn("from_last", F.row_number().over(latest_first)).join(films, "movieId", "left")


def learn_to_retrieve(
    rows: DataFrame, queries: DataFrame, catalogue: DataFrame, output: Path, training: dict[str, Any]
) -> Retriever:
    """A film that nobody has rated gets its vector from its title and its genres."""
    return train_retriever(
        FeatureEncoder([*USER, *FILM]).fit(rows),
        rows,
        queries.where(f"NOT {TEST}"),
        query=[feature.name for feature in USER],
        item=[feature.name for feature in FILM],
        catalogue=catalogue,
        events=HISTORY,
        output=output,
        **training,
    )


def retrieved(queries: DataFrame, run: Path) -> DataFrame:
    """A row for each query and each of its candidates."""
    best = Recommender(run, CANDIDATES, excludeCol="seen_movieId", scoreCol="scores").transform(queries)
    query = ["userId", "timestamp", "from_last"]
    pairs = best.select(*query, "movieId", F.posexplode(F.arrays_zip("recommendations", "scores")))
    return pairs.select(
        *query,
        F.col("col.recommendations").alias("movieId"),
        F.col("col.scores").alias("score"),
        F.col("pos").alias("place"),
        (F.col("col.recommendations") == F.col("movieId")).alias("is_next"),
    )


def learn_to_rank(candidates: DataFrame, output: Path, training: dict[str, Any]) -> Predictor:
    rows, validation = candidates.where(RANKER_TRAINS), candidates.where(RANKER_STOPS)
    fitted = FeatureEncoder(CANDIDATE).fit(rows)
    return train(fitted, rows, validation, events=MOMENT, output=output, numeric="linear", hidden=[64], **training)


def report(retriever: Retriever, queries: DataFrame, ranker: Predictor, candidates: DataFrame, output: Path) -> None:
    first, found = (retriever.evaluate(queries, k=k, exclude="seen_movieId").loc["all"] for k in (K, CANDIDATES))
    ranked = ranker.evaluate(candidates, group="userId", k=K).loc["all"]
    metrics = {
        "users": int(first["rows"]),
        "recall": first["recall"],
        "ndcg": first["ndcg"],
        "candidates_recall": found["recall"],
        # The ranker's NDCG is over the users whose film is among their candidates. The others gain nothing.
        "ranked_ndcg": ranked["ndcg"] * found["recall"],
        "ranked_group_auc": ranked["group_auc"],
    }
    (output / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(f"Recall@{K} for {metrics['users']:,} users: {metrics['recall']:.3f}")
    print(f"NDCG@{K}: {metrics['ndcg']:.4f} as retrieved, and {metrics['ranked_ndcg']:.4f} as ranked. Wrote {output}")


if __name__ == "__main__":
    sys.exit(main())
