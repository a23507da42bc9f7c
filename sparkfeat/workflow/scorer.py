"""The Spark stage that predicts."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.ml import Transformer
from pyspark.ml.util import MLWriter
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparkfeat.errors import SparkfeatError, some_text
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.plan import options_by_name
from sparkfeat.features.base import register
from sparkfeat.features.specs import classes_of
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.spark.event_joiner import EventJoiner, require_saveable, spark_tables
from sparkfeat.spark.misreadings import refuse_misreadings
from sparkfeat.spark.persistence import Stored, accessors, folder_param, param
from sparkfeat.spark.schema import column_types, readable_names
from sparkfeat.spark.tasks import cached_in_worker, task_monitor, with_code
from sparkfeat.spark.transform import require_new_columns, with_column
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.torch.lookup import explaining_derived
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.result_columns import result_types, score_columns
from sparkfeat.torch.runs import Network, read_run

# The fields of the temporary struct column that holds a task's results.
_PREDICTION = "r0"
_PROBABILITIES = "r1"


class Scorer(Transformer, Stored):
    """A Spark Transformer that adds a trained model's predictions. Every row and every input column is kept.

    A tower gives its vector as an array of floats. With several labels, a column is a struct with a field for each. A
    sequence of labels is refused. The driver and the executors need torch, and each Python worker loads the model
    once. A saved stage holds the folder's path, and not the weights.

    Args:
        runFolder: What `save_run` or `sparkfeat train` wrote. The driver and every executor must be able to read it.
        outputCol: The name of the column that gets what `Predictor.predict` gives.
        probabilityCol: The name of a further column, with an array of each class's probability in the order of
            `Predictor.classes`. None adds no such column.
        network: For a network that the run cannot build again, a class, function or instance as in `Predictor.load`.
            It is code, so a saved stage does not hold it: call `setNetwork` after `load`.
        tables: For a run with features over time, their tables as in `EventJoiner`, less those of the outcomes. The
            rows then need only the keys, the time and their own columns, and come back in no fixed order. The stage
            can be saved if each table is a path or a name.
        options: The options of `read_input` for each of those tables that needs some.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import TabularMLP, save_run
        >>> from sparkfeat.workflow import Scorer
        >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
        >>> save_run("run", TabularMLP(fitted), fitted)
        >>> scored = Scorer("run", probabilityCol="probability").transform(spark.sql("SELECT 'a' AS shop"))
        >>> scored.dtypes
        [('shop', 'string'), ('prediction', 'double'), ('probability', 'array<double>')]
    """

    __module__ = "sparkfeat.workflow"

    runFolder = folder_param("runFolder", "the folder of a trained run")
    outputCol = param("outputCol", "the column of predictions", lambda name: some_text("outputCol", name))
    probabilityCol = param("probabilityCol", "the column of probabilities", lambda v: some_text("probabilityCol", v))
    tables = param("tables", "the data of each table of the run's features over time, by its name", spark_tables)
    options = param("options", "the reading options of each table, by its name", options_by_name)
    getRunFolder, setRunFolder = accessors("runFolder")
    getOutputCol, setOutputCol = accessors("outputCol")
    getProbabilityCol, setProbabilityCol = accessors("probabilityCol")
    getTables, setTables = accessors("tables")
    getOptions, setOptions = accessors("options")

    def __init__(
        self,
        runFolder: PathLike | None = None,
        outputCol: str = "prediction",
        probabilityCol: str | None = None,
        network: Network | None = None,
        tables: Mapping[Any, Any] | None = None,
        options: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self._setDefault(outputCol="prediction")
        self._start(runFolder=runFolder, outputCol=outputCol, probabilityCol=probabilityCol)
        self._start(tables=tables, options=options)
        self._network = network

    def setNetwork(self, network: Network | None) -> Self:
        """Gives the stage the code of a network of your own, which a saved stage does not hold.

        Args:
            network: A class or function that builds the network from the fitted features, or an instance of the
                saved shape. None leaves it to the run.

        Returns:
            This stage.

        Example:
            >>> from torch import nn
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding, save_run
            >>> from sparkfeat.workflow import Scorer
            >>> def build(fitted):
            ...     embed = FeatureEmbedding(fitted)
            ...     return nn.Sequential(embed, nn.Linear(embed.output_dim, 1))
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> save_run("run", build(fitted), fitted)
            >>> Scorer("run").setNetwork(build).transform(spark.sql("SELECT 'a' AS shop")).columns
            ['shop', 'prediction']
        """
        self._network = network
        return self

    def write(self) -> MLWriter:
        require_saveable(self.getTables() if self.isSet("tables") else {}, "A Scorer")
        return super().write()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        folder = locate(self._require("runFolder"))
        with_probabilities = self.isSet("probabilityCol")
        outputs = {_PREDICTION: self.getOutputCol()}
        if with_probabilities:
            outputs[_PROBABILITIES] = self.getProbabilityCol()
        network = cloudpickle.dumps(self._network)
        predictor, digest = _load(folder, network)  # On the driver too, so that a bad run is refused before any job.
        kinds = classes_of(predictor.fitted.features)
        model = _Model(folder, digest, network, with_probabilities, with_code(sorted(kinds, key=str), kinds))
        dataset, derived = self._joined(dataset, predictor.events)
        inputs = predictor.fitted._inputs
        present = inputs._names_among(readable_names(dataset))
        names = {name: present.get(name, name) for name in inputs._input_columns}
        with explaining_derived(predictor._derived, "give tables= to the Scorer, or put an EventJoiner before it"):
            types = column_types(dataset, list(names.values()))
        inputs._check({name: types[own] for name, own in names.items()})
        refuse_misreadings(dataset, inputs, names)
        require_new_columns(dataset, list(outputs.values()))

        fields = zip(outputs, result_types(predictor, with_probabilities), strict=True)
        type_ = from_arrow_type(pa.struct(list(fields)), prefer_timestamp_ntz=True)
        struct = f"scored_{uuid.uuid4().hex}"
        score = partial(model.score, task_monitor(inputs, dataset))
        scored = with_column(dataset, list(names.values()), T.StructField(struct, type_), score)
        columns = [F.col(struct)[field].alias(name) for field, name in outputs.items()]
        return scored.select("*", *columns).drop(struct, *derived)

    def _joined(self, dataset: DataFrame, events: EventFeatures | None) -> tuple[DataFrame, list[str]]:
        """The rows with the features over time that `tables` give, and the names of those columns."""
        if not self.isSet("tables"):
            if self.isSet("options"):
                raise SparkfeatError("options say how to read the tables, but the Scorer has none. Give tables=.")
            return dataset, []
        if events is None or events.outcomes == events.columns:
            raise SparkfeatError(
                f"The model in {self.getRunFolder()} reads no features over time, so it needs no tables. Leave "
                "tables= out, or give events= to train or save_run."
            )
        served = events._without_outcomes
        options = events._plan.options_of_tables(self.getOptions() if self.isSet("options") else None)
        unread = {table.name for table in events.tables} - {table.name for table in served.tables}
        options = {name: own for name, own in options.items() if name not in unread}
        return EventJoiner(served, self.getTables(), options).transform(dataset), served.columns


def _load(folder: Location, pickled_network: bytes) -> tuple[Predictor, str]:
    """The predictor, and the digest of its model."""
    run = read_run(folder, cloudpickle.loads(pickled_network))
    return Predictor(run.network, run.fitted, events=run.events), run.digest


@dataclass(frozen=True)
class _Model:
    """What a task needs to find its predictor. A Python worker loads it once, and keeps it from task to task."""

    folder: Location
    digest: str
    network: bytes  # A pickle that is never stored. It travels with the task, as all of a task's code does.
    with_probabilities: bool
    kinds: bytes  # The features' classes. A new worker knows only the built-in ones.

    def load(self) -> Predictor:
        for kind in cloudpickle.loads(self.kinds):
            register(kind)
        predictor, digest = _load(self.folder, self.network)
        if digest != self.digest:
            raise SparkfeatError(f"The model in {self.folder} has changed since transform was called. Call it again.")
        return predictor

    def score(self, monitor: SkewMonitor, columns: Sequence[pa.Array]) -> pa.StructArray:
        """Predicts for some rows in a Python worker."""
        code_digest = hashlib.sha256(self.network + self.kinds).hexdigest()
        predictor = cached_in_worker((str(self.folder), self.digest, code_digest), self.load)
        predictor._monitor = monitor
        rows = dict(zip(predictor.fitted._inputs._input_columns, columns, strict=True))
        fields = score_columns(predictor, rows, self.with_probabilities)
        return pa.StructArray.from_arrays(fields, [_PREDICTION, _PROBABILITIES][: len(fields)])
