"""Runs each fitted feature on its columns, for a batch of any size or for one row."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.columns.types import type_name
from sparkfeat.errors import warn
from sparkfeat.features.base import Encoded, Fit
from sparkfeat.features.checking import require_declared
from sparkfeat.features.registry import is_outside
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.fitted.one_row import Row, RowEncoder
from sparkfeat.io.text.stored import StoredReading

Columns = Mapping[str, pa.Array]


class Encoder:
    """It needs every column of its features. `source_types` has the type that each had in the fit."""

    def __init__(
        self, fits: Sequence[Fit], layout: Layout, source_types: Mapping[str, str], reading: StoredReading | None
    ) -> None:
        self._fits = fits
        self._layout = layout
        self._source_types = source_types
        self._reading = reading
        self._outputs_to_check = {fit: fit.feature.outputs(fit) for fit in fits if is_outside(type(fit.feature))}

    def encode_columns(self, columns: Columns, monitor: SkewMonitor | None = None, from_pandas: bool = False) -> Rows:
        columns = self._cleaned(columns)
        encoded = []
        for fit in self._fits:
            encoded += self._encode_feature(fit, columns, monitor, from_pandas)
        return self._layout.collect(encoded)

    def encode_row(self, row: Row, monitor: SkewMonitor) -> dict[str, np.ndarray]:
        """The batch of one row of Python values, which has each column under its own name."""
        return self._row_encoder.encode(row, monitor, self._encode_arrays)

    def warn_of_lost_zones(self, columns: Columns) -> None:
        for name, values in columns.items():
            if self._source_types[name] == "timestamp" and type_name(values.type) == "timestamp_ntz":
                warn(
                    f"Column {name!r} was fitted on times with a zone, but these have none, so they are taken as UTC. "
                    "Spark's toPandas gives the session's zone, and collect the machine's. "
                    "Say which it is, with tz_localize or astimezone."
                )

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self._fits, self._layout, self._reading)

    def _cleaned(self, columns: Columns) -> Columns:
        return self._reading.cleaned(columns) if self._reading else columns

    def _encode_arrays(self, fit: Fit, columns: Columns, monitor: SkewMonitor) -> list[Encoded]:
        self.warn_of_lost_zones(columns)
        return self._encode_feature(fit, self._cleaned(columns), monitor)

    def _encode_feature(
        self, fit: Fit, columns: Columns, monitor: SkewMonitor | None, from_pandas: bool = False
    ) -> list[Encoded]:
        inputs = [columns[name] for name in fit.feature.columns]
        outputs = fit.feature.encode(fit, *inputs)
        if declared := self._outputs_to_check.get(fit):
            require_declared(fit.feature, declared, outputs, len(inputs[0]))
        if monitor:
            monitor.observe(fit, inputs, outputs, from_pandas)
        return outputs
