"""`State`: the entry that describes a whole store. Every transaction rewrites it, and every request checks it.

It says which declaration the store was filled for, and of each table the types of its columns and how fresh it is.
"""

import base64
import functools
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa

from sparkfeat.columns.types import family, stem, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.sources.parquet import spark_type
from sparkfeat.storage.files import Format

FORMAT = Format("sparkfeat.event-store", 1)
STATE = b"state"


@dataclass(frozen=True)
class TableState:
    schema: str  # Arrow's, in base64.
    latest: int | None = None  # When its latest event became known, in microseconds.
    added_at: float | None = None  # When the last `add` ended, in seconds from 1970. None until one has.


@dataclass(frozen=True)
class State:
    declaration: Mapping[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # A store that is filled anew has another.
    writes: int = 0  # How many transactions it has had.
    has_lost_writes: bool = False
    trimmed_before: int | None = None
    tables: Mapping[str, TableState] = field(default_factory=dict)

    @property
    def layout(self) -> tuple[Any, ...]:
        """What says how the other entries are read, and for which rows."""
        return self.id, self.trimmed_before, [table.schema for table in self.tables.values()]

    def with_table(self, name: str, table: TableState) -> "State":
        return replace(self, tables={**self.tables, name: table})

    def next_bytes(self) -> bytes:
        """What a transaction stores."""
        tables = {name: asdict(table) for name, table in self.tables.items()}
        return FORMAT.dump(vars(self) | {"writes": self.writes + 1, "tables": tables})


@functools.lru_cache(maxsize=8)
def read_state(content: bytes, where: str) -> State:
    document = FORMAT.parse(content, where)
    tables = {name: TableState(**table) for name, table in document["tables"].items()}
    values: dict[str, Any] = {name: document[name] for name in State.__dataclass_fields__} | {"tables": tables}
    return State(**values)


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@functools.lru_cache(maxsize=256)
def read_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def in_stored_types(columns: Mapping[str, pa.Array], stored: pa.Schema, table: str) -> dict[str, pa.Array]:
    """New events in the types that hold them and the stored ones. One event shows little of its table's types."""
    converted = {}
    for name, values in columns.items():
        earlier = stored.field(name).type if name in stored.names else pa.null()
        try:
            type_ = _wider_type(earlier, values)
            if values.null_count == len(values):
                converted[name] = pa.nulls(len(values), type_)
            else:
                is_rounded = pa.types.is_floating(type_) or pa.types.is_temporal(type_)
                converted[name] = values.cast(type_, safe=not is_rounded)
        except pa.ArrowException:
            raise SparkfeatError(
                f"Column {name!r} of the table {table!r} holds {type_name(values.type)}, but the store has "
                f"{type_name(earlier)} there. Cast it."
            ) from None
    return converted


def _wider_type(stored: pa.DataType, values: pa.Array) -> pa.DataType:
    new = pa.duration("us") if pa.types.is_duration(values.type) else spark_type(values.type)
    if stored == new or (values.null_count == len(values) and not pa.types.is_null(stored)):
        return stored
    if values.null_count == len(values) and pa.types.is_floating(new):
        return pa.null()  # pandas gives that type to any column with no value.
    names = [type_name(stored), type_name(new)]
    if list(map(family, names)) == ["number", "number"] and stem(names[0]) != stem(names[1]):
        if stem(names[0]) == "decimal":
            return stored
        # pandas makes floats of integers when one is null.
        return pa.int64() if stem(names[0]) == "int" and _are_integers(values) else pa.float64()
    if "null" not in names and not new.num_fields and stem(names[0]) != stem(names[1]):
        raise pa.ArrowInvalid
    schemas = [pa.schema({"": type_}) for type_ in (stored, new)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _are_integers(values: pa.Array) -> bool:
    try:
        values.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True
