"""The job steps that run on Spark."""

import logging
import time

from sparkfeat.data.listing import list_files
from sparkfeat.errors import require_columns
from sparkfeat.features.base import input_columns
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.session import spark_session, spark_url

logger = logging.getLogger("sparkfeat")


def fit(config: Config) -> None:
    path, started = config.data["train"], time.monotonic()
    logger.info("Fitting %d features on %s (%d files)", len(config.features), path, len(list_files(path)))
    with spark_session(config.spark) as spark:
        df = spark.read.option("mergeSchema", "true").parquet(spark_url(path))
        require_columns(input_columns(config.features), df.columns, str(path))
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
