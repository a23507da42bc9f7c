"""`Numeric` as a stage with plain columns."""

from collections.abc import Sequence

from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Params
from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkfeat.batch.outputs import Numbers
from sparkfeat.columns.types import element
from sparkfeat.errors import one_of
from sparkfeat.features.numeric import SCALES, Numeric
from sparkfeat.spark.stages.columnwise import ColumnwiseEstimator, ColumnwiseModel
from sparkfeat.spark.stages.params import getter, param, setter


class _ScalerParams(Params):
    scale = param("scale", f"one of {', '.join(SCALES)}", lambda value: one_of("scale", value, SCALES))
    getScale = getter("scale")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(scale=Numeric.scale)


class FeatureScalerModel(ColumnwiseModel, _ScalerParams):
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


class FeatureScaler(ColumnwiseEstimator, _ScalerParams):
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
