"""Runs each fitted feature on its columns, for a batch of any size or for one row."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.columns.keys import read_keys, require_matching_zone
from sparkfeat.columns.spellings import typed_keys
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.columns.unicode import composed
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.checking import require_declared
from sparkfeat.features.registry import is_outside
from sparkfeat.fitted.ambiguity import NullTexts, NumberSpellings
from sparkfeat.fitted.leak_guard import LeakGuard
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.fitted.one_row import Row, RowEncoder
from sparkfeat.io.text.stored import StoredReading

Columns = Mapping[str, pa.Array]


class Encoder:
    """It needs every column of its features. It refuses values that cannot be read as the fitted ones were."""

    def __init__(
        self, fits: Sequence[Fit], layout: Layout, reading: StoredReading | None, null_texts: Sequence[NullTexts]
    ) -> None:
        self._fits = fits
        self._layout = layout
        self._reading = reading
        self._null_texts = null_texts
        self._composes = any(fit.composes for fit in fits)
        self._number_columns = {
            column
            for fit in fits
            for column, type_ in zip(fit.feature.columns, fit.statistics.types, strict=True)
            if family(type_) == "number" and fit.feature.fold_readings.get(column) == "key"
        }
        self._outputs_to_check = {fit: fit.feature.outputs(fit) for fit in fits if is_outside(type(fit.feature))}
        self._spellings = {fit: NumberSpellings(fit) for fit in fits if "string" in map(element, fit.statistics.types)}
        self._leak_guards = LeakGuard.of(fits)

    @property
    def targets(self) -> list[str]:
        """The targets of target encodings. Give them too where the rows have them, so that a leak can be noticed."""
        return list(dict.fromkeys(guard.target for guard in self._leak_guards))

    def encode_columns(self, columns: Columns, monitor: SkewMonitor | None = None) -> Rows:
        columns = self._cleaned(columns)
        for null_texts in self._null_texts:
            null_texts.require_in_batch(columns[null_texts.column])
        encoded = []
        for fit in self._fits:
            encoded += self._encode_feature(fit, columns, monitor)
        for guard in self._leak_guards:
            guard.require_no_leak(columns)
        return self._layout.collect(encoded)

    def encode_row(self, row: Row, monitor: SkewMonitor) -> dict[str, np.ndarray]:
        """The batch of one row of Python values, which has each column under its own name."""
        return self._row_encoder.encode(row, monitor, self._encode_arrays)

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self._fits, self._layout, self._reading)

    def _cleaned(self, columns: Columns) -> Columns:
        if self._reading:
            columns = self._reading.cleaned(columns)
        if self._composes:
            columns = {name: self._in_one_spelling(name, values) for name, values in columns.items()}
        return columns

    def _in_one_spelling(self, name: str, values: pa.Array) -> pa.Array:
        """Text is composed. Where the fit had numbers, a text such as `1.50` or `007` is spelled as its number."""
        if name in self._number_columns and type_name(values.type) == "string":
            keys, codes = read_keys(values, name)
            return typed_keys(keys).view(pa.large_string()).take(codes)
        return composed(values)

    def _encode_arrays(self, fit: Fit, columns: Columns, monitor: SkewMonitor) -> list[Encoded]:
        return self._encode_feature(fit, self._cleaned(columns), monitor)

    def _encode_feature(self, fit: Fit, columns: Columns, monitor: SkewMonitor | None) -> list[Encoded]:
        inputs = [columns[name] for name in fit.feature.columns]
        if spellings := self._spellings.get(fit):
            spellings.require(inputs)
        outputs = fit.feature.encode(fit, *inputs)
        if declared := self._outputs_to_check.get(fit):
            for column, values, fitted_type in zip(fit.feature.columns, inputs, fit.statistics.types, strict=True):
                require_matching_zone(column, element(type_name(values.type)), element(fitted_type))
            require_declared(fit.feature, declared, outputs, len(inputs[0]))
        if monitor:
            monitor.observe(fit, inputs, outputs)
        return outputs
