"""The order in which keys get their ids."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.vocabulary import packed_keys

_FEW_KEYS = 1000
_FIRST_BYTES = np.array([(1 << 64) - (1 << 64 - 8 * count) for count in range(9)], np.uint64)  # Masks, by their count.


def commonest_first(sums: pa.Table) -> np.ndarray:
    """The order of the rows of a table that has `key` and the members' counts."""
    return highest_first(sums["key"], pooled_counts(sums))


def pooled_counts(sums: pa.Table) -> np.ndarray:
    return np.sum([sums[name].to_numpy() for name in sums.column_names if name.startswith("count_")], axis=0)


def highest_first(keys: pa.ChunkedArray, scores: np.ndarray) -> np.ndarray:
    """The order of the keys by their scores. Ties go by the keys' bytes."""
    if len(keys) <= _FEW_KEYS:
        return _by_comparing(keys, scores)
    # Numbers sort several times quicker than bytes, so only the keys that the numbers leave tied are compared.
    prefixes = _prefixes(keys.cast(KEY_TYPE).combine_chunks())
    order = np.argsort(prefixes)
    order = order[np.argsort(-scores[order], kind="stable")]
    ties_with_next = (np.diff(prefixes[order]) == 0) & (np.diff(scores[order]) == 0)
    is_tied = np.append(ties_with_next, False) | np.append(False, ties_with_next)
    tied = order[is_tied]
    order[is_tied] = tied[_by_comparing(keys.take(tied), scores[tied])]
    return order


def _by_comparing(keys: pa.ChunkedArray, scores: np.ndarray) -> np.ndarray:
    table = pa.table({"score": scores, "key": keys})
    return pc.sort_indices(table, [("score", "descending"), ("key", "ascending")]).to_numpy().astype(np.int64)


def _prefixes(keys: pa.Array) -> np.ndarray:
    """The eight bytes of each key that follow what all have in common, as a number that sorts as they do."""
    least, greatest = pc.min_max(keys).as_py().values()
    common = sum(itertools.takewhile(bool, map(int.__eq__, least, greatest)))
    lengths, text = packed_keys(keys)
    padded = np.append(text, np.zeros(8, np.uint8))
    words: np.ndarray = np.ndarray((len(text) + 1,), ">u8", padded, strides=(1,))  # Element i starts at byte i.
    starts = np.cumsum(lengths, dtype=np.int64) - lengths + common
    return words[starts] & _FIRST_BYTES[np.minimum(lengths - common, 8)]
