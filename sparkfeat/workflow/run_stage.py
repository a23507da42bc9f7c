"""What `Scorer` and `Recommender` have in common: a saved run, loaded by each Python worker, adds columns to rows."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
from sparkfeat.storage.paths import Location, locate
from sparkfeat.torch.lookup import Columns, explaining_derived
from sparkfeat.torch.predictor import Predictor

_Load = Callable[..., tuple[Any, str]]  # From a folder and further arguments to the model and its digest.


@dataclass(frozen=True)
class WorkerRun:
    """What a task needs to find its model. A Python worker loads it once, and keeps it from task to task."""

    folder: Location
    digest: str
    loading: (
        bytes  # A `_Load` with its arguments. This pickle is never stored: it travels as all of a task's code does.
    )
    kinds: bytes  # The features' classes. A new worker knows only the built-in ones.

    def model(self) -> Any:
        code_digest = hashlib.sha256(self.loading + self.kinds).hexdigest()
        return cached_in_worker((str(self.folder), self.digest, code_digest), self._load)

    def _load(self) -> Any:
        for kind in cloudpickle.loads(self.kinds):
            register(kind)
        model, digest = _loaded(self.folder, self.loading)
        if digest != self.digest:
            raise SparkfeatError(f"The model in {self.folder} has changed since transform was called. Call it again.")
        return model


def _loaded(folder: Location, loading: bytes) -> tuple[Any, str]:
    load, arguments = cloudpickle.loads(loading)
    return load(folder, *arguments)


class RunStage(Transformer, Stored):
    """A Transformer that keeps every row and column, and adds what the model of a run computes."""

    _WRITERS: str  # The functions that write such a run, for messages.

    runFolder = folder_param("runFolder", "the folder of a trained run")
    outputCol = param("outputCol", "the column of results", lambda name: some_text("outputCol", name))
    tables = param("tables", "the data of each table of the run's features over time, by its name", spark_tables)
    options = param("options", "the reading options of each table, by its name", options_by_name)
    getRunFolder, setRunFolder = accessors("runFolder")
    getOutputCol, setOutputCol = accessors("outputCol")
    getTables, setTables = accessors("tables")
    getOptions, setOptions = accessors("options")

    def write(self) -> MLWriter:
        require_saveable(self.getTables() if self.isSet("tables") else {}, f"A {type(self).__name__}")
        return super().write()

    def _open(self, load: _Load, *arguments: Any) -> tuple[Any, WorkerRun]:
        """Loads the model on the driver too, so that a bad run is refused before any job."""
        folder = locate(self._require("runFolder"))
        loading = cloudpickle.dumps((load, arguments))
        model, digest = _loaded(folder, loading)
        kinds = classes_of(model.fitted.features)
        return model, WorkerRun(folder, digest, loading, with_code(sorted(kinds, key=str), kinds))

    def _with_results(
        self,
        dataset: DataFrame,
        predictor: Predictor,
        more: Sequence[str],
        outputs: Sequence[tuple[str, pa.DataType]],
        compute: Callable[[SkewMonitor, Columns], list[pa.Array]],
        check: Callable[[dict[str, str]], None] | None = None,
    ) -> DataFrame:
        """Joins the features over time, checks the columns, and adds the outputs.

        Args:
            predictor: Its inputs are read.
            more: The further columns that are read.
            outputs: The name and the type of each column to add.
            compute: It runs in a Python worker, and gives those columns for some rows.
            check: It gets the type of each column that is read, and may refuse them.
        """
        dataset, derived = self._joined(dataset, predictor.events)
        inputs = predictor._inputs
        present = inputs._names_among(readable_names(dataset))
        names = {name: present.get(name, name) for name in [*inputs._input_columns, *more]}
        over_time = [*predictor._derived, *(predictor.events.columns if predictor.events else [])]
        with explaining_derived(
            over_time, f"give tables= to the {type(self).__name__}, or put an EventJoiner before it"
        ):
            types_in_dataset = column_types(dataset, list(names.values()))
        types = {name: types_in_dataset[own] for name, own in names.items()}
        inputs._check(types)
        if check:
            check(types)
        refuse_misreadings(dataset, inputs, names)
        require_new_columns(dataset, [name for name, _ in outputs])

        monitor = task_monitor(inputs, dataset)
        fields = [pa.field(f"r{number}", type_) for number, (_, type_) in enumerate(outputs)]

        def compute_struct(columns: Sequence[pa.Array]) -> pa.StructArray:
            results = compute(monitor, dict(zip(names, columns, strict=True)))
            return pa.StructArray.from_arrays(results, [field.name for field in fields])

        struct = T.StructField(
            f"results_{uuid.uuid4().hex}", from_arrow_type(pa.struct(fields), prefer_timestamp_ntz=True)
        )
        computed = with_column(dataset, list(names.values()), struct, compute_struct)
        added = [F.col(struct.name)[field.name].alias(name) for field, (name, _) in zip(fields, outputs, strict=True)]
        return computed.select("*", *added).drop(struct.name, *derived)

    def _joined(self, dataset: DataFrame, events: EventFeatures | None) -> tuple[DataFrame, list[str]]:
        """The rows with the features over time that `tables` give, and the names of those columns."""
        if not self.isSet("tables"):
            if self.isSet("options"):
                raise SparkfeatError(
                    f"options say how to read the tables, but the {type(self).__name__} has none. Give tables=."
                )
            return dataset, []
        if events is None or events.outcomes == events.columns:
            raise SparkfeatError(
                f"The model in {self.getRunFolder()} reads no features over time, so it needs no tables. Leave "
                f"tables= out, or give events= to {self._WRITERS}."
            )
        served = events._without_outcomes
        options = events._plan.options_of_tables(self.getOptions() if self.isSet("options") else None)
        unread = {table.name for table in events.tables} - {table.name for table in served.tables}
        options = {name: own for name, own in options.items() if name not in unread}
        return EventJoiner(served, self.getTables(), options).transform(dataset), served.columns
