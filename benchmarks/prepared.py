"""The benchmarks' inputs, made once and kept under runs/."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import sparkfeat as sf
from benchmarks.ads import FEATURES, write_ads

FOLDER = Path("runs/benchmarks").absolute()
SPARK = {"spark.master": "local[2]", "spark.driver.memory": "6g", "spark.sql.shuffle.partitions": "2"}


@dataclass(frozen=True)
class Ads:
    rows: int
    raw: Path
    encoded: Path
    fitted: sf.FittedFeatures


def prepared_ads(rows: int, fitted: sf.FittedFeatures | None = None) -> Ads:
    """Spark has stopped by the time this returns. Without `fitted`, the features are fitted on these rows."""
    folder = FOLDER / f"ads-{rows}"
    raw, encoded, features = folder / "raw", folder / "encoded", folder / "features"
    if not features.exists():
        from sparkfeat.spark import FeatureEncoder, write_dataset
        from sparkfeat.workflow.jobs.session import spark_session

        shutil.rmtree(folder, ignore_errors=True)
        write_ads(raw, rows)
        with spark_session(SPARK) as spark:
            fitted = fitted or FeatureEncoder(FEATURES).fit_parquet(spark, raw).fitted
            write_dataset(fitted, raw, encoded)
        fitted.save(features)
    return Ads(rows, raw, encoded, sf.FittedFeatures.load(features))
