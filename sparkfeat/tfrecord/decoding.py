"""Records as Arrow lists, just as they are stored.

SequenceExample  1: Features, 2: FeatureLists    An Example is one with no FeatureLists.
Features         1: entries                      FeatureLists has the same form.
entry            1: name, 2: Feature or FeatureList
FeatureList      1: a Feature for each step
Feature          1: BytesList, 2: FloatList or 3: Int64List
each list        1: values
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.io.paths import Location
from sparkfeat.tfrecord import wire
from sparkfeat.tfrecord.frames import Chunk, Place, read_chunks
from sparkfeat.tfrecord.wire import FIRST, SECOND, THIRD, Spans, Unreadable

MAX_FEATURES = 10_000
TOO_MANY_FEATURES = f"there are over {MAX_FEATURES:,} features, which is the limit. Store them as lists."
KINDS = {FIRST: "bytes", SECOND: "float", THIRD: "int64"}

_MAX_CELLS = 1 << 23  # Rows times features in one result. Rare features take room in every row.
_THREADS = 2  # More would only wait for the interpreter's lock.
_THREAD_RECORDS = 100
_THREAD_CHUNK_BYTES = 8 << 20
_LONG_SERIES_BYTES = 1 << 16


class Key(NamedTuple):
    name: str
    has_steps: bool  # Whether it is a feature list.


Wanted = Callable[[Key], bool]


class Decoded(NamedTuple):
    chunk: Chunk
    features: dict[Key, pa.ListArray]  # list<T> or list<list<T>>, with null for what is absent or has no kind.
    skipped: list[Key]


def decode_file(path: Location, is_wanted: Wanted) -> Iterator[Decoded]:
    """In order, while threads decode the next chunks."""
    with ThreadPoolExecutor(_THREADS, "sparkfeat-tfrecord") as pool:
        started: deque[Iterator[Decoded]] = deque()
        for chunk in read_chunks(Place(path), _THREAD_CHUNK_BYTES):
            results = decode(chunk, is_wanted)
            is_shared = len(chunk) > _THREAD_RECORDS  # Long records gain less than their extra buffers cost.
            # A chunk's later results wait, because together they can be large.
            started.append(itertools.chain(pool.map(next, [results] * is_shared), results))
            while len(started) > _THREADS * is_shared:
                yield from started.popleft()
        for results in started:
            yield from results


def decode(chunk: Chunk, is_wanted: Wanted) -> Iterator[Decoded]:
    """One result, or several if the features are many."""
    try:
        tags, maps = wire.split(chunk.data, Spans(np.arange(len(chunk)), chunk.starts, chunk.ends), FIRST, SECOND)
        entries = {
            Key(name, has_steps): values
            for has_steps in (False, True)
            for name, values in _entries(chunk.data, maps[tags == (SECOND if has_steps else FIRST)])
        }
        wanted = [key for key in entries if is_wanted(key)]
        skipped = [key for key in entries if not is_wanted(key)]
        for start, part in chunk.parts(_MAX_CELLS // max(1, len(wanted))):
            features = {key: _column(part, key, _rows(entries[key], start, len(part))) for key in wanted}
            yield Decoded(part, features, skipped)
    except Unreadable as error:
        raise chunk.place.error(int(chunk.starts.searchsorted(error.position, "right")) - 1, error.problem) from None


def _entries(data: np.ndarray, maps: Spans) -> Iterator[tuple[str, Spans]]:
    """Each name, with its value in each row that has it."""
    found: dict[bytes, list[Spans]] = {}
    mixed = []
    for _, entries in wire.rounds(data, maps, FIRST):
        # Most writers give the features in one order, and then a round has one name, which saves a sort.
        head = data[entries.starts[0] : entries.ends[0]][:129].tobytes()
        head = head[: 2 + head[1]] if len(head) > 1 and head[0] == FIRST and head[1] < 0x80 else b""
        if head and (values := wire.last_fields(data, entries, head, SECOND)):
            found.setdefault(head[2:], []).append(values)
        else:
            mixed.append(entries)
    for name, values in _by_name(data, wire.merged(mixed)) if mixed else ():
        found.setdefault(name, []).append(values)
    for name, parts in found.items():
        values = wire.merged(parts)
        is_last = np.append(values.owners[1:] != values.owners[:-1], True)  # A later entry replaces an earlier one.
        try:
            yield name.decode(), values if is_last.all() else values[is_last]
        except UnicodeDecodeError:
            raise Unreadable(values.starts[0]) from None


def _by_name(data: np.ndarray, entries: Spans) -> Iterator[tuple[bytes, Spans]]:
    fields = list(wire.rounds(data, entries.numbered(), FIRST, SECOND))
    names, values = (_one_each(entries, fields, tag) for tag in (FIRST, SECOND))
    coded = wire.gather(data, names).dictionary_encode()
    codes = coded.indices.to_numpy()
    if len(coded.dictionary) > MAX_FEATURES:
        entries.refuse(codes == MAX_FEATURES, TOO_MANY_FEATURES)
    groups = np.split(np.argsort(codes.astype(np.int16), kind="stable"), np.bincount(codes).cumsum()[:-1])
    return zip(coded.dictionary.to_pylist(), (values[chosen] for chosen in groups), strict=True)


def _one_each(entries: Spans, rounds: list[tuple[np.ndarray, Spans]], tag: int) -> Spans:
    """Each entry's field of this tag. A writer may leave out one that is empty."""
    parts = [fields if is_it.all() else fields[is_it] for tags, fields in rounds if (is_it := tags == tag).any()]
    found = wire.merged(parts or [entries[:0]])
    found[1:].refuse(found.owners[1:] == found.owners[:-1])
    if len(found) == len(entries):
        return Spans(entries.owners, found.starts, found.ends)
    starts, ends = entries.starts.copy(), entries.starts.copy()
    starts[found.owners], ends[found.owners] = found.starts, found.ends
    return Spans(entries.owners, starts, ends)


