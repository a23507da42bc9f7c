"""Where a Parquet file keeps the fields of its structs, so that one is read without the others."""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa

from sparkfeat.columns.fields import Path, schema_fields


def wanted_fields(schema: pa.Schema, wanted: Collection[str]) -> dict[str, tuple[Path, pa.DataType]]:
    """The struct fields whose dotted names, in lower case, are in `wanted` and are those of no column."""
    if not any("." in name for name in wanted):
        return {}
    missing = set(wanted).difference(name.lower() for name in schema.names)
    return {name: field for name, field in schema_fields(schema).items() if name.lower() in missing}


def leaves_of_fields(schema: pa.Schema, paths: Mapping[str, Path]) -> list[tuple[int, str]]:
    """The index of each of Parquet's leaf columns that lies in one of these fields, with the field's name."""
    if not paths:
        return []
    leaves = [leaf for column in schema for leaf in _leaves((column.name,), column.type)]
    found = []
    for name, path in paths.items():
        found += [(index, name) for index, leaf in enumerate(leaves) if leaf[: len(path)] == path]
    return found


def name_to_read(schema: pa.Schema, path: Path) -> str:
    """What pyarrow must be asked for. Writers differ in the names inside a list, so a list is read whole."""
    type_ = schema.field(path[0]).type
    for depth, name in enumerate(path[1:], 1):
        if not pa.types.is_struct(type_):
            return ".".join(path[:depth])
        type_ = type_.field(name).type
    return ".".join(path)


def _leaves(path: Path, type_: pa.DataType) -> Iterator[Path]:
    type_ = getattr(type_, "storage_type", type_)
    if not type_.num_fields:
        yield path
    for child in map(type_.field, range(type_.num_fields)):
        yield from _leaves((*path, child.name) if pa.types.is_struct(type_) else path, child.type)
