"""`Predictor.evaluate` of a Spark DataFrame gives what it does on one machine."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

import sparkfeat as sf
from sparkfeat.metrics.figures import figures_of, finish
from sparkfeat.spark import evaluation
from sparkfeat.torch import Predictor, TabularEnsemble, save_run
from sparkfeat.torch.evaluation import Question, score
from sparkfeat.workflow import train
from tests.metrics.given import predictor_of, seeded_rows
from tests.torch.shop import EVENTS, Shop


def frame_of(spark, rows, folder):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pandas(rows)
    pq.write_table(table, folder / "rows.parquet", coerce_timestamps="us")
    return spark.read.parquet(str(folder / "rows.parquet")).repartition(3)


def check_a_binary_label(spark, folder):
    rows = seeded_rows(5, 3000)
    rows["day"] = [datetime.date(2024, 1, 1 + number % 30) for number in range(len(rows))]
    predictor = predictor_of(rows, "binary")
    arguments = {"group": "user", "by": ["shop", "day"], "k": 3}
    found, expected = (predictor.evaluate(own, **arguments) for own in (frame_of(spark, rows, folder), rows))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-10)
    assert found._repr_html_().count("<circle") == 15


@pytest.mark.slow
def test_the_executors_give_the_figures_of_one_machine(spark, tmp_path):
    check_a_binary_label(spark, tmp_path)


def test_a_task_that_takes_its_partitions_in_turns_gives_the_same_figures(monkeypatch):
    rows = seeded_rows(3, 600)
    predictor = predictor_of(rows, "binary")
    question = Question.checked(predictor.fitted, "user", "shop", 3, None)
    empty, whole, parts = question.tallies(predictor.fitted), question.tallies(predictor.fitted), []
    for batch in pa.Table.from_pandas(rows).to_batches(200):
        parts.append(empty.emptied())
        for scored in score(predictor, question, [batch], {}):
            parts[-1].count(*scored)
            whole.count(*scored)

    def shuffled(tallies):
        packets = [packet for own in tallies for packet in evaluation._packets_of(own)]
        return pa.Table.from_batches(packets).sort_by("partition").combine_chunks().to_batches(20)

    monkeypatch.setattr(evaluation, "_HELD_BYTES", 1)
    for step in range(2):
        parts = list(evaluation._take_step(empty, step, shuffled(parts)))
    found = [figures_of(own.by_label["label"]) for own in evaluation._received(empty, shuffled(parts))]
    tables = [pd.DataFrame(own.columns, index=own.slices) for own in [finish(whole.by_label["label"]), *found]]
    assert len(found) > 1
    pd.testing.assert_frame_equal(pd.concat([own for own in tables[1:] if len(own)]).sort_index(), tables[0])


@pytest.mark.slow
@pytest.mark.parametrize("shipped_bytes", [0, 1 << 30])
def test_a_saved_run_with_a_label_of_each_task(spark, tmp_path, monkeypatch, shipped_bytes):
    rows = seeded_rows(5, 500)
    rows = rows.assign(price=rows["user"] * 1.5, kind=rows["user"] % 4, tags=[[1, 2 + n % 3] for n in range(500)])
    tasks = {"label": "binary", "price": "regression", "kind": "multiclass", "tags": "multilabel"}
    labels = [sf.Label(name, task=task) for name, task in tasks.items()]
    fitted = sf.fit([sf.Numeric("output"), sf.Categorical("shop"), *labels], rows)
    save_run(tmp_path / "run", TabularEnsemble(fitted), fitted)
    predictor = Predictor.load(tmp_path / "run")
    monkeypatch.setattr("sparkfeat.torch.evaluation.SHIPPED_BYTES", shipped_bytes)
    found, expected = (
        predictor.evaluate(own, group="user", by="shop") for own in (frame_of(spark, rows, tmp_path), rows)
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.slow
def test_rows_that_differ_each_time_are_computed_once(spark):
    computed = spark.sparkContext.accumulator(0)

    def draw(batches):
        for batch in batches:
            computed.add(batch.num_rows)
            output = np.random.default_rng().normal(size=batch.num_rows)
            yield pa.record_batch([output, (output > 0).astype(np.int64), batch["id"]], ["output", "label", "user"])

    df = spark.range(2000, numPartitions=2).mapInArrow(draw, "output double, label long, user long")
    predictor = predictor_of(seeded_rows(0), "binary")
    table = predictor.evaluate(df.withColumn("user", F.col("user") % 50), group="user", by="label")
    assert computed.value == 2000
    assert table.loc["all", ["rows", "auc", "average_precision", "group_auc"]].tolist() == [2000, 1, 1, 1]


@pytest.mark.slow
def test_the_executors_look_features_up_in_a_store(spark, tmp_path):
    shop = Shop()
    predictor = Predictor(shop.network, shop.fitted, events=EVENTS, store=shop.store(tmp_path / "events.db"))
    (label,) = shop.fitted.layout.targets
    rows = shop.rows if label in shop.rows.column_names else shop.rows.append_column(label, shop.joined[label])
    found, expected = (predictor.evaluate(own, by="page") for own in (frame_of(spark, rows, tmp_path), rows))
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.slow
def test_a_fault_on_an_executor_is_a_plain_error(spark, tmp_path):
    rows = seeded_rows(0)
    predictor, df = predictor_of(rows, "binary"), frame_of(spark, rows, tmp_path)
    with pytest.raises(sf.SparkfeatError, match=r"^Label 'label' holds 2"):
        predictor.evaluate(df.withColumn("label", F.lit(2)))
    with pytest.raises(sf.SparkfeatError, match="no rows"):
        predictor.evaluate(df.limit(0))
    with pytest.raises(sf.SparkfeatError, match="Did you mean 'shop'"):
        predictor.evaluate(df, by="shopp")


@pytest.mark.slow
def test_the_result_of_train_goes_to_the_executors(spark, tmp_path):
    rows = seeded_rows(2)
    fitted = sf.fit([sf.Numeric("output"), sf.Categorical("shop"), sf.Label("label", task="binary")], rows)
    predictor = train(fitted, rows, rows, output=tmp_path / "run", epochs=1, progress=False)
    table = predictor.evaluate(frame_of(spark, rows, tmp_path))
    assert table.loc["all", "log_loss"] == pytest.approx(predictor.metrics["validation_loss"], rel=1e-5)
