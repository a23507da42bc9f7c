"""A Scorer with tables joins its run's features over time itself."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import sparkfeat as sf
from sparkfeat.torch import Predictor, save_run
from sparkfeat.workflow import Scorer
from tests.torch.shop import Shop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop():
    return Shop("UTC")


@pytest.fixture
def tables(shop, tmp_path):
    """With none for the outcome."""
    for name in ("orders", "prices"):
        pq.write_table(shop.tables[name], tmp_path / f"{name}.parquet")
    return {name: tmp_path / f"{name}.parquet" for name in ("orders", "prices")}


@pytest.fixture
def rows(spark, shop, tmp_path):
    pq.write_table(shop.rows.append_column("row", [np.arange(len(shop.rows))]), tmp_path / "rows.parquet")
    return spark.read.parquet(str(tmp_path / "rows.parquet"))


def test_a_saved_scorer_adds_only_the_predictions_of_the_joined_rows(shop, tables, rows, tmp_path):
    options = {"refunds": {"day_first": True}}
    Scorer(shop.saved(tmp_path / "run"), probabilityCol="p", tables=tables, options=options).save(tmp_path / "stage")
    scored = Scorer.load(tmp_path / "stage").transform(rows)
    assert scored.columns == [*rows.columns, "prediction", "p"]
    found = [row.prediction for row in sorted(scored.collect(), key=lambda row: row.row)]
    np.testing.assert_allclose(found, Predictor(shop.network, shop.fitted).predict(shop.joined), atol=1e-6)


def test_what_a_scorer_cannot_join_is_refused(shop, tables, rows, tmp_path):
    run = shop.saved(tmp_path / "run")
    save_run(tmp_path / "plain", shop.network, shop.fitted)
    for scorer, data, message in [
        (Scorer(run), rows, "'now_price' is not in the data.*give tables= to the Scorer"),
        (Scorer(run, tables={"orders": tables["orders"]}), rows, "'prices' is not among the given tables"),
        (Scorer(run, tables=tables), rows.withColumn("now_price", rows.row), "'now_price' is there already"),
        (Scorer(run, tables=tables, options={"order": {}}), rows, "Did you mean 'orders'"),
        (Scorer(run, options={"orders": {}}), rows, "Give tables="),
        (Scorer(tmp_path / "plain", tables=tables), rows, "reads no features over time"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            scorer.transform(data)
    with pytest.raises(sf.SparkfeatError, match="A Scorer saves where its tables are"):
        Scorer(run, tables=tables | {"orders": rows}).save(tmp_path / "stage")
