"""The keys, types and shapes of a batch, worked out from the features' outputs."""

import keyword
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa

from sparkfeat.batch.marks import mark_columns
from sparkfeat.batch.outputs import Ids, Numbers, Output, Steps, Target, Weights
from sparkfeat.batch.padding import MAX_PADDING_BYTES, Padder
from sparkfeat.columns.arrays import name_list
from sparkfeat.errors import SparkfeatError, some_text

X_CAT, X_NUM, Y, WEIGHT = "x_cat", "x_num", "y", "weight"

# Encoded rows that are not yet a batch, by batch key: a list of NumPy columns [rows], or one Arrow array.
Rows = dict[str, list[np.ndarray] | pa.Array]


@dataclass(frozen=True)
class Field:
    """One key of a batch, with its dtype and shape."""

    key: str
    dtype: type[np.generic]
    shape: tuple[int | None, ...]  # Of one row. None is a length that varies from batch to batch.


@dataclass(frozen=True)
class Matrix(Field):
    """A field that is made of plain columns: `x_cat`, `x_num`, `weight`, or a label that is no sequence."""

    shape: tuple[int, ...]


class Layout:
    """Assigns the features' outputs to batch keys, and assembles batches from their encoded values.

    Args:
        names_labels: Whether a lone label has the key `y_NAME` too, as when the data lacks the other labels.
    """

    def __init__(self, outputs: Sequence[Output], names_labels: bool = False) -> None:
        self.outputs = list(outputs)
        self.ids = [output for output in outputs if isinstance(output, Ids)]
        numbers = [output for output in outputs if isinstance(output, Numbers)]
        self.numeric_names = [name for output in numbers for name in output.names]
        self.weights = next((output for output in outputs if isinstance(output, Weights)), None)

        unwrapped = [output.element if isinstance(output, Steps) else output for output in outputs]
        self.targets = {output.name: output for output in unwrapped if isinstance(output, Target)}
        self.names_labels = names_labels or len(self.targets) > 1
        self.label_keys = {name: batch_key(f"{Y}_{name}") if self.names_labels else Y for name in self.targets}

        sequences = [output for output in outputs if isinstance(output, Steps)]
        self.sequences = [Padder(steps, self.key_of(steps), _dtype(steps.element)) for steps in sequences]
        self.input_sequences = {padder.steps.name: padder for padder in self.sequences if not _is_label(padder)}
        self.embedded = self.ids + [steps.element for steps in sequences if isinstance(steps.element, Ids)]

        self.matrices: list[Matrix] = []
        if self.ids:
            self.matrices.append(Matrix(X_CAT, np.int64, (len(self.ids),)))
        if self.numeric_names:
            self.matrices.append(Matrix(X_NUM, np.float32, (len(self.numeric_names),)))
        for name, target in self.targets.items():
            if not target.per_step:
                row_shape = (target.classes,) if target.task == "multilabel" else ()
                self.matrices.append(Matrix(self.label_keys[name], _dtype(target), row_shape))
        if self.weights:
            self.matrices.append(Matrix(WEIGHT, np.float32, ()))
        self.fields: list[Field] = list(self.matrices)
        for padder in self.sequences:
            shape = (padder.steps.max_length, *padder.steps.step_shape)
            self.fields += [Field(padder.key, padder.dtype, shape), Field(padder.length_key, np.int64, ())]
        self._refuse_collisions()

    def key_of(self, output: Output) -> str:
        if isinstance(output, Ids):
            return X_CAT
        if isinstance(output, Numbers):
            return X_NUM
        if isinstance(output, Weights):
            return WEIGHT
        is_label = isinstance(output, Target) or isinstance(output.element, Target)
        return self.label_keys[output.name] if is_label else batch_key(output.name)

    @cached_property
    def column_names(self) -> dict[str, list[str]]:
        """The names of the columns of `x_cat` and of `x_num`."""
        return {X_CAT: [ids.name for ids in self.ids], X_NUM: self.numeric_names}

    @property
    def row_bytes(self) -> int:
        """The bytes of a row in a shuffle window: its matrices and its place in the order, but no sequences."""
        return 8 + sum(4 * math.prod(matrix.shape) for matrix in self.matrices)

    def collect(self, encoded: Sequence[np.ndarray | pa.Array]) -> Rows:
        """Groups the encoded arrays, one for each output, by batch key."""
        rows: Rows = {matrix.key: [] for matrix in self.matrices}
        for output, values in zip(self.outputs, encoded, strict=True):
            key = self.key_of(output)
            if isinstance(output, Steps):
                value_type = pa.from_numpy_dtype(compact_dtype(_dtype(output.element)))
                rows[key] = cast(pa.Array, values).cast(pa.large_list(value_type))
            elif values.ndim == 2:
                rows[key].extend(values.T)
            else:
                rows[key].append(values)
        return rows

    def stack(self, rows: Rows) -> dict[str, np.ndarray]:
        """Stacks the columns into the matrices of the batch."""
        batch = {}
        for matrix in self.matrices:
            columns = rows[matrix.key]
            batch[matrix.key] = np.empty((len(columns[0]), *matrix.shape), matrix.dtype)
            fill_columns(batch[matrix.key], columns)
        self.mark(batch)
        return batch

    def mark(self, batch: Mapping[str, np.ndarray]) -> None:
        """Notes that a new batch has this layout's columns, so that a module for other features can refuse it."""
        mark_columns(batch, self.column_names)

    def pad(self, rows: Mapping[str, Any], most_bytes: int = MAX_PADDING_BYTES) -> dict[str, np.ndarray]:
        """Pads the sequences of the batch, and adds their lengths."""
        batch = {}
        for padder in self.sequences:
            batch.update(padder.pad(rows[padder.key], most_bytes))
        return batch

    def kept_keys(self, keep: Iterable[str]) -> dict[str, str]:
        """The batch key of each kept column."""
        keys: dict[str, str] = {}
        taken = {X_CAT, X_NUM, Y, *(field.key for field in self.fields)}
        for column in name_list(keep):
            key = batch_key(some_text("A column in keep", column))
            if key in taken:
                raise SparkfeatError(
                    f"Kept column {column!r} would have the batch key {key!r}, which is taken. "
                    "Copy the column under another name, and keep that."
                )
            taken.add(key)
            keys[column] = key
        return keys

    def _refuse_collisions(self) -> None:
        """Refuses two outputs with one name, two different tables with one name, and a batch key used twice."""
        for names in ([ids.name for ids in self.embedded], self.numeric_names):
            for name, count in Counter(names).items():
                if count > 1:
                    raise SparkfeatError(f"Two features make an output called {name!r}. Give one a name=.")
        tables: dict[str, Ids] = {}
        for ids in self.embedded:
            first_user = tables.setdefault(ids.table, ids)
            if replace(first_user, name=ids.name) != ids:
                raise SparkfeatError(f"A feature and a vocabulary are both called {ids.table!r}. Rename one.")
        taken = {X_CAT, X_NUM, Y, *([WEIGHT] if self.weights else [])}
        # The labels go first, so that an input sequence is the one to rename.
        owners = [(name, key, self.targets[name].per_step) for name, key in self.label_keys.items()]
        owners += [(name, padder.key, True) for name, padder in self.input_sequences.items()]
        for name, key, is_sequence in owners:
            keys = {key, f"{key}_length"} if is_sequence else {key}
            is_lone_label = key == Y and name in self.targets
            if keys & taken and not is_lone_label:
                raise SparkfeatError(
                    f"Feature {name!r} would have the batch key {min(keys & taken)!r}, which is taken. "
                    "Give it another name=."
                )
            taken |= keys


