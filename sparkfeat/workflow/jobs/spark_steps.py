"""The job steps that run on Spark."""

import logging
import time
from collections.abc import Sequence
from functools import partial

from pyspark.sql import DataFrame, SparkSession

from sparkfeat.errors import SparkfeatError, listed, warn
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.ambiguity import null_text, null_text_message
from sparkfeat.fitted.describe import headline
from sparkfeat.fitted.runs import model_features
from sparkfeat.fitting.fit import fit_features
from sparkfeat.fitting.survey import Engine
from sparkfeat.fitting.update import columns_to_update, update_features
from sparkfeat.io.files import size_of, write_whole
from sparkfeat.io.listing import match_files, would_read
from sparkfeat.io.paths import Location, overlap
from sparkfeat.spark import FeatureEncoderModel, read_input
from sparkfeat.spark.execution.engine import engine_for, fit_dataframe, parquet_engine
from sparkfeat.spark.execution.tasks import collect_reports, numbered_tasks, numbers_in
from sparkfeat.spark.io.dataset import write_encoded
from sparkfeat.spark.io.typed import text_partitions
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.origins import checksum, origin_of
from sparkfeat.workflow.jobs.predictions import write_predictions
from sparkfeat.workflow.jobs.session import spark_session
from sparkfeat.workflow.tables import Table

logger = logging.getLogger("sparkfeat")

_DRIVER_BYTES = 1 << 30


def fit(config: Config) -> None:
    table, started, earlier = config.data["train"], time.monotonic(), config.earlier_fitted()
    logger.info("%s %d features on %s", "Updating" if earlier else "Fitting", len(config.features), table)
    with spark_session(config.spark) as spark:
        if earlier is None and table.plain_format != "parquet":
            fitted = fit_dataframe(_read(spark, table, config.features), config.features)
        elif earlier is None:
            fitted = fit_features(
                config.features, *_engine(spark, table, config.features, input_columns(config.features))
            )
        else:
            fitted = update_features(earlier, *_engine(spark, table, earlier, columns_to_update(earlier)))
    fitted.save(config.features_folder)
    for fit in fitted.without_label.fits if table.plain_format is None else ():
        if text := null_text(fit):
            warn(null_text_message(fit.feature.columns[0], text))
    logger.info("%s Took %.0f s. Wrote %s", headline(fitted.fits), time.monotonic() - started, config.features_folder)


def prepare(config: Config) -> None:
    fitted = config.load_fitted()
    with spark_session(config.spark) as spark:
        for split, table in config.data.items():
            logger.info("Encoding %s into %s", table, config.prepared(split))
            origin = origin_of(table, fitted, partial(_checksums, spark))
            data = table.path if table.plain_format else _read(spark, table, fitted)
            write_encoded(fitted, data, config.prepared(split), (), True, origin)


def predict(config: Config, data: str | None, output: Location | None) -> None:
    from sparkfeat.workflow.scorer import Scorer

    table, target = _newest(config, data), output or config.output / "predictions"
    if output is not None and output.exists():
        raise SparkfeatError(f"There is something at {output} already. Give a new folder.")
    for other in [table, *config.data.values()]:
        if other.is_path and (overlap(other.path, target) or would_read(other.path, target / "part-0.snappy.parquet")):
            raise SparkfeatError(
                f"The predictions in {target} would overlap the data in {other}. Give another --output."
            )
    fitted = model_features(config.output)
    is_multiclass = fitted.layout.target is not None and fitted.layout.target.task == "multiclass"
    logger.info("Scoring %s", table)
    with spark_session(config.spark) as spark:
        scorer = Scorer(config.output, probabilityCol="probability" if is_multiclass else None)
        scored = scorer.transform(_read(spark, table, fitted))
        rows = write_predictions(scored, target)
    logger.info("Wrote %s rows to %s", f"{rows:,}", target)


def report(config: Config, data: str | None, threshold: float) -> list[str]:
    """Returns the features that drifted."""
    table, model = _newest(config, data), FeatureEncoderModel.from_fitted(config.load_fitted())
    logger.info("Comparing %s with the fitted data", table)
    with spark_session(config.spark) as spark:
        found = model.compare(_read(spark, table, model.fitted), threshold=threshold)
    write_whole(config.output / "report.json", found.to_json().encode() + b"\n")
    write_whole(config.output / "report.html", found.to_html().encode())
    logger.info("Drifted: %s. Wrote %s", listed(found.drifted) or "none", config.output / "report.html")
    return found.drifted


def _newest(config: Config, data: str | None) -> Table:
    """A split's own options, such as the filter that makes it, never apply to other data."""
    if data is not None:
        return Table(data, config.input)
    return config.new_data or list(config.data.values())[-1]


def _read(spark: SparkSession, table: Table, features: list[Feature] | FittedFeatures) -> DataFrame:
    return read_input(spark, table.name, features, **table.options)


def _engine(
    spark: SparkSession, table: Table, features: list[Feature] | FittedFeatures, columns: list[str]
) -> tuple[dict[str, str], Engine]:
    if table.plain_format != "parquet":
        return engine_for(_read(spark, table, features), columns)
    return parquet_engine(spark, table.path, columns, text_partitions(table.path, match_files(table.path), features))


def _checksums(spark: SparkSession, files: Sequence[Location]) -> list[str]:
    """On the executors, if there is much to read."""
    if (size := sum(map(size_of, files))) < _DRIVER_BYTES:
        return list(map(checksum, files))
    tasks = numbered_tasks(spark, len(files), size)
    return collect_reports(tasks, lambda batches: (checksum(files[number]) for number in numbers_in(batches)))
