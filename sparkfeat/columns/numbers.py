"""Reads numbers, arrays of numbers and Spark Vectors as float64."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.types import element, family, is_list, is_vector, type_name
from sparkfeat.errors import SparkfeatError, listed, warn

MAX_WIDTH = 10_000
FLOAT32_MAX = float(np.finfo(np.float32).max)

_FLOAT64 = pa.float64()
_ROUNDING = {"float64": 2.0**-46, "float32": 2.0**-22}  # Relative: about 64 steps, and about 2.
_SPARSE = 0  # The `type` of a sparse Spark Vector.


def require_number_type(column: str, name: str, example: object = None) -> None:
    if family(name) not in ("number", "bool", "null"):
        found = name if example is None else f"{name}, such as {example!r}"
        raise SparkfeatError(
            f"Column {column!r} must hold numbers, but holds {found}. "
            "Cast it to a number, or declare it as another kind of feature."
        )


def require_one_width(column: str, widths: Iterable[int]) -> None:
    found = sorted(set(widths))
    if len(found) > 1:
        raise SparkfeatError(
            f"Column {column!r} must hold arrays of one length, but has lengths {listed(found)}. "
            "For lists of varying length, declare a Sequence."
        )
    if found and not 0 < found[0] <= MAX_WIDTH:
        raise SparkfeatError(
            f"Column {column!r} must hold arrays of 1 to {MAX_WIDTH:,} numbers, but they hold {found[0]:,}. "
            "For a wide one-hot or hashed Vector, declare its source column as a Categorical."
        )


def other_width(column: str, fitted: int, found: int) -> SparkfeatError:
    return SparkfeatError(
        f"Column {column!r} was fitted with {fitted} numbers a row, but now has {found}. "
        "Build it as it was built for the fit."
    )


def read_numbers(values: pa.Array, column: str) -> np.ndarray:
    """One number a row, as float64 [rows]. Null is NaN. The result may share memory with `values`."""
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if values.type == _FLOAT64:
        return values.to_numpy(zero_copy_only=False)
    if pa.types.is_union(values.type):
        values = by_member(values, lambda member: pa.array(read_numbers(member, column)))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if family(type_name(values.type)) not in ("number", "bool"):
        require_number_type(column, type_name(values.type), values.drop_null()[0].as_py())
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # The direct cast rounds differently from one pyarrow to the next.
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def read_matrix(values: pa.Array, column: str) -> np.ndarray:
    """A number, an array or a Vector a row, as float64 [rows, width]. If all rows are null, width is 0."""
    if values.type == _FLOAT64 and not np.isnan(numbers := read_numbers(values, column)).all():
        return numbers[:, None]
    missing = null_mask(values)
    if missing.all():
        return np.empty((len(values), 0))
    if not (is_vector(values.type) or is_list(values.type)):
        return read_numbers(values, column)[:, None]
    present = values.drop_null() if missing.any() else values
    rows = _from_vectors(present, column) if is_vector(values.type) else _from_lists(present, column)
    if not missing.any():
        return rows
    matrix = np.full((len(values), rows.shape[1]), np.nan)
    matrix[~missing] = rows
    return matrix


def to_float32(values: np.ndarray, column: str) -> np.ndarray:
    """Casts, holding what float32 cannot at its largest value so that no output is infinite."""
    if values.size and max(values.max(), -values.min()) > FLOAT32_MAX:
        warn(
            f"Column {column!r} has values too large for float32 once scaled; they are held at its limit. "
            "Clip the column, or take its log."
        )
        values = np.clip(values, -FLOAT32_MAX, FLOAT32_MAX)
    return values.astype(np.float32)


def as_float32(numbers: np.ndarray) -> np.ndarray:
    """Rounds float64 as a float32 column would. What is too large for one stays as it is."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    return np.where(np.isinf(rounded), numbers, rounded)


def differ_by_rounding(low: Any, high: Any, type_: str) -> Any:
    """Whether two values of a column of this type are one but for rounding error, as 0.3 and 0.1 + 0.2 are.

    Whole numbers, such as large counts, are exact.
    """
    tolerance = _ROUNDING.get(element(type_), 0.0)
    is_close = np.abs(high / 2 - low / 2) <= tolerance / 2 * np.maximum(np.abs(low), np.abs(high))
    return (low == high) | (is_close & ((low % 1 != 0) | (high % 1 != 0)))


def _from_lists(lists: pa.Array, column: str) -> np.ndarray:
    require_one_width(column, pc.unique(pc.list_value_length(lists)).to_pylist())
    return read_numbers(lists.flatten(), column).reshape(len(lists), -1)


def _from_vectors(vectors: pa.StructArray, column: str) -> np.ndarray:
    is_sparse = pc.equal(vectors.field("type"), _SPARSE)
    lengths = pc.list_value_length(vectors.field("values"))
    widths = pc.unique(pc.if_else(is_sparse, vectors.field("size"), lengths)).to_pylist()
    require_one_width(column, widths)
    sparse_rows = is_sparse.to_numpy(zero_copy_only=False)
    if not sparse_rows.any():
        return _from_lists(vectors.field("values"), column)

    matrix = np.zeros((len(vectors), widths[0]))
    dense, sparse = vectors.filter(pc.invert(is_sparse)), vectors.filter(is_sparse)
    matrix[~sparse_rows] = read_numbers(dense.field("values").flatten(), column).reshape(-1, widths[0])
    rows = np.repeat(np.flatnonzero(sparse_rows), lengths.filter(is_sparse).to_numpy())
    positions = sparse.field("indices").flatten().to_numpy()
    matrix[rows, positions] = read_numbers(sparse.field("values").flatten(), column)
    return matrix
