"""Reads a column of lists, nested or not, as the steps of a sequence.

A step is one value, or `width` values. With a width of 2, `[[1, 2], [3, 4]]` and `[1, 2, 3, 4]` are both two steps.
The values of all rows are kept end to end in one flat array, so that a feature can encode them in one call.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import list_offsets, null_mask
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.types import is_list, is_vector, type_name
from sparkfeat.errors import SparkfeatError


def read_steps(values: pa.Array, column: str, width: int | None, fitted_type: str = "") -> tuple[pa.Array, np.ndarray]:
    """Returns the values of all rows end to end, and the number of steps in each row. A null row has none."""
    if not _is_nested(values.type):
        if not null_mask(values).all():
            raise not_a_list(column, type_name(values.type))
        return pa.nulls(0), np.zeros(len(values), np.int64)
    flat, counts = _flatten(values, column, null_size=0)
    if pa.types.is_null(flat.type) and fitted_type.startswith("list<list<"):  # [None] cannot show that it is nested.
        flat = pa.nulls(len(flat), pa.list_(pa.null()))
    while _is_nested(flat.type):
        innermost = is_vector(flat.type) or not _is_nested(flat.type.value_type)
        step_width = width if innermost else None
        flat, sizes = _flatten(flat, column, null_size=step_width or 1)
        if step_width:
            _require_step_width(column, sizes, step_width)
        # From the number of lists in each row to the number of values in those lists.
        counts = np.diff(list_offsets(sizes)[list_offsets(counts)])
    if width:
        _require_whole_steps(column, counts, width)
    return flat, counts // (width or 1)


def _flatten(lists: pa.Array, column: str, null_size: int) -> tuple[pa.Array, np.ndarray]:
    """Removes one level of lists, and returns the values and each list's size. A null becomes `null_size` nulls."""
    missing = null_mask(lists)
    if is_vector(lists.type):
        matrix = read_matrix(lists, column)[~missing]
        flat = pa.array(matrix.ravel())
        sizes = np.where(missing, 0, matrix.shape[1])
    else:
        flat = lists.flatten()
        sizes = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if not null_size or not missing.any():
        return flat, sizes
    sizes = np.where(missing, null_size, sizes)
    holes = np.repeat(missing, sizes)
    return flat.take(pa.array(np.cumsum(~holes) - 1, mask=holes)), sizes


def _is_nested(type_: pa.DataType) -> bool:
    return is_list(type_) or is_vector(type_)


def truncate(flat: pa.Array, lengths: np.ndarray, width: int, max_length: int, end: str) -> tuple[pa.Array, np.ndarray]:
    """Cuts each row to `max_length` steps, dropping those at its "start" or at its "end"."""
    new_lengths = np.minimum(lengths, max_length)
    if (new_lengths == lengths).all():
        return flat, lengths
    old_starts = np.cumsum(lengths) - (new_lengths if end == "start" else lengths)
    new_starts = np.cumsum(new_lengths) - new_lengths
    shifts = (old_starts - new_starts) * width
    positions = np.repeat(shifts, new_lengths * width) + np.arange(new_lengths.sum() * width)
    return flat.take(positions), new_lengths


def as_lists(flat: pa.Array, sizes: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(list_offsets(sizes), flat)


def count_empty(values: pa.Array) -> int:
    """How many rows have a list or a text with nothing in it. Nulls are not counted."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if is_list(values.type):
        lengths = pc.list_value_length(values)
    elif type_name(values.type) == "string":
        lengths = pc.binary_length(values)
    else:
        return 0
    return int(np.count_nonzero(lengths.drop_null().to_numpy() == 0))


def not_a_list(column: str, name: str) -> SparkfeatError:
    return SparkfeatError(
        f"Column {column!r} is declared a Sequence, so it must hold lists, but holds {name}. "
        "Collect it into an array, or declare it without Sequence."
    )


def _require_step_width(column: str, sizes: np.ndarray, width: int) -> None:
    wrong = sizes[sizes != width]
    if len(wrong):
        raise SparkfeatError(
            f"Column {column!r} must have steps of width {width}, but one has {wrong[0]} values. "
            "Pad the steps, or leave width out to take one value a step."
        )


def _require_whole_steps(column: str, counts: np.ndarray, width: int) -> None:
    wrong = counts[counts % width != 0]
    if len(wrong):
        raise SparkfeatError(
            f"Column {column!r} has a row of {wrong[0]} values, which steps of width {width} do not divide. "
            "Check the width."
        )
