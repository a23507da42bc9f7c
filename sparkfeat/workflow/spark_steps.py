"""The job steps that run on Spark."""

import logging
import time
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from sparkfeat.describe import headline
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.listing import is_tfrecord, list_files, match_files
from sparkfeat.paths import write_whole
from sparkfeat.runs import model_features
from sparkfeat.spark import FeatureEncoder, FeatureEncoderModel, write_dataset
from sparkfeat.spark.records import as_dataframe, find_catalogs
from sparkfeat.tfrecord.catalog import combine
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.session import spark_session, spark_url

logger = logging.getLogger("sparkfeat")


def fit(config: Config) -> None:
    path, started, earlier = config.data["train"], time.monotonic(), config.earlier_fitted()
    list_table(path)
    logger.info("%s %d features on %s", "Updating" if earlier else "Fitting", len(config.features), path)
    with spark_session(config.spark) as spark:
        df = _read(spark, path, config.features)
        model = (
            FeatureEncoderModel.from_fitted(earlier).update(df) if earlier else FeatureEncoder(config.features).fit(df)
        )
    model.fitted.save(config.features_folder)
    logger.info(
        "%s Took %.0f s. Wrote %s", headline(model.fitted.fits), time.monotonic() - started, config.features_folder
    )


def prepare(config: Config) -> None:
    fitted = config.load_fitted()
    with spark_session(config.spark):
        for split, path in config.data.items():
            logger.info("Encoding %s into %s", path, config.prepared(split))
            write_dataset(fitted, path, config.prepared(split), overwrite=True)


def predict(config: Config, data: Path | None, output: Path | None) -> None:
    from sparkfeat.workflow.scorer import Scorer

    path, target = data or _newest(config), output or config.output / "predictions"
    if output is not None and output.exists():
        raise SparkfeatError(f"There is something at {output} already. Give a new folder.")
    if path.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(path.resolve()):
        raise SparkfeatError(f"The predictions in {target} would overlap the data in {path}. Give another --output.")
    fitted = model_features(config.output)
    is_multiclass = fitted.layout.target is not None and fitted.layout.target.task == "multiclass"
    logger.info("Scoring %s", path)
    with spark_session(config.spark) as spark:
        scorer = Scorer(config.output, probabilityCol="probability" if is_multiclass else None)
        scored = scorer.transform(_read(spark, path, fitted.features, every_column=True))
        scored.write.mode("overwrite").parquet(f"file://{target}")
        logger.info("Wrote %s rows to %s", f"{spark.read.parquet(spark_url(target)).count():,}", target)


def report(config: Config, data: Path | None, threshold: float) -> list[str]:
    """Returns the features that drifted."""
    path, model = data or _newest(config), FeatureEncoderModel.from_fitted(config.load_fitted())
    logger.info("Comparing %s with the fitted data", path)
    with spark_session(config.spark) as spark:
        found = model.compare(_read(spark, path, config.features), threshold=threshold)
    write_whole(config.output / "report.json", found.to_json().encode() + b"\n")
    write_whole(config.output / "report.html", found.to_html().encode())
    logger.info("Drifted: %s. Wrote %s", listed(found.drifted) or "none", config.output / "report.html")
    return found.drifted


def list_table(path: Path) -> list[Path]:
    return match_files(path) if is_tfrecord(path) else list_files(path)


def _newest(config: Config) -> Path:
    return config.new_data or list(config.data.values())[-1]


def _read(spark: SparkSession, path: Path, features: list[Feature], every_column: bool = False) -> DataFrame:
    list_table(path)
    if is_tfrecord(path):
        catalog = combine(find_catalogs(spark, path, None if every_column else input_columns(features)))
        df = as_dataframe(spark, catalog, catalog.schema(features))
    else:
        df = spark.read.option("mergeSchema", "true").parquet(spark_url(path))
    require_columns(input_columns(one for one in features if not one.is_label), df.columns, str(path))
    return df
