"""How often a feature had each key, in the few figures that are needed without reading all the counts."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.columns.spellings import NULL_TEXTS
from sparkfeat.mapped.file import MappedArray, MappedFile

_COMMONEST = 5
_KEY_BYTES = 1024  # Only the start of a long key is ever shown.


@dataclass(frozen=True)
class CountSummary:
    total: int = 0
    singles: int = 0  # The keys that were seen once.
    commonest: tuple[tuple[bytes, int], ...] = ()  # A few keys, each with its count.
    null_texts: frozenset[str] = frozenset()  # The keys that were seen, and that pandas would read as missing.

    @classmethod
    def of(cls, keys: pa.Array, counts: np.ndarray) -> Self:
        places = _commonest(counts)
        commonest = [key[:_KEY_BYTES] for key in keys.take(places).to_pylist()]
        is_null_text = as_mask(pc.is_in(keys, pa.array(NULL_TEXTS, KEY_TYPE)))
        null_texts = keys.take(np.flatnonzero(is_null_text & (counts > 0))).to_pylist()
        return cls(
            total=int(counts.sum()),
            singles=int(np.count_nonzero(counts == 1)),
            commonest=tuple(zip(commonest, counts[places].tolist(), strict=True)),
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
    def __init__(self, file: MappedFile, name: str, summary: CountSummary) -> None:
        super().__init__(file, name)
        self.summary = summary


def _commonest(counts: np.ndarray) -> np.ndarray:
    """The places of the greatest counts above 0. Of equal counts, the earlier is first."""
    least = np.partition(counts, -_COMMONEST)[-_COMMONEST] if len(counts) > _COMMONEST else 0
    places = np.append(np.flatnonzero(counts > least), np.flatnonzero(counts == least)[:_COMMONEST])
    places = places[np.argsort(-counts[places], kind="stable")[:_COMMONEST]]
    return places[counts[places] > 0]
