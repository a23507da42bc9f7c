"""A real Spark Connect server, with a client that refuses to cache, as serverless Spark does."""

import os
import sys

import numpy as np
import pyarrow as pa
import pyspark
import pytest
from deltalake import write_deltalake
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

import sparkfeat as sf
from sparkfeat.spark import (
    EventJoiner,
    FeatureEncoder,
    FeatureEncoderModel,
    FeatureScaler,
    History,
    RollingAggregator,
    VocabularyIndexer,
    read_input,
    read_tfrecord,
    write_dataset,
    write_events,
    write_tfrecord,
)
from sparkfeat.torch import Loader, Predictor, TabularMLP, save_run
from sparkfeat.workflow import Recommender, Scorer
from tests.cases import CASES, DATA, ROWS, dataframe
from tests.deployed.processes import SPARK_HOME, serving
from tests.helpers import assert_same_batch, free_port, in_order_of, joined, write_parquet
from tests.spark.test_evaluation import check_a_binary_label
from tests.spark.test_event_inference import check_the_proposal_of_a_sample
from tests.spark.test_event_joiner import TWO_PASSES, check_a_world, orders
from tests.spark.test_storage_dir import check_the_life_of_a_model
from tests.spark.test_write_events import COUNTS, Source, count
from tests.workflow.jobs.test_events import hours_of_splits, run, write_job, write_tables
from tests.workflow.test_recommender import check_evaluation, check_recommendations, trained


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    settings = {"connect.grpc.binding.address": "127.0.0.1", "connect.grpc.binding.port": port, "ui.enabled": "false"}
    settings |= {"sql.shuffle.partitions": 2, "sql.session.timeZone": "UTC", "driver.memory": "3g"}
    command = [SPARK_HOME / "bin" / "spark-submit", "--master", "local[2]"]
    command += [f"--conf=spark.{name}={value}" for name, value in settings.items()]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    with serving(command, tmp_path_factory.mktemp("connect") / "server.log", port, PYSPARK_PYTHON=sys.executable):
        yield f"sc://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def spark(server):
    def refuse(*_, **__):
        raise RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported on serverless compute.")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("cache", "persist", "checkpoint", "localCheckpoint"):
            patch.setattr(DataFrame, name, refuse)
        patch.setitem(os.environ, "SPARK_CONNECT_MODE_ENABLED", "1")
        session = SparkSession.builder.remote(server).getOrCreate()
        yield session
        session.stop()


@pytest.fixture(params=["true", "false"], ids=["ANSI", "not ANSI"])
def df(spark, request):
    spark.conf.set("spark.sql.ansi.enabled", request.param)
    return dataframe(spark)


@pytest.mark.parametrize("case", CASES)
def test_every_kind_through_the_whole_life_of_a_model(df, case, tmp_path):
    fitted = FeatureEncoder(CASES[case]).fit(df)
    fitted.save(tmp_path / "model")
    model = FeatureEncoderModel.load(tmp_path / "model")
    assert model.fitted.fingerprint == fitted.fitted.fingerprint

    rows = [row.encoded.asDict() for row in model.transform(df).orderBy("row").select("encoded").collect()]
    assert rows == [{key: values[0].tolist() for key, values in model.fitted.encode([row]).items()} for row in ROWS]
    write_dataset(model, df, tmp_path / "data", keep=["row"])
    assert_same_batch(in_order_of(joined(Loader(tmp_path / "data", keep=["row"])), "row"), model.fitted.encode(DATA))
    assert model.compare(df).drifted == []
    assert model.update(df).fitted.fingerprint == model.fitted.fingerprint


def test_stages_and_pipelines_save_over_themselves(df, tmp_path):
    stages = [VocabularyIndexer(["a.b"], ["id"]), FeatureScaler(["row"], ["scaled"], scale="minmax")]
    pipeline = Pipeline(stages=[*stages, FeatureEncoder([sf.Categorical("a_b")])])
    model = pipeline.fit(df)
    for one in (*pipeline.getStages(), *model.stages, model):
        for _ in range(2):
            one.write().overwrite().save(str(tmp_path / type(one).__name__))
        assert type(one).load(str(tmp_path / type(one).__name__)).uid == one.uid
    rows = PipelineModel.load(str(tmp_path / "PipelineModel")).transform(df).orderBy("row").collect()
    assert [row.id for row in rows] == [3, 3, 5, 1, 4, 6]
    assert [row.scaled for row in rows] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])


