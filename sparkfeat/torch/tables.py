"""How wide each embedding table is, and where its rows lie."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sparkfeat.errors import SparkfeatError, suggest, whole_number
from sparkfeat.fitted import FittedFeatures

Dim = int | Mapping[str, int] | Callable[[int], int] | None


@dataclass(frozen=True)
class Table:
    """Some rows of the one `nn.Embedding` that holds every table of this width."""

    width: int
    start: int
    rows: int
    reserved: int


def default_width(cardinality: int) -> int:
    """Twice the fourth root, rounded up to a power of two, and at most 64. Few widths mean few look-ups."""
    return min(64, 2 ** math.ceil(math.log2(2 * cardinality**0.25)))


def plan_tables(fitted: FittedFeatures, dim: Dim) -> dict[str, Table]:
    """The table of each feature. Features that share a vocabulary get the same one."""
    given = _given_widths(fitted, dim) if isinstance(dim, Mapping) else {}
    rule = default_width if dim is None or isinstance(dim, Mapping) else dim
    tables: dict[str, Table] = {}
    used: dict[int, int] = {}
    for ids in fitted.layout.ids:
        if ids.table not in tables:
            first = fitted.lineage.first_cardinalities[ids.table]
            width = given[ids.table] if ids.table in given else rule(first) if callable(rule) else rule
            width = whole_number(f"The dim of {ids.name!r}", width, 1)
            tables[ids.table] = Table(width, used.get(width, 0), ids.cardinality, ids.reserved)
            used[width] = used.get(width, 0) + ids.cardinality
    return {ids.name: tables[ids.table] for ids in fitted.layout.ids}


def _given_widths(fitted: FittedFeatures, dim: Mapping[str, int]) -> dict[str, int]:
    outputs = fitted.layout.ids
    table_of = {**{ids.table: ids.table for ids in outputs}, **{ids.name: ids.table for ids in outputs}}
    widths: dict[str, int] = {}
    for name, width in dim.items():
        if name not in table_of:
            raise SparkfeatError(f"dim names {name!r}, which has no embedding. {suggest(name, table_of)}")
        if widths.setdefault(table_of[name], width) != width:
            raise SparkfeatError(
                f"Features that share the vocabulary {table_of[name]!r} share a table, but dim gives them "
                f"the widths {widths[table_of[name]]} and {width}. Give one width."
            )
    return widths
