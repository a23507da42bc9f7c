"""The keys, types and shapes of a batch, worked out from the features' outputs."""

import keyword
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, some_text
from sparkfeat.outputs import Ids, Numbers, Output, Target

X_CAT, X_NUM, Y = "x_cat", "x_num", "y"

# Encoded rows that are not yet a batch, by batch key: a list of NumPy columns [rows], or one Arrow array.
Rows = dict[str, list[np.ndarray] | pa.Array]


@dataclass(frozen=True)
class Field:
    key: str
    dtype: type[np.generic]
    shape: tuple[int, ...]  # Of one row.

    @property
    def held_dtype(self) -> type[np.generic]:
        """The type in a dataset and in a shuffle window. Every id fits in int32."""
        return np.int32 if self.dtype is np.int64 else self.dtype


class Layout:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = list(outputs)
        self.ids = [output for output in outputs if isinstance(output, Ids)]
        self.numeric_names = [name for o in outputs if isinstance(o, Numbers) for name in o.names]
        self.target = next((output for output in outputs if isinstance(output, Target)), None)
        for names in ([output.name for output in self.ids], self.numeric_names):
            for name, count in Counter(names).items():
                if count > 1:
                    raise SparkfeatError(f"Two features make an output called {name!r}. Give one a name=.")

        self.fields: list[Field] = []
        if self.ids:
            self.fields.append(Field(X_CAT, np.int64, (len(self.ids),)))
        if self.numeric_names:
            self.fields.append(Field(X_NUM, np.float32, (len(self.numeric_names),)))
        if self.target:
            self.fields.append(Field(Y, np.int64 if self.target.task == "multiclass" else np.float32, ()))

    @property
    def row_bytes(self) -> int:
        """What a row takes in a shuffle window, with its place in the order."""
        return 8 + sum(4 * math.prod(field.shape) for field in self.fields)

    def collect(self, encoded: Sequence[np.ndarray]) -> Rows:
        """Sorts one array for each output by batch key. It copies nothing."""
        rows: Rows = {field.key: [] for field in self.fields}
        for output, values in zip(self.outputs, encoded, strict=True):
            if isinstance(output, Numbers):
                rows[X_NUM].extend(values.T)
            else:
                rows[X_CAT if isinstance(output, Ids) else Y].append(values)
        return rows

    def assemble(self, rows: Rows) -> dict[str, np.ndarray]:
        batch = {}
        for field in self.fields:
            batch[field.key] = np.empty((len(rows[field.key][0]), *field.shape), field.dtype)
            fill_columns(batch[field.key], rows[field.key])
        return batch

    def kept_keys(self, keep: Iterable[str]) -> dict[str, str]:
        """The batch key of each kept column."""
        keys: dict[str, str] = {}
        taken = {X_CAT, X_NUM, Y, *(field.key for field in self.fields)}
        for column in dict.fromkeys([keep] if isinstance(keep, str) else keep):
            key = batch_key(some_text("A column in keep", column))
            if key in taken:
                raise SparkfeatError(
                    f"Kept column {column!r} would have the batch key {key!r}, which is taken. "
                    "Copy the column under another name, and keep that."
                )
            taken.add(key)
            keys[column] = key
        return keys


def batch_key(name: str) -> str:
    """`name` as an identifier that a namedtuple takes, which Petastorm needs."""
    key = "".join(c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    return key if key.isidentifier() and key[0] != "_" and not keyword.iskeyword(key) else f"f_{key}"


def fill_columns(out: np.ndarray, columns: Sequence[np.ndarray]) -> None:
    """Writes arrays [rows] into the columns of `out`, a band at a time so that the band stays in cache."""
    if out.ndim == 1:
        out[:] = columns[0]
        return
    rows = max(1024, (1 << 17) // len(columns))
    for start in range(0, len(out), rows):
        out[start : start + rows] = np.array([column[start : start + rows] for column in columns]).T
