"""`Categorical`: values as the ids of a vocabulary. `columns.keys` says which values count as one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.keys import (
    distinct_keys,
    murmur3,
    plain_keys,
    plain_values,
    read_keys,
    read_listed,
    refuse_fractions,
    require_key_type,
)
from sparkfeat.columns.types import element, type_name
from sparkfeat.errors import SparkfeatError, some_text, warn, whole_number
from sparkfeat.features.base import ColumnFeature, Encoded, Fit, spelling_parameters
from sparkfeat.features.outputs import Ids, Output
from sparkfeat.features.recipes import LookUp
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.keys import MAX_KEYS, CountKeys
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.simple import Cells, CountCells, NoteSpellings, hash_histograms
from sparkfeat.vocabulary.memory import ABSENT, FIRST_UNKNOWN_ID, NULL_ID, unknown_ids

MAX_BUCKETS = 1_000_000_000  # With the largest vocabulary, ids still fit in int32.


@dataclass(frozen=True)
class Categorical(ColumnFeature):
    """A column whose values become ids, in one column of `x_cat`.

    Id 0 is padding and 1 is null. Then come `oov_buckets` ids, among which unknown values are hashed. The rest are the
    vocabulary, commonest value first. Ids do not depend on the order or the partitioning of the rows.

    Args:
        column: It holds text, whole numbers, booleans or dates.
        min_count: A value that is seen fewer times than this is unknown.
        max_size: The most values to keep. None keeps all, and 0 keeps none, which is pure hashing.
        oov_buckets: How many ids the unknown values share.
        vocabulary: Features that give the same name here share their ids and their embedding table.
        values: The vocabulary, in the order of its ids. Any other value is unknown. It takes the place of `min_count`
            and `max_size`, and serves the features that share the vocabulary too.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["b", "a", "b"]})
        >>> fitted.encode({"shop": ["b", "a", "new", None]})["x_cat"].tolist()
        [[3], [4], [2], [1]]
    """

    _: KW_ONLY
    min_count: int = 1
    max_size: int | None = None
    oov_buckets: int = 1
    vocabulary: str | None = None
    values: Sequence[Any] | None = field(default=None, repr=False)

    kind = "categorical"
    _fit_only = ("min_count", "max_size", "values")
    _hashed_as = "key"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("min_count", whole_number, 1)
        self._validate("oov_buckets", whole_number, 1, MAX_BUCKETS)
        if self.max_size is not None:
            self._validate("max_size", whole_number, 0)
        if self.vocabulary is not None:
            self._validate("vocabulary", some_text)
        if self.values is not None:
            self._validate("values", _values_option, self.column)
            if self.min_count != 1 or self.max_size is not None:
                raise SparkfeatError(
                    f"Feature {self.name!r} lists its values, so min_count and max_size have nothing to choose. "
                    "Leave them out."
                )

    @property
    def _given_values(self) -> Sequence[Any] | None:
        return self.values

    def check(self, *types: str) -> None:
        require_key_type(self.column, *types)

    def request(self) -> CountKeys:
        name = self.vocabulary or self.name
        return CountKeys(name, self.min_count, self.max_size, oov_buckets=self.oov_buckets)

    def _check_values(self, *values: pa.Array) -> None:
        refuse_fractions(values[0], self.column)

    def observe(self, *values: pa.Array) -> tuple[pa.Array, np.ndarray]:
        return read_keys(values[0], self.column)

    def _requests(self) -> list[Statistic]:
        if self.max_size == 0:
            return [self.request(), NoteSpellings(), CountCells()]
        return [self.request(), NoteSpellings()] if self._hashes_cut_values else [self.request()]

    def _measure(self, *values: pa.Array) -> list[Any]:
        keys, codes = self.observe(*values)
        if self.max_size == 0:
            return [(keys, codes), {self.column: keys}, hashed_keys(keys, codes)]
        return [(keys, codes), {self.column: keys}] if self._hashes_cut_values else [(keys, codes)]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if not statistics.counted:
            warn(f"Column {self.column!r} has only nulls, so it adds no value to its vocabulary.")
        vocabulary = statistics.vocabulary
        is_given = statistics.counting and statistics.counting.is_given
        if is_given and vocabulary and statistics.counted and not statistics.count_summary.total:
            example = vocabulary.keys[0].as_py().decode()
            raise SparkfeatError(
                f"No value of column {self.column!r} is among the given values, such as {example!r:.80}, so all would "
                "be unknown. Spell them as the column does, or leave values out."
            )
        # The keys that were cut are gone, but those that stayed show how the column is spelled.
        if vocabulary and self.oov_buckets > 1 and vocabulary.distinct > len(vocabulary):
            return spelling_parameters(statistics, len(vocabulary.respellings(is_typed=False).keys) > 0)
        return spelling_parameters(statistics, statistics.hashes_other_spellings) if self.max_size == 0 else {}

    def outputs(self, fit: Fit) -> list[Output]:
        cardinality = self._first_known_id + len(fit._vocabulary)
        return [Ids(self.name, self.request().vocabulary, cardinality, reserved=self._first_known_id)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        return [encode_ids(fit, values[0], self.column, self.oov_buckets)]

    def _recipe(self, fit: Fit) -> LookUp:
        return LookUp(self.column, fit._vocabulary, self.oov_buckets, fit.is_exact, fit.composes)

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        return fit._vocabulary.values(encoded - self._first_known_id, element(fit.statistics.types[0]))

    @property
    def _hashes_cut_values(self) -> bool:
        return self.oov_buckets > 1 and (self.min_count > 1 or self.max_size is not None)

    @property
    def _first_known_id(self) -> int:
        return FIRST_UNKNOWN_ID + self.oov_buckets


def encode_ids(fit: Fit, values: pa.Array, column: str, oov_buckets: int) -> np.ndarray:
    """The id of each value in the fit's vocabulary."""
    if pa.types.is_union(values.type):  # The spellings that a value meets depend on its own type.
        return by_member(values, lambda member: pa.array(encode_ids(fit, member, column, oov_buckets))).to_numpy()
    keys, codes = read_keys(values, column, element(fit.statistics.types[0]))
    indices, hashes = fit._look_up(keys, type_name(values.type))
    ids = indices + np.int32(FIRST_UNKNOWN_ID + oov_buckets)
    unknown = (indices == ABSENT).nonzero()[0]
    if len(unknown):
        ids[unknown] = unknown_ids(hashes[unknown], oov_buckets)
    if keys.null_count:
        ids[null_mask(keys)] = NULL_ID
    return ids.take(codes)


def hashed_keys(keys: pa.Array, codes: np.ndarray) -> dict[str, Cells]:
    """What `CountCells` takes, from what `read_keys` gives. Nulls are left out."""
    counts = np.where(null_mask(keys), 0, np.bincount(codes, minlength=len(keys)))
    return hash_histograms(murmur3(plain_keys(keys.fill_null(b""))), counts)


def _values_option(what: str, value: Any, column: str) -> tuple[Any, ...]:
    values = read_listed(what, value, column)
    if not 0 < len(values) <= MAX_KEYS:
        raise SparkfeatError(f"{what} must have from 1 to {MAX_KEYS:,} values, but has {len(values):,}.")
    refuse_fractions(values, column)
    return plain_values(what, values, distinct_keys(what, values, column))
