"""From the scores of each batch to the predictions and probabilities of all rows."""

import math
from typing import NamedTuple

import numpy as np

from sparkfeat.batch.outputs import Target
from sparkfeat.batch.padding import MAX_PADDING_BYTES
from sparkfeat.errors import SparkfeatError

NO_LABEL = ""  # What stands for a label's name in the results of a network that has none.


class Result(NamedTuple):
    """What a network gave for one label."""

    prediction: np.ndarray
    probabilities: np.ndarray | None


def result_of(scores: np.ndarray, target: Target | None, with_probabilities: bool) -> Result:
    """The prediction of a multiclass label is still the number of its class."""
    if target is None or not target.classes:
        return Result(scores, None)
    prediction = target.likeliest(scores) if target.task == "multiclass" else scores
    if not with_probabilities:
        return Result(prediction, None)
    return Result(prediction, np.stack([1 - scores, scores], axis=-1) if target.task == "binary" else scores)


def require_finite(scores: np.ndarray, rows_before: int) -> None:
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        index = tuple(np.argwhere(~is_finite)[0])
        raise SparkfeatError(
            f"The network gave {scores[index]} for row {rows_before + index[0]}. "
            "Check that row for an extreme number, and the weights for NaN."
        )


def concatenate(parts: list[np.ndarray]) -> np.ndarray:
    """Joins the outputs of the batches. Outputs with an axis of steps are padded with zeros to the longest."""
    if len(parts) == 1:
        return parts[0]
    row_shape = np.max([part.shape[1:] for part in parts], axis=0)
    shape = (sum(map(len, parts)), *row_shape)
    padding = math.prod(shape) - sum(part.size for part in parts)
    if padding * parts[0].itemsize > MAX_PADDING_BYTES:
        raise SparkfeatError(
            f"The outputs for each step would have the shape {list(map(int, shape))}, with over "
            f"{MAX_PADDING_BYTES >> 20:,} MiB of padding. Predict the long rows by themselves, or set max_length."
        )
    joined = np.zeros(shape, parts[0].dtype)
    start = 0
    for part in parts:
        rows = slice(start, start + len(part))
        other_axes = [slice(size) for size in part.shape[1:]]
        joined[(rows, *other_axes)] = part
        start += len(part)
    return joined
