"""Finds a table's columns in one of its files, which may lack some, and may have them under other names."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.types import is_list, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.io.delta.log import USE_SPARK

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_ID = b"delta.columnMapping.id"
_STORED_ID = b"PARQUET:field_id"


def physical_name(field: pa.Field, mapping: str) -> str:
    return field.name if mapping == "none" else field.metadata[_PHYSICAL_NAME].decode()


def stored_names(stored: Iterable[pa.Field], fields: Iterable[pa.Field], mapping: str) -> dict[str, str]:
    """The name that a file has for each of the table's fields. One that was added after it was written has none."""
    if mapping == "id":
        by_id = {(field.metadata or {}).get(_STORED_ID): field.name for field in stored}
        if None in by_id:
            raise SparkfeatError(f"The table finds its columns by id, but {by_id[None]!r} has none. {USE_SPARK}")
        found = {field.name: by_id.get(field.metadata[_ID]) for field in fields}
    else:
        by_name = {field.name.lower(): field.name for field in stored}
        found = {field.name: by_name.get(physical_name(field, mapping).lower()) for field in fields}
    return {name: stored_name for name, stored_name in found.items() if stored_name is not None}


def conformed(values: pa.Array, type_: pa.DataType, mapping: str) -> pa.Array:
    """Stored values in the table's type, and with its names for the fields of structs. Dictionaries stay."""
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), type_)
    if pa.types.is_struct(type_):
        return _conformed_structs(values, type_, mapping)
    if pa.types.is_map(type_):
        values = values.view(pa.list_(values.type.field(0)))  # Few of pyarrow's functions take a map.
        pairs = values.flatten()
        keys = conformed(pairs.field(0), type_.key_type, mapping)
        return pa.MapArray.from_arrays(_offsets(values), keys, conformed(pairs.field(1), type_.item_type, mapping))
    if is_list(type_):
        return pa.ListArray.from_arrays(_offsets(values), conformed(values.flatten(), type_.value_type, mapping))
    if type_name(values.type) == type_name(type_):
        return values
    return values.cast(options=pc.CastOptions(type_, allow_time_truncate=True))


def _conformed_structs(values: pa.StructArray, type_: pa.StructType, mapping: str) -> pa.Array:
    names = stored_names(values.type, type_, mapping)
    children = []
    for field in type_:
        stored = values.field(names[field.name]) if field.name in names else pa.nulls(len(values))
        children.append(conformed(stored, field.type, mapping))
    return pa.StructArray.from_arrays(children, [field.name for field in type_], mask=values.is_null())


def _offsets(lists: pa.Array) -> pa.Array:
    """Into the flattened values, with a null for each null list."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.array(np.append(0, np.cumsum(lengths)), pa.int32(), mask=np.append(null_mask(lists), False))
