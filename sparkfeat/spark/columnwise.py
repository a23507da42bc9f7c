"""`VocabularyIndexer` and `FeatureScaler`: `Categorical` and `Numeric` as stages with plain output columns."""

import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pyspark.ml import Estimator
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Params
from pyspark.ml.param.shared import HasInputCols, HasOutputCols
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkfeat.columns.types import element
from sparkfeat.errors import SparkfeatError, one_of, whole_number
from sparkfeat.features import Categorical
from sparkfeat.features.base import Feature
from sparkfeat.features.numeric import SCALES, Numeric
from sparkfeat.features.outputs import Numbers
from sparkfeat.fitting.fit import fit_features
from sparkfeat.spark.engine import DataFrameEngine
from sparkfeat.spark.persistence import FittedModel, Stored, getter, param, setter
from sparkfeat.spark.schema import column_types
from sparkfeat.spark.transform import require_new_columns, with_encoded


class _ColumnPairs(Stored, HasInputCols, HasOutputCols):
    """A stage with one output column for each input column."""

    setInputCols = setter("inputCols")
    setOutputCols = setter("outputCols")

    def _pairs(self) -> tuple[list[str], list[str]]:
        inputs = self._require("inputCols")
        outputs = self._require("outputCols")
        if len(inputs) != len(outputs) or not inputs:
            raise SparkfeatError(
                f"inputCols and outputCols must have one length of at least 1, but are {inputs} and {outputs}."
            )
        return inputs, outputs