def _rows(values: Spans, start: int, count: int) -> Spans:
    found = values[slice(*values.owners.searchsorted([start, start + count]))]
    return Spans(found.owners - start, found.starts, found.ends) if start else found


def _column(chunk: Chunk, key: Key, values: Spans) -> pa.ListArray:
    if not key.has_steps:
        return _features(chunk.data, key, values, len(chunk))
    if len(chunk) == len(values) == 1 and (steps := _even_floats(chunk.data, values)) is not None:
        return _lists(steps, values.owners, np.array([len(steps)]), values.owners, 1)
    _, fields = wire.split(chunk.data, values, FIRST)
    steps = _features(chunk.data, key, fields.numbered(), len(fields))
    return _lists(steps, fields.owners, None, values.owners, len(chunk))


def _features(data: np.ndarray, key: Key, features: Spans, count: int) -> pa.ListArray:
    tags, lists = wire.split(data, features, *KINDS)
    if not len(lists):
        return pa.nulls(count, pa.list_(pa.null()))
    kind = int(tags[0])
    if (odd := tags != kind).any():
        lists.refuse(odd, mixed_kinds(key.name, KINDS[int(tags[odd][0])], KINDS[kind]))
    if kind == FIRST:
        _, parts = wire.split(data, lists, FIRST)
        values, sizes = wire.gather(data, parts), None
    else:
        _, parts = wire.split(data, lists, FIRST, wire.LONE_FLOAT if kind == SECOND else wire.LONE_VARINT)
        values, sizes = (wire.read_floats if kind == SECOND else wire.read_integers)(data, parts)
    return _lists(values, parts.owners, sizes, lists.owners, count)


def mixed_kinds(name: str, here: str, before: str) -> str:
    return (
        f"feature {name!r} holds {here} values here, but {before} values before. "
        "Write it with one kind, or leave it out with columns=."
    )


def _lists(
    values: pa.Array, owners: np.ndarray, sizes: np.ndarray | None, present: np.ndarray, count: int
) -> pa.ListArray:
    """`values` come in runs of `sizes`, or of one, and `owners` gives each run's list. Those not `present` are null."""
    offsets = np.zeros(count + 1, np.int32)
    offsets[1:] = np.bincount(owners, sizes, count).cumsum()
    valid = np.zeros(count, bool)
    valid[present] = True
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.list_(values.type), count, [bitmap, pa.py_buffer(offsets)], children=[values])


def _even_floats(data: np.ndarray, series: Spans) -> pa.ListArray | None:
    """A short cut for a long feature list whose steps all have the same few floats, and so the same heads."""
    start, end = int(series.starts[0]), int(series.ends[0])
    if end - start < _LONG_SERIES_BYTES:
        return None
    size = int(data[start + 5])
    if not 0 < size <= 120 or size % 4 or (end - start) % (size + 6):
        return None
    steps = data[start:end].reshape(-1, size + 6)
    head = np.array([FIRST, size + 4, SECOND, size + 2, FIRST, size], np.uint8).view(np.uint16)
    if len(steps) > wire.MAX_PARTS or any((steps.view(np.uint16)[:, n] != pair).any() for n, pair in enumerate(head)):
        return None
    values = np.frombuffer(pa.allocate_buffer(len(steps) * size), np.float32)
    values.reshape(len(steps), -1)[:] = steps[:, 6:].view("<f4")
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size // 4, dtype=np.int32), pa.array(values))
