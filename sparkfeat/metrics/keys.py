"""The ids of slices, groups and rows. An id is a 64-bit hash of values, so machines agree without a dictionary.

Values are matched as categories are: `1`, `1.0` and `"1"` are one value, and NaN is null.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import name_list
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError, some_text

OVERALL = 0  # The slice of all rows. The id of any other slice is odd.
NO_GROUP = 0  # Likewise.

Keys = list[bytes | None]  # One for each column.

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def key_columns(what: str, given: Any) -> list[str]:
    """The argument `group` or `by`, as a list."""
    if given is None:
        return []
    if not isinstance(given, str | list | tuple):
        raise SparkfeatError(f"{what} must name a column, or be a list of names, but is a {type(given).__name__}.")
    return [some_text(what, name) for name in name_list(given)]


def require_key_types(types: Mapping[str, str]) -> None:
    for name, type_ in types.items():
        if family(type_) in (None, "duration", "time_of_day"):
            raise SparkfeatError(
                f"Column {name!r} holds {type_}, so it makes no groups or slices. Give a column of text, numbers, "
                "booleans or dates."
            )


def group_ids(columns: Mapping[str, pa.Array]) -> np.ndarray:
    """int64 [rows]. A row with a null in any of the columns has `NO_GROUP`."""
    read = [read_keys(composed(values), name) for name, values in columns.items()]
    is_null = [keys.is_null().to_numpy(zero_copy_only=False)[codes] for keys, codes in read]
    return np.where(np.any(is_null, axis=0), NO_GROUP, _ids(read))


def slice_ids(columns: Mapping[str, pa.Array]) -> tuple[np.ndarray, dict[int, Keys]]:
    """int64 [rows], and the keys that each id stands for. Null is a value like any other."""
    read = [read_keys(composed(values), name) for name, values in columns.items()]
    ids = _ids(read)
    distinct, first_rows = np.unique(ids, return_index=True)
    by_column = [keys.take(codes[first_rows]).to_pylist() for keys, codes in read]
    return ids, dict(zip(distinct.tolist(), map(list, zip(*by_column, strict=True)), strict=True))


def row_ids(columns: Iterable[np.ndarray | pa.Array], rows: int) -> np.ndarray:
    """int64 [rows], a hash of each row's numbers. A column is [rows, ...], or Arrow lists."""
    ids = np.zeros(rows, np.uint64)
    for values in columns:
        if isinstance(values, np.ndarray):
            numbers, lengths = values.ravel(), np.full(rows, values.size // rows)
        else:
            numbers = values.flatten().to_numpy(zero_copy_only=False)
            lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        stops = np.cumsum(lengths)
        positions = np.arange(len(numbers)) - np.repeat(stops - lengths, lengths)
        hashes = mixed([positions + 1, numbers.astype(np.float64), positions])
        running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
        ids = mixed([ids, running[stops] - running[stops - lengths]])
    return ids.view(np.int64)


def mixed(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A uint64 hash of several columns of 8-byte values."""
    state: Any = np.uint64(0)
    for values in columns:
        state = (state ^ values.view(np.uint64)) * _MIXER
        state ^= state >> np.uint64(32)
    return state


def _ids(read: Sequence[tuple[pa.Array, np.ndarray]]) -> np.ndarray:
    return mixed(_hashes(keys)[codes] for keys, codes in read).view(np.int64) | 1


def _hashes(keys: pa.Array) -> np.ndarray:
    digests = [bytes(8) if key is None else hashlib.blake2b(key, digest_size=8).digest() for key in keys.to_pylist()]
    return np.frombuffer(b"".join(digests), "<u8")
