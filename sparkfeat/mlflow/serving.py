"""What MLflow calls to load a model and to predict with it."""

import importlib
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.exceptions import MlflowException

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.types import element, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.io.documents import Format, read_stored
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.scoring import score_columns

FORMAT = Format("sparkfeat.mlflow", 1)
DOCUMENT = "serving.json"

_ZONELESS = r"[T ][\d:.]+$"
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")


def load_pyfunc(folder: str) -> "ServedModel":
    path = Path(folder, DOCUMENT)
    document = FORMAT.parse(read_stored(path, "sparkfeat.mlflow.save_model"), path)
    for module in document["modules"]:  # They declare kinds.
        importlib.import_module(module)
    network = pkgutil.resolve_name(document["network"]) if document["network"] else None
    return ServedModel(Predictor.load(folder, network), document["probabilities"])


class ServedModel:
    def __init__(self, predictor: Predictor, gives_probabilities: bool) -> None:
        self._predictor = predictor
        self._gives_probabilities = gives_probabilities
        types = predictor.fitted.inputs.source_types
        self._zoned_columns = [name for name, type_ in types.items() if element(type_) == "timestamp"]

    def get_raw_model(self) -> Predictor:
        return self._predictor

    def predict(self, data: pd.DataFrame) -> Any:
        """An array as `Predictor` gives it, or for several labels a DataFrame with a column for each."""
        try:
            for name in self._zoned_columns:
                self._check_zone(as_array(data[name], name), name)
            results = score_columns(self._predictor, data, self._gives_probabilities)[-1]
        except SparkfeatError as error:  # The scoring server shows the message of no other class of error.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if pa.types.is_struct(results.type):
            columns = map(_as_numpy, results.flatten())
            return pd.DataFrame({field.name: list(values) for field, values in zip(results.type, columns, strict=True)})
        return _as_numpy(results)

    def _check_zone(self, values: pa.Array, name: str) -> None:
        """`spark_udf` gives timestamps on the session's clock and with no zone. They would be taken for UTC."""
        type_ = type_name(values.type)
        if element(type_) == "timestamp_ntz" and (zone := _zone_of_spark_task()) not in (None, *_UTC):
            raise SparkfeatError(
                f"Column {name!r} comes from Spark without its zone, which is {zone}. "
                "Set spark.sql.session.timeZone to UTC, or use sparkfeat.workflow.Scorer."
            )
        if type_ == "string" and pc.any(pc.match_substring_regex(values, _ZONELESS)).as_py():
            self._predictor.monitor.report_once(
                f"zone {name}",
                f"Column {name!r} was fitted on times with a zone, but has text with none, which is taken as UTC. "
                "Add the zone. With spark_udf, set spark.sql.session.timeZone to UTC.",
            )


def _zone_of_spark_task() -> str | None:
    """The session's time zone, if this runs in a Spark task. It is the machine's unless it was set."""
    task = sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None
    if task is None:
        return None
    return task.getLocalProperty("spark.sql.session.timeZone") or time.tzname[-1]


def _as_numpy(values: pa.Array) -> Any:
    """[rows] or [rows, n]. Classes that are no numbers, booleans or text become text, as the signature says."""
    if pa.types.is_list(values.type):
        flat = values.flatten().to_numpy()
        return flat.reshape(len(values), len(flat) // max(len(values), 1))
    if pa.types.is_integer(values.type):
        values = values.cast(pa.int64())
    elif not pa.types.is_floating(values.type) and not pa.types.is_boolean(values.type):
        values = values.cast(pa.string())
    return values.to_numpy(zero_copy_only=False, writable=True)
