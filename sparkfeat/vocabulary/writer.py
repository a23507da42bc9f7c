"""Writes a mapped vocabulary from keys that come in the order of their ids. It holds few of them at a time.

Each array of the file grows in a spill file of its own, and `write` joins them. `sparkfeat.vocabulary.mapped` says what
the arrays are.
"""

import contextlib
import hashlib
import io
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.keys import murmur3
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.vocabulary.mapped import ABSENCES, OWN, RESPELLED, CountSummary, MappedVocabulary, bucket_bits
from sparkfeat.vocabulary.mapped_file import CHUNK_BYTES, Description, MappedFile, block_checksums
from sparkfeat.vocabulary.memory import packed_keys, stored_lengths

_MEMORY_BYTES = 1 << 20  # A smaller spill file stays in memory.
_ALIGNMENT = 8  # An item then never lies in two blocks.

_RANGE_BITS = 8  # The hash table is sorted in up to 256 ranges of hashes, one after the other.
_RANGE_KEYS = 1 << 20  # About so many are sorted together.
_RANGE_STARTS = np.arange(1 << _RANGE_BITS, dtype=np.uint64) << np.uint64(64 - _RANGE_BITS)


class VocabularyWriter(contextlib.ExitStack):
    """Use it as a context, which deletes its temporary files."""

    def __init__(self, members: int) -> None:
        super().__init__()
        self._spills: dict[str, _SpillFile] = {}
        self._tables = {name: _Table(self, name) for name in (OWN, *RESPELLED.values())}
        self._originals = {
            is_typed: self.spill_file(f"{name}.originals", "<i4") for is_typed, name in RESPELLED.items()
        }
        self._counts = [self.spill_file(f"count_{member}", "<i8") for member in range(members)]
        self._summaries = [CountSummary()] * members
        self._absences = self.spill_file(None, "<i4")

    def add(self, chunk: pa.Table) -> None:
        """It has `key`, `absences`, `count_N` for each member, and both `respelled_keys`, named as in `RESPELLED`."""
        for is_typed, name in RESPELLED.items():
            respelled = chunk[name].combine_chunks()
            rows = np.flatnonzero(as_mask(respelled.is_valid()))
            self._tables[name].add(respelled.take(rows))
            self._originals[is_typed].append(self._tables[OWN].size + rows)
        keys = chunk["key"].combine_chunks()
        self._tables[OWN].add(keys)
        for member, spill in enumerate(self._counts):
            counts = chunk[f"count_{member}"].to_numpy()
            spill.append(counts)
            self._summaries[member] += CountSummary.of(keys, counts)
        absences = chunk["absences"].to_numpy()
        self._absences.append(absences)
        if absences.any():  # The file has the array only if it says something.
            self._spills[ABSENCES] = self._absences

    def write(self, folder: Location, distinct: int) -> MappedVocabulary:
        for table in self._tables.values():
            table.write_hash_table()
        file = _write_mapped(folder, self._spills)
        return MappedVocabulary(file, self._tables[OWN].digest(), distinct, self._summaries)

    def spill_file(self, name: str | None, dtype: str) -> "_SpillFile":
        """One that has a name becomes an array of the file."""
        spill = self.enter_context(contextlib.closing(_SpillFile(dtype)))
        if name is not None:
            self._spills[name] = spill
        return spill


