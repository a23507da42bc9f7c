"""The fold of each row, from a column such as a row id or from a hash of the row's inputs. Both are stored formats.

An input is hashed in a form that every route agrees on, so that a row is in one fold wherever it is encoded:

| Read as | Its number |
|---|---|
| "key" | The hash of its key, in which `007`, `7.0` and 7 are one |
| "number" | Its value as a float32, which hides the last digits that parsers and narrower types change |
| "time" | Its whole seconds |

The arithmetic is modulo a prime below 2^31. So every product fits int64, and an ONNX graph can repeat it.
"""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.groups import may_be_text, once_per_array
from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.spellings import typed_keys
from sparkfeat.columns.times import read_wall_clock

READINGS = ("key", "number", "time")
PRIME = 2**31 - 1
NULL_HASH = 1_234_567_891
NUMBER_SCALE = 2.0**40  # It makes whole numbers of the fractions that matter, and loses no bit.

_MULTIPLIER = 950_706_376

_latest = threading.local()


@once_per_array
def read_folds(values: pa.Array, column: str, folds: int) -> np.ndarray:
    """The fold of each row, or `folds` for a null. Every spelling of a value has the same fold, also `007` and 7."""
    hashes, is_null = _key_hashes(values, column)
    return np.where(is_null, folds, hashes % folds).astype(np.int32)


def hash_rows(columns: Mapping[str, pa.Array], inputs: Sequence[tuple[str, str]], constants: Mapping[str, int]) -> Any:
    """int64 [rows], below PRIME. `inputs` has each column with its reading, and `constants` some columns' fixed hashes.

    The target encodings of a batch all ask for the same hash, so each thread remembers its latest.
    """
    arrays = [columns[column] for column, _ in inputs]
    question = (tuple(inputs), dict(constants))
    references, asked, answer = getattr(_latest, "hash", ([], None, None))
    if asked != question or any(reference() is not array for reference, array in zip(references, arrays, strict=True)):
        answer = 0
        for values, (column, reading) in zip(arrays, inputs, strict=True):
            answer = mix(answer, constants[column] if column in constants else hash_input(values, column, reading))
        _latest.hash = (list(map(weakref.ref, arrays)), question, answer)
    return answer


def mix(state: Any, number: Any) -> Any:
    """One step of the hash, for int64 in NumPy or in a graph. The square keeps evenly spaced numbers from lining up."""
    spread = (state + number) * _MULTIPLIER % PRIME
    return (spread * spread + spread) % PRIME


@once_per_array
def hash_input(values: pa.Array, column: str, reading: str) -> np.ndarray:
    """int64 [rows], below PRIME."""
    if reading == "key":
        hashes, is_null = _key_hashes(values, column)
        return np.where(is_null, NULL_HASH, hashes % PRIME)
    if reading == "time":
        seconds = read_wall_clock(values, column, ZoneInfo("UTC"))
        return seconds.fill_null(NULL_HASH).to_numpy() % PRIME
    with np.errstate(over="ignore"):
        numbers = read_matrix(values, column).astype(np.float32).astype(np.float64)
    is_finite = np.isfinite(numbers)
    scaled = np.where(is_finite, numbers, 0) * NUMBER_SCALE
    is_large = np.abs(scaled) >= 2.0**62
    scaled[is_large] = np.fmod(scaled[is_large], PRIME)  # It is exact, but far slower than the integers' remainder.
    whole = np.floor(scaled).astype(np.int64) % PRIME
    return np.where(is_finite.any(axis=1), whole.sum(axis=1) % PRIME, NULL_HASH)  # An array counts as its sum.


def _key_hashes(values: pa.Array, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's hash as int64, and whether it is null."""
    keys, codes = read_keys(values, column)
    hashes = murmur3(typed_keys(keys) if may_be_text(values) else keys)
    return hashes.astype(np.int64)[codes], null_mask(keys)[codes]
