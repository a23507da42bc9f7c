"""What MLflow calls to load a model and to predict with it."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.types import DataType

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.numbers import as_float32
from sparkfeat.columns.types import element, is_list, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.features.recipes import Bin
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.documents import Format, read_stored
from sparkfeat.mlflow.importing import ModelCode
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.scoring import score_columns

FORMAT = Format("sparkfeat.mlflow", 1)
DOCUMENT = "serving.json"

_ZONELESS = r"[T ][\d:.]+$"
_UTC = re.compile(r"(Etc/)?(UTC|UCT|UT|GMT|Greenwich|Universal|Zulu|Z|[+-]0)([+-]?0*(:00)*)")
_ZONE_SETTING = "spark.sql.session.timeZone"
_LOST_NULL = "<NA>"


def load_pyfunc(folder: str) -> "ServedModel":
    """`folder` is `data/run` in the model's folder."""
    path = Path(folder, DOCUMENT)
    document = FORMAT.parse(read_stored(path, "sparkfeat.mlflow.save_model"), path)
    root = Path(folder).absolute().parents[1]
    code = ModelCode(root / "code")
    with code.own_kinds():
        for module in document["modules"]:  # They declare kinds.
            code.resolve(module)
        network = code.resolve(document["network"]) if document["network"] else None
        predictor = Predictor.load(folder, network)
    columns = Model.load(root).get_input_schema() or []
    cast_to_text = [column.name for column in columns if column.type == DataType.string]
    return ServedModel(predictor, document["probabilities"], cast_to_text)


class ServedModel:
    """Gives the predictor the rows as they were before MLflow and Spark converted them, or refuses them.

    Args:
        cast_to_text: The columns that have the type `string` in the signature, as in a model from before 0.2.
    """

    def __init__(self, predictor: Predictor, gives_probabilities: bool, cast_to_text: Sequence[str]) -> None:
        self._predictor = predictor
        self._gives_probabilities = gives_probabilities
        inputs = predictor.fitted.inputs
        self._zoned_columns = [name for name, type_ in inputs.source_types.items() if element(type_) == "timestamp"]
        self._columns_with_null_texts = [own.column for own in inputs.fitted_null_texts]
        self._edges = _edges_that_float32_misses(inputs)
        with_such_text = {name for fit in inputs.fits if _saw_lost_null(fit) for name in fit.feature.columns}
        self._cast_to_text = [name for name in cast_to_text if name not in with_such_text]

    def get_raw_model(self) -> Predictor:
        return self._predictor

    def predict(self, data: pd.DataFrame) -> Any:
        """An array as `Predictor` gives it, or for several labels a DataFrame with a column for each."""
        try:
            results = score_columns(self._predictor, self._restored(data), self._gives_probabilities)[-1]
        except SparkfeatError as error:  # The scoring server shows the message of no other class of error.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if pa.types.is_struct(results.type):
            columns = map(_as_numpy, results.flatten())
            return pd.DataFrame({field.name: list(values) for field, values in zip(results.type, columns, strict=True)})
        return _as_numpy(results)

    def _restored(self, data: pd.DataFrame) -> Any:
        for name in self._cast_to_text:
            if data[name].isin([_LOST_NULL]).any():
                raise SparkfeatError(
                    f"Column {name!r} holds the text {_LOST_NULL!r}, which MLflow makes of a null in an Arrow-backed "
                    "column. Give the column as objects with None, or save the model again."
                )
        restored = {}
        for name in self._zoned_columns:
            restored[name] = _with_zone(as_array(data[name], name), name)
        for name, edges in self._edges.items():
            restored[name] = _back_on_edges(data[name], edges)
        # MLflow makes a frame of every request, so its nulls are no sign that pandas has read a file.
        for name in self._columns_with_null_texts:
            restored.setdefault(name, as_array(data[name], name))
        return dict(data.items()) | restored if restored else data


def _saw_lost_null(fit: Fit) -> bool:
    """Whether that text was a value in the fit."""
    return _LOST_NULL in (*fit.statistics.count_summary.null_texts, *fit.statistics.null_texts.values())


def _with_zone(values: pa.Array, name: str) -> pa.Array:
    """`spark_udf` gives timestamps on the session's clock and with no zone.

    Only UTC can be put back: with daylight saving, one hour of a year is on the clock twice.
    """
    type_ = type_name(values.type)
    if type_ == "string" and pc.any(pc.match_substring_regex(values, _ZONELESS)).as_py():
        raise SparkfeatError(
            f"Column {name!r} was fitted on times with a zone, but has text with none. Add the zone, as in "
            "2024-07-01T16:00:00Z. With spark_udf, give it date_format(column, \"yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX\")."
        )
    task = sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None
    if element(type_) != "timestamp_ntz" or task is None:
        return values
    zone = task.getLocalProperty(_ZONE_SETTING) or _zone_of_worker() or "unknown"
    if not _UTC.fullmatch(zone):
        raise SparkfeatError(
            f"Column {name!r} comes from Spark without its zone, which is {zone}. "
            f"Set {_ZONE_SETTING} to UTC, or use sparkfeat.workflow.Scorer."
        )
    return values.cast(_in_utc(values.type))


def _zone_of_worker() -> str | None:
    """The zone to which Spark's Python worker converts timestamps.

    A task's properties have the session's zone only if it was set. Otherwise it is that of the driver's JVM, which
    need not be this machine's. The worker is told it, but keeps it in a local variable further up the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") == "pyspark":
            of_settings = getattr(frame.f_locals.get("runner_conf"), "timezone", None)
            zone = of_settings or getattr(frame.f_locals.get("serializer"), "_timezone", None)  # As in Spark 3.5.
            if isinstance(zone, str):
                return zone
        frame = frame.f_back
    return None


def _in_utc(type_: pa.DataType) -> pa.DataType:
    return pa.large_list(_in_utc(type_.value_type)) if is_list(type_) else pa.timestamp(type_.unit, "UTC")


def _edges_that_float32_misses(fitted: FittedFeatures) -> dict[str, np.ndarray]:
    """For each column of true doubles, the edges of its bins that are lower in float32, in ascending order."""
    edges: dict[str, np.ndarray] = {}
    for fit in fitted.fits:
        recipe = fit.recipe if fit.statistics.types[0] == "float64" else None
        if not isinstance(recipe, Bin):
            continue
        quantiles = np.array(fit.statistics.distributions[0].grid)
        if (as_float32(quantiles) != quantiles).any():  # Otherwise the fit saw widened values too.
            rounded = as_float32(recipe.edges)
            missed = recipe.edges[(rounded < recipe.edges) & (rounded % 1 != 0)]
            edges[recipe.column] = np.union1d(edges.get(recipe.column, []), missed)
    return {name: missed for name, missed in edges.items() if len(missed)}


def _back_on_edges(values: pd.Series, edges: np.ndarray) -> pd.Series:
    """MLflow widens the float32 0.7 to 0.699999988, which would fall below the edge 0.7. `Predictor` sees its type."""
    widened = values.isin(as_float32(edges))
    if not widened.any():
        return values
    restored = values.astype(np.float64)
    restored[widened] = edges[np.searchsorted(as_float32(edges), restored[widened], "right") - 1]
    return restored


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
