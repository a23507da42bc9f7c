"""Decodes records into Arrow lists, just as they are stored. `wire` splits the messages, which nest like this:

    SequenceExample  1: Features, 2: FeatureLists    An Example is one with no FeatureLists.
    Features         1: entries                      FeatureLists has the same form.
    entry            1: name, 2: Feature or FeatureList
    FeatureList      1: a Feature for each step
    Feature          1: BytesList, 2: FloatList or 3: Int64List
    each list        1: values

`decode` goes down one level at a time for all of a chunk's records, so it makes no Python object for a value.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.storage.paths import Location
from sparkfeat.tfrecord import wire
from sparkfeat.tfrecord.frames import Chunk, Place, read_chunks
from sparkfeat.tfrecord.wire import FIRST, FIRST_BYTES, SECOND, THIRD, Spans, Unreadable, words_at

MAX_FEATURES = 10_000
TOO_MANY_FEATURES = f"there are over {MAX_FEATURES:,} features, which is the limit. Store them as lists."
KINDS = {FIRST: "bytes", SECOND: "float", THIRD: "int64"}

_PART_TAGS = {FIRST: (FIRST,), SECOND: (FIRST, wire.LONE_FLOAT), THIRD: (FIRST, wire.LONE_VARINT)}
_MAX_CELLS = 1 << 23  # Rows times features in one result. Rare features take room in every row.
_THREADS = 2  # More would only wait for the interpreter's lock.
_THREAD_RECORDS = 100
_THREAD_CHUNK_BYTES = 8 << 20
_LONG_SERIES_BYTES = 1 << 16

# For `_short_payloads`.
_MIN_RECORDS = 48
_ENTRY_OVERHEAD = 10  # The bytes of an entry's five tags and five lengths.
_MAX_NAMES = 1000
_MAX_SHORT_CELLS = 1 << 22
_MAX_BYTES = 1 << 25  # A position and a size of 7 bits share 32 bits.


class Key(NamedTuple):
    """Identifies a feature. A context feature and a feature list may have the same name."""

    name: str
    has_steps: bool  # Whether it is a feature list.


Wanted = Callable[[Key], bool]


class Decoded(NamedTuple):
    """The wanted features of a chunk's records, and the keys of those that were skipped."""

    chunk: Chunk
    features: dict[Key, pa.ListArray]  # list<T> or list<list<T>>, with null for what is absent or has no kind.
    skipped: list[Key]


def decode_file(path: Location, is_wanted: Wanted) -> Iterator[Decoded]:
    """Yields a file's decoded chunks in order, while threads decode the next ones."""
    with ThreadPoolExecutor(_THREADS, "sparkfeat-tfrecord") as pool:
        started: deque[Iterator[Decoded]] = deque()
        for chunk in read_chunks(Place(path), _THREAD_CHUNK_BYTES):
            results = decode(chunk, is_wanted)
            if len(chunk) > _THREAD_RECORDS:
                # Only the first result is decoded ahead, because a chunk's results together can be large.
                started.append(itertools.chain(pool.map(next, [results]), results))
                most_ahead = _THREADS
            else:  # Long records gain less from threads than their extra buffers cost.
                started.append(results)
                most_ahead = 0
            while len(started) > most_ahead:
                yield from started.popleft()
        for results in started:
            yield from results


