r"""The base of the kinds that look a row's numbers up by its group: `GroupStats` and `TargetEncoded`.

The fit sums over each group. From those sums a kind makes a table with a row for each group, and a last row for any
other. To encode is then one look-up.

A group's key is part of the stored format. It joins the keys of its columns with `|`, in which `\` and `|` are escaped
and a null is `\N`. So `("a|b", None)` is `a\|b|\N`.
"""

import functools
import hashlib
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import column_name
from sparkfeat.columns.keys import (
    KEY_TYPE,
    lose_spelling_as_numbers,
    plain_keys,
    read_keys,
    refuse_fractions,
    require_key_type,
    require_matching_type,
)
from sparkfeat.columns.numbers import FLOAT32_MAX, read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, one_of, some_text, whole_number
from sparkfeat.features.base import Feature, Fit
from sparkfeat.features.outputs import Numbers, Output
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.groups import GroupedRows, SumByGroup
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.simple import NoteSpellings

_Result = TypeVar("_Result")

_SCALES = ("standard", "none")

_GRID = np.arange(21) / 20


@dataclass(frozen=True)
class GroupedFeature(Feature):
    """A group is the rows that have the same values in `_key_columns`. A null is a value like any other."""

    _fit_only: ClassVar[tuple[str, ...]] = ("min_count", "max_size")
    _hashed_as = "key"
    _is_step = False

    if TYPE_CHECKING:  # A kind declares them as fields.

        @property
        def min_count(self) -> int: ...

        @property
        def max_size(self) -> int | None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("scale", one_of, _SCALES)
        self._validate("min_count", whole_number, 1)
        if self.max_size is not None:
            self._validate("max_size", whole_number, 1)

    @property
    @abstractmethod
    def _key_columns(self) -> tuple[str, ...]:
        """The first of `columns`."""

    @abstractmethod
    def _sums_request(self) -> SumByGroup: ...

    @abstractmethod
    def _grouped_rows(self, groups: GroupedRows, *values: pa.Array) -> GroupedRows:
        """Adds what is to be summed. `values` are the feature's columns, and then those that it learns from."""

    @abstractmethod
    def _tabulate(self, statistics: Statistics) -> tuple[list[str], np.ndarray]:
        """The names of the outputs, and `Fit.table`."""

    @property
    def _watched_columns(self) -> tuple[str, ...]:
        return self._key_columns

    def _for_drift(self, fit: Fit) -> Feature:
        return _Groups(self._key_columns, self.request(), name=self.name)

    def check(self, *types: str) -> None:
        for column, type_ in zip(self._key_columns, types, strict=False):
            require_key_type(column, type_)

    def request(self) -> CountKeys:
        return CountKeys(self.name, self.min_count, self.max_size)

    def _requests(self) -> list[Statistic]:
        return [self._sums_request(), NoteSpellings()] if len(self._key_columns) > 1 else [self._sums_request()]

    def _check_values(self, *values: pa.Array) -> None:
        for column, array in zip(self._key_columns, values, strict=False):
            refuse_fractions(array, column)

    def _measure(self, *values: pa.Array) -> list[Any]:
        arrays = values[: len(self._key_columns)]
        rows = self._grouped_rows(GroupedRows(*read_groups(arrays, self._key_columns)), *values)
        if len(arrays) == 1:
            return [rows]
        return [rows, {name: read_keys(array, name)[0] for name, array in zip(self._key_columns, arrays, strict=True)}]

    def _make_fit(self, statistics: Statistics) -> Fit:
        names, table = self._tabulate(statistics)
        digest = hashlib.sha256(np.ascontiguousarray(table, "<f4").data).hexdigest()
        grids = [_quantiles(values, row_counts(statistics)) for values in table[:, -1].T]
        parameters = {"names": names, "grids": grids, "table": digest}
        return Fit(self, replace(statistics, group_sums=None), parameters, table=table)

    def _for_refit(self, fit: Fit, features: Sequence[Feature], types: Mapping[str, str]) -> Feature:
        """The groups get new keys, which must meet the values that are served, as the fitted ones did."""
        for column, fitted_type in zip(self._key_columns, fit.statistics.types, strict=False):
            require_matching_type(column, types[column], fitted_type)
            if family(fitted_type) == "text" and family(types[column]) == "number" and _has_spelled_number(fit, column):
                raise SparkfeatError(
                    f"Column {column!r} was fitted as text that spells numbers in its own way, such as 007, but now "
                    f"holds {types[column]}. Read it as text, as with dtype={{{column!r}: str}}."
                )
        return self

    def _refit(self, fit: Fit, statistics: Statistics) -> Fit:
        """The table is made anew. The grids stay, since a network has placed its pieces by them."""
        made = self._make_fit(statistics)
        kept = {name: fit.parameters[name] for name in ("names", "grids")}
        return replace(fit, statistics=made.statistics, parameters=made.parameters | kept, table=made.table)

    def outputs(self, fit: Fit) -> list[Output]:
        return [Numbers(tuple(fit.parameters["names"]), tuple(map(tuple, fit.parameters["grids"])))]

    def _table_rows(self, fit: Fit, *values: pa.Array) -> np.ndarray:
        """Each row's index in the table. A group that the fit did not keep has -1, the table's last row."""
        count = len(self._key_columns)
        keys, codes = read_groups(values[:count], self._key_columns, fit.statistics.types[:count])
        indices, _ = fit._look_up(keys, type_name(values[0].type) if count == 1 else "string")
        return indices[codes]


