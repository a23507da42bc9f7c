from dataclasses import KW_ONLY, dataclass

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.features.base import Encoded, Feature, Fit
from sparkfeat.features.categorical import MAX_BUCKETS
from sparkfeat.hashing import murmur3
from sparkfeat.keys import KEY_TYPE, read_keys, refuse_fractions, require_key_type
from sparkfeat.outputs import Ids, Output
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID, unknown_ids


@dataclass(frozen=True)
class Cross(Feature):
    """A combination of columns, hashed into one column of `x_cat`. Its name is theirs, joined by "_x_".

    The id is 2 plus the hash, modulo `buckets`, of a text in which each value is `LENGTH:KEY` and a null is `-`.
    So `("ab", null)` is `2:ab-`, and no two combinations have one text.
    """

    columns: tuple[str, ...]
    _: KW_ONLY
    buckets: int

    kind = "cross"

    def __post_init__(self) -> None:
        if not isinstance(self.columns, list | tuple) or len(self.columns) < 2:
            raise SparkfeatError(f"A Cross needs a list of two or more columns, but has {self.columns!r}.")
        object.__setattr__(self, "columns", tuple(self.columns))
        super().__post_init__()
        self.validate("buckets", whole_number, 1, MAX_BUCKETS)

    def check(self, *types: str) -> None:
        for column, type_ in zip(self.columns, types, strict=True):
            require_key_type(column, type_)

    def screen(self, *values: pa.Array) -> None:
        for column, one in zip(self.columns, values, strict=True):
            refuse_fractions(one, column)

    def outputs(self, fit: Fit) -> list[Output]:
        cardinality = FIRST_UNKNOWN_ID + self.buckets
        return [Ids(self.name, self.name, cardinality, reserved=cardinality)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        texts = []
        for one, column, fitted_type in zip(values, self.columns, fit.statistics.types, strict=True):
            keys, codes = read_keys(one, column, fitted_type)
            lengths = pc.binary_length(keys).cast(pa.string()).cast(KEY_TYPE)
            texts.append(pc.binary_join_element_wise(lengths, keys, _bytes(b":")).fill_null(_bytes(b"-")).take(codes))
        hashes = murmur3(pc.binary_join_element_wise(*texts, _bytes(b"")))
        return [unknown_ids(hashes, self.buckets)]


def _bytes(value: bytes) -> pa.Scalar:
    return pa.scalar(value, KEY_TYPE)
