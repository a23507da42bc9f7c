"""The rows and the tables of `EventFeatures.join`: how they are read as Arrow columns, and how the rows go back."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, instants_without_zone, is_pandas, is_polars, read_columns
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, TIMES, type_name
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import Needs, Plan, require_needed
from sparkfeat.events.text_times import PATTERNS, no_time_error, type_of_texts
from sparkfeat.events.timeline import without_nan
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.open import is_path, open_source
from sparkfeat.storage.paths import locate


@dataclass(frozen=True)
class LocalTable:
    """The columns that a join reads from one table. They hold no dictionary, and no time is text."""

    columns: Mapping[str, pa.Array]
    names: Sequence[Any]  # Of all the table's columns.
    origin: Any  # What the caller gave.

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def types(self) -> dict[str, str]:
        return {name: type_name(values.type) for name, values in self.columns.items()}

    def is_same(self, other: "LocalTable") -> bool:
        if is_path(self.origin) and is_path(other.origin):
            return locate(self.origin).resolve() == locate(other.origin).resolve()
        return self.origin is other.origin

    def microseconds(self, name: str, unit: str | None, for_null: int) -> np.ndarray:
        """From 1970. Integers with no unit stay as they are."""
        values = self.columns[name]
        if values.null_count == len(values):
            return np.full(len(values), for_null)
        if pa.types.is_date(values.type):
            times = _integers(values.cast(pa.date32()).cast(pa.int32())) * (DAY * SECOND)
        elif pa.types.is_timestamp(values.type) or pa.types.is_integer(values.type):
            per_second = PER_SECOND[getattr(values.type, "unit", unit or "us")]
            times = _integers(values)
            times = times // (per_second // SECOND) if per_second > SECOND else times * (SECOND // per_second)
        else:
            scaled = np.nan_to_num(read_numbers(values, name)) * (SECOND / PER_SECOND[str(unit)])
            times = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64)  # As Spark rounds.
        return np.where(as_mask(values.is_null()), for_null, times) if values.null_count else times


@dataclass(frozen=True)
class LocalRows(LocalTable):
    whole: Any  # A DataFrame of pandas or polars, or an Arrow table.

    def with_columns(self, added: Mapping[str, pa.Array], outcomes: Sequence[str]) -> Any:
        rows = self.whole
        if is_pandas(rows, "DataFrame"):
            pandas = sys.modules["pandas"]
            new = pandas.DataFrame({name: _for_pandas(values) for name, values in added.items()}, copy=False)
            new.index = rows.index
            return pandas.concat([rows, new], axis=1)
        if is_polars(rows, "DataFrame"):
            polars = sys.modules["polars"]
            joined = rows.hstack([polars.Series(name, values) for name, values in added.items()])
            return joined.lazy() if is_polars(self.origin, "LazyFrame") else joined
        for name, values in added.items():
            rows = rows.append_column(name, values)
        return rows


def open_rows(data: Any, plan: Plan, options: Mapping[str, Any] | None = None) -> LocalRows:
    """`options` are the reading options of `fit`."""
    needs = plan.row_needs()
    whole = data.collect() if is_polars(data, "LazyFrame") else data
    if not (is_pandas(whole, "DataFrame") or is_polars(whole, "DataFrame") or isinstance(whole, pa.Table)):
        source = open_source(data, (), None, options or {})
        whole = pa.table(joined_columns(source.batches(source.columns), source.columns))
    table = _open(whole, needs, "the rows", {})
    return LocalRows(table.columns, table.names, data, whole)


def open_table(data: Any, table: EventTable, plan: Plan, options: Mapping[str, Any] | None = None) -> LocalTable:
    return _open(data, plan.table_needs(table), f"the table {table.name!r}", options or {})


def _open(data: Any, needs: Needs, where: str, options: Mapping[str, Any]) -> LocalTable:
    source = open_source(data, (), list(needs), options)
    require_needed(needs, source.columns, where)
    columns = joined_columns(source.batches(list(needs)), list(needs))
    if not any(map(len, columns.values())) and not is_path(data):
        columns = read_columns(data, list(needs))
    for name in needs.keys() & instants_without_zone(data):
        columns[name] = columns[name].cast(pa.timestamp(columns[name].type.unit, "UTC"))
    for name, need in needs.items():
        if need == "time" and type_name(columns[name].type) == "string":
            columns[name] = _parsed_times(columns[name], f"{name!r} of {where}")
        elif need != "any":
            columns[name] = without_nan(columns[name])
    return LocalTable(columns, source.columns, data)


def _parsed_times(texts: pa.Array, label: str) -> pa.Array:
    """ISO 8601 text as dates, or as times with or without a zone."""
    matches = {type_: pc.match_substring_regex(texts, pattern) for type_, pattern in PATTERNS.items()}
    examples = {type_: pc.min(texts.filter(match)).as_py() for type_, match in matches.items()}
    other = pc.min(texts.filter(pc.invert(reduce(pc.or_, matches.values())))).as_py()
    type_ = type_of_texts(label, examples, other)
    if type_ == "null":
        return pa.nulls(len(texts))
    try:
        return pc.replace_substring_regex(texts, r"(\.\d{6})\d+", r"\1").cast(TIMES[type_])
    except pa.ArrowInvalid as error:  # Such as the 31st of June.
        raise no_time_error(label, str(error).split("'")[1]) from None


def _integers(values: pa.Array) -> np.ndarray:
    values = values.cast(pa.int64())
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def _for_pandas(values: pa.Array) -> Any:
    """Integers and booleans with nulls get pandas' own nullable types, since a float would round a long id."""
    pandas = sys.modules["pandas"]
    if values.null_count and (pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)):
        return pandas.array(np.zeros(0, values.type.to_pandas_dtype())).dtype.__from_arrow__(values)
    return values.to_pandas(integer_object_nulls=True)
