"""A vocabulary whose keys, hash table and counts are arrays in a `MappedFile`. A search reads only a few of its blocks.

The file has three tables of keys: the vocabulary's own, and its two kinds of respellings. A table has five arrays.
Here they are for the keys tea, jam and oil, if their hashes had four bits and were 1100, 0011 and 1010:

    text     teajamoil       the keys end to end, as Arrow has them
    offsets  0 3 6 9         where each key starts
    hashes   0011 1010 1100  ascending
    places   1 2 0           the index of the key that has each of those hashes
    buckets  0 1 3           where the hashes start that have the same leading bits, here one bit

The hash of oil starts with 1, so a search reads the hashes from `buckets[1]` to `buckets[2]`. It finds 1010 with the
index 2, and compares the text of that key. The file also has the array `count_N` for each feature that shares the
vocabulary, and for each table of respellings the indices of their `originals`.

After a refit it may have `absences` too. A free index then has an empty text, and no entry in the hash table.
"""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.keys import FEW_KEYS, KEY_TYPE, NULL_TEXTS
from sparkfeat.storage.paths import Location
from sparkfeat.vocabulary.mapped_file import CheckedArray, Description, MappedArray, MappedFile
from sparkfeat.vocabulary.memory import ABSENT, Respellings, Vocabulary, without_free

_COMMONEST = 5
_KEY_BYTES = 1024  # Only the start of a long key is ever shown.

OWN = "keys"
ABSENCES = "absences"
RESPELLED = {False: "plain", True: "typed"}  # By `is_typed`.


class _MappedKeys(Vocabulary):
    """One of the file's three tables of keys."""

    def __init__(self, file: MappedFile, table: str) -> None:
        self.file = file
        self._table = table
        self._names = [f"{table}.{name}" for name in ("offsets", "text", "buckets", "hashes", "places")]
        self._length = file.length(f"{table}.offsets") - 1
        self._key_count = self.distinct = file.length(f"{table}.places")
        self._shift = 32 - bucket_bits(self._key_count)
        if table == OWN and ABSENCES in file.description.arrays:
            self.absences = MappedArray(file, ABSENCES)

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return _MappedKeys, (self.file, self._table)

    @property
    def keys(self) -> pa.Array:
        offsets, text, *_ = self._arrays()
        keys = _as_keys(offsets[:], text[:])
        return keys if self.absences is None else without_free(keys, self.absences[:])

    @property
    def key_count(self) -> int:
        return self._key_count

    def take(self, indices: np.ndarray) -> pa.Array:
        offsets, text, *_ = self._arrays()
        return without_free(_take(offsets, text, indices), self.absences_at(indices))

    def find(self, keys: pa.Array, hashes: np.ndarray) -> np.ndarray:
        if len(keys) <= FEW_KEYS:
            return super().find(keys, hashes)
        offsets, text, buckets, own_hashes, own_indices = self._arrays()
        indices = np.full(len(keys), ABSENT, np.int32)
        prefixes = hashes >> np.uint32(self._shift)
        entries, ends = buckets[prefixes], buckets[prefixes + np.uint32(1)]
        rows = np.flatnonzero(entries < ends)
        while len(rows):  # Each turn moves the rows that are still searching to the next entry of their buckets.
            wanted, met = hashes.take(rows), own_hashes[entries.take(rows)]
            hits = rows[met == wanted]
            candidates = own_indices[entries.take(hits)]
            is_same = pc.equal(_take(offsets, text, candidates), keys.take(hits))
            indices[hits] = np.where(as_mask(is_same), candidates, ABSENT)
            entries[rows] += 1
            rows = rows[(met <= wanted) & (indices.take(rows) == ABSENT) & (entries.take(rows) < ends.take(rows))]
        return indices

    def find_one(self, key: bytes | None, hash_: int) -> int:
        offsets, text, buckets, own_hashes, own_indices = self._arrays()
        prefix = hash_ >> self._shift
        for entry in range(buckets.item(prefix), buckets.item(prefix + 1)):
            if own_hashes.item(entry) == hash_:
                index = own_indices.item(entry)
                if text[offsets.item(index) : offsets.item(index + 1)].tobytes() == key:
                    return index
        return ABSENT

    def _arrays(self) -> list[CheckedArray]:
        arrays = self.file.arrays()
        return [arrays[name] for name in self._names]


