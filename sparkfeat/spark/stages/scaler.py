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
    """Adds a float for each number, an array for each array, and a dense Vector for each Vector."""

    __module__ = "sparkfeat.spark"

    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        widths = [len(output.names) for output in self.fitted.layout.outputs if isinstance(output, Numbers)]
        columns, start = [], 0
        for width, type_ in zip(widths, types, strict=True):
            array = F.slice(encoded["x_num"], start + 1, width)
            if type_ == "vector":
                columns.append(array_to_vector(array))
            else:
                columns.append(encoded["x_num"][start] if element(type_) == type_ and width == 1 else array)
            start += width
        return columns


class FeatureScaler(ColumnwiseEstimator, _ScalerParams):
    """Fits a scale for each input column. The numbers are those of `Numeric`."""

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
