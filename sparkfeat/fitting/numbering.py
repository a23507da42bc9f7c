"""The task that joins the sorted ranges of one vocabulary into its file, which gives each key its id."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.mapped.file import MappedArray
from sparkfeat.mapped.scratch import Scratch
from sparkfeat.mapped.vocabulary import RESPELLED
from sparkfeat.mapped.writing import VocabularyWriter
from sparkfeat.statistics.top_keys import count_columns
from sparkfeat.vocabulary import Vocabulary, places_in_steps


@dataclass(frozen=True)
class Earlier:
    """The vocabulary that an update extends."""

    vocabulary: Vocabulary
    counts: Sequence[np.ndarray | MappedArray]  # For each feature that shares it.
    members: Sequence[int | None]  # For each of those, its number in the pass, or None if it was not read.


@dataclass(frozen=True)
class Numbering:
    scratch: Scratch
    earlier: Earlier
    known_tables: list[str]  # The new counts of its keys.
    ranges: list[str]  # The new keys.
    max_size: int
    distinct: int

    def run(self) -> tuple[dict[str, Any], str | None]:
        """Returns the description of the vocabulary, and in hex the first key for which it had no room."""
        with VocabularyWriter(len(self.earlier.counts)) as writer:
            self._copy_earlier(writer)
            left_out = self._add_new(writer)
            return writer.write(self.scratch.root, self.distinct).to_json(), left_out

    def _copy_earlier(self, writer: VocabularyWriter) -> None:
        vocabulary = self.earlier.vocabulary
        if not len(vocabulary):
            return
        with tempfile.TemporaryFile() as file:
            added = np.memmap(file, np.int64, "w+", shape=(len(self.earlier.counts), len(vocabulary)))
            for sums in map(self.scratch.read, self.known_tables):
                for row, counts in zip(added, self._counts(sums), strict=True):
                    np.add.at(row, sums["place"].to_numpy(), counts)
            for places in places_in_steps(len(vocabulary)):
                counts_now = [own[places] + more[places] for own, more in zip(self.earlier.counts, added, strict=True)]
                writer.add(vocabulary.take(places), counts_now)
        for is_typed in RESPELLED:
            respelled, originals = vocabulary.respellings(is_typed)
            for places in places_in_steps(len(respelled)):
                writer.add_respellings(is_typed, respelled.take(places), originals[places])

    def _add_new(self, writer: VocabularyWriter) -> str | None:
        for sums in map(self.scratch.read, self.ranges):
            first_place = writer.size
            kept = sums[: self.max_size - first_place]
            writer.add(kept["key"].cast(KEY_TYPE).combine_chunks(), self._counts(kept))
            for is_typed, column in RESPELLED.items():
                respelled = kept[column].combine_chunks()
                rows = np.flatnonzero(as_mask(respelled.is_valid()))
                writer.add_respellings(is_typed, respelled.take(rows), first_place + rows)
            if len(kept) < len(sums):
                return bytes(sums["key"][len(kept)].as_py()).hex()
        return None

    def _counts(self, sums: pa.Table) -> list[np.ndarray]:
        """For each feature that shares the vocabulary."""
        columns = count_columns(len(self.earlier.members))
        nothing = np.zeros(len(sums), np.int64)
        return [nothing if member is None else sums[columns[member]].to_numpy() for member in self.earlier.members]
