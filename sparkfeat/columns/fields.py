"""Reaches the fields of structs by dotted names, such as `device.screen.width`.

A column with exactly that name comes first. A field of a list of structs is a list, as it is in Spark.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import is_list, is_vector

Type = TypeVar("Type")
Path = tuple[str, ...]  # The name of a column, and then that of a field at each level.
Children = Callable[[Type], Iterable[tuple[str, Type]]]


def nested_fields(columns: Iterable[tuple[str, Type]], children: Children[Type]) -> dict[str, tuple[Path, Type]]:
    """The path and type of every field inside the columns, by its dotted name. `children` gives a type's fields."""
    level: list[tuple[Path, Type]] = [((name,), type_) for name, type_ in columns]
    taken = {path[0] for path, _ in level}
    fields: dict[str, tuple[Path, Type]] = {}
    while level:  # Where two paths spell one name, the shorter wins.
        level = [((*path, name), child) for path, type_ in level for name, child in children(type_)]
        for path, type_ in level:
            if ".".join(path) not in taken:
                fields.setdefault(".".join(path), (path, type_))
    return fields


def schema_fields(schema: pa.Schema) -> dict[str, tuple[Path, pa.DataType]]:
    return nested_fields(zip(schema.names, schema.types, strict=True), _children)


def schema_names(schema: pa.Schema) -> list[str]:
    """The names of the columns, and then those of their fields."""
    return [*schema.names, *schema_fields(schema)]


def holds(column: object, name: str) -> bool:
    """Whether `name` may be that of a field in this column."""
    return name.startswith(f"{column}.")


def roots_of(names: Iterable[str], columns: Sequence[Any]) -> list[str]:
    """The columns to read for these names."""
    roots = []
    for name in names:
        roots += [name] if name in columns else [column for column in columns if holds(column, name)]
    return list(dict.fromkeys(roots))


def take_field(values: pa.Array, path: Sequence[str]) -> pa.Array:
    """The field that `path` leads to from the structs in `values`. It is null wherever a struct above it is."""
    if not path:
        return values
    if pa.types.is_struct(values.type):
        return take_field(pc.struct_field(values, [values.type.get_field_index(path[0])]), path[1:])
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    missing = values.is_null().to_numpy(zero_copy_only=False)
    # A null offset marks a null list.
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32(), mask=np.append(missing, False))
    return pa.ListArray.from_arrays(offsets, take_field(values.flatten(), path))


def object_fields(column: str, values: Sequence[Any], name: str) -> dict[str, list[Any]]:
    """Opens Python dicts, and lists of them, on the way to `name`. Returns the values of each field that it met.

    A key that only some of the dicts have is null in the others, as in JSON.
    """
    structs = [struct for value in values for struct in _structs_in(value)]
    fields = {f"{column}.{key}": key for struct in structs for key in struct}
    found = {field: [_field_of(value, key) for value in values] for field, key in fields.items()}
    for field in fields:
        if name not in found and holds(field, name):
            found = object_fields(field, found[field], name) | found
    return found


def blank_field(values: Sequence[Any]) -> list[Any] | None:
    """What any field of these structs holds, if all are null or empty and so show no fields. Otherwise None."""
    if not all(map(_is_blank, values)):
        return None
    return [[] if isinstance(value, list | tuple | np.ndarray) else None for value in values]


def _children(type_: pa.DataType) -> list[tuple[str, pa.DataType]]:
    if is_list(type_) and pa.types.is_struct(type_.value_type):
        return [(name, pa.list_(child)) for name, child in _children(type_.value_type)]
    if pa.types.is_struct(type_) and not is_vector(type_):
        return [(field.name, field.type) for field in type_]
    return []


def _as_struct(value: Any) -> Mapping[Any, Any] | None:
    """A dict, or a Spark Row as one."""
    if hasattr(value, "asDict"):
        return value.asDict()
    return value if isinstance(value, Mapping) else None


def _structs_in(value: Any) -> list[Mapping[Any, Any]]:
    is_list_of_them = _as_struct(value) is None and isinstance(value, list | tuple | np.ndarray)
    structs = map(_as_struct, value if is_list_of_them else [value])
    return [struct for struct in structs if struct is not None]


def _is_blank(value: Any) -> bool:
    if isinstance(value, list | tuple | np.ndarray | Mapping):
        return not len(value)
    return value is None or type(value).__name__ == "NAType" or value != value


def _field_of(value: Any, key: Any) -> Any:
    if (struct := _as_struct(value)) is not None:
        return struct.get(key)
    if isinstance(value, list | tuple | np.ndarray):
        return [_field_of(element, key) for element in value]
    return None