def compact_dtype(dtype: type[np.generic]) -> type[np.generic]:
    """The type in a dataset and in a shuffle window. Every id fits in int32."""
    return np.int32 if dtype is np.int64 else dtype


def _is_label(padder: Padder) -> bool:
    return isinstance(padder.steps.element, Target)


def _dtype(output: Ids | Numbers | Target) -> type[np.generic]:
    is_whole = isinstance(output, Ids) or (isinstance(output, Target) and output.task == "multiclass")
    return np.int64 if is_whole else np.float32


def batch_key(name: str) -> str:
    """Turns `name` into a valid field name of a namedtuple, which Petastorm needs."""
    normalized = unicodedata.normalize("NFKC", name)
    key = "".join(char if f"a{char}".isidentifier() else "_" for char in normalized)
    is_valid = key.isidentifier() and not key.startswith("_") and not keyword.iskeyword(key)
    return key if is_valid else f"f_{key}"


def fill_columns(out: np.ndarray, columns: Sequence[np.ndarray]) -> None:
    """Writes arrays [rows] into the columns of `out`, a band at a time so that the band stays in cache."""
    if out.ndim == 1:
        out[:] = columns[0]
        return
    band_rows = max(1024, (1 << 17) // len(columns))
    for start in range(0, len(out), band_rows):
        band = slice(start, start + band_rows)
        out[band] = np.array([column[band] for column in columns]).T
