"""`Cross`: a combination of columns as one hashed id."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import column_name
from sparkfeat.columns.keys import KEY_TYPE, murmur3, plain_keys, read_keys, refuse_fractions, require_key_type
from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.features.base import Encoded, Feature, Fit, spelling_parameters
from sparkfeat.features.categorical import MAX_BUCKETS
from sparkfeat.features.grouped import may_be_text
from sparkfeat.features.outputs import Ids, Output
from sparkfeat.features.recipes import HashTogether
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.simple import CountCells, NoteSpellings, counted, hash_histograms
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID, unknown_ids

_JOINED_BYTES = 8 << 20
_LONG_BYTES = 256


@dataclass(frozen=True)
class Cross(Feature):
    """A combination of columns, hashed into one column of `x_cat`.

    The id is 2 plus the hash, modulo `buckets`, of a text in which each value is `LENGTH:KEY` and a null is `-`.
    So `("ab", None)` is `2:ab-`, and no two combinations have one text. Values match as in `Categorical`.

    Args:
        columns: Two or more. Each holds text, whole numbers, booleans or dates.
        buckets: How many ids the combinations share.
        name: What the feature is called. By default it is the names of the columns, joined by "_x_".

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"shop": ["a", "a", "b"], "day": [1, 1, 1]}
        >>> fitted = sf.fit([sf.Cross(["shop", "day"], buckets=1000)], rows)
        >>> fitted.cardinalities
        {'shop_x_day': 1002}
        >>> first, second, third = fitted.encode(rows)["x_cat"][:, 0].tolist()
        >>> first == second != third
        True
    """

    columns: tuple[str, ...]
    _: KW_ONLY
    buckets: int

    kind = "cross"
    _hashed_as = "key"

    def __post_init__(self) -> None:
        if not isinstance(self.columns, list | tuple) or len(self.columns) < 2:
            raise SparkfeatError(f"A Cross needs a list of two or more columns, but has {self.columns!r}.")
        object.__setattr__(self, "columns", tuple(map(column_name, self.columns)))
        super().__post_init__()
        self._validate("buckets", whole_number, 1, MAX_BUCKETS)

    def check(self, *types: str) -> None:
        for column, type_ in zip(self.columns, types, strict=True):
            require_key_type(column, type_)

    def _check_values(self, *values: pa.Array) -> None:
        for column, array in zip(self.columns, values, strict=True):
            refuse_fractions(array, column)

    def _requests(self) -> list[Statistic]:
        return [NoteSpellings(), CountCells()]

    def _measure(self, *values: pa.Array) -> list[Any]:
        self.observe(*values)
        read = {column: read_keys(array, column) for column, array in zip(self.columns, values, strict=True)}
        spellings = {column: keys for column, (keys, _) in read.items()}
        texts = [_with_length(plain_keys(keys)) for keys in spellings.values()]
        hashes = _hash_rows(texts, [codes for _, codes in read.values()])
        return [spellings, hash_histograms(*counted(hashes))]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        return spelling_parameters(statistics, statistics.hashes_other_spellings)

    def outputs(self, fit: Fit) -> list[Output]:
        cardinality = FIRST_UNKNOWN_ID + self.buckets
        return [Ids(self.name, self.name, cardinality, reserved=cardinality)]

    def _recipe(self, fit: Fit) -> HashTogether:
        return HashTogether(self.columns, self.buckets, fit.is_exact)

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        texts, codes = [], []
        for column, array, fitted_type in zip(self.columns, values, fit.statistics.types, strict=True):
            keys, row_codes = read_keys(array, column, fitted_type)
            if not fit.is_exact and may_be_text(array):
                keys = plain_keys(keys)
            texts.append(_with_length(keys))
            codes.append(row_codes)
        return [unknown_ids(_hash_rows(texts, codes), self.buckets)]


def _with_length(keys: pa.Array) -> pa.Array:
    lengths = pc.binary_length(keys).cast(pa.string()).cast(KEY_TYPE)
    return pc.binary_join_element_wise(lengths, keys, _bytes(b":")).fill_null(_bytes(b"-"))


def _hash_rows(texts: list[pa.Array], codes: list[np.ndarray]) -> np.ndarray:
    """`texts` has the distinct texts of each column, and `codes` each row's index among them.

    Rows of long texts are joined a few at a time, and each combination of them once.
    """
    longest = sum(pc.max(pc.binary_length(distinct)).as_py() for distinct in texts)
    indices = np.arange(len(codes[0]))
    if longest > _LONG_BYTES:
        combinations, indices = np.unique(codes, axis=1, return_inverse=True)
        codes = list(combinations)
    step = max(1, _JOINED_BYTES // longest)
    hashes = []
    for start in range(0, max(len(codes[0]), 1), step):
        rows = slice(start, start + step)
        parts = [distinct.take(row_codes[rows]) for distinct, row_codes in zip(texts, codes, strict=True)]
        hashes.append(murmur3(pc.binary_join_element_wise(*parts, _bytes(b""))))
    return np.concatenate(hashes)[indices.ravel()]


def _bytes(value: bytes) -> pa.Scalar:
    return pa.scalar(value, KEY_TYPE)
