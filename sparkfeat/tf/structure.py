"""The nested batch, `OrderedDict(x=OrderedDict(...), y=...)`, in which each feature has its own entry."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparkfeat.batch.layout import WEIGHT, X_CAT, X_NUM, Layout
from sparkfeat.batch.outputs import Ids, Numbers, Steps
from sparkfeat.errors import SparkfeatError


@dataclass(frozen=True)
class Entry:
    """One entry of `x`, and where the flat batch has its values."""

    name: str
    key: str  # Its key in the flat batch.
    columns: int | slice | None = None  # Its columns of `x_cat` or `x_num`. None takes the whole tensor.


class Structure:
    """Maps the flat batch of a layout to the nested one."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.entries: list[Entry] = []
        id_column = 0
        number_column = 0
        padders = iter(layout.sequences)
        labels = layout.label_keys.values()
        for output in layout.outputs:
            if isinstance(output, Ids):
                self.entries.append(Entry(output.name, X_CAT, id_column))
                id_column += 1
            elif isinstance(output, Numbers):
                self.entries += _number_entries(output, number_column)
                number_column += len(output.names)
            elif isinstance(output, Steps):
                padder = next(padders)
                self.entries += [Entry(key, key) for key in (padder.key, padder.length_key) if key not in labels]
        names: set[str] = set()
        for entry in self.entries:
            if entry.name in names:
                raise SparkfeatError(f"Two features make an entry called {entry.name!r}. Give one a name=.")
            names.add(entry.name)

    def nested(self, batch: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """Nests a flat batch of NumPy arrays or of tensors."""
        x = OrderedDict()
        for entry in self.entries:
            values = batch[entry.key]
            x[entry.name] = values if entry.columns is None else values[:, entry.columns]
        nested: OrderedDict[str, Any] = OrderedDict(x=x)
        labels = OrderedDict((name, batch[key]) for name, key in self.layout.label_keys.items())
        if labels:
            nested["y"] = labels if self.layout.names_labels else next(iter(labels.values()))
        if self.layout.weights:
            nested[WEIGHT] = batch[WEIGHT]
        return nested

    @property
    def flat_spec(self) -> dict[str, tf.TensorSpec]:
        return {field.key: tf.TensorSpec((None, *field.shape), field.dtype) for field in self.layout.fields}

    def shape(self, entry: Entry) -> tuple[int | None, ...]:
        """Returns the shape of one row of an entry."""
        if entry.columns is None:
            return next(field.shape for field in self.layout.fields if field.key == entry.key)
        return () if isinstance(entry.columns, int) else (entry.columns.stop - entry.columns.start,)


def _number_entries(numbers: Numbers, first: int) -> list[Entry]:
    """Returns an entry for each number from column `first` on, or a single one for all the positions of an array."""
    if numbers.array_name is not None:
        return [Entry(numbers.array_name, X_NUM, slice(first, first + len(numbers.names)))]
    return [Entry(name, X_NUM, column) for column, name in enumerate(numbers.names, first)]
