"""How the keys of a hashed feature are spelled. It has no vocabulary that would show it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.columns.spellings import NULL_TEXTS, lose_spelling_as_numbers, plain_keys
from sparkfeat.statistics.accumulator import Accumulator, Statistic

_SPELLINGS_SCHEMA = pa.schema({"member": pa.int32(), "topic": pa.string(), "column": pa.string(), "example": pa.string()})


@dataclass(frozen=True)
class NoteSpellings(Statistic):
    """Takes a mapping from each column's name to its distinct keys."""

    def accumulator(self, members: int) -> "Spellings":
        return Spellings()


class Spellings(Accumulator):
    """An example of each kind of spelling. The least is kept, so that any partitioning finds the same."""

    def __init__(self) -> None:
        self._examples: dict[tuple[int, str, str], str] = {}  # By member, topic and column.

    def update(self, member: int, values: Mapping[str, pa.Array]) -> None:
        for column, keys in values.items():
            masks = {
                "number": pa.array(lose_spelling_as_numbers(keys)),  # Such as `007`.
                "null": pc.is_in(keys, pa.array(NULL_TEXTS, KEY_TYPE)),  # Such as `NA`.
                "other": pc.not_equal(plain_keys(keys), keys),  # Such as `5.0`.
            }
            for topic, mask in masks.items():
                if least := pc.min(keys.filter(mask)).as_py():
                    self._note(member, topic, column, least.decode(errors="replace"))

    def to_arrow(self) -> pa.Table:
        rows = [dict(zip(_SPELLINGS_SCHEMA.names, (*place, text), strict=True)) for place, text in self._examples.items()]
        return pa.Table.from_pylist(rows, _SPELLINGS_SCHEMA)

    def merge(self, other: pa.Table) -> None:
        for row in other.to_pylist():
            self._note(**row)

    def fields(self, member: int) -> dict[str, Any]:
        by_topic: dict[str, dict[str, str]] = {"number": {}, "null": {}, "other": {}}
        for (owner, topic, column), example in sorted(self._examples.items()):
            if owner == member:
                by_topic[topic][column] = example
        return {
            "spelled_numbers": by_topic["number"],
            "null_texts": by_topic["null"],
            "hashes_other_spellings": bool(by_topic["other"]),
        }

    def _note(self, member: int, topic: str, column: str, example: str) -> None:
        place = (member, topic, column)
        self._examples[place] = min(example, self._examples.get(place, example))
