from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Numbers, Output, Steps
from sparkfeat.batch.padding import IGNORED_CLASS
from sparkfeat.columns.numbers import MAX_WIDTH
from sparkfeat.columns.steps import as_lists, not_a_list, read_steps, truncate
from sparkfeat.columns.types import element
from sparkfeat.errors import SparkfeatError, one_of, whole_number
from sparkfeat.features.base import Encoded, Feature, Fit, options_of
from sparkfeat.features.categorical import Categorical
from sparkfeat.features.label import Label
from sparkfeat.features.numeric import Numeric
from sparkfeat.statistics.model import Request, Statistics


@dataclass(frozen=True)
class Sequence(Feature):
    """A list of varying length, as NAME [rows, L] or [rows, L, width], and NAME_length [rows].

    A sequence of labels gives `y` and `y_length`. Statistics cover every element, also those that are cut off.

    Args:
        element: The `Categorical`, `Numeric` or `Label` that encodes each value. It names the column.
        max_length: L. Without it, L is the longest length in the batch.
        truncate: Which end of a longer list is dropped: "start" keeps the latest steps.
        width: The values in a step. Without it, each value of a nested list is a step.
    """

    element: Categorical | Numeric | Label
    _: KW_ONLY
    max_length: int | None = None
    truncate: str = "start"
    width: int | None = None

    kind = "sequence"

    def __post_init__(self) -> None:
        if not isinstance(self.element, Categorical | Numeric | Label):
            raise SparkfeatError(
                f"The element of a Sequence must be a Categorical, a Numeric or a Label, but is {self.element!r}. "
                "Write it as in Sequence(Categorical('tags'))."
            )
        object.__setattr__(self, "name", self.name or self.element.name)
        options = {name: getattr(self.element, name) for name in options_of(type(self.element))}
        options["name"] = self.name
        object.__setattr__(self, "element", type(self.element)(**options))
        super().__post_init__()
        self.validate("truncate", one_of, ("start", "end"))
        if self.max_length is not None:
            self.validate("max_length", whole_number, 1, 2**31 - 1)
        if self.width is not None:
            self.validate("width", whole_number, 1, MAX_WIDTH)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.element.columns

    @property
    def is_label(self) -> bool:
        return self.element.is_label

    @property
    def measured_after(self) -> str:
        return self.element.measured_after

    def check(self, *types: str) -> None:
        if element(types[0]) == types[0] != "null":
            raise not_a_list(self.element.column, types[0])
        self.element.check(element(types[0]))

    def request(self) -> Request | None:
        return self.element.request()

    def screen(self, *values: pa.Array) -> None:
        if isinstance(self.element, Categorical):
            self.element.screen(read_steps(values[0], self.element.column, self.width)[0])

    def observe(self, *values: pa.Array) -> Any:
        return self.element.observe(self._grouped(read_steps(values[0], self.element.column, self.width)[0]))

    def hashed_keys(self, *values: pa.Array) -> dict[str, pa.Array]:
        if isinstance(self.element, Categorical) and self.element.max_size == 0:
            return self.element.hashed_keys(read_steps(values[0], self.element.column, self.width)[0])
        return {}

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        type_ = element(statistics.types[0])
        return self.element.fit(replace(statistics, types=(f"list<{type_}>" if self._by_position else type_,)))

    def outputs(self, fit: Fit) -> list[Output]:
        first, *flags = self.element.outputs(fit)
        assert not isinstance(first, Steps)
        width = self.width
        if isinstance(first, Numbers) and flags and isinstance(flags[0], Numbers):
            first = Numbers(first.names + flags[0].names, first.grids + flags[0].grids)
            width = len(first.names)
        return [Steps(self.name, first, (width,) if width else (), self.max_length)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        flat, lengths = read_steps(values[0], self.element.column, self.width, fit.statistics.types[0])
        if self.max_length:
            flat, lengths = truncate(flat, lengths, self.width or 1, self.max_length, self.truncate)
        outputs = self.element.encode(fit, self._grouped(flat))
        encoded = (np.hstack(outputs) if len(outputs) > 1 else outputs[0]).ravel()
        return [as_lists(pa.array(encoded), lengths * (self.width or 1) * len(outputs))]

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        if not isinstance(self.element, Label) or self.element.task == "regression":
            return self.element.decode(fit, encoded, output)
        padding = encoded == IGNORED_CLASS
        decoded = self.element.decode(fit, np.where(padding, 0, encoded), output)
        decoded[padding] = None
        return decoded

    @property
    def _by_position(self) -> bool:
        """Whether each place in a step has its own statistics, as the channels of a sensor need."""
        return self.width is not None and isinstance(self.element, Numeric)

    def _grouped(self, flat: pa.Array) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(flat, self.width) if self._by_position else flat
