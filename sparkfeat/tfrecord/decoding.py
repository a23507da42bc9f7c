"""Records as Arrow lists, just as they are stored.

SequenceExample  1: Features, 2: FeatureLists    An Example is one with no FeatureLists.
Features         1: entries                      FeatureLists has the same form.
entry            1: name, 2: Feature or FeatureList
FeatureList      1: a Feature for each step
Feature          1: BytesList, 2: FloatList or 3: Int64List
each list        1: values
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.tfrecord import wire
from sparkfeat.tfrecord.frames import Chunk
from sparkfeat.tfrecord.wire import FIRST, SECOND, THIRD, Spans, Unreadable

MAX_FEATURES = 10_000
TOO_MANY_FEATURES = f"there are over {MAX_FEATURES:,} features, which is the limit. Store them as lists."
KINDS = {FIRST: "bytes", SECOND: "float", THIRD: "int64"}

_MAX_CELLS = 1 << 23  # Rows times features in one result. Rare features take room in every row.
_LONG_SERIES_BYTES = 1 << 16


class Key(NamedTuple):
    name: str
    has_steps: bool  # Whether it is a feature list.


Wanted = Callable[[Key], bool]


class Decoded(NamedTuple):
    chunk: Chunk
    features: dict[Key, pa.ListArray]  # list<T> or list<list<T>>, with null for what is absent or has no kind.
    skipped: list[Key]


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
    _, entries = wire.split(data, maps, FIRST)
    if not len(entries):
        return
    tags, fields = wire.split(data, entries.numbered(), FIRST, SECOND)
    names, values = (_one_each(entries, fields, tags, tag) for tag in (FIRST, SECOND))
    coded = wire.gather(data, names).dictionary_encode()
    codes = coded.indices.to_numpy()
    if len(coded.dictionary) > MAX_FEATURES:
        entries.refuse(codes == MAX_FEATURES, TOO_MANY_FEATURES)
    order = np.argsort(codes.astype(np.int16), kind="stable")
    for name, chosen in zip(coded.dictionary.to_pylist(), np.split(order, np.bincount(codes).cumsum()), strict=False):
        found = values[chosen]
        is_last = np.append(found.owners[1:] != found.owners[:-1], True)  # A later entry replaces an earlier one.
        try:
            yield name.decode(), found if is_last.all() else found[is_last]
        except UnicodeDecodeError:
            raise Unreadable(found.starts[0]) from None


def _one_each(entries: Spans, fields: Spans, tags: np.ndarray, tag: int) -> Spans:
    """Each entry's field of this tag. A writer may leave out one that is empty."""
    usual = slice(int(tag == SECOND), None, 2)
    if len(fields) == 2 * len(entries) and (tags[usual] == tag).all() and (tags == tag).sum() == len(entries):
        found = fields[usual]
    else:
        found = fields[tags == tag]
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
