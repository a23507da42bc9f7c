"""The main stage, `FeatureEncoder`, and its model: any features in, one struct column out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pyspark.ml import Estimator
from pyspark.ml.param.shared import HasOutputCol
from pyspark.sql import DataFrame, SparkSession

from sparkfeat.drift.measure import THRESHOLD, compare_features
from sparkfeat.drift.report import DriftReport
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.features.specs import check_features, from_spec, to_spec
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.fit import fit_features, refit_features, update_features
from sparkfeat.fitting.plan import Engine
from sparkfeat.sources.delta import DeltaTable
from sparkfeat.sources.files import ParquetSource
from sparkfeat.sources.parquet import ParquetTable
from sparkfeat.spark.engine import DataFrameEngine, ParquetEngine
from sparkfeat.spark.persistence import FittedModel, Stored, folder_param, param, setter
from sparkfeat.spark.schema import readable_names
from sparkfeat.spark.transform import with_encoded
from sparkfeat.storage.delta_versions import Time, as_of, require_delta
from sparkfeat.storage.paths import PathLike, locate, warn_if_only_on_driver

_OUTPUT = "encoded"


def _to_specs(features: Any) -> list[dict[str, Any]]:
    """Spark saves a Param as JSON, also inside a CrossValidator's grid, so the Param holds nothing else."""
    if isinstance(features, list | tuple):
        features = [from_spec(feature) if isinstance(feature, Mapping) else feature for feature in features]
    check_features(features)
    return json.loads(json.dumps([to_spec(feature) for feature in features]))


class _EncoderParams(Stored, HasOutputCol):
    storageDir = folder_param("storageDir", "the folder to which the executors write the vocabularies of ids")
    setOutputCol = setter("outputCol")
    setStorageDir = setter("storageDir")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(outputCol=_OUTPUT)

    def getStorageDir(self) -> str | None:
        """Returns the value of `storageDir`, or None."""
        return self.getOrDefault("storageDir") if self.isDefined("storageDir") else None

    def _storage_dir(self) -> str | None:
        if folder := self.getStorageDir():
            warn_if_only_on_driver(locate(folder))
        return folder


class FeatureEncoderModel(FittedModel, _EncoderParams):
    """What `FeatureEncoder.fit` returns. Its `fitted` holds the `FittedFeatures`, which need no Spark.

    `transform` adds one struct column, `outputCol`, whose fields are the keys of a batch. Every row and every input
    column is kept.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.spark import FeatureEncoderModel
        >>> model = FeatureEncoderModel.from_fitted(sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]}))
        >>> model.transform(spark.sql("SELECT 'b' AS shop")).first().encoded
        Row(x_cat=[4])
    """

    __module__ = "sparkfeat.spark"  # Saved pipelines name their stages by this path.

    @classmethod
    def from_fitted(cls, fitted: FittedFeatures) -> Self:
        """Makes the stage that applies features which were fitted elsewhere, or loaded.

        Args:
            fitted: From `sparkfeat.fit`, `FittedFeatures.load` or another model.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoderModel
            >>> FeatureEncoderModel.from_fitted(sf.fit([sf.Categorical("shop")], {"shop": ["a"]})).getOutputCol()
            'encoded'
        """
        return cls._holding(fitted)

    def getFeatures(self) -> list[Feature]:
        return self.fitted.features

    def update(self, df: DataFrame, only: Iterable[str] | None = None) -> Self:
        """Adds the new values of `df` to the vocabularies. Every known value keeps its id.

        It is for rows that are all new, since it adds to the counts. For a sliding window, use `refit`. `min_count`
        applies to the counts in `df`. Scaling, bins, classes, target encodings and group statistics stay as they are.
        The extended vocabularies go to the model's `storageDir`, or else to that of the fit, if there is one.

        Args:
            df: It needs only the columns of the features that have vocabularies.
            only: The names of the features to read, such as those of a catalogue. The features that share their
                vocabularies get the new ids too. A vocabulary that `values` gave grows only if it is named here.

        Returns:
            A new model. This one does not change.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoderModel
            >>> model = FeatureEncoderModel.from_fitted(sf.fit([sf.Categorical("shop")], {"shop": ["b"]}))
            >>> model.update(spark.sql("SELECT 'a' AS shop")).fitted.decode("shop", [3, 4]).tolist()
            ['b', 'a']
        """
        model = self.copy()
        model._fitted = update_features(self.fitted, DataFrameEngine(df), only, self._storage_dir())
        return model

    def refit(self, df: DataFrame, *, keep_for: int = 0) -> Self:
        """Fits the features again on `df`, such as today's window of days, so that a trained model can go on with them.

        It gives what `sparkfeat.refit` gives. The statistics become those of `df`, while scaling, bins and classes
        stay. A value that stays keeps its id, and one that has gone frees its id for a new value. The vocabularies go
        to the model's `storageDir`, or else to that of the fit, if there is one.

        Args:
            df: It needs all the columns that the fit read.
            keep_for: A value frees its id once it has been absent from more than so many refits in a row.

        Returns:
            A new model. This one does not change.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoderModel
            >>> model = FeatureEncoderModel.from_fitted(sf.fit([sf.Categorical("id")], {"id": [0, 1]}))
            >>> model.refit(spark.range(1, 3)).fitted.decode("id", [3, 4]).tolist()
            [2, 1]
        """
        model = self.copy()
        model._fitted = refit_features(self.fitted, DataFrameEngine(df), keep_for, self._storage_dir())
        return model

    def compare(self, df: DataFrame, *, threshold: float = THRESHOLD, ignore: Sequence[str] = ()) -> DriftReport:
        """Measures how `df` differs from the fitted data.

        Args:
            df: The new rows. They need no label.
            threshold: A feature has drifted if its population stability index is above this.
            ignore: The names of features that the report shows, but never counts as drifted.

        Returns:
            A report, which shows as plots in a notebook.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoderModel
            >>> model = FeatureEncoderModel.from_fitted(sf.fit([sf.Numeric("id")], {"id": list(range(100))}))
            >>> model.compare(spark.range(500, 600)).drifted
            ['id']
        """
        return compare_features(self.fitted, DataFrameEngine(df), threshold, ignore)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        names = self.fitted._names_among(readable_names(dataset))
        fitted = self.fitted._for_columns(names)
        inputs = [names.get(name, name) for name in fitted._input_columns]
        return with_encoded(dataset, fitted, inputs, self.getOutputCol())