class _ColumnwiseModel(FittedModel, _ColumnPairs):
    """Encodes into a temporary struct column, and takes a plain column out of it for each input."""

    @abstractmethod
    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        """Returns the output columns, given the encoded struct and the type of each input column."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        inputs, outputs = self._pairs()
        if len(inputs) != len(self.fitted._input_columns):
            raise SparkfeatError(f"inputCols must stand for {self.fitted._input_columns}, but is {inputs}.")
        types = column_types(dataset, inputs)
        require_new_columns(dataset, outputs)
        struct = f"encoded_{uuid.uuid4().hex}"
        columns = self._unpack(F.col(struct), [types[name] for name in inputs])
        named = [column.alias(name) for column, name in zip(columns, outputs, strict=True)]
        encoded = with_encoded(dataset, self.fitted, inputs, struct)
        return encoded.select("*", *named).drop(struct)


class _ColumnwiseEstimator(Estimator[Any], _ColumnPairs):
    """Fits one feature for each input column."""

    _model: ClassVar[type[_ColumnwiseModel]]

    @abstractmethod
    def _feature(self, column: str) -> Feature: ...

    def _fit(self, dataset: DataFrame) -> Any:
        inputs, outputs = self._pairs()
        column_types(dataset, inputs)  # Refuses a missing column.
        require_new_columns(dataset, outputs)
        fitted = fit_features([self._feature(column) for column in inputs], DataFrameEngine(dataset))
        model = self._model._holding(fitted)._resetUid(self.uid)
        return self._copyValues(model)


class _IndexerParams(Params):
    minCount = param("minCount", "a rarer value is unknown", lambda v: whole_number("minCount", v, 1))
    maxSize = param(
        "maxSize",
        "the most values to keep for a column; None for no limit, 0 for pure hashing",
        lambda v: None if v is None else whole_number("maxSize", v, 0),
    )
    oovBuckets = param("oovBuckets", "ids for unknown values", lambda v: whole_number("oovBuckets", v, 1))
    getMinCount = getter("minCount")
    getMaxSize = getter("maxSize")
    getOovBuckets = getter("oovBuckets")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(minCount=Categorical.min_count, maxSize=None, oovBuckets=Categorical.oov_buckets)


class VocabularyIndexerModel(_ColumnwiseModel, _IndexerParams):
    """Adds a column of long ids for each input column. Every row and every input column is kept.

    Get one from `VocabularyIndexer.fit`, or from `load`.

    Attributes:
        fitted: The vocabularies, as `FittedFeatures` that need no Spark.

    Example:
        >>> from sparkfeat.spark import VocabularyIndexer
        >>> df = spark.sql("SELECT * FROM VALUES ('a'), ('a'), ('b') AS sales(shop)")
        >>> model = VocabularyIndexer(inputCols=["shop"], outputCols=["shop_id"]).fit(df)
        >>> model.fitted.decode("shop", [3, 4]).tolist()
        ['a', 'b']
    """

    __module__ = "sparkfeat.spark"

    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        return [encoded["x_cat"][position] for position in range(len(types))]


class VocabularyIndexer(_ColumnwiseEstimator, _IndexerParams):
    """Fits a vocabulary for each input column, as an Estimator whose options a grid can search.

    The ids are those of `Categorical`: 0 for padding, 1 for null, the next `oovBuckets` for unknown values, and then
    the vocabulary, commonest first. `fit` returns a `VocabularyIndexerModel`.

    Args:
        inputCols: The columns to index.
        outputCols: The name of the new column for each input column.
        minCount: A value that is seen fewer times than this is unknown.
        maxSize: The most values to keep for a column. None sets no limit, and 0 is pure hashing.
        oovBuckets: The number of ids for unknown values, which share them by their hash.

    Example:
        >>> from sparkfeat.spark import VocabularyIndexer
        >>> df = spark.sql("SELECT * FROM VALUES ('a'), ('a'), ('b'), (NULL) AS sales(shop)")
        >>> model = VocabularyIndexer(inputCols=["shop"], outputCols=["shop_id"], minCount=2).fit(df)
        >>> [row.shop_id for row in model.transform(df).collect()]  # "b" was seen once, so it is unknown
        [3, 3, 2, 1]
    """

    __module__ = "sparkfeat.spark"
    _model = VocabularyIndexerModel

    setMinCount = setter("minCount")
    setMaxSize = setter("maxSize")
    setOovBuckets = setter("oovBuckets")

    def __init__(
        self,
        inputCols: Sequence[str] | None = None,
        outputCols: Sequence[str] | None = None,
        minCount: int = Categorical.min_count,
        maxSize: int | None = None,
        oovBuckets: int = Categorical.oov_buckets,
    ) -> None:
        super().__init__()
        self._start(
            inputCols=inputCols,
            outputCols=outputCols,
            minCount=minCount,
            maxSize=maxSize,
            oovBuckets=oovBuckets,
        )

    def _feature(self, column: str) -> Categorical:
        return Categorical(
            column, min_count=self.getMinCount(), max_size=self.getMaxSize(), oov_buckets=self.getOovBuckets()
        )


class _ScalerParams(Params):
    scale = param("scale", f"one of {', '.join(SCALES)}", lambda value: one_of("scale", value, SCALES))
    getScale = getter("scale")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(scale=Numeric.scale)


class FeatureScalerModel(_ColumnwiseModel, _ScalerParams):
    """Adds a scaled column for each input column. Every row and every input column is kept.

    A number gives a float, an array gives an array, and a Vector gives a dense Vector. Get a model from
    `FeatureScaler.fit`, or from `load`.

    Attributes:
        fitted: The scales, as `FittedFeatures` that need no Spark.

    Example:
        >>> from sparkfeat.spark import FeatureScaler
        >>> df = spark.sql("SELECT * FROM VALUES (10), (20), (30) AS sales(price)")
        >>> model = FeatureScaler(inputCols=["price"], outputCols=["scaled"]).fit(df)
        >>> model.fitted.encode({"price": [40]})["x_num"].tolist()
        [[2.0]]
    """

    __module__ = "sparkfeat.spark"

    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        widths = [len(output.names) for output in self.fitted.layout.outputs if isinstance(output, Numbers)]
        columns = []
        start = 0
        for width, type_ in zip(widths, types, strict=True):
            array = F.slice(encoded["x_num"], start + 1, width)
            is_scalar = element(type_) == type_ and width == 1
            if type_ == "vector":
                columns.append(array_to_vector(array))
            elif is_scalar:
                columns.append(encoded["x_num"][start])
            else:
                columns.append(array)
            start += width
        return columns


class FeatureScaler(_ColumnwiseEstimator, _ScalerParams):
    """Fits a scale for each input column, as an Estimator whose options a grid can search.

    The numbers are those of `Numeric`, so null, NaN and infinity become the mean. `fit` returns a
    `FeatureScalerModel`.

    Args:
        inputCols: The columns to scale. Each holds a number, a Vector or an array of one length.
        outputCols: The name of the new column for each input column.
        scale: "standard" subtracts the mean and divides by the sample standard deviation. "minmax" maps the fitted
            range to 0 to 1. "robust" subtracts the median and divides by the interquartile range. "quantile" gives
            the value's rank as a standard normal score. "none" leaves the value as it is.

    Example:
        >>> from sparkfeat.spark import FeatureScaler
        >>> df = spark.sql("SELECT * FROM VALUES (10), (20), (30) AS sales(price)")
        >>> model = FeatureScaler(inputCols=["price"], outputCols=["scaled"], scale="minmax").fit(df)
        >>> [row.scaled for row in model.transform(df).collect()]
        [0.0, 0.5, 1.0]
    """

    __module__ = "sparkfeat.spark"
    _model = FeatureScalerModel

    setScale = setter("scale")

    def __init__(
        self,
        inputCols: Sequence[str] | None = None,
        outputCols: Sequence[str] | None = None,
        scale: str = Numeric.scale,
    ) -> None:
        super().__init__()
        self._start(inputCols=inputCols, outputCols=outputCols, scale=scale)

    def _feature(self, column: str) -> Numeric:
        return Numeric(column, scale=self.getScale())
