"""The peer on Spark: Spark ML's own stages, with one multi-column stage of each kind."""

from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import Imputer, StandardScaler, StringIndexer, VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks.ads import NUMBERS, STRINGS

IDS = [f"x_cat_{n}" for n in range(len(STRINGS))]


def fit(df: DataFrame) -> PipelineModel:
    filled = [f"{name}_filled" for name in NUMBERS]
    stages = [
        StringIndexer(inputCols=STRINGS, outputCols=IDS, handleInvalid="keep"),
        Imputer(inputCols=NUMBERS, outputCols=filled),
        VectorAssembler(inputCols=filled, outputCol="assembled"),
        StandardScaler(inputCol="assembled", outputCol="scaled", withMean=True),
    ]
    return Pipeline(stages=stages).fit(df)


def transform(model: PipelineModel, df: DataFrame) -> DataFrame:
    return model.transform(df).select(*IDS, "scaled", "clicked")


def for_training(model: PipelineModel, df: DataFrame) -> DataFrame:
    """Plain columns, which Parquet and Petastorm handle fastest. The casts drop the labels from the schema too."""
    ids = [F.col(name).cast("int").alias(name, metadata={}) for name in IDS]
    encoded = model.transform(df).select(*ids, vector_to_array("scaled", "float32").alias("x"), "clicked")
    numbers = [F.col("x")[n].alias(f"x_num_{n}") for n in range(len(NUMBERS))]
    return encoded.select(*IDS, *numbers, F.col("clicked").cast("float").alias("y"))
