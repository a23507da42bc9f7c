import json

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

import sparkfeat as sf
from sparkfeat.spark import (
    FeatureEncoder,
    FeatureEncoderModel,
    FeatureScaler,
    VocabularyIndexer,
    VocabularyIndexerModel,
)
from tests.helpers import run_python

TABLE = "SELECT if(id % 3 = 0, 'a', 'b') c, id / 2 n, int(id % 3 = 0) label FROM range(0, 30, 1, 1)"


def test_the_thin_stages_give_plain_columns(spark):
    rows = [("a", 1, [0.0, 1.0], Vectors.dense(0, 2)), ("b", 2, [1.0, 3.0], Vectors.sparse(2, {0: 4.0}))]
    df = spark.createDataFrame([*rows, rows[1]], ["c.d", "n", "a", "v"])
    stages = [
        VocabularyIndexer(["c.d"], ["id.1"], minCount=2),
        FeatureScaler(["n", "a", "v"], ["N1", "A1", "V1"], "minmax"),
    ]
    result = Pipeline(stages=stages).fit(df).transform(df)
    assert result.columns == [*df.columns, "id.1", "N1", "A1", "V1"]
    assert [row[4:] for row in result.take(2)] == [
        (2, 0, [0, 0], Vectors.dense(0, 1)),
        (3, 1, [1, 1], Vectors.dense(1, 0)),
    ]


def test_a_copy_takes_other_params_and_changes_nothing(spark):
    df = spark.sql(TABLE)
    indexer = VocabularyIndexer(["c"], ["ci"])
    model = indexer.fit(df, {indexer.maxSize: 1})
    assert (indexer.getMaxSize(), model.getMaxSize(), model.fitted.cardinalities) == (None, 1, {"c": 4})
    assert model.copy({model.outputCols: ["other"]}).transform(df).columns[-1] == "other"
    assert model.getOutputCols() == ["ci"]


@pytest.mark.slow
def test_a_cross_validator_searches_our_params_and_saves(spark, tmp_path):
    indexer = VocabularyIndexer(["c"], ["ci"])
    stages = [indexer, VectorAssembler(inputCols=["ci"], outputCol="features"), LogisticRegression(maxIter=2)]
    grid = ParamGridBuilder().addGrid(indexer.maxSize, [0, None]).build()
    evaluator = BinaryClassificationEvaluator()
    search = CrossValidator(
        estimator=Pipeline(stages=stages), estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, seed=1
    )
    search.fit(spark.sql(TABLE)).save(str(tmp_path / "search"))
    loaded = CrossValidatorModel.load(str(tmp_path / "search"))
    assert loaded.avgMetrics == [0.5, 1.0]
    assert loaded.bestModel.stages[0].fitted.cardinalities == {"c": 5}


@pytest.mark.slow
def test_a_mixed_pipeline_loads_in_a_new_process(spark, tmp_path):
    stages = [
        VocabularyIndexer(["c"], ["ci"], oovBuckets=2),
        FeatureScaler(["n"], ["ns"], scale="robust"),
        VectorAssembler(inputCols=["ci", "ns"], outputCol="v"),
        FeatureEncoder([sf.Numeric("v", clip=(0, None)), sf.Categorical("c"), sf.Label("label", task="binary")], "out"),
    ]
    pipeline = Pipeline(stages=stages)
    model = pipeline.fit(spark.sql(TABLE))
    pipeline.save(str(tmp_path / "unfitted"))
    model.save(str(tmp_path / "fitted"))
    code = """
        import json
        from pyspark.ml import Pipeline, PipelineModel
        from tests.helpers import start_spark
        folder, query = sys.argv[1:]
        df = start_spark(folder).sql(query)
        models = [PipelineModel.load(folder + "/fitted"), Pipeline.load(folder + "/unfitted").fit(df)]
        print(json.dumps([[row.out.asDict() for row in model.transform(df).collect()] for model in models]))
    """
    expected = [row.out.asDict() for row in model.transform(spark.sql(TABLE)).collect()]
    assert json.loads(run_python(code, tmp_path, TABLE)) == [expected, expected]


def test_a_model_overwrites_and_loads_only_as_its_own_class(spark, tmp_path):
    path = str(tmp_path / "model")
    model = FeatureEncoder([sf.Categorical("c")]).fit(spark.sql(TABLE))
    model.save(path)
    model.setOutputCol("other").write().overwrite().save(path)
    loaded = FeatureEncoderModel.load(path)
    assert (loaded.uid, loaded.getOutputCol(), loaded.getFeatures()) == (model.uid, "other", [sf.Categorical("c")])
    with pytest.raises(sf.SparkfeatError, match="holds a sparkfeat.spark.FeatureEncoderModel"):
        VocabularyIndexerModel.load(path)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda df: FeatureEncoder().fit(df), "needs features"),
        (lambda df: VocabularyIndexer(["c", "n"], ["ci"]).fit(df), "one length"),
        (lambda df: FeatureScaler(["n"], ["c"]).fit(df), "'c' is there already"),
        (lambda df: FeatureScaler(scale="zscore"), "scale must be one of"),
        (lambda df: VocabularyIndexer().setParams(mincount=2), "Did you mean 'minCount'"),
    ],
)
def test_bad_params_are_named(spark, attempt, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        attempt(spark.sql(TABLE))
