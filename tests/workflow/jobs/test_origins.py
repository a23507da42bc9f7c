"""Prepared rows follow a Delta table or a catalog table that has changed."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import sparkfeat as sf
from sparkfeat.torch import Loader
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs import steps
from sparkfeat.workflow.jobs.spark import SparkBackend
from sparkfeat.workflow.tables import Table


def prepared(job, data, engine):
    job.document |= {"data": {"train": data}, "engine": engine}
    config = load_config(job.fitted().write())
    steps.prepare(config)
    return config


def rows(config):
    return sum(len(batch["y"]) for batch in Loader(config.prepared("train")))


def manifest(config):
    return (config.prepared("train") / "_manifest.json").read_bytes()


def test_a_delta_table_is_prepared_again_only_for_other_rows(job, tmp_path, monkeypatch):
    write_deltalake(table := tmp_path / "sales", pa.table(job.data))
    config = prepared(job, str(table), "local")
    before = manifest(config)
    DeltaTable(table).alter.set_table_properties({"delta.logRetentionDuration": "interval 60 days"})
    steps.refresh_prepared(config, is_cut_short=False)
    assert manifest(config) == before

    write_deltalake(table, pa.table(job.data)[:7], mode="append")
    steps.refresh_prepared(config, is_cut_short=True)
    assert manifest(config) == before
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        with pytest.raises(sf.SparkfeatError, match="out of date.*sparkfeat prepare"):
            steps.refresh_prepared(config, is_cut_short=False)
    steps.refresh_prepared(config, is_cut_short=False)
    assert rows(config) == 210


def test_a_machine_without_the_raw_files_takes_the_prepared_rows(job, tmp_path):
    config = prepared(job, job.document["data"]["train"], "local")
    config.data["train"].path.rename(tmp_path / "elsewhere")
    with pytest.warns(sf.SparkfeatWarning, match="cannot be read from here"):
        steps.refresh_prepared(config, is_cut_short=False)
    assert rows(config) == 203


@pytest.mark.slow
def test_a_catalog_table_that_grew_is_prepared_again(spark, job):
    df = spark.range(20).selectExpr("concat('k', id % 6) AS c", "id / 7 AS n", "id % 2 AS l")
    df.write.saveAsTable("growing")
    config = prepared(job, {"table": "default.growing"}, "spark")
    before = manifest(config)
    steps.refresh_prepared(config, is_cut_short=False)
    assert manifest(config) == before
    df.limit(3).write.insertInto("growing")
    steps.refresh_prepared(config, is_cut_short=False)
    assert rows(config) == 23
    spark.sql("DROP TABLE growing")


@pytest.mark.slow
def test_the_digest_of_a_catalog_table_follows_each_value_but_not_the_order(spark, job):
    fitted = load_config(job.fitted().write()).load_fitted()

    def digest(*values):
        query = f"SELECT * FROM VALUES {', '.join(values)} AS t(`a.b`, c, m, at)"
        spark.sql(query).createOrReplaceTempView("digested")
        return SparkBackend(spark).rows_digest(Table("digested", {}), fitted)

    first = "(1, 1, map('k', 1), timestamp'2024-01-01')"
    second = "(NULL, 2, map('k', 1), timestamp'2024-01-01 00:00:00.000001')"
    changed = [second.replace(*edit) for edit in [("NULL, 2", "2, NULL"), ("'k', 1", "'k', 2"), ("001'", "002'")]]
    others = [digest(first, row) for row in changed] + [digest(first, second, second, second)]
    assert digest(first, second) == digest(second, first) not in others