def test_histories_and_windows_in_a_saved_pipeline_and_for_new_rows(spark, tmp_path):
    events = spark.range(4).selectExpr("'ann' AS user", "timestamp_seconds(id * 60) AS at", "id + 1 AS price")
    history = History(["user"], "at", "price", "prices", maxLength=2)
    rolling = RollingAggregator(["user"], "at", delay="1m", inputCols=["price"], functions=["sum"], windows=["1h"])
    Pipeline(stages=[history, rolling]).fit(events).save(str(tmp_path / "model"))
    model = PipelineModel.load(str(tmp_path / "model"))
    rows = model.transform(events).orderBy("at").select("prices", "price_sum_1h_by_user").collect()
    assert list(map(tuple, rows)) == [([], None), ([1], None), ([1, 2], 1), ([2, 3], 3)]
    later = spark.sql("SELECT 'ann' AS user, timestamp_seconds(600) AS at")
    assert model.stages[1].lookup(later, events).first().price_sum_1h_by_user == 10


def test_event_features_equal_brute_force_and_the_local_join(spark):
    check_a_world(spark, seed=5, clock="timestamp", is_wide=True)


def test_inferred_event_features_equal_those_of_one_machine(spark, tmp_path, monkeypatch):
    check_the_proposal_of_a_sample(spark, tmp_path, monkeypatch)


def test_event_features_in_a_saved_pipeline(spark, tmp_path):
    orders(spark).write.parquet(str(tmp_path / "orders"))
    joiner = EventJoiner(TWO_PASSES, {"orders": tmp_path / "orders"})
    Pipeline(stages=[joiner]).fit(orders(spark)).save(str(tmp_path / "model"))
    later = spark.sql("SELECT 'ann' AS user, 1 AS item, timestamp_seconds(600) AS at")
    [row] = PipelineModel.load(str(tmp_path / "model")).transform(later).collect()
    assert (row.spent_sum_1h, row.sold_count_1h) == (10, 2)


def test_a_stage_saves_with_no_spark_context_as_on_connect_3_5(spark, tmp_path, monkeypatch):
    encoder = FeatureEncoder([sf.Categorical("a_b")])
    model = encoder.fit(dataframe(spark))
    monkeypatch.setattr(pyspark, "__version__", "3.5.0")
    for stage in (encoder, model):
        stage.write().overwrite().save(tmp_path / "stage")
        assert type(stage).load(tmp_path / "stage").uid == stage.uid
    assert FeatureEncoderModel.load(tmp_path / "stage").fitted.fingerprint == model.fitted.fingerprint
    with pytest.raises(Exception, match="already exists"):
        model.save(tmp_path / "stage")


def test_files_in_and_predictions_out(spark, df, tmp_path):
    features = [sf.Categorical("c"), sf.Numeric("n"), sf.Label("l", task="binary")]
    (tmp_path / "t.csv").write_text("Title\nc;n;l\n007;1,5;0\nNA;NA;1\nx;3;1\n")
    table = read_input(spark, tmp_path / "t.csv", features, sql="SELECT * FROM input WHERE c != 'x'")
    assert sorted(map(tuple, table.collect())) == [("007", 1.5, "0"), ("NA", None, "1")]
    write_tfrecord(table, tmp_path / "records")
    assert sorted(read_tfrecord(spark, tmp_path / "records").collect()) == sorted(table.collect())

    fitted = FeatureEncoder(features).fit(table).fitted
    write_dataset(fitted, tmp_path / "records", tmp_path / "data")
    assert sorted(joined(Loader(tmp_path / "data"))["y"]) == [0, 1]
    save_run(tmp_path, TabularMLP(fitted), fitted)
    scored = Scorer(tmp_path).transform(table).collect()
    expected = Predictor.load(tmp_path).predict([row.asDict() for row in scored])
    np.testing.assert_allclose([row.prediction for row in scored], expected, atol=1e-6)


def test_recommendations_and_their_evaluation(spark, tmp_path):
    trained(tmp_path / "run")
    check_recommendations(spark, tmp_path / "run")
    check_evaluation(spark, tmp_path / "run")
    Recommender(tmp_path / "run", 3).save(tmp_path / "stage")
    assert Recommender.load(tmp_path / "stage").getK() == 3


def test_a_job_joins_and_splits_with_no_cache(spark, tmp_path):
    write_tables(tmp_path)
    run(write_job(tmp_path, engine="spark"), "fit", "prepare")
    assert hours_of_splits(tmp_path) == [list(range(42)), list(range(48, 66)), list(range(72, 79))]


