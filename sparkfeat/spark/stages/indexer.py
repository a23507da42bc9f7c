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
    getMinCount = getter("minCount")
    getMaxSize = getter("maxSize")
    getOovBuckets = getter("oovBuckets")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(minCount=Categorical.min_count, maxSize=None, oovBuckets=Categorical.oov_buckets)


class VocabularyIndexerModel(ColumnwiseModel, _IndexerParams):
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


class VocabularyIndexer(ColumnwiseEstimator, _IndexerParams):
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
