"""Sequences stay unpadded in Spark, on disk and in shuffle windows. This pads them, one batch at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.batch.outputs import IGNORED_CLASS, Steps, Target
from sparkfeat.errors import SparkfeatError

MAX_PADDING_BYTES = 1 << 30


@dataclass(frozen=True)
class Padder:
    """Pads the lists of one sequence output into a dense array."""

    steps: Steps
    key: str
    dtype: type[np.generic]

    @property
    def length_key(self) -> str:
        return f"{self.key}_length"

    @property
    def filler(self) -> int:
        element = self.steps.element
        return IGNORED_CLASS if isinstance(element, Target) and element.classes else 0

    def lengths(self, lists: pa.Array) -> np.ndarray:
        """The number of steps in each row."""
        return pc.list_value_length(lists).to_numpy().astype(np.int64) // math.prod(self.steps.step_shape)

    def padded_sizes(self, lists: pa.Array) -> np.ndarray:
        """The number of values that each row would have if it were padded alone."""
        return np.maximum(self.lengths(lists), self.steps.max_length or 0) * math.prod(self.steps.step_shape)

    def pad(self, lists: pa.Array, most_bytes: int) -> dict[str, np.ndarray]:
        """The values [rows, L] or [rows, L, width], and the lengths [rows]."""
        steps = self.steps
        lengths = self.lengths(lists)
        longest = steps.max_length or int(lengths.max(initial=0))
        step_bytes = np.dtype(self.dtype).itemsize * math.prod(steps.step_shape)
        padding_steps = len(lists) * longest - int(lengths.sum())
        size = padding_steps * step_bytes
        if size > most_bytes:
            advice = "a lower" if steps.max_length else "set"
            raise SparkfeatError(
                f"Feature {steps.name!r} would take {size >> 20:,} MiB of memory for padding, to bring {len(lists):,} "
                f"rows to {longest:,} steps. The limit is {most_bytes >> 20:,} MiB. "
                f"Use smaller batches, or {advice} max_length."
            )
        padded = np.full((len(lists), longest, *steps.step_shape), self.filler, self.dtype)
        values = lists.flatten().to_numpy().reshape(-1, *steps.step_shape)
        padded[np.arange(longest) < lengths[:, None]] = values
        return {self.key: padded, self.length_key: lengths}


def cuts_by_padding(padders: Sequence[Padder], rows: Mapping[str, Any], most_values: int) -> Iterator[slice]:
    """Cuts rows into runs that hold at most `most_values` once padded. A larger row is a run by itself."""
    if not padders or len(rows[padders[0].key]) < 2:
        yield slice(None)
        return
    sizes = np.array([padder.padded_sizes(rows[padder.key]) for padder in padders])  # [sequences, rows]
    start = 0
    while start < sizes.shape[1]:
        row_sizes = np.maximum.accumulate(sizes[:, start:], axis=1).sum(axis=0)
        batch_sizes = row_sizes * np.arange(1, len(row_sizes) + 1)
        stop = start + max(1, int(np.searchsorted(batch_sizes, most_values, "right")))
        yield slice(start, stop)
        start = stop
