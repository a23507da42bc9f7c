"""A join marks the columns that are Outcomes, so that a fit knows them though nobody gives it the declaration.

| Table | Where its marks are |
|---|---|
| Arrow, Delta and a Spark DataFrame | `MARK` in the column's metadata |
| pandas | The columns' names, in `attrs[MARK]` |
| Parquet | As in the table that it was written from. Spark and pandas put theirs in the footer, as JSON |
| polars | Nowhere: it has no metadata. This process remembers the columns of the frames that joins returned |
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from sparkfeat.columns.arrays import SPARK_SCHEMA, column_names, is_pandas, is_polars

MARK = "sparkfeat.outcome"

_KEY = MARK.encode()
_SPARK_METADATA = b"SPARK::metadata::json"  # Of a field, after `DataFrame.toArrow`.


class _PolarsJoin(NamedTuple):
    columns: frozenset[str]
    added: frozenset[str]

    def may_have_given(self, names: set[str]) -> bool:
        """Whether a frame with these columns descends from the join's. One name in common may be chance."""
        telling = self.added if len(self.added) > 1 else self.columns
        return telling <= names or 2 * len(self.columns & names) > len(names)


_POLARS_OUTCOMES: dict[_PolarsJoin, frozenset[str]] = {}  # The latest join is last.


def with_marks(table: Any, added: Collection[str], outcomes: Collection[str]) -> Any:
    """Marks all the `outcomes` of a table that a join has just made, by adding the columns `added`."""
    if is_pandas(table, "DataFrame"):
        table.attrs.pop(MARK, None)  # It may name a column that was dropped, and that the join has added anew.
        if outcomes:
            table.attrs[MARK] = sorted(outcomes)
    elif isinstance(table, pa.Table):
        for position, field in enumerate(table.schema):
            if field.name in outcomes:
                marked = field.with_metadata((field.metadata or {}) | {_KEY: b"true"})
                table = table.set_column(position, marked, table.column(position))
    elif outcomes or _POLARS_OUTCOMES:
        join = _PolarsJoin(frozenset(column_names(table)), frozenset(added))
        _POLARS_OUTCOMES.pop(join, None)
        _POLARS_OUTCOMES[join] = frozenset(outcomes)
    return table


def marked_in_table(table: Any) -> set[str]:
    """The Outcomes among the columns of any table that a program holds."""
    if is_pandas(table, "DataFrame"):
        return set(table.attrs.get(MARK, ())).intersection(column_names(table))
    if is_polars(table, "DataFrame") or is_polars(table, "LazyFrame"):
        return _remembered(set(column_names(table)))
    schema = getattr(table, "schema", None)
    if not isinstance(schema, pa.Schema):
        return set()
    return marked_fields(schema) | marked_in_footer(schema.metadata).intersection(schema.names)


def marked_fields(fields: Iterable[pa.Field]) -> set[str]:
    marked = set()
    for field in fields:
        metadata = field.metadata or {}
        if _KEY in metadata or _KEY in metadata.get(_SPARK_METADATA, b""):
            marked.add(field.name)
    return marked


def marked_in_footer(metadata: Mapping[bytes, bytes] | None) -> set[str]:
    """By the metadata of a Parquet file, or of an Arrow schema that came from one or from pandas."""
    marked: set[str] = set()
    for key, content in (metadata or {}).items():
        if _KEY not in content:
            continue
        if key == SPARK_SCHEMA:
            marked |= {field["name"] for field in json.loads(content)["fields"] if MARK in field["metadata"]}
        elif key == b"PANDAS_ATTRS":
            marked.update(json.loads(content).get(MARK, ()))
        elif key == b"pandas":
            marked.update(json.loads(content).get("attributes", {}).get(MARK, ()))
    return marked


def _remembered(names: set[str]) -> set[str]:
    """Where joins disagree about a column, the one that has more of these names decides, or else the later."""
    joins = [(join, outcomes) for join, outcomes in list(_POLARS_OUTCOMES.items()) if join.may_have_given(names)]
    marked: set[str] = set()
    for join, outcomes in sorted(joins, key=lambda pair: len(pair[0].columns & names)):
        marked = (marked - join.added) | outcomes
    return marked & names
