"""A short cut for many small `Example`s, whose features may come in any order.

In an entry of under 128 bytes, every length is one byte. With one packed list or one string, the entry is:

    0A length   0A length name   12 length   kind length   0A length payload

So a few wide reads check all of it. Records with anything else are left to the general decoder, which finds the faults.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.tfrecord.wire import FIRST, FIRST_BYTES, SECOND, THIRD, Spans, words_at

MIN_RECORDS = 48

_U = np.uint64
_HEADS = 10  # The bytes of an entry's five tags and five lengths.
_MAX_NAMES = 1000
_MAX_SHORT_CELLS = 1 << 22
_MAX_BYTES = 1 << 25  # A place and a size of 7 bits share 32.


class Payloads(NamedTuple):
    kind: int
    spans: Spans


def short_entries(data: np.ndarray, maps: Spans) -> dict[bytes, Payloads] | None:
    """By each feature's name, its payload in each row that has it. `maps` has one span for each row."""
    if len(maps) < MIN_RECORDS or len(data) > _MAX_BYTES:
        return None
    # A few records show soon whether the whole chunk is worth trying.
    return _read(data, maps[:: len(maps) // 8].numbered()) and _read(data, maps)


def _read(data: np.ndarray, maps: Spans) -> dict[bytes, Payloads] | None:
    walked = _walk(data, maps)
    if walked is None:
        return None
    rows, starts = walked
    words = words_at(data, "<u8")  # An entry's last read may take 2 bytes of the record's checksum.
    heads = words[starts]
    sizes = heads.view(np.uint8)[1::8].copy()
    name_sizes = heads.view(np.uint8)[3::8].copy()
    has_bad_tags = (heads.astype(np.uint32) & np.uint32(0xFF00FF)) != FIRST << 16 | FIRST
    if has_bad_tags.any() or (name_sizes > sizes - (_HEADS - 2)).any():
        return None
    payload_sizes = sizes - (_HEADS - 2) - name_sizes
    tails = words[4:][starts + name_sizes]
    kinds = tails.view(np.uint8)[2::8].copy()
    tails &= _U(0xFF_FF_FF_00_FF_FF)
    tails -= payload_sizes * _U(0x01_00_01_00_01_00)
    if (tails != _U(FIRST << 32 | 2 << 24 | 4 << 8 | SECOND)).any():
        return None

    codes, count = _codes(words, starts, heads, name_sizes, kinds)
    if count > _MAX_NAMES or count * len(maps) > _MAX_SHORT_CELLS:
        return None
    grid = np.zeros((count, len(maps)), np.uint32)  # Where each entry starts, and the size of its payload.
    grid.ravel()[codes * np.intp(len(maps)) + rows] = starts.astype(np.uint32) << 7 | payload_sizes
    if np.count_nonzero(grid) < len(starts):  # A record has a name twice.
        return None
    features = {}
    for cells in grid:
        owners = maps.owners if cells.all() else np.flatnonzero(cells)
        cells = cells if len(owners) == len(maps) else cells[owners]
        first = int(cells[0]) >> 7
        name = data[first + 4 : first + 4 + int(data[first + 3])].tobytes()
        kind = int(data[first + 6 + len(name)])
        if name in features or kind not in (FIRST, SECOND, THIRD):
            return None
        payload_starts = (cells >> 7).astype(np.int64) + (_HEADS + len(name))
        features[name] = Payloads(kind, Spans(owners, payload_starts, payload_starts + (cells & 127)))
    return dict(sorted(features.items(), key=lambda item: item[1].spans.starts[0]))


def _walk(data: np.ndarray, maps: Spans) -> tuple[np.ndarray, np.ndarray] | None:
    """The row and the start of each entry. Each round takes the next entry of every row that has one."""
    rows, at, ends = maps.owners, maps.starts, maps.ends
    all_rows: list[np.ndarray] = []
    all_starts: list[np.ndarray] = []
    while len(at):
        has_more = at < ends
        if not has_more.all():
            if (at > ends).any():
                return None
            rows, at, ends = rows[has_more], at[has_more], ends[has_more]
            continue
        sizes = data[1:].take(at)
        if sizes.max() >= 128 or sizes.min() < _HEADS - 2 or len(all_rows) * len(maps) > _MAX_SHORT_CELLS:
            return None
        all_rows.append(rows)
        all_starts.append(at)
        at = at + (sizes + 2)
    if not all_rows:
        return None
    if len(all_rows[-1]) == len(maps):  # Every row has as many, so they can go in the order of the data, as is quicker.
        return maps.owners.repeat(len(all_rows)), np.array(all_starts).T.ravel()
    return np.concatenate(all_rows), np.concatenate(all_starts)


def _codes(
    words: np.ndarray, starts: np.ndarray, heads: np.ndarray, sizes: np.ndarray, kinds: np.ndarray
) -> tuple[np.ndarray, int]:
    """A number for each entry's name and kind, and how many there are. It takes in a few bytes at a time."""
    parts = FIRST_BYTES[np.minimum(np.arange(128) + 4, 8)].take(sizes)
    parts &= heads  # It has the name's size and 4 bytes.
    parts.view(np.uint8)[1::8] = kinds
    coded = pa.array(parts).dictionary_encode()
    for done in range(4, int(sizes.max()), 6):
        if len(coded.dictionary) > _MAX_NAMES:  # The caller gives up.
            break
        parts = words[np.minimum(starts + (4 + done), len(words) - 1)]
        parts &= FIRST_BYTES[np.clip(np.arange(128) - done, 0, 6)].take(sizes)
        coded = pa.array(coded.indices.to_numpy().astype(_U) << _U(48) | parts).dictionary_encode()
    return coded.indices.to_numpy(), len(coded.dictionary)
