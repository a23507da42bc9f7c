"""How the keys of a hashed feature are spelled. It has no vocabulary that would show it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.spellings import lose_spelling_as_numbers, plain_keys
from sparkfeat.statistics.accumulator import Accumulator, Statistic

_SCHEMA = pa.schema({"member": pa.int32(), "column": pa.string(), "number": pa.string(), "has_others": pa.bool_()})


@dataclass(frozen=True)
class NoteSpellings(Statistic):
    """Takes a mapping from each column's name to its distinct keys."""

    def accumulator(self, members: int) -> "Spellings":
        return Spellings()


class Spellings(Accumulator):
    def __init__(self) -> None:
        # Both are by member and column. The least number is kept, so that any partitioning finds the same.
        self._numbers: dict[tuple[int, str], str] = {}  # Such as `007`, whose spelling a number cannot keep.
        self._has_others: dict[tuple[int, str], bool] = {}  # Whether a key has a plainer spelling, as `5.0` does.

    def update(self, member: int, values: Mapping[str, pa.Array]) -> None:
        for column, keys in values.items():
            least = pc.min(keys.filter(lose_spelling_as_numbers(keys))).as_py()
            self._note(member, column, least and least.decode(), not plain_keys(keys).equals(keys))

    def to_arrow(self) -> pa.Table:
        rows = [
            {"member": member, "column": column, "number": self._numbers.get((member, column)), "has_others": others}
            for (member, column), others in self._has_others.items()
        ]
        return pa.Table.from_pylist(rows, _SCHEMA)

    def merge(self, other: pa.Table) -> None:
        for row in other.to_pylist():
            self._note(**row)

    def fields(self, member: int) -> dict[str, Any]:
        places = sorted(place for place in self._has_others if place[0] == member)
        return {
            "spelled_numbers": {place[1]: self._numbers[place] for place in places if place in self._numbers},
            "hashes_other_spellings": any(self._has_others[place] for place in places),
        }

    def _note(self, member: int, column: str, number: str | None, has_others: bool) -> None:
        place = (member, column)
        self._has_others[place] = has_others or self._has_others.get(place, False)
        if number is not None:
            self._numbers[place] = min(number, self._numbers.get(place, number))
