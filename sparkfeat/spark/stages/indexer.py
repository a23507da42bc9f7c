"""`Categorical` as a stage with plain columns."""

from collections.abc import Sequence

from pyspark.ml.param import Params
from pyspark.sql import Column

from sparkfeat.errors import whole_number
from sparkfeat.features import Categorical
from sparkfeat.spark.stages.columnwise import ColumnwiseEstimator, ColumnwiseModel
from sparkfeat.spark.stages.params import getter, param, setter


class _IndexerParams(Params):
    minCount = param("minCount", "a rarer value is unknown", lambda v: whole_number("minCount", v, 1))
    maxSize = param(
        "maxSize",
        "the most values to keep for a column; None for no limit, 0 for pure hashing",
        lambda v: None if v is None else whole_number("maxSize", v, 0),
    )
    oovBuckets = param("oovBuckets", "ids for unknown values", lambda v: whole_number("oovBuckets", v, 1))
    getMinCount, getMaxSize, getOovBuckets = getter("minCount"), getter("maxSize"), getter("oovBuckets")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(minCount=Categorical.min_count, maxSize=None, oovBuckets=Categorical.oov_buckets)


class VocabularyIndexerModel(ColumnwiseModel, _IndexerParams):
    """Adds a column of long ids for each input column."""

    __module__ = "sparkfeat.spark"

    def _unpack(self, encoded: Column, types: list[str]) -> list[Column]:
        return [encoded["x_cat"][position] for position in range(len(types))]


class VocabularyIndexer(ColumnwiseEstimator, _IndexerParams):
    """Fits a vocabulary for each input column. The ids are those of `Categorical`."""

    __module__ = "sparkfeat.spark"
    _model = VocabularyIndexerModel

    setMinCount, setMaxSize, setOovBuckets = setter("minCount"), setter("maxSize"), setter("oovBuckets")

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
