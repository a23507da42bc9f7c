"""The job steps that run on Spark."""

import logging
import time
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkfeat.errors import require_columns
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.listing import is_tfrecord, list_files, match_files
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.spark.records import as_dataframe, find_catalogs
from sparkfeat.tfrecord.catalog import combine
from sparkfeat.tfrecord.reading import select
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.session import spark_session, spark_url

logger = logging.getLogger("sparkfeat")


def fit(config: Config) -> None:
    path, started = config.data["train"], time.monotonic()
    is_records = is_tfrecord(path)
    files = match_files(path) if is_records else list_files(path)
    logger.info("Fitting %d features on %s (%d files)", len(config.features), path, len(files))
    with spark_session(config.spark) as spark:
        df = (_read_records if is_records else _read_parquet)(spark, path, config.features)
        fitted = FeatureEncoder(config.features).fit(df).fitted
    fitted.save(config.features_folder)
    rows = f"{fitted.fits[0].statistics.rows:,}"
    logger.info("Fitted on %s rows in %.0f s. Wrote %s", rows, time.monotonic() - started, config.features_folder)


def prepare(config: Config) -> None:
    fitted = config.load_fitted()
    with spark_session(config.spark):
        for split, path in config.data.items():
            logger.info("Encoding %s into %s", path, config.prepared(split))
            write_dataset(fitted, path, config.prepared(split), overwrite=True)


def _read_parquet(spark: SparkSession, path: Path, features: list[Feature]) -> DataFrame:
    df = spark.read.option("mergeSchema", "true").parquet(spark_url(path))
    require_columns(input_columns(features), df.columns, str(path))
    return df


def _read_records(spark: SparkSession, path: Path, features: list[Feature]) -> DataFrame:
    catalog = combine(find_catalogs(spark, path, input_columns(features)))
    return as_dataframe(spark, catalog, select(catalog.schema(features), input_columns(features), path))