def decode(chunk: Chunk, is_wanted: Wanted) -> Iterator[Decoded]:
    """Decodes a chunk. It yields one result, or several with fewer rows each if there are many features."""
    try:
        records = Spans(np.arange(len(chunk)), chunk.starts, chunk.ends)
        tags, maps = wire.split(chunk.data, records, FIRST, SECOND)
        is_one_map_each = (tags == FIRST).all() and np.array_equal(maps.owners, records.owners)
        if is_one_map_each and (payloads := _short_payloads(chunk.data, maps)):
            features = {key: _short_column(chunk, *payloads[key]) for key in filter(is_wanted, payloads)}
            yield Decoded(chunk, features, [key for key in payloads if key not in features])
            return
        entries = {}
        for tag, has_steps in ((FIRST, False), (SECOND, True)):
            for name, values in _entries(chunk.data, maps[tags == tag]):
                entries[Key(name, has_steps)] = values
        wanted = [key for key in entries if is_wanted(key)]
        skipped = [key for key in entries if not is_wanted(key)]
        for start, part in chunk.parts(_MAX_CELLS // max(1, len(wanted))):
            features = {key: _column(part, key, _rows(entries[key], start, len(part))) for key in wanted}
            yield Decoded(part, features, skipped)
    except Unreadable as error:
        record = int(chunk.starts.searchsorted(error.position, "right")) - 1
        raise chunk.place.error(record, error.problem) from None


def mixed_kinds(name: str, here: str, before: str) -> str:
    return (
        f"feature {name!r} holds {here} values here, but {before} values before. "
        "Write it with one kind, or leave it out with columns=."
    )


def _entries(data: np.ndarray, maps: Spans) -> Iterator[tuple[str, Spans]]:
    """Yields each feature's name, with the span of its value in each row that has it."""
    parts_by_name: dict[bytes, list[Spans]] = {}
    mixed = []
    for _, entries in wire.rounds(data, maps, FIRST):
        # Most writers give the features in one order, and then a round has one name, which saves a sort.
        name_field = _first_name_field(data, entries)
        values = wire.last_fields(data, entries, name_field, SECOND) if name_field else None
        if values:
            parts_by_name.setdefault(name_field[2:], []).append(values)
        else:
            mixed.append(entries)
    if mixed:
        for name, values in _by_name(data, wire.merged(mixed)):
            parts_by_name.setdefault(name, []).append(values)
    for name, parts in parts_by_name.items():
        values = wire.merged(parts)
        is_last = np.append(values.owners[1:] != values.owners[:-1], True)  # A later entry replaces an earlier one.
        try:
            yield name.decode(), values if is_last.all() else values[is_last]
        except UnicodeDecodeError:
            raise Unreadable(values.starts[0]) from None


def _first_name_field(data: np.ndarray, entries: Spans) -> bytes:
    """The tag, length and name that begin the first entry. Empty unless it begins with a name under 128 bytes."""
    head = data[entries.starts[0] : entries.ends[0]][:129].tobytes()
    has_short_name = len(head) > 1 and head[0] == FIRST and head[1] < 0x80
    return head[: 2 + head[1]] if has_short_name else b""


def _by_name(data: np.ndarray, entries: Spans) -> Iterator[tuple[bytes, Spans]]:
    """Groups the values of entries by their names."""
    fields = list(wire.rounds(data, entries.numbered(), FIRST, SECOND))
    names, values = (_field_of_each(entries, fields, tag) for tag in (FIRST, SECOND))
    coded = wire.gather(data, names).dictionary_encode()
    codes = coded.indices.to_numpy()
    if len(coded.dictionary) > MAX_FEATURES:
        entries.refuse(codes == MAX_FEATURES, TOO_MANY_FEATURES)
    order = np.argsort(codes.astype(np.int16), kind="stable")
    groups = np.split(order, np.bincount(codes).cumsum()[:-1])
    return zip(coded.dictionary.to_pylist(), (values[chosen] for chosen in groups), strict=True)


def _field_of_each(entries: Spans, rounds: list[tuple[np.ndarray, Spans]], tag: int) -> Spans:
    """Each entry's field of this tag. A writer may leave out one that is empty."""
    parts = []
    for tags, fields in rounds:
        has_tag = tags == tag
        if has_tag.any():
            parts.append(fields if has_tag.all() else fields[has_tag])
    tagged = wire.merged(parts or [entries[:0]])
    tagged[1:].refuse(tagged.owners[1:] == tagged.owners[:-1])
    if len(tagged) == len(entries):
        return Spans(entries.owners, tagged.starts, tagged.ends)
    starts, ends = entries.starts.copy(), entries.starts.copy()
    starts[tagged.owners], ends[tagged.owners] = tagged.starts, tagged.ends
    return Spans(entries.owners, starts, ends)


def _rows(values: Spans, start: int, count: int) -> Spans:
    """The spans of `count` rows from row `start`, with the rows numbered from 0."""
    first, stop = values.owners.searchsorted([start, start + count])
    spans = values[first:stop]
    return Spans(spans.owners - start, spans.starts, spans.ends) if start else spans


def _column(chunk: Chunk, key: Key, values: Spans) -> pa.ListArray:
    """Decodes one feature of every record: a list a row, or a list of steps for a feature list."""
    if not key.has_steps:
        return _features(chunk.data, key, values, len(chunk))
    if len(chunk) == len(values) == 1:
        steps = _even_floats(chunk.data, values)
        if steps is not None:
            return _lists(steps, values.owners, np.array([len(steps)]), values.owners, 1)
    _, fields = wire.split(chunk.data, values, FIRST)
    steps = _features(chunk.data, key, fields.numbered(), len(fields))
    return _lists(steps, fields.owners, None, values.owners, len(chunk))


def _features(data: np.ndarray, key: Key, features: Spans, count: int) -> pa.ListArray:
    """Decodes Feature messages into `count` lists. They must all have the same kind."""
    tags, lists = wire.split(data, features, *KINDS)
    if not len(lists):
        return pa.nulls(count, pa.list_(pa.null()))
    kind = int(tags[0])
    is_other_kind = tags != kind
    if is_other_kind.any():
        lists.refuse(is_other_kind, mixed_kinds(key.name, KINDS[int(tags[is_other_kind][0])], KINDS[kind]))
    _, parts = wire.split(data, lists, *_PART_TAGS[kind])
    values, sizes = _values(data, kind, parts)
    return _lists(values, parts.owners, sizes, lists.owners, count)


def _values(data: np.ndarray, kind: int, parts: Spans) -> tuple[pa.Array, np.ndarray | None]:
    """The values of all the parts, and how many each has, or None if that is always one."""
    if kind == FIRST:
        return wire.gather(data, parts), None
    return wire.read_floats(data, parts) if kind == SECOND else wire.read_integers(data, parts)


def _lists(
    values: pa.Array, owners: np.ndarray, sizes: np.ndarray | None, present: np.ndarray, count: int
) -> pa.ListArray:
    """Groups `values` into `count` lists. Lists that are not among `present` are null.

    The values come in runs of `sizes`, or of one value if that is None. `owners` gives the list of each run.
    """
    offsets = np.zeros(count + 1, np.int32)
    offsets[1:] = np.bincount(owners, sizes, count).cumsum()
    valid = np.zeros(count, bool)
    valid[present] = True
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.list_(values.type), count, [bitmap, pa.py_buffer(offsets)], children=[values])


