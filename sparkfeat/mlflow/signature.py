"""The signature of a model, and an example of its input."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import AnyType, Array

from sparkfeat.columns.types import family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.features.needs import key_columns
from sparkfeat.features.recipes import LookUp, ReadClock
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.scoring import result_types

_EXAMPLES = {"text": "text", "number": 0, "bool": False, "time": "2024-07-01T16:00:00"}


def signature_of(predictor: Predictor, probabilities: bool) -> ModelSignature:
    fitted = predictor.fitted.inputs
    keys = key_columns(fitted.features)
    inputs = [ColSpec(_input_type(fitted.source_types[name], name in keys), name) for name in fitted.input_columns]
    result = result_types(predictor, probabilities)[-1]
    fields = result if pa.types.is_struct(result) else [pa.field("prediction", result)]
    outputs = [ColSpec(_output_type(field.type), field.name) for field in fields]
    return ModelSignature(Schema(list(inputs)), Schema(list(outputs)))


def example_of(fitted: FittedFeatures) -> pd.DataFrame:
    """One row, with the commonest value of each vocabulary."""
    fitted = fitted.inputs
    row: dict[str, Any] = {name: _EXAMPLES.get(family(type_) or "") for name, type_ in fitted.source_types.items()}
    row |= {name: f"{row[name]}Z" for name, type_ in fitted.source_types.items() if type_ == "timestamp"}
    for fit in fitted.fits:
        recipe, type_ = fit.recipe, fit.statistics.types[0]
        if isinstance(recipe, LookUp) and len(recipe.vocabulary):
            [commonest] = recipe.vocabulary.values(np.zeros(1, np.int64), type_)
            row[recipe.column] = commonest if isinstance(commonest, int) else str(commonest)
        elif isinstance(recipe, ReadClock) and recipe.unit is None and type_ == "string":
            row[recipe.column] = _time_for(fit)
    floats = [name for name, type_ in fitted.source_types.items() if stem(type_) == "float" and row[name] == 0]
    return pd.DataFrame([row | dict.fromkeys(floats, 0.0)])


def _time_for(fit: Fit) -> str:
    """A time with a zone, unless the fitted texts had none."""
    zoneless = str(_EXAMPLES["time"])
    try:
        fit.feature.encode(fit, pa.array([f"{zoneless}Z"]))
    except SparkfeatError:
        return zoneless
    return f"{zoneless}Z"


def _input_type(fitted_type: str, is_key: bool) -> DataType | AnyType:
    """MLflow's `long` refuses the floats that a null makes of ids, and its `string` makes text of an Arrow null.

    So the features check such a column themselves, as they do times and lists.
    """
    return DataType.double if stem(fitted_type) == "float" and not is_key else AnyType()


def _output_type(type_: pa.DataType) -> Any:
    if pa.types.is_list(type_):
        return Array(_output_type(type_.value_type))
    if pa.types.is_floating(type_):
        return DataType.float if pa.types.is_float32(type_) else DataType.double
    if pa.types.is_integer(type_):
        return DataType.long
    return DataType.boolean if pa.types.is_boolean(type_) else DataType.string
