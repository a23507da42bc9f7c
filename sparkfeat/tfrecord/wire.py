"""Protocol buffers' wire format, for many messages at once. It knows only the tags that examples use.

The protobuf runtime builds a Python object for each value, which is several times slower than TensorFlow.

A message is a series of fields. Each is a tag, and then a length and that many bytes. Where one field ends shows only
from its length, so NumPy cannot work along a message, but it can work across messages: a round reads the next field
of every message at once. For the messages `a1 a2` and `b1`, the first round gives `a1 b1` and the second `a2`. Nothing
is copied on the way: `Spans` point into the chunk's bytes.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A tag is a field's number and its wire type.
FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A  # Each with a length.
LONE_VARINT, LONE_FLOAT = 0x08, 0x0D  # A number of a list that is not packed.

MAX_PARTS = 1 << 25
TOO_MANY = f"a feature has over {MAX_PARTS:,} steps, strings or integers, which is the limit. Split the record."
_MALFORMED = "it is no well-formed Example or SequenceExample. Check what wrote the file."

FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)  # Masks, by their count of bytes.

_HIGH_BITS = np.uint64(0x80_80_80_80_80_80_80_80)
_LOCKSTEP = 48  # With fewer messages than this, a Python loop is quicker than a round of NumPy calls.


class Unreadable(Exception):
    """The data cannot be decoded at the byte `position`."""

    def __init__(self, position: int | np.integer, problem: str = _MALFORMED) -> None:
        self.position = int(position)
        self.problem = problem


@dataclass(frozen=True)
class Spans:
    """Ranges of the data, ascending. `owners` gives the row, or the step, that each belongs to."""

    owners: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Spans":
        return Spans(self.owners[chosen], self.starts[chosen], self.ends[chosen])

    def numbered(self) -> "Spans":
        """The same spans, each as its own owner."""
        return Spans(np.arange(len(self)), self.starts, self.ends)

    def refuse(self, bad: np.ndarray, problem: str = _MALFORMED) -> None:
        """Raises Unreadable at the first span that `bad` marks, if there is one."""
        if bad.any():
            raise Unreadable(self.starts[bad.argmax()], problem)


def words_at(data: np.ndarray, dtype: str) -> np.ndarray:
    """A view of the bytes in which element i is the number that starts at byte i."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))


def split(data: np.ndarray, messages: Spans, *allowed: int) -> tuple[np.ndarray, Spans]:
    """The tag and the content of every field of the messages, in order."""
    all_rounds = list(rounds(data, messages, *allowed))
    if not all_rounds:
        return np.empty(0, np.uint8), messages[:0]
    if len(all_rounds) == 1:
        return all_rounds[0]
    tags, parts = zip(*all_rounds, strict=True)
    order = np.argsort(np.concatenate([part.starts for part in parts]), kind="stable")
    return np.concatenate(tags)[order], _end_to_end(parts)[order]


def rounds(data: np.ndarray, messages: Spans, *allowed: int) -> Iterator[tuple[np.ndarray, Spans]]:
    """Like `split`, but yields the first field of every message, then the second of every message, and so on.

    Once few messages are left, one last round yields all their remaining fields.
    """
    remaining = messages
    has_more = remaining.starts < remaining.ends
    count = 0
    while True:
        if not has_more.all():
            remaining = remaining[has_more]
        if not len(remaining):
            return
        in_lockstep = len(remaining) >= _LOCKSTEP
        heads = remaining if in_lockstep else _walk(data, remaining)
        tags, starts, ends = _read_heads(data, heads.starts)
        heads.refuse((ends > heads.ends) | ~_is_among(tags, allowed))
        count += len(tags)
        if count > MAX_PARTS:
            raise Unreadable(heads.starts[0], TOO_MANY)
        yield tags, Spans(heads.owners, starts, ends)
        if not in_lockstep:
            return
        remaining = Spans(heads.owners, ends, heads.ends)
        has_more = ends < heads.ends


def merged(parts: Sequence[Spans]) -> Spans:
    """The spans of all the parts, in the order of the data."""
    if len(parts) == 1:
        return parts[0]
    whole = _end_to_end(parts)
    return whole[np.argsort(whole.starts, kind="stable")]


