"""A predictor's results as Arrow columns, for `Scorer`, the predict job and MLflow."""

from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import nested
from sparkfeat.columns.types import arrow_type, element, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.torch.outputs import NO_LABEL
from sparkfeat.torch.predictor import Predictor

_PROBABILITIES = pa.list_(pa.float64())
_VECTOR = pa.list_(pa.float32())


def score_columns(predictor: Predictor, rows: Any, with_probabilities: bool) -> list[pa.Array]:
    """The predictions, and then each class's probability if that is asked for. The network runs once.

    With several labels, a column is a struct with a field for each.
    """
    types = _prediction_types(predictor)
    results = predictor._results(rows, with_probabilities)
    columns = [{name: _as_column(result.prediction, types[name]) for name, result in results.items()}]
    if with_probabilities:
        probabilities = {name: result.probabilities for name, result in results.items()}
        columns.append({name: nested(values) for name, values in probabilities.items() if values is not None})
    if predictor.fitted.layout.names_labels:
        return [pa.StructArray.from_arrays(list(column.values()), list(column)) for column in columns]
    return [column.popitem()[1] for column in columns]


def result_types(predictor: Predictor, with_probabilities: bool) -> list[pa.DataType]:
    """The types of `score_columns`. It refuses a model whose results fit no column."""
    layout = predictor.fitted.layout
    columns = [_prediction_types(predictor)]
    if with_probabilities:
        columns.append({name: _PROBABILITIES for name, target in layout.targets.items() if target.classes})
        if not columns[-1]:
            raise SparkfeatError("The model's label has no classes, so it has no probabilityCol. Leave that out.")
    return [pa.struct(types) if layout.names_labels else types.popitem()[1] for types in columns]


def _prediction_types(predictor: Predictor) -> dict[str, pa.DataType]:
    targets = predictor.fitted.layout.targets
    axes = 0 if targets else len(predictor._output_shape)
    if axes > 1 or any(target.per_step for target in targets.values()):
        raise SparkfeatError(
            "Scorer needs one label a row, or one vector, and so does MLflow. This model gives a sequence of them. "
            "Call Predictor.predict yourself: on Spark, inside mapInArrow."
        )
    if not targets:
        return {NO_LABEL: _VECTOR if axes else pa.float64()}
    types = {}
    for name, target in targets.items():
        if target.task == "multiclass":
            types[name] = _class_type(predictor.fitted, name)
        else:
            types[name] = _PROBABILITIES if target.task == "multilabel" else pa.float64()
    return types


def _class_type(fitted: FittedFeatures, name: str) -> pa.DataType:
    """The label's own type, or one that holds the values of every column that shares its vocabulary."""
    counting = fitted._label_fit(name)._counting
    names = {element(fit.statistics.types[0]) for fit in fitted.fits if fit._counting == counting} - {"null"}
    stems = set(map(stem, names))
    if len(names) == 1 and stems != {"uint"}:  # Spark has no unsigned integers.
        return arrow_type(names.pop())
    return pa.int64() if stems <= {"int", "uint"} else pa.string()


def _as_column(prediction: np.ndarray, type_: pa.DataType) -> pa.Array:
    if prediction.ndim > 1:
        return nested(prediction.astype(type_.value_type.to_pandas_dtype()))
    if type_ == pa.string():
        return pa.array([value if value is None else str(value) for value in prediction], type_)
    return pa.array(prediction, type_)
