"""The base of the thin stages, which give one plain output column for each input column."""

import uuid
from abc import abstractmethod
from typing import Any, ClassVar

from pyspark.ml import Estimator
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature
from sparkfeat.fitting.fit import fit_features
from sparkfeat.spark.execution.adding import require_new_columns
from sparkfeat.spark.execution.engine import DataFrameEngine
from sparkfeat.spark.schema import column_types
from sparkfeat.spark.stages.params import ColumnPairs
from sparkfeat.spark.stages.persistence import FittedModel, Stored
from sparkfeat.spark.stages.transform import with_encoded


class ColumnwiseModel(FittedModel, ColumnPairs):
    """Encodes into a temporary struct column, and takes a plain column out of it for each input."""

    @abstractmethod
    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        """Returns the output columns, given the encoded struct and the type of each input column."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        inputs, outputs = self._pairs()
        if len(inputs) != len(self.fitted.input_columns):
            raise SparkfeatError(f"inputCols must stand for {self.fitted.input_columns}, but is {inputs}.")
        types = column_types(dataset, inputs)
        require_new_columns(dataset, outputs)
        struct = f"encoded_{uuid.uuid4().hex}"
        columns = self._unpack(F.col(struct), [types[name] for name in inputs])
        named = [column.alias(name) for column, name in zip(columns, outputs, strict=True)]
        encoded = with_encoded(dataset, self.fitted, inputs, struct)
        return encoded.select("*", *named).drop(struct)


class ColumnwiseEstimator(Estimator[Any], ColumnPairs, Stored):
    """Fits one feature for each input column."""

    _model: ClassVar[type[ColumnwiseModel]]

    @abstractmethod
    def _feature(self, column: str) -> Feature: ...

    def _fit(self, dataset: DataFrame) -> Any:
        inputs, outputs = self._pairs()
        column_types(dataset, inputs)  # Refuses a missing column.
        require_new_columns(dataset, outputs)
        fitted = fit_features([self._feature(column) for column in inputs], DataFrameEngine(dataset))
        model = self._model._holding(fitted)._resetUid(self.uid)
        return self._copyValues(model)
