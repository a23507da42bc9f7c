"""An entry's `where`: which events have the wanted values. Both engines test them here, so they cannot differ."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.types import arrow_type, family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.timeline import without_negative_zero
from sparkfeat.events.untyped import INTEGER


def matches(where: Mapping[str, Sequence[Any]], columns: Mapping[str, pa.Array]) -> np.ndarray:
    """Which events meet every condition. There must be at least one."""
    masks = []
    for name, values in where.items():
        column = columns[name]
        mask = as_mask(column.is_null()) & (None in values)
        if column.null_count < len(column):
            wanted = wanted_values(repr(name), values, type_name(column.type), is_untyped=True)  # The plan checked.
            mask |= as_mask(pc.is_in(without_negative_zero(column), without_negative_zero(wanted.cast(column.type))))
        masks.append(mask)
    return np.logical_and.reduce(masks)


def wanted_values(label: str, values: Sequence[Any], type_: str, is_untyped: bool = False) -> pa.Array:
    """The values that are not None, in the column's type. One that the type cannot hold would match nothing.

    In a column that is `Untyped`, `7` and "7" are one value.
    """
    present = [value for value in values if value is not None]
    if not present or type_ == "null":
        return pa.nulls(0)
    if family(type_) in (None, "duration", "time_of_day"):
        raise SparkfeatError(f"where cannot compare column {label}, which holds {type_}. Add a column of booleans.")
    if is_untyped:
        present = [spelled for value in present for spelled in _as_in_file(value, type_)]
    return pa.concat_arrays([pa.array([], arrow_type(type_)), *(_in_type(label, value, type_) for value in present)])


def _as_in_file(value: Any, type_: str) -> list[Any]:
    """It is empty for a text that a column of plain integers cannot have held."""
    if isinstance(value, str) and type_ == "int64":
        return [int(value)] if re.fullmatch(INTEGER, value) and abs(int(value)) < 2**63 else []
    return [str(value) if type(value) is int and type_ == "string" else value]


def _in_type(label: str, value: Any, type_: str) -> pa.Array:
    kind = family(type_)
    if isinstance(value, bool):
        fits = kind != "time"
        # As files spell a boolean.
        spellings = [str(value), str(value).lower(), str(value).upper()] if kind == "text" else [value]
    elif isinstance(value, str):
        fits, spellings = kind in ("text", "time"), [value]
    else:
        fits = kind == "number" or (kind == "bool" and value in (0, 1))
        spellings = [str(value) if stem(type_) == "decimal" else value]
    try:
        if fits:
            return pa.array(spellings).cast(arrow_type(type_))
    except (pa.ArrowException, OverflowError):
        pass
    raise SparkfeatError(
        f"where has {value!r:.80} for column {label}, which holds {type_}, so no event would match. "
        "Give a value of that type."
    )
