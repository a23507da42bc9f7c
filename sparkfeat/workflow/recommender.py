"""The Spark stage that recommends."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkfeat.errors import some_text, whole_number
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.spark.persistence import accessors, param
from sparkfeat.storage.paths import PathLike
from sparkfeat.torch.lookup import Columns
from sparkfeat.torch.retriever import MAX_K, read_retriever, require_lists
from sparkfeat.vocabulary.memory import ABSENT
from sparkfeat.workflow.run_stage import RunStage, WorkerRun

# Spark has no unsigned integers. These are the types that it reads them as from Parquet.
_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20)}


class Recommender(RunStage):
    """A Spark Transformer that adds each row's best items, as `Retriever.recommend` finds them.

    Every row and every input column is kept. The search is exact, and needs no shuffle. The driver and the executors
    need torch. Each Python worker loads the run once, and the workers of a machine share one mapped copy of the items'
    vectors. A saved stage holds the folder's path, and not the weights.

    Args:
        runFolder: What `train_retriever` or a retrieval job wrote. The driver and every executor must be able to read
            it.
        k: How many items each row gets, up to 100,000.
        excludeCol: A column with an array of the items that a row must not get, such as its history. With `tables`, it
            may be one of the features over time.
        outputCol: The name of the column that gets an array of the items' own values, best first. It is shorter than k
            if fewer items are left.
        scoreCol: The name of a further column, with an array of those items' scores. None adds no such column.
        tables: As in `Scorer`, for a run with features over time.
        options: As in `Scorer`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.workflow import Recommender, train_retriever
        >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
        >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
        >>> _ = train_retriever(fitted, rows, rows, query=["user"], item=["item"], output="run", progress=False)
        >>> users = spark.sql("SELECT 'ann' AS user, array('tea') AS had")
        >>> Recommender("run", k=2, excludeCol="had").transform(users).first().recommendations
        ['jam']
    """

    __module__ = "sparkfeat.workflow"

    _WRITERS = "train_retriever"

    k = param("k", "how many items each row gets", lambda k: whole_number("k", k, 1, MAX_K))
    excludeCol = param("excludeCol", "the column of items to leave out", lambda name: some_text("excludeCol", name))
    scoreCol = param("scoreCol", "the column of the items' scores", lambda name: some_text("scoreCol", name))
    getK, setK = accessors("k")
    getExcludeCol, setExcludeCol = accessors("excludeCol")
    getScoreCol, setScoreCol = accessors("scoreCol")

    def __init__(
        self,
        runFolder: PathLike | None = None,
        k: int | None = None,
        excludeCol: str | None = None,
        outputCol: str = "recommendations",
        scoreCol: str | None = None,
        tables: Mapping[Any, Any] | None = None,
        options: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self._setDefault(outputCol="recommendations")
        self._start(runFolder=runFolder, k=k, excludeCol=excludeCol, outputCol=outputCol, scoreCol=scoreCol)
        self._start(tables=tables, options=options)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        k = self._require("k")
        exclude = self.getExcludeCol() if self.isSet("excludeCol") else None
        retriever, run = self._open(partial(read_retriever, is_shared=True))
        outputs = [(self.getOutputCol(), pa.list_(_type_in_spark(retriever._items.values.type)))]
        if self.isSet("scoreCol"):
            outputs.append((self.getScoreCol(), pa.list_(pa.float32())))

        def check(types: dict[str, str]) -> None:
            if exclude is not None:
                require_lists("excludeCol", exclude, types[exclude])

        recommend = partial(_recommend, run, k, exclude, self.isSet("scoreCol"))
        more = [] if exclude is None else [exclude]
        return self._with_results(dataset, retriever._queries, more, outputs, recommend, check)


def _recommend(
    run: WorkerRun, k: int, exclude: str | None, with_scores: bool, monitor: SkewMonitor, rows: Columns
) -> list[pa.Array]:
    """Recommends for some rows in a Python worker."""
    retriever = run.model()
    retriever._queries._monitor = monitor
    values = retriever._items.values
    k = min(k, len(values))
    items, scores = [], []
    for columns in retriever._chunks(rows, list(rows), k, {}):
        indices, own_scores = retriever._best(columns, k, exclude)
        is_item = indices != ABSENT
        offsets = pa.array(np.append(0, np.cumsum(is_item.sum(axis=1))), pa.int32())
        items.append(pa.ListArray.from_arrays(offsets, values.take(indices[is_item]).cast(_type_in_spark(values.type))))
        scores.append(pa.ListArray.from_arrays(offsets, pa.array(own_scores[is_item])))
    return [pa.concat_arrays(parts) for parts in ([items, scores] if with_scores else [items])]


def _type_in_spark(type_: pa.DataType) -> pa.DataType:
    """The same type, or the nearest that Spark has."""
    if pa.types.is_large_string(type_):
        return pa.string()
    if pa.types.is_large_binary(type_) or pa.types.is_fixed_size_binary(type_):
        return pa.binary()
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz and "UTC")
    if pa.types.is_date64(type_):
        return pa.date32()
    return _SIGNED.get(type_, type_)
