"""Encodes a request of one row, in the way that is quickest for each of its values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkfeat.batch.layout import X_CAT, X_NUM, Layout
from sparkfeat.batch.outputs import Ids, Numbers
from sparkfeat.columns.arrays import as_array
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.recipes import Bin, LookUp, Scale
from sparkfeat.fitted import scalars
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.io.text.stored import StoredReading

Row = Mapping[str, Any]
# Encodes one feature from Arrow columns, as a batch of any size is.
ArrayEncoder = Callable[[Fit, dict[str, Any], SkewMonitor], list[Encoded]]

_REMEMBERED_LABELS = 64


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
    encode_id: scalars.IdEncoder | None = None
    encode_number: scalars.NumberEncoder | None = None


class RowEncoder:
    """It gives the batch that the work on arrays gives, and the same warnings. Threads may share it."""

    def __init__(self, fits: Sequence[Fit], layout: Layout, reading: StoredReading | None) -> None:
        self._layout = layout
        self._steps: list[_Step] = []
        self._others: list[Fit] = []  # Sequences, labels and the weight, which have batch keys of their own.
        for fit in fits:
            if all(isinstance(output, Ids | Numbers) for output in fit.feature.outputs(fit)):
                self._steps.append(_step_of(fit, reading))
            else:
                self._others.append(fit)
        outputs = [output for fit in self._others for output in fit.feature.outputs(fit)]
        self._others_layout = Layout(outputs, layout.names_labels)
        is_plain = not any(fit.feature.is_input for fit in self._others)
        self._label_columns = [fit.feature.columns[0] for fit in self._others] if is_plain else None
        self._labels: dict[tuple[Any, ...], dict[str, np.ndarray]] = {}

    def encode(self, row: Row, monitor: SkewMonitor, encode_arrays: ArrayEncoder) -> dict[str, np.ndarray]:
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

    def _other_keys(self, row: Row, monitor: SkewMonitor, encode_arrays: ArrayEncoder) -> dict[str, np.ndarray]:
        """Labels have few values as a rule, so their arrays are remembered."""
        values = [row[column] for column in self._label_columns or ()]
        is_remembered = bool(values) and all(type(value) in (int, str, bool) for value in values)
        key = (*values, *map(type, values)) if is_remembered else ()
        batch = self._labels.get(key)
        if batch is None:
            encoded = [output for fit in self._others for output in encode_arrays(fit, _arrays(fit, row, {}), monitor)]
            rows = self._others_layout.collect(encoded)
            batch = self._others_layout.stack(rows) | self._others_layout.pad(rows)
            if is_remembered and len(self._labels) < _REMEMBERED_LABELS:
                self._labels[key] = batch
        return {name: array.copy() for name, array in batch.items()}


def _step_of(fit: Fit, reading: StoredReading | None) -> _Step:
    recipe, column = fit.recipe, fit.feature.columns[0]
    if isinstance(recipe, LookUp):
        encode = scalars.key_encoder(recipe, fit.statistics.types[0])
        if reading and column in reading.trimmed_columns:
            return _Step(fit, column, lambda value: None if reading.may_change(value) else encode(value))
        return _Step(fit, column, encode)
    if isinstance(recipe, Bin):
        return _Step(fit, column, scalars.bin_encoder(recipe))
    if isinstance(recipe, Scale) and not recipe.is_array:
        return _Step(fit, column, encode_number=scalars.number_encoder(recipe))
    return _Step(fit, column)


def _arrays(fit: Fit, row: Row, made: dict[str, Any]) -> dict[str, Any]:
    """`made` has the arrays that earlier features asked for, and gains this one's."""
    for column in fit.feature.columns:
        if column not in made:
            made[column] = as_array([row[column]], column)
    return {column: made[column] for column in fit.feature.columns}