def last_fields(data: np.ndarray, messages: Spans, before: bytes, tag: int) -> Spans | None:
    """If every message is the bytes `before` and then one field of this tag, the contents of those fields."""
    if (messages.ends - messages.starts).min() < len(before) + 2:
        return None
    # `before` is compared in the widest words that fit in it. The last word may overlap the one before.
    size = min(8, 1 << (len(before).bit_length() - 1))
    words = words_at(data, f"<u{size}")
    for at in {*range(0, len(before) - size, size), len(before) - size}:
        if (words[messages.starts + at] != np.frombuffer(before, words.dtype, 1, at)).any():
            return None
    tags, starts, ends = _read_heads(data, messages.starts + len(before))
    if (tags == tag).all() and (ends == messages.ends).all():
        return Spans(messages.owners, starts, ends)
    return None


def gather(data: np.ndarray, spans: Spans) -> pa.BinaryArray:
    """The bytes of each span, end to end."""
    offsets = np.zeros(2 * len(spans) + 1, np.int32)
    offsets[1::2], offsets[2::2] = spans.starts, spans.ends
    with_gaps = pa.Array.from_buffers(pa.binary(), 2 * len(spans), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return with_gaps.take(np.arange(1, 2 * len(spans), 2))


def read_floats(data: np.ndarray, spans: Spans) -> tuple[pa.Array, np.ndarray]:
    """Returns the float32 values of all the spans, and how many each span has."""
    sizes = spans.ends - spans.starts
    spans.refuse(sizes & 3 != 0)
    if len(spans) == 1 and sizes[0] > max(len(data) // 2, 1 << 16):
        # A long series stays in the buffer. To be aligned, it moves back over its own tag and length.
        start, end = int(spans.starts[0]), int(spans.ends[0])
        shift = (data.ctypes.data + start) % 4
        if shift:
            data[start - shift : end - shift] = data[start:end]
        content = pa.py_buffer(data[start - shift : end - shift])
    elif len(spans) and (sizes == 4).all():
        content = pa.py_buffer(words_at(data, "<f4")[spans.starts])
    else:
        content = gather(data, spans).buffers()[2]
    return pa.Array.from_buffers(pa.float32(), int(sizes.sum()) >> 2, [None, content]), sizes >> 2


def read_integers(data: np.ndarray, spans: Spans) -> tuple[pa.Array, np.ndarray]:
    """Returns the varints of all the spans as int64, and how many each span has."""
    sizes = spans.ends - spans.starts
    if (lone := _lone_varints(data, spans.starts, sizes)) is not None:
        return pa.array(lone), np.ones_like(sizes)
    spans.refuse((sizes > 0) & (data[spans.ends - 1] >= 0x80))
    content = np.frombuffer(gather(data, spans).buffers()[2], np.uint8, int(sizes.sum()))
    is_last = content < 0x80
    count = np.count_nonzero(is_last)
    if count > MAX_PARTS:
        raise Unreadable(spans.starts[sizes.argmax()], TOO_MANY)
    if count == len(content):
        return pa.array(content.astype(np.int64)), sizes
    bounds = np.append(0, np.flatnonzero(is_last) + 1)
    ends = np.cumsum(sizes)
    too_long = np.flatnonzero(np.diff(bounds) > 10)
    if len(too_long):
        raise Unreadable(spans.starts[np.searchsorted(ends, bounds[too_long[0]], "right")])
    is_one_each = count == len(sizes) and sizes.all()
    counts = np.ones_like(sizes) if is_one_each else np.diff(bounds.searchsorted(ends), prepend=0)
    return pa.array(_read_varints(content, bounds[:-1])[0]), counts


def wrapped(tag: int, contents: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Puts the tag and a length before each content, which makes it a field. A null stays null."""
    lengths = varints(pc.binary_length(contents).fill_null(0).to_numpy())
    return joined(bytes([tag]), lengths, contents)


def joined(*parts: pa.LargeBinaryArray | bytes) -> pa.LargeBinaryArray:
    """Concatenates the parts row by row. A part that is plain bytes goes into every row."""
    operands = [pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part for part in parts]
    separator = pa.scalar(b"", pa.large_binary())
    return pc.binary_join_element_wise(*operands, separator)


def varints(numbers: np.ndarray) -> pa.LargeBinaryArray:
    """Encodes each number as a varint: seven bits a byte, with the high bit set in all but the last byte."""
    values = numbers.astype(np.int64).view(np.uint64)
    bits = int(values.max(initial=0)).bit_length()
    width = max(1, math.ceil(bits / 7))
    digits = np.empty((len(values), width), np.uint8)
    used = np.ones((len(values), width), bool)
    for index in range(width):
        digits[:, index] = values
        values = values >> np.uint64(7)
        has_more = values != 0
        digits[:, index] = (digits[:, index] & 0x7F) | (has_more.view(np.uint8) << 7)
        used[:, index + 1 : index + 2] = has_more[:, None]
    return binary(np.append(0, np.cumsum(used.sum(1))), digits[used])


def binary(offsets: np.ndarray, content: np.ndarray | pa.Buffer) -> pa.LargeBinaryArray:
    """An array of the ranges of `content` between the offsets. The content is not copied."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _end_to_end(parts: Sequence[Spans]) -> Spans:
    owners = np.concatenate([part.owners for part in parts])
    starts = np.concatenate([part.starts for part in parts])
    ends = np.concatenate([part.ends for part in parts])
    return Spans(owners, starts, ends)


def _is_among(tags: np.ndarray, allowed: tuple[int, ...]) -> np.ndarray:
    is_allowed = tags == allowed[0]
    for tag in allowed[1:]:
        is_allowed |= tags == tag
    return is_allowed


def _read_heads(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tags at these positions, and where the contents start and end. An end may lie past the data."""
    tags = data.take(at)
    sizes, starts = _read_varints(data, at + 1)
    ends = starts + np.minimum(sizes.view(np.uint64), np.uint64(len(data))).view(np.int64)
    is_lone = (tags & 7) != 2  # Only wire type 2 has a length.
    if is_lone.any():
        ends = np.where(is_lone, np.where(tags == LONE_FLOAT, at + 5, starts), ends)
        starts = np.where(is_lone, at + 1, starts)
    return tags, starts, ends


def _read_varints(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values as int64, and the position after each. For one of over ten bytes, that is past the data."""
    digits = data.take(at, mode="clip")
    values = (digits & 0x7F).astype(np.int64)
    after = at + 1
    longer = np.flatnonzero(digits >= 0x80)
    for shift in range(7, 70, 7):
        if not len(longer):
            break
        digits = data.take(after[longer], mode="clip")
        values[longer] |= (digits & 0x7F).astype(np.int64) << shift
        after[longer] += 1
        longer = longer[digits >= 0x80]
    after[longer] = len(data) + 1
    return values, after


def _lone_varints(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """A fast path for spans that are each one varint of up to 8 bytes. None for any others."""
    if not len(starts) or sizes.min() < 1 or sizes.max() > 8 or starts[-1] + 8 > len(data):
        return None
    masks = FIRST_BYTES.take(sizes)
    words = words_at(data, "<u8")[starts] & masks
    words ^= masks >> np.uint64(8) & _HIGH_BITS  # Every byte but the last has its high bit set.
    if (words & _HIGH_BITS).any():
        return None
    # Close the gaps between the digits of 7 bits, then between those of 14, and of 28.
    for gap, low in ((1, 0x007F_007F_007F_007F), (2, 0x0000_3FFF_0000_3FFF), (4, 0x0FFF_FFFF)):
        lower = words & np.uint64(low)
        words = lower | (words ^ lower) >> np.uint64(gap)
    return words.view(np.int64)


def _walk(data: np.ndarray, messages: Spans) -> Spans:
    """Finds where each field starts, in plain Python. Each span ends with its message. The caller checks them."""
    view = data.data
    heads = array("q")
    counts = []
    for at, end in zip(messages.starts.tolist(), messages.ends.tolist(), strict=True):
        before = len(heads)
        for _ in range(MAX_PARTS - before):
            if at >= end:
                break
            heads.append(at)
            tag, size = view[at], view[at + 1]  # A checksum follows the record, so this is within the data.
            if tag == LONE_FLOAT:
                at += 5
            elif size < 0x80:
                at += 2 if tag == LONE_VARINT else 2 + size
            else:
                size, at = _read_varint(view, at + 1, end)
                at += 0 if tag == LONE_VARINT else size
        if at < end:
            raise Unreadable(at, TOO_MANY)
        counts.append(len(heads) - before)
    return Spans(messages.owners.repeat(counts), np.frombuffer(heads, np.int64), messages.ends.repeat(counts))


def _read_varint(view: memoryview, at: int, end: int) -> tuple[int, int]:
    """Returns one varint's value, and the position after it."""
    value = 0
    for index, digit in enumerate(view[at : min(at + 10, end)]):
        value |= (digit & 0x7F) << (7 * index)
        if digit < 0x80:
            return value & ((1 << 64) - 1), at + index + 1
    raise Unreadable(at)