class MappedVocabulary(_MappedKeys):
    """It has the ids and the digest of a `Vocabulary` of the same keys. `counts` has an entry for each feature."""

    def __init__(self, file: MappedFile, digest: str, distinct: int, summaries: list["CountSummary"]) -> None:
        super().__init__(file, OWN)
        self.digest = digest
        self.distinct = distinct
        self.counts = [MappedCounts(file, f"count_{number}", summary) for number, summary in enumerate(summaries)]
        self._respellings = {
            is_typed: Respellings(_MappedKeys(file, table), MappedArray(file, f"{table}.originals"))
            for is_typed, table in RESPELLED.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedVocabulary, (self.file, self.digest, self.distinct, [counts.summary for counts in self.counts])

    def to_json(self) -> dict[str, Any]:
        description = asdict(self.file.description)
        name = description.pop("name")
        summaries = [counts.summary.to_json() for counts in self.counts]
        return {
            "file": name,
            "distinct": self.distinct,
            "digest": self.digest,
            "mapped": description,
            "counts": summaries,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], folder: Location) -> Self:
        file = MappedFile(folder, Description(stored["file"], **stored["mapped"]))
        return cls(file, stored["digest"], stored["distinct"], list(map(CountSummary.from_json, stored["counts"])))


def bucket_bits(keys: int) -> int:
    """So many leading bits of a hash give a bucket one to two keys on average."""
    return max(keys.bit_length() - 1, 1)


def _take(offsets: CheckedArray, text: CheckedArray, indices: np.ndarray) -> pa.Array:
    text.check_spans(offsets[indices], offsets[indices + 1])
    # Arrow reads the first and the last offset too, to guess the size of its result.
    keys = _as_keys(offsets.unchecked, text.unchecked[offsets.item(0) : offsets.item(len(offsets) - 1)])
    return keys.take(indices)


def _as_keys(offsets: np.ndarray, text: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(KEY_TYPE, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)])


@dataclass(frozen=True)
class CountSummary:
    """How often a feature had each key, in the few figures that are needed without reading all the counts."""

    total: int = 0
    singles: int = 0  # The keys that were seen once.
    commonest: tuple[tuple[bytes, int], ...] = ()  # A few keys, each with its count.
    null_texts: frozenset[str] = frozenset()  # The keys that were seen, and that pandas would read as missing.

    @classmethod
    def of(cls, keys: pa.Array, counts: np.ndarray) -> Self:
        indices = _commonest(counts)
        commonest = [key[:_KEY_BYTES] for key in keys.take(indices).to_pylist()]
        is_null_text = as_mask(pc.is_in(keys, pa.array(NULL_TEXTS, KEY_TYPE)))
        null_texts = keys.take(np.flatnonzero(is_null_text & (counts > 0))).to_pylist()
        return cls(
            total=int(counts.sum()),
            singles=int(np.count_nonzero(counts == 1)),
            commonest=tuple(zip(commonest, counts[indices].tolist(), strict=True)),
            null_texts=frozenset(key.decode() for key in null_texts),
        )

    def __add__(self, later: "CountSummary") -> "CountSummary":
        """The summary of these keys, followed by some more."""
        commonest = sorted([*self.commonest, *later.commonest], key=lambda pair: -pair[1])
        return CountSummary(
            self.total + later.total,
            self.singles + later.singles,
            tuple(commonest[:_COMMONEST]),
            self.null_texts | later.null_texts,
        )

    def to_json(self) -> dict[str, Any]:
        commonest = [[key.hex(), count] for key, count in self.commonest]
        return vars(self) | {"commonest": commonest, "null_texts": sorted(self.null_texts)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        commonest = tuple((bytes.fromhex(key), count) for key, count in stored["commonest"])
        return cls(stored["total"], stored["singles"], commonest, frozenset(stored["null_texts"]))


class MappedCounts(MappedArray):
    """One feature's count of each key."""

    def __init__(self, file: MappedFile, name: str, summary: CountSummary) -> None:
        super().__init__(file, name)
        self.summary = summary


def _commonest(counts: np.ndarray) -> np.ndarray:
    """The indices of the greatest counts above 0. Of equal counts, the earlier is first."""
    least = np.partition(counts, -_COMMONEST)[-_COMMONEST] if len(counts) > _COMMONEST else 0
    indices = np.append(np.flatnonzero(counts > least), np.flatnonzero(counts == least)[:_COMMONEST])
    indices = indices[np.argsort(-counts[indices], kind="stable")[:_COMMONEST]]
    return indices[counts[indices] > 0]
