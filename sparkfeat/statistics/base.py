"""What every statistic provides, so that an engine can gather it without knowing what it is.

A `Statistic` is a plain value that says what to gather. Its `Accumulator` does the gathering, on one part of the data.
Features that declare equal statistics share one accumulator, and are its *members*, numbered from 0.
"""

from abc import ABC, abstractmethod
from typing import Any, Self

import pyarrow as pa

_MERGES = {"least": "min", "greatest": "max"}


class Mergeable(ABC):
    """A partial result. Merging gives the same bits in any order, so no result depends on the partitioning."""

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """The Arrow form. An engine may cut it between any two rows, and merge the pieces separately."""

    @abstractmethod
    def merge(self, other: pa.Table) -> None:
        """Adds the Arrow form of another result of the same statistic."""

    def fields(self, member: int) -> dict[str, Any]:
        """The fields of one member's `Statistics` that this result fills."""
        return {}


class Accumulator(Mergeable):
    """Gathers a statistic over one part of the data."""

    @abstractmethod
    def update(self, member: int, values: Any) -> None:
        """Adds what one member measured in a batch of rows."""


class Selection(Mergeable):
    """The second step of a keyed statistic. It chooses the keys to keep."""

    @abstractmethod
    def update(self, sums: pa.Table) -> None:
        """Adds rows of the accumulator's Arrow form that are summed over all the data. No key comes in two calls."""


class Statistic(ABC):
    """Says what to gather. Subclasses are frozen dataclasses, so that equal requests are gathered once."""

    @abstractmethod
    def accumulator(self, members: int) -> Accumulator: ...

    def without_lookups(self) -> Self:
        """A copy without the large tables that only `Selection.update` reads, to send to the other steps."""
        return self


class KeyedStatistic(Statistic):
    """A statistic with a row for each key, which may have more keys than one machine can hold.

    The Arrow form of its accumulator has the column `key`, and other columns that `sum_by` can merge. The engine brings
    the rows of each key together, merges them, and gives them to a selection.
    """

    @abstractmethod
    def selection(self, members: int) -> Selection: ...


class KeyedAccumulator(Accumulator):
    """The accumulator of a keyed statistic. It only collects rows, so a key may have several."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._tables: list[pa.Table] = []

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables(self._tables) if self._tables else self._schema.empty_table()

    def merge(self, other: pa.Table) -> None:
        self._tables.append(other)


def sum_by(columns: list[str], tables: list[pa.Table]) -> pa.Table:
    """One row for each distinct value of `columns` and of `part`, if there is such a column.

    It has the minimum of `least`, the maximum of `greatest`, and the sums of the other columns.
    """
    table = pa.concat_tables(tables).combine_chunks()
    if "part" in table.column_names:
        columns = [*columns, "part"]
    merges = {name: _MERGES.get(name, "sum") for name in table.column_names if name not in columns}
    sums = table.group_by(columns, use_threads=False).aggregate(list(merges.items()))
    return sums.select([*columns, *map("_".join, merges.items())]).rename_columns([*columns, *merges])
