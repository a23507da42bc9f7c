"""The recipes that bin and scale numbers. Like `encode`, they work in float64."""

import numpy as np

from sparkfeat.columns.numbers import FLOAT32_MAX
from sparkfeat.features.recipes import NORMAL_SCORES, NORMAL_SHARES, Bin, Scale
from sparkfeat.graph.builder import BOOL, DOUBLE, FLOAT, Value
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID, NULL_ID


def bin_ids(recipe: Bin, numbers: Value) -> Value:
    numbers = _as_float32(numbers) if recipe.rounds_to_float32 else numbers
    return numbers.apply("IsNaN", gives=BOOL).where(NULL_ID, numbers.count_up_to(recipe.edges) + FIRST_UNKNOWN_ID)


def scaled(recipe: Scale, numbers: Value) -> list[Value]:
    """From float64 [n, width] to float32 of that shape, and the flags."""
    numbers = _as_float32(numbers) if recipe.rounds_to_float32 else numbers
    is_finite = numbers.apply("Abs") < np.inf
    if recipe.clip:
        numbers = numbers.clip(*recipe.clip)
    if recipe.log:
        numbers = numbers.apply("Sign") * _log1p(numbers.apply("Abs"))
    numbers = (is_finite.where(numbers, recipe.fill) - recipe.centre) / recipe.spread
    if recipe.knots:
        columns = [numbers.apply("Gather", position, axis=1) for position in range(len(recipe.knots))]
        shares = [_interpolated(column, *np.array(knots)) for column, knots in zip(columns, recipe.knots, strict=True)]
        scores = [numbers.graph.shared("normal", _normal_scores, share, DOUBLE) for share in shares]
        numbers = numbers.graph.concat([score.column() for score in scores], axis=1)
    is_too_large = numbers.apply("Abs") > FLOAT32_MAX
    numbers.graph.refuse(is_too_large, f"Column {recipe.column!r} is too large for float32 once scaled. Clip it")
    encoded = numbers.cast(FLOAT)
    return [encoded, (~is_finite).cast(FLOAT)] if recipe.missing_flag else [encoded]


def _as_float32(numbers: Value) -> Value:
    rounded = numbers.cast(FLOAT).cast(DOUBLE)
    return (rounded.apply("Abs") < np.inf).where(rounded, numbers)


def _log1p(numbers: Value) -> Value:
    """ONNX has only a plain logarithm. The factor makes up for what the sum rounds away."""
    above_one = numbers + 1
    return above_one.equals(1).where(numbers, above_one.apply("Log") * (numbers / (above_one - 1)))


def _normal_scores(shares: Value) -> Value:
    return _interpolated(shares, NORMAL_SHARES, NORMAL_SCORES)


def _interpolated(numbers: Value, xs: np.ndarray, ys: np.ndarray) -> Value:
    """As `np.interp`."""
    numbers = numbers.clip(xs[0], xs[-1])
    places = numbers.count_up_to(xs) - 1
    widths, rises = np.append(np.diff(xs), 1), np.append(np.diff(ys), 0)
    return places.look_up(ys) + (numbers - places.look_up(xs)) / places.look_up(widths) * places.look_up(rises)