def test_five_million_ids(spark, tmp_path):
    def ids(start, end):
        return spark.range(start, end, numPartitions=2).selectExpr("hex(xxhash64(id)) AS c")

    FeatureEncoder([sf.Categorical("c")]).fit(ids(0, 5_000_000)).save(str(tmp_path / "model"))
    model, new = FeatureEncoderModel.load(str(tmp_path / "model")), ids(4_999_000, 5_000_500)
    assert model.fitted.cardinalities == {"c": 5_000_003}
    rows = model.transform(new).collect()
    expected = model.fitted.encode({"c": [row.c for row in rows]})["x_cat"].tolist()
    assert [row.encoded.x_cat for row in rows] == expected
    write_dataset(model, new, tmp_path / "data")
    assert sorted(joined(Loader(tmp_path / "data"))["x_cat"].tolist()) == sorted(expected)
    assert model.compare(new).features[0].unknown_share.new == pytest.approx(1 / 3)
    assert model.update(new).fitted.cardinalities == {"c": 5_000_503}


def test_vocabularies_in_a_storage_dir(spark, tmp_path, monkeypatch):
    check_the_life_of_a_model(spark, tmp_path, monkeypatch)


def test_a_fit_from_parquet_into_a_storage_dir(spark, tmp_path):
    write_parquet(tmp_path / "raw" / "part.parquet", {"shop": ["b", "a", "b"]})
    encoder = FeatureEncoder([sf.Categorical("shop")], storageDir=tmp_path / "storage")
    fitted = encoder.fit_parquet(spark, tmp_path / "raw").fitted
    assert fitted.decode("shop", [3, 4]).tolist() == ["b", "a"]
    assert [file.path for file in fitted._mapped_files] == list((tmp_path / "storage").iterdir())


def test_a_vocabulary_too_large_for_a_message_is_refused_with_the_way_out(spark):
    random = "concat(" + ", ".join(f"unhex(sha2(string(id + {n} / 8), 512))" for n in range(4)) + ")"
    df = spark.range(540_000, numPartitions=2).selectExpr(f"{random} AS c")
    model = FeatureEncoder([sf.Categorical("c")]).fit(df)
    for step in (model.transform, model.update):
        with pytest.raises(sf.SparkfeatError, match="Spark Connect can send 120 MiB.*storageDir.*max_size"):
            step(df)


def test_a_delta_table(spark, tmp_path):
    write_deltalake(tmp_path, pa.table({"shop": ["a", "b", "a"]}))
    features = [sf.Categorical("shop")]
    assert read_input(spark, tmp_path, features).count() == 3
    assert (
        FeatureEncoder(features).fit_delta(spark, tmp_path).fitted._to_files() == sf.fit(features, tmp_path)._to_files()
    )


def test_wrong_units_and_numbers_as_text_are_refused(spark, tmp_path):
    events = spark.range(3).selectExpr("1 AS key", "1700000000 + id AS at")
    with pytest.raises(sf.SparkfeatError, match="Give timeUnit='s'"):
        History(["key"], "at", "key", "latest", 5, timeUnit="ms").transform(events)
    (tmp_path / "a.csv").write_text("amount\n9\n100\n")
    with pytest.raises(sf.SparkfeatError, match="9 is greater than 10"):
        read_input(spark, tmp_path / "a.csv", [sf.Numeric("x")], sql="SELECT max(amount) x FROM input")
    write_parquet(tmp_path / "t" / "w=7d" / "a.parquet", {"n": [1]})
    with pytest.raises(sf.SparkfeatError, match="'w' has the folders '7d'"):
        FeatureEncoder([sf.Categorical("w")]).fit(spark.read.parquet(str(tmp_path / "t")))


def test_a_store_is_backfilled_and_then_follows_a_stream(spark, redis_server, tmp_path):
    store, source = sf.EventStore(COUNTS, f"{redis_server.url}#connect"), Source(spark, tmp_path)
    write_events(store, "clicks", spark.sql("SELECT 'ann' AS user, 1 AS item, 1 AS at FROM range(2)"))
    source.append([2, 2])
    source.catch_up(store)
    source.forget_commit(0)
    source.append([2])
    source.catch_up(store)
    assert count(store) == 5


def test_the_executors_evaluate_a_network_that_only_the_client_has(spark, tmp_path):
    check_a_binary_label(spark, tmp_path)
