"""What each sampled column is good for: to be summed, to filter by, to be counted as distinct values, or nothing."""

import re
from collections.abc import Collection, Mapping
from enum import Enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.events.timeline import without_nan
from sparkfeat.inference.values import ENOUGH_ROWS, names_a_code, names_a_time, names_an_amount, ranks

_FEW_CATEGORIES = 24
_EARLIEST_EPOCH = 1e8  # Seconds from 1970 to 1973.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Role(Enum):
    AMOUNT = "amount"
    FLAG = "flag"  # Two numbers, or booleans. It serves as an amount and as a category.
    CATEGORY = "category"  # A few values.
    ID = "id"  # Many values, which repeat.
    TIME = "time"


def find_roles(columns: Mapping[str, pa.Array], keys: Collection[str]) -> dict[str, Role]:
    """The role of each column that has one."""
    roles = {name: _role(name, values, name in keys) for name, values in columns.items()}
    return {name: role for name, role in roles.items() if role is not None}


def _role(name: str, values: pa.Array, is_key: bool) -> Role | None:
    kind = family(type_name(values.type))
    is_present = ~null_mask(values)
    present = values.filter(pa.array(is_present))
    if not len(present) or kind == "time_of_day" or type_name(values.type) == "binary":
        return None
    if kind == "time" or (kind == "text" and all(map(_ISO_DATE.match, pc.min_max(present).as_py().values()))):
        return Role.TIME
    distinct = len(pc.unique(present))
    if distinct == 1 and is_present.all():
        return None
    if kind == "text" or is_key:
        return _role_of_codes(distinct, len(present))
    numbers = read_numbers(present, name)
    are_whole = bool((numbers == np.floor(numbers)).all())
    if distinct <= 2 and are_whole and kind != "duration":
        return Role.FLAG
    if are_whole and kind == "number" and names_a_code(name):
        return _role_of_codes(distinct, len(present))
    if kind == "number" and names_a_time(name) and numbers.min() >= _EARLIEST_EPOCH:
        return Role.TIME
    expected_repeats = len(numbers) ** 2 / (2 * (np.ptp(numbers) + 1))
    is_row_number = are_whole and distinct == len(numbers) and expected_repeats > 10 and not names_an_amount(name)
    return None if is_row_number else Role.AMOUNT


def _role_of_codes(distinct: int, rows: int) -> Role | None:
    if distinct <= _FEW_CATEGORIES:
        return Role.CATEGORY
    return Role.ID if distinct < 0.9 * rows else None


def follows(values: pa.Array, times: np.ndarray) -> bool:
    """Whether numbers rise or fall with the times, as a serial number, a running total or another clock does."""
    numbers = read_numbers(values, "values")
    is_present = np.isfinite(numbers)
    if is_present.sum() < ENOUGH_ROWS:
        return False
    return abs(correlation(ranks(numbers[is_present]), ranks(times[is_present]))) > 0.95


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, or 0 if either is constant."""
    first, second = first - first.mean(), second - second.mean()
    scale = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / scale) if scale > 1e-12 else 0.0


def codes_of(values: pa.Array) -> np.ndarray:
    """The place of each value among the sorted distinct ones, which no order of the rows changes. A null has -1."""
    values = without_nan(values)
    if values.null_count == len(values):
        return np.full(len(values), -1)
    distinct = pc.unique(values).drop_null()
    return pc.index_in(values, value_set=distinct.take(pc.sort_indices(distinct))).fill_null(-1).to_numpy().astype(int)


def combined(codes: list[np.ndarray]) -> np.ndarray:
    """One code for each combination of several, or -1 where one of them is."""
    result = codes[0]
    for further in codes[1:]:
        pairs = np.unique(result * (further.max(initial=0) + 2) + further, return_inverse=True)[1]
        result = np.where((result < 0) | (further < 0), -1, pairs)
    return result
