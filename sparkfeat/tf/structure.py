"""The nested batch, `OrderedDict(x=OrderedDict(...), y=...)`, in which each feature has its own entry."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparkfeat.batch.layout import X_CAT, X_NUM, Layout, Y
from sparkfeat.batch.outputs import Ids, Numbers, Steps
from sparkfeat.errors import SparkfeatError


@dataclass(frozen=True)
class Entry:
    name: str
    key: str  # In the flat batch.
    columns: int | slice | None = None  # Of that matrix.


class Structure:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.entries: list[Entry] = []
        ids = numbers = 0
        padders = iter(layout.sequences)
        for output in layout.outputs:
            if isinstance(output, Ids):
                self.entries.append(Entry(output.name, X_CAT, ids))
                ids += 1
            elif isinstance(output, Numbers):
                self.entries += _of_numbers(output.names, numbers)
                numbers += len(output.names)
            elif isinstance(output, Steps):
                padder = next(padders)
                self.entries += [Entry(key, key) for key in (padder.key, padder.length_key) if key != Y]
        names: set[str] = set()
        for entry in self.entries:
            if entry.name in names:
                raise SparkfeatError(f"Two features make an entry called {entry.name!r}. Give one a name=.")
            names.add(entry.name)

    def nested(self, batch: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """From a flat batch, in NumPy or in TensorFlow."""
        x = OrderedDict(
            (one.name, batch[one.key] if one.columns is None else batch[one.key][:, one.columns])
            for one in self.entries
        )
        return OrderedDict(x=x, y=batch[Y]) if Y in batch else OrderedDict(x=x)

    @property
    def flat_spec(self) -> dict[str, tf.TensorSpec]:
        return {field.key: tf.TensorSpec((None, *field.shape), field.dtype) for field in self.layout.fields}

    def shape(self, entry: Entry) -> tuple[int | None, ...]:
        """Of one row."""
        if entry.columns is None:
            return next(field.shape for field in self.layout.fields if field.key == entry.key)
        return () if isinstance(entry.columns, int) else (entry.columns.stop - entry.columns.start,)


def _of_numbers(names: tuple[str, ...], first: int) -> list[Entry]:
    """The positions of an array are one entry."""
    stem = names[0].removesuffix("[0]")
    if names == tuple(f"{stem}[{position}]" for position in range(len(names))):
        return [Entry(stem, X_NUM, slice(first, first + len(names)))]
    return [Entry(name, X_NUM, column) for column, name in enumerate(names, first)]