class FeatureEncoder(Estimator[FeatureEncoderModel], _EncoderParams):
    """A `pyspark.ml` Estimator that fits vocabularies and statistics for all its features in one pass over the data.

    Args:
        features: The declarations, such as `[Categorical("origin"), Numeric("distance")]`.
        outputCol: The struct column that its model adds.
        storageDir: A folder that the driver and every executor can reach, for vocabularies that are too large for the
            driver. The executors write the vocabularies of ids there, and every process maps them into memory. The ids
            are the same. The model needs the folder, but a saved model, run or dataset has its own copy.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.spark import FeatureEncoder
        >>> df = spark.range(6).selectExpr("id % 2 AS shop")
        >>> FeatureEncoder([sf.Categorical("shop")]).fit(df).fitted.cardinalities
        {'shop': 5}
    """

    __module__ = "sparkfeat.spark"

    features = param("features", "the features to fit, such as [Categorical('origin')]", _to_specs)
    setFeatures = setter("features")

    def __init__(
        self, features: Sequence[Feature] | None = None, outputCol: str = _OUTPUT, storageDir: PathLike | None = None
    ) -> None:
        super().__init__()
        self._start(features=features, outputCol=outputCol, storageDir=storageDir)

    def getFeatures(self) -> list[Feature]:
        return [from_spec(spec) for spec in self._require("features")]

    def fit_parquet(self, spark: SparkSession, path: PathLike) -> FeatureEncoderModel:
        """Gives the result of `fit(spark.read.parquet(path))` several times sooner, since no row enters the JVM.

        Args:
            spark: Its executors read the files themselves, so they must be able to reach `path`.
            path: A file, a folder or a glob pattern. A Delta or Iceberg folder is refused: see `fit_delta`.

        Example:
            >>> import pandas as pd
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoder
            >>> pd.DataFrame({"shop": ["a", "b"]}).to_parquet("sales.parquet")
            >>> FeatureEncoder([sf.Categorical("shop")]).fit_parquet(spark, "sales.parquet").fitted.cardinalities
            {'shop': 5}
        """
        table = ParquetTable(locate(path), fit_columns(self.getFeatures()))
        return self._model(ParquetEngine(spark, ParquetSource(table, self.getFeatures())))

    def fit_delta(
        self, spark: SparkSession, path: PathLike, *, version: int | None = None, timestamp: Time | None = None
    ) -> FeatureEncoderModel:
        """Like `fit_parquet`, for one version of a Delta table. Only the driver needs the `delta` extra.

        Args:
            spark: Its executors read the files themselves, so they must be able to reach `path`.
            path: The table's folder.
            version: The version to read. By default it is the latest. The model's `fitted.data_version` tells which.
            timestamp: Read the version that the table had at this time. With no zone, it is UTC.

        Example:
            >>> import pyarrow as pa
            >>> from deltalake import write_deltalake
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoder
            >>> write_deltalake("sales", pa.table({"shop": ["a", "b"]}))
            >>> write_deltalake("sales", pa.table({"shop": ["c"]}), mode="append")
            >>> FeatureEncoder([sf.Categorical("shop")]).fit_delta(spark, "sales", version=0).fitted.cardinalities
            {'shop': 5}
        """
        table = DeltaTable(require_delta(as_of(locate(path), version, timestamp)), fit_columns(self.getFeatures()))
        return self._model(ParquetEngine(spark, ParquetSource(table, self.getFeatures())))

    def _fit(self, dataset: DataFrame) -> FeatureEncoderModel:
        return self._model(DataFrameEngine(dataset))

    def _model(self, engine: Engine) -> FeatureEncoderModel:
        fitted = fit_features(self.getFeatures(), engine, self._storage_dir())
        return self._copyValues(FeatureEncoderModel.from_fitted(fitted)._resetUid(self.uid))
