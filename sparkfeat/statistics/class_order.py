"""The order that a column gives its own classes, as an ordered pandas category and a polars Enum do."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkfeat.columns.keys import read_keys
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.statistics.accumulator import Accumulator, Statistic

_ORDER_SCHEMA = pa.schema({"order": pa.list_(pa.string())})


@dataclass(frozen=True)
class NoteOrder(Statistic):
    """Takes an Arrow array of this column. Its members all read that column."""

    column: str

    def accumulator(self, members: int) -> "Orders":
        return Orders(self.column)


class Orders(Accumulator):
    """Each file of a table may list other classes, such as only those that it has."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._orders: set[tuple[str, ...]] = set()

    def update(self, member: int, values: pa.Array) -> None:
        if order := declared_order(values, self._column):
            self._orders.add(order)

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist([{"order": order} for order in sorted(self._orders)], _ORDER_SCHEMA)

    def merge(self, other: pa.Table) -> None:
        self._orders.update(map(tuple, other["order"].to_pylist()))

    def fields(self, member: int) -> dict[str, Any]:
        longest = max(sorted(self._orders), key=len, default=())
        for order in sorted(self._orders):
            if order != tuple(key for key in longest if key in order):
                raise SparkfeatError(
                    f"Column {self._column!r} orders its classes as {listed(longest)} in one part of the data, and as "
                    f"{listed(order)} in another. Give every part the same categories."
                )
        return {"class_order": longest}


def declared_order(values: pa.Array, column: str) -> tuple[str, ...]:
    """The keys of an ordered dictionary, as text. Any other array gives none."""
    if not pa.types.is_dictionary(values.type) or not values.type.ordered:
        return ()
    keys, codes = read_keys(values.dictionary, column)
    texts = [key.decode(errors="replace") for key in keys.take(codes).drop_null().to_pylist()]
    return tuple(dict.fromkeys(texts))