class _Table:
    """The arrays of one table of keys."""

    def __init__(self, writer: VocabularyWriter, name: str) -> None:
        self.size = 0
        self._offsets = writer.spill_file(f"{name}.offsets", "<i8")
        self._text = writer.spill_file(f"{name}.text", "u1")
        self._buckets = writer.spill_file(f"{name}.buckets", "<i4")
        self._hashes = writer.spill_file(f"{name}.hashes", "<u4")
        self._indices = writer.spill_file(f"{name}.places", "<i4")
        self._offsets.append(np.zeros(1))
        self._lengths_digest = hashlib.sha256()
        self._entries = writer.spill_file(
            None, "<u8"
        )  # A hash and an index as one number, sorted within each addition.
        self._range_bounds: list[np.ndarray] = []  # For each addition, where its entries of each range start and end.

    def add(self, keys: pa.Array) -> None:
        lengths, text = packed_keys(keys)
        self._lengths_digest.update(stored_lengths(keys, lengths).data)
        self._offsets.append(self._text.length + np.cumsum(lengths, dtype=np.int64))
        self._text.append(text)

        entries = murmur3(keys).astype(np.uint64) << np.uint64(32)
        entries |= np.arange(self.size, self.size + len(keys), dtype=np.uint64)
        if keys.null_count:
            entries = entries[as_mask(keys.is_valid())]
        entries.sort()
        self._range_bounds.append(self._entries.length + np.append(entries.searchsorted(_RANGE_STARTS), len(entries)))
        self._entries.append(entries)
        self.size += len(keys)

    def write_hash_table(self) -> None:
        """Sorts the entries, one range of hashes at a time, from the sorted run that each addition left."""
        bits = bucket_bits(self._entries.length)
        range_bits = min((self._entries.length // _RANGE_KEYS).bit_length(), _RANGE_BITS, bits)
        step = 1 << (_RANGE_BITS - range_bits)
        buckets_in_range = 1 << (bits - range_bits)
        self._buckets.append(np.zeros(1))
        for first in range(0, 1 << _RANGE_BITS, step):
            runs = [self._entries.read(bounds[first], bounds[first + step]) for bounds in self._range_bounds]
            entries = np.sort(np.concatenate([np.zeros(0, np.uint64), *runs]))
            buckets = (entries >> np.uint64(64 - bits)).astype(np.int64) % buckets_in_range
            self._buckets.append(self._indices.length + np.cumsum(np.bincount(buckets, minlength=buckets_in_range)))
            self._hashes.append(entries >> np.uint64(32))
            self._indices.append(entries & np.uint64(0xFFFFFFFF))

    def digest(self) -> str:
        """As `Vocabulary.digest`."""
        digest = self._lengths_digest.copy()
        for chunk in self._text.chunks():
            digest.update(chunk)
        return digest.hexdigest()


class _SpillFile:
    """An array that grows in a temporary file."""

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115  The owner calls `close`.

    @property
    def size(self) -> int:
        return self.length * self.dtype.itemsize

    def append(self, items: np.ndarray) -> None:
        self._file.seek(0, io.SEEK_END)
        self._file.write(np.ascontiguousarray(items, self.dtype).data)
        self.length += len(items)

    def read(self, start: int, stop: int) -> np.ndarray:
        self._file.seek(start * self.dtype.itemsize)
        return np.frombuffer(self._file.read((stop - start) * self.dtype.itemsize), self.dtype)

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(CHUNK_BYTES), b"")

    def close(self) -> None:
        self._file.close()


def _write_mapped(folder: Location, spills: Mapping[str, _SpillFile]) -> MappedFile:
    """The file appears only once it is whole. It is named after its content, so a task may write it twice."""
    arrays, size = {}, 0
    for name, spill in spills.items():
        arrays[name] = (size, spill.length, spill.dtype.str)
        size += spill.size + len(_padding(spill))
    digest, checksums = hashlib.sha256(), b""
    for chunk in _joined(spills):
        digest.update(chunk)
        checksums += block_checksums(chunk).tobytes()
    name = f"vocabulary-{digest.hexdigest()[:32]}.bin"
    write_whole(folder / name, _Content(spills, checksums))
    return MappedFile(folder, Description(name, size, hashlib.sha256(checksums).hexdigest(), arrays))


@dataclass(frozen=True)
class _Content:
    """The bytes of the file, in a form that `write_whole` can read again if it must retry."""

    spills: Mapping[str, _SpillFile]
    checksums: bytes

    def chunks(self) -> Iterator[bytes]:
        yield from _joined(self.spills)
        yield self.checksums


def _joined(spills: Mapping[str, _SpillFile]) -> Iterator[bytes]:
    """The arrays end to end. Each chunk but the last is of whole blocks."""
    waiting = b""
    for spill in spills.values():
        for chunk in spill.chunks():
            waiting += chunk
            if len(waiting) >= CHUNK_BYTES:
                yield waiting[:CHUNK_BYTES]
                waiting = waiting[CHUNK_BYTES:]
        waiting += _padding(spill)
    yield waiting


def _padding(spill: _SpillFile) -> bytes:
    return bytes(-spill.size % _ALIGNMENT)
