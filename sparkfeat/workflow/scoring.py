"""A predictor's results as Arrow columns, for `Scorer` and the predict job."""

from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import nested
from sparkfeat.columns.types import arrow_type, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.torch.predictor import Predictor


def score_columns(predictor: Predictor, rows: Any, with_probabilities: bool) -> list[pa.Array]:
    """The predictions, and then each class's probability if that is asked for. The network runs once."""
    type_ = prediction_type(predictor.fitted)
    if not with_probabilities:
        return [pa.array(predictor.predict(rows), type_)]
    probabilities = predictor.probabilities(rows)
    target = predictor.fitted.layout.target
    is_binary = target is not None and target.task == "binary"
    predictions = probabilities[:, 1] if is_binary else predictor.classes[probabilities.argmax(1)]
    return [pa.array(predictions, type_), nested(probabilities)]


def prediction_type(fitted: FittedFeatures) -> pa.DataType:
    """The label's own type for a multiclass label, and float64 for any other."""
    layout = fitted.layout
    if layout.target is None or layout.target not in layout.outputs:
        raise SparkfeatError(
            "Scorer needs one label a row, and this model has no label or a sequence of them. "
            "Call Predictor.predict inside mapInArrow."
        )
    if layout.target.task != "multiclass":
        return pa.float64()
    label = next(fit for fit in fitted.fits if fit.feature.is_label)
    label_type = label.statistics.types[0]
    return pa.int64() if stem(label_type) == "uint" else arrow_type(label_type)  # Spark has no unsigned integers.
