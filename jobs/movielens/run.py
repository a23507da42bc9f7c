"""Trains two towers on MovieLens, and writes a vector for every film with Spark.

python jobs/movielens/run.py FOLDER, or spark-submit jobs/movielens/run.py FOLDER
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from grouplens import hold_out_last, read_films, read_ratings
from pyspark.sql import SparkSession
from recall import TOP, recall
from towers import FILM, USER, TwoTowers, train

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Loader, Predictor, save_run
from sparkfeat.workflow import Scorer
from sparkfeat.workflow.config import Config, load_config
from sparkfeat.workflow.jobs.session import spark_session

CONFIG = Path(__file__).resolve().parents[2] / "conf" / "movielens.yaml"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Train two towers on MovieLens, and write every film's vector.")
    parser.add_argument("folder", type=Path, help="has ratings.csv and movies.csv, or ratings.dat and movies.dat")
    parser.add_argument("--config", default=CONFIG, help="default: conf/movielens.yaml")
    parser.add_argument("--encoding", help="that of the films' file; default: that of GroupLens's edition")
    options = parser.parse_args(arguments)
    try:
        config = load_config(options.config)
        with spark_session(config.spark) as spark:
            write_tables(spark, options.folder, options.encoding, config)
            fitted = prepare(spark, config)
            train_towers(fitted, config)
            write_vectors(spark, config)
        report(fitted, config)
    except sf.SparkfeatError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def write_tables(spark: SparkSession, folder: Path, encoding: str | None, config: Config) -> None:
    if "test" not in config.data or config.new_data is None:
        raise sf.SparkfeatError(f"{config.path} needs data.test and data.new, for the held-out ratings and the films.")
    for table in (config.data["train"], config.data["test"], config.new_data):
        if config.output.resolve() not in table.path.resolve().parents:
            raise sf.SparkfeatError(f"This job replaces {table}, so that must be inside its output, {config.output}.")
    films = read_films(spark, folder, encoding)
    rows, held_out = hold_out_last(read_ratings(spark, folder), films)
    rows.write.parquet(str(config.data["train"].path), mode="overwrite")
    held_out.write.parquet(str(config.data["test"].path), mode="overwrite")
    films.write.parquet(str(config.new_data.path), mode="overwrite")


def prepare(spark: SparkSession, config: Config) -> sf.FittedFeatures:
    rows = config.data["train"].path
    fitted = FeatureEncoder(config.features).fit_parquet(spark, rows).fitted
    fitted.save(config.features_folder)
    write_dataset(fitted, rows, config.prepared("train"), overwrite=True)
    return fitted


def train_towers(fitted: sf.FittedFeatures, config: Config) -> None:
    options = config.train
    torch.manual_seed(options.seed)
    towers = TwoTowers(fitted, options.hidden, options.dropout, dim=options.dim, id_dropout=options.id_dropout)
    loader = Loader(config.prepared("train"), batch_size=options.batch_size, shuffle=True, seed=options.seed)
    losses = train(
        towers, loader, options.epochs, options.learning_rate, options.learning_rate_decay, options.weight_decay
    )
    for epoch, loss in enumerate(losses, 1):
        print(f"Epoch {epoch}: loss {loss:.4f}")
    save_run(config.output / "user", towers.user, fitted.select(USER))
    save_run(config.output / "film", towers.film, fitted.select(FILM))


def write_vectors(spark: SparkSession, config: Config) -> None:
    """The catalogue has no column of the user's. A film that nobody rated gets its vector from its title and genres."""
    films = spark.read.parquet(str(config.new_data.path))
    vectors = Scorer(config.output / "film", outputCol="vector").transform(films)
    vectors.write.parquet(str(config.output / "vectors"), mode="overwrite")
    print(f"Wrote {config.output / 'vectors'}")


def report(fitted: sf.FittedFeatures, config: Config) -> None:
    test = pd.read_parquet(config.data["test"].path)
    films = pd.read_parquet(config.output / "vectors")
    users = Predictor.load(config.output / "user").predict(test)
    by_towers = recall(test, users, films["movieId"], np.stack(films["vector"]))

    # Popularity is a model too: every user's vector is [1], and a film's is [its number of ratings].
    ids = fitted.select(["movieId"]).encode(films)["x_cat"]
    by_popularity = recall(test, np.ones((len(test), 1)), films["movieId"], fitted.counts("movieId")[ids])

    print(f"Recall@{TOP} for {len(test):,} users: {by_towers:.3f}, against {by_popularity:.3f} for popularity")
    metrics = {"users": len(test), "recall": by_towers, "popularity_recall": by_popularity}
    (config.output / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
