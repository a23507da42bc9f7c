"""MurmurHash3 (x86, 32 bits, seed 0) over a whole Arrow column. The hash is part of the stored format."""

import struct

import numpy as np
import pyarrow as pa

FEW_KEYS = 12  # Up to so many, plain Python is quicker than setting up the work on arrays.

_U = np.uint32
_MASK = 0xFFFFFFFF
_TAIL_MASKS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], _U)
_STEP_BYTES = 16  # To fetch so many bytes of each key takes no longer than to fetch four.
_BLOCK = 1 << 16  # Keys hashed at a time, so that the working arrays stay in the processor's cache.


def murmur3(keys: pa.LargeBinaryArray) -> np.ndarray:
    """Returns the hash of each key, as uint32 [len(keys)]. The hash of a null is arbitrary."""
    if len(keys) <= FEW_KEYS:
        return np.array([hash_one(key or b"") for key in keys.to_pylist()], _U)
    hashes = np.empty(len(keys), _U)
    for start in range(0, len(keys), _BLOCK):
        hashes[start : start + _BLOCK] = _hash_block(keys.slice(start, _BLOCK))
    return hashes


def hash_one(key: bytes) -> int:
    state = 0
    for word in struct.unpack_from(f"<{len(key) // 4}I", key):
        word = word * 0xCC9E2D51 & _MASK
        state ^= (word << 15 | word >> 17) * 0x1B873593 & _MASK
        state = ((state << 13 | state >> 19) * 5 + 0xE6546B64) & _MASK
    if tail := key[len(key) & ~3 :]:
        word = int.from_bytes(tail, "little") * 0xCC9E2D51 & _MASK
        state ^= (word << 15 | word >> 17) * 0x1B873593 & _MASK
    state ^= len(key)
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return state ^ state >> 16


def _hash_block(keys: pa.LargeBinaryArray) -> np.ndarray:
    """Hashes all the keys together, four bytes of each at a time."""
    _, offset_buffer, data = keys.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(keys) + 1, keys.offset * 8)
    size = int(offsets[-1] - offsets[0])
    starts = offsets[:-1] - offsets[0]
    lengths = np.diff(offsets)
    # Up to the length of the shortest key, all rows are mixed at once, which is quicker than selecting rows. Empty
    # and null keys would make that length 0, so they are mixed with whatever bytes follow them, and reset below.
    is_empty = lengths == 0
    shortest = int(lengths.min(initial=size, where=~is_empty)) & ~3
    padded = np.zeros(size + shortest + 4, np.uint8)
    if size:
        padded[:size] = np.frombuffer(data, np.uint8, size, int(offsets[0]))
    # Element i is the little-endian word that starts at byte i.
    words: np.ndarray = np.ndarray((len(padded) - 3,), "<u4", padded, strides=(1,))

    state = np.zeros(len(keys), _U)
    for position in range(0, shortest, _STEP_BYTES):
        width = min(_STEP_BYTES, shortest - position)
        pieces: np.ndarray = np.ndarray((len(padded) - width + 1,), f"V{width}", padded, strides=(1,))
        for word in pieces[starts + position].view("<u4").reshape(len(keys), -1).T:
            state = _mix(state, word)
    state[is_empty] = 0
    longer = np.arange(len(keys))
    for position in range(shortest, int(lengths.max()) & ~3, 4):
        longer = longer[lengths[longer] >= position + 4]
        state[longer] = _mix(state[longer], words[starts[longer] + position])
    if (tail_lengths := lengths & 3).any():
        state ^= _scramble(words[starts + (lengths & ~3)] & _TAIL_MASKS[tail_lengths])

    state ^= lengths.astype(_U)
    state = (state ^ (state >> _U(16))) * _U(0x85EBCA6B)
    state = (state ^ (state >> _U(13))) * _U(0xC2B2AE35)
    return state ^ (state >> _U(16))


def _mix(state: np.ndarray, word: np.ndarray) -> np.ndarray:
    return _rotate(state ^ _scramble(word), 13) * _U(5) + _U(0xE6546B64)


def _scramble(word: np.ndarray) -> np.ndarray:
    return _rotate(word * _U(0xCC9E2D51), 15) * _U(0x1B873593)


def _rotate(word: np.ndarray, bits: int) -> np.ndarray:
    return (word << _U(bits)) | (word >> _U(32 - bits))
