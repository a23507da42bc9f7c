"""From a MovieLens folder, as GroupLens publishes it, to the tables that the towers learn from."""

from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import read_input

HISTORY = 50  # The most earlier ratings that a row looks back on.


def read_ratings(spark: SparkSession, folder: Path) -> DataFrame:
    """Has the columns userId, movieId and timestamp."""
    numbers = ["userId", "movieId", "timestamp"]
    ratings = _read(spark, folder, "ratings", ["userId", "movieId", "rating", "timestamp"], numbers)
    return ratings.select(*numbers)


def read_films(spark: SparkSession, folder: Path, encoding: str | None) -> DataFrame:
    """Has the columns movieId, title and genres."""
    # Of the editions with a movies.dat, 1M is in Latin-1. 10M, which alone has a tags.dat, is in UTF-8.
    is_1m = (folder / "movies.dat").exists() and not (folder / "tags.dat").exists()
    encoding = encoding or ("latin-1" if is_1m else None)
    columns = ["movieId", "title", "genres"]
    films = _read(spark, folder, "movies", columns, ["movieId"], texts=["title", "genres"], encoding=encoding)
    repeated = films.groupBy("movieId").count().where("count > 1").first()
    if repeated:
        raise sf.SparkfeatError(f"The films in {folder} have movieId {repeated.movieId} more than once. Keep one.")
    return films.select(*columns)


def hold_out_last(ratings: DataFrame, films: DataFrame) -> tuple[DataFrame, DataFrame]:
    """The rows to train on, and each user's last rating with the films that they had `seen`."""
    by_time = Window.partitionBy("userId").orderBy("timestamp", "movieId")
    latest = F.collect_list(F.struct("timestamp", "movieId")).over(by_time.rowsBetween(-HISTORY, -1))
    # Ratings of one second have no known order, so none of them is in another's history.
    earlier = F.filter("latest", lambda rating: rating["timestamp"] < F.col("timestamp"))
    rows = ratings.withColumn("latest", latest).withColumn("is_last", F.lead("movieId").over(by_time).isNull())
    rows = rows.withColumn("history", earlier["movieId"]).drop("latest").join(films, "movieId", "left")

    train = rows.where("NOT is_last").drop("is_last")
    seen = train.groupBy("userId").agg(F.collect_list("movieId").alias("seen"))
    return train, rows.where("is_last").drop("is_last").join(seen, "userId", "left")


def _read(
    spark: SparkSession,
    folder: Path,
    name: str,
    columns: list[str],
    numbers: list[str],
    texts: list[str] | None = None,
    **options: Any,
) -> DataFrame:
    """NAME.csv, or else NAME.dat, which has no header and no quotes. `numbers` must be whole, and in every row."""
    path = folder / f"{name}.csv"
    if not path.exists():
        path = folder / f"{name}.dat"
        options |= {"format": "csv", "sep": "::", "quote": "", "columns": columns}
    if not path.exists():
        raise sf.SparkfeatError(
            f"{folder} has no {name}.csv and no {name}.dat. Give an unpacked MovieLens folder, such as ml-latest-small."
        )
    table = read_input(spark, path, [*map(sf.Numeric, numbers), *map(sf.Categorical, texts or [])], **options)
    wrong = table.where(" OR ".join(f"{column} IS NULL OR {column} % 1 != 0" for column in numbers)).first()
    if wrong:
        raise sf.SparkfeatError(f"{path} has the row {wrong.asDict()}, but {numbers} must be whole numbers. Mend it.")
    return table.withColumns({column: F.col(column).cast("long") for column in numbers})