@dataclass(frozen=True)
class _Groups(Feature):
    """Counts the groups of new data, which need not have the columns that the fit learnt from."""

    columns: tuple[str, ...]
    counting: CountKeys

    def check(self, *types: str) -> None:
        for column, type_ in zip(self.columns, types, strict=True):
            require_key_type(column, type_)

    def request(self) -> CountKeys:
        return self.counting

    def observe(self, *values: pa.Array) -> Any:
        return read_groups(values, self.columns)

    def outputs(self, fit: Fit) -> list[Output]:
        return []

    def encode(self, fit: Fit, *values: pa.Array) -> list[Any]:
        return []


def read_groups(
    arrays: Sequence[pa.Array], columns: Sequence[str], fitted_types: Sequence[str] = ()
) -> tuple[pa.Array, np.ndarray]:
    """As `read_keys`, for one column or several together. No key is null."""
    parts = []
    for array, column, fitted_type in zip(arrays, columns, fitted_types or ["null"] * len(columns), strict=True):
        keys, codes = read_keys(array, column, fitted_type)
        if len(columns) > 1 and may_be_text(array):  # A vocabulary can match other spellings only of a whole key.
            keys = plain_keys(keys)
        for special in "\\|" if len(columns) > 1 else "\\":
            keys = pc.replace_substring(keys, special, f"\\{special}")
        parts.append((keys.fill_null(b"\\N"), codes))
    return functools.reduce(_joined, parts)


def _joined(first: tuple[pa.Array, np.ndarray], second: tuple[pa.Array, np.ndarray]) -> tuple[pa.Array, np.ndarray]:
    (first_keys, first_codes), (second_keys, second_codes) = first, second
    pairs = pa.array(first_codes.astype(np.int64) * len(second_keys) + second_codes).dictionary_encode()
    in_first, in_second = np.divmod(pairs.dictionary.to_numpy(), len(second_keys))
    keys = pc.binary_join_element_wise(
        first_keys.take(in_first), second_keys.take(in_second), pa.scalar(b"|", KEY_TYPE)
    )
    return keys, pairs.indices.to_numpy()


def _has_spelled_number(fit: Fit, column: str) -> bool:
    if len(fit.feature._watched_columns) > 1:
        return column in fit.statistics.spelled_numbers
    return bool(lose_spelling_as_numbers(fit._vocabulary.keys).any())


def may_be_text(values: pa.Array) -> bool:
    return family(type_name(values.type)) in ("text", None)


def once_per_array(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Keeps a result as long as the array that is the first argument lives, since many features read one column."""
    results: dict[tuple[Any, ...], _Result] = {}

    @functools.wraps(function)
    def cached(values: pa.Array, *arguments: Any) -> _Result:
        key = (id(values), *arguments)
        if key not in results:
            results[key] = function(values, *arguments)
            weakref.finalize(values, results.pop, key, None)
        return results[key]

    return cached


def column_names(what: str, value: Any) -> tuple[str, ...]:
    """One name, or a list of distinct ones."""
    names = [column_name(name) for name in (value if isinstance(value, list | tuple) else [value])]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise SparkfeatError(f"{what} must be a column's name or a list of distinct names, but is {value!r}.")
    return tuple(names)


def column_option(what: str, value: Any) -> str:
    return some_text(what, column_name(value))


def summable_numbers(values: pa.Array, column: str) -> np.ndarray:
    numbers = read_numbers(values, column)
    too_large = numbers[np.isfinite(numbers) & (np.abs(numbers) > FLOAT32_MAX)]
    if len(too_large):
        raise SparkfeatError(f"Column {column!r} holds {too_large[0]}, which is too large for float32. Scale it down.")
    return numbers


def row_counts(statistics: Statistics) -> np.ndarray:
    """How many fitted rows each row of the table serves."""
    counts = np.asarray(statistics.counts)
    return np.append(counts, statistics.counted - counts.sum())


def _quantiles(values: np.ndarray, counts: np.ndarray) -> Sequence[float]:
    order = np.argsort(values)
    ranks = np.cumsum(counts[order])
    return values[order][np.searchsorted(ranks, np.maximum(_GRID * ranks[-1], 1))].tolist()
