"""The real flights, predicted two hours before they are scheduled to leave."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from pyspark.sql import functions as F

from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.spark import read_derived

pytestmark = pytest.mark.slow

CUT = "TIMESTAMP '2013-01-10 20:00:00Z'"


@pytest.fixture(scope="module")
def demo(spark, tmp_path_factory):
    output = tmp_path_factory.mktemp("ahead")
    assert main(["demo-ahead", "--output", str(output)]) == 0
    return output


def test_it_reaches_its_auc(demo):
    metrics = json.loads((demo / "metrics.json").read_text())
    assert sum(metrics[f"{split}_rows"] for split in ("train", "validation", "test")) == 336_776 - 8_255
    assert metrics["test_auc"] >= 0.775


def test_altering_later_events_changes_no_earlier_row(spark, demo, tmp_path):
    config = load_config(demo / "flights.yaml")
    events, rows = (
        spark.read.parquet(str(demo / "data" / name)).where("scheduled < TIMESTAMP '2013-01-12 00:00:00Z'")
        for name in ("events", "test")
    )
    rows.write.parquet(str(tmp_path / "rows"))
    later = events.where(f"departed >= {CUT}").where("flight % 3 > 0")
    later = later.withColumns({"delay": F.col("delay") + 90, "late": F.lit(1), "distance": F.lit(1)})
    later = later.withColumn("departed", F.expr("departed + INTERVAL 7 MINUTES"))
    altered = events.where(f"departed < {CUT}").unionByName(later)

    def features(name, df):
        df.write.parquet(str(tmp_path / name))
        table = config.data["test"]
        table = replace(table, name=str(tmp_path / "rows"), events=replace(table.events, name=str(tmp_path / name)))
        derived = read_derived(spark, table, config.features)
        derived = derived.withColumn("is_earlier", F.expr(f"scheduled - INTERVAL 2 HOURS <= {CUT}"))
        return derived.orderBy("scheduled", "carrier", "flight").drop("scheduled", "time_hour").toPandas()

    before, after = features("real", events), features("altered", altered)
    earlier = before["is_earlier"]
    assert earlier.sum() > 1000
    pd.testing.assert_frame_equal(before[earlier], after[earlier], check_exact=True)
    assert (before["delay_mean_3h_by_origin"] != after["delay_mean_3h_by_origin"])[~earlier].mean() > 0.8
