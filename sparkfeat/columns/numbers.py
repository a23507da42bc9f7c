"""Reads numbers, arrays of numbers and Spark Vectors as float64."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.types import PER_SECOND, element, family, is_list, is_vector, type_name
from sparkfeat.errors import SparkfeatError, listed

MAX_WIDTH = 10_000
FLOAT32_MAX = float(np.finfo(np.float32).max)

_FLOAT64 = pa.float64()
_NAN = pa.scalar(np.nan)
_ROUNDING = {"float64": 2.0**-46, "float32": 2.0**-22}  # Relative: about 64 steps, and about 2.
_SPARSE = 0  # The `type` of a sparse Spark Vector.


def require_number_type(column: str, name: str, example: object = None) -> None:
    if family(name) not in ("number", "bool", "duration", "null"):
        description = name if example is None else f"{name}, such as {example!r}"
        raise SparkfeatError(
            f"Column {column!r} must hold numbers, but holds {description}. "
            "Cast it to a number, or declare it as another kind of feature."
        )


def require_fitted_unit(values: pa.Array, column: str, fitted_type: str) -> None:
    """Refuses durations where the fit had plain numbers, and the reverse."""
    found, fitted = element(type_name(values.type)), element(fitted_type)
    if (found == "duration") != (fitted == "duration") and fitted != "null" and not null_mask(values).all():
        raise SparkfeatError(
            f"Column {column!r} was fitted as {fitted}, but now holds {found}. A plain number has no unit, so it "
            "cannot be compared with a duration. Convert it, as with pandas.to_timedelta or Series.dt.total_seconds."
        )


def require_one_width(column: str, widths: Iterable[int]) -> None:
    """Refuses arrays of several lengths, and a length of 0 or over MAX_WIDTH."""
    distinct = sorted(set(widths))
    if len(distinct) > 1:
        raise SparkfeatError(
            f"Column {column!r} must hold arrays of one length, but has lengths {listed(distinct)}. "
            "For lists of varying length, declare a Sequence."
        )
    if distinct and not 0 < distinct[0] <= MAX_WIDTH:
        raise SparkfeatError(
            f"Column {column!r} must hold arrays of 1 to {MAX_WIDTH:,} numbers, but they hold {distinct[0]:,}. "
            "For a wide one-hot or hashed Vector, declare its source column as a Categorical."
        )


def other_width(column: str, fitted: int, found: int) -> SparkfeatError:
    """The error for arrays whose length is not the fitted one."""
    return SparkfeatError(
        f"Column {column!r} was fitted with {fitted} numbers a row, but now has {found}. "
        "Build it as it was built for the fit."
    )


def read_numbers(values: pa.Array, column: str) -> np.ndarray:
    """Converts an Arrow column of numbers to a NumPy array of float64.

    Use it in the `observe` and `encode` methods of a custom kind.

    Args:
        values: An Arrow array of integers, floats, decimals, booleans or durations, which give their seconds.
        column: The name of the column, for error messages.

    Returns:
        float64 `[rows]`, with NaN for null. It may share memory with `values`, so do not write to it.

    Raises:
        SparkfeatError: If the column holds anything else, such as text.

    Example:
        >>> import pyarrow as pa
        >>> from sparkfeat.extend import read_numbers
        >>> read_numbers(pa.array([3, None, 5]), "amount").tolist()
        [3.0, nan, 5.0]
    """
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if values.type == _FLOAT64:
        return (values.fill_null(_NAN) if values.null_count else values).to_numpy()
    if pa.types.is_union(values.type):
        values = by_member(values, lambda member: pa.array(read_numbers(member, column)))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_duration(values.type):
        return values.cast(pa.int64()).to_numpy(zero_copy_only=False) / PER_SECOND[values.type.unit]
    if family(type_name(values.type)) not in ("number", "bool"):
        require_number_type(column, type_name(values.type), _example(values))
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # The direct cast rounds differently from one pyarrow to the next.
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def read_matrix(values: pa.Array, column: str) -> np.ndarray:
    """Reads numbers, arrays or Vectors as float64 [rows, width]. If all rows are null, the width is 0."""
    if values.type == _FLOAT64:
        numbers = read_numbers(values, column)
        if not np.isnan(numbers).all():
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
    """Casts to float32. It refuses values that are too large, so that no output is infinite."""
    if values.size and (greatest := max(values.max(), -values.min())) > FLOAT32_MAX:
        raise SparkfeatError(
            f"Column {column!r} has a value that is {greatest:.3g} in size once scaled, which is too large for "
            "float32. Give the feature a clip, or log=True. If the value stands for a missing one, make it null."
        )
    return values.astype(np.float32)


def as_float32(numbers: np.ndarray) -> np.ndarray:
    """Rounds float64 values to float32 precision. Values too large for float32 stay as they are."""
    with np.errstate(over="ignore"):
        rounded = np.asarray(numbers).astype(np.float32).astype(np.float64)
    return np.where(np.isinf(rounded), numbers, rounded)


def differ_by_rounding(low: Any, high: Any, type_: str) -> Any:
    """Whether two values of a column of this type are equal apart from rounding error, as 0.3 and 0.1 + 0.2 are.

    Whole numbers, such as large counts, are compared exactly.
    """
    tolerance = _ROUNDING.get(element(type_), 0.0)
    is_close = np.abs(high / 2 - low / 2) <= tolerance / 2 * np.maximum(np.abs(low), np.abs(high))
    has_fraction = (low % 1 != 0) | (high % 1 != 0)
    # Files that were joined may hold one value in both widths, as 0.7 and 0.699999988.
    is_widened = ((as_float32(low) == high) | (as_float32(high) == low)) & (low % 1 != 0) & (high % 1 != 0)
    return (low == high) | (is_close & has_fraction) | (is_widened & bool(tolerance))


def _example(values: pa.Array) -> Any:
    """For an error. Of texts, it is one that would be no number even after a cast, if there is any."""
    if type_name(values.type) == "string":
        is_number = pc.match_substring_regex(values, r"(?i)^\s*[-+]?([\d.]+(e[-+]?\d+)?|nan|inf|infinity|)\s*$")
        values = values.filter(pc.invert(is_number)) or values
    return values.drop_null()[0].as_py()


def _from_lists(lists: pa.Array, column: str) -> np.ndarray:
    require_one_width(column, pc.unique(pc.list_value_length(lists)).to_pylist())
    return read_numbers(lists.flatten(), column).reshape(len(lists), -1)


def _from_vectors(vectors: pa.StructArray, column: str) -> np.ndarray:
    """Reads Spark Vectors, dense or sparse and none null, as a dense matrix."""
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
