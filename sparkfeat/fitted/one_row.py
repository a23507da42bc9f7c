"""Encodes a request of one row in plain Python, since to set up work on arrays costs a hundred times the work itself.

A feature whose recipe is a look-up, a binning or a scaling gets a function of one value. That function takes only
ordinary values. For any other it gives None, and the kind's own `encode` then gets an array of one row.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.keys import hash_one, may_have_plainer_spelling
from sparkfeat.columns.numbers import FLOAT32_MAX
from sparkfeat.columns.text import compose
from sparkfeat.columns.types import family
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.outputs import Ids, Numbers
from sparkfeat.features.recipes import NORMAL_SCORES, NORMAL_SHARES, Bin, LookUp, Scale
from sparkfeat.features.sequence import LengthCheck
from sparkfeat.fitted.layout import X_CAT, X_NUM, Layout
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.fitted.reading import ColumnReader
from sparkfeat.vocabulary.memory import ABSENT, FIRST_UNKNOWN_ID, NULL_ID

Row = Mapping[str, Any]
# Encodes one feature from Arrow columns, as a batch of any size is.
_ArrayEncoder = Callable[[Fit, dict[str, Any], SkewMonitor], list[Encoded]]
_IdEncoder = Callable[[Any], int | None]
_NumberEncoder = Callable[[Any], tuple[float, ...] | None]

_REMEMBERED_IDS = 4096  # For each feature. A dict of a whole vocabulary would take six times its memory.
_REMEMBERED_LENGTH = 128
_REMEMBERED_LABELS = 64
_EXACT_INTEGERS = 2**53


def only_row(data: Any) -> Row | None:
    """The row, if the data is a list of one dict or a dict of lists of one value."""
    if type(data) is list:
        return data[0] if len(data) == 1 and type(data[0]) is dict else None
    if type(data) is dict and all(type(values) is list and len(values) == 1 for values in data.values()):
        return {name: values[0] for name, values in data.items()}
    return None


class _Step(NamedTuple):
    fit: Fit
    column: str
    encode_id: _IdEncoder | None = None
    encode_number: _NumberEncoder | None = None


class RowEncoder:
    """It gives the batch that the work on arrays gives, and the same warnings. Threads may share it."""

    def __init__(
        self, fits: Sequence[Fit], layout: Layout, reader: ColumnReader | None, length_check: LengthCheck
    ) -> None:
        self._layout = layout
        self._length_check = length_check
        self._steps: list[_Step] = []
        self._others: list[Fit] = []  # Sequences, labels and the weight, which have batch keys of their own.
        for fit in fits:
            if all(isinstance(output, Ids | Numbers) for output in fit._outputs):
                step = _step_of(fit, reader)
                self._steps.append(_leaving(reader.null_numbers, step) if reader and reader.null_numbers else step)
            else:
                self._others.append(fit)
        outputs = [output for fit in self._others for output in fit._outputs]
        self._others_layout = Layout(outputs, layout.names_labels, layout.reused_ids)
        is_plain = not any(fit.feature._is_input for fit in self._others)
        self._label_columns = [fit.feature.columns[0] for fit in self._others] if is_plain else None
        self._labels: dict[tuple[Any, ...], dict[str, np.ndarray]] = {}

    def encode(self, row: Row, monitor: SkewMonitor, encode_arrays: _ArrayEncoder) -> dict[str, np.ndarray]:
        """The row must have every column under its own name."""
        ids: list[int] = []
        numbers: list[float] = []
        arrays: dict[str, Any] = {}
        for fit, column, encode_id, encode_number in self._steps:
            value = row[column]
            id_ = encode_id(value) if encode_id else None
            if id_ is not None and monitor.count_value(fit, value, id_):
                ids.append(id_)
                continue
            scaled = encode_number(value) if encode_number else None
            if scaled is not None and monitor.count_value(fit, value):
                numbers += scaled
                continue
            for output in encode_arrays(fit, _arrays(fit, row, arrays), monitor):
                (ids if output.ndim == 1 else numbers).extend(output.ravel().tolist())

        batch = {}
        if ids:
            batch[X_CAT] = np.array([ids], np.int64)
        if numbers:
            batch[X_NUM] = np.array([numbers], np.float32)
        self._layout.mark(batch)
        return batch | self._other_keys(row, monitor, encode_arrays) if self._others else batch

    def _other_keys(self, row: Row, monitor: SkewMonitor, encode_arrays: _ArrayEncoder) -> dict[str, np.ndarray]:
        """Labels have few values as a rule, so their arrays are remembered."""
        values = [row[column] for column in self._label_columns or ()]
        is_remembered = bool(values) and all(type(value) in (int, str, bool) for value in values)
        key = (*values, *map(type, values)) if is_remembered else ()
        batch = self._labels.get(key)
        if batch is None:
            arrays: dict[str, Any] = {}
            inputs = {fit: _arrays(fit, row, arrays) for fit in self._others}
            self._length_check.require(arrays)
            encoded = [output for fit, columns in inputs.items() for output in encode_arrays(fit, columns, monitor)]
            rows = self._others_layout.collect(encoded)
            batch = self._others_layout.stack(rows) | self._others_layout.pad(rows)
            if not is_remembered or len(self._labels) >= _REMEMBERED_LABELS:
                return batch
            self._labels[key] = batch
        return {name: array.copy() for name, array in batch.items()}


def _step_of(fit: Fit, reader: ColumnReader | None) -> _Step:
    recipe, column = fit._recipe, fit.feature.columns[0]
    if fit.statistics.types[0] == "duration":
        return _Step(fit, column)
    if isinstance(recipe, LookUp):
        encode = _key_encoder(recipe, fit.statistics.types[0])
        if may_change := reader and reader.text_test(column):
            return _Step(fit, column, lambda value: None if type(value) is str and may_change(value) else encode(value))
        return _Step(fit, column, encode)
    if isinstance(recipe, Bin):
        return _Step(fit, column, _bin_encoder(recipe))
    if isinstance(recipe, Scale) and not recipe.is_array:
        return _Step(fit, column, encode_number=_number_encoder(recipe))
    return _Step(fit, column)


def _leaving(null_numbers: Sequence[float], step: _Step) -> _Step:
    """The step, which leaves these numbers to the work on arrays."""

    def guarded(encode: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
        if encode is None:
            return None
        return lambda value: None if isinstance(value, int | float) and value in null_numbers else encode(value)

    return step._replace(encode_id=guarded(step.encode_id), encode_number=guarded(step.encode_number))


def _arrays(fit: Fit, row: Row, made: dict[str, Any]) -> dict[str, Any]:
    """`made` has the arrays that earlier features asked for, and gains this one's."""
    for column in fit.feature.columns:
        if column not in made:
            made[column] = as_array([row[column]], column)
    return {column: made[column] for column in fit.feature.columns}


