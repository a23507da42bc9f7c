"""Reads a MovieLens folder, as GroupLens publishes it."""

from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.spark import read_input


def read_ratings(spark: SparkSession, folder: Path) -> DataFrame:
    """Has the columns userId, movieId, rating and timestamp."""
    columns = ["userId", "movieId", "rating", "timestamp"]
    ratings = _read(spark, folder, "ratings", columns, ["userId", "movieId", "timestamp"], [sf.Numeric("rating")])
    return ratings.select(*columns)


def read_films(spark: SparkSession, folder: Path, encoding: str | None) -> DataFrame:
    """Has the columns movieId, title and genres."""
    # Of the editions with a movies.dat, 1M is in Latin-1. 10M, which alone has a tags.dat, is in UTF-8.
    is_1m = (folder / "movies.dat").exists() and not (folder / "tags.dat").exists()
    encoding = encoding or ("latin-1" if is_1m else None)
    columns = ["movieId", "title", "genres"]
    texts = [sf.Categorical("title"), sf.Categorical("genres")]
    films = _read(spark, folder, "movies", columns, ["movieId"], texts, encoding=encoding)
    repeated = films.groupBy("movieId").count().where("count > 1").first()
    if repeated:
        raise sf.SparkfeatError(f"The films in {folder} have movieId {repeated.movieId} more than once. Keep one.")
    return films.select(*columns)


def _read(
    spark: SparkSession,
    folder: Path,
    name: str,
    columns: list[str],
    numbers: list[str],
    others: list[Any],
    **options: Any,
) -> DataFrame:
    """NAME.csv, or else NAME.dat, which has no header and no quotes.

    `numbers` must be whole, and in every row. `others` are features that say how to read the other columns.
    """
    path = folder / f"{name}.csv"
    if not path.exists():
        path = folder / f"{name}.dat"
        options |= {"format": "csv", "sep": "::", "quote": "", "columns": columns}
    if not path.exists():
        raise sf.SparkfeatError(
            f"{folder} has no {name}.csv and no {name}.dat. Give an unpacked MovieLens folder, such as ml-latest-small."
        )
    table = read_input(spark, path, [*map(sf.Numeric, numbers), *others], **options)
    wrong = table.where(" OR ".join(f"{column} IS NULL OR {column} % 1 != 0" for column in numbers)).first()
    if wrong:
        raise sf.SparkfeatError(f"{path} has the row {wrong.asDict()}, but {numbers} must be whole numbers. Mend it.")
    return table.withColumns({column: F.col(column).cast("long") for column in numbers})
