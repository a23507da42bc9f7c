"""The Spark stage that predicts."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.ml import Transformer
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparkfeat.columns.types import arrow_type, stem
from sparkfeat.errors import SparkfeatError, some_text
from sparkfeat.features.registry import register
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.runs import model_digest
from sparkfeat.fitted.watch import Watch
from sparkfeat.io.paths import Location, PathLike, locate
from sparkfeat.io.remote import RemotePath
from sparkfeat.spark.execution.adding import nested, require_new_columns, with_column
from sparkfeat.spark.execution.shipping import kept_in_worker, with_code
from sparkfeat.spark.execution.telling import watch_of_tasks
from sparkfeat.spark.schema import column_types, warn_of_spark_only_text
from sparkfeat.spark.stages.params import getter, param, setter
from sparkfeat.spark.stages.persistence import Stored
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.runs import Network


def _as_text(folder: PathLike) -> str:
    """A Param is saved as JSON."""
    if isinstance(found := locate(folder), RemotePath) and found.has_own_filesystem:
        raise SparkfeatError(
            f"A Scorer cannot hold the filesystem of {found}. Give the URL, with keys in the environment."
        )
    return str(found)


class Scorer(Transformer, Stored):
    """Adds what `Predictor.predict` gives as a column. Every row and every input column is kept.

    Args:
        runFolder: What `save_run` or `sparkfeat train` wrote. The driver and every executor must be able to read it.
        probabilityCol: Also add an array with the probability of each class, in ascending order of the classes.
        network: As in `Predictor.load`. It is code, so a saved stage does not hold it: call `setNetwork` after `load`.
    """

    __module__ = "sparkfeat.workflow"

    runFolder = param("runFolder", "the folder of a trained run", _as_text)
    outputCol = param("outputCol", "the column of predictions", lambda name: some_text("outputCol", name))
    probabilityCol = param("probabilityCol", "the column of probabilities", lambda v: some_text("probabilityCol", v))
    getRunFolder, getOutputCol, getProbabilityCol = map(getter, ["runFolder", "outputCol", "probabilityCol"])
    setRunFolder, setOutputCol, setProbabilityCol = map(setter, ["runFolder", "outputCol", "probabilityCol"])

    def __init__(
        self,
        runFolder: PathLike | None = None,
        outputCol: str = "prediction",
        probabilityCol: str | None = None,
        network: Network | None = None,
    ) -> None:
        super().__init__()
        self._setDefault(outputCol="prediction")
        self._start(runFolder=runFolder, outputCol=outputCol, probabilityCol=probabilityCol)
        self._network = network

    def setNetwork(self, network: Network | None) -> Self:
        self._network = network
        return self

    def _transform(self, dataset: DataFrame) -> DataFrame:
        folder = locate(self._require("runFolder"))
        names = [self.getOutputCol(), *([self.getProbabilityCol()] if self.isSet("probabilityCol") else [])]
        model = _Model(folder, model_digest(folder), cloudpickle.dumps(self._network), len(names) > 1)
        predictor = model.load()  # Here too, so that a damaged folder is refused before any job.
        kinds = classes_of(predictor.fitted.features)
        model = replace(model, kinds=with_code(sorted(kinds, key=str), kinds))
        inputs = predictor.fitted.without_label
        inputs.check(column_types(dataset, inputs.input_columns))
        warn_of_spark_only_text(dataset, inputs.input_columns)
        require_new_columns(dataset, names)
        if model.with_probabilities and not len(predictor.classes):
            raise SparkfeatError(f"The label in {folder} has no classes, so it has no probabilityCol. Leave that out.")

        type_ = T.StructType().add("r0", from_arrow_type(_prediction_type(predictor), prefer_timestamp_ntz=True))
        if model.with_probabilities:
            type_.add("r1", T.ArrayType(T.DoubleType()))
        struct = f"scored_{uuid.uuid4().hex}"
        score = partial(model.score, watch_of_tasks(inputs, dataset))
        scored = with_column(dataset, inputs.input_columns, T.StructField(struct, type_), score)
        return scored.select("*", *(F.col(struct)[f"r{n}"].alias(name) for n, name in enumerate(names))).drop(struct)


@dataclass(frozen=True)
class _Model:
    """What a task needs to find its predictor. A Python worker loads it once, and keeps it from task to task."""

    folder: Location
    digest: str
    network: bytes  # It only travels with the task, as all of a task's code does.
    with_probabilities: bool
    kinds: bytes = cloudpickle.dumps([])  # The folder only names them, and a new worker knows none but ours.

    def load(self) -> Predictor:
        for kind in cloudpickle.loads(self.kinds):
            register(kind)
        predictor = Predictor.load(self.folder, cloudpickle.loads(self.network))
        if model_digest(self.folder) != self.digest:
            raise SparkfeatError(f"The model in {self.folder} has changed since transform was called. Call it again.")
        return predictor

    def score(self, watch: Watch, columns: Sequence[pa.Array]) -> pa.StructArray:
        predictor = kept_in_worker((self.digest, hashlib.sha256(self.network + self.kinds).hexdigest()), self.load)
        predictor.watch = watch
        rows = dict(zip(predictor.fitted.without_label.input_columns, columns, strict=True))
        if not self.with_probabilities:
            return pa.StructArray.from_arrays([pa.array(predictor.predict(rows), _prediction_type(predictor))], ["r0"])
        chances = predictor.probabilities(rows)
        target = predictor.fitted.layout.target
        best = chances[:, 1] if target and target.task == "binary" else predictor.classes[chances.argmax(1)]
        return pa.StructArray.from_arrays([pa.array(best, _prediction_type(predictor)), nested(chances)], ["r0", "r1"])


def _prediction_type(predictor: Predictor) -> pa.DataType:
    layout = predictor.fitted.layout
    if layout.target is None or layout.target not in layout.outputs:
        raise SparkfeatError(
            "Scorer needs one label a row, and this model has no label or a sequence of them. "
            "Call Predictor.predict inside mapInArrow."
        )
    if layout.target.task != "multiclass":
        return pa.float64()
    name = next(fit.statistics.types[0] for fit in predictor.fitted.fits if fit.feature.is_label)
    return pa.int64() if stem(name) == "uint" else arrow_type(name)
