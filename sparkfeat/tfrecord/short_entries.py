"""A short cut for many small `Example`s, whose features may come in any order.

In an entry of under 128 bytes, every length is one byte. With one packed list or one string, the entry is:

    0A length   0A length name   12 length   kind length   0A length payload

So a few wide reads check all of it. Records with anything else are left to the general decoder, which finds the faults.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.tfrecord.wire import FIRST, SECOND, THIRD, Spans

MIN_RECORDS = 48

_U = np.uint64
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], _U)  # Masks, by their count of bytes.
_HEADS = 10  # The bytes of an entry's five tags and five lengths.
_MAX_NAMES = 1000
_MAX_CELLS = 1 << 22


class Payloads(NamedTuple):
    kind: int
    spans: Spans


def short_entries(data: np.ndarray, maps: Spans) -> dict[bytes, Payloads] | None:
    """By each feature's name, its payload in each row that has it. `maps` has one span for each row."""
    if len(maps) < MIN_RECORDS:
        return None
    # A few records show soon whether the whole chunk is worth trying.
    return _read(data, maps[:: len(maps) // 8].numbered()) and _read(data, maps)


def _read(data: np.ndarray, maps: Spans) -> dict[bytes, Payloads] | None:
    walked = _walk(data, maps)
    if walked is None:
        return None
    rows, starts = walked
    # Element i is the word that starts at byte i. An entry's last read may take 2 bytes of the record's checksum.
    words: np.ndarray = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    heads = words[starts]
    name_sizes = heads.view(np.uint8)[3::8]
    payload_sizes = heads.view(np.uint8)[1::8].astype(np.int16) - name_sizes - (_HEADS - 2)
    if ((heads.astype(np.uint32) & np.uint32(0xFF00FF)) != FIRST << 16 | FIRST).any() or payload_sizes.min() < 0:
        return None
    tails_at = starts + (name_sizes + 4)
    tails = words[tails_at]
    expected = payload_sizes.astype(_U) * _U(0x01_00_01_00_01_00) + _U(FIRST << 32 | 2 << 24 | 4 << 8 | SECOND)
    if ((tails & _U(0xFF_FF_FF_00_FF_FF)) != expected).any():
        return None

    codes, count = _codes(words, starts, heads, tails.view(np.uint8)[2::8])
    if count > _MAX_NAMES or count * len(maps) > _MAX_CELLS:
        return None
    grid = np.zeros((count, len(maps)), np.int64)  # Where each entry starts its payload, and the size of that.
    grid.ravel()[codes * len(maps) + rows] = (tails_at + 6) << 7 | payload_sizes
    if np.count_nonzero(grid) < len(starts):  # A record has a name twice.
        return None
    examples = np.empty(count, np.int64)
    examples[codes] = np.arange(len(codes))
    features = {}
    for example, cells in zip(examples.tolist(), grid, strict=True):
        owners = maps.owners if cells.all() else np.flatnonzero(cells)
        cells = cells if len(owners) == len(maps) else cells[owners]
        name = data[starts[example] + 4 : tails_at[example]].tobytes()
        kind = int(data[tails_at[example] + 2])
        if name in features or kind not in (FIRST, SECOND, THIRD):
            return None
        payload_starts = cells >> 7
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
        if sizes.max() >= 128 or sizes.min() < _HEADS - 2 or len(all_rows) * len(maps) > _MAX_CELLS:
            return None
        all_rows.append(rows)
        all_starts.append(at)
        at = at + (sizes + 2)
    if not all_rows:
        return None
    if len(all_rows[-1]) == len(maps):  # Every row has as many, so they can go in the order of the data, as is quicker.
        return maps.owners.repeat(len(all_rows)), np.array(all_starts).T.ravel()
    return np.concatenate(all_rows), np.concatenate(all_starts)


def _codes(words: np.ndarray, starts: np.ndarray, heads: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each entry's name and kind, and how many there are. It takes in a few bytes at a time."""
    sizes = heads.view(np.uint8)[3::8].astype(np.intp)
    parts = heads & _FIRST_BYTES[np.minimum(np.arange(128) + 4, 8)].take(sizes)  # It has the name's size and 4 bytes.
    parts.view(np.uint8)[1::8] = kinds
    coded = pa.array(parts).dictionary_encode()
    for done in range(4, int(sizes.max()), 6):
        if len(coded.dictionary) > _MAX_NAMES:  # The caller gives up.
            break
        parts = words[np.minimum(starts + (4 + done), len(words) - 1)]
        parts &= _FIRST_BYTES[np.clip(np.arange(128) - done, 0, 6)].take(sizes)
        coded = pa.array(coded.indices.to_numpy().astype(_U) << _U(48) | parts).dictionary_encode()
    return coded.indices.to_numpy(), len(coded.dictionary)