def _even_floats(data: np.ndarray, series: Spans) -> pa.ListArray | None:
    """A fast path for a long feature list whose steps all have the same number of floats. None for any other."""
    start, end = int(series.starts[0]), int(series.ends[0])
    if end - start < _LONG_SERIES_BYTES:
        return None
    # A step is three pairs of a tag and a length, and then `size` bytes of floats.
    size = int(data[start + 5])
    if not 0 < size <= 120 or size % 4 or (end - start) % (size + 6):
        return None
    steps = data[start:end].reshape(-1, size + 6)
    head = np.array([FIRST, size + 4, SECOND, size + 2, FIRST, size], np.uint8).view(np.uint16)
    if len(steps) > wire.MAX_PARTS:
        return None
    pairs = steps.view(np.uint16)
    if any((pairs[:, number] != expected).any() for number, expected in enumerate(head)):
        return None
    values = np.frombuffer(pa.allocate_buffer(len(steps) * size), np.float32)
    values.reshape(len(steps), -1)[:] = steps[:, 6:].view("<f4")
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size // 4, dtype=np.int32), pa.array(values))


class _Payloads(NamedTuple):
    """One feature's packed values, in each row that has it."""

    kind: int
    spans: Spans


def _short_payloads(data: np.ndarray, maps: Spans) -> dict[Key, _Payloads] | None:
    """A fast path for many small `Example`s, whose features may come in any order. `maps` has a span for each row.

    In an entry of under 128 bytes, every length is one byte. With one packed list or one string, the entry is:

        0A length   0A length name   12 length   kind length   0A length payload

    So a few reads of 8 bytes check all of it. For records with anything else it returns None, and the general decoder
    takes them and names any fault.
    """
    if len(maps) < _MIN_RECORDS or len(data) > _MAX_BYTES:
        return None
    # A few records show soon whether the whole chunk is worth trying.
    return _read_short(data, maps[:: len(maps) // 8].numbered()) and _read_short(data, maps)


def _read_short(data: np.ndarray, maps: Spans) -> dict[Key, _Payloads] | None:
    walked = _entry_starts(data, maps)
    if walked is None:
        return None
    rows, starts = walked
    # Check the 4 bytes before each name, and then the 6 after it.
    words = words_at(data, "<u8")  # An entry's last read may take 2 bytes of the record's checksum.
    heads = words[starts]
    sizes = heads.view(np.uint8)[1::8].copy()
    name_sizes = heads.view(np.uint8)[3::8].copy()
    has_bad_tags = (heads.astype(np.uint32) & np.uint32(0xFF00FF)) != FIRST << 16 | FIRST
    if has_bad_tags.any() or (name_sizes > sizes - (_ENTRY_OVERHEAD - 2)).any():
        return None
    payload_sizes = sizes - (_ENTRY_OVERHEAD - 2) - name_sizes
    tails = words[4:][starts + name_sizes]
    kinds = tails.view(np.uint8)[2::8].copy()
    tails &= np.uint64(0xFF_FF_FF_00_FF_FF)
    tails -= payload_sizes * np.uint64(0x01_00_01_00_01_00)
    if (tails != np.uint64(FIRST << 32 | 2 << 24 | 4 << 8 | SECOND)).any():
        return None

    codes, count = _name_codes(words, starts, heads, name_sizes, kinds)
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
        payload_starts = (cells >> 7).astype(np.int64) + (_ENTRY_OVERHEAD + len(name))
        features[name] = _Payloads(kind, Spans(owners, payload_starts, payload_starts + (cells & 127)))
    in_order = sorted(features, key=lambda name: features[name].spans.starts[0])
    try:
        return {Key(name.decode(), has_steps=False): features[name] for name in in_order}
    except UnicodeDecodeError:
        return None


def _entry_starts(data: np.ndarray, maps: Spans) -> tuple[np.ndarray, np.ndarray] | None:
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
        if sizes.max() >= 128 or sizes.min() < _ENTRY_OVERHEAD - 2 or len(all_rows) * len(maps) > _MAX_SHORT_CELLS:
            return None
        all_rows.append(rows)
        all_starts.append(at)
        at = at + (sizes + 2)
    if not all_rows:
        return None
    if len(all_rows[-1]) == len(maps):  # Every row has as many, so they can go in the order of the data, as is quicker.
        return maps.owners.repeat(len(all_rows)), np.array(all_starts).T.ravel()
    return np.concatenate(all_rows), np.concatenate(all_starts)


def _name_codes(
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
        coded = pa.array(coded.indices.to_numpy().astype(np.uint64) << np.uint64(48) | parts).dictionary_encode()
    return coded.indices.to_numpy(), len(coded.dictionary)


def _short_column(chunk: Chunk, kind: int, payloads: Spans) -> pa.ListArray:
    """Decodes one feature of every record, from its one payload in each."""
    values, sizes = _values(chunk.data, kind, payloads)
    if len(payloads) < len(chunk):
        return _lists(values, payloads.owners, sizes, payloads.owners, len(chunk))
    offsets = np.arange(len(chunk) + 1) if sizes is None else np.append(0, np.cumsum(sizes))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