def _key_encoder(recipe: LookUp, fitted_type: str) -> _IdEncoder:
    """It takes None, and values of the Python type that the fitted column would give."""
    own_type: Any = {"text": str, "number": int, "bool": bool}.get(family(fitted_type) or "")
    remembered: dict[Any, int] = {}

    def encode(value: Any) -> int | None:
        if type(value) is not own_type:
            return NULL_ID if value is None else None
        id_ = remembered.get(value)
        if id_ is None:
            key = _key_of(compose(value) if recipe.composes and own_type is str else value)
            if key is None:
                return None
            id_ = _id_of(key, recipe, is_typed=own_type is not str)
            if len(remembered) >= _REMEMBERED_IDS:
                remembered.clear()
            if id_ is not None and len(key) <= _REMEMBERED_LENGTH:
                remembered[value] = id_
        return id_

    return encode


def _bin_encoder(recipe: Bin) -> _IdEncoder:
    edges = recipe.edges.tolist()

    def encode(value: Any) -> int | None:
        number = _number_of(value, recipe.rounds_to_float32)
        if number is None:
            return None
        return NULL_ID if math.isnan(number) else FIRST_UNKNOWN_ID + bisect.bisect_right(edges, number)

    return encode


def _number_encoder(recipe: Scale) -> _NumberEncoder:
    """For a column of single numbers. It gives the scaled number, and the flag if there is one."""
    (fill,), (centre,), (spread,) = recipe.fill, recipe.centre, recipe.spread
    low, high = recipe.clip or (None, None)
    knots = np.array(recipe.knots[0]) if recipe.knots else None

    def encode(value: Any) -> tuple[float, ...] | None:
        number = _number_of(value, recipe.rounds_to_float32)
        if number is None:
            return None
        is_missing = not math.isfinite(number)
        if is_missing:
            number = fill
        else:
            if low is not None and number < low:
                number = low
            if high is not None and number > high:
                number = high
            if recipe.log:  # NumPy's logarithm, since that of `math` can differ in the last digit.
                number = math.copysign(np.log1p(abs(number)), number)
        number = (number - centre) / spread
        if knots is not None:
            number = float(np.interp(np.interp(number, *knots), NORMAL_SHARES, NORMAL_SCORES))
        if abs(number) > FLOAT32_MAX:
            return None
        return (number, float(is_missing)) if recipe.missing_flag else (number,)

    return encode


def _key_of(value: str | int) -> bytes | None:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeError:
            return None
    return str(value).lower().encode() if -(2**63) <= value < 2**63 else None


def _id_of(key: bytes, recipe: LookUp, is_typed: bool) -> int | None:
    """As `Vocabulary.look_up`, but for an unknown key that would be respelled."""
    hash_ = hash_one(key)
    index = recipe.vocabulary.find_one(key, hash_)
    if index == ABSENT and not recipe.is_exact:
        if may_have_plainer_spelling(key):
            return None
        respelled, indices = recipe.vocabulary.respellings(is_typed)
        if len(indices) and (found := respelled.find_one(key, hash_)) != ABSENT:
            index = int(indices[found])
    return FIRST_UNKNOWN_ID + (hash_ % recipe.buckets if index == ABSENT else recipe.buckets + index)


def _number_of(value: Any, rounds_to_float32: bool) -> float | None:
    """NaN for null."""
    if type(value) is float:
        number = value
    elif value is None:
        return math.nan
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT_INTEGERS):
        number = float(value)
    else:
        return None
    if not rounds_to_float32:
        return number
    return None if abs(number) > FLOAT32_MAX else float(np.float32(number))
