"""The main stage: any features in, one struct column out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pyspark.ml import Estimator
from pyspark.ml.param.shared import HasOutputCol
from pyspark.sql import DataFrame, SparkSession

from sparkfeat.drift.measuring import THRESHOLD, compare_features
from sparkfeat.drift.report import DriftReport
from sparkfeat.features.base import Feature, check_features, from_spec, input_columns, to_spec
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitting.fit import fit_features
from sparkfeat.fitting.update import columns_to_update, update_features
from sparkfeat.io.paths import PathLike, locate
from sparkfeat.spark.execution.engine import engine_for, fit_dataframe, parquet_engine
from sparkfeat.spark.schema import require_dataframe
from sparkfeat.spark.stages.params import Configurable, param, setter
from sparkfeat.spark.stages.persistence import FittedModel, Stored
from sparkfeat.spark.stages.transform import with_encoded

_OUTPUT = "encoded"


def _to_specs(features: Any) -> list[dict[str, Any]]:
    """Spark saves a Param as JSON, also inside a CrossValidator's grid, so the Param holds nothing else."""
    if isinstance(features, list | tuple):
        features = [from_spec(one) if isinstance(one, Mapping) else one for one in features]
    check_features(features)
    return json.loads(json.dumps([to_spec(feature) for feature in features]))


class _HasOutput(Configurable, HasOutputCol):
    setOutputCol = setter("outputCol")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(outputCol=_OUTPUT)


class FeatureEncoderModel(FittedModel, _HasOutput):
    """Adds one struct column that holds the batch keys. Every row and every input column is kept."""

    __module__ = "sparkfeat.spark"  # Saved pipelines name their stages by this path.

    @classmethod
    def from_fitted(cls, fitted: FittedFeatures) -> Self:
        """The stage that applies features which were fitted elsewhere, or loaded."""
        return cls._holding(fitted)

    def getFeatures(self) -> list[Feature]:
        return self.fitted.features

    def update(self, df: DataFrame) -> Self:
        """A new model whose vocabularies also hold the new values of `df`. Every known value keeps its id.

        `min_count` applies to the counts in `df`. Scaling, bins and classes stay as they are.
        """
        model = self.copy()
        model._fitted = update_features(self.fitted, *engine_for(df, columns_to_update(self.fitted)))
        return model

    def compare(self, df: DataFrame, *, threshold: float = THRESHOLD) -> DriftReport:
        """How `df` differs from the fitted data. A feature has drifted if its stability index is above `threshold`."""
        fitted = self.fitted.for_columns(require_dataframe(df).columns)
        return compare_features(fitted, *engine_for(df, fitted.input_columns), threshold)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        fitted = self.fitted.for_columns(require_dataframe(dataset).columns)
        return with_encoded(dataset, fitted, fitted.input_columns, self.getOutputCol())


class FeatureEncoder(Estimator[FeatureEncoderModel], _HasOutput, Stored):
    """Fits vocabularies and statistics for all the features in one pass over the data."""

    __module__ = "sparkfeat.spark"

    features = param("features", "the features to fit, such as [Categorical('origin')]", _to_specs)
    setFeatures = setter("features")

    def __init__(self, features: Sequence[Feature] | None = None, outputCol: str = _OUTPUT) -> None:
        super().__init__()
        self._start(features=features, outputCol=outputCol)

    def getFeatures(self) -> list[Feature]:
        return [from_spec(spec) for spec in self._require("features")]

    def fit_parquet(self, spark: SparkSession, path: PathLike) -> FeatureEncoderModel:
        """The result of `fit(spark.read.parquet(path))`, several times sooner: the executors read the files themselves.

        They must be able to reach `path`. A Delta or Iceberg folder is refused, because its files are not the table.
        """
        features = self.getFeatures()
        return self._model(fit_features(features, *parquet_engine(spark, locate(path), input_columns(features))))

    def _fit(self, dataset: DataFrame) -> FeatureEncoderModel:
        return self._model(fit_dataframe(dataset, self.getFeatures()))

    def _model(self, fitted: FittedFeatures) -> FeatureEncoderModel:
        return self._copyValues(FeatureEncoderModel.from_fitted(fitted)._resetUid(self.uid))
